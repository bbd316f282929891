#!/usr/bin/env python3
"""Trains a language model on hashed n-grams of bytes. docs/embeddings.md has the manual."""

# mypy: allow-subclassing-any, allow-untyped-calls, allow-untyped-decorators

from __future__ import annotations

import argparse
import math
import os
import sys
import zlib
from pathlib import Path

import ngram_text
import numpy as np
import torch
from ngram_text import Text, TextError
from numpy.typing import NDArray
from torch import Tensor, nn

import kvlane
import kvlane.torch

# Long n-grams are many and seldom seen twice, so their rows are narrow.
WIDTHS = {"short": 32, "medium": 16, "long": 8}

BLOCK = 64  # consecutive bytes
BLOCKS_IN_A_STEP = 128  # of all workers together
HELD_OUT_SHARE = 100
ROW_RATE = 0.3
ROW_ACCUMULATOR = 0.03
HEAD_RATE = 0.03
REPORT_EVERY = 100


class Model(nn.Module):
    """Sums the rows of each table's n-grams, and scores the 256 bytes that may follow."""

    def __init__(self, node: kvlane.Node) -> None:
        super().__init__()
        # Rows start at zero, so an n-gram that training never met says nothing.
        self.bags = nn.ModuleDict(
            {
                name: kvlane.torch.EmbeddingBag(name, width, node=node, mode="sum", init_range=0)
                for name, width in WIDTHS.items()
            }
        )
        self.head = nn.Linear(sum(WIDTHS.values()), 256)

    def forward(self, ids: dict[str, Tensor]) -> Tensor:
        scores: Tensor = self.head(
            torch.cat([bag(ids[name]) for name, bag in self.bags.items()], 1)
        )
        return scores


class Batch:
    def __init__(self, text: Text, positions: NDArray[np.int64]) -> None:
        self.ids = {name: torch.from_numpy(ids) for name, ids in text.ids(positions).items()}
        self.targets = torch.from_numpy(text.at(positions)).long()

    def prefetch(self, model: Model) -> None:
        kvlane.torch.prefetch({model.bags[name]: ids for name, ids in self.ids.items()})

    def bits(self, model: nn.Module) -> Tensor:
        loss = nn.functional.cross_entropy(model(self.ids), self.targets, reduction="sum")
        return loss / math.log(2)


