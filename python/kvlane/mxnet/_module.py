"""What Module does when its store is kvlane's."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import mxnet as mx

import kvlane

from . import _saved, _sparse
from ._model import Arrays, Model, Parameter
from ._names import Identity
from ._store import KVStore

# MXNet tells initialize_kvstore nothing of the gradients.
_starting: ContextVar[Any] = ContextVar("starting")


def init_optimizer(original: Callable[..., None]) -> Callable[..., None]:
    def noted(module: Any, *arguments: Any, **keywords: Any) -> None:
        token = _starting.set(module)
        try:
            original(module, *arguments, **keywords)
        finally:
            _starting.reset(token)

    return noted


def initialize_kvstore(
    kvstore: KVStore, param_arrays: Any, arg_params: Any, param_names: Any, update_on_kvstore: bool
) -> None:
    """Even a Module that runs its own optimizer starts from worker 0's weights."""
    weights, with_sparse_gradients = dict(zip(param_names, param_arrays)), _sparse_gradients()
    model = Model(kvstore)
    kvstore._module = model, weights  # MXNet passes only the store to a step.
    parameters = []
    for position, (name, arrays) in enumerate(weights.items()):
        is_sparse, by_rows = _sparse.is_sparse(arrays[0]), name in with_sparse_gradients
        if (is_sparse or by_rows) and not update_on_kvstore:
            raise kvlane.UsageError(
                f'the parameter "{name}" or its gradient is row_sparse, so the store must update '
                "it: leave MXNET_UPDATE_ON_KVSTORE unset"
            )
        values = [arg_params[name]] if is_sparse else arrays
        identity = Identity(name, arrays[0].shape)
        parameters.append(
            Parameter(name, position, identity, values, name, by_rows, update_on_kvstore)
        )
    model.add(parameters)
    for name, arrays in weights.items():
        if model.table_of(name):  # Module.fit doesn't pull the rows of its first batch.
            kvstore.pull(name, arrays, ignore_sparse=False)
            kvstore._slots[name].copies += arrays
        arrays[0].copyto(arg_params[name])
        if update_on_kvstore:
            kvstore._slots[name].copies.append(arg_params[name])


def _sparse_gradients() -> set[str]:
    if (module := _starting.get(None)) is None:
        return set()
    group = module._exec_group
    return {
        name
        for name, arrays in zip(group.param_names, group.grad_arrays or ())
        if arrays[0] is not None and _sparse.is_sparse(arrays[0])
    }


def update_params_on_kvstore(
    param_arrays: Any, grad_arrays: Any, kvstore: KVStore, param_names: Any
) -> None:
    """One bucket of a BucketingModule may lack some parameters."""
    model, weights = kvstore._module
    weights.update(zip(param_names, param_arrays))
    gradients = {name: each for name, each in zip(param_names, grad_arrays) if each[0] is not None}
    model.step({name: Arrays(each, gradients.get(name, [])) for name, each in weights.items()})


def update(module: Any, original: Callable[..., None]) -> None:
    if module._update_on_kvstore:
        original(module)
        return
    model, weights = module._kvstore._module
    weights.update(zip(module._exec_group.param_names, module._exec_group.param_arrays))
    trained = {name: Arrays(each, []) for name, each in weights.items()}
    model.share_edits(trained)
    original(module)
    model.note_weights(trained)


def init_params(
    module: Any, original: Callable[..., None], *arguments: Any, **keywords: Any
) -> None:
    original(module, *arguments, **keywords)
    if inspect.signature(original).bind(module, *arguments, **keywords).arguments.get("force_init"):
        _note_edits(module, module._arg_params)


def set_params(
    module: Any,
    original: Callable[..., None],
    arg_params: Any,
    aux_params: Any,
    allow_missing: bool = False,
    force_init: bool = True,
    allow_extra: bool = False,
) -> None:
    original(module, arg_params, aux_params, allow_missing, force_init, allow_extra)
    if allow_missing and force_init:  # Otherwise it has called init_params.
        _note_edits(module, arg_params)


def _sync_params_from_devices(module: Any, original: Callable[..., None]) -> None:
    original(module)
    for name, value in module._arg_params.items():
        if table := module._kvstore._module[0].table_of(name):
            table.note_read(value)


def _note_edits(module: Any, values: Mapping[str, Any]) -> None:
    """Steps find the edits of dense parameters."""
    with mx.autograd.pause():
        for name, value in values.items():
            if table := module._kvstore._module[0].table_of(name):
                table.note_edit(value)


def save_optimizer_states(module: Any, original: Callable[..., None], fname: str) -> None:
    if module._update_on_kvstore:
        original(module, fname)
        return
    saved = _saved.Saved(module._updater.states, None, {})
    _saved.write(fname, saved, type(module._optimizer), _identities(module))


def load_optimizer_states(module: Any, original: Callable[..., None], fname: str) -> None:
    if module._update_on_kvstore:
        original(module, fname)
        return
    saved = _saved.read(fname, type(module._optimizer), _identities(module))
    module._kvstore._module[0].has_loaded = True
    _saved.give(module._updater, saved.states)


def _identities(module: Any) -> dict[int, Identity]:
    """A Module's own updater has a state for each parameter on each device."""
    group = module._exec_group
    return {
        index * len(arrays) + device: Identity(
            f"{name} on device {device}" if device else name, each.shape
        )
        for index, (name, arrays) in enumerate(zip(group.param_names, group.param_arrays))
        for device, each in enumerate(arrays)
    }


#: Each replaces the method of its name, which it is given, once the Module has a store of ours.
METHODS: tuple[Callable[..., None], ...] = (
    update,
    init_params,
    set_params,
    _sync_params_from_devices,
    save_optimizer_states,
    load_optimizer_states,
)
