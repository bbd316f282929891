"""Bags, padding and prefetches, against nn.EmbeddingBag and nn.Embedding, in a job of one."""

import copy
import itertools
import pickle

import pytest
import torch
from checks import EXACT
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import kvlane
import kvlane.torch
from kvlane.torch import prefetch
from kvlane.torch._lookup import Lookup

EVERY_ID = torch.arange(8)
IDS = torch.tensor([5, 2, 2, 7, 0, 2, 5, 2, 2])
BOUNDS = torch.tensor([0, 0, 1, 3, 3, 7, 9, 9])  # Three bags are empty, and two have only 2s.


@pytest.fixture
def node():
    with kvlane.Node() as node:
        yield node


def rows_of(module):
    return torch.from_numpy(module.table.pull(EVERY_ID))


def train_both(node, ours, theirs, forward, weights=None):
    """Compares the outputs, the weights' gradients and the rows, in two steps."""
    optimizers = (
        kvlane.torch.SGD(ours.parameters(), lr=0.1, node=node),
        torch.optim.SGD(theirs.parameters(), lr=0.1),
    )
    for _ in range(2):
        results = []
        for module, optimizer in zip((ours, theirs), optimizers):
            own = None if weights is None else weights.clone().requires_grad_()
            output = forward(module, own)
            optimizer.zero_grad()
            (output - torch.arange(output.numel()).view(output.shape)).square().sum().backward()
            optimizer.step()
            results.append((output, None if own is None else own.grad))
        assert_close(*results, **EXACT)
    assert_close(rows_of(ours), theirs.weight, **EXACT)


@pytest.mark.parametrize("padding", [None, 2])
@pytest.mark.parametrize("form", ["2-D", "offsets", "last offset", "int32"])
@pytest.mark.parametrize("mode", ["sum", "weighted", "mean", "max"])
def test_bags_train_as_pytorchs(node, mode, form, padding):
    options = {"mode": mode.replace("weighted", "sum"), "padding_idx": padding}
    options["include_last_offset"] = form == "last offset"
    ours = kvlane.torch.EmbeddingBag("bags", 3, node=node, dtype=torch.float64, **options)
    theirs = nn.EmbeddingBag.from_pretrained(rows_of(ours), freeze=False, **options)
    ids, offsets = {
        "2-D": (IDS.view(3, 3).T, None),
        "offsets": (IDS, BOUNDS[:-1]),
        "last offset": (IDS, BOUNDS),
        "int32": (IDS.int(), BOUNDS[:-1].int()),
    }[form]
    weights = torch.linspace(-1, 2, 9).double().view(ids.shape) if mode == "weighted" else None
    train_both(node, ours, theirs, lambda module, own: module(ids, offsets, own), weights)


@pytest.mark.parametrize("width", [1, 4, 87])
@pytest.mark.parametrize("mode", ["sum", "weighted", "mean"])
def test_the_gradient_of_float32_bags(node, mode, width):
    """It has a kernel of its own. Small integers make every sum exact."""
    pooling = mode.replace("weighted", "sum")
    ours = kvlane.torch.EmbeddingBag("bags", width, node=node, mode=pooling)
    theirs = nn.EmbeddingBag(500, width, mode=pooling)
    modules = ours, copy.deepcopy(ours)
    kvlane.torch.SGD(ours.parameters(), node=node)
    for seed in range(3):  # The gradients add up, while their memory is reused.
        generator = torch.Generator().manual_seed(seed)
        ids = torch.randint(500, (128, 8), generator=generator)
        weights = torch.randint(-3, 4, ids.shape, generator=generator).float()
        gradient = torch.randint(-3, 4, (width, 128), generator=generator).float().T
        for module in *modules, theirs:
            module(ids, None, weights if mode == "weighted" else None).backward(gradient)
    for module in modules:
        found = module.anchor.grad
        dense = torch.zeros(500, width).index_copy_(0, found.indices()[0], found.values())
        assert torch.equal(dense, theirs.weight.grad)


