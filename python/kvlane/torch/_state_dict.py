"""Fits a saved state of an optimizer, ours or torch.optim's, to the parameters that it has now."""

from __future__ import annotations

import copy
from typing import Any

from torch import Tensor

from .. import UsageError
from ._engine import Engine, Settings
from ._names import pair_up, some_of
from ._parts import Entry

# A setting that each kind has, and none after it.
_MARKS = {
    "nesterov": "SGD",
    "amsgrad": "Adam",
    "lr_decay": "Adagrad",
    "l1": "Ftrl",
    "initial_accumulator_value": "RowwiseAdagrad",
}
# These choose an implementation, and don't change what it computes.
_OWN = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


def family_of(settings: Settings) -> str:
    """The kind of optimizer that has such a group. AdamW counts as Adam."""
    return next((kind for mark, kind in _MARKS.items() if mark in settings), "another optimizer")


def settings_of(group: Settings) -> Settings:
    return {name: value for name, value in group.items() if name not in _OWN}


def labels_of(engine: Engine, group: Settings) -> list[str | None]:
    """None stands for a parameter with no elements."""
    return [part.label if (part := engine.part_of[each]) else None for each in group["params"]]


def fit_groups(
    engine: Engine, saved: list[Settings], group_of: dict[Tensor, int]
) -> list[Settings]:
    """The optimizer's groups with the settings that their parameters were saved with."""
    groups = []
    for number, group in enumerate(engine.front.param_groups):
        sources = {group_of[each] for each in group["params"] if each in group_of}
        if not group["params"] and number < len(saved):
            sources = {number}
        found = [settings_of(saved[each]) for each in sorted(sources)]
        if any(repr(each) != repr(found[0]) for each in found):
            raise UsageError(
                f'the parameters in group {number} of the optimizer "{engine.name}" were saved in '
                "several groups, with different settings"
            )
        groups.append(group | copy.deepcopy(found[0]) if found else dict(group))
        if engine.front._KIND == "AdamW":  # which takes Adam's state, as torch.optim's does
            groups[-1]["decoupled_weight_decay"] = True
        engine.front._updater(groups[-1])
    return groups


def fit(engine: Engine, state_dict: Settings) -> tuple[list[Settings], dict[Any, Entry]]:
    """The groups and the state that a state_dict gives. It changes nothing."""
    saved = state_dict["param_groups"]
    family = family_of(engine.front.defaults)
    for group in saved:
        if family_of(group) != family:
            raise UsageError(
                f'the state_dict is of {family_of(group)}, but the optimizer "{engine.name}" is '
                f"{engine.front._KIND}"
            )
    parameter_of = _by_name(engine, state_dict) or _by_position(engine, saved)
    group_of = {
        parameter_of[index]: number
        for number, group in enumerate(saved)
        for index in group["params"]
        if index in parameter_of
    }
    entries = {}
    for index, entry in state_dict["state"].items():
        parameter = parameter_of.get(index, index)
        entries[parameter] = copy.deepcopy(entry)
        if part := engine.part_of.get(parameter):
            part.check_state(entry)
    return fit_groups(engine, saved, group_of), entries


def _by_name(engine: Engine, state_dict: Settings) -> dict[int, Tensor]:
    """Nothing, where either side has no names."""
    groups = state_dict["param_groups"]
    names = state_dict.get("names") or {
        index: name
        for group in groups
        for index, name in zip(group["params"], group.get("param_names", ()))
    }
    if not names or any(part.ambiguous for part in engine.parts):
        return {}
    # An nn.Embedding's parameter has another name than ours.
    ours = {_as_weight(part.label): part.parameter for part in engine.parts}
    theirs = {_as_weight(name): index for index, name in names.items()}
    pairs = pair_up(ours, theirs)
    spare = len(engine.part_of) - len(engine.parts)  # those with no elements
    if len(pairs) < len(ours) or len(theirs) > len(pairs) + spare:
        odd = (ours.keys() - pairs.keys()) | (theirs.keys() - pairs.values())
        raise UsageError(
            f'the state_dict and the optimizer "{engine.name}" have different parameters: '
            f"{some_of(odd)}"
        )
    return {theirs[pairs[name]]: parameter for name, parameter in ours.items()}


def _by_position(engine: Engine, saved: list[Settings]) -> dict[int, Tensor]:
    """As torch.optim does it."""
    groups = engine.front.param_groups
    ours, theirs = ([len(group["params"]) for group in each] for each in (groups, saved))
    if ours != theirs:
        raise UsageError(
            f"the state_dict has groups of {theirs} parameters, but the optimizer "
            f'"{engine.name}" has groups of {ours}'
        )
    return {
        index: parameter
        for mine, other in zip(groups, saved)
        for index, parameter in zip(other["params"], mine["params"])
    }


def _as_weight(name: str) -> str:
    path, dot, last = name.rpartition(".")
    return f"{path}{dot}weight" if last == "anchor" else name
