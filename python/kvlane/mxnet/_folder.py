"""Reads states that were saved as a checkpoint folder of the whole job, as release 0.1.0 did.

Its keys are "mxnet0/" and a Module's names, a script's own keys, or a Trainer's positions. Its blob
is JSON, with the optimizer's kind and the numbers among its fields.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Sequence
from typing import Any

import mxnet as mx

import kvlane

from . import _job, _meeting, _saved
from ._dense import DenseSlot
from ._optimizer import ServerOptimizer, State
from ._slot import PLANES, Entry


def would_restore(entry: Entry) -> bool:
    return entry.slot.key.name == f"mxnet0/{entry.key}"


def read(fname: str, entries: Sequence[Entry], server: ServerOptimizer) -> list[State]:
    """Every worker calls it. It gives the optimizer its saved settings, and keeps the weights."""
    node = _job.node()
    if not all(isinstance(entry.slot, DenseSlot) for entry in entries):
        raise kvlane.CheckpointError(
            f"{fname} is a checkpoint folder, which has no states of row_sparse parameters: load "
            "it into a dense model, and save the states again"
        )
    by_position = any(
        isinstance(each.key, int) and each.identity.name != str(each.key) for each in entries
    )
    olds: Sequence[int | str] = (
        range(len(entries)) if by_position else [each.key for each in entries]
    )
    weights = [entry.slot.get() for entry in entries]
    with contextlib.ExitStack() as declared:
        keys = [_key_for(entry, old, declared) for entry, old in zip(entries, olds)]
        blob = node.restore_keys(os.path.abspath(fname))
        states = [_read_state(key, server.plane_count) for key in keys]
        places = (
            _by_value([key.pull() for key in keys], weights) if by_position else range(len(keys))
        )
        _meeting.meet("a load of states")
    for entry, weight in zip(entries, weights) if node.rank == 0 else ():
        entry.slot.put_back(weight)

    try:
        saved = json.loads(blob)
        kind = str(saved["mxnet_optimizer"])
        settings, schedule = (dict(saved.get(part, {})) for part in ("settings", "schedule"))
        counts = {key: int(count) for key, count in saved.get("steps", ())}
    except (ValueError, LookupError, TypeError):
        raise kvlane.CheckpointError(f"{fname} wasn't saved by kvlane.mxnet") from None
    optimizer = server.optimizer
    _saved.check_kind(fname, kind, type(optimizer))
    if len(set(places)) < len(places):
        raise kvlane.CheckpointError(
            f"{fname} has no names, and its parameters are in another order than this Trainer's"
        )
    _set_numbers(optimizer, settings)
    _set_numbers(optimizer.lr_scheduler, schedule)
    for entry, place in zip(entries, places):
        if olds[place] in counts:
            optimizer._index_update_count[entry.key] = counts[olds[place]]
    return [states[place] for place in places]


def _key_for(entry: Entry, old: int | str, declared: contextlib.ExitStack) -> kvlane.Key:
    like = entry.slot.key
    assert isinstance(like, kvlane.Key)
    if would_restore(entry):
        return like
    # Being uneven, it can't agree with another store's key of that name, which must stay as it is.
    name, is_half = f"mxnet0/{old}", like.dtype == "float16"
    try:
        key = like.node.declare(name, like.shape, like.dtype, uneven=True, master_copy=is_half)
    except kvlane.UsageError:
        raise kvlane.CheckpointError(
            f"the saved states would overwrite the key {old!r} of this process's first store: "
            "load them before that store gets its keys"
        ) from None
    declared.callback(key.undeclare)
    return key


def _read_state(key: kvlane.Key, plane_count: int) -> State:
    planes = [key.pull_state(name) for name in PLANES[:plane_count]]
    return State(planes, key.pull_state("master") if key.dtype == "float16" else None, key.steps())


def _by_value(saved: list[Any], weights: list[Any]) -> Sequence[int]:
    """Weights that were loaded already tell where their states are. Others keep their positions."""
    places = {hash(value.tobytes()): place for place, value in enumerate(saved)}
    return [
        own if saved[own].tobytes() == weight.tobytes() else places.get(hash(weight.tobytes()), own)
        for own, weight in enumerate(weights)
    ]


def _set_numbers(holder: object, numbers: dict[str, Any]) -> None:
    fields = getattr(holder, "__dict__", {})
    for name, value in numbers.items():
        if name in fields and isinstance(value, mx.base.numeric_types):
            fields[name] = value
