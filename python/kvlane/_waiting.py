"""Long waits: who else could end one, and Ctrl-C while a node opens or closes."""

from __future__ import annotations

import _thread
import threading
from collections.abc import Callable
from typing import TypeVar

from ._future import CallbackThread, TaskThread

_Result = TypeVar("_Result")

# A signal that another thread of the process took doesn't wake this one.
_SLICE_SECONDS = 0.05
# A thread with no memory for its first frame dies before it runs. Its caller then makes the call.
_START_SLICES = 20


def is_only_thread() -> bool:
    """Whether no other thread could make a call. Those of NumPy and the like run no Python."""
    ours = CallbackThread, TaskThread
    idle = sum(isinstance(each, ours) and each.is_idle for each in threading.enumerate())
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and _thread._count() == idle


def interruptible(call: Callable[[], _Result]) -> _Result:
    """Gives the result of `call`, while letting signal handlers run. The call outlives Ctrl-C.

    Every other wait is a request with a time-out, but a request needs a node that is open. Python
    runs handlers on the main thread only, so that thread has another make the call.
    """
    if threading.current_thread() is not threading.main_thread():
        return call()

    results: list[_Result] = []
    errors: list[BaseException] = []
    running, claimed = threading.Lock(), threading.Lock()

    def run() -> None:
        if not claimed.acquire(blocking=False):
            return
        try:
            results.append(call())
        except BaseException as error:
            errors.append(error)
        running.release()

    running.acquire()
    try:
        _thread.start_new_thread(run, ())
    except RuntimeError:  # no thread can start, as in some versions' atexit handlers
        return call()
    slices = 0
    while not running.acquire(timeout=_SLICE_SECONDS):
        slices += 1
        if slices == _START_SLICES and not claimed.locked():
            run()
    if errors:
        raise errors.pop()
    return results[0]
