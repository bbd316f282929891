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
        if error.errno == errno.EDEADLK:
            raise type(error)(f"{what} needs every worker: {error}", error.errno) from None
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


def total_of_rows(ids: NDArray[Any], rows: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The ids that any worker has, sorted, and the sums of their rows. It follows a meeting."""
    group = _group()
    counts = np.empty(group.size, np.int64)
    group.allgather(np.array([len(ids)], np.int64), counts)
    if not counts.any():
        return ids, rows
    lists = np.empty((group.size, counts.max()), np.int64)
    lists[group.rank] = np.pad(ids, (0, counts.max() - len(ids)))
    group.allgather(lists[group.rank], lists)
    union = np.unique(np.concatenate([each[:count] for each, count in zip(lists, counts)]))

    sums = np.zeros((len(union), *rows.shape[1:]), rows.dtype)
    # Each device's ids rise, so a run of rising ids has no repeats. np.add.at is much slower.
    starts = np.flatnonzero(np.diff(ids) <= 0) + 1
    for places, run in zip(np.split(np.searchsorted(union, ids), starts), np.split(rows, starts)):
        sums[places] += run
    group.allreduce(sums)
    return union, sums


def first(array: NDArray[Any]) -> NDArray[Any]:
    """Gives the array worker 0's contents. It follows a meeting."""
    _group().broadcast(array)
    return array


def first_text(text: str) -> str:
    """The text of the lowest rank that has one. It follows a meeting."""
    node, data = _job.node(), np.frombuffer(text.encode(), np.uint8)
    sizes = np.zeros(node.num_workers, np.int64)
    sizes[node.rank] = len(data)
    lowest = np.flatnonzero(total(sizes))[0]
    shared = data.copy() if lowest == node.rank else np.zeros(sizes[lowest], np.uint8)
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


@functools.cache
def _group() -> kvlane.Group:
    return _job.node().group("mxnet meeting")
