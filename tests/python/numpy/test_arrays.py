"""What is taken as an array, and what is said about the rest."""

import array
import ctypes
import gc
import weakref

import ml_dtypes
import numpy as np
import pytest

import kvlane
from kvlane import Op, UsageError

FLOAT, BFLOAT = 2, 4
CPU, CUDA, CUDA_HOST, ROCM = 1, 2, 3, 10


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", Tensor),
    )


new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))


class OldExporter:
    """A NumPy array's memory, described as a framework from before DLPack 1.0 would."""

    def __init__(self, values, code=FLOAT, device=CPU):
        self.values, self.device = values, device
        sizes = ctypes.c_int64 * values.ndim
        strides = sizes(*(stride // values.itemsize for stride in values.strides))
        element = (code, values.itemsize * 8, 1)
        place = (values.ctypes.data - 64, (device, 0), values.ndim)
        self.tensor = Tensor(*place, *element, sizes(*values.shape), strides, 64)

    def __dlpack_device__(self):
        return self.device, 0

    def __dlpack__(self, stream=None):
        return new_capsule(ctypes.addressof(self.tensor), b"dltensor", None)


class Exporter(OldExporter):
    def __dlpack__(self, stream=None, max_version=None):
        assert max_version >= (1, 0)
        self.versioned = Versioned((1, 0), (), not self.values.flags.writeable, self.tensor)
        return new_capsule(ctypes.addressof(self.versioned), b"dltensor_versioned", None)


class OnlyDLPack:
    def __init__(self, values):
        self.values = values

    def __dlpack_device__(self):
        return self.values.__dlpack_device__()

    def __dlpack__(self, **keywords):
        return self.values.__dlpack__(**keywords)


def floats(count=4):
    return np.arange(count, dtype=np.float32)


def read_only(values):
    values.flags.writeable = False
    return values


@pytest.mark.parametrize(
    "wrap",
    [
        memoryview,
        lambda values: values.reshape(2, 1, 2),
        lambda values: (ctypes.c_float * 4).from_buffer(values),
        OnlyDLPack,
        OldExporter,
        Exporter,
        lambda values: Exporter(values.reshape(4, 1).T),
        lambda values: Exporter(values, device=CUDA_HOST),
    ],
    ids=["memoryview", "shaped", "ctypes", "numpy", "old", "versioned", "transposed", "pinned"],
)
def test_an_array_is_used_in_place(node, wrap):
    key = node.declare("key", 4, update="add")
    key.push(array.array("f", [10] * 4))
    values = floats()
    wrapped = wrap(values)
    key.pushpull(wrapped)
    assert values.tolist() == [10, 11, 12, 13]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda values: values,
        lambda values: values.view(np.uint16),
        lambda values: Exporter(values, BFLOAT),
    ],
    ids=["ml_dtypes", "bits", "dlpack"],
)
def test_bfloat16(node, wrap):
    key = node.declare("key", 4, ml_dtypes.bfloat16, update="add")
    values = floats().astype(ml_dtypes.bfloat16)
    wrapped = wrap(values)
    key.push(wrapped)
    key.pushpull(wrapped)
    assert values.astype(np.float32).tolist() == [0, 2, 4, 6]
    assert key.pull().view(ml_dtypes.bfloat16).tobytes() == values.tobytes()
    with pytest.raises(UsageError, match="float16, but the key has bfloat16"):
        key.push(np.zeros(4, np.float16))


BAD_DESTINATIONS = {
    "has elements of float64, but the key has float32": np.zeros(4),
    "has elements of int32, but the key has float32": np.zeros(4, np.int32),
    "has elements of uint8, but the key has float32": bytearray(16),
    "has elements of bfloat16, but the key has float32": Exporter(np.zeros(4, "u2"), BFLOAT),
    "has elements of a type or byte order that kvlane lacks": np.zeros(4, ">f4"),
    "has elements of a type": np.array([None] * 4),
    "has 5 elements, but the key has 4": floats(5),
    "has 0 elements, but the key has 4": floats(0),
    "is not contiguous": floats(8)[::2],
    "is not contiguous in C order": floats().reshape(2, 2).T,
    "is not contiguous in C order, and": Exporter(floats().reshape(2, 2).T),
    "is read-only": read_only(floats()),
    "is read-": Exporter(read_only(floats())),
    "is on a device that isn't CUDA's": Exporter(floats(), device=ROCM),
}


