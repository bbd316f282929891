"""How the hook's buckets are averaged: by an all-reduce, or by keys where a group won't do.

Both give the same bits. A group needs links between the workers, and never shrinks, while a key's
mean goes on over the members that are left.
"""

from __future__ import annotations

import errno
import logging
import threading
from collections.abc import Callable
from functools import partial

from .. import Array, DType, Error, Future, Group, Key, Node
from ._rounds import gather, release

# A firewall that drops packets gives no sooner answer.
_LINK_SECONDS = 10


def link_members(node: Node, name: str, members: list[int]) -> Group | None:
    """Their group, or None for all of them if any two can't be linked. They come together."""
    group, problem = None, ""
    try:
        group = node.group(f"kvlane.torch {name}", members, _LINK_SECONDS)
        group.barrier()
        group.timeout = None
    except Error as error:  # If the job has failed, the round below raises.
        problem = str(error)
    problems = gather(node, f"{name} links", problem)
    if not any(problems.values()):
        return group
    if node.rank == members[0]:
        logging.getLogger("kvlane").warning(
            "kvlane: the DDP hook sends gradients through the servers, which is slower, because "
            "the workers can't all be linked: %s",
            next(filter(None, problems.values())),
        )
    return None


class Mean:
    """One bucket on its way. Any thread may use it."""

    def __init__(self, future: Future, by_key: Callable[[], Future] | None) -> None:
        self._first = future
        self._by_key = by_key
        self._second: Future | None = None
        self._lock = threading.Lock()

    def wait(self) -> None:
        self._last().result()

    def when_done(self, callback: Callable[[Error | None], None]) -> None:
        """Has it called with the failure, if any, though nobody waits."""

        def follow(_: Future) -> None:
            try:
                self._last().add_done_callback(lambda done: callback(done.exception()))
            except Error as error:
                callback(error)

        self._first.add_done_callback(follow)

    def _last(self) -> Future:
        """An all-reduce that a member has left without calling changes no bucket, on any member."""
        error = self._first.exception()
        if not (error and error.errno == errno.ENOTCONN and self._by_key):
            return self._first
        with self._lock:
            self._second = self._second or self._by_key()
        return self._second


class Means:
    """Those of one model's buckets."""

    def __init__(self, node: Node, name: str) -> None:
        self.group: Group | None = None
        self._node = node
        self._name = name
        self._keys: dict[int, Key] = {}

    def start(self, index: int, bucket: Array, dtype: DType) -> Mean:
        """In place. The last mean of this index must have ended."""
        by_key = partial(self._start_by_key, index, bucket, dtype)
        if group := self.group:
            return Mean(group.start_allreduce(bucket, reduce="mean", dtype=dtype), by_key)
        return Mean(by_key(), None)

    def release_keys(self) -> None:
        while self._keys:
            release(self._keys.popitem()[1])

    def _start_by_key(self, index: int, bucket: Array, dtype: DType) -> Future:
        self.group = None
        # DDP rebuilds its buckets after the first step, when slower workers still have the old key.
        name = f"{self._name}/bucket{index} {bucket.size} {dtype}"
        if index in self._keys and self._keys[index].name != name:
            release(self._keys.pop(index))
        if index not in self._keys:
            self._keys[index] = self._node.declare(name, bucket.size, dtype, reduce="mean")
        return self._keys[index].start_pushpull(bucket)
