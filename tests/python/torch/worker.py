"""Runs the check_* functions of some modules, in order. Usage: worker.py MODULE...

Importing torch is slow, so one job runs many checks. test_jobs.py makes a test of each.
"""

import importlib
import os
import sys

import torch.distributed as dist

import kvlane


def checks_of(module):
    members = vars(importlib.import_module(module))
    return {name: check for name, check in members.items() if name.startswith("check_")}


if __name__ == "__main__":
    if store := os.environ.get("GLOO_STORE"):
        rank, workers = int(os.environ["KVLANE_RANK"]), int(os.environ["KVLANE_WORKERS"])
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=workers)
    elif dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
    with kvlane.Node() as node:
        for module in sys.argv[1:]:
            for name, check in checks_of(module).items():
                check(node)
                print(f"rank {node.rank} passed {name}\n", end="", flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()
