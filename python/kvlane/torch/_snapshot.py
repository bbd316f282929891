"""An embedding's rows in this process, and the arithmetic that averages of weights do on them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import Array, UsageError

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_BY_A_NUMBER: dict[str, Callable[[float], list[float]]] = {
    **dict.fromkeys(("mul", "rmul"), lambda number: [number]),
    **dict.fromkeys(("div", "idiv", "truediv"), lambda number: [1 / number]),
    "lerp": lambda weight: [1 - weight, weight],
}


class Start(NamedTuple):
    """What gives the rows that were never written."""

    seed: int
    init_range: float

    def rows(self, ids: Tensor, width: int) -> Tensor:
        """By the formula of docs/updaters.md."""
        seed = _mix(np.array([self.seed], np.uint64) + _GOLDEN)
        columns = np.arange(1, width + 1, dtype=np.uint64) * _GOLDEN
        bits = _mix(_mix(seed ^ ids.numpy().view(np.uint64))[:, None] + columns)
        return torch.from_numpy(((bits >> np.uint64(40)) / 2**23 - 1) * self.init_range).float()


@dataclass
class Snapshot:
    """The written rows, by rising id."""

    ids: Tensor
    values: Tensor
    start: Start

    def look_up(self, ids: Tensor) -> Tensor:
        values = self.start.rows(ids, self.values.shape[1]).to(self.values.dtype)
        if len(self.ids):
            places = torch.searchsorted(self.ids, ids).clamp_(max=len(self.ids) - 1)
            written = self.ids[places] == ids
            values[written] = self.values[places[written]]
        return values


def linear_factors(operation: str, operands: Sequence[Any], alpha: Any) -> list[float] | None:
    """The factor of each of the first operands, if the operation is their weighted sum."""
    if len(operands) == 2 and operation in ("add", "sub"):
        return [1.0, float(alpha if operation == "add" else -alpha)]
    if operation not in _BY_A_NUMBER or len(operands) != 2 + (operation == "lerp"):
        return None
    last = operands[-1]
    if isinstance(last, Real) or (isinstance(last, Tensor) and last.numel() == 1):
        return _BY_A_NUMBER[operation](float(last))
    return None


def weighted_sum(factors: Sequence[float], terms: Sequence[Snapshot]) -> Snapshot:
    """Rows that were never written are proportional to the range, so that is summed too."""
    seeds = {each.start.seed for each in terms if each.start.init_range} or {terms[0].start.seed}
    if len(seeds) > 1 or len({each.values.shape[1] for each in terms}) > 1:
        raise UsageError("embeddings can be averaged only if they have one seed and one width")
    ranges = [each.start.init_range for each in terms]
    total = sum(factor * each for factor, each in zip(factors, ranges))
    # Or rounding would give an average another range than its model.
    total = next((each for each in ranges if math.isclose(each, total, rel_tol=1e-6)), total)
    ids = torch.cat([each.ids for each in terms]).unique()
    values = torch.stack([factor * each.look_up(ids) for factor, each in zip(factors, terms)])
    return Snapshot(ids, values.sum(0), Start(seeds.pop(), total))


def _mix(bits: Array) -> Array:
    """The finaliser of SplitMix64."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
