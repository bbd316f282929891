"""An optimizer of MXNet's, as settings and state for the servers' updaters."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any, NamedTuple

import mxnet as mx
import numpy as np

import kvlane

if TYPE_CHECKING:
    from numpy.typing import NDArray

ON_WORKERS = (
    "Run the optimizer on the workers, with a sync store: give Trainer update_on_kvstore=False, or "
    "for Module set MXNET_UPDATE_ON_KVSTORE=0"
)

# By exact class, since a subclass may compute anything.
_KINDS = {mx.optimizer.SGD: "sgd", mx.optimizer.Adam: "adam", mx.optimizer.AdaGrad: "adagrad"}
_serials = itertools.count()


class State(NamedTuple):
    """What the servers keep for a key beside its value."""

    planes: list[NDArray[Any]]
    master: NDArray[Any] | None
    steps: int


class Step(NamedTuple):
    updater: kvlane.Updater
    #: The serial number of its ServerOptimizer.
    owner: int
    #: How many steps the optimizer had counted for the key before this one.
    taken: int


class ServerOptimizer:
    """The optimizer stays on the worker, where it counts steps and keeps the schedule."""

    def __init__(self, optimizer: Any) -> None:
        if type(optimizer) not in _KINDS:
            raise kvlane.UsageError(
                f"the servers run SGD, Adam and AdaGrad, but not {type(optimizer).__name__}. "
                + ON_WORKERS
            )
        self.optimizer = optimizer
        self.kind: Any = _KINDS[type(optimizer)]
        self.serial = next(_serials)
        self.plane_count = 2 if self.kind == "adam" else 1

    def count(self, key: int | str) -> int:
        return int(self.optimizer._index_update_count.get(key, self.optimizer.begin_num_update))

    def next_step(self, key: int | str) -> Step:
        """Counts a step of the key, and gives its settings."""
        optimizer, count = self.optimizer, self.count(key)
        if self.kind == "sgd":
            own = {"momentum": max(optimizer.momentum, 0.0)}
        elif self.kind == "adagrad":
            own = {"epsilon": optimizer.float_stable_eps}
        else:
            own = {name: getattr(optimizer, name) for name in ("beta1", "beta2", "epsilon")}
        optimizer._update_count(key)
        updater = kvlane.Updater(
            self.kind,
            learning_rate=float(optimizer._get_lr(key)),
            weight_decay=float(optimizer._get_wd(key)),
            rescale=float(optimizer.rescale_grad),
            clip=max(optimizer.clip_gradient or 0.0, 0.0),
            **own,
        )
        return Step(updater, self.serial, count)

    def holder(self, key: int | str) -> Step:
        """Settings that have all of this kind's state, and are the same on every worker."""
        momentum = 0.5 if self.kind == "sgd" else 0.0
        return Step(kvlane.Updater(self.kind, momentum=momentum), self.serial, self.count(key))

    def to_mxnet(self, state: State) -> Any:
        """In the form of the optimizer's `create_state_multi_precision`."""
        mixed = state.master is not None
        planes = [mx.nd.array(plane, mx.cpu(), plane.dtype) for plane in state.planes]
        inner = tuple(planes) if self.kind == "adam" else planes[0]
        if not mixed:
            return inner
        master = mx.nd.array(state.master, mx.cpu())
        return (inner, master) if self.kind == "sgd" else (master, inner)

    def from_mxnet(self, saved: Any, steps: int) -> State:
        master = None
        if isinstance(saved, tuple) and (self.kind != "adam" or isinstance(saved[1], tuple)):
            master, saved = saved[::-1] if self.kind == "sgd" else saved
        planes = () if saved is None else saved if isinstance(saved, tuple) else (saved,)
        if len(planes) not in (0, self.plane_count):
            raise kvlane.CheckpointError(f"the saved states aren't those of {self.kind}")
        weights = None if master is None else master.asnumpy().astype(np.float32)
        return State([plane.asnumpy() for plane in planes], weights, steps)
