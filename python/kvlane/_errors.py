"""The exceptions, and which of the C library's errors becomes which."""

from __future__ import annotations

import contextlib
import errno as codes
from collections.abc import Iterator, Mapping
from typing import Literal


class Error(Exception):
    """The base of kvlane's exceptions. `errno` is the C library's code, such as errno.ENOMEM."""

    def __init__(self, message: str, errno: int = codes.EINVAL) -> None:
        super().__init__(message)
        self.errno = errno


class UsageError(Error, ValueError):
    """A bad argument or setting, a call at the wrong time, or workers that disagree.

    Nothing has changed, and the job goes on.
    """


class OutOfMemoryError(Error, MemoryError):
    """A server or this node has no room for a key, new rows, an updater's state or an object."""


class NoObjectError(Error, KeyError):
    """No object has the name."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError's would put the message in quotes.


class _NoVersionError(Error, TimeoutError):
    errno: int

    def __reduce__(self) -> tuple[type[Error], tuple[str, int]]:
        return type(self), (str(self), self.errno)  # OSError's would lose the errno.


class JobError(Error):
    """The job failed or never assembled: a node died, aborted or fell silent, or it deadlocked."""


class GroupError(JobError):
    """A group failed: a member died, aborted, closed or timed out. The job may have failed too."""


class CheckpointError(Error):
    """A checkpoint couldn't be written or read."""


class NoCheckpointError(CheckpointError):
    """The folder holds no checkpoint."""


class _CheckpointMemoryError(CheckpointError, OutOfMemoryError):
    pass


_CLASSES: dict[int, type[Error]] = {
    codes.ENOMEM: OutOfMemoryError,
    **dict.fromkeys((codes.EINVAL, codes.EBUSY, codes.EPERM, codes.EEXIST), UsageError),
    **dict.fromkeys((codes.ECONNRESET, codes.ETIMEDOUT, codes.ECANCELED, codes.EDEADLK), JobError),
}
_OBJECT_CLASSES: dict[int, type[Error]] = {
    **_CLASSES,
    codes.ENOENT: NoObjectError,
    codes.ERANGE: UsageError,
    codes.ETIME: _NoVersionError,
}


def from_errno(errno: int, message: str, scope: Literal["node", "group", "object"]) -> Error:
    """The extension makes every exception of its own with this. `scope` is what has failed."""
    if scope == "group":
        return GroupError(message, errno)
    return (_OBJECT_CLASSES if scope == "object" else _CLASSES).get(errno, Error)(message, errno)


@contextlib.contextmanager
def checkpoint_errors(if_absent: type[CheckpointError]) -> Iterator[None]:
    """Makes a CheckpointError of what is the fault of neither the caller nor the job."""
    try:
        yield
    except Error as error:
        if isinstance(error, JobError) or error.errno in (codes.EINVAL, codes.EPERM, codes.EBUSY):
            raise
        kinds = {codes.ENOENT: if_absent, codes.ENOMEM: _CheckpointMemoryError}
        raise kinds.get(error.errno, CheckpointError)(str(error), error.errno) from None


def describe(error: BaseException) -> str:
    """The reason for an abort."""
    return ": ".join(filter(None, (type(error).__name__, str(error))))


def choose(what: str, word: str, choices: Mapping[str, int]) -> int:
    """The C constant for a keyword."""
    if word not in choices:
        raise UsageError(f"{what} is {word!r}, but must be one of: {', '.join(choices)}")
    return choices[word]
