"""Runs a process group's calls: at once, or as a Work that goes on while the caller computes."""

# mypy: allow-subclassing-any, allow-untyped-calls

from __future__ import annotations

import contextlib
import errno
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import profiler
from torch.futures import Future

from .. import Error, Group, GroupError, UsageError
from .._errors import describe
from .._future import TaskThread
from ._calls import ANY_RANK, Call, explain_tags
from ._common import future_for, on_device_of

# What sends and receives that nobody waited for still get when their group is destroyed.
_GRACE_SECONDS = 1.0
_NO_SPAN = contextlib.nullcontext()


class BackendUsageError(UsageError, dist.DistBackendError):
    """A bad argument, or ranks that disagree on a call. The group goes on."""


class BackendError(GroupError, dist.DistBackendError):
    """A rank died, left, aborted or came too late."""


def for_pytorch(error: Error, message: str) -> Error:
    """Programs catch RuntimeError or DistBackendError around their collectives."""
    kind = BackendUsageError if isinstance(error, UsageError) else BackendError
    return kind(message, error.errno)


def _span(name: str) -> contextlib.AbstractContextManager[Any]:
    """What PyTorch's profiler shows of the caller's time."""
    return profiler.record_function(f"kvlane:{name}") if profiler._is_profiler_enabled else _NO_SPAN


class _Thread(threading.local):
    runs_callbacks = False


_this_thread = _Thread()


class Runner:
    """One group's calls in flight."""

    def __init__(self, group: Group, title: str) -> None:
        self.group = group
        self._title = title
        self._run = group._handle.run
        self._lock = threading.Lock()
        self._pending: dict[Work, None] = {}
        # Collectives' futures complete in the order asked for, since a callback may issue more.
        self._promised: deque[Work] = deque()
        self._keeping_promises = threading.RLock()
        #: Completes the futures. Their callbacks may wait, and must hold up no other group's.
        self.completer = TaskThread("kvlane-futures")

    def run(self, name: str, call: Call) -> None:
        try:
            with _span(name):
                for ops in call:
                    if ops:
                        self._run(*ops)
        except Error as error:
            raise self.failure(error, name) from None
        finally:
            call.close()

    def start(
        self, name: str, call: Call, result: Sequence[Tensor], partner: int | None = None
    ) -> Work:
        """A send or a receive has a `partner`, which may be ANY_RANK."""
        self._reap()
        work = Work(self, name, call, result, partner)
        with self._lock:
            self._pending[work] = None
        try:
            with _span(name):
                work.issue()
        except BaseException as error:
            self.forget(work)
            if isinstance(error, Error):
                raise self.failure(error, name) from None
            raise
        return work

    def failure(self, error: Error, name: str) -> Error:
        """PyTorch's names for the call and the group replace the library's."""
        reason = str(error).split(f' in group "{self.group.name}": ', 1)[-1]
        if reason.startswith("the members disagree"):
            reason = explain_tags(reason)
        return for_pytorch(error, f"{name} in {self._title}: {reason}")

    def after_earlier(self, call: Call) -> Call:
        """As on Gloo, a barrier also ends the collectives that were issued before it."""
        earlier = [work for work in self._in_flight() if not work.paired]

        def then_settle() -> Call:
            yield from call
            for work in earlier:
                work.settle()

        return then_settle()

    def promised(self) -> list[Work]:
        """The collectives whose futures have yet to run all their callbacks."""
        return list(self._promised)

    def drain(self) -> None:
        """Waits for the collectives in flight. A send or a receive may never be matched."""
        for work in self._in_flight():
            if not work.paired:
                work.settle()
        for work in self.promised():
            work.await_callbacks()
        deadline = time.monotonic() + _GRACE_SECONDS
        if not all(work.settle(deadline) for work in self._in_flight()):
            self.group.abort("the process group was destroyed with a send or a receive pending")

    def close(self) -> None:
        with contextlib.suppress(Error):
            self.group.close()
        # That thread may be this one, or be waiting for this one's callback to end.
        self.completer.finish(waits=not _this_thread.runs_callbacks)

    def is_idle(self) -> bool:
        return all(work.settle(0.0) for work in self._in_flight())

    def forget(self, work: Work) -> None:
        with self._lock:
            self._pending.pop(work, None)

    def promise(self, work: Work) -> None:
        self._promised.append(work)

    def keep_promises(self, last: Work) -> None:
        """Every rank has issued `last`, so those before it won't take long."""
        with self._keeping_promises:
            while last in self._promised:
                work = self._promised[0]
                work.settle()
                work.fulfil()
                with contextlib.suppress(ValueError):  # A callback may have waited for a later one.
                    self._promised.remove(work)

    def _in_flight(self) -> list[Work]:
        with self._lock:
            return list(self._pending)

    def _reap(self) -> None:
        """Lets go of those that nobody waits for, by looking at each in turn."""
        while self._pending:
            with self._lock:
                work = next(iter(self._pending), None)
                if work is None:
                    return
                self._pending[work] = self._pending.pop(work)
            if not work.settle(0.0):
                return


