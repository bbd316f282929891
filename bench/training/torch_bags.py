#!/usr/bin/env python3
"""Times a training step of an EmbeddingBag on kvlane and on FBGEMM's CPU tables, in turns.

Both run in this process, with row-wise Adagrad, from the same rows and on the same batches. It
prints a JSON line for each. Rows that differ at the end are an error.
"""

# mypy: allow-untyped-calls

from __future__ import annotations

import argparse
import json
import os
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import cycle, islice

import fbgemm_gpu
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tables
from torch import Tensor

import kvlane
import kvlane.torch

BATCHES = 64
ZIPF_EXPONENT = 1.05
LEARNING_RATE, EPSILON = 0.05, 1e-8
TRIAL_STEPS = 32
# How far rounding may move a row's element. A step moves it by up to about the learning rate.
TOLERANCE = 1e-3

#: Ids, offsets with the last one, and the gradient of the bags.
Batch = tuple[Tensor, Tensor, Tensor]


class Side(ABC):
    def __init__(self, batches: list[Batch]) -> None:
        self.batches = cycle(batches)
        self.threads = 1

    @abstractmethod
    def step(self, ids: Tensor, offsets: Tensor, gradient: Tensor) -> None: ...

    @abstractmethod
    def rows(self) -> Tensor: ...

    def median_us(self, steps: int) -> float:
        torch.set_num_threads(self.threads)
        times = []
        for batch in islice(self.batches, steps):
            start = time.perf_counter()
            self.step(*batch)
            times.append(time.perf_counter() - start)
        return round(statistics.median(times) * 1e6, 1)

    def choose_threads(self) -> None:
        cpus = len(os.sched_getaffinity(0))
        counts = sorted({cpus, *(1 << power for power in range(cpus.bit_length()))})
        times = []
        for self.threads in counts + counts[::-1]:
            times.append((self.median_us(TRIAL_STEPS), self.threads))
        self.threads = min(times)[1]


class Ours(Side):
    def __init__(self, node: kvlane.Node, rows: Tensor, batches: list[Batch]) -> None:
        super().__init__(batches)
        self.bag = kvlane.torch.EmbeddingBag(
            "bags", rows.shape[1], node=node, mode="sum", include_last_offset=True
        )
        self.bag.load_state_dict({"weight": rows})
        self.optimizer = kvlane.torch.RowwiseAdagrad(
            self.bag.parameters(), lr=LEARNING_RATE, eps=EPSILON, node=node
        )

    def step(self, ids: Tensor, offsets: Tensor, gradient: Tensor) -> None:
        self.bag(ids, offsets).backward(gradient)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def rows(self) -> Tensor:
        rows: Tensor = self.bag.state_dict()["rows"]
        return rows


class Fbgemm(Side):
    def __init__(self, rows: Tensor, batches: list[Batch]) -> None:
        super().__init__(batches)
        self.bag = tables.SplitTableBatchedEmbeddingBagsCodegen(
            [(*rows.shape, tables.EmbeddingLocation.HOST, tables.ComputeDevice.CPU)],
            optimizer=tables.OptimType.EXACT_ROWWISE_ADAGRAD,
            learning_rate=LEARNING_RATE,
            eps=EPSILON,
            pooling_mode=tables.PoolingMode.SUM,
            bounds_check_mode=tables.BoundsCheckMode.NONE,
        )
        self.rows().copy_(rows)

    def step(self, ids: Tensor, offsets: Tensor, gradient: Tensor) -> None:
        self.bag(ids, offsets).backward(gradient)  # which also updates the rows

    def rows(self) -> Tensor:
        rows: Tensor = self.bag.split_embedding_weights()[0]
        return rows


def make_batches(args: argparse.Namespace) -> Iterator[Batch]:
    exponent = ZIPF_EXPONENT if args.ids == "zipf" else 0
    bounds = torch.arange(1, args.rows + 1, dtype=torch.float64).pow(-exponent).cumsum(0)
    by_rank = torch.randperm(args.rows)  # so that frequent ids aren't neighbours
    offsets = torch.arange(args.bags + 1) * args.bag_size
    for _ in range(BATCHES):
        draws = torch.rand(args.bags * args.bag_size, dtype=torch.float64) * bounds[-1]
        yield (
            by_rank[torch.searchsorted(bounds, draws)],
            offsets,
            torch.randn(args.bags, args.width),
        )


def measure(node: kvlane.Node, args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    batches, rows = list(make_batches(args)), torch.randn(args.rows, args.width)
    sides = {"kvlane": Ours(node, rows, batches), "fbgemm": Fbgemm(rows, batches)}
    times: dict[str, list[float]] = {name: [] for name in sides}
    for side in sides.values():
        side.median_us(BATCHES)  # which touches all the memory that later steps will
        side.choose_threads()
    for turn in range(args.turns):
        for name in [*sides][:: -1 if turn % 2 else 1]:
            times[name].append(sides[name].median_us(args.steps))
    distance = float(sides["kvlane"].rows().sub_(sides["fbgemm"].rows()).abs_().max())
    if not distance <= TOLERANCE:
        raise SystemExit(f"an element of kvlane's rows is {distance} from FBGEMM's")
    for name, side in sides.items():
        line = {
            "side": name,
            "ids": args.ids,
            "width": args.width,
            "median_us": statistics.median(times[name]),
            "turns_us": times[name],
            "threads": side.threads,
            "distance": distance,
            "torch": torch.__version__,
            "fbgemm": fbgemm_gpu.__version__,
        }
        print(json.dumps(line), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--ids", choices=("zipf", "uniform"), default="zipf")
    add("--width", type=int, default=16, help="of a row; FBGEMM needs a multiple of 4")
    add("--rows", type=int, default=1_000_000)
    add("--bags", type=int, default=1024, help="of a batch")
    add("--bag-size", type=int, default=20)
    add("--turns", type=int, default=5, help="of each side")
    add("--steps", type=int, default=BATCHES, help="of a turn")
    args = parser.parse_args()
    if min(args.width, args.rows, args.bags, args.bag_size, args.turns, args.steps) < 1:
        parser.error("every number must be 1 or more")
    with kvlane.Node() as node:
        measure(node, args)


if __name__ == "__main__":
    main()
