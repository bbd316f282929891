"""An optimizer of MXNet's, as settings for the servers' updaters."""

from __future__ import annotations

import json
from typing import Any

import mxnet as mx

import kvlane

ON_WORKERS = (
    "Run the optimizer on the workers, with a sync store: give Trainer update_on_kvstore=False, or "
    "for Module set MXNET_UPDATE_ON_KVSTORE=0"
)

# By exact class, since a subclass may compute anything.
_KINDS = {mx.optimizer.SGD: "sgd", mx.optimizer.Adam: "adam", mx.optimizer.AdaGrad: "adagrad"}


class ServerOptimizer:
    """The optimizer stays on the worker, where it counts steps and keeps the schedule."""

    def __init__(self, optimizer: Any) -> None:
        if type(optimizer) not in _KINDS:
            raise kvlane.UsageError(
                f"the servers run SGD, Adam and AdaGrad, but not {type(optimizer).__name__}. "
                + ON_WORKERS
            )
        self.optimizer = optimizer
        self._kind: Any = _KINDS[type(optimizer)]
        self._restored = False

    def next_step(self, key: int | str) -> kvlane.Updater:
        """Counts a step of the key, and gives its settings."""
        optimizer = self.optimizer
        if self._kind == "sgd":
            own = {"momentum": max(optimizer.momentum, 0.0)}
        elif self._kind == "adagrad":
            own = {"epsilon": optimizer.float_stable_eps}
        elif optimizer.begin_num_update and not self._restored:
            raise kvlane.UsageError(
                "Adam on the servers counts its steps from 0, not from begin_num_update, unless "
                "its saved states were loaded. Load them. Or: " + ON_WORKERS
            )
        else:
            own = {name: getattr(optimizer, name) for name in ("beta1", "beta2", "epsilon")}
        optimizer._update_count(key)
        return kvlane.Updater(
            self._kind,
            learning_rate=float(optimizer._get_lr(key)),
            weight_decay=float(optimizer._get_wd(key)),
            rescale=float(optimizer.rescale_grad),
            clip=max(optimizer.clip_gradient or 0.0, 0.0),
            **own,
        )

    def dump(self, with_settings: bool) -> bytes:
        """What a checkpoint needs beside the servers' state. MXNet would pickle it."""
        saved: dict[str, Any] = {"mxnet_optimizer": self._kind}
        if with_settings:
            saved["settings"] = _numbers(self.optimizer)
            saved["schedule"] = _numbers(self.optimizer.lr_scheduler)
            saved["steps"] = list(self.optimizer._index_update_count.items())
        return json.dumps(saved, default=lambda number: number.item()).encode()

    def load(self, blob: bytes, source: str) -> None:
        try:
            saved = json.loads(blob)
            kind = saved["mxnet_optimizer"]
            settings, schedule = (dict(saved.get(part, {})) for part in ("settings", "schedule"))
            steps = {key: int(count) for key, count in saved.get("steps", ())}
        except (ValueError, LookupError, TypeError):
            raise kvlane.CheckpointError(f"{source} wasn't saved by kvlane.mxnet") from None
        if kind != self._kind:
            raise kvlane.CheckpointError(f"{source} holds the state of {kind}, not of {self._kind}")
        _set_numbers(self.optimizer, settings)
        _set_numbers(self.optimizer.lr_scheduler, schedule)
        self.optimizer._index_update_count.update(steps)
        self._restored = True


def _numbers(holder: object) -> dict[str, Any]:
    fields = getattr(holder, "__dict__", {})
    return {name: value for name, value in fields.items() if _is_number(value)}


def _set_numbers(holder: object, numbers: dict[str, Any]) -> None:
    fields = getattr(holder, "__dict__", {})
    fields.update(
        {name: value for name, value in numbers.items() if name in fields and _is_number(value)}
    )


def _is_number(value: object) -> bool:
    return isinstance(value, mx.base.numeric_types)
