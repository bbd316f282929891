"""An embedding whose rows are a table on the servers."""

# mypy: allow-subclassing-any, allow-untyped-calls, allow-untyped-decorators

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from .. import Node, Table, UsageError
from ._common import Mode, callers, check_dtype, check_on_cpu
from ._gradient import RowGradient
from ._rows import TABLES, Anchor, Rows
from ._snapshot import Snapshot, Start

# Uniform in this range has the variance of nn.Embedding's rows, which is 1.
_UNIT_VARIANCE = math.sqrt(3)
_ENTRIES = ("ids", "rows", "seed", "init_range")
_WITH_TABLES = ContextVar("with_tables", default=True)


class Embedding(nn.Module):
    """Like nn.Embedding with sparse=True, but any 64-bit id has a row, and the servers hold them.

    An optimizer of kvlane.torch that is given its parameters trains it. Rows start uniform in
    [-init_range, init_range), by their id and the seed, whose default follows from the name.
    Embeddings of one name on one node are tied. A deep copy or a pickle has rows of its own.
    """

    _version = 2  # Before that, a state_dict had no rows.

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
        start = Start(zlib.crc32(name.encode()) if seed is None else seed, float(init_range))
        no_ids = torch.empty(0, dtype=torch.int64, device="cpu")
        no_rows = torch.empty((0, max(embedding_dim, 0)), dtype=dtype, device="cpu")
        rows = Rows(name, Snapshot(no_ids, no_rows, start))
        table = rows.declare(node, name, mode)
        tied = TABLES.on(node).get(name)
        if tied and tied.is_declared():
            table.undeclare()  # The first module's declaration serves both.
            rows = tied
        else:
            rows.move_to(table, mode, uploads=False)
        self.anchor = rows.anchor()

    @property
    def table(self) -> Table:
        """For reading and setting rows outside of training."""
        rows = self.anchor.rows
        if rows.table is None:
            raise UsageError(f'this copy of the embedding "{rows.name}" isn\'t on the servers')
        return rows.table

    def __getattr__(self, name: str) -> Any:
        """torch.distributed.checkpoint expects an attribute for each entry of a state_dict."""
        if name in _ENTRIES and any(callers("torch.distributed.checkpoint.state_dict")):
            return None
        return super().__getattr__(name)

    def forward(self, ids: Tensor) -> Tensor:
        """The rows of the ids, in a tensor of shape `ids.shape + (embedding_dim,)`."""
        name = self.anchor.rows.name
        check_on_cpu(ids, f'the tensor of ids for the embedding "{name}"')
        if ids.dtype not in (torch.int32, torch.int64):
            raise UsageError(
                f'the ids for the embedding "{name}" are of {ids.dtype}, but must be int32 or int64'
            )
        distinct, places = ids.unique(return_inverse=True)
        return nn.functional.embedding(places, _Pull.apply(self.anchor, distinct.long()))

    def extra_repr(self) -> str:
        return f"{self.anchor.rows.name!r}, {self.embedding_dim}"

    def _apply(self, *arguments: Any, **keywords: Any) -> Embedding:
        with self._without_anchor():
            super()._apply(*arguments, **keywords)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        rows = self.anchor.rows
        if not keep_vars:
            destination[prefix + "anchor"] = torch.empty(0, dtype=rows.dtype, device="cpu")
        if rows.table is None or _WITH_TABLES.get():
            saved = rows.copy if rows.table is None else rows.snapshot()  # An edit reaches a copy.
            seed = torch.tensor((saved.start.seed + 2**63) % 2**64 - 2**63)
            init_range = torch.tensor(saved.start.init_range, dtype=torch.float64)
            for name, value in zip(_ENTRIES, (saved.ids, saved.values, seed, init_range)):
                destination[prefix + name] = value

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        names = {prefix + name: name for name in ("anchor", "weight", *_ENTRIES)}
        unexpected: list[str] = []
        with self._without_anchor():
            super()._load_from_state_dict(
                state_dict, prefix, local_metadata, strict, missing_keys, unexpected, error_msgs
            )
        unexpected_keys += [key for key in unexpected if key not in names]
        given = {name: state_dict[key] for key, name in names.items() if key in state_dict}
        if "weight" in given:  # of an nn.Embedding
            start = self.anchor.rows.start
            given = {"ids": torch.arange(len(given["weight"])), "rows": given["weight"]}
            given |= start._asdict()
        if lacking := [prefix + name for name in _ENTRIES if name not in given]:
            if local_metadata.get("version") != 1:
                missing_keys += lacking
            return
        ids, values = given["ids"], given["rows"].detach()
        if ids.dtype != torch.int64 or values.shape != (*ids.shape, self.embedding_dim):
            error_msgs.append(
                f"size mismatch for {prefix}rows: it has the shape {list(values.shape)} for "
                f"{list(ids.shape)} ids of {ids.dtype}, but needs a row of {self.embedding_dim} "
                "for each int64 id."
            )
            return
        ids, order = ids.cpu().sort()
        start = Start(int(given["seed"]) % 2**64, float(given["init_range"]))
        self.anchor.rows.load(Snapshot(ids, values.cpu()[order], start))

    @contextmanager
    def _without_anchor(self) -> Iterator[None]:
        """So that nn.Module neither converts nor replaces it."""
        anchor, self._parameters["anchor"] = self.anchor, None
        try:
            yield
        finally:
            self._parameters["anchor"] = anchor


@contextmanager
def without_tables() -> Iterator[None]:
    """Leaves the rows that the servers hold out of a state_dict."""
    token = _WITH_TABLES.set(False)
    try:
        yield
    finally:
        _WITH_TABLES.reset(token)


class _Pull(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, anchor: Anchor, ids: Tensor) -> Tensor:
        context.anchor, context.ids = anchor, ids
        return anchor.rows.look_up(ids)

    @staticmethod
    @once_differentiable
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (gradient,), anchor = gradients, context.anchor
        if anchor.grad is not None and not isinstance(anchor.grad, RowGradient):
            anchor.grad = anchor.rows.gradient()  # It was cleared with zeros_like.
        return anchor.rows.gradient(context.ids, gradient.contiguous()), None
