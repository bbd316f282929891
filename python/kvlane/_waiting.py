"""Long waits: Ctrl-C for the C calls that have no time-out, and who else could end one."""

from __future__ import annotations

import _thread
import threading
from collections.abc import Callable
from typing import TypeVar

from ._future import CallbackThread

_Result = TypeVar("_Result")

# A signal that another thread of the process took doesn't wake this one.
_SLICE_SECONDS = 0.05
# A thread with no memory for its first frame dies before it runs. Its caller then makes the call.
_START_SLICES = 20


def is_only_thread(helpers: int = 0) -> bool:
    """Whether no other thread could make a call. Those of NumPy and the like run no Python."""
    idle = sum(isinstance(each, CallbackThread) and each.is_idle for each in threading.enumerate())
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and _thread._count() == helpers + idle


def interruptible(
    call: Callable[[], _Result],
    give_up: Callable[[BaseException], None],
    set_sole_caller: Callable[[bool], None] = lambda _: None,
) -> _Result:
    """Gives the result of `call`, while letting signal handlers run.

    Python runs them on the main thread only, so that thread has another make the call. If a handler
    raises and the call doesn't end promptly, `give_up` gets the exception before it goes on.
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
    try:
        slices = 0
        while not running.acquire(timeout=_SLICE_SECONDS):
            set_sole_caller(claimed.locked() and is_only_thread(helpers=1) and running.locked())
            slices += 1
            if slices == _START_SLICES and not claimed.locked():
                run()
    except BaseException as error:
        if not (results or errors or running.acquire(timeout=_SLICE_SECONDS)):
            give_up(error)
        raise
    finally:
        set_sole_caller(False)
    if errors:
        raise errors.pop()
    return results[0]
