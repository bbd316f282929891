"""A store's key that is a dense key on the servers."""

from __future__ import annotations

from typing import Any

from mxnet.ndarray import NDArray

import kvlane
from kvlane._keys import Plane

from . import _sparse
from ._optimizer import Step
from ._slot import Buffer, Slot


class DenseSlot(Slot):
    key: kvlane.Key

    def __init__(self, key: kvlane.Key, sync: bool) -> None:
        super().__init__(key, key.shape, "default", sync)
        self._buffer = Buffer(self)
        # The weight, for an optimizer on the workers.
        self._replica: Buffer | None = None
        self._replica_is_current = False

    def start_from(self, value: NDArray) -> None:
        self.check([value])
        self.forget()
        self._buffer.gather([value])
        self.wait()
        if self._sync:
            self.key.broadcast(self._buffer.wait())
            return
        if self.key.node.rank == 0:
            self.key.set(self._buffer.wait())
        self.key.node.barrier()

    def exchange(
        self,
        values: list[NDArray] | None,
        outs: list[NDArray],
        priority: int,
        step: Step | None = None,
        into: Buffer | None = None,
    ) -> None:
        result = into or self._buffer
        if values is None:
            self._pull(result, priority)
        elif step and step.update:
            weight = self._update_here(values, priority, step)
            weight.scatter([into.ndarray] if into else [])
            result = weight
        else:
            self.forget()
            self._push(values, result if outs else None, priority, step)
        result.scatter(outs)

    def pull_rows(self, ids: Any, outs: list[NDArray], priority: int) -> None:
        self._pull(self._buffer, priority)
        rows = _sparse.retain(self._buffer.ndarray, ids)
        for out in outs:
            rows.copyto(out)

    def get(self) -> Any:
        self.wait()
        return self.key.pull()

    def set(self, value: Any) -> None:
        self.wait()
        self.key.set(value)

    def drop_replica(self) -> None:
        self._replica_is_current = False

    def free(self) -> None:
        for buffer in self._buffer, self._replica:
            if buffer:
                buffer.wait()
        super().free()

    def _pull_state(self, plane: Plane) -> Any:
        return self.key.pull_state(plane)

    def _set_state(self, plane: Plane, value: Any) -> None:
        self.key.set_state(plane, value)

    def _pull(self, result: Buffer, priority: int) -> None:
        self._schedule(
            [result.ndarray],
            priority,
            lambda: [self.key.start_pull(result.array, priority=priority)],
        )

    def _push(
        self, values: list[NDArray], result: Buffer | None, priority: int, step: Step | None
    ) -> None:
        source = self._buffer.array if values else None
        if values:
            self._buffer.gather(values)

        def start() -> list[kvlane.Future]:
            if result:
                return [self.key.start_pushpull(source, result.array, priority=priority)]
            return [self.key.start_push(source, priority=priority)]

        buffers = {self._buffer, result or self._buffer}
        self._schedule([each.ndarray for each in buffers], priority, start, step)

    def _update_here(self, values: list[NDArray], priority: int, step: Step) -> Buffer:
        """The key holds the sum for a moment, and then worker 0's result, which all take.

        So the workers stay together even if the optimizer draws random numbers.
        """
        assert step.update
        weight = self._replica = self._replica or Buffer(self)
        if not self._replica_is_current:
            self._pull(weight, priority)
            self._replica_is_current = True
        self._push(values, self._buffer, priority, step)
        share = [kvlane.Op("broadcast", self.key, dst=weight.array, priority=priority)]
        try:
            step.update(self._buffer.ndarray, weight.ndarray)
        finally:
            self._schedule([weight.ndarray], priority, lambda: [self.key.node.submit(share)])
        return weight
