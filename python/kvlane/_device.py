"""Arrays on a CUDA device that name their own stream. The extension reads DLPack by itself."""

from __future__ import annotations

import math
import sys
from typing import Any, NamedTuple

from . import _core
from ._errors import UsageError

_LEGACY_STREAM = 1
# DLPack's codes for the families of elements.
_OPAQUE = 3
_BY_LETTER = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_BY_NAME = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}


class DeviceArray(NamedTuple):
    """view.c reads the fields in this order."""

    #: It keeps the memory in place.
    owner: object
    address: int
    size: int
    code: int
    itemsize: int
    #: Whose work an op waits for, or 0 if the array is ready.
    stream: int
    contiguous: bool = True
    read_only: bool = False


def describe(array: Any) -> DeviceArray | None:
    """None leaves it to DLPack, whose export has the default stream wait for the array's."""
    if isinstance(array, DeviceArray):
        return array
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        is_plain = type(array).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        is_plain = is_plain and array.layout is torch.strided and not array.requires_grad
        return of_tensor(array) if is_plain and not (array.is_conj() or array.is_neg()) else None
    has_dlpack = hasattr(array, "__dlpack__")
    try:
        interface = getattr(array, "__cuda_array_interface__", None)
    except Exception:  # It has no name for some types of element.
        if has_dlpack:
            return None
        raise
    if interface is None:
        return None
    described = _of_interface(array, interface)
    says_all = "stream" in interface and described.code != _OPAQUE
    return described if says_all or not has_dlpack else None


def of_tensor(tensor: Any) -> DeviceArray:
    """A CUDA tensor of PyTorch, in order with the stream that is current now."""
    stream = sys.modules["torch"].cuda.current_stream(tensor.device).cuda_stream
    return DeviceArray(
        tensor.detach(),
        tensor.data_ptr(),
        tensor.numel(),
        _code_of(str(tensor.dtype).removeprefix("torch.")),
        tensor.itemsize,
        stream or _LEGACY_STREAM,
        tensor.is_contiguous(),
    )


def of_view(view: _core.View) -> DeviceArray:
    itemsize = view.nbytes // view.size if view.size else 1
    return DeviceArray(view, view.address, view.size, _code_of(view.element), itemsize, view.stream)


def _code_of(element: str) -> int:
    return _BY_NAME.get(element.rstrip("0123456789"), _OPAQUE)


def _of_interface(array: object, interface: Any) -> DeviceArray:
    if interface.get("mask") is not None:
        raise UsageError("an array on a GPU has a mask, which kvlane can't apply")
    shape, strides, typestr = interface["shape"], interface.get("strides"), interface["typestr"]
    address, read_only = interface["data"]
    itemsize, size = int(typestr[2:].partition("[")[0]), math.prod(shape)
    code = _BY_LETTER.get(typestr[1], _OPAQUE) if typestr[0] != ">" else _OPAQUE
    contiguous = not (strides and size) or all(
        length == 1 or stride == itemsize * math.prod(shape[axis + 1 :])
        for axis, (length, stride) in enumerate(zip(shape, strides))
    )
    stream = interface.get("stream", _LEGACY_STREAM)  # Before version 3 it had no such field.
    stream = 0 if stream is None else stream or _LEGACY_STREAM
    return DeviceArray(array, address or 0, size, code, itemsize, stream, contiguous, read_only)
