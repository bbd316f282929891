"""The section on `kvlane-bench links`: maps of the hosts, the slow pairs, and the devices."""

from __future__ import annotations

import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator

from . import charts, units
from .layout import FEW_ROWS, Block, Cell, Line, Run, Section, Table, line_of, optional, some_of
from .measures import RATE_NAMES, is_within_host, rounds_of_rate
from .schema import Row, is_faulty, rows_of
from .units import when

SLOW_FACTOR = 2  # as in the table of `kvlane-bench links`
FEW_PAIRS, MOST_PAIRS = 6, 128
_ENDS = "worker_end", "lane_end"
_TITLES = {
    "up": "READ up: the lane reads the worker",
    "down": "READ down: the worker reads the lane",
    "write": "WRITE: the lane writes to the worker",
    "both": "Both ways at once, in each direction",
    "incast_total": "Incast: all workers into one lane",
}
_TEXT = (
    "Each pair of a worker and a lane by itself, with no summing. A cell is the slowest pair "
    "between two hosts, in Gb/s of payload in one direction. It is red if a pair there is at "
    "least twice as slow as the median of like pairs, within a host or between hosts, or if its "
    "data was wrong. Incast has a cell for each lane."
)


def _in_order(names: Iterable[str]) -> list[str]:
    """With node2 before node10."""
    return sorted(set(names), key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), name))


def _paces(row: Row) -> Iterator[tuple[str, float]]:
    """The time that something takes, so less is better for every figure."""
    yield "p50", row["median_us"]
    for rate in RATE_NAMES:
        if value := row.get(f"{rate}_bytes_per_second"):
            yield rate, 1 / value


def _kind(row: Row, figure: str) -> tuple[str, bool]:
    """Pairs within a host are no yardstick for those between hosts. An incast is of both."""
    return figure, is_within_host(row) and figure != "incast_total"


