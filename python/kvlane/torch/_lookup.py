"""The ids of one call of an embedding, sorted out so that each distinct row travels once."""

from __future__ import annotations

import copy

import numpy as np
import torch
from torch import Tensor

from .. import UsageError, _core
from ._common import borrow, check_device


def check_integers(tensor: Tensor, what: str, name: str) -> None:
    subject = f'the {what} for the embedding "{name}"'
    if not isinstance(tensor, Tensor):
        raise UsageError(f"{subject} must be a tensor, but are of type {type(tensor).__name__}")
    if tensor.is_nested or tensor.layout != torch.strided:
        raise UsageError(f"{subject} must be a tensor that is neither nested nor sparse")
    check_device(tensor, f'the tensor of {what} for the embedding "{name}"')
    if tensor.dtype not in (torch.int32, torch.int64):
        raise UsageError(f"{subject} are of {tensor.dtype}, but must be int32 or int64")


def flat_ids(ids: Tensor, name: str) -> Tensor:
    """In host memory, where the library reads them."""
    if isinstance(ids, Tensor) and ids.dtype == torch.uint64:  # as hashes often are
        ids = ids.view(torch.int64)
    check_integers(ids, "ids", name)
    return ids.cpu().long().contiguous().view(-1)


class Lookup:
    """Of flat ids. The padding is left out first, and the other fields count without it."""

    def __init__(self, ids: Tensor, padding: int | None) -> None:
        #: The positions of the ids that aren't padding; None if there is no padding id.
        self.kept = None if padding is None else (ids != padding).nonzero().view(-1)
        listed = borrow(ids if self.kept is None else ids[self.kept])
        count = len(listed)
        distinct, places, order, starts = (np.empty(count + 1, np.int64) for _ in range(4))
        found = _core.index_ids(listed, distinct, places, order, starts)
        #: Rising.
        self.distinct = torch.from_numpy(distinct[:found])
        #: Of each id in `distinct`.
        self.places = torch.from_numpy(places[:count])
        #: The positions at which distinct[i] stands are order[starts[i] : starts[i + 1]], rising.
        self.order = torch.from_numpy(order[:count])
        self.starts = torch.from_numpy(starts[: found + 1])

    def to(self, device: torch.device) -> Lookup:
        """With what indexes the rows on their device, by one copy. `distinct` stays."""
        names = ["places", "order", "starts"] + ["kept"] * (self.kept is not None)
        fields = [getattr(self, name) for name in names]
        moved = copy.copy(self)
        vars(moved).update(zip(names, torch.cat(fields).to(device).split([*map(len, fields)])))
        return moved
