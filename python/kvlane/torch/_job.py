"""The job under the backend's process groups: how it starts, and the ways in which it ends."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Sequence
from typing import Any

from .. import Error, Node
from .._errors import describe
from .._node import _uncaught_error
from .._process_group import own_job_options
from ._work import Runner


class Job:
    """It is apart from any that the program's own nodes join, and lasts as long as its groups."""

    def __init__(self, store: Any, rank: int, size: int, seconds: float | None) -> None:
        # It has no keys, so its servers get the least there is.
        options = {"lanes": 1, "pool_bytes": "1M", "start_timeout": min(seconds or 0, 10**6)}
        with own_job_options(store, rank, size, options) as complete:
            self._node = Node(**complete)  # type: ignore[arg-type]
        self._node._fails_the_exit = False  # As on Gloo, only a call can fail.
        self._runners: list[Runner] = []
        self._closer: threading.Thread | None = None
        _jobs.append(self)
        if multiprocessing.parent_process():  # A forked one skips atexit.
            multiprocessing.util.Finalize(None, self._leave_failed_child, exitpriority=0)
            multiprocessing.util.Finalize(None, self._leave_child, exitpriority=-sys.maxsize)

    def open(
        self, name: str, ranks: Sequence[int] | None, seconds: float | None, title: str
    ) -> Runner:
        self._runners.append(Runner(self._node.group(name, ranks, seconds), title))
        return self._runners[-1]

    def close(self, runner: Runner) -> None:
        """It waits for the group's collectives in flight, but not for the other ranks to close."""
        if self._node.closed or runner not in self._runners:
            return
        error = _failure(sys.exc_info()[1])
        self._close_group(runner, error)
        if self._runners:
            return
        if isinstance(error, SystemExit):  # The exit mustn't wait for the other ranks.
            self._node.abort(f"exit status {error.code}")
        # The node may run the scheduler or a server, and then closes after all the others.
        self._closer = threading.Thread(target=self._close_node, name="kvlane-close", daemon=True)
        try:
            self._closer.start()
        except RuntimeError:  # No thread starts in some versions' atexit handlers.
            self._closer = None

    def leave(self, error: BaseException | None) -> None:
        """Closes what the program has left open. The node's own exit handler follows."""
        if error is self._node._earlier_error:
            error = None
        if error is not None and not self._closer:
            self._node.abort(describe(error))
        for runner in self._runners[::-1]:
            self._close_group(runner, error)
        if self._closer and error is None:
            self._closer.join()

    def _leave_failed_child(self) -> None:
        if error := _failure(sys.exc_info()[1]):
            # PyTorch's spawn turns an exception into an exit, and may report another rank's.
            self._leave_now(error.__context__ or error if isinstance(error, SystemExit) else error)

    def _leave_child(self) -> None:
        """Only afterwards would multiprocessing wait for threads, such as that of `async_save`."""
        if not _failure(sys.exc_info()[1]):
            threading._shutdown()  # type: ignore[attr-defined]
            self._leave_now(None)

    def _leave_now(self, error: BaseException | None) -> None:
        self.leave(error)
        if not self._closer:
            self._close_node()

    def _close_group(self, runner: Runner, error: BaseException | None) -> None:
        self._runners.remove(runner)
        try:
            if error is None:
                runner.drain()
            elif not runner.is_idle():
                runner.group.abort(describe(error))
        finally:
            runner.close()

    def _close_node(self) -> None:
        with contextlib.suppress(Error):
            self._node.close()
        with contextlib.suppress(ValueError):
            _jobs.remove(self)


def _failure(error: BaseException | None) -> BaseException | None:
    return None if isinstance(error, SystemExit) and error.code in (None, 0) else error


def _leave_at_exit() -> None:
    for job in _jobs[::-1]:
        job.leave(_uncaught_error())


_jobs: list[Job] = []
atexit.register(_leave_at_exit)  # after the nodes' handler was, so it runs before that
os.register_at_fork(after_in_child=_jobs.clear)
