"""Every call of torch.distributed on the backend, against results worked out on each rank.

test_backend.py runs it with three ranks. Usage: backend_checks.py [CHECK]...
"""

import contextlib
import errno
import itertools
import os
import sys
import threading
import time
import warnings
from datetime import timedelta
from functools import partial, reduce

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from checks import Net, assert_same_weights, loss, raises
from torch.distributed import ReduceOp
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close
from torch.utils.data import DataLoader

import kvlane
import kvlane.torch

RANKS = range(3)
FLOATS = torch.float32, torch.float64, torch.float16, torch.bfloat16
INTEGERS = torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64
COMPLEX = torch.complex64, torch.complex128
SHORT, LONG = timedelta(seconds=0.2), timedelta(seconds=60)

same = partial(assert_close, rtol=0, atol=0)


def values(rank, shape=(4, 3), dtype=torch.float32):
    """Small whole numbers, whose sums and products are exact in every type."""
    generator = torch.Generator().manual_seed(rank)
    real, imaginary = torch.randint(
        2 if dtype == torch.bool else 4, (2, *shape), generator=generator
    )
    return (real + 1j * imaginary if dtype.is_complex else real).to(dtype)


def strided(tensor):
    return torch.stack([tensor, torch.zeros_like(tensor)], -1)[..., 0]


def transposed(tensor):
    return tensor.t().contiguous().t()


def forms():
    """Gives make(seed), for each kind of tensor."""

    def make(shape, dtype, layout, seed):
        return layout(values(seed, shape, dtype))

    for dtype in *FLOATS, *INTEGERS, *COMPLEX, torch.bool:
        yield partial(make, (4, 3), dtype, torch.clone)
    for shape, layout in itertools.product(
        [(), (0, 3), (4, 3), (300, 301)], [torch.clone, strided]
    ):
        yield partial(make, shape, torch.float32, layout)
    yield partial(make, (4, 3), torch.int64, transposed)
    yield partial(make, (4, 3), torch.float32, torch.nn.Parameter)
    yield partial(make, (4, 3), torch.float32, lambda tensor: (-tensor)._neg_view())


def in_both_ways():
    """Gives call(function, ...), which blocks, and then one which waits for a Work."""
    yield lambda function, *arguments, **keywords: function(*arguments, **keywords)
    yield lambda function, *arguments, **keywords: function(
        *arguments, **keywords, async_op=True
    ).wait()


def total(make, offset=0):
    return reduce(torch.add, [make(rank + offset) for rank in RANKS])


def check_every_collective_on_every_kind_of_tensor(me):
    for make, call in itertools.product(forms(), in_both_ways()):
        everyones = [make(rank) for rank in RANKS]

        def blanks(make=make):
            return [make(99) for _ in RANKS]

        call(dist.all_reduce, tensor := make(me))
        same(tensor, total(make))
        call(dist.reduce, tensor := make(me), 1)
        same(tensor, total(make) if me == 1 else make(me))
        call(dist.broadcast, tensor := make(me), 2)
        same(tensor, make(2))
        call(dist.all_gather, outputs := blanks(), make(me))
        same(outputs, everyones)
        call(dist.all_gather_single, tensor := strided(torch.stack(blanks())), make(me))
        same(tensor, torch.stack(everyones))
        call(dist.gather, make(me), outputs := blanks() if me == 1 else None, 1)
        same(outputs, everyones if me == 1 else None)
        if hasattr(dist, "gather_single"):
            call(dist.gather_single, make(me), tensor := strided(torch.stack(blanks())), 1)
            same(tensor, torch.stack(everyones if me == 1 else blanks()))
        call(dist.scatter, tensor := make(99), everyones if me == 1 else None, 1)
        same(tensor, make(me))
        blocks = [make(10 * rank + me) for rank in RANKS]
        call(dist.reduce_scatter, tensor := make(99), blocks)
        same(tensor, total(make, 10 * me))
        call(dist.reduce_scatter_single, tensor := make(99), torch.stack(blocks))
        same(tensor, total(make, 10 * me))
        call(dist.all_to_all, outputs := blanks(), blocks)
        same(outputs, [make(10 * me + rank) for rank in RANKS])
        call(dist.all_to_all_single, tensor := torch.stack(blanks()), torch.stack(blocks))
        same(tensor, torch.stack(outputs))
        sending = dist.isend(make(me), (me + 1) % 3)
        dist.recv(tensor := make(99), (me - 1) % 3)
        same(tensor, make((me - 1) % 3))
        sending.wait()


