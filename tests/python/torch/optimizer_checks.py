"""The servers' optimizers, against torch.optim's on all the workers' data."""

import copy
import inspect
from pathlib import Path

import torch
from checks import EXACT, STEPS, Net, assert_same_weights, loss, raises
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close

import kvlane
import kvlane.torch


class Pair:
    """A model on the servers, and rank 0's model under torch.optim."""

    def __init__(
        self, node, kind, groups=Net.parameters, dtype=torch.float64, width=24, **settings
    ):
        self.node = node
        self.model = Net(node.rank, width).to(dtype)
        self.reference = Net(0, width).to(dtype)
        self.optimizers = (
            getattr(kvlane.torch, kind)(groups(self.model), node=node, **settings),
            getattr(torch.optim, kind)(groups(self.reference), **settings),
        )
        self.tolerance = EXACT if dtype == torch.float64 else {}

    def step(self, step, sometimes=lambda step, rank: True):
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        loss(self.model, step, self.node.rank, sometimes(step, self.node.rank)).backward()
        for rank in range(self.node.num_workers):
            share = loss(self.reference, step, rank, sometimes(step, rank)) / self.node.num_workers
            share.backward()
        for optimizer in self.optimizers:
            optimizer.step()

    def train(self, schedulers=(), **arguments):
        for step in range(STEPS):
            self.step(step, **arguments)
            for scheduler in schedulers:
                scheduler.step()
        assert_same_weights(self.model, self.reference, **self.tolerance)

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind is None:
            self.optimizers[0].close()


def all_but(model, *layers):
    excluded = {each for layer in layers for each in layer.parameters()}
    return [each for each in model.parameters() if each not in excluded]


def check_arguments_and_defaults_are_pytorchs(node):
    for kind in "SGD", "Adam", "AdamW", "Adagrad":
        ours, theirs = (
            [(p.name, p.kind, p.default) for p in inspect.signature(each).parameters.values()]
            for each in (getattr(kvlane.torch, kind), getattr(torch.optim, kind))
        )
        assert ours[:-4] == theirs


def check_every_worker_starts_from_rank_0(node):
    with Pair(node, "SGD") as pair:
        assert_same_weights(pair.model, pair.reference, rtol=0, atol=0)
        assert pair.model.conv.weight.is_contiguous(memory_format=torch.channels_last)


def check_every_kind_matches_torch_optim(node):
    for kind, settings in (
        ("SGD", {}),
        ("SGD", {"lr": torch.tensor(0.125), "momentum": 0.9, "weight_decay": 0.01}),
        ("SGD", {"lr": 0.01, "maximize": True, "weight_decay": 0.1}),
        ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True, "weight_decay": 0.01}),
        ("Adam", {}),
        ("Adam", {"lr": 0.01, "betas": (0.0, 0.9), "eps": 1e-3, "weight_decay": 0.1}),
        ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
        ("AdamW", {}),
        ("AdamW", {"lr": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.3, "maximize": True}),
        ("Adagrad", {}),
        ("Adagrad", {"lr": 0.1, "initial_accumulator_value": 0.3}),
        ("Adagrad", {"lr": 0.1, "eps": 1e-2, "weight_decay": 0.1}),
    ):
        with Pair(node, kind, **settings) as pair:
            pair.train()


def check_float32_of_several_batches(node):
    with Pair(node, "SGD", dtype=torch.float32, width=80_000, lr=1e-6, momentum=0.9) as pair:
        before = pair.model.out.weight.clone()
        pair.train()
        assert not torch.allclose(pair.model.out.weight, before)


def check_16_bit_weights_keep_small_steps(node):
    for dtype in torch.float16, torch.bfloat16:
        weight = nn.Parameter(torch.ones(3, dtype=dtype))
        optimizer = kvlane.torch.SGD([weight], lr=2**-13, node=node)
        weight.grad = torch.ones_like(weight)
        for _ in range(64):
            optimizer.step()
        assert weight.tolist() == [1 - 2**-7] * 3
        optimizer.close()


def check_groups_and_schedulers(node):
    def groups(model):
        return [
            {"params": model.conv.parameters(), "weight_decay": 0.1},
            {"params": all_but(model, model.conv), "lr": 0.02},
        ]

    for kind, settings, schedule in (
        ("SGD", {"momentum": 0.9}, lambda each: lr_scheduler.StepLR(each, 2, 0.3)),
        ("SGD", {"momentum": 0.9}, lambda each: lr_scheduler.OneCycleLR(each, [0.1, 0.2], 9)),
        (
            "SGD",
            {"momentum": 0.9, "nesterov": True},
            lambda each: lr_scheduler.CyclicLR(each, 0, 0.1, 2),
        ),
        ("AdamW", {}, lambda each: lr_scheduler.OneCycleLR(each, [0.1, 0.2], 9)),
        ("Adagrad", {}, lambda each: lr_scheduler.LambdaLR(each, lambda step: step % 3)),
    ):
        with Pair(node, kind, groups, lr=0.1, **settings) as pair:
            pair.train([schedule(optimizer) for optimizer in pair.optimizers])


