"""Ordinary training scripts, each run on Gloo and then on kvlane. They must learn the same.

test_backend.py runs it. It forks four ranks, which meet in a file.
"""

import contextlib
import os
import warnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checks import EXACT
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import kvlane.torch  # noqa: F401

RANKS = 4
# Gloo rounds every partial sum of 16-bit numbers.
TOLERANCES = {
    "fsdp_in_bfloat16": {"rtol": 0, "atol": 0.01},
    "ddp_with_a_compressing_hook": {"rtol": 0, "atol": 0.001},
}


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 7), nn.Tanh(), nn.Linear(7, 3))


def train(model, optimizer=None, steps=(0, 1, 2, 3), shard=None, clip=False):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1, 0.9)
    for step in steps:
        torch.manual_seed(100 * step + (dist.get_rank() if shard is None else shard))
        optimizer.zero_grad()
        (model(torch.randn(5, 6)) - torch.randn(5, 3)).square().mean().backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return tree_map_only(DTensor, DTensor.full_tensor, dict(model.state_dict()))


def mesh_of(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def sharded(model, mesh=None, **options):
    for module in model[0], model[2], model:
        fully_shard(module, mesh=mesh or mesh_of(data=RANKS), **options)
    return model


def split(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def ddp():
    model = network(dist.get_rank()).append(nn.BatchNorm1d(3))
    return train(DDP(model, bucket_cap_mb=0.0002, gradient_as_bucket_view=True))


def ddp_with_a_static_graph():
    return train(DDP(network(), static_graph=True))


def ddp_with_uneven_inputs():
    model = DDP(network(), find_unused_parameters=True)
    for divisor in True, False:
        with model.join(divide_by_initial_world_size=divisor):
            train(model, steps=range(1 + dist.get_rank()))
    return model.state_dict()


def ddp_with_sparse_gradients():
    torch.manual_seed(0)
    model = DDP(nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 1)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(3):
        optimizer.zero_grad()
        model(torch.arange(step, step + dist.get_rank() + 1)).square().sum().backward()
        optimizer.step()
    return model.state_dict()


def ddp_with_a_compressing_hook():
    model = DDP(network())
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return train(model)


def ddp_with_power_sgd():
    model = DDP(network())
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return train(model)


def zero():
    model = DDP(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    weights = train(model, optimizer)
    optimizer.consolidate_state_dict()
    return weights, optimizer.state_dict()["state"] if dist.get_rank() == 0 else None


def fsdp():
    return train(sharded(network()), clip=True)


def fsdp_in_bfloat16():
    return train(sharded(network().float(), mp_policy=MixedPrecisionPolicy(torch.bfloat16)))


def hybrid_fsdp():
    return train(sharded(network(), mesh_of(copies=2, shards=2)))


def tensor_parallel():
    return train(split(network(), mesh_of(tensor=RANKS)), shard=0)


def fsdp_with_tensor_parallel():
    mesh = mesh_of(data=2, tensor=2)
    model = sharded(split(network(), mesh["tensor"]), mesh["data"])
    return train(model, shard=mesh["data"].get_local_rank())


def compiled_tensor_parallel():
    model = split(network(), mesh_of(tensor=RANKS))
    model.compile(backend="aot_eager")
    return train(model, shard=0)


def pipeline():
    rank = dist.get_rank()
    torch.manual_seed(rank)
    layer = nn.Linear(6, 6)
    schedule = Schedule1F1B(PipelineStage(layer, rank, RANKS, torch.device("cpu")), 4, nn.MSELoss())
    batch = torch.randn(8, 6)
    schedule.step(*[batch][: rank == 0], target=batch if rank == RANKS - 1 else None)
    return layer.weight.grad


def checkpoints():
    """Saved from one layout, also while training goes on, and loaded into another."""

    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), states.get_state_dict(model, optimizer)))

    folders = [f"{dist.get_backend()}-{kind}" for kind in ("sync", "async")]
    model = sharded(network())
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    train(model, optimizer)
    dcp.save(state_of(model, optimizer), checkpoint_id=folders[0])
    saving = dcp.async_save(
        state_of(model, optimizer), checkpoint_id=folders[1], process_group=dist.new_group()
    )
    results = [train(model, optimizer, range(4, 6))]
    saving.result()
    for folder in folders:
        model = sharded(network(1), mesh_of(copies=2, shards=2))
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        dcp.load(state := state_of(model, optimizer), checkpoint_id=folder)
        states.set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        results.append(train(model, optimizer, range(4, 6)))
        assert_close(results[-1], results[0], **EXACT)
    return results


def a_full_state_from_rank_0():
    model = sharded(network())
    options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    whole = network(1).state_dict() if dist.get_rank() == 0 else {}
    states.set_model_state_dict(model, whole, options=options)
    return train(model)


SCRIPTS = [
    *(ddp, ddp_with_a_static_graph, ddp_with_uneven_inputs, ddp_with_sparse_gradients),
    *(ddp_with_a_compressing_hook, ddp_with_power_sgd, zero),
    *(fsdp, fsdp_in_bfloat16, hybrid_fsdp, tensor_parallel, fsdp_with_tensor_parallel),
    *(compiled_tensor_parallel, pipeline, checkpoints, a_full_state_from_rank_0),
]


@contextlib.contextmanager
def backend(name, rank):
    dist.init_process_group(name, f"file://{os.path.abspath(name)}", rank=rank, world_size=RANKS)
    yield
    dist.barrier()
    dist.destroy_process_group()


def run(rank):
    torch.set_default_dtype(torch.float64)
    warnings.simplefilter("ignore")
    with backend("gloo", rank):
        expected = [script() for script in SCRIPTS]
    with backend("kvlane", rank):
        for script, result in zip(SCRIPTS, expected):
            assert_close(script(), result, **TOLERANCES.get(script.__name__, EXACT))
            print(f"rank {rank} passed {script.__name__}\n", end="", flush=True)


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run, (), RANKS, start_method="fork")
