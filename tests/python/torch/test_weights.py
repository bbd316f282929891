"""publish and fetch, beside load_state_dict and the safetensors package."""

import copy
import json
import re
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import kvlane
import kvlane.torch
from kvlane import UsageError
from kvlane.torch import _weights, fetch, publish

EXAMPLE = Path(__file__).parents[3] / "examples/publish_weights.py"


class Net(nn.Module):
    def __init__(self, width=4, tied=True):
        super().__init__()
        self.embedding = nn.Embedding(9, width)
        self.conv = nn.Conv2d(2, 3, 2)
        self.norm = nn.BatchNorm1d(3)
        self.head = nn.Linear(width, 9)
        if tied:
            self.head.weight = self.embedding.weight
        self.register_buffer("flags", torch.rand(3) > 0.5)
        self.register_buffer("nothing", torch.empty(0, 2))
        self.norm(torch.randn(5, 3))


@pytest.fixture
def node():
    with kvlane.Node() as node:
        yield node


@pytest.fixture
def copies(monkeypatch):
    """The names of the tensors that weren't read in place."""
    names, make = [], _weights._new_tensor
    monkeypatch.setattr(_weights, "_new_tensor", lambda each: names.append(each.name) or make(each))
    return names


def bits(state):
    state = state.state_dict() if isinstance(state, nn.Module) else state
    packed = {key: each.new_empty(each.shape).copy_(each) for key, each in state.items()}
    return {
        key: (each.dtype, each.shape, bytes(each.untyped_storage().tolist()))
        for key, each in packed.items()
    }


def loads_as_pytorch_does(node, source, model, **keywords):
    state, twin = source.state_dict(), copy.deepcopy(model)
    expected = twin.load_state_dict(state, **keywords)
    publish(node, "w", source)
    fetched = fetch(node, "w", model, **keywords)
    assert bits(model) == bits(twin)
    assert sorted(fetched.missing_keys) == sorted(expected.missing_keys)
    assert sorted(fetched.unexpected_keys) == sorted(expected.unexpected_keys)


