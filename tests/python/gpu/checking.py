"""Runs the check_* functions of a job's program, and reports each, for test_gpu.py."""

import os
import sys
import traceback


def run_checks(members, rank, *arguments, between=lambda: None):
    for name, check in list(members.items()):
        if name.startswith("check_") and name in (sys.argv[1:] or [name]):
            print(f"rank {rank} began {name}\n", end="", flush=True)
            try:
                check(*arguments)
            except BaseException:
                traceback.print_exc()
                sys.stderr.flush()
                os._exit(1)  # A stream may be held up, and CUDA's own exit would wait for it.
            between()
            print(f"rank {rank} passed {name}\n", end="", flush=True)
