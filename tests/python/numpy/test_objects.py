"""Objects: put, get and the rest, and what Python adds to the C calls."""

import errno
import gc
import os
import pickle
import queue
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvlane
from kvlane import ObjectInfo, UsageError

LIMIT = 300
LARGE = (3 << 20) + 5


def noise(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Spy:
    """Counts a node's round trips, and runs something after each."""

    def __init__(self, node, after=lambda: None):
        self.handle, self.after, self.trips = node._handle, after, 0
        node._handle = self

    def __getattr__(self, name):
        return getattr(self.handle, name)

    def run_objects(self, *ops):
        outcomes = self.handle.run_objects(*ops)
        self.trips += 1
        self.after()
        return outcomes


@pytest.fixture
def pair(jobs):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(jobs.join, (1, 0)))


def test_every_size_goes_between_processes(jobs, transport):
    def worker():
        sizes = [0, 1, 4096, 65536, 65537, LARGE, 70_000, 17 << 20, 3]
        with kvlane.Node() as node:
            mine, theirs = f"from {node.rank}", f"from {1 - node.rank}"
            shared = node.zeros(max(sizes), "uint8")
            for size in sizes:
                data, expected = noise(size, node.rank), noise(size, 1 - node.rank)
                shared[: size // 2] = np.frombuffer(data, "uint8", size // 2)
                version = node.put(mine, [shared[: size // 2], data[size // 2 :]])
                assert node.stat(mine) == ObjectInfo(mine, version, size)
                node.barrier()
                assert node.get(theirs) == expected
                assert node.get(theirs, shared).nbytes == size
                assert shared[:size].tobytes() == expected
                node.barrier()

    jobs.run(worker, servers=2, transport=transport)


def test_data_is_any_buffer_or_a_list_of_them(node):
    numbers = np.arange(12, dtype="f8").reshape(3, 4)
    dates = np.array(["2024-02-29"], "datetime64[D]")
    records = np.array([(1, 2.5)], [("Ox", ">i2"), ("y", "f4")])
    parts = [b"ab", bytearray(b"c"), memoryview(b"de"), numbers, dates, records, b"", np.int32(7)]
    whole = b"".join(part.tobytes() if hasattr(part, "tobytes") else part for part in parts)
    for data, expected in [
        (parts, whole),
        (tuple(parts), whole),
        ([], b""),
        (OnlyDLPack(numbers), numbers.tobytes()),
    ]:
        node.put("naïve/名", data)
        assert node.get("naïve/名") == expected

    version = node.put("x", [b"head", numbers])
    head, body, spare = bytearray(4), np.zeros_like(numbers), bytearray(b"same")
    assert node.get("x", [head, OnlyDLPack(body), spare]) == ("x", version, 100)
    assert (head, spare) == (b"head", b"same") and (body == numbers).all()


def test_a_small_get_takes_one_round_trip_and_so_does_a_repeated_one(node):
    node.put_many({"small": noise(65536), "large": noise(LARGE)})
    spy = Spy(node)
    for name, trips in ("small", 1), ("large", 3), ("large", 4), ("small", 5):
        assert node.get(name) == noise(LARGE if name == "large" else 65536)
        assert spy.trips == trips


@pytest.mark.parametrize(
    "get", [kvlane.Node.get, lambda node, name: node.get_many([name])[0]], ids=["one", "many"]
)
def test_a_get_catches_up_with_an_object_that_grows(pair, get):
    reader, writer = pair
    versions = [bytes([count]) * (100_000 + count) for count in range(20)]
    coming = iter(versions)
    writer.put("log", next(coming))
    Spy(reader, lambda: writer.put("log", next(coming)))
    assert get(reader, "log") in versions[2:4]


def test_ranges(node):
    data = noise(LARGE)
    version = node.put("x", data)
    assert node.get("x", offset=5, nbytes=10) == data[5:15]
    assert node.get("x", nbytes=3) == data[:3]
    assert node.get("x", offset=7) == node.get("x", offset=7, nbytes=2**62) == data[7:]
    assert node.get("x", offset=LARGE) == node.get("x", nbytes=0) == b""
    first, second = bytearray(2), bytearray(b"....")
    assert node.get("x", [first, second], offset=LARGE - 5) == ("x", version, LARGE)
    assert first + second == data[-5:] + b"."
    with pytest.raises(UsageError) as raised:
        node.get("x", offset=LARGE + 1)
    assert raised.value.errno == errno.ERANGE


def test_a_missing_name_is_a_key_error(node):
    calls = [node.get, node.stat, node.delete, node.open, lambda name: node.get(name, offset=1)]
    calls += [lambda name: node.start_get(name, bytearray()).result()]
    calls += [lambda name, call=call: call([name] * 2) for call in (node.get_many, node.stat_many)]
    node.put("gone", b"1")
    node.delete("gone")
    for call in calls:
        with pytest.raises(KeyError, match='"gone"') as raised:
            call("gone")
    error = pickle.loads(pickle.dumps(raised.value))
    assert isinstance(error, kvlane.NoObjectError) and error.errno == errno.ENOENT
    assert str(error) == error.args[0]
    node.delete("gone", missing_ok=True)


def test_bad_arguments_change_nothing(node):
    node.put("x", b"before")
    out, objects = bytearray(b"small"), np.array([None])
    for kind, message, call in [
        (TypeError, "name must be a str, not bytes", lambda: node.put(b"x", b"")),
        (UsageError, "name", lambda: node.put("", b"")),
        (UsageError, "name", lambda: node.put("x\0y", b"")),
        (UsageError, "name", lambda: node.get("\ud800")),
        (UsageError, "255", lambda: node.put("x" * 256, b"")),
        (TypeError, "data must be an array .* not str", lambda: node.put("x", "text")),
        (TypeError, "not NoneType", lambda: node.put("x", None)),
        (TypeError, "not int", lambda: node.put("x", [b"a", 1])),
        (UsageError, 'object "x": data is not contig', lambda: node.put("x", np.ones(4)[::2])),
        (UsageError, "pointers", lambda: node.put("x", objects)),
        (UsageError, "pointers", lambda: node.get("x", objects)),
        (UsageError, "out is read-only", lambda: node.get("x", b"123456")),
        (UsageError, '"x"', lambda: node.get("x", out)),
        (UsageError, "offset is -1", lambda: node.get("x", offset=-1)),
        (UsageError, "nbytes is -1", lambda: node.get("x", nbytes=-1)),
        (UsageError, "can't go with out", lambda: node.get("x", out, nbytes=1)),
        (UsageError, "out is None", lambda: node.start_get("x", None)),
        (UsageError, "nan", lambda: node.await_version("x", timeout=float("nan"))),
        (UsageError, "name", lambda: node.put_many([("x", b"after"), ("", b"")])),
        (UsageError, "2 names, but 1", lambda: node.get_many(["x", "x"], [out])),
        (TypeError, "not one str", lambda: node.delete_many("x")),
    ]:
        with pytest.raises(kind, match=message):
            call()
    assert node.get("x") == b"before" and out == b"small"


def test_batches_and_lists(node):
    items = {f"item/{number:04}": noise(number % 7, number) for number in range(2048)}
    items["item/0300"] = noise(LARGE)
    versions = node.put_many(items)
    node.put_many([("item", b""), ("other", b"12")])
    infos = list(map(ObjectInfo, items, versions, map(len, items.values())))
    assert list(node.list("item/")) == node.stat_many(items) == infos
    assert [each.name for each in node.list(after="item/2046")] == ["item/2047", "other"]
    assert node.get_many(items) == list(items.values())
    assert node.object_usage()[:2] == (2050, 2 + sum(map(len, items.values())))
    assert node.object_usage().changes >= 2050

    assert node.get_many(["other", "none", "item"], missing_ok=True) == [b"12", None, b""]
    outs = np.zeros((2, 2), "uint8")
    assert node.get_many(["none", "other"], outs, missing_ok=True) == [None, node.stat("other")]
    assert outs.tobytes() == b"\0\x0012"
    with pytest.raises(UsageError, match="other"):
        node.get_many(["none", "other"], [bytearray(), bytearray()], missing_ok=True)

    node.delete_many(each.name for each in node.list("item/"))
    with pytest.raises(KeyError, match="none"):
        node.delete_many(["none", "item"])
    assert node.stat_many(["item", "other"], missing_ok=True) == [None, *node.list()]
    assert node.put_many({}) == node.get_many([]) == []


def test_futures_keep_their_order_and_their_arrays(node):
    data, first, rest = np.arange(LARGE, dtype="u1"), bytearray(LARGE), bytearray(2)
    expected, alive = data.tobytes(), weakref.ref(data)
    put = node.start_put("x", [data])
    del data
    get = node.start_get("x", first)
    puts = node.start_put_many({"x": b"ab", "y": b""})
    gets = node.start_get_many(["x", "y"], [rest, []])
    delete = node.start_delete("x")
    assert delete.objects == puts.objects[:1] and gets.objects == puts.objects
    assert get.objects == put.objects and put.objects[0].version < puts.objects[0].version
    assert (first, rest) == (expected, b"ab") and alive() is None


def test_an_open_version_outlasts_its_name(node):
    data = noise(LARGE)
    version = node.put("x", data)
    with node.open("x") as held:
        node.put("x", b"newer")
        node.delete("x")
        assert (held.name, held.version, held.nbytes) == ("x", version, LARGE)
        assert node.object_usage().held_bytes >= LARGE
        assert held.read() == data and held.read(offset=LARGE - 2, nbytes=9) == data[-2:]
        with pytest.raises(UsageError):
            held.read(bytearray(3), offset=LARGE - 2)
        rooms = [bytearray(10), bytearray(LARGE - 11)]
        future = held.start_read(rooms, offset=1)
    assert future.done() and b"".join(rooms) == data[1:]
    assert held.closed and node.object_usage().held_bytes == 0
    held.close()
    with pytest.raises(UsageError, match="was closed"):
        held.read()


def test_an_open_version_is_let_go_when_collected_or_with_its_node(node):
    node.put("x", b"1")
    for _ in range(200):
        assert node.open("x").read() == b"1"
    held = node.open("x")
    node.put("x", b"22")
    assert node.object_usage().held_bytes == 3
    del held
    gc.collect()
    held = node.open("x")  # Unlike the count, it goes the same way as the close before it.
    assert node.object_usage().held_bytes == 2
    node.close()
    assert held.closed
    held.close()
    with pytest.raises(UsageError, match="closed"):
        held.read()


def test_waiting_for_a_version(pair):
    reader, writer = pair
    for timeout in -1, 0, 0.01:
        with pytest.raises(TimeoutError, match='"x"') as raised:
            reader.await_version("x", timeout=timeout)
        error = pickle.loads(pickle.dumps(raised.value))
        assert isinstance(error, kvlane.Error) and error.errno == errno.ETIME
    first = writer.put("x", b"1")
    assert reader.await_version("x", timeout=0) == ("x", first, 1)

    seen = queue.Queue()
    future = reader.start_await_version("x", first, timeout=float("inf"))
    future.add_done_callback(lambda done: seen.put(done.objects))
    assert reader.get("x") == b"1" and not future.done()
    second = writer.put("x", b"22")
    assert seen.get(timeout=LIMIT) == (("x", second, 2),)


def test_close_ends_the_waits(pair):
    node, other = pair
    seen = queue.Queue()
    node.start_await_version("dropped")
    node.start_await_version("watched").add_done_callback(lambda done: seen.put(done.exception()))
    with ThreadPoolExecutor(1) as pool:
        blocked = pool.submit(node.await_version, "blocked")
        with pytest.raises(TimeoutError):
            node.await_version("a moment", timeout=0.05)
        node.close()
        assert "was closed" in str(blocked.exception(LIMIT))
    assert "was closed" in str(seen.get_nowait())
    other.put("blocked", b"")


def test_ctrl_c_ends_only_the_wait_and_a_script_ends_with_one_pending(jobs):
    def worker():
        node = kvlane.Node()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            node.await_version("x")
        version = node.put("x", b"1")
        assert node.await_version("x").version == version
        globals()["left"] = node.start_await_version("x", version), node.open("x")

    child = jobs.start(worker)
    with jobs.join() as node:
        node.await_version("x", timeout=LIMIT)
    assert jobs.finish(child) == (0, "")


def test_interrupted_waits_dont_pile_up(node):
    def give_up(*_):
        raise InterruptedError

    for number in range(4095):  # which leaves room for one more
        node.start_await_version(f"other {number}")
    earlier = signal.signal(signal.SIGALRM, give_up)
    try:
        for _ in range(3):
            with pytest.raises(InterruptedError):
                signal.setitimer(signal.ITIMER_REAL, 0.1)
                node.await_version("x")
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)
    assert node.put("x", b"") == node.await_version("x").version


def test_threads_get_whole_versions(pair):
    reader, writer = pair
    sizes = [1, 70_000, 5000, 300_000]
    writer.put("x", b"\0")

    def read():
        last = 0
        while last < 199:
            data = reader.get("x")
            assert data == data[:1] * sizes[data[0] % 4] and data[0] >= last
            last = data[0]

    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(read) for _ in range(2)]
        for count in range(200):
            writer.put("x", bytes([count]) * sizes[count % 4])
        for each in readers:
            each.result(LIMIT)


def test_a_put_that_does_not_fit_loses_nothing(node):
    node.put("x", b"kept")
    with pytest.raises(kvlane.OutOfMemoryError, match='"x"'):
        node.put("x", [np.zeros(1 << 28, "u1")] * (1 << 16))  # 16 TiB
    assert node.get("x") == b"kept"
