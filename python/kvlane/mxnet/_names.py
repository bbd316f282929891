"""What a parameter is known by, among workers and in saved states: its name and its shape."""

from __future__ import annotations

import re
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import kvlane

# Gluon numbers its layers as the process makes them, so "dense3_weight" is only a position.
_NUMBERED = re.compile(r"(?<=[a-z])\d+(?=_)")

# As an ordered set, with each block after its children.
_blocks: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()


class Identity(NamedTuple):
    name: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f'"{self.name}" of shape {self.shape}'


def note_block(block: Any) -> None:
    """A Trainer is given parameters, and can't tell which blocks they are from."""
    _blocks[block] = None


def of_gluon(parameters: Sequence[Any]) -> list[Identity]:
    """A parameter whose name Gluon numbered is called as in `save_parameters`: "body.0.weight"."""
    trees = [
        {id(each): path for path, each in block._collect_params_with_prefix().items()}
        for block in list(_blocks)
    ]
    numbered = {id(each) for each in parameters if _NUMBERED.search(each.name)}
    numbered &= set().union(*trees)
    paths = next((tree for tree in trees if numbered <= tree.keys()), {})
    return [
        Identity(paths.get(id(each), each.name) if id(each) in numbered else each.name, each.shape)
        for each in parameters
    ]


def match(mine: Sequence[Identity], theirs: Sequence[Identity], whose: str) -> list[int]:
    """For each of theirs, its place among mine. It refuses what could be confused."""
    for view in (lambda each: each), _without_numbers:
        places = {view(each): place for place, each in enumerate(mine)}
        wanted = list(map(view, theirs))
        if len(places) == len(mine) == len(wanted) and places.keys() == set(wanted):
            return [places[each] for each in wanted]

    extra, lacking = Counter(mine) - Counter(theirs), Counter(theirs) - Counter(mine)
    if not extra and not lacking:
        ((twice, _),) = Counter(mine).most_common(1)
        raise kvlane.UsageError(f"two parameters are {twice}: give each a name of its own")
    faults = [f"this model has {each}, which {whose} lacks" for each in list(extra)[:1]]
    faults += [f"{whose} has {each}, which this model lacks" for each in list(lacking)[:1]]
    raise kvlane.UsageError(
        f"{'; '.join(faults)}. Parameters are matched by name and shape: build the same model, and "
        "give its layers a prefix or a name where MXNet would number them"
    )


def _without_numbers(identity: Identity) -> Identity:
    return Identity(_NUMBERED.sub("", identity.name), identity.shape)