def test_a_gradient_can_be_read_first_in_inference_mode_and_after_the_node_has_closed():
    with kvlane.Node() as node:
        bag = kvlane.torch.EmbeddingBag("bags", 64, node=node, mode="sum")
        kvlane.torch.SGD(bag.parameters(), node=node)
        bag(torch.arange(2000).view(200, 10)).sum().backward()
        bag.anchor.rows.buffers._free.clear()
    with torch.inference_mode():
        assert bag.anchor.grad.sum() == 2000 * 64
    assert bag.anchor.grad.values().mul_(2).sum() == 2 * 2000 * 64


@pytest.mark.parametrize("most_id", [3, 2000, 2**62])
@pytest.mark.parametrize("width", [3, 64])
def test_a_step_has_the_same_bits_whether_or_not_its_gradient_was_read(node, width, most_id):
    generator = torch.Generator().manual_seed(width)
    ids = torch.randint(most_id, (300, 7), generator=generator)
    gradient = torch.randn(300, width, generator=generator)
    results = []
    for name in "unread", "read", "doubled":
        bag = kvlane.torch.EmbeddingBag(name, width, node=node, mode="sum", init_range=0)
        optimizer = kvlane.torch.SGD(bag.parameters(), lr=1, node=node)
        given = gradient.clone()
        bag(ids).backward(given)
        given.zero_()
        if name != "unread":
            bag.anchor.grad.values().mul_(1 + (name == "doubled"))
        optimizer.step()
        results.append(bag.state_dict()["rows"])
    distinct, places = ids.view(-1).unique(return_inverse=True)
    sums = torch.zeros(len(distinct), width).index_add_(0, places, gradient.repeat_interleave(7, 0))
    assert_close(results[0], -sums, atol=1e-3, rtol=1e-4)
    assert torch.equal(results[0], results[1])
    assert torch.equal(2 * results[0], results[2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_a_long_bag_is_summed_in_float32(node, mode, dtype):
    bag = kvlane.torch.EmbeddingBag("bags", 3, node=node, mode=mode, dtype=dtype)
    optimizer = kvlane.torch.SGD(bag.parameters(), node=node)
    bag.load_state_dict({"weight": torch.full((1, 3), 64.0 if mode == "mean" else 1.0)})
    output = bag(torch.zeros((1, 4096), dtype=torch.int64))
    output.sum().backward()
    assert output.dtype == dtype
    assert output.tolist() == [[64 if mode == "mean" else 4096] * 3]
    assert bag.anchor.grad.values().tolist() == [[1 if mode == "mean" else 4096] * 3]
    optimizer.close()


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_with_nothing_in_them(node, mode):
    bag = kvlane.torch.EmbeddingBag("bags", 3, node=node, mode=mode, padding_idx=-1)
    optimizer = kvlane.torch.SGD(bag.parameters(), node=node)
    for bags, ids, offsets in (
        (0, IDS[:0], IDS[:0]),
        (0, IDS[:0].view(0, 4), None),
        (2, IDS[:0], BOUNDS[:2]),
        (2, IDS[:0].view(2, 0), None),
        (2, torch.full((2, 4), -1), None),
    ):
        weights = torch.ones(ids.shape, requires_grad=True) if mode == "sum" else None
        output = bag(ids, offsets, weights)
        assert torch.equal(output, torch.zeros(bags, 3))
        output.sum().backward()
        optimizer.step()
    assert not len(bag.state_dict()["ids"])


def test_the_weights_of_a_frozen_bag_learn(node):
    bag = kvlane.torch.EmbeddingBag("bags", 3, node=node, mode="sum").requires_grad_(False)
    weights = torch.ones((1, 8), requires_grad=True)
    bag(EVERY_ID[None], per_sample_weights=weights).sum().backward()
    assert_close(weights.grad[0], rows_of(bag).sum(1))


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ((IDS,), "1-D ids without offsets"),
        ((IDS.view(3, 3), BOUNDS), "2-D ids with offsets"),
        ((IDS.view(1, 3, 3),), "3-D ids"),
        ((IDS.float(), BOUNDS), "ids .* must be int32 or int64"),
        ((IDS.tolist(), BOUNDS), "must be a tensor, but are of type list"),
        ((IDS, BOUNDS.float()), "offsets .* must be int32 or int64"),
        ((IDS, BOUNDS[None]), "must be 1-D"),
        ((IDS, BOUNDS[:0]), "start at 0"),
        ((IDS, BOUNDS[2:]), "start at 0"),
        ((IDS, torch.tensor([0, 4, 3])), "never fall"),
        ((IDS, torch.tensor([0, 10])), "not exceed the number of ids, which is 9"),
        ((IDS, BOUNDS, torch.ones(8)), r"is \[8\] of torch.float32, but needs"),
        ((IDS, BOUNDS, torch.ones(9).double()), "of torch.float64, but needs"),
    ],
)
def test_bad_bags_are_refused(node, arguments, problem):
    with pytest.raises(kvlane.UsageError, match=problem):
        kvlane.torch.EmbeddingBag("bags", 3, node=node, mode="sum")(*arguments)


