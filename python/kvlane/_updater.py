"""The settings of an optimizer that runs on the servers."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any, Literal

from . import _core
from ._errors import choose


@dataclass(frozen=True)
class Updater:
    """How pushes change a key's value; docs/updaters.md has the formulas.

    The gradient is the key's sum or mean, times `rescale`, and then clipped to [-clip, clip] unless
    `clip` is 0. SGD, Adam and AdaGrad have MXNet's form, or PyTorch's with `pytorch=True`.
    `epsilon` defaults to 1e-8; AdaGrad's is 1e-7, and 1e-10 in PyTorch's form. The betas default to
    0.9 and 0.999. A "custom" updater is one that the servers' C program registered under `name`.

    `nesterov` is SGD's, `decoupled_decay` row-wise AdaGrad's, and `l1`, `l2` and `beta` are FTRL's.
    The sum of squares of both AdaGrads and of FTRL starts from `initial_accumulator`.

    `dataclasses.replace(updater, learning_rate=...)` gives the next step of a schedule.
    """

    kind: Literal[
        "sgd", "adam", "adamw", "adagrad", "rowwise_adagrad", "ftrl", "assign", "add", "custom"
    ]
    learning_rate: float = 0.0
    weight_decay: float = 0.0
    momentum: float = 0.0
    beta1: float | None = None
    beta2: float | None = None
    epsilon: float | None = None
    rescale: float | None = None
    clip: float = 0.0
    pytorch: bool = False
    name: str | None = None
    nesterov: bool = False
    decoupled_decay: bool = False
    initial_accumulator: float = 0.0
    l1: float = 0.0
    l2: float = 0.0
    beta: float = 0.0

    def _fields(self) -> tuple[Any, ...]:
        """In the order of struct kvl_updater."""
        return (
            self.pytorch,
            self.nesterov,
            self.decoupled_decay,
            choose("the updater's kind", self.kind, _core.UPDATES),
            self.name,
            self.learning_rate,
            self.weight_decay,
            _or_default(self.rescale),
            self.clip,
            self.momentum,
            _or_default(self.beta1),
            _or_default(self.beta2),
            _or_default(self.epsilon),
            self.initial_accumulator,
            self.l1,
            self.l2,
            self.beta,
        )


def _or_default(value: float | None) -> float:
    """In C, 0 asks for the default. A real zero goes as a number too small to have any effect."""
    return 0.0 if value is None else value or sys.float_info.min
