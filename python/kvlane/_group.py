"""Groups and their collectives."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Optional

from . import _core
from ._arrays import Array, DType, dtype_name
from ._errors import UsageError, choose, describe
from ._future import Future, Received

if TYPE_CHECKING:
    from ._node import Node

#: The last three are bitwise, and for integers.
Reduction = Literal["sum", "mean", "min", "max", "product", "and", "or", "xor"]
#: An array for each member, or None for nothing.
Blocks = Sequence[Optional[Array]]

_BYTES = _core.DTYPES["uint8"]
_ANY_MEMBER = -1
_LONGEST_TIMEOUT = 1e9  # seconds; a longer one is no limit
# Elements that the library lacks, but that some reductions can treat as others.
_STAND_INS = {
    "bool": ("uint8", ("min", "max", "product", "and", "or", "xor")),
    "complex64": ("float32", ("sum", "mean")),
    "complex128": ("float64", ("sum", "mean")),
}


class GroupOp(NamedTuple):
    """One operation of a batch, for `Group.submit`. The fields are the arguments of Group's calls.

    A broadcast's array is `dst`. An alltoall has its sends in `src` and its receives in `dst`.
    """

    kind: Literal[
        "allreduce",
        "reduce_scatter",
        "allgather",
        "broadcast",
        "alltoall",
        "barrier",
        "send",
        "recv",
    ]
    src: Array | None = None
    dst: Array | None = None
    reduce: Reduction = "sum"
    dtype: DType | None = None
    #: A broadcast's root, a send's receiver or a recv's sender. None is 0 for a root.
    peer: int | None = None
    tag: int = 0


class Group:
    """Workers that exchange arrays directly, with no key and no server, from `Node.group`.

    Members make the collective calls in one order, and each call waits until all have made it. If
    they disagree, all raise UsageError and the group goes on. Every rank here is a place in
    `ranks`. Operations that are in flight together have no order, so none may write an array that
    another uses.

    A member that dies, aborts or times out fails the group for good, and its calls then raise
    GroupError. So does Ctrl-C in a blocking call, or an exception that ends a `with` block.
    """

    def __init__(
        self, node: Node, name: str, ranks: Iterable[int] | None, timeout: float | None
    ) -> None:
        self.node = node
        self.name = name
        #: The members' ranks among the job's workers.
        self.ranks = tuple(range(node.num_workers) if ranks is None else map(operator.index, ranks))
        timeout_ms = _milliseconds(timeout)  # The others must not meet a group that was refused.
        self._handle = node._handle.group(name, self.ranks)
        self._handle.set_timeout(timeout_ms)
        self._timeout = timeout
        #: This worker's place in `ranks`.
        self.rank = self.ranks.index(node.rank)
        self.size = len(self.ranks)

    def __repr__(self) -> str:
        state = ", closed" if self.closed else ""
        return f"<kvlane.Group {self.name!r} rank {self.rank} of {self.size}{state}>"

    def __enter__(self) -> Group:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is not None and not (isinstance(error, SystemExit) and error.code in (None, 0)):
            self.abort(describe(error))
        self.close()

    @property
    def closed(self) -> bool:
        """Also true once the node is closed."""
        return not self._handle.usable()

    @property
    def timeout(self) -> float | None:
        """An operation that is pending for this many seconds fails the group. None is no limit."""
        return self._timeout

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        self._handle.set_timeout(_milliseconds(seconds))
        self._timeout = seconds

    def transport(self, member: int) -> str | None:
        """What links this member to another: "rdma", "shm" or "tcp". None if nothing does yet."""
        return self._handle.transport(member)

    def allreduce(
        self,
        src: Array,
        dst: Array | None = None,
        *,
        reduce: Reduction = "sum",
        dtype: DType | None = None,
    ) -> None:
        """Reduces the members' `src` in rank order, into `dst` or else over `src`.

        The array gives the element type. `dtype="bfloat16"` says that uint16 holds such bits.
        """
        self._run("allreduce", src, dst, reduce, dtype)

    def reduce_scatter(
        self, src: Array, dst: Array, *, reduce: Reduction = "sum", dtype: DType | None = None
    ) -> None:
        """`src` has a block for each member, and `dst` gets the reduction of this member's blocks.

        `dst` may be this member's block of `src`.
        """
        self._run("reduce_scatter", src, dst, reduce, dtype)

    def allgather(self, src: Array, dst: Array) -> None:
        """`dst` gets each member's `src`, in rank order. `src` may be its own block of `dst`."""
        self._run("allgather", src, dst)

    def broadcast(self, array: Array, root: int = 0) -> None:
        """The root's array becomes everyone's."""
        self._run("broadcast", None, array, "sum", None, root)

    def alltoall(self, sends: Blocks, receives: Blocks) -> None:
        """Member i's `sends[j]` goes to member j's `receives[i]`, which must have as many bytes.

        Sizes may differ between pairs, and with None for nothing this is a gather or a scatter.
        """
        self._run("alltoall", sends, receives)

    def barrier(self) -> None:
        """Waits until every member has called it, but not for the group's other operations."""
        self._run("barrier")

    def send(self, src: Array, to: int, *, tag: int = 0) -> None:
        """Returns when `src` can be used again, which may need the `recv` to have been started.

        Those of one sender, receiver and tag pair up in order, and have no order with collectives.
        """
        self._run("send", src, None, "sum", None, to, tag)

    def recv(self, dst: Array, source: int | None = None, *, tag: int = 0) -> Received:
        """Receives a message into the start of `dst`, from `source` or else from any member.

        One that doesn't fit raises UsageError, and stays for the next call.
        """
        return Received(*self._run("recv", None, dst, "sum", None, source, tag))

    def start_allreduce(
        self,
        src: Array,
        dst: Array | None = None,
        *,
        reduce: Reduction = "sum",
        dtype: DType | None = None,
    ) -> Future:
        """Like `allreduce`, without waiting."""
        return self.submit([GroupOp("allreduce", src, dst, reduce, dtype)])

    def start_reduce_scatter(
        self, src: Array, dst: Array, *, reduce: Reduction = "sum", dtype: DType | None = None
    ) -> Future:
        """Like `reduce_scatter`, without waiting."""
        return self.submit([GroupOp("reduce_scatter", src, dst, reduce, dtype)])

    def start_allgather(self, src: Array, dst: Array) -> Future:
        """Like `allgather`, without waiting."""
        return self.submit([GroupOp("allgather", src, dst)])

    def start_broadcast(self, array: Array, root: int = 0) -> Future:
        """Like `broadcast`, without waiting."""
        return self.submit([GroupOp("broadcast", dst=array, peer=root)])

    def start_alltoall(self, sends: Blocks, receives: Blocks) -> Future:
        """Like `alltoall`, without waiting."""
        return self.submit([GroupOp("alltoall", sends, receives)])

    def start_barrier(self) -> Future:
        """Like `barrier`, without waiting."""
        return self.submit([GroupOp("barrier")])

    def start_send(self, src: Array, to: int, *, tag: int = 0) -> Future:
        """Like `send`, without waiting."""
        return self.submit([GroupOp("send", src, peer=to, tag=tag)])

    def start_recv(self, dst: Array, source: int | None = None, *, tag: int = 0) -> Future:
        """Like `recv`, without waiting. The future's `received` says what came."""
        return self.submit([GroupOp("recv", dst=dst, peer=source, tag=tag)])

    def submit(self, ops: Iterable[GroupOp]) -> Future:
        """Starts a batch, whose small operations share writes. If any is invalid, none starts."""
        views: list[_core.View] = []
        encoded = [self._encode(views, *op) for op in ops]
        return Future(self._handle.start(views, *encoded), self.node._callbacks)

    def abort(self, reason: str = "") -> None:
        """Fails the group, but not the job; the other members' errors carry the reason."""
        self._handle.abort(reason)

    def close(self) -> None:
        """Waits for this member's pending operations, and leaves. So does dropping the group.

        The others' calls that need this member then raise GroupError. Closing again does nothing.
        """
        self._handle.close()

    def _run(self, *op: Any) -> Any:
        views: list[_core.View] = []
        return self._handle.run(self._encode(views, *op))

    def _encode(self, views: list[_core.View], word: str, *fields: Any) -> _core.GroupOp:
        """The op for the extension. `views` gets what keeps its arrays in place."""
        kind = choose("an op's kind", word, _core.GROUP_OPS)
        srcs: list[_core.View] = []
        dsts: list[_core.View] = []
        try:
            op = self._read(srcs, dsts, kind, word, *fields)
            views += (own := srcs + dsts)
            for view in own:
                if view.on_device:
                    return (*op, _on_device(srcs), _on_device(dsts), _stream_of(own))
        except UsageError as error:
            raise UsageError(f'{word} of group "{self.name}": {error}') from None
        return op

    def _read(
        self,
        srcs: list[_core.View],
        dsts: list[_core.View],
        kind: int,
        word: str,
        src: Array = None,
        dst: Array = None,
        reduce: str = "sum",
        dtype: DType = None,
        peer: int | None = None,
        tag: int = 0,
    ) -> _core.GroupOp:
        if word in ("allreduce", "reduce_scatter"):
            in_place = dst is None and word == "allreduce"
            sent = _view(srcs, src, "src", in_place)
            dsts.append(got := sent if in_place else _core.View(dst, "dst", True))
            _check_blocks(sent, "src", got, "dst", 1 if word == "allreduce" else self.size)
            how = choose("reduce", reduce, _core.REDUCTIONS)
            element = _reduced_as(sent.element, reduce, dtype)
            return (kind, sent.address, got.address, got.nbytes, element, how, 0, 0)
        if word == "allgather":
            sent, got = _view(srcs, src, "src", False), _view(dsts, dst, "dst", True)
            _check_blocks(got, "dst", sent, "src", self.size)
            return (kind, sent.address, got.address, sent.nbytes, _moved_as(sent), 0, 0, 0)
        if word == "alltoall":
            sends = self._blocks(srcs, src, "sends", False)
            return (kind, sends, self._blocks(dsts, dst, "receives", True), 0, 0, 0, 0, 0)
        if word == "send":
            _check_absent(dst, "dst")
            sent = _view(srcs, src, "src", False)
            return (kind, sent.address, 0, sent.nbytes, 0, 0, self._member(peer), tag)
        _check_absent(src, "src")
        if word == "recv":
            got = _view(dsts, dst, "dst", True)
            source = _ANY_MEMBER if peer is None else self._member(peer)
            return (kind, 0, got.address, got.nbytes, 0, 0, source, tag)
        if word == "broadcast":
            root = self._member(peer or 0)
            got = _view(dsts, dst, "the array", root != self.rank)
            return (kind, 0, got.address, got.nbytes, _moved_as(got), 0, root, 0)
        _check_absent(dst, "dst")
        return (kind, 0, 0, 0, 0, 0, 0, 0)

    def _member(self, rank: int | None) -> int:
        if rank is None or not 0 <= rank < self.size:
            raise UsageError(f"the member is {rank}, but must be 0 to {self.size - 1}")
        return rank

    def _blocks(
        self, views: list[_core.View], arrays: Blocks, what: str, writable: bool
    ) -> list[tuple[int, int]]:
        if len(arrays) != self.size:
            raise UsageError(f"{what} has {len(arrays)} arrays, but must have {self.size}")
        blocks = [(0, 0)] * self.size
        for member, array in enumerate(arrays):
            if array is not None:
                view = _view(views, array, f"{what}[{member}]", writable)
                blocks[member] = view.address, view.nbytes
        return blocks


