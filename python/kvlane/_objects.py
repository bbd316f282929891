"""Objects: bytes of any size under a name, replaced whole."""

from __future__ import annotations

import builtins
import contextlib
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import Any, Literal, NamedTuple, Union, overload

from . import _core
from ._errors import Error, UsageError
from ._future import CallbackThread, Future, ObjectInfo

#: Bytes, an array of any type of element, or a list or tuple of them, which count end to end.
Parts = Any
#: For a batch: a mapping from names to their parts, or such pairs.
Items = Union[Mapping[str, Parts], Iterable[tuple[str, Parts]]]

_PUT, _GET, _GET_RANGE, _STAT, _AWAIT, _DELETE, _OPEN, _READ = (
    _core.OBJECT_OPS[kind]
    for kind in ("put", "get", "get_range", "stat", "await", "delete", "open", "read")
)

# A get of an unknown size has room for as much as the last one brought, within these bounds.
_LEAST_ROOM, _MOST_ROOM = 64 << 10, 16 << 20
_NO_LIMIT = 2**64
_GETS_PER_PAGE = 256
_NAMES_PER_PAGE = 1024
_LONGEST_TIMEOUT = 2e6  # seconds; a longer one is no limit


class ObjectUsage(NamedTuple):
    """What the objects take, over all the servers."""

    objects: int
    #: Of the newest versions.
    nbytes: int
    #: Of those, of older ones that are being read, and of puts under way.
    held_bytes: int
    #: What counts against the servers' limits: also names and free space.
    memory_bytes: int
    #: Versions made and names deleted, since the servers started.
    changes: int