def check_every_operator(me):
    operators = [
        (ReduceOp.SUM, torch.add),
        (ReduceOp.PRODUCT, torch.mul),
        (ReduceOp.MIN, torch.minimum),
        (ReduceOp.MAX, torch.maximum),
        (ReduceOp.BAND, torch.bitwise_and),
        (ReduceOp.BOR, torch.bitwise_or),
        (ReduceOp.BXOR, torch.bitwise_xor),
    ]
    for dtype in *FLOATS, *INTEGERS, torch.bool:
        for op, function in operators[: 4 if dtype in FLOATS else None]:
            dist.all_reduce(tensor := values(me, (50,), dtype), op)
            same(tensor, reduce(function, [values(rank, (50,), dtype) for rank in RANKS]))
            assert dtype != torch.bool or tensor.view(torch.uint8).max() <= 1
    halve = dist._make_nccl_premul_sum(0.5)
    for dtype in *FLOATS, *COMPLEX:
        make = partial(values, dtype=dtype)
        dist.all_reduce(tensor := make(me) * 3, ReduceOp.AVG)
        same(tensor, total(make))
        dist.all_reduce(tensor := make(me), halve)
        same(tensor, total(make) / 2)
        dist.reduce_scatter_single(tensor, blocks := make(me).repeat(3, 1), halve)
        same([tensor, blocks], [total(make) / 2, make(me).repeat(3, 1)])
    dist.all_reduce(tensor := values(me), dist._make_nccl_premul_sum(torch.tensor([me + 1.0])))
    same(tensor, total(lambda rank: values(rank) * (rank + 1)))
    dist.all_reduce(tensor := values(me).to(torch.float8_e4m3fn))
    same(tensor.float(), total(values))


def check_sums_keep_rank_order(me):
    def make(rank):
        return torch.randn(100_000, generator=torch.Generator().manual_seed(rank))

    dist.all_reduce(tensor := make(me))
    same(tensor, total(make))


def check_uneven_lists(me):
    everyones = [values(rank, (rank, 2)) for rank in RANKS]
    dist.all_gather(outputs := [each * 0 for each in everyones], everyones[me])
    same(outputs, everyones)
    dist.reduce_scatter(tensor := outputs[me] * 0, [each + me for each in everyones])
    same(tensor, 3 * everyones[me] + 3)
    dist.all_to_all_single(
        tensor := torch.zeros(3, 2), everyones[me].repeat(3, 1), [0, 1, 2], [me] * 3
    )
    same(tensor, torch.cat(everyones))


def check_tensors_that_overlap(me):
    everyones = torch.stack([values(rank) for rank in RANKS])
    for place in me, (me + 1) % 3:
        tensor = torch.zeros_like(everyones)
        dist.all_gather_single(tensor, tensor[place].copy_(values(me)))
        same(tensor, everyones)
        dist.reduce_scatter_single(tensor[place], tensor)
        same(tensor[place], 3 * values(me))
    dist.all_to_all_single(tensor := everyones + me, tensor)
    same(tensor, torch.stack([values(me) + rank for rank in RANKS]))
    large = [values(rank, (100_000,)) for rank in RANKS]
    outputs = [each * (rank == me) for rank, each in enumerate(large)]
    dist.all_gather(outputs, outputs[me])
    same(outputs, large)
    dist.all_gather([outputs[0]] * 3, large[me])
    same(outputs[0], large[2])


