"""Changes to weights, to an optimizer's state and to its groups, against torch.optim."""

import copy
from collections import defaultdict

import torch
from checks import EXACT, Net, assert_same_weights, raises
from optimizer_checks import Pair, all_but
from torch import nn
from torch.testing import assert_close

import kvlane
import kvlane.torch


def edit_both(pair, edit, ranks):
    if pair.node.rank in ranks:
        edit(pair.model, pair.optimizers[0])
    edit(pair.reference, pair.optimizers[1])


def check_an_edit_of_a_weight_on_any_worker(node):
    def through_numpy(model, _):
        model.out.bias.detach().numpy()[1] = 3

    with Pair(node, "SGD", lr=0.1, momentum=0.9) as pair:
        for ranks in [0], [2], [1, 2], [0, 1, 2]:
            for edit in (
                lambda model, _: model.hidden.weight.data.mul_(0.5),
                lambda model, _: model.conv.weight.data.clamp_(-0.1, 0.1),  # channels_last
                lambda model, _: model.never.bias.data.add_(1),
                through_numpy,
            ):
                for each in pair.model, pair.reference:
                    for parameter in each.parameters():
                        parameter.grad = torch.ones_like(parameter)
                    each.never.zero_grad()
                edit_both(pair, edit, ranks)
                for optimizer in pair.optimizers:
                    optimizer.step()
                assert_same_weights(pair.model, pair.reference, **EXACT)


def check_edits_merge_or_conflict(node):
    weight = nn.Parameter(torch.zeros(node.num_workers))
    optimizer = kvlane.torch.SGD([weight], lr=1, momentum=0.5, node=node)
    weight.data[node.rank] = 1 + node.rank
    optimizer.step()
    assert weight.tolist() == [1, 2, 3]

    weight.grad = torch.ones_like(weight)
    weight.data[0] = 10 + node.rank
    with raises(kvlane.UsageError, r"workers \[0, 1, 2\] changed the parameter.* different ways"):
        optimizer.step()
    weight.data[0] = 10
    optimizer.step()
    assert_close(weight.tolist(), [9.0, 1.0, 2.0])

    optimizer.state[weight]["momentum_buffer"].fill_(5 + node.rank)
    with raises(kvlane.UsageError, "changed the state of.* different ways"):
        optimizer.step()
    optimizer.close()


def check_an_async_workers_edits(node):
    weight = nn.Parameter(torch.zeros(1))
    optimizer = kvlane.torch.SGD([weight], lr=1, momentum=0.5, node=node, mode="async")
    if node.rank == 2:
        weight.data.fill_(10)
        optimizer.state[weight]["momentum_buffer"] = torch.tensor([4.0])
        weight.grad = torch.ones(1)
        optimizer.step()
    node.barrier()
    optimizer.zero_grad()
    optimizer.step()
    assert weight == 7
    optimizer.close()


def check_async_workers_that_all_resume_dont_undo_each_others_steps(node):
    weight = nn.Parameter(torch.zeros(2))
    optimizer = kvlane.torch.SGD([weight], lr=1, node=node, mode="async")
    weight.data.fill_(10)
    weight.grad = torch.ones(2)
    for rank in range(node.num_workers):
        if rank == node.rank:
            optimizer.step()
        node.barrier()
    if node.rank == 0:
        weight.data[0] = 20  # Its other element is stale.
        optimizer.step()
        assert weight.tolist() == [19, 9 - node.num_workers]
    optimizer.close()


def check_edits_of_the_state(node):
    def scale(model, optimizer):
        optimizer.state[model.out.weight]["exp_avg"].mul_(3)

    def set_step(model, optimizer):
        optimizer.state[model.scale]["step"] = torch.tensor(50.0)

    def replace(_, optimizer):
        optimizer.state = defaultdict(dict)

    with Pair(node, "Adam", lr=0.01) as pair:
        for step, edit in enumerate(
            (
                replace,
                scale,
                set_step,
                lambda model, optimizer: optimizer.state.pop(model.hidden.bias),
                lambda _, optimizer: optimizer.state.clear(),
            )
        ):
            for ranks in [1], [0, 1, 2]:
                pair.step(step)
                edit_both(pair, edit, ranks)
        pair.train()