class Work(dist.Work):
    """A call in flight. Whichever thread sees its ops complete takes it further."""

    def __init__(
        self, runner: Runner, name: str, call: Call, result: Sequence[Tensor], partner: int | None
    ) -> None:
        super().__init__()
        self.paired, self._partner = partner is not None, partner or 0
        #: Of a barrier: the works whose callbacks come before its end.
        self.earlier: Sequence[Work] = ()
        self._runner, self._name, self._call, self._result = runner, name, call, tuple(result)
        self._lock, self._fulfilling = threading.RLock(), threading.RLock()
        self._request: Any = None
        self._ended = False
        self._limit: tuple[float, float] | None = None  # its own, in seconds and as a deadline
        self._timer: threading.Timer | None = None
        self._lateness: Error | None = None  # why it aborted the group
        self._error: Exception | None = None
        self._promise: Future[Any] | None = None
        self._future: Future[Any] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        """After `timeout` the call stays pending. Zero is no limit but the group's."""
        with _span("wait"):
            if self.paired and not timeout:
                self._await_partner()
            has_ended = self.settle(time.monotonic() + timeout.total_seconds() if timeout else None)
        if not has_ended:
            late = Error(f"it timed out after {timeout}, and is still pending", errno.ETIMEDOUT)
            raise self._runner.failure(late, self._name)
        for work in *self.earlier, self:
            work.await_callbacks()
        if self._error is not None:
            raise self._error
        return True

    def await_callbacks(self) -> None:
        """Those of its future, here or on the thread that has begun them."""
        if self._promise is not None:
            self._complete_future()
        if self._future is not None:
            self.fulfil()

    def synchronize(self) -> None:
        """No stream has to wait: when `wait` returns, the copies are over."""

    def is_completed(self) -> bool:
        return self.settle(0.0)

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        self.settle(0.0)
        return self._error

    def result(self) -> list[Tensor]:
        self.wait()
        return list(self._result)

    def _source_rank(self) -> int:
        self.wait()
        return int(self._request.received(0)[0])

    source_rank = _source_rank

    def get_future(self) -> Future[list[Tensor]]:
        with self._lock:
            if self._future is not None:
                return self._future
            self._promise = future_for(self._result)
            # C++ would take an exception that Python set for a result; it understands a raised one.
            self._future = future = self._promise.then(Future.value)
        if self.paired:
            self._start_timer()
            self._complete_when_ended()
        elif _this_thread.runs_callbacks:  # No other thread would end a wait for this future.
            self.settle()
            self.fulfil()
        else:
            self._runner.promise(self)
            self._complete_when_ended()
            if _is_called_by_ddp():  # Its own wait, which follows, wouldn't answer Ctrl-C.
                torch.autograd.Variable._execution_engine.queue_callback(self.wait)
        return future

    def issue(self) -> None:
        """Runs the call up to its next ops, or to its end."""
        for ops in self._call:
            if ops:
                self._request = self._runner.group._handle.start(self._call, *ops)
                return
        self._end()

    def limit(self, seconds: float) -> None:
        self._limit = seconds, time.monotonic() + seconds

    def settle(self, deadline: float | None = None) -> bool:
        """Whether it has ended by then, well or not. Ctrl-C aborts the group."""
        while not self._ended:
            request = self._request
            if request is None:  # Another thread is still issuing it.
                return False
            if deadline is None:
                self._enforce_limit(request)
                with contextlib.suppress(Error):
                    request.complete()
            elif not request.wait(max(deadline - time.monotonic(), 0.0)):
                return False
            self._go_on(request)
        return True

    def watch(self) -> None:
        """Has it go on to its end though nobody waits."""
        request = self._request
        if not self._ended:
            self._runner.group.node._callbacks.add(request, self._on_news)
        elif self._promise is not None:
            self._runner.completer.add(self._complete_future)

    def fulfil(self) -> None:
        with self._fulfilling:
            promise, self._promise = self._promise, None
            if promise is None:
                return
            was_running, _this_thread.runs_callbacks = _this_thread.runs_callbacks, True
            try:
                with on_device_of(self._result):  # which the callbacks start on
                    if self._error is None:
                        promise.set_result(list(self._result))
                    else:
                        promise.set_exception(self._error)
            finally:
                _this_thread.runs_callbacks = was_running

    def _await_partner(self) -> None:
        """As on Gloo, its time counts from the wait, as a program may listen all along."""
        group = self._runner.group
        try:
            if (limit := group.timeout) and not self.settle(time.monotonic() + limit):
                self._time_out(limit)
        except BaseException as error:
            group.abort(f"{describe(error)} in {self._name}")
            raise

    def _start_timer(self) -> None:
        """A wait for a future can't be seen, so its time counts from now."""
        with self._lock:
            if (limit := self._runner.group.timeout) and not self._ended:
                seconds = min(limit, threading.TIMEOUT_MAX)
                self._timer = threading.Timer(seconds, self._time_out, [limit])
                self._timer.daemon = True
                with contextlib.suppress(RuntimeError):  # No thread starts at some exits.
                    self._timer.start()

    def _time_out(self, limit: float) -> None:
        group, partner = self._runner.group, self._partner
        whom = "anyone" if partner == ANY_RANK else f"worker {group.ranks[partner]}"
        late = f"a {self._name} has waited {limit:g} s, the group's timeout, for {whom}"
        if not self.settle(0.0):
            self._lateness = Error(late, errno.ETIMEDOUT)
            group.abort(late)

    def _complete_when_ended(self) -> None:
        if self.settle(0.0):
            self._complete_future()
        else:
            self.watch()

    def _enforce_limit(self, request: Any) -> None:
        """Only once it has passed is it the group's, since older ops would fail by it too."""
        if self._limit and not request.wait(max(self._limit[1] - time.monotonic(), 0.0)):
            self._runner.group.timeout = self._limit[0]

    def _on_news(self) -> None:
        self.settle(0.0)
        self.watch()

    def _complete_future(self) -> None:
        if self.paired:
            self.fulfil()
        else:
            self._runner.keep_promises(self)

    def _go_on(self, request: Any) -> None:
        with self._lock:
            if self._ended or request is not self._request:
                return
            try:
                request.result()
                self.issue()
            except Error as error:
                self._end(self._runner.failure(self._lateness or error, self._name))
            except Exception as error:
                self._end(error)
            except BaseException:
                self._end(BackendError(f"{self._name} was interrupted", errno.ECANCELED))
                raise

    def _end(self, error: Exception | None = None) -> None:
        self._call.close()
        if self._timer:
            self._timer.cancel()
        self._error, self._ended = error, True
        self._runner.forget(self)


def _is_called_by_ddp() -> bool:
    """Its reducer is C++, so get_future's caller is the frame that started backward."""
    caller = sys._getframe(1).f_back
    return caller is not None and caller.f_code.co_name == "_engine_run_backward"


class _Done(dist.Work):
    """What every blocking call returns. A caller in C++ couldn't take None."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> Future[list[Tensor]]:
        future: Future[list[Tensor]] = Future()
        future.set_result([])
        return future


DONE = _Done()
