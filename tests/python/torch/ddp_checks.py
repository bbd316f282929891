"""The hook, against DDP on Gloo."""

import contextlib
import copy
import itertools
import pickle
import socket
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from checks import STEPS, Net, assert_same_weights, loss, raises
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import kvlane
import kvlane.torch

# DDP begins with one bucket, and rebuilds it as several of this size.
SMALL_BUCKETS = {"bucket_cap_mb": 200 / 2**20}


def used_net(seed=0):
    model = Net(seed)
    model.never.requires_grad_(False)
    return model


def compare(node, model, train, tolerance=None, **options):
    """Trains a copy under each, and gives the hook's DDP."""
    gloo, hooked = (DDP(copy.deepcopy(model), **SMALL_BUCKETS, **options) for _ in range(2))
    kvlane.torch.register_comm_hook(hooked, node)
    start = copy.deepcopy(hooked.module)
    for ddp in gloo, hooked:
        train(ddp, torch.optim.SGD(ddp.parameters(), lr=0.1, momentum=0.9))
    assert_same_weights(hooked, gloo, **tolerance or {"rtol": 1e-6, "atol": 1e-6})
    moved = (not torch.equal(*pair) for pair in zip(hooked.parameters(), start.parameters()))
    assert any(moved)

    mine = torch.cat([each.detach().double().flatten() for each in hooked.parameters()])
    first = mine.clone()
    dist.broadcast(first, 0)
    assert torch.equal(mine, first)
    return hooked


def plain_training(ddp, optimizer, sometimes=lambda step, rank: True, steps=STEPS):
    rank = dist.get_rank()
    for step in range(steps):
        optimizer.zero_grad(set_to_none=step % 2 == 0)
        loss(ddp, step, rank, sometimes(step, rank)).backward()
        optimizer.step()


def check_torchrun_makes_one_job(node):
    assert (node.rank, node.num_workers) == (dist.get_rank(), dist.get_world_size())


def check_weights_match_gloo_across_a_rebuild(node):
    for view, static in itertools.product((False, True), repeat=2):
        options = {"gradient_as_bucket_view": view, "static_graph": static}
        facts = compare(
            node, used_net(node.rank), plain_training, **options
        )._get_ddp_logging_data()
        assert facts["has_rebuilt_buckets"]
        assert facts["rebuilt_bucket_sizes"] != facts["bucket_sizes"]


def check_gloo_carries_no_gradient(node):
    ddp = DDP(used_net(), **SMALL_BUCKETS)
    kvlane.torch.register_comm_hook(ddp, node)
    optimizer = torch.optim.SGD(ddp.parameters())
    plain_training(ddp, optimizer)
    collectives = ddp.process_group._get_sequence_number_for_group()
    plain_training(ddp, optimizer)
    assert ddp.process_group._get_sequence_number_for_group() == collectives > 0


def check_other_types(node):
    for dtype in torch.float64, torch.float16, torch.bfloat16:
        ulps = 8 * torch.finfo(dtype).eps
        compare(node, used_net().to(dtype), plain_training, {"rtol": ulps, "atol": ulps})


def check_find_unused_parameters(node):
    def train(ddp, optimizer):
        plain_training(ddp, optimizer, lambda step, rank: rank < step % 3)

    for view in False, True:
        compare(node, Net(), train, find_unused_parameters=True, gradient_as_bucket_view=view)


def check_a_skipped_last_bucket(node):
    def train(ddp, optimizer):
        plain_training(ddp, optimizer, lambda step, rank: False)

    model = Net()
    model._parameters = {"idle": nn.Parameter(torch.ones(100)), **model._parameters}
    options = {"find_unused_parameters": True, "skip_all_reduce_unused_params": True}
    ((_, hook),) = compare(node, model, train, **options)._comm_hooks
    assert hook._in_flight, "the hook saw the last bucket"


def check_no_sync(node):
    def train(ddp, optimizer):
        for step in range(3 * STEPS):
            with ddp.no_sync() if step % 3 < 2 else contextlib.nullcontext():
                (loss(ddp, step, node.rank) / 3).backward()
            if step % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()

    for view in False, True:
        compare(node, used_net(), train, gradient_as_bucket_view=view)


def check_join_with_uneven_data(node):
    def train(ddp, optimizer, initial, sometimes):
        for epoch in range(2):
            with ddp.join(divide_by_initial_world_size=initial):
                plain_training(ddp, optimizer, sometimes, steps=2 + (node.rank + epoch) % 3)

    for initial in True, False:
        always = partial(train, initial=initial, sometimes=lambda step, rank: True)
        compare(node, used_net(), always)
        compare(node, used_net(), always, gradient_as_bucket_view=True)
        some = partial(train, initial=initial, sometimes=lambda step, rank: rank < step % 3)
        compare(node, Net(), some, find_unused_parameters=True)


