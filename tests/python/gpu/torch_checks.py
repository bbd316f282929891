"""kvlane.torch on CUDA tensors, in a job of two workers, beside the same code on Gloo.

Gloo gets CUDA tensors for training, and the CPU's for the calls, some of which it has only there.
On the stand-in it always gets the CPU's.
"""

import copy
import io
import os
import threading

import driver
import torch
import torch.distributed as dist
from checking import run_checks
from pytest import raises
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel as DDP

import kvlane
import kvlane.torch

if driver.STAND_IN:
    import simulated_cuda  # noqa: F401

RANK = int(os.environ["KVLANE_RANK"])
torch.cuda.set_device(RANK % torch.cuda.device_count())
CPU, GPU = torch.device("cpu"), torch.empty(0).cuda().device
GLOO_DEVICE = CPU if driver.STAND_IN else GPU
IDS = 40


def close(ours, theirs, tolerance=1e-4):
    ours, theirs = list(ours), list(theirs)
    assert len(ours) == len(theirs) > 0
    for mine, other in zip(ours, theirs):
        torch.testing.assert_close(
            mine.detach().cpu(), other.detach().cpu(), rtol=tolerance, atol=tolerance
        )


def numbers(device, *shape, dtype=torch.float32):
    values = torch.arange(torch.Size(shape).numel()).view(shape) % 50 + RANK
    return values.to(dtype).to(device)


def every_call(group, device):
    def made(*shape, **keywords):
        results.append(numbers(device, *shape, **keywords))
        return results[-1]

    results, other = [], 1 - RANK
    for dtype in torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.complex64:
        dist.all_reduce(made(7, dtype=dtype), group=group)
    dist.all_reduce(made(600_001), dist.ReduceOp.MAX, group)
    dist.all_reduce(made(0), group=group)
    dist.all_reduce(made(), group=group)
    dist.all_reduce(made(3, 4).t(), group=group, async_op=True).wait()
    dist.broadcast(made(5), 1, group)
    dist.reduce(reduced := numbers(device, 5), 0, group=group)
    results += [reduced] * (RANK == 0)
    dist.all_gather([made(3), made(3)], made(3), group)
    dist.all_gather([made(70_000), made(70_000)], made(70_000), group, async_op=True).wait()
    dist.all_gather_into_tensor(made(6), made(3), group)
    dist.reduce_scatter_tensor(made(3), numbers(device, 6), group=group)
    dist.reduce_scatter(made(3), [numbers(device, 3), numbers(device, 3) * 2], group=group)
    dist.gather(made(2), [made(2), made(2)] if RANK else None, 1, group)
    dist.scatter(made(2), None if RANK else [made(2), numbers(device, 2) * 3], 0, group)
    dist.all_to_all_single(made(4 if RANK else 2), made(3), [1 + RANK] * 2, [1, 2], group)
    for work in dist.isend(made(4), other, group), dist.irecv(made(4), other, group):
        work.wait()
    dist.all_gather_object(objects := [None, None], RANK, group)
    dist.barrier(group)
    return [*results, torch.tensor(objects)]


def check_every_call_gives_gloos_result(node, gloo):
    ours = every_call(None, GPU)
    close(ours, every_call(gloo, CPU), 0)
    assert all(each.is_cuda for each in ours[:-1])


def check_a_sparse_all_reduce(node, gloo):
    device = GLOO_DEVICE  # The simulated device has no sparse tensors.
    dense = numbers(device, 4, 3) * (numbers(device, 4, 1) % 2)
    dist.all_reduce(sparse := dense.to_sparse(1))
    dist.all_reduce(dense)
    close([sparse.to_dense()], [dense], 0)


def late(tensor, value):
    """Fills it on the current stream, well after the call."""
    if not driver.STAND_IN:
        torch.cuda._sleep(50_000_000)
    return tensor.fill_(value)


