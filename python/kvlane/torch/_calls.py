"""Each of torch.distributed's calls as ops on a group.

A call is a generator. It yields a batch of ops, and goes on when they are complete, so the same
code serves a blocking call and a Work. Its frame keeps the tensors alive.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .. import UsageError, _core
from ._buffers import Buffers

# kind, src, dst, bytes, dtype, reduce, peer, tag
Op = tuple[int, Any, Any, int, int, int, int, int]
Call = Generator[Sequence[tuple[Any, ...]], None, None]

ANY_RANK = -1
# PyTorch's tags are below this, and those of sparse all-reduces start here.
_OWN_TAGS = 2**31
# From this size on, all_gather receives straight into a list's tensors.
_DIRECT_BYTES = 256 * 1024

_ALLREDUCE, _REDUCE_SCATTER, _ALLGATHER, _BROADCAST, _ALLTOALL, _BARRIER, _SEND, _RECV = (
    _core.GROUP_OPS[kind]
    for kind in (
        *("allreduce", "reduce_scatter", "allgather", "broadcast"),
        *("alltoall", "barrier", "send", "recv"),
    )
)

_BYTE = _core.DTYPES["uint8"]
_ELEMENTS: dict[torch.dtype, int] = {
    **{getattr(torch, name): code for name, code in _core.DTYPES.items()},
    torch.bool: _BYTE,
    torch.complex32: _core.DTYPES["float16"],
    torch.complex64: _core.DTYPES["float32"],
    torch.complex128: _core.DTYPES["float64"],
}
# Types with no kernels are reduced in one that holds all their values.
_WIDER: dict[str, torch.dtype] = {
    "torch.int16": torch.int32,
    "torch.uint16": torch.int32,
    "torch.uint32": torch.int64,
    "torch.float8_e4m3fn": torch.float32,
    "torch.float8_e4m3fnuz": torch.float32,
    "torch.float8_e5m2": torch.float32,
    "torch.float8_e5m2fnuz": torch.float32,
}
# Each ReduceOp's operator on numbers, and on booleans.
_OPERATORS = {
    "SUM": ("sum", "max"),
    "AVG": ("mean", None),
    "PREMUL_SUM": ("sum", None),
    "PRODUCT": ("product", "min"),
    "MIN": ("min", "min"),
    "MAX": ("max", "max"),
    "BAND": ("and", "and"),
    "BOR": ("or", "or"),
    "BXOR": ("xor", "xor"),
}


_DTYPES = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str)
_PURPOSES = (
    "reduce to rank {root}",
    "gather to rank {root}",
    "scatter from rank {root}",
    "all_gather",
    "all_to_all",
)
_REDUCE, _GATHER, _SCATTER, _GATHER_ALL, _EXCHANGE = range(1, len(_PURPOSES) + 1)


def _tag(purpose: int, dtype: torch.dtype, root: int = 0) -> int:
    """For a call that is made of another collective, so that the ranks compare all of it."""
    return (root << 8 | _DTYPES.index(dtype)) << 4 | purpose


def explain_tags(disagreement: str) -> str:
    """Puts the calls that they stand for into the library's message."""

    def explain(match: re.Match[str]) -> str:
        tag = int(match[1])
        purpose = _PURPOSES[(tag & 15) - 1].format(root=tag >> 12)
        return f" for {purpose} of {_DTYPES[tag >> 4 & 255]}"

    return re.sub(r" with tag (\d+)", explain, disagreement)


class _Reduction(NamedTuple):
    """How the library applies one ReduceOp to one dtype."""

    dtype: torch.dtype  # of the buffers
    element: int
    operator: int
    scales: bool

    def op(self, kind: int, src: Tensor, dst: Tensor, tag: int = 0) -> Op:
        return kind, src.data_ptr(), dst.data_ptr(), dst.nbytes, self.element, self.operator, 0, tag

    def input(self, buffers: Buffers, tensor: Tensor, op: ReduceOp, shared: int = -1) -> Tensor:
        if not self.scales:
            return buffers.input(tensor, self.dtype, shared)
        return buffers.copy(tensor, self.dtype).mul_(float(op.__getstate__()[1]))


_reductions: dict[tuple[torch.dtype, int], _Reduction] = {}


