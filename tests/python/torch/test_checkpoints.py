"""What save, restore and the optimizers' state_dict take and refuse, in a job of one."""

import copy
import runpy
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kvlane
import kvlane.torch

FIXTURES = Path(__file__).with_name("fixtures")
SLOPES = {"a": 1.0, "b": 2.0, "c": 3.0}


@pytest.fixture
def node():
    with kvlane.Node() as node:
        yield node


def layers(names, size=1):
    return nn.ParameterDict([(name, torch.zeros(size)) for name in names])


def step(model, optimizer):
    optimizer.zero_grad()
    sum(SLOPES[name] * each.sum() for name, each in model.items()).backward()
    optimizer.step()


def values(model):
    return {name: each.item() for name, each in model.items()}


def sgd(parameters, node, lr=1.0):
    return kvlane.torch.SGD(parameters, lr=lr, momentum=0.5, node=node)


@pytest.fixture
def saved(tmp_path):
    """After one step, so that the next leaves 2.5 times each slope."""
    with kvlane.Node() as node:
        model = layers("ab")
        step(model, sgd(model.parameters(), node))
        kvlane.torch.save(node, tmp_path)
    return tmp_path


@contextmanager
def refused_without_change(pattern, model, optimizer):
    step(model, optimizer)
    before = [each.clone() for each in model.parameters()], optimizer.state_dict()
    with pytest.raises(kvlane.UsageError, match=pattern):
        yield
    optimizer.zero_grad()
    for part in optimizer._engine.parts:
        assert_close(torch.from_numpy(part.key.pull()), part.parameter)
    assert_close(list(model.parameters()), before[0])
    assert_close(optimizer.state_dict()["state"], before[1]["state"])
    assert optimizer.state_dict()["param_groups"] == before[1]["param_groups"]


@pytest.mark.parametrize(
    "given",
    [
        lambda model: model.parameters(),
        lambda model: model.named_parameters(),
        lambda model: model.named_parameters(prefix="module"),
        lambda model: [{"params": [each]} for each in model.parameters()],
    ],
)
def test_parameters_are_restored_by_name(node, saved, given):
    model = layers("ba")
    optimizer = sgd(given(model), node, lr=9)
    kvlane.torch.restore(node, saved)
    assert values(model) == {"a": -1, "b": -2}
    step(model, optimizer)
    assert values(model) == {"a": -2.5, "b": -5}


def test_groups_get_the_settings_of_their_parameters(tmp_path):
    def grouped(node, names, lr):
        model = layers(names)
        return model, sgd([{"params": [model[n]], "lr": lr(n)} for n in names], node)

    with kvlane.Node() as node:
        state = grouped(node, "ab", SLOPES.get)[1].state_dict()
        kvlane.torch.save(node, tmp_path)
    for restores in True, False:
        with kvlane.Node() as node:
            model, ours = grouped(node, "ba", lambda name: 9)
            kvlane.torch.restore(node, tmp_path) if restores else ours.load_state_dict(state)
            step(model, ours)
            assert values(model) == {"a": -1, "b": -4}


@pytest.mark.parametrize(
    ("kind", "model", "pattern"),
    [
        ("Adam", ["ab"], "is SGD, but this job's is Adam"),
        ("SGD", ["ac"], 'has parameters that this job\'s lacks: "b"'),
        ("SGD", ["abc"], 'lacks "optimizer0/c".*strict=False'),
        ("SGD", ["ab", (1, 1)], r"is \[1\] float32 in the checkpoint, but \[1, 1\]"),
    ],
)
def test_a_checkpoint_that_doesnt_fit_changes_nothing(node, saved, kind, model, pattern):
    model = layers(*model)
    optimizer = getattr(kvlane.torch, kind)(model.parameters(), lr=0.25, node=node)
    with refused_without_change(pattern, model, optimizer):
        kvlane.torch.restore(node, saved)


def test_a_partial_restore_keeps_the_rest(node, saved):
    model = layers("cab")
    optimizer = sgd(model.parameters(), node)
    model["c"].data.fill_(10)
    kvlane.torch.restore(node, saved, strict=False)
    step(model, optimizer)
    assert values(model) == {"a": -2.5, "b": -5, "c": 7}


