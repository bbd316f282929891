"""An embedding's gradient, state and copies, against nn.Embedding, in a job of one."""

import copy
import io
import pickle
from collections import OrderedDict
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

import kvlane
import kvlane.torch
from kvlane.torch import _gradient

EVERY_ID = torch.arange(8)
WIDE_IDS = torch.tensor([0, 1, 5, -1, 2**62, -(2**63)])


@pytest.fixture
def node():
    with kvlane.Node() as node:
        yield node


def loss(embedding, *ids):
    return (embedding(torch.tensor(ids)) - 1).square().sum()


def trained(node, name="items", **options):
    embedding = kvlane.torch.Embedding(name, 3, node=node, **options)
    optimizer = kvlane.torch.Adam(embedding.parameters(), lr=0.1, node=node)
    loss(embedding, 1, -1, 2**62).backward()
    optimizer.step()
    optimizer.zero_grad()
    return embedding, optimizer


def assign(name, value):
    def edit(_embedding, _optimizer, parameter):
        setattr(parameter.grad if name == "data" else parameter, name, value(parameter))

    return edit


def grad_and_more(embedding, _optimizer, parameter):
    (gradient,) = torch.autograd.grad(loss(embedding, 4, 6), parameter)
    parameter.grad = parameter.grad + 0.5 * gradient


def penalized(first):
    """The penalty gives the parameter an ordinary gradient, which autograd adds to the rows'."""

    def edit(embedding, _optimizer, parameter):
        terms = [lambda: loss(embedding, 4), lambda: 0 * parameter.pow(2).sum()]
        sum(term() for term in terms[:: 1 if first else -1]).backward()

    return edit


def with_anomalies(embedding, _optimizer, _parameter):
    with torch.autograd.set_detect_anomaly(True):
        loss(embedding, 4).backward()


def with_hook(embedding, _optimizer, parameter):
    parameter.register_hook(lambda gradient: gradient * 3)


# Each runs between two backward passes, with the embedding, its optimizer and its parameter.
LIKE_SPARSE = {
    "nothing": lambda e, o, p: None,
    "module's zero_grad": lambda e, o, p: e.zero_grad(),
    "module's zeros": lambda e, o, p: e.zero_grad(set_to_none=False),
    "optimizer's zero_grad": lambda e, o, p: o.zero_grad(),
    "optimizer's zeros": lambda e, o, p: o.zero_grad(set_to_none=False),
    "None": assign("grad", lambda p: None),
    "zeros_like gradient": assign("grad", lambda p: torch.zeros_like(p.grad)),
    "zero_": lambda e, o, p: p.grad.zero_(),
    "foreach zero": lambda e, o, p: torch._foreach_zero_([p.grad]),
    "mul_": lambda e, o, p: p.grad.mul_(0.25),
    "data.div_": lambda e, o, p: p.grad.data.div_(torch.tensor(4.0)),
    "foreach mul": lambda e, o, p: torch._foreach_mul_([p.grad], 0.25),
    "values": lambda e, o, p: p.grad._values().neg_(),
    "divided": assign("grad", lambda p: p.grad / 8),
    "data divided": assign("data", lambda p: p.grad.data / 8),
    "clone": assign("grad", lambda p: p.grad.clone() - 0.5 * p.grad.detach()),
    "autograd.grad": lambda e, o, p: torch.autograd.grad(loss(e, 4, 6), p),
    "autograd.grad added": grad_and_more,
    "backward of other inputs": lambda e, o, p: (
        loss(e, 4) * (other := torch.ones((), requires_grad=True))
    ).backward(inputs=[other]),
    "two lookups": lambda e, o, p: (loss(e, 1, 4) * loss(e, 4, 6)).mul(0.01).backward(),
    "many lookups": lambda e, o, p: sum(
        loss(e, *range(n % 7, 8, 1 + n)) for n in range(20)
    ).backward(),
    "hook": with_hook,
}
# PyTorch refuses these for a sparse gradient, or ignores them.
LIKE_DENSE = {
    "data.zero_": lambda e, o, p: p.grad.data.zero_(),
    "zeros_like parameter": assign("grad", torch.zeros_like),
    "penalty after": penalized(first=True),
    "penalty before": penalized(first=False),
    "anomaly detection": with_anomalies,
    "norm": lambda e, o, p: nn.utils.clip_grad_norm_(e.parameters(), 0.5),
    "largest": lambda e, o, p: nn.utils.clip_grad_norm_(p, 0.5, torch.inf, foreach=True),
    "value": lambda e, o, p: nn.utils.clip_grad_value_(e.parameters(), 0.5),
    "value foreach": lambda e, o, p: nn.utils.clip_grad_value_(p, 0.5, foreach=True),
    "own norm": lambda e, o, p: p.grad.div_(torch.cat([p.grad.view(-1)]).norm() + p.grad.norm()),
    "finite": lambda e, o, p: p.grad.mul_(2 if p.grad.isfinite().all() else 0),
    "squares": lambda e, o, p: p.grad.div_(p.grad.pow(2).sum().sqrt()),
}


