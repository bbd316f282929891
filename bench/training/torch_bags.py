#!/usr/bin/env python3
"""Times a training step of an EmbeddingBag on kvlane and on FBGEMM's CPU tables, in turns.

Both run in this process, with row-wise Adagrad, from the same rows and on the same batches. Each
gets the settings that a trial finds best, and a JSON line. It fails if their rows end up different.
"""

# mypy: allow-untyped-calls

from __future__ import annotations

import argparse
import json
import os
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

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
MAX_LANES = 64
# OpenMP's threads spin for 200 ms after their work, which would slow the next side.
PAUSE_SECONDS = 0.25
# How far rounding may move a row's element. A step moves it by up to about the learning rate.
TOLERANCE = 1e-3


class Batch(NamedTuple):
    ids: Tensor
    offsets: Tensor  # with the last one
    gradient: Tensor  # of the bags


class Settings(NamedTuple):
    threads: int  # PyTorch's
    lanes: int = 0
    prefetches: bool = False

    def __str__(self) -> str:
        ours = f", lanes={self.lanes}, prefetch={self.prefetches}" if self.lanes else ""
        return f"threads={self.threads}{ours}"


class Side(ABC):
    def __init__(self, batches: list[Batch], settings: Settings) -> None:
        self.batches = batches
        self.settings = settings
        self.steps = 0

    @abstractmethod
    def step(self, batch: Batch, coming: Batch) -> None: ...

    @abstractmethod
    def rows(self) -> Tensor: ...

    def median_us(self, steps: int) -> float:
        torch.set_num_threads(self.settings.threads)
        time.sleep(PAUSE_SECONDS)
        times = []
        for _ in range(steps):
            batch, coming = (self.batches[(self.steps + ahead) % BATCHES] for ahead in (0, 1))
            start = time.perf_counter()
            self.step(batch, coming)
            times.append(time.perf_counter() - start)
            self.steps += 1
        return round(statistics.median(times) * 1e6, 1)

    def try_out(self, candidates: Sequence[Settings]) -> Iterator[tuple[float, Settings]]:
        self.median_us(BATCHES)  # which touches all the memory that later steps will
        for settings in *candidates, *reversed(candidates):
            self.settings = settings
            yield self.median_us(TRIAL_STEPS), settings


class Ours(Side):
    def __init__(self, rows: Tensor, batches: list[Batch], settings: Settings) -> None:
        super().__init__(batches, settings)
        self.node = kvlane.Node(lanes=settings.lanes)
        self.bag = kvlane.torch.EmbeddingBag(
            "bags", rows.shape[1], node=self.node, mode="sum", include_last_offset=True
        )
        self.bag.load_state_dict({"weight": rows})
        self.optimizer = kvlane.torch.RowwiseAdagrad(
            self.bag.parameters(), lr=LEARNING_RATE, eps=EPSILON, node=self.node
        )

    def close(self) -> None:
        self.node.close()

    def step(self, batch: Batch, coming: Batch) -> None:
        if self.settings.prefetches:
            kvlane.torch.prefetch({self.bag: coming.ids})
        self.bag(batch.ids, batch.offsets).backward(batch.gradient)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def rows(self) -> Tensor:
        rows: Tensor = self.bag.state_dict()["rows"]
        return rows


class Fbgemm(Side):
    def __init__(self, rows: Tensor, batches: list[Batch], settings: Settings) -> None:
        super().__init__(batches, settings)
        self.bag = tables.SplitTableBatchedEmbeddingBagsCodegen(
            [(*rows.shape, tables.EmbeddingLocation.HOST, tables.ComputeDevice.CPU)],
            optimizer=tables.OptimType.EXACT_ROWWISE_ADAGRAD,
            learning_rate=LEARNING_RATE,
            eps=EPSILON,
            pooling_mode=tables.PoolingMode.SUM,
            bounds_check_mode=tables.BoundsCheckMode.NONE,
        )
        self.rows().copy_(rows)

    def step(self, batch: Batch, coming: Batch) -> None:
        self.bag(batch.ids, batch.offsets).backward(batch.gradient)  # which also updates the rows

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
        ids = by_rank[torch.searchsorted(bounds, draws)]
        yield Batch(ids, offsets, torch.randn(args.bags, args.width))


def thread_counts() -> list[int]:
    cpus = len(os.sched_getaffinity(0))
    return sorted({cpus, *(1 << power for power in range(cpus.bit_length()))})


def best_of_ours(rows: Tensor, batches: list[Batch]) -> Settings:
    """The lanes and the prefetch first, and then the threads."""
    times: list[tuple[float, Settings]] = []
    for lanes in (count for count in thread_counts() if count <= MAX_LANES):
        candidates = [Settings(1, lanes, prefetches) for prefetches in (False, True)]
        with closing(Ours(rows, batches, candidates[0])) as side:
            times += side.try_out(candidates)
    best = min(times)[1]
    with closing(Ours(rows, batches, best)) as side:
        return min(side.try_out([best._replace(threads=count) for count in thread_counts()]))[1]


def best_of_fbgemm(rows: Tensor, batches: list[Batch]) -> Settings:
    candidates = [Settings(count) for count in thread_counts()]
    return min(Fbgemm(rows, batches, candidates[0]).try_out(candidates))[1]


def compare(sides: dict[str, Side], args: argparse.Namespace) -> None:
    times: dict[str, list[float]] = {name: [] for name in sides}
    for side in sides.values():
        side.median_us(BATCHES)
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
            "settings": str(side.settings),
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

    torch.manual_seed(0)
    batches, rows = list(make_batches(args)), torch.randn(args.rows, args.width)
    of_ours, of_fbgemm = best_of_ours(rows, batches), best_of_fbgemm(rows, batches)
    with closing(Ours(rows, batches, of_ours)) as ours:
        compare({"kvlane": ours, "fbgemm": Fbgemm(rows, batches, of_fbgemm)}, args)


if __name__ == "__main__":
    main()
