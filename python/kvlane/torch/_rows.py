"""An embedding's rows, on the servers or in a copy, and the parameter that stands for them."""

# mypy: allow-subclassing-any, allow-untyped-calls

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import FrameType
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .. import Array, Error, Node, Table, UsageError
from ._common import HALF_TYPES, Mode, Registry, as_array, as_tensor, callers
from ._gradient import Entries, RowGradient, SharedRows
from ._prefetch import Prefetches
from ._rounds import drop, wait_for_members
from ._row_buffers import RowBuffers
from ._snapshot import Snapshot, Start, linear_factors, weighted_sum

# A lane holds an op's rows whole, so whole tables travel in pieces of about this many elements.
_PIECE = 1 << 20
_GET_GRAD = Tensor.grad.__get__  # type: ignore[attr-defined, union-attr, unused-ignore]


class Trainer(Protocol):
    """What rows need of the optimizer that has them."""

    def average_like_ddp(self) -> None: ...
    def average_beside_ddp(self, clipped: Sequence[Tensor]) -> None: ...
    def give_up(self) -> None: ...
    def across_tables(self, change: Callable[[], None], leads: bool) -> None: ...


class Lifetime(NamedTuple):
    """When a table's rows come and go. By default every id keeps a row from its first step on."""

    expire_after: int = 0
    admit_after: int = 0


_FOR_EVER = Lifetime()


