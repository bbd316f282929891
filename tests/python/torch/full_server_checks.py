"""Steps that the job's one server has no memory for."""

import contextlib

import torch
from checks import raises
from torch import nn
from torch.distributed.algorithms.join import Join

import kvlane
import kvlane.torch

MIB = 1 << 20
WIDTH = 256
ONE = torch.tensor([-1])
MANY = torch.arange(12 * MIB // (4 * WIDTH))


@contextlib.contextmanager
def nearly_full(node):
    """Leaves 1 to 2 MiB. A server counts an async key that nobody writes, but never touches it."""
    keys = []
    node.barrier()
    if node.rank == 0:
        spare = node.declare("spare", MIB, "uint8", mode="async")
        size = 1 << 44
        while size >= MIB:
            try:
                keys.append(node.declare(f"ballast {len(keys)}", size // 8, "int64", mode="async"))
            except kvlane.OutOfMemoryError:
                size //= 2
        spare.undeclare()
    node.barrier()
    yield
    node.barrier()
    for key in keys:
        key.undeclare()
    if keys:  # The server frees them before it comes to a later declaration.
        node.declare("room", 64 * MIB, "uint8", mode="async").undeclare()
    node.barrier()


def refused(pattern):
    return raises(kvlane.OutOfMemoryError, pattern)


class Model(nn.Module):
    def __init__(self, node, name, mode="sync"):
        super().__init__()
        self.large, self.small = (
            kvlane.torch.Embedding(f"{name} {size}", WIDTH, node=node, mode=mode, init_range=0)
            for size in ("large", "small")
        )
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, ids):
        return self.large(ids).sum() + self.small(ONE).sum() + self.bias.sum()

    def steps(self):
        """That each has taken, at a rate of 1."""
        return [-each.flatten()[0].item() for each in (self.large(ONE), self.small(ONE), self.bias)]


def stepped_once(node, name):
    model = Model(node, name)
    optimizer = kvlane.torch.SGD(model.parameters(), lr=1, node=node)
    model(ONE).backward()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def check_a_refused_step_is_skipped_or_completed(node):
    """Only rank 1 brings too many rows."""
    model, optimizer = stepped_once(node, "refused")
    ids = torch.cat([ONE, MANY]) if node.rank == 1 else ONE
    with nearly_full(node):
        model(ids).backward()
        with refused("mean rows"):
            kvlane.torch.clip_grad_norm_(model.parameters(), 1)
        for _ in range(2):
            with refused(r'could not step "large.anchor": .*server 0.*call step\(\) again'):
                optimizer.step()
            assert model.steps() == [1, 2, 2] and model.large.table.count() == 1
        optimizer.zero_grad()
        model(ONE).backward()
        optimizer.step()
        assert model.steps() == [2, 3, 3]

        optimizer.zero_grad()
        model(ids).backward()
        with refused("could not step"):
            optimizer.step()
    optimizer.step()
    assert model.steps() == [3, 4, 4] and model.large.table.count() == 1 + len(MANY)
    optimizer.close()


def check_a_refusal_while_a_worker_has_joined(node):
    model, optimizer = stepped_once(node, "joined")
    with nearly_full(node), Join([optimizer]):
        if node.rank:
            model(MANY).backward()
            with refused("mean rows"):
                kvlane.torch.clip_grad_norm_(model.parameters(), 1)
            with refused("could not step"):
                optimizer.step()
            optimizer.zero_grad()
            model(ONE).backward()
            optimizer.step()
    assert model.steps() == [2, 3, 3]
    optimizer.close()


def check_a_setting_whose_state_does_not_fit(node):
    weight = nn.Parameter(torch.zeros(2 * MIB))
    weight.grad = torch.ones_like(weight)
    optimizer = kvlane.torch.SGD([weight], lr=1, node=node)
    optimizer.param_groups[0]["momentum"] = 0.5
    with nearly_full(node), refused("an updater's state"):
        optimizer.step()
    for _ in range(2):
        optimizer.step()
    assert weight.unique().tolist() == [-2.5]
    optimizer.close()


def check_a_loaded_state_that_does_not_fit(node):
    """One worker writes it for all."""
    for mode in "sync", "async":
        rows = kvlane.torch.Embedding(f"loaded {mode}", WIDTH, node=node, mode=mode)
        optimizer = kvlane.torch.Adagrad(rows.parameters(), node=node, mode=mode)
        state = {0: {"step": torch.tensor(1.0), "sum": torch.ones(len(MANY), WIDTH)}}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        with nearly_full(node), refused(f"loaded {mode}"):
            optimizer.step()
        optimizer.step()
        assert rows.table.pull_state("state0", [0, len(MANY) - 1]).all()
        optimizer.close()
