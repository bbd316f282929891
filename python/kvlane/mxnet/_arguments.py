"""Keys, arrays and row ids, as a store's callers may give them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Union

import mxnet as mx
from mxnet.ndarray import NDArray

import kvlane

Key = Union[int, str]


class ArgumentError(kvlane.UsageError, mx.MXNetError):  # type: ignore[misc]
    """Scripts catch an MXNetError for these."""


def by_key(key: Any, value: Any) -> dict[Key, list[NDArray]]:
    """MXNet takes a key or a list of them, and for each an array or a list of one per device."""
    keys, values = (key, value) if isinstance(key, (list, tuple)) else ([key], [value])
    if not isinstance(values, (list, tuple)) or len(keys) != len(values):
        raise ArgumentError(f"a list of {len(keys)} keys needs a list of as many values")
    grouped: dict[Key, list[NDArray]] = {}
    for name, given in zip(keys, values):
        if not isinstance(name, (int, str)):
            raise TypeError(f"a key must be an int or a str, not {type(name).__name__}")
        listed = given if isinstance(given, (list, tuple)) and given else [given]
        grouped.setdefault(name, []).extend(ndarrays(name, listed))
    return grouped


def ndarrays(name: Key, arrays: Iterable[Any]) -> list[NDArray]:
    checked = []
    for array in arrays:
        if not isinstance(array, NDArray):
            raise TypeError(f"key {name!r} needs an NDArray, not {type(array).__name__}")
        checked.append(array.as_nd_ndarray())  # of an mx.np.ndarray, a view
        if checked[-1].stype == "csr":
            raise ArgumentError(f"key {name!r} has a csr array: use a dense or row_sparse one")
    return checked


def with_row_ids(key: Any, out: Any, row_ids: Any) -> list[tuple[Key, NDArray, list[NDArray]]]:
    """One array of ids is for all the outs. Otherwise each out has its own."""
    outs = by_key(key, out)
    listed = row_ids if isinstance(row_ids, (list, tuple)) else [row_ids]
    if len(listed) == 1 and not isinstance(listed[0], (list, tuple)):
        return [(name, ndarrays(name, listed)[0], arrays) for name, arrays in outs.items()]
    pulls = []
    for name, ids in by_key(key, listed).items():
        if len(ids) != len(outs[name]):
            raise ArgumentError(
                f"key {name!r} has {len(outs[name])} outs, but {len(ids)} arrays of row_ids"
            )
        pulls += [(name, each, [array]) for each, array in zip(ids, outs[name])]
    return pulls