def check_coalesced_calls(me):
    makers = values, partial(values, shape=(70_000,)), lambda rank: strided(values(rank, (2,)))
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        future = dist.all_reduce_coalesced([make(me) for make in makers], async_op=True)
        same(future.wait(), [total(make) for make in makers])
        outputs = [[make(99) for make in makers] for _ in RANKS]
        dist.all_gather_coalesced(outputs, [make(me) for make in makers])
        same(outputs, [[make(rank) for make in makers] for rank in RANKS])
    wholes = [torch.stack([make(99)] * 3) for make in makers]
    with dist._coalescing_manager():
        for whole, make in zip(wholes, makers):
            dist.all_gather_single(whole, make(me))
    parts = [make(99) for make in makers]
    with dist._coalescing_manager(async_ops=True) as calls:
        for part, whole in zip(parts, wholes):
            dist.reduce_scatter_single(part, whole)
    calls.wait()
    same(parts, [3 * make(me) for make in makers])


def check_sparse_all_reduce(me):
    def make(rank):
        return (values(rank, (6, 2)) * (values(rank, (6, 1)) > 1) * rank).to_sparse(1)

    for call in in_both_ways():
        call(dist.all_reduce, tensor := make(me))
        same(tensor.to_dense(), total(make).to_dense())
    # Rank 0 doesn't wait for it until the others have their result.
    work = dist.all_reduce(tensor := make(me), async_op=True)
    if me:
        work.wait()
    dist.all_reduce(torch.ones(1))
    work.wait()
    same(tensor.to_dense(), total(make).to_dense())
    with raises(kvlane.UsageError, "but not on rank"):
        dist.all_reduce(torch.ones(2 + me).to_sparse())


def check_objects(me):
    everyones = [{"rank": rank, "text": "x" * 200_000 * rank} for rank in RANKS]
    dist.all_gather_object(found := [None] * 3, everyones[me])
    assert found == everyones
    dist.gather_object(everyones[me], found := [None] * 3 if me == 2 else None, 2)
    assert found == (everyones if me == 2 else None)
    dist.scatter_object_list(found := [None], everyones, 1)
    assert found == [everyones[me]]
    dist.broadcast_object_list(found, 2)
    assert found == [everyones[2]]
    if me == 0:
        dist.send_object_list(everyones, 1)
    elif me == 1:
        dist.recv_object_list(found := [None] * 3, 0)
        assert found == everyones


def check_tags_and_any_source(me):
    if me:
        works = [dist.isend(torch.tensor([me, tag]), 0, tag=tag) for tag in (5, 6)]
        assert all(work.wait() for work in works)
    else:
        tensor = torch.zeros(2, dtype=torch.int64)
        for tag in 6, 5:
            found = [(dist.recv(tensor, tag=tag), tensor.tolist()) for _ in range(2)]
            assert sorted(found) == [(1, [1, tag]), (2, [2, tag])]
    others = [rank for rank in RANKS if rank != me]
    large = partial(values, shape=(500_000,))
    rooms = [large(99) for _ in others]
    batch = [dist.P2POp(dist.isend, large(me), rank) for rank in others]
    batch += [dist.P2POp(dist.irecv, room, rank) for room, rank in zip(rooms, others)]
    assert all(work.wait() for work in dist.batch_isend_irecv(batch))
    same(rooms, [large(rank) for rank in others])


def check_subgroups(me):
    pairs = [[0, 1], [1, 2], [2, 0]]
    groups = [dist.new_group(pair, sort_ranks=False) for pair in pairs]
    mine = [(pair, group) for pair, group in zip(pairs, groups) if me in pair]
    outputs = [torch.zeros(2) for _ in mine]
    works = [
        dist.all_gather_single(output, torch.tensor([float(me)]), group, async_op=True)
        for output, (_, group) in zip(outputs, mine)
    ]
    for work, output, (pair, group) in zip(works, outputs, mine):
        work.wait()
        assert output.tolist() == pair
        dist.destroy_process_group(group)
    alone = dist.new_group([me], use_local_synchronization=True)
    dist.all_reduce(tensor := values(me), group=alone)
    same(tensor, values(me))
    gloo = dist.new_group(backend="gloo")
    dist.monitored_barrier(gloo)
    dist.all_reduce(tensor, group=gloo)
    same(tensor, total(values))


def check_threads_with_groups_of_their_own(me):
    groups, results = [dist.new_group() for _ in range(3)], []

    def work(group):
        for call in list(in_both_ways()) * 20:
            call(dist.all_reduce, tensor := values(me, (20_000,)), group=group)
        results.append(tensor)

    threads = [threading.Thread(target=work, args=(group,)) for group in groups]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    same(results, [total(partial(values, shape=(20_000,)))] * 3)


