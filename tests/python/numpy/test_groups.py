"""Groups and collectives, against NumPy's own results."""

import array
import errno
import functools
import gc
import os
import queue
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvlane
from kvlane import GroupOp

LIMIT = 300
FOLDS = {
    "sum": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "product": np.multiply,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
# Empty, small enough to ride with the call, and several chunks with a ragged end.
COUNTS = 0, 5, 100_003


def values(rank, count, dtype="float32"):
    random = np.random.default_rng([rank, count])
    if np.dtype(dtype).kind in "iu":
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, count, dtype)
    return random.standard_normal(count).astype(dtype)


def reduced(arrays, reduce):
    """In rank order, and for float16 in float32."""
    dtype = arrays[0].dtype
    wide = [each.astype(np.float32) if dtype == np.float16 else each for each in arrays]
    if reduce == "mean":
        return (functools.reduce(np.add, wide) / wide[0].dtype.type(len(wide))).astype(dtype)
    return functools.reduce(FOLDS[reduce], wide).astype(dtype)


def assert_bits(got, expected):
    assert got.dtype == expected.dtype
    assert got.tobytes() == expected.tobytes()


def calls_of(group, blocking):
    """Gives a function that makes a call in one of its two forms."""

    def call(name, *arguments, **keywords):
        if blocking:
            return getattr(group, name)(*arguments, **keywords)
        future = getattr(group, f"start_{name}")(*arguments, **keywords)
        return future.received[0] if name == "recv" else future.result(LIMIT)

    return call


def check_reductions(group, call):
    for dtype in "float32", "float64", "float16", "int32", "int64", "int8", "uint8":
        is_float = dtype.startswith("float")
        for reduce in ["sum", "mean", "min", "max", "product"] if is_float else FOLDS:
            for count in COUNTS if reduce == "sum" else COUNTS[1:2]:
                inputs = [values(rank, group.size * count, dtype) for rank in range(group.size)]
                expected, mine = reduced(inputs, reduce), inputs[group.rank].copy()
                whole, block = np.empty_like(mine), np.empty(count, dtype)
                call("allreduce", mine, whole, reduce=reduce)
                call("reduce_scatter", mine, block, reduce=reduce)
                assert_bits(mine, inputs[group.rank])
                call("allreduce", mine, reduce=reduce)
                assert_bits(whole, expected)
                assert_bits(mine, expected)
                assert_bits(block, expected.reshape(group.size, count)[group.rank])


def check_moves(group, call):
    members, me = range(group.size), group.rank
    for count in COUNTS:
        everyones = np.stack([values(rank, count, "int16") for rank in members])
        gathered = np.zeros_like(everyones)
        gathered[me] = everyones[me]
        call("allgather", gathered[me], gathered)
        assert_bits(gathered, everyones)

        shared = everyones[me].copy()
        call("broadcast", shared, group.size - 1)
        assert_bits(shared, everyones[-1])

        sends = [values(me, count * to) for to in members]
        receives = [np.empty(count * me, np.float32) for _ in members]
        call("alltoall", [None, *sends[1:]], receives)
        for sender in members:
            assert_bits(receives[sender], values(sender, count * me))

        following, previous = (me + 1) % group.size, (me - 1) % group.size
        room = np.zeros(count + 1, np.int16)
        sent = group.start_send(everyones[me], following, tag=7)
        assert call("recv", room, tag=7) == (previous, 2 * count)
        call("barrier")
        sent.result(LIMIT)
        assert_bits(room, np.append(everyones[previous], np.int16(0)))


def test_every_call_matches_numpy(jobs, transport):
    def worker(transport):
        with kvlane.Node() as node:
            with node.group("all") as group:
                assert (group.rank, group.size, group.ranks) == (node.rank, 3, (0, 1, 2))
                for blocking in True, False:
                    check_reductions(group, calls_of(group, blocking))
                    check_moves(group, calls_of(group, blocking))
                assert group.transport((group.rank + 1) % 3) == transport
            assert group.closed
            if node.rank != 1:
                pair = node.group("pair", [2, 0])
                assert pair.rank == 1 - node.rank // 2
                check_moves(pair, calls_of(pair, True))

    jobs.run(worker, transport, workers=3, servers=0, transport=transport)


