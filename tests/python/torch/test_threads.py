"""A program's other threads, and its signal handlers, beside the optimizers and embeddings."""

import gc
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from conftest import HANG_LIMIT
from torch import nn

import kvlane
import kvlane.torch
from kvlane.torch._common import Living

CACHE = {}
IDS = torch.arange(10_000)


def loads_batches(stop):
    """Python can't finish a tuple that anything else refers to."""
    while not stop.is_set():
        tuple(time.sleep(0) for _ in range(3))


def builds_models(stop):
    model = nn.ModuleDict({str(number): nn.Linear(1, 1) for number in range(300)})
    while not stop.is_set():
        model["extra"] = model["0"]
        time.sleep(0)
        del model["extra"]
        time.sleep(0)


def fills_a_cache(stop):
    while not stop.is_set():
        CACHE.update(dict.fromkeys(map(str, range(5000))))
        time.sleep(0)
        CACHE.clear()
        time.sleep(0)


def trains_too(stop):
    with kvlane.Node() as node:
        while not stop.is_set():
            kvlane.torch.SGD(nn.Linear(1, 1).parameters(), lr=1, node=node).close()


def make_optimizer(node):
    """Only the callers' variables tell the twins apart."""
    left, right = nn.Linear(1, 1), nn.Linear(1, 1)
    kvlane.torch.SGD([*left.parameters(), *right.parameters()], lr=1, node=node).close()


@pytest.fixture
def node():
    with kvlane.Node() as node:
        yield node


@contextmanager
def beside(work):
    """Runs `work(stop)` in a thread. The two threads take turns often."""
    stop, interval = threading.Event(), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(work, stop)
        try:
            yield
        finally:
            stop.set()
            sys.setswitchinterval(interval)
    other.result()


def repeating(call):
    def work(stop):
        while not stop.is_set():
            call()
            time.sleep(0)

    return work


@pytest.mark.parametrize("work", [loads_batches, builds_models, fills_a_cache, trains_too])
def test_an_optimizer_is_made_while_another_thread_works(node, work):
    with beside(work):
        for _ in range(5):
            make_optimizer(node)


def test_what_a_caller_deletes_afterwards_is_freed(node):
    data = torch.zeros(1)
    left_over = weakref.ref(data)
    make_optimizer(node)
    del data
    gc.collect()
    assert left_over() is None


def test_a_callers_own_copy_of_its_locals_keeps_them(node):
    rate = 0.5
    settings = locals()
    make_optimizer(node)
    assert settings["rate"] == rate


def test_models_are_listed_while_another_is_added():
    first, second, models = nn.Module(), nn.Module(), Living()
    models.add(first)
    for _ in models:
        models.add(second)
    del first, _
    assert list(models) == [second]


def test_a_state_dict_from_another_thread_is_of_one_step(node):
    weights = nn.ParameterList(torch.zeros(3000) for _ in range(8))
    optimizer = kvlane.torch.Adam(weights.parameters(), node=node)
    for each in weights:
        each.grad = torch.ones(3000)
    optimizer.step()

    def save():
        assert len({int(each["step"]) for each in optimizer.state_dict()["state"].values()}) == 1

    with beside(repeating(save)):
        for _ in range(100):
            optimizer.step()
            time.sleep(0)
    assert optimizer.state[weights[0]]["step"] == 101


def counter(node):
    """Its rows are the number of steps taken."""
    embedding = kvlane.torch.Embedding("steps", 1, node=node, init_range=0)
    return embedding, kvlane.torch.SGD(embedding.parameters(), lr=1, node=node)


def test_a_step_overtakes_the_prefetch_of_a_loaders_thread(node, monkeypatch):
    embedding, optimizer = counter(node)
    embedding(IDS).sum().neg().backward()
    has_pulled, has_stepped, submit = threading.Event(), threading.Event(), node.submit

    def submit_and_stall(ops):
        future = submit(ops)
        if not has_pulled.is_set():
            has_pulled.set()
            has_stepped.wait(0.2)
        return future

    def load(_stop):
        with torch.no_grad():
            kvlane.torch.prefetch({embedding: IDS})

    monkeypatch.setattr(node, "submit", submit_and_stall)
    with beside(load):
        assert has_pulled.wait(HANG_LIMIT)
        optimizer.step()
        has_stepped.set()
    assert embedding(IDS).eq(1).all()


@pytest.mark.parametrize("way", ["load", "restore"])
def test_a_prefetch_during_a_load_is_dropped(node, way, tmp_path, monkeypatch):
    embedding = kvlane.torch.Embedding("frozen", 1, node=node, init_range=0)
    ones, zeros = ({"weight": torch.full((len(IDS), 1), value)} for value in (1.0, 0.0))
    embedding.load_state_dict(ones)
    kvlane.torch.save(node, tmp_path)
    embedding.load_state_dict(zeros)
    owner, name = (kvlane.Table, "set") if way == "load" else (kvlane.Node, "_restore")
    write = getattr(owner, name)

    def prefetch_and_write(*arguments, **keywords):
        kvlane.torch.prefetch({embedding: IDS})
        return write(*arguments, **keywords)

    monkeypatch.setattr(owner, name, prefetch_and_write)
    embedding.load_state_dict(ones) if way == "load" else kvlane.torch.restore(node, tmp_path)
    assert embedding(IDS).eq(1).all()


def test_a_loader_prefetches_while_the_table_gets_another_seed(node):
    embedding, *sources = (kvlane.torch.Embedding(name, 1, node=node) for name in "abc")
    with beside(repeating(lambda: kvlane.torch.prefetch({embedding: IDS}))):
        for source in sources * 5:
            embedding.load_state_dict(source.state_dict())
            assert embedding(IDS).equal(source(IDS))


def test_two_threads_prefetch_the_same_ids(node):
    embedding = kvlane.torch.Embedding("items", 2, node=node).requires_grad_(False)
    ids = torch.arange(100_000) % 1000
    expected = embedding(ids)

    def serve():
        kvlane.torch.prefetch({embedding: ids})
        assert embedding(ids).equal(expected)

    with beside(repeating(serve)):
        for _ in range(200):
            serve()


def test_another_thread_looks_up_in_the_middle_of_a_load(node):
    embedding, served = kvlane.torch.Embedding("items", 2, node=node), []
    with ThreadPoolExecutor(1) as pool:
        embedding.register_load_state_dict_pre_hook(
            lambda *_: served.append(pool.submit(embedding, IDS).result())
        )
        # As for a thread that had looked among the attributes just before the load began.
        embedding.register_load_state_dict_pre_hook(
            lambda *_: served.append(embedding.__getattr__("anchor"))
        )
        embedding.load_state_dict(embedding.state_dict())
    assert served[0].equal(embedding(IDS)) and served[1] is embedding.anchor


def test_freeing_rows_runs_no_python_in_which_ctrl_c_would_be_lost(node):
    rows = kvlane.torch.Embedding("items", 1, node=node).anchor.rows
    array, events = rows.allocate(len(IDS)), []
    address = array.ctypes.data
    sys.setprofile(lambda _frame, event, _argument: events.append(event))
    del array
    sys.setprofile(None)
    assert "call" not in events
    assert rows.allocate(len(IDS)).ctypes.data == address
