"""One key of a store, and what dense keys and tables have in common.

Values are copied between the caller's arrays and a buffer, by operations of MXNet's engine. An
NDArray may be on a GPU or in a layout of oneDNN's, and a buffer is memory that servers read and
write in place. Every request of a key holds one array in the engine, so it has one at a time.
"""

from __future__ import annotations

import abc
import ctypes
import itertools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

import kvlane
from kvlane._keys import Plane

from . import _engine, _job
from ._arguments import ArgumentError
from ._names import Identity
from ._optimizer import State, Step

# Another form of updater starts afresh, and this one does no harm to an async push that meets it.
_FORGET = kvlane.Updater("sgd", pytorch=True)
_servings = itertools.count(1)
PLANES: tuple[Literal["state0", "state1"], ...] = ("state0", "state1")
_memcmp = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL(None))
)


class Buffer:
    """The same memory, as an array for kvlane and as an NDArray."""

    def __init__(self, slot: Slot) -> None:
        self.array = slot.key.node._zeros(slot.shape, slot.key.dtype, staging=True)
        self.ndarray = _engine.view(self.array)

    def gather(self, values: list[NDArray]) -> None:
        """Puts the sum of the devices' values here."""
        if len(values) == 1:
            values[0].copyto(self.ndarray)
            return
        on_host = (v.copyto(mx.cpu()) if v.context.device_type == "gpu" else v for v in values)
        dense = (v if v.stype == "default" else v.tostype("default") for v in on_host)
        mx.nd.add_n(*dense, out=self.ndarray)

    def scatter(self, outs: list[NDArray]) -> None:
        for out in outs:
            self.ndarray.copyto(out)

    def wait(self) -> Any:
        """Gives the array, which is the caller's until it next uses the buffer."""
        _engine.wait_to_write(self.ndarray)
        return self.array

    def equals(self, array: NDArray) -> bool:
        """Bit for bit, so that a NaN equals itself. Unlike a copy, it waits for no reader."""
        on_host = array.copyto(mx.cpu()) if array.context.device_type == "gpu" else array
        mine, its = _engine.address(self.ndarray), _engine.address(on_host)
        return not _memcmp(mine, its, self.array.nbytes)


