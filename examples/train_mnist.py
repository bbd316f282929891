#!/usr/bin/env python3
"""Trains a network on MNIST, with SGD on kvlane's servers. docs/pytorch.md has the manual."""

# mypy: allow-untyped-calls

from __future__ import annotations

import argparse
import os
import sys
import time
from pathlib import Path

import mnist_data
import mnist_networks
import torch
from mnist_data import DataError
from torch import Tensor, nn

import kvlane
import kvlane.torch

KV_STORES = ("local", "device", "dist_sync", "dist_device_sync", "dist_async")
LOCAL_STORES = ("local", "device")

BATCH = 64
LEARNING_RATE = 0.05
MOMENTUM = 0.9
WEIGHT_DECAY = 1e-4
EPOCHS_AT_FULL_RATE = 10
STALENESS = 4


def natural(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def gpu_list(text: str) -> list[int]:
    gpus = [int(each) for each in text.split(",")]
    count = torch.cuda.device_count()
    if not all(0 <= each < count for each in gpus):
        raise argparse.ArgumentTypeError(f"PyTorch finds {count} GPUs, which count from 0")
    return gpus


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--network", choices=mnist_networks.NETWORKS, default="mlp")
    add("--kv-store", choices=KV_STORES, default="local")
    add("--gpus", metavar="0,1", type=gpu_list, help="the workers take these in turn, by rank")
    add("--data", metavar="DIR", default=mnist_data.DEFAULT_FOLDER, help="the IDX files' folder")
    add("--num-epochs", metavar="N", type=natural, default=11, help="with those loaded")
    add("--model-prefix", metavar="P", help="save each epoch as P-0001.pt, P-0002.pt and so on")
    add("--load-epoch", metavar="N", type=natural, help="go on from what epoch N saved")
    args = parser.parse_args()
    if args.load_epoch and not args.model_prefix:
        parser.error("--load-epoch needs --model-prefix")
    if args.load_epoch and args.load_epoch >= args.num_epochs:
        parser.error(f"nothing is left to train: give --num-epochs more than {args.load_epoch}")
    return args


def share_the_cores(node: kvlane.Node) -> None:
    """PyTorch would give each worker a thread for every core, and they would spin on each other."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // node.num_workers))


def choose_device(node: kvlane.Node, gpus: list[int] | None) -> torch.device:
    if not gpus:
        return torch.device("cpu")
    torch.cuda.set_device(gpus[node.rank % len(gpus)])
    return torch.empty(0).cuda().device


def state_folder(model_path: Path) -> Path:
    """Absolute, since the servers have working directories of their own."""
    return model_path.with_suffix(".state").absolute()


def resume(node: kvlane.Node, args: argparse.Namespace) -> None:
    """The servers' checkpoint has both the weights and their momentum."""
    path = mnist_networks.model_path(args.model_prefix, args.load_epoch)
    if node.rank == 0:
        network, _ = mnist_networks.load_model(path)
        if network != args.network:
            raise DataError(f"{path}: its network is {network}, but --network is {args.network}")
    kvlane.torch.restore(node, state_folder(path))


def train_epoch(
    model: nn.Module, optimizer: torch.optim.Optimizer, images: Tensor, labels: Tensor, seed: int
) -> float:
    """Passes over all the images in this worker's own order, and gives the mean loss."""
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(seed))
    total = 0.0
    for batch in order.split(BATCH):
        optimizer.zero_grad()
        scores = model(mnist_networks.as_input(images[batch]))
        loss = nn.functional.cross_entropy(scores, labels[batch])
        loss.backward()
        optimizer.step()
        total += loss.item() * len(batch)
    return total / len(images)


def train(node: kvlane.Node, args: argparse.Namespace) -> None:
    device = choose_device(node, args.gpus)
    images, labels, test_images, test_labels = (
        each.to(device)
        for part in ("train", "t10k")
        for each in mnist_networks.load_data(args.data, part)
    )
    if args.model_prefix and node.rank == 0:
        mnist_networks.model_path(args.model_prefix, 1).parent.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    model = mnist_networks.build(args.network).to(device)
    is_async = args.kv_store == "dist_async"
    optimizer = kvlane.torch.SGD(
        model.named_parameters(),
        # Each async push is a step of its own, so the workers share the rate.
        lr=LEARNING_RATE / (node.num_workers if is_async else 1),
        momentum=MOMENTUM,
        weight_decay=WEIGHT_DECAY,
        node=node,
        mode="async" if is_async else "sync",
        staleness=STALENESS if is_async else 0,
    )
    full_rate = optimizer.param_groups[0]["lr"]
    if args.load_epoch:
        resume(node, args)

    for epoch in range((args.load_epoch or 0) + 1, args.num_epochs + 1):
        start = time.monotonic()
        optimizer.param_groups[0]["lr"] = full_rate / (10 if epoch > EPOCHS_AT_FULL_RATE else 1)
        seed = epoch * node.num_workers + node.rank
        loss = train_epoch(model, optimizer, images, labels, seed)
        if is_async:
            # A step with no gradients fetches what the slower workers have added since.
            node.barrier()
            optimizer.zero_grad()
            optimizer.step()
        if args.model_prefix:
            path = mnist_networks.model_path(args.model_prefix, epoch)
            kvlane.torch.save(node, state_folder(path))
            if node.rank == 0:
                mnist_networks.save_model(path, args.network, model)
        if node.rank == 0:
            probabilities = mnist_networks.predict(model, test_images)
            accuracy = mnist_networks.accuracy(probabilities, test_labels)
            seconds = time.monotonic() - start
            print(f"epoch {epoch} loss {loss:.4f} accuracy {accuracy:.4f} seconds {seconds:.1f}")


def main() -> None:
    args = parse_arguments()
    with kvlane.Node() as node:
        if args.kv_store in LOCAL_STORES and node.num_workers > 1:
            raise kvlane.UsageError(
                f"--kv-store {args.kv_store} is for one process, but this job has "
                f"{node.num_workers} workers; use dist_sync or dist_async"
            )
        share_the_cores(node)
        train(node, args)


if __name__ == "__main__":
    try:
        main()
    except (DataError, kvlane.Error, OSError) as error:
        sys.exit(f"train_mnist.py: {error}")
