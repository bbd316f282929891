"""An optimizer of MXNet's: as settings and state for the servers' updaters, or on the workers."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Union

import mxnet as mx
import numpy as np

import kvlane

from . import _sparse

if TYPE_CHECKING:
    from numpy.typing import NDArray

# By exact class, since a subclass may compute anything.
_KINDS = {
    mx.optimizer.SGD: "sgd",
    mx.optimizer.NAG: "sgd",
    mx.optimizer.Adam: "adam",
    mx.optimizer.AdaGrad: "adagrad",
    mx.optimizer.Ftrl: "ftrl",
}
_serials = itertools.count()


class State(NamedTuple):
    """What the servers keep for a key beside its value."""

    planes: list[NDArray[Any]]
    master: NDArray[Any] | None
    steps: int


class Step(NamedTuple):
    updater: kvlane.Updater
    #: The serial number of its optimizer.
    owner: int
    #: How many steps the optimizer had counted for the key before this one.
    taken: int = 0
    #: Whether it leaves alone the rows that a sparse gradient lacks, or takes them as zeros.
    is_lazy: bool = True
    #: For a step on the workers. It is given the sum of the gradients, and changes the weight.
    update: Callable[[mx.nd.NDArray, mx.nd.NDArray], object] | None = None
    #: The storage type in which `update` gets the weight.
    stype: str = "default"


class WorkerOptimizer:
    """Every worker runs it, on its own copy of the weights and the states."""

    def __init__(self, updater: Any) -> None:
        self.updater = updater
        self.optimizer = getattr(updater, "optimizer", None)
        self.serial = next(_serials)

    def next_step(self, key: int | str, stype: str) -> Step:
        # Test raises at the end of a row_sparse weight's step, which MXNet's stores ignore.
        stype = "default" if type(self.optimizer) is mx.optimizer.Test else stype
        update = functools.partial(self.updater, key)
        return Step(kvlane.Updater("assign"), self.serial, update=update, stype=stype)

    def takes_sparse_as_dense(self, _key: int | str) -> bool:
        return False


class ServerOptimizer:
    """The optimizer stays on the worker, where it counts steps and keeps the schedule."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.kind: Any = _KINDS[type(optimizer)]
        self.serial = next(_serials)
        self.plane_count = 2 if self.kind in ("adam", "ftrl") else 1
        self._is_nesterov = type(optimizer) is mx.optimizer.NAG

    def count(self, key: int | str) -> int:
        return int(self.optimizer._index_update_count.get(key, self.optimizer.begin_num_update))

    def next_step(self, key: int | str, stype: str) -> Step:
        """Counts a step of the key, whose weight has that storage type, and gives its settings."""
        optimizer, count = self.optimizer, self.count(key)
        own: dict[str, Any] = {"weight_decay": float(optimizer._get_wd(key))}
        if self.kind == "sgd":
            own.update(momentum=max(optimizer.momentum, 0.0), nesterov=self._is_nesterov)
        elif self.kind == "adagrad":
            own.update(epsilon=optimizer.float_stable_eps)
        elif self.kind == "ftrl":
            own = {"l1": optimizer.lamda1, "l2": own["weight_decay"], "beta": optimizer.beta}
        else:
            own.update({name: getattr(optimizer, name) for name in ("beta1", "beta2", "epsilon")})
        optimizer._update_count(key)
        updater = kvlane.Updater(
            self.kind,
            learning_rate=float(optimizer._get_lr(key)),
            rescale=float(optimizer.rescale_grad),
            clip=max(optimizer.clip_gradient or 0.0, 0.0),
            **own,
        )
        return Step(updater, self.serial, count, self._is_lazy(stype))

    def takes_sparse_as_dense(self, key: int | str) -> bool:
        """Whether a dense weight ends the same if its sparse gradient is filled up with zeros."""
        coasts = self.kind == "adam" or (self.kind == "sgd" and self.optimizer.momentum > 0)
        return not self._is_lazy("default") or not (coasts or self.optimizer._get_wd(key))

    def holder(self, key: int | str) -> Step:
        """Settings that have all of this kind's state, and are the same on every worker."""
        own: Any = {"sgd": {"momentum": 0.5}, "ftrl": {"learning_rate": 1.0}}.get(self.kind, {})
        return Step(kvlane.Updater(self.kind, **own), self.serial, self.count(key))

    def to_mxnet(self, state: State, stype: str) -> Any:
        """In the form of the optimizer's `create_state_multi_precision`."""
        of_planes = stype if self._is_lazy(stype) else "default"
        planes = [_sparse.whole(plane, of_planes) for plane in state.planes]
        inner = tuple(planes) if self.plane_count > 1 else planes[0]
        if state.master is None:
            return inner
        master = _sparse.whole(state.master, stype)
        return (inner, master) if self.kind == "sgd" else (master, inner)

    def from_mxnet(self, saved: Any, steps: int) -> State:
        master = None
        if isinstance(saved, tuple) and (self.plane_count == 1 or isinstance(saved[1], tuple)):
            master, saved = saved[::-1] if self.kind == "sgd" else saved
        planes = () if saved is None else saved if isinstance(saved, tuple) else (saved,)
        if len(planes) not in (0, self.plane_count):
            raise kvlane.CheckpointError(f"the saved states aren't those of {self.kind}")
        weights = None if master is None else master.asnumpy().astype(np.float32)
        return State([plane.asnumpy() for plane in planes], weights, steps)

    def _is_lazy(self, stype: str) -> bool:
        """Where MXNet has no sparse kernel, it makes the gradient dense."""
        if self._is_nesterov:
            return not self.optimizer.momentum
        if self.kind == "ftrl":
            return stype == "row_sparse"
        return bool(getattr(self.optimizer, "lazy_update", True))


Optimizer = Union[ServerOptimizer, WorkerOptimizer]


def place(optimizer: Any, sync: bool) -> Optimizer:
    """On the servers if they have it, and else on the workers.

    MXNet's NAG decays its momentum by the new weight, against its own manual and unlike the
    servers. So they run it only where the workers can't.
    """
    if type(optimizer) in _KINDS and not (sync and type(optimizer) is mx.optimizer.NAG):
        return ServerOptimizer(optimizer)
    if not isinstance(optimizer, mx.optimizer.Optimizer):
        raise TypeError(f"an optimizer must be an Optimizer, not {type(optimizer).__name__}")
    return WorkerOptimizer(mx.optimizer.get_updater(optimizer))
