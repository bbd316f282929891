"""kvlane's side of the rows on objects, and the rows that set it beside itself."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import rdma
from children import Failed
from comparison import MIB, Figures, Setup, Work, in_turns
from ours import bench, bench_lines

# Both sides draw from this many objects, or from as many as make these bytes.
MAX_OBJECTS, MAX_BYTES = 1024, 64 * MIB
MAX_CROWD_PASSES = 3
OURS = "kvlane"


@dataclass(frozen=True)
class Case:
    op: str
    size: int
    batch: int


# The mean time of an op, in microseconds.
Times = dict[Case, float]
Contest = dict[Case, Figures]

# One contest serves several rows.
outcomes: dict[str, Contest | Failed] = {}


def figures_of(name: str, hold: Callable[[Setup], Contest], case: Case, setup: Setup) -> Figures:
    if name not in outcomes:
        try:
            outcomes[name] = hold(setup)
        except Failed as failure:
            outcomes[name] = failure
    outcome = outcomes[name]
    if isinstance(outcome, Failed):
        raise outcome
    if case not in outcome:
        raise Failed(f"a side gave no time for {case}")
    return outcome[case]


def times_of(lines: Iterable[Any]) -> Times:
    """Where a peer has several calls for a case, its fastest counts."""
    slowest_first = sorted(lines, key=lambda line: -line["op_us"])
    return {Case(line["op"], line["size"], line["batch"]): line["op_us"] for line in slowest_first}


def contest(
    passes: int, ours: Callable[[], Times], theirs: Mapping[str, Callable[[], Times]]
) -> Contest:
    """All take turns. For each case, the peer's settings with the least median are compared.

    Settings that fail drop out, while there are others.
    """
    sides = {OURS: ours, **theirs}
    series: dict[str, list[Times]] = {side: [] for side in sides}
    for turn in range(passes):
        for side in list(series)[:: -1 if turn % 2 else 1]:
            try:
                series[side].append(sides[side]())
            except Failed:
                del series[side]
                if side == OURS or len(series) == 1:
                    raise

    def best(case: Case) -> Figures:
        times = {side: [turn[case] for turn in turns] for side, turns in series.items()}
        mine = times.pop(OURS)
        settings = min(times, key=lambda each: statistics.median(times[each]))
        return Figures(mine, times[settings], settings)

    cases = set.intersection(*(set(turn) for turns in series.values() for turn in turns))
    return {case: best(case) for case in cases}


def object_count(work: Work, setup: Setup) -> int:
    return work.keys if setup.quick else min(MAX_OBJECTS, MAX_BYTES // work.size)


def common_flags(setup: Setup, link: str) -> list[object]:
    flags: list[object] = ["-n", 1, "--transport", link]
    if link == "rdma":
        flags += ["--device", rdma.find_device(setup).name]
    return [*flags, "--milliseconds", round(setup.seconds * 1000)]


def puts_and_gets(setup: Setup, link: str, works: Sequence[Work], memory: str) -> Times:
    """Each work's keys are a batch. It is also timed one op at a time."""
    lines = []
    for work in works:
        flags = "--size", work.size, "--batch", work.keys, "--objects", object_count(work, setup)
        arguments = *common_flags(setup, link), *flags, "--memory", memory, "--get", "--put"
        lines += bench_lines(setup, "objects", *arguments)
    return times_of(lines)


def beside_pull(link: str, work: Work, memory: str, setup: Setup) -> Figures:
    flags = *common_flags(setup, link), "--size", work.size, "--memory", memory

    def median_us(*arguments: object) -> float:
        return float(bench(setup, *arguments, *flags)["median_us"])

    get = partial(median_us, "objects", "--get", "--objects", 1)
    figures = in_turns(setup.passes, get, partial(median_us, "pull"), "a sync key")
    figures.emulated = link == "rdma" and rdma.find_device(setup).emulated
    return figures


def among_more(work: Work, few: int, many: int, setup: Setup) -> Contest:
    flags = *common_flags(setup, "shm"), "--size", work.size, "--batch", work.keys

    def among(count: int) -> Times:
        return times_of(bench_lines(setup, "objects", *flags, "--objects", count))

    passes = min(setup.passes, MAX_CROWD_PASSES)
    return contest(passes, partial(among, many), {"default options": partial(among, few)})
