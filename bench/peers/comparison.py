"""What a row is, and how its two sides take turns."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from children import Failed, Unavailable

KIB = 1024
MIB = 1024 * KIB


@dataclass
class Setup:
    """What all the rows of a run share."""

    bench: Path
    passes: int
    quick: bool
    device: str | None
    pythons: dict[str, Path | None]  # by framework
    prefixes: dict[str, Path | None]  # by peer
    scratch: Path
    versions: dict[str, str] = field(default_factory=dict)
    wrapper: Sequence[object] = ()  # the words before kvlane-bench, in its command

    @property
    def seconds(self) -> float:
        """How long one side is timed in one pass."""
        return 0.01 if self.quick else 0.2

    @property
    def trial_seconds(self) -> float:
        return 0.002 if self.quick else 0.03

    def environment(self, name: str) -> Path:
        """The one given, or where tests/python/environment puts it in the build directory."""
        return self.prefixes.get(name) or self.bench.parents[1] / "python-environments" / name


@dataclass(frozen=True)
class Work:
    keys: int
    size: int
    workers: int = 2

    def __str__(self) -> str:
        units = (MIB, "MiB"), (KIB, "KiB"), (1, "B")
        size = next(f"{self.size // unit} {name}" for unit, name in units if self.size % unit == 0)
        text = size if self.keys == 1 and self.size < KIB else f"{self.keys} x {size}"
        if self.workers == 2:
            return text
        return f"{text}, {self.workers} worker{'s' if self.workers > 1 else ''}"


@dataclass
class Figures:
    """One of each side for each pass."""

    ours: list[float]
    theirs: list[float]
    peer_settings: str
    emulated: bool = False
    details: dict[str, Any] = field(default_factory=dict)  # more fields for the result


def in_turns(
    passes: int, ours: Callable[[], float], theirs: Callable[[], float], peer_settings: str
) -> Figures:
    """The sides also take turns at going first, so that a drift in the load favours neither."""
    figures = Figures([], [], peer_settings)
    sides = [(ours, figures.ours), (theirs, figures.theirs)]
    for _ in range(passes):
        for measure, series in sides:
            series.append(measure())
        sides.reverse()
    return figures


@dataclass(frozen=True)
class Row:
    id: str
    link: str
    work: str
    peer: str
    unit: str  # "B/s", of which more is better, or "us" or "count"
    target: float | None
    measure: Callable[[Setup], Figures]

    def heading(self) -> dict[str, Any]:
        names = "id", "link", "work", "peer"
        return {"kind": "comparison", **{name: getattr(self, name) for name in names}}

    def without_result(self, cause: Exception) -> dict[str, Any]:
        if isinstance(cause, Unavailable):
            return {**self.heading(), "skipped": str(cause)}
        return {**self.heading(), "skipped": f"failed: {cause}", "failed": True}

    def result(self, figures: Figures, judged: bool) -> dict[str, Any]:
        if min(figures.ours + figures.theirs) <= 0:
            raise Failed(f"a figure isn't positive: {figures.ours} beside {figures.theirs}")
        pairs = zip(figures.ours, figures.theirs)
        ratios = [ours / theirs if self.unit == "B/s" else theirs / ours for ours, theirs in pairs]
        ratio = round(statistics.median(ratios), 4)
        target = self.target if judged else None
        return {
            **self.heading(),
            "peer_settings": figures.peer_settings,
            "unit": self.unit,
            "ours": round(statistics.median(figures.ours), 4),
            "theirs": round(statistics.median(figures.theirs), 4),
            "ratio": ratio,
            "ratio_low": round(min(ratios), 4),
            "ratio_high": round(max(ratios), 4),
            "target": target,
            "met": None if target is None else ratio >= target,
            "emulated": figures.emulated,
            "passes": len(ratios),
            **figures.details,
        }

    def run(self, setup: Setup) -> dict[str, Any]:
        try:
            return self.result(self.measure(setup), judged=not setup.quick)
        except (Unavailable, Failed) as cause:
            return self.without_result(cause)