def _reduction(dtype: torch.dtype, op: ReduceOp) -> _Reduction:
    key = dtype, int(op.op)
    if key not in _reductions:
        name, wide = op.op.name, _WIDER.get(str(dtype), dtype)
        operator = _OPERATORS.get(name, (None, None))[dtype == torch.bool]
        is_inexact = dtype.is_floating_point or dtype.is_complex
        if (
            operator is None
            or wide not in _ELEMENTS
            or (dtype.is_complex and operator not in ("sum", "mean"))
            or (is_inexact and operator in ("and", "or", "xor"))
            or (name == "PREMUL_SUM" and not is_inexact)
        ):
            raise UsageError(f"Cannot use ReduceOp.{name} with {dtype}")
        _reductions[key] = _Reduction(
            wide, _ELEMENTS[wide], _core.REDUCTIONS[operator], name == "PREMUL_SUM"
        )
    return _reductions[key]


def _move(kind: int, src: Tensor, dst: Tensor, peer: int = 0, tag: int = 0) -> Op:
    element = _ELEMENTS.get(src.dtype, _BYTE)
    return kind, src.data_ptr(), dst.data_ptr(), src.nbytes, element, 0, peer, tag


def _span(tensor: Tensor | None) -> tuple[int, int]:
    return (0, 0) if tensor is None else (tensor.data_ptr(), tensor.nbytes)


def _check_blocks(whole: Tensor, part: Tensor, count: int, names: tuple[str, str]) -> None:
    if whole.dtype != part.dtype or whole.numel() != count * part.numel():
        raise UsageError(
            f"the {names[0]} has {whole.numel()} elements of {whole.dtype}, but needs {count} x "
            f"the {names[1]}'s {part.numel()} of {part.dtype}"
        )


def _check_tag(tag: int) -> None:
    if not 0 <= tag < _OWN_TAGS:
        raise UsageError(f"the tag is {tag}, but must be from 0 to {_OWN_TAGS - 1}")


