"""The optimizers in a Join, and an embedding inside DDP. Rank r has 1 + r batches."""

import copy
from statistics import mean

import torch
from checks import raises
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close

import kvlane
import kvlane.torch

ROW = torch.tensor([5])


def sloped(node, **options):
    weight = nn.Parameter(torch.zeros(1))
    weight.grad = torch.tensor([-1.0 - node.rank])
    return weight, kvlane.torch.SGD([weight], lr=1, node=node, **options)


def means(node):
    """Of the slopes of those that are left, in each step."""
    return [float(mean(range(1 + step, 1 + node.num_workers))) for step in range(node.num_workers)]


def zero_rows(node, name, **options):
    return kvlane.torch.Embedding(name, 1, node=node, init_range=0, **options)


def check_a_step_is_the_mean_of_those_with_inputs(node):
    """The Join is used twice, and the second optimizer steps first."""
    (first, one), (second, other) = sloped(node), sloped(node)
    join = Join([one, other])
    for epoch in 1, 2:
        with join:
            for _ in range(1 + node.rank):
                other.step()
                one.step()
        assert_close([first.item(), second.item()], [epoch * sum(means(node))] * 2)


def check_a_schedule_and_edits_go_on_without_a_joined_worker(node):
    weight, optimizer = sloped(node)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with Join([optimizer]):
        for _ in range(1 + node.rank):
            optimizer.step()
            scheduler.step()
            weight.data.add_(10)
    expected = sum(10 + each * 0.5**step for step, each in enumerate(means(node)))
    assert_close(weight.item(), expected)


def check_async_workers_with_a_bound(node):
    weight, optimizer = sloped(node, mode="async", staleness=1)
    with Join([optimizer]):
        for _ in range(1 + 3 * node.rank):
            optimizer.step()
    optimizer.zero_grad()
    optimizer.step()
    assert weight == sum((1 + rank) * (1 + 3 * rank) for rank in range(node.num_workers))


def check_an_overflow_while_one_has_joined(node):
    weight, optimizer = sloped(node)
    scaler = torch.amp.GradScaler("cpu")
    with Join([optimizer]):
        for step in range(1 + node.rank):
            optimizer.zero_grad()
            scaler.scale(weight.sum() * (1e38 if (step, node.rank) == (1, 1) else -1)).backward()
            scaler.step(optimizer)
            scaler.update()
    assert weight == 2


def check_throw_on_early_termination(node):
    weight, optimizer = sloped(node)
    with raises(RuntimeError, "exhausted"), Join([optimizer], throw_on_early_termination=True):
        for _ in range(1 + node.rank):
            optimizer.step()
    assert_close(weight.item(), means(node)[0])


def check_a_join_that_lives_on_one_rank_does_not_disturb_the_next(node):
    (_, old), (weight, optimizer) = sloped(node), sloped(node)
    kept = [Join([old], throw_on_early_termination=True)]
    if node.rank != 1:
        kept.clear()
    with Join([optimizer]):
        for _ in range(1 + node.rank):
            optimizer.step()
    assert_close(weight.item(), sum(means(node)))


def check_a_models_own_join_covers_its_optimizers(node):
    """With two batches to a step, and whichever is made first."""
    for ddp_first in False, True:
        model = nn.Sequential(zero_rows(node, f"own join {ddp_first}"), nn.Linear(1, 1))
        nn.init.ones_(model[1].weight)
        ddp = DDP(model) if ddp_first else None
        optimizer = kvlane.torch.SGD(model[0].parameters(), lr=1, node=node)
        ddp = ddp or DDP(model)
        with ddp.join():
            for batch in range(2 * (1 + node.rank)):
                ddp(ROW).sum().backward()
                assert_close(model[0].anchor.grad.sum(), model[1].bias.grad.sum())
                if batch % 2:
                    optimizer.step()
                    model.zero_grad()
        # DDP divides the first batch's share again when it reduces the second's.
        assert_close(model[0](ROW).item(), -sum(n / 3 * (n / 3 + 1) for n in (3, 2, 1)))
        assert_close(copy.deepcopy(ddp).module[0](ROW), model[0](ROW))