def test_a_model_is_read_in_place(node, copies):
    source, model = Net(), Net()
    addresses = [each.data_ptr() for each in model.state_dict().values()]
    stale = model.conv.weight.square().sum()
    metadata = {"step": 12, "run": "7", "loss": torch.tensor(0.5), "best": [np.int64(3), None]}
    version = publish(node, "w", source, metadata)
    fetched = fetch(node, "w", model)
    assert fetched == (
        version,
        {"step": 12, "run": "7", "loss": 0.5, "best": [3, None]},
        [],
        [],
        {},
    )
    assert bits(model) == bits(source) and not copies
    assert addresses == [each.data_ptr() for each in model.state_dict().values()]
    assert model.conv.weight.untyped_storage().resizable()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_and_layout(node):
    dtypes = {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
    usual = r"torch\.(bool|b?float.*|complex.*|u?int(8|16|32|64))"
    state = {
        str(dtype): torch.randint(2, (3, 5 * dtype.itemsize), dtype=torch.uint8).view(dtype)
        for dtype in dtypes
        if re.fullmatch(usual, str(dtype))
    }
    assert len(state) > 20
    grid = torch.randn(4, 6)
    state |= {"turned": grid.t(), "column": grid[:1, 2], "rows": grid[1:], "scalar": grid[1, 1]}
    state |= {"empty": grid[:0], "spread": grid[0].expand(2, 6), 'é"\\': grid}
    state["conjugate"] = torch.randn(3, dtype=torch.complex64).conj()
    publish(node, "w", state)
    assert bits(fetch(node, "w").state_dict) == bits(state)
    targets = {key: torch.empty(each.shape, dtype=each.dtype) for key, each in state.items()}
    fetch(node, "w", targets)
    assert bits(targets) == bits(state)

    loaded = safetensors.torch.load(node.get("w"))
    assert loaded.keys() == state.keys()
    as_bytes = {key for key, each in state.items() if loaded[key].dtype != each.dtype}
    rare = "complex32", "complex128", "float8_e8m0fnu", "float4_e2m1fn_x2"
    assert as_bytes == {f"torch.{name}" for name in rare}
    loaded |= {key: loaded[key].view(state[key].dtype).squeeze(-1) for key in as_bytes}
    assert bits(loaded) == bits(state)


def test_safetensors_and_kvlane_load_each_others_models(node, tmp_path):
    source, ours, theirs, path = Net(), Net(), Net(), tmp_path / "model.safetensors"
    publish(node, "w", source, {"step": 3})
    path.write_bytes(node.get("w"))
    safetensors.torch.load_model(theirs, path)
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata()["step"] == "3" and "head.weight" not in list(file.keys())
        assert file.metadata()["format"] == "pt"
    safetensors.torch.save_model(source, path)
    node.put("w", path.read_bytes())
    fetch(node, "w", ours)
    fetch(node, "w", state := Net().state_dict())
    assert bits(ours) == bits(theirs) == bits(state) == bits(source)
    for metadata in {"format": "pt"}, {"format": 1}:
        publish(node, "w", source, metadata)
        assert fetch(node, "w").metadata == metadata


def test_only_what_differs_is_copied(node, copies):
    model = Net().to(memory_format=torch.channels_last)
    model.norm.bfloat16()
    loads_as_pytorch_does(node, Net(), model)
    floats = "weight", "bias", "running_mean", "running_var"
    assert set(copies) == {"conv.weight", *(f"norm.{name}" for name in floats)}


@pytest.mark.parametrize("tied", [False, True])
def test_ties_may_differ(node, tied):
    loads_as_pytorch_does(node, Net(tied=tied), Net(tied=not tied))


def test_tensors_that_overlap_load_in_order(node):
    source = {"whole": torch.randn(6), "part": torch.randn(2)}
    whole = torch.zeros(6)
    publish(node, "w", source)
    fetch(node, "w", {"part": whole[1:3], "whole": whole})
    assert whole.equal(source["whole"])


def test_a_mismatch_writes_nothing(node):
    model, other = Net(), Net()
    other.extra = nn.Linear(1, 1)
    del other.conv
    before = bits(model)
    for source, strict, message in [
        (other, True, 'it lacks "conv.bias", "conv.weight"; the model lacks "extra.bias"'),
        (Net(5), False, r'"embedding.weight" has the shape \[9, 5\], but \[9, 4\]'),
    ]:
        publish(node, "w", source)
        with pytest.raises(RuntimeError, match=message) as raised:
            fetch(node, "w", model, strict=strict)
        assert isinstance(raised.value, UsageError) and bits(model) == before
    loads_as_pytorch_does(node, other, model, strict=False)


def test_wrappers_make_no_difference(node):
    def compiled(model):  # as torch.compile wraps it, without importing the compiler
        return nn.ModuleDict({"_orig_mod": model})

    def in_parts(model):
        model.conv, model.norm = compiled(model.conv), nn.DataParallel(model.norm)
        return model

    wrappers = [lambda model: model, lambda model: compiled(nn.DataParallel(model))]
    wrappers.append(in_parts)
    forms = [*wrappers, *(lambda model, f=f: f(model).state_dict() for f in wrappers)]
    for wrap_source in forms:
        expected = bits(source := Net())
        publish(node, "w", wrap_source(source))
        for wrap in forms:
            state = (model := Net()).state_dict()
            fetch(node, "w", wrap(model))
            assert bits(state) == expected
    for source in wrappers[1](Net()), compiled(Net()).state_dict():
        publish(node, "w", source)
        assert fetch(node, "w").state_dict.keys() == expected.keys()


def small():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_scripted_models(node):
    traced = torch.jit.trace(small().eval(), torch.ones(2, 3))
    for source in torch.jit.script(small()), traced:
        loads_as_pytorch_does(node, source, small())
        loads_as_pytorch_does(node, small(), source)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_names_that_a_module_forgives_or_translates(node):
    def without(name):
        source = small()
        source.state_dict = lambda: {
            key: each for key, each in nn.Module.state_dict(source).items() if name not in key
        }
        return source

    class ByKeyword(nn.Sequential):
        def load_state_dict(self, state_dict, *, strict=True):
            return super().load_state_dict(state_dict, strict=strict)

    old, new = nn.utils.weight_norm, nn.utils.parametrizations.weight_norm
    loads_as_pytorch_does(node, old(nn.Linear(3, 3)), new(nn.Linear(3, 3)))
    model = new(nn.Linear(3, 3))
    fetch(node, "w", nn.ModuleDict({"_orig_mod": nn.DataParallel(model)}))
    assert model.parametrizations.weight.original0.equal(fetch(node, "w").state_dict["weight_g"])
    loads_as_pytorch_does(node, without("num_batches_tracked"), small())
    loads_as_pytorch_does(node, small(), ByKeyword(*small()))
    forgiving = small()
    forgiving.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.clear())
    loads_as_pytorch_does(node, without("0.bias"), forgiving)

    model = new(nn.Linear(3, 3))
    before = bits(model)
    publish(node, "w", old(nn.Linear(3, 3, bias=False)))
    with pytest.raises(UsageError, match="bias"):
        fetch(node, "w", model)
    assert bits(model) == before