@pytest.mark.parametrize("prefetches", [False, True])
def test_the_callers_tensors_can_still_be_resized(node, prefetches):
    bag = kvlane.torch.EmbeddingBag("items", 2, node=node, mode="sum", include_last_offset=True)
    optimizer = kvlane.torch.SGD(bag.parameters(), lr=1, node=node)
    given = IDS.clone(), BOUNDS.clone(), torch.ones(len(IDS)), torch.ones(len(BOUNDS) - 1, 2)
    prefetch({bag: given[0]} if prefetches else {})
    bag(*given[:3]).backward(given[3])
    optimizer.step()
    assert all(each.untyped_storage().resizable() for each in given)


def test_unsigned_ids_name_the_same_rows(node):
    bag = kvlane.torch.EmbeddingBag("bags", 3, node=node)
    unsigned = torch.tensor([[1, 2**64 - 5]], dtype=torch.uint64)
    assert_close(bag(unsigned), bag(torch.tensor([[1, -5]])), **EXACT)


def test_habits_from_pytorch_get_a_remedy(node):
    with pytest.raises(kvlane.UsageError, match="its table's name, not 1000"):
        kvlane.torch.EmbeddingBag(1000, 3, node=node)
    with pytest.raises(AttributeError, match="init_range chooses how they start"):
        nn.init.zeros_(kvlane.torch.Embedding("bags", 3, node=node).weight)


def test_bad_settings_are_refused(node):
    with pytest.raises(kvlane.UsageError, match="table_mode is sync or async"):
        kvlane.torch.EmbeddingBag("bags", 3, node=node, mode="async")
    with pytest.raises(kvlane.UsageError, match="fit in int64"):
        kvlane.torch.Embedding("bags", 3, node=node, padding_idx=2**63)
    bag = kvlane.torch.EmbeddingBag("bags", 3, node=node, include_last_offset=True)
    with pytest.raises(kvlane.UsageError, match="end at the number of ids"):
        bag(IDS, BOUNDS[:-2])
    with pytest.raises(kvlane.UsageError, match='needs mode="sum"'):
        bag(IDS, BOUNDS, torch.ones(9))
    with pytest.raises(kvlane.UsageError, match=r"not a torch\.nn"):
        prefetch({bag: IDS, nn.Embedding(8, 3): IDS})


def test_a_bag_loads_copies_and_shares_its_table(node):
    theirs = nn.EmbeddingBag(8, 3, padding_idx=2)
    bag = kvlane.torch.EmbeddingBag("bags", 3, node=node, padding_idx=2)
    bag.load_state_dict(theirs.state_dict())
    for each in bag, copy.deepcopy(bag), pickle.loads(pickle.dumps(bag)):
        prefetch({each: IDS})
        assert_close(each(IDS, BOUNDS), theirs(IDS, BOUNDS))
    single = kvlane.torch.Embedding("bags", 3, node=node)
    assert single.anchor is bag.anchor
    prefetch({bag: IDS})  # without the 2s, so of no use to the other module
    assert_close(single(IDS), theirs.weight[IDS])


