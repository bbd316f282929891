"""The parameters of a Trainer or a Module, and their steps.

Without a store, a step starts from the weights that the script sees, and leaves out parameters that
have no new gradient. So a step here first looks for edits, and sync workers meet to compare notes.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

import kvlane

from . import _job, _meeting
from ._arguments import ndarrays
from ._names import Identity, match
from ._optimizer import ServerOptimizer
from ._slot import Buffer, Entry
from ._store import KVStore
from ._table import TableSlot

# Of a key's name, in bytes. The library takes 255.
_LONGEST_NAME = 200


class Parameter(NamedTuple):
    key: int | str
    #: Where MXNet would keep its state.
    position: int
    identity: Identity
    #: One for each device.
    weights: list[NDArray]
    #: MXNet's own name for it.
    label: str
    has_sparse_gradient: bool
    #: It isn't frozen, and the store has the optimizer.
    is_updated_in_store: bool


class Arrays(NamedTuple):
    weights: list[NDArray]
    #: Those that backward has written since the last step, which may be none.
    gradients: list[NDArray]


class Model:
    def __init__(self, store: KVStore) -> None:
        self._store = store
        self._ever_fresh: set[int | str] = set()
        self._turns: dict[int | str, int] = {}  # each key's position on worker 0
        #: Whether an optimizer on this worker has loaded states since the last step.
        self.has_loaded = False

    @property
    def _name(self) -> str:
        return f"model {self._store._number}"

    def add(self, parameters: Sequence[Parameter], other_labels: Collection[str] = ()) -> None:
        """Gives every worker the weights of worker 0. `other_labels` are other models'."""
        _job.raise_failure()
        store, entries = self._store, list(self._store._entries)
        for place, name, turn in _agree_on_names(parameters, other_labels):
            key, position, identity, weights, _, by_rows, is_updated = parameters[place]
            self._turns[key] = turn
            weights = ndarrays(key, weights)
            shown = name.encode()[-_LONGEST_NAME:].decode(errors="ignore")
            slot = store._declare(key, f".{len(entries)}/{shown}", weights[0], by_rows)
            with mx.autograd.pause():
                slot.start_from(weights[0])
                if slot.stype == "default":  # The script pulls the rows of any other.
                    slot.pulled = Buffer(slot)
                    slot.exchange(None, weights, 0, into=slot.pulled)
                    slot.serve(weights if is_updated else [])
            entries.append(Entry(key, position, identity, slot))
        # Sparse weights start before the others, but an optimizer such as Nadam minds the order.
        store._entries = sorted(entries, key=lambda entry: self._turns[entry.key])

    def step(self, trained: Mapping[Any, Arrays]) -> None:
        """Has the store's optimizer update the parameters that aren't frozen."""
        placed = self._store._updater
        assert placed is not None
        entries, arrays = self._checked(trained)
        counts = []
        if isinstance(placed, ServerOptimizer) and placed.kind == "adam":
            counts = [placed.count(entry.key) for entry in entries]
        with mx.autograd.pause():
            stepped, edited = self._write_edits(entries, arrays, counts)
            for order, (key, _, _, slot) in enumerate(entries):
                weights, gradients = arrays[order]
                outs = weights if slot.pulled else []
                slot.serve(outs)
                if stepped[order]:
                    step = placed.next_step(key, slot.stype)
                    slot.exchange(gradients, outs, -order, step, slot.pulled)
                elif edited[order]:
                    slot.exchange(None, outs, -order, into=slot.pulled)

    def table_of(self, key: int | str) -> TableSlot | None:
        """If the parameter is row_sparse. Its arrays then have only the rows last pulled."""
        slot = self._store._slots.get(key)
        return slot if isinstance(slot, TableSlot) and slot.stype == "row_sparse" else None

    def sum(
        self, trained: Mapping[Any, Arrays], gradients: Mapping[Any, list[NDArray]]
    ) -> list[Any]:
        """Sums for an optimizer on the workers. Gives the keys that are fresh on any of them."""
        entries, arrays = self._checked(trained)
        fresh = self._share_edits(entries, arrays)
        with mx.autograd.pause():
            for order, (key, _, _, slot) in enumerate(entries):
                outs = ndarrays(key, gradients[key])
                if fresh[order]:
                    self._ever_fresh.add(key)
                    slot.exchange(arrays[order].gradients, outs, -order)
                elif key not in self._ever_fresh:  # It is zeros, or the script wrote it.
                    slot.exchange(outs, outs, -order)
        return [entry.key for entry, chosen in zip(entries, fresh) if chosen]

    def share_edits(self, trained: Mapping[Any, Arrays]) -> None:
        """Comes before the step of an optimizer on the workers, unless `sum` does."""
        self._share_edits(*self._checked(trained))

    def note_weights(self, trained: Mapping[Any, Arrays]) -> None:
        """Follows the step of an optimizer on the workers, so that later edits show."""
        with mx.autograd.pause():
            for key, _, _, slot in self._store._entries:
                if key in trained and slot.pulled:
                    slot.pulled.gather(ndarrays(key, trained[key].weights[:1]))

    def anyone(self, what: str, flag: bool) -> bool:
        return _meeting.meet(f"{what} of {self._name}", flag=flag)[1] if self._store._sync else flag

    def _checked(self, trained: Mapping[Any, Arrays]) -> tuple[list[Entry], list[Arrays]]:
        _job.raise_failure()
        self._store._check_it_can_push()
        entries = [entry for entry in self._store._entries if entry.key in trained]
        arrays = [
            Arrays(*(ndarrays(entry.key, each) for each in trained[entry.key])) for entry in entries
        ]
        for entry, (weights, gradients) in zip(entries, arrays):
            entry.slot.check(weights + gradients)
            self._store._check_gradients(entry.key, gradients)
        return entries, arrays

    def _share_edits(self, entries: list[Entry], arrays: list[Arrays]) -> list[bool]:
        """Gives, for each parameter, whether any worker has a gradient."""
        with mx.autograd.pause():
            fresh, edited = self._write_edits(entries, arrays, [self.has_loaded])
            self.has_loaded = False
            for entry, (weights, _), chosen in zip(entries, arrays, edited):
                if chosen:
                    entry.slot.exchange(None, weights, 0, into=entry.slot.pulled)
        return fresh

    def _write_edits(
        self, entries: list[Entry], arrays: list[Arrays], counts: list[int]
    ) -> tuple[list[bool], list[bool]]:
        """Gives what `_meet` does, once the servers have every worker's edits."""
        edits = [_find_edit(entry, each.weights) for entry, each in zip(entries, arrays)]
        fresh, edited = self._meet(entries, arrays, edits, counts)
        for entry, edit, chosen in zip(entries, edits, edited):
            if edit is not None:
                entry.slot.set(edit)
            if chosen:
                entry.slot.forget()
        if self._store._sync and any(edited):
            _meeting.meet(f"the edits of {self._name}")
        return fresh, edited

    def _meet(
        self, entries: list[Entry], arrays: list[Arrays], edits: list[Any], counts: list[int]
    ) -> tuple[list[bool], list[bool]]:
        """For each parameter, whether any worker has a gradient, and whether any has an edit."""
        fresh = [bool(each.gradients) for each in arrays]
        edited = [each is not None for each in edits]
        if not self._store._sync:
            return fresh, edited
        # Workers that differ in their keys, Adam's counts or a load aren't at the same step.
        same = [entry.slot.key.name for entry in entries], counts
        alike, any_edit = _meeting.meet(f"a step of {self._name}", fresh, any(edited), same)
        if alike and not any_edit:
            return fresh, edited

        none = np.zeros_like(_meeting.fingerprint(b""))
        prints = [none if edit is None else _meeting.fingerprint(edit.tobytes()) for edit in edits]
        sums = _meeting.total(np.column_stack([fresh, prints]))
        for entry, row in zip(entries, sums):
            if not _meeting.are_equal(row[1:]):
                raise _conflict(entry, "workers")
        return (sums[:, 0] > 0).tolist(), (sums[:, 1] > 0).tolist()


