"""Small blocking rounds, in which the workers compare what they are about to do."""

from __future__ import annotations

import contextlib
import errno
import functools
import hashlib
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

import kvlane

from . import _job

if TYPE_CHECKING:
    from numpy.typing import NDArray

_numbers = itertools.count()


def fingerprint(data: Any) -> NDArray[np.int64]:
    """Numbers whose sums over the workers tell `are_equal` whether all had the same bytes."""
    parts = np.frombuffer(hashlib.blake2b(data, digest_size=8).digest(), np.uint16).astype(np.int64)
    return np.concatenate([[1], parts, parts**2])


def are_equal(sums: NDArray[np.int64]) -> bool:
    """Numbers are equal if their variance is 0."""
    count, parts, squares = sums[0], sums[1:5], sums[5:]
    return bool((count * squares == parts**2).all())


def meet(
    what: str, details: object = None, flag: bool = False, same: object = None
) -> tuple[bool, bool]:
    """Gives whether all workers have the same details, and whether any has set the flag.

    All meetings share a key, so workers that differ in `what` or `same` get an error, not a hang.
    """
    sums = np.concatenate(
        [fingerprint(repr((what, same)).encode()), fingerprint(repr(details).encode()), [flag]]
    )
    try:
        _meeting_key().pushpull(sums)
    except kvlane.Error as error:
        if error.errno != errno.ENOTCONN:
            raise
        raise kvlane.Error(
            f"{what} needs every worker, so give each the same number of batches: {error}",
            error.errno,
        ) from None
    purposes, given = np.split(sums[:-1], 2)
    if not are_equal(purposes):
        raise kvlane.UsageError(
            f"this worker is at {what}, but another isn't. All must start, step and load the same "
            "models in the same order, with the same parameters frozen and the same counts"
        )
    return are_equal(given), bool(sums[-1])


def total(array: NDArray[Any]) -> NDArray[Any]:
    """Sums the array in place. It follows a meeting, so all workers are here."""
    key = _job.node().declare(f"mxnet meeting {next(_numbers)}", array.shape, array.dtype)
    try:
        key.pushpull(array)
    finally:
        key.undeclare()
    return array


def first_text(text: str) -> str:
    """The text of the lowest rank that has one. It follows a meeting."""
    node, data = _job.node(), np.frombuffer(text.encode(), np.uint8)
    sizes = np.zeros(node.num_workers, np.int64)
    sizes[node.rank] = len(data)
    first = np.flatnonzero(total(sizes))[0]
    shared = data.copy() if first == node.rank else np.zeros(sizes[first], np.uint8)
    return total(shared).tobytes().decode()


@contextlib.contextmanager
def all_or_none(what: str, kind: type[kvlane.Error] = kvlane.UsageError) -> Iterator[None]:
    """Meets after the block. If that failed on any worker, all raise."""
    try:
        yield
    except Exception as error:
        meet(what, flag=True)
        first_text(f"worker {_job.node().rank}: {error}")
        raise
    if meet(what)[1]:
        raise kind(first_text(""))


@functools.cache
def _meeting_key() -> kvlane.Key:
    return _job.node().declare("mxnet meeting", 2 * len(fingerprint(b"")) + 1, "int64")
