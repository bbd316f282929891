"""Workers that give an optimizer the same parameters in different orders."""

import torch
from checks import raises
from torch import nn
from torch.testing import assert_close

import kvlane
import kvlane.torch

SLOPES = {"a": 1.0, "b": 2.0, "c": 3.0}


def turned(items, node):
    items = list(items)
    return items[node.rank :] + items[: node.rank]


def assert_steps_apart(node, parameters, given):
    """Each starts at ten times its slope, and must get its own gradient."""
    optimizer = kvlane.torch.SGD(given, lr=1, node=node)
    sum(SLOPES[name] * each.sum() for name, each in parameters.items()).backward()
    optimizer.step()
    for name, each in parameters.items():
        assert_close(each, torch.full_like(each, 9 * SLOPES[name]))
    optimizer.close()


def made(names, size=lambda slope: 1):
    return {n: nn.Parameter(torch.full((size(SLOPES[n]),), 10 * SLOPES[n])) for n in names}


def check_named_parameters_in_any_order(node):
    parameters = made(turned(SLOPES, node))
    assert_steps_apart(node, parameters, parameters.items())


def check_names_are_found_in_the_module(node):
    model = nn.ParameterDict(made(turned(SLOPES, node)).items())
    assert_steps_apart(node, model, model.parameters())
    model = nn.ParameterDict(made(turned(SLOPES, node)).items())
    assert_steps_apart(node, model, [{"params": [each]} for each in model.parameters()])


def check_a_model_inside_another_on_one_worker(node):
    model = nn.ParameterDict(made(turned(SLOPES, node)).items())
    outer = nn.Sequential(model) if node.rank == 1 else model
    assert_steps_apart(node, model, outer.parameters())


def check_bare_tensors_are_known_by_shape_or_by_value(node):
    parameters = made(turned(SLOPES, node), size=int)
    assert_steps_apart(node, parameters, parameters.values())
    parameters = made(SLOPES)
    assert_steps_apart(node, parameters, parameters.values())


def check_variables_name_what_no_module_does(node):
    parameters = made(turned(SLOPES, node))
    assert_steps_apart(node, parameters, parameters.values())
    first, second = (nn.ParameterDict({"weight": each}) for each in made("ab").values())
    given = [each.weight for each in turned((first, second), node)]
    assert_steps_apart(node, {"a": first.weight, "b": second.weight}, given)


def check_what_could_be_confused_is_refused(node):
    twins = nn.Linear(2, 2), nn.Linear(2, 2)
    for each in twins:
        nn.init.constant_(each.weight, node.rank)
    for given in (
        list(made(turned(SLOPES, node)).values()),
        [torch.zeros(1), torch.zeros(1)],
        [each.weight for each in twins],
    ):
        with raises(kvlane.UsageError, "could be confused between the workers"):
            kvlane.torch.SGD(given, node=node)


def check_another_name_or_shape_is_refused_and_named(node):
    odd = node.rank == 2
    for model, pattern in (
        (nn.ParameterDict(made("b" if odd else "a")), r'0 and 2.*"a \[1\] float32", "b \[1\]'),
        (nn.Linear(2 + odd, 3 - odd, bias=False), r"weight \[2, 3\].*weight \[3, 2\]"),
    ):
        with raises(kvlane.UsageError, pattern):
            kvlane.torch.SGD(model.parameters(), node=node)
