#!/usr/bin/env python3
"""Times a blocking dist.all_reduce of f32 on kvlane and on Gloo, in turns.

Start it with torchrun. Rank 0 prints a JSON line for each size and backend.
A wrong sum is an error.
"""

# mypy: allow-untyped-calls

import argparse
import json
import statistics
import time

import torch
import torch.distributed as dist

import kvlane.torch  # noqa: F401

MIN_ROUNDS = 5
PERIOD = 4093


class Allreduce:
    def __init__(self, group: dist.ProcessGroup, size: int) -> None:
        self.group = group
        self.pattern = torch.arange(size // 4, dtype=torch.int32).remainder_(PERIOD).float()
        self.tensor = torch.empty_like(self.pattern)

    def check(self) -> None:
        ranks = dist.get_world_size()
        self.pattern += 1  # so that no earlier result can pass
        torch.mul(self.pattern, dist.get_rank() + 1, out=self.tensor)
        dist.all_reduce(self.tensor, group=self.group)
        if not torch.equal(self.tensor, self.pattern * (ranks * (ranks + 1) // 2)):
            raise SystemExit(f"a sum by {dist.get_backend(self.group)} is wrong")

    def median(self, rounds: int) -> float:
        """The slowest rank's, in seconds. The sums reach infinity, which is added at full speed."""
        tensor, group, times = self.tensor, self.group, []
        dist.barrier(group)
        last = time.perf_counter()
        for _ in range(rounds):
            dist.all_reduce(tensor, group=group)
            now = time.perf_counter()
            times.append(now - last)
            last = now
        dist.barrier(group)
        slowest = torch.tensor(statistics.median_low(times))
        dist.all_reduce(slowest, dist.ReduceOp.MAX, group)
        return float(slowest)


def measure(size: int, groups: dict[str, dist.ProcessGroup], turns: int, seconds: float) -> None:
    sides = {name: Allreduce(group, size) for name, group in groups.items()}
    times: dict[str, list[float]] = {name: [] for name in sides}
    rounds = dict.fromkeys(sides, 0)
    typical = {}
    for name, side in sides.items():
        side.check()
        typical[name] = side.median(MIN_ROUNDS)
    for turn in range(turns):
        for name in [*sides][:: -1 if turn % 2 else 1]:
            count = max(int(seconds / typical[name]), MIN_ROUNDS)
            typical[name] = sides[name].median(count)
            times[name].append(round(typical[name] * 1e6, 3))
            rounds[name] += count
    for name, side in sides.items():
        side.check()
        line = {
            "backend": name,
            "size": size,
            "workers": dist.get_world_size(),
            "median_us": statistics.median(times[name]),
            "turns_us": times[name],
            "rounds": rounds[name],
            "torch": torch.__version__,
        }
        if dist.get_rank() == 0:
            print(json.dumps(line), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[8, 64 << 20], metavar="BYTES")
    parser.add_argument("--turns", type=int, default=5, help="of each backend")
    parser.add_argument("--seconds", type=float, default=0.2, help="of a turn")
    args = parser.parse_args()
    if args.turns < 1 or not 0 < args.seconds <= 3600:
        parser.error("--turns must be 1 or more, and --seconds above 0 and at most 3600")
    if any(size < 4 or size % 4 for size in args.sizes):
        parser.error("a size must be a positive multiple of 4")

    dist.init_process_group("kvlane")
    groups = {"kvlane": dist.group.WORLD, "gloo": dist.new_group(backend="gloo")}
    for size in args.sizes:
        measure(size, groups, args.turns, args.seconds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
