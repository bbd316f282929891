"""What Gluon's Trainer does when its store is kvlane's."""

from __future__ import annotations

import copy
import math
import weakref
from collections.abc import Callable
from typing import Any

import mxnet as mx

import kvlane

from . import _names, _saved, _states
from ._model import Arrays, Model, Parameter
from ._store import KVStore

_Method = Callable[..., Any]
_trainers: weakref.WeakSet[Any] = weakref.WeakSet()


class _StatesInStore:
    """In place of a Trainer's own updaters, whose states would be empty, and deaf to edits."""

    def _refuse(self, name: str, *_: Any) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise kvlane.UsageError(
            "this Trainer's states are in its store: use save_states and load_states, or make a "
            "new Trainer to start afresh. With dense gradients and a sync store, "
            "update_on_kvstore=False keeps them in the Trainer"
        )

    __getattr__ = __setattr__ = _refuse


def note(trainer: Any) -> None:
    _trainers.add(trainer)


def note_edit(parameter: Any) -> None:
    """Follows whatever gives a parameter a whole new value. Steps find the edits of dense ones."""
    trainer = parameter._trainer
    model = getattr(trainer, "_kvlane_model", None)
    if model and (table := model.table_of(trainer._param2idx[parameter.name])):
        with mx.autograd.pause():
            table.note_edit(_weights(parameter)[0])
    else:
        parameter._kvlane_is_partial = False


def state_for_a_copy(trainer: Any) -> dict[str, Any]:
    """Parameters refer to their Trainer, so a copy of a net has one too. It has yet to start."""
    state = dict(vars(trainer))
    if isinstance(given := trainer._kvstore_params["kvstore"], KVStore):
        state["_kvstore_params"] = {**trainer._kvstore_params, "kvstore": given.type}
    if isinstance(trainer._kvstore, KVStore):
        state.update(dict.fromkeys(("_kvstore", "_kvlane_model", "_update_on_kvstore")))
        state.update(_kv_initialized=False, _params_to_init=list(trainer._params))
    return state


def _init_params(trainer: Any, _original: _Method) -> None:
    if isinstance(trainer._updaters[0], _StatesInStore) and not trainer._kvstore._entries:
        raise kvlane.UsageError(
            "this is a copy of a Trainer whose states are in its store, and lacks them: make a "
            "new Trainer, and use save_states and load_states"
        )
    if not trainer._contains_sparse_weight:
        _start(trainer, set(trainer._params_to_init))
        return
    # A row_sparse weight is pulled during the first forward. Which layers have their shapes by then
    # depends on the worker's batch, so the others start together, once all have.
    ready = {each for each in trainer._params_to_init if not each._deferred_init}
    _start(trainer, {each for each in ready if each._stype != "default"})
    if all(each in ready or each.grad_req == "null" for each in trainer._params_to_init):
        _start(trainer, {each for each in ready if each._stype == "default"})


def _start(trainer: Any, ready: set[Any]) -> None:
    if not ready:
        return
    identities = _names.of_gluon(trainer._params)
    parameters = [
        _described(trainer, index, identity)
        for index, (identity, each) in enumerate(zip(identities, trainer._params))
        if each in ready
    ]
    others = {
        each.name
        for other in list(_trainers)
        if other._kvstore_params["kvstore"] is not None
        for each in other._params
    }
    others -= {each.name for each in trainer._params}
    if not trainer._kvstore._entries:
        trainer._kvlane_model = Model(trainer._kvstore)
    trainer._kvlane_model.add(parameters, others)
    for each in ready:
        each._kvlane_is_partial = each._stype != "default"
    trainer._params_to_init = [each for each in trainer._params_to_init if each not in ready]
    if trainer._update_on_kvstore:
        trainer._updaters = [_StatesInStore()]


def _described(trainer: Any, index: int, identity: _names.Identity) -> Parameter:
    given = trainer._params[index]
    if getattr(given, "_kvlane_is_partial", False):
        raise kvlane.UsageError(
            f'the row_sparse parameter "{given.name}" has only the rows that an earlier Trainer '
            "last pulled: call save_parameters with that Trainer, and load the file into a new net"
        )
    by_rows, is_trained = given._grad_stype != "default", given.grad_req != "null"
    is_updated = is_trained and bool(trainer._update_on_kvstore)
    return Parameter(index, index, identity, _weights(given), given.name, by_rows, is_updated)


