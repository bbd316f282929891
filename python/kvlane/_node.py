"""A node: this process's part in a job."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from . import _core
from ._arrays import Array, DType, Shape, as_shape, dtype_name, numpy_dtype
from ._errors import (
    CheckpointError,
    Error,
    NoCheckpointError,
    UsageError,
    checkpoint_errors,
    choose,
    describe,
)
from ._future import CallbackThread, Future
from ._group import Group
from ._keys import Key, Op, Table, encode
from ._objects import ObjectCalls
from ._process_group import job_options
from ._waiting import interruptible

if TYPE_CHECKING:
    from numpy.typing import NDArray

_Role = Literal["worker", "server", "scheduler"]


class LinkCounters(NamedTuple):
    """This node's end of a worker's link to a lane or another worker, since the job started."""

    #: Of the far end.
    role: _Role
    rank: int
    #: Within the server; -1 on a link to another worker, which groups use.
    lane: int
    transport: str
    #: Finished ones, with the values and rows that they moved.
    requests: int
    bytes_sent: int
    bytes_received: int
    #: Times that this end had to queue for room at the other.
    credit_stalls: int
    #: At a server: rounds to which this worker came last, and how long others waited for it.
    rounds_last: int
    waited_ns: int


class Node(ObjectCalls):
    """Joins a job, and returns when every node has joined.

    The keywords are those of docs/options.md, such as `Node(workers=4, scheduler="host:9091")`, and
    override the environment; None leaves one unset. Where they describe no job, it is the ranks of
    PyTorch's default process group, or with no group this process alone. Any thread may make any
    call; a forked child must open a node of its own.

    A `with` block closes the node, and fails the job if an exception ends it. A node that is still
    open when the interpreter exits does the same.

    Ctrl-C in a blocking call fails the job, since the others can't be told to forget that call.
    """

    def __init__(self, **options: str | float | bool | os.PathLike[str] | None) -> None:
        given = {name: value for name, value in options.items() if value is not None}
        with job_options(given) as complete:
            settings = [_setting(*each) for each in complete.items()]
            # An open that was given up goes on; if it succeeds, dropping the handle aborts the job.
            handle = interruptible(partial(_core.Node, *settings))
        self._adopt(handle, given)

    def _adopt(self, handle: _core.Node, given: Mapping[str, object]) -> None:
        self._handle = handle
        self._options = given
        self._callbacks = CallbackThread(self._handle)
        self._interrupted = {}
        self._closing = threading.RLock()
        self._earlier_error = _uncaught_error()
        self._fails_the_exit = True  # if it is still open then, and its job has failed
        role, rank, workers, servers = self._handle.identity()
        self.role: _Role = role
        #: Counts from 0 within the role.
        self.rank: int = rank
        #: Observers count as workers.
        self.num_workers: int = workers
        self.num_servers: int = servers
        _open_nodes[id(self)] = lambda: self

    def __del__(self) -> None:
        if not sys.is_finalizing() and id(self) in _open_nodes:
            self.close()
            warnings.warn("a store's client was never closed", ResourceWarning, stacklevel=2)

    def __repr__(self) -> str:
        return f"<kvlane.Node {self.role} {self.rank}{', closed' if self.closed else ''}>"

    def __enter__(self) -> Node:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None or (isinstance(error, SystemExit) and error.code in (None, 0)):
            self.close()
            return
        self.abort(describe(error))
        with contextlib.suppress(Error):
            self.close()

    @property
    def closed(self) -> bool:
        """Also true in a forked child, which can't use its parent's node."""
        return not self._handle.usable()

    @property
    def num_members(self) -> int:
        """How many workers the rounds wait for, as of this one's last barrier or the start."""
        return self._handle.members()[0]

    @property
    def member_rank(self) -> int | None:
        """This worker's place among them; None for an observer, or one that is still joining."""
        place = self._handle.members()[1]
        return place if place >= 0 else None

    def transport(self, server: int = 0) -> str:
        """What carries this worker's traffic to a server: "rdma", "shm" or "tcp"."""
        return self._handle.transport(server)

    def counters(self) -> list[LinkCounters]:
        """One entry for each of this node's links. It works after the job has failed, too."""
        return [LinkCounters(*fields) for fields in self._handle.counters()]

    def declare(
        self,
        name: str,
        shape: Shape,
        dtype: DType = "float32",
        *,
        mode: Literal["sync", "async"] = "sync",
        reduce: Literal["sum", "mean"] = "sum",
        update: Literal["assign", "add"] = "assign",
        needs_init: bool = False,
        uneven: bool = False,
        master_copy: bool = False,
        staleness: int = 0,
        compression: Literal["none", "2bit", "bf16"] = "none",
        threshold: float | None = None,
    ) -> Key:
        """Declares a key, without waiting for other workers. Declarations of a name must agree.

        A sync key applies one push of every member together; an async key applies each as it comes.
        The sum or mean replaces the value or is added to it, until the key is given an updater.
        A sum fails if it lacks a member that has closed, unless the key is for `uneven` work.

        The value starts as zeros; with `needs_init`, operations wait for a set or a broadcast.
        `master_copy` keeps a 16-bit value in float32 too. `staleness` bounds how many pushes a
        worker may be ahead of the slowest on an async key. `compression` is for pushes of float32;
        `threshold` is that of "2bit", by default 0.5.
        """
        flags = needs_init * _core.KEY_NEEDS_INIT | master_copy * _core.KEY_MASTER_COPY
        flags |= uneven * _core.KEY_UNEVEN
        packing = choose("compression", compression, _core.COMPRESSIONS)
        rest = (staleness, packing, threshold or 0.0, 0.0, 0, 0, 0)
        return Key(self, *self._declare(flags, name, shape, dtype, mode, reduce, update, rest))

    def declare_table(
        self,
        name: str,
        shape: Shape,
        dtype: DType = "float32",
        *,
        mode: Literal["sync", "async"] = "sync",
        reduce: Literal["sum", "mean"] = "sum",
        update: Literal["assign", "add"] = "assign",
        uneven: bool = False,
        master_copy: bool = False,
        staleness: int = 0,
        init_range: float = 0.0,
        seed: int = 0,
        expire_after: int = 0,
        admit_after: int = 0,
    ) -> Table:
        """Like `declare`, for a table whose rows have this shape.

        Rows start uniform in [-init_range, init_range), by their id and the seed. A row that
        `expire_after` steps haven't written is deleted. An id gets its row at the `admit_after`th
        step that pushes to it, and earlier pushes are dropped. 0 turns either off.
        """
        flags = _core.KEY_TABLE | master_copy * _core.KEY_MASTER_COPY | uneven * _core.KEY_UNEVEN
        rest = (staleness, 0, 0.0, init_range, seed, expire_after, admit_after)
        return Table(self, *self._declare(flags, name, shape, dtype, mode, reduce, update, rest))

    def drop(self, name: str) -> None:
        """Frees a key or a table, whoever declared it. Operations on it fail from then on."""
        self._handle.drop(name)

    def submit(self, ops: Iterable[Op]) -> Future:
        """Starts a batch, whose small operations share writes. If any is invalid, none starts."""
        return self._start(*map(encode, ops))

    def group(
        self, name: str, ranks: Iterable[int] | None = None, timeout: float | None = None
    ) -> Group:
        """Opens a group of the workers with these ranks, or of all, without waiting for them.

        Only its members call this, with one name and one list. An operation that is pending for
        `timeout` seconds fails the group.
        """
        return Group(self, name, ranks, timeout)

    def zeros(self, shape: Shape, dtype: DType = "float32") -> NDArray[Any]:
        """A NumPy array in the memory that is fastest on every link, and so is any part of it.

        It is shared with the servers on this host and registered for RDMA. It lives as long as any
        view of it, and keeps its contents when the node closes. Allocate once, not on every step.
        For "bfloat16" the array is of uint16, which a bfloat16 key takes as its bits.
        """
        return self._zeros(shape, dtype, staging=False)

    def _zeros(self, shape: Shape, dtype: DType, *, staging: bool) -> NDArray[Any]:
        """A fork doesn't copy `staging`, which is for buffers that only this node's ops use."""
        sizes, element = as_shape(shape), numpy_dtype(dtype_name(dtype))
        count = math.prod(sizes)
        memory = self._handle.allocate(max(count * element.itemsize, 1), staging)
        return np.frombuffer(memory, element, count).reshape(sizes)

    def register(self, array: Array) -> None:
        """Registers the caller's own array for RDMA, and keeps it until `unregister` or `close`."""
        self._handle.register(array)

    def unregister(self, array: Array) -> None:
        """Undoes `register`. No pending operation may be using the array."""
        self._handle.unregister(array)

    def barrier(self, *roles: _Role) -> None:
        """Waits for every worker that hasn't closed, or for every node of the roles given.

        It doesn't wait for pending operations.
        """
        among = {choose("a role", role, _core.ROLE_SETS) for role in roles or ("worker",)}
        self._handle.barrier(sum(among))

    def save(
        self, folder: str | os.PathLike[str], blob: bytes = b"", *, incremental: bool = False
    ) -> None:
        """Saves every key with its updater's state, every object, and the blob of the lowest rank.

        Every member calls this together. The servers write, so they must all see the folder.
        With `incremental`, they write only the rows of tables that have changed since this job's
        last full save to the folder, where that can be right and saves much.
        """
        with checkpoint_errors(CheckpointError):
            self._handle.save(folder, blob, incremental)

    def restore(
        self, folder: str | os.PathLike[str], *, key: Key | Table | str | None = None
    ) -> bytes:
        """Loads the folder's newest checkpoint into the declared keys, and returns its blob.

        Every member calls this together. NoCheckpointError says that there is none. With `key`, or
        its name, it loads only that, and the checkpoint's other keys need not be declared. Without,
        it also puts each saved object again, as a new version.
        """
        name = key.name if isinstance(key, (Key, Table)) else key
        blob = self._restore(folder, name)
        for tell in after_restore:
            tell(self, name)
        return blob

    def _restore(self, folder: str | os.PathLike[str], name: str | None = None) -> bytes:
        with checkpoint_errors(NoCheckpointError):
            return self._handle.restore(folder, name)

    def read_blob(self, folder: str | os.PathLike[str]) -> bytes:
        """The blob that `restore` would give. It loads no key, and waits for no other worker."""
        with checkpoint_errors(NoCheckpointError):
            return self._handle.read_blob(folder)

    def serve(self) -> None:
        """For servers and the scheduler: returns when the job ends, or raises its failure."""
        self._handle.serve()

    def abort(self, reason: str = "") -> None:
        """Fails the job; the errors of the other nodes carry the reason. `close` still follows."""
        self._handle.abort(reason)

    def close(self) -> None:
        """Waits for pending operations and their callbacks, and leaves the job; the others go on.

        A node that runs a server or the scheduler returns after the last worker has left. It raises
        a failure that no call has raised yet. From its start, new calls are refused, those of
        callbacks too. Closing again, or in a forked child, does nothing.
        """
        if id(self) not in _open_nodes:
            return
        try:
            self._settle()
        finally:
            with self._closing:
                if id(self) in _open_nodes:
                    del _open_nodes[id(self)]
                    interruptible(self._handle.close)

    def _close_at_exit(self) -> None:
        interrupted = False
        try:
            self._settle()
        except BaseException:
            interrupted = True
        with self._closing:
            if id(self) in _open_nodes:
                del _open_nodes[id(self)]
                self._handle.close_at_exit(interrupted, not self._fails_the_exit)

    def _settle(self) -> None:
        """Refuses new calls, and waits until nothing uses the node."""
        try:
            self._handle.drain()
            self._callbacks.finish()
        except BaseException as error:
            self.abort(f"{describe(error)} in close")
            raise

    def _declare(
        self,
        flags: int,
        name: str,
        shape: Shape,
        dtype: DType,
        mode: str,
        reduce: str,
        update: str,
        rest: tuple[int, int, float, float, int, int, int],
    ) -> tuple[_core.Key, str, tuple[int, ...], str]:
        sizes, element = as_shape(shape), dtype_name(dtype)
        spec = (  # as read_spec in key.c takes them
            flags,
            name,
            math.prod(sizes),
            _core.DTYPES[element],
            choose("mode", mode, _core.MODES),
            choose("reduce", reduce, {word: _core.REDUCTIONS[word] for word in ("sum", "mean")}),
            choose("update", update, {word: _core.UPDATES[word] for word in ("assign", "add")}),
            *rest,
            sizes,
        )
        return self._handle.declare(*spec), name, sizes, element

    def _option(self, name: str) -> str:
        """As this node was given it, by a keyword or by its KVLANE_ variable; "" if not."""
        return str(self._options.get(name, os.environ.get(f"KVLANE_{name.upper()}", ""))).strip()

    def _start(self, *ops: _core.Op) -> Future:
        return Future(self._handle.start(*ops), self._callbacks)


