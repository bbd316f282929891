"""The optimizers that the servers can run. Those of torch.optim keep its arguments and defaults."""

from __future__ import annotations

from torch import Tensor
from torch.optim.optimizer import ParamsT

from .. import Node, Updater, UsageError
from ._common import Mode
from ._engine import Settings
from ._optimizer import Optimizer


class SGD(Optimizer):
    """torch.optim.SGD on the servers. `Optimizer` explains the last four arguments."""

    _KIND = "SGD"
    _UNSUPPORTED = ("dampening",)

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
        if nesterov and not momentum > 0:
            raise UsageError(f"nesterov needs a momentum above 0, and this is {momentum}")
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
        momentum, nesterov = float(settings["momentum"]), bool(settings["nesterov"])
        return Updater("sgd", momentum=momentum, nesterov=nesterov)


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
    _UNSUPPORTED = ("lr_decay",)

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
        return Updater(
            "adagrad",
            epsilon=float(settings["eps"]),
            initial_accumulator=float(settings["initial_accumulator_value"]),
        )


class RowwiseAdagrad(Optimizer):
    """Adagrad for embeddings, with one sum for each row: that of its mean squared gradients.

    It is FBGEMM's EXACT_ROWWISE_ADAGRAD. `Optimizer` explains the last four arguments.
    """

    _KIND = "RowwiseAdagrad"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        *,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-8,
        decoupled_weight_decay: bool = False,
        maximize: bool = False,
        node: Node,
        mode: Mode = "sync",
        staleness: int = 0,
        name: str | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "eps": eps,
            "decoupled_weight_decay": decoupled_weight_decay,
            "maximize": maximize,
        }
        super().__init__(params, defaults, node, mode, staleness, name)

    def _formula(self, settings: Settings) -> Updater:
        return Updater(
            "rowwise_adagrad",
            epsilon=float(settings["eps"]),
            initial_accumulator=float(settings["initial_accumulator_value"]),
            decoupled_decay=bool(settings["decoupled_weight_decay"]),
        )


class Ftrl(Optimizer):
    """FTRL-Proximal on the servers. `Optimizer` explains the last four arguments."""

    _KIND = "Ftrl"
    _UNSUPPORTED = ("weight_decay",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        *,
        l1: float = 0,
        l2: float = 0,
        beta: float = 0,
        initial_accumulator_value: float = 0.1,
        maximize: bool = False,
        node: Node,
        mode: Mode = "sync",
        staleness: int = 0,
        name: str | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "l1": l1,
            "l2": l2,
            "beta": beta,
            "initial_accumulator_value": initial_accumulator_value,
            "maximize": maximize,
        }
        super().__init__(params, defaults, node, mode, staleness, name)

    def _formula(self, settings: Settings) -> Updater:
        return Updater(
            "ftrl",
            l1=float(settings["l1"]),
            l2=float(settings["l2"]),
            beta=float(settings["beta"]),
            initial_accumulator=float(settings["initial_accumulator_value"]),
        )


def _adam(settings: Settings) -> Updater:
    decoupled = settings["decoupled_weight_decay"]
    beta1, beta2 = map(float, settings["betas"])
    epsilon = float(settings["eps"])
    return Updater("adamw" if decoupled else "adam", beta1=beta1, beta2=beta2, epsilon=epsilon)
