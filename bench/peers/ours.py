"""kvlane's side of the rows, and the rows that set it beside itself or beside a bare read."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any

from children import Failed, json_lines, run
from comparison import Figures, Setup, Work, in_turns
from race import Contender

MIN_ROUNDS = 5
MAX_ROUNDS = 1_000_000
# A pass of `kvlane-bench sum` spends seconds on filling and checking its inputs.
MAX_SUM_PASSES = 3


def bench_lines(setup: Setup, *arguments: object) -> list[Any]:
    results = json_lines(run([*setup.wrapper, setup.bench, *arguments, "--json"]))
    if not all(result.get("verified") for result in results):
        raise Failed("kvlane-bench didn't verify its data")
    return results


def bench(setup: Setup, *arguments: object) -> Any:
    return bench_lines(setup, *arguments)[0]


def commit_of(setup: Setup) -> dict[str, str]:
    """The field that kvlane-bench gives, if any. Should it fail, the rows will say how."""
    with suppress(Failed):
        result = bench(setup, "sum", "--size", 64, "--rounds", 1, "--no-saxpy")
        if "commit" in result:
            return {"commit": result["commit"]}
    return {}


class Collective:
    """An all-reduce in ordinary memory, for each of the work's keys."""

    def __init__(self, setup: Setup, link: str, work: Work, *flags: object) -> None:
        self.setup = setup
        self.arguments = ["collective", "--transport", link, "-n", work.workers]
        self.arguments += ["--calls", work.keys, "--size", work.size, *flags]

    def run(self, style: str, seconds: float) -> list[Any]:
        flags = "--style", style, "--milliseconds", round(seconds * 1000)
        return bench_lines(self.setup, *self.arguments, *flags)

    def timed(self, style: str) -> Any:
        return self.run(style, self.setup.seconds)[0]

    def contenders(self) -> list[Contender]:
        """The two styles that a short trial finds best."""
        trial = sorted(self.run("all", self.setup.trial_seconds), key=lambda one: one["median_us"])
        styles = [result["style"] for result in trial[:2]]
        return [Contender("kvlane", style, partial(self.timed, style)) for style in styles]


class Pushpull:
    def __init__(self, setup: Setup, link: str, work: Work, *flags: object) -> None:
        self.setup = setup
        self.arguments = ["pushpull", "--transport", link, "-n", work.workers]
        self.arguments += ["--keys", work.keys, "--size", work.size, *flags]
        self.seconds = setup.seconds
        self.round_us: float | None = None

    def run(self, rounds: int) -> Any:
        result = bench(self.setup, *self.arguments, "--rounds", rounds)
        self.round_us = result["median_us"]
        return result

    def timed(self) -> Any:
        """Runs for as long as the peers do, going by the last run."""
        if self.setup.quick:
            return self.run(MIN_ROUNDS)
        round_us = self.round_us or self.run(MIN_ROUNDS)["median_us"]
        fitting = int(self.seconds * 1e6 / round_us)
        return self.run(min(max(fitting, MIN_ROUNDS), MAX_ROUNDS))

    def microseconds(self) -> float:
        return float(self.timed()["median_us"])

    def bytes_per_second(self) -> float:
        return float(self.timed()["bytes_per_second"])


def beside_read(dtype: str, work: Work, setup: Setup) -> Figures:
    """kvlane-bench itself alternates the sum and the read."""
    flags = "--dtype", dtype, "--inputs", work.keys, "--size", work.size, "--rounds", MIN_ROUNDS
    passes = min(setup.passes, MAX_SUM_PASSES)
    results = [bench(setup, "sum", "--no-saxpy", *flags) for _ in range(passes)]
    return Figures(
        [result["bytes_per_second"] for result in results],
        [result["read_bytes_per_second"] for result in results],
        "the same inputs, on the same thread",
    )


def with_straggler(link: str, work: Work, delay_us: int, setup: Setup) -> Figures:
    late = Pushpull(setup, link, work, "--straggle", delay_us)
    base = Pushpull(setup, link, work)
    return in_turns(
        setup.passes, lambda: late.microseconds() - delay_us, base.microseconds, "default options"
    )


def with_plain_memory(link: str, work: Work, setup: Setup) -> Figures:
    plain, base = Pushpull(setup, link, work, "--memory", "plain"), Pushpull(setup, link, work)
    return in_turns(setup.passes, plain.microseconds, base.microseconds, "default options")


def scaled(link: str, small: Work, large: Work, setup: Setup) -> Figures:
    """Ours is the large round's time for as much work as the small round does."""
    growth = large.keys * large.workers / (small.keys * small.workers)
    grown, base = Pushpull(setup, link, large), Pushpull(setup, link, small)
    return in_turns(
        setup.passes, lambda: grown.microseconds() / growth, base.microseconds, "default options"
    )
