"""An embedding whose rows are a table on the servers."""

# mypy: allow-subclassing-any, allow-untyped-calls

from __future__ import annotations

import math
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import Array, Node, Op, Table, UsageError
from ._common import HALF_TYPES, Mode, check_dtype, check_on_cpu

# Uniform in this range has the variance of nn.Embedding's rows, which is 1.
_UNIT_VARIANCE = math.sqrt(3)


class Embedding(nn.Module):
    """Like nn.Embedding with sparse=True, but any 64-bit id has a row, and the servers hold them.

    An optimizer of kvlane.torch that is given its parameters trains it. Rows start uniform in
    [-init_range, init_range), by their id and the seed, whose default follows from the name.
    """

    def __init__(
        self,
        name: str,
        embedding_dim: int,
        *,
        node: Node,
        mode: Mode = "sync",
        dtype: torch.dtype = torch.float32,
        init_range: float = _UNIT_VARIANCE,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        check_dtype(dtype, f'the embedding "{name}"')
        self.embedding_dim = embedding_dim
        #: For reading and setting rows outside of training.
        self.table = node.declare_table(
            name,
            embedding_dim,
            dtype,
            mode=mode,
            master_copy=dtype in HALF_TYPES,
            init_range=init_range,
            seed=zlib.crc32(name.encode()) if seed is None else seed,
        )
        # An empty parameter stands for the rows, in autograd and in an optimizer's groups.
        self.anchor = nn.Parameter(torch.empty(0, dtype=dtype, device="cpu"))
        self._rows = Rows(self.table, mode, self.anchor)

    def forward(self, ids: Tensor) -> Tensor:
        """The rows of the ids, in a tensor of shape `ids.shape + (embedding_dim,)`."""
        check_on_cpu(ids, f'the tensor of ids for the embedding "{self.table.name}"')
        if ids.dtype not in (torch.int32, torch.int64):
            raise UsageError(
                f'the ids for the embedding "{self.table.name}" are of {ids.dtype}, '
                "but must be int32 or int64"
            )
        distinct, places = ids.unique(return_inverse=True)
        rows = _Pull.apply(self.anchor, self._rows, distinct)
        return nn.functional.embedding(places, rows)

    def extra_repr(self) -> str:
        return f"{self.table.name!r}, {self.embedding_dim}"


class Rows:
    """A table's gradients, from backward until the optimizer's step."""

    def __init__(self, table: Table, mode: Mode, anchor: Tensor) -> None:
        self.key = table
        self.mode = mode
        self.has_optimizer = False
        self.dtype = getattr(torch, table.dtype)
        self._anchor = anchor
        self._gradients: list[tuple[Tensor, Tensor]] = []
        self._backward_ended = False
        anchor.register_post_accumulate_grad_hook(self._end_backward)
        vars(anchor)["_kvlane_rows"] = self

    @staticmethod
    def of(parameter: Tensor) -> Rows | None:
        """The rows that the parameter stands for, if any."""
        rows: Rows | None = vars(parameter).get("_kvlane_rows")
        return rows

    def add_gradient(self, ids: Tensor, gradient: Tensor) -> None:
        if not self.has_optimizer:
            raise UsageError(
                f'the embedding "{self.key.name}" would never learn: give its parameters to an '
                "optimizer of kvlane.torch, or freeze it with requires_grad_(False)"
            )
        if self._backward_ended:
            self._notice_zero_grad()
        self._backward_ended = False
        self._gradients.append((ids, gradient))

    def drop_gradients(self) -> None:
        self._gradients.clear()

    def take_push(self) -> Op | None:
        """The step's operation. A sync table has a round even if this worker has nothing for it."""
        self._notice_zero_grad()
        if not self._gradients:
            in_round = self.mode == "sync" and self._anchor.requires_grad
            return Op("push", self.key, None, ids=[]) if in_round else None
        ids, gradients = zip(*self._gradients)
        push = Op("push", self.key, _as_array(_joined(gradients)), ids=_joined(ids).numpy())
        self.drop_gradients()
        return push

    def _end_backward(self, _anchor: Tensor) -> None:
        self._backward_ended = True

    def _notice_zero_grad(self) -> None:
        """Module.zero_grad tells nobody, but it leaves the anchor with no gradient."""
        if self._anchor.grad is None:
            self.drop_gradients()


class _Pull(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, anchor: Tensor, rows: Rows, ids: Tensor) -> Tensor:
        context.rows, context.ids = rows, ids
        values = torch.empty((len(ids), *rows.key.shape), dtype=rows.dtype, device="cpu")
        rows.key.pull(ids.numpy(), _as_array(values))
        return values

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (gradient,) = gradients
        context.rows.add_gradient(context.ids, gradient.detach())
        return gradient.new_empty(0), None, None


def _joined(parts: tuple[Tensor, ...]) -> Tensor:
    return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)


def _as_array(tensor: Tensor) -> Array:
    """NumPy has no bfloat16, whose bits kvlane takes as uint16."""
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(np.uint16)
    return tensor.numpy()
