"""Makes a program's values fit for torch.load(weights_only=True), or says which one isn't."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np

from ._rounds import decode, encode


def without_numpy(value: Any) -> Any:
    """With Python's numbers in place of NumPy's, such as a rate that came from `np.cos`."""
    if isinstance(value, np.generic):
        return value.item()
    if type(value) in (list, tuple):
        return type(value)(map(without_numpy, value))
    if isinstance(value, dict):
        value = copy.copy(value)  # which keeps its class, and a state_dict's `_metadata`
        for key, each in value.items():
            value[key] = without_numpy(each)
    return value


def find_unfit(path: str, value: Any) -> str | None:
    """For a message: the innermost part that can't be saved and read back."""
    try:
        decode(encode(value))
    except Exception:
        found = (find_unfit(f"{path}[{key!r}]", each) for key, each in _items(value))
        return next(filter(None, found), f"{path}, which is of type {type(value).__name__},")
    return None


def _items(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, (list, tuple)) else ()