def test_modules_that_load_in_their_own_way(node):
    def doubled(module, state, prefix, *_):
        state[prefix + "bias"] = 2 * state.pop(prefix + "bias")

    def renamed(module, state, prefix, *_):
        state[prefix + "conv.bias"] = state.pop(prefix + "old")

    hooked, old = Net(), Net()
    hooked.conv.register_load_state_dict_pre_hook(doubled)
    loads_as_pytorch_does(node, Net(), hooked)
    old.old, old.conv.bias = old.conv.bias, None
    hooked.register_load_state_dict_pre_hook(renamed)
    loads_as_pytorch_does(node, old, hooked, strict=False)

    def normed():
        return nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))

    loads_as_pytorch_does(node, normed(), normed())
    loads_as_pytorch_does(node, nn.Linear(3, 2), nn.LazyLinear(2))
    with torch.inference_mode():
        frozen = nn.Linear(3, 2)
    fetch(node, "w", frozen)
    assert bits(frozen) == bits(fetch(node, "w").state_dict)

    source, model = (kvlane.torch.Embedding(name, 2, node=node) for name in "ab")
    source.table.set([7], np.array([1, 2], "f4"))
    publish(node, "w", source)
    fetch(node, "w", model)
    assert model(torch.tensor(7)).tolist() == [1, 2]


def test_a_hook_may_rearrange_what_was_read(node):
    def swapped(module, state, prefix, *_):
        mean, var = prefix + "running_mean", prefix + "running_var"
        state[mean], state[var] = state[var], state[mean]

    def turned(module, state, prefix, *_):
        state[prefix + "weight"] = state[prefix + "weight"].t()

    model = Net()
    model.norm.register_load_state_dict_pre_hook(swapped)
    loads_as_pytorch_does(node, Net(), model)
    for width in 2, 3:
        model = nn.Linear(2, width, bias=False)
        model.register_load_state_dict_pre_hook(turned)
        loads_as_pytorch_does(node, nn.Linear(width, 2, bias=False), model)


def test_a_shape_that_only_its_module_can_refuse_changes_nothing(node):
    class Particular(nn.Linear):
        def _load_from_state_dict(self, *arguments):
            super()._load_from_state_dict(*arguments)

    def with_table(width):
        return kvlane.torch.Embedding(f"table {width}", width, node=node)

    for last in lambda width: Particular(width, 2), with_table:
        model = nn.Sequential(Net(), last(2))
        before = bits(model)
        publish(node, "w", nn.Sequential(Net(), last(3)))
        with pytest.raises(RuntimeError, match='"w" doesn\'t fit the model') as raised:
            fetch(node, "w", model)
        assert isinstance(raised.value, UsageError) and bits(model) == before


def test_what_the_layout_cannot_hold_is_refused(node):
    version, one = publish(node, "w", nn.Linear(1, 1)), torch.ones(1)
    for message, state, metadata in [
        ("is a dict", {"a._extra_state": {}}, None),
        ("sparse", {"a": one.to_sparse()}, None),
        ("meta", {"a": one.to("meta")}, None),
        ("lazy", nn.LazyLinear(1), None),
        ("bits8", {"a": one.view(torch.bits8)}, None),
        ("needs strings", {1: one}, None),
        ("for itself", {"__metadata__": one}, None),
        ("UTF-8", {"\ud800": one}, None),
        ("JSON", {}, {"a": object()}),
        ("must be a str", {}, {"kvlane": ""}),
    ]:
        with pytest.raises(UsageError, match=message):
            publish(node, "w", state, metadata)
    assert node.stat("w").version == version
    with pytest.raises(UsageError, match="meta"):
        fetch(node, "w", nn.Linear(1, 1, device="meta"))