@pytest.mark.parametrize("target", ["itself", "another seed", "a copy"])
def test_rows_come_and_go_after_a_load(node, target):
    def make(name):
        options = {"expire_after": 3, "admit_after": 2, "mode": "sum"}
        bag = kvlane.torch.EmbeddingBag(name, 3, node=node, **options)
        return bag, kvlane.torch.RowwiseAdagrad(bag.parameters(), lr=0.5, node=node)

    def train(bag, optimizer, *steps):
        for ids in steps:
            optimizer.zero_grad()
            bag(torch.tensor([ids])).tanh().sum().backward()
            optimizer.step()
        return bag.state_dict()["ids"].tolist()

    pair = make("bags")
    assert train(*pair, [0], [0], [1], [1], [1, 2], [2]) == [1, 2]
    saved = copy.deepcopy([each.state_dict() for each in pair])
    later = [1, 5], [1, 4], [1, 4], [1], [1]
    assert train(*pair, *later) == [1, 4]
    expected = rows_of(pair[0])

    if target == "another seed":
        pair = make("other")
    elif target == "a copy":
        bag = pickle.loads(pickle.dumps(pair[0]))
        pair = bag, kvlane.torch.RowwiseAdagrad(bag.parameters(), node=node)
    assert 5 in train(*pair, [5], [5])  # After the load it must wait for admission again.
    for each, state in zip(pair, saved):
        each.load_state_dict(state)
    assert train(*pair) == [1, 2]
    assert train(*pair, *later) == [1, 4]
    assert torch.equal(rows_of(pair[0]), expected)


def test_pulled_rows_stay_until_their_backward(node):
    """Their memory is reused, and the weights' gradient needs them."""
    bag = kvlane.torch.EmbeddingBag("bags", 64, node=node, mode="sum").requires_grad_(False)
    ids = torch.arange(8 * 512).view(8, 1, 512)
    weights = torch.ones(ids.shape, requires_grad=True)
    for _ in range(2):
        sum(bag(each, None, own).sum() for each, own in zip(ids, weights)).backward()
    assert_close(weights.grad, 2 * torch.from_numpy(bag.table.pull(ids)).sum(-1))


def test_an_embeddings_padding(node):
    theirs = nn.Embedding(8, 3, padding_idx=2, dtype=torch.float64)
    ours = kvlane.torch.Embedding("items", 3, node=node, padding_idx=2, dtype=torch.float64)
    assert not ours(torch.tensor(2)).any()
    with pytest.raises(RuntimeError, match="isn't zero in the row of padding_idx=2"):
        ours.load_state_dict({"weight": torch.ones(8, 3)})
    ours.load_state_dict(theirs.state_dict())
    train_both(node, ours, theirs, lambda module, _: module(IDS.view(3, 3).T))


@pytest.mark.parametrize("seed", range(4))
def test_ids_are_sorted_out_as_by_pytorch(seed):
    generator = torch.Generator().manual_seed(seed)
    for count, bits, shift in itertools.product((0, 1, 2, 3000), (1, 11, 12, 40, 63), (0, 5, 63)):
        ids = torch.randint(
            -(2 ** (bits - 1)) * (seed % 2), 2**bits - 1, (count,), generator=generator
        )
        ids = torch.cat([ids, ids[::3]]) << shift
        lookup = Lookup(ids, None)
        distinct, places, counts = ids.unique(return_inverse=True, return_counts=True)
        assert torch.equal(lookup.distinct, distinct)
        assert torch.equal(lookup.places, places)
        assert torch.equal(lookup.order, ids.argsort(stable=True))
        assert lookup.starts.tolist() == [0, *counts.cumsum(0).tolist()]


class Counters:
    """Two embeddings in which a row's value is the number of steps taken, and their exchanges."""

    def __init__(self, node, monkeypatch):
        self.modules = [kvlane.torch.Embedding(n, 1, node=node, init_range=0) for n in "ab"]
        self.optimizer = kvlane.torch.SGD([m.anchor for m in self.modules], lr=1, node=node)
        self.exchanges = []
        submit, pull = node.submit, kvlane.Table.pull

        def noted_submit(ops):
            ops = list(ops)
            self.exchanges.append(" ".join(f"{op.kind} {op.key.name}" for op in ops))
            return submit(ops)

        def noted_pull(table, *arguments):
            self.exchanges.append(f"pull {table.name}")
            return pull(table, *arguments)

        monkeypatch.setattr(node, "submit", noted_submit)
        monkeypatch.setattr(kvlane.Table, "pull", noted_pull)

    def prefetch(self, ids, **options):
        prefetch(dict.fromkeys(self.modules, ids), **options)

    def read(self, ids):
        return [int(each(ids)[0]) for each in self.modules]

    def step(self, ids=EVERY_ID):
        self.optimizer.zero_grad()
        sum(-each(ids).sum() for each in self.modules).backward()
        self.optimizer.step()


