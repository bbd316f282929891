"""Lets Ctrl-C end MXNet's waits.

They are in C, where Python runs no signal handler, and a request may wait for other workers for as
long as they take. So while one is pending, another thread waits for the arrays first.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterable
from typing import Any

import mxnet as mx

from kvlane._waiting import interruptible

from . import _engine

_LIB = mx.base._LIB
_TO_READ, _TO_WRITE = _LIB.MXNDArrayWaitToRead, _LIB.MXNDArrayWaitToWrite
_FOR_ALL = _LIB.MXNDArrayWaitAll

# The calls that wait, each with the waits that its arguments imply.
_WAITS: dict[str, Callable[..., Iterable[tuple[Any, Any]]]] = {
    "MXNDArrayWaitToRead": lambda array: [(_TO_READ, array)],
    "MXNDArrayWaitToWrite": lambda array: [(_TO_WRITE, array)],
    "MXNDArrayWaitAll": lambda: [(_FOR_ALL, None)],
    "MXNDArraySyncCopyToCPU": lambda array, *_: [(_TO_READ, array)],
    "MXNDArraySyncCopyFromCPU": lambda array, *_: [(_TO_WRITE, array)],
    "MXNDArraySyncCopyFromNDArray": lambda to, source, _: [(_TO_READ, source)],
    "MXNDArraySaveRawBytes": lambda array, *_: [(_TO_READ, array)],
    "MXNDArraySave": lambda _, count, arrays, names: [(_TO_READ, each) for each in arrays],
}


def install() -> None:
    for name, waits in _WAITS.items():
        setattr(_LIB, name, _after(waits, getattr(_LIB, name)))


def _after(waits: Callable[..., Iterable[tuple[Any, Any]]], call: Any) -> Callable[..., Any]:
    def waited(*arguments: Any) -> Any:
        if _engine.has_pending() and threading.current_thread() is threading.main_thread():
            for wait, handle in waits(*arguments):
                _wait(wait, handle)
        return call(*arguments)

    return waited


def _wait(wait: Any, handle: Any) -> None:
    """The other thread outlives Ctrl-C, and so it has a handle of its own."""
    held = []
    if handle is not None:
        copy = mx.base.NDArrayHandle()
        given = ctypes.c_void_p(handle) if isinstance(handle, int) else handle
        mx.base.check_call(_LIB.MXShallowCopyNDArray(given, ctypes.byref(copy)))
        held.append(mx.nd.NDArray(copy))
    interruptible(lambda: mx.base.check_call(wait(*(each.handle for each in held))))
