"""PyTorch on kvlane: a hook for DDP, optimizers that run on the servers, and an embedding.

docs/pytorch.md is the manual.
"""

from ._checkpoint import restore, save
from ._ddp import register_comm_hook
from ._embedding import Embedding
from ._optimizer import Optimizer
from ._optimizers import SGD, Adagrad, Adam, AdamW

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Embedding",
    "Optimizer",
    "register_comm_hook",
    "restore",
    "save",
]
