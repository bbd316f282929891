"""examples/train_mnist_tensorflow.py, started task by task as TensorFlow's users start theirs."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
EXAMPLE = ROOT / "examples/train_mnist_tensorflow.py"
MNIST = ROOT.parent / "shared/mnist"


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data") / "digits"
    subprocess.run([sys.executable, ROOT / "tests/examples/make-digits", folder, "28"], check=True)
    return folder


def addresses(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]


def by_flags(cluster, job, index):
    hosts = [f"--{name}_hosts={','.join(listed)}" for name, listed in cluster.items()]
    return [f"--job_name={job}", f"--task_index={index}", *hosts], {}


def by_tf_config(cluster, job, index):
    return [], {
        "TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": job, "index": index}})
    }


@pytest.fixture
def run_cluster(tmp_path):
    """Runs so many tasks of each job, and gives what each printed, by (job, index)."""
    poison = tmp_path / "poison"
    poison.mkdir()
    (poison / "tensorflow.py").write_text("raise SystemExit('a ps task imported TensorFlow')")

    def run(style, sizes, *flags, status=0):
        free = iter(addresses(sum(sizes.values())))
        cluster = {job: [next(free) for _ in range(size)] for job, size in sizes.items()}
        tasks = {}
        try:
            for job, index in ((name, i) for name in sizes for i in range(sizes[name])):
                arguments, variables = style(cluster, job, index)
                if job == "ps":
                    variables["PYTHONPATH"] = str(poison)
                with (tmp_path / f"{job}-{index}").open("w") as log:
                    tasks[job, index] = subprocess.Popen(
                        [sys.executable, EXAMPLE, *arguments, *map(str, flags)],
                        env={**os.environ, "OMP_NUM_THREADS": "1", **variables},
                        stdout=log,
                        stderr=log,
                    )
            statuses = {task.wait(600) for task in tasks.values()}
        finally:
            for task in tasks.values():
                task.kill()
                task.wait()
        said = {(job, index): (tmp_path / f"{job}-{index}").read_text() for job, index in tasks}
        assert statuses == {status}, "\n".join(said.values())
        return said

    return run


def accuracies(text):
    found = re.findall(r"^global step (\d+): accuracy (\S+)$", text, re.MULTILINE)
    return {int(step): float(accuracy) for step, accuracy in found}


def own_steps(said):
    return [int(count) for count in re.findall(r"took (\d+) steps", "".join(said.values()))]


def check_async(said, chief, first, last):
    """Each push is a global step. The other worker may have begun one as the last was taken."""
    step, accuracy = max(accuracies(said[chief]).items())
    assert last <= step <= last + 1
    assert len(own_steps(said)) == 2
    assert sum(own_steps(said)) == step - first
    return accuracy


def test_flags_async_then_a_restarted_cluster_keeps_the_model(run_cluster, digits, tmp_path):
    common = "--data", digits, "--train_dir", tmp_path / "model", "--batch_size", 32
    chief = "worker", 0
    said = run_cluster(by_flags, {"ps": 2, "worker": 2}, *common, "--train_steps", 200)
    assert "initialized the model" in said[chief]
    assert "the model" not in said["worker", 1]
    assert check_async(said, chief, 0, 200) > 0.95
    reached = max(accuracies(said[chief]))

    # One step can't teach a wiped model anything.
    flags = *common, "--sync", "--train_steps", reached + 1
    said = run_cluster(by_flags, {"ps": 1, "worker": 2}, *flags)
    assert "kept the servers' model" in said[chief]
    assert accuracies(said[chief])[reached + 1] > 0.95
    assert own_steps(said) == [1, 1]


def test_tf_config_sync_with_a_chief(run_cluster, digits):
    flags = "--data", digits, "--sync", "--train_steps", 100, "--eval_steps", 40
    said = run_cluster(by_tf_config, {"chief": 1, "ps": 1, "worker": 1}, *flags)
    assert "initialized the model" in said["chief", 0]
    assert list(accuracies(said["chief", 0])) == [40, 80, 100]
    assert accuracies(said["chief", 0])[100] > 0.95
    assert own_steps(said) == [100, 100]


def test_tf_config_async(run_cluster, digits):
    """On MNIST if it lies beside the checkout, and otherwise on the generated digits."""
    flags = "--data", MNIST if MNIST.is_dir() else digits, "--train_steps", 400
    said = run_cluster(by_tf_config, {"ps": 1, "worker": 2}, *flags)
    assert check_async(said, ("worker", 0), 0, 400) > 0.88


BATCH_NORMALIZATION = """
import numpy as np, tensorflow as tf, kvlane
from train_mnist_tensorflow import SharedModel

layers = tf.keras.layers
model = tf.keras.Sequential([layers.Input((1,)), layers.BatchNormalization(momentum=0.5)])
with kvlane.Node() as node:
    shared = SharedModel(node, model, sync=True)
    shared.initialize()
    shared.set_optimizer(kvlane.Updater("sgd", learning_rate=1))
    shared.pull()
    for _ in range(2):
        model(np.full((2, 1), 8.0 * node.rank), training=True)
        shared.apply_gradients([tf.zeros(1)] * 2)
    print("mean", model.layers[0].moving_mean.numpy()[0])
"""


def test_batch_normalizations_averages_are_shared():
    command = (
        "timeout",
        "600",
        "kvlane",
        "run",
        "-n",
        "2",
        sys.executable,
        "-c",
        BATCH_NORMALIZATION,
    )
    variables = {**os.environ, "PYTHONPATH": str(EXAMPLE.parent)}
    job = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert re.findall(r"mean (\S+)", job.stdout) == ["3.0", "3.0"], job.stderr


def test_missing_data_ends_every_task_with_the_cause(run_cluster, tmp_path):
    said = run_cluster(by_flags, {"ps": 1, "worker": 1}, "--data", tmp_path / "absent", status=1)
    for text in said.values():
        assert "absent/train-images-idx3-ubyte: no such file" in text
        assert "Traceback" not in text


@pytest.mark.parametrize(
    ("start", "message"),
    [
        ((["--job_name=worker", "--task_index=0"], {}), "ps_hosts|worker_hosts"),
        ((["--train_steps=0"], {}), "--train_steps: 0 isn't a number above 0"),
        (
            by_tf_config({"ps": ["127.0.0.1:1"], "worker": ["127.0.0.1:2"]}, "evaluator", 0),
            "no evaluator task",
        ),
    ],
    ids=["half a cluster", "no steps", "evaluator"],
)
def test_a_bad_start_is_refused(start, message):
    arguments, variables = start
    task = subprocess.run(
        [sys.executable, EXAMPLE, *arguments],
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert task.returncode != 0
    assert re.search(message, task.stderr)
    assert "Traceback" not in task.stderr
