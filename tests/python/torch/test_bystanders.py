"""Finding the parameters' names disturbs nothing else in the program, and is not disturbed."""

import gc
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import kvlane
import kvlane.torch
from kvlane.torch._common import Living

CACHE = {}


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
def eager_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("work", [loads_batches, builds_models, fills_a_cache, trains_too])
def test_an_optimizer_is_made_while_another_thread_works(work, eager_threads):
    stop = threading.Event()
    with kvlane.Node() as node, ThreadPoolExecutor(1) as pool:
        bystander = pool.submit(work, stop)
        try:
            for _ in range(5):
                make_optimizer(node)
        finally:
            stop.set()
    assert bystander.exception() is None


def test_what_a_caller_deletes_afterwards_is_freed():
    data = torch.zeros(1)
    left_over = weakref.ref(data)
    with kvlane.Node() as node:
        make_optimizer(node)
    del data
    gc.collect()
    assert left_over() is None


def test_a_callers_own_copy_of_its_locals_keeps_them():
    rate = 0.5
    settings = locals()
    with kvlane.Node() as node:
        make_optimizer(node)
    assert settings["rate"] == rate


def test_models_are_listed_while_another_is_added():
    first, second, models = nn.Module(), nn.Module(), Living()
    models.add(first)
    for _ in models:
        models.add(second)
    del first, _
    assert list(models) == [second]