def check_join_with_accumulation(node):
    def train(ddp, optimizer):
        with ddp.join(divide_by_initial_world_size=False):
            for step in range(2 * (1 + node.rank)):
                with contextlib.nullcontext() if step % 2 else ddp.no_sync():
                    loss(ddp, step, node.rank).backward()
                if step % 2:
                    optimizer.step()
                    optimizer.zero_grad()

    compare(node, used_net(), train)


def check_an_overflow_on_one_rank_and_clipping(node):
    def train(ddp, optimizer):
        scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        for step in range(STEPS):
            optimizer.zero_grad()
            factor = float("inf") if (step, node.rank) == (2, 1) else 1
            scaler.scale(loss(ddp, step, node.rank) * factor).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(ddp.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 512

    compare(node, used_net(), train)


def check_sparse_gradients(node):
    def train(ddp, optimizer):
        for step in range(STEPS):
            optimizer.zero_grad()
            ddp(torch.tensor([node.rank, step])).square().mean().backward()
            assert ddp.module[0].weight.grad.is_sparse
            optimizer.step()

    torch.manual_seed(0)
    compare(node, nn.Sequential(nn.Embedding(STEPS, 2, sparse=True), nn.Linear(2, 1)), train)


def check_copies_of_a_hooked_model(node):
    """As with PyTorch's hooks, a copy trains on the process group until it gets its own."""
    hooked = compare(node, used_net(), plain_training)
    copies = copy.deepcopy(hooked), pickle.loads(pickle.dumps(hooked)), copy.deepcopy(hooked)
    kvlane.torch.register_comm_hook(copies[2], node)
    for ddp in hooked, *copies:
        plain_training(ddp, torch.optim.SGD(ddp.parameters(), lr=0.1))
        assert_same_weights(ddp, hooked)


def check_a_subgroup_with_a_node_of_its_own(node):
    group = dist.new_group([0, 2])
    if node.rank == 1:
        return
    gloo, hooked = (DDP(used_net(), process_group=group) for _ in range(2))
    with raises(kvlane.UsageError, "has 2 ranks, but the kvlane job has 3"):
        kvlane.torch.register_comm_hook(hooked, node)  # Rank 1 never calls it.
    with kvlane.Node(workers=2, rank=group.rank(), rendezvous="pair", interface="lo") as pair:
        kvlane.torch.register_comm_hook(hooked, pair)
        for ddp in gloo, hooked:
            plain_training(ddp, torch.optim.SGD(ddp.parameters(), lr=0.1))
    assert_same_weights(hooked, gloo)


def check_two_models_in_one_backward(node):
    def gradients(hook):
        models = [DDP(used_net(seed), **SMALL_BUCKETS) for seed in range(2)]
        for model in models if hook else ():
            kvlane.torch.register_comm_hook(model, node)
        for step in range(3):
            (loss(models[0], step, node.rank) * loss(models[1], step, node.rank)).backward()
        return [each.grad for model in models for each in model.parameters()]

    assert_close(gradients(hook=True), gradients(hook=False))


def check_buckets_travel_while_backward_goes_on(node):
    """Backward stops at the first layer until the last layer's mean has come back."""
    ddp = DDP(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)), **SMALL_BUCKETS)
    kvlane.torch.register_comm_hook(ddp, node)
    for _ in range(2):
        ddp(torch.ones(8)).sum().backward()
    ((_, hook),) = ddp._comm_hooks
    waits = []
    ddp.module[0].weight.register_hook(lambda _: waits.append(hook._in_flight[0].wait()))
    ddp(torch.ones(8)).sum().backward()
    assert len(waits) == 1


def trained_on(node, dtype=torch.float32, *, by_keys):
    def pushed():
        return sum(link.bytes_sent for link in node.counters() if link.role == "server")

    ddp = DDP(used_net().to(dtype), **SMALL_BUCKETS)
    kvlane.torch.register_comm_hook(ddp, node)
    before = pushed()
    plain_training(ddp, torch.optim.SGD(ddp.parameters(), lr=0.1))
    assert (pushed() > before) == by_keys
    return ddp


def assert_keys_give_the_same_bits(keyed_node, node, dtype=torch.float32):
    models = trained_on(keyed_node, dtype, by_keys=True), trained_on(node, dtype, by_keys=False)
    assert_same_weights(*models, rtol=0, atol=0)


def open_another(node, name, **options):
    job = {"workers": node.num_workers, "rank": node.rank, "rendezvous": name, "interface": "lo"}
    return kvlane.Node(**job, **options)


