"""init_process_group("kvlane"), under each launcher and beside Gloo."""

import importlib.metadata
import json
import re
import signal
import sys
from pathlib import Path

import backend_checks
import backend_endings
import backend_training
import pytest
import tomllib
import torch
import torch.distributed as dist

HERE = Path(__file__).parent
# A few of each kind. pytorch_suite.py says how to run them all.
SELECTION = [
    "test_all_gather_coalesced_with_empty",
    "test_all_reduce_group_max",
    "test_all_to_all_single_unequal_split",
    "test_batch_isend_irecv_gloo_tags",
    "test_DistributedDataParallelCPU_grad_is_view",
    "test_gather_object_subgroup",
    "test_scatter_checks",
    "test_send_recv_any_source",
    "test_sparse_all_reduce_sum",
]
SCRIPT = """
import os, sys, torch, torch.distributed as dist, kvlane.torch

def main(*rank):
    if rank:
        dist.init_process_group("kvlane", f"file://{os.getcwd()}/store", rank=rank[0], world_size=2)
    else:
        dist.init_process_group("kvlane")
    dist.all_reduce(total := torch.tensor(10 ** dist.get_rank()))
    if os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0":
        os.kill(os.getpid(), 9) if dist.get_rank() else dist.barrier()
    print(f"total {total}\\n", end="")

if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2) if sys.argv[1:] == ["spawn"] else main()
"""


@pytest.fixture(scope="module")
def checks(start, tmp_path_factory):
    launcher = "kvlane", "run", "-n", 3, "-s", 1
    folder = tmp_path_factory.mktemp("checks")
    return start(*launcher, sys.executable, HERE / "backend_checks.py", folder=folder).finish()


@pytest.fixture(scope="module")
def training(start, tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    return start(sys.executable, HERE / "backend_training.py", folder=folder).finish()


@pytest.fixture(scope="module")
def endings(start, tmp_path_factory):
    job = start(sys.executable, HERE / "backend_endings.py", folder=tmp_path_factory.mktemp("ends"))
    return dict(map(json.loads, job.output().splitlines()))


@pytest.fixture
def script(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    return tmp_path / "script.py"


@pytest.mark.parametrize("check", backend_checks.CHECKS)
def test_calls(checks, check):
    for rank in backend_checks.RANKS:
        assert f"rank {rank} passed {check}\n" in checks.out, checks.err


@pytest.mark.parametrize("name", [each.__name__ for each in backend_training.SCRIPTS])
def test_it_learns_the_same_as_on_gloo(training, name):
    for rank in range(backend_training.RANKS):
        assert f"rank {rank} passed {name}\n" in training.out, training.err


def test_those_jobs_end_well(checks, training):
    assert (checks.returncode, training.returncode) == (0, 0), checks.err + training.err


FAILURES = {
    "killed": (-signal.SIGKILL, "worker 1"),
    "raised": (1, "worker 1 .*ZeroDivisionError"),
    "raised_under_spawn": (1, "worker 1 .*ZeroDivisionError"),
    "left_early": (0, "worker 1"),
}
INTERRUPTIONS = [name for name in backend_endings.STORIES if name.startswith("interrupted")]


@pytest.mark.parametrize(
    "story", [name for name in backend_endings.STORIES if name not in [*FAILURES, *INTERRUPTIONS]]
)
def test_a_good_ending(endings, story):
    for status, output in endings[story]:
        assert status == 0 and "Traceback" not in output, output


@pytest.mark.parametrize("story", FAILURES)
def test_the_rank_at_fault_is_named(endings, story):
    expected, words = FAILURES[story]
    assert endings[story][1][0] == expected
    for status, output in endings[story][::2]:
        assert status == 1 and re.search(f"BackendError: all_reduce .*{words}", output), output


@pytest.mark.parametrize("story", INTERRUPTIONS)
def test_ctrl_c(endings, story):
    (status, output), *others = endings[story]
    assert status == -signal.SIGINT and "KeyboardInterrupt" in output, output
    for status, output in others:
        assert status == 1 and re.search("BackendError: all_reduce .*worker 0", output), output


def test_a_restart_of_torchrun(start, torchrun, script):
    job = start(*torchrun, "--nproc-per-node=2", "--max-restarts=1", script, folder=script.parent)
    assert job.output() == "total 11\n" * 2


def test_spawn(start, script):
    assert start(sys.executable, script, "spawn", folder=script.parent).output() == "total 11\n" * 2


def test_a_hash_store_and_the_entry_point():
    project = tomllib.loads((HERE.parents[2] / "pyproject.toml").read_text())["project"]
    group = "torch.distributed.backends"
    register = importlib.metadata.EntryPoint(
        "kvlane", project["entry-points"][group]["kvlane"], group
    )
    del dist.Backend._plugins["KVLANE"]
    register.load()()
    dist.init_process_group("kvlane", store=dist.HashStore(), rank=0, world_size=1)
    try:
        dist.all_gather_single(output := torch.zeros(2), torch.ones(2))
        assert output.tolist() == [1, 1] and dist.group.WORLD.name() == "kvlane"
    finally:
        dist.destroy_process_group()


def test_some_of_pytorchs_own_tests(start, tmp_path):
    job = start(
        sys.executable, HERE / "pytorch_suite.py", "--backend=kvlane", *SELECTION, folder=tmp_path
    )
    assert f"kvlane: {len(SELECTION)} tests, {len(SELECTION)} passed" in job.output(), job.out