def test_optimizers_in_another_order_are_refused(tmp_path):
    with kvlane.Node() as node:
        model = layers("ab")
        for name in "ab":
            sgd([("weight", model[name])], node)
        kvlane.torch.save(node, tmp_path, model=model)
    with kvlane.Node() as node:
        for name in "ba":
            sgd([("weight", model[name])], node)
        with pytest.raises(kvlane.UsageError, match=r'was the model.s "a".* but is its "b"'):
            kvlane.torch.restore(node, tmp_path, model=model)


class Agent:
    """Twin modules, twin tensors, and modules that only their shapes tell apart."""

    def __init__(self, node, seed, order):
        torch.manual_seed(seed)
        self.actor, self.critic = nn.Linear(2, 2), nn.Linear(2, 2)
        self.gain, self.shift = torch.randn(3), torch.randn(3)
        self.heads = [nn.Linear(inputs, 4) for inputs in (5, 6)]
        modules = self.actor, self.critic, *self.heads
        self.parameters = [self.gain, self.shift, *(p for m in modules for p in m.parameters())]
        sgd(self.parameters[::order], node)


def test_parameters_of_no_common_module_are_restored_by_their_variables(tmp_path):
    with kvlane.Node() as node:
        saved = Agent(node, seed=0, order=1)
        kvlane.torch.save(node, tmp_path)
    with kvlane.Node() as node:
        restored = Agent(node, seed=1, order=-1)
        kvlane.torch.restore(node, tmp_path)
    assert_close(restored.parameters, saved.parameters, rtol=0, atol=0)


def test_bare_tensors_are_restored_by_shape_or_not_saved(tmp_path):
    with kvlane.Node() as node:
        sgd([torch.ones(1), torch.full((2,), 2.0)], node)
        kvlane.torch.save(node, tmp_path)
        sgd([torch.ones(1), torch.zeros(1)], node)
        with pytest.raises(kvlane.UsageError, match="could be confused in a restore"):
            kvlane.torch.save(node, tmp_path)
    with kvlane.Node() as node:
        tensors = [torch.zeros(2), torch.zeros(1)]
        sgd(tensors, node)
        kvlane.torch.restore(node, tmp_path)
        assert [each.tolist() for each in tensors] == [[2, 2], [1]]


def test_the_model_brings_its_buffers_and_other_parameters(tmp_path):
    def build(node, seed, features=2):
        torch.manual_seed(seed)
        rows = kvlane.torch.Embedding("rows", 2, node=node)
        model = nn.Sequential(rows, nn.Linear(2, 2), nn.BatchNorm1d(features), nn.Linear(2, 1))
        return model, sgd(model[:2].parameters(), node)

    with kvlane.Node() as node:
        model, optimizer = build(node, 0)
        model(torch.arange(4)).square().sum().backward()
        optimizer.step()
        expected = model.state_dict()
        kvlane.torch.save(node, tmp_path / "whole", model=nn.DataParallel(model))
        kvlane.torch.save(node, tmp_path / "part")
    with kvlane.Node() as node:
        model, _ = build(node, 1)
        with pytest.raises(kvlane.UsageError, match=r'lacks "2\.bias"'):
            kvlane.torch.restore(node, tmp_path / "part", model=model)
        kvlane.torch.restore(node, tmp_path / "whole", model=model)
        assert_close(model.state_dict(), expected, rtol=0, atol=0)
    with kvlane.Node() as node:
        model, _ = build(node, 1, features=3)
        with pytest.raises(kvlane.UsageError, match=r'"2\.weight" is \[2\] float32 in the check'):
            kvlane.torch.restore(node, tmp_path / "whole", model=model)
        assert not len(model[0].table.ids())


