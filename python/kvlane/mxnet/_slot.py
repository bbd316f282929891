"""One key of a store, with the buffer through which its values pass.

Values are copied between the caller's arrays and that buffer, by operations of MXNet's engine. An
NDArray may be on a GPU or in a layout of oneDNN's, and the buffer is memory that servers read and
write in place. The engine orders all uses of the buffer, so a key has one request at a time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import mxnet as mx
from mxnet.ndarray import NDArray

import kvlane

from . import _engine, _job


class Slot:
    def __init__(self, key: kvlane.Key) -> None:
        self.key = key
        self.buffer = key.node.zeros(key.shape, key.dtype)
        self._array = mx.nd.from_dlpack(self.buffer.__dlpack__())
        # Who last set the servers' updater, and to what.
        self._owner: object = None
        self._updater: kvlane.Updater | None = None

    def check(self, arrays: list[NDArray]) -> None:
        """MXNet's copy would convert the type in silence."""
        for array in arrays:
            if array.shape != self.key.shape or array.dtype != self.buffer.dtype:
                raise kvlane.UsageError(
                    f'key "{self.key.name}" has shape {self.key.shape} and type {self.key.dtype}, '
                    f"but the array has {array.shape} and {array.dtype.__name__}"
                )

    def gather(self, values: list[NDArray]) -> None:
        """Puts the sum of the devices' values in the buffer."""
        if len(values) == 1:
            values[0].copyto(self._array)
            return
        on_host = (v.copyto(mx.cpu()) if v.context.device_type == "gpu" else v for v in values)
        mx.nd.add_n(*on_host, out=self._array)

    def scatter(self, outs: list[NDArray]) -> None:
        for out in outs:
            self._array.copyto(out)

    def wait(self) -> None:
        """After this the buffer is the caller's, until it next uses the slot."""
        mx.base.check_call(mx.base._LIB.MXNDArrayWaitToWrite(self._array.handle))

    def adopt_state(self) -> None:
        """After a restore: the next push sends its settings, and keeps the servers' state."""
        self._owner = self._updater = None

    def schedule(
        self,
        start: Callable[..., kvlane.Future],
        priority: int,
        updater: kvlane.Updater | None = None,
        owner: object = None,
    ) -> None:
        """Has the engine run `start`, a method of the key, on the buffer and under `updater`."""

        def run(finish: _engine.Finish) -> None:
            def end(error: BaseException | None) -> None:
                if error is not None:
                    _job.fail(error)
                finish(error)

            def done(_: Any) -> None:
                errors = [future.exception() for future in futures]
                end(next(filter(None, errors), None))

            try:
                futures = self._change_updater(updater, owner) if updater else []
                futures.append(start(self.buffer, priority=priority))
                futures[-1].add_done_callback(done)
            except Exception as error:
                end(error)

        _engine.schedule(self._array, priority, run)

    def _change_updater(self, updater: kvlane.Updater, owner: object) -> list[kvlane.Future]:
        changes = [updater]
        if self._owner is not None and self._owner is not owner:
            changes.insert(0, kvlane.Updater("assign"))  # which drops the old optimizer's state
        elif updater == self._updater:
            return []
        self._owner, self._updater = owner, updater
        return [self.key.start_set_updater(change) for change in changes]
