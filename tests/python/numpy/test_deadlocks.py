"""Python's waits, which go in slices and beside threads that only compute, prove deadlocks too."""

import errno
import threading
import time

import numpy as np
import pytest

import kvlane

ONE = np.ones(1, "f")


@pytest.mark.parametrize("other", ["barrier", "push", "save", "close"])
def test_workers_that_wait_for_each_other_are_told_where(jobs, other):
    def worker(other):
        node = kvlane.Node()
        first, second = node.declare("first", 1), node.declare("second", 1)
        called = threading.Event()
        first.start_pull(np.ones(1, "f")).add_done_callback(lambda _: called.set())
        called.wait()
        calls = {
            "barrier": node.barrier,
            "push": lambda: second.push(ONE),
            "save": lambda: node.save("run"),
            "close": lambda: (second.start_push(ONE), node.close()),
        }
        with pytest.raises(kvlane.JobError, match=r'deadlock: .*push of key "first"') as caught:
            calls[other]() if node.rank else first.push(ONE)
        assert caught.value.errno == errno.EDEADLK

    children = [jobs.start(worker, other, rank=rank) for rank in range(2)]
    assert [jobs.finish(child)[0] for child in children] == [0, 0]


def test_a_wait_that_a_thread_or_a_time_out_ends_is_no_deadlock(jobs):
    def worker():
        with kvlane.Node() as node:
            key = node.declare("w", 1)
            if node.rank:
                threading.Thread(target=lambda: (time.sleep(1), key.push(ONE))).start()
            else:
                key.push(ONE)
            node.barrier()
            if node.rank:
                node.barrier()
                key.push(ONE)
            else:
                push = key.start_push(ONE)
                with pytest.raises(TimeoutError):
                    push.result(timeout=1)
                node.barrier()
                assert push.result() == 2

    jobs.run(worker)