@pytest.mark.parametrize("name", [*LIKE_SPARSE, *LIKE_DENSE])
def test_the_gradient_is_where_pytorch_looks(node, name):
    sparse = name in LIKE_SPARSE
    ours = kvlane.torch.Embedding("items", 3, node=node)
    theirs = nn.Embedding.from_pretrained(ours(EVERY_ID).detach(), freeze=False, sparse=sparse)
    optimizers = (
        kvlane.torch.SGD(ours.parameters(), lr=0.1, node=node),
        torch.optim.SGD(theirs.parameters(), lr=0.1),
    )
    for embedding, optimizer in zip((ours, theirs), optimizers):
        loss(embedding, 1, 3, 1).backward()
        (LIKE_SPARSE | LIKE_DENSE)[name](embedding, optimizer, *embedding.parameters())
        loss(embedding, 0, 3).backward()
        optimizer.step()
        optimizer.step()  # A step leaves the gradient.
    assert_close(ours(EVERY_ID), theirs.weight)


def test_a_backward_through_many_lookups_copies_each_row_a_few_times(node, monkeypatch):
    merged = []
    add_up = _gradient.add_up
    monkeypatch.setattr(_gradient, "add_up", lambda runs: merged.extend(runs) or add_up(runs))
    embedding, _ = trained(node)
    sum(loss(embedding, each) for each in range(256)).backward()
    assert embedding.anchor.grad.indices().tolist() == [list(range(256))]
    assert 256 <= sum(len(ids) for ids, _ in merged) <= 256 * 16


def test_async_steps_with_autocast_and_clipping(node):
    ours = nn.Sequential(kvlane.torch.Embedding("e", 3, node=node, mode="async"), nn.Linear(3, 1))
    rows = nn.Embedding.from_pretrained(ours[0](EVERY_ID).detach(), freeze=False)
    theirs = nn.Sequential(rows, copy.deepcopy(ours[1]))
    for model, optimizer in (
        (ours, kvlane.torch.SGD(ours.parameters(), lr=1, node=node, mode="async")),
        (theirs, torch.optim.SGD(theirs.parameters(), lr=1)),
    ):
        with torch.autocast("cpu"):
            error = loss(model, 1, 3, 1)
        error.backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 1e-3) > 1e-3
        optimizer.step()
    assert_close(ours(EVERY_ID), theirs(EVERY_ID))


def test_cleared_rows_dont_coast(node):
    embedding, optimizer = trained(node)
    loss(embedding, 1).backward()
    embedding.zero_grad(set_to_none=False)
    before = embedding(torch.tensor([1]))
    loss(embedding, 2).backward()
    assert embedding.anchor.grad.coalesce().indices().tolist() == [[2]]
    optimizer.step()
    assert torch.equal(embedding(torch.tensor([1])), before)


def test_a_gradient_of_no_rows_is_finite(node):
    embedding, _ = trained(node, padding_idx=0)
    loss(embedding, 0).backward()
    gradient = embedding.anchor.grad
    assert gradient.isfinite().all() and not gradient.isnan().any() and gradient.abs().max() == 0


def test_settings_from_numpy_can_be_saved(node, tmp_path):
    numbers = {"seed": 3, "padding_idx": 0, "expire_after": 9, "admit_after": 1}
    settings = {name: np.int64(value) for name, value in numbers.items()}
    embedding = kvlane.torch.Embedding("items", np.int64(3), node=node, **settings)
    kvlane.torch.save(node, tmp_path, model=embedding)
    kvlane.torch.restore(node, tmp_path, model=embedding)
    assert embedding.state_dict()["seed"] == 3


