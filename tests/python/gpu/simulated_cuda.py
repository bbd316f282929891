"""A device for PyTorch's CPU build, whose tensors pass for CUDA's on the stand-in for the driver.

Their addresses are the stand-in's, so the CPU faults on them and NumPy refuses them. An operator
runs the CPU's kernel on the memory behind, and like CUDA's refuses a mix of devices. It runs at
once, after its stream's earlier work. Only `fill_` of 32-bit elements is queued, and runs late.

Import it, or run a script on it: simulated_cuda.py SCRIPT [ARGUMENT]...
"""

import contextlib
import os
import runpy
import sys
import threading
import traceback
import weakref

import driver
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

_DEVICE_BIT = 1 << 54
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_TAKE_ANY_DEVICE = {"copy_", "_to_copy", "index", "index_put_", "_index_put_impl_"}
aten = torch.ops.aten

backend_registration._setup_privateuseone_for_python_backend("simulated")
DEVICE = torch.device("simulated", 0)
driver.call("cuda_stand_in_adopt_host_memory")


class Stream:
    def __init__(self, device=None, priority=0, handle=None):
        _this_thread.enter()
        self.cuda_stream = driver.new_stream() if handle is None else handle

    def synchronize(self):
        _this_thread.enter()
        driver.synchronize(self.cuda_stream)


class _Thread(threading.local):
    stream = None
    has_context = False
    has_device = False

    def enter(self):
        if not self.has_context:
            self.has_context = True
            driver.enter_context()


_this_thread = _Thread()
_DEFAULT_STREAM = Stream(handle=0)


def _current_stream(device=None):
    return _this_thread.stream or _DEFAULT_STREAM


@contextlib.contextmanager
def _use_device(device):
    earlier, _this_thread.has_device = _this_thread.has_device, True
    try:
        yield
    finally:
        _this_thread.has_device = earlier


def _check_has_device():
    """A new thread is on device 0, and these calls would end by making a context there."""
    if not _this_thread.has_device and threading.current_thread() is not threading.main_thread():
        traceback.print_stack()
        print("this thread has chosen no device", file=sys.stderr, flush=True)
        os._exit(1)


@contextlib.contextmanager
def _use_stream(stream):
    _check_has_device()
    earlier, _this_thread.stream = _this_thread.stream, stream
    try:
        yield
    finally:
        _this_thread.stream = earlier


def _is_ours(value):
    return isinstance(value, Tensor) and value.device.type == DEVICE.type


def _point(tensor, storage, like):
    shape = like.storage_offset(), like.shape, like.stride()
    with torch._C._DisableTorchDispatch():
        aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, tensor, storage, *shape)
    return tensor


def _behind(tensor):
    return _point(torch.empty(0, dtype=tensor.dtype, device="cpu"), _host_of(tensor), tensor)


def _host_of(tensor):
    return getattr(tensor.untyped_storage(), "host", None) or torch.UntypedStorage(0)


def _storage_for(host):
    """One for each of the host's, so that views share theirs."""
    storage = host.twin() if hasattr(host, "twin") else None
    if storage is None or storage.data_ptr() & ~_DEVICE_BIT != host.data_ptr():
        address = host.data_ptr() and host.data_ptr() | _DEVICE_BIT
        storage = torch._C._construct_storage_from_data_pointer(address, DEVICE, host.nbytes())
        storage.host, host.twin = host, weakref.ref(storage)
    return storage


def _in_front(host, tensor=None):
    if tensor is None:
        tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return _point(tensor, _storage_for(host.untyped_storage()), host)


def _run(op, *arguments, **keywords):
    if op.is_view:  # A view is an inference tensor only if its base is.
        with torch.inference_mode(arguments[0].is_inference()):
            return _run_on_host(op, *arguments, **keywords)
    return _run_on_host(op, *arguments, **keywords)


