"""The one node that all the stores of a process share."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import subprocess
import sys
import threading
import weakref
from typing import Any, Protocol

import mxnet as mx
import numpy as np

import kvlane

from . import _engine
from ._roles import MXNET_CAME_FIRST


class _Slot(Protocol):
    key: kvlane.Key | kvlane.Table
    served_at: int

    def flush(self) -> None: ...
    def drop_replica(self) -> None: ...
    def send_edit(self) -> None: ...
    def take_restored(self) -> None: ...


#: The keys of all stores.
slots: weakref.WeakSet[_Slot] = weakref.WeakSet()
_node: _Node | None = None
_opening = threading.Lock()
_failure: BaseException | None = None


def node() -> _Node:
    """Joins the job on the first call."""
    global _node
    with _opening:
        if _node is None:
            _node = _join()
            # This runs before the handlers of MXNet and kvlane, which were registered earlier.
            atexit.register(_before_exit, _node)
            os.register_at_fork(before=_before_fork)
            _announce_forks_of_subprocess()
    return _node


def fail(error: BaseException) -> None:
    """Keeps the first failed request, which MXNet raises just once, or with NaiveEngine never."""
    global _failure
    _failure = _failure or error


def raise_failure() -> None:
    if _failure is not None:
        raise _failure.with_traceback(None)


class _Node(kvlane.Node):
    """Its checkpoints take in the steps that the engine holds, and the values on the workers."""

    def save(self, *arguments: Any, **keywords: Any) -> None:
        self._send_edits()
        super().save(*arguments, **keywords)

    def restore_keys(self, folder: str | os.PathLike[str], name: str | None = None) -> bytes:
        """Leaves the models' arrays as they are."""
        for slot in list(slots):  # The checkpoint may lack some of them.
            slot.flush()
        blob = super()._restore(folder, name)
        for slot in list(slots):
            slot.drop_replica()
        return blob

    def _restore(self, folder: str | os.PathLike[str], name: str | None = None) -> bytes:
        if name is None:
            self._send_edits()
        blob = self.restore_keys(folder, name)
        # Of several Trainers for one net, the last that stepped has its weights.
        for slot in sorted(slots, key=lambda each: each.served_at):
            if name in (None, slot.key.name):
                slot.take_restored()
        return blob

    def _send_edits(self) -> None:
        """After a round of the members, so that no edit overtakes a slower one's pulls."""
        for slot in list(slots):
            slot.flush()
        if self.member_rank is None:
            return
        key = self.declare("mxnet checkpoint", 1, uneven=True)
        try:
            key.push(np.zeros(1, np.float32))
        finally:
            key.undeclare()
        for slot in list(slots):
            slot.send_edit()


def _join() -> _Node:
    try:
        return _Node()
    except kvlane.Error as error:
        if not MXNET_CAME_FIRST or isinstance(error, kvlane.UsageError):
            raise
        raise type(error)(
            f"{error}. If this program is also the scheduler, that is running ps-lite: import "
            "kvlane.mxnet before mxnet",
            error.errno,
        ) from None


def _drain_or_abort() -> None:
    """A fork or an exit goes on after Ctrl-C, and would then hang on the pending requests."""
    try:
        _engine.drain()
    except KeyboardInterrupt:
        node().abort("KeyboardInterrupt")
        _engine.drain()


def _before_fork() -> None:
    try:
        _drain_or_abort()
    except mx.MXNetError as error:  # which a fork can't raise
        fail(error)


def _announce_forks_of_subprocess() -> None:
    """Where subprocess can't use vfork, it forks without running Python's fork handlers."""
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def announced(*arguments: Any, **keywords: Any) -> None:
        ids = (keywords.get(name) for name in ("user", "group", "extra_groups"))
        if sys.version_info < (3, 10) or any(each is not None for each in ids):
            _before_fork()
        start(*arguments, **keywords)

    subprocess.Popen.__init__ = announced  # type: ignore[method-assign]


def _before_exit(joined: kvlane.Node) -> None:
    if joined.closed:
        return
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    if uncaught is not None:
        # The rounds that are pending may be waiting for workers that wait for this one.
        joined.abort(f"{type(uncaught).__name__}: {uncaught}")
        with contextlib.suppress(mx.MXNetError):
            _engine.drain()
        return
    try:
        _drain_or_abort()
        raise_failure()
    except (mx.MXNetError, kvlane.Error) as error:
        print(f"kvlane: a step of this worker failed: {error}", file=sys.stderr)
        joined.abort(str(error))
