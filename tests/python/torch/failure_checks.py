"""Rank 1 of 2 is killed while rank 0 has buckets in flight."""

import os
import signal
from types import SimpleNamespace

import torch
from checks import Net, assert_same_weights, loss, raises
from ddp_checks import SMALL_BUCKETS, plain_training, used_net
from torch.nn.parallel import DistributedDataParallel as DDP

import kvlane
import kvlane.torch


def check_a_death_raises_in_backward_and_in_step(node):
    ddp = DDP(used_net(), **SMALL_BUCKETS)
    kvlane.torch.register_comm_hook(ddp, node)
    plain_training(ddp, torch.optim.SGD(ddp.parameters()))
    model = Net()
    optimizer = kvlane.torch.SGD(model.parameters(), node=node)

    if node.rank == 1:
        node.barrier()
        os.kill(os.getpid(), signal.SIGKILL)
    ((average, hook),) = ddp._comm_hooks
    bucket = SimpleNamespace(index=lambda: 99, buffer=lambda: torch.ones(3), is_last=lambda: False)
    left_to_ddp = average(hook, bucket)
    ddp.module.conv.weight.register_hook(lambda _: node.barrier())
    with raises(kvlane.JobError, "worker 1"):
        loss(ddp, 0, 0).backward()
    with raises(RuntimeError, "GroupError.*worker 1"):
        left_to_ddp.wait()

    loss(model, 0, 0).backward()
    with raises(kvlane.JobError, "worker 1"):
        optimizer.step()
    assert_same_weights(model, Net(), rtol=0, atol=0)
