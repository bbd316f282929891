#!/usr/bin/env python3
"""Times a Gluon training step under MXNet's own dist_sync, which is ps-lite, and under kvlane.

Run it with a Python that has MXNet and kvlane. The stores take turns, each as a job on this
machine's loopback. It prints one JSON object for each model and store.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import Any

MODELS = ("lenet", "mlp")
# The plug-in's transport, or None for ps-lite, whose own is TCP.
STORES = {"ps-lite": None, "kvlane-tcp": "tcp", "kvlane-shm": "shm"}
BATCH = 64
WARM_UP_STEPS = 3
# Every store must have trained the same model; other orders of rounding move it this little.
LOSS_TOLERANCE = 0.001


def build(model: str) -> Any:
    """LeNet has 431,080 parameters, and the MLP 25,021,274."""
    from mxnet.gluon import nn

    net = nn.HybridSequential()
    if model == "lenet":
        for filters in 20, 50:
            net.add(nn.Conv2D(filters, 5, activation="tanh"), nn.MaxPool2D())
        net.add(nn.Dense(500, activation="tanh"))
    else:
        net.add(*(nn.Dense(2368, activation="relu") for _ in range(5)))
        net.add(nn.Dense(304, activation="relu"))
    net.add(nn.Dense(10))
    return net


def work(model: str, steps: int, folder: Path) -> None:
    """A process of a job. It is the same program under every store."""
    import mxnet as mx

    store = mx.kv.create("dist_sync")
    mx.random.seed(store.rank)
    net = build(model)
    net.initialize(mx.init.Xavier())
    net.hybridize(static_alloc=True, static_shape=True)
    images = mx.nd.random.uniform(shape=(BATCH, 1, 28, 28))
    labels = mx.nd.arange(BATCH) % 10
    cross_entropy = mx.gluon.loss.SoftmaxCrossEntropyLoss()
    settings = {"learning_rate": 0.01, "momentum": 0.9, "wd": 1e-4}
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd", settings, kvstore=store)

    seconds = []
    for _ in range(WARM_UP_STEPS + steps):
        start = time.perf_counter()
        with mx.autograd.record():
            loss = cross_entropy(net(images), labels)
        loss.backward()
        trainer.step(BATCH * store.num_workers)
        mx.nd.waitall()
        seconds.append(time.perf_counter() - start)
    if store.rank == 0:
        result = {
            "mxnet": mx.__version__,
            "seconds": seconds[WARM_UP_STEPS:],
            "loss": float(loss.mean().asscalar()),
            "parameters": sum(int(p.data().size) for p in net.collect_params().values()),
        }
        (folder / "result.json").write_text(json.dumps(result))


def run_job(flags: argparse.Namespace, model: str, transport: str | None) -> Any:
    launch = [os.path.join(sysconfig.get_path("scripts"), "kvlane"), "run"]
    launch += ["-n", str(flags.workers), "-s", str(flags.servers)]
    if transport:
        launch += ["--transport", transport, sys.executable, "-m", "kvlane.mxnet"]
    else:
        launch += ["--all-roles", sys.executable]
    threads = max(len(os.sched_getaffinity(0)) // flags.workers, 1)
    environment = {"OMP_NUM_THREADS": str(threads), **os.environ}
    environment.update(DMLC_NODE_HOST="127.0.0.1", DMLC_INTERFACE="lo")
    steps = flags.steps or (100 if model == "lenet" else 10)
    with tempfile.TemporaryDirectory() as folder:
        command = [*launch, __file__, "--model", model, "--steps", str(steps), "--work", folder]
        job = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if job.returncode:
            sys.exit(f"a job failed:\n{job.stdout}{job.stderr}")
        return json.loads(Path(folder, "result.json").read_text())


def compare(flags: argparse.Namespace, model: str) -> bool:
    turns: dict[str, list[Any]] = {store: [] for store in STORES}
    for _ in range(flags.turns):
        for store, transport in STORES.items():
            turns[store].append(run_job(flags, model, transport))

    def median_ms(results: list[Any]) -> float:
        return 1000 * float(statistics.median(s for result in results for s in result["seconds"]))

    expected = turns["ps-lite"][0]["loss"]
    all_verified = True
    for store, results in turns.items():
        verified = all(abs(r["loss"] - expected) <= LOSS_TOLERANCE * expected for r in results)
        all_verified &= verified
        line = {
            "model": model,
            "parameters": results[0]["parameters"],
            "store": store,
            "workers": flags.workers,
            "servers": flags.servers,
            "median_ms": round(median_ms(results), 2),
            "turns_ms": [round(median_ms([result]), 2) for result in results],
            "speedup": round(median_ms(turns["ps-lite"]) / median_ms(results), 2),
            "loss": round(results[0]["loss"], 5),
            "verified": verified,
            "mxnet": results[0]["mxnet"],
        }
        print(json.dumps(line), flush=True)
    return all_verified


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is below 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", dest="workers", type=count, default=2, help="workers (2)")
    parser.add_argument("-s", dest="servers", type=count, default=1, help="servers (1)")
    parser.add_argument("--model", choices=MODELS, help="only this one")
    parser.add_argument("--turns", type=count, default=3, help="jobs under each store (3)")
    parser.add_argument("--steps", type=count, help="timed steps of a job (100; 10 for the MLP)")
    parser.add_argument("--work", type=Path, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.work:
        work(flags.model, flags.steps, flags.work)
        return
    verified = [compare(flags, model) for model in ([flags.model] if flags.model else MODELS)]
    if not all(verified):
        sys.exit("the stores didn't reach the same loss")


if __name__ == "__main__":
    main()
