"""What the hook, the optimizers and the embedding share."""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any, Generic, Literal, TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from .. import Array, Node, UsageError
from .._device import of_tensor

Mode = Literal["sync", "async"]
_Owner = TypeVar("_Owner")
_Function = TypeVar("_Function", bound=Callable[..., Any])

HALF_TYPES = (torch.float16, torch.bfloat16)
FLOAT_TYPES = (torch.float32, torch.float64, *HALF_TYPES)


class Living(Generic[_Owner]):
    """A weak set that one thread may go through while another adds to it."""

    def __init__(self) -> None:
        self._members: weakref.WeakValueDictionary[int, _Owner] = weakref.WeakValueDictionary()

    def add(self, member: _Owner) -> None:
        self._members[id(member)] = member

    def __iter__(self) -> Iterator[_Owner]:
        return (each for ref in self._members.valuerefs() if (each := ref()) is not None)


DDP_MODELS: Living[DistributedDataParallel] = Living()


def check_device(tensor: Tensor, what: str) -> None:
    if not (tensor.is_cpu or tensor.is_cuda):
        raise UsageError(
            f"{what} is on the device {tensor.device}, but kvlane takes only CPU and CUDA tensors"
        )


def future_for(tensors: Iterable[Tensor]) -> torch.futures.Future[Any]:
    """With its devices, a future orders the kernels of its callbacks and of those who wait."""
    return torch.futures.Future(devices=list({each.device for each in tensors if each.is_cuda}))


def on_device_of(tensors: Iterable[Tensor]) -> AbstractContextManager[Any]:
    """For our own threads. They start on GPU 0, where PyTorch would go on to make a context."""
    device = next((each.device for each in tensors if each.is_cuda), None)
    return nullcontext() if device is None else torch.cuda.device(device)


def check_dtype(dtype: torch.dtype, what: str) -> None:
    if dtype not in FLOAT_TYPES:
        raise UsageError(f"{what} is of {dtype}, but must be float32, float64, float16 or bfloat16")


def check_dense(gradient: Tensor, what: str) -> None:
    if gradient.layout != torch.strided:
        raise UsageError(f"{what} is sparse; use sparse=False, or a kvlane.torch.Embedding")


def as_array(tensor: Tensor) -> Array:
    """In row-major order. NumPy has no bfloat16, whose bits kvlane takes as uint16.

    An op on a CUDA tensor's array follows the stream that is current now.
    """
    tensor = tensor.detach().contiguous()
    if tensor.is_cuda:
        return of_tensor(tensor)
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(np.uint16)
    return tensor.numpy()


def borrow(tensor: Tensor) -> Array:
    """To read a caller's tensor on the host, whose storage `numpy` would leave unresizable."""
    return np.from_dlpack(tensor.detach() if tensor.requires_grad else tensor)


def as_tensor(array: Array) -> Tensor:
    """The reverse of `as_array`, in host memory."""
    if array.dtype == np.uint16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(as_array(tensor.cpu()).reshape(-1))


def uncompiled(function: _Function) -> _Function:
    """torch.compile runs it as it is. A program that hasn't imported the compiler doesn't now."""
    hidden = torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return (hidden if "torch._dynamo" in sys.modules else function)(*arguments, **keywords)

    return cast("_Function", call)


def callers(module: str) -> Iterator[FrameType]:
    """The calls in progress in a module, innermost first, for where PyTorch offers no hook."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_globals.get("__name__") == module:
            yield frame
        frame = frame.f_back


def ddp_parameters(averaged_over: int | None = None) -> set[Tensor]:
    """Those that DDP looks after; or only those whose last backward it averaged over so many."""
    return {
        each
        for model in DDP_MODELS
        if hasattr(model, "reducer")  # Its constructor may have failed.
        if averaged_over is None
        or (model.require_forward_param_sync and model.process_group.size() == averaged_over)
        # It never averages those that were frozen when it was made.
        for each in {*model._module_parameters} - {*(model._kvlane_frozen if averaged_over else ())}
        if each.numel()
    }


class Staging:
    """Memory that the servers reach by themselves, as an array for kvlane and as a tensor.

    A model's own tensors are never moved there: a failed operation would leave them undefined, and
    a forked DataLoader worker would not inherit them. For a CUDA tensor it is on that device, and
    the library's own copies reach the servers.
    """

    def __init__(self, node: Node, like: Tensor) -> None:
        self._host: Array | None = None
        if like.is_cuda:
            self.tensor = torch.zeros(like.shape, dtype=like.dtype, device=like.device)
        else:
            self._host = node._zeros(like.numel(), like.dtype, staging=True)
            self.tensor = torch.frombuffer(self._host, dtype=like.dtype).view(like.shape)

    @property
    def array(self) -> Array:
        return of_tensor(self.tensor) if self._host is None else self._host


def is_elastic(node: Node) -> bool:
    return bool(node._option("max_workers"))


class Registry(Generic[_Owner]):
    """The owners of keys on each node, by names that all workers give alike and only once.

    It keeps them alive: their keys would outlive them, and workers don't collect garbage in step.
    """

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._nodes: dict[Node, dict[str, _Owner | None]] = {}

    def add(self, node: Node, owner: _Owner, name: str | None = None) -> str:
        for each in list(self._nodes):  # Other threads may add theirs meanwhile.
            if each.closed:
                self._nodes.pop(each, None)
        owners = self._nodes.setdefault(node, {})
        if name is None:
            numbered = (f"{self._kind}{number}" for number in itertools.count())
            name = next(each for each in numbered if each not in owners)
        if name in owners:
            raise UsageError(f'another {self._kind} of this node was named "{name}"')
        owners[name] = owner
        return name

    def remove(self, node: Node, name: str) -> None:
        if node in self._nodes:
            self._nodes[node][name] = None

    def replace(self, node: Node, name: str, owner: _Owner) -> None:
        self._nodes.get(node, {}).pop(name, None)
        self.add(node, owner, name)

    def on(self, node: Node) -> dict[str, _Owner]:
        owners = self._nodes.get(node, {}).copy()
        return {name: owner for name, owner in owners.items() if owner is not None}

    def all(self) -> list[_Owner]:
        """On every node that is open."""
        nodes = [node for node in list(self._nodes) if not node.closed]
        return [each for node in nodes for each in self.on(node).values()]
