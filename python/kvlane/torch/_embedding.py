"""Embeddings whose rows are a table on the servers."""

# mypy: allow-subclassing-any, allow-untyped-calls, allow-untyped-decorators

from __future__ import annotations

import math
import operator
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, get_args

import torch
from torch import Tensor, nn

from .. import Node, Table, UsageError
from ._bags import Bags, Pooling, find_bounds, flat_weights
from ._common import Mode, callers, check_dtype, uncompiled
from ._lookup import flat_ids
from ._prefetch import Prefetch, start_pulls
from ._pull import Pull
from ._rows import TABLES, Lifetime, Rows
from ._snapshot import Snapshot, Start

# Uniform in this range has the variance of nn.Embedding's rows, which is 1.
_UNIT_VARIANCE = math.sqrt(3)
_ENTRIES = ("ids", "rows", "seed", "init_range")
_WITH_TABLES = ContextVar("with_tables", default=True)
_Module = TypeVar("_Module", bound="TableModule")


class TableModule(nn.Module):
    """What Embedding and EmbeddingBag share: the table, and its place in a state_dict."""

    _version = 2  # Before that, a state_dict had no rows.
    padding_idx: int | None = None  # Older pickles lack it.

    def __init__(
        self,
        name: str,
        embedding_dim: int,
        node: Node,
        mode: Mode,
        dtype: torch.dtype,
        init_range: float,
        seed: int | None,
        padding_idx: int | None,
        lifetime: Lifetime,
    ) -> None:
        super().__init__()
        if not isinstance(name, str):
            raise UsageError(
                f"an embedding's first argument is its table's name, not {name!r}; "
                "it needs no number of rows"
            )
        check_dtype(dtype, f'the embedding "{name}"')
        if padding_idx is not None:
            self.padding_idx = operator.index(padding_idx)
            if not -(2**63) <= self.padding_idx < 2**63:
                raise UsageError(f'the padding_idx of the embedding "{name}" doesn\'t fit in int64')
        self.embedding_dim = embedding_dim
        seed = zlib.crc32(name.encode()) if seed is None else operator.index(seed)
        start = Start(seed, float(init_range))
        no_ids = torch.empty(0, dtype=torch.int64, device="cpu")
        no_rows = torch.empty((0, max(embedding_dim, 0)), dtype=dtype, device="cpu")
        rows = Rows(name, Snapshot(no_ids, no_rows, start), lifetime)
        table = rows.declare(node, name, mode)
        tied = TABLES.on(node).get(name)
        if tied and tied.is_declared():
            table.undeclare()  # The first module's declaration serves both.
            rows = tied
        else:
            rows.move_to(table, mode, uploads=False)
        self.anchor = rows.anchor()
        if (default := torch.empty(0)).is_cuda:  # as under `with torch.device("cuda")`
            rows.compute_on(default.device)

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
        if name == "weight" and name not in {**self._parameters, **self._buffers, **self._modules}:
            raise AttributeError(
                "an embedding of kvlane has no weight, since the servers hold its rows; "
                "init_range chooses how they start, and its table reads and sets them"
            )
        found = super().__getattr__(name)
        if found is None and name == "anchor":  # Another thread has just hidden it.
            found = self.__dict__.get(name)
            return super().__getattr__(name) if found is None else found
        return found

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.anchor.rows.name!r}, {self.embedding_dim}{padding}"

    def _check_weight(self, weight: Tensor) -> str | None:
        """What keeps it from standing in for the PyTorch module that had this weight."""
        return None

    def _apply(self: _Module, fn: Any, *arguments: Any, **keywords: Any) -> _Module:
        """The anchor takes a new device, and keeps the table's type."""
        with self._without_anchor():
            super()._apply(fn, *arguments, **keywords)
        rows = self.anchor.rows
        rows.compute_on(fn(torch.empty(0, dtype=rows.dtype, device=rows.device)).device)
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
        if "weight" in given:  # of an nn.Embedding or an nn.EmbeddingBag
            if problem := self._check_weight(given["weight"]):
                error_msgs.append(f"{prefix}weight {problem}.")
                return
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
        """So that nn.Module neither converts nor replaces it. Other threads can still look up."""
        anchor = self.anchor
        with anchor.rows.hiding:
            self.__dict__["anchor"], self._parameters["anchor"] = anchor, None
            try:
                yield
            finally:
                self._parameters["anchor"] = anchor
                self.__dict__.pop("anchor", None)


