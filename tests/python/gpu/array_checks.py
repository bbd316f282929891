"""Arrays on the device, in a job of two workers. It needs no PyTorch, and mirrors tests/cuda."""

import gc
import os
import weakref
from ctypes import byref, c_void_p

import driver
import numpy as np
from checking import run_checks
from driver import DLPack, Interface, gate
from pytest import raises

import kvlane
from kvlane import GroupOp, Op, Updater, UsageError

# More than two of the library's parts, and no multiple of one.
LONG = 600_001
KINDS = (Interface, DLPack, lambda values: DLPack(values, managed=True))


def noise(node, shape, dtype="float32", seed=0):
    return (np.random.default_rng([node.rank, seed]).normal(size=shape) * 9).astype(dtype)


def same(array, expected):
    assert array.read().tobytes() == expected.tobytes()


def check_values_have_the_hosts_bits(node):
    for number, dtype in enumerate(("float32", "float64", "float16", "int32", "int8")):
        on_gpu, count = KINDS[number % len(KINDS)], LONG if number < 2 else 1000
        host, device = (node.declare(f"{each} {dtype}", count, dtype) for each in "hd")
        values = noise(node, count, dtype)
        src, dst = on_gpu(values), on_gpu(np.zeros_like(values))
        assert host.pushpull(values) == device.pushpull(src, dst) == 2
        same(dst, values)
        device.pushpull(src)
        same(src, values)

        part = noise(node, 77, dtype, 1)
        src = on_gpu(part)
        host.push(part, offset=5), device.start_push(src, offset=5).result()
        device.start_pull(dst).result()
        same(dst, host.pull())
        device.pushpull(values.copy(), dst), host.pushpull(values)
        same(dst, values)
        result = np.empty_like(values)
        device.pushpull(dst, result), host.pushpull(values)
        assert result.tobytes() == values.tobytes()


def check_sets_broadcasts_and_state(node):
    key = node.declare("stepped", 1000)
    key.broadcast(array := Interface(np.full(1000, node.rank + 1, "f4")), root=1)
    assert (array.read() == 2).all()
    key.set_updater(Updater("adam", learning_rate=0.1))
    key.push(Interface(noise(node, 1000)))
    own = node.declare(f"own {node.rank}", 1000, mode="async")
    assert own.set_once(array) and not own.set_once(array)
    own.set(Interface(values := noise(node, 1000)))
    assert own.pull().tobytes() == values.tobytes()

    page, kvlane._keys._PAGE_BYTES = kvlane._keys._PAGE_BYTES, 1200  # several, and a short one
    same(key.pull_state("state1", array), key.pull_state("state1"))
    own.set_updater(Updater("adam", learning_rate=0.1))
    own.set_state("state0", array)
    same(array, own.pull_state("state0"))
    kvlane._keys._PAGE_BYTES = page
    assert array.read().any()


def check_rows_have_the_hosts_bits(node):
    host, device = (node.declare_table(name, 24, init_range=1, seed=3) for name in ("h", "d"))
    for table in host, device:
        table.set_updater(Updater("adagrad", learning_rate=0.1))
    ids = np.random.default_rng(node.rank).integers(3000, size=12000)
    for on_gpu in KINDS:
        values = noise(node, (len(ids), 24))
        rows = on_gpu(values)
        device.pushpull(ids, rows), host.pushpull(ids, values)
        same(rows, values)
    same(device.pull(range(12000), rows), host.pull(range(12000)))
    same(device.pull_state("state0", ids, rows), host.pull_state("state0", ids))
    assert device.push([], Interface(np.zeros((0, 24), "f4"))) == 2
    with raises(UsageError, match="ids is on a GPU, but must be in host memory"):
        device.pull(Interface(ids))


def check_collectives_have_the_hosts_bits(node):
    with node.group("bits") as group:
        for on_gpu, count in zip(KINDS, (LONG, 1, 333)):
            values = noise(node, 2 * count)
            whole, half = on_gpu(values), on_gpu(values[:count])
            expected = values[:count].copy()
            group.reduce_scatter(whole, half), group.reduce_scatter(values, expected)
            same(half, expected)
            group.start_allreduce(whole, reduce="mean").result()
            group.allreduce(values, reduce="mean")
            same(whole, values)
            group.allgather(expected, whole), group.allgather(half, values)  # from one to the other
            same(whole, values)
            group.broadcast(half, 1)
            same(half, values[count:])

        me, other = node.rank, 1 - node.rank
        sends = [Interface(np.full(3 + me, 10 * me + to, "i4")) for to in range(2)]
        receives = [Interface(np.zeros(3 + source, "i4")) for source in range(2)]
        group.alltoall(sends, receives)
        for source, array in enumerate(receives):
            assert (array.read() == 10 * source + me).all()
        room = Interface(np.zeros(9, "i4"))
        batch = [GroupOp("send", sends[0], peer=other), GroupOp("recv", dst=room)]
        assert group.submit(batch).received == ((other, 4 * (3 + other)),)
        assert room.read().tolist() == [10 * other] * (3 + other) + [0] * (6 - other)


def check_an_op_follows_the_stream_that_its_array_names(node):
    key, group, stream = node.declare("ordered", LONG), node.group("order"), driver.new_stream()
    named, old = Interface(np.zeros(LONG, "f4"), stream=stream), Interface(np.zeros(LONG, "f4"))
    del old.__cuda_array_interface__["stream"]
    key.pushpull(named), group.allreduce(named)  # Pinning may wait for the device.
    for start in key.start_pushpull, group.start_allreduce:
        for array, its_stream in (named, stream), (old, driver.LEGACY_STREAM):
            gate().shut(its_stream)
            array.fill(1 + node.rank, its_stream)
            future = start(array)
            with raises(TimeoutError):
                future.result(0.05)
            gate().open()
            future.result()
            assert (array.read() == 3).all()

    gate().shut(stream)
    named.fill(7, stream)
    future = key.start_pull(named)
    gate().open()
    future.result()
    driver.synchronize(stream)
    assert (named.read() == 3).all()
    group.close()


