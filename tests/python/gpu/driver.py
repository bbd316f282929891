"""The CUDA driver by ctypes, and arrays on it. $CUDA_STAND_IN names a stand-in for the host's."""

import ctypes
import functools
import mmap
import os
import weakref
from ctypes import byref, c_size_t, c_uint64, c_void_p

import numpy as np

STAND_IN = os.environ.get("CUDA_STAND_IN")
LEGACY_STREAM = 1
DL_CUDA, DL_CUDA_MANAGED = 2, 13


@functools.cache
def library():
    loaded = ctypes.CDLL(STAND_IN or "libcuda.so.1")
    if status := loaded.cuInit(0):
        raise OSError(f"cuInit gave the error {status}")
    return loaded


def call(name, *arguments):
    if status := getattr(library(), name)(*arguments):
        raise OSError(f"{name} gave the error {status}")


def enter_context():
    """The first device's, on this thread."""
    context = c_void_p()
    call("cuDevicePrimaryCtxRetain", byref(context), 0)
    call("cuCtxPushCurrent_v2", context)


def new_stream():
    """It doesn't wait for the default stream, nor that for it."""
    stream = c_void_p()
    call("cuStreamCreate", byref(stream), 1)
    return stream.value


def synchronize(stream):
    call("cuStreamSynchronize", c_void_p(stream))


def fill(address, count, bits, stream):
    call(
        "cuMemsetD32Async",
        c_uint64(address),
        ctypes.c_uint(bits),
        c_size_t(count),
        c_void_p(stream),
    )


class Gate:
    """Holds up a stream until it is opened. Meanwhile, don't allocate or free device memory."""

    def __init__(self):
        self._page = mmap.mmap(-1, mmap.PAGESIZE)
        self._openings = ctypes.c_uint32.from_buffer(self._page)
        self._address = c_uint64()
        call("cuMemHostRegister_v2", byref(self._openings), c_size_t(mmap.PAGESIZE), 2)
        call("cuMemHostGetDevicePointer_v2", byref(self._address), byref(self._openings), 0)

    def shut(self, stream):
        call("cuStreamWaitValue32_v2", c_void_p(stream), self._address, self._openings.value + 1, 0)

    def open(self):
        self._openings.value += 1


gate = functools.cache(Gate)
_dropped = []


def free_dropped():
    """Only here, since freeing waits for every stream."""
    while _dropped:
        call("cuMemFree_v2", _dropped.pop())


class Memory:
    """A copy of a NumPy array on the device."""

    def __init__(self, values, managed=False):
        values = np.ascontiguousarray(values)
        self.shape, self.dtype, self.size = values.shape, values.dtype, values.size
        address = c_uint64()
        if values.size:
            size = c_size_t(values.nbytes)
            if managed and not STAND_IN:  # which has no other kind of memory
                call("cuMemAllocManaged", byref(address), size, 1)
            else:
                call("cuMemAlloc_v2", byref(address), size)
            weakref.finalize(self, _dropped.append, address)
            call("cuMemcpyHtoD_v2", address, c_void_p(values.ctypes.data), size)
            synchronize(LEGACY_STREAM)
        self.address = address.value

    def read(self):
        values = np.empty(self.shape, self.dtype)
        if values.size:
            to, size = c_void_p(values.ctypes.data), c_size_t(values.nbytes)
            call("cuMemcpyDtoH_v2", to, c_uint64(self.address), size)
        return values

    def fill(self, value, stream):
        fill(self.address, self.size, int(np.array(value, self.dtype).view(np.uint32)), stream)


class Interface(Memory):
    """As Numba has it. The keywords replace fields of the interface."""

    def __init__(self, values, **fields):
        super().__init__(values)
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self.address, False),
            "strides": None,
            "stream": None,
        } | fields


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("element", ctypes.c_uint8 * 4),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("rest", c_uint64 * 4),
    )


_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class DLPack(Memory):
    """As JAX has it. It must be kept while it is in use: its capsule owns nothing."""

    def __init__(self, values, managed=False):
        super().__init__(values, managed)
        self._device = DL_CUDA_MANAGED if managed else DL_CUDA, 0
        element = {"i": 0, "u": 1, "f": 2}[self.dtype.kind], self.dtype.itemsize * 8, 1, 0
        shape = (ctypes.c_int64 * len(self.shape))(*self.shape)
        self._tensor = _Tensor(self.address, self._device, len(shape), element, shape)
        #: Called with the consumer's stream, to put the producer's work before that stream's next.
        self.hand_over = lambda stream: None

    def __dlpack_device__(self):
        return self._device

    def __dlpack__(self, *, stream):
        self.hand_over(stream)
        return _new_capsule(ctypes.addressof(self._tensor), b"dltensor", None)


if __name__ == "__main__":
    try:
        enter_context()
    except OSError as error:
        print(error)
