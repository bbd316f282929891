"""A job's last check, since its workers leave."""

from statistics import mean

import torch
from torch import nn
from torch.testing import assert_close

import kvlane.torch


def check_the_others_go_on_when_a_worker_leaves(node):
    weight = nn.Parameter(torch.zeros(1))
    optimizer = kvlane.torch.SGD([weight], lr=1, node=node)
    weight.grad = torch.tensor([-1.0 - node.rank])
    for _ in range(node.rank + 1):
        optimizer.step()
    means = [mean(range(1 + step, 1 + node.num_workers)) for step in range(node.rank + 1)]
    assert_close(weight.item(), float(sum(means)))
