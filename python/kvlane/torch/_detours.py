"""Ways round the places where PyTorch counts on a backend in C++.

For any other backend's group, each call does what it did before.
"""

# mypy: allow-untyped-calls

from __future__ import annotations

import functools
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_libraries: list[Any] = []  # A kernel is registered for as long as its library lives.


@functools.cache
def install(ours: type) -> None:
    _keep_work_for_reducer()
    if torch.__version__ < "2.16":
        _reach_monitored_barrier(ours)
        for key in "CPU", "CUDA":
            _reach_all_gather_out(ours, key)


def _keep_work_for_reducer() -> None:
    """Under `join`, DDP hands a Work to its reducer, which would keep only the C++ half alive."""
    reducer: Any = torch._C._distributed_c10d.Reducer
    original = reducer._set_forward_pass_work_handle
    kept: weakref.WeakKeyDictionary[Any, dist.Work] = weakref.WeakKeyDictionary()

    def set_work(self: Any, work: dist.Work, divides_by_initial_size: bool) -> None:
        original(self, work, divides_by_initial_size)
        kept[self] = work

    reducer._set_forward_pass_work_handle = set_work


def _reach_monitored_barrier(ours: type) -> None:
    """The function refuses every backend but Gloo by name."""
    original = dist.monitored_barrier

    @functools.wraps(original)
    def monitored_barrier(
        group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
    ) -> None:
        chosen: Any = dist.group.WORLD if group is None else group
        if not isinstance(chosen, ours):
            original(group, timeout, wait_all_ranks)
            return
        limit = timedelta(seconds=timeout) if isinstance(timeout, float) else timeout
        chosen.monitored_barrier(limit)  # type: ignore[attr-defined]

    dist.monitored_barrier = dist.distributed_c10d.monitored_barrier = monitored_barrier


def _reach_all_gather_out(ours: type, key: str) -> None:
    """torch.compile makes this functional collective, whose kernel looks for a backend in C++."""
    if not hasattr(torch.library, "get_kernel"):
        return
    c10d = torch._C._distributed_c10d
    original = torch.library.get_kernel("_c10d_functional::all_gather_into_tensor_out", key)

    def all_gather(keys: Any, tensor: Tensor, size: int, name: Any, *, out: Tensor) -> Any:
        group: Any = c10d._resolve_process_group(name) if isinstance(name, str) else name
        if not isinstance(group, ours):
            return original.call_boxed(keys, tensor, size, name, out=out)
        c10d._register_work(out, group.all_gather_single(out, tensor))  # type: ignore[attr-defined]
        return out

    _libraries.append(torch.library.Library("_c10d_functional", "IMPL"))
    _libraries[-1].impl("all_gather_into_tensor_out", all_gather, key, with_keyset=True)
