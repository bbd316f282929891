"""How an optimizer steps on the servers; _optimizers.py has the kinds."""

# mypy: allow-subclassing-any, allow-untyped-calls, allow-untyped-decorators

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NoReturn, overload

import torch
from torch.optim.optimizer import ParamsT

from .. import Future, Key, Node, Op, Updater, UsageError
from ._common import Mode, Registry, check_dtype, check_on_cpu, count_members, wait_for_members
from ._embedding import Rows
from ._weights import Weights

Settings = dict[str, Any]

# Gradients leave in batches of this size, so that the servers work while the rest is copied.
_BATCH_BYTES = 4 << 20


@dataclass
class _Group:
    """The servers' side of one parameter group."""

    members: int
    weights: list[Weights] = field(default_factory=list)
    tables: list[Rows] = field(default_factory=list)
    sent: Updater | None = None


class Optimizer(torch.optim.Optimizer):
    """The base of the optimizers that run on the servers. The model needs no DDP.

    Every worker makes the same optimizers in the same order, and gets rank 0's parameters. With
    mode="sync" a step applies the workers' mean gradient. With "async" it applies this worker's at
    once, unless that would put it over `staleness` steps ahead of the slowest; 0 is no bound.
    `name` begins the names of the keys, and is by default "optimizer0", "optimizer1" and so on.
    """

    #: Arguments of torch.optim's class that must keep their default, which is 0, False or None.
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
        self._node = node
        self._mode = mode
        self._staleness = staleness
        self._groups: list[_Group] = []
        self._clock: Key | None = None
        self._closed = False
        self._name = OPTIMIZERS.add(node, self, name)
        try:
            super().__init__(params, defaults)
        except BaseException:
            self.close()
            raise

    def add_param_group(self, param_group: Settings) -> None:
        """As in torch.optim, but every worker calls it, and gets rank 0's values."""
        self._check_open()
        super().add_param_group(param_group)
        try:
            self._attach(param_group)
        except BaseException:
            self._detach_groups_from(len(self.param_groups) - 1)
            self.param_groups.pop()
            raise

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Pushes the gradients, and replaces the parameters with the servers' new values."""
        self._check_open()
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            for weights in self._weights():
                weights.check()
            self._publish_edits()
            self._send_settings()
            try:
                self._exchange()
            except BaseException as error:
                # Some keys have taken the step and some have not, and it can't be undone.
                self._node.abort(f"{error!r} in a step of {self._name}")
                raise
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        for rows in self._tables():
            rows.drop_gradients()

    def close(self) -> None:
        """Frees the keys and their state, once every worker has called it. The parameters stay.

        Only a job that makes optimizer after optimizer needs this.
        """
        self._closed = True
        OPTIMIZERS.remove(self._node, self._name)
        self._detach_groups_from(0)
        self._release_clock()

    def state_dict(self) -> NoReturn:
        """Refused, since it would lack the state."""
        raise UsageError("this optimizer's state is on the servers; use kvlane.torch.save")

    def load_state_dict(self, state_dict: Settings) -> NoReturn:
        """Refused, since the state would not reach the servers."""
        raise UsageError("this optimizer's state is on the servers; use kvlane.torch.restore")

    def __getstate__(self) -> NoReturn:
        self.state_dict()

    def _formula(self, settings: Settings) -> Updater:
        """The kind, and the settings that only it has."""
        raise NotImplementedError

    def _updater(self, settings: Settings) -> Updater:
        for name in (*self._UNSUPPORTED, "foreach", "fused", "differentiable"):
            if settings[name]:
                raise UsageError(
                    f"{type(self).__name__} on the servers doesn't support {name}={settings[name]}"
                )
        return replace(
            self._formula(settings),
            pytorch=True,
            learning_rate=float(settings["lr"]),
            weight_decay=float(settings["weight_decay"]),
            rescale=-1.0 if settings["maximize"] else 1.0,
        )

    def _check_open(self) -> None:
        if self._closed:
            raise UsageError(f'the optimizer "{self._name}" is closed')

    def _weights(self) -> list[Weights]:
        return [weights for group in self._groups for weights in group.weights]

    def _tables(self) -> list[Rows]:
        return [rows for group in self._groups for rows in group.tables]

    @torch.no_grad()
    def _attach(self, settings: Settings) -> None:
        self._updater(settings)
        number, parameters = len(self._groups), settings["params"]
        labels = settings.get("param_names") or [f"{number}.{i}" for i in range(len(parameters))]
        named = {f"{self._name}/{label}": each for label, each in zip(labels, parameters)}
        taken = {weights.key.name for weights in self._weights()}
        if len(set(named.values())) < len(parameters) or not taken.isdisjoint(named):
            raise UsageError(f'the optimizer "{self._name}" was given a parameter or a name twice')
        for name, parameter in named.items():
            check_on_cpu(parameter, f'the parameter "{name}"')
            check_dtype(parameter.dtype, f'the parameter "{name}"')

        members = count_members(
            self._node,
            self._name,
            repr([(name, each.shape, each.dtype) for name, each in named.items()]),
            f'the workers gave group {number} of the optimizer "{self._name}" parameters that '
            "differ in number, name, shape or type",
        )
        group = _Group(members)
        self._groups.append(group)
        for name, parameter in named.items():
            if rows := Rows.of(parameter):
                if rows.has_optimizer:
                    raise UsageError(f'the embedding "{rows.key.name}" already has an optimizer')
                rows.has_optimizer = True
                group.tables.append(rows)
            elif parameter.numel():
                group.weights.append(Weights(self._node, name, parameter, self._mode))
        self._send_settings()  # First, so that a refusal leaves nobody waiting for a value.
        self._publish_edits()
        self._pull(group.weights)
        self._start_together()

    def _start_together(self) -> None:
        """Or a fast worker could change, or drop, a key that a slow one has yet to declare."""
        if self._staleness:
            self._clock_key()
        wait_for_members(self._node, self._name)

    def _detach_groups_from(self, first: int) -> None:
        while len(self._groups) > first:
            group = self._groups.pop()
            for rows in group.tables:
                rows.has_optimizer = False
            if not self._node.closed:
                for weights in group.weights:
                    weights.key.undeclare()

    def _publish_edits(self) -> None:
        if self._node.rank == 0:
            for weights in self._weights():
                weights.publish_edit()

    def _send_settings(self) -> None:
        """Those that have changed: a scheduler writes to the groups, and tells nobody."""
        for settings, group in zip(self.param_groups, self._groups):
            updater = self._updater(settings)
            if updater == group.sent:
                continue
            # Not the key's mean: as in DDP, a worker with no gradient counts as one of zeros.
            averaging = replace(updater, rescale=(updater.rescale or 1) / group.members)
            parts: list[Weights | Rows] = [*group.weights, *group.tables]
            changes = [
                part.key.start_set_updater(averaging if part.mode == "sync" else updater)
                for part in parts
            ]
            for error in [change.exception() for change in changes]:
                if error:
                    raise error
            group.sent = updater

    def _clock_key(self) -> Key:
        """One key bounds the staleness of all, since a parameter can go without gradients."""
        if self._clock is None:
            self._clock = self._node.declare(
                self._name, 1, "uint8", mode="async", staleness=self._staleness
            )
        return self._clock

    def _release_clock(self) -> None:
        if self._clock and not self._node.closed:
            self._clock.undeclare()
        self._clock = None

    def _exchange(self) -> None:
        if self._staleness:
            self._clock_key().push(bytes(1))  # which waits for the slowest
        started: list[tuple[Future, list[Weights]]] = []
        ops: list[Op] = [push for rows in self._tables() if (push := rows.take_push())]
        batch: list[Weights] = []
        batch_bytes = 0
        for weights in self._weights():
            if op := weights.step():
                ops.append(op)
                batch.append(weights)
                batch_bytes += weights.nbytes
            if batch_bytes >= _BATCH_BYTES:
                started.append((self._node.submit(ops), batch))
                ops, batch, batch_bytes = [], [], 0
        if ops:
            started.append((self._node.submit(ops), batch))
        _receive(started)

    def _pull(self, wanted: list[Weights]) -> None:
        if wanted:
            _receive([(self._node.submit(weights.pull() for weights in wanted), wanted)])

    @torch.no_grad()
    def _prepare_checkpoint(self) -> list[Settings]:
        """Brings the servers up to date, and gives the groups' settings."""
        self._publish_edits()
        return [
            {name: value for name, value in group.items() if name not in ("params", "param_names")}
            for group in self.param_groups
        ]

    @torch.no_grad()
    def _adopt_checkpoint(self, saved: list[Settings]) -> None:
        """After the servers have loaded it."""
        for group, settings in zip(self.param_groups, saved):
            group.update(settings)
        for attached in self._groups:
            attached.sent = None  # The saved updaters may be for another number of workers.
        self._pull(self._weights())
        self._send_settings()


def _receive(started: list[tuple[Future, list[Weights]]]) -> None:
    for future, batch in started:
        future.result()
        for weights in batch:
            weights.receive()
    for _, batch in started:
        for weights in batch:
            weights.mark_unedited()


OPTIMIZERS: Registry[Optimizer] = Registry("optimizer")