def _milliseconds(timeout: float | None) -> int:
    if timeout is None or timeout > _LONGEST_TIMEOUT:
        return -1
    if not timeout > 0:
        raise UsageError(f"timeout is {timeout}, but must be above 0 seconds, or None")
    return math.ceil(timeout * 1000)


def _view(views: list[_core.View], array: Array, what: str, writable: bool) -> _core.View:
    views.append(view := _core.View(array, what, writable))
    return view


def _on_device(views: list[_core.View]) -> bool:
    places = {view.on_device for view in views if view.nbytes}
    if len(places) > 1:
        raise UsageError(
            "the sends must be all on a GPU or all on the host, and so must the receives"
        )
    return True in places


def _stream_of(views: list[_core.View]) -> int:
    streams = {view.stream for view in views} - {0}
    if len(streams) > 1:
        raise UsageError("the arrays name different CUDA streams, and an op follows one")
    return max(streams, default=0)


def _check_absent(array: Array, what: str) -> None:
    if array is not None:
        raise UsageError(f"{what} must be None")


def _check_blocks(whole: _core.View, name: str, block: _core.View, other: str, count: int) -> None:
    if whole.element != block.element:
        raise UsageError(f"{name} has elements of {whole.element}, but {other} of {block.element}")
    if whole.nbytes != count * block.nbytes:
        times = "" if count == 1 else f" for each of {count} members"
        raise UsageError(f"{name} has {whole.size} elements, but {other} has {block.size}{times}")


def _moved_as(view: _core.View) -> int:
    """The true type where the library has it, so that members who disagree on it are told."""
    return _core.DTYPES.get(view.element, _BYTES)


def _reduced_as(element: str, reduce: str, dtype: DType) -> int:
    if dtype is not None:
        name = dtype_name(dtype)
        if name != element and (name, element) != ("bfloat16", "uint16"):
            raise UsageError(f"src has elements of {element}, but dtype is {name}")
        return _core.DTYPES[name]
    if element in _core.DTYPES:
        return _core.DTYPES[element]
    if element not in _STAND_INS:
        hint = '; if it holds the bits of bfloat16, pass dtype="bfloat16"' * (element == "uint16")
        raise UsageError(f"kvlane reduces {', '.join(_core.DTYPES)}, but src is {element}{hint}")
    name, reductions = _STAND_INS[element]
    if reduce not in reductions:
        raise UsageError(f"reduce is {reduce!r}, but {element} has only: {', '.join(reductions)}")
    return _core.DTYPES[name]
