"""What the sections hand to the template. Only a chart is markup; all else gets escaped."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from . import units
from .schema import Row, is_faulty

FEW_ROWS = 16


@dataclass(frozen=True)
class Run:
    data: Row
    name: str  # empty if it is the only one

    def titled(self, title: str) -> str:
        return f"{title}, {self.name}" if self.name else title


@dataclass(frozen=True)
class Cell:
    text: str
    notes: Sequence[str] = ()  # small lines below it
    bad: bool = False
    bar: tuple[float, float] | None = None  # its ends, as shares of the cell's width
    aim: float | None = None


@dataclass(frozen=True)
class Line:
    cells: Sequence[Cell | str]
    style: str = ""


def line_of(row: Row, first: Cell | str, *cells: Cell | str) -> Line:
    """A line that shows whether its data was wrong, or emulated."""
    head = Cell(first) if isinstance(first, str) else first
    if is_faulty(row):
        head = Cell(head.text, [*head.notes, "✗ wrong data"], bad=True)
    return Line([head, *cells], "emulated" if row.get("emulated") else "")


class Table:
    """Its first `words` columns are text, and the rest figures. An empty column is left out."""

    def __init__(
        self, title: str, columns: Sequence[str], lines: Iterable[Line], words: int = 0
    ) -> None:
        full = [
            (line.style, [Cell(cell) if isinstance(cell, str) else cell for cell in line.cells])
            for line in lines
        ]
        empty = Cell("")
        kept = [at for at in range(len(columns)) if any(each[at] != empty for _, each in full)]
        self.title = title
        self.columns = [columns[at] for at in kept]
        self.lines = [(style, [cells[at] for at in kept]) for style, cells in full]
        self.words = sum(at < words for at in kept)


@dataclass(frozen=True)
class Key:
    """An entry of a legend."""

    glyph: str
    colour: str
    name: str
    note: str = ""
    emulated: bool = False


@dataclass
class Block:
    title: str = ""
    text: str = ""
    legend: Sequence[Key] = ()
    charts: Sequence[str] = ()
    tables: Sequence[Table] = ()
    fold: str = ""  # if given, the tables are behind these words


@dataclass
class Section:
    id: str
    title: str
    text: str
    blocks: list[Block] = field(default_factory=list)


def some_of(names: Iterable[str], most: int = 4) -> str:
    distinct = list(dict.fromkeys(names))
    more = len(distinct) - most
    return ", ".join(distinct[:most]) + (f" and {more} more" if more > 0 else "")


def optional(value: float | None) -> str:
    return "" if value is None else units.number(value)