def check_parameters_without_gradients(node):
    """On some workers, on all of them in some steps, and in every step."""
    with Pair(node, "Adam", lr=0.01, weight_decay=0.1) as pair:
        pair.train(sometimes=lambda step, rank: rank < step % 3)
        assert torch.equal(pair.model.never.weight, Net(0).never.weight.double())


def check_freezing_and_adding_a_group(node):
    with Pair(node, "Adam", lambda model: model.hidden.parameters(), lr=0.01) as pair:
        models = pair.model, pair.reference
        for model, optimizer in zip(models, pair.optimizers):
            optimizer.add_param_group({"params": model.conv.parameters(), "lr": 0.1})
            optimizer.add_param_group({"params": all_but(model, model.conv, model.hidden)})
        for trains in False, True, False:
            for model in models:
                model.conv.requires_grad_(trains)
            pair.train()


def check_edits_of_the_parameters_reach_the_servers(node):
    with Pair(node, "SGD", lr=0.1, momentum=0.9) as pair:
        pair.train()
        for model in pair.model, pair.reference:
            model.load_state_dict(Net(7).state_dict())
        pair.train()
        for model in pair.model, pair.reference:
            model.scale.data = torch.tensor(0.5, dtype=torch.float64)
        pair.train()


def check_a_parameter_may_be_frozen_on_some_workers(node):
    weight = nn.Parameter(torch.zeros(1), requires_grad=node.rank == 1)
    optimizer = kvlane.torch.SGD([weight], lr=node.num_workers, node=node)
    if weight.requires_grad:
        weight.sum().backward()
    optimizer.step()
    assert_close(weight.item(), -1.0)
    optimizer.close()


