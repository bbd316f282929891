"""Charts as SVG. This is all that knows matplotlib."""

from __future__ import annotations

import io
import itertools
import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

import matplotlib
from matplotlib import colors, ticker
from matplotlib.figure import Figure

from . import units
from .units import when

if getattr(matplotlib, "__version_info__", (0,)) < (3, 6):
    raise ImportError(f"matplotlib is {matplotlib.__version__}, and must be 3.6 or later")

# Okabe and Ito's, which readers tell apart whatever their colour vision.
COLOURS = "#0072b2", "#d98e00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#6e7781"
MARKERS = {"o": "●", "s": "■", "^": "▲", "D": "◆", "v": "▼"}

_PAPER, _INK, _SOFT, _GRID, _BAD = "#fffffe", "#1f2328", "#59636e", "#e3e8ed", "#c93c00"
# On the page these follow its theme.
_VARIABLES = {_PAPER: "paper", _INK: "ink", _SOFT: "soft", _GRID: "grid"}
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "kvlane",
    "text.parse_math": False,  # a $ in a label is a dollar
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans"],
    "axes.titlesize": 10.5,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": _GRID,
    "legend.frameon": False,
    "text.color": _INK,
    **dict.fromkeys(["figure.facecolor", "axes.facecolor"], _PAPER),
    **dict.fromkeys(["axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"], _SOFT),
}
_WIDTH, _HEIGHT = 5.6, 3.3  # inches
_WIDEST_LINEAR = 30  # beyond this spread, a linear axis would flatten the slowest line
_MOST_NUMBERED_HOSTS, _MOST_NAMED_HOSTS = 8, 32
_LINK = "{http://www.w3.org/1999/xlink}href"

ElementTree.register_namespace("", "http://www.w3.org/2000/svg")
ElementTree.register_namespace("xlink", "http://www.w3.org/1999/xlink")
_serials = itertools.count()


@dataclass(frozen=True)
class Line:
    look: int
    emulated: bool
    xs: Sequence[float]
    ys: Sequence[float]
    tails: Sequence[float | None]
    wrong: Sequence[bool]


@dataclass(frozen=True)
class LineChart:
    title: str
    x_name: str
    is_time: bool
    lines: Sequence[Line]


@dataclass(frozen=True)
class Bars:
    name: str
    look: int
    heights: dict[str, float]  # by group
    limits: dict[str, float]


@dataclass(frozen=True)
class Map:
    title: str
    row_name: str
    column_name: str
    rows: Sequence[str]
    columns: Sequence[str]
    gigabits: dict[tuple[int, int], float]
    marked: set[tuple[int, int]]
    full_scale: float


def colour_of(look: int) -> str:
    return COLOURS[look % len(COLOURS)]


def marker_of(look: int) -> str:
    return list(MARKERS)[look % len(MARKERS)]


def _label(text: str, most: int) -> str:
    """Hosts' names differ at either end, so the middle goes."""
    text = units.printable(text)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


@contextmanager
def _figure(width: float, height: float) -> Iterator[Any]:
    # The user's matplotlibrc might turn on TeX, or keep images in files of their own.
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        warnings.filterwarnings("ignore", "Glyph |Matplotlib currently")  # the browser has them
        yield Figure((width, height))


def _svg(figure: Any) -> ElementTree.Element:
    text = io.StringIO()
    metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    figure.savefig(text, format="svg", metadata=metadata)
    root = ElementTree.fromstring(text.getvalue())
    for element in root.iter():
        if "DejaVu" in (style := element.get("style", "")):
            fonts = "system-ui, Helvetica, Arial, sans-serif"
            element.set("style", re.sub(r"'DejaVu Sans'(, '?sans-serif'?)?", fonts, style))
    return root


