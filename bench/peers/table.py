"""Results as text, a line at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from comparison import Row

FIGURES = "{:>10} {:>10} {:>6} {:>12} {:>6}  {}"


def quantity(value: float, unit: str) -> str:
    if unit == "B/s":
        return f"{value / 1e9:.2f} GB/s" if value >= 1e9 else f"{value / 1e6:.1f} MB/s"
    if unit == "us":
        return f"{value / 1e3:.2f} ms" if value >= 1e3 else f"{value:.2f} us"
    return f"{value:.2f}"


def versions(result: dict[str, Any]) -> str:
    return ", ".join(f"{name} {each}" for name, each in result.items() if name != "kind")


def peers(result: dict[str, Any]) -> str:
    return ", ".join(f"{name} {quantity(time, 'us')}" for name, time in result["peers"].items())


class Table:
    def __init__(self, rows: Sequence[Row]) -> None:
        self.width = max(len(row.id) for row in rows)

    def heading(self) -> str:
        figures = FIGURES.format("kvlane", "peer", "ratio", "range", "target", "").rstrip()
        return f"A ratio is kvlane's speed over its peer's.\n{'row':{self.width}} {figures}"

    def line(self, result: dict[str, Any]) -> str:
        if result["kind"] == "versions":
            return versions(result)
        start = f"{result['id']:{self.width}}"
        if "skipped" in result:
            return f"{start} {'' if 'failed' in result else 'skipped: '}{result['skipped']}"
        verdict = {True: "met", False: "MISSED", None: ""}[result["met"]]
        figures = FIGURES.format(
            quantity(result["ours"], result["unit"]),
            quantity(result["theirs"], result["unit"]),
            f"{result['ratio']:.2f}",
            f"{result['ratio_low']:.2f}-{result['ratio_high']:.2f}",
            f"{result['target']:.2f}" if result["target"] else "",
            verdict + (" (emulated)" if result["emulated"] else ""),
        )
        about = f"{result['work']}; beside {result['peer']}: {result['peer_settings']}"
        if "peers" in result:
            about += f"\n    kvlane: {result['style']}, {result['rounds']} rounds; {peers(result)}"
        return f"{start} {figures.rstrip()}\n    {about}"


class Markdown:
    def heading(self) -> str:
        return "| Link | Work | Peer | kvlane | The peer | Ratio | Target |\n" + "|---" * 7 + "|"

    def line(self, result: dict[str, Any]) -> str:
        if result["kind"] == "versions":
            return f"\n{versions(result)}"
        cells = [result["link"] + ", emulated" * result.get("emulated", False)]
        cells += [result["work"], result["peer"]]
        if "skipped" in result:
            return f"| {' | '.join(cells)} | | | not measured | |"
        cells += [
            quantity(result["ours"], result["unit"]),
            peers(result) if "peers" in result else quantity(result["theirs"], result["unit"]),
            f"{result['ratio']:.2f} ({result['ratio_low']:.2f}-{result['ratio_high']:.2f})",
            f"{result['target']:g}{'' if result['met'] else ', missed'}"
            if result["target"]
            else "",
        ]
        return f"| {' | '.join(cells)} |"