class Pair:
    """Two workers in this process. A call of the first is pending until the second makes it."""

    def __init__(self, jobs):
        with ThreadPoolExecutor(2) as pool:
            self.node, self.other_node = pool.map(jobs.join, (1, 0))
        self.group, self.other = (
            node.group("pair", [1, 0]) for node in (self.node, self.other_node)
        )

    def both(self, call):
        """Gives what `call` does for each member."""
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(call, (self.group, self.other)))


@pytest.fixture
def pair(jobs):
    return Pair(jobs)


def ones():
    return np.ones(4, np.float32)


def test_a_job_of_one(node):
    group, result = node.group("alone"), np.zeros(4, np.float32)
    group.allreduce(ones(), result, reduce="mean")
    assert result.tolist() == [1] * 4
    assert group.submit([]).received == ()


class Exported:
    """Has DLPack alone, as a tensor does."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_kinds_of_array(pair):
    def member(group):
        numbers = array.array("q", [group.rank + 1])
        tensor, own = ones(), group.node.zeros(4)
        own += 1
        waves, flags = np.array([1j + group.rank]), np.array([True, bool(group.rank)])
        bits = (ones().view(np.uint32) >> 16).astype(np.uint16)
        for each in numbers, Exported(tensor), own, waves:
            group.allreduce(each)
        group.allreduce(flags, reduce="and")
        group.allreduce(bits, dtype="bfloat16")
        assert (numbers[0], waves[0], flags.tolist()) == (3, 1 + 2j, [True, False])
        halves = (bits.astype(np.uint32) << 16).view(np.float32)
        assert tensor.tolist() == own.tolist() == halves.tolist() == [2] * 4

        text = bytearray(4) if group.rank else b"text"
        group.broadcast(text)
        assert text == b"text"

    pair.both(member)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda g: g.allreduce(ones()[::2]), 'allreduce of group "pair": src is not contiguous'),
        (lambda g: g.allreduce(b"1234"), "src is read-only"),
        (lambda g: g.allreduce(ones(), ones()[:3]), "src has 4 elements, but dst has 3"),
        (lambda g: g.allreduce(ones(), np.ones(4, "i4")), "float32, but dst of int32"),
        (lambda g: g.allreduce(np.ones(4, "u2")), 'uint16; .* pass dtype="bfloat16"'),
        (lambda g: g.allreduce(ones(), dtype="int32"), "float32, but dtype is int32"),
        (lambda g: g.allreduce(np.ones(4, "?")), "bool has only: min, max"),
        (lambda g: g.allreduce(np.ones(4, ">f4")), "byte order"),
        (lambda g: g.allreduce(ones(), reduce="median"), "must be one of: sum, mean, min"),
        (lambda g: g.allreduce(ones(), reduce="xor"), "integer"),
        (lambda g: g.allreduce((both := np.ones(5))[:4], both[1:]), "overlap"),
        (lambda g: g.reduce_scatter(ones(), ones()), "dst has 4 for each of 2 members"),
        (lambda g: g.allgather(ones(), ones()), "src has 4 for each of 2 members"),
        (lambda g: g.broadcast(np.array([None])), "a type or byte order that kvlane lacks"),
        (lambda g: g.broadcast(b"1234", 1), "the array is read-only"),
        (lambda g: g.broadcast(ones(), 2), "the member is 2, but must be 0 to 1"),
        (lambda g: g.alltoall([None], [None] * 2), "sends has 1 arrays, but must have 2"),
        (lambda g: g.alltoall([None] * 2, [None, b"1"]), r"receives\[1\] is read-only"),
        (lambda g: g.recv(ones(), -1), "the member is -1"),
        (lambda g: g.send(ones(), 1, tag=2**32), "tag is 4294967296"),
        (lambda g: g.submit([GroupOp("barrier"), GroupOp("recv", ones())]), "src must be None"),
        (lambda g: g.submit([GroupOp("gather")]), "must be one of: allreduce"),
        (lambda g: g.transport(2), "has ranks 0 to 1"),
        (lambda g: g.node.group("other", timeout=0), "timeout is 0"),
        (lambda g: g.node.group("other", [0]), "other"),
        (lambda g: g.node.declare("key", 1, reduce="max"), "must be one of: sum, mean$"),
    ],
)
def test_a_bad_call_starts_nothing(pair, call, complaint):
    with pytest.raises(kvlane.UsageError, match=complaint):
        call(pair.group)
    mine = ones()
    future = pair.group.start_allreduce(mine)
    pair.other.allreduce(ones())
    future.result(LIMIT)
    assert mine.tolist() == [2] * 4


def test_members_that_disagree_are_told_and_go_on(pair):
    def member(group):
        mine = ones()
        with pytest.raises(kvlane.UsageError, match=r"(?s)(?=.*sum)(?=.*max)"):
            group.allreduce(mine, reduce="max" if group.rank else "sum")
        group.allreduce(mine)
        return mine.tolist()

    assert pair.both(member) == [[2] * 4] * 2


def test_a_message_that_doesnt_fit_stays(pair):
    sent, room = pair.other.start_send(b"12345", 0), bytearray(8)
    with pytest.raises(kvlane.UsageError):
        pair.group.recv(bytearray(4), 1)
    assert pair.group.recv(room, 1) == kvlane.Received(source=1, nbytes=5)
    assert (room, sent.exception(LIMIT)) == (b"12345\0\0\0", None)


def test_a_batch(pair):
    def member(group):
        arrays, room = [values(group.rank, count) for count in range(200)], bytearray(2)
        future = group.submit(
            [
                GroupOp("recv", dst=room),
                *(GroupOp("allreduce", each) for each in arrays),
                GroupOp("send", bytes([group.rank + 1]), peer=1 - group.rank),
            ]
        )
        assert future.received == ((1 - group.rank, 1),)
        assert room[0] == 2 - group.rank
        for count, each in enumerate(arrays):
            assert_bits(each, values(0, count) + values(1, count))

    pair.both(member)


def test_an_op_goes_on_and_calls_back_with_nobody_waiting(pair):
    mine, calls = np.ones(1 << 20), queue.Queue()
    watch = weakref.ref(mine)
    pair.group.start_allreduce(mine).add_done_callback(lambda done: calls.put(done.exception()))
    del mine
    gc.collect()
    assert watch() is not None
    assert calls.empty()
    pair.other.allreduce(theirs := np.ones(1 << 20))
    assert calls.get(timeout=LIMIT) is None
    assert (theirs == 2).all()
    assert watch() is None


def test_callbacks_run_while_another_thread_is_in_a_blocking_call(pair):
    calls = queue.Queue()
    with ThreadPoolExecutor() as pool:
        blocked = pool.submit(pair.group.recv, bytearray(1))
        time.sleep(0.1)  # so that it is likely to be the oldest
        pair.group.start_barrier().add_done_callback(calls.put)
        pair.other.barrier()
        try:
            assert calls.get(timeout=LIMIT).exception() is None
        finally:
            pair.other.send(b"1", 0)
        assert blocked.result() == (1, 1)


def test_a_time_out_names_the_missing_member_and_spares_the_job(pair):
    pair.both(kvlane.Group.barrier)
    pair.group.timeout = 0.05
    with pytest.raises(kvlane.GroupError, match="worker 0") as raised:
        pair.group.allreduce(ones())
    assert raised.value.errno == errno.ETIMEDOUT
    with pytest.raises(kvlane.GroupError):
        pair.other.recv(ones())
    pair.both(lambda group: group.node.barrier())


def test_an_abort_ends_the_waits_of_every_thread(pair):
    pair.both(kvlane.Group.barrier)
    pair.group.start_recv(ones())  # Its failure is no news to close.
    with ThreadPoolExecutor() as pool:
        waits = [pool.submit(group.recv, ones()) for group in (pair.group, pair.other)]
        pair.group.abort("out of data")
        own, others = (wait.exception(LIMIT) for wait in waits)
    assert (type(own), own.errno) == (kvlane.GroupError, errno.ECANCELED)
    assert (type(others), others.errno) == (kvlane.GroupError, errno.ECONNRESET)
    assert "out of data" in str(others)
    pair.node.close()


def test_an_exception_in_a_with_block_reaches_the_others(pair):
    pair.both(kvlane.Group.barrier)
    with pytest.raises(KeyError), pair.group as group:
        group.start_recv(ones())
        raise KeyError("no such batch")
    with pytest.raises(kvlane.GroupError, match="KeyError: 'no such batch'"):
        pair.other.barrier()


@pytest.mark.parametrize("ending", ["group", "dropped", "node"])
def test_a_member_finishes_its_ops_and_leaves(pair, ending):
    mine = ones()
    future = pair.group.start_allreduce(mine)
    with ThreadPoolExecutor() as pool:
        if ending == "dropped":
            del pair.group
        else:
            closing = pool.submit(getattr(pair, ending).close)
            while not pair.group.closed:
                time.sleep(0.001)
            with pytest.raises(kvlane.UsageError, match="was closed"):
                pair.group.barrier()
        pair.other.allreduce(ones())
        future.result(LIMIT)
        del future
        if ending != "dropped":
            closing.result()
            pair.group.close()
            pair.group.abort()
    assert mine.tolist() == [2] * 4
    with pytest.raises(kvlane.GroupError, match="worker 1") as raised:
        pair.other.barrier()
    assert raised.value.errno == errno.ENOTCONN


def test_close_raises_a_failure_that_nobody_looked_at(pair):
    pair.group.start_barrier()
    with pytest.raises(kvlane.UsageError):
        pair.other.allreduce(ones())
    with pytest.raises(kvlane.UsageError, match="barrier"):
        pair.node.close()


def test_a_death_names_the_member(jobs):
    def worker():
        group = kvlane.Node().group("all")
        group.barrier()
        group.recv(ones())

    child = jobs.start(worker)
    group = jobs.join().group("all")
    group.barrier()
    future = group.start_allreduce(ones())
    child.kill()
    with pytest.raises(kvlane.GroupError, match="worker 1"):
        future.result(LIMIT)


def signal_in(function_name):
    """Sends SIGINT once the main thread has come to rest in that function."""

    def watch():
        seen = 0
        while seen < 5:
            time.sleep(0.02)
            frame = sys._current_frames()[threading.main_thread().ident]
            seen = seen + 1 if frame.f_code.co_name == function_name else 0
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=watch, daemon=True).start()


@pytest.mark.parametrize("wait", ["recv", "close"])
def test_ctrl_c_fails_the_group_but_not_the_job(jobs, wait):
    def worker(wait):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with kvlane.Node() as node:
            group = node.group("all")
            group.barrier()
            group.start_recv(ones())
            signal_in("_run" if wait == "recv" else "close")
            with pytest.raises(KeyboardInterrupt):
                group.recv(ones()) if wait == "recv" else group.close()
            node.barrier()

    child = jobs.start(worker, wait)
    with jobs.join() as node:
        group = node.group("all")
        group.barrier()
        with pytest.raises(kvlane.GroupError, match="KeyboardInterrupt"):
            group.recv(ones())
        node.barrier()
    assert jobs.finish(child)[0] == 0


def test_a_signal_handler_can_close_a_node_that_waits_in_a_collective(jobs):
    def worker():
        node = kvlane.Node()
        signal.signal(signal.SIGINT, lambda *_: (print("closing", flush=True), node.close()))
        signal_in("_run")
        node.group("all").barrier()
        assert node.closed

    child = jobs.start(worker)
    with jobs.join() as node:
        assert child.stdout.readline() == "closing\n"
        node.group("all").barrier()
    assert jobs.finish(child)[0] == 0


def test_a_forked_child_leaves_the_group_alone(jobs):
    def worker():
        with kvlane.Node() as node:
            group = node.group("all")
            future = group.start_barrier()
            if not (child := os.fork()):
                with pytest.raises(kvlane.UsageError, match="parent"):
                    group.barrier()
                group.abort()
                group.close()
                del group, future
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
            group.allreduce(mine := ones())
            assert (future.exception(), mine[0]) == (None, 2)

    jobs.run(worker, servers=0)
