"""Pools looked-up rows into bags, as nn.EmbeddingBag does."""

# mypy: allow-subclassing-any, allow-untyped-calls, allow-untyped-decorators

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from .. import Array, UsageError, _core
from ._common import HALF_TYPES, check_device
from ._lookup import Lookup, check_integers

Pooling = Literal["sum", "mean", "max"]
#: Gives an array for so many rows of the table.
Allocate = Callable[[int], Array]


class Bags(NamedTuple):
    """Bag i has the flat ids from bounds[i] up to bounds[i + 1]."""

    bounds: Tensor
    weights: Tensor | None

    def pool(self, rows: Tensor, lookup: Lookup, mode: Pooling, allocate: Allocate) -> Tensor:
        """`rows` are those of the lookup's distinct ids."""
        bounds, weights = self.bounds.to(rows.device), self.weights
        weights = None if weights is None else weights.to(rows.device)
        if lookup.kept is not None:
            bounds = torch.searchsorted(lookup.kept, bounds)
            weights = None if weights is None else weights[lookup.kept]
        if mode == "max":
            return nn.functional.embedding_bag(
                lookup.places, rows, bounds, mode=mode, include_last_offset=True
            )
        place = allocate if rows.dtype == torch.float32 and rows.is_cpu else None
        if mode == "sum":
            pooled: Tensor = _Sum.apply(rows, weights, bounds, lookup, place)
            return pooled
        # In float16, a sum may overflow though the mean would not.
        wide = rows.float() if rows.dtype in HALF_TYPES else rows
        pooled = _Sum.apply(wide, None, bounds, lookup, place)
        return (pooled / bounds.diff().clamp_(min=1).unsqueeze(1)).to(rows.dtype)


def find_bounds(ids: Tensor, offsets: Tensor | None, includes_last: bool, name: str) -> Tensor:
    if ids.dim() == 2 and offsets is None:
        return torch.arange(len(ids) + 1, device="cpu") * ids.shape[1]
    if ids.dim() != 1 or offsets is None:
        raise UsageError(
            f'the embedding "{name}" takes 2-D ids with no offsets, or 1-D ids with offsets, and '
            f"was given {ids.dim()}-D ids with{'out' if offsets is None else ''} offsets"
        )
    check_integers(offsets, "offsets", name)
    if offsets.dim() == 1:
        bounds = offsets.cpu().long().contiguous()
        if not includes_last:
            bounds = torch.cat([bounds, bounds.new_full((1,), len(ids))])
        listed = bounds.numpy()
        rises = len(listed) and (listed[:-1] <= listed[1:]).all()
        if rises and listed[0] == 0 and listed[-1] == len(ids):
            return bounds
    raise UsageError(
        f'the offsets for the embedding "{name}" must be 1-D, start at 0, never fall, and '
        f"{'end at' if includes_last else 'not exceed'} the number of ids, which is {len(ids)}"
    )


def flat_weights(
    weights: Tensor, ids: Tensor, mode: Pooling, dtype: torch.dtype, name: str
) -> Tensor:
    what = f'per_sample_weights for the embedding "{name}"'
    if mode != "sum":
        raise UsageError(f'{what} needs mode="sum", as in PyTorch, but its mode is "{mode}"')
    check_device(weights, what)
    if weights.shape != ids.shape or weights.dtype != dtype:
        raise UsageError(
            f"{what} is {list(weights.shape)} of {weights.dtype}, but needs the ids' shape and the "
            f"rows' type: {list(ids.shape)} of {dtype}"
        )
    return weights.contiguous().view(-1)


def _sum_runs(rows: Tensor, places: Tensor, bounds: Tensor, weights: Tensor | None) -> Tensor:
    """For each run of places, the sum of those rows from first to last, whatever the threads."""
    return torch.embedding_bag(rows.detach(), places, bounds, False, 0, False, weights, True)[0]


def _spread(
    gradient: Tensor, bags: Tensor, weights: Tensor | None, lookup: Lookup, place: Allocate | None
) -> Tensor:
    """The gradient of each distinct row, which is a sum over its bags. `place` is for float32."""
    order, starts = lookup.order, lookup.starts
    if place is None:
        factors = None if weights is None else weights.index_select(0, order)
        return _sum_runs(gradient, bags.index_select(0, order), starts, factors)
    sums = place(len(lookup.distinct))
    given = gradient, weights, bags, order, starts
    arrays = (None if each is None else each.numpy(force=True) for each in given)
    _core.spread_bags(gradient.shape[1], sums, *arrays)
    return torch.from_numpy(sums)


class _Sum(torch.autograd.Function):
    """PyTorch's own backward would sort the ids again, and clear its result first."""

    @staticmethod
    def forward(
        context: Any,
        rows: Tensor,
        weights: Tensor | None,
        bounds: Tensor,
        lookup: Lookup,
        place: Allocate | None,
    ) -> Tensor:
        context.lookup, context.place = lookup, place
        context.save_for_backward(rows if context.needs_input_grad[1] else None, weights, bounds)
        return _sum_runs(rows, lookup.places, bounds, None if weights is None else weights.detach())

    @staticmethod
    @once_differentiable
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradient, lookup = gradients[0].contiguous(), context.lookup
        rows, weights, bounds = context.saved_tensors
        bags = torch.repeat_interleave(bounds.diff(), output_size=len(lookup.places))
        of_rows = of_weights = None
        if context.needs_input_grad[0]:
            of_rows = _spread(gradient, bags, weights, lookup, context.place)
        if context.needs_input_grad[1]:
            of_weights = torch.ops.aten._embedding_bag_per_sample_weights_backward(
                gradient, rows, lookup.places, bounds, bags, 0
            )
        return of_rows, of_weights, None, None, None
