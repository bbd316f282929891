#!/usr/bin/env python3
"""Trains a TensorFlow model on MNIST, with its variables and its optimizer on kvlane's servers.

Start it once for each task of a cluster, which the first four flags or TF_CONFIG describe. With
neither, it trains alone.
"""

import argparse
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, Literal

import mnist_data
import numpy as np

import kvlane

Batch = tuple[mnist_data.Bytes, mnist_data.Bytes]


class SharedModel:
    """The servers' copy of a Keras model's variables, and the global step."""

    def __init__(self, node: kvlane.Node, model: Any, sync: bool) -> None:
        mode: Literal["sync", "async"] = "sync" if sync else "async"
        self.node = node
        self.variables = list(model.trainable_variables)
        # With needs_init, the other workers' pulls wait for the chief.
        self.keys = [
            node.declare(v.path, tuple(v.shape), mode=mode, reduce="mean", needs_init=True)
            for v in self.variables
        ]
        # Batch normalization's averages change in the forward pass, so workers push their changes.
        self.trained = len(self.variables)
        self.variables += [v for v in model.non_trainable_weights if "float" in v.dtype]
        self.keys += [
            node.declare(
                v.path, tuple(v.shape), mode=mode, reduce="mean", update="add", needs_init=True
            )
            for v in self.variables[self.trained :]
        ]
        # A round adds the mean of the workers' ones, so it is one step, as an async push is.
        self.keys.append(
            node.declare("global_step", 1, "int64", mode=mode, reduce="mean", update="add")
        )
        self.values = [node.zeros(key.shape, key.dtype) for key in self.keys]

    @property
    def global_step(self) -> int:
        return int(self.values[-1][0])

    def initialize(self) -> bool:
        """For the chief. Variables that were restored or trained stay, and it returns False."""
        pairs = zip(self.keys[:-1], self.variables)
        were_set = [key.set_once(variable.numpy()) for key, variable in pairs]
        return all(were_set)

    def set_optimizer(self, updater: kvlane.Updater) -> None:
        for key in self.keys[: self.trained]:
            key.set_updater(updater)

    def pull(self) -> None:
        pairs = zip(self.keys, self.values)
        self._run([kvlane.Op("pull", key, dst=value) for key, value in pairs])

    def apply_gradients(self, gradients: list[Any]) -> None:
        """Takes a step on the servers, and brings back the variables as it left them."""
        pairs = zip(self.variables[self.trained :], self.values[self.trained :])
        changes = [variable.numpy() - value for variable, value in pairs]
        rows = zip(self.keys, [*gradients, *changes, np.ones(1, np.int64)], self.values)
        self._run([kvlane.Op("pushpull", key, pushed, value) for key, pushed, value in rows])

    def _run(self, ops: list[kvlane.Op]) -> None:
        self.node.submit(ops).result()
        for variable, value in zip(self.variables, self.values[:-1]):
            variable.assign(value)


def build_model(hidden_units: int) -> tuple[Any, Callable[..., list[Any]]]:
    """The model, and a function from a batch to its gradients."""
    # Not at the top: a ps task needs no TensorFlow.
    import tensorflow as tf

    layers = tf.keras.layers
    model = tf.keras.Sequential(
        [
            layers.Input((mnist_data.SIDE, mnist_data.SIDE)),
            layers.Rescaling(1 / 255),
            layers.Flatten(),
            layers.Dense(hidden_units, activation="relu", name="hidden"),
            layers.Dense(mnist_data.CLASSES, name="logits"),
        ],
        name="mnist",
    )
    cross_entropy = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def gradients(images: Any, labels: Any) -> list[Any]:
        with tf.GradientTape() as tape:
            loss = cross_entropy(labels, model(images, training=True))
        return list(tape.gradient(loss, model.trainable_variables))

    return model, tf.function(gradients)