def test_what_a_gradient_cant_do_raises(node):
    embedding, _ = trained(node)
    loss(embedding, 1).backward()
    with pytest.raises(kvlane.UsageError, match=r"sparse, and doesn't support aten\.mean"):
        embedding.anchor.grad.mean()
    with pytest.raises(kvlane.UsageError, match="can't change the rows"):
        embedding.anchor.grad.add_(embedding.anchor.data, alpha=0.1)
    (gradient,) = torch.autograd.grad(loss(embedding, 1), embedding.anchor, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.norm().backward()


def test_two_modules_on_one_table_are_tied(node):
    towers = nn.ModuleList(
        kvlane.torch.Embedding("items", 1, node=node, init_range=0) for _ in range(2)
    )
    optimizer = kvlane.torch.Adam(towers.parameters(), lr=0.1, node=node)
    sum(tower(torch.tensor([1])).sum() for tower in towers).backward()
    optimizer.step()
    assert_close(towers[1](torch.tensor([1])).item(), -0.1)
    copied = copy.deepcopy(towers)
    assert copied[0].anchor is copied[1].anchor is not towers[0].anchor
    with pytest.raises(kvlane.UsageError, match="items"):
        kvlane.torch.Embedding("items", 2, node=node, init_range=0)


@pytest.mark.parametrize("closes", [True, False])
def test_a_new_optimizer_starts_with_no_state(node, closes, tmp_path):
    embedding, optimizer = trained(node)
    if closes:
        optimizer.close()
    optimizer = kvlane.torch.Adam(embedding.parameters(), lr=0.1, node=node)
    before = embedding(torch.tensor([1]))
    (1000 * embedding(torch.tensor([1]))).sum().backward()
    optimizer.step()
    kvlane.torch.save(node, tmp_path)
    optimizer.step()
    kvlane.torch.restore(node, tmp_path)
    assert_close(embedding(torch.tensor([1])), before - 0.1)


@pytest.mark.parametrize(
    "edit",
    [
        lambda p: p.data.mul_(0.5),
        lambda p: p.detach().zero_(),
        nn.init.normal_,
        lambda p: p.data.copy_(p.data * 0.5),
        lambda p: setattr(p, "data", p.data.clone()),
        lambda p: torch._foreach_mul_([p.data], 0.5),
    ],
)
def test_an_edit_of_the_parameter_raises(node, edit):
    with pytest.raises(kvlane.UsageError, match="can't change the rows"):
        edit(kvlane.torch.Embedding("items", 3, node=node).anchor)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["items", "another seed"])
def test_state_dicts_resume_training(dtype, name):
    def train(embedding, optimizer):
        for _ in range(5):
            loss(embedding, 1, 5, -1).backward()
            optimizer.step()
            optimizer.zero_grad()
        return embedding(WIDE_IDS)

    file = io.BytesIO()
    with kvlane.Node() as node:
        first = trained(node, dtype=dtype)
        torch.save([each.state_dict() for each in first], file)
        expected = train(*first)
    file.seek(0)
    with kvlane.Node() as node:
        second = trained(node, name, dtype=dtype)
        train(*second)  # which writes a row that the saved one lacks
        for each, state in zip(second, torch.load(file)):
            each.load_state_dict(state)
        assert_close(train(*second), expected, rtol=0, atol=0)


def test_the_state_dicts_of_distributed_checkpoint(node):
    embedding, optimizer = trained(node)
    of_model, of_optimizer = get_state_dict(embedding, optimizer)
    results = []
    for _ in range(2):
        loss(embedding, 1, 5).backward()
        optimizer.step()
        optimizer.zero_grad()
        results.append(embedding(WIDE_IDS))
        set_state_dict(
            embedding, optimizer, model_state_dict=of_model, optim_state_dict=of_optimizer
        )
    assert_close(*results, rtol=0, atol=0)


def test_it_takes_over_from_nn_embedding(node):
    theirs = nn.Embedding(8, 3, sparse=True)
    ours = kvlane.torch.Embedding("items", 3, node=node)
    optimizers = (
        torch.optim.Adagrad(theirs.named_parameters(), lr=0.5),
        kvlane.torch.Adagrad(ours.parameters(), node=node),
    )
    loss(theirs, 1, 2).backward()
    optimizers[0].step()
    ours.load_state_dict(theirs.state_dict())
    optimizers[1].load_state_dict(optimizers[0].state_dict())
    for embedding, optimizer in zip((theirs, ours), optimizers):
        optimizer.zero_grad()
        loss(embedding, 2, 3).backward()
        optimizer.step()
    assert_close(ours(EVERY_ID), theirs.weight)


def test_a_state_dict_that_doesnt_fit(node):
    embedding, _ = trained(node)
    before = embedding(WIDE_IDS)
    with pytest.raises(RuntimeError, match="size mismatch for rows"):
        embedding.load_state_dict(kvlane.torch.Embedding("wide", 4, node=node).state_dict())
    with pytest.raises(RuntimeError, match=r'Missing key.*"ids", "rows"'):
        embedding.load_state_dict({"anchor": torch.empty(0)})
    of_release_0_1 = OrderedDict(anchor=torch.empty(0))
    of_release_0_1._metadata = {"": {"version": 1}}
    embedding.load_state_dict(of_release_0_1)
    assert torch.equal(embedding(WIDE_IDS), before)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_copies_keep_their_rows_and_need_no_node(dtype):
    with kvlane.Node() as node:
        embedding, optimizer = trained(node, dtype=dtype, seed=2**64 - 1)
        model = nn.Sequential(embedding).float()
        expected = model(WIDE_IDS)
        copies = [copy.deepcopy(model), AveragedModel(model), pickle.loads(pickle.dumps(model))]
        loss(model, 0, 1).backward()
        optimizer.step()
        copies.append(copy.deepcopy(model))
        assert not torch.equal(model(WIDE_IDS), expected)
    copies[-1].load_state_dict(copies[0].state_dict())
    for each in copies:
        assert_close(each(WIDE_IDS), expected, rtol=0, atol=0)