def test_an_embedding_takes_the_checkpoints_seed_unless_it_is_damaged(tmp_path):
    """Its keys have other names too."""

    def build(node, seed, prefix):
        model = nn.Sequential(kvlane.torch.Embedding("rows", 2, node=node, seed=seed), layers("a"))
        optimizer = sgd(model.named_parameters(prefix), node)
        (seed * (model[0](torch.tensor([seed])) + model[1]["a"])).sum().backward()
        optimizer.step()
        return lambda: (model.state_dict(), optimizer.state_dict()["state"])

    with kvlane.Node() as node:
        expected = build(node, 1, "module")()
        for name in "sound", "damaged":
            kvlane.torch.save(node, tmp_path / name)
    (data,) = tmp_path.glob("damaged/*/server-0.safetensors")
    data.write_bytes(data.read_bytes()[:-1] + b"!")
    with kvlane.Node() as node:
        everything = build(node, 2, "")
        before = copy.deepcopy(everything())
        with pytest.raises(kvlane.CheckpointError, match="server-0"):
            kvlane.torch.restore(node, tmp_path / "damaged")
        assert_close(everything(), before)
        kvlane.torch.restore(node, tmp_path / "sound")
        assert_close(everything(), expected)


@pytest.mark.parametrize("source", ["ours", "torch.optim"])
def test_a_state_dict_loads_by_name(node, source):
    old, new = layers("ab"), layers("ba")
    if source == "ours":
        first = sgd(old.parameters(), node)
    else:
        first = torch.optim.SGD(old.named_parameters(), lr=1, momentum=0.5, foreach=True)
    step(old, first)
    second = sgd(new.parameters(), node, lr=9)
    second.load_state_dict(first.state_dict())
    step(new, second)
    assert values(new) == {"a": -1.5, "b": -3}


@pytest.mark.parametrize(
    ("kind", "settings", "other", "pattern"),
    [
        ("Adam", {}, ["ab"], "is of Adam, but the optimizer .* is SGD"),
        ("RMSprop", {}, ["ab"], "is of another optimizer"),
        ("SGD", {"momentum": 0.5, "dampening": 0.1}, ["ab"], "doesn't support dampening"),
        ("SGD", {}, ["ac"], 'different parameters: "b", "c"'),
        ("SGD", {"momentum": 0.5}, ["ab", 2], r'"momentum_buffer" is \[2\], which doesn\'t fit'),
    ],
)
def test_a_state_dict_that_doesnt_fit_changes_nothing(node, kind, settings, other, pattern):
    model, other = layers("ab"), layers(*other)
    theirs = getattr(torch.optim, kind)(other.named_parameters(), **settings)
    step(other, theirs)
    optimizer = sgd(model.parameters(), node)
    with refused_without_change(pattern, model, optimizer):
        optimizer.load_state_dict(theirs.state_dict())


def test_an_edit_keeps_the_master_copy_of_the_other_elements(node):
    weight = nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    optimizer = kvlane.torch.SGD([weight], lr=2**-13, node=node)
    weight.grad = torch.ones_like(weight)
    for count in range(64):
        weight.data[0] = count
        optimizer.step()
    assert weight.tolist() == [63, 1 - 2**-7]


@pytest.mark.parametrize("fixture", ["format-1", "format-2"])
def test_a_released_format_restores_whole(tmp_path, fixture):
    """Training goes on as if it had never stopped, also after a save in today's format."""
    made = runpy.run_path(FIXTURES / "make.py")
    shutil.copytree(FIXTURES / fixture, tmp_path, dirs_exist_ok=True)
    with kvlane.Node() as node:
        expected = made["Training"](node)
        expected.train(made["SAVED_STEPS"] + 4)
        expected = expected.outputs(), expected.body[3].weight, expected.scale
    for _ in range(2):
        with kvlane.Node() as node:
            training = made["Training"](node, seed=1, lr=9)
            training.body.register_buffer("seen", torch.tensor(0))
            extra = kvlane.torch.restore(node, tmp_path, model=training.body)
            assert extra == {"steps": made["SAVED_STEPS"]}
            assert training.body.seen == (0 if fixture == "format-1" else made["SAVED_STEPS"])
            kvlane.torch.save(node, tmp_path, extra, model=training.body)
            training.train(4)
            assert_close((training.outputs(), training.body[3].weight, training.scale), expected)


