"""A job's last check, since its workers leave."""

import torch
from torch import nn
from torch.testing import assert_close

import kvlane.torch


def check_the_others_go_on_when_a_worker_leaves(node):
    weight = nn.Parameter(torch.zeros(1))
    optimizer = kvlane.torch.SGD([weight], lr=node.num_workers, node=node)
    weight.grad = torch.tensor([-1.0])
    for _ in range(node.rank + 1):
        optimizer.step()
    assert_close(weight.item(), float(sum(range(node.num_workers, 0, -1)[: node.rank + 1])))
