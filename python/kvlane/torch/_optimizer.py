"""torch.optim's interface to an optimizer on the servers; _optimizers.py has the kinds."""

# mypy: allow-subclassing-any, allow-untyped-calls, allow-untyped-decorators

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, NoReturn, overload

import torch
import torch.distributed as dist
from torch.amp.grad_scaler import OptState
from torch.distributed.algorithms.join import Joinable, JoinHook
from torch.optim.optimizer import ParamsT

from .. import Node, Updater, UsageError
from ._common import Mode, callers
from ._engine import Engine, Settings
from ._join import Follower, find_models, model_of
from ._state_dict import fit, labels_of


class Optimizer(torch.optim.Optimizer, Joinable):
    """The base of the optimizers that run on the servers. The model needs no DDP.

    Every worker makes the same optimizers in the same order, and gets the lowest rank's parameters.
    With mode="sync" a step applies the workers' mean gradient. With "async" it applies this
    worker's at once, unless that would put it over `staleness` steps ahead of the slowest; 0 is no
    bound. `name` begins the names of the keys, and is by default "optimizer0", "optimizer1" and so
    on.
    """

    #: The name of its class, which checkpoints record.
    _KIND: str
    #: Its arguments that must keep their default, which is 0, False or None.
    _UNSUPPORTED: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        params: ParamsT,
        defaults: Settings,
        node: Node,
        mode: Mode,
        staleness: int,
        name: str | None,
    ) -> None:
        if mode not in ("sync", "async"):
            raise UsageError(f"mode is {mode!r}, but must be one of: sync, async")
        if staleness < 0 or (staleness and mode == "sync"):
            raise UsageError(f'staleness is {staleness}; it must be 0, or above with mode="async"')
        self._engine = Engine(self, node, name, mode, staleness)
        self._has_keys = False
        try:
            torch.optim.Optimizer.__init__(self, params, defaults)
            Joinable.__init__(self)
            self._engine.attach(self.param_groups)
        except BaseException:
            self.close()
            raise
        self._has_keys = True
        find_models(self._engine)

    @property
    def state(self) -> Any:
        """Fetched from the servers. Changes to it take effect at the next step."""
        self._engine.check_open()
        return self._engine.state.get(self._engine.parts)

    @state.setter
    def state(self, state: Any) -> None:
        self._engine.state.replace(self._engine.parts, state)

    def add_param_group(self, param_group: Settings) -> None:
        """As in torch.optim, but every worker calls it, and gets the lowest rank's values."""
        self._engine.check_open()
        super().add_param_group(param_group)
        if self._has_keys:
            try:
                self._engine.attach([param_group])
            except BaseException:
                self.param_groups.pop()
                raise
            find_models(self._engine)

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Pushes the gradients, and replaces the parameters with the servers' new values."""
        self._engine.check_open()
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with self._engine.state.lock:
            self._engine.step()
        return loss

    def average_gradients(self) -> None:
        """Makes each `.grad` the workers' mean, as DDP's backward does. Every worker calls it.

        A step doesn't need this. It lets a model without DDP inspect or change the mean.
        """
        self._engine.average(lambda part: True)

    def state_dict(self) -> Settings:
        """A copy in torch.optim's form, with the parameters' "names". Any worker may call it."""
        engine = self._engine
        with engine.state.lock:
            engine.state.expire(but=engine.state.edits())
            saved: Settings = super().state_dict()
            saved["state"] = copy.deepcopy(saved["state"])
            engine.state.expire(but=engine.state.edits())
        if not any(part.ambiguous for part in engine.parts):
            saved["names"] = {
                index: label
                for group, packed in zip(self.param_groups, saved["param_groups"])
                for index, label in zip(packed["params"], labels_of(engine, group))
                if label is not None
            }
        return saved

    def load_state_dict(self, state_dict: Settings) -> None:
        """Takes ours or torch.optim's, by name where it has names, on one worker or on all."""
        self._engine.check_open()
        state_dict = state_dict.copy()
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = before(self, state_dict) or state_dict
        self.param_groups, entries = fit(self._engine, state_dict)
        self.state = defaultdict(dict, entries)
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def close(self) -> None:
        """Frees the keys and their state, once every worker has called it. The parameters stay.

        Only a job that makes optimizer after optimizer needs this.
        """
        self._engine.close()

    def join_hook(self, **options: Any) -> JoinHook:
        """For Join. A step is the mean over the workers that still have inputs."""
        return Follower(self._engine, self, options.get("divide_by_initial_world_size", False))

    @property
    def join_device(self) -> torch.device:
        """Join needs the same of all its joinables, and one that the process group takes."""
        if (model := model_of(self._engine)) is not None:
            return torch.device(model.device)
        return next((part.parameter.device for part in self._engine.parts), torch.device("cpu"))

    @property
    def join_process_group(self) -> Any:
        model = model_of(self._engine)
        return dist.group.WORLD if model is None else model.process_group

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler.step asks this just before it decides whether to skip the step.

        It has no other hook, so this is where the workers pool their overflows. It then skips, and
        lowers its scale, on all of them or on none.
        """
        frame = next(callers("torch.amp.grad_scaler"), None)
        if frame and frame.f_code.co_name == "step":
            scaler, optimizer = frame.f_locals["self"], frame.f_locals["optimizer"]
            record = scaler._per_optimizer_states[id(optimizer)]
            if record["stage"] is OptState.READY:
                scaler.unscale_(optimizer)
            overflow = self._engine.agree_on_overflow(any(record["found_inf_per_device"].values()))
            record["found_inf_per_device"] = {
                torch.device("cpu"): torch.tensor(float(overflow), device="cpu")
            }
        return False

    def __getstate__(self) -> NoReturn:
        raise UsageError("an optimizer on the servers can't be copied, but its state_dict() can")

    def _formula(self, settings: Settings) -> Updater:
        """The kind, and the settings that only it has."""
        raise NotImplementedError

    def _updater(self, settings: Settings) -> Updater:
        for name in (*self._UNSUPPORTED, "foreach", "fused", "differentiable"):
            if settings.get(name):
                raise UsageError(
                    f"{type(self).__name__} on the servers doesn't support {name}={settings[name]}"
                )
        return replace(
            self._formula(settings),
            pytorch=True,
            learning_rate=float(settings["lr"]),
            weight_decay=float(settings.get("weight_decay", 0)),
            rescale=-1.0 if settings["maximize"] else 1.0,
        )
