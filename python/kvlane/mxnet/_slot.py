"""One key of a store, with the buffers through which its values pass.

Values are copied between the caller's arrays and a buffer, by operations of MXNet's engine. An
NDArray may be on a GPU or in a layout of oneDNN's, and a buffer is memory that servers read and
write in place. The engine orders all uses of a buffer, so a key has one request at a time.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

import kvlane

from . import _engine, _job
from ._names import Identity
from ._optimizer import State, Step

# Another form of updater starts afresh, and this one does no harm to an async push that meets it.
_FORGET = kvlane.Updater("sgd", pytorch=True)
_PLANES: tuple[Literal["state0", "state1"], ...] = ("state0", "state1")
_memcmp = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL(None))
)


def _address(array: NDArray) -> ctypes.c_void_p:
    """Once its writers are done. MXNet first undoes any layout of oneDNN's."""
    address = ctypes.c_void_p()
    array.wait_to_read()
    mx.base.check_call(mx.base._LIB.MXNDArrayGetData(array.handle, ctypes.byref(address)))
    return address


class Buffer:
    """The same memory, as an array for kvlane and as an NDArray."""

    def __init__(self, key: kvlane.Key) -> None:
        self.array = key.node._zeros(key.shape, key.dtype, staging=True)
        self.ndarray = _engine.view(self.array)

    def gather(self, values: list[NDArray]) -> None:
        """Puts the sum of the devices' values here."""
        if len(values) == 1:
            values[0].copyto(self.ndarray)
            return
        on_host = (v.copyto(mx.cpu()) if v.context.device_type == "gpu" else v for v in values)
        mx.nd.add_n(*on_host, out=self.ndarray)

    def scatter(self, outs: list[NDArray]) -> None:
        for out in outs:
            self.ndarray.copyto(out)

    def wait(self) -> Any:
        """Gives the array, which is the caller's until it next uses the buffer."""
        mx.base.check_call(mx.base._LIB.MXNDArrayWaitToWrite(self.ndarray.handle))
        return self.array

    def equals(self, array: NDArray) -> bool:
        """Bit for bit, so that a NaN equals itself. Unlike a copy, it waits for no reader."""
        on_host = array.copyto(mx.cpu()) if array.context.device_type == "gpu" else array
        return not _memcmp(_address(self.ndarray), _address(on_host), self.array.nbytes)


class Slot:
    def __init__(self, key: kvlane.Key, sync: bool) -> None:
        self.key = key
        self.buffer = Buffer(key)
        #: For a weight: what the last step left on this worker, so that edits show.
        self.pulled: Buffer | None = None
        #: The last step that was scheduled, with the count that it leaves.
        self.last: Step | None = None
        self._sync = sync

    def check(self, arrays: list[NDArray]) -> None:
        """MXNet's copy would convert the type in silence."""
        for array in arrays:
            if array.shape != self.key.shape or array.dtype != self.buffer.array.dtype:
                raise kvlane.UsageError(
                    f'key "{self.key.name}" has shape {self.key.shape} and type {self.key.dtype}, '
                    f"but the array has {array.shape} and {array.dtype.__name__}"
                )

    def start_from(self, value: NDArray) -> None:
        """Gives the key worker 0's value. Every worker calls it."""
        self.check([value])
        self.buffer.gather([value])
        if self._sync:
            self.key.broadcast(self.buffer.wait())
            return
        if self.key.node.rank == 0:
            self.key.set(self.buffer.wait())
        self.key.node.barrier()

    def exchange(
        self,
        values: list[NDArray] | None,
        outs: list[NDArray],
        priority: int,
        step: Step | None = None,
        into: Buffer | None = None,
    ) -> None:
        """Pushes the values, unless they are None, and pulls into the outs by way of `into`.

        With an empty list of values, this worker is in the round and adds nothing.
        """
        key, result = self.key, into or self.buffer
        source = self.buffer.array if values else None
        changes = self._changes_for(step) if step else []
        if values:
            self.buffer.gather(values)

        def start() -> list[kvlane.Future]:
            futures = [key.start_set_updater(change) for change in changes]
            if values is None:
                return [key.start_pull(result.array, priority=priority)]
            if outs:
                return [*futures, key.start_pushpull(source, result.array, priority=priority)]
            return [*futures, key.start_push(source, priority=priority)]

        _schedule([each.ndarray for each in {self.buffer, result}], priority, start)
        result.scatter(outs)

    def read_state(self, plane_count: int) -> State:
        self.buffer.wait()
        return read_state(self.key, plane_count)

    def write_state(self, state: State, holder: Step) -> None:
        """Every worker calls it, and worker 0's state counts. The value may change with it."""
        self.buffer.wait()
        writes = self.key.node.rank == 0
        if writes or self._sync:
            self.key.set_updater(_FORGET)
            self.key.set_updater(holder.updater)
        self.last = holder
        if not writes:
            return
        dtype = np.float64 if self.key.dtype == "float64" else np.float32
        for name, plane in zip(_PLANES, state.planes):
            self.key.set_state(name, plane.astype(dtype, copy=False))
        if state.master is not None and self.key.dtype == "float16":
            self.key.set_state("master", state.master)
        self.key.set_steps(state.steps)

    def free(self) -> None:
        for buffer in self.buffer, self.pulled:
            if buffer:
                buffer.wait()
        self.key.undeclare()

    def put_back(self, value: Any) -> None:
        """A needless set would round away what the master copy has beyond float16."""
        if self.key.pull().tobytes() != value.tobytes():
            self.key.set(value)

    def _changes_for(self, step: Step) -> list[kvlane.Updater]:
        last, self.last = self.last, step._replace(taken=step.taken + 1)
        continues = last is not None and last.owner == step.owner
        changes = [] if last is None or continues else [_FORGET]
        if last is None or not continues or last.updater != step.updater:
            changes.append(step.updater)
        if step.updater.kind != "adam" or step.taken == (last.taken if last and continues else 0):
            return changes
        # Adam's formula has the count, which begin_num_update or the script has moved.
        self.buffer.wait()
        for change in changes:
            self.key.set_updater(change)
        if self._sync or continues or self.key.steps() < step.taken:
            self.key.set_steps(step.taken)
        return []


class Entry(NamedTuple):
    """A key whose optimizer's state can be saved."""

    #: In the store, and for the optimizer.
    key: int | str
    #: Where MXNet would keep its state.
    position: int | str
    identity: Identity
    slot: Slot


def read_state(key: kvlane.Key, plane_count: int) -> State:
    planes = [key.pull_state(name) for name in _PLANES[:plane_count]]
    return State(planes, key.pull_state("master") if key.dtype == "float16" else None, key.steps())


def _schedule(
    arrays: list[NDArray], priority: int, start: Callable[[], list[kvlane.Future]]
) -> None:
    """Has the engine start some requests, and hold the arrays until the last one is done."""

    def run(finish: _engine.Finish) -> None:
        def end(error: BaseException | None) -> None:
            if error is not None:
                _job.fail(error)
            finish(error)

        def done(_: Any) -> None:
            errors = [future.exception() for future in futures]
            end(next(filter(None, errors), None))

        try:
            futures = start()
            futures[-1].add_done_callback(done)
        except Exception as error:
            end(error)

    _engine.schedule(arrays, priority, run)
