"""The gradient of an embedding: a tensor for autograd, and some rows of a table within."""

# mypy: allow-subclassing-any, allow-untyped-calls, allow-untyped-decorators

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import Array, UsageError
from ._common import callers

_ALIASES = {"alias", "detach"}
_EMPTIES = {"empty_like", "new_empty_strided", "zeros_like"}
_NORMS = {"linalg_vector_norm", "_foreach_norm"}
_REDUCTIONS = {"amax", "amin", "any", "count_nonzero", "max", "min", "norm", "sum", *_NORMS}
_REDUCTIONS |= {"_is_any_true"}
_SCALINGS = {
    "_amp_foreach_non_finite_check_and_unscale_",
    *(f"_foreach_{name}_" for name in ("mul", "div", "neg", "clamp_min", "clamp_max")),
}


#: Sorted, distinct ids, and their rows. The ids are in host memory wherever the rows are.
Run = tuple[Tensor, Tensor]


class SharedRows(NamedTuple):
    """The rows `rows[places]`, of float32 on the host, as a push can take them."""

    rows: Tensor
    places: Array
    #: Gives an array for so many rows.
    allocate: Callable[[int], Array]

    def expand(self) -> Tensor:
        values = self.allocate(len(self.places))
        self.rows.numpy().take(self.places, 0, values, mode="clip")  # "raise" would buffer.
        with torch.inference_mode(False):  # Or its first reader would decide who may write it.
            return torch.from_numpy(values)


class Entries:
    """What the aliases of one gradient share.

    A sum stays in runs of falling size until it is read. Merging at each addition would make a
    backward through many lookups quadratic.
    """

    def __init__(
        self,
        ids: Tensor,
        values: Tensor | SharedRows,
        average: Callable[[], None],
        averaged: bool = False,
    ) -> None:
        #: The values, until somebody reads them.
        self.shared = values if isinstance(values, SharedRows) else None
        self._runs = [(ids, values.rows if isinstance(values, SharedRows) else values)]
        #: Makes the embedding's gradient the workers' mean, if DDP would have done so.
        self.average = average
        self.averaged = averaged

    @property
    def runs(self) -> list[Run]:
        """Several may be shared with other sums, so only a lone one is ever written."""
        if self.shared:
            self.runs = [(self.ids, self.shared.expand())]
        return self._runs

    @runs.setter
    def runs(self, runs: list[Run]) -> None:
        self._runs, self.shared = runs, None

    @property
    def like(self) -> Tensor:
        """Has the width, the type and the device of the values."""
        return self._runs[0][1]

    @property
    def ids(self) -> Tensor:
        return self._runs[0][0] if self.shared else self._merged()[0]

    @property
    def values(self) -> Tensor:
        return self._merged()[1]

    def plus(self, other: Entries) -> Entries:
        runs = sorted([*self._unshared(), *other._unshared()], key=lambda run: -len(run[0]))
        while len(runs) > 1 and 2 * len(runs[-1][0]) >= len(runs[-2][0]):
            runs[-2:] = [add_up(runs[-2:])]
        total = Entries(*runs[0], self.average, self.averaged and other.averaged)
        total.runs = runs
        return total

    def none(self) -> Entries:
        return Entries(self._runs[0][0][:0], self.like[:0].clone(), self.average)

    def spread_over(self, ids: Tensor) -> Tensor:
        """The values, with rows of zeros for the other ids."""
        if len(ids) == len(self.ids):
            return self.values
        spread = self.values.new_zeros((len(ids), *self.values.shape[1:]))
        return spread.index_copy_(
            0, torch.searchsorted(ids, self.ids).to(spread.device), self.values
        )

    def _merged(self) -> Run:
        if len(self.runs) > 1:
            self.runs = [add_up(self.runs)]
        return self.runs[0]

    def _unshared(self) -> list[Run]:
        return self.runs if len(self.runs) > 1 else [(self.ids, self.values.clone())]


def add_up(runs: Sequence[Run]) -> Run:
    ids, values = (torch.cat(column) for column in zip(*runs))
    ids, places = ids.unique(return_inverse=True)
    total = values.new_zeros((len(ids), *values.shape[1:]))
    return ids, total.index_add_(0, places.to(total.device), values)