class Embedding(TableModule):
    """Like nn.Embedding with sparse=True, but any 64-bit id has a row, and the servers hold them.

    An optimizer of kvlane.torch that is given its parameters trains it. Rows start uniform in
    [-init_range, init_range), by their id and the seed, whose default follows from the name.
    Embeddings of one name on one node are tied. A deep copy or a pickle has rows of its own.
    The id `padding_idx` gives zeros, and is never sent. `expire_after` and `admit_after` are as for
    `Node.declare_table`.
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
        padding_idx: int | None = None,
        expire_after: int = 0,
        admit_after: int = 0,
    ) -> None:
        lifetime = Lifetime(expire_after, admit_after)
        super().__init__(
            name, embedding_dim, node, mode, dtype, init_range, seed, padding_idx, lifetime
        )

    @uncompiled
    def forward(self, input: Tensor) -> Tensor:
        """The rows of the ids, in a tensor of shape `input.shape + (embedding_dim,)`."""
        anchor = self.anchor
        pull = Pull(anchor, flat_ids(input, anchor.rows.name), self.padding_idx)
        lookup, rows = pull.lookup, pull.rows()
        places = lookup.places
        if lookup.kept is not None:
            places = places.new_full((input.numel(),), len(rows)).index_copy_(
                0, lookup.kept, places
            )
            rows = nn.functional.pad(rows, (0, 0, 0, 1))
        return nn.functional.embedding(places.view(input.shape), rows)

    def _check_weight(self, weight: Tensor) -> str | None:
        padding = self.padding_idx
        if padding is not None and 0 <= padding < len(weight) and weight[padding].any():
            return f"isn't zero in the row of padding_idx={padding}, which here always gives zeros"
        return None


class EmbeddingBag(TableModule):
    """Like nn.EmbeddingBag with sparse=True, on a table as Embedding is.

    `mode` is how a bag's rows are pooled, as in PyTorch, so Embedding's `mode` is `table_mode`.
    """

    def __init__(
        self,
        name: str,
        embedding_dim: int,
        *,
        node: Node,
        mode: Pooling = "mean",
        include_last_offset: bool = False,
        table_mode: Mode = "sync",
        dtype: torch.dtype = torch.float32,
        init_range: float = _UNIT_VARIANCE,
        seed: int | None = None,
        padding_idx: int | None = None,
        expire_after: int = 0,
        admit_after: int = 0,
    ) -> None:
        if mode not in get_args(Pooling):
            raise UsageError(
                f'the mode of the embedding "{name}" is {mode!r}, but must be one of: sum, mean, '
                "max. Its table_mode is sync or async"
            )
        lifetime = Lifetime(expire_after, admit_after)
        super().__init__(
            name, embedding_dim, node, table_mode, dtype, init_range, seed, padding_idx, lifetime
        )
        self.mode = mode
        self.include_last_offset = include_last_offset

    @uncompiled
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """One row for each bag: for each row of 2-D ids, or each run that an offset starts."""
        anchor = self.anchor
        name, dtype = anchor.rows.name, anchor.rows.dtype
        ids, weights = flat_ids(input, name), per_sample_weights
        bags = Bags(
            find_bounds(input, offsets, self.include_last_offset, name),
            None if weights is None else flat_weights(weights, input, self.mode, dtype, name),
        )
        return bags.pool(Pull(anchor, ids, self.padding_idx), self.mode)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"


@uncompiled
def prefetch(
    lookups: Mapping[Any, Tensor] | Iterable[tuple[TableModule, Tensor]], *, stale: bool = False
) -> None:
    """Names the ids of coming calls of some embeddings, whose rows then come in one exchange.

    A call with those ids uses them. If a step comes first, the pull follows its push, so the result
    is as without a prefetch. With `stale` the pull starts now, and the rows lack that one step.
    """
    pairs = list(lookups.items() if isinstance(lookups, Mapping) else lookups)
    for module, _ in pairs:
        if not isinstance(module, TableModule):
            raise UsageError(
                "prefetch takes an Embedding or an EmbeddingBag of kvlane.torch, "
                f"not a {type(module).__module__}.{type(module).__name__}"
            )
    pairs = [(module, flat_ids(ids, module.anchor.rows.name)) for module, ids in pairs]
    # A pull that a step overtakes is made twice. That costs time, and changes no result.
    expects_step = torch.is_grad_enabled() and any(
        rows.trainer and (rows.prefetches.is_in_step or rows.prefetches.pending)
        for rows in (module.anchor.rows for module, _ in pairs)
    )
    batch: list[Prefetch] = []
    for module, ids in pairs:
        rows = module.anchor.rows
        if rows.table:  # A copy has its rows at hand.
            rows.prefetches.add(
                Prefetch(rows.table, rows.buffers, ids, module.padding_idx, stale, batch)
            )
    if stale or not expects_step:
        start_pulls(batch)


@contextmanager
def without_tables() -> Iterator[None]:
    """Leaves the rows that the servers hold out of a state_dict."""
    token = _WITH_TABLES.set(False)
    try:
        yield
    finally:
        _WITH_TABLES.reset(token)
