"""What changes in MXNet: the names of its stores, and how a trainer picks and fills one."""

import functools
from collections.abc import Callable
from typing import Any

import mxnet as mx

import kvlane

from . import _job
from ._store import TYPES, KVStore


def install() -> None:
    for name in TYPES:
        mx.kv.KVStoreBase.kv_registry[name] = functools.partial(KVStore, name)
    # Each module has imported these by name.
    for module in mx.model, mx.gluon.trainer, mx.module.module:
        for name, wrap in (
            ("_create_kvstore", _never_alone),
            ("_create_sparse_kvstore", _never_alone),
            ("_initialize_kvstore", _always_broadcasting),
        ):
            if hasattr(module, name):
                setattr(module, name, wrap(getattr(module, name)))


def _never_alone(create: Callable[..., Any]) -> Callable[..., Any]:
    """MXNet's default stores are local, and with one device it drops any name without "dist"."""

    @functools.wraps(create)
    def checked(kvstore: Any, *rest: Any) -> Any:
        if isinstance(kvstore, str) and kvstore.lower() in TYPES:
            kvstore = kvstore.lower()
        elif kvstore is not None and not isinstance(kvstore, KVStore):
            workers = _job.node().num_workers
            if workers > 1:
                raise kvlane.UsageError(
                    f"with kvstore={getattr(kvstore, 'type', kvstore)!r}, each of this job's "
                    f"{workers} workers would train alone. Pass kvstore='dist_sync' or "
                    "'dist_async', or None for a model that they aren't meant to share"
                )
        return create(kvstore, *rest)

    return checked


def _always_broadcasting(initialize: Callable[..., None]) -> Callable[..., None]:
    """A Module that runs its own optimizer never pulls, so each worker would keep its own start."""

    @functools.wraps(initialize)
    def broadcasting(kvstore: Any, **rest: Any) -> None:
        rest["update_on_kvstore"] |= isinstance(kvstore, KVStore)
        initialize(kvstore, **rest)

    return broadcasting
