"""The page: its notices, the order of its sections, and the template."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import jinja2

from . import compare, links, sections, sweeps, units
from .layout import Run, some_of
from .schema import PARTS, Row, rows_of
from .units import when

MOST_FAULTS = 20
BUSY_LOAD = 0.75  # for each CPU


@dataclass(frozen=True)
class Notice:
    heading: str
    lines: list[str]
    bad: bool = False
    section: str = ""


def _named(runs: list[Row]) -> list[Run]:
    labels = [run.get("label") for run in runs]
    usual = [f"run {index + 1}" for index in range(len(runs))]
    names = [
        label if label and (labels + usual).count(label) == 1 else name
        for label, name in zip(labels, usual)
    ]
    return [Run(run, name if len(runs) > 1 else "") for run, name in zip(runs, names)]


def _describe(run: Run) -> Iterator[str]:
    data, hosts = run.data, run.data["hosts"]
    if data.get("label") and data["label"] != run.name:
        yield data["label"]
    for host in hosts[:1]:
        where = some_of((each["name"] for each in hosts), 1)
        yield f"kvlane {host['versions'].get('kvlane', '')} on {where}"
        yield (
            f"{host['cpu']}, {units.counted(host['cpus'], 'CPU')}"
            + when(host["emulated"], ", emulated")
        )
    if data.get("commit"):
        yield f"commit {data['commit']}"
    if data["started"]:
        yield f"{data['started']}, for {data['seconds']:g} s"
    if data["options"]:
        yield " ".join("=".join(each) for each in data["options"].items())
    if data["quick"]:
        yield "a quick run, with rough figures"


def _host_notices(run: Run) -> Iterator[Notice]:
    hosts = run.data["hosts"]
    findings = [(host["name"], each) for host in hosts for each in host.get("findings") or []]
    for grade in "failure", "warning":
        if found := [(name, each["check"]) for name, each in findings if each["status"] == grade]:
            names, checks = zip(*found)
            heading = run.titled(f"The doctor has {units.counted(len(found), grade)}")
            line = f"About {some_of(checks)}, on {some_of(names)}."
            yield Notice(heading, [line], grade == "failure", "hosts")
    busy = [host for host in hosts if (host.get("load") or 0) > BUSY_LOAD * host["cpus"]]
    if busy := [host for host in busy if not host["emulated"]]:
        heading = run.titled(f"{some_of(each['name'] for each in busy)} was already busy")
        load = f"A load of {busy[0]['load']:.1f} on {units.counted(busy[0]['cpus'], 'CPU')}"
        yield Notice(heading, [f"{load}. Other work may have disturbed the figures."])


def _notices(runs: list[Run], slower: list[str], slow_links: list[str]) -> Iterator[Notice]:
    faults = [
        when(run.name, f"{run.name}: ") + fault
        for run in runs
        for fault in compare.faults_of([run.data])
    ]
    if len(faults) > MOST_FAULTS:
        faults[MOST_FAULTS:] = [f"and {len(faults) - MOST_FAULTS:,} more"]
    yield Notice("✗ Some measurements failed", faults, True)
    yield Notice("▼ A later run is slower", slower, True, "changes")
    yield Notice("▼ Some links are slow", slow_links, True, "links")
    if any(row.get("emulated") for run in runs for p in PARTS for row in rows_of(run.data, p)):
        text = (
            "They come from Soft-RoCE or from an emulated CPU, and predict nothing about real "
            "hardware. They are in italics, and their lines are dashed."
        )
        yield Notice("Some figures are emulated", [text])
    for run in runs:
        yield from _host_notices(run)


def _printable(value: object) -> object:
    return units.printable(value) if type(value) is str else value  # markup is a subclass


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=True,
    finalize=_printable,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def draw_page(data: list[Row]) -> str:
    runs = _named(data)
    changes, slower = sections.changes(runs)
    maps, slow_links = links.section(runs)
    every = [
        changes,
        sections.peers(runs),
        maps,
        *(sweeps.section(runs, p) for p in ("collectives", "sizes", "job", "workers", "lanes")),
        sections.kernels(runs),
        sections.others(runs),
        sections.machines(runs),
        sections.omissions(runs),
    ]
    page: str = _TEMPLATES.get_template("page.html").render(
        runs=[(run.name, list(_describe(run))) for run in runs],
        notices=[notice for notice in _notices(runs, slower, slow_links) if notice.lines],
        headlines=sweeps.main_series(runs),
        sections=[section for section in every if section.blocks],
    )
    return page


def draw_main_plot(data: list[Row]) -> str | None:
    return sweeps.main_plot(_named(data))
