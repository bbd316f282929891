"""Runs requests as asynchronous operations of MXNet's dependency engine.

Trainer and Module never flush a store: they count on the engine to hold back whatever reads a
weight until its pull is done. So a request must be an operation of that engine. MXNet's Python has
no call for this, but its C API has.
"""

from __future__ import annotations

import ctypes
import itertools
import math
import time
from collections.abc import Callable
from typing import Any, Optional

import mxnet as mx
import numpy as np

# Ends an operation, from any thread, with the error that failed it if one did.
Finish = Callable[[Optional[BaseException]], None]

_LIB = mx.base._LIB
_CPU = (ctypes.c_int * 2)(1, 0)  # mxnet::Context
# FnProperty::kCPUPrioritized has threads of its own, so no computation waits for the GIL with us.
_PRIORITIZED = ctypes.c_int(3)


class _OnComplete(ctypes.Structure):
    """mxnet::engine::CallbackOnComplete, of include/mxnet/engine.h."""

    _fields_ = (
        ("call", ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)),
        ("engine", ctypes.c_void_p),
        ("operation", ctypes.c_void_p),
    )

    def finish(self, error: BaseException | None) -> None:
        if error is None:
            self.call(self.engine, self.operation, None)
            return
        # The engine copies a dmlc::Error, which is a std::runtime_error with no more members, and
        # raises it in whoever waits for a result that depends on the operation.
        thrown = (ctypes.c_void_p * 8)()
        _LIB._ZNSt13runtime_errorC1EPKc(thrown, f"MXNetError: kvlane: {error}".encode())
        self.call(self.engine, self.operation, thrown)
        _LIB._ZNSt13runtime_errorD1Ev(thrown)


_tickets = itertools.count(1)
_scheduled: dict[int, Callable[[Finish], None]] = {}
_starting: dict[int, None] = {}  # the tickets that threads of the engine are in _start for
_unfinished: set[int] = set()


def _start(_context: int, on_complete: ctypes._Pointer[_OnComplete], ticket: int) -> None:
    _starting[ticket] = None
    own = _OnComplete.from_buffer_copy(on_complete.contents)

    def finish(error: BaseException | None) -> None:
        _unfinished.remove(ticket)
        own.finish(error)

    _scheduled.pop(ticket)(finish)
    del _starting[ticket]


_START = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.POINTER(_OnComplete), ctypes.c_void_p)(
    _start
)


def schedule(arrays: list[mx.nd.NDArray], priority: int, start: Callable[[Finish], None]) -> None:
    """Has the engine call `start` once all earlier uses of the arrays are over.

    Later uses wait until someone calls the function that `start` is given; it must not raise. If an
    earlier operation on them failed, the engine passes that error on and never calls `start`.
    """
    ticket = next(_tickets)
    _scheduled[ticket] = start
    _unfinished.add(ticket)
    mx.base.check_call(
        _LIB.MXEnginePushAsyncND(
            _START,
            ctypes.c_void_p(ticket),
            None,  # no deleter
            _CPU,
            None,  # no arrays that are only read
            0,
            mx.base.c_handle_array(arrays),
            len(arrays),
            ctypes.byref(_PRIORITIZED),
            priority,
            b"kvlane",
            False,
        )
    )


def has_pending() -> bool:
    return bool(_unfinished)


def wait_to_write(array: mx.nd.NDArray) -> None:
    mx.base.check_call(_LIB.MXNDArrayWaitToWrite(array.handle))


def address(array: mx.nd.NDArray) -> int:
    """Once its writers are done. MXNet first undoes any layout of oneDNN's."""
    data = ctypes.c_void_p()
    array.wait_to_read()
    mx.base.check_call(_LIB.MXNDArrayGetData(array.handle, ctypes.byref(data)))
    return data.value or 0


def memory(array: mx.nd.NDArray, shape: tuple[int, ...]) -> Any:
    """A row_sparse array's rows, for NumPy. Only an operation that holds the array may use them."""
    size = math.prod(shape) * np.dtype(array.dtype).itemsize
    data = (ctypes.c_char * size).from_address(address(array))
    data.owner = array
    return np.frombuffer(data, array.dtype).reshape(shape)


def view(array: Any) -> mx.nd.NDArray:
    """An NDArray on a NumPy array's memory, which the caller keeps while the engine uses it.

    mx.nd.from_dlpack would own it, but aborts the process when it frees an array of NumPy's.
    """
    arrays, capsule, handle = mx.nd.ndarray, array.__dlpack__(), mx.base.NDArrayHandle()
    address = ctypes.pythonapi.PyCapsule_GetPointer(ctypes.py_object(capsule), b"dltensor")
    unowned = arrays.DLManagedTensor(dl_tensor=arrays.DLTensor.from_address(address))
    mx.base.check_call(
        _LIB.MXNDArrayFromDLPackEx(ctypes.byref(unowned), True, ctypes.byref(handle))
    )
    return mx.nd.NDArray(handle)


def drain() -> None:
    """Waits until no thread of the engine needs Python, as a fork and the process's end require.

    In both, MXNet waits for its threads while they can't get the GIL.
    """
    try:
        mx.nd.waitall()
    finally:
        while _starting:
            time.sleep(0.0001)