def _reset_kvstore(_trainer: Any, _original: _Method) -> None:
    """For set_data and load_parameters. The next step finds their change, like any other."""


def _check_and_rescale_grad(trainer: Any, _original: _Method, scale: float) -> None:
    trainer._optimizer.rescale_grad = scale  # which reaches the servers, unlike MXNet's own


def _allreduce_grads(trainer: Any, _original: _Method) -> None:
    if trainer._update_on_kvstore:
        return  # Only _update is told what to do about stale gradients.
    trained = _trained(trainer)
    gradients = {index: trainer._params[index].list_grad() for index in trained}
    for index in trainer._kvlane_model.sum(trained, gradients):
        _mark(trained[index], fresh=True)


def _update(trainer: Any, original: _Method, ignore_stale_grad: bool = False) -> None:
    if not trainer._update_on_kvstore:
        original(trainer, ignore_stale_grad)
        trainer._kvlane_model.note_weights(_trained(trainer))
        return
    _follow_new_updaters(trainer)
    skips = _share_overflow(trainer)
    original(trainer, ignore_stale_grad)  # It only checks the gradients, and moves the loss scale.
    if not skips:
        trained = _trained(trainer)
        trainer._kvlane_model.step(trained)
        for arrays in trained.values():
            _mark(arrays, fresh=False)


def save_states(trainer: Any, original: _Method, fname: str) -> None:
    if trainer._update_on_kvstore:
        _follow_new_updaters(trainer)
        original(trainer, fname)
        return
    saved = _saved.Saved(trainer._updaters[0].states, trainer._optimizer, {})
    identities = _states.identities(trainer._kvstore._entries)
    _saved.write(fname, saved, type(trainer._optimizer), identities)


def load_states(trainer: Any, original: _Method, fname: str) -> None:
    if trainer._update_on_kvstore:
        _follow_new_updaters(trainer)
        original(trainer, fname)
        return
    saved = _saved.read(
        fname, type(trainer._optimizer), _states.identities(trainer._kvstore._entries)
    )
    trainer._kvlane_model.has_loaded = True
    if saved.optimizer:
        _saved.adopt(trainer._optimizer, saved.optimizer)
    for updater in trainer._updaters:
        _saved.give(updater, copy.deepcopy(saved.states))


def _weights(parameter: Any) -> Any:
    """As `list_data`, which refuses a row_sparse parameter."""
    return parameter._check_and_get(parameter._data, list)


def _trained(trainer: Any) -> dict[int, Arrays]:
    trained = {}
    for index, parameter in enumerate(trainer._params):
        if parameter.grad_req != "null":
            weights = _weights(parameter)
            pairs = zip(weights, parameter.list_grad())
            trained[index] = Arrays(weights, [grad for each, grad in pairs if each._fresh_grad])
    return trained


def _mark(arrays: Arrays, fresh: bool) -> None:
    for weight in arrays.weights:
        weight._fresh_grad = fresh


def _follow_new_updaters(trainer: Any) -> None:
    """Scripts replace them, as by _init_optimizer, to start afresh."""
    first = trainer._updaters[0]
    if isinstance(first, _StatesInStore):
        return
    if first.states:
        _StatesInStore()._refuse("states")
    trainer._kvstore._updater = None
    trainer._kvstore.set_optimizer(first.optimizer)
    trainer._updaters = [_StatesInStore()]


def _share_overflow(trainer: Any) -> bool:
    """Under AMP, one worker's overflow shows on all, as it would in the sum of their gradients."""
    scaler = getattr(trainer, "_amp_loss_scaler", None)
    if scaler is None:
        return False
    mine = copy.copy(scaler).has_overflow(trainer._params)
    if not trainer._kvlane_model.anyone("a check for overflow", mine):
        return False
    if not mine:
        next(each for each in trainer._params if each._grad is not None).list_grad()[0][:] = (
            math.inf
        )
    return True


#: Each replaces the method of its name, which it is given, once the Trainer has a store of ours.
METHODS: tuple[_Method, ...] = (
    _init_params,
    _reset_kvstore,
    _check_and_rescale_grad,
    _allreduce_grads,
    _update,
    save_states,
    load_states,
)