def _agree_on_names(
    parameters: Sequence[Parameter], other_labels: Collection[str]
) -> list[tuple[int, str, int]]:
    """Worker 0's parameters in its order: each one's place here, and name and position there."""
    mine = [each.identity for each in parameters]
    _meeting.meet("the start of a model")
    text = json.dumps([(*each.identity, each.label, each.position) for each in parameters])
    first = json.loads(_meeting.first_text(text))
    with _meeting.all_or_none("the start of a model"):
        places = match(
            mine, [Identity(name, tuple(shape)) for name, shape, *_ in first], "worker 0's"
        )
        for place, (_, _, label, _) in zip(places, first):
            if label != parameters[place].label and label in other_labels:
                raise kvlane.UsageError(
                    f'worker 0 is starting the Trainer of "{label}", and this one that of '
                    f'"{parameters[place].label}": all must start their Trainers in the same order'
                )
    return [(place, name, turn) for place, (name, _, _, turn) in zip(places, first)]


def _find_edit(entry: Entry, weights: list[NDArray]) -> Any:
    """The weight, if it isn't what the last step left."""
    slot, pulled = entry.slot, entry.slot.pulled
    if pulled is None:
        assert isinstance(slot, TableSlot)
        slot.wait()  # Another worker's edit must not overtake this one's pulls.
        return None if slot.edit is None else slot.edit.asnumpy()
    edits = [weight.asnumpy() for weight in weights if not pulled.equals(weight)]
    if any(edit.tobytes() != edits[0].tobytes() for edit in edits[1:]):
        raise _conflict(entry, "devices")
    return edits[0] if edits else None


def _conflict(entry: Entry, who: str) -> kvlane.UsageError:
    return kvlane.UsageError(
        f'the {who} have changed the parameter "{entry.identity.name}" to different values, but '
        "they share it: make the same change on all, or make it on one"
    )
