"""PyTorch on kvlane: a backend, a DDP hook, optimizers on the servers, embeddings, and publishing.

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
from ._weights import Fetched, fetch, publish

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Embedding",
    "EmbeddingBag",
    "Fetched",
    "Ftrl",
    "Optimizer",
    "RowwiseAdagrad",
    "clip_grad_norm_",
    "fetch",
    "prefetch",
    "publish",
    "register_comm_hook",
    "restore",
    "save",
]

_backend.register()
