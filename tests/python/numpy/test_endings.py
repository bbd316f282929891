"""Ctrl-C, and the ways in which a script ends. The test's own process is the other worker."""

import contextlib
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvlane


def one():
    return np.ones(1, np.float32)


def interrupt_when_waiting():
    """Sends SIGINT once the main thread has come to rest in a call of kvlane's."""

    def watch():
        places = []
        while len(places) < 5 or len(set(places[-5:])) > 1 or "kvlane/_" not in places[-1][0]:
            time.sleep(0.02)
            frame = sys._current_frames()[threading.main_thread().ident]
            places.append((frame.f_code.co_filename, frame.f_lineno))
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may have it ignored
    threading.Thread(target=watch, daemon=True).start()


def failure_of(node):
    """Waits for the job to fail."""
    with pytest.raises(kvlane.JobError) as raised:
        node.declare("never set", 1, needs_init=True).start_pull(one()).result(timeout=300)
    return str(raised.value)


WAITS = {
    "push": lambda node, key: key.push(one()),
    "set_updater": lambda node, key: key.set_updater(kvlane.Updater("add")),
    "future": lambda node, key: key.start_push(one()).result(),
    "barrier": lambda node, key: node.barrier(),
    "save": lambda node, key: node.save("saved"),
    "restore": lambda node, key: node.restore("saved"),
    "close": lambda node, key: (key.start_push(one()), node.close()),
}


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait_and_tells_the_job(jobs, wait):
    def worker(wait):
        node = kvlane.Node()
        key = node.declare("key", 1)
        interrupt_when_waiting()
        WAITS[wait](node, key)

    child = jobs.start(worker, wait)
    assert "aborted: KeyboardInterrupt" in failure_of(jobs.join())
    assert jobs.finish(child)[0] == -signal.SIGINT


def test_waits_on_an_open_node_start_no_thread(jobs):
    def worker():
        import _thread

        with kvlane.Node() as node:
            start, _thread.start_new_thread = _thread.start_new_thread, None
            table = node.declare_table("table", 1)
            table.set_updater(kvlane.Updater("add"))
            table.set_steps(3)
            table.push([7], one())
            node.barrier()
            node.save("saved", b"blob")
            assert node.restore("saved") == node.read_blob("saved") == b"blob"
            assert (table.steps(), table.ids().tolist()) == (4, [7])
            node.barrier()
            table.clear()
            table.undeclare()
            node.declare(f"own {node.rank}", 1)
            node.drop(f"own {node.rank}")
            _thread.start_new_thread = start

    jobs.run(worker)


def test_a_signal_handler_can_close_a_node_that_waits_in_a_barrier(jobs):
    def worker():
        node = kvlane.Node()
        interrupt_when_waiting()
        signal.signal(signal.SIGINT, lambda *_: (print("closing", flush=True), node.close()))
        node.barrier()
        assert node.closed

    child = jobs.start(worker)
    with jobs.join() as node:
        assert child.stdout.readline() == "closing\n"
        node.barrier()
    assert jobs.finish(child)[0] == 0


def test_ctrl_c_leaves_a_future_pending(jobs):
    def worker():
        with kvlane.Node() as node:
            future = node.declare("key", 1).start_push(one())
            interrupt_when_waiting()
            with pytest.raises(KeyboardInterrupt):
                future.result()
            node.barrier()
            assert future.result() == 2

    child = jobs.start(worker)
    node = jobs.join()
    node.barrier()
    assert node.declare("key", 1).push(one()) == 2
    assert jobs.finish(child)[0] == 0


def test_ctrl_c_in_open(jobs):
    def worker():
        interrupt_when_waiting()
        kvlane.Node()

    assert jobs.finish(jobs.start(worker, rank=0))[0] == -signal.SIGINT


def test_an_open_that_was_given_up_fails_the_job_if_it_succeeds(jobs):
    def worker():
        interrupt_when_waiting()
        with pytest.raises(KeyboardInterrupt):
            kvlane.Node()
        print("interrupted", flush=True)
        sys.stdin.read()

    child = jobs.start(worker)
    while (line := child.stdout.readline()) != "interrupted\n":
        assert line
    assert "gave up joining" in failure_of(jobs.join())
    assert jobs.finish(child)[0] == 0


