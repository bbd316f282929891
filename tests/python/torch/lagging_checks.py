"""The last worker is slow to declare keys, and the others must not drop those before it has."""

import contextlib
import time
from unittest import mock

import torch
from checks import raises
from torch import nn

import kvlane
import kvlane.torch


def lags(node):
    return node.rank == node.num_workers - 1


def lagging(node):
    declare = kvlane.Node.declare

    def declare_late(*arguments, **keywords):
        time.sleep(0.1)
        return declare(*arguments, **keywords)

    if not lags(node):
        return contextlib.nullcontext()
    return mock.patch.object(kvlane.Node, "declare", declare_late)


def own_weight(node):
    weight = nn.Parameter(torch.tensor([10.0 + node.rank]))
    weight.grad = torch.ones(1)
    return weight


def check_all_refuse_a_group_and_keep_their_values(node):
    for mode in "sync", "async":
        weight = own_weight(node)
        with lagging(node), raises(kvlane.UsageError, "learning_rate is -1"):
            kvlane.torch.SGD([weight], lr=-1, node=node, mode=mode)
        assert weight == 10 + node.rank


def check_async_workers_start_alike_though_some_have_closed(node):
    weight = own_weight(node)
    with lagging(node):
        optimizer = kvlane.torch.SGD([weight], lr=1, node=node, mode="async")
    assert weight == 10
    optimizer.step()
    optimizer.close()


def check_steps_of_workers_that_have_closed_count_in_the_staleness(node):
    def restore_nothing():
        with raises(kvlane.NoCheckpointError, "absent"):
            kvlane.torch.restore(node, "absent")

    def save():
        kvlane.torch.save(node, "bounded")

    def save_nonsense():
        with raises(kvlane.UsageError, "could not be restored"):
            kvlane.torch.save(node, "bounded", nn.Identity())

    def save_and_restore():
        save()
        kvlane.torch.restore(node, "bounded")

    for before_the_steps in lambda: None, restore_nothing, save, save_nonsense, save_and_restore:
        weight = own_weight(node)
        with lagging(node):
            optimizer = kvlane.torch.SGD([weight], lr=1, node=node, mode="async", staleness=1)
            before_the_steps()
            optimizer.step()
        if lags(node):
            optimizer.step()
            assert weight <= 8
        optimizer.close()
