"""Two sides that can each work in several ways, of which each side's fastest is compared."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from comparison import Figures

STYLES = [
    issue + place for issue in ("blocking", "nonblocking", "batch") for place in ("", "-in-place")
]
# A contender is timed no further once even its best pass takes so many times its side's leader's.
HOPELESS = 1.4


@dataclass
class Contender:
    library: str
    settings: str
    measure: Callable[[], Any]  # gives an object with median_us and rounds
    times: list[float] = field(default_factory=list)
    rounds: int = 0

    def take_turn(self) -> None:
        result = self.measure()
        self.times.append(result["median_us"])
        self.rounds += result["rounds"]

    def median(self) -> float:
        return statistics.median(self.times)


def fastest(contenders: Sequence[Contender]) -> Contender:
    return min(contenders, key=Contender.median)


def hopeful(side: Sequence[Contender]) -> list[Contender]:
    limit = HOPELESS * fastest(side).median()
    return [each for each in side if min(each.times) <= limit]


def race(passes: int, ours: Sequence[Contender], theirs: Sequence[Contender]) -> Figures:
    """The order is reversed after each pass, so that a drift in the load favours neither side."""
    entered = theirs
    for turn in range(passes):
        # A single pass may have met a busy moment.
        if turn >= 2:
            ours, theirs = hopeful(ours), hopeful(theirs)
        for contender in [*ours, *theirs][:: -1 if turn % 2 else 1]:
            contender.take_turn()
    mine, best = fastest(ours), fastest(theirs)
    libraries = {
        name: round(fastest([each for each in entered if each.library == name]).median(), 4)
        for name in dict.fromkeys(each.library for each in entered)
    }
    details = {
        "style": mine.settings,
        "rounds": mine.rounds,
        "peer_rounds": best.rounds,
        "peers": libraries,
    }
    return Figures(mine.times, best.times, f"{best.library}, {best.settings}", details=details)
