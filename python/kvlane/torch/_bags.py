"""Pools looked-up rows into bags, as nn.EmbeddingBag does."""

# mypy: allow-subclassing-any, allow-untyped-calls, allow-untyped-decorators

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from .. import UsageError, _core
from ._common import HALF_TYPES, borrow, check_device
from ._gradient import SharedRows
from ._lookup import Lookup, check_integers
from ._pull import Pull, anchors_gradient

Pooling = Literal["sum", "mean", "max"]


class Bags(NamedTuple):
    """Bag i has the flat ids from bounds[i] up to bounds[i + 1]."""

    bounds: Tensor
    weights: Tensor | None

    def pool(self, pull: Pull, mode: Pooling) -> Tensor:
        lookup, rows = pull.lookup, pull.anchor.rows
        bounds, weights = self.bounds.to(rows.device), self.weights
        weights = None if weights is None else weights.to(rows.device)
        if lookup.kept is not None:
            bounds = torch.searchsorted(lookup.kept, bounds)
            weights = None if weights is None else weights[lookup.kept]
        if mode == "max":
            return nn.functional.embedding_bag(
                lookup.places, pull.rows(), bounds, mode=mode, include_last_offset=True
            )
        # In float16, a sum may overflow though the mean would not.
        widens = mode == "mean" and rows.dtype in HALF_TYPES
        pooled: Tensor = _Sum.apply(pull.anchor, weights, bounds, pull, widens)
        if mode == "sum":
            return pooled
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
        listed = borrow(bounds)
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
    return torch.embedding_bag(rows, places, bounds, False, 0, False, weights, True)[0]


def _spread(gradient: Tensor, bags: Tensor, weights: Tensor | None, lookup: Lookup) -> Tensor:
    """The gradient of each distinct row, which is a sum over its bags. `bags` is by position."""
    factors = None if weights is None else weights.index_select(0, lookup.order)
    return _sum_runs(gradient, bags.index_select(0, lookup.order), lookup.starts, factors)


def _pack(
    gradient: Tensor, bounds: Tensor, weights: Tensor | None, pull: Pull
) -> Tensor | SharedRows:
    """The same for float32 on the host, where ids with no weight can share their bag's row."""
    lookup, allocate = pull.lookup, pull.anchor.rows.allocate
    given = gradient, weights, bounds
    arrays = [None if each is None else borrow(each.resolve_neg()) for each in given]
    arrays += lookup.order.numpy(), lookup.starts.numpy()
    (bags, width), distinct = gradient.shape, lookup.distinct.numel()
    most_repeated = min(distinct, lookup.order.numel() - distinct)
    rows = allocate(bags + most_repeated if weights is None else distinct)
    places = np.empty(distinct, np.uint32)
    packed = torch.from_numpy(rows[: _core.pack_bags(width, rows, places, *arrays)])
    return SharedRows(packed, places, allocate) if weights is None else packed


class _Sum(torch.autograd.Function):
    """PyTorch's own backward would sort the ids again, and clear its result first."""

    @staticmethod
    def forward(
        context: Any,
        _anchor: Tensor,
        weights: Tensor | None,
        bounds: Tensor,
        pull: Pull,
        widens: bool,
    ) -> Tensor:
        rows = pull.fetch().float() if widens else pull.fetch()
        context.pull = pull
        context.save_for_backward(rows if context.needs_input_grad[1] else None, weights, bounds)
        factors = None if weights is None else weights.detach()
        return _sum_runs(rows, pull.lookup.places, bounds, factors)

    @staticmethod
    @once_differentiable
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradient, pull = gradients[0].contiguous(), context.pull
        lookup, dtype = pull.lookup, pull.anchor.rows.dtype
        rows, weights, bounds = context.saved_tensors
        of_anchor = of_weights = None
        packs = dtype == torch.float32 and gradient.is_cpu
        if not packs or context.needs_input_grad[1]:
            bags = torch.repeat_interleave(bounds.diff(), output_size=len(lookup.places))
        if context.needs_input_grad[0]:
            if packs:
                values = _pack(gradient, bounds, weights, pull)
            else:
                values = _spread(gradient, bags, weights, lookup).to(dtype)
            of_anchor = anchors_gradient(pull.anchor, lookup.distinct, values)
        if context.needs_input_grad[1]:
            of_weights = torch.ops.aten._embedding_bag_per_sample_weights_backward(
                gradient, rows, lookup.places, bounds, bags, 0
            )
        return of_anchor, of_weights, None, None, None