def check_works_and_futures(me):
    side = dist.new_group()
    if me:
        dist.barrier(side)
    work = dist.all_reduce(tensor := strided(values(me)), async_op=True)
    if me == 0:
        assert not work.is_completed()
        with raises(dist.DistBackendError, "timed out after"):
            work.wait(timedelta(milliseconds=1))
        dist.barrier(side)
    same(work.get_future().then(lambda done: done.value()[0] + 1).wait(), total(values) + 1)
    assert work.is_completed() and work.is_success() and work.result()[0] is tensor

    for call in in_both_ways():
        dist.all_reduce(tensor := strided(values(me, (300_000,))), async_op=True)
        call(dist.barrier)
        same(tensor, total(partial(values, shape=(300_000,))))

    def again(done):
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

    future = dist.all_reduce(values(me), async_op=True).get_future().then(again)
    same(future.wait(), 3 * total(values))


def check_a_wait_and_a_barrier_follow_the_callbacks(me):
    side = dist.new_group()
    for wait in (
        lambda work: work.wait(),
        lambda _: dist.barrier(),
        lambda _: dist.barrier(async_op=True).wait(),
    ):
        has_begun = threading.Event()

        def negate(done, has_begun=has_begun):
            has_begun.set()
            time.sleep(0.1 * (me == 0))
            done.value()[0].neg_()

        if me:
            dist.barrier(side)
        work = dist.all_reduce(tensor := values(me), async_op=True)
        work.get_future().then(negate)
        if me == 0:
            dist.barrier(side)
        has_begun.wait()
        wait(work)
        same(tensor, -total(values))


def check_a_callback_holds_up_no_other_groups(me):
    """Or two ranks whose callbacks issue collectives could each be in another group's."""
    first, second, side = (dist.new_group() for _ in range(3))
    has_begun, is_over = threading.Event(), threading.Event()

    def wait_for_the_second(_):
        has_begun.set()
        return is_over.wait(LONG.total_seconds())

    if me:
        for group in first, second:
            dist.barrier(side)
            dist.barrier(group)
        return
    waiting = dist.barrier(first, async_op=True).get_future().then(wait_for_the_second)
    dist.barrier(side)
    has_begun.wait()
    dist.barrier(second, async_op=True).get_future().then(lambda _: is_over.set())
    dist.barrier(side)
    assert waiting.wait()


def check_a_callback_may_destroy_its_group(me):
    def destroy(group, _):
        time.sleep(0.05)  # by when the group's own thread has come for this future too
        dist.destroy_process_group(group)

    for _ in range(5):
        group = dist.new_group()
        time.sleep(0.02 * me)
        work = dist.all_reduce(values(me), group=group, async_op=True)
        destroyed = work.get_future().then(partial(destroy, group))
        work.wait()
        destroyed.wait()


def check_a_call_keeps_the_tensors_of_its_lists(me):
    side = dist.new_group()
    if me:
        dist.barrier(side)
    outputs = [values(rank) for rank in RANKS] if me == 0 else None
    work = dist.gather(values(me), outputs, async_op=True)
    if me == 0:
        watcher = torch.multiprocessing.reductions.StorageWeakRef(outputs[1].untyped_storage())
        outputs.pop(1).data = torch.empty(0)
        assert not watcher.expired()
        dist.barrier(side)
    work.wait()


def check_a_receive_is_timed_from_its_wait(me):
    group = dist.new_group(timeout=LONG)
    dist.barrier(group)
    group.set_timeout(SHORT)
    stop = dist.irecv(tensor := values(me), (me + 1) % 3, group)
    time.sleep(3 * SHORT.total_seconds())
    group.set_timeout(LONG)
    dist.barrier()
    dist.send(values(me), (me - 1) % 3, group)
    stop.wait()
    same(tensor, values((me + 1) % 3))


