"""kvlane.connect, against a real `kvlane store`."""

import os
import subprocess

import numpy as np
import pytest

import kvlane


@pytest.fixture
def store(tmp_path, monkeypatch):
    """The store's process. The variables that it prints are in the environment."""
    command = ["kvlane", "store", "--token-file", tmp_path / "token"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            for _ in range(2):
                monkeypatch.setenv(*process.stdout.readline().strip().split("=", 1))
            yield process
        finally:
            process.kill()


def test_objects_outlive_the_client_that_put_them(store, transport):
    data = np.random.default_rng(1).bytes(3 << 20)
    with kvlane.connect(transport=transport) as client:
        client.put("weights", data)
    with pytest.raises(ZeroDivisionError), kvlane.connect(transport=transport) as client:
        client.put("more", str(1 / 0).encode())
    with kvlane.connect(os.environ.pop("KVL_STORE"), transport=transport) as client:
        assert bytes(client.get("weights")) == data
        assert [each.name for each in client.list()] == ["weights"]


def test_a_dropped_client_finishes_its_calls_and_leaves(store):
    with pytest.warns(ResourceWarning, match="never closed"):
        waiting = kvlane.connect().start_await_version("name")
        descriptors = len(os.listdir("/proc/self/fd"))
        for number in range(3):
            kvlane.connect().start_put("name", bytes(number + (1 << 20)))
        assert len(os.listdir("/proc/self/fd")) <= descriptors
        assert waiting.exception(300) is None
        del waiting
        assert kvlane.connect().stat("name").nbytes == 2 + (1 << 20)


def test_a_client_has_only_objects(store):
    with kvlane.connect() as client:
        for call in client.barrier, lambda: client.declare("key", 4), lambda: client.save("saved"):
            with pytest.raises(kvlane.UsageError, match="client of a store"):
                call()
        client.put("still", b"works")


def test_the_workers_of_a_job_are_clients_too(store, jobs):
    def program():
        with kvlane.Node() as node, kvlane.connect() as client:
            client.put(f"from/{node.rank}", b"store")
            node.put(f"from/{node.rank}", b"job")
            node.barrier()
            assert bytes(client.get(f"from/{1 - node.rank}")) == b"store"
            assert bytes(node.get(f"from/{1 - node.rank}")) == b"job"

    jobs.run(program)
    with kvlane.connect() as client:
        assert [each.name for each in client.list()] == ["from/0", "from/1"]


@pytest.mark.parametrize(("end", "reason"), [("terminate", "was stopped"), ("kill", "died")])
def test_a_client_hears_why_the_store_has_gone(store, end, reason):
    with kvlane.connect() as client:
        getattr(store, end)()
        with pytest.raises(kvlane.Error, match=f"the store .* {reason}"):
            client.await_version("never", timeout=300)


def test_wrong_settings_are_named(store, monkeypatch):
    with pytest.raises(kvlane.Error, match="token"):
        kvlane.connect(token="another")
    with pytest.raises(kvlane.UsageError, match="describes a job"):
        kvlane.connect(rank=0)
    with pytest.raises(kvlane.UsageError, match="empty"):
        kvlane.connect("")
    monkeypatch.delenv("KVL_STORE")
    with pytest.raises(kvlane.UsageError, match="KVL_STORE"):
        kvlane.connect()
