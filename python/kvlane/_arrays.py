"""Element types, shapes and row ids, as callers may give them."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Union

import numpy as np

from . import _core
from ._device import DeviceArray, of_view
from ._errors import UsageError

if TYPE_CHECKING:
    from numpy.typing import NDArray

#: A C-contiguous array, with the buffer protocol, DLPack or the CUDA array interface. It is used
#: in place, in host memory or on a CUDA device.
Array = Any
#: "float32", "float64", "float16", "bfloat16", "int32", "int64", "int8" or "uint8", or the same
#: type of NumPy, PyTorch or TensorFlow.
DType = Any
#: Row ids: an array of integers of any shape, a sequence of integers, or a range.
Ids = Any
Shape = Union[int, Sequence[int]]


def dtype_name(dtype: DType) -> str:
    if isinstance(dtype, type):
        dtype = np.dtype(dtype)
    name = str(getattr(dtype, "name", dtype)).removeprefix("torch.")
    if name not in _core.DTYPES:
        raise UsageError(f"dtype is {dtype!r}, but must be one of: {', '.join(_core.DTYPES)}")
    return name


def numpy_dtype(name: str) -> np.dtype[Any]:
    """NumPy has no bfloat16, so its bits travel as uint16."""
    return np.dtype("uint16" if name == "bfloat16" else name)


def as_shape(shape: Shape) -> tuple[int, ...]:
    sizes = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    if any(size < 0 for size in sizes):
        raise UsageError(f"the shape {sizes} has a negative size")
    return sizes


def as_numpy(array: Array) -> NDArray[Any]:
    """The same memory, so that it can be sliced."""
    if hasattr(array, "__dlpack__") and not isinstance(array, np.ndarray):
        return np.from_dlpack(array) if not hasattr(array, "__array__") else np.asarray(array)
    return np.asarray(memoryview(array))


def as_flat(array: Array, what: str, writable: bool) -> NDArray[Any] | DeviceArray:
    """The same memory, for `slice_of`."""
    view = _core.View(array, what, writable)
    return of_view(view) if view.on_device else as_numpy(array).reshape(-1)


def slice_of(flat: NDArray[Any] | DeviceArray, start: int, end: int) -> Array:
    if isinstance(flat, DeviceArray):
        return flat._replace(address=flat.address + start * flat.itemsize, size=end - start)
    return flat[start:end]


def as_ids(ids: Ids, what: str = "ids") -> NDArray[Any]:
    """An array of 64-bit ids. A negative id stands for the unsigned one with the same bits."""
    if isinstance(ids, (list, tuple, range)):
        if not isinstance(ids, range) and bool in map(type, ids):
            raise UsageError(f"{what} has a bool, but needs integers")
        # NumPy would make floats of a list with ids on both sides of 2**63.
        listed = [operator.index(each) for each in ids]
        if listed and not -(2**63) <= min(listed) <= max(listed) < 2**64:
            raise UsageError(f"{what} has a number that doesn't fit in 64 bits")
        return np.array([each % 2**64 for each in listed], np.uint64)
    if not isinstance(ids, np.ndarray):
        _core.check_on_host(ids, what)
        only_dlpack = hasattr(ids, "__dlpack__") and not hasattr(ids, "__array__")
        ids = np.from_dlpack(ids) if only_dlpack else np.asarray(ids)
    if ids.dtype.kind not in "iu":
        raise UsageError(f"{what} has elements of {ids.dtype}, but needs integers")
    array: NDArray[Any] = ids.astype(ids.dtype.kind + "8", order="C", copy=False)
    return array if array.flags.aligned else array.copy()


def as_places(places: Ids) -> NDArray[Any]:
    """An array of uint32."""
    if isinstance(places, np.ndarray) and places.dtype == np.uint32:
        return np.require(places, requirements=("C", "A"))
    wide = as_ids(places, "places").view(np.uint64)
    if wide.size and wide.max() >= 2**32:
        raise UsageError("places has a number that is negative or over 32 bits, and so no row's")
    return wide.astype(np.uint32)
