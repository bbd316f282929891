"""The file of an optimizer's states: MXNet's own pickle, with an entry that names the parameters.

MXNet keeps states by their parameters' positions, and ignores the added entry.
"""

from __future__ import annotations

import copy
import errno
import os
import pickle
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import mxnet as mx

import kvlane

from ._names import Identity, match

_ENTRY, _VERSION = "kvlane", 1
# For a name that is taken by a checkpoint folder, which must not be lost.
_IN_FOLDER = "states.pickle"


class Saved(NamedTuple):
    #: In MXNet's form, by position.
    states: dict[Any, Any]
    #: With the settings, the schedule and the counts, if they are saved.
    optimizer: Any
    #: The servers' step counts, by position.
    steps: dict[Any, int]


def file_at(fname: str | os.PathLike[str]) -> Path:
    path = Path(os.path.realpath(fname))
    return path / _IN_FOLDER if path.is_dir() else path


def write(fname: str, saved: Saved, kind: type, identities: Mapping[Any, Identity]) -> None:
    """Replaces the file at once, so all workers may write it, and a failure loses nothing."""
    entry = {
        "version": _VERSION,
        "optimizer": kind.__name__.lower(),
        "parameters": {position: tuple(each) for position, each in identities.items()},
        "steps": saved.steps,
    }
    states = {**saved.states, _ENTRY: entry}
    path = file_at(fname)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(8)}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("xb") as file:
            pickle.dump((states, _picklable(saved.optimizer)) if saved.optimizer else states, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise kvlane.CheckpointError(
            f"can't write {fname}: {error}", error.errno or errno.EIO
        ) from None
    finally:
        if draft.exists():
            draft.unlink()


def read(fname: str, kind: type, identities: Mapping[Any, Identity]) -> Saved:
    """Gives what the file holds, by the positions that its parameters have in `identities`."""
    states, optimizer = _unpickle(fname)
    entry = states.pop(_ENTRY, {})
    if entry.get("version", _VERSION) != _VERSION:
        raise kvlane.CheckpointError(f"a later kvlane wrote {fname}: upgrade", errno.ENOTSUP)
    check_kind(fname, entry.get("optimizer", type(optimizer).__name__ if optimizer else None), kind)

    positions = list(identities)
    moves = dict(zip(positions, positions))  # MXNet's own files have no names.
    if entry:
        theirs = [Identity(*each) for each in entry["parameters"].values()]
        try:
            places = match(list(identities.values()), theirs, str(fname))
        except kvlane.UsageError as error:
            raise kvlane.CheckpointError(str(error)) from None
        moves = {old: positions[place] for old, place in zip(entry["parameters"], places)}
    # Other optimizers, such as GroupAdaGrad, may have states of any shape.
    is_elementwise = kind.__module__ == mx.optimizer.SGD.__module__
    for old, state in states.items():
        shapes = {array.shape for array in _arrays(state)}
        if old not in moves or (is_elementwise and shapes - {identities[moves[old]].shape}):
            raise kvlane.CheckpointError(
                f"{fname} has a state of shape {shapes} for parameter {old!r}, where this model "
                f"has {identities.get(moves.get(old), 'none')}"
            )

    def moved(by_position: dict[Any, Any]) -> dict[Any, Any]:
        return {moves.get(old, old): value for old, value in by_position.items()}

    if optimizer:
        counts = optimizer._all_index_update_counts
        optimizer._all_index_update_counts = {device: moved(counts[device]) for device in counts}
        optimizer._set_current_context(next((each for each in counts if counts[each]), 0))
    return Saved(moved(states), optimizer, moved(entry.get("steps", {})))


def check_kind(fname: str, saved: str | None, kind: type) -> None:
    if saved and saved.lower() != kind.__name__.lower():
        raise kvlane.CheckpointError(
            f"{fname} holds the state of {saved.lower()}, not of {kind.__name__.lower()}"
        )


def adopt(optimizer: Any, saved: Any) -> None:
    """Takes over the saved optimizer's fields. The script may still hold the objects."""
    fields = {name: value for name, value in vars(saved).items() if name != "param_dict"}
    schedule, mine = fields.get("lr_scheduler"), optimizer.lr_scheduler
    if isinstance(schedule, SimpleNamespace) or (schedule and type(schedule) is type(mine)):
        getattr(mine, "__dict__", {}).update(vars(fields.pop("lr_scheduler")))
    vars(optimizer).update(fields)


def give(updater: Any, states: dict[Any, Any]) -> None:
    """One of MXNet's updaters moves them to its device at their next step."""
    updater.states, updater.states_synced = states, dict.fromkeys(states, False)


def _picklable(optimizer: Any) -> Any:
    """Of a schedule that pickle refuses, such as a lambda, it keeps the numbers."""
    try:
        pickle.dumps(optimizer.lr_scheduler)
    except (pickle.PicklingError, AttributeError, TypeError):
        fields = getattr(optimizer.lr_scheduler, "__dict__", {}).items()
        numbers = {name: each for name, each in fields if isinstance(each, mx.base.numeric_types)}
        optimizer = copy.copy(optimizer)
        optimizer.lr_scheduler = SimpleNamespace(**numbers)
    return optimizer


def _unpickle(fname: str) -> tuple[dict[Any, Any], Any]:
    try:
        with file_at(fname).open("rb") as file:
            contents = pickle.load(file)
    except FileNotFoundError:
        raise kvlane.NoCheckpointError(f"there are no states at {fname}", errno.ENOENT) from None
    except Exception as error:  # Damage can make pickle raise anything.
        raise kvlane.CheckpointError(f"can't read {fname}: {error!r}", errno.EBADMSG) from None
    is_pair = isinstance(contents, tuple) and len(contents) == 2
    states, optimizer = contents if is_pair else (contents, None)
    if not isinstance(states, dict) or (
        is_pair and not isinstance(optimizer, mx.optimizer.Optimizer)
    ):
        raise kvlane.CheckpointError(f"{fname} holds no optimizer's states", errno.EBADMSG)
    return states, optimizer


def _arrays(state: Any) -> Iterator[Any]:
    if isinstance(state, (tuple, list)):
        for part in state:
            yield from _arrays(part)
    elif isinstance(state, mx.nd.NDArray):
        yield state
