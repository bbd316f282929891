"""Keys, tables and the operations on them."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar, overload

import numpy as np

from . import _changes, _core
from ._arrays import Array, Ids, as_flat, as_ids, as_places, numpy_dtype, slice_of
from ._changes import MAX_PAGE_IDS, Changes
from ._errors import UsageError, choose
from ._future import Future
from ._updater import Updater

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from ._node import Node

_Out = TypeVar("_Out")
#: The master copy, or one of the updater's states, as docs/updaters.md lists them.
Plane = Literal["master", "state0", "state1", "row_state"]

# A server holds a copy of what one op on state or rows moves.
_PAGE_BYTES = 32 << 20

_PUSH, _PULL, _PUSHPULL, _SET, _SET_ONCE, _BROADCAST = (
    _core.OPS[kind] for kind in ("push", "pull", "pushpull", "set", "set_once", "broadcast")
)
_DELETE = _core.OPS["delete"]


class _Declared:
    """What keys and tables have in common."""

    def __init__(
        self, node: Node, handle: _core.Key, name: str, shape: tuple[int, ...], dtype: str
    ) -> None:
        self.node = node
        self.name = name
        #: Of a key's value, or of one row of a table.
        self.shape = shape
        #: The element type's name, such as "float32".
        self.dtype = dtype
        self._handle = handle
        self._origin = os.urandom(16)  # for the steps that a table gives out
        self._run = node._handle.run
        self._start = node._start

    def __repr__(self) -> str:
        return f"<kvlane.{type(self).__name__} {self.name!r} {self.shape} {self.dtype}>"

    def set_updater(self, updater: Updater) -> None:
        """Sets how later pushes change the value. New settings of one kind keep its state.

        On a sync key this is a round: every member gives the same settings at the same point among
        its pushes. On an async key the last call, by any worker, holds for all.
        """
        self.start_set_updater(updater)._request.complete()

    def start_set_updater(self, updater: Updater) -> Future:
        """Like `set_updater`, without waiting. It holds for the pushes that are started later."""
        return Future(self._handle.set_updater(*updater._fields()), self.node._callbacks)

    def undeclare(self) -> None:
        """Undoes this declaration. The servers free the key once every one has been undone.

        A worker that declares it after that gets a new key, without the value.
        """
        self._handle.undeclare()

    def steps(self) -> int:
        """The updater's step count."""
        return self._handle.steps()

    def set_steps(self, steps: int) -> None:
        """Replaces the updater's step count: no round."""
        self._handle.set_steps(steps)

    def _new_state(self, shape: tuple[int, ...]) -> NDArray[Any]:
        return np.empty(shape, "float64" if self.dtype == "float64" else "float32")

    def _move_state(self, kind: int, plane: Plane, array: Array, ids: NDArray[Any] | None) -> None:
        pulls, kind = kind == _PULL, kind | choose("plane", plane, _core.PLANES)
        size = 1 if plane == "row_state" and ids is not None else math.prod(self.shape)
        units, width = (size, 1) if ids is None else (ids.size, size)
        whole = as_flat(array, "the state", pulls)
        if whole.size != units * width:
            raise UsageError(
                f'the {plane} of "{self.name}" needs a contiguous array of {units * width} '
                f"elements, and this one has {whole.size} elements"
            )
        page = max(_PAGE_BYTES // (width * whole.itemsize), 1)
        for first in range(0, units, page):
            part = slice_of(whole, first * width, min(first + page, units) * width)
            src, dst = (None, part) if pulls else (part, None)
            if ids is None:
                self._run((kind, self._handle, src, dst, first, 0, 0, None, None))
            else:
                self._run(
                    (kind, self._handle, src, dst, None, 0, 0, ids.ravel()[first:][:page], None)
                )


class Key(_Declared):
    """A named value on the servers, from `Node.declare`.

    An array must have the key's element type and as many elements, in any shape. With `offset`, it
    is instead a range of the value, which starts at that element. Higher priorities go first.

    One worker's operations on one key take effect in the order issued. A push to a sync key waits
    for every member, so blocking calls need the same order of keys on every worker; the `start_`
    forms and `Node.submit` don't.
    """

    def push(self, src: Array | None, *, offset: int | None = None, priority: int = 0) -> int:
        """Pushes `src`, and gives the number of workers that contributed a value.

        With None, this worker is in a sync key's round and adds nothing.
        """
        return self._run((_PUSH, self._handle, src, None, offset, priority, 0, None, None))

    @overload
    def pull(self, dst: None = None, *, priority: int = 0) -> NDArray[Any]: ...
    @overload
    def pull(self, dst: _Out, *, offset: int | None = None, priority: int = 0) -> _Out: ...
    def pull(self, dst: Any = None, *, offset: int | None = None, priority: int = 0) -> Any:
        """Reads the value into `dst`, or into a new NumPy array, and returns that."""
        if dst is None:
            if offset is not None:
                raise UsageError("a pull with an offset needs dst, which gives the range's length")
            dst = np.empty(self.shape, numpy_dtype(self.dtype))
        self._run((_PULL, self._handle, None, dst, offset, priority, 0, None, None))
        return dst

    def pushpull(
        self,
        src: Array | None,
        dst: Array | None = None,
        *,
        offset: int | None = None,
        priority: int = 0,
    ) -> int:
        """A push, with the value that it left written to `dst`, or else over `src`."""
        return self._run((_PUSHPULL, self._handle, src, dst, offset, priority, 0, None, None))

    def set(self, src: Array, *, offset: int | None = None) -> None:
        """Replaces the value: no round, no updater."""
        self._run((_SET, self._handle, src, None, offset, 0, 0, None, None))

    def set_once(self, src: Array) -> bool:
        """Sets the value unless it was ever set, pushed to or restored; says whether it did."""
        return self._run((_SET_ONCE, self._handle, src, None, None, 0, 0, None, None)) > 0

    def broadcast(self, array: Array, root: int = 0) -> None:
        """A round in which the root's array becomes the value, and everyone else's array."""
        self._run((_BROADCAST, self._handle, None, array, None, 0, root, None, None))

    def pull_state(self, plane: Plane, dst: Array | None = None) -> Any:
        """Reads the master copy or a state, which is of float32, or of float64 if the key is.

        A state that the updater lacks reads as zeros.
        """
        dst = self._new_state(self.shape) if dst is None else dst
        self._move_state(_PULL, plane, dst, None)
        return dst

    def set_state(self, plane: Plane, src: Array) -> None:
        """Replaces a state that the updater has, or the master copy and with it the value."""
        self._move_state(_SET, plane, src, None)

    def start_push(
        self, src: Array | None, *, offset: int | None = None, priority: int = 0
    ) -> Future:
        """Like `push`, without waiting."""
        return self._start((_PUSH, self._handle, src, None, offset, priority, 0, None, None))

    def start_pull(self, dst: Array, *, offset: int | None = None, priority: int = 0) -> Future:
        """Like `pull`, without waiting."""
        return self._start((_PULL, self._handle, None, dst, offset, priority, 0, None, None))

    def start_pushpull(
        self,
        src: Array | None,
        dst: Array | None = None,
        *,
        offset: int | None = None,
        priority: int = 0,
    ) -> Future:
        """Like `pushpull`, without waiting."""
        return self._start((_PUSHPULL, self._handle, src, dst, offset, priority, 0, None, None))


class Table(_Declared):
    """Rows under any 64-bit ids, from `Node.declare_table`.

    Ids may come in any order and be repeated, and there may be none. An array holds one row for
    each id. A row that was never pushed or set has its initial value, and takes no memory.
    """

    def push(
        self, ids: Ids, src: Array | None, *, priority: int = 0, places: Ids | None = None
    ) -> int:
        """Sums the rows given for each id and updates those rows; gives the contributors.

        With no ids and None, this worker is in a sync table's round and isn't a contributor.
        With `places`, ids can share rows: it pushes `src[places]`, without making that array.
        """
        return self._run(self._op(_PUSH, ids, src, None, priority, places))

    @overload
    def pull(self, ids: Ids, dst: None = None, *, priority: int = 0) -> NDArray[Any]: ...
    @overload
    def pull(self, ids: Ids, dst: _Out, *, priority: int = 0) -> _Out: ...
    def pull(self, ids: Ids, dst: Any = None, *, priority: int = 0) -> Any:
        """Reads rows into `dst`, or a new NumPy array of shape `ids.shape + table.shape`."""
        if dst is None:
            ids = ids if _is_consecutive(ids) else as_ids(ids)
            outer = (len(ids),) if isinstance(ids, range) else ids.shape
            dst = np.empty(outer + self.shape, numpy_dtype(self.dtype))
        self._run(self._op(_PULL, ids, None, dst, priority))
        return dst

    def pushpull(
        self, ids: Ids, src: Array | None, dst: Array | None = None, *, priority: int = 0
    ) -> int:
        """A push, with the rows that it left written to `dst`, or else over `src`."""
        return self._run(self._op(_PUSHPULL, ids, src, dst, priority))

    def set(self, ids: Ids, src: Array) -> None:
        """Replaces rows: no round, no updater. The last of a repeated id wins."""
        self._run(self._op(_SET, ids, src, None, 0))

    def pull_state(self, plane: Plane, ids: Ids, dst: Array | None = None) -> Any:
        """Like `Key.pull_state`, for these rows. "row_state" has one number for each."""
        listed = as_ids(ids)
        each = () if plane == "row_state" else self.shape
        dst = self._new_state(listed.shape + each) if dst is None else dst
        self._move_state(_PULL, plane, dst, listed)
        return dst

    def set_state(self, plane: Plane, ids: Ids, src: Array) -> None:
        """Like `Key.set_state`, for these rows."""
        self._move_state(_SET, plane, src, as_ids(ids))

    def delete(self, ids: Ids) -> None:
        """Frees these rows with their state: no round. Ids with no row are passed over."""
        self._run(self._op(_DELETE, ids, None, None, 0))

    def count(self) -> int:
        """How many rows it has."""
        return self._handle.count()

    def table_step(self) -> int:
        """How many pushes, or rounds with a contributor, it has had, under any updater."""
        return _changes.Step.of(self._handle.table_step(), self._origin)

    def scan(self, page_size: int = MAX_PAGE_IDS) -> Iterator[NDArray[np.uint64]]:
        """The ids of its rows, in no order, in arrays of at most `page_size`.

        It gives every row that is there throughout, and an id twice only if rows go meanwhile.
        """
        return _changes.scan(self, "rows", _changes.checked_page_size(page_size))

    def ids(self) -> NDArray[np.uint64]:
        """The ids of its rows, sorted."""
        return _changes.joined(self.scan())

    def changes(self, since: int | None = None) -> Changes:
        """The rows written and the ids deleted after that step, each sorted; with None, all rows.

        What happens during the call may be in the result, and is in the next one too.
        """
        return _changes.whole(self, _changes.checked_step(self, since), self._rows_in_a_page())

    def iter_changes(
        self, since: int | None = None, page_size: int | None = None
    ) -> Iterator[Changes]:
        """Like `changes`, in pages that are to be applied in turn.

        There is at least one. A reader may stop after any of them, and go on later from its `step`.
        """
        size = self._rows_in_a_page() if page_size is None else page_size
        step = _changes.checked_step(self, since)
        return _changes.pages(self, step, _changes.checked_page_size(size))

    def clear(self) -> None:
        """Frees every row with its state, so that all have their initial values again."""
        self._handle.clear()

    def start_push(
        self, ids: Ids, src: Array | None, *, priority: int = 0, places: Ids | None = None
    ) -> Future:
        """Like `push`, without waiting. The ids and the places are copied."""
        return self._start(self._op(_PUSH, ids, src, None, priority, places))

    def start_pull(self, ids: Ids, dst: Array, *, priority: int = 0) -> Future:
        """Like `pull`, without waiting."""
        return self._start(self._op(_PULL, ids, None, dst, priority))

    def start_pushpull(
        self, ids: Ids, src: Array | None, dst: Array | None = None, *, priority: int = 0
    ) -> Future:
        """Like `pushpull`, without waiting."""
        return self._start(self._op(_PUSHPULL, ids, src, dst, priority))

    def start_delete(self, ids: Ids) -> Future:
        """Like `delete`, without waiting."""
        return self._start(self._op(_DELETE, ids, None, None, 0))

    def _checked_places(self, kind: int, src: Array, places: Ids) -> NDArray[Any]:
        """The number of ids no longer shows a source of the wrong width, so its shape must."""
        if kind != _PUSH:
            raise UsageError(f'an op on table "{self.name}" has places, which only a push takes')
        row, width = getattr(src, "shape", ())[1:], math.prod(self.shape)
        if row and math.prod(row) != width:
            raise UsageError(
                f'push of table "{self.name}": src has rows of {math.prod(row)}, not of {width}'
            )
        return as_places(places)

    def _rows_in_a_page(self) -> int:
        return _PAGE_BYTES // (math.prod(self.shape) * numpy_dtype(self.dtype).itemsize)

    def _op(
        self, kind: int, ids: Ids, src: Array, dst: Array, priority: int, places: Ids | None = None
    ) -> _core.Op:
        listed = None if places is None else self._checked_places(kind, src, places)
        if _is_consecutive(ids):
            return (kind, self._handle, src, dst, ids.start, priority, 0, len(ids), listed)
        return (kind, self._handle, src, dst, None, priority, 0, as_ids(ids), listed)


def _is_consecutive(ids: Ids) -> bool:
    return isinstance(ids, range) and ids.step == 1 and ids.start >= 0


class Op(NamedTuple):
    """One operation of a batch, for `Node.submit`. The fields are the arguments of Key and Table.

    A pull's and a broadcast's array is `dst`. A pushpull with no `dst` writes over `src`.
    """

    kind: Literal["push", "pull", "pushpull", "set", "set_once", "broadcast", "delete"]
    key: Key | Table
    src: Array | None = None
    dst: Array | None = None
    ids: Ids | None = None
    offset: int | None = None
    priority: int = 0
    root: int = 0
    places: Ids | None = None


def encode(op: Op) -> _core.Op:
    word, key, src, dst, ids, offset, priority, root, places = op
    kind = choose("an op's kind", word, _core.OPS)
    if isinstance(key, Key):
        if kind == _DELETE:
            raise UsageError(f'{word} of key "{key.name}": the key is no table')
        if ids is not None or places is not None:
            given = "places" if ids is None else "ids"
            raise UsageError(f'{word} of key "{key.name}": it has {given}, but the key is no table')
        return (kind, key._handle, src, dst, offset, priority, root, None, None)
    if not isinstance(key, Table):
        raise TypeError(f"an op's key must be a Key or a Table, not {type(key).__name__}")
    if ids is None or offset is not None:
        raise UsageError(f'{word} of table "{key.name}": it needs ids, and takes no offset')
    return key._op(kind, ids, src, dst, priority, places)