@pytest.mark.parametrize("complaint", BAD_DESTINATIONS)
def test_a_bad_destination_is_named(node, complaint):
    with pytest.raises(UsageError, match=f'^pull of key "weights": dst {complaint}'):
        node.declare("weights", 4).pull(BAD_DESTINATIONS[complaint])


def test_where_host_memory_is_needed_a_gpu_tensor_is_refused_before_it_is_exported(node):
    class OnGpu:
        def __dlpack_device__(self):
            return CUDA, 3

        def __dlpack__(self, **_):
            raise AssertionError

    table = node.declare_table("table", 4)
    for call in node.register, table.pull:
        with pytest.raises(UsageError, match=r"GPU.*host memory.*copy it to the CPU"):
            call(OnGpu())


def test_only_what_is_written_must_be_writable(node):
    key, values = node.declare("key", 4), read_only(floats())
    key.push(values)
    key.broadcast(values)
    assert key.pull().tolist() == values.tolist()
    with pytest.raises(UsageError, match="src is read-only"):
        key.pushpull(values)
    with pytest.raises(TypeError, match=r"src must be an array .* not list"):
        key.push([0.0] * 4)


def test_a_bad_op_is_named_and_none_of_its_batch_starts(node):
    key, table, values = node.declare("key", 4), node.declare_table("table", 2), floats()
    with kvlane.Node() as other:
        cases = {
            "dst has 3 elements, but src has 4": Op("pushpull", key, values, floats(3)),
            "overlap": Op("pushpull", key, values[:2], values[1:3], offset=0),
            "at offset 3 are no range of the key's 4": Op("push", key, floats(2), offset=3),
            "at offset 4611686018427387904": Op("push", key, floats(2), offset=2**62),
            "offset is -1": Op("push", key, floats(2), offset=-1),
            "the range has no length": Op("push", key, offset=1),
            "priority is 4294967296": Op("push", key, values, priority=2**32),
            "the root is 1": Op("broadcast", key, dst=values, root=1),
            "the array of a pull is dst": Op("pull", key, values),
            "a push writes no array": Op("push", key, values, values),
            "src is None$": Op("set", key),
            "dst is None": Op("pushpull", key),
            "kind is 'sum', but must be one of: push, pull": Op("sum", key, values),
            "no table": Op("push", key, values, ids=[1]),
            "needs ids": Op("push", table, values),
            "must have 3 rows of 2": Op("push", table, values, ids=[1, 2, 3]),
            "needs an empty list of ids": Op("push", table, ids=[1]),
            "needs integers": Op("push", table, values, ids=np.zeros(2)),
            "doesn't fit in 64 bits": Op("push", table, values, ids=[0, 2**64]),
            "another node's": Op("push", other.declare("key", 4), values),
        }
        for complaint, op in cases.items():
            with pytest.raises(UsageError, match=complaint):
                node.submit([Op("set", key, values), op])
    assert not key.pull().any()


def test_ids_by_dlpack(node):
    table = node.declare_table("table", 1)
    table.set(OnlyDLPack(np.array([5, 9, 2, 7])), floats())
    assert table.pull([2, 9]).tolist() == [[2], [1]]


@pytest.mark.parametrize("wrap", [memoryview, OnlyDLPack])
def test_no_call_keeps_an_array(node, wrap):
    key, values = node.declare("key", 4), floats()
    watch = weakref.ref(values)
    future = key.start_pushpull(wrap(values))
    future.result()
    node.register(wrap(values))
    node.unregister(wrap(values))
    with pytest.raises(UsageError):
        key.pushpull(wrap(values), wrap(values[:2]))
    del values
    gc.collect()
    assert watch() is None
