"""Hugging Face's Trainer and Lightning, with an optimizer on the servers and an embedding."""

import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from trainers import CHECKPOINT, STEPS

SCRIPT = Path(__file__).with_name("trainers.py")
RUNS = "plain", "whole", "resumed"


@pytest.fixture(scope="module", params=["hugging_face", "lightning", "lightning's launcher"])
def runs(request, start, torchrun, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    command = {
        "hugging_face": (*torchrun, "--nproc-per-node=2", SCRIPT, "hugging_face"),
        "lightning": ("kvlane", "run", "-n", 2, "-s", 0, sys.executable, SCRIPT, "lightning"),
        "lightning's launcher": (sys.executable, SCRIPT, "lightning"),
    }[request.param]
    start(*command, *RUNS, folder=folder, HF_HUB_OFFLINE="1").output()
    results = {run: torch.load(folder / f"{run}.pt") for run in RUNS}
    assert [results[run].pop("steps") for run in RUNS] == [STEPS, STEPS, STEPS - CHECKPOINT]
    return results


def test_it_trains_as_plain_pytorch_does(runs):
    assert_close(runs["whole"], runs["plain"], rtol=0, atol=1e-4)


def test_a_resumed_run_matches_an_uninterrupted_one(runs):
    assert_close(runs["resumed"], runs["whole"], rtol=0, atol=1e-6)
