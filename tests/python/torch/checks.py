"""What the *_checks modules share."""

import contextlib
import re

import torch
from torch import nn
from torch.testing import assert_close

STEPS = 6
# In float64 a wrong formula can't hide in the rounding.
EXACT = {"rtol": 1e-9, "atol": 1e-11}


@contextlib.contextmanager
def raises(kind, pattern):
    """Gives a list, which then holds the exception."""
    caught = []
    try:
        yield caught
    except kind as error:
        caught.append(error)
        assert re.search(pattern, str(error)), f"{error!r} lacks {pattern!r}"
    else:
        raise AssertionError(f"no {kind.__name__} with {pattern!r}")


class Net(nn.Module):
    """`sometimes` is in the graph only on request, and `never` is not."""

    def __init__(self, seed=0, width=24):
        super().__init__()
        torch.manual_seed(seed)
        self.sometimes = nn.Linear(3, 3)
        self.conv = nn.Conv2d(2, 4, 3).to(memory_format=torch.channels_last)
        self.hidden = nn.Linear(16, width)
        self.out = nn.Linear(width, 3)
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.never = nn.Linear(2, 2)

    def forward(self, images, sometimes=True):
        features = self.conv(images.to(self.scale.dtype)).tanh().flatten(1)
        scores = self.out(self.hidden(features).tanh()) * self.scale
        return self.sometimes(scores) if sometimes else scores


def batch(step, rank):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return torch.randn(5, 2, 4, 4, generator=generator), torch.randn(5, 3, generator=generator)


def loss(model, step, rank, sometimes=True):
    images, targets = batch(step, rank)
    return (model(images, sometimes) - targets).square().mean()


def assert_same_weights(actual, expected, **tolerance):
    assert_close(list(actual.parameters()), list(expected.parameters()), **tolerance)
