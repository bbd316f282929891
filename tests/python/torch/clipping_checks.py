"""kvlane.torch.clip_grad_norm_ without DDP, against PyTorch's on all the workers' data."""

import hashlib
import math

import torch
from checks import EXACT, STEPS, Net, assert_same_weights, loss, raises
from embedding_checks import Recommender
from torch import nn
from torch.testing import assert_close

import kvlane
import kvlane.torch
from kvlane.torch import clip_grad_norm_


def check_clipping_with_gradients_that_only_some_workers_have(node):
    """Two optimizers, one of two groups. The rows are repeated within and between the workers."""
    embedding = kvlane.torch.Embedding("clipped", 4, node=node, dtype=torch.float64)
    every_id = torch.arange(Recommender.IDS)
    rows = nn.Embedding.from_pretrained(embedding(every_id).detach(), freeze=False)
    ours, theirs = (nn.Sequential(Net().double(), Recommender(each)) for each in (embedding, rows))
    optimizers = []
    for model, kinds, more in (ours, kvlane.torch, {"node": node}), (theirs, torch.optim, {}):
        groups = [{"params": model[0].parameters()}, {"params": model[1].out.parameters(), "lr": 1}]
        optimizers.append(kinds.SGD(groups, lr=0.1, momentum=0.9, **more))
        optimizers.append(kinds.SGD(model[1].embedding.parameters(), lr=2, **more))

    def total_loss(model, step, rank):
        return loss(model[0], step, rank, rank < step % 3) + 9 * model[1](step, rank)

    for step, order in zip(range(STEPS), (2, 2, 1, math.inf, 0.5, 3)):
        total_loss(ours, step, node.rank).backward()
        for rank in range(node.num_workers):
            (total_loss(theirs, step, rank) / node.num_workers).backward()
        expected = nn.utils.clip_grad_norm_(theirs.parameters(), 0.3, order)
        assert expected > 0.3
        listed = [each for each in ours[0].parameters() if each.grad is not None]
        assert_close(
            clip_grad_norm_([*listed, *ours[1].parameters()], 0.3, order), expected, **EXACT
        )
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(ours[0], theirs[0], **EXACT)
    assert_same_weights(ours[1].out, theirs[1].out, **EXACT)
    assert_close(embedding(every_id), rows.weight, **EXACT)
    for optimizer in optimizers[:2]:
        optimizer.close()


def check_the_bits_of_clipped_steps(node):
    """test_jobs.py compares them between the workers, and between two jobs."""
    torch.manual_seed(0)
    model = nn.Sequential(kvlane.torch.Embedding("bits", 64, node=node), nn.Linear(64, 9000))
    optimizer = kvlane.torch.Adam(model.parameters(), node=node)
    torch.manual_seed(node.rank)
    digest = hashlib.sha256()
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.randint(100, (50,))).square().mean().backward()
        digest.update(clip_grad_norm_(model.parameters(), 1e-3).numpy())
        optimizer.step()
    for each in model[0](torch.arange(100)), model[1].weight:
        digest.update(each.detach().numpy())
    print(f"clipped to {digest.hexdigest()}\n", end="", flush=True)
    optimizer.close()


def check_clipping_16_bits_a_part_and_nothing(node):
    first, second = (nn.Parameter(torch.zeros(4, dtype=torch.bfloat16)) for _ in range(2))
    rows = kvlane.torch.Embedding("narrow", 9, node=node, dtype=torch.bfloat16, init_range=0)
    optimizer = kvlane.torch.SGD([first, second, *rows.parameters()], lr=1, node=node)
    assert_close(clip_grad_norm_([first, *rows.parameters()], 1), torch.tensor(0.0))
    ((4 * first.sum() + second.sum() + 2 * rows(torch.tensor(7)).sum()) * node.rank).backward()
    norm = clip_grad_norm_([first, *rows.parameters()], 5)
    assert_close(norm, torch.tensor(10, dtype=torch.bfloat16))
    optimizer.step()
    assert (first[0], second[0], rows(torch.tensor(7))[0]) == (-2, -1, -1)
    optimizer.close()


def check_all_see_a_norm_that_is_not_finite(node):
    weight = nn.Parameter(torch.zeros(5))
    rows = kvlane.torch.Embedding("unbounded", 2, node=node)
    parameters = [weight, *rows.parameters()]
    optimizer = kvlane.torch.SGD(parameters, node=node)
    for value in math.inf, math.nan:
        for order in 2, math.inf:
            for output in weight[4], rows(torch.tensor(node.rank)).sum():
                optimizer.zero_grad()
                (output * (value if node.rank == 1 else 1)).backward()
                with raises(RuntimeError, "non-finite"):
                    clip_grad_norm_(parameters, 1, order, error_if_nonfinite=True)
                norm = clip_grad_norm_(parameters, 1, order)
                assert_close(norm, torch.tensor(value), equal_nan=True)
    optimizer.close()


def check_async_workers_clip_by_themselves(node):
    weight = nn.Parameter(torch.zeros(1))
    optimizer = kvlane.torch.SGD([weight], node=node, mode="async")
    for _ in range(node.rank):
        weight.grad = torch.tensor([2.0 * node.rank])
        assert clip_grad_norm_(weight, 1) == 2 * node.rank
        assert_close(weight.grad, torch.ones(1))
    optimizer.close()


def check_refusals_of_clipping(node):
    rows = kvlane.torch.Embedding("refused clipping", 1, node=node, init_range=0)
    optimizer = kvlane.torch.SGD(rows.parameters(), lr=1, node=node)
    (2 * rows(torch.tensor(3))).backward()
    with raises(kvlane.UsageError, "norm_type is 0"):
        clip_grad_norm_(rows.parameters(), 1, 0)
    with raises(kvlane.UsageError, "max_norm is -1"):
        clip_grad_norm_(rows.parameters(), -1)
    with raises(kvlane.UsageError, r"out of step: some are in step\(\) and some in clip_grad"):
        optimizer.step() if node.rank else clip_grad_norm_(rows.parameters(), 1)
    assert_close(clip_grad_norm_(rows.parameters(), 1).item(), 2.0)
    optimizer.step()
    assert_close(rows(torch.tensor(3)), -torch.ones(1))
    optimizer.close()
