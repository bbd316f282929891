"""Optimizers in jobs whose workers observe, leave or come late. The workers are threads."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from conftest import HANG_LIMIT
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import kvlane
import kvlane.torch
from kvlane.torch._edits import Edits
from kvlane.torch._parts import Weights


class Job:
    def __init__(self, folder, pool):
        self._options = {"rendezvous": folder / "job", "interface": "lo", "servers": 1}
        self._pool = pool
        self._futures = []

    def serve(self, **options):
        self._options |= options
        for role in "scheduler", "server":
            self.start(kvlane.Node.serve, role=role)

    def start(self, work, **options):
        def run():
            with kvlane.Node(**self._options | {"role": "worker"} | options) as node:
                return work(node)

        self._futures.append(self._pool.submit(run))
        return self._futures[-1]

    def finish(self):
        errors = [each.exception(HANG_LIMIT) for each in self._futures]
        for error in sorted(filter(None, errors), key=lambda e: isinstance(e, kvlane.JobError)):
            raise error


@pytest.fixture
def job(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        yield Job(tmp_path, pool)


def descending(node, first, **options):
    weight = nn.Parameter(torch.tensor([first]))
    weight.grad = torch.ones(1)
    return weight, kvlane.torch.SGD([weight], lr=1, node=node, **options)


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("rank_0", ["observes", "leaves"])
def test_the_lowest_member_gives_the_first_values(job, rank_0, mode):
    def train(node):
        weight, optimizer = descending(node, 10.0 * node.rank, mode=mode)
        assert weight == 10
        if mode == "sync":
            optimizer.step()
            assert weight == 9

    job.serve(workers=3)
    job.start(lambda node: None, rank=0, observer=rank_0 == "observes")
    for rank in 1, 2:
        job.start(train, rank=rank)
    job.finish()


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_the_next_member_gives_the_values_of_a_lost_leader(job, mode, monkeypatch):
    set_value = Weights.set

    def set_or_leave(weights, value, first):
        if weights.key.node.rank == 0:
            weights.key.node.close()
            raise SystemExit
        set_value(weights, value, first)

    def train(node):
        if node.rank == 0:
            with pytest.raises(SystemExit):
                descending(node, 0.0, mode=mode)
        else:
            assert descending(node, 10.0 * node.rank, mode=mode)[0] == 10

    monkeypatch.setattr(Weights, "set", set_or_leave)
    job.serve(workers=3, max_workers=4)
    for rank in range(3):
        job.start(train, rank=rank)
    job.finish()


@pytest.mark.parametrize("loader", ["is lost", "is slow"])
def test_what_async_workers_load_takes_effect_once(job, loader, monkeypatch):
    """Rank 0 is the first to come with the loaded weight, and takes longer than its lease."""
    publish, has_begun, publishers = Edits.publish_alone, threading.Event(), []

    def publish_or_leave(edits):
        node = edits.weights("async")[0].key.node
        publishers.append(node.rank)
        has_begun.set()
        if node.rank == 0 and loader == "is lost":
            node.close()
            raise SystemExit
        time.sleep(1.5 * lease * (node.rank == 0))
        publish(edits)

    def train(node):
        weight, optimizer = descending(node, 0.0, mode="async")
        weight.data.fill_(10)
        if node.rank == 0 and loader == "is lost":
            with pytest.raises(SystemExit):
                optimizer.step()
            return
        assert node.rank == 0 or has_begun.wait(HANG_LIMIT)
        optimizer.step()
        node.barrier()
        weight.grad.zero_()
        optimizer.step()
        assert weight == (8 if loader == "is lost" else 7)

    lease = 2
    monkeypatch.setattr(Edits, "publish_alone", publish_or_leave)
    monkeypatch.setattr("kvlane.torch._team._lease_seconds", lambda node: lease)
    job.serve(workers=3, max_workers=3)
    for rank in range(3):
        job.start(train, rank=rank)
    job.finish()
    assert len(publishers) == (2 if loader == "is lost" else 1)


def test_a_checkpoint_has_no_keys_that_a_departed_worker_left(job, tmp_path, capfd):
    def train(node):
        _, earlier = descending(node, 0.0, name="earlier")
        if node.rank == 0:
            earlier.close()
        _, optimizer = descending(node, 10.0)
        for _ in range(2 - node.rank):
            optimizer.step()
        if node.rank == 0:
            kvlane.torch.save(node, tmp_path / "saved")
            kvlane.torch.restore(node, tmp_path / "saved")

    job.serve(workers=2)
    for rank in range(2):
        job.start(train, rank=rank)
    job.finish()
    with kvlane.Node() as node:
        weight, _ = descending(node, 0.0)
        kvlane.torch.restore(node, tmp_path / "saved")
        assert weight == 8
    assert "has no key" not in capfd.readouterr().err


def test_a_worker_that_waits_to_save_holds_up_no_bound(job, tmp_path):
    def train(node):
        pairs = [descending(node, 0.0, mode="async", staleness=bound) for bound in (1, 3)]
        for epoch in range(2):
            for _ in range(1 + 5 * ((node.rank + epoch) % 3)):
                for _, optimizer in pairs:
                    optimizer.step()
            kvlane.torch.save(node, tmp_path / "saved")
        kvlane.torch.restore(node, tmp_path / "saved")
        assert [weight.item() for weight, _ in pairs] == [-36, -36]

    job.serve(workers=3)
    for rank in range(3):
        job.start(train, rank=rank)
    job.finish()


def test_a_save_against_a_step_of_the_second_optimizer(job, tmp_path):
    def train(node):
        _, (_, second) = descending(node, 0.0), descending(node, 0.0)
        second.step() if node.rank else kvlane.torch.save(node, tmp_path / "saved")

    job.serve(workers=2)
    for worker in [job.start(train, rank=rank) for rank in range(2)]:
        with pytest.raises(kvlane.Error, match="out of step"):
            worker.result(HANG_LIMIT)


@pytest.mark.parametrize("barriers", ["in the loop", "first too", "first only"])
def test_a_latecomer_takes_up_the_weights_and_the_settings(job, tmp_path, barriers):
    """The veteran has halved its rate and saved. Their gradients are 1 and 3."""
    has_saved = threading.Event()

    def veteran(node):
        weight, optimizer = descending(node, 0.0)
        optimizer.step()
        optimizer.param_groups[0]["lr"] = 0.5
        kvlane.torch.save(node, tmp_path / "saved")
        has_saved.set()
        while node.num_members == 1:
            node.barrier()
            before = weight.item()
            optimizer.step()
        return before, weight.item()

    def latecomer(node):
        if barriers != "in the loop":
            node.barrier()
        weight, optimizer = descending(node, 99.0)
        if barriers != "first only":
            node.barrier()
        before = weight.item()
        weight.grad *= 3
        optimizer.step()
        assert optimizer.param_groups[0]["lr"] == 0.5
        return before, weight.item()

    job.serve(workers=1, max_workers=2)
    first = job.start(veteran)
    first.add_done_callback(lambda _: has_saved.set())
    assert has_saved.wait(HANG_LIMIT)
    second = job.start(latecomer)
    job.finish()
    before, after = first.result()
    assert second.result() == (before, after)
    assert after == before - 1


def test_an_async_latecomer_needs_no_barrier_but_the_same_parameters(job):
    has_stepped, is_done = threading.Event(), threading.Event()

    def veteran(node):
        try:
            descending(node, 0.0, mode="async", name="other")
            descending(node, 0.0, mode="async")[1].step()
        finally:
            has_stepped.set()
        assert is_done.wait(HANG_LIMIT)

    def latecomer(node):
        with pytest.raises(kvlane.UsageError, match="differ in number, name, shape"):
            kvlane.torch.SGD([torch.zeros(2)], node=node, mode="async", name="other")
        weight, optimizer = descending(node, 99.0, mode="async")
        optimizer.step()
        assert weight == -2

    job.serve(workers=1, max_workers=2)
    job.start(veteran)
    assert has_stepped.wait(HANG_LIMIT)
    job.start(latecomer).add_done_callback(lambda _: is_done.set())
    job.finish()


def test_a_node_from_before_the_process_group_doesnt_train_alone():
    with kvlane.Node() as node:
        weight, optimizer = descending(node, 0.0)
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
        try:
            for call in optimizer.step, lambda: descending(node, 0.0):
                with pytest.raises(kvlane.UsageError, match="process group"):
                    call()
        finally:
            dist.destroy_process_group()
        assert weight == 0
