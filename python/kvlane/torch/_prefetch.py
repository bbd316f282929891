"""Pulls that start before the forward pass that needs their rows.

A worker's ops on a table take effect in the order issued, and no round of a sync table ends without
it. So the steps that a pull sees are exactly those that this worker has pushed before it.
"""

from __future__ import annotations

import os
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from .. import Array, Future, Node, Op, Table
from ._common import as_tensor, borrow
from ._lookup import Lookup
from ._row_buffers import RowBuffers

# For each table. It bounds the memory of a program that never uses what it prefetches.
_MOST_KEPT = 64

# A loader's thread may prefetch while another steps. It is one lock as a batch spans tables and
# nodes, so nothing waits for a pull while holding it.
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


class Prefetch:
    """One lookup to come. Those of a `batch` share an exchange."""

    def __init__(
        self,
        table: Table,
        buffers: RowBuffers,
        ids: Tensor,
        padding: int | None,
        stale: bool,
        batch: list[Prefetch],
    ) -> None:
        self.table, self.buffers = table, buffers
        self.ids, self.padding, self.stale = ids.clone(), padding, stale
        self.has_seen_step = False
        self.pull: tuple[Future, Array] | None = None
        self._lookup: Lookup | None = None
        self._batch = batch

    @property
    def lookup(self) -> Lookup:
        """Made for the pull. If that follows a push, the servers work on the push meanwhile."""
        if self._lookup is None:
            with torch.inference_mode(False):  # The call that uses it may be for training.
                self._lookup = Lookup(self.ids, self.padding)
        return self._lookup

    def join_batch(self) -> None:
        self._batch.append(self)

    def leave_batch(self) -> None:
        self._batch.remove(self)

    def rows(self) -> Tensor:
        """Those of the distinct ids."""
        with _lock:
            if self in self._batch:
                try:
                    start_pulls(self._batch)
                finally:
                    self.leave_batch()
        assert self.pull
        self.pull[0].result()
        return as_tensor(self.pull[1])


class Prefetches:
    """Those of one table that no forward pass has used, oldest first."""

    def __init__(self) -> None:
        self.pending: list[Prefetch] = []
        #: A forward pass has asked for gradients since the last step.
        self.is_in_step = False
        self._is_suspended = False
        # Activation checkpointing repeats a forward pass, which must then see the same rows.
        self._used_stale: deque[Prefetch] = deque(maxlen=_MOST_KEPT)

    def add(self, prefetch: Prefetch) -> None:
        with _lock:
            if self._is_suspended:
                return
            prefetch.join_batch()
            self.pending.append(prefetch)
            dropped = self._drop(max(len(self.pending) - _MOST_KEPT, 0))
        _wait_for(dropped)

    def take(self, ids: Tensor, padding: int | None) -> Prefetch | None:
        if not (self.pending or self._used_stale):
            return None
        is_repeat = torch._C._current_graph_task_id() != -1  # in a backward pass
        with _lock:
            for each in reversed(self._used_stale) if is_repeat else self.pending:
                if each.padding == padding and np.array_equal(each.ids.numpy(), borrow(ids)):
                    if not is_repeat:
                        self.pending.remove(each)
                        if each.stale and each.has_seen_step:
                            self._used_stale.append(each)
                    return each
        return None

    def clear(self) -> None:
        """After the rows have changed other than by this worker's step."""
        with _lock:
            dropped = self._drop(len(self.pending))
        _wait_for(dropped)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """There are none meanwhile, whatever other threads ask for."""
        self._is_suspended = True
        try:
            self.clear()
            yield
        finally:
            self._is_suspended = False

    def note_step(self) -> list[Prefetch]:
        """Gives those that it has dropped."""
        self.is_in_step = False
        self._used_stale.clear()
        dropped = self._drop(sum(each.has_seen_step for each in self.pending))
        for each in self.pending:
            each.has_seen_step = True
            if not each.stale:
                each.pull = None
        return dropped

    def _drop(self, count: int) -> list[Prefetch]:
        dropped, self.pending = self.pending[:count], self.pending[count:]
        for each in dropped:
            each.leave_batch()
        return dropped


def start_pulls(prefetches: Iterable[Prefetch]) -> None:
    """Pulls for those that have no pull, in one exchange for each node."""
    by_node: dict[Node, dict[Prefetch, Array]] = defaultdict(dict)
    with _lock:
        for each in prefetches:
            if not each.pull:
                rows = each.buffers.take(each.table, len(each.lookup.distinct))
                by_node[each.table.node][each] = rows
        for node, wanted in by_node.items():
            future = node.submit(
                Op("pull", each.table, None, rows, each.lookup.distinct.numpy())
                for each, rows in wanted.items()
            )
            for each, rows in wanted.items():
                each.pull = future, rows


def follow_step(tables: list[Prefetches]) -> None:
    """Once a step's pushes to these tables have been submitted."""
    with _lock:
        dropped = [each for table in tables for each in table.note_step()]
        start_pulls(each for table in tables for each in table.pending)
    _wait_for(dropped)


def _wait_for(dropped: list[Prefetch]) -> None:
    """A table can't be undeclared during a pull."""
    for each in dropped:
        if each.pull:
            each.pull[0].exception()
