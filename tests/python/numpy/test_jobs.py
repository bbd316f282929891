"""Every kind of call, between processes."""

import dataclasses
import pathlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvlane
from kvlane import Op, Updater


def full(count, value, dtype="float32"):
    return np.full(count, value, dtype)


def test_sums_of_every_kind_of_memory(jobs, transport):
    def worker(transport):
        with kvlane.Node() as node:
            assert (node.role, node.num_workers, node.num_servers) == ("worker", 2, 2)
            assert [node.transport(0), node.transport(1)] == [transport, transport]
            assert (node.num_members, node.member_rank) == (2, node.rank)
            for count in 1, 1000, 300_001:
                key = node.declare(f"sum of {count}", count)
                ramp = np.arange(count, dtype=np.float32)
                registered = np.empty_like(ramp)
                node.register(registered)
                for array in np.empty_like(ramp), node.zeros(count + 3)[3:], registered:
                    array[:] = ramp * (node.rank + 1)
                    assert key.pushpull(array) == 2
                    assert (array == ramp * 3).all()
                    array[:] = 0
                    assert (key.pull(array) == ramp * 3).all()
                node.unregister(registered)

            for dtype in "float64", "float16", "int32", "int64", "int8", "uint8":
                key = node.declare(dtype, (2, 3), np.dtype(dtype), reduce="mean")
                key.push(full(6, 2 + 4 * node.rank, dtype))
                mean = key.pull()
                assert (mean.dtype, mean.tolist()) == (dtype, [[4, 4, 4], [4, 4, 4]])

            links = node.counters()
            assert {(link.role, link.rank, link.transport) for link in links} == {
                ("server", 0, transport),
                ("server", 1, transport),
            }
            assert sum(link.bytes_sent for link in links) >= 3 * 4 * 301_002

    jobs.run(worker, transport, servers=2, transport=transport)


def test_rounds_ranges_and_batches(jobs, transport):
    def worker():
        with kvlane.Node() as node:
            key = node.declare("key", 8, needs_init=True)
            start = full(8, 5 * node.rank)
            key.broadcast(start, root=1)
            assert start.tolist() == [5] * 8
            key.push(full(2, 1), offset=3, priority=7)
            assert key.pull(full(4, 0), offset=2).tolist() == [5, 2, 2, 5]

            assert key.push(full(8, 9) if node.rank else None) == 1
            result = full(8, 0)
            assert key.pushpull(None, result) == 0
            assert result.tolist() == [9] * 8

            with pytest.raises(kvlane.UsageError, match='"key"'):
                key.push(full(2, 1), offset=node.rank)

            once = node.declare("once", 1, mode="async", update="add")
            winners = node.declare("winners", 1)
            winners.push(full(1, once.set_once(full(1, 10))))
            assert winners.pull()[0] == 1
            once.push(full(1, 1))
            node.barrier()
            assert once.pull()[0] == 12

            keys = [node.declare(f"part {i}", 3) for i in range(100)]
            arrays = [full(3, i) for i in range(100)]
            ops = [Op("pushpull", *pair, priority=-1) for pair in zip(keys, arrays)]
            last = [Op("push", key, result if node.rank else None), Op("pull", key, dst=start)]
            future = node.submit((ops[::-1] if node.rank else ops) + last)
            assert future.contributors == (2,) * 100 + (1, 0)
            assert future.result() == 2
            assert [array[0] for array in arrays] == list(range(0, 200, 2))
            assert start.tolist() == [9] * 8

    jobs.run(worker, transport=transport)


def test_tables(jobs, transport):
    def worker():
        with kvlane.Node() as node:
            table = node.declare_table("rows", 2, update="add")
            assert table.push([7, 2**64 - 1, 7, node.rank], full((4, 2), 1)) == 2
            assert table.pull([7, -1, 3])[:, 0].tolist() == [4, 2, 0]
            assert table.pull(range(3))[:, 0].tolist() == [1, 1, 0]
            assert table.pull(range(7, -1, -7))[:, 0].tolist() == [4, 1]
            assert table.pull(np.array([[7], [0]], np.int32)).tolist() == [[[4, 4]], [[1, 1]]]
            assert table.pull([]).shape == (0, 2)
            assert table.push([], full((0, 2), 0) if node.rank else None) == 1

            rows = full((1, 2), 10)
            assert table.start_pushpull(np.array([7]), rows).result() == 2
            assert rows.tolist() == [[24, 24]]
            node.barrier()
            mine = [100 + node.rank]
            node.submit([Op("set", table, rows, ids=mine)]).result()
            assert table.pull(mine).tolist() == [[24, 24]]

            drawn = [
                node.declare_table(f"seed {seed}", 64, init_range=0.5, seed=seed).pull([3])
                for seed in (1, 2**63)
            ]
            assert 0.25 < abs(drawn[0]).max() <= 0.5
            assert (drawn[0] != drawn[1]).any()

    jobs.run(worker, servers=2, transport=transport)


def test_updaters_and_checkpoints(jobs, transport):
    def worker(resumes):
        with kvlane.Node() as node:
            key = node.declare("weights", 4)
            sgd = Updater("sgd", learning_rate=0.5, momentum=0.5, pytorch=True)
            if resumes:
                assert node.restore(pathlib.Path("saved")) == b"from rank 0" * 1000
                assert key.pull().tolist() == [-1.75] * 4
                key.push(full(4, 1))  # the momentum becomes 3.5
                assert key.pull().tolist() == [-2.625] * 4
                return
            with pytest.raises(kvlane.NoCheckpointError, match="saved"):
                node.restore("saved")
            with pytest.raises(kvlane.UsageError, match="learning_rate"):
                key.set_updater(Updater("sgd", learning_rate=node.rank + 1))
            key.set_updater(sgd)
            key.push(full(4, 1))
            key.start_set_updater(dataclasses.replace(sgd, learning_rate=0.25))
            key.start_push(full(4, 1))
            node.save("saved", b"from rank %d" % node.rank * 1000)

    jobs.run(worker, False, transport=transport)
    jobs.run(worker, True, servers=2, transport=transport)


def test_threads_share_a_node(jobs, transport):
    def worker():
        def count(key):
            called = threading.Semaphore(0)
            for step in range(150):
                array = full(5, step)
                if step % 3:
                    key.pushpull(array)
                else:
                    key.start_pushpull(array).add_done_callback(lambda _: called.release())
                    called.acquire()
                assert array.tolist() == [2 * step] * 5

        with kvlane.Node() as node, ThreadPoolExecutor(4) as pool:
            keys = list(pool.map(lambda i: node.declare(f"thread {i}", 5), range(4)))
            list(pool.map(count, keys))

    jobs.run(worker, transport=transport)


def test_python_plays_every_role(jobs, transport):
    def program():
        with kvlane.Node() as node:
            node.barrier("worker", "server", "scheduler")
            if node.role == "worker":
                assert node.declare("key", 1).pushpull(full(1, 1)) == 2
                with pytest.raises(kvlane.UsageError, match="servers and the scheduler"):
                    node.serve()
            else:
                with pytest.raises(kvlane.UsageError, match=node.role):
                    node.declare("key", 1)
                with pytest.raises(kvlane.UsageError, match=node.role):
                    node.zeros(1)
                node.serve()
                pathlib.Path(node.role).write_text(repr(node))

    jobs.run(program, transport=transport, flags=["--all-roles"])
    assert (jobs.folder / "server").read_text() == "<kvlane.Node server 0>"
    assert (jobs.folder / "scheduler").read_text() == "<kvlane.Node scheduler 0>"