def _run_on_host(op, *arguments, **keywords):
    name = op.overloadpacket.__name__
    tensors = [each for each in tree_leaves((arguments, keywords)) if isinstance(each, Tensor)]
    if name not in _TAKE_ANY_DEVICE and any(each.is_cpu and each.dim() for each in tensors):
        raise RuntimeError(f"{op} expected all tensors to be on the same device")
    if name == "fill_" and _queue_fill(*arguments):
        return arguments[0]
    if tensors and not op.is_view:
        _current_stream().synchronize()
    if name == "set_" and len(arguments) > 1 and not isinstance(arguments[1], Tensor):
        return op.redispatch(_CPU_KERNEL, *arguments, **keywords)
    pairs = {id(each): (each, _behind(each)) for each in tensors if _is_ours(each)}

    def on_host(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        return pairs[id(value)][1] if _is_ours(value) else value

    result = op(*tree_map(on_host, arguments), **tree_map(on_host, keywords))
    given = {id(each): each for each in tensors}
    for tensor, host in pairs.values():
        given[id(host)] = tensor
        if (host.shape, host.stride(), host.data_ptr()) != (
            tensor.shape,
            tensor.stride(),
            tensor.data_ptr() & ~_DEVICE_BIT,
        ):
            _in_front(host, tensor)

    def on_device(value):
        if not isinstance(value, Tensor):
            return value
        return given[id(value)] if id(value) in given else _in_front(value)

    return tree_map(on_device, result)


def _queue_fill(tensor, value):
    if isinstance(value, Tensor) or tensor.itemsize != 4 or not tensor.is_contiguous():
        return False
    if _this_thread.stream is None or not tensor.numel():
        return False
    bits = torch.tensor(value, dtype=tensor.dtype, device="cpu").view(torch.uint32).item()
    driver.fill(tensor.data_ptr(), tensor.numel(), bits, _this_thread.stream.cuda_stream)
    _filled.append(tensor)
    return True


def _future_with_no_devices(self, *, devices=None, made=torch.futures.Future.__init__):
    """A device that is written in Python has no events."""
    made(self)
    self.has_devices = bool(devices)


def _set_result(future, result, original=torch.futures.Future.set_result):
    if getattr(future, "has_devices", False):
        _check_has_device()
    original(future, result)


def _clone_storage(storage, original=torch.UntypedStorage.clone):
    """The device has no allocator."""
    if storage.device.type != DEVICE.type:
        return original(storage)
    _current_stream().synchronize()
    return _storage_for(original(getattr(storage, "host", torch.UntypedStorage(0))))


def _all_reduce(tensor, *arguments, group=None, original=dist.all_reduce, **keywords):
    """Gloo doesn't know the device."""
    if _is_ours(tensor) and group is not None and dist.get_backend(group) == "gloo":
        tensor = _behind(tensor)
    return original(tensor, *arguments, **keywords, **({} if group is None else {"group": group}))


_filled = []  # The stand-in may write them at any time.
_fallback, _kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_fallback.fallback(_run, "PrivateUse1")
_kernels.impl("copy_", lambda *a, **k: _run(aten.copy_.default, *a, **k), "PrivateUse1")
# As between the CPU and CUDA, `module.to` keeps the parameters and replaces their data.
_kernels.impl("_has_compatible_shallow_copy_type", lambda *_: True, "AutogradPrivateUse1")
_kernels.impl("_has_compatible_shallow_copy_type", lambda *_: True, "PrivateUse1")

# CUDA's backward runs on the forward's stream, which here is the calling thread's.
torch.autograd.set_multithreading_enabled(False)
torch.UntypedStorage.clone = _clone_storage
Tensor.is_cuda = property(_is_ours)
Tensor.cuda = lambda tensor, device=None: tensor.to(DEVICE)
Tensor.__dlpack_device__ = lambda tensor: (driver.DL_CUDA if tensor.is_cuda else 1, 0)
torch.futures.Future.__init__ = _future_with_no_devices
torch.futures.Future.set_result = _set_result
torch.cuda.Stream, torch.cuda.stream, torch.cuda.device = Stream, _use_stream, _use_device
torch.cuda.current_stream = _current_stream
torch.cuda.synchronize = lambda device=None: _current_stream().synchronize()
torch.cuda.device_count = lambda: 1
torch.cuda.set_device = lambda device: None
torch.cuda.get_device_name = lambda: "simulated"
torch.cuda.get_device_capability = lambda device: (8, 0)
Tensor.pin_memory = lambda tensor: tensor

if __name__ == "__main__":
    dist.all_reduce = _all_reduce
    del sys.argv[0]
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
