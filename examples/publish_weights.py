#!/usr/bin/env python3
"""A trainer publishes its weights to a store, and evaluators that come and go fetch them.

`train` and `evaluate` find a running `kvlane store` by the variables that it printed. Start and
kill them in any order. `demo` does all of that on this host, with a store of its own.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

import kvlane
import kvlane.torch

NAME = "spirals/weights"
STEPS_PER_VERSION = 20
PATIENCE = 300  # seconds that an evaluator waits for a new version
ARMS = 3


def spirals(count: int) -> tuple[Tensor, Tensor]:
    """Points, and the arm that each lies on."""
    arms, radius = torch.randint(ARMS, (count,)), torch.rand(count) + 0.1
    angle = 2 * torch.pi * (arms / ARMS + radius) + 0.3 * torch.randn(count)
    return torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), arms


def make_model() -> nn.Module:
    hidden = nn.Linear(2, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(64, ARMS))


def say(line: str) -> None:
    print(f"{line}\n", end="", flush=True)


def train(versions: int | None) -> None:
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.002)
    with kvlane.connect() as store:
        try:
            step = kvlane.torch.fetch(store, NAME, model).metadata["step"]
        except KeyError:
            step = 0
        say(f"trainer: starts at step {step}")
        for _ in itertools.islice(itertools.count(), versions):
            for _ in range(STEPS_PER_VERSION):
                points, arms = spirals(128)
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(points), arms).backward()
                optimizer.step()
                step += 1
            kvlane.torch.publish(store, NAME, model, {"step": step})


def evaluate(versions: int | None, dies: bool = False) -> None:
    model, (points, arms) = make_model().eval(), spirals(2000)
    with kvlane.connect() as store, torch.no_grad():
        version = 0
        for _ in itertools.islice(itertools.count(), versions):
            # A slow evaluator skips versions, and never holds up the trainer.
            fetched = kvlane.torch.fetch(store, NAME, model, after=version, timeout=PATIENCE)
            version, step = fetched.version, fetched.metadata["step"]
            accuracy = (model(points).argmax(dim=1) == arms).float().mean()
            say(f"evaluator {os.getpid()}: step {step}, accuracy {accuracy:.3f}")
        if dies:
            say(f"evaluator {os.getpid()}: dies")
            os.kill(os.getpid(), signal.SIGKILL)


@contextlib.contextmanager
def own_store() -> Iterator[None]:
    """Runs a store on loopback, and gives this process's children its address and token."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["KVL_STORE_TOKEN_FILE"] = os.path.join(folder, "token")
        with subprocess.Popen(["kvlane", "store"], stdout=subprocess.PIPE, text=True) as store:
            try:
                assert store.stdout
                variable, _, address = store.stdout.readline().strip().partition("=")
                if not address:
                    sys.exit("publish_weights.py: kvlane store didn't start")
                os.environ[variable] = address
                yield
            finally:
                store.terminate()


def demo() -> None:
    def start(role: Callable[..., None], *arguments: object) -> multiprocessing.process.BaseProcess:
        context = multiprocessing.get_context("fork")
        process = context.Process(target=role, args=arguments, daemon=True)
        process.start()
        return process

    torch.set_num_threads(1)
    with own_store():
        trainer = start(train, None)
        for _ in range(3):
            for evaluator in [start(evaluate, 4, True) for _ in range(2)]:
                evaluator.join()
                if evaluator.exitcode != -signal.SIGKILL:
                    sys.exit("publish_weights.py: an evaluator failed")
        say("trainer: dies")
        trainer.kill()
        trainer.join()
        train(1)
        evaluate(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=["train", "evaluate", "demo"])
    parser.add_argument("--versions", type=int, help="stop after so many; by default never")
    args = parser.parse_args()
    if args.versions is not None and args.versions < 0:
        parser.error("--versions must be 0 or more")
    if args.role == "train":
        train(args.versions)
    elif args.role == "evaluate":
        evaluate(args.versions)
    else:
        demo()


if __name__ == "__main__":
    try:
        main()
    except (kvlane.Error, OSError) as error:
        sys.exit(f"publish_weights.py: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
