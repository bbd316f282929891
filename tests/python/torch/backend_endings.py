"""The ways in which ranks start and end. test_backend.py runs it, and judges what it prints.

Each story's ranks are forked from here, and leave through the interpreter's own exit.
"""

import gc
import importlib
import json
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from checks import raises
from torch.nn.parallel import DistributedDataParallel as DDP

import kvlane.torch  # noqa: F401

RANKS = 3
STORIES = {}


def story(function):
    STORIES[function.__name__] = function
    return function


def init(rank, backend="kvlane", **options):
    if "store" not in options:
        options["init_method"] = f"file://{Path('store').absolute()}"
    dist.init_process_group(backend, rank=rank, world_size=RANKS, **options)


def add_up(group=None):
    dist.all_reduce(tensor := torch.ones(100_000), group=group)
    assert (tensor == dist.get_world_size(group)).all()


def await_file(name):
    while not Path(name).exists():
        time.sleep(0.01)


def has_exited(rank):
    await_file(f"{rank}.exited")


@story
def no_destroy(rank):
    init(rank)
    add_up(dist.new_group())


@story
def calls_left_pending(rank):
    init(rank)
    dist.irecv(torch.ones(1), (rank + 1) % RANKS)
    dist.isend(torch.ones(1_000_000), (rank + 1) % RANKS, tag=1)
    work = dist.all_reduce(tensor := torch.ones(1_000_000), async_op=True)
    if rank == 1:
        work.wait()
        assert (tensor == RANKS).all()


@story
def the_others_go_on_after_rank_0(rank):
    init(rank)
    pair = dist.new_group([1, 2])
    if rank == 0:
        dist.destroy_process_group()
        Path("destroyed").touch()
    else:
        await_file("destroyed")
        add_up(pair)


@story
def a_rank_skips_the_exit_handlers(rank):
    init(rank)
    add_up()
    if rank == 1:
        await_file("0")
        await_file("2")
        os._exit(0)
    Path(str(rank)).touch()
    has_exited(1)
    if rank == 2:
        dist.destroy_process_group()


@story
def again_on_one_store(rank):
    store = dist.FileStore("store")
    for _ in range(3):
        init(rank, store=store)
        add_up(dist.new_group())
        old = dist.group.WORLD
        dist.destroy_process_group()
        with raises(dist.DistBackendError, "closed"):
            old.barrier()


@story
def again_after_a_rank_was_missing(rank):
    store = dist.FileStore("store")
    if rank == 0:
        with raises(dist.DistBackendError, "rank 1 of 3 hasn't"):
            init(rank, store=store, timeout=timedelta(seconds=0.1))
        dist.distributed_c10d._world.group_count = 0  # PyTorch names groups by counting them.
        Path("failed").touch()
    await_file("failed")
    init(rank, store=store)
    add_up()


@story
def subgroups_of_gloo(rank):
    init(rank, "gloo")
    for ranks in [1, 2], [0, 1, 2]:
        group = dist.new_group(ranks, backend="kvlane")
        if rank in ranks:
            add_up(group)


@story
def the_variables_of_another_job(rank):
    os.environ.update(
        KVLANE_SERVERS="2", KVLANE_RANK="0", KVLANE_WORKERS="5", KVLANE_MAX_WORKERS="9"
    )
    os.environ.update(KVLANE_RENDEZVOUS="other", KVLANE_OBSERVER="on", DMLC_ROLE="joint")
    init(rank)
    add_up()


def fails_in_rank_1(rank, failure):
    init(rank)
    model = DDP(torch.nn.Linear(2, 2))
    dist.barrier()
    if rank == 1:
        await_file("0")
        await_file("2")
        failure()
        return
    Path(str(rank)).touch()
    if rank == 0:
        model(torch.ones(2)).sum().backward()
    else:
        dist.all_reduce(torch.ones(6))


@story
def killed(rank):
    fails_in_rank_1(rank, lambda: os.kill(os.getpid(), signal.SIGKILL))


@story
def raised(rank):
    fails_in_rank_1(rank, lambda: 1 / 0)


@story
def left_early(rank):
    fails_in_rank_1(rank, lambda: None)


@story
def raised_under_spawn(rank):
    def child(_):
        fails_in_rank_1(rank, lambda: 1 / 0)

    torch.multiprocessing.start_processes(child, start_method="fork")


@story
def a_spawned_ranks_threads_outlast_its_function(rank):
    def later():
        time.sleep(0.2)
        add_up()
        Path(f"{rank}.added").touch()

    def child(_):
        init(rank)
        ThreadPoolExecutor().submit(later)  # as async_save does

    torch.multiprocessing.start_processes(child, start_method="fork")
    assert Path(f"{rank}.added").exists()


def interrupt_rank_0(rank, call):
    init(rank)
    model = DDP(torch.nn.Linear(2, 2))
    try:
        if rank == 0:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            call(model)
        has_exited(0)
        add_up()
    finally:
        dist.destroy_process_group()


@story
def interrupted_in_a_call(rank):
    interrupt_rank_0(rank, lambda _: add_up())


@story
def interrupted_in_a_wait(rank):
    interrupt_rank_0(rank, lambda _: dist.recv(torch.ones(1)))


@story
def interrupted_in_backward(rank):
    interrupt_rank_0(rank, lambda model: model(torch.ones(2)).sum().backward())


def tell(name):
    """In a child it gives the rank. The parent prints each rank's exit status and output."""
    os.mkdir(name)
    ranks = {}
    for rank in range(RANKS):
        if not (child := os.fork()):
            os.chdir(name)
            os.dup2(os.open(f"{rank}.log", os.O_WRONLY | os.O_CREAT), 2)
            signal.alarm(120)  # Only a hang takes this long.
            return rank
        ranks[child] = rank
    endings = [None] * RANKS
    while ranks:
        child, status = os.wait()
        rank = ranks.pop(child)
        Path(name, f"{rank}.exited").touch()
        endings[rank] = os.waitstatus_to_exitcode(status), Path(name, f"{rank}.log").read_text()
    print(json.dumps([name, endings]), flush=True)
    return None


if __name__ == "__main__":
    importlib.import_module("torch._dynamo")  # DDP would, slowly, in every rank.
    gc.freeze()  # or each rank would take a second to exit
    for name in sys.argv[1:] or STORIES:
        if (rank := tell(name)) is not None:
            STORIES[name](rank)
            break
