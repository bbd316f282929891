#!/usr/bin/env python3
"""Times kvlane on CUDA tensors beside plain pinned copies and beside Gloo, in turns.

Start it on one host with `kvlane run -n 2 -s 1`. The workers take the GPUs in turn, and all do the
same at once, the plain copies too. It prints a JSON line for each ratio, and fails on a wrong sum.
"""

# mypy: allow-untyped-calls

from __future__ import annotations

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import kvlane
import kvlane.torch

WARM_UPS = 2
# Ours, its yardstick, and the least ratio of their rates that we aim for.
RATIOS = (
    ("push", "pinned copy to the host", 0.8),
    ("pull", "pinned copy to the device", 0.8),
    ("all_reduce", "pinned copy there and back", 0.8),
    ("all_reduce", "Gloo's all_reduce", 2.0),
)


def measure(node: kvlane.Node, gloo: Any, nbytes: int, turns: int) -> dict[str, float]:
    """The median seconds of each contender, on the slowest worker."""
    tensor = torch.zeros(nbytes // 4).cuda()
    pinned = torch.zeros(nbytes // 4).pin_memory()
    key = node.declare(f"{nbytes} bytes", len(tensor))
    workers = node.num_workers
    # Each with what it must leave in a tensor of ones.
    contenders: dict[str, tuple[Callable[[], object], int]] = {
        "push": (lambda: key.push(tensor), 1),
        "pull": (lambda: key.pull(tensor), workers),
        "all_reduce": (lambda: dist.all_reduce(tensor), workers),
        "Gloo's all_reduce": (lambda: dist.all_reduce(tensor, group=gloo), workers),
        "pinned copy to the host": (lambda: pinned.copy_(tensor, non_blocking=True), 1),
        "pinned copy to the device": (lambda: tensor.copy_(pinned, non_blocking=True), 1),
        "pinned copy there and back": (
            lambda: tensor.copy_(pinned.copy_(tensor, non_blocking=True), non_blocking=True),
            1,
        ),
    }
    seconds = torch.zeros(WARM_UPS + turns, len(contenders), dtype=torch.float64)
    for row in seconds:
        for place, (name, (run, expected)) in enumerate(contenders.items()):
            tensor.fill_(1)
            torch.cuda.synchronize()
            dist.barrier()
            start = time.perf_counter()
            run()
            torch.cuda.synchronize()
            row[place] = time.perf_counter() - start
            dist.barrier()  # The check's kernels would hold up a worker that shares the GPU.
            if not (tensor == expected).all():
                raise RuntimeError(f"{name} of {nbytes} bytes gave a wrong result")
    key.undeclare()
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return dict(zip(contenders, map(statistics.median, seconds[WARM_UPS:].T.tolist())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mebibytes", type=int, nargs="+", default=[1, 25, 256])
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--store", required=True, help="a new file, in which the ranks meet")
    args = parser.parse_args()
    if not torch.cuda.device_count():
        sys.exit("torch_gpu.py: PyTorch finds no GPU")

    with kvlane.Node() as node:
        torch.cuda.set_device(node.rank % torch.cuda.device_count())
        store = f"file://{os.path.abspath(args.store)}"
        dist.init_process_group("kvlane", store, rank=node.rank, world_size=node.num_workers)
        gloo = dist.new_group(backend="gloo")
        setting = {"gpu": torch.cuda.get_device_name(), "workers": node.num_workers}
        for nbytes in (each << 20 for each in args.mebibytes):
            seconds = measure(node, gloo, nbytes, args.turns)
            for ours, theirs, target in RATIOS if node.rank == 0 else ():
                line = {"op": ours, "beside": theirs, "bytes": nbytes, **setting}
                line["GB/s"] = round(nbytes / seconds[ours] / 1e9, 3)
                line |= {"ratio": round(seconds[theirs] / seconds[ours], 3), "target": target}
                print(json.dumps(line), flush=True)
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