def check_an_async_overflow_skips_one_workers_step(node):
    """The skipped steps count in the staleness, or the others would wait for them."""
    weight = nn.Parameter(torch.zeros(1))
    optimizer = kvlane.torch.SGD([weight], lr=1, node=node, mode="async", staleness=1)
    scaler = torch.amp.GradScaler("cpu", init_scale=64)
    for step in range(STEPS):
        optimizer.zero_grad()
        scaler.scale(weight.sum() * (torch.inf if node.rank == 1 and step < 4 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    node.barrier()
    optimizer.zero_grad()
    optimizer.step()
    assert weight == 4 - STEPS * node.num_workers
    assert scaler.get_scale() == (4 if node.rank == 1 else 64)
    optimizer.close()


def check_a_save_against_a_step_is_refused_on_all(node):
    weight = nn.Parameter(torch.zeros(1))
    weight.grad = torch.ones(1)
    optimizer = kvlane.torch.SGD([weight], lr=1, node=node)
    with raises(kvlane.UsageError, r"out of step: some are in step\(\) and some in a save.*Join"):
        optimizer.step() if node.rank else kvlane.torch.save(node, "uneven")
    optimizer.step()
    assert_close(weight.item(), -1.0)
    optimizer.close()


def check_no_name_of_a_parameter_is_reserved(node):
    first, second = (nn.Parameter(torch.tensor([1.0 + node.rank])) for _ in range(2))
    optimizer = kvlane.torch.SGD([("agreement", first)], node=node)
    optimizer.add_param_group({"params": [("meeting", second)]})
    assert first == second == 1
    optimizer.close()


def check_a_closure(node):
    weight = nn.Parameter(torch.tensor([3.0]))
    optimizer = kvlane.torch.SGD([weight, nn.Parameter(torch.empty(0))], lr=0.25, node=node)

    def closure():
        value = weight.square().sum()
        value.backward()
        return value

    with torch.no_grad():
        assert optimizer.step(closure) == 9
    assert_close(weight, torch.tensor([1.5]))
    optimizer.close()
    with raises(kvlane.UsageError, "is closed"):
        optimizer.step()


def check_async_workers_step_by_themselves(node):
    """They take turns, which no sync optimizer would allow, and which gives one known order."""
    model, reference = Net(node.rank).double(), Net(0).double()
    optimizer = kvlane.torch.Adam(model.parameters(), lr=0.01, node=node, mode="async")
    expected = torch.optim.Adam(reference.parameters(), lr=0.01)
    node.barrier()
    for step in range(STEPS):
        expected.zero_grad()
        loss(reference, step, 0).backward()
        expected.step()
        if step % node.num_workers == node.rank:
            optimizer.zero_grad()
            optimizer.step()  # with no gradients, it only fetches
            loss(model, step, 0).backward()
            optimizer.step()
            assert_same_weights(model, reference, **EXACT)
        node.barrier()
    optimizer.close()


def check_async_steps_all_count_and_staleness_bounds_them(node):
    """The parameters are views of one tensor, and only rank 0 has a gradient for the second."""
    weight, lopsided = map(nn.Parameter, torch.zeros(2).split(1))
    named = [("weight", weight), ("lopsided", lopsided)]
    optimizer = kvlane.torch.SGD(named, lr=1, node=node, mode="async", staleness=2)
    weight.grad = torch.tensor([-1.0])
    lopsided.grad = weight.grad if node.rank == 0 else None
    for steps in range(1, 51):
        optimizer.step()
        assert weight >= steps + (steps - 3) * (node.num_workers - 1)
    node.barrier()
    optimizer.zero_grad()
    optimizer.step()
    assert (weight, lopsided) == (50 * node.num_workers, 50)
    optimizer.close()


def check_refusals(node):
    def refuses(pattern, kind="SGD", parameters=None, **settings):
        with raises(kvlane.UsageError, pattern):
            getattr(kvlane.torch, kind)(parameters or Net().parameters(), node=node, **settings)

    for kind, name in (
        *(("SGD", name) for name in ("dampening", "foreach", "differentiable")),
        *(("Adam", name) for name in ("amsgrad", "capturable", "fused")),
        ("AdamW", "amsgrad"),
        ("Adagrad", "lr_decay"),
    ):
        refuses(f"doesn't support {name}=", kind, **{name: True})
    refuses("dampening", parameters=[{"params": Net().parameters(), "dampening": 0.1}])
    refuses("nesterov needs a momentum", nesterov=True)
    refuses("initial_accumulator is -1", "Adagrad", initial_accumulator_value=-1)
    refuses("only the embeddings.* is dense", "RowwiseAdagrad")
    refuses("learning_rate", "Ftrl", lr=0)
    refuses("support weight_decay", "Ftrl", [{"params": Net().parameters(), "weight_decay": 1}])
    refuses("learning_rate is -1", lr=-1)
    refuses("beta2 is 1", "Adam", betas=(0.9, 1))
    refuses("staleness", staleness=1)
    refuses("mode is 'fast'", mode="fast")
    refuses("on the device meta.*only CPU and CUDA", parameters=Net().to("meta").parameters())
    refuses("complex64", parameters=[torch.zeros(1, dtype=torch.complex64)])
    refuses("differ in number, name, shape", parameters=[torch.zeros(1 + (node.rank == 1))])
    refuses("differ in number", parameters=[torch.zeros(1) for _ in range(1 + node.rank)])
    refuses('was named "optimizer0"', name="optimizer0")

    embedding = nn.Embedding(4, 2, sparse=True)
    optimizer = kvlane.torch.SGD(embedding.parameters(), node=node)
    embedding(torch.tensor([1])).sum().backward()
    with raises(kvlane.UsageError, "is sparse.*kvlane.torch.Embedding"):
        optimizer.step()
    with raises(kvlane.UsageError, "can't be copied, but its state_dict"):
        copy.deepcopy(optimizer)
    optimizer.close()


def check_a_refused_group_or_step_changes_nothing(node):
    with Pair(node, "SGD", lr=0.1, momentum=0.9) as pair:
        optimizer = pair.optimizers[0]
        with raises(kvlane.UsageError, "learning_rate is -1"):
            optimizer.add_param_group({"params": [torch.zeros(1)], "lr": -1})
        assert len(optimizer.param_groups) == 1
        optimizer.param_groups[0]["lr"] = 0.2 + node.rank
        with raises(kvlane.UsageError, "disagree.*learning_rate=0.2"):
            optimizer.step()
        optimizer.param_groups[0]["lr"] = 0.1
        pair.train()


def check_save_and_restore(node):
    """test_jobs.py restores this checkpoint in another job too."""
    folder = Path("adam").absolute()
    model = Net(node.rank).double()
    optimizer = kvlane.torch.Adam(model.named_parameters(), lr=0.05, node=node, name="saved")
    scheduler = lr_scheduler.MultiStepLR(optimizer, [2, 4], 0.5)

    def train(steps):
        for step in steps:
            optimizer.zero_grad()
            loss(model, step, node.rank).backward()
            kvlane.torch.clip_grad_norm_(model.parameters(), 1e9)  # whose keys aren't saved
            optimizer.step()
            scheduler.step()

    with raises(kvlane.NoCheckpointError, folder.name):
        kvlane.torch.restore(node, folder)
    train(range(3))
    with raises(kvlane.UsageError, "could not be restored"):
        kvlane.torch.save(node, folder, model)
    kvlane.torch.save(node, folder, {"rank": node.rank, "scheduler": scheduler.state_dict()})
    train(range(3, STEPS))
    uninterrupted = copy.deepcopy(model)

    extra = kvlane.torch.restore(node, folder)
    assert extra["rank"] == 0
    scheduler.load_state_dict(extra["scheduler"])
    train(range(3, STEPS))
    assert_same_weights(model, uninterrupted, rtol=0, atol=0)
    if node.rank == 0:
        torch.save(model.state_dict(), folder / "expected.pt")
    optimizer.close()
