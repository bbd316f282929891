"""The backend "kvlane" of torch.distributed: a ProcessGroup over a kvlane.Group."""

# mypy: allow-subclassing-any, allow-untyped-calls

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, Union

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp

from .. import Error
from . import _detours
from ._calls import ANY_RANK, Call, Calls
from ._gradient import RowGradient
from ._job import Job
from ._work import DONE, BackendUsageError, for_pytorch

NAME = "kvlane"
_DEVICES = ("cpu", "cuda")

# PyTorch's own groups take a tensor for a list of one, and a root or an operator for the options.
_Tensors = Union[Tensor, Sequence[Tensor]]

_SUM = ReduceOp(ReduceOp.SUM)
_NO_EXTRAS = SimpleNamespace(supports_coalescing=False, supports_splitting=False)
_NO_TIME, _MOMENT = timedelta(0), timedelta(milliseconds=1)


class ProcessGroup(dist.ProcessGroup):
    """Ranks are the group's. Where PyTorch has renamed a method, both names are here."""

    def __init__(self, options: Any, backend_options: Any = None) -> None:
        rank, size = options.group_rank, options.group_size
        super().__init__(rank, size)
        self._name: str = options.group_id
        self._store = options.store
        self._seconds = _seconds(options.timeout)
        self._calls = Calls(rank, size)

        ranks = list(options.global_ranks_in_group) or None  # The world has no list.
        world = dist.group.WORLD
        title = f"the process group of the ranks {ranks}" if ranks else "the default process group"
        try:
            if ranks and isinstance(world, ProcessGroup):
                self._job: Job = world._job
            else:
                self._job = Job(self._store, rank, size, self._seconds)
                if ranks and ranks != list(range(size)):
                    title += ", as workers from 0"
                ranks = None
            self._runner = self._job.open(self._name, ranks, self._seconds, title)
        except Error as error:
            raise for_pytorch(error, f"can't start {title}: {error}") from None

    def allreduce(self, tensors: _Tensors, opts: Any = None, **others: Any) -> dist.Work:
        tensor, op = _only(tensors), _operator(others.get("op", opts))
        if tensor.is_sparse:
            call = self._calls.sparse_allreduce(tensor, op)
            work = self._issue("all_reduce", call, [tensor], opts, others)
            if work is not DONE:
                work.watch()  # The other ranks need its second step.
            return work
        values = tensor.values_over(self) if isinstance(tensor, RowGradient) else tensor
        return self._issue(
            "all_reduce", self._calls.allreduce([values], op), [tensor], opts, others
        )

    def allreduce_coalesced(self, tensors: Sequence[Tensor], opts: Any = None) -> dist.Work:
        call = self._calls.allreduce(tensors, _operator(opts))
        return self._issue("all_reduce", call, tensors, opts)

    def reduce(
        self, tensors: _Tensors, opts: Any = None, op: Any = None, **others: Any
    ) -> dist.Work:
        tensor = _only(tensors)
        operator = _operator(opts if hasattr(opts, "reduceOp") else op)
        call = self._calls.reduce(tensor, operator, _root(others.get("root", opts)))
        return self._issue("reduce", call, [tensor], opts, others)

    def reduce_scatter(
        self, outputs: _Tensors, inputs: Sequence[Any], opts: Any = None, **others: Any
    ) -> dist.Work:
        output, operator = _only(outputs), _operator(others.get("op", opts))
        call = self._calls.reduce_scatter_list(output, _inner(inputs), operator)
        return self._issue("reduce_scatter", call, [output], opts, others)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> dist.Work:
        call = self._calls.reduce_scatter(outputs, inputs, _operator(opts))
        return self._issue("reduce_scatter", call, outputs, opts)

    def broadcast(self, tensors: _Tensors, opts: Any = None, **others: Any) -> dist.Work:
        tensor = _only(tensors)
        call = self._calls.broadcast(tensor, _root(others.get("root", opts)))
        return self._issue("broadcast", call, [tensor], opts, others)

    def allgather(
        self, outputs: Sequence[Any], inputs: _Tensors, opts: Any = None, **others: Any
    ) -> dist.Work:
        call = self._calls.allgather_lists([_inner(outputs)], [_only(inputs)])
        return self._issue("all_gather", call, _inner(outputs), opts, others)

    def allgather_coalesced(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: Any = None
    ) -> dist.Work:
        """`outputs` has a list for each rank."""
        if any(len(each) != len(inputs) for each in outputs):
            raise BackendUsageError("all_gather_coalesced needs an output for each input and rank")
        call = self._calls.allgather_lists(list(zip(*outputs)), inputs)
        return self._issue("all_gather", call, [each for row in outputs for each in row], opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> dist.Work:
        return self._issue("all_gather", self._calls.allgather(outputs, inputs), outputs, opts)

    def gather(
        self, outputs: Sequence[Any], inputs: _Tensors, opts: Any = None, **others: Any
    ) -> dist.Work:
        call = self._calls.gather(_inner(outputs), _only(inputs), _root(others.get("root", opts)))
        return self._issue("gather", call, _inner(outputs), opts, others)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        call = self._calls.gather_joined(output, input, _root(opts))
        return self._issue("gather", call, [output], opts)

    def scatter(
        self, outputs: _Tensors, inputs: Sequence[Any], opts: Any = None, **others: Any
    ) -> dist.Work:
        output = _only(outputs)
        call = self._calls.scatter(output, _inner(inputs), _root(others.get("root", opts)))
        return self._issue("scatter", call, [output], opts, others)

    def alltoall(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> dist.Work:
        return self._issue("all_to_all", self._calls.alltoall(outputs, inputs), outputs, opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
        **others: Any,
    ) -> dist.Work:
        call = self._calls.alltoall_split(output, input, output_split_sizes, input_split_sizes)
        return self._issue("all_to_all", call, [output], opts, others)

    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = None, **others: Any) -> dist.Work:
        earlier, call = self._runner.promised(), self._runner.after_earlier(self._calls.barrier())
        work = self._issue("barrier", call, [], opts, others)
        if getattr(opts, "asyncOp", True):
            work.earlier = earlier
        else:
            for each in earlier:
                each.await_callbacks()
        return work

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Every time-out names all the ranks that are missing."""
        self.barrier(timeout=None if timeout is None else max(timeout, _MOMENT)).wait()

    def send(self, tensors: _Tensors, dstRank: int, tag: int) -> dist.Work:
        tensor = _only(tensors)
        return self._runner.start("send", self._calls.send(tensor, dstRank, tag), [tensor], dstRank)

    def recv(self, tensors: _Tensors, srcRank: int | None, tag: int) -> dist.Work:
        tensor = _only(tensors)
        call = self._calls.recv(tensor, srcRank, tag)
        return self._runner.start("recv", call, [tensor], ANY_RANK if srcRank is None else srcRank)

    def recv_anysource(self, tensors: _Tensors, tag: int) -> dist.Work:
        return self.recv(tensors, None, tag)

    def set_timeout(self, timeout: timedelta) -> None:
        self._runner.group.timeout = self._seconds = _seconds(timeout)

    def shutdown(self) -> None:
        self._job.close(self._runner)

    def abort(self) -> None:
        self._runner.group.abort("the process group was aborted")
        self.shutdown()

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def get_group_store(self) -> Any:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        """While it makes a group, PyTorch would take a device to mean a backend in C++."""
        is_made = self in dist.distributed_c10d._world.pg_map
        return [torch.device(each) for each in _DEVICES] if is_made else []

    def _get_backend(self, device: torch.device) -> Any:
        """PyTorch asks this of a group for what it can do besides."""
        if device.type not in _DEVICES:
            raise BackendUsageError(f"kvlane takes only CPU and CUDA tensors, not {device}'s")
        return _NO_EXTRAS

    def _issue(
        self, name: str, call: Call, result: Sequence[Tensor], opts: Any, others: Any = None
    ) -> Any:
        timeout = others.get("timeout") if others else getattr(opts, "timeout", None)
        is_async = getattr(opts, "asyncOp", True)
        if timeout is not None and timeout > _NO_TIME:
            work = self._runner.start(name, self._within(timeout, call), result)
            work.limit(timeout.total_seconds())
            if not is_async:
                work.wait()
            return work
        if is_async:
            return self._runner.start(name, call, result)
        self._runner.run(name, call)
        return DONE

    def _within(self, timeout: timedelta, call: Call) -> Call:
        """The group's limit yields to a call's longer one."""
        group = self._runner.group
        group.timeout = group.timeout and max(group.timeout, timeout.total_seconds())
        try:
            yield from call
        finally:
            if not group.closed:
                group.timeout = self._seconds


def _seconds(timeout: timedelta) -> float | None:
    return timeout.total_seconds() if timeout > _NO_TIME else None


def _only(tensors: _Tensors) -> Tensor:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise BackendUsageError(f"a collective takes one tensor of each rank, not {len(tensors)}")
    return tensors[0]


def _inner(tensors: Sequence[Any]) -> Sequence[Tensor]:
    """A list of tensors may come inside another."""
    return tensors[0] if len(tensors) == 1 and not isinstance(tensors[0], Tensor) else tensors


def _operator(opts: Any) -> ReduceOp:
    op = getattr(opts, "reduceOp", opts)
    return op if type(op) is ReduceOp else _SUM if op is None else ReduceOp(op)


def _root(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts) or 0)


def register() -> None:
    """Importing kvlane.torch calls this, and so does PyTorch, by the package's entry point."""
    if NAME.upper() not in dist.Backend._plugins:
        dist.Backend.register_backend(NAME, ProcessGroup, extended_api=True, devices=[*_DEVICES])
        _detours.install(ProcessGroup)