def test_a_negated_view_is_not_put_without_its_sign(node):
    with pytest.raises(UsageError, match="resolve_neg"):
        node.put("x", torch.tensor([1j]).conj().imag)


def test_a_bad_header_is_refused(node):
    def file(header, size=4):
        text = header if isinstance(header, bytes) else json.dumps(header).encode()
        return len(text).to_bytes(8, "little") + text + bytes(size)

    def tensor(**changes):
        return {"a": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]} | changes}

    def ours(**fields):
        return file(tensor() | {"__metadata__": {"kvlane": json.dumps(fields), "text": "}"}})

    bad = [b"", b"\xff" * 16, file(b"\xff"), file(b"{"), file(b"[" * 100_000), file([])]
    bad += [file(tensor(), size) for size in (3, 5)]
    bad += [file(json.dumps(tensor()).encode()[:-1] + b"," + json.dumps(tensor()).encode()[1:])]
    bad += [file({"a": 1}), file(tensor() | {"b": tensor()["a"]}, 8)]
    bad += [file(tensor(dtype=each)) for each in ("F31", [], None)]
    bad += [file(tensor(shape=each)) for each in ([2], [True], [-1, -1], [1.0], 1, [1] * 65)]
    bad += [file(tensor(shape=[0, 2**62, 2**62], data_offsets=[0, 0]), 0)]
    bad += [file(tensor(data_offsets=each)) for each in ([0], [-4, 0], [4, 8], [0, 4, 4], None)]
    bad += [file(tensor() | {"__metadata__": each}) for each in ([], {"a": 1}, {"kvlane": "1"})]
    bad += [ours(tied=each) for each in ({"b": "c"}, {"a": "a"}, {"b": []}, [])]
    bad += [ours(dtypes={"a": each}) for each in ("complex32", "qint8", 1)]
    bad += [ours(json=each) for each in (["text"], ["none"], [[]], 1)] + [ours(added=1)]
    model = {"a": torch.ones(1)}
    for data in bad:
        node.put("w", data)
        with pytest.raises(kvlane.CheckpointError, match='"w" is not in safetensors\' layout'):
            fetch(node, "w", model)
    assert model["a"] == 1 and node.object_usage().held_bytes == len(data)
    node.put("w", file(tensor() | {"__metadata__": {"long": "x" * 100_000}}))
    assert len(fetch(node, "w", model).metadata["long"]) == 100_000 and model["a"] == 0


def test_a_publish_in_the_middle_of_a_fetch_does_not_show(node, monkeypatch):
    first, model, read = Net(), Net(), _weights._read
    version = publish(node, "w", first, {"step": 1})
    monkeypatch.setattr(_weights, "_read", lambda *all: (publish(node, "w", Net(5)), read(*all)))
    assert fetch(node, "w", model)[:2] == (version, {"step": 1})
    assert bits(model) == bits(first)


def test_waiting_for_a_later_version(node):
    with pytest.raises(KeyError):
        fetch(node, "w")
    with pytest.raises(UsageError, match="after=0"):
        fetch(node, "w", timeout=1)
    version = publish(node, "w", {})
    with pytest.raises(TimeoutError):
        fetch(node, "w", after=version, timeout=0.01)
    later = threading.Timer(0.05, publish, (node, "w", {}, {"step": 2}))
    later.start()
    assert fetch(node, "w", after=version).metadata == {"step": 2}
    later.join()


def test_the_example(start, tmp_path):
    output = start(sys.executable, EXAMPLE, "demo", folder=tmp_path).output()
    lives = {}
    for who, step, accuracy in re.findall(r"evaluator (\d+): step (\d+), accuracy (\S+)", output):
        lives.setdefault(who, []).append((int(step), float(accuracy)))
    assert [len(each) for each in lives.values()] == [4] * 6 + [1]
    assert all(a[0] < b[0] for each in lives.values() for a, b in zip(each, each[1:]))
    *_, [(step, accuracy)] = lives.values()
    assert f"trainer: starts at step {step - 20}\n" in output
    assert step > 200 and accuracy > 0.7