class Slot(abc.ABC):
    def __init__(
        self, key: kvlane.Key | kvlane.Table, shape: tuple[int, ...], stype: str, sync: bool
    ) -> None:
        self.key = key
        self.shape = shape
        #: The weight's storage type, which its optimizer sees.
        self.stype = stype
        #: For a dense weight: what the last step left on this worker, so that edits show.
        self.pulled: Buffer | None = None
        #: The last step that was scheduled on the servers, with the count that it leaves.
        self.last: Step | None = None
        self._weights: list[NDArray] = []
        #: Grows with each `serve`, of any slot.
        self.served_at = 0
        #: Other arrays that follow the weight, such as a Module's `arg_params`.
        self.copies: list[NDArray] = []
        self._has_other_settings = False
        self._sync = sync
        self._turn = mx.nd.zeros(1, mx.cpu())
        _job.slots.add(self)

    @abc.abstractmethod
    def start_from(self, value: NDArray) -> None:
        """Gives the key worker 0's value. Every worker calls it."""

    @abc.abstractmethod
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

    @abc.abstractmethod
    def pull_rows(self, ids: Any, outs: list[NDArray], priority: int) -> None:
        """Leaves just these rows in the row_sparse outs. The ids are sorted and unique."""

    @abc.abstractmethod
    def get(self) -> Any:
        """Waits, and gives the value as a NumPy array."""

    @abc.abstractmethod
    def set(self, value: Any) -> None:
        """Replaces the servers' value, in no round. Every worker must then `forget` its copy."""

    @abc.abstractmethod
    def drop_replica(self) -> None:
        """An optimizer on the workers must start again from the servers' value."""

    @abc.abstractmethod
    def _pull_state(self, plane: Plane) -> Any: ...

    @abc.abstractmethod
    def _set_state(self, plane: Plane, value: Any) -> None: ...

    def check(self, arrays: list[NDArray], *, converts: bool = False) -> None:
        """MXNet's copy would convert the type in silence."""
        for array in arrays:
            dtype = array.dtype.__name__
            if array.shape != self.shape or not (converts or dtype == self.key.dtype):
                raise ArgumentError(
                    f'key "{self.key.name}" has shape {self.shape} and type {self.key.dtype}, '
                    f"but the array has {array.shape} and {dtype}"
                )

    def wait(self) -> None:
        """Until this worker's requests on the key are done."""
        _engine.wait_to_write(self._turn)

    def forget(self) -> None:
        """The servers' value is now the only one."""
        self.drop_replica()

    def serve(self, weights: list[NDArray]) -> None:
        """Notes the arrays in which a model has this key's value."""
        self._weights, self.served_at = weights, next(_servings)

    def send_edit(self) -> None:
        """After `flush`: a change that this worker has made since the last step."""
        if self._weights and self.pulled and not self.pulled.equals(self._weights[0]):
            self.set(self._weights[0].asnumpy())

    def take_restored(self) -> None:
        """The servers now have a checkpoint's value, and its settings."""
        self.forget()
        self._has_other_settings = True
        if outs := self._weights + self.copies:
            with mx.autograd.pause():
                self.exchange(None, outs, 0, into=self.pulled)

    def seen(self) -> Any:
        """As `get`, but with a change by this worker that has yet to be sent."""
        return self.get()

    def flush(self) -> None:
        """Every worker calls it. Once all have, the servers have the value."""
        self.wait()

    def read_state(self, plane_count: int) -> State:
        self.wait()
        planes = [self._pull_state(name) for name in PLANES[:plane_count]]
        master = self._pull_state("master") if self.key.dtype == "float16" else None
        return State(planes, master, self.key.steps())

    def write_state(self, state: State, holder: Step) -> None:
        """Every worker calls it, and worker 0's state counts. The value may change with it."""
        self.wait()
        writes = self.key.node.rank == 0
        if writes or self._sync:
            self.key.set_updater(_FORGET)
            self.key.set_updater(holder.updater)
        self.last = holder
        if not writes:
            return
        dtype = np.float64 if self.key.dtype == "float64" else np.float32
        for name, plane in zip(PLANES, state.planes):
            self._set_state(name, plane.astype(dtype, copy=False))
        if state.master is not None and self.key.dtype == "float16":
            self._set_state("master", state.master)
        self.key.set_steps(state.steps)

    def put_back(self, value: Any) -> None:
        """A needless set would round away what the master copy has beyond float16."""
        if self.get().tobytes() != value.tobytes():
            self.set(value)

    def free(self) -> None:
        _job.slots.discard(self)
        self.wait()
        if self.pulled:
            self.pulled.wait()
        self.key.undeclare()

    def _changes_for(self, step: Step) -> list[kvlane.Updater]:
        last, self.last = self.last, step._replace(taken=step.taken + 1)
        continues = last is not None and last.owner == step.owner
        changes = [] if last is None or continues or step.update else [_FORGET]
        is_stale, self._has_other_settings = self._has_other_settings, False
        if is_stale or last is None or not continues or last.updater != step.updater:
            changes.append(step.updater)
        if step.updater.kind != "adam" or step.taken == (last.taken if last and continues else 0):
            return changes
        # Adam's formula has the count, which begin_num_update or the script has moved.
        self.wait()
        for change in changes:
            self.key.set_updater(change)
        if self._sync or continues or self.key.steps() < step.taken:
            self.key.set_steps(step.taken)
        return []

    def _schedule(
        self,
        arrays: list[NDArray],
        priority: int,
        start: Callable[[], list[kvlane.Future]],
        step: Step | None = None,
    ) -> None:
        """Has the engine start some requests, and hold the arrays until the last one is done.

        The servers get the step's settings first.
        """
        changes = self._changes_for(step) if step else []

        def run(finish: _engine.Finish) -> None:
            def end(error: BaseException | None) -> None:
                if error is not None:
                    _job.fail(error)
                finish(error)

            def done(_: Any) -> None:
                errors = [future.exception() for future in futures]
                end(next(filter(None, errors), None))

            try:
                futures = [*map(self.key.start_set_updater, changes), *start()]
                futures[-1].add_done_callback(done)
            except Exception as error:
                end(error)

        _engine.schedule([self._turn, *arrays], priority, run)


class Entry(NamedTuple):
    """A key whose optimizer's state can be saved."""

    #: In the store, and for the optimizer.
    key: int | str
    #: Where MXNet would keep its state.
    position: int | str
    identity: Identity
    slot: Slot
