"""Runs the *_checks modules in jobs, and reports each check as a test."""

import json
import re
import signal
import sys
from pathlib import Path

import pytest
import torch
from checks import EXACT, STEPS, Net, loss
from torch.optim import lr_scheduler
from torch.testing import assert_close
from worker import checks_of

import kvlane
import kvlane.torch

HERE = Path(__file__).parent
WORKER = HERE / "worker.py"
WORKERS = 3
SERVER_MODULES = (
    "optimizer_checks",
    "naming_checks",
    "edit_checks",
    "lagging_checks",
    "embedding_checks",
    "sparse_optimizer_checks",
    "clipping_checks",
    "leaving_checks",
)
SCRIPT_MODULES = "differential_checks", "join_checks", "full_server_checks"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("jobs")


@pytest.fixture(scope="module")
def job_with_servers(start, folder):
    launcher = "kvlane", "run", "-n", WORKERS, "-s", 2
    return start(*launcher, sys.executable, WORKER, *SERVER_MODULES, folder=folder).finish()


@pytest.fixture(scope="module")
def job_of_torchrun(start, torchrun, folder):
    return start(
        *torchrun, "--nproc-per-node", WORKERS, WORKER, "ddp_checks", folder=folder
    ).finish()


@pytest.fixture(scope="module")
def job_of_scripts(start, torchrun, folder):
    modules = *SCRIPT_MODULES, "clipping_checks"
    return start(*torchrun, "--nproc-per-node", WORKERS, WORKER, *modules, folder=folder).finish()


def assert_passed(job, check):
    for rank in range(WORKERS):
        assert f"rank {rank} passed {check}\n" in job.out, job.err


@pytest.mark.parametrize("check", [name for each in SERVER_MODULES for name in checks_of(each)])
def test_on_the_servers(job_with_servers, check):
    assert_passed(job_with_servers, check)


@pytest.mark.parametrize("check", checks_of("ddp_checks"))
def test_under_torchrun(job_of_torchrun, check):
    assert_passed(job_of_torchrun, check)


@pytest.mark.parametrize("check", [name for each in SCRIPT_MODULES for name in checks_of(each)])
def test_against_plain_pytorch(job_of_scripts, check):
    assert_passed(job_of_scripts, check)


def test_the_jobs_end_well(job_with_servers, job_of_torchrun, job_of_scripts):
    for job in job_with_servers, job_of_torchrun, job_of_scripts:
        assert job.returncode == 0, job.err
        assert "Traceback" not in job.err


def test_clipping_has_the_same_bits_on_one_server_and_on_two(job_with_servers, job_of_scripts):
    jobs = job_with_servers, job_of_scripts
    found = [each for job in jobs for each in re.findall("clipped to (.*)", job.out)]
    assert len(found) == 2 * WORKERS and len(set(found)) == 1


def test_a_death_raises_in_backward_and_in_step(start, tmp_path):
    """With no launcher, which would stop the survivor. It also serves, so only rank 1 dies."""
    job = {
        "KVLANE_WORKERS": "2",
        "KVLANE_RENDEZVOUS": str(tmp_path / "kvlane"),
        "KVLANE_INTERFACE": "lo",
        "KVLANE_TRANSPORT": "tcp",
        "GLOO_STORE": str(tmp_path / "gloo"),
    }
    survivor, victim = (
        start(sys.executable, WORKER, "failure_checks", folder=tmp_path, KVLANE_RANK=rank, **job)
        for rank in "01"
    )
    try:
        assert "rank 0 passed" in survivor.output()
        assert victim.finish().returncode == -signal.SIGKILL
    finally:
        victim.kill()


def test_one_worker_resumes_what_three_saved(job_with_servers, folder):
    """With another memory format, other first weights and another first rate."""
    model = Net(5).double().to(memory_format=torch.contiguous_format)
    with kvlane.Node() as node:
        optimizer = kvlane.torch.Adam(model.named_parameters(), lr=9, node=node, name="saved")
        scheduler = lr_scheduler.MultiStepLR(optimizer, [])
        scheduler.load_state_dict(kvlane.torch.restore(node, folder / "adam")["scheduler"])
        for step in range(3, STEPS):
            optimizer.zero_grad()
            (sum(loss(model, step, rank) for rank in range(WORKERS)) / WORKERS).backward()
            optimizer.step()
            scheduler.step()
    assert_close(model.state_dict(), torch.load(folder / "adam" / "expected.pt"), **EXACT)


def test_a_checkpoint_has_an_embedding_and_no_buckets(job_of_torchrun, folder):
    with kvlane.Node() as node:
        embedding = kvlane.torch.Embedding("rows", 1, node=node, init_range=0)
        assert kvlane.torch.restore(node, folder / "rows") is None
        assert embedding(torch.tensor([0, 2, 7, 8])).flatten().tolist() == [-3, -3, -9, 0]


def test_another_programs_checkpoint_is_refused(tmp_path):
    with kvlane.Node() as node:
        node.save(tmp_path, b"epoch 3")
        with pytest.raises(kvlane.CheckpointError, match="didn't write it"):
            kvlane.torch.restore(node, tmp_path)


def test_ctrl_c_in_a_step_fails_the_job(monkeypatch):
    """Or the next step would reuse memory that the servers are still writing."""
    with kvlane.Node() as node:
        model = Net()
        optimizer = kvlane.torch.SGD(model.parameters(), node=node)
        loss(model, 0, 0).backward()
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(kvlane.Future, "result", lambda *_: signal.raise_signal(signal.SIGINT))
            optimizer.step()
        with pytest.raises(kvlane.JobError, match=r"KeyboardInterrupt.* in a step"):
            optimizer.step()


def test_the_benchmark_runs(start, torchrun, tmp_path):
    script = HERE.parents[2] / "bench" / "training" / "torch_step.py"
    flags = "--network=lenet", "--turns=1", "--steps=1"
    output = start(*torchrun, "--nproc-per-node=2", script, *flags, folder=tmp_path).output()
    lines = [json.loads(line) for line in output.splitlines()]
    assert all(line["parameters"] == 431_080 and line["step_ms"] > 0 for line in lines)
    distances = {line["method"]: line["weights_from_gloo"] for line in lines}
    assert distances.pop("ddp-silent") is None and distances.pop("fsdp-silent") is None
    assert [*distances] == ["gloo", "ddp", "hook", "servers", "fsdp-gloo", "fsdp"]
    assert all(distance < 1e-5 for distance in distances.values())


def test_the_benchmark_of_all_reduce_runs(start, torchrun, tmp_path):
    script = HERE.parents[2] / "bench" / "training" / "torch_allreduce.py"
    flags = "--turns=2", "--seconds=0.001", "40000"
    output = start(*torchrun, "--nproc-per-node=2", script, *flags, folder=tmp_path).output()
    lines = [json.loads(line) for line in output.splitlines()]
    assert [(line["backend"], line["size"]) for line in lines] == [
        ("kvlane", 40000),
        ("gloo", 40000),
    ]
    assert all(len(line["turns_us"]) == 2 and line["rounds"] >= 10 for line in lines)
