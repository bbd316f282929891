"""Futures, their callbacks, and the arrays that they hold."""

import gc
import queue
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvlane

LIMIT = 300


class Pair:
    """Two workers in this process. A push of the first is pending until the second pushes."""

    def __init__(self, jobs):
        with ThreadPoolExecutor(2) as pool:
            self.node, self.other = pool.map(jobs.join, (1, 0))
        self.key, self.other_key = (
            node.declare("key", 4, uneven=True) for node in (self.node, self.other)
        )

    def release(self):
        self.other_key.push(ones())


@pytest.fixture
def pair(jobs):
    return Pair(jobs)


def ones():
    return np.ones(4, np.float32)


def test_a_time_out_leaves_the_future_pending(pair):
    values = ones()
    future = pair.key.start_pushpull(values)
    assert not future.done()
    for wait in future.result, future.exception:
        with pytest.raises(TimeoutError):
            wait(0.01)
    with pytest.raises(kvlane.UsageError, match="pending"):
        pair.key.undeclare()
    pair.release()
    assert (future.result(), future.result(), future.exception()) == (2, 2, None)
    assert future.done()
    assert values.tolist() == [2] * 4
    assert pair.node.submit([]).contributors == ()


def test_a_dropped_future_keeps_its_array_until_it_is_done(pair):
    values = ones()
    watch = weakref.ref(values)
    pair.key.start_pushpull(values)
    del values
    gc.collect()
    assert watch() is not None
    pair.release()
    assert pair.key.pull().tolist() == [2] * 4
    assert watch() is None


def test_a_program_that_never_waits_gets_its_arrays_back(node):
    key, values = node.declare("key", 4), ones()
    watch = weakref.ref(values)
    key.start_push(values)
    del values
    for _ in range(100_000):
        if watch() is None:
            break
        key.start_push(None)
    assert watch() is None


def test_callbacks_run_with_nobody_waiting(pair, caplog):
    calls = queue.Queue()
    future = pair.key.start_push(ones())
    future.add_done_callback(lambda _: 1 / 0)
    future.add_done_callback(lambda done: calls.put((done.result(), pair.key.pull().tolist())))
    assert calls.empty()
    pair.release()
    assert calls.get(timeout=LIMIT) == (2, [2] * 4)
    assert "ZeroDivisionError" in caplog.text

    future.add_done_callback(lambda _: calls.put(threading.current_thread()))
    assert calls.get_nowait() is threading.current_thread()

    updater = kvlane.Updater("add")
    pair.key.start_set_updater(updater).add_done_callback(calls.put)
    pair.other_key.set_updater(updater)
    assert calls.get(timeout=LIMIT).exception() is None


@pytest.mark.parametrize("updates", [False, True])
def test_many_threads_wait_for_one_future(pair, updates):
    def start(key):
        return key.start_set_updater(kvlane.Updater("add")) if updates else key.start_push(ones())

    future = start(pair.key)
    with ThreadPoolExecutor(3) as pool:
        waits = [pool.submit(future.exception, LIMIT) for _ in range(3)]
        start(pair.other_key).result()
        assert [wait.result() for wait in waits] == [None] * 3


def test_a_failed_job_reaches_futures_and_callbacks(pair):
    calls = queue.Queue()
    future = pair.key.start_push(ones())
    future.add_done_callback(lambda done: calls.put(done.exception()))
    pair.other.abort("out of data")
    assert "out of data" in str(calls.get(timeout=LIMIT))
    with pytest.raises(kvlane.JobError, match="out of data"):
        future.result()
    assert pair.node.counters()
    pair.node.close()  # the failure has been told


def test_close_waits_for_operations_and_callbacks(pair):
    values, calls = ones(), []
    pair.key.start_pushpull(values).add_done_callback(calls.append)
    with ThreadPoolExecutor() as pool:
        closing = pool.submit(pair.node.close)
        while not pair.node.closed:
            threading.Event().wait(0.001)
        pair.release()
        closing.result()
    assert (values.tolist(), len(calls)) == ([2] * 4, 1)
    assert pair.other_key.push(ones()) == 1


def test_close_raises_a_failure_that_nobody_looked_at(pair):
    pair.key.start_push(ones()[:2], offset=0)
    with pytest.raises(kvlane.UsageError) as told:
        pair.release()
    with pytest.raises(kvlane.UsageError) as raised:
        pair.node.close()
    assert str(raised.value) == str(told.value)
    assert pair.node.closed


@pytest.mark.parametrize("dropped", [1, 100])
def test_a_failure_that_was_looked_at_hides_no_other(node, dropped):
    kept = [node.start_delete(f"kept {number}") for number in range(40)]
    node.start_put("kept 39", b"").result()
    for _ in range(dropped):
        node.start_delete("dropped")
        node.start_put("dropped", b"").result()
        node.delete("dropped")
    assert all(each.exception() for each in kept)
    with pytest.raises(kvlane.NoObjectError, match="dropped"):
        node.close()


def test_a_callback_may_close_the_node(pair):
    closed = threading.Event()
    pair.key.start_push(ones()).add_done_callback(lambda _: (pair.node.close(), closed.set()))
    pair.release()
    assert closed.wait(LIMIT)
    assert pair.other_key.push(ones()) == 1