def test_format_1_of_another_optimizer_is_refused(node):
    model = layers("ab")
    optimizer = kvlane.torch.AdamW(model.parameters(), node=node)
    with refused_without_change("is Adam, but this job's is AdamW", model, optimizer):
        kvlane.torch.restore(node, FIXTURES / "format-1")


def test_an_incremental_save_leaves_unchanged_rows_in_its_base(node, tmp_path):
    embedding = kvlane.torch.Embedding("rows", 2, node=node)
    optimizer = sgd(embedding.named_parameters(), node)
    ids = torch.arange(500)
    for batch in ids, ids[:3]:
        optimizer.zero_grad()
        embedding(batch).sum().backward()
        optimizer.step()
        kvlane.torch.save(node, tmp_path, incremental=True)
    assert list(tmp_path.glob("checkpoint-000002/base-*"))
    saved = embedding(ids).detach()
    optimizer.step()
    kvlane.torch.restore(node, tmp_path)
    assert_close(embedding(ids), saved, rtol=0, atol=0)


def test_numpys_numbers_are_saved_as_pythons(node, tmp_path):
    model = layers("a")
    optimizer = sgd(model.parameters(), node)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step + 1))
    extra = {"scheduler": scheduler.state_dict(), "best": (np.float32(0.5), np.int64(3))}
    kvlane.torch.save(node, tmp_path, extra)
    assert isinstance(extra["best"][0], np.float32)
    assert kvlane.torch.restore(node, tmp_path) == extra
    assert optimizer.param_groups[0]["lr"] == np.cos(1)
    with pytest.raises(
        kvlane.UsageError, match=r"extra\['runs'\]\[1\], which is of type PosixPath"
    ):
        kvlane.torch.save(node, tmp_path, {"runs": [0, tmp_path]})


def test_a_module_that_resizes_its_buffers_as_it_loads(node, tmp_path):
    saved, model = (torch.ao.quantization.PerChannelMinMaxObserver() for _ in range(2))
    saved(torch.eye(3))
    kvlane.torch.save(node, tmp_path, model=saved)
    kvlane.torch.restore(node, tmp_path, model=model)
    assert model.max_val.tolist() == [1, 1, 1]


def test_a_layer_that_was_frozen_at_the_save_is_restored_too(tmp_path):
    with kvlane.Node() as node:
        model = layers("ab")
        model["b"].data.fill_(7)
        sgd([model["a"]], node)
        kvlane.torch.save(node, tmp_path, model=model)
    with kvlane.Node() as node:
        model = layers("ab")
        with pytest.raises(kvlane.UsageError, match='optimizer "optimizer0", which this job lacks'):
            kvlane.torch.restore(node, tmp_path, model=model)
        optimizer = sgd(model.parameters(), node)
        kvlane.torch.restore(node, tmp_path, model=model, strict=False)
        step(model, optimizer)
        assert values(model) == {"a": -1, "b": 5}


def test_a_loader_of_its_own_that_refuses_a_shape_changes_nothing(node, tmp_path):
    class Particular(nn.BatchNorm1d):
        def load_state_dict(self, *arguments, **keywords):
            return super().load_state_dict(*arguments, **keywords)

    model = layers("a")
    optimizer = sgd(model.parameters(), node)
    kvlane.torch.save(node, tmp_path, model=Particular(2))
    with refused_without_change("in the checkpoint, but", model, optimizer):
        kvlane.torch.restore(node, tmp_path, model=Particular(3))


def test_an_embedding_is_restored_without_its_optimizer(node, tmp_path):
    embedding = kvlane.torch.Embedding("rec/items", 1, node=node, init_range=0)
    optimizer = kvlane.torch.SGD(embedding.parameters(), lr=1, node=node, name="rec")
    kvlane.torch.save(node, tmp_path)
    embedding(torch.tensor(0)).sum().backward()
    optimizer.step()
    optimizer.close()
    kvlane.torch.restore(node, tmp_path)
    assert embedding(torch.tensor(0)) == 0