class RowGradient(Tensor):
    """Like a coalesced sparse tensor, whose size PyTorch couldn't express: 2**64 rows.

    To autograd it has the shape of the embedding's empty parameter. Elementwise operations and
    reductions act on its rows.
    """

    entries: Entries

    @staticmethod
    def __new__(cls: type[RowGradient], entries: Entries) -> RowGradient:
        values = entries.like
        gradient: RowGradient = Tensor._make_wrapper_subclass(
            cls, (0,), dtype=values.dtype, device=values.device
        )
        gradient.entries = entries
        return gradient

    def indices(self) -> Tensor:
        return self.entries.ids.unsqueeze(0).to(self.device)

    def values(self) -> Tensor:
        return self.entries.values

    def coalesce(self) -> RowGradient:
        return self

    def is_coalesced(self) -> bool:
        return True

    def flatten(self, *_: Any) -> Tensor:
        return self.entries.values.view(-1)

    _indices, _values = indices, values
    view = reshape = flatten

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        self._become(other.entries if isinstance(other, RowGradient) else self.entries.none())

    def __repr__(self, **_: Any) -> str:
        return f"RowGradient(ids={self.entries.ids}, values={self.entries.values})"

    def __deepcopy__(self, _memo: Any) -> Tensor:
        return self.detach().clone()

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(
        cls, op: Any, _types: Any, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        name, keywords = op.overloadpacket.__name__, keywords or {}
        first = arguments[0]
        target = keywords.get("out", first if name.endswith("_") else None)
        if _is_plain_and_empty(target):  # such as its place in a bucket of DDP
            return target
        if name in _ALIASES:
            return cls(first.entries)
        if name in _EMPTIES:
            return cls(first.entries.none())
        if name in ("clone", "_to_copy"):
            device, dtype = (
                keywords.get(key) or getattr(first, key) for key in ("device", "dtype")
            )
            old = first.entries
            values = old.values.to(device, dtype, copy=True)
            return cls(Entries(old.ids, values, old.average, old.averaged))
        if name == "zero_":
            return first._become(first.entries.none())
        if name == "_foreach_zero_":
            for each in first:
                each.zero_()
            return None
        if name == "copy_" and isinstance(first, cls):
            source = arguments[1]
            return first._become(source.clone().entries) if isinstance(source, cls) else first

        gradients = [each for each in tree_leaves((arguments, keywords)) if isinstance(each, cls)]
        if name in ("add", "add_") and len(gradients) == 2 and not keywords:
            total = first.entries.plus(arguments[1].entries)
            return cls(total) if target is None else first._become(total)
        if name == "allreduce_":
            return _all_reduce(op, arguments, keywords)
        if "clamp" in name or (name in _NORMS and any(callers("torch.nn.utils.clip_grad"))):
            for each in gradients:
                if not each.entries.averaged:
                    each.entries.average()
        if name in ("all", "_is_all_true"):  # which is true of no rows, but not of zeros
            return op(first.values(), *arguments[1:], **keywords)
        if name in _REDUCTIONS or name in _SCALINGS:
            arguments, keywords = tree_map_only(cls, cls._some_values, (arguments, keywords))
            return op(*arguments, **keywords)
        if torch.Tag.pointwise in op.tags or name in ("equal", "masked_fill_"):
            return _elementwise(op, arguments, keywords, gradients, target)
        raise UsageError(
            f"an embedding's gradient is sparse, and doesn't support {op}; its indices() and "
            "values() are ordinary tensors"
        )

    def values_over(self, group: dist.ProcessGroup) -> Tensor:
        """For an all-reduce: it takes on the rows that any rank has, and gives their values."""
        entries = self.entries
        every: list[Any] = [None] * group.size()
        dist.all_gather_object(every, entries.ids.tolist(), group)
        ids = torch.tensor(sorted(set().union(*every)), dtype=torch.int64, device="cpu")
        entries.runs, entries.averaged = [(ids, entries.spread_over(ids))], True
        return entries.values

    def _become(self, entries: Entries) -> RowGradient:
        vars(self.entries).update(vars(entries))
        return self

    def _some_values(self) -> Tensor:
        """A row of zeros where it has none, since nothing has no maximum."""
        values = self.entries.values
        return values if len(values) else values.new_zeros((1, *values.shape[1:]))


def _is_plain_and_empty(value: Any) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, RowGradient) and not value.numel()


def _all_reduce(op: Any, arguments: Sequence[Any], keywords: Any) -> Any:
    (gradient,), boxed_group, *others = arguments
    values = gradient.values_over(dist.ProcessGroup.unbox(boxed_group))
    _, work = op([values], boxed_group, *others, **keywords)
    return [gradient], work


def _elementwise(
    op: Any, arguments: Sequence[Any], keywords: Any, gradients: list[RowGradient], target: Any
) -> Any:
    first, *others = (each.entries for each in gradients)
    ids = torch.cat([first.ids, *(each.ids for each in others)]).unique() if others else first.ids

    def operand(tensor: Tensor) -> Tensor:
        if isinstance(tensor, RowGradient):
            return tensor.entries.spread_over(ids)
        return tensor if tensor.numel() else tensor.new_zeros(())

    arguments, keywords = tree_map_only(Tensor, operand, (arguments, keywords))
    values = op(*arguments, **keywords)
    if not isinstance(values, Tensor):
        return values
    averaged = all(each.entries.averaged for each in gradients)
    result = Entries(ids, values, first.average, averaged)
    return target._become(result) if isinstance(target, RowGradient) else RowGradient(result)
