"""Moves an optimizer's state between a store and a file."""

from __future__ import annotations

import os
from collections.abc import Sequence

import kvlane

from . import _folder, _meeting, _saved
from ._names import Identity
from ._optimizer import Optimizer, ServerOptimizer, State, WorkerOptimizer
from ._slot import Entry


def save(fname: str, entries: Sequence[Entry], placed: Optimizer, with_settings: bool) -> None:
    saved = _saved.Saved({}, placed.optimizer if with_settings else None, {})
    for key, position, _, slot in entries:
        if isinstance(placed, WorkerOptimizer):
            if key in placed.updater.states:
                saved.states[position] = placed.updater.states[key]
        elif not slot.last or slot.last.owner == placed.serial:  # Else the next step drops it.
            state = slot.read_state(placed.plane_count)
            saved.steps[position] = state.steps
            if state.master is not None or any(plane.any() for plane in state.planes):
                saved.states[position] = placed.to_mxnet(state, slot.stype)
    _saved.write(fname, saved, type(placed.optimizer), identities(entries))


def load(fname: str, entries: Sequence[Entry], placed: Optimizer, sync: bool) -> None:
    """Every worker calls it."""
    if isinstance(placed, ServerOptimizer):
        _load_on_servers(fname, entries, placed, sync)
        return
    with _meeting.all_or_none("a load of states", kvlane.CheckpointError):
        saved = _saved.read(fname, type(placed.optimizer), identities(entries))
    if saved.optimizer:
        _saved.adopt(placed.optimizer, saved.optimizer)
    keys = {entry.position: entry.key for entry in entries}
    _saved.give(placed.updater, {keys[position]: each for position, each in saved.states.items()})


def identities(entries: Sequence[Entry]) -> dict[int | str, Identity]:
    return {entry.position: entry.identity for entry in entries}


def _load_on_servers(
    fname: str, entries: Sequence[Entry], server: ServerOptimizer, sync: bool
) -> None:
    is_folder = os.path.isdir(fname) and not _saved.file_at(fname).exists()
    if not _meeting.meet("a load of states", flag=is_folder)[1]:
        _write(entries, _read_file(fname, entries, server, sync), server)
        return
    # A restore replaces the state of the keys that it finds, even if their optimizer is another.
    exposed = [entry for entry in entries if _folder.would_restore(entry)]
    before = [entry.slot.read_state(server.plane_count) for entry in exposed]
    try:
        states = _folder.read(fname, entries, server)
    except kvlane.CheckpointError:
        _write(exposed, before, server)
        raise
    _write(entries, states, server)


def _read_file(
    fname: str, entries: Sequence[Entry], server: ServerOptimizer, sync: bool
) -> list[State]:
    with _meeting.all_or_none("a load of states", kvlane.CheckpointError):
        saved = _saved.read(fname, type(server.optimizer), identities(entries))
        states = [
            server.from_mxnet(saved.states.get(entry.position), saved.steps.get(entry.position, 0))
            for entry in entries
        ]
    if saved.optimizer:
        _saved.adopt(server.optimizer, saved.optimizer)
    if saved.steps and not sync:  # where they count the pushes of all workers
        return states
    return [state._replace(steps=server.count(each.key)) for each, state in zip(entries, states)]


def _write(entries: Sequence[Entry], states: Sequence[State], server: ServerOptimizer) -> None:
    """Loading leaves the weights as they are, though a master copy brings its own."""
    _meeting.meet("a load of states")
    for (key, _, _, slot), state in zip(entries, states):
        puts_back = state.master is not None and not slot.pulled and slot.key.node.rank == 0
        value = slot.seen() if puts_back else None
        slot.write_state(state, server.holder(key))
        if value is not None:
            slot.put_back(value)
        if state.master is not None and slot.pulled:
            # The next step finds whether the weights are others. They may yet be loaded.
            slot.pulled.wait()[...] = state.master
    _meeting.meet("the end of a load of states")