def check_an_elastic_job_has_the_same_bits_by_keys(node):
    with open_another(node, "elastic", max_workers=node.num_workers) as elastic:
        for dtype in torch.float32, torch.bfloat16:
            assert_keys_give_the_same_bits(elastic, node, dtype)


def check_a_job_with_no_port_to_spare_has_the_same_bits(node):
    """The server's one lane takes the only port that the workers could listen on."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = torch.tensor(holder.getsockname()[1])
        dist.broadcast(port, 0)
        with open_another(node, "ports", transport="tcp", lanes=1, ports=int(port)) as tight:
            assert_keys_give_the_same_bits(tight, node)


def check_workers_that_cant_reach_each_other_have_the_same_bits(node):
    """Ranks 1 and 2 give addresses at which nobody answers, as behind a firewall."""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        advertise = f"127.0.0.1:{silent.getsockname()[1]}" if node.rank else None
        with open_another(node, "apart", transport="tcp", advertise=advertise) as apart:
            with mock.patch("kvlane.torch._means._LINK_SECONDS", 0.5):
                by_keys = trained_on(apart, by_keys=True)
            silent.close()  # Or the node's close would wait for the attempt to time out.
    assert_same_weights(by_keys, trained_on(node, by_keys=False), rtol=0, atol=0)


def check_the_others_go_on_when_a_worker_closes(node):
    """Worker r makes 5 - r steps, and each of its gradients is r."""
    model = nn.Module()
    layers = model.layers = nn.ParameterList(torch.zeros(50) for _ in range(3))
    model.forward = lambda factor: sum(each.sum() for each in layers) * factor
    ddp = DDP(model, **SMALL_BUCKETS, gradient_as_bucket_view=True)
    with open_another(node, "uneven") as uneven:
        kvlane.torch.register_comm_hook(ddp, uneven)
        for mean in [1, 1, 1, 0.5, 0][: 5 - node.rank]:
            ddp.zero_grad()
            ddp(node.rank).backward()
            assert all((each.grad == mean).all() for each in layers)
    node.barrier()


class Data(TensorDataset):
    """Its forked workers read a model that the servers train."""

    def __init__(self, model):
        super().__init__(torch.arange(12.0).unsqueeze(1))
        self.model = model

    def __getitem__(self, index):
        assert all(each.isfinite().all() for each in self.model.parameters())
        return super().__getitem__(index)


def check_dataloader_workers(node):
    on_servers, ddp = nn.Linear(1, 1), DDP(nn.Linear(1, 1))
    on_servers.load_state_dict(ddp.module.state_dict())
    kvlane.torch.register_comm_hook(ddp, node)
    optimizers = (
        kvlane.torch.SGD(on_servers.parameters(), node=node),
        torch.optim.SGD(ddp.parameters()),
    )
    data = Data(nn.ModuleList([on_servers, ddp]))
    sampler = DistributedSampler(data)
    loader = DataLoader(data, 2, sampler=sampler, num_workers=2, multiprocessing_context="fork")
    steps = 0
    for _ in range(2):
        for (inputs,) in loader:
            for model, optimizer in zip((on_servers, ddp), optimizers):
                optimizer.zero_grad()
                model(inputs).square().mean().backward()
                optimizer.step()
            steps += 1
    assert steps == len(data) // node.num_workers
    assert_same_weights(on_servers, ddp)
    optimizers[0].close()


def check_an_embedding_inside_ddp_and_its_checkpoint(node):
    """test_jobs.py restores it in a job that has no hook."""
    embedding = kvlane.torch.Embedding("rows", 1, node=node, init_range=0)
    ddp = DDP(nn.Sequential(embedding, nn.Linear(1, 1, bias=False)), **SMALL_BUCKETS)
    nn.init.ones_(ddp.module[1].weight)
    kvlane.torch.register_comm_hook(ddp, node)
    optimizer = kvlane.torch.SGD(embedding.parameters(), lr=node.num_workers, node=node)
    for step in range(4):
        ddp.zero_grad()
        ddp(torch.tensor([node.rank, 7])).sum().backward()
        optimizer.step()
        assert_close(ddp.module[1].weight.grad.item(), -step * (1.0 + node.num_workers))
        if step == 2:
            kvlane.torch.save(node, Path("rows").absolute())


def check_the_hooks_refusals(node):
    with raises(TypeError, "not a DistributedDataParallel"):
        kvlane.torch.register_comm_hook(Net(), node)
    with raises(kvlane.UsageError, "different models"):
        kvlane.torch.register_comm_hook(DDP(nn.ModuleDict({f"{node.rank}": nn.Linear(1, 1)})), node)
    ddp = DDP(nn.Linear(1, 1))
    ddp.module.to("meta")
    with raises(kvlane.UsageError, '"weight" is on the device meta'):
        kvlane.torch.register_comm_hook(ddp, node)
