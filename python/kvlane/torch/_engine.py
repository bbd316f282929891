"""One worker's side of an optimizer on the servers: its parts, and the protocol of a step.

A step of sync parts begins with a meeting, one small round. There the workers learn who is still
present, which parameters have gradients, and whether anyone has changed a setting, a weight or the
state. So they all take the same rounds after it, and one with no inputs left can follow them.
"""

# mypy: allow-untyped-calls, allow-untyped-decorators

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from itertools import compress
from numbers import Real
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from .. import Error, Node, OutOfMemoryError, Updater, UsageError
from .._process_group import check_job_is_group
from ._common import Mode, Registry, check_device, check_dtype
from ._edits import Edits
from ._exchange import Exchange
from ._founding import agree, digest_of
from ._names import Label, find_labels, some_of
from ._norm import Term, follow_norm, norm_of_mean
from ._parts import Part, RowsPart, Weights
from ._rounds import gather, release, wait_for_members
from ._rows import Anchor
from ._state import State
from ._team import Ballot, Call, FirstBarrier, Tally, Team

Settings = dict[str, Any]


class Front(Protocol):
    """The optimizer that a program sees."""

    defaults: Settings
    param_groups: list[Settings]
    _KIND: str

    def _updater(self, settings: Settings) -> Updater: ...


class Joining(Protocol):
    """A Join that the optimizer takes part in."""

    divides_by_all: bool

    def notify(self) -> None: ...


