"""Rounds in which the members of a job tell each other things, and the keys that those take.

Unlike a barrier, a round admits nobody to an elastic job, and waits for no observer.
"""

from __future__ import annotations

import errno
import io
import zlib
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from .. import Array, Error, Key, Node, Table

_RELEASED: WeakKeyDictionary[Node, set[str]] = WeakKeyDictionary()


def encode(value: Any) -> bytes:
    data = io.BytesIO()
    torch.save(value, data)
    return data.getvalue()


def decode(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), weights_only=True, map_location="cpu")


def wait_for_members(node: Node, name: str) -> int:
    """Gives the lowest rank among them."""
    if node.num_workers == 1:
        return 0
    present = np.zeros(node.num_workers, np.uint8)
    present[node.rank] = 1
    return int(_add_up(node, f"{name} members", present).argmax())


def gather(node: Node, name: str, value: Any) -> dict[int, Any]:
    """Every member's value, by rising rank. It may hold what `decode` takes."""
    if node.num_workers == 1:
        return {0: value}
    mine = encode(value)
    heads = np.zeros((node.num_workers, 2), np.int64)
    heads[node.rank] = len(mine), zlib.crc32(mine)
    sizes, checksums = _add_up(node, f"{name} sizes", heads).T
    starts = np.cumsum(sizes) - sizes
    joined = np.zeros(1 << int(sizes.sum()).bit_length(), np.uint8)  # so few names are needed
    joined[starts[node.rank] :][: len(mine)] = np.frombuffer(mine, np.uint8)
    _add_up(node, f"{name} values {len(joined)}", joined)
    parts = {int(rank): joined[starts[rank] :][: sizes[rank]] for rank in sizes.nonzero()[0]}
    # An elastic job may have lost a worker between the two rounds, or in the second.
    return {
        rank: decode(part.tobytes())
        for rank, part in parts.items()
        if zlib.crc32(part.data) == checksums[rank]
    }


def release(key: Key | Table) -> None:
    """Undeclares a key. A worker that has left never does, so `drop_released` must follow."""
    if not key.node.closed:
        _RELEASED.setdefault(key.node, set()).add(key.name)
        key.undeclare()


def drop_released(node: Node, in_use: Iterable[str]) -> None:
    """Frees the keys that members have released, unless one of them still uses a key."""
    name = "kvlane.torch.save"
    reports = gather(node, name, (sorted(_RELEASED.pop(node, ())), list(in_use)))
    _RELEASED.pop(node, None)  # Slower members may still be reading that round's keys.
    if node.rank == min(reports):
        released = {each for names, _ in reports.values() for each in names}
        for each in released.difference(*(names for _, names in reports.values())):
            if not each.startswith(name):
                drop(node, each)


def drop(node: Node, name: str) -> None:
    """Frees a key, if there is one."""
    try:
        node.drop(name)
    except Error as error:
        if error.errno != errno.ENOENT:
            raise


def _add_up(node: Node, name: str, array: Array) -> Array:
    key = node.declare(name, array.shape, array.dtype, uneven=True)
    key.pushpull(array)
    release(key)
    return array
