"""The store that Trainer and Module call."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Union

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

import kvlane

from . import _engine, _job, _states
from ._names import Identity
from ._optimizer import ServerOptimizer
from ._slot import Entry, Slot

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

_Key = Union[int, str]
_NO_SPARSE = "kvlane.mxnet takes only dense arrays: use stype='default' and sparse_grad=False"

# Stores are numbered as they get their first keys.
_numbers = itertools.count()
# This keeps their buffers for operations that the engine has yet to run.
_filled: list[tuple[weakref.ref[KVStore], dict[_Key, Slot]]] = []


class KVStore(mx.kv.KVStoreBase):  # type: ignore[misc]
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
        self._slots: dict[_Key, Slot] = {}
        self._compression: dict[str, Any] = {}
        self._number: int | None = None
        # The parameters of the Trainer or Module that uses this store, in worker 0's order.
        self._entries: list[Entry] = []
        # Trainer.load_states reads `_updater.optimizer`.
        self._updater: ServerOptimizer | None = None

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
        """Gives keys worker 0's values. Every worker makes the same calls, in one order."""
        _job.raise_failure()
        for name, (first, *_) in sorted(_by_key(key, value).items(), key=lambda item: str(item[0])):
            slot = self._slots.get(name) or self._declare(name, f"/{name}", first)
            with mx.autograd.pause():
                slot.start_from(first)

    def broadcast(self, key: Any, value: Any, out: Any, priority: int = 0) -> None:
        """`init`, and then `pull`."""
        self.init(key, value)
        self.pull(key, out, priority)

    def push(self, key: Any, value: Any, priority: int = 0) -> None:
        """Pushes each key's value, or the sum of its list of values."""
        self._exchange(_by_key(key, value), {}, priority)

    def pull(
        self, key: Any, out: Any = None, priority: int = 0, ignore_sparse: bool = True
    ) -> None:
        """Copies each key's value to its array, or to each of its list of arrays."""
        self._exchange({}, _by_key(key, out), priority)

    def pushpull(self, key: Any, value: Any, out: Any = None, priority: int = 0) -> None:
        """`push` and `pull` in one request. With no `out`, the result replaces `value`."""
        values = _by_key(key, value)
        self._exchange(values, values if out is None else _by_key(key, out), priority)

    def row_sparse_pull(self, *_arguments: Any, **_keywords: Any) -> None:
        raise kvlane.UsageError(_NO_SPARSE)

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
        """Has the servers run it. Every worker calls this.

        Each push takes the settings that it has by then. Another object starts with fresh state.
        """
        if self._updater is None or self._updater.optimizer is not optimizer:
            self._updater = ServerOptimizer(optimizer)

    def save_optimizer_states(self, fname: str, dump_optimizer: bool = False) -> None:
        """Writes the states to a file that MXNet reads too. One worker may call this alone."""
        server = self._settle("save")
        _states.save(fname, self._stateful(), server, dump_optimizer)

    def load_optimizer_states(self, fname: str) -> None:
        """Loads the saved states, and leaves the weights as they are. Every worker calls this."""
        server = self._settle("load")
        _states.load(fname, self._stateful(), server, self._sync)

    def _barrier(self) -> None:
        """Private in MXNet, but its only barrier, and so widely used."""
        self.node.barrier()

    def _for_a_model(self) -> KVStore:
        """Each model needs keys and an optimizer of its own, so a used store gives a new one."""
        if not self._slots:
            return self
        store = KVStore(self._type)
        store._compression = self._compression
        return store

    def _declare(self, name: _Key, suffix: str, like: NDArray) -> Slot:
        if name in self._slots:  # from a start that failed half-way
            self._slots.pop(name).free()
        if self._number is None:
            _free_unused_keys()
            self._number = next(_numbers)
            _filled.append((weakref.ref(self), self._slots))
        key = self.node.declare(
            f"mxnet{self._number}{suffix}",
            like.shape,
            like.dtype,
            mode="sync" if self._sync else "async",
            # Whether the optimizer will ask for multi_precision may not be known yet.
            master_copy=like.dtype == np.float16,
            **self._compression,
        )
        self._slots[name] = Slot(key, self._sync)
        return self._slots[name]

    def _exchange(
        self, values: dict[_Key, list[NDArray]], outs: dict[_Key, list[NDArray]], priority: int
    ) -> None:
        _job.raise_failure()
        if values:
            self._check_it_can_push()
        for name, arrays in (*values.items(), *outs.items()):
            if name not in self._slots:
                raise kvlane.UsageError(f"key {name!r} needs an init or a broadcast first")
            self._slots[name].check(arrays)

        with mx.autograd.pause():
            for name in values or outs:
                step = self._updater.next_step(name) if values and self._updater else None
                self._slots[name].exchange(values.get(name), outs.get(name, []), priority, step)

    def _check_it_can_push(self) -> None:
        if not self._sync and self._updater is None:
            raise kvlane.UsageError(
                f"{self._type} can't sum the workers' gradients, so it needs the optimizer on the "
                "servers: call set_optimizer, and leave MXNET_UPDATE_ON_KVSTORE unset"
            )

    def _stateful(self) -> list[Entry]:
        slots = sorted(self._slots.items(), key=lambda item: str(item[0]))
        return self._entries or [
            Entry(name, name, Identity(str(name), slot.key.shape), slot) for name, slot in slots
        ]

    def _settle(self, verb: str) -> ServerOptimizer:
        """Saving and loading must follow the steps that the engine still holds."""
        if self._updater is None:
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


def _by_key(key: Any, value: Any) -> dict[_Key, list[NDArray]]:
    """MXNet takes a key or a list of them, and for each an array or a list of one per device."""
    keys, values = (key, value) if isinstance(key, (list, tuple)) else ([key], [value])
    if not isinstance(values, (list, tuple)) or len(keys) != len(values):
        raise kvlane.UsageError(f"a list of {len(keys)} keys needs a list of as many values")
    grouped: dict[_Key, list[NDArray]] = {}
    for name, arrays in zip(keys, values):
        if not isinstance(name, (int, str)):
            raise TypeError(f"a key must be an int or a str, not {type(name).__name__}")
        listed = arrays if isinstance(arrays, (list, tuple)) and arrays else [arrays]
        grouped.setdefault(name, []).extend(dense_arrays(name, listed))
    return grouped


def dense_arrays(name: _Key, arrays: Iterable[Any]) -> list[NDArray]:
    checked = []
    for array in arrays:
        if not isinstance(array, NDArray):
            raise TypeError(f"key {name!r} needs an NDArray, not {type(array).__name__}")
        checked.append(array.as_nd_ndarray())  # of an mx.np.ndarray, a view
        if checked[-1].stype != "default":
            raise kvlane.UsageError(f"key {name!r} has a {checked[-1].stype} array. {_NO_SPARSE}")
    return checked