def check_dropped_works_let_go_of_their_tensors(me):
    first = values(me)
    watcher = torch.multiprocessing.reductions.StorageWeakRef(first.untyped_storage())
    dist.all_reduce(first, async_op=True)
    del first
    for _ in range(1000):
        dist.all_reduce(values(me), async_op=True).wait()
    assert watcher.expired()


def check_autograd_and_inference_mode(me):
    weight = strided(values(me)).requires_grad_()
    result = weight.square().sum()
    dist.broadcast(weight, 0)
    result.backward()
    with torch.inference_mode():
        future = dist.all_reduce(strided(values(me)), async_op=True).get_future()
    same(future.wait(), [total(values)])


def check_functional_collectives(me):
    world, everyones = dist.group.WORLD, torch.cat([values(rank) for rank in RANKS])
    same(functional.all_reduce(values(me), "sum", world) + 0, total(values))
    same(functional.broadcast(values(me), 1, world) + 0, values(1))
    same(functional.all_gather_single(values(me), 0, world) + 0, everyones)
    same(functional.reduce_scatter_single(everyones, "avg", 0, world) + 0, values(me))
    same(functional.all_to_all_single(everyones, None, None, world) + 0, values(me).repeat(3, 1))
    for pending in functional.all_reduce_coalesced([values(me)] * 2, "sum", world):
        same(pending + 0, total(values))
    dist.all_reduce(pending := functional.all_reduce(values(me), "sum", world))
    same(pending + 0, 3 * total(values))

    ops, name = torch.ops._c10d_functional, world.group_name  # as torch.compile calls them
    for each in name, dist.new_group(backend="gloo").group_name:
        whole = ops.all_gather_into_tensor_out(values(me), 3, each, out=torch.zeros(12, 3))
        dist.barrier()  # Now only PyTorch holds the Work.
        same(ops.wait_tensor(whole), everyones)
    part = ops.reduce_scatter_tensor_out(everyones, "sum", 3, name, out=torch.zeros(4, 3))
    same(ops.wait_tensor(part), 3 * values(me))


def check_bad_arguments_are_refused(me):
    tensor = values(me)
    for complaint, call in {
        "device meta.*only CPU and CUDA": lambda: dist.all_reduce(tensor.to("meta")),
        "a tensor is on the device meta": lambda: dist.isend(tensor.to("meta"), (me + 1) % 3),
        "BAND with torch.float32": lambda: dist.all_reduce(tensor, ReduceOp.BAND),
        "AVG with torch.bool": lambda: dist.all_reduce(tensor.bool(), ReduceOp.AVG),
        "must be dense": lambda: dist.broadcast(tensor.to_sparse(), 0),
        "root is rank 3": lambda: dist.broadcast(tensor, 3),
        "2 outputs, but there must be 3": lambda: dist.all_gather([tensor, tensor], tensor),
        "needs 3 x the input's 12": lambda: dist.all_gather_single(tensor * 0, tensor),
        "needs 3 x the output's 12": lambda: dist.reduce_scatter_single(tensor * 0, tensor),
        "4 rows can't be split": lambda: dist.all_to_all_single(tensor * 0, tensor),
        "tag is -1": lambda: dist.irecv(tensor, tag=-1),
    }.items():
        with raises(dist.DistBackendError, complaint):
            call()
    same(tensor, values(me))
    dist.barrier()


def check_mismatched_calls_show_both(me):
    tensor = values(me)
    for call in in_both_ways():
        with raises(dist.DistBackendError, "(?=.*12 f32)(?=.*3 f32)"):
            call(dist.all_reduce, tensor[0] if me == 1 else tensor)
        with raises(kvlane.UsageError, "(?=.*an all-reduce)(?=.*broadcast)"):
            call(*((dist.broadcast, tensor, 0) if me == 2 else (dist.all_reduce, tensor)))
    with raises(kvlane.UsageError, "(?=.*reduce to rank 0)(?=.*reduce to rank 1)"):
        dist.reduce(tensor, min(me, 1))
    with raises(kvlane.UsageError, "(?=.*gather to rank 0 of torch.float32)(?=.*torch.int32)"):
        outputs = None if me else [tensor.clone() for _ in range(dist.get_world_size())]
        dist.gather(tensor.int() if me else tensor, outputs, 0)
    with raises(RuntimeError, "(?=.*f32)(?=.*i32)"):
        dist.all_reduce(tensor if me else tensor.int(), async_op=True).get_future().wait()
    dist.all_reduce(tensor)
    same(tensor, total(values))