class Pairs:
    """Those of one run and one transport."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows
        self.hosts = [_in_order(row[end]["host"] for row in rows) for end in _ENDS]
        paces = defaultdict(list)
        for row in rows:
            for figure, pace in _paces(row):
                paces[_kind(row, figure)].append(pace)
        usual = {kind: statistics.median_low(each) for kind, each in paces.items()}
        # Each pair, with how many times worse than is usual each of its figures is.
        pairs = [
            (row, {figure: pace / usual[_kind(row, figure)] for figure, pace in _paces(row)})
            for row in rows
        ]
        self.worst_first = sorted(
            pairs, key=lambda pair: (not is_faulty(pair[0]), -max(pair[1].values()))
        )
        self.slow = [row for row, each in pairs if max(each.values()) >= SLOW_FACTOR]

    def map(self, rate: str) -> charts.Map | None:
        incast = rate == "incast_total"
        names = _in_order(map(_lane_of, self.rows)) if incast else self.hosts[0]
        down, across = (
            {name: at for at, name in enumerate(each)} for each in (names, self.hosts[1])
        )
        cells: dict[tuple[int, int], float] = {}
        marked, between = set(), set()
        for row, slowdown in self.worst_first:
            if rate not in slowdown:
                continue
            name = _lane_of(row) if incast else row["worker_end"]["host"]
            cell = down[name], across[row["lane_end"]["host"]]
            value = units.gigabits(row[f"{rate}_bytes_per_second"])
            cells[cell] = min(value, cells.get(cell, value))
            if slowdown[rate] >= SLOW_FACTOR or (is_faulty(row) and not incast):
                marked.add(cell)
            if not is_within_host(row):
                between.add(cell)
        if len(cells) < 2:  # the table says as much
            return None
        # Pairs within a host may be far faster than the network, and mustn't set the scale.
        most = max(cells[cell] for cell in between or cells)
        axes = "lane" if incast else "the worker's host", "the lane's host"
        return charts.Map(
            f"{_TITLES[rate]}, Gb/s", *axes, names, self.hosts[1], cells, marked, most
        )


def _lane_of(row: Row) -> str:
    return f"{row['lane']:g}"


def _end(who: str, end: Row) -> Cell:
    return Cell(end["host"], [f"{who}, {end['device']}" if end.get("device") else who])


def _retries(row: Row, field: str) -> str:
    both = [optional(row[end].get(field)) for end in _ENDS]
    return when(any(both), " / ".join(each or "-" for each in both))


def _pair_line(row: Row, slowdown: dict[str, float]) -> Line:
    def figure(name: str, text: str, rounds: float | None, share: float | None) -> Cell:
        slow = slowdown[name] >= SLOW_FACTOR
        notes = [when(slow, f"▼ {slowdown[name]:.1f} times slower")]
        notes += [when(share is not None, f"{units.share(share)} of line")]
        return Cell(text, [*notes, when(rounds, units.counted(rounds or 0, "round"))], slow)

    rates = [
        figure(
            rate,
            f"{units.digits(units.gigabits(row[f'{rate}_bytes_per_second']))} Gb/s",
            rounds_of_rate(row, rate),
            row.get(f"{rate}_line_rate_share"),
        )
        if rate in slowdown
        else ""
        for rate in RATE_NAMES
    ]
    incast = _retries(row, "incast_retries")
    return line_of(
        row,
        _end(f"worker {row['worker']:g}", row["worker_end"]),
        _end(f"lane {row['server']:g}.{row['lane']:g}", row["lane_end"]),
        figure("p50", units.time(row["median_us"]), row.get("round_trips"), None),
        *rates,
        units.frequency(row["messages_per_second"]) if row.get("messages_per_second") else "",
        Cell(_retries(row, "retries"), [f"{incast} in incast"] if incast else ()),
    )


def _pairs_table(pairs: Pairs, most: int) -> Table:
    count = len(pairs.rows)
    title = f"The slowest {most} of {count:,} pairs" if count > most else "The pairs"
    columns = ["worker", "lane", "8 B, p50", *RATE_NAMES.values(), "messages", "retries"]
    return Table(title, columns, (_pair_line(*pair) for pair in pairs.worst_first[:most]), words=2)


def _device_blocks(rows: list[Row]) -> Iterator[Block]:
    ends = {(row[end]["host"], row[end].get("device")): row[end] for row in rows for end in _ENDS}
    places = {host: at for at, host in enumerate(_in_order(host for host, _ in ends))}
    kinds, lines = defaultdict(list), []
    for host, device in sorted((key for key in ends if key[1]), key=lambda k: (places[k[0]], k[1])):
        end = ends[host, device]
        megabits = end.get("megabits_per_second")
        kind = (end.get("driver") or "", end.get("firmware") or "")
        figures = f"{megabits / 1000:g}" if megabits else "", optional(end.get("mtu"))
        kinds[(*kind, *figures)].append(f"{host} {device}")
        lines.append(Line([host, device, *kind, end.get("gid") or "", *figures]))
    columns = ["host", "device", "driver", "firmware", "GID", "Gb/s", "MTU"]
    block = Block(tables=[Table("The devices", columns, lines, words=5)])
    if len(lines) > FEW_ROWS:
        # The rarest first, since the odd one out is what the reader is looking for.
        alike = [
            Line([some_of(names), *kind, units.number(len(names))])
            for kind, names in sorted(kinds.items(), key=lambda item: len(item[1]))
        ]
        columns = ["devices", "driver", "firmware", "Gb/s", "MTU", "count"]
        yield Block(tables=[Table("The kinds of device", columns, alike, words=3)])
        block.fold = f"All {len(lines):,} devices, with their GIDs"
    if lines:
        yield block


def _blocks(title: str, pairs: Pairs) -> Iterator[Block]:
    maps = [charts.host_map(each) for each in map(pairs.map, RATE_NAMES) if each]
    slow = pairs.slow
    text = "No pair is slow."
    if slow:
        ends = [
            f"{row[end]['host']} {row[end].get('device') or ''}" for row in slow for end in _ENDS
        ]
        commonest = statistics.mode(ends)
        count = sum(commonest in pair for pair in zip(ends[::2], ends[1::2]))
        text = f"{len(slow):,} of {len(pairs.rows):,} pairs {'are' if slow[1:] else 'is'} slow."
        text += when(count > 1, f" {count:,} of them end at {commonest.strip()}.")
    yield Block(title, text, charts=maps)
    yield Block(tables=[_pairs_table(pairs, FEW_PAIRS)])
    if len(pairs.rows) > FEW_PAIRS:
        yield Block(tables=[_pairs_table(pairs, MOST_PAIRS)], fold="More pairs")
    yield from _device_blocks(pairs.rows)


def section(runs: list[Run]) -> tuple[Section, list[str]]:
    """Also gives a line for each map that has slow pairs."""
    result, alarms = Section("links", "The links between hosts", _TEXT), []
    for run in runs:
        by_transport = defaultdict(list)
        for row in rows_of(run.data, "links"):
            by_transport[row["transport"]].append(row)
        for transport, rows in by_transport.items():
            emulated = any(row.get("emulated") for row in rows)
            title, pairs = run.titled(transport) + when(emulated, " (emulated)"), Pairs(rows)
            blocks = list(_blocks(title, pairs))
            result.blocks += blocks
            if pairs.slow:
                alarms.append(f"{title}: {blocks[0].text}")
    return result, alarms