def check_state_that_a_program_holds_stays_live(node):
    with Pair(node, "SGD", lr=0.1, momentum=0.9) as pair:
        pair.step(0)
        buffers = [
            optimizer.state[model.out.weight]["momentum_buffer"]
            for model, optimizer in zip((pair.model, pair.reference), pair.optimizers)
        ]
        pair.optimizers[0].state[pair.model.scale]["mine"] = "kept"
        pair.train()
        assert_close(*buffers, **EXACT)
        for each in buffers:
            each.zero_()
        pair.train()
        assert len(pair.optimizers[0]._engine.state._fetched) == 1, "every step fetches the rest"
        assert pair.optimizers[0].state[pair.model.scale]["mine"] == "kept"


def check_a_view_of_the_state_stays_live(node):
    for view in torch.Tensor.detach, torch.Tensor.numpy, lambda tensor: tensor[1]:
        with Pair(node, "Adam", lr=0.01) as pair:
            pair.step(0)
            views = [
                view(optimizer.state[model.out.weight]["exp_avg"])
                for model, optimizer in zip((pair.model, pair.reference), pair.optimizers)
            ]
            pair.step(1)
            assert_close(*views, **EXACT)
            for each in views:
                each[:] = 0
            pair.train()


def check_edits_of_the_groups(node):
    def groups(model):
        first = all_but(model, model.conv)
        return [{"params": first}, {"params": model.conv.parameters(), "lr": 0.1}]

    def move(_, optimizer):
        first, second = optimizer.param_groups
        second["params"].append(first["params"].pop(0))

    def split(_, optimizer):
        optimizer.add_param_group({"params": optimizer.param_groups[0]["params"].pop(2), "lr": 0.2})

    with Pair(node, "Adam", groups, lr=0.01, weight_decay=0.1) as pair:
        for step, edit in enumerate(
            (
                move,
                split,
                lambda _, optimizer: optimizer.param_groups.reverse(),
                lambda _, optimizer: optimizer.param_groups[0].update(decoupled_weight_decay=True),
                lambda _, optimizer: optimizer.param_groups.pop(),
            )
        ):
            pair.step(step)
            edit_both(pair, edit, range(node.num_workers))
        pair.train()
        pair.optimizers[0].param_groups[0]["params"].append(torch.zeros(1))
        with raises(kvlane.UsageError, "by hand; use add_param_group"):
            pair.optimizers[0].step()


def check_state_dicts_are_torch_optims(node):
    """One worker alone reads ours. Then each optimizer goes back to the other's."""
    for kind, settings in ("SGD", {"momentum": 0.9}), ("Adam", {}), ("AdamW", {}), ("Adagrad", {}):
        with Pair(node, kind, lr=0.01, **settings) as pair:
            ours, theirs = pair.optimizers
            pair.train()
            expected = copy.deepcopy(theirs.state_dict())
            if node.rank == 1:
                assert_close(ours.state_dict()["state"], expected["state"], **EXACT)
                assert ours.state_dict()["param_groups"] == expected["param_groups"]
            pair.step(0)
            saved = ours.state_dict()
            expected = copy.deepcopy(theirs.state_dict())
            for each in pair.optimizers:
                each.param_groups[0]["lr"] = 0.02
            pair.train()
            if node.rank == 0 or kind != "SGD":
                ours.load_state_dict(expected)
            ours.param_groups[0]["lr"] = 0.01
            theirs.load_state_dict(saved)
            pair.train()


def check_a_parameter_that_changes_its_type_is_refused(node):
    model = Net()
    optimizer = kvlane.torch.SGD(model.parameters(), node=node)
    model.double()
    with raises(kvlane.UsageError, "has become .* float64, but its optimizer was made for"):
        optimizer.step()
    optimizer.close()
