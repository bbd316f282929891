"""One call's rows on their way from the table, and their gradient on its way back."""

# mypy: allow-subclassing-any, allow-untyped-calls, allow-untyped-decorators

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._gradient import RowGradient, SharedRows
from ._lookup import Lookup
from ._rows import Anchor


class Pull:
    """Of flat ids. It uses a prefetch of them, if there is one."""

    def __init__(self, anchor: Anchor, ids: Tensor, padding: int | None) -> None:
        self.anchor, rows = anchor, anchor.rows
        self._early = rows.prefetches.take(ids, padding)
        lookup = self._early.lookup if self._early else Lookup(ids, padding)
        #: For the module's device.
        self.lookup = lookup if rows.device.type == "cpu" else lookup.to(rows.device)
        rows.prefetches.is_in_step |= torch.is_grad_enabled() and anchor.requires_grad

    def rows(self) -> Tensor:
        """Those of the distinct ids, on the module's device."""
        rows: Tensor = _Rows.apply(self.anchor, self)
        return rows

    def fetch(self) -> Tensor:
        """The same, once, for a function of autograd that takes the anchor."""
        rows, early, self._early = self.anchor.rows, self._early, None
        return early.rows().to(rows.device) if early else rows.look_up(self.lookup.distinct)


def anchors_gradient(anchor: Anchor, ids: Tensor, values: Tensor | SharedRows) -> RowGradient:
    if not isinstance(anchor.grad, (RowGradient, type(None))):
        anchor.grad = anchor.rows.gradient()  # It was cleared with zeros_like.
    return anchor.rows.gradient(ids, values)


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, anchor: Anchor, pull: Pull) -> Tensor:
        context.anchor, context.ids = anchor, pull.lookup.distinct
        return pull.fetch()

    @staticmethod
    @once_differentiable
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return anchors_gradient(context.anchor, context.ids, gradients[0].contiguous()), None