@pytest.fixture
def counters(node, monkeypatch):
    return Counters(node, monkeypatch)


@pytest.mark.parametrize("stale", [False, True])
def test_a_loop_has_one_exchange_each_way(counters, stale):
    batches = [EVERY_ID.roll(step) for step in range(4)]
    counters.prefetch(batches[0], stale=stale)
    for ids, coming in zip(batches, batches[1:]):
        counters.prefetch(coming, stale=stale)
        counters.step(ids)
    assert counters.read(batches[-1]) == [3 - stale] * 2
    pulls, pushes = "pull a pull b", "push a push b"
    assert counters.exchanges == [pulls] + 3 * ([pulls, pushes] if stale else [pushes, pulls])


@pytest.mark.parametrize("stale", [False, True])
@pytest.mark.parametrize("steps", range(4))
def test_a_prefetch_lacks_no_step_or_the_one_that_came_between(counters, steps, stale):
    counters.step()
    counters.prefetch(IDS, stale=stale)
    for _ in range(steps):
        counters.step()
    assert counters.read(IDS) == [1 + steps - (stale and steps == 1)] * 2
    assert counters.read(IDS) == [1 + steps] * 2


def test_a_prefetch_that_waited_for_a_step_in_vain(counters):
    counters.read(EVERY_ID)
    counters.exchanges.clear()
    counters.prefetch(IDS)
    assert counters.read(IDS) == [0, 0]
    assert counters.exchanges == ["pull a pull b"]


def test_a_prefetch_keeps_its_own_ids(counters):
    counters.step(torch.tensor([1]))
    ids = torch.tensor([0])
    counters.prefetch(ids)
    assert counters.read(ids.add_(1)) == [1, 1]


def test_loading_ends_the_prefetches(node, counters, tmp_path):
    kvlane.torch.save(node, tmp_path)
    counters.step()
    counters.prefetch(IDS, stale=True)
    kvlane.torch.restore(node, tmp_path)
    assert counters.read(IDS) == [0, 0]
    counters.prefetch(IDS, stale=True)
    counters.modules[0].load_state_dict({"weight": torch.full((8, 1), 7.0)})
    assert counters.read(IDS) == [7, 0]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_repeated_forward_sees_the_same_stale_rows(counters, reentrant):
    counters.step()
    counters.prefetch(IDS, stale=True)
    counters.step()
    scale = torch.ones((), requires_grad=True)
    checkpoint(
        lambda s: s * counters.modules[0](IDS)[0, 0], scale, use_reentrant=reentrant
    ).backward()
    assert scale.grad == 1


def test_unused_prefetches_dont_pile_up(counters):
    with torch.no_grad():
        for each in range(100):
            counters.prefetch(torch.tensor([each]))
    assert len(counters.modules[0].anchor.rows.prefetches.pending) == 64


def test_a_prefetch_in_inference_mode_serves_a_step(counters):
    with torch.inference_mode():
        counters.prefetch(IDS)
    counters.step(IDS)
    assert counters.read(IDS) == [2, 2]  # Its first id is in it twice.


@pytest.mark.parametrize("kind", [kvlane.torch.Embedding, kvlane.torch.EmbeddingBag])
def test_a_compiled_model_learns_the_same(node, kind):
    results = []
    for is_compiled in False, True:
        module = kind(f"items {is_compiled}", 2, node=node, seed=1, padding_idx=0)
        optimizer = kvlane.torch.SGD(module.parameters(), lr=0.1, node=node)

        def forward(ids, module=module):
            prefetch({module: ids})
            return module(ids).tanh().sum()

        run = torch.compile(forward, backend="aot_eager") if is_compiled else forward
        for step in range(1, 4):
            optimizer.zero_grad()
            run(IDS.view(3, 3)[:step]).backward()
            optimizer.step()
        results.append(rows_of(module))
    assert_close(*results)
