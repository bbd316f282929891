"""The limit of a large round on shm: how fast its lanes' cores can write."""

from __future__ import annotations

import os
from pathlib import Path

from children import json_lines, need, run
from comparison import Figures, Setup, Work, in_turns
from ours import Pushpull

ROUNDS = 31


def beside_writes(work: Work, setup: Setup) -> Figures:
    program = setup.scratch / "writes"
    if not program.exists():
        source = Path(__file__).with_name("writes.c")
        run([need("cc", "gcc"), "-O3", "-pthread", source, "-o", program])
    results = work.workers + 1  # one is the server's value
    lanes = min(work.workers, len(os.sched_getaffinity(0)))
    command = [program, work.keys * work.size, results, lanes, ROUNDS]
    return in_turns(
        setup.passes,
        Pushpull(setup, "shm", work).microseconds,
        lambda: float(json_lines(run(command))[0]["median_us"]),
        f"{results} buffers, a thread for each lane, and no reads",
    )
