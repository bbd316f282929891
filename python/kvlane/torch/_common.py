"""What the hook, the optimizers and the embedding share."""

from __future__ import annotations

import itertools
import zlib
from typing import Generic, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

from .. import Node, UsageError

Mode = Literal["sync", "async"]
_Owner = TypeVar("_Owner")

HALF_TYPES = (torch.float16, torch.bfloat16)
FLOAT_TYPES = (torch.float32, torch.float64, *HALF_TYPES)


def check_on_cpu(tensor: Tensor, what: str) -> None:
    if not tensor.is_cpu:
        raise UsageError(
            f"{what} is on the device {tensor.device}, but kvlane works on host memory only; "
            "keep it on the CPU"
        )


def check_dtype(dtype: torch.dtype, what: str) -> None:
    if dtype not in FLOAT_TYPES:
        raise UsageError(f"{what} is of {dtype}, but must be float32, float64, float16 or bfloat16")


def check_dense(gradient: Tensor, what: str) -> None:
    if gradient.layout != torch.strided:
        raise UsageError(f"{what} is sparse; use sparse=False, or a kvlane.torch.Embedding")


class Staging:
    """Memory that the servers reach by themselves, as an array for kvlane and as a tensor.

    A model's own tensors are never moved there: a failed operation would leave them undefined, and
    a forked DataLoader worker would not inherit them.
    """

    def __init__(self, node: Node, like: Tensor) -> None:
        self.array = node.zeros(like.numel(), like.dtype)
        self.tensor = torch.frombuffer(self.array, dtype=like.dtype).view(like.shape)


def count_members(node: Node, name: str, description: str, complaint: str) -> int:
    """A round that counts the workers but for observers, and compares their descriptions."""
    digest = zlib.crc32(description.encode())
    # Numbers whose squares sum to n*d*d, and which sum to n*d, are all d.
    halves = np.array(divmod(digest, 2**16), np.int64)
    mine = np.concatenate([halves, halves**2])
    sums = mine.copy()
    key = node.declare(f"{name} agreement", len(sums), "int64")  # "name/..." is a parameter's.
    members = key.pushpull(sums)
    key.undeclare()
    if (sums != members * mine).any():
        raise UsageError(complaint)
    return members


def wait_for_members(node: Node, name: str) -> None:
    """A round of no data. Unlike a barrier, it admits nobody and waits for no observer."""
    key = node.declare(f"{name} meeting", 1, "uint8")
    key.push(None)
    key.undeclare()


class Registry(Generic[_Owner]):
    """The owners of keys on each node, by names that all workers give alike and only once.

    It keeps them alive: their keys would outlive them, and workers don't collect garbage in step.
    """

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._nodes: dict[Node, dict[str, _Owner | None]] = {}

    def add(self, node: Node, owner: _Owner, name: str | None = None) -> str:
        for closed in [each for each in self._nodes if each.closed]:
            del self._nodes[closed]
        owners = self._nodes.setdefault(node, {})
        if name is None:
            numbered = (f"{self._kind}{number}" for number in itertools.count())
            name = next(each for each in numbered if each not in owners)
        if name in owners:
            raise UsageError(f'another {self._kind} of this node was named "{name}"')
        owners[name] = owner
        return name

    def remove(self, node: Node, name: str) -> None:
        if node in self._nodes:
            self._nodes[node][name] = None

    def on(self, node: Node) -> dict[str, _Owner]:
        owners = self._nodes.get(node, {})
        return {name: owner for name, owner in owners.items() if owner is not None}
