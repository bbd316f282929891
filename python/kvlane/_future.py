"""Futures, and the threads that run their callbacks."""

from __future__ import annotations

import contextlib
import logging
import queue
import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from . import _core
from ._errors import Error


class Received(NamedTuple):
    """A message that `Group.recv` took."""

    #: The sender's rank in the group.
    source: int
    nbytes: int


class ObjectInfo(NamedTuple):
    """One version of an object."""

    name: str
    #: The time of its put, in microseconds since 1970. Under one name it only grows.
    version: int
    #: Of the whole object, also after a get of a range.
    nbytes: int


class Future:
    """The result of operations that were started. Any thread may use it.

    Their arrays are kvlane's until it is done. It may be dropped: the operations go on and their
    arrays stay alive, and `Node.close` raises a failure that nobody has looked at.
    """

    __slots__ = ("_callbacks", "_owner", "_request")

    def __init__(
        self, request: _core.Request, callbacks: CallbackThread, owner: object = None
    ) -> None:
        self._request = request
        self._owner = owner  # A store's client closes once nothing refers to it.
        self._callbacks = callbacks

    def done(self) -> bool:
        """Whether every operation has ended, well or not. It never waits."""
        return self._request.wait(0.0)

    def result(self, timeout: float | None = None) -> int:
        """Waits, and gives the number of workers that contributed a value; 0 for a pull.

        For a batch that is the largest of `contributors`, and the first failure is raised.
        TimeoutError after `timeout` seconds, and Ctrl-C, leave the operations pending.
        """
        self._wait(timeout)
        return self._request.result()

    def exception(self, timeout: float | None = None) -> Error | None:
        """Waits like `result`, and gives the failure instead of raising it."""
        try:
            self.result(timeout)
        except Error as error:
            return error
        return None

    @property
    def contributors(self) -> tuple[int, ...]:
        """Waits like `result`, and gives the number of contributors to each operation."""
        self.result()
        return self._request.contributors()

    @property
    def received(self) -> tuple[Received, ...]:
        """Waits like `result`, and says what came for each `recv` among the operations."""
        messages = map(self._request.received, range(len(self.contributors)))
        return tuple(Received(*each) for each in messages if each)

    @property
    def objects(self) -> tuple[ObjectInfo, ...]:
        """Waits like `result`, and gives the version that each operation on a name met or made."""
        self.result()
        return tuple(ObjectInfo(*each[:3]) for each in self._request.outcomes() if each[1])

    def add_done_callback(self, callback: Callable[[Future], object]) -> None:
        """Has `callback(future)` called once this is done: at once, if it is known to be already.

        Otherwise it runs on the node's one callback thread, with nobody having to wait for the
        future. It may start operations and wait for them. What it raises is logged.
        """
        self._callbacks.add(self._request, partial(_call_logged, callback, self))

    def _errnos(self) -> tuple[int, ...]:
        """Of each operation of a batch that is done; 0 if it ended well."""
        return self._request.errnos()

    def _wait(self, timeout: float | None) -> None:
        if not self._request.wait(timeout):
            raise TimeoutError(f"the operation is still pending after {timeout} s")


def _call_logged(callback: Callable[[Future], object], future: Future) -> None:
    try:
        callback(future)
    except BaseException as error:
        if not isinstance(error, Exception) and not isinstance(
            threading.current_thread(), CallbackThread
        ):
            raise
        logging.getLogger("kvlane").exception("the callback %r of a future failed", callback)


class CallbackThread(threading.Thread):
    """Started by the first callback. It drives the links only while callbacks are waiting."""

    def __init__(self, node: _core.Node) -> None:
        super().__init__(name="kvlane-callbacks", daemon=True)
        self._node = node
        self._changed = threading.Condition()
        self._owed = 0
        self._finishing = False

    @property
    def is_idle(self) -> bool:
        return not self._owed and not self._finishing and self.is_alive()

    def add(self, request: _core.Request, callback: Callable[[], None]) -> None:
        with self._changed:
            if request.watch(callback):
                self._owed += 1
                if self.ident is None:
                    self.start()
                self._changed.notify()
                return
        callback()

    def finish(self) -> None:
        """Waits for the callbacks that are owed. Nothing may be pending any more."""
        with self._changed:
            self._finishing = True
            self._changed.notify()
        if self.ident is not None and threading.current_thread() is not self:
            self.join()

    def run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._owed or self._finishing)
                if not self._owed:
                    return
            self._run_due()

    def _run_due(self) -> None:
        due = self._node.due_callbacks()
        for callback in due:
            callback()
        with self._changed:
            self._owed -= len(due)


class TaskThread(threading.Thread):
    """Started by the first task, and runs them in order. Once finished, it leaves them to `add`."""

    def __init__(self, name: str) -> None:
        super().__init__(name=name, daemon=True)
        self._tasks: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._lock = threading.Lock()
        self._finishing = False

    @property
    def is_idle(self) -> bool:
        return not self._tasks.unfinished_tasks and self.is_alive()

    def add(self, task: Callable[[], None]) -> None:
        with self._lock, contextlib.suppress(RuntimeError):  # No thread starts at some exits.
            if not self._finishing:
                if self.ident is None:
                    self.start()
                self._tasks.put(task)
                return
        task()

    def finish(self, waits: bool) -> None:
        with self._lock:
            self._finishing = True
            self._tasks.put(None)
        if waits and self.ident is not None:
            self.join()

    def run(self) -> None:
        while task := self._tasks.get():
            task()
            del task  # and all that it refers to
            self._tasks.task_done()
