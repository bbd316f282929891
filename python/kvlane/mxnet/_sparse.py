"""MXNet's row_sparse arrays, as ids and rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ._arguments import ArgumentError


class Rows(NamedTuple):
    """An id may be repeated, and its rows then add up."""

    ids: Any
    values: Any


def is_sparse(array: NDArray) -> bool:
    return bool(array.stype == "row_sparse")


def checked_ids(name: str, ids: NDArray, height: int) -> Any:
    """MXNet takes ids of any type and shape. A table would take any id, so they need a check."""
    given = ids.asnumpy().ravel() if ids.size else np.empty(0, np.int64)
    wrong = given[~((given >= 0) & (given < np.float64(height)) & (given == np.floor(given)))]
    if wrong.size:
        raise ArgumentError(f'key "{name}" has rows 0 to {height - 1}, and no row {wrong[0]}')
    return given.astype(np.int64)


def rows_of(name: str, arrays: Sequence[NDArray], shape: tuple[int, ...], dtype: Any) -> Rows:
    """Waits for the arrays. A dense one has every row."""
    parts = [Rows(np.empty(0, np.int64), np.empty((0, *shape[1:]), dtype))]
    for array in arrays:
        if not is_sparse(array):
            parts.append(Rows(np.arange(shape[0]), array.asnumpy()))
        elif (ids := checked_ids(name, array.indices, shape[0])).size:
            parts.append(Rows(ids, array.data.asnumpy()))
    return parts[1] if len(parts) == 2 else Rows(*map(np.concatenate, zip(*parts)))


def array_of(rows: Rows, shape: tuple[int, ...]) -> NDArray:
    """The ids must be sorted and unique."""
    if not len(rows.ids):
        return mx.nd.sparse.zeros("row_sparse", shape, mx.cpu(), rows.values.dtype)
    return mx.nd.sparse.row_sparse_array(
        (rows.values, rows.ids), shape, mx.cpu(), rows.values.dtype
    )


def whole(value: Any, stype: str) -> NDArray:
    """Unlike `tostype`, it keeps rows of zeros: MXNet's optimizers need every row to be there."""
    if stype == "default":
        return mx.nd.array(value, mx.cpu(), value.dtype)
    return array_of(Rows(np.arange(len(value)), value), value.shape)


def retain(array: NDArray, ids: Any) -> NDArray:
    """These rows of an array of either storage type, as a row_sparse array."""
    if not len(ids):
        return mx.nd.sparse.zeros("row_sparse", array.shape, mx.cpu(), array.dtype)
    sparse = array if is_sparse(array) else array.tostype("row_sparse")
    return mx.nd.sparse.retain(sparse, mx.nd.array(ids, mx.cpu(), np.int64))


def take(array: NDArray, ids: Any) -> Any:
    """These rows of an array of either storage type, for NumPy. There must be some."""
    if not is_sparse(array):
        return array.take(mx.nd.array(ids, mx.cpu(), np.int64)).asnumpy()
    kept = retain(array, ids)
    if kept.indices.size:
        return kept.data.asnumpy()
    return np.zeros((len(ids), *array.shape[1:]), array.dtype)
