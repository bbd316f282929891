"""The traffic of one step: gradients go out, and new weights come back."""

from __future__ import annotations

import errno

from .. import Error, Future, Node, Op
from ._parts import Part, RowsPart, Weights
from ._prefetch import Prefetches, follow_step

# Gradients leave in batches of this size, so that the servers work while the rest is copied.
_BATCH_BYTES = 4 << 20


class Exchange:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._started: list[tuple[Future, list[Part]]] = []
        self._parts: list[Part] = []
        self._ops: list[Op] = []
        self._bytes = 0
        self._tables: list[Prefetches] = []

    def add(self, part: Part, op: Op) -> None:
        self._parts.append(part)
        self._ops.append(op)
        if isinstance(part, Weights):
            self._bytes += part.nbytes
            if self._bytes >= _BATCH_BYTES:
                self._submit()
        elif isinstance(part, RowsPart):
            self._tables.append(part.rows.prefetches)

    def finish(self) -> dict[Part, Error]:
        """Gives the parts that a server had no memory for, which are as they were."""
        self._submit()
        follow_step(self._tables)
        refused: dict[Part, Error] = {}
        for future, parts in self._started:
            if error := future.exception():
                codes = future._errnos()
                if {*codes} - {0} != {errno.ENOMEM}:
                    raise error
                refused |= {part: error for part, code in zip(parts, codes) if code}
            for part in parts:
                if not isinstance(part, Weights):
                    continue
                if part in refused:
                    part.withdraw()
                else:
                    part.receive()
        return refused

    def _submit(self) -> None:
        if self._ops:
            self._started.append((self._node.submit(self._ops), self._parts))
            self._parts, self._ops, self._bytes = [], [], 0
