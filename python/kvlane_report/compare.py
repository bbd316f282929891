"""Sets two runs side by side, for `kvlane-bench compare` and for a page of several."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from . import units
from .measures import Measure, measures_of, measures_of_row
from .schema import PARTS, Row, is_faulty, rows_of
from .units import when

DEFAULT_THRESHOLD = 1.5


@dataclass(frozen=True)
class Change:
    old: Measure
    new: Measure

    @property
    def ratio(self) -> float:
        """The new speed over the old."""
        return self.new.speed_over(self.old)

    @property
    def rounds(self) -> str:
        both = [units.number(each.rounds) if each.rounds else "-" for each in (self.old, self.new)]
        return " / ".join(both)


class Comparison:
    def __init__(self, old: list[Row], new: list[Row], threshold: float) -> None:
        before, after = measures_of(old), measures_of(new)
        self.threshold = threshold
        self.changes = [Change(before[key], each) for key, each in after.items() if key in before]
        self.only_old = [each for key, each in before.items() if key not in after]
        self.only_new = [each for key, each in after.items() if key not in before]
        self.slower = [change for change in self.changes if self.is_slower(change)]
        self.faster = [change for change in self.changes if change.ratio > threshold]

    def is_slower(self, change: Change) -> bool:
        return change.old.speed_over(change.new) > self.threshold

    def verdict(self, change: Change) -> str:
        if self.is_slower(change):
            return f"SLOWER, {units.digits(1 / change.ratio)} times"
        return "faster" if change.ratio > self.threshold else ""

    def summary(self) -> str:
        mean = math.exp(sum(math.log(each.ratio) for each in self.changes) / len(self.changes))
        return (
            f"{units.counted(len(self.changes), 'figure')} compared: {len(self.slower)} more than "
            f"{self.threshold:g} times slower, and {len(self.faster)} as much faster. "
            f"The geometric mean of the ratios is {units.digits(mean)}."
        )


def origin_of(run: Row) -> str:
    label = f'"{run["label"]}"' if run.get("label") else "no label"
    return f"{label}, commit {run.get('commit') or 'unknown'}"


def faults_of(runs: list[Row]) -> Iterator[str]:
    for run in runs:
        yield from (f"{remark['what']}: {remark['reason']}" for remark in run["failures"])
        for part in PARTS:
            for row in filter(is_faulty, rows_of(run, part)):
                measure = next(measures_of_row(part, row), None)
                if measure:
                    yield f"{measure.what}: wrong data"
                else:
                    yield f"{row.get('id') or row['work']}: {row['skipped']}"


def _table(comparison: Comparison) -> Iterator[str]:
    lines = [["what", "figure", "old", "new", "ratio", "rounds", ""]]
    for change in comparison.changes:
        old, new = (str(each).replace("µ", "u") for each in (change.old, change.new))
        verdict, note = comparison.verdict(change), change.new.note
        remark = f"<< {verdict}" + when(note, f" ({note})") if verdict else ""
        ratio = units.digits(change.ratio)
        lines.append([change.new.what, change.new.figure, old, new, ratio, change.rounds, remark])
    widths = [max(map(len, column)) for column in zip(*lines)]
    for line in lines:
        cells = (f"{cell:{side}{width}}" for cell, side, width in zip(line, "<<>>>><", widths))
        yield "  ".join(cells).rstrip()


def _unmatched(side: str, measures: list[Measure]) -> Iterator[str]:
    figures: dict[str, list[str]] = {}
    for measure in measures:
        figures.setdefault(measure.what, []).append(measure.figure)
    if figures:
        yield from ("", f"Only in {side}:")
        yield from (f"  {what}: {', '.join(names)}" for what, names in figures.items())


def as_text(comparison: Comparison) -> Iterator[str]:
    if comparison.changes:
        yield from ("A ratio is the new speed over the old, so below 1 is slower.", "")
        yield from _table(comparison)
    yield from _unmatched("OLD", comparison.only_old)
    yield from _unmatched("NEW", comparison.only_new)
