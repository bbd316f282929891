"""Gives the library a tensor's own memory where it can, and a copy where it can't."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .. import UsageError
from ._common import check_device

_ORDINARY = (Tensor, torch.nn.Parameter)


def is_plain(tensor: Tensor) -> bool:
    """Whether its values lie at its address, in row-major order."""
    return bool(
        type(tensor) in _ORDINARY
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not tensor.is_conj()
        and not tensor.is_neg()
    )


def _check_dense(tensor: Tensor) -> None:
    if tensor.layout is not torch.strided:
        raise UsageError(
            f"a tensor has the layout {tensor.layout}, but must be dense; only all_reduce takes "
            "a sparse COO tensor"
        )


@cache
def _own_stream(device: torch.device) -> Any:
    """PyTorch deals streams out of a pool for each priority, and programs seldom use this one."""
    return torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call, unused-ignore]


class Buffers:
    """The memory of one call. Ask for all the outputs first, and then for the inputs.

    What it returns is plain, and stays alive with it. No output overlaps another or an input. It is
    all on one device, and the call follows the stream that was current there when it began.
    """

    __slots__ = ("_bounds", "_device", "_kept", "_staged", "_stream")

    def __init__(self) -> None:
        self._bounds: list[int] = []  # where each output starts and ends, in order
        self._kept: list[Any] = []  # The caller may empty a list, or replace a tensor's `data`.
        self._staged: list[tuple[Tensor, Tensor]] = []
        self._device: torch.device | None = None
        self._stream: Any = None

    def note(self, tensor: Tensor) -> None:
        """Of a tensor of the call. The other methods do this for theirs."""
        if self._device is None:
            if not tensor.is_cpu:
                check_device(tensor, "a tensor")
                self._stream = torch.cuda.current_stream(tensor.device)
            self._device = tensor.device
        elif tensor.device != self._device:
            raise UsageError(
                f"the tensors of a call must be on one device, but are on {self._device} and "
                f"{tensor.device}"
            )

    def placed(self, ops: Sequence[tuple[Any, ...]]) -> Sequence[tuple[Any, ...]]:
        """Ops on this memory, with where that is."""
        if self._stream is None:
            return ops
        return [(*op, True, True, self._stream.cuda_stream) for op in ops]

    @contextmanager
    def finishing(self, allocates: bool = False) -> Iterator[None]:
        """For the last writes, on any thread. As after the library's, any stream may then read.

        The ops have followed the stream's earlier work, so these needn't queue behind its later
        work. But what the caller will keep is allocated for the caller's stream.
        """
        if self._stream is None:
            yield
            return
        with torch.cuda.device(self._device):
            stream = self._stream if allocates else _own_stream(self._device)
            with torch.cuda.stream(stream):
                yield
            stream.synchronize()

    def output(
        self, tensor: Tensor, dtype: torch.dtype | None = None, keep: bool = False
    ) -> Tensor:
        """With `keep`, it starts with the tensor's values."""
        self.note(tensor)
        if is_plain(tensor) and dtype in (None, tensor.dtype):
            place = self._free_place(tensor)
            if place is not None:
                start = tensor.data_ptr()
                self._bounds[place:place] = start, start + tensor.nbytes
                self._kept.append(tensor.untyped_storage())
                return tensor
        _check_dense(tensor)
        staged = self.copy(tensor, dtype) if keep else self.scratch(tensor, dtype)
        self.deliver(staged, tensor)
        return staged

    def input(self, tensor: Tensor, dtype: torch.dtype | None = None, shared: int = -1) -> Tensor:
        """At the address `shared`, the op allows it to overlap its output."""
        self.note(tensor)
        if (
            is_plain(tensor)
            and dtype in (None, tensor.dtype)
            and (tensor.data_ptr() == shared or self._free_place(tensor) is not None)
        ):
            self._kept.append(tensor.untyped_storage())
            return tensor
        return self.copy(tensor, dtype)

    def scratch(self, like: Tensor, dtype: torch.dtype | None = None, blocks: int = 0) -> Tensor:
        """With `blocks`, it is that many such tensors, stacked."""
        self.note(like)
        _check_dense(like)
        shape = (blocks, *like.shape) if blocks else like.shape
        buffer = torch.empty(shape, dtype=dtype or like.dtype, device=like.device)
        self._kept.append(buffer)
        return buffer

    def copy(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self.fill(self.scratch(tensor, dtype), tensor)

    def fill(self, buffer: Tensor, tensor: Tensor) -> Tensor:
        self.note(tensor)
        _check_dense(tensor)
        buffer.copy_(tensor.detach().reshape(buffer.shape))
        return buffer

    def deliver(self, buffer: Tensor, tensor: Tensor) -> None:
        """Has `finish` copy the buffer to the tensor."""
        self.note(tensor)
        _check_dense(tensor)
        self._staged.append((buffer, tensor))

    def finish(self) -> None:
        """Like the library's own writes, these are hidden from autograd."""
        if self._staged:
            with self.finishing(), torch.inference_mode():
                for buffer, tensor in self._staged:
                    tensor.data.copy_(buffer.view(tensor.shape))

    def _free_place(self, tensor: Tensor) -> int | None:
        """Where it would go among the bounds; None if it overlaps an output."""
        start = tensor.data_ptr()
        place = bisect_right(self._bounds, start)
        if place % 2 or bisect_left(self._bounds, start + tensor.nbytes) > place:
            return None
        return place