def check_ops_follow_the_current_stream_and_any_stream_may_read_the_result(node, gloo):
    key, group = node.declare("plain", 1000), node.group("plain")
    for add_up in (
        dist.all_reduce,
        lambda tensor: dist.all_reduce(tensor, async_op=True).wait(),
        lambda tensor: dist.all_reduce(tensor, async_op=True).get_future().wait(),
        lambda tensor: dist.all_reduce(tensor.view(10, 100).t(), async_op=True).get_future().wait(),
        key.pushpull,
        group.allreduce,
    ):
        tensor = numbers(GPU, 1000)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            add_up(late(tensor, RANK + 1))
        assert tensor.cpu().tolist() == [3] * 1000
    group.close()


def check_a_futures_callback_may_compute(node, gloo):
    with torch.cuda.stream(torch.cuda.Stream()):
        work = dist.all_reduce(late(numbers(GPU, 9), 1), async_op=True)
        doubled = work.get_future().then(lambda done: done.value()[0] * 2)
        assert doubled.wait().cpu().tolist() == [4] * 9


def check_a_wait_is_not_for_later_work_on_the_stream(node, gloo):
    stream, gate = torch.cuda.Stream(), driver.gate()
    for is_held in False, True:  # The first run loads the kernels, which may wait for every stream.
        with torch.cuda.stream(stream):
            outputs = [numbers(GPU, 4).zero_() for _ in range(2)]
            work = dist.all_gather(outputs, numbers(GPU, 4).fill_(RANK), async_op=True)
        giving_up = threading.Timer(20, gate.open)
        if is_held:
            gate.shut(stream.cuda_stream)
            giving_up.start()
        work.wait()
        if is_held:
            assert giving_up.is_alive()
            giving_up.cancel()
            gate.open()
        assert [each.cpu().tolist() for each in outputs] == [[0] * 4, [1] * 4]


class Tagged(torch.Tensor):
    pass


def check_a_subclass_follows_the_current_stream_too(node, gloo):
    key, result = node.declare("tagged", 9), numbers(GPU, 9)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        key.pushpull(late(numbers(GPU, 9), 1).as_subclass(Tagged), result)
    assert result.cpu().tolist() == [2] * 9


def check_refusals(node, gloo):
    with raises(kvlane.UsageError, match="must be on one device"):
        dist.all_gather_into_tensor(numbers(CPU, 4), numbers(GPU, 2))
    with raises(RuntimeError, match="disagree"):
        dist.all_reduce(numbers(GPU, 2 + RANK), async_op=True).get_future().wait()
    with raises(kvlane.UsageError, match="not contiguous"):
        node.declare("turned", 6).push(numbers(GPU, 2, 3).t())


class Net(nn.Module):
    def __init__(self, embedding=None):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(6, 30), nn.Tanh(), nn.Linear(30, 2))
        self.embedding = embedding

    def forward(self, inputs, ids):
        if self.embedding is not None:
            rows = self.embedding(ids)
            inputs = inputs + (rows.sum(1) if rows.dim() == 3 else rows)
        return self.layers(inputs).square().mean()


def batch(step, device):
    random = torch.Generator().manual_seed(2 * step + RANK)
    inputs, ids = torch.randn(5, 6, generator=random), torch.randint(IDS, (5, 3), generator=random)
    return inputs.to(device), ids.to(device)


def train(model, optimizer, steps=(0, 1, 2), clip=None):
    device, norms = next(model.parameters()).device, []
    for step in steps:
        optimizer.zero_grad()
        model(*batch(step, device)).backward()
        if clip:
            norms.append(clip(model.parameters(), 0.05))
        optimizer.step()
    return norms


def on_gloo(gloo, kind=torch.optim.SGD, embedding=None, hook=None, **training):
    model = DDP(Net(embedding).to(GLOO_DEVICE), process_group=gloo)
    if hook:
        model.register_comm_hook(gloo, hook)
    optimizer = kind(model.parameters(), lr=0.1)
    return model.module, optimizer, train(model, optimizer, **training)


