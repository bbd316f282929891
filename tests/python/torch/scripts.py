"""Ordinary training scripts, which know nothing of kvlane. A `stack` makes what they use."""

import contextlib
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join

IDS, WIDTH, STEPS = 12, 4, 5


class Model(nn.Module):
    def __init__(self, embedding):
        super().__init__()
        torch.manual_seed(0)
        self.items = embedding
        self.hidden = nn.Linear(WIDTH, 5)
        self.out = nn.Linear(5, 1)
        self.register_buffer("batches", torch.tensor(0))

    def forward(self, step):
        """The loss of this rank's batch, with two lookups."""
        self.batches += 1
        generator = torch.Generator().manual_seed(100 * step + dist.get_rank())
        users, items = torch.randint(IDS, (2, 3), generator=generator)
        scores = self.out(self.hidden(self.items(users) * self.items(items)).tanh())
        return (scores.float() - torch.randn(3, 1, generator=generator)).square().mean()


def step(run):
    for optimizer in run.optimizers:
        optimizer.step()
    run.model.zero_grad()


def plain(stack):
    run = stack.build()
    for batch in range(STEPS):
        run.forward(batch).backward()
        step(run)
    return run


def mixed_precision(stack):
    """Rank 1 overflows everywhere in one step, and rank 2 in the embedding alone in another."""
    run = stack.build()
    scaler = torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=2)
    run.scales = []

    def overflow(_module, _ids, rows):
        rows.register_hook(lambda gradient: gradient * torch.inf)

    for batch in range(STEPS + 2):
        place = batch, dist.get_rank()
        hook = run.model.items.register_forward_hook(overflow) if place == (4, 2) else None
        with torch.autocast("cpu", torch.bfloat16):
            loss = run.forward(batch)
        scaler.scale(loss * (1e38 if place == (1, 1) else 1)).backward()
        if hook:
            hook.remove()
        if batch % 2:
            scaler.unscale_(run.optimizers[0])
        for optimizer in run.optimizers:
            scaler.step(optimizer)
        scaler.update()
        run.model.zero_grad()
        run.scales.append(scaler.get_scale())
    assert run.scales == [1024, 512, 512, 1024, 512, 512, 1024]
    return run


def accumulation(stack):
    run = stack.build()
    for batch in range(3 * STEPS):
        last = batch % 3 == 2
        with contextlib.nullcontext() if last else run.no_sync():
            run.forward(batch).backward()
        if last:
            for parameter in run.model.parameters():
                parameter.grad /= 3
            step(run)
    return run


def clipping(stack):
    run = stack.build()
    run.norms = []
    for batch in range(STEPS):
        run.forward(batch).backward()
        run.before_clipping()
        if batch % 2:
            nn.utils.clip_grad_value_(run.model.parameters(), 0.01)
        else:
            run.norms.append(nn.utils.clip_grad_norm_(run.model.parameters(), 0.1))
            assert run.norms[-1] > 0.1
        step(run)
    return run


def clipping_the_mean(stack):
    """With two batches to a step, a loss scale, frozen layers, and an overflow on rank 1."""
    run = stack.build(find_unused_parameters=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    run.norms = []
    for batch, (bound, order) in enumerate(
        [(0.1, 2), (0.1, 2), (0.1, 2), (100, 2), (0.1, 1), (0.02, torch.inf), (0.1, 2.5)]
    ):
        run.model.hidden.requires_grad_(batch != 2)
        with run.no_sync():
            scaler.scale(run.forward(100 + batch)).backward()
        overflows = (batch, dist.get_rank()) == (1, 1)
        scaler.scale(run.forward(batch) * (1e38 if overflows else 1)).backward()
        for optimizer in run.optimizers:
            scaler.unscale_(optimizer)
        norm = run.clip_grad_norm_(run.model.parameters(), bound, order)
        assert norm.isfinite() == (batch != 1) and (batch == 1 or (norm > bound) == (batch != 3))
        run.norms.append(norm.nan_to_num(-1, -1))
        for optimizer in run.optimizers:
            scaler.step(optimizer)
        scaler.update()
        run.model.zero_grad()
    return run


def clipping_by_hand(stack):
    """Rank 0 alone logs a norm, while the others go on to the next batch."""
    run = stack.build()
    run.norms = []
    for batch in range(STEPS):
        run.forward(batch).backward()
        run.before_clipping()
        gradients = [each.grad for each in run.model.parameters()]
        norm = sum(each.pow(2).sum() for each in gradients).sqrt()
        for each in gradients:
            each.div_(norm)
        step(run)
        if dist.get_rank() == 0:
            run.norms.append(gradients[0].norm())
    return run


def a_skipped_step(stack):
    run = stack.build()
    for batch in range(STEPS):
        run.forward(batch).backward()
        if batch == 2:
            run.model.zero_grad(set_to_none=False)
        else:
            step(run)
    return run


def uneven_shards(stack):
    run = stack.build()
    run.norms = []
    for epoch in range(2):
        with Join(run.joinables, divide_by_initial_world_size=bool(epoch)):
            for batch in range(2 + (dist.get_rank() + epoch) % 3):
                run.forward(10 * epoch + batch).backward()
                if batch % 2 == epoch:
                    run.norms.append(run.clip_grad_norm_(run.model.parameters(), 0.1))
                elif batch:
                    run.before_clipping()
                    run.norms.append(nn.utils.clip_grad_norm_(run.model.parameters(), 0.1))
                step(run)
        run.share_state(last=2 - epoch)
    return run


def freezing(stack):
    run = stack.build(find_unused_parameters=True)
    for batch in range(2 * STEPS):
        run.model.items.requires_grad_(batch % 4 != 1)
        run.model.hidden.requires_grad_(batch % 3 != 1)
        run.forward(batch).backward()
        step(run)
    return run


def stop_and_resume(stack):
    """Rank 0 alone writes the file."""
    path = Path(f"{stack.name}.pt")
    for batches in range(3), range(3, 3 + STEPS):
        run = stack.build()
        schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.8) for each in run.optimizers]
        everything = run.model, *run.optimizers, *schedulers
        if batches.start:
            for each, state in zip(everything, torch.load(path)):
                each.load_state_dict(state)
        for batch in batches:
            run.forward(batch).backward()
            step(run)
            for scheduler in schedulers:
                scheduler.step()
        if dist.get_rank() == 0 and not batches.start:
            torch.save([each.state_dict() for each in everything], path)
        dist.barrier()
    return run
