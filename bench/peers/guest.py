"""Runs rows in one boot of a Soft-RoCE guest, for a machine that has no RDMA device."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from children import Failed, Unavailable, json_lines, started
from comparison import Row, Setup

HERE = Path(__file__).resolve().parent
SOFT_ROCE = HERE.parents[1] / "soft-roce" / "run"
BOOT_LIMIT = 300
LIMIT_OF_A_PASS = 240
MAX_PASSES = 3
CANNOT_BOOT = 125


def lines_from_guest(rows: Sequence[Row], setup: Setup) -> list[Any]:
    if setup.quick:
        raise Unavailable("there is no RDMA device, and --quick boots no guest")
    if not SOFT_ROCE.exists():
        raise Unavailable("there is no RDMA device; in a checkout, soft-roce/run gives one")
    passes = min(setup.passes, MAX_PASSES)
    limit = LIMIT_OF_A_PASS * (passes + 1)
    command = [SOFT_ROCE, "--timeout", limit, sys.executable, HERE / "compare", "--json"]
    # With a device named, the program in the guest never seeks a guest of its own.
    command += ["--device", "rxe0", "--bench", setup.bench, "--passes", passes]
    command += ["--mooncake", setup.environment("mooncake")]
    with started([*command, *(row.id for row in rows)]) as guest:
        try:
            return json_lines(guest.output(BOOT_LIMIT + limit))
        except Failed as failure:
            if guest.process.returncode == CANNOT_BOOT:
                raise Unavailable(guest.printed()[1].strip()[-300:]) from None
            if '"versions"' not in guest.printed()[0]:
                raise failure
            return json_lines(guest.printed()[0])  # which say what failed


def run_in_guest(rows: Sequence[Row], setup: Setup) -> list[Any]:
    try:
        *results, versions = lines_from_guest(rows, setup)
    except (Unavailable, Failed) as cause:
        return [row.without_result(cause) for row in rows]
    del versions["kind"]
    setup.versions.update(versions)
    return results