def by_hand(update):
    def average(averaged, model):
        with torch.no_grad():
            update(*averaged.parameters(), *model.parameters())

    return average


def by_state_dict(averaged, model):
    for mine, other in zip(averaged.module.state_dict().values(), model.state_dict().values()):
        if mine.dim() == 2:
            mine.lerp_(other, 0.3)


def exponential(averaged, model):
    averaged.multi_avg_fn = get_ema_multi_avg_fn(0.7)
    averaged.update_parameters(model)


@pytest.mark.parametrize(
    "average",
    [
        AveragedModel.update_parameters,
        exponential,
        by_state_dict,
        by_hand(lambda mine, other: mine.mul_(0.7).add_(other, alpha=0.3)),
        by_hand(lambda mine, other: mine.data.lerp_(other.data, weight=0.3)),
        by_hand(lambda mine, other: mine.sub_(0.3 * (mine - other))),
        by_hand(lambda mine, other: setattr(mine, "data", 0.7 * mine.data + other.data / 5)),
    ],
)
def test_a_copy_can_be_an_average(node, average):
    ours, our_optimizer = trained(node)
    theirs = nn.Embedding.from_pretrained(ours(EVERY_ID).detach(), freeze=False)
    our_optimizer.close()
    results = []
    for model, kind in (ours, partial(kvlane.torch.SGD, node=node)), (theirs, torch.optim.SGD):
        optimizer, averaged = kind(model.parameters(), lr=0.1), AveragedModel(model)
        for step in range(3):
            loss(model, 1, 1 if average is by_state_dict else step).backward()
            optimizer.step()
            average(averaged, model)
        results.append(averaged(EVERY_ID))
    assert_close(*results)


def test_a_copy_trains_by_itself(node):
    embedding, _ = trained(node)
    before = embedding(WIDE_IDS)
    copied = copy.deepcopy(embedding)
    optimizer = kvlane.torch.SGD(copied.parameters(), lr=1, node=node)
    copied(WIDE_IDS).sum().backward()
    optimizer.step()
    assert_close(copied(WIDE_IDS), before - 1)
    assert torch.equal(embedding(WIDE_IDS), before)
    embedding.anchor.data.copy_(copied.anchor.data)
    assert_close(embedding(WIDE_IDS), before - 1)


@pytest.mark.parametrize("kind", [kvlane.torch.SGD, kvlane.torch.Adagrad])
def test_a_table_that_is_restored_alone_keeps_its_optimizers_settings(node, kind, tmp_path):
    embedding = kvlane.torch.Embedding("items", 1, node=node, init_range=0)
    earlier = kind(embedding.parameters(), lr=1, node=node)
    embedding(EVERY_ID).sum().backward()
    earlier.step()
    kvlane.torch.save(node, tmp_path)
    earlier.close()
    optimizer = kvlane.torch.SGD(embedding.parameters(), lr=0.25, node=node)
    optimizer.step()
    kvlane.torch.prefetch({embedding: EVERY_ID}, stale=True)
    node.restore(tmp_path, key=embedding.table)
    assert embedding(EVERY_ID).eq(-1).all()
    optimizer.step()
    assert embedding(EVERY_ID).eq(-1.25).all()
    kvlane.torch.restore(node, tmp_path, strict=False)
    optimizer.step()
    assert embedding(EVERY_ID).eq(-1.25).all()


def test_loaded_state_brings_no_deleted_row_back(node):
    embedding, optimizer = trained(node, expire_after=50)
    optimizer.load_state_dict(optimizer.state_dict())
    embedding.table.delete([1, 2**62])
    loss(embedding, -1).backward()
    optimizer.step()
    assert embedding.table.count() == 1


def test_a_kept_table_outlasts_the_load_of_another_seed(node):
    source, embedding = trained(node)[0], kvlane.torch.Embedding("other", 3, node=node)
    table = embedding.table
    embedding.load_state_dict(source.state_dict())
    assert table.count() == 3


def test_the_ids_have_pytorchs_keyword(node):
    embedding = kvlane.torch.Embedding("items", 3, node=node)
    assert embedding(input=EVERY_ID).equal(embedding(EVERY_ID))
