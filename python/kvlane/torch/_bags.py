"""Pools looked-up rows into bags, as nn.EmbeddingBag does."""

# mypy: allow-subclassing-any, allow-untyped-calls, allow-untyped-decorators

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from .. import UsageError
from ._common import HALF_TYPES, check_on_cpu
from ._lookup import Lookup, check_integers

Pooling = Literal["sum", "mean", "max"]


class Bags(NamedTuple):
    """Bag i has the flat ids from bounds[i] up to bounds[i + 1]."""

    bounds: Tensor
    weights: Tensor | None

    def pool(self, rows: Tensor, lookup: Lookup, mode: Pooling) -> Tensor:
        """`rows` are those of the lookup's distinct ids."""
        bounds, weights = self
        if lookup.kept is not None:
            bounds = torch.searchsorted(lookup.kept, bounds)
            weights = None if weights is None else weights[lookup.kept]
        if mode == "max":
            return nn.functional.embedding_bag(
                lookup.places, rows, bounds, mode=mode, include_last_offset=True
            )
        if mode == "sum":
            pooled: Tensor = _Sum.apply(rows, weights, bounds, lookup)
            return pooled
        # In float16, a sum may overflow though the mean would not.
        pooled = _Sum.apply(
            rows.float() if rows.dtype in HALF_TYPES else rows, None, bounds, lookup
        )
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
        bounds = offsets.long().contiguous()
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
    check_on_cpu(weights, what)
    if weights.shape != ids.shape or weights.dtype != dtype:
        raise UsageError(
            f"{what} is {list(weights.shape)} of {weights.dtype}, but needs the ids' shape and the "
            f"rows' type: {list(ids.shape)} of {dtype}"
        )
    return weights.contiguous().view(-1)


def _sum_runs(rows: Tensor, places: Tensor, bounds: Tensor, weights: Tensor | None) -> Tensor:
    """For each run of places, the sum of those rows from first to last, whatever the threads."""
    return torch.embedding_bag(rows.detach(), places, bounds, False, 0, False, weights, True)[0]


class _Sum(torch.autograd.Function):
    """The gradient of a row is a sum over its bags, so the forward kernel gives that too.

    PyTorch's own backward would sort the ids again, and clear its result first.
    """

    @staticmethod
    def forward(
        context: Any, rows: Tensor, weights: Tensor | None, bounds: Tensor, lookup: Lookup
    ) -> Tensor:
        context.lookup = lookup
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
            factors = None if weights is None else weights.index_select(0, lookup.order)
            of_rows = _sum_runs(
                gradient, bags.index_select(0, lookup.order), lookup.starts, factors
            )
        if context.needs_input_grad[1]:
            of_weights = torch.ops.aten._embedding_bag_per_sample_weights_backward(
                gradient, rows, lookup.places, bounds, bags, 0
            )
        return of_rows, of_weights, None, None
