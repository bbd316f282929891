"""Clipping by the norm of the workers' mean gradient."""

# mypy: allow-untyped-calls, allow-untyped-decorators

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce

import torch
from torch import Tensor, nn

from .. import UsageError
from ._common import ddp_parameters, uncompiled
from ._engine import ENGINES
from ._norm import join_norms


@uncompiled
@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Like torch.nn.utils.clip_grad_norm_ under DDP, whether or not the model is.

    It returns the norm of the workers' mean gradient, and scales each `.grad` so that the step
    applies the clipped mean. The parameters may be of several optimizers, and every worker calls
    it. If all of them are async and outside DDP, the norm is this worker's own, and nobody waits.
    """
    given = list(dict.fromkeys([parameters] if isinstance(parameters, Tensor) else parameters))
    order = float(norm_type)
    if not order > 0:
        raise UsageError(f"norm_type is {norm_type}, but must be above 0")
    if not float(max_norm) >= 0:
        raise UsageError(f"max_norm is {max_norm}, but must be 0 or more")

    norms, counted = _norms_of_means(given, order)
    gradients = {each: gradient for each in given if (gradient := each.grad) is not None}
    if rest := [gradient for each, gradient in gradients.items() if each not in counted]:
        norms.append(nn.utils.get_total_norm(rest, order, foreach=foreach))
    dtypes = {each.dtype.to_real() for each in (*gradients, *counted)} or {torch.float32}
    total = join_norms(norms, order).to(reduce(torch.promote_types, dtypes))

    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(
            f"the norm of order {order} of the mean gradient is non-finite, so it can't be "
            "clipped; to scale the gradients by it anyway, pass error_if_nonfinite=False"
        )
    if not max_norm / (total + 1e-6) >= 1:  # Otherwise PyTorch's factor is 1.
        nn.utils.clip_grads_with_norm_(given, max_norm, total, foreach)
    return total.to(next(iter(gradients or given), total).device)


def _norms_of_means(given: list[Tensor], order: float) -> tuple[list[Tensor], set[Tensor]]:
    """A norm for each optimizer, and the parameters that count in those."""
    owners = {
        engine: parts
        for engine in ENGINES.all()
        if engine.node.num_workers > 1
        and (parts := {part for each in given if (part := engine.part_of.get(each))})
    }
    norms: list[Tensor] = []
    counted: set[Tensor] = set()
    is_sync = any(part.mode == "sync" for parts in owners.values() for part in parts)
    if owners and (is_sync or not ddp_parameters().isdisjoint(given)):
        for engine, parts in owners.items():
            means = ddp_parameters(averaged_over=engine.node.num_workers)
            wanted = {part for part in parts if not (part.parameter in means or part.is_mean())}
            norm, averaged = engine.norm(wanted, order)
            norms.append(norm)
            counted.update(part.parameter for part in averaged)
    return norms, counted