def check_the_optimizer_before_its_model_is_refused(node):
    ddp = DDP(nn.Linear(1, 1))
    optimizer = kvlane.torch.SGD(ddp.parameters(), node=node)
    with raises(kvlane.UsageError, "DDP model before its optimizers"), Join([optimizer, ddp]):
        ddp(torch.ones(1))


def check_async_rows_inside_ddp_keep_the_scales_equal(node):
    """Or DDP would average gradients of different scales."""
    ddp = DDP(nn.Sequential(zero_rows(node, "async", mode="async"), nn.Linear(1, 1)))
    rows = ddp.module[0]
    optimizer = kvlane.torch.SGD(rows.parameters(), lr=1, node=node, mode="async")
    scaler = torch.amp.GradScaler("cpu", init_scale=64)
    scaler.scale(ddp(ROW).sum()).backward()
    rows.anchor.grad *= torch.inf if node.rank == 1 else 1
    scaler.step(optimizer)
    scaler.update()
    assert (scaler.get_scale(), rows(ROW)) == (32, 0)


def check_a_model_of_embeddings_alone(node):
    for view in False, True:
        embedding = zero_rows(node, f"alone {view}")
        ddp = DDP(embedding, gradient_as_bucket_view=view)
        optimizer = kvlane.torch.SGD(ddp.parameters(), lr=1, node=node)
        for _ in range(3):
            optimizer.zero_grad()
            for _ in range(2):
                (ddp(ROW) * node.rank).sum().backward()
            optimizer.step()
        assert_close(embedding(ROW).item(), -6.0)


def check_clipping_sees_rows_that_only_another_rank_has(node):
    """And torch.optim may be given the whole model."""

    class Sometimes(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows = zero_rows(node, "sometimes")
            self.bias = nn.Parameter(torch.zeros(1))

        def forward(self):
            return 3 * self.bias + (12 * self.rows(ROW).sum() if node.rank == 1 else 0)

    ddp = DDP(Sometimes())
    optimizers = (
        torch.optim.SGD(ddp.parameters(), lr=1),
        kvlane.torch.SGD(ddp.module.rows.parameters(), lr=1, node=node),
    )
    ddp().backward()
    assert_close(nn.utils.clip_grad_norm_(ddp.parameters(), 1).item(), 5.0)
    for optimizer in optimizers:
        optimizer.step()
    assert_close([ddp.module.bias.item(), ddp.module.rows(ROW).item()], [-0.6, -0.8])


def check_clipping_with_an_embedding_outside_ddp(node):
    """Or each rank would scale the DDP model's gradients differently, and the replicas drift."""
    for number, clip in enumerate((nn.utils.clip_grad_norm_, kvlane.torch.clip_grad_norm_)):
        for mode in "sync", "async":
            rows, ddp = zero_rows(node, f"beside {number} {mode}", mode=mode), DDP(nn.Linear(1, 1))
            nn.init.zeros_(ddp.module.bias)
            optimizers = (
                torch.optim.SGD(ddp.parameters(), lr=1),
                kvlane.torch.SGD(rows.parameters(), lr=1, node=node),
            )
            (3 * ddp(torch.zeros(1)) + (12 * rows(ROW) if node.rank == 1 else 0)).backward()
            assert_close(clip([*ddp.parameters(), *rows.parameters()], 1).item(), 5.0)
            for optimizer in optimizers:
                optimizer.step()
            node.barrier()
            pushes = node.num_workers if mode == "async" else 1
            learned = torch.cat([ddp.module.bias, rows(ROW)[0]])
            assert_close(learned, torch.tensor([-0.6, -0.8 * pushes]))


def check_clipping_the_mean_of_a_ddp_model_that_did_not_sync(node):
    ddp = DDP(nn.Linear(1, 1, bias=False))
    optimizer = kvlane.torch.SGD(ddp.parameters(), node=node)
    with ddp.no_sync():
        ddp(torch.tensor([1.0 + node.rank])).backward()
    assert_close(kvlane.torch.clip_grad_norm_(ddp.parameters(), 1).item(), means(node)[0])
    optimizer.close()