def schedule(text: Text) -> NDArray[np.int64]:
    """One pass in a fixed random order: a row for each step, with the starts of its blocks."""
    steps = len(text) // (BLOCK * BLOCKS_IN_A_STEP)
    starts = np.random.default_rng(0).permutation(len(text) // BLOCK) * BLOCK
    return starts[: steps * BLOCKS_IN_A_STEP].reshape(steps, BLOCKS_IN_A_STEP)


def positions_of(starts: NDArray[np.int64]) -> NDArray[np.int64]:
    return (starts[:, None] + np.arange(BLOCK)).ravel()


def baseline(text: Text, steps: NDArray[np.int64], held_out: Text) -> float:
    """The bits per byte of trigram counts from the same steps, with Witten-Bell smoothing."""
    counts = np.zeros((256, 256, 256), np.float32)
    for positions in map(positions_of, steps):
        np.add.at(counts, tuple(text.at(positions - back) for back in (2, 1, 0)), np.float32(1))
    positions = np.arange(len(held_out))
    trigram = tuple(held_out.at(positions - back) for back in (2, 1, 0))
    chance = np.full(len(held_out), 1 / 256)
    for table in counts.sum((0, 1)), counts.sum(0), counts:
        ngram = trigram[-table.ndim :]
        seen = table.sum(-1)[ngram[:-1]]
        kinds = np.maximum(np.count_nonzero(table, axis=-1), 1)[ngram[:-1]]
        chance = (table[ngram] + kinds * chance) / (seen + kinds)
    return float(-np.log2(chance).mean())


@torch.no_grad()
def evaluate(model: Model, text: Text) -> float:
    bits = 0.0
    for positions in text.pages():
        batch = Batch(text, positions)
        batch.prefetch(model)  # One exchange for the three tables
        bits += batch.bits(model).item()
    return bits / len(text)


def resume(node: kvlane.Node, folder: Path, checksum: int) -> int:
    """Gives the number of steps that are done."""
    try:
        extra = kvlane.torch.restore(node, folder)
    except kvlane.NoCheckpointError:
        return 0
    if not isinstance(extra, dict) or extra.get("text") != checksum:
        raise TextError(f"{folder} was trained on another text; name its files, or a new folder")
    return int(extra["steps"])


def train(node: kvlane.Node, args: argparse.Namespace) -> None:
    data = ngram_text.read(args.files, args.encoding)
    split = len(data) - len(data) // HELD_OUT_SHARE
    text, held_out, checksum = Text(data[:split]), Text(data[split:]), zlib.crc32(data)
    steps = schedule(text)[: args.steps]
    if len(steps) == 0:
        step_bytes = BLOCK * BLOCKS_IN_A_STEP
        raise TextError(f"the files have {split} bytes to train on, and a step takes {step_bytes}")

    torch.manual_seed(0)
    model = Model(node)
    optimizers = [
        kvlane.torch.RowwiseAdagrad(
            model.bags.parameters(),
            lr=ROW_RATE,
            initial_accumulator_value=ROW_ACCUMULATOR,
            node=node,
            name="rows",
        ),
        kvlane.torch.Adagrad(model.head.named_parameters(), lr=HEAD_RATE, node=node, name="head"),
    ]
    done = resume(node, args.checkpoint, checksum) if args.checkpoint else 0
    if done > len(steps):
        raise TextError(f"{args.checkpoint} has {done} steps, which is more than --steps")

    shares = steps[done:, node.rank :: node.num_workers]
    batches = (Batch(text, positions_of(starts)) for starts in shares)
    batch = next(batches, None)
    while batch:
        coming = next(batches, None)
        if coming:
            coming.prefetch(model)
        model.zero_grad()
        # The servers take the workers' mean, so a step is the same with any number of them.
        (batch.bits(model) * node.num_workers).backward()
        for optimizer in optimizers:
            optimizer.step()
        batch, done = coming, done + 1

        if args.checkpoint and (done % args.save_every == 0 or not coming):
            extra = {"steps": done, "text": checksum}
            kvlane.torch.save(node, args.checkpoint, extra, incremental=True)
        if node.rank == 0 and done % REPORT_EVERY == 0:
            rows = sum(bag.table.count() for bag in model.bags.values())
            print(f"step {done} of {len(steps)}: {rows:,} rows", flush=True)

    if node.rank == 0:
        for name, bag in model.bags.items():
            print(f"table {name}: {bag.table.count():,} rows of {WIDTHS[name]}")
        print(
            f"bits per byte on the last {len(held_out):,} bytes: {evaluate(model, held_out):.4f}; "
            f"by trigram counts: {baseline(text, steps, held_out):.4f}"
        )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    ngram_text.add_arguments(parser)
    add = parser.add_argument
    add("--steps", metavar="N", type=int, help="stop at step N, if one pass has more")
    add("--checkpoint", metavar="DIR", type=Path, help="save there, and go on from what it has")
    add("--save-every", metavar="N", type=int, default=2000, help="steps (default: 2000)")
    args = parser.parse_args()
    if args.save_every < 1 or (args.steps is not None and args.steps < 1):
        parser.error("--steps and --save-every take 1 or more")
    return args


def main() -> None:
    args = parse_arguments()
    with kvlane.Node() as node:
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, torch.get_num_threads() // node.num_workers))
        train(node, args)


if __name__ == "__main__":
    try:
        main()
    except (TextError, kvlane.Error, OSError) as error:
        sys.exit(f"train_ngrams.py: {error}")
