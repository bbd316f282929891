"""The sections that are mostly tables: changes, peers, kernels, machines and omissions."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

from . import charts, units
from .compare import DEFAULT_THRESHOLD, Change, Comparison
from .layout import (
    FEW_ROWS,
    Block,
    Cell,
    Key,
    Line,
    Run,
    Section,
    Table,
    line_of,
    optional,
    some_of,
)
from .measures import measures_of_row
from .schema import Row, rows_of
from .units import listed, when

MOST_SLOWER, MOST_CHANGES, MOST_KERNEL_CHARTS = 25, 1000, 32
_WIDEST_RATIO = 16
_ISA_LOOKS = {"portable": 6, "avx2": 4}
_GRADES = "failure", "warning", "note", "ok"


def _place(ratio: float) -> float:
    return 0.5 + max(-1, min(1, math.log(ratio, _WIDEST_RATIO))) / 2


def _ratio_bar(ratio: float, target: float | None = None) -> Cell:
    low, high = sorted([0.5, _place(ratio)])
    return Cell("", bad=ratio < 1, bar=(low, high), aim=_place(target) if target else None)


# ---- Changes between runs


def _changes_table(title: str, comparison: Comparison, changes: list[Change], most: int) -> Table:
    def line(change: Change) -> Line:
        slower, new = comparison.is_slower(change), change.new
        ratio = Cell(when(slower, "▼ ") + units.digits(change.ratio), bad=slower)
        what = Cell(new.what, [new.note])
        cells = what, new.figure, str(change.old), str(new), ratio, _ratio_bar(change.ratio)
        return Line([*cells, change.rounds], when(slower, "lost"))

    worst = sorted(changes, key=lambda change: change.ratio)[:most]
    title += when(len(changes) > most, f": the worst {most} of {len(changes):,}")
    columns = ["what", "figure", "old", "new", "ratio", "", "rounds"]
    return Table(title, columns, map(line, worst), words=2)


def changes(runs: list[Run]) -> tuple[Section, list[str]]:
    """Each run against the first that has any of its rows. Also gives a line for a slower run."""
    text = "A ratio is the later run's speed over the earlier one's, so below 1 is slower."
    result, alarms = Section("changes", "Changes between runs", text), []
    for index, new in enumerate(runs):
        for old in runs[:index]:
            found = Comparison([old.data], [new.data], DEFAULT_THRESHOLD)
            if not found.changes:
                continue
            title = f"{new.name} against {old.name}"
            unmatched = len(found.only_old) + len(found.only_new)
            text = found.summary() + when(
                unmatched, f" Figures that only one run has: {unmatched:,}."
            )
            slower = _changes_table("Slower", found, found.slower, MOST_SLOWER)
            every = _changes_table("All", found, found.changes, MOST_CHANGES)
            result.blocks.append(Block(title, text, tables=[slower]))
            result.blocks.append(Block(tables=[every], fold="Every figure"))
            if found.slower:
                worst = min(found.slower, key=lambda change: change.ratio)
                alarms.append(
                    f"{new.name} is slower than {old.name} in {len(found.slower):,} of "
                    f"{units.counted(len(found.changes), 'figure')}, by up to "
                    f"{units.digits(1 / worst.ratio)} times ({worst.new.what})."
                )
            break
    return result, alarms


# ---- Peers


def _meets_target(row: Row) -> bool:
    if row.get("met") is None:
        return bool(row.get("target") and row["ratio"] >= row["target"])
    return bool(row["met"])


def _peer_line(row: Row) -> Line:
    ratio, target, met = row["ratio"], row.get("target"), _meets_target(row)
    notes = []
    if row.get("ratio_low") and (row.get("ratio_high") or 0) > row["ratio_low"]:
        notes.append(f"{row['ratio_low']:.2f} to {row['ratio_high']:.2f}")
    # Rounding must not make a loss look like a draw.
    shown = f"▼ lost {min(ratio, 0.99):.2g}" if ratio < 1 else units.digits(ratio)
    nouns = {"passes": "turn", "rounds": "round"}
    counts = [units.counted(row[name], noun) for name, noun in nouns.items() if row.get(name)]
    cells = [
        Cell(row["link"], [when(row.get("emulated"), "emulated")]),
        row["work"],
        Cell(row["peer"], [row.get("peer_settings") or ""]),
        Cell(units.quantity(row["ours"], row["unit"]), counts),
        units.quantity(row["theirs"], row["unit"]),
        Cell(shown, notes, bad=ratio < 1),
        _ratio_bar(ratio, target),
        Cell(f"{target:.3g} {'✓ met' if met else '✗ missed'}", bad=not met) if target else "",
    ]
    style = when(ratio < 1 and not met, "lost ") + when(row.get("emulated"), "emulated")
    return Line(cells, style)


def _skipped_line(row: Row) -> Line:
    failed = bool(row.get("failed"))
    return Line(
        [
            row["link"],
            row["work"],
            row["peer"],
            Cell(when(failed, "✗ ") + row["skipped"], bad=failed),
        ]
    )


def peers(runs: list[Run]) -> Section:
    text = (
        "The ratio is kvlane's speed over the peer's, so more is better. Below it is its range "
        "over the turns, and ▲ is the target. Some peers are bare limits of the machine, or kvlane "
        "itself on easier work; a loss is shaded unless its target allows for it."
    )
    result = Section("comparisons", "Against the peers", text)
    for run in (run for run in runs if run.data["comparisons"]):
        rows = [row for row in run.data["comparisons"] if not row.get("skipped")]
        aimed = [row for row in rows if row.get("target")]
        text = f"kvlane loses {sum(row['ratio'] < 1 for row in rows)} of {len(rows)} comparisons"
        text += when(aimed, f", and meets {sum(map(_meets_target, aimed))} of {len(aimed)} targets")
        versions = ", ".join(" ".join(each) for each in run.data["peer_versions"].items())
        columns = ["link", "work", "peer", "kvlane", "the peer", "ratio", "", "target"]
        skipped = [_skipped_line(row) for row in run.data["comparisons"] if row.get("skipped")]
        tables = [
            Table("", columns, map(_peer_line, rows), words=3),
            Table("Not run", [*columns[:3], "why"], skipped, words=4),
        ]
        text += f". The peers are {versions}." if versions else "."
        result.blocks.append(Block(run.name, text, tables=tables))
    return result


# ---- Kernels, and the benchmarks that a report doesn't run


def _kernel_table(title: str, types: list[str], by_isa: dict[str, dict[str, Row]]) -> Table:
    def cells(row: Row | None) -> Iterator[Cell | str]:
        if not row:
            yield from ("", "")
            return
        rate, read = row["bytes_per_second"], row.get("read_bytes_per_second")
        notes = [units.counted(row["rounds"], "round")] if row.get("rounds") else []
        notes += [when(not row["verified"], "✗ wrong data")]
        yield Cell(units.rate(rate), notes, bad=not row["verified"])
        yield f"{rate / read:.2f}" if read else ""

    lines = [
        Line([name, *(cell for rows in by_isa.values() for cell in cells(rows.get(name)))])
        for name in types
    ]
    return Table(title, ["type", *(name for isa in by_isa for name in (isa, "of read"))], lines)


def _bars(isa: str, rows: dict[str, Row]) -> charts.Bars:
    def figures(field: str) -> dict[str, float]:
        return {name: row[field] for name, row in rows.items() if row.get(field)}

    look = _ISA_LOOKS.get(isa, 0)
    return charts.Bars(isa, look, figures("bytes_per_second"), figures("read_bytes_per_second"))


def kernels(runs: list[Run]) -> Section:
    text = (
        "The sum alone, on one thread, counting the bytes of its inputs. The dash over each bar is "
        "a bare read of the same inputs, timed in turns with it, and “of read” is the sum's share "
        "of that speed. Small inputs stay in the cache, and large ones come from memory."
    )
    grids: dict[str, dict[str, dict[str, Row]]] = {}
    for run in runs:
        for row in run.data["kernels"]:
            title = f"{units.counted(row['inputs'], 'input')} of {units.size(row['size'])}"
            title = run.titled(title) + when(row.get("emulated"), " (emulated)")
            grids.setdefault(title, {}).setdefault(row["isa"], {})[row["dtype"]] = row
    legend: dict[str, Key] = {}
    drawn, tables = [], []
    for title, by_isa in grids.items():
        types = list(dict.fromkeys(name for rows in by_isa.values() for name in rows))
        sets = [_bars(isa, rows) for isa, rows in by_isa.items()]
        legend |= {each.name: Key("■", charts.colour_of(each.look), each.name) for each in sets}
        tables.append(_kernel_table(title, types, by_isa))
        if len(tables) <= MOST_KERNEL_CHARTS:
            drawn.append(charts.bars(title, types, sets))
    block = Block(legend=list(legend.values()), charts=drawn, tables=tables)
    return Section("kernels", "Summing kernels", text, [block] if tables else [])


def others(runs: list[Run]) -> Section:
    lines = [
        line_of(row, run.titled(each.what), each.figure, str(each), optional(each.rounds))
        for run in runs
        for part in ("rows", "objects", "training")
        for row in rows_of(run.data, part)
        for each in measures_of_row(part, row)
    ]
    table = Table("", ["what", "figure", "value", "rounds"], lines, words=2)
    blocks = [Block(tables=[table])] if lines else []
    return Section("others", "Tables, objects and training", "", blocks)


# ---- Machines


def _port_text(port: Row) -> str:
    words = listed(
        port["fabric"],
        when(port["gigabits"] and not port["emulated"], f"{port['gigabits']:g} Gb/s"),
        f"MTU {port['mtu']:g}",
        *(f"{name} {port[name]}" for name in ("driver", "firmware") if port.get(name)),
        when(port.get("gid"), f"GID {port.get('gid')}"),
        when(not port["usable"], "not usable"),
        when(port["emulated"], "emulated"),
    )
    return f"{port['device']} port {port['port']:g}: {words}"


def _host_line(host: Row) -> Line:
    cpu = [
        listed(units.counted(host["cpus"], "CPU"), host["isa"], when(host["emulated"], "emulated"))
    ]
    if host["allowed_cpus"] < host["cpus"]:
        cpu.append(f"The report was bound to {host['allowed_cpus']:g} of them.")
    lists = [
        [f"{each['cpus']:g} CPUs, {each['bytes'] / 2**30:.1f} GiB" for each in host["numa"]],
        [_port_text(port) for port in host["rdma"]] or ["none"],
        [f"{each['name']}, MTU {each['mtu']:g}" for each in host["interfaces"]],
        [" ".join(each) for each in host["versions"].items()],
    ]
    return Line([host["name"], Cell(host["cpu"], cpu), *(Cell("", each) for each in lists)])


def _findings(hosts: list[Row], grades: tuple[str, ...]) -> Table:
    """A finding that many hosts share has one line."""
    alike = defaultdict(list)
    for host in hosts:
        for each in host.get("findings") or []:
            found = each["status"], each["check"], each["message"], each.get("remedy")
            alike[found].append(host["name"])
    lines = [
        Line(
            [
                Cell(grade, bad=grade in _GRADES[:2]),
                check,
                Cell(message, [when(remedy, f"Remedy: {remedy}")]),
                f"all {len(hosts)}" if len(set(names)) == len(hosts) > 1 else some_of(names),
            ]
        )
        for wanted in grades
        for (grade, check, message, remedy), names in alike.items()
        if grade == wanted
    ]
    return Table("The doctor's findings", ["grade", "check", "finding", "hosts"], lines, words=4)


def machines(runs: list[Run]) -> Section:
    result = Section("hosts", "Machines", "")
    columns = ["host", "CPU", "NUMA nodes", "RDMA devices", "interfaces", "versions"]
    for run in (run for run in runs if run.data["hosts"]):
        hosts = run.data["hosts"]
        table = Table("", columns, map(_host_line, hosts), words=len(columns))
        fold = f"All {len(hosts)} hosts" if len(hosts) > FEW_ROWS // 2 else ""
        result.blocks.append(Block(run.name, tables=[table], fold=fold))
        for grades, fold in (_GRADES[:2], ""), (_GRADES[2:], "The doctor's notes, and what is ok"):
            if (table := _findings(hosts, grades)).lines:
                result.blocks.append(Block(tables=[table], fold=fold))
    return result


def omissions(runs: list[Run]) -> Section:
    lines = [
        Line([run.titled(remark["what"]), remark["reason"]])
        for run in runs
        for remark in run.data["omissions"]
    ]
    table = Table("", ["what", "why"], lines, words=2)
    return Section("omissions", "Not measured", "", [Block(tables=[table])] if lines else [])