class Engine:
    def __init__(
        self, front: Front, node: Node, name: str | None, mode: Mode, staleness: int
    ) -> None:
        self.name = ENGINES.add(node, self, name)
        self.front = front
        self.node = node
        self.mode = mode
        self.state = State()
        self.team = Team(node, self.name, staleness)
        #: In the same order on every worker.
        self.parts: list[Part] = []
        #: A parameter with no elements has no part.
        self.part_of: dict[Tensor, Part | None] = {}
        self.joining: Callable[[], Joining | None] = lambda: None
        self.closed = False
        self._paired = False
        self._behind = False
        self._given_up: str | None = None
        self._is_fresh = node.num_workers > 1

    def check_open(self) -> None:
        if self.closed:
            raise UsageError(f'the optimizer "{self.name}" is closed')

    def close(self) -> None:
        self.closed = True
        ENGINES.remove(self.node, self.name)
        self._detach(self.parts)
        self.parts = []
        self.team.release()

    @torch.no_grad()
    def attach(self, groups: Sequence[Settings]) -> None:
        """Gives new groups their keys, and every worker the lowest rank's values."""
        check_job_is_group(self.node)
        updaters: dict[Tensor, Updater] = {}
        for group in groups:
            updaters |= dict.fromkeys(group["params"], self.front._updater(group))
        labels = self._label(groups)
        for parameter, label in labels.items():
            if updaters[parameter].kind == "rowwise_adagrad" and not isinstance(parameter, Anchor):
                raise UsageError(
                    f'RowwiseAdagrad trains only the embeddings of kvlane, and "{label.text}" '
                    "is dense; give that parameter to another optimizer, such as Adagrad"
                )
        late = self.team.is_late(digest_of(labels))
        leader = None
        if not late:
            leader, labels = agree(self.node, self.name, labels, updaters)
        parts: list[Part] = []
        try:
            for parameter in sorted(labels, key=labels.__getitem__):
                parts.append(self._make_part(parameter, labels[parameter], leader))
                parts[-1].sent = updaters[parameter]
            if leader is not None:
                self._initialize(parts, updaters, leader)
            self.pull(parts)
        except BaseException:
            self._detach(parts)
            raise
        self.parts += parts
        self.part_of |= {each: self.part_of.get(each) for each in updaters}
        self.part_of |= {part.parameter: part for part in parts}
        self._paired = any(part.mode == "sync" for part in self.parts)
        self.team.add(digest_of(labels))
        if not late:
            self.team.start()
        elif self._paired:
            self._behind = True
            FirstBarrier.expect(self.node, self.fetch)

    @torch.no_grad()
    def step(self) -> None:
        check_job_is_group(self.node)
        if self._given_up:
            raise UsageError(
                f'the optimizer "{self.name}" can\'t step, as the embedding "{self._given_up}" has '
                "gone to a newer one; give an embedding to one optimizer at a time"
            )
        updaters = self._updaters()
        gradients = [part in updaters and part.has_gradient() for part in self.parts]
        joining = self.joining()
        if joining:
            joining.notify()
        ballot = Ballot(Call.STEP, gradients=gradients)
        tally = self._bring_up_to_date(ballot, updaters, meets=self._paired or bool(joining))
        try:
            if not joining:  # whose meetings keep the workers level
                self.team.tick()
            refused = self._exchange(gradients, tally)
        except BaseException as error:
            # Some keys have taken the step and some have not, and it can't be undone.
            self.node.abort(f"{error!r} in a step of {self.name}")
            raise
        self.state.expire()
        if refused:
            self._refuse(refused)

    @torch.no_grad()
    def settle(self, behind: bool = False) -> None:
        """Brings the servers up to date without a step, and any worker that is `behind`."""
        if behind:
            self.fetch()
            self._behind = True
        self._bring_up_to_date(Ballot(Call.SETTLE), self._updaters(), meets=self._paired)
        self.state.expire()

    def agree_on_overflow(self, overflow: bool) -> bool:
        """Whether this step is to be skipped. Under DDP the scales must stay equal in any mode."""
        joining = self.joining()
        if joining:
            joining.notify()
        if self._paired or joining or any(part.ddp() is not None for part in self.parts):
            overflow = bool(self._meet(Ballot(Call.SCALER, overflow=overflow)).overflow)
        if overflow and not joining:
            self.team.tick()
        return overflow

    def average(self, wanted: Callable[[Part], bool]) -> None:
        """Replaces the gradients of some parts with the workers' mean."""
        if joining := self.joining():
            joining.notify()
        gradients = [part.has_gradient() for part in self.parts]
        flags = list(map(wanted, self.parts))
        self._meet(Ballot(Call.AVERAGE, gradients=gradients, wanted=flags))

    def norm(self, wanted: Collection[Part], order: float) -> tuple[Tensor, list[Part]]:
        """Of the mean gradient of the parts that any worker wants, and those that have one."""
        check_job_is_group(self.node)
        if joining := self.joining():
            joining.notify()
        gradients = [part.has_gradient() for part in self.parts]
        flags = [part in wanted for part in self.parts]
        tally = self._meet(Ballot(Call.NORM, gradients=gradients, wanted=flags))
        terms = self._terms(tally)
        return norm_of_mean(self.node, self.team, terms, order), [each.part for each in terms]

    @torch.no_grad()
    def follow(self) -> bool:
        """Takes part in the others' rounds until all follow, and says whether it missed a step."""
        missed = False
        while True:
            tally = self._meet(Ballot(Call.FOLLOW, behind=True))
            if list(tally.calls) == [Call.FOLLOW]:
                return missed
            missed |= Call.STEP in tally.calls
            with suppress(OutOfMemoryError):  # The others raise it, and may well go on.
                if Call.NORM in tally.calls:
                    follow_norm(self.node, self.team, self._terms(tally))
                self._apply_changes(tally, Edits([], self.state), follows=True)
                if Call.STEP in tally.calls:
                    stepped = compress(self.parts, tally.gradients)
                    if ops := [part.abstain() for part in stepped if part.mode == "sync"]:
                        self.node.submit(ops).result()

    @torch.no_grad()
    def pull(self, parts: Iterable[Part]) -> None:
        if wanted := [part for part in parts if isinstance(part, Weights)]:
            self.node.submit(each.pull() for each in wanted).result()
            for weights in wanted:
                weights.receive()

    def fetch(self) -> None:
        """Takes the servers' weights and state in place of this worker's."""
        self.pull(self.parts)
        self.state.expire()
        for part in self.parts:
            if isinstance(part, RowsPart):
                part.rows.prefetches.clear()

    def send_settings(self, parts: Iterable[Part]) -> None:
        self._send(parts, self._updaters())

    def _label(self, groups: Sequence[Settings]) -> dict[Tensor, Label]:
        given = [each for group in groups for each in group["params"]]
        names = [name for group in groups for name in group.get("param_names", ())]
        dense = [each for each in given if not isinstance(each, Anchor)]
        # One that has moved here from another group keeps its key and its state.
        taken = {part.label for part in self.parts}
        others = taken - {part.label for each in given if (part := self.part_of.get(each))}
        if len(set(dense)) < len(dense) or len({*names, *others}) < len(names) + len(others):
            raise UsageError(f'the optimizer "{self.name}" was given a parameter or a name twice')
        kept = [each for each in dict.fromkeys(given) if each.numel() or isinstance(each, Anchor)]
        kept = [each for each in kept if each not in self.part_of]
        if names:
            named = dict(zip(given, map(Label, names)))
            labels = {each: named[each] for each in kept}
        else:
            labels = dict(zip(kept, find_labels(kept, taken)))
        for parameter, label in labels.items():
            what = f'the parameter "{self.name}/{label.text}"'
            check_device(parameter, what)
            check_dtype(parameter.dtype, what)
            if not isinstance(parameter, Anchor):
                continue
            if parameter.rows.table and parameter.rows.table.node is not self.node:
                raise UsageError(f'the embedding "{parameter.rows.name}" is on another node')
        return labels

    def _make_part(self, parameter: Tensor, label: Label, leader: int | None) -> Part:
        name = f"{self.name}/{label.text}"
        if not isinstance(parameter, Anchor):
            return Weights(self.node, name, label, parameter, self.mode)
        rows = parameter.rows
        if rows.table is None:
            table = rows.declare(self.node, name, self.mode)
            rows.move_to(table, self.mode, uploads=leader == self.node.rank)
        if rows.trainer:
            rows.trainer.give_up()
        part = rows.trainer = RowsPart(
            label, parameter, self.average, lambda: self._give_up(parameter)
        )
        return part

    def _give_up(self, anchor: Anchor) -> None:
        """A table has one state, which goes to its newest optimizer."""
        part = self.part_of[anchor]
        assert part
        self.part_of[anchor] = None
        self.parts.remove(part)
        self.state.forget(part)
        self._given_up = anchor.rows.name

    def _initialize(self, parts: list[Part], updaters: dict[Tensor, Updater], leader: int) -> None:
        for part in parts:
            if isinstance(part, RowsPart):
                if part.rows.was_trained:  # Another kind of updater discards the old state.
                    part.key.set_updater(Updater("assign"))
                part.rows.was_trained = True
        # First, so that a refusal leaves nobody waiting for a value.
        self._send(parts, {part: updaters[part.parameter] for part in parts})
        while True:  # An elastic job may lose its leader before that has given every value.
            for part in parts if leader == self.node.rank else ():
                if isinstance(part, Weights):
                    part.set(part.parameter, first=True)
            last, leader = leader, wait_for_members(self.node, self.name)
            if leader == last:
                return

    def _detach(self, parts: Iterable[Part]) -> None:
        for part in parts:
            if isinstance(part, RowsPart):
                part.rows.trainer = None
            elif isinstance(part, Weights):
                release(part.key)

    def _updaters(self) -> dict[Part, Updater]:
        """As the groups are now: a scheduler writes to them, and tells nobody."""
        updaters = {}
        for group in self.front.param_groups:
            updater = self.front._updater(group)
            for parameter in group["params"]:
                if parameter not in self.part_of:
                    raise UsageError(
                        f'a parameter was put into a group of the optimizer "{self.name}" by hand; '
                        "use add_param_group, on every worker"
                    )
                if part := self.part_of[parameter]:
                    updaters[part] = updater
        return updaters

    def _send(self, parts: Iterable[Part], updaters: dict[Part, Updater]) -> None:
        changes = []
        for part in parts:
            updater = updaters.get(part) or part.sent
            assert updater
            changes.append((part, updater, part.key.start_set_updater(updater)))
        for part, updater, change in changes:
            if not change.exception():
                part.sent = updater
        for *_, change in changes:
            change.result()

    def _bring_up_to_date(
        self, ballot: Ballot, updaters: dict[Part, Updater], meets: bool
    ) -> Tally | None:
        """Sends what the program has changed since the last step."""
        self.check_open()
        for part, updater in updaters.items():
            if part.sent and part.sent.kind != updater.kind:
                self.state.keep(part)  # The servers start afresh with another kind.
        changed = {part for part, updater in updaters.items() if updater != part.sent}
        edits = Edits(self.parts, self.state)
        self._send([part for part in changed if part.mode == "async"], updaters)
        if edits.any("async"):
            if self._is_fresh:  # A slow worker that loads a model must not undo the others' steps.
                self.team.once(edits.digest(), edits.publish_alone)
            else:
                edits.publish_alone()
            self.pull(edits.weights("async"))
        self._is_fresh = False
        if not meets:
            return None
        behind, self._behind = self._behind, False
        flags = [part.mode == "sync" and (behind or part in changed) for part in self.parts]
        tally = self._meet(ballot._replace(edited=edits.any("sync"), behind=behind, changed=flags))
        self._apply_changes(tally, edits, behind=behind)
        return tally

    def _meet(self, ballot: Ballot) -> Tally:
        """A request for mean gradients is served by all, who then come to their own call."""
        self.check_open()
        FirstBarrier.cancel(self.node)
        while True:
            tally = self.team.meet(ballot, len(self.parts))
            if Call.AVERAGE not in tally.calls:
                break
            self._average(tally, follows=ballot.call is Call.FOLLOW)
            if ballot.call is Call.AVERAGE:
                return tally
        calls = [call.value for call in tally.calls if call is not Call.FOLLOW]
        if len(calls) > 1:
            raise UsageError(
                f'the workers of the optimizer "{self.name}" are out of step: some are in '
                f"{calls[0]} and some in {calls[1]}. If their inputs are uneven, train inside "
                "torch.distributed.algorithms.join.Join([optimizer])"
            )
        return tally

    def _apply_changes(
        self, tally: Tally, edits: Edits, behind: bool = False, follows: bool = False
    ) -> None:
        if any(tally.changed):
            if tally.behind:
                self._share_settings(behind or follows)
            self.send_settings(compress(self.parts, tally.changed))
        if tally.edited:
            edited = edits.publish_together(self.node, self.name, self.parts)
            if not follows:  # A follower's model is in another thread's hands.
                self.pull(edited)

    def _share_settings(self, behind: bool) -> None:
        """Workers that have missed steps take the groups' settings from one that hasn't."""
        groups = {
            min(part.label for part in parts): group
            for group in self.front.param_groups
            if (parts := [part for each in group["params"] if (part := self.part_of.get(each))])
        }
        mine = {
            label: {name: _plain(group[name]) for name in self.front.defaults}
            for label, group in groups.items()
        }
        reports = gather(self.node, self.name, None if behind else mine)
        current: Settings = next(filter(None, reports.values()), {})
        for label, group in groups.items() if behind else ():
            group.update(current.get(label, {}))

    def _share(self, part: Part, tally: Tally) -> float:
        """The weight of a gradient. Under Join, DDP by default divides by all its ranks."""
        if Call.FOLLOW not in tally.calls or part.mode == "async":
            return 1.0
        if isinstance(part, Weights) and part.has_share():
            return 1.0
        if (ddp := part.ddp()) is not None:
            divides_by_all = isinstance(part, RowsPart) and ddp._divide_by_initial_world_size
        else:
            divides_by_all = (joining := self.joining()) is not None and joining.divides_by_all
        return 1 - tally.calls[Call.FOLLOW] / sum(tally.calls.values()) if divides_by_all else 1.0

    @torch.no_grad()
    def _average(self, tally: Tally, follows: bool) -> None:
        for place, part in enumerate(self.parts):
            if not (tally.wanted[place] and tally.gradients[place]):
                continue
            if isinstance(part, RowsPart):
                reports = gather(self.node, self.name, None if follows else part.entries())
                if not follows:
                    part.take_mean(list(filter(None, reports.values())), self._share(part, tally))
                continue
            parameter = part.parameter
            if parameter.grad is None and not follows:
                parameter.grad = torch.zeros_like(parameter)
            mine = None if follows else parameter.grad.contiguous()
            self.team.mean(place, parameter, mine)
            if mine is not None and isinstance(part, Weights):
                part.take_mean(mine, self._share(part, tally))

    def _terms(self, tally: Tally) -> list[Term]:
        return [
            Term(place, part, self._share(part, tally))
            for place, part in enumerate(self.parts)
            if tally.wanted[place] and tally.gradients[place]
        ]

    def _exchange(self, gradients: list[bool], tally: Tally | None) -> dict[Part, Error]:
        exchange = Exchange(self.node)
        for place, part in enumerate(self.parts):
            if part.mode == "sync":
                if tally and tally.gradients[place]:
                    exchange.add(part, part.push(self._share(part, tally)))
            elif gradients[place]:
                exchange.add(part, part.push(1.0))
            elif isinstance(part, Weights) and part.parameter.requires_grad:
                exchange.add(part, part.pull())  # Other workers may have had a gradient.
        return exchange.finish()

    def _refuse(self, refused: dict[Part, Error]) -> NoReturn:
        """Only the refused parts keep their gradients, so that no part takes the step twice."""
        for part in self.parts:
            if part not in refused:
                part.parameter.grad = None
        cause, labels = next(iter(refused.values())), [each.label for each in refused]
        raise OutOfMemoryError(
            f'the optimizer "{self.name}" could not step {some_of(labels)}: {cause}. Any other '
            "parameters have stepped. Make room and call step() again, or call zero_grad()",
            cause.errno,
        ) from cause


def _plain(value: Any) -> Any:
    """With Python's own numbers for NumPy's."""
    if isinstance(value, (tuple, list)):
        return tuple(map(_plain, value))
    return float(value) if isinstance(value, Real) and not isinstance(value, int) else value


ENGINES: Registry[Engine] = Registry("optimizer")
