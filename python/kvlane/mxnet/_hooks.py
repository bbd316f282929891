"""What changes in MXNet: the names of its stores, and how a Trainer or a Module uses one."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import mxnet as mx

import kvlane

from . import _job, _module, _names, _trainer, _waits
from ._store import TYPES, KVStore

_Function = Callable[..., Any]


def install() -> None:
    for name in TYPES:
        mx.kv.KVStoreBase.kv_registry[name] = functools.partial(KVStore, name)
    # Each module has imported these by name.
    for module in mx.model, mx.gluon.trainer, mx.module.module:
        _wrap(module, "_create_kvstore", _never_alone)
        _wrap(module, "_create_sparse_kvstore", _local_for_none)
        _wrap(module, "_create_sparse_kvstore", _never_alone)
        for function in _module.initialize_kvstore, _module.update_params_on_kvstore:
            _wrap(module, f"_{function.__name__}", functools.partial(_given_our_store, function))

    trainer = mx.gluon.Trainer
    for kind, methods in (trainer, _trainer.METHODS), (mx.mod.Module, _module.METHODS):
        for method in methods:
            _wrap(kind, method.__name__, functools.partial(_having_our_store, method))
    for name in "save_states", "load_states":
        _wrap(trainer, name, _making_the_store)
    trainer.__getstate__ = _trainer.state_for_a_copy
    _wrap(trainer, "__init__", functools.partial(_followed_by, _trainer.note))
    _wrap(mx.gluon.Block, "collect_params", functools.partial(_followed_by, _names.note_block))
    for name in "set_data", "_init_impl":
        _wrap(mx.gluon.Parameter, name, functools.partial(_followed_by, _trainer.note_edit))
    _wrap(mx.mod.Module, "init_optimizer", _module.init_optimizer)
    _waits.install()


def _wrap(owner: Any, name: str, wrapper: Callable[[_Function], _Function]) -> None:
    if original := getattr(owner, name, None):
        setattr(owner, name, functools.wraps(original)(wrapper(original)))


def _never_alone(create: _Function) -> _Function:
    """MXNet's default stores are local, and with one device it drops any name without "dist"."""

    def checked(kvstore: Any, *rest: Any) -> Any:
        if isinstance(kvstore, KVStore):
            kvstore = kvstore._for_a_model()
        elif isinstance(kvstore, str) and kvstore.lower() in TYPES:
            kvstore = kvstore.lower()
        elif kvstore is not None and (workers := _job.node().num_workers) > 1:
            raise kvlane.UsageError(
                f"with kvstore={getattr(kvstore, 'type', kvstore)!r}, each of this job's "
                f"{workers} workers would train alone. Pass kvstore='dist_sync' or "
                "'dist_async', or None for a model that they aren't meant to share"
            )
        return create(kvstore, *rest)

    return checked


def _local_for_none(create: _Function) -> _Function:
    """None is how to ask for a model that isn't shared, but row_sparse weights need some store."""
    return lambda kvstore: create("local" if kvstore is None else kvstore)


def _given_our_store(ours: _Function, original: _Function) -> _Function:
    signature = inspect.signature(original)

    def chosen(*arguments: Any, **keywords: Any) -> Any:
        store = signature.bind(*arguments, **keywords).arguments["kvstore"]
        return (ours if isinstance(store, KVStore) else original)(*arguments, **keywords)

    return chosen


def _having_our_store(ours: _Function, original: _Function) -> _Function:
    def chosen(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(self._kvstore, KVStore):
            return ours(self, original, *arguments, **keywords)
        return original(self, *arguments, **keywords)

    return chosen


def _making_the_store(method: _Function) -> _Function:
    """A Trainer makes its store at the first call that needs one."""

    def made(trainer: Any, fname: str) -> Any:
        if not trainer._kv_initialized:
            trainer._init_kvstore()
        if trainer._params_to_init:
            trainer._init_params()
        return method(trainer, fname)

    return made


def _followed_by(note: Callable[[Any], None], original: _Function) -> _Function:
    def noted(self: Any, *arguments: Any, **keywords: Any) -> Any:
        result = original(self, *arguments, **keywords)
        note(self)
        return result

    return noted