def batches(data: Batch, size: int, seed: tuple[int, int]) -> Iterator[Batch]:
    """Without end: each pass takes the whole set in a new order."""
    images, labels = data
    random = np.random.default_rng(seed)
    size = min(size, len(labels))
    while True:
        order = random.permutation(len(labels))
        for end in range(size, len(order) + 1, size):
            chosen = order[end - size : end]
            yield images[chosen], labels[chosen]


def restore(node: kvlane.Node, folder: str) -> None:
    try:
        node.restore(folder)
    except kvlane.NoCheckpointError:
        if node.rank == 0:
            print(f"{folder} has no checkpoint yet")


def train(node: kvlane.Node, flags: argparse.Namespace) -> None:
    training_set = mnist_data.load(flags.data, "train")
    test_images, test_labels = mnist_data.load(flags.data, "t10k")
    model, gradients = build_model(flags.hidden_units)
    shared = SharedModel(node, model, flags.sync)
    is_chief = node.rank == 0

    if flags.train_dir:
        restore(node, flags.train_dir)
    if is_chief:
        print("initialized the model" if shared.initialize() else "kept the servers' model")
    shared.set_optimizer(kvlane.Updater("adam", learning_rate=flags.learning_rate))
    shared.pull()
    node.barrier()  # so that all have read the same step
    first = shared.global_step

    stream = batches(training_set, flags.batch_size, seed=(node.rank, first))
    own_steps = 0
    stops = range(first + flags.eval_steps, flags.train_steps, flags.eval_steps)
    for stop in *stops, flags.train_steps:
        while shared.global_step < stop:
            shared.apply_gradients(gradients(*next(stream)))
            own_steps += 1
        node.barrier()
        if is_chief:
            shared.pull()
            accuracy = np.mean(np.argmax(model(test_images), axis=1) == test_labels)
            print(f"global step {shared.global_step}: accuracy {accuracy:.4f}", flush=True)
        if flags.train_dir:
            node.save(flags.train_dir)
    print(f"worker {node.rank} took {own_steps} steps")


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} isn't a number above 0")
        return kind(text)

    return number


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--job_name", choices=("ps", "worker"))
    add("--task_index", help="from 0 within the job; worker 0 is the chief")
    add("--ps_hosts", metavar="HOST:PORT,...")
    add("--worker_hosts", metavar="HOST:PORT,...")
    add("--sync", action="store_true", help="average one batch of every worker for each step")
    add("--data", "--data_dir", default=mnist_data.DEFAULT_FOLDER, help="MNIST's folder")
    add("--train_dir", help="a folder to resume from and save to, which every ps task sees")
    for name, default, meaning in (
        ("--train_steps", 6000, "the global step to stop at"),
        ("--eval_steps", 2000, "global steps between tests, and between saves"),
        ("--batch_size", 100, "for each worker"),
        ("--hidden_units", 100, "of the one hidden layer"),
        ("--learning_rate", 0.001, "Adam's"),
    ):
        add(name, type=positive(type(default)), default=default, help=f"{meaning} ({default})")
    return parser.parse_args()


def is_evaluator() -> bool:
    """kvlane makes such a task a job of its own, where it would train alone."""
    return bool(re.search(r'(?i)"type"\s*:\s*"\s*evaluator', os.environ.get("TF_CONFIG", "")))


def main() -> None:
    flags = parse_flags()
    # A flag that is None leaves the choice to TF_CONFIG, or to kvlane's own variables.
    with kvlane.Node(
        job_name=flags.job_name,
        task_index=flags.task_index,
        ps_hosts=flags.ps_hosts,
        worker_hosts=flags.worker_hosts,
    ) as node:
        if node.role != "worker":
            node.serve()
        elif not flags.job_name and is_evaluator():
            sys.exit("this program has no evaluator task: the chief tests the model")
        else:
            train(node, flags)


if __name__ == "__main__":
    try:
        main()
    except (kvlane.Error, mnist_data.DataError) as error:
        sys.exit(str(error))