def check_dlpack_is_told_the_stream_that_the_op_follows(node):
    key, array = node.declare("handed over", LONG), DLPack(np.zeros(LONG, "f4"))
    array.hand_over = lambda stream: array.fill(4, stream)
    key.pushpull(array)
    assert (array.read() == 8).all()


def check_a_busy_stream_holds_up_only_its_own_key_and_the_array_is_kept(node):
    slow, quick = (node.declare(name, 100) for name in ("slow", "quick"))
    busy, idle = driver.new_stream(), driver.new_stream()
    held, free = (Interface(np.ones(100, "f4"), stream=each) for each in (busy, idle))
    node.submit([Op("push", slow, held), Op("push", quick, free)]).result()
    gate().shut(busy)
    future, alive = slow.start_push(held), weakref.ref(held)
    del held
    gc.collect()
    quick.pushpull(free)
    assert alive() and not future.done()
    gate().open()
    future.result()
    assert not alive()
    assert (slow.pull() == 2).all() and (free.read() == 2).all()


def check_workers_push_in_opposite_orders(node):
    keys = [node.declare(f"crossed {number}", LONG) for number in range(4)]
    arrays = [Interface(np.full(LONG, number, "f4")) for number in range(4)]
    order = range(4) if node.rank else reversed(range(4))
    for future in [keys[each].start_pushpull(arrays[each]) for each in order]:
        future.result()
    assert all((array.read() == 2 * number).all() for number, array in enumerate(arrays))


def check_a_checkpoint_falls_between_ops(node):
    key, array = node.declare("saved", LONG), Interface(np.ones(LONG, "f4"))
    future = key.start_pushpull(array)
    node.save(os.path.abspath("checkpoint"))
    future.result()
    key.push(array)
    node.restore(os.path.abspath("checkpoint"))
    assert (key.pull() == 2).all()


def check_objects_go_from_and_to_the_device(node):
    name, values = f"object {node.rank}", noise(node, LONG)
    for on_gpu in KINDS:
        source, room, head = on_gpu(values), on_gpu(np.zeros_like(values)), bytearray(4)
        node.put(name, [b"head", source])
        assert node.get(name) == b"head" + values.tobytes()
        node.get(name, [head, room])
        assert head == b"head"
        same(room, values)
        node.start_put(name, source).result()
        with node.open(name) as held:
            held.read(part := on_gpu(np.zeros(5, "f4")), offset=8)
        same(part, values[2:7])

    stream = driver.new_stream()
    named = Interface(values, stream=stream)
    gate().shut(stream)
    named.fill(6, stream)
    future = node.start_put(name, [b"", named])
    with raises(TimeoutError):
        future.result(0.05)
    gate().open()
    assert node.get(name) == np.full(LONG, 6, "f4").tobytes()
    with raises(UsageError, match="different CUDA streams"):
        node.put(name, [named, Interface(values, stream=driver.new_stream())])


def check_bad_arrays_are_named_and_change_nothing(node):
    key, values = node.declare(f"strict {node.rank}", 4, mode="async"), np.ones(4, "f4")
    key.set(values)
    good = Interface(values, stream=driver.new_stream())
    for complaint, fields in {
        "is not contiguous": {"shape": (2, 2), "strides": (4, 8)},
        "is read-only": {"data": (good.address, True)},
        "has elements of int32": {"typestr": "<i4"},
        "byte order": {"typestr": ">f4"},
        "has 3 elements": {"shape": (3,)},
        "has a mask": {"mask": good},
        "no valid address": {"data": (0, False)},
        "device memory|memory of a CUDA": {"data": (values.ctypes.data, False)},
        "different CUDA streams": {"stream": driver.new_stream()},
    }.items():
        with raises(UsageError, match=complaint):
            key.pushpull(good, Interface(values, **fields))
    with raises(UsageError, match="must be in host memory"):
        node.register(good)
    with node.group("strict") as group:
        with raises(UsageError, match="all on a GPU or all on the host"):
            group.alltoall([good, values], [None, None])
        with raises(UsageError, match="different CUDA streams"):
            group.allreduce(good, Interface(values, stream=driver.new_stream()))
    assert key.pull().tolist() == [1] * 4
    key.push(Interface(values, shape=(2, 1, 2), strides=(8, 400, 4), data=(good.address, True)))


def check_a_capturing_stream_is_refused(node):
    stream, graph = driver.new_stream(), c_void_p()
    key = node.declare("captured", 4)
    array = Interface(np.ones(4, "f4"), stream=stream)
    driver.call("cuStreamBeginCapture_v2", c_void_p(stream), 0)
    with raises(UsageError, match="captur"):
        key.push(array)
    driver.call("cuStreamEndCapture", c_void_p(stream), byref(graph))
    assert key.push(array) == 2


def check_an_abort_neither_waits_for_the_stream_nor_holds_it(node):
    stream, group = driver.new_stream(), node.group("aborted")
    array = Interface(np.ones(4, "f4"), stream=stream)
    group.allreduce(array)
    gate().shut(stream)
    future = group.start_allreduce(array)
    node.barrier()
    group.abort("enough")
    with raises(kvlane.GroupError, match="enough"):
        future.result()
    gate().open()
    driver.synchronize(stream)
    assert (array.read() == 2).all()


if __name__ == "__main__":
    driver.enter_context()
    gate()
    with kvlane.Node() as node:
        run_checks(globals(), node.rank, node, between=driver.free_dropped)
