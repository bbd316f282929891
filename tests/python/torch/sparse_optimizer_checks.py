"""The optimizers that are made for embeddings, against their formulas in plain PyTorch."""

import itertools
from pathlib import Path

import torch
from checks import EXACT, STEPS, raises
from embedding_checks import Recommender
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR
from torch.testing import assert_close

import kvlane
import kvlane.torch

EVERY_ID = torch.arange(Recommender.IDS)
NUMBERS = itertools.count()


def adagrad(weight, gradient, state, group):
    state["sum"] += gradient.square()
    weight -= group["lr"] * gradient / (state["sum"].sqrt() + group["eps"])


def rowwise_adagrad(weight, gradient, state, group):
    if group["decoupled_weight_decay"]:
        weight *= 1 - group["lr"] * group["weight_decay"]
    else:
        gradient = gradient + group["weight_decay"] * weight
    state["sum"] += gradient.square().mean(1)
    weight -= group["lr"] * gradient / (state["sum"].sqrt() + group["eps"])[:, None]


def ftrl(weight, gradient, state, group):
    before, after = state["sum"].sqrt(), (state["sum"] + gradient.square()).sqrt()
    state["sum"] += gradient.square()
    state["linear"] += gradient - weight * (after - before) / group["lr"]
    shrunk = nn.functional.softshrink(state["linear"], group["l1"])
    weight.copy_(-shrunk / ((group["beta"] + after) / group["lr"] + group["l2"]))


CASES = (
    ("Adagrad", adagrad, {"initial_accumulator_value": 0.01}),
    ("RowwiseAdagrad", rowwise_adagrad, {}),
    ("RowwiseAdagrad", rowwise_adagrad, {"weight_decay": 0.1, "initial_accumulator_value": 0.01}),
    ("RowwiseAdagrad", rowwise_adagrad, {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("Ftrl", ftrl, {}),
    ("Ftrl", ftrl, {"l1": 0.002, "l2": 0.1, "beta": 0.5, "initial_accumulator_value": 0.01}),
)


class Run:
    def __init__(self, node, kind, dtype=torch.float64, **settings):
        self.node = node
        self.name = f"sparse{next(NUMBERS)}"
        self.rows = kvlane.torch.Embedding(self.name, 4, node=node, dtype=dtype, seed=1)
        self.model = Recommender(self.rows).to(dtype)
        self.optimizer = getattr(kvlane.torch, kind)(self.rows.parameters(), node=node, **settings)
        self.scheduler = ExponentialLR(self.optimizer, 0.8)

    def train(self, steps):
        for step in steps:
            self.optimizer.zero_grad()
            self.model(step, self.node.rank).backward()
            self.optimizer.step()
            self.scheduler.step()
        return self.rows(EVERY_ID).detach()


def check_rows_and_state_follow_the_formulas(node):
    for kind, formula, settings in CASES:
        run = Run(node, kind, lr=0.5, **settings)
        group = dict(run.optimizer.param_groups[0])
        weight = run.rows(EVERY_ID).detach()
        state = {"sum": torch.full_like(weight, group["initial_accumulator_value"])}
        if formula is rowwise_adagrad:
            state["sum"] = state["sum"][:, 0]
        if formula is ftrl:
            state["linear"] = torch.zeros_like(weight)
        for step in range(STEPS):
            model = Recommender(nn.Embedding.from_pretrained(weight, freeze=False, sparse=True))
            for rank in range(node.num_workers):
                (model(step, rank) / node.num_workers).backward()
            gradient = model.embedding.weight.grad.coalesce()
            (ids,) = gradient.indices()
            rows, rows_state = weight[ids], {name: each[ids] for name, each in state.items()}
            formula(rows, gradient.values(), rows_state, group)
            weight[ids] = rows
            for name, each in rows_state.items():
                state[name][ids] = each
            group["lr"] *= 0.8
        assert_close(run.train(range(STEPS)), weight, **EXACT)
        assert (weight == 0).any() == ("l1" in settings)
        expected = state | {"ids": EVERY_ID, "step": torch.tensor(float(STEPS))}
        assert_close(run.optimizer.state_dict()["state"], {0: expected}, **EXACT)
        run.optimizer.close()


def check_ftrl_on_a_dense_parameter(node):
    weight = nn.Parameter(torch.linspace(-1, 1, 7, dtype=torch.float64))
    expected = weight.detach().clone()
    state = {"sum": torch.full_like(expected, 0.1), "linear": torch.zeros_like(expected)}
    optimizer = kvlane.torch.Ftrl([weight], lr=0.3, l1=0.2, l2=0.1, beta=1, node=node)
    assert_close(optimizer.state[weight], state | {"step": torch.tensor(0.0)}, **EXACT)
    for step in range(STEPS):
        weight.grad = (weight.detach() * step).cos() * node.rank
        optimizer.step()
        gradient = (expected * step).cos() * (node.num_workers - 1) / 2
        ftrl(expected, gradient, state, optimizer.param_groups[0])
    assert_close(weight.detach(), expected, **EXACT)
    optimizer.close()


def check_a_run_resumes_with_the_same_bits(node):
    """From state_dicts into an optimizer that has other state, and then from a checkpoint."""
    for (kind, _, settings), dtype in zip(
        (CASES[0], CASES[2], CASES[2], CASES[5]),
        (torch.float32, torch.float32, torch.bfloat16, torch.float64),
    ):
        run, other = Run(node, kind, dtype, lr=0.5, **settings), Run(node, kind, dtype, lr=9)
        folder = Path(run.name).absolute()
        run.rows(EVERY_ID[node.rank : 9]).square().sum().backward()  # The rest stay unwritten.
        run.optimizer.step()
        other.train([7, 8])
        saved = [each.state_dict() for each in (run.rows, run.optimizer, run.scheduler)]
        kvlane.torch.save(node, folder)
        expected = run.train(range(2, STEPS))

        for each, state in zip((other.rows, other.optimizer, other.scheduler), saved):
            each.load_state_dict(state)
        assert torch.equal(other.train(range(2, STEPS)), expected)
        node.barrier()
        kvlane.torch.restore(node, folder)
        assert torch.equal(run.train(range(2, STEPS)), expected)
        run.optimizer.close()
        other.optimizer.close()


def check_another_kinds_state_is_refused(node):
    runs = [Run(node, kind) for kind in ("Adagrad", "RowwiseAdagrad", "Ftrl")]
    for run in runs:
        run.train([0])
    for run, other in itertools.permutations(runs, 2):
        with raises(kvlane.UsageError, f"is of {type(other.optimizer).__name__}, but"):
            run.optimizer.load_state_dict(other.optimizer.state_dict())
    wide = runs[1].optimizer.state_dict()
    wide["state"] = runs[0].optimizer.state_dict()["state"]
    with raises(kvlane.UsageError, r'"sum" is \[\d+, 4\], which doesn\'t fit'):
        runs[1].optimizer.load_state_dict(wide)
    for run in runs:
        run.optimizer.close()