class ObjectCalls:
    """The part of `Node` that is for objects.

    One worker's operations on one name take effect in the order issued. A missing name raises
    NoObjectError, which is a KeyError.
    """

    _handle: _core.Node
    _callbacks: CallbackThread
    _interrupted: dict[str, _core.Request]
    _room = _LEAST_ROOM

    def put(self, name: str, data: Parts) -> int:
        """Makes `data` the object's next version, all at once or not at all, and gives its number.

        `data` is bytes, an array, or a list of them that are joined end to end.
        """
        return self._handle.run_objects((_PUT, name, data, 0, 0))[0][1]

    @overload
    def get(
        self, name: str, out: None = None, *, offset: int | None = None, nbytes: int | None = None
    ) -> bytes: ...
    @overload
    def get(self, name: str, out: Parts, *, offset: int | None = None) -> ObjectInfo: ...
    def get(
        self, name: str, out: Parts = None, *, offset: int | None = None, nbytes: int | None = None
    ) -> bytes | ObjectInfo:
        """Gives one whole version as bytes, or reads it into `out` and describes it.

        `out` is an array or a list of them, which are filled in turn. If the object doesn't fit,
        that is a UsageError, and `out` is left alone.

        With `offset` or `nbytes` it gets a range: from that byte, `nbytes` or as many as `out`
        holds, or fewer if the object ends first.
        """
        if out is not None:
            _refuse_both(nbytes)
            return ObjectInfo(*self._handle.run_objects(_get_op(name, out, offset))[0][:3])
        if offset is not None or nbytes is not None:
            limit = _NO_LIMIT if nbytes is None else operator.index(nbytes)
            room = self._room if nbytes is None else min(limit, _MOST_ROOM)
            return self._get_range(name, offset or 0, limit, room)
        data: bytes | None
        _, _, size, data = self._handle.run_objects((_GET, name, None, 0, self._room))[0]
        self._room = size if _LEAST_ROOM < size <= _MOST_ROOM else _LEAST_ROOM
        return self._get_range(name, 0, _NO_LIMIT, size) if data is None else data

    def stat(self, name: str) -> ObjectInfo:
        """The newest version's number and size."""
        return ObjectInfo(*self._handle.run_objects((_STAT, name, None, 0, 0))[0][:3])

    def await_version(self, name: str, after: int = 0, timeout: float | None = None) -> ObjectInfo:
        """Waits until the name has a version later than `after`, and describes the newest.

        With 0 it waits for the object to exist. TimeoutError after `timeout` seconds, and Ctrl-C,
        leave the job as it was.
        """
        op = _await_op(name, after, timeout)
        if timeout is not None:
            return ObjectInfo(*self._handle.run_objects(op)[0][:3])
        # The servers keep a wait that was interrupted, so a like one takes that up.
        earlier = self._interrupted.pop(repr(op), None)
        request = earlier if earlier and not earlier.wait(0.0) else self._handle.start_objects(op)
        try:
            request.wait(None)
        except BaseException:
            pending = self._interrupted.copy().items()
            self._interrupted = {key: each for key, each in pending if not each.wait(0.0)}
            self._interrupted[repr(op)] = request
            raise
        request.result()
        return ObjectInfo(*request.outcomes()[0][:3])

    def delete(self, name: str, *, missing_ok: bool = False) -> None:
        """Deletes the object, whoever put it. A version that is open can still be read."""
        self.delete_many((name,), missing_ok=missing_ok)

    def open(self, name: str) -> OpenObject:
        """Holds the newest version, so that several reads can come from that one."""
        return OpenObject(self, *self._handle.run_objects((_OPEN, name, None, 0, 0))[0])

    def list(self, prefix: str = "", *, after: str = "") -> Iterator[ObjectInfo]:
        """The objects whose names begin with `prefix` and come after `after`, in order.

        It asks for a page at a time. An object that exists throughout comes once, whatever is put
        or deleted meanwhile.
        """
        while True:
            page = self._handle.list_objects(prefix, after, _NAMES_PER_PAGE)
            yield from map(ObjectInfo._make, page)
            if len(page) < _NAMES_PER_PAGE:
                return
            after = page[-1][0]

    def object_usage(self) -> ObjectUsage:
        """Counts the objects and their bytes."""
        return ObjectUsage(*self._handle.object_usage())

    def put_many(self, items: Items) -> builtins.list[int]:
        """Puts a batch, whose small objects share writes, and gives their versions.

        If any is invalid, none starts. Otherwise each succeeds or fails by itself, and the first
        failure is raised when all have ended. So it is with the other batches.
        """
        return [each[1] for each in self._handle.run_objects(*_put_ops(items))]

    @overload
    def get_many(
        self, names: Iterable[str], outs: None = None, *, missing_ok: Literal[False] = False
    ) -> builtins.list[bytes]: ...
    @overload
    def get_many(
        self, names: Iterable[str], outs: None = None, *, missing_ok: bool
    ) -> builtins.list[bytes | None]: ...
    @overload
    def get_many(
        self, names: Iterable[str], outs: Iterable[Parts], *, missing_ok: Literal[False] = False
    ) -> builtins.list[ObjectInfo]: ...
    @overload
    def get_many(
        self, names: Iterable[str], outs: Iterable[Parts], *, missing_ok: bool
    ) -> builtins.list[ObjectInfo | None]: ...
    def get_many(
        self, names: Iterable[str], outs: Iterable[Parts] | None = None, *, missing_ok: bool = False
    ) -> builtins.list[Any]:
        """Like `get` for each name, into its entry of `outs`. A missing one may give None."""
        kind = _GET | _core.MAY_BE_MISSING if missing_ok else _GET
        if outs is not None:
            return _infos(self._handle.run_objects(*_get_ops(kind, names, outs)))
        listed, values = _listed(names), []
        for first in range(0, len(listed), _GETS_PER_PAGE):
            values += self._get_page(kind, listed[first : first + _GETS_PER_PAGE])
        return values

    @overload
    def stat_many(
        self, names: Iterable[str], *, missing_ok: Literal[False] = False
    ) -> builtins.list[ObjectInfo]: ...
    @overload
    def stat_many(
        self, names: Iterable[str], *, missing_ok: bool
    ) -> builtins.list[ObjectInfo | None]: ...
    def stat_many(self, names: Iterable[str], *, missing_ok: bool = False) -> builtins.list[Any]:
        """Like `stat` for each name. A missing one may give None."""
        return _infos(self._run_on_each(_STAT, names, missing_ok))

    def delete_many(self, names: Iterable[str], *, missing_ok: bool = False) -> None:
        """Like `delete` for each name."""
        self._run_on_each(_DELETE, names, missing_ok)

    def start_put(self, name: str, data: Parts) -> Future:
        """Like `put`, without waiting. Here and below, the future's `objects` has the versions."""
        return self._start_objects((_PUT, name, data, 0, 0))

    def start_get(self, name: str, out: Parts, *, offset: int | None = None) -> Future:
        """Like `get` into `out`, without waiting."""
        return self._start_objects(_get_op(name, out, offset))

    def start_delete(self, name: str) -> Future:
        """Like `delete`, without waiting."""
        return self._start_objects((_DELETE, name, None, 0, 0))

    def start_await_version(
        self, name: str, after: int = 0, timeout: float | None = None
    ) -> Future:
        """Like `await_version`, without waiting. `close` ends it with a UsageError."""
        return self._start_objects(_await_op(name, after, timeout))

    def start_put_many(self, items: Items) -> Future:
        """Like `put_many`, without waiting."""
        return self._start_objects(*_put_ops(items))

    def start_get_many(self, names: Iterable[str], outs: Iterable[Parts]) -> Future:
        """Like `get_many` into `outs`, without waiting."""
        return self._start_objects(*_get_ops(_GET, names, outs))

    def _start_objects(self, *ops: _core.ObjectOp) -> Future:
        return Future(self._handle.start_objects(*ops), self._callbacks, self)

    def _run_on_each(
        self, kind: int, names: Iterable[str], missing_ok: bool
    ) -> builtins.list[_core.Outcome]:
        kind |= _core.MAY_BE_MISSING if missing_ok else 0
        return self._handle.run_objects(*[(kind, name, None, 0, 0) for name in _listed(names)])

    def _get_range(self, name: str, offset: int, limit: int, room: int) -> bytes:
        """Each try stands alone, so the bytes are of one version."""
        data: bytes
        factor = 1
        while True:
            _, _, size, data = self._handle.run_objects((_GET_RANGE, name, None, offset, room))[0]
            wanted = min(size - operator.index(offset), limit)
            if wanted <= room:
                return data
            del data
            # With room to spare from the second time, it catches up with an object that grows.
            room, factor = min(wanted * factor, limit), 2

    def _get_page(self, kind: int, names: Sequence[str]) -> builtins.list[bytes | None]:
        values: builtins.list[bytes | None] = [None] * len(names)
        rooms, factor = dict.fromkeys(range(len(names)), _LEAST_ROOM), 1
        while rooms:
            ops = [(kind, names[place], None, 0, room) for place, room in rooms.items()]
            places, rooms = rooms, {}
            for place, outcome in zip(places, self._handle.run_objects(*ops)):
                if outcome and outcome[3] is None:
                    rooms[place] = outcome[2] * factor
                elif outcome:
                    values[place] = outcome[3]
            factor = 2
        return values


