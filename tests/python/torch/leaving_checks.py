"""A job's last check, since its workers leave."""

from statistics import mean

import torch
from torch import nn
from torch.testing import assert_close

import kvlane.torch


def check_the_others_go_on_when_a_worker_leaves(node):
    weight = nn.Parameter(torch.zeros(6))
    optimizer = kvlane.torch.SGD([weight], lr=1, node=node)
    weight.grad = torch.full((6,), -1.0 - node.rank)
    means = [mean(range(1 + step, 1 + node.num_workers)) for step in range(node.rank + 1)]
    for each in means:
        assert_close(kvlane.torch.clip_grad_norm_(weight, 9).item(), each * 6**0.5)
        optimizer.step()
    assert_close(weight[0].item(), float(sum(means)))