def check_a_time_out_names_the_missing_rank(me):
    def set_it(group):
        group.set_timeout(SHORT)
        dist.all_reduce(values(me), group=group, async_op=True).wait()

    def await_future(group):
        work = dist.irecv(values(me), 1, group)
        with contextlib.suppress(RuntimeError):
            work.get_future().wait()
        raise work.exception()

    for timeout, call in (
        (SHORT, await_future),
        (SHORT, lambda group: dist.all_reduce(values(me), group=group)),
        (SHORT, lambda group: dist.recv(values(me), 1, group)),
        (None, lambda group: dist.barrier(group, timeout=SHORT)),
        (None, lambda group: dist.monitored_barrier(group, SHORT)),
        (None, set_it),
    ):
        group = dist.new_group([0, 1], timeout=timeout)
        dist.barrier()
        if me == 0:
            start = time.monotonic()
            with raises(dist.DistBackendError, "worker 1") as caught:
                call(group)
            assert caught[0].errno == errno.ETIMEDOUT and isinstance(caught[0], kvlane.JobError)
            assert time.monotonic() - start >= SHORT.total_seconds()
        dist.barrier()
        dist.destroy_process_group(group)


def check_a_calls_own_limit_is_for_that_call(me):
    receiving = dist.irecv(values(me), (me + 1) % 3)
    time.sleep(2)
    dist.barrier()
    dist.barrier(timeout=timedelta(seconds=2))
    dist.send(values(me), (me - 1) % 3)
    receiving.wait()

    group = dist.new_group(timeout=SHORT)
    time.sleep(0.5 * (me == 1))
    dist.barrier(group, timeout=timedelta(minutes=10))


def check_forked_children_do_no_harm(me):
    group = dist.new_group()

    def collate(_):
        with raises(dist.DistBackendError, "fork"):
            dist.all_reduce(values(me))
        dist.destroy_process_group(group)
        return os.getpid()

    work = dist.all_reduce(tensor := values(me, (500_000,)), async_op=True)
    assert os.getpid() not in DataLoader([0, 1], collate_fn=collate, num_workers=2)
    work.wait()
    dist.all_reduce(tensor, group=group)
    same(tensor, 3 * total(partial(values, shape=(500_000,))))


def check_the_profiler_sees_the_calls(me):
    with torch.autograd.profiler.profile() as profile:
        for call in in_both_ways():
            call(dist.all_reduce, values(me))
    assert [event.name for event in profile.function_events].count("kvlane:all_reduce") == 2


def check_beside_the_rest_of_kvlane(me):
    plain, hooked, served = (DDP(Net(), find_unused_parameters=True) for _ in range(3))
    with contextlib.closing(kvlane.Node()) as node:
        assert (node.rank, node.num_workers) == (me, 3)
        kvlane.torch.register_comm_hook(hooked, node)
        optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (plain, hooked)]
        optimizers.append(kvlane.torch.SGD(served.parameters(), 0.1, node=node))
        for step in range(3):
            for model, optimizer in zip((plain, hooked, served), optimizers):
                optimizer.zero_grad()
                loss(model, step, me).backward()
                optimizer.step()
        assert_same_weights(hooked, plain)
        assert_same_weights(served, plain)

        rows = kvlane.torch.Embedding("rows", 2, node=node)
        kvlane.torch.SGD(rows.parameters(), 0.1, node=node)
        rows(torch.tensor([me, 7])).sum().backward()
        dist.all_reduce(gradient := next(rows.parameters()).grad)
        assert gradient.values()[:, 0].tolist() == [1, 1, 1, 3]
    dist.barrier()


CHECKS = [name for name in globals() if name.startswith("check_")]

if __name__ == "__main__":
    dist.init_process_group("kvlane")
    for name in sys.argv[1:] or CHECKS:
        globals()[name](dist.get_rank())
        print(f"rank {dist.get_rank()} passed {name}\n", end="", flush=True)
    dist.destroy_process_group()