class Rows:
    """They are in `table`, or else in `copy` until an optimizer moves them to the servers."""

    def __init__(self, name: str, copy: Snapshot, lifetime: Lifetime = _FOR_EVER) -> None:
        self.name = name
        self.lifetime = lifetime
        self.width, self.dtype, self.start = copy.values.shape[1], copy.values.dtype, copy.start
        self.copy = copy
        #: Of the anchor, of what a lookup gives, and of gradients. Ids and copies are on the host.
        self.device = torch.device("cpu")
        self.table: Table | None = None
        self.mode: Mode = "sync"
        self.trainer: Trainer | None = None
        self.was_trained = False
        self.prefetches = Prefetches()
        self.buffers = RowBuffers()
        #: Held while a module has taken the anchor out of its parameters.
        self.hiding = threading.RLock()
        #: Of arithmetic on parameters.
        self.is_result = False
        self._anchor: Callable[[], Anchor | None] = lambda: None

    def anchor(self) -> Anchor:
        """One for all the modules on this table, as with tied weights."""
        anchor = self._anchor()
        if anchor is None:
            anchor = Anchor(torch.empty(0, dtype=self.dtype, device=self.device))
            anchor.rows = self
            anchor.register_post_accumulate_grad_hook(_check_trained)
            self._anchor = weakref.ref(anchor)
        return anchor

    def compute_on(self, device: torch.device) -> None:
        """Any device but the CPU and CUDA's, such as meta, changes nothing."""
        empty = torch.empty(0, dtype=self.dtype, device=device)
        if empty.device == self.device or not (empty.is_cpu or empty.is_cuda):
            return
        self.device, anchor = empty.device, self.anchor()
        with torch._C.DisableTorchFunctionSubclass():
            gradient, anchor.grad = anchor.grad, None
            anchor.data = empty
            anchor.grad = None if gradient is None else gradient.to(self.device)

    def declare(self, node: Node, name: str, mode: Mode) -> Table:
        return node.declare_table(
            name,
            self.width,
            self.dtype,
            mode=mode,
            reduce="mean",
            master_copy=self.dtype in HALF_TYPES,
            **self.start._asdict(),
            **self.lifetime._asdict(),
        )

    def is_declared(self) -> bool:
        """A program may have undeclared or dropped the table."""
        try:
            self.look_up(self.copy.ids[:0])
        except Error:
            return False
        return self.table is not None

    def move_to(self, table: Table, mode: Mode, uploads: bool) -> None:
        self.table, self.mode = table, mode
        TABLES.replace(table.node, table.name, self)
        if uploads:
            self._write(self.copy.ids, self.copy.values)
        self.copy = Snapshot(self.copy.ids[:0].clone(), self.copy.values[:0].clone(), self.start)

    def allocate(self, count: int) -> Array:
        """For so many rows on their way to or from the table."""
        if self.table is None:
            return as_array(self.copy.values.new_empty((count, self.width)))
        return self.buffers.take(self.table, count)

    def look_up(self, ids: Tensor) -> Tensor:
        if self.table is None:
            return self.copy.look_up(ids).to(self.device)
        if self.device.type != "cpu":
            rows = torch.empty((len(ids), self.width), dtype=self.dtype, device=self.device)
            self.table.pull(ids.numpy(), as_array(rows))
            return rows
        return as_tensor(self.table.pull(ids.numpy(), self.allocate(len(ids))))

    def snapshot(self) -> Snapshot:
        if self.table is None:
            return Snapshot(self.copy.ids.clone(), self.copy.values.clone(), self.start)
        ids = written_ids(self.table)
        return Snapshot(ids, self.read(self.table.pull, ids, self.dtype), self.start)

    def load(self, saved: Snapshot) -> None:
        """Workers that load the same rows need not wait for each other: no step undoes another."""
        if self.table is None:
            self.start = saved.start
            self.copy = Snapshot(
                saved.ids.clone(), saved.values.to(self.dtype, copy=True), self.start
            )
            return
        try:
            self._replace_table(saved)
        finally:
            self.prefetches.clear()

    def _replace_table(self, saved: Snapshot) -> None:
        assert self.table
        if saved.start != self.start and (saved.start.init_range or self.start.init_range):
            self.restart(saved.start)
        ids = written_ids(self.table)
        others = ids[~torch.isin(ids, saved.ids)]
        for piece in self.pieces(len(others)):
            if any(self.lifetime):  # A write would admit the row, and renew it.
                self.table.delete(others[piece].numpy())
            else:  # As in PyTorch, the optimizer's state stays.
                self._write(others[piece], self.start.rows(others[piece], self.width))
        self._write(saved.ids, saved.values)

    def restart(self, start: Start) -> None:
        """A table's seed is part of its declaration, so all the members make the table anew."""
        old = self.table
        assert old
        node = old.node
        wait = partial(wait_for_members, node, f"{old.name}, which every worker must load,")
        leads = wait() == node.rank

        def declare_anew() -> None:
            written = self.snapshot() if leads else self.copy
            old.undeclare()
            wait()
            if leads:
                drop(node, old.name)
            wait()
            self.start = start
            # The program may have kept the old one.
            vars(old).update(vars(self.declare(node, old.name, self.mode)))
            self._write(written.ids, written.values)

        with self.prefetches.suspended():
            if self.trainer:
                self.trainer.across_tables(declare_anew, leads)
            else:
                declare_anew()
            wait()

    def gradient(
        self, ids: Tensor | None = None, values: Tensor | SharedRows | None = None
    ) -> RowGradient:
        """By default, of no rows."""
        if ids is None or values is None:
            ids, values = self.copy.ids[:0], self.copy.values[:0].to(self.device, copy=True)
        return RowGradient(Entries(ids, values, self._average))

    def pieces(self, count: int) -> Iterator[slice]:
        step = max(1, _PIECE // self.width)
        return (slice(first, first + step) for first in range(0, count, step))

    def read(self, pull: Callable[[Array, Array], Any], ids: Tensor, dtype: torch.dtype) -> Tensor:
        values = torch.empty((len(ids), self.width), dtype=dtype, device="cpu")
        for piece in self.pieces(len(ids)):
            pull(ids[piece].numpy(), as_array(values[piece]))
        return values

    def _write(self, ids: Tensor, values: Tensor) -> None:
        assert self.table
        for piece in self.pieces(len(ids)):
            self.table.set(ids[piece].numpy(), as_array(values[piece].to(self.dtype)))

    def _average(self) -> None:
        if self.trainer:
            self.trainer.average_like_ddp()


class Anchor(nn.Parameter):
    """An empty parameter that stands for the rows, in autograd and in an optimizer's groups."""

    rows: Rows

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        """Carries an edit over to the rows or refuses it, as it would change no element."""
        if function == _GET_GRAD:
            _notice_clipping(arguments[0].rows, sys._getframe(1))
            with torch._C.DisableTorchFunctionSubclass():
                return function(*arguments)
        keywords = keywords or {}
        name = getattr(function, "__name__", "")
        alpha = keywords.get("alpha", 1)
        operands = [*arguments, *(each for key, each in keywords.items() if key != "alpha")]
        if function == Tensor.data.__set__:  # type: ignore[attr-defined, unused-ignore]
            name = "copy_"
        if "out" in keywords:
            for each in tree_leaves(keywords["out"]):
                if isinstance(each, cls):
                    _refuse_edit(each.rows, name)
        elif _edits(name):
            for place, each in enumerate(tree_leaves(operands[0])):
                if isinstance(each, cls):
                    own = [o[place] if isinstance(o, (list, tuple)) else o for o in operands]
                    _edit(name, own, alpha)
        elif summed := _linear(name, operands, alpha):
            result = _copied(operands[0].rows.name, summed, requires_grad=False)
            result.rows.is_result = True
            return result
        if name in ("add", "add_") and isinstance(arguments[0], RowGradient):  # decay by hand
            _refuse_edit(
                next(p for p in (*arguments, *keywords.values()) if isinstance(p, cls)).rows, name
            )
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*arguments, **keywords)
        if name == "detach" or function == Tensor.data.__get__:  # type: ignore[attr-defined, unused-ignore]
            result = cls(result, requires_grad=False)
            result.rows = arguments[0].rows
        return result

    def __reduce_ex__(self, _protocol: Any) -> tuple[Any, ...]:
        return _copied, self._contents()

    def __deepcopy__(self, _memo: Any) -> Anchor:
        return _copied(*self._contents())

    def _contents(self) -> tuple[str, Snapshot, bool, Lifetime, Tensor]:
        """A tensor gives the device, so that torch.load's map_location applies."""
        rows, place = self.rows, torch.empty(0, device=self.rows.device)
        return rows.name, rows.snapshot(), self.requires_grad, rows.lifetime, place

    def __repr__(self, **_: Any) -> str:
        return f'Parameter that stands for the rows of the embedding "{self.rows.name}"'


