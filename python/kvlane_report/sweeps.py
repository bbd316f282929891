"""The sections that plot rounds against size, workers or lanes, and the main plot."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from . import charts, units
from .layout import Block, Key, Run, Section, Table, line_of, optional
from .measures import settings_of
from .schema import Row, is_faulty, rows_of
from .units import listed, when

LEAST_BULK = 64 * 1024  # a round of smaller keys is judged by its time
MOST_BLOCKS, MOST_SERIES = 12, 48
_OWN_LOOKS = {"shm": 0, "tcp": 1, "rdma": 2}

_UNITS = (
    "algbw is one worker's bytes over the mean round, and busbw is as nccl-tests defines it. Gb/s "
    "is one direction of one worker's link, and “of line” is the busiest port's share of its rate. "
    "A p99, the whisker above a point, needs 100 rounds."
)
_SECTIONS = {
    "collectives": (
        "Collectives",
        f"Blocking calls on f32 in ordinary memory, with no server. {_UNITS}",
    ),
    "sizes": (
        "Latency and bandwidth",
        "One synchronous f32 key in memory from kvl_alloc, unless stated. Each worker and server "
        f"is a process. A time is that of a round, on the slowest worker. {_UNITS}",
    ),
    "job": (
        "The job as launched",
        "All the workers and servers of the job that the report ran in, on the links that they "
        "chose.",
    ),
    "workers": (
        "Scaling with workers",
        "Rounds of pushpull against one server, whose link the workers share. Where a host has "
        "more workers and lanes than CPUs, they take turns on them.",
    ),
    "lanes": (
        "Scaling with lanes",
        "Rounds of pushpull by two workers. A lane is one of the server's threads, with its own "
        "links and share of the keys; another helps only if it has a CPU to itself.",
    ),
}


@dataclass
class Series:
    run: Run
    name: str
    settings: str
    look: int
    x: str
    rows: list[Row]

    @property
    def emulated(self) -> bool:
        return any(row.get("emulated") for row in self.rows)

    @property
    def key(self) -> Key:
        note = listed(self.settings, self.rows[-1].get("path"))
        glyph = charts.MARKERS[charts.marker_of(self.look)]
        return Key(glyph, charts.colour_of(self.look), self.name, note, self.emulated)

    def line(self, y: Callable[[Row], float], tails: bool) -> charts.Line:
        return charts.Line(
            self.look,
            self.emulated,
            [row[self.x] for row in self.rows],
            [y(row) for row in self.rows],
            [units.speed_of(row).p99 if tails else None for row in self.rows],
            [is_faulty(row) for row in self.rows],
        )

    def table(self) -> Table:
        columns = [self.x, "p50", "p99", "algbw", "busbw", "Gb/s", "of line", "ops", "rounds"]
        lines = [
            line_of(
                row,
                units.size(row["size"]) if self.x == "size" else units.number(row[self.x]),
                units.time(row["median_us"]),
                units.time(speed.p99) if speed.p99 else "",
                units.rate(speed.algorithm),
                when(speed.bus, units.rate(speed.bus)),
                f"{speed.link_gigabits:.2f}" if speed.link_gigabits >= 0.005 else "<0.01",
                units.share(row.get("line_rate_share")),
                units.frequency(speed.messages),
                optional(row.get("rounds")),
            )
            for row, speed in zip(self.rows, map(units.speed_of, self.rows))
        ]
        return Table(self.name + when(self.emulated, " (emulated)"), columns, lines)

    def ends(self) -> list[tuple[str, str]]:
        """The time at its least size, and the bandwidth at its greatest."""
        first, last = self.rows[0], self.rows[-1]
        return [
            (units.time(first["median_us"]), f"p50 at {units.size(first['size'])}"),
            (units.rate(units.speed_of(last).algorithm), f"algbw at {units.size(last['size'])}"),
        ]


def _group(runs: list[Run], part: str) -> dict[str, list[Series]]:
    """The series of each of the part's blocks, which is an op, or in scaling a size."""
    x = part if part in ("workers", "lanes") else "size"
    blocks: dict[str, dict[tuple[str, str], Series]] = {}
    looks: dict[str, int] = {}
    for run in runs:
        for row in rows_of(run.data, part):
            settings = settings_of(part, row)
            title = (
                row["op"] if x == "size" else listed(settings.pop("size"), settings.pop("count"))
            )
            del settings[x]
            job = settings.pop("job") and part != "job"
            name = run.titled(row["transport"] + when(job, ", the whole job"))
            said = listed(*settings.values())
            block = blocks.setdefault(title, {})
            if (name, said) not in block:
                taken = {series.look for series in block.values()}
                look = looks.get(name, _OWN_LOOKS.get(row["transport"], len(_OWN_LOOKS)))
                while look in taken:
                    look = max(look + 1, len(_OWN_LOOKS))
                looks.setdefault(name, look)
                block[name, said] = Series(run, name, said, look, x, [])
            block[name, said].rows.append(row)
    for block in blocks.values():
        for series in block.values():
            series.rows.sort(key=lambda row: row[x])
    return {title: list(block.values()) for title, block in blocks.items()}


def _charts(title: str, series: list[Series], bus: bool = False) -> list[charts.LineChart]:
    def bandwidth(row: Row) -> float:
        return units.speed_of(row).bus if bus else units.speed_of(row).algorithm

    rates = [each.line(bandwidth, False) for each in series]
    times = [each.line(lambda row: row["median_us"], True) for each in series]
    return [
        charts.LineChart(f"{title}: {'busbw' if bus else 'algbw'}", series[0].x, False, rates),
        charts.LineChart(f"{title}: time of a round", series[0].x, True, times),
    ]


def section(runs: list[Run], part: str) -> Section:
    result = Section(part, *_SECTIONS[part])
    for index, (title, series) in enumerate(_group(runs, part).items()):
        block = Block(title, tables=[each.table() for each in series])
        block.fold = "The figures, and their rounds" if index else ""
        if index < MOST_BLOCKS and len(series) <= MOST_SERIES:
            both = _charts(title, series, bus=part == "collectives")
            block.legend = [each.key for each in series]
            block.charts = [charts.lines(chart) for chart in both]
        result.blocks.append(block)
    return result


def main_series(runs: list[Run]) -> list[Series]:
    return _group(runs, "sizes").get("pushpull", [])


def _describe(series: Series) -> str:
    hosts = series.run.data["hosts"]
    words = [", ".join(f"{figure} {what}" for figure, what in series.ends())]
    words.append(series.key.note if len(hosts) != 1 else f"{series.settings}, one host")
    words += [f"{host['cpu']}, {units.counted(host['cpus'], 'CPU')}" for host in hosts[:1]]
    words += [when(series.emulated, "predicts no real hardware")]
    words += [when(any(map(is_faulty, series.rows)), "✗ wrong data")]
    name = series.name if series.run.data.get("label") else series.rows[0]["transport"]
    return f"{name}{when(series.emulated, ' (emulated)')}: {' · '.join(filter(None, words))}"


def main_plot(runs: list[Run]) -> str | None:
    series = main_series(runs)[:MOST_SERIES]
    if not series:
        return None
    caption = "algbw is one worker's bytes over the mean round. A whisker reaches from p50 to p99."
    return charts.lines_alone(_charts("pushpull", series), list(map(_describe, series)), caption)