class OpenObject:
    """One version of an object, from `Node.open`, whatever is put or deleted meanwhile.

    It delays no writer, but keeps its memory on the servers until it is closed: by a `with` block,
    by `close`, when it is collected, or with its node.
    """

    def __init__(
        self, node: ObjectCalls, name: str, version: int, nbytes: int, handle: _core.Object
    ) -> None:
        self.name = name
        self.version = version
        self.nbytes = nbytes
        self._node = node
        self._handle = handle

    def __repr__(self) -> str:
        state = ", closed" if self.closed else ""
        return f"<kvlane.OpenObject {self.name!r} version {self.version}{state}>"

    def __enter__(self) -> OpenObject:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with contextlib.nullcontext() if error is None else contextlib.suppress(Error):
            self.close()

    @property
    def closed(self) -> bool:
        """Also true once the node is closed."""
        return not self._handle.usable()

    @overload
    def read(self, out: None = None, *, offset: int = 0, nbytes: int | None = None) -> bytes: ...
    @overload
    def read(self, out: Parts, *, offset: int = 0) -> None: ...
    def read(
        self, out: Parts = None, *, offset: int = 0, nbytes: int | None = None
    ) -> bytes | None:
        """Gives the bytes from `offset` on, at most `nbytes`, or fills `out` with them.

        `out` is an array or a list of them. It is a UsageError if the version ends before it does.
        """
        room = 0
        if out is None:
            room = max(self.nbytes - max(operator.index(offset), 0), 0)
            room = room if nbytes is None else min(room, nbytes)
        else:
            _refuse_both(nbytes)
        data: bytes | None
        data = self._node._handle.run_objects((_READ, self._handle, out, offset, room))[0][3]
        return data

    def start_read(self, out: Parts, *, offset: int = 0) -> Future:
        """Like `read` into `out`, without waiting."""
        return self._node._start_objects((_READ, self._handle, _given(out), offset, 0))

    def close(self) -> None:
        """Waits for pending reads, and lets go of the version. Closing again does nothing."""
        self._handle.close()


def _given(out: Parts) -> Parts:
    if out is None:
        raise UsageError("out is None, but only a blocking call with no `out` at all makes bytes")
    return out


def _refuse_both(nbytes: int | None) -> None:
    if nbytes is not None:
        raise UsageError("nbytes can't go with out, whose size is the range's: slice out instead")


def _listed(names: Iterable[str]) -> list[str]:
    if isinstance(names, str):
        raise TypeError(f"a batch needs several names, such as [{names!r}], not one str")
    return list(names)


def _infos(outcomes: Iterable[_core.Outcome]) -> list[ObjectInfo | None]:
    return [ObjectInfo(*each[:3]) if each else None for each in outcomes]


def _get_op(name: str, out: Parts, offset: int | None) -> _core.ObjectOp:
    return (_GET if offset is None else _GET_RANGE, name, _given(out), offset or 0, 0)


def _await_op(name: str, after: int, timeout: float | None) -> _core.ObjectOp:
    if timeout is None or timeout > _LONGEST_TIMEOUT:
        return (_AWAIT, name, None, after, -1)
    if math.isnan(timeout):
        raise UsageError("timeout is nan, but must be a number of seconds or None")
    return (_AWAIT, name, None, after, math.ceil(max(timeout, 0) * 1000))


def _put_ops(items: Items) -> list[_core.ObjectOp]:
    pairs = items.items() if isinstance(items, Mapping) else items
    return [(_PUT, name, data, 0, 0) for name, data in pairs]


def _get_ops(kind: int, names: Iterable[str], outs: Iterable[Parts]) -> list[_core.ObjectOp]:
    listed, rooms = _listed(names), list(outs)
    if len(listed) != len(rooms):
        raise UsageError(f"there are {len(listed)} names, but {len(rooms)} entries in outs")
    return [(kind, name, _given(out), 0, 0) for name, out in zip(listed, rooms)]