def written_ids(table: Table) -> Tensor:
    return torch.from_numpy(np.sort(table.ids().view(np.int64)))


def _copied(
    name: str,
    rows: Snapshot,
    requires_grad: bool,
    lifetime: Lifetime = _FOR_EVER,
    place: Tensor | None = None,
) -> Anchor:
    anchor = Rows(name, rows, lifetime).anchor()
    anchor.requires_grad = requires_grad
    if place is not None:
        anchor.rows.compute_on(place.device)
    return anchor


def _edits(name: str) -> bool:
    if name.endswith("__"):
        return name in (
            "__setitem__",
            "__iadd__",
            "__isub__",
            "__imul__",
            "__itruediv__",
            "__idiv__",
        )
    return name.endswith("_") and name not in ("requires_grad_", "share_memory_", "detach_")


def _linear(name: str, operands: list[Any], alpha: Any) -> Snapshot | None:
    """The rows that an operation gives, if it is a weighted sum of embeddings outside autograd."""
    factors = linear_factors(name.strip("_").removeprefix("foreach_"), operands, alpha)
    terms = operands[: len(factors or ())]
    if not factors or not all(isinstance(each, Anchor) for each in terms):
        return None
    if torch.is_grad_enabled() and any(each.requires_grad for each in terms):
        return None
    return weighted_sum(factors, [each.rows.snapshot() for each in terms])


def _edit(name: str, operands: list[Any], alpha: Any) -> None:
    """Only a copy takes arithmetic: on a table, each worker would do it to the others' result."""
    rows: Rows = operands[0].rows
    source = operands[1] if len(operands) > 1 else None
    is_copy = rows.table is None
    if name in ("copy_", "_foreach_copy_") and isinstance(source, Anchor):
        if source.rows is rows:
            return None
        if is_copy or not source.rows.is_result:
            return rows.load(source.rows.snapshot())
    elif is_copy and (summed := _linear(name, operands, alpha)):
        return rows.load(summed)
    return _refuse_edit(rows, name)


def _refuse_edit(rows: Rows, operation: str) -> None:
    # An optimizer of torch.optim may have been given a whole model, of which ours trains the rows.
    steps = (each for each in callers("torch.optim.optimizer") if each.f_code.co_name == "wrapper")
    if not (rows.trainer and any(steps)):
        raise UsageError(
            f'{operation} can\'t change the rows of the embedding "{rows.name}", for which its '
            "parameter only stands: leave out parameters with no elements, and set rows with "
            "load_state_dict or the embedding's table"
        )


def _notice_clipping(rows: Rows, caller: FrameType) -> None:
    """clip_grad_norm_ reads `.grad` on every worker, even on one that has looked nothing up."""
    if rows.trainer and caller.f_globals is vars(nn.utils.clip_grad):
        frame = caller.f_back if caller.f_code.co_name == "<listcomp>" else caller
        if frame and frame.f_code.co_name == "clip_grad_norm_":
            rows.trainer.average_beside_ddp(frame.f_locals["parameters"])


def _check_trained(anchor: Anchor) -> None:
    if anchor.rows.table and not anchor.rows.trainer:
        anchor.grad = None
        raise UsageError(
            f'the embedding "{anchor.rows.name}" would never learn: give its parameters to an '
            "optimizer of kvlane.torch, or freeze it with requires_grad_(False)"
        )


TABLES: Registry[Rows] = Registry("embedding")
