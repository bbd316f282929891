"""The store that Trainer and Module call."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, Union

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

import kvlane

from . import _engine, _job
from ._optimizer import ON_WORKERS, ServerOptimizer
from ._slot import Slot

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

# The stores that have keys. Every Trainer counts its keys from 0, so their places here tell them
# apart. The list also keeps their buffers for operations that the engine has yet to run.
_filled: list[KVStore] = []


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
        """Gives keys worker 0's values. Every worker calls it, with the keys in the same order."""
        _job.raise_failure()
        for name, (first, *_) in _by_key(key, value).items():
            slot = self._slots.get(name) or self._declare(name, first)
            slot.check([first])
            with mx.autograd.pause():
                slot.gather([first])
            slot.wait()
            if self._sync:
                slot.key.broadcast(slot.buffer)
                continue
            if self.rank == 0:
                slot.key.set(slot.buffer)
            self.node.barrier()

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
        """Has the servers write a checkpoint into the folder `fname`. Every worker calls this."""
        blob = self._settle("save").dump(dump_optimizer)
        self.node.save(os.path.abspath(fname), blob)

    def load_optimizer_states(self, fname: str) -> None:
        """Loads the saved states, and leaves the weights as they are. Every worker calls this."""
        optimizer = self._settle("load")
        self.node.barrier()
        keys = [slot.key for slot in self._slots.values()] if self.rank == 0 else []
        weights = [key.pull() for key in keys]
        blob = self.node.restore(os.path.abspath(fname))
        for key, weight in zip(keys, weights):
            # A needless set would round away what the master copy has beyond float16.
            if not np.array_equal(key.pull(), weight):
                key.set(weight)
        self.node.barrier()
        for slot in self._slots.values():
            slot.adopt_state()
        optimizer.load(blob, fname)

    def _barrier(self) -> None:
        """Private in MXNet, but its only barrier, and so widely used."""
        self.node.barrier()

    def _declare(self, name: _Key, like: NDArray) -> Slot:
        if self not in _filled:
            _filled.append(self)
        key = self.node.declare(
            f"mxnet{_filled.index(self)}/{name}",
            like.shape,
            like.dtype,
            mode="sync" if self._sync else "async",
            # Whether the optimizer will ask for multi_precision may not be known yet.
            master_copy=like.dtype == np.float16,
            **self._compression,
        )
        self._slots[name] = Slot(key)
        return self._slots[name]

    def _exchange(
        self, values: dict[_Key, list[NDArray]], outs: dict[_Key, list[NDArray]], priority: int
    ) -> None:
        _job.raise_failure()
        if values and not self._sync and self._updater is None:
            raise kvlane.UsageError(
                f"{self._type} can't sum the workers' gradients, so it needs the optimizer on the "
                "servers: call set_optimizer, and leave MXNET_UPDATE_ON_KVSTORE unset"
            )
        for name, arrays in (*values.items(), *outs.items()):
            if name not in self._slots:
                raise kvlane.UsageError(f"key {name!r} needs an init or a broadcast first")
            self._slots[name].check(arrays)

        with mx.autograd.pause():
            for name in values or outs:
                slot = self._slots[name]
                if values:
                    updater = self._updater.next_step(name) if self._updater else None
                    slot.gather(values[name])
                    start = slot.key.start_pushpull if outs else slot.key.start_push
                    slot.schedule(start, priority, updater, self._updater)
                else:
                    slot.schedule(slot.key.start_pull, priority)
                slot.scatter(outs.get(name, []))

    def _settle(self, verb: str) -> ServerOptimizer:
        """Prepares for a checkpoint, which must follow the steps that the engine still holds."""
        if self._updater is None:
            raise kvlane.UsageError(f"there are no states to {verb}: set_optimizer wasn't called")
        if any(store is not self for store in _filled):
            raise kvlane.UsageError(
                f"can't {verb} the states of one store among {len(_filled)}, since a checkpoint "
                "covers the whole job. " + ON_WORKERS
            )
        _engine.drain()
        _job.raise_failure()
        return self._updater


def _by_key(key: Any, value: Any) -> dict[_Key, list[NDArray]]:
    """MXNet takes a key or a list of them, and for each an array or a list of one per device."""
    keys, values = (key, value) if isinstance(key, (list, tuple)) else ([key], [value])
    if not isinstance(values, (list, tuple)) or len(keys) != len(values):
        raise kvlane.UsageError(f"a list of {len(keys)} keys needs a list of as many values")
    grouped: dict[_Key, list[NDArray]] = {}
    for name, arrays in zip(keys, values):
        if not isinstance(name, (int, str)):
            raise TypeError(f"a key must be an int or a str, not {type(name).__name__}")
        for array in arrays if isinstance(arrays, (list, tuple)) and arrays else [arrays]:
            if not isinstance(array, NDArray):
                raise TypeError(f"key {name!r} needs an NDArray, not {type(array).__name__}")
            classic = array.as_nd_ndarray()  # of an mx.np.ndarray, a view
            if classic.stype != "default":
                raise kvlane.UsageError(f"key {name!r} has a {classic.stype} array. {_NO_SPARSE}")
            grouped.setdefault(name, []).append(classic)
    return grouped
