"""Ranks that have a process group and no kvlane settings. test_process_group.py runs it.

Usage: group_ranks.py spawn, or group_ranks.py host RANK
"""

import errno
import json
import os
import sys
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from checks import raises
from torch.utils.data import DataLoader

import kvlane
import kvlane.torch
from kvlane import _process_group

RANKS = 2


def assert_one_job(node):
    assert (node.rank, node.num_workers) == (dist.get_rank(), RANKS)
    _process_group.check_job_is_group(node)
    value = np.array([10.0**node.rank], np.float32)
    node.declare("sum", 1).pushpull(value)
    assert value == 11


def open_one_job(**options):
    with kvlane.Node(**options) as node:
        assert_one_job(node)


def workers_of_a_new_node(_=None):
    with kvlane.Node() as node:
        _process_group.check_job_is_group(node)
        return node.num_workers


def check_nodes_in_turn_and_at_once():
    open_one_job()
    with kvlane.Node() as first, kvlane.Node(transport="tcp") as second:
        assert_one_job(first)
        assert_one_job(second)


def check_variables_that_are_not_about_these_ranks():
    lightning = {"WORLD_SIZE": "2", "LOCAL_RANK": str(dist.get_rank()), "NODE_RANK": "0"}
    one_task = {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0"}
    for variables in lightning, lightning | {"RANK": "0"}, one_task:
        with mock.patch.dict(os.environ, variables):
            open_one_job()


def check_settings_outrank_the_group():
    with kvlane.Node(
        workers=RANKS, rank=1 - dist.get_rank(), rendezvous="a", interface="lo"
    ) as node:
        assert node.rank == 1 - dist.get_rank()
    open_one_job(rendezvous="b", interface="lo")
    with mock.patch.dict(os.environ, WORLD_SIZE="1", RANK="0"), kvlane.Node() as node:
        assert node.num_workers == 1


def check_a_forked_child_is_no_rank():
    loader = DataLoader([0], collate_fn=workers_of_a_new_node, num_workers=1)
    assert list(loader) == [1]
    if not (child := os.fork()):
        os._exit(workers_of_a_new_node() + 40)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 41
    open_one_job()


def check_a_missing_rank_is_named():
    if dist.get_rank() == 0:
        try:
            kvlane.Node(start_timeout=0.05)
        except kvlane.JobError as error:
            assert error.errno == errno.ETIMEDOUT and "rank 1 of 2 hasn't" in str(error)
        else:
            raise AssertionError("it opened")
    dist.barrier()


CHECKS = [name for name in globals() if name.startswith("check_")]


def spawned(rank, port):
    with kvlane.Node() as early:
        dist.init_process_group(
            "gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=RANKS
        )
        with raises(kvlane.UsageError, "each would train alone"):
            _process_group.check_job_is_group(early)
    for name in CHECKS:
        globals()[name]()
        print(f"rank {rank} passed {name}\n", end="", flush=True)
    dist.destroy_process_group()

    # One store serves two groups in turn. Only kvlane's keys meet those of the earlier group.
    store = dist.TCPStore("127.0.0.1", port)
    for turn in range(2):
        dist.init_process_group(
            "gloo", store=dist.PrefixStore(str(turn), store), rank=rank, world_size=RANKS
        )
        with mock.patch.object(dist.distributed_c10d, "_get_default_store", lambda: store):
            open_one_job()
        dist.destroy_process_group()
    print(f"rank {rank} passed again\n", end="", flush=True)


def token_is_in_the_store():
    """That of the last node that was opened."""
    store = dist.distributed_c10d._get_default_store()
    call = json.loads(store.get("kvlane/call"))
    number = json.loads(store.get(f"kvlane/{call}/1"))["number"]
    found = "token" in json.loads(store.get(f"kvlane/{number}"))
    dist.barrier()
    return found


def on_a_host(rank):
    dist.init_process_group("gloo", "tcp://10.0.0.1:29500", rank=rank, world_size=RANKS)
    open_one_job()
    assert token_is_in_the_store()
    del os.environ["GLOO_SOCKET_IFNAME"]
    with kvlane.Node() as node:
        assert_one_job(node)
        assert rank == 0 or node.transport() == "tcp"
        open_one_job(token="configured")
        assert not token_is_in_the_store()
    for variables in {}, {"KVLANE_PORTS": "7000-7009", "KVLANE_RENDEZVOUS": "of-another-job"}:
        with mock.patch.dict(os.environ, variables):
            group = dist.new_group(backend="kvlane")
        dist.all_reduce(total := torch.full((500_000,), 10.0**rank), group=group)
        assert (total == 11).all() and group._runner.group.transport(1 - rank) == "tcp"
    dist.barrier()


if __name__ == "__main__":
    if sys.argv[1] == "host":
        on_a_host(int(sys.argv[2]))
    else:
        server = dist.TCPStore("127.0.0.1", 0, is_master=True)
        torch.multiprocessing.start_processes(spawned, (server.port,), RANKS, start_method="fork")
