#!/usr/bin/env python3
"""Times a training step under DDP and FSDP2, on kvlane and on Gloo.

Start it with torchrun. The methods take turns, so that a change in the load meets them all.
Rank 0 prints a JSON line for each network and method.

  gloo, ddp        DDP on Gloo, and on init_process_group("kvlane")
  hook             DDP on Gloo, with kvlane's hook for the gradients
  servers          SGD on kvlane's servers
  fsdp-gloo, fsdp  FSDP2 on Gloo, and on kvlane
  *-silent         the same steps with collectives that do nothing, to subtract from the others
"""

# mypy: allow-untyped-calls, allow-untyped-decorators

from __future__ import annotations

import argparse
import copy
import json
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import kvlane
import kvlane.torch

# An installation has that module beside this one.
sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))
import mnist_networks

METHODS = ("gloo", "ddp", "hook", "servers", "ddp-silent", "fsdp-gloo", "fsdp", "fsdp-silent")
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


class Silence:
    """Stands in for FSDP2's all-gather and reduce-scatter."""

    def allocate(self, size: Any, **kind: Any) -> torch.Tensor:
        return torch.empty(*size, **kind)

    def __call__(self, *arguments: Any, **named: Any) -> None:
        pass


def shard(model: nn.Module, group: dist.ProcessGroup, silent: bool) -> None:
    """Each layer is a unit, as in FSDP2's tutorial."""
    mesh = DeviceMesh.from_group(group, "cpu")
    model.to(memory_format=torch.contiguous_format)  # it takes no other
    layers = [each for each in model.modules() if isinstance(each, (nn.Linear, nn.Conv2d))]
    for module in *layers, model:
        unit = fully_shard(module, mesh=mesh)
        if silent:
            unit.set_custom_all_gather(Silence())
            unit.set_custom_reduce_scatter(Silence())


class Trainer:
    """Each method gets PyTorch's fastest settings that apply to it."""

    def __init__(
        self, method: str, model: nn.Module, gloo: dist.ProcessGroup, node: Any, batch: int
    ) -> None:
        group = dist.group.WORLD if method in ("ddp", "fsdp") else gloo
        self.optimizer: torch.optim.Optimizer
        if method == "servers":
            self.optimizer = kvlane.torch.SGD(
                model.parameters(), LEARNING_RATE, MOMENTUM, node=node
            )
        else:
            if method.startswith("fsdp"):
                shard(model, group, method == "fsdp-silent")
            else:
                model = DistributedDataParallel(
                    model, process_group=group, gradient_as_bucket_view=True
                )
            if method == "hook":
                kvlane.torch.register_comm_hook(model, node)
            elif method == "ddp-silent":
                model.register_comm_hook(None, noop_hook)
            # Sharded parameters have no fused step.
            self.optimizer = torch.optim.SGD(
                model.parameters(), LEARNING_RATE, MOMENTUM, fused=not method.startswith("fsdp")
            )
        self.model = model
        generator = torch.Generator().manual_seed(dist.get_rank())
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
    def distance(self, other: Trainer) -> float:
        whole = (
            each.full_tensor() if isinstance(each, DTensor) else each
            for each in self.model.parameters()
        )
        pairs = zip(whole, other.model.parameters())
        return max(float((mine - theirs).abs().max()) for mine, theirs in pairs)


def transport_of(method: str, node: Any) -> str | None:
    if method in ("hook", "servers"):
        return str(node.transport())
    return "gloo" if method.endswith("gloo") else None if method.endswith("silent") else "kvlane"


def measure(network: str, gloo: dist.ProcessGroup, node: Any, args: argparse.Namespace) -> None:
    build, steps = NETWORKS[network]
    torch.manual_seed(0)
    model, methods = build(), args.method
    trainers = {
        each: Trainer(each, copy.deepcopy(model), gloo, node, args.batch) for each in methods
    }
    for trainer in trainers.values():
        trainer.seconds_per_step(WARM_UP_STEPS)
    # Now, before training has had time to magnify differences of rounding.
    distances = {
        each: None if each.endswith("silent") else trainers[each].distance(trainers["gloo"])
        for each in methods
    }

    times: dict[str, list[float]] = {method: [] for method in methods}
    for turn in range(args.turns):
        first = turn % len(methods)
        for method in methods[first:] + methods[:first]:
            times[method].append(trainers[method].seconds_per_step(args.steps or steps))

    for method in methods if dist.get_rank() == 0 else ():
        speedups = [theirs / mine for theirs, mine in zip(times["gloo"], times[method])]
        line = {
            "network": network,
            "method": method,
            "parameters": sum(each.numel() for each in model.parameters()),
            "workers": dist.get_world_size(),
            "threads": torch.get_num_threads(),
            "batch": args.batch,
            "transport": transport_of(method, node),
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
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--network", choices=NETWORKS, action="append", help="default: both")
    parser.add_argument("--method", choices=METHODS, action="append", help="default: all")
    parser.add_argument("--batch", type=natural, default=64, help="of each worker")
    parser.add_argument("--turns", type=natural, default=9, help="of each method")
    parser.add_argument("--steps", type=natural, help="in a turn; default: 50 of lenet, 5 of mlp")
    args = parser.parse_args()
    # DDP on Gloo is what the others are checked against.
    args.method = [each for each in METHODS if each in ("gloo", *(args.method or METHODS))]

    # A silent step computes on whatever its buffers held, which must not slow it.
    torch.set_flush_denormal(True)
    dist.init_process_group("kvlane")
    gloo = dist.new_group(backend="gloo")
    with kvlane.Node() if {"hook", "servers"} & {*args.method} else nullcontext() as node:
        for network in args.network or NETWORKS:
            measure(network, gloo, node, args)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
