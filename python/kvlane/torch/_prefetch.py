"""Pulls that start before the forward pass that needs their rows.

A worker's ops on a table take effect in the order issued, and no round of a sync table ends without
it. So the steps that a pull sees are exactly those that this worker has pushed before it.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .. import Array, Future, Node, Op, Table
from ._common import as_tensor
from ._lookup import Lookup
from ._row_buffers import RowBuffers

# For each table. It bounds the memory of a program that never uses what it prefetches.
_MOST_KEPT = 64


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
        self._batch = batch
        batch.append(self)

    @cached_property
    def lookup(self) -> Lookup:
        """Made for the pull. If that follows a push, the servers work on the push meanwhile."""
        return Lookup(self.ids, self.padding)

    def rows(self) -> Tensor:
        """Those of the distinct ids."""
        if self in self._batch:
            try:
                start_pulls(self._batch)
            finally:
                self._batch.remove(self)
        assert self.pull
        self.pull[0].result()
        return as_tensor(self.pull[1])

    def cancel(self) -> None:
        """Waits for its pull, during which the table could not be undeclared."""
        self._batch.remove(self)
        if self.pull:
            self.pull[0].exception()


class Prefetches:
    """Those of one table that no forward pass has used, oldest first."""

    def __init__(self) -> None:
        self.pending: list[Prefetch] = []
        #: A forward pass has asked for gradients since the last step.
        self.is_in_step = False
        # Activation checkpointing repeats a forward pass, which must then see the same rows.
        self._used_stale: deque[Prefetch] = deque(maxlen=_MOST_KEPT)

    def add(self, prefetch: Prefetch) -> None:
        self.pending.append(prefetch)
        if len(self.pending) > _MOST_KEPT:
            self.pending.pop(0).cancel()

    def take(self, ids: Tensor, padding: int | None) -> Prefetch | None:
        if not (self.pending or self._used_stale):
            return None
        is_repeat = torch._C._current_graph_task_id() != -1  # in a backward pass
        for each in reversed(self._used_stale) if is_repeat else self.pending:
            if each.padding == padding and np.array_equal(each.ids.numpy(), ids.numpy()):
                if not is_repeat:
                    self.pending.remove(each)
                    if each.stale and each.has_seen_step:
                        self._used_stale.append(each)
                return each
        return None

    def clear(self) -> None:
        """When the rows change other than by this worker's step."""
        while self.pending:
            self.pending.pop().cancel()

    def note_step(self) -> None:
        self.is_in_step = False
        self._used_stale.clear()
        while self.pending and self.pending[0].has_seen_step:
            self.pending.pop(0).cancel()
        for each in self.pending:
            each.has_seen_step = True
            if not each.stale:
                each.pull = None


def start_pulls(prefetches: Iterable[Prefetch]) -> None:
    """Pulls for those that have no pull, in one exchange for each node."""
    by_node: dict[Node, dict[Prefetch, Array]] = defaultdict(dict)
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
    for table in tables:
        table.note_step()
    start_pulls(each for table in tables for each in table.pending)
