"""The norm of the workers' mean gradient, which no worker has to receive whole.

The servers average the gradients, on keys that have no updater. Each rank takes the norm of its own
slice of the dense means, and of the rows that it looked up, and a small round joins those norms.
"""

# mypy: allow-untyped-calls

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from .. import Key, Node, Op, Table
from ._common import as_array
from ._parts import Part, RowsPart
from ._team import Team

_ALIGNMENT = 64  # bytes


class Term(NamedTuple):
    """A part whose gradient counts in the norm."""

    place: int
    part: Part
    #: As in a step.
    share: float


def join_norms(norms: Iterable[Tensor], order: float) -> Tensor:
    """The norm of the whole, from those of its pieces, in float64 on the CPU."""
    pieces = [each.to("cpu", torch.float64) for each in (torch.zeros((), device="cpu"), *norms)]
    whole: Tensor = vector_norm(torch.stack(pieces), order)
    return whole


def norm_of_mean(node: Node, team: Team, terms: Sequence[Term], order: float) -> Tensor:
    """Every member calls this or `follow_norm`."""
    if not terms:
        return torch.zeros((), device="cpu")
    dense = _Dense(node, team, [each for each in terms if not isinstance(each.part, RowsPart)])
    rows = [_Rows(team, each) for each in terms if isinstance(each.part, RowsPart)]
    mine = dense.slices([node.rank])
    ops = [*(each.op for each in rows), *dense.pushes(), *(each.op for each in mine)]
    contributors = node.submit(ops).contributors

    reports = np.zeros((2, node.num_workers))
    norms = [each.norm(order) for each in mine]
    norms += [each.norm(order, count) for each, count in zip(rows, contributors)]
    reports[:, node.rank] = 1, float(join_norms(norms, order))
    team.add_up("norms", reports)
    present, reported = reports

    # Each takes the slices of the ranks that follow, have left or have yet to come.
    if others := dense.slices(np.flatnonzero(present == 0).tolist()):
        node.submit(each.op for each in others).result()
    if node.rank == present.argmax():
        for each in rows:
            each.table.clear()
    return join_norms([*torch.from_numpy(reported), *(each.norm(order) for each in others)], order)


def follow_norm(node: Node, team: Team, terms: Sequence[Term]) -> None:
    """For a member that has no inputs left."""
    ops = [
        Op("push", _table_of(team, place, part), None, ids=[])
        if isinstance(part, RowsPart)
        else Op("push", team.mean_key(place, part.parameter))
        for place, part, _ in terms
    ]
    if ops:
        node.submit(ops).result()
        team.add_up("norms", np.zeros((2, node.num_workers)))


def _table_of(team: Team, place: int, part: RowsPart) -> Table:
    return team.mean_table(place, part.rows.width + 1, part.state_dtype())


class _Slice:
    """Some elements of one mean."""

    def __init__(self, key: Key, term: Term, first: int, memory: Tensor) -> None:
        self._values = memory.view(term.part.dtype)
        self._share = term.share
        self.op = Op("pull", key, None, as_array(self._values), offset=first)

    def norm(self, order: float) -> Tensor:
        wide = torch.promote_types(self._values.dtype, torch.float32)
        norm: Tensor = vector_norm(self._values, order, dtype=wide)
        return norm.double() * self._share


class _Dense:
    """The dense parameters end to end, cut into one slice for each rank."""

    def __init__(self, node: Node, team: Team, terms: Sequence[Term]) -> None:
        self._terms = [(team.mean_key(each.place, each.part.parameter), each) for each in terms]
        self._team = team
        self._ranks = node.num_workers
        self._size = sum(each.part.parameter.numel() for each in terms)

    def pushes(self) -> Iterator[Op]:
        for key, term in self._terms:
            parameter = term.part.parameter
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            yield Op("push", key, as_array(gradient))

    def slices(self, ranks: Iterable[int]) -> list[_Slice]:
        """They share their memory with those of any earlier call."""
        found, used = [], 0
        for rank in ranks:
            start, end = (self._size * each // self._ranks for each in (rank, rank + 1))
            for key, term in self._terms:
                size = term.part.parameter.numel()
                first, last = max(start, 0), min(end, size)
                if first < last:
                    nbytes = (last - first) * term.part.dtype.itemsize
                    found.append((key, term, first, slice(used, used + nbytes)))
                    used += nbytes + -nbytes % _ALIGNMENT
                start, end = start - size, end - size
        return [
            _Slice(key, term, first, self._team.scratch(used)[place])
            for key, term, first, place in found
        ]


class _Rows:
    """The mean of the rows that this worker looked up.

    Several workers may have one row. A last column of ones counts them, so that each takes its
    part of the row's norm, and none needs the others' ids.
    """

    def __init__(self, team: Team, term: Term) -> None:
        place, part, share = term
        assert isinstance(part, RowsPart)
        ids, values = part.weighted(share)
        self.table = _table_of(team, place, part)
        self._means = torch.nn.functional.pad(values.to(part.state_dtype()), (0, 1), value=1)
        self.op = Op("pushpull", self.table, as_array(self._means), ids=ids.numpy())

    def norm(self, order: float, contributors: int) -> Tensor:
        if not len(self._means):
            return torch.zeros((), device="cpu")
        holders = (self._means[:, -1].double() * contributors).round()
        norms = vector_norm(self._means[:, :-1], order, dim=1).double()
        norm: Tensor = vector_norm(norms / holders ** (1 / order), order)
        return norm
