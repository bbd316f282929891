"""Arrays from Node.zeros, and forks."""

import gc
import mmap
import multiprocessing
import os
import pathlib
import resource
import signal
import sys
import threading

import numpy as np
import pytest

import kvlane


def mapping_of(array):
    """The line of /proc/self/maps that has this array or address, or None."""
    address = array if isinstance(array, int) else array.ctypes.data
    for line in pathlib.Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= address < end:
            return line
    return None


def test_an_array_outlives_its_node(jobs, transport):
    def worker(transport):
        node = kvlane.Node()
        key = node.declare("key", 1 << 20)
        for _ in range(3):  # memory that is used again is cleared again
            small = node.zeros((3, 5), np.int64)
            assert not small.any()
            small += 7
        large = node.zeros(1 << 20)
        assert ("memfd:kvlane" in mapping_of(large)) == (transport == "shm")
        large += 1
        key.pushpull(large)
        view, stop, sums = memoryview(large)[5:], threading.Event(), set()

        def read():
            while not stop.is_set():
                sums.add(np.sum(view))  # which releases the GIL

        reader = threading.Thread(target=read)
        reader.start()
        node.close()
        stop.set()
        reader.join()
        address = large.ctypes.data
        del node, key, large
        gc.collect()
        assert sums | {np.sum(view)} == {2 * len(view)}
        assert (small == 7).all()
        view[0] = 9
        assert view[0] == 9
        view.release()
        assert mapping_of(address + (2 << 20)) is None

    jobs.run(worker, transport, transport=transport)


def mapping_count():
    return len(pathlib.Path("/proc/self/maps").read_text().splitlines())


def test_many_arrays_share_mappings_and_keep_their_contents(jobs, transport):
    def worker():
        sizes = [1 + index * 37 % 500 for index in range(20_000)] + [2**18 - 1, 2**18, 2**18 + 1]
        with kvlane.Node() as node:
            before = mapping_count()
            arrays = [node.zeros(size) for size in sizes]
            assert mapping_count() - before < 1000
            for index, array in enumerate(arrays):
                array += index
            for index in range(0, len(sizes), 3):
                arrays[index] = None
                arrays[index] = node.zeros(sizes[index])
                arrays[index] += index
        for index, array in enumerate(arrays):
            assert array.min() == array.max() == index

    jobs.run(worker, transport=transport)


@pytest.mark.parametrize("used_up", ["mappings", "addresses"])
def test_an_array_outlives_its_node_with_no_room_for_a_copy(jobs, used_up):
    if "libasan" in os.environ.get("LD_PRELOAD", ""):
        pytest.skip("AddressSanitizer itself needs mappings and addresses")
    if int(pathlib.Path("/proc/sys/vm/max_map_count").read_text()) > 2**17:
        pytest.skip("vm.max_map_count is too large to reach quickly")

    def worker(used_up):
        node, ballast = kvlane.Node(), [None] * 2**17
        array = node.zeros(8 << 20)
        array += 5
        if used_up == "mappings":
            with pytest.raises(OSError, match="allocate memory"):
                for index in range(len(ballast)):
                    ballast[index] = mmap.mmap(-1, 1)
        else:
            pages = int(pathlib.Path("/proc/self/statm").read_text().split()[0])
            limit = pages * mmap.PAGESIZE + (8 << 20)
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        node.close()
        ballast.clear()
        assert array.min() == array.max() == 5

    # Alone: news of another worker's close would need memory, and fail the job for lack of it.
    jobs.run(worker, used_up, workers=1)


def test_a_server_reaches_an_array_by_itself(jobs):
    """Were the array streamed, the round would need the CPU of a worker that is stopped."""

    def stopped():
        with kvlane.Node() as node:
            key, array = node.declare("key", 1 << 20), node.zeros((1 << 20) + 1)[1:]
            key.pushpull(array)
            array += 1
            future = key.start_push(array)
            os.kill(os.getpid(), signal.SIGSTOP)
            future.result()

    child = jobs.start(stopped)
    node = jobs.join()
    key, array = node.declare("key", 1 << 20), node.zeros(1 << 20)
    key.pushpull(array)
    os.waitpid(child.pid, os.WUNTRACED)
    assert key.start_pushpull(array).result(timeout=30) == 2
    assert (array == 1).all()
    child.send_signal(signal.SIGCONT)
    assert jobs.finish(child)[0] == 0


