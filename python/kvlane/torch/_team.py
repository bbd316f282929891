"""The keys by which the workers of one optimizer stay together."""

from __future__ import annotations

import errno
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import Array, Error, Future, Key, Node, OutOfMemoryError, Table, UsageError
from ._common import Staging, as_array, is_elastic
from ._rounds import gather, release, wait_for_members


class Call(Enum):
    """Where a worker is when it comes to a meeting."""

    STEP = "step()"
    SCALER = "GradScaler.step()"
    SETTLE = "a save, a restore or the end of a Join"
    AVERAGE = "averaging gradients"
    NORM = "clip_grad_norm_()"
    FOLLOW = "a Join, with no inputs left"


class Ballot(NamedTuple):
    """What a worker brings to a meeting. Sequences have a flag for each part, or are empty."""

    call: Call
    overflow: bool = False
    edited: bool = False
    #: It has missed steps, and so perhaps changes of settings.
    behind: bool = False
    gradients: Sequence[bool] = ()
    changed: Sequence[bool] = ()
    wanted: Sequence[bool] = ()


class Tally(NamedTuple):
    """The ballots together: a flag is set if any worker set it."""

    calls: dict[Call, int]
    overflow: int
    edited: int
    behind: int
    gradients: list[int]
    changed: list[int]
    wanted: list[int]


_CALLS = tuple(Call)
_HEAD = len(_CALLS) + 3
_PATIENCE = 0.05  # seconds
_DEFAULT_PEER_TIMEOUT = 60
_GIVEN_UP = -1  # in place of a claim's count of renewals


class Team:
    """None of its keys is a part of a checkpoint, so they are released around a save."""

    def __init__(self, node: Node, name: str, staleness: int) -> None:
        self._node = node
        self._name = name
        self._staleness = staleness
        self._keys: dict[str, Key] = {}
        self._tables: dict[str, Table] = {}
        self._scratch: Staging | None = None
        #: For each time that parameters were added, a digest of them.
        self._digests: list[int] = []

    def meet(self, ballot: Ballot, parts: int) -> Tally:
        counts = np.zeros(_HEAD + 3 * parts, np.int32)
        counts[_CALLS.index(ballot.call)] = 1
        counts[len(_CALLS) : _HEAD] = ballot.overflow, ballot.edited, ballot.behind
        flags = counts[_HEAD:].reshape(3, parts)
        for row, given in zip(flags, (ballot.gradients, ballot.changed, ballot.wanted)):
            row[: len(given)] = given
        if self._node.num_workers > 1:
            self.add_up(f"meeting {parts}", counts)
        head = counts[:_HEAD].tolist()
        calls = {call: count for call, count in zip(_CALLS, head) if count}
        return Tally(calls, *head[len(_CALLS) :], *flags.tolist())

    def mean(self, place: int, like: Tensor, mine: Tensor | None) -> None:
        """Replaces `mine`, which is contiguous, with the mean of those that the workers give."""
        key = self.mean_key(place, like)
        if mine is None:
            key.push(None)
        else:
            key.pushpull(as_array(mine))

    def mean_key(self, place: int, like: Tensor) -> Key:
        """For the mean gradient of a part, outside a step."""
        return self._key(f"mean {place}", tuple(like.shape), like.dtype, reduce="mean")

    def mean_table(self, place: int, width: int, dtype: torch.dtype) -> Table:
        name = f"{self._name} mean rows {place}"
        if name not in self._tables:
            self._tables[name] = self._node.declare_table(name, width, dtype, reduce="mean")
        return self._tables[name]

    def scratch(self, size: int) -> Tensor:
        """Bytes that the servers write directly. Fresh memory would cost as much as the pull."""
        if self._scratch is None or len(self._scratch.tensor) < size:
            self._scratch = Staging(self._node, torch.empty(size, dtype=torch.uint8, device="meta"))
        return self._scratch.tensor

    def add_up(self, purpose: str, array: Array) -> None:
        """In place, over the members."""
        self._key(purpose, array.shape, array.dtype, uneven=True).pushpull(array)

    def tick(self) -> None:
        """Counts a step, and waits if that is too far ahead of the slowest worker."""
        if self._staleness:
            self._clock().push(bytes(1))

    def once(self, digest: int, action: Callable[[], None]) -> None:
        """Runs on the first worker that comes with this digest. The others wait until it has.

        An elastic job may lose that worker meanwhile, and tells nobody. So its claim is a lease,
        which it renews, and when that runs out the next worker runs `action` from the start.
        """
        done = self._key(f"done {digest}", 1, "uint8", mode="async")
        lease = _lease_seconds(self._node)
        for attempt in itertools.count():
            claim = self._key(f"claim {digest} {attempt}", 1, "int64", mode="async")
            if claim.set_once(np.zeros(1, np.int64)):
                try:
                    with _renewed(claim, lease):
                        action()
                        done.set(b"\1")
                except OutOfMemoryError:  # The job lives, and the others are waiting.
                    claim.set(np.array([_GIVEN_UP]))
                    raise
            if _is_set_within_lease(done, claim, lease):
                return

    def is_late(self, digest: int) -> bool:
        """Whether the members added these parameters without this worker, in an elastic job."""
        if self._node.num_workers == 1:
            return False
        record = self._record(len(self._digests))
        try:
            found = int(record.pull()[0])
        except Error as error:  # A save may drop it under a worker that is no member yet.
            if error.errno != errno.ENOENT:
                raise
            found = 0
        is_member = self._node.member_rank is not None
        if not is_member:
            release(self._keys.pop(record.name))
        if found and found != digest + 1:
            raise UsageError(
                f'the job\'s optimizer "{self._name}" has parameters that differ in number, name, '
                "shape or type from this worker's"
            )
        return bool(found) or not is_member

    def add(self, digest: int) -> None:
        self._digests.append(digest)

    def start(self) -> None:
        """Or a fast worker could change, or drop, a key that a slow one has yet to declare."""
        if self._staleness:
            self._clock()
        if self._node.num_workers > 1:
            for place, digest in enumerate(self._digests):
                self._record(place).set(np.array([digest + 1]))
        wait_for_members(self._node, self._name)

    def release(self) -> None:
        self._scratch = None
        for keys in self._keys, self._tables:
            while keys:
                release(keys.popitem()[1])

    def _clock(self) -> Key:
        """One key bounds the staleness of all, since a parameter can go without gradients."""
        return self._key("clock", 1, "uint8", mode="async", staleness=self._staleness)

    def _record(self, place: int) -> Key:
        return self._key(f"parameters {place}", 1, "int64", mode="async")

    def _key(self, purpose: str, *arguments: Any, **keywords: Any) -> Key:
        name = f"{self._name} {purpose}"  # "name/..." is a parameter's.
        if name not in self._keys:
            self._keys[name] = self._node.declare(name, *arguments, **keywords)
        return self._keys[name]


