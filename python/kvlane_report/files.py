"""Reads any of kvlane-bench's JSON as runs of a report, and writes reports."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from . import schema
from .schema import Invalid, Row

FORMAT = "kvlane-report"
VERSION = 1
MAX_FILE_MIB = 512

# What `kvlane run` puts before a process's lines.
_PREFIX = re.compile(r"^\[(worker|server|scheduler)\b[^]\n]*\] ?", re.MULTILINE)
_SPACE = re.compile(r"\s*")

# A line of 0.1.0 doesn't name its benchmark. The first of these fields that it has does.
_PART_BY_FIELD = {
    "peer": "comparisons",
    "worker_end": "links",
    "isa": "kernels",
    "style": "collectives",
    "rows_per_second": "rows",
    "op_us": "objects",
    "turns_ms": "training",
    "turns_us": "training",
    "op": "sizes",
}


class Refusal(Exception):
    """Bad input, with a message for the user."""


def _without_repeats(pairs: list[tuple[str, Any]]) -> Row:
    found = dict(pairs)
    if len(found) < len(pairs):
        names = [name for name, _ in pairs]
        repeated = next(name for name, kept in zip(names, [*found, None]) if name != kept)
        raise Refusal(f"an object has the field {repeated!r} twice")
    return found


def _values(text: str) -> Iterator[tuple[int, Any]]:
    """The JSON values that follow one another in the text, each with its first line's number."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    line, start, end = 1, 0, 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        line += text.count("\n", start, space.end())
        start = space.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            if error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated"):
                raise Refusal(f"it is cut short, in line {error.lineno}") from None
            raise Refusal(
                f"line {error.lineno} isn't JSON: {error.msg}, at column {error.colno}"
            ) from None
        except (RecursionError, ValueError):
            raise Refusal(f"line {line} nests too deeply, or has an endless number") from None
        for item in value if isinstance(value, list) else [value]:  # as `jq --slurp` leaves them
            yield line, item


def _report_runs(document: Row) -> list[Row]:
    if document.get("format") != FORMAT:
        raise Refusal(f'its format isn\'t "{FORMAT}"')
    if document.get("version") != VERSION:
        raise Refusal(f"its version isn't the number {VERSION}; use the kvlane-bench that wrote it")
    try:
        schema.check_runs(document.get("runs"))
    except Invalid as error:
        raise Refusal(f"runs{error}") from None
    return list(document["runs"])


def _add_line(run: Row, line: int, value: Any) -> None:
    fields = value if isinstance(value, dict) else {}
    if fields.get("kind") == "versions":
        others = fields.keys() - {"kind", "label", "commit"}
        run["peer_versions"] |= {name: str(fields[name]) for name in sorted(others)}
        return
    part = next((part for name, part in _PART_BY_FIELD.items() if name in fields), None)
    if not part:
        raise Refusal(f"line {line} is neither a report nor what a benchmark prints with --json")
    try:
        schema.PARTS[part](value)
    except Invalid as error:
        raise Refusal(f"line {line}: {str(error).lstrip('. ')}") from None
    run[part].append(value)


def parse(data: bytes) -> list[Row]:
    """The runs of the reports in it, and one more for all the lines of benchmarks."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Refusal(f"line {line} isn't text in UTF-8; convert or unpack the file") from None
    runs, loose = [], schema.empty_run()
    for line, value in _values(_PREFIX.sub("", text)):
        if isinstance(value, dict) and ("format" in value or "runs" in value):
            runs += _report_runs(value)
        else:
            _add_line(loose, line, value)
    if rows := [row for part in schema.PARTS for row in loose[part]]:
        for name in "label", "commit":
            loose[name] = ", ".join(dict.fromkeys(row[name] for row in rows if row.get(name)))
        runs.append(loose)
    if not runs:
        raise Refusal("it has no runs" if text.strip() else "it is empty")
    return runs


def load(path: str) -> list[Row]:
    try:
        with open(path, "rb") as file:
            data = file.read((MAX_FILE_MIB << 20) + 1)
        if len(data) > MAX_FILE_MIB << 20:
            raise Refusal(f"it is larger than {MAX_FILE_MIB} MiB")
        return parse(data)
    except OSError as error:
        raise Refusal(f"can't read {path}: {error.strerror}") from None
    except Refusal as error:
        raise Refusal(f"{path}: {error}") from None


def dump(runs: list[Row]) -> str:
    return json.dumps({"format": FORMAT, "version": VERSION, "runs": runs}, indent=1) + "\n"
