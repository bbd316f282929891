"""What a run measured, as a flat list in which the same thing has the same key in every run."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from . import units
from .schema import LINK_RATES, PARTS, TRAINING_TIMES, Row, rows_of
from .units import listed, when

RATE_NAMES = dict(zip(LINK_RATES, ["READ up", "READ down", "WRITE", "both ways", "incast"]))

# A setting goes unsaid when it has this value.
_TRANSFER_DEFAULTS = {"dtype": "f32", "mode": "sync", "memory": "alloc"}
_COLLECTIVE_DEFAULTS = {"dtype": "f32", "style": "blocking", "memory": "plain"}


@dataclass(frozen=True)
class Measure:
    what: str  # all the settings that bear on it
    figure: str
    value: float
    unit: str  # less is better of "us" and "count", and more of the others
    rounds: float | None = None
    note: str = ""  # no part of the key

    @property
    def key(self) -> tuple[str, str, str]:
        return self.what, self.figure, self.unit

    def __str__(self) -> str:
        return units.quantity(self.value, self.unit)

    def speed_over(self, other: Measure) -> float:
        ratio = self.value / other.value
        return 1 / ratio if self.unit in ("us", "count") else ratio


def settings_of(part: str, row: Row) -> dict[str, str]:
    """All that a row of pushpull, push, pull or a collective ran with, other than op and link."""
    collective = part == "collectives"
    defaults = _COLLECTIVE_DEFAULTS if collective else _TRANSFER_DEFAULTS
    count, late = row["calls" if collective else "keys"], row.get("straggle_us")
    settings = {
        "size": units.size(row["size"]),
        "count": when(count != 1, f"{units.number(count)} a round"),
        "workers": units.counted(row["workers"], "worker"),
        "servers": "" if collective else units.counted(row["servers"], "server"),
        "lanes": units.counted(row["lanes"], "lane") if part == "lanes" else "",
        "late": f"one {units.number(late)} us late" if late and not collective else "",
        "job": "the whole job" if part == "job" or row.get("whole_job") else "",
    }
    for name, usual in defaults.items():
        settings[name] = "" if row.get(name) in (None, usual) else f"{name} {row[name]}"
    return settings


def _rounds(part: str, row: Row) -> Iterator[Measure]:
    what = listed(f"{row['op']} on {row['transport']}", *settings_of(part, row).values())
    if part == "workers" and (row["keys"], row["workers"]) == (1, 2):
        what += ", in the scaling"  # the sweep has this row too, and a median would blur both
    yield Measure(what, "p50", row["median_us"], "us", row.get("rounds"))
    # This is of the mean round, so it shows stalls that the median hides.
    yield Measure(what, "algbw", units.speed_of(row).algorithm, "B/s", row.get("rounds"))


def pair_name(row: Row) -> str:
    return f"worker {row['worker']:g} and lane {row['server']:g}.{row['lane']:g}"


def is_within_host(row: Row) -> bool:
    return bool(row["worker_end"]["host"] == row["lane_end"]["host"])


def rounds_of_rate(row: Row, rate: str) -> float | None:
    return row.get(f"{rate.removesuffix('_total')}_rounds")


def _link(_: str, row: Row) -> Iterator[Measure]:
    # By rank and not by name, since a batch system gives the next run other hosts.
    what = f"{pair_name(row)} on {row['transport']}" + when(is_within_host(row), ", within a host")
    hosts = f"{row['worker_end']['host']} and {row['lane_end']['host']}"
    yield Measure(what, "p50", row["median_us"], "us", row.get("round_trips"), hosts)
    for rate, name in RATE_NAMES.items():
        if value := row.get(f"{rate}_bytes_per_second"):
            yield Measure(what, name, value, "B/s", rounds_of_rate(row, rate), hosts)
    if value := row.get("messages_per_second"):
        yield Measure(what, "messages", value, "/s", None, hosts)


def _kernel(_: str, row: Row) -> Iterator[Measure]:
    inputs = f"{units.number(row['inputs'])} x {units.size(row['size'])}"
    what = listed(f"sum of {inputs}", row["dtype"], row["isa"])
    yield Measure(what, "bandwidth", row["bytes_per_second"], "B/s", row.get("rounds"))
    if row.get("update") and row.get("update_median_us"):
        yield Measure(what, row["update"], row["update_median_us"], "us", row.get("rounds"))


def _table(_: str, row: Row) -> Iterator[Measure]:
    what = listed(
        f"{row['op']} of rows on {row['transport']}",
        f"{units.number(row['batch'])} of {units.number(row['rows'])}",
        f"{units.number(row['width'])} wide",
        units.counted(row["workers"], "worker"),
        units.counted(row["servers"], "server"),
    )
    yield Measure(what, "rows", row["rows_per_second"], "/s", row.get("rounds"))


def _objects(_: str, row: Row) -> Iterator[Measure]:
    what = listed(
        f"{row['op']} of objects on {row['transport']}",
        f"{units.number(row['batch'])} of {units.number(row['objects'])}",
        units.size(row["size"]),
        when(row.get("memory") not in (None, "alloc"), f"memory {row.get('memory')}"),
        units.counted(row["workers"], "worker"),
        units.counted(row["servers"], "server"),
    )
    yield Measure(what, "an op", row["op_us"], "us", row.get("rounds"))


def _comparison(_: str, row: Row) -> Iterator[Measure]:
    if not row.get("skipped"):
        work = row["work"].removeprefix("pushpull of ")  # which 0.1.0 left unsaid
        what = f"{row.get('id') or row['peer']}: {work} on {row['link']}"
        yield Measure(what, "kvlane", row["ours"], row["unit"], row.get("rounds"))
        yield Measure(what, "to its peer", row["ratio"], "ratio", row.get("rounds"))


def _training(_: str, row: Row) -> Iterator[Measure]:
    what = listed(
        row.get("model")
        or row.get("network")
        or f"all_reduce of {units.size(row.get('size') or 0)}",
        *(row.get(name) for name in ("store", "backend", "method", "transport")),
        units.counted(row["workers"], "worker"),
        *(f"{name} {units.number(row[name])}" for name in ("servers", "batch") if row.get(name)),
    )
    time = next(row[name] * scale for name, scale in TRAINING_TIMES.items() if row.get(name))
    yield Measure(what, "p50", time, "us", row.get("rounds"))


_READERS: dict[str, Callable[[str, Row], Iterator[Measure]]] = {
    "comparisons": _comparison,
    "links": _link,
    "kernels": _kernel,
    "rows": _table,
    "objects": _objects,
    "training": _training,
}


def measures_of_row(part: str, row: Row) -> Iterator[Measure]:
    for measure in _READERS.get(part, _rounds)(part, row):
        yield replace(measure, what=f"{measure.what}, emulated") if row.get("emulated") else measure


def _pooled(repeats: list[Measure]) -> Measure:
    if len(repeats) == 1:
        return repeats[0]
    value = statistics.median(each.value for each in repeats)
    return replace(repeats[0], value=value, rounds=sum(each.rounds or 0 for each in repeats))


def measures_of(runs: Iterable[Row]) -> dict[tuple[str, str, str], Measure]:
    """What was measured several times counts by its median."""
    found = defaultdict(list)
    for run in runs:
        for part in PARTS:
            for row in rows_of(run, part):
                for measure in measures_of_row(part, row):
                    found[measure.key].append(measure)
    return {key: _pooled(repeats) for key, repeats in found.items()}