def _lease_seconds(node: Node) -> float:
    """By then the job has dropped a worker that fell silent, so that it can't write any more."""
    if not is_elastic(node):
        return math.inf
    return 1.25 * (float(node._option("peer_timeout") or 0) or _DEFAULT_PEER_TIMEOUT)


@contextmanager
def _renewed(claim: Key, lease: float) -> Iterator[None]:
    over = threading.Event()

    def renew() -> None:
        count = np.zeros(1, np.int64)
        with suppress(Error):  # The caller meets it too.
            while not over.wait(min(lease / 10, 1)):
                count += 1
                claim.set(count)

    thread = threading.Thread(target=renew, name="kvlane-lease", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def _is_set_within_lease(done: Key, claim: Key, lease: float) -> bool:
    seen, since = -1, 0.0
    while not done.pull()[0]:
        now, count = time.monotonic(), int(claim.pull()[0])
        if count == _GIVEN_UP:
            return False
        if count != seen:
            seen, since = count, time.monotonic()
        elif now - since > lease:
            return False
        time.sleep(_PATIENCE)
    return True


def leave_bounds(node: Node, teams: Sequence[Team]) -> None:
    """Waits for the members, and meanwhile holds none of them up by a bound on staleness."""
    clocks = [team._clock() for team in teams if team._staleness]
    if not clocks or node.num_workers == 1:
        return
    ticks: dict[Key, Future] = {}

    def tick() -> bool:
        """Says whether a tick is still waiting for a slower worker."""
        for clock in clocks:
            if clock not in ticks or ticks[clock].done():
                ticks[clock] = clock.start_push(bytes(1))
        for each in ticks.values():
            with suppress(TimeoutError):
                each.result(_PATIENCE)
        return not all(each.done() for each in ticks.values())

    key = node.declare("kvlane.torch arrival", 1, "uint8", uneven=True)
    arrival = key.start_push(None)
    while not arrival.done():
        tick()
    arrival.result()
    release(key)
    while any(gather(node, "kvlane.torch ticks", tick()).values()):
        pass


class FirstBarrier:
    """Stands in for `node.barrier` from when a latecomer makes an optimizer until it steps.

    The members train on until a barrier admits it, so that is when it must fetch the weights. If
    one has admitted it already, they are waiting in their step, and would never come to another.
    """

    def __init__(self, node: Node) -> None:
        self._node = node
        self._admitted = node.member_rank is not None
        self._fetches: list[Callable[[], None]] = []

    @classmethod
    def expect(cls, node: Node, fetch: Callable[[], None]) -> None:
        vars(node).setdefault("barrier", cls(node))._fetches.append(fetch)

    @staticmethod
    def cancel(node: Node) -> None:
        vars(node).pop("barrier", None)

    def __call__(self, *roles: Any) -> None:
        self.cancel(self._node)
        if not self._admitted:
            self._node.barrier(*roles)
        for fetch in self._fetches:
            fetch()