def check_a_checkpoint(node, gloo):
    model = Net(kvlane.torch.Embedding("saved", 6, node=node)).to(GPU)
    model.register_buffer("seen", numbers(GPU, 3) - RANK)
    dense = kvlane.torch.Adam(model.layers.parameters(), lr=0.1, node=node)
    rows = kvlane.torch.SGD(model.embedding.parameters(), lr=0.1, node=node)
    folder, runs = os.path.abspath("checkpoint"), []
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        train(model, dense)
        late(model.layers[0].bias.data, 1)
        kvlane.torch.save(node, folder, model=model)
        for _ in range(2):
            model.seen.zero_()
            kvlane.torch.restore(node, folder, model=model)
            assert model.layers[0].bias.tolist() == [1] * 30
            assert model.seen.tolist() == [0, 1, 2]
            train(model, dense)
            runs.append([each.detach().clone() for each in model.layers.parameters()])
        close(*runs)
    dense.close(), rows.close()


def check_weights_are_published_and_fetched(node, gloo):
    def net(device):
        model = Net().to(device)
        model.register_buffer("counts", numbers(device, 3, dtype=torch.int64))
        return model

    name, source = f"weights {RANK}", DDP(net(GPU))
    train(source, torch.optim.SGD(source.parameters(), lr=0.1))
    source.module.counts += 5
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late(source.module.layers[0].bias.data, 2)
        kvlane.torch.publish(node, name, source)
    mixed = net(GPU)
    mixed.layers[0].cpu(), mixed.layers[2].double()
    for model in net(GPU), net(CPU), mixed, DDP(net(GPU)):
        addresses = [each.data_ptr() for each in model.parameters()]
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            late(next(model.parameters()).data, 9)
            kvlane.torch.fetch(node, name, model)
            torch.cuda.synchronize()
        ours, theirs = ([x.float() for x in each.state_dict().values()] for each in (model, source))
        close(ours, theirs, 0)
        assert addresses == [each.data_ptr() for each in model.parameters()]


def check_ddp_on_the_backend_and_with_the_hook(node, gloo):
    expected = {hook: on_gloo(gloo, hook=hook)[0] for hook in (None, fp16_compress_hook)}
    for hook in None, fp16_compress_hook, "kvlane":
        with torch.cuda.stream(torch.cuda.Stream()):
            model = DDP(Net().to(GPU), bucket_cap_mb=1e-4)
            if hook == "kvlane":
                kvlane.torch.register_comm_hook(model, node)
            elif hook:
                model.register_comm_hook(None, hook)
            train(model, torch.optim.SGD(model.parameters(), lr=0.1))
            close(model.parameters(), expected.get(hook, expected[None]).parameters())


def check_an_optimizer_with_clipping_whenever_the_model_moves(node, gloo):
    expected, theirs, norms = on_gloo(gloo, torch.optim.Adam, clip=nn.utils.clip_grad_norm_)
    for moves_first in True, False:
        model = Net().to(GPU if moves_first else CPU)
        optimizer = kvlane.torch.Adam(model.parameters(), lr=0.1, node=node)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            ours = train(model.to(GPU), optimizer, range(2), kvlane.torch.clip_grad_norm_)
            assert ours[0].is_cuda
            ours += train(model.cpu(), optimizer, [2], kvlane.torch.clip_grad_norm_)
        close([*ours, *model.parameters()], [*norms, *expected.parameters()])
        states = (each.state_dict()["state"] for each in (optimizer, theirs))
        close(*([state[place]["exp_avg"] for place in range(4)] for state in states))
        optimizer.close()


def check_edits_and_torch_optims_state_reach_the_servers(node, gloo):
    expected, theirs, _ = on_gloo(gloo, torch.optim.Adam)
    for dtype in torch.float32, torch.bfloat16:
        model = Net().to(GPU, dtype)
        optimizer = kvlane.torch.Adam(model.parameters(), lr=0.1, node=node)
        model.load_state_dict(expected.state_dict())
        saved = copy.deepcopy(theirs.state_dict())
        for entry in saved["state"].values():
            entry["exp_avg"] = entry["exp_avg"].to(GPU)
        optimizer.load_state_dict(saved)
        optimizer.step()  # with no gradients
        model.layers[0].bias.data[RANK] = 5
        optimizer.step()
        assert model.layers[0].bias[:2].tolist() == [5, 5]
        close([model.layers[2].weight], [expected.layers[2].weight.to(dtype)], 0)
        close([optimizer.state_dict()["state"][0]["exp_avg"]], [saved["state"][0]["exp_avg"]], 0)
        optimizer.close()


