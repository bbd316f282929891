"""PyTorch on kvlane: a backend, a hook for DDP, optimizers on the servers, and embeddings.

Importing it registers the backend, for `init_process_group("kvlane")`.
docs/pytorch.md is the manual.
"""

from . import _backend
from ._checkpoint import restore, save
from ._clip import clip_grad_norm_
from ._ddp import register_comm_hook
from ._embedding import Embedding, EmbeddingBag, prefetch
from ._optimizer import Optimizer
from ._optimizers import SGD, Adagrad, Adam, AdamW, Ftrl, RowwiseAdagrad

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Embedding",
    "EmbeddingBag",
    "Ftrl",
    "Optimizer",
    "RowwiseAdagrad",
    "clip_grad_norm_",
    "prefetch",
    "register_comm_hook",
    "restore",
    "save",
]

_backend.register()
