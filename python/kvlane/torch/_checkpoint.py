"""Checkpoints of the optimizers and embeddings of a node."""

from __future__ import annotations

import errno
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .. import CheckpointError, Node, UsageError
from ._ddp import release_buckets
from ._optimizer import OPTIMIZERS

_FORMAT = "kvlane.torch 1"


def save(node: Node, folder: str | os.PathLike[str], extra: Any = None) -> None:
    """Saves the embeddings, the optimizers with their parameters and state, and rank 0's `extra`.

    Every worker calls this together, between steps. `extra` may hold what torch.load takes with
    weights_only=True: an epoch, a scheduler's state_dict(), a model's buffers.
    """
    release_buckets(node)  # A later job could not restore keys that only a backward declares.
    groups = {name: each._prepare_checkpoint() for name, each in OPTIMIZERS.on(node).items()}
    blob = io.BytesIO()
    torch.save({"format": _FORMAT, "groups": groups, "extra": extra}, blob)
    try:
        _decode(blob.getvalue())
    except Exception as error:
        raise UsageError(
            "extra or a parameter group holds something that could not be restored; keep to "
            "tensors, Python's own numbers and strings, and containers of them"
        ) from error
    with _without_clocks(node):
        node.save(folder, blob.getvalue())


def restore(node: Node, folder: str | os.PathLike[str]) -> Any:
    """Loads the folder's newest checkpoint, and returns its `extra`.

    Every worker calls this together, once it has made its optimizers and their schedulers. It sets
    their parameters and their groups' settings. NoCheckpointError says that there is none.
    """
    optimizers = OPTIMIZERS.on(node)
    for optimizer in optimizers.values():
        optimizer._prepare_checkpoint()  # Keeps edits of parameters that the checkpoint lacks.
    with _without_clocks(node):
        blob = node.restore(folder)
    try:
        saved = _decode(blob)
    except Exception as error:  # Another program's bytes can make the parser raise anything.
        raise CheckpointError(
            f"{os.fspath(folder)}: its keys are loaded, but kvlane.torch.save didn't write it",
            errno.EBADMSG,
        ) from error
    for name, optimizer in optimizers.items():
        optimizer._adopt_checkpoint(saved["groups"].get(name, []))
    return saved["extra"]


@contextmanager
def _without_clocks(node: Node) -> Iterator[None]:
    """A job with no bound on staleness could not restore the keys that keep one."""
    bounded = [each for each in OPTIMIZERS.on(node).values() if each._staleness]

    def restart() -> None:
        for optimizer in bounded:
            optimizer._start_together()

    for optimizer in bounded:
        optimizer._release_clock()
    try:
        yield
    except CheckpointError:  # Every worker gets it. After another error, some may never come.
        restart()
        raise
    restart()


def _decode(blob: bytes) -> Any:
    saved = torch.load(io.BytesIO(blob), weights_only=True)
    if saved["format"] != _FORMAT:
        raise ValueError(f"the format is {saved['format']!r}")
    return saved