def connect(
    address: str | None = None, **options: str | float | bool | os.PathLike[str] | None
) -> Node:
    """Connects to the store that `kvlane store` runs at "HOST:PORT", by default that of KVL_STORE.

    The node has only objects. Nothing that it does ends the store, and it has nothing to do with a
    job that this process is in. The keywords are options, such as `token` or `token_file`.
    """
    if address is not None and not address.strip():
        raise UsageError("the store's address is empty, but must be HOST:PORT")
    given = {name: value for name, value in options.items() if value is not None}
    settings = [_setting(*each) for each in given.items()]
    node = Node.__new__(Node)
    node._adopt(
        interruptible(partial(_core.Node, *settings, store=os.fsencode(address or ""))), given
    )
    node._fails_the_exit = False  # a store may stop before its clients do
    _open_nodes[id(node)] = weakref.ref(node)
    return node


def _setting(name: str, value: object) -> bytes:
    if isinstance(value, bool):
        value = "on" if value else "off"
    elif isinstance(value, float):
        value = np.format_float_positional(value, trim="-")
    text = value if isinstance(value, (bytes, os.PathLike)) else str(value)
    return os.fsencode(name) + b"=" + os.fsencode(text)


def _uncaught_error() -> BaseException | None:
    """The exception that ended the script. At a prompt, one ends nothing."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def _leave_at_exit() -> None:
    error = _uncaught_error()
    for node in filter(None, [each() for each in [*_open_nodes.values()][::-1]]):
        if error is not None and error is not node._earlier_error:
            node.abort(describe(error))
        node._close_at_exit()


# By id. A job's node stays until it is closed, as the others count on it, but a client need not.
_open_nodes: dict[int, Callable[[], Node | None]] = {}
#: What keeps account of keys on behalf of a program is told of its restores, and of which key.
after_restore: list[Callable[[Node, str | None], None]] = []
atexit.register(_leave_at_exit)
os.register_at_fork(after_in_child=_open_nodes.clear)
os.register_at_fork(
    before=_core.before_fork,
    after_in_parent=_core.after_fork_in_parent,
    after_in_child=_core.after_fork_in_child,
)