@pytest.mark.parametrize("call", ["declare('key', 1)", "drop('key')", "read_blob('saved')"])
def test_ctrl_c_while_the_scheduler_is_stopped(jobs, call):
    def host():
        kvlane.Node()
        os.kill(os.getpid(), signal.SIGSTOP)

    def worker(call):
        node = kvlane.Node()
        sys.stdin.read()
        interrupt_when_waiting()
        eval(f"node.{call}", {"node": node})

    scheduler, child = jobs.start(host, rank=0), jobs.start(worker, call)
    os.waitpid(scheduler.pid, os.WUNTRACED)
    status, output = jobs.finish(child)
    assert status == -signal.SIGINT
    assert "silent" not in output


def test_ctrl_c_in_serve(jobs, monkeypatch):
    def scheduler():
        del os.environ["KVLANE_RANK"]
        with kvlane.Node(role="scheduler") as node:
            interrupt_when_waiting()
            node.serve()

    monkeypatch.setenv("KVLANE_SERVERS", "1")
    child = jobs.start(scheduler)
    with ThreadPoolExecutor() as pool:
        server = pool.submit(jobs.join, 0, role="server")
        nodes = list(pool.map(jobs.join, (0, 1)))
    assert "KeyboardInterrupt in serve" in failure_of(nodes[0])
    with pytest.raises(kvlane.JobError, match="KeyboardInterrupt in serve"):
        server.result().serve()
    assert jobs.finish(child)[0] == -signal.SIGINT


def test_ctrl_c_while_a_close_waits_for_other_workers(jobs):
    def worker():
        node = kvlane.Node()
        interrupt_when_waiting()
        node.close()

    child = jobs.start(worker, rank=0)
    assert "worker 0" in failure_of(jobs.join(rank=1))
    assert jobs.finish(child)[0] == -signal.SIGINT


def test_ctrl_c_while_an_exit_waits_for_other_workers(jobs):
    def worker():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        kvlane.Node()

    child = jobs.start(worker, rank=0)
    node = jobs.join(rank=1)
    assert node.declare("key", 1, uneven=True).push(one()) == 1  # so the other has begun to leave
    child.send_signal(signal.SIGINT)
    assert jobs.finish(child)[0] == -signal.SIGINT


def test_a_script_that_just_ends_leaves_cleanly(jobs):
    def worker():
        node = kvlane.Node()
        array = node.zeros(1)
        array += 1
        future = node.declare("key", 1, uneven=True).start_pushpull(array)
        future.add_done_callback(lambda _: print("the sum is", array[0]))
        busy = node.declare("busy", 1, mode="async")

        def pull_until_refused():
            with pytest.raises(kvlane.UsageError, match="closed"):
                while True:
                    busy.pull()

        threading.Thread(target=pull_until_refused, daemon=True).start()

    child = jobs.start(worker)
    node = jobs.join()
    key = node.declare("key", 1, uneven=True)
    assert [key.push(one()), key.push(one())] == [2, 1]
    node.close()
    assert jobs.finish(child) == (0, "the sum is 2.0\n")


def test_a_whole_job_in_one_script_ends(jobs):
    def both():
        other = threading.Thread(target=lambda: kvlane.Node(rank=1))
        other.start()
        kvlane.Node()
        other.join()

    assert jobs.finish(jobs.start(both, rank=0)) == (0, "")


@pytest.mark.parametrize(
    ("block", "error", "reason", "status"),
    [
        (False, "RuntimeError('the loss is NaN')", "RuntimeError: the loss is NaN", 1),
        (True, "RuntimeError('the loss is NaN')", "RuntimeError: the loss is NaN", 1),
        (False, "SystemExit(3)", "exit status 3", 3),
        (True, "SystemExit(3)", "SystemExit: 3", 3),
    ],
)
def test_a_script_that_dies_fails_the_job_with_the_reason(jobs, block, error, reason, status):
    def worker(block, error):
        node = kvlane.Node()
        if block or not error.startswith("SystemExit"):  # which can't be seen before the wait
            node.declare("key", 1).start_push(one())
        with node if block else contextlib.nullcontext():
            raise eval(error)

    child = jobs.start(worker, block, error)
    assert f"aborted: {reason}" in failure_of(jobs.join())
    assert jobs.finish(child)[0] == status


def test_a_failure_that_a_script_never_met_is_its_exit_status(jobs):
    def worker():
        kvlane.Node()

    child = jobs.start(worker, rank=0)
    jobs.join(rank=1).abort("disk full")
    status, output = jobs.finish(child)
    assert status == 1
    assert "disk full" in output.splitlines()[-1]
