"""The store that Trainer and Module call."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

import kvlane

from . import _engine, _job, _meeting, _sparse, _states
from ._arguments import ArgumentError, Key, by_key, with_row_ids
from ._dense import DenseSlot
from ._names import Identity
from ._optimizer import Optimizer, ServerOptimizer, WorkerOptimizer, place
from ._slot import Entry, Slot
from ._table import TableSlot

# MXNet searches a store's type for "dist", "_sync" and "async", so these must keep their spelling.
TYPES = (
    "dist",
    "dist_sync",
    "dist_device_sync",
    "dist_sync_device",
    "dist_async",
    "dist_device_async",
    "dist_async_device",
)

# Stores are numbered as they get their first keys.
_numbers = itertools.count()
# This keeps their buffers for operations that the engine has yet to run.
_filled: list[tuple[weakref.ref[KVStore], dict[Key, Slot]]] = []


class KVStore(mx.kv.KVStore):  # type: ignore[misc]
    """What `mx.kv.create` gives for "dist_sync", "dist_async" and their aliases.

    The methods are those of `mx.kv.KVStore`. As there, pushes and pulls return at once, and
    whatever uses their arrays waits. A process's first store joins the job that the environment
    describes; with no settings at all, the job is this process alone.
    """

    def __init__(self, name: str = "dist_sync") -> None:
        if name not in TYPES:
            raise kvlane.UsageError(f"the type is {name!r}, but must be one of: {', '.join(TYPES)}")
        #: The process's node, which all its stores share.
        self.node = _job.node()
        self._type = name
        self._sync = "async" not in name
        self._slots: dict[Key, Slot] = {}
        self._compression: dict[str, Any] = {}
        self._number: int | None = None
        # The parameters of the Trainer or Module that uses this store, in worker 0's order.
        self._entries: list[Entry] = []
        # Trainer.load_states reads `_updater.optimizer`.
        self._updater: Optimizer | None = None

    def __del__(self) -> None:
        """There is no store of MXNet's to free. The next store to get keys frees this one's."""

    @property
    def type(self) -> str:
        return self._type

    @property
    def rank(self) -> int:
        return self.node.rank

    @property
    def num_workers(self) -> int:
        return self.node.num_workers

    @staticmethod
    def is_capable(capability: str) -> bool:
        if capability.lower() != mx.kv.KVStoreBase.OPTIMIZER:
            raise kvlane.UsageError(f"the capability {capability!r} is unknown")
        return True

    def init(self, key: Any, value: Any) -> None:
        """Gives keys worker 0's values. Every worker makes the same calls, in one order.

        A key whose value is row_sparse is a table on the servers.
        """
        _job.raise_failure()
        for name, (first, *_) in sorted(by_key(key, value).items(), key=lambda item: str(item[0])):
            slot = self._slots.get(name) or self._declare_new(name, first)
            with mx.autograd.pause():
                slot.start_from(first)

    def broadcast(self, key: Any, value: Any, out: Any, priority: int = 0) -> None:
        """`init`, and then `pull`."""
        self.init(key, value)
        self.pull(key, out, priority, ignore_sparse=False)

    def push(self, key: Any, value: Any, priority: int = 0) -> None:
        """Pushes each key's value, or the sum of its list of values."""
        self._exchange(by_key(key, value), {}, priority)

    def pull(
        self, key: Any, out: Any = None, priority: int = 0, ignore_sparse: bool = True
    ) -> None:
        """Copies each key's value to its array, or to each of its list of arrays.

        As in MXNet, row_sparse arrays are left as they are unless `ignore_sparse` is false.
        """
        outs = {
            name: [each for each in arrays if not (ignore_sparse and _sparse.is_sparse(each))]
            for name, arrays in by_key(key, out).items()
        }
        self._exchange({}, {name: arrays for name, arrays in outs.items() if arrays}, priority)

    def pushpull(self, key: Any, value: Any, out: Any = None, priority: int = 0) -> None:
        """`push` and `pull` in one request. With no `out`, the result replaces `value`."""
        values = by_key(key, value)
        self._exchange(values, values if out is None else by_key(key, out), priority)

    def row_sparse_pull(
        self, key: Any, out: Any = None, priority: int = 0, row_ids: Any = None
    ) -> None:
        """Leaves in each row_sparse array just the rows that `row_ids` names, once those are known.

        That is one array of ids for all, or one for each array of `out`. Ids may be repeated.
        """
        _job.raise_failure()
        pulls = []
        for name, ids, outs in with_row_ids(key, out, row_ids):
            slot = self._slot(name)
            slot.check(outs, converts=True)
            if not all(map(_sparse.is_sparse, outs)):
                raise ArgumentError(f"key {name!r} has a dense out: use pull, or a row_sparse one")
            checked = _sparse.checked_ids(slot.key.name, ids, slot.shape[0])
            pulls.append((slot, np.unique(checked), outs))
        with mx.autograd.pause():
            for slot, ids, outs in pulls:
                slot.pull_rows(ids, outs, priority)

    def set_gradient_compression(self, compression_params: Mapping[str, Any]) -> None:
        """{"type": "2bit", "threshold": 0.5}, or {"type": "bf16"}; before the first `init`."""
        if self._slots:
            raise kvlane.UsageError("gradient compression must be set before the first key's init")
        rest = dict(compression_params)
        kind, threshold = rest.pop("type", None), rest.pop("threshold", None)
        if rest or kind not in ("2bit", "bf16", "none"):
            raise kvlane.UsageError(
                f"compression_params is {compression_params}, but takes a 'type', which is '2bit', "
                "'bf16' or 'none', and for '2bit' a 'threshold'"
            )
        if threshold is not None and not float(threshold) > 0:
            raise kvlane.UsageError(f"the threshold is {threshold}, but must be above 0")
        self._compression = {"compression": kind, "threshold": threshold and float(threshold)}

    def set_optimizer(self, optimizer: Any) -> None:
        """Has the servers run it, or the workers if the servers lack it. Every worker calls this.

        Each push takes the settings that it has by then. Another object starts with fresh state.
        """
        if self._updater is None or self._updater.optimizer is not optimizer:
            self._use(place(optimizer, self._sync), type(optimizer).__name__)

    def save_optimizer_states(self, fname: str, dump_optimizer: bool = False) -> None:
        """Writes the states to a file that MXNet reads too. One worker may call this alone."""
        optimizer = self._settle("save")
        _states.save(fname, self._stateful(), optimizer, dump_optimizer)

    def load_optimizer_states(self, fname: str) -> None:
        """Loads the saved states, and leaves the weights as they are. Every worker calls this."""
        optimizer = self._settle("load")
        _states.load(fname, self._stateful(), optimizer, self._sync)

    def _barrier(self) -> None:
        """Private in MXNet, but its only barrier, and so widely used."""
        self.node.barrier()

    def _set_updater(self, updater: Callable[[Key, NDArray, NDArray], object]) -> None:
        """Private too, but in MXNet's tutorial. It gets the key, the sum and the value."""
        self._use(WorkerOptimizer(updater), "an updater that is a function")

    def _send_command_to_servers(self, _head: int, _body: str) -> None:
        raise kvlane.UsageError("kvlane's servers take no commands of MXNet's")

    def _use(self, optimizer: Optimizer, name: str) -> None:
        if isinstance(optimizer, WorkerOptimizer) and not self._sync:
            raise kvlane.UsageError(
                f"{self._type} needs the optimizer on the servers, which run SGD, NAG, Adam, "
                f"AdaGrad and Ftrl, but not {name}. With 'dist_sync' it runs on the workers"
            )
        self._updater = optimizer

    def _for_a_model(self) -> KVStore:
        """Each model needs keys and an optimizer of its own, so a used store gives a new one."""
        if not self._slots:
            return self
        store = KVStore(self._type)
        store._compression = self._compression
        return store

    def _declare_new(self, name: Key, like: NDArray) -> Slot:
        text = str(name)
        is_number = text.isascii() and text.removeprefix("-").isdigit()
        twin = text if name != text else int(text) if is_number else None
        if twin in self._slots and str(twin) == text:
            raise ArgumentError(f"a store can't have both {twin!r} and {name!r} as keys")
        return self._declare(name, f"/{name}", like)

    def _declare(self, name: Key, suffix: str, like: NDArray, by_rows: bool = False) -> Slot:
        """`by_rows` asks for a table even if the value is dense."""
        if name in self._slots:  # It moves to a table, or a start failed half-way.
            self._slots.pop(name).free()
        if self._number is None:
            _free_unused_keys()
            self._number = next(_numbers)
            _filled.append((weakref.ref(self), self._slots))
        full_name = f"mxnet{self._number}{suffix}"
        options: dict[str, Any] = {
            "mode": "sync" if self._sync else "async",
            # Whether the optimizer will ask for multi_precision may not be known yet.
            "master_copy": like.dtype == np.float16,
        }
        if by_rows or _sparse.is_sparse(like):
            table = self.node.declare_table(full_name, like.shape[1:], like.dtype, **options)
            self._slots[name] = TableSlot(table, like.shape[0], like.stype, self._sync)
        else:
            options.update(self._compression)
            key = self.node.declare(full_name, like.shape, like.dtype, **options)
            self._slots[name] = DenseSlot(key, self._sync)
        return self._slots[name]

    def _slot(self, name: Key) -> Slot:
        if name not in self._slots:
            raise ArgumentError(f"key {name!r} needs an init or a broadcast first")
        return self._slots[name]

    def _exchange(
        self, values: dict[Key, list[NDArray]], outs: dict[Key, list[NDArray]], priority: int
    ) -> None:
        _job.raise_failure()
        if values:
            self._check_it_can_push()
        for name, arrays in (*values.items(), *outs.items()):
            self._slot(name).check(arrays)

        with mx.autograd.pause():
            for name, arrays in values.items():
                if self._sync and not self._entries and self._needs_a_table(name, arrays):
                    self._move_to_a_table(name)
                self._check_gradients(name, arrays)
            for name in values or outs:
                slot, updater = self._slots[name], self._updater
                step = updater.next_step(name, slot.stype) if values and updater else None
                slot.exchange(values.get(name), outs.get(name, []), priority, step)

    def _needs_a_table(self, name: Key, gradients: list[NDArray]) -> bool:
        """Whether a dense key would update rows that the optimizer should leave alone."""
        return (
            isinstance(self._slots[name], DenseSlot)
            and bool(gradients)
            and all(map(_sparse.is_sparse, gradients))
            and self._updater is not None
            and not self._updater.takes_sparse_as_dense(name)
        )

    def _check_gradients(self, name: Key, gradients: list[NDArray]) -> None:
        if self._needs_a_table(name, gradients):
            raise ArgumentError(
                f"key {name!r} started as a dense key, which can't update only the rows of a "
                "row_sparse gradient. Init it with a row_sparse value, or give the parameter a "
                "row_sparse gradient from the start"
            )

    def _move_to_a_table(self, name: Key) -> None:
        _meeting.meet(f"the first row_sparse push of key {name!r}")
        dense, server = self._slots[name], self._updater
        value, state = _sparse.whole(dense.get(), "default"), None
        if isinstance(server, ServerOptimizer) and dense.last and dense.last.owner == server.serial:
            state = dense.read_state(server.plane_count), server.holder(name)
        table = self._declare(name, f":{name}", value, by_rows=True)
        table.start_from(value)
        if state:
            table.write_state(*state)

    def _check_it_can_push(self) -> None:
        if not self._sync and self._updater is None:
            raise kvlane.UsageError(
                f"{self._type} can't sum the workers' gradients, so it needs the optimizer on the "
                "servers: call set_optimizer, and leave MXNET_UPDATE_ON_KVSTORE unset"
            )

    def _stateful(self) -> list[Entry]:
        slots = sorted(self._slots.items(), key=lambda item: str(item[0]))
        return self._entries or [
            Entry(name, name, Identity(str(name), slot.shape), slot) for name, slot in slots
        ]

    def _settle(self, verb: str) -> Optimizer:
        """Saving and loading must follow the steps that the engine still holds."""
        if self._updater is None or self._updater.optimizer is None:
            raise kvlane.UsageError(f"there are no states to {verb}: set_optimizer wasn't called")
        _engine.drain()
        _job.raise_failure()
        return self._updater


def _free_unused_keys() -> None:
    """Of stores that are gone, such as those of a script that makes a Trainer for each epoch."""
    for store, slots in _filled:
        while store() is None and slots:
            slots.popitem()[1].free()
    _filled[:] = [each for each in _filled if each[0]() is not None or each[1]]
