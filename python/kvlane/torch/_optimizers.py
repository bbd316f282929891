"""The optimizers of torch.optim that the servers can run, with the same arguments and defaults."""

from __future__ import annotations

from torch import Tensor
from torch.optim.optimizer import ParamsT

from .. import Node, Updater
from ._common import Mode
from ._engine import Settings
from ._optimizer import Optimizer


class SGD(Optimizer):
    """torch.optim.SGD on the servers. `Optimizer` explains the last four arguments."""

    _KIND = "SGD"
    _UNSUPPORTED = ("dampening", "nesterov")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        node: Node,
        mode: Mode = "sync",
        staleness: int = 0,
        name: str | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "foreach": foreach,
            "differentiable": differentiable,
            "fused": fused,
        }
        super().__init__(params, defaults, node, mode, staleness, name)

    def _formula(self, settings: Settings) -> Updater:
        return Updater("sgd", momentum=float(settings["momentum"]))


class Adam(Optimizer):
    """torch.optim.Adam on the servers. `Optimizer` explains the last four arguments."""

    _KIND = "Adam"
    _UNSUPPORTED = ("amsgrad", "capturable")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        node: Node,
        mode: Mode = "sync",
        staleness: int = 0,
        name: str | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "foreach": foreach,
            "maximize": maximize,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, defaults, node, mode, staleness, name)

    def _formula(self, settings: Settings) -> Updater:
        return _adam(settings)


class AdamW(Optimizer):
    """torch.optim.AdamW on the servers. `Optimizer` explains the last four arguments."""

    _KIND = "AdamW"
    _UNSUPPORTED = ("amsgrad", "capturable")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        node: Node,
        mode: Mode = "sync",
        staleness: int = 0,
        name: str | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": True,
        }
        super().__init__(params, defaults, node, mode, staleness, name)

    def _formula(self, settings: Settings) -> Updater:
        return _adam(settings)


class Adagrad(Optimizer):
    """torch.optim.Adagrad on the servers. `Optimizer` explains the last four arguments."""

    _KIND = "Adagrad"
    _UNSUPPORTED = ("lr_decay", "initial_accumulator_value")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        node: Node,
        mode: Mode = "sync",
        staleness: int = 0,
        name: str | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "lr_decay": lr_decay,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "eps": eps,
            "foreach": foreach,
            "maximize": maximize,
            "differentiable": differentiable,
            "fused": fused,
        }
        super().__init__(params, defaults, node, mode, staleness, name)

    def _formula(self, settings: Settings) -> Updater:
        return Updater("adagrad", epsilon=float(settings["eps"]))


def _adam(settings: Settings) -> Updater:
    decoupled = settings["decoupled_weight_decay"]
    beta1, beta2 = map(float, settings["betas"])
    epsilon = float(settings["eps"])
    return Updater("adamw" if decoupled else "adam", beta1=beta1, beta2=beta2, epsilon=epsilon)