def test_a_failure_takes_arrays_back_from_the_servers(jobs):
    def worker():
        with kvlane.Node() as node:
            array = node.zeros(1 << 16)
            array += 3
            assert "memfd" in mapping_of(array)
            future = node.declare("key", 1 << 16).start_push(array)
            node.barrier()
            assert "on purpose" in str(future.exception())
            assert "memfd" not in mapping_of(array)
            assert (array == 3).all()
            print(node.zeros(2).tolist())

    child = jobs.start(worker)
    node = jobs.join()
    node.barrier()
    node.abort("on purpose")
    status, output = jobs.finish(child)
    assert (status, output.splitlines()[-1]) == (0, "[0.0, 0.0]")


def test_sizes_and_registrations(node):
    assert node.zeros((0, 3)).shape == (0, 3)
    assert node.zeros((), "bfloat16").dtype == np.uint16
    with pytest.raises(kvlane.Error, match=str(2**62)):
        node.zeros(2**60)
    with pytest.raises(kvlane.UsageError, match="overlap"):
        node.register(node.zeros(4))
    with pytest.raises(kvlane.UsageError, match="not given to this node's register"):
        node.unregister(node.zeros(4))

    own = bytearray(64)
    node.register(own)
    with pytest.raises(BufferError):
        own.clear()
    node.close()
    own.clear()


@pytest.mark.parametrize("count", [10, 1 << 20])
def test_a_forked_child_has_its_own_copy_of_an_array(jobs, count):
    def worker(count):
        with kvlane.Node() as node:
            key, array = node.declare("key", count), node.zeros(count)
            array += 1
            changed, tell = os.pipe()
            if not (child := os.fork()):
                os.read(changed, 1)
                as_at_the_fork = (array == 1).all()
                array[:] = 100
                os._exit(0 if as_at_the_fork else 1)
            array += 1
            os.write(tell, b".")
            assert os.waitpid(child, 0)[1] == 0
            assert (array == 2).all()
            key.pushpull(array)
            assert (array == 4).all()

    jobs.run(worker, count, transport="shm")


def test_forked_children_leave_the_job_alone(jobs, transport):
    def worker():
        def child():
            assert node.closed
            assert array.sum() == 1000
            for call in key.pull, node.barrier, future.result, lambda: node.zeros(1):
                with pytest.raises(kvlane.UsageError, match="forked child must open its own"):
                    call()
            node.abort("ignored")
            node.close()
            os.environ.clear()
            with kvlane.Node() as own:
                assert own.declare("key", 1000).pushpull(array.copy()) == 1

        with kvlane.Node() as node:
            key, array = node.declare("key", 1000), node.zeros(1000)
            array += 1
            if node.rank == 0:
                future = key.start_pushpull(array)
                future.add_done_callback(id)
                loader = multiprocessing.get_context("fork").Process(target=child)
                loader.start()
                loader.join()
                assert loader.exitcode == 0
                if not os.fork():
                    sys.exit(0)  # through the with block, and the exit handlers
                assert os.wait()[1] == 0
            node.barrier()
            assert (key.start_pushpull(array) if node.rank else future).result() == 2
            assert array.sum() == 2000

    jobs.run(worker, transport=transport)


def test_a_restore_under_ulimit_takes_what_is_free_then(jobs, tmp_path):
    if "libasan" in os.environ.get("LD_PRELOAD", ""):
        pytest.skip("AddressSanitizer can't run under ulimit -d")

    def worker(folder):
        def in_use():
            return int(pathlib.Path("/proc/self/statm").read_text().split()[5]) * mmap.PAGESIZE

        limit, blob = in_use() + (900 << 20), bytes(3 << 20)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        with kvlane.Node() as node:
            table = node.declare_table("table", 256)
            table.set(np.arange(100_000), np.ones((100_000, 256), "f4"))
            node.save(folder, blob)
            table.clear()
            with mmap.mmap(-1, limit - limit // 32 - in_use() - (16 << 20), mmap.MAP_PRIVATE):
                node.declare("key", 1 << 19)
            assert node.restore(folder) == blob and table.count() == 100_000

    jobs.run(worker, str(tmp_path / "saved"), workers=1, servers=0)