def _inline(figure: Any, title: str) -> str:
    """For a page: in its theme and at its width, with no id or style that reaches another chart."""
    root, prefix = _svg(figure), f"c{next(_serials)}-"
    for element in root.iter():
        element[:] = [child for child in element if not child.tag.endswith("}style")]
        for name, value in element.attrib.items():
            if name == "id":
                value = prefix + value
            elif name == "clip-path" or (name == _LINK and value.startswith("#")):
                value = value.replace("#", f"#{prefix}")
            elif name == "style":
                for colour, variable in _VARIABLES.items():
                    value = value.replace(colour, f"var(--{variable})")
            element.set(name, value)
    del root.attrib["width"], root.attrib["height"]
    root.attrib.update({"class": "chart", "role": "img", "aria-label": units.printable(title)})
    return ElementTree.tostring(root, encoding="unicode")


def _label_ticks(axis: Any, show: Callable[[float], str]) -> None:
    def label(value: float, _: object) -> str:
        return re.sub(r"\.0+ |(\.\d+?)0* ", r"\1 ", show(float(value))) if value else "0"

    axis.set_major_formatter(ticker.FuncFormatter(label))
    axis.set_minor_locator(ticker.NullLocator())


def _round_sizes(sizes: Sequence[float]) -> list[float]:
    """Powers of two, since a collective rounds its sizes up to a block for each worker."""
    low, high = (round(math.log2(size)) for size in (sizes[0], sizes[-1]))
    return [2.0**power for power in range(high, low - 1, -1 - (high - low) // 6)]


def _draw_line(axes: Any, line: Line) -> None:
    colour = colour_of(line.look)
    axes.plot(
        line.xs,
        line.ys,
        color=colour,
        marker=marker_of(line.look),
        markersize=4.5,
        markerfacecolor=_PAPER if line.emulated else colour,
        linestyle="--" if line.emulated else "-",
    )
    if tailed := [each for each in zip(line.xs, line.ys, line.tails) if each[2]]:
        xs, medians, tails = zip(*tailed)
        axes.vlines(xs, medians, tails, colour, linewidth=0.8, alpha=0.6)
        axes.plot(xs, tails, "_", color=colour, alpha=0.6)
    if wrong := list(itertools.compress(zip(line.xs, line.ys), line.wrong)):
        axes.plot(*zip(*wrong), "x", color=_BAD, markersize=11, markeredgewidth=2)


def _draw_lines(axes: Any, chart: LineChart) -> list[Any]:
    """Gives a handle for each line."""
    handles = []
    for line in chart.lines:
        first = len(axes.lines)
        _draw_line(axes, line)
        handles.append(axes.lines[first])
    xs = sorted({x for line in chart.lines for x in line.xs})
    ys = [y for line in chart.lines for y in (*line.ys, *line.tails) if y] or [1]
    peaks = [max(line.ys) for line in chart.lines]
    if chart.is_time or 0 < min(peaks) < max(peaks) / _WIDEST_LINEAR:
        low = math.floor(math.log10(min(ys)))
        axes.set(yscale="log", ylim=(10**low, 10 ** math.floor(math.log10(max(ys)) + 1)))
    else:
        axes.set_ylim(0, max(ys) * 1.08)
    axes.set_xscale("log", base=2)
    axes.set_xticks(_round_sizes(xs) if chart.x_name == "size" else xs[:: math.ceil(len(xs) / 8)])
    _label_ticks(axes.xaxis, units.size if chart.x_name == "size" else units.number)
    _label_ticks(axes.yaxis, units.time if chart.is_time else units.rate)
    axes.set(title=_label(chart.title, 60), xlabel=chart.x_name)
    axes.grid(axis="y")
    return handles


def _plot_area(figure: Any) -> Any:
    return figure.add_axes((0.135, 0.14, 0.835, 0.76))


def lines(chart: LineChart) -> str:
    with _figure(_WIDTH, _HEIGHT) as figure:
        _draw_lines(_plot_area(figure), chart)
        return _inline(figure, chart.title)


def lines_alone(charts: Sequence[LineChart], names: Sequence[str], caption: str) -> str:
    """A file of its own. The charts have the same lines, which `names` describe."""
    legend = 0.2 * len(names) + 0.45
    height, share = _HEIGHT + legend, 1 / len(charts)
    with _figure(_WIDTH * len(charts), height) as figure:
        for place, chart in enumerate(charts):
            area = (place + 0.135) * share, (legend + 0.45) / height, 0.83 * share, 2.5 / height
            handles = _draw_lines(figure.add_axes(area), chart)
        names = [_label(name, 160) for name in names]
        figure.legend(handles, names, loc="lower left", bbox_to_anchor=(0.055, 0.28 / height))
        figure.text(0.066, 0.15 / height, caption, color=_SOFT)
        return ElementTree.tostring(_svg(figure), encoding="unicode") + "\n"


def bars(title: str, groups: Sequence[str], sets: Sequence[Bars]) -> str:
    width = 1 / (len(sets) + 1)
    with _figure(_WIDTH, _HEIGHT) as figure:
        axes = _plot_area(figure)
        for index, each in enumerate(sets):
            lefts = {group: at - 0.5 + (index + 0.5) * width for at, group in enumerate(groups)}
            xs, heights = [lefts[group] for group in each.heights], list(each.heights.values())
            axes.bar(xs, heights, 0.92 * width, align="edge", color=colour_of(each.look))
            xs = [lefts[group] for group in each.limits]
            axes.hlines(list(each.limits.values()), xs, [x + 0.92 * width for x in xs], _INK)
        axes.set_xticks(range(len(groups)), [_label(group, 10) for group in groups])
        _label_ticks(axes.yaxis, units.rate)
        axes.set(title=_label(title, 60), xlabel="type")
        axes.grid(axis="y")
        return _inline(figure, title)


def _name_hosts(axis: Any, names: Sequence[str], **style: Any) -> None:
    places = range(0, len(names), math.ceil(len(names) / _MOST_NAMED_HOSTS))
    size = 9 if len(names) <= 16 else 7
    axis.set_ticks(places, [_label(names[at], 14) for at in places], fontsize=size, **style)


def host_map(chart: Map) -> str:
    """The cells are one small image, since thousands of shapes would make the page slow."""
    rows, columns = range(len(chart.rows)), range(len(chart.columns))
    cells = [[chart.gigabits.get((row, column), math.nan) for column in columns] for row in rows]
    few = max(len(rows), len(columns)) <= _MOST_NUMBERED_HOSTS
    shades = colors.LinearSegmentedColormap.from_list("", ["#f2f8fc", "#7db9de", "#08508a"])
    scale = colors.Normalize(0, chart.full_scale, clip=True)
    pixels = shades(scale(cells))
    for row, column in itertools.product(rows, columns):
        if (row, column) in chart.marked:
            pixels[row, column] = colors.to_rgba(_BAD)
        elif (row, column) not in chart.gigabits:
            pixels[row, column] = 0
    height = 1.65 + min(0.4 * len(rows), 3.7)
    with _figure(_WIDTH, height) as figure:
        axes = figure.add_axes((0.21, 1.15 / height, 0.67, 1 - 1.5 / height))
        axes.imshow(pixels, interpolation="none", aspect="auto")
        bar = figure.add_axes((0.895, 1.15 / height, 0.018, 1 - 1.5 / height))
        ramp = shades([[step / 63] for step in range(64)])
        bar.imshow(ramp, aspect="auto", origin="lower", extent=(0, 1, 0, chart.full_scale))
        bar.set_xticks([])
        bar.yaxis.tick_right()
        _label_ticks(bar.yaxis, "{:.3g}".format)
        for (row, column), value in chart.gigabits.items() if few else ():
            marked = (row, column) in chart.marked
            ink = "white" if marked or scale(value) > 0.6 else "black"
            text = when(marked, "▼") + units.digits(value)
            axes.text(column, row, text, ha="center", va="center", color=ink)
        _name_hosts(axes.yaxis, chart.rows)
        _name_hosts(axes.xaxis, chart.columns, rotation=90 * (len(columns) > 3))
        axes.set(title=chart.title, ylabel=chart.row_name, xlabel=chart.column_name)
        for spine in (*axes.spines.values(), *bar.spines.values()):
            spine.set_visible(False)
        return _inline(figure, chart.title)