def check_uneven_inputs_and_a_scaler(node, gloo):
    results = []
    for device in CPU, GPU:
        model = DDP(Net().to(device))
        optimizer = kvlane.torch.SGD(model.parameters(), lr=0.1, node=node)
        with Join([model, optimizer]):
            train(model, optimizer, range(1 + 2 * RANK))
        scaler = torch.amp.GradScaler(device.type, init_scale=4.0)
        for factor in 1.0, float("inf") if RANK else 1.0:
            optimizer.zero_grad()
            scaler.scale(model.module(*batch(0, device)) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2
        results.append(list(model.parameters()))
        optimizer.close()
    close(*results)


def check_embeddings(node, gloo):
    for number, mode in enumerate((None, "sum", "mean", "max")):
        options = {"padding_idx": 3} | ({"mode": mode} if mode else {})
        kind = "EmbeddingBag" if mode else "Embedding"
        ours = getattr(kvlane.torch, kind)(f"table {mode}", 6, node=node, **options)
        theirs = getattr(nn, kind)(IDS, 6, **options)
        ours.table.set([3], torch.zeros(6))  # as our padding always reads
        theirs.weight.data = torch.from_numpy(ours.table.pull(range(IDS)))
        expected, _, norms = on_gloo(gloo, embedding=theirs, clip=nn.utils.clip_grad_norm_)

        model = Net(ours).to(GPU if number != 1 else CPU)
        optimizer = kvlane.torch.SGD(model.parameters(), lr=0.1, node=node)
        model.to(GPU)
        assert all(each.is_cuda for each in model.parameters())
        kvlane.torch.prefetch({ours: batch(0, GPU)[1]})
        if number % 2:
            found = train(model, optimizer, clip=kvlane.torch.clip_grad_norm_)
        else:
            found = train(DDP(model), optimizer, clip=nn.utils.clip_grad_norm_)
        close([*found, *model.layers.parameters()], [*norms, *expected.layers.parameters()])
        close([torch.from_numpy(ours.table.pull(range(IDS)))], [theirs.weight])

        ids = batch(9, GPU)[1]
        torch.save(ours, saved := io.BytesIO())
        saved.seek(0)
        on_cpu = torch.load(saved, "cpu", weights_only=False)
        outputs = [ours(ids), ours(ids.cpu()), copy.deepcopy(ours)(ids), on_cpu(ids)]
        assert [each.is_cuda for each in outputs] == [True, True, True, False]
        close(outputs, [theirs(ids.to(GLOO_DEVICE))] * 4)
        optimizer.close()


def check_bags_with_offsets_and_weights_and_two_lookups(node, gloo):
    results = []
    for device in CPU, GPU:
        with torch.device(device):
            bags = kvlane.torch.EmbeddingBag(f"on {device.type}", 6, node=node, mode="sum", seed=1)
        optimizer = kvlane.torch.Adagrad(bags.parameters(), lr=0.1, node=node)
        ids, offsets = batch(0, device)[1].view(-1), torch.tensor([0, 4, 4, 9]).to(device)
        weights = numbers(device, 15).requires_grad_()
        pooled = bags(ids, offsets, weights) + bags(ids + 1, offsets)
        assert pooled.device == device
        pooled.square().sum().backward()
        optimizer.average_gradients()
        optimizer.step()
        results.append([pooled, weights.grad, bags.anchor.grad.values(), bags.state_dict()["rows"]])
        optimizer.close()
    close(*results, 1e-3)


if __name__ == "__main__":
    store = f"file://{os.path.abspath('store')}"
    dist.init_process_group("kvlane", store, rank=RANK, world_size=2)
    with kvlane.Node() as node:
        run_checks(globals(), RANK, node, dist.new_group(backend="gloo"))
    dist.destroy_process_group()