class Calls:
    """The calls of one rank of a group."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._sparse_calls = 0

    def allreduce(self, tensors: Sequence[Tensor], op: ReduceOp) -> Call:
        buffers, ops = Buffers(), []
        for tensor in tensors:
            reduction = _reduction(tensor.dtype, op)
            dst = buffers.output(tensor, reduction.dtype, keep=True)
            src = reduction.input(buffers, dst, op) if reduction.scales else dst
            ops.append(reduction.op(_ALLREDUCE, src, dst))
        yield buffers.placed(ops)
        buffers.finish()

    def sparse_allreduce(self, tensor: Tensor, op: ReduceOp) -> Call:
        """The entries go by sends, since other collectives may be issued before their turn."""
        buffers = Buffers()
        buffers.note(tensor)
        if op.op not in (ReduceOp.SUM, ReduceOp.AVG):
            raise UsageError(f"Cannot use ReduceOp.{op.op.name} with a sparse tensor")
        tag = _OWN_TAGS + self._sparse_calls % _OWN_TAGS
        self._sparse_calls += 1
        mine = tensor.detach().cpu().coalesce()  # The CPU adds in a fixed order.
        form = f"{list(mine.shape)} of {mine.dtype} with {mine.sparse_dim()} sparse dimensions"
        header = torch.tensor([mine._nnz(), zlib.crc32(form.encode())], device="cpu")
        headers = header.new_empty(self._size, 2)
        own = mine.indices().contiguous(), mine.values().contiguous()
        yield [_move(_ALLGATHER, header, headers)]

        parts, ops = [], []
        for rank, (count, digest) in enumerate(headers.tolist()):
            if digest != header[1]:
                raise UsageError(f"the sparse tensor is {form} here, but not on rank {rank}")
            if rank == self._rank:
                parts.append(own)
                continue
            indices = own[0].new_empty(mine.sparse_dim(), count)
            parts.append((indices, own[1].new_empty(count, *own[1].shape[1:])))
            ops += [_move(_SEND, each, each, rank, tag) for each in own]
            ops += [_move(_RECV, each, each, rank, tag) for each in parts[-1]]
        yield ops

        indices, values = (torch.cat(each, dim) for each, dim in zip(zip(*parts), (1, 0)))
        total = torch.sparse_coo_tensor(
            indices, values, mine.shape, device="cpu", check_invariants=True
        ).coalesce()
        is_inference = tensor.is_inference()
        with buffers.finishing(allocates=True), torch.inference_mode(is_inference), torch.no_grad():
            total = total.div_(self._size) if op.op == ReduceOp.AVG else total
            tensor.copy_(total.to(tensor.device))

    def reduce(self, tensor: Tensor, op: ReduceOp, root: int) -> Call:
        self._check_rank(root, "root")
        buffers, reduction = Buffers(), _reduction(tensor.dtype, op)
        room = buffers.output if root == self._rank else buffers.scratch
        dst = room(tensor, reduction.dtype)
        src = reduction.input(buffers, tensor, op, dst.data_ptr())
        yield buffers.placed(
            [reduction.op(_ALLREDUCE, src, dst, _tag(_REDUCE, tensor.dtype, root))]
        )
        buffers.finish()

    def reduce_scatter(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], op: ReduceOp
    ) -> Call:
        self._check_count(outputs, len(inputs), "outputs")
        buffers, ops = Buffers(), []
        reductions = [_reduction(each.dtype, op) for each in outputs]
        dsts = [buffers.output(each, how.dtype) for each, how in zip(outputs, reductions)]
        for output, tensor, reduction, dst in zip(outputs, inputs, reductions, dsts):
            _check_blocks(tensor, output, self._size, ("input", "output"))
            src = reduction.input(buffers, tensor, op, dst.data_ptr() - self._rank * dst.nbytes)
            ops.append(reduction.op(_REDUCE_SCATTER, src, dst))
        yield buffers.placed(ops)
        buffers.finish()

    def reduce_scatter_list(self, output: Tensor, inputs: Sequence[Tensor], op: ReduceOp) -> Call:
        self._check_count(inputs, self._size, "inputs")
        _check_blocks(output, inputs[self._rank], 1, ("output", "input"))
        buffers = Buffers()
        if all(each.numel() == output.numel() for each in inputs):
            joined = buffers.scratch(output, blocks=self._size)
            for block, tensor in zip(joined, inputs):
                buffers.fill(block, tensor)
            yield from self.reduce_scatter([output], [joined], op)
            return
        reduction, ops = _reduction(output.dtype, op), []
        own = buffers.output(output, reduction.dtype)
        for rank, tensor in enumerate(inputs):
            dst = own if rank == self._rank else buffers.scratch(tensor, reduction.dtype)
            ops.append(reduction.op(_ALLREDUCE, reduction.input(buffers, tensor, op), dst))
        yield buffers.placed(ops)
        buffers.finish()

    def broadcast(self, tensor: Tensor, root: int) -> Call:
        self._check_rank(root, "root")
        buffers = Buffers()
        buffer = buffers.input(tensor) if root == self._rank else buffers.output(tensor)
        yield buffers.placed([_move(_BROADCAST, buffer, buffer, root)])
        buffers.finish()

    def allgather(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Call:
        self._check_count(outputs, len(inputs), "outputs")
        buffers, ops = Buffers(), []
        for tensor, dst in zip(inputs, [buffers.output(each) for each in outputs]):
            _check_blocks(dst, tensor, self._size, ("output", "input"))
            src = buffers.input(tensor, shared=dst.data_ptr() + self._rank * tensor.nbytes)
            ops.append(_move(_ALLGATHER, src, dst))
        yield buffers.placed(ops)
        buffers.finish()

    def allgather_lists(self, lists: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor]) -> Call:
        """For each input, a list with an output for each rank. Their sizes may differ."""
        self._check_count(lists, len(inputs), "lists of outputs")
        buffers, ops = Buffers(), []
        rooms: list[Any] = []
        for outputs, tensor in zip(lists, inputs):
            self._check_count(outputs, self._size, "outputs")
            _check_blocks(outputs[self._rank], tensor, 1, ("output", "input"))
            is_even = all(each.numel() == tensor.numel() for each in outputs)
            if is_even and tensor.numel() * tensor.itemsize < _DIRECT_BYTES:
                rooms.append(buffers.scratch(tensor, blocks=self._size))
                for block, output in zip(rooms[-1], outputs):
                    buffers.deliver(block, output)
            else:
                rooms.append([_span(buffers.output(each)) for each in outputs])
        for room, tensor in zip(rooms, inputs):
            src = buffers.input(tensor)
            if isinstance(room, Tensor):
                ops.append(_move(_ALLGATHER, src, room))
            else:
                tag = _tag(_GATHER_ALL, tensor.dtype)
                ops.append((_ALLTOALL, [_span(src)] * self._size, room, 0, 0, 0, 0, tag))
        yield buffers.placed(ops)
        buffers.finish()

    def gather(self, outputs: Sequence[Tensor], tensor: Tensor, root: int) -> Call:
        rooms, tag = self._on_root(outputs, root, "outputs"), _tag(_GATHER, tensor.dtype, root)
        yield from self._exchange(rooms, self._for(root, tensor), tag)

    def gather_joined(self, output: Tensor, tensor: Tensor, root: int) -> Call:
        buffers, blocks = Buffers(), []
        if root == self._rank:
            _check_blocks(output, tensor, self._size, ("output", "input"))
            blocks = list(buffers.output(output).view(self._size, tensor.numel()))
        yield from self.gather(blocks, tensor, root)
        buffers.finish()

    def scatter(self, tensor: Tensor, inputs: Sequence[Tensor], root: int) -> Call:
        parts, tag = self._on_root(inputs, root, "inputs"), _tag(_SCATTER, tensor.dtype, root)
        yield from self._exchange(self._for(root, tensor), parts, tag)

    def alltoall(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Call:
        self._check_count(outputs, self._size, "outputs")
        self._check_count(inputs, self._size, "inputs")
        yield from self._exchange(outputs, inputs, _tag(_EXCHANGE, inputs[0].dtype))

    def _exchange(
        self, outputs: Sequence[Tensor | None], inputs: Sequence[Tensor | None], tag: int
    ) -> Call:
        buffers = Buffers()
        rooms = [_span(each if each is None else buffers.output(each)) for each in outputs]
        parts = [_span(each if each is None else buffers.input(each)) for each in inputs]
        yield buffers.placed([(_ALLTOALL, parts, rooms, 0, 0, 0, 0, tag)])
        buffers.finish()

    def alltoall_split(
        self, output: Tensor, tensor: Tensor, output_rows: Sequence[int], input_rows: Sequence[int]
    ) -> Call:
        buffers = Buffers()
        rooms = self._split(buffers.output(output), output_rows, "output")
        parts = self._split(buffers.input(tensor), input_rows, "input")
        yield buffers.placed([(_ALLTOALL, parts, rooms, 0, 0, 0, 0, _tag(_EXCHANGE, tensor.dtype))])
        buffers.finish()

    def barrier(self) -> Call:
        yield [(_BARRIER, 0, 0, 0, 0, 0, 0, 0)]

    def send(self, tensor: Tensor, rank: int, tag: int) -> Call:
        self._check_rank(rank, "destination")
        _check_tag(tag)
        buffers = Buffers()
        src = buffers.input(tensor)
        yield buffers.placed([_move(_SEND | _core.UNTIMED, src, src, rank, tag)])

    def recv(self, tensor: Tensor, rank: int | None, tag: int) -> Call:
        """A shorter message leaves the rest of the tensor as it is."""
        if rank is not None:
            self._check_rank(rank, "source")
        _check_tag(tag)
        buffers = Buffers()
        dst = buffers.output(tensor, keep=True)
        source = ANY_RANK if rank is None else rank
        yield buffers.placed([_move(_RECV | _core.UNTIMED, dst, dst, source, tag)])
        buffers.finish()

    def _split(self, tensor: Tensor, rows: Sequence[int], what: str) -> list[tuple[int, int]]:
        total = len(tensor) if tensor.dim() else 1
        rows = rows if len(rows) else [total // self._size] * self._size
        if len(rows) != self._size or min(rows) < 0 or sum(rows) != total:
            raise UsageError(
                f"the {what}'s {total} rows can't be split among {self._size} ranks as {list(rows)}"
            )
        spans, address = [], tensor.data_ptr()
        for count in rows:
            spans.append((address, int(count) * tensor.nbytes // max(total, 1)))
            address += spans[-1][1]
        return spans

    def _for(self, root: int, tensor: Tensor) -> list[Tensor | None]:
        return [tensor if rank == root else None for rank in range(self._size)]

    def _on_root(self, tensors: Sequence[Tensor], root: int, what: str) -> Sequence[Tensor | None]:
        self._check_rank(root, "root")
        self._check_count(tensors, self._size if root == self._rank else 0, what)
        return tensors or [None] * self._size

    def _check_rank(self, rank: int, what: str) -> None:
        if not 0 <= rank < self._size:
            raise UsageError(f"the {what} is rank {rank}, but the group has {self._size} ranks")

    @staticmethod
    def _check_count(items: Sequence[object], count: int, what: str) -> None:
        if len(items) != count:
            raise UsageError(f"there are {len(items)} {what}, but there must be {count}")
