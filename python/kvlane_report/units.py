"""Figures as people read them, and the units of a row that was written before it had them."""

from __future__ import annotations

import re
from dataclasses import dataclass

from .schema import Row

LEAST_ROUNDS_FOR_P99 = 100
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """With ? for what a terminal would act on, and for what XML or UTF-8 can't hold."""
    return _UNPRINTABLE.sub("?", text)


def when(condition: object, text: str) -> str:
    return text if condition else ""


def listed(*words: str | None) -> str:
    """Those that aren't empty, with commas between them."""
    return ", ".join(filter(None, words))


def counted(count: float, noun: str) -> str:
    return f"{number(count)} {noun}{'' if count == 1 else 's'}"


def number(value: float) -> str:
    return f"{value:,.0f}" if value == round(value) else f"{value:.3g}"


def digits(value: float) -> str:
    """Three significant ones."""
    if 0 < value < 0.9995:
        return f"{value:#.3g}"
    return f"{value:.{(value < 99.95) + (value < 9.995)}f}"


def _scaled(value: float, *units: str) -> str:
    power = 0
    while value >= 999.5 and power + 1 < len(units):
        value, power = value / 1000, power + 1
    return f"{digits(value)} {units[power]}".rstrip()


def time(microseconds: float) -> str:
    return _scaled(microseconds * 1000, "ns", "µs", "ms", "s")


def rate(bytes_per_second: float) -> str:
    return _scaled(bytes_per_second, "B/s", "kB/s", "MB/s", "GB/s", "TB/s")


def gigabits(bytes_per_second: float) -> float:
    return bytes_per_second * 8e-9


def frequency(per_second: float) -> str:
    return _scaled(per_second, "/s", "k/s", "M/s", "G/s")


def share(fraction: float | None) -> str:
    return "" if fraction is None else f"{fraction:.0%}"


def size(count: float) -> str:
    units = "B", "KiB", "MiB", "GiB"
    power = 0
    while count and count % 1024 == 0 and power + 1 < len(units):
        count, power = count / 1024, power + 1
    return f"{number(count)} {units[power]}"


def quantity(value: float, unit: str) -> str:
    return {"us": time, "B/s": rate, "/s": frequency}.get(unit, digits)(value)


@dataclass(frozen=True)
class Speed:
    """Of a row of pushpull, push, pull or a collective. Bandwidths are those of nccl-tests."""

    algorithm: float
    bus: float
    link_gigabits: float
    messages: float
    p99: float | None


def speed_of(row: Row) -> Speed:
    both_ways, workers = row["op"] == "pushpull", row["workers"]

    def recorded(name: str, derived: float) -> float:
        return derived if row.get(name) is None else float(row[name])

    algorithm = row.get("algorithm_bytes_per_second") or (
        row["bytes_per_second"] / workers / (2 if both_ways else 1)
    )
    factor = 2 * (workers - 1) / workers if both_ways else 1
    bus = recorded("bus_bytes_per_second", algorithm * factor)
    return Speed(
        algorithm,
        bus,
        recorded("link_gigabits_per_second", gigabits(algorithm if both_ways else bus)),
        recorded("messages_per_second", algorithm / row["size"]),
        row["p99_us"] if (row.get("rounds") or 0) >= LEAST_ROUNDS_FOR_P99 else None,
    )
