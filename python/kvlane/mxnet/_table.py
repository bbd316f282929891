"""A store's key that is a table on the servers: its weight or its gradients are row_sparse.

The engine can't tell an operation how many rows an array has. So a push waits for its gradient
and a pull for its ids, and only the request itself is left to the engine.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

import kvlane
from kvlane._keys import Plane

from . import _engine, _meeting, _sparse
from ._optimizer import State, Step
from ._slot import Buffer, Slot
from ._sparse import Rows

# The worker and the servers each hold a copy of what one op moves.
_PAGE_BYTES = 16 << 20


class TableSlot(Slot):
    key: kvlane.Table

    def __init__(self, key: kvlane.Table, height: int, stype: str, sync: bool) -> None:
        super().__init__(key, (height, *key.shape), stype, sync)
        #: A value that this worker gave a row_sparse weight. It alone sees it until the next step.
        self.edit: NDArray | None = None
        self._dtype = np.dtype(key.dtype)
        self._is_new = True
        self._buffer: Buffer | None = None
        # Unless the servers run the optimizer, each worker has the value, and the table's is old.
        self._replica: NDArray | None = None
        self._replica_owner: int | None = None
        # The last optimizer on the workers whose results have differed between them.
        self._parted_under: int | None = None
        # Of the value that the script last read, if no step has come since.
        self._digest: bytes | None = None

    def start_from(self, value: NDArray) -> None:
        self.check([value])
        what = f'the init of key "{self.key.name}"'
        if not self._is_new:
            self.wait()
            _meeting.meet(what)  # Others may still be pulling the old value.
        with _meeting.all_or_none(what):
            if self.key.node.rank == 0 and self._is_new:
                self._set_rows(self._rows_of([value]))
            elif self.key.node.rank == 0:
                self.set(value.asnumpy())
        self._is_new = False
        self.forget()

    def exchange(
        self,
        values: list[NDArray] | None,
        outs: list[NDArray],
        priority: int,
        step: Step | None = None,
        into: Buffer | None = None,
    ) -> None:
        if values is not None:
            self._digest = None
            if step and not step.update:
                self._push(values, priority, step)
            else:
                self._update_here(values, step)
        if sparse := [out for out in outs if _sparse.is_sparse(out)]:
            self.pull_rows(np.arange(self.shape[0]), sparse, priority)
        if dense := [out for out in outs if not _sparse.is_sparse(out)]:
            result = into or self._whole()
            if (own := self._own()) is not None:
                own.copyto(result.ndarray)
            else:
                self._pull(range(self.shape[0]), result.array, result.ndarray, priority)
            result.scatter(dense)

    def pull_rows(self, ids: Any, outs: list[NDArray], priority: int) -> None:
        if (own := self._own()) is not None:
            rows = _sparse.retain(own, ids)
        else:
            values = mx.nd.empty((len(ids), *self.key.shape), mx.cpu(), self._dtype)
            rows = _sparse.array_of(Rows(ids, values), self.shape)
            if len(ids):
                self._pull(ids, _engine.memory(rows, values.shape), rows, priority)
        for out in outs:
            rows.copyto(out)

    def get(self) -> Any:
        return self._stored() if self._replica is None else self._replica.asnumpy()

    def set(self, value: Any) -> None:
        """Rows that stay the same keep their master copies, or go on taking no memory."""
        new, old = (each.reshape(len(each), -1).view(np.uint8) for each in (value, self._stored()))
        ids = np.flatnonzero((new != old).any(axis=1))
        self._set_rows(Rows(ids, value[ids]))

    def seen(self) -> Any:
        return self.get() if self.edit is None else self.edit.asnumpy()

    def flush(self) -> None:
        super().flush()
        if self._replica is not None and self.key.node.rank == 0:
            self.set(self._replica.asnumpy())

    def send_edit(self) -> None:
        super().send_edit()
        if self.edit is not None:
            self.set(self.edit.asnumpy())
            self._replica = None  # or the next flush would undo that

    def drop_replica(self) -> None:
        self._replica = self._digest = None

    def forget(self) -> None:
        super().forget()
        self.edit = None

    def note_read(self, value: NDArray) -> None:
        self._digest = _digest(value.asnumpy())

    def note_edit(self, value: NDArray) -> None:
        """Module.fit writes back what it reads, which must not undo other workers' async steps."""
        if self._digest is None or self._digest != _digest(value.asnumpy()):
            self.edit, self._digest = value.copyto(mx.cpu()).astype(self._dtype, copy=False), None

    def write_state(self, state: State, holder: Step) -> None:
        self._return_to_servers()
        super().write_state(state, holder)

    def free(self) -> None:
        if self._buffer:
            self._buffer.wait()
        super().free()

    def _pull_state(self, plane: Plane) -> Any:
        return self.key.pull_state(plane, np.arange(self.shape[0]))

    def _set_state(self, plane: Plane, value: Any) -> None:
        """An updater's state has just been reset, so its rows of zeros are there already."""
        ids = np.flatnonzero(value.reshape(len(value), -1).any(axis=1) | (plane == "master"))
        self.key.set_state(plane, ids, value[ids])

    def _own(self) -> NDArray | None:
        return self._replica if self.edit is None else self.edit

    def _whole(self) -> Buffer:
        self._buffer = self._buffer or Buffer(self)
        return self._buffer

    def _rows_of(self, arrays: list[NDArray]) -> Rows:
        return _sparse.rows_of(self.key.name, arrays, self.shape, self._dtype)

    def _pages(self, count: int) -> Iterator[slice]:
        rows = _PAGE_BYTES // (math.prod(self.key.shape) * self._dtype.itemsize + 8)
        return (slice(first, first + rows) for first in range(0, count, rows))

    def _stored(self) -> Any:
        self.wait()
        value, ids = np.empty(self.shape, self._dtype), range(self.shape[0])
        for page in self._pages(len(ids)):
            self.key.pull(ids[page], value[page])
        return value

    def _set_rows(self, rows: Rows) -> None:
        for page in self._pages(len(rows.ids)):
            self.key.set(rows.ids[page], rows.values[page])

    def _pull(self, ids: Any, memory: Any, owner: NDArray, priority: int) -> None:
        def start() -> list[kvlane.Future]:
            return [
                self.key.start_pull(ids[page], memory[page], priority=priority)
                for page in self._pages(len(ids))
            ]

        self._schedule([owner], priority, start)

    def _push(self, values: list[NDArray], priority: int, step: Step) -> None:
        """The servers update only the rows that are named. In a round, one worker can name all."""
        self._return_to_servers()
        names_all = not step.is_lazy and (not self._sync or self.key.node.rank == 0)
        held = []
        if names_all or not all(map(_sparse.is_sparse, values)):
            buffer = self._whole()
            buffer.gather(values or [mx.nd.zeros_like(buffer.ndarray)])
            held, rows = [buffer.ndarray], Rows(range(self.shape[0]), buffer.array)
        else:
            rows = self._rows_of(values)
        self._schedule(
            held, priority, lambda: [self.key.start_push(*rows, priority=priority)], step
        )

    def _return_to_servers(self) -> None:
        """A round follows, so no worker reads the table before worker 0 has written it."""
        if self._replica is not None:
            self.flush()
        self._replica = None

    def _update_here(self, values: list[NDArray], step: Step | None) -> None:
        """With no step, the sum replaces the value."""
        what = f'a push of key "{self.key.name}"'
        mine = self._rows_of(values)
        _, any_dense = _meeting.meet(what, flag=not all(map(_sparse.is_sparse, values)))
        total = Rows(*_meeting.total_of_rows(*mine))
        gradient = _sparse.array_of(total, self.shape)
        if not step or not step.update:
            self._replica, self._replica_owner = gradient, None
            return

        if self._replica is None or self._replica_owner != step.owner:
            self._replica, self._replica_owner = _sparse.whole(self.get(), step.stype), step.owner
        step.update(gradient.tostype("default") if any_dense else gradient, self._replica)
        # Random numbers or unequal settings leave the workers apart, and worker 0 wins.
        # That first shows in the gradient's rows. From then on their states may move any row.
        some = total.ids if len(total.ids) and self._parted_under != step.owner else None
        rows = self._replica.asnumpy() if some is None else _sparse.take(self._replica, some)
        if not _meeting.meet(what, _digest(rows))[0]:
            self._parted_under = step.owner
            self._replica = _sparse.whole(_meeting.first(self._replica.asnumpy()), step.stype)


def _digest(value: Any) -> bytes:
    return hashlib.blake2b(value, digest_size=16).digest()
