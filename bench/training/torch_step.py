#!/usr/bin/env python3
"""Times a training step under DDP on Gloo, under kvlane's hook, and with SGD on kvlane's servers.

Start it with torchrun. The three take turns, so that a change in the machine's load meets them all.
Rank 0 prints a JSON line for each network and method.
"""

# mypy: allow-untyped-calls, allow-untyped-decorators

import argparse
import copy
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import kvlane
import kvlane.torch

# An installation has that module beside this one.
sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))
import mnist_networks

METHODS = ("gloo", "hook", "servers")
LEARNING_RATE = 0.01
MOMENTUM = 0.9
WARM_UP_STEPS = 3  # DDP rebuilds its buckets in the second.


def mlp() -> nn.Module:
    """25.1 million parameters."""
    layers: list[nn.Module] = [nn.Flatten(), nn.Linear(784, 3350), nn.ReLU()]
    for _ in range(2):
        layers += [nn.Linear(3350, 3350), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(3350, 10))


# How to build each, and its steps in a turn.
NETWORKS: dict[str, tuple[Callable[[], nn.Module], int]] = {
    "lenet": (lambda: mnist_networks.build("lenet"), 50),
    "mlp": (mlp, 5),
}


class Trainer:
    """Each method gets PyTorch's fastest settings that apply to it."""

    def __init__(self, method: str, model: nn.Module, node: kvlane.Node, batch: int) -> None:
        self.optimizer: torch.optim.Optimizer
        if method == "servers":
            self.optimizer = kvlane.torch.SGD(
                model.parameters(), LEARNING_RATE, MOMENTUM, node=node
            )
        else:
            model = DistributedDataParallel(model, gradient_as_bucket_view=True)
            if method == "hook":
                kvlane.torch.register_comm_hook(model, node)
            self.optimizer = torch.optim.SGD(
                model.parameters(), LEARNING_RATE, MOMENTUM, fused=True
            )
        self.model = model
        generator = torch.Generator().manual_seed(node.rank)
        self.images = torch.rand(batch, 1, 28, 28, generator=generator)
        self.labels = torch.randint(10, (batch,), generator=generator)

    def seconds_per_step(self, steps: int) -> float:
        """Of the slowest worker."""
        dist.barrier()
        start = time.perf_counter()
        for _ in range(steps):
            self.optimizer.zero_grad()
            loss = nn.functional.cross_entropy(self.model(self.images), self.labels)
            loss.backward()
            self.optimizer.step()
        seconds = torch.tensor(time.perf_counter() - start)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return float(seconds) / steps

    @torch.no_grad()
    def distance(self, other: "Trainer") -> float:
        pairs = zip(self.model.parameters(), other.model.parameters())
        return max(float((mine - theirs).abs().max()) for mine, theirs in pairs)


def measure(network: str, node: kvlane.Node, args: argparse.Namespace) -> None:
    build, steps = NETWORKS[network]
    torch.manual_seed(0)
    model = build()
    trainers = {each: Trainer(each, copy.deepcopy(model), node, args.batch) for each in METHODS}
    for trainer in trainers.values():
        trainer.seconds_per_step(WARM_UP_STEPS)
    # Now, before training has had time to magnify differences of rounding.
    distances = {each: trainers[each].distance(trainers["gloo"]) for each in METHODS}

    times: dict[str, list[float]] = {method: [] for method in METHODS}
    for turn in range(args.turns):
        first = turn % len(METHODS)
        for method in METHODS[first:] + METHODS[:first]:
            times[method].append(trainers[method].seconds_per_step(args.steps or steps))

    for method in METHODS if node.rank == 0 else ():
        speedups = [gloo / mine for gloo, mine in zip(times["gloo"], times[method])]
        line = {
            "network": network,
            "method": method,
            "parameters": sum(each.numel() for each in model.parameters()),
            "workers": node.num_workers,
            "threads": torch.get_num_threads(),
            "batch": args.batch,
            "transport": "gloo" if method == "gloo" else node.transport(),
            "step_ms": round(statistics.median(times[method]) * 1e3, 3),
            "step_ms_min": round(min(times[method]) * 1e3, 3),
            "step_ms_max": round(max(times[method]) * 1e3, 3),
            "turns_ms": [round(seconds * 1e3, 3) for seconds in times[method]],
            "speedup_over_gloo": round(statistics.median(speedups), 3),
            "weights_from_gloo": distances[method],
            "torch": torch.__version__,
        }
        print(json.dumps(line), flush=True)


def natural(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--network", choices=NETWORKS, action="append", help="default: both")
    parser.add_argument("--batch", type=natural, default=64, help="of each worker")
    parser.add_argument("--turns", type=natural, default=9, help="of each method")
    parser.add_argument("--steps", type=natural, help="in a turn; default: 50 of lenet, 5 of mlp")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    with kvlane.Node() as node:
        for network in args.network or NETWORKS:
            measure(network, node, args)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
