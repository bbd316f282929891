"""Scans of a table, and what a copy of it needs to catch up."""

from __future__ import annotations

import errno
import operator
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from . import _core
from ._arrays import numpy_dtype
from ._errors import Error, UsageError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from ._keys import Table

MAX_PAGE_IDS = 1 << 16
_SCAN_END = 2**64 - 1


class Step(int):
    """A table's step, which knows whose it is.

    A job that resumes from a checkpoint takes the later steps again, with other results. So the
    same number from another table, or from an earlier job, says nothing about this one.
    """

    origin: bytes

    @classmethod
    def of(cls, number: int, origin: bytes) -> Step:
        step = cls(number)
        step.origin = origin
        return step


class Changes(NamedTuple):
    """What brings a copy of a table up to date. Apply the fields in this order."""

    #: The table can't tell what was deleted: empty the copy. All rows follow.
    afresh: bool
    #: Ids to remove from the copy, which may never have had them.
    deleted: NDArray[np.uint64]
    #: Ids to store, with one of `rows` for each.
    ids: NDArray[np.uint64]
    rows: NDArray[Any]
    #: What to give as `since` next time. It is None only on a page of a fresh start.
    step: int | None


def checked_page_size(page_size: int) -> int:
    if operator.index(page_size) < 1:
        raise UsageError(f"page_size is {page_size}, but must be 1 or more")
    return page_size


def checked_step(table: Table, since: int | None) -> int | None:
    """None if the reader must start afresh."""
    if since is None or (isinstance(since, Step) and since.origin != table._origin):
        return None
    if not 0 <= operator.index(since) < 2**64:
        raise UsageError(f"since is {since}, but must be a step of the table, or None")
    return since if isinstance(since, Step) else int(since)


def scan(table: Table, what: str, page_size: int, since: int = 0) -> Iterator[NDArray[np.uint64]]:
    """Pages of ids, of which none is empty."""
    page, cursor = np.empty(2 + min(page_size, MAX_PAGE_IDS), np.uint64), 0
    while cursor != _SCAN_END:
        table._handle.scan(_core.SCANS[what], since, cursor, page)
        cursor, count = page[:2].tolist()
        if count:
            yield page[2 : 2 + count].copy()


def joined(pages: Iterable[NDArray[np.uint64]]) -> NDArray[np.uint64]:
    """Sorted, with no repeats."""
    ids = np.sort(np.concatenate([np.empty(0, np.uint64), *pages]))
    return np.delete(ids, np.flatnonzero(ids[1:] == ids[:-1]))


def _written(table: Table, since: int | None, page_size: int) -> Iterator[NDArray[np.uint64]]:
    if since is None:
        return scan(table, "rows", page_size)
    return scan(table, "changes", page_size, since)


def _deleted(table: Table, since: int | None, size: int) -> Iterator[NDArray[np.uint64] | None]:
    """The last is None if the reader must start afresh."""
    try:
        if since is not None:
            yield from scan(table, "deletions", size, since)
            return
    except Error as error:
        if error.errno != errno.ESTALE:
            raise
    yield None


def pages(table: Table, since: int | None, page_size: int) -> Iterator[Changes]:
    # What happens from here on may or may not be in these pages, and is in the next ones too.
    step = table.table_step()
    none = np.empty(0, np.uint64)
    nothing = Changes(False, none, none, table.pull(none), since)
    for deleted in _deleted(table, since, page_size):
        if deleted is None:
            nothing = nothing._replace(step=None)
            yield nothing._replace(afresh=True)
        else:
            yield nothing._replace(deleted=deleted)
    for ids in _written(table, nothing.step, page_size):
        yield nothing._replace(ids=ids, rows=table.pull(ids))
    yield nothing._replace(step=step)


def whole(table: Table, since: int | None, page_size: int) -> Changes:
    step = table.table_step()
    deletions = list(_deleted(table, since, MAX_PAGE_IDS))
    afresh = bool(deletions) and deletions[-1] is None
    ids = joined(_written(table, None if afresh else since, MAX_PAGE_IDS))
    deleted = joined(page for page in deletions if page is not None and not afresh)
    rows = np.empty(ids.shape + table.shape, numpy_dtype(table.dtype))
    for first in range(0, ids.size, page_size):
        table.pull(ids[first:][:page_size], rows[first:][:page_size])
    return Changes(afresh, np.setdiff1d(deleted, ids, assume_unique=True), ids, rows, step)
