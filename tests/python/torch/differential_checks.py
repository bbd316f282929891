"""Runs each of scripts.py with plain PyTorch and with kvlane, and compares what they learn."""

import contextlib
import itertools
from functools import partial
from types import SimpleNamespace

import scripts
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Joinable
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close

import kvlane
import kvlane.torch

EVERY_ID = torch.arange(scripts.IDS)
NUMBERS = itertools.count()


class Stack:
    """The embedding, with Adagrad, and the other layers, with AdamW, are each kvlane's or not."""

    def __init__(self, node, rows, layers, ddp=True, hook=False):
        self.node, self.rows, self.layers, self.ddp, self.hook = node, rows, layers, ddp, hook
        self.name = f"stack{next(NUMBERS)}"
        self.opened = []

    def build(self, **options):
        embedding = kvlane.torch.Embedding(
            f"items{next(NUMBERS)}", scripts.WIDTH, node=self.node, seed=1
        )
        if not self.rows:
            embedding = nn.Embedding.from_pretrained(embedding(EVERY_ID).detach(), freeze=False)
        model = forward = scripts.Model(embedding)
        if self.ddp:
            forward = DDP(model, gradient_as_bucket_view=self.hook, **options)
        if self.hook:
            kvlane.torch.register_comm_hook(forward, self.node)
        layers = [*model.hidden.parameters(), *model.out.parameters()]
        optimizers = [
            self.optimizer("Adagrad", self.rows, embedding.parameters(), lr=0.1, eps=1e-3),
            self.optimizer("AdamW", self.layers, layers, lr=0.02, eps=1e-3),
        ]

        def before_clipping():
            for optimizer in () if self.ddp else optimizers:
                optimizer.average_gradients()

        def share_state(last):
            """After a Join, torch.optim's state is stale on the ranks that joined early."""
            for optimizer in optimizers:
                if not isinstance(optimizer, Joinable):
                    state = [optimizer.state_dict()]
                    dist.broadcast_object_list(state, last)
                    optimizer.load_state_dict(state[0])

        return SimpleNamespace(
            model=model,
            forward=forward,
            optimizers=optimizers,
            no_sync=forward.no_sync if self.ddp else contextlib.nullcontext,
            joinables=[each for each in (forward, *optimizers[::-1]) if isinstance(each, Joinable)],
            before_clipping=before_clipping,
            clip_grad_norm_=(kvlane.torch if self.rows else nn.utils).clip_grad_norm_,
            share_state=share_state,
        )

    def optimizer(self, kind, ours, parameters, **settings):
        if not ours:
            return getattr(torch.optim, kind)(parameters, **settings)
        self.opened.append(getattr(kvlane.torch, kind)(parameters, node=self.node, **settings))
        return self.opened[-1]

    def learned(self, script):
        run = script(self)
        model = run.model
        results = {
            "rows": model.items(EVERY_ID),
            "layers": [*model.hidden.parameters(), *model.out.parameters()],
            "norms": getattr(run, "norms", None),
        }
        for optimizer in self.opened:
            optimizer.close()
        return results


def compare(node, script, tolerance=1e-5):
    expected = Stack(node, rows=False, layers=False).learned(script)
    untrained = Stack(node, rows=False, layers=False).learned(Stack.build)
    assert (expected["rows"] - untrained["rows"]).abs().max() > 100 * tolerance
    for options in (
        {"rows": True, "layers": True, "ddp": False},
        {"rows": True, "layers": True},
        {"rows": True, "layers": False, "hook": True},
    ):
        actual = Stack(node, **options).learned(script)
        assert_close(actual, expected, rtol=0, atol=tolerance, msg=lambda m, o=options: f"{o}: {m}")


def check_an_all_reduce_by_hand(node):
    embedding = kvlane.torch.Embedding("summed", 1, node=node, init_range=0)
    optimizer = kvlane.torch.SGD(embedding.parameters(), lr=1, node=node)
    embedding(torch.tensor([node.rank, -1])).sum().backward()
    dist.all_reduce(embedding.anchor.grad)
    optimizer.step()
    assert embedding(torch.arange(-1, 4)).flatten().tolist() == [-3, -1, -1, -1, 0]
    optimizer.close()


class Output:
    __slots__ = ("loss", "unset")

    def __init__(self, loss):
        self.loss = loss


class Wrapping(nn.Module):
    def __init__(self, embedding, wrap):
        super().__init__()
        self.items, self.scale, self.wrap = embedding, nn.Parameter(torch.ones(())), wrap

    def forward(self, ids):
        return self.wrap(self.scale * self.items(ids).sum())


def check_ddp_averages_the_rows_whatever_the_model_returns(node):
    for wrap, unwrap in (
        (Output, lambda output: output.loss),
        (lambda loss: loss.view(1), lambda output: output.mul_(1)),
        (lambda loss: SimpleNamespace(parts=[Output(loss)]), lambda output: output.parts[0].loss),
        (lambda loss: (torch.distributions.Normal(loss, 1),), lambda output: output[0].mean),
    ):
        embedding = kvlane.torch.Embedding(f"items{next(NUMBERS)}", 1, node=node)
        optimizer = kvlane.torch.SGD(embedding.parameters(), lr=1, node=node)
        model = DDP(Wrapping(embedding, wrap))
        unwrap(model(torch.tensor([node.rank]))).backward()
        assert_close(embedding.anchor.grad.values(), torch.full((3, 1), 1 / 3))
        optimizer.close()


def check_an_evaluation_brings_no_cleared_gradient_back(node):
    """As if the training thread cleared it during another thread's forward."""
    embedding = kvlane.torch.Embedding(f"items{next(NUMBERS)}", 1, node=node)
    optimizer = kvlane.torch.SGD(embedding.parameters(), lr=1, node=node)
    model = DDP(Wrapping(embedding, lambda loss: loss))
    model(EVERY_ID).backward()
    model.module.wrap = lambda _: optimizer.zero_grad()
    with torch.no_grad():
        model(EVERY_ID)
    assert embedding.anchor.grad is None
    optimizer.close()


def check_clipping_a_layer_that_ddp_doesnt_average(node):
    layer = nn.Linear(1, 1)
    layer.weight.requires_grad_(False)
    model = DDP(layer)
    optimizer = kvlane.torch.SGD(layer.requires_grad_().parameters(), lr=1, node=node)
    for clip in (
        kvlane.torch.clip_grad_norm_,
        torch.compile(lambda *arguments: kvlane.torch.clip_grad_norm_(*arguments), backend="eager"),
    ):
        optimizer.zero_grad()
        model(torch.tensor([float(node.rank)])).sum().backward()
        assert_close(clip(list(layer.parameters()), 9), torch.tensor(2.0).sqrt())
    optimizer.close()


check_plain_training = partial(compare, script=scripts.plain)
# A bfloat16 may round the other way.
check_mixed_precision = partial(compare, script=scripts.mixed_precision, tolerance=1e-3)
check_accumulation = partial(compare, script=scripts.accumulation)
check_clipping = partial(compare, script=scripts.clipping)
check_clipping_the_mean = partial(compare, script=scripts.clipping_the_mean)
check_clipping_by_hand = partial(compare, script=scripts.clipping_by_hand)
check_a_skipped_step = partial(compare, script=scripts.a_skipped_step)
check_uneven_shards = partial(compare, script=scripts.uneven_shards)
check_freezing = partial(compare, script=scripts.freezing)
check_stop_and_resume = partial(compare, script=scripts.stop_and_resume)
