"""The two commands. kvlane-bench has checked their flags, and documents them."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from collections.abc import Iterable

from . import compare, files, schema, units
from .files import Refusal
from .schema import Row

MAX_RUNS = 16
SLOWER, BAD_INPUT = 1, 2


def _print(lines: Iterable[str]) -> None:
    try:
        print("\n".join(map(units.printable, lines)), flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or exiting would fail to flush it again
        raise Refusal(f"can't write the result: {error.strerror}") from None


def _compare(flags: argparse.Namespace) -> int:
    old, new = files.load(flags.old), files.load(flags.new)
    comparison = compare.Comparison(old, new, flags.threshold)
    for side, path, runs in ("OLD", flags.old, old), ("NEW", flags.new, new):
        _print(f"{side}: {path}: {compare.origin_of(run)}" for run in runs)
    _print(compare.as_text(comparison))
    for side, runs in ("OLD", old), ("NEW", new):
        if faults := [f"  {fault}" for fault in compare.faults_of(runs)]:
            _print(["", f"FAILED in {side}:", *faults])
    if comparison.changes:
        _print(["", comparison.summary()])
    if not comparison.changes:
        raise Refusal(f"{flags.old} and {flags.new} have no measurement in common")
    return SLOWER if comparison.slower or any(map(schema.count_faults, new)) else 0


def _write(path: str, text: str) -> None:
    try:
        with open(path, "w", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise Refusal(f"can't write {path}: {error.strerror}") from None
    print(f"wrote {path}", file=sys.stderr)


def _draw(runs: list[Row], page_path: str | None, plot_path: str | None) -> None:
    try:
        from . import page
    except ImportError as error:
        print(f"kvlane-bench report: {sys.executable} can't draw: {error}", file=sys.stderr)
        sys.exit(os.EX_UNAVAILABLE)
    if page_path:
        _write(page_path, page.draw_page(runs))
    if plot_path:
        plot = page.draw_main_plot(runs)
        if not plot:
            raise Refusal(f"there are no pushpull figures for {plot_path}")
        _write(plot_path, plot)


def _report(flags: argparse.Namespace) -> int:
    runs = [run for path in flags.sources for run in files.load(path)]
    if len(runs) > MAX_RUNS:
        raise Refusal(f"a page can show at most {MAX_RUNS} runs")
    if flags.json:
        _write(flags.json, files.dump(runs))
    if flags.output or flags.plot:
        _draw(runs, flags.output, flags.plot)
    if faults := sum(map(schema.count_faults, runs)):
        raise Refusal(
            f"{units.counted(faults, 'measurement')} failed or gave wrong data; "
            "see the top of the page"
        )
    return 0


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python3 -m kvlane_report")
    commands = parser.add_subparsers(dest="command", required=True)
    report = commands.add_parser("report", help="as kvlane-bench report --from")
    report.set_defaults(run=_report, refused=1)
    report.add_argument("--from", dest="sources", action="append", required=True, metavar="FILE")
    for names in ("-o", "--output"), ("--json",), ("--plot",):
        report.add_argument(*names, metavar="FILE")
    comparing = commands.add_parser("compare", help="as kvlane-bench compare")
    comparing.set_defaults(run=_compare, refused=BAD_INPUT)
    comparing.add_argument("--threshold", type=float, default=compare.DEFAULT_THRESHOLD)
    comparing.add_argument("old")
    comparing.add_argument("new")
    return parser


def main(arguments: list[str]) -> int:
    flags = _make_parser().parse_args(arguments)
    try:
        return int(flags.run(flags))
    except Refusal as error:
        print(f"kvlane-bench {flags.command}: {units.printable(str(error))}", file=sys.stderr)
        return int(flags.refused)


if __name__ == "__main__":
    # End as a C program would, with no traceback.
    for number in signal.SIGINT, signal.SIGPIPE:
        signal.signal(number, signal.SIG_DFL)
    sys.stdout = open(1, "w", errors="backslashreplace", closefd=False)  # noqa: SIM115
    sys.exit(main(sys.argv[1:]))
