"""What Module does when its store is kvlane's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import _saved
from ._model import Arrays, Model, Parameter
from ._names import Identity
from ._store import KVStore


def initialize_kvstore(
    kvstore: KVStore, param_arrays: Any, arg_params: Any, param_names: Any, update_on_kvstore: bool
) -> None:
    """Even a Module that runs its own optimizer starts from worker 0's weights."""
    weights = dict(zip(param_names, param_arrays))
    parameters = [
        Parameter(name, Identity(name, arrays[0].shape), arrays, name)
        for name, arrays in weights.items()
    ]
    kvstore._module = Model(kvstore, parameters), weights  # MXNet passes only the store to a step.
    for name, arrays in weights.items():
        arrays[0].copyto(arg_params[name])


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
    module._updater.states = saved.states
    module._updater.states_synced = dict.fromkeys(saved.states, False)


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
METHODS: tuple[Callable[..., None], ...] = (update, save_optimizer_states, load_optimizer_states)
