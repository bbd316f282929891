"""How the optimizers and embeddings fit into DistributedDataParallel and Join."""

# mypy: allow-subclassing-any, allow-untyped-calls

from __future__ import annotations

import threading
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Variable
from torch.distributed.algorithms.join import Join, Joinable, JoinHook
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from .. import UsageError
from ._common import DDP_MODELS, Living, callers
from ._engine import ENGINES, Engine
from ._parts import RowsPart
from ._rows import Anchor
from ._search import tensors_in

#: Each lives as long as its Join.
_HOOKS: Living[Follower] = Living()


class Follower(JoinHook):
    """Has a worker with no inputs left take part in the rounds of an optimizer.

    It follows in a thread, since the others need not step once in each of Join's iterations: they
    may accumulate gradients, skip a step, or step their optimizers in any order.
    """

    def __init__(self, engine: Engine, joinable: Joinable, divides_by_all: bool) -> None:
        self.divides_by_all = divides_by_all
        self._engine = engine
        self._joinable = joinable
        #: Those of its own Join. Earlier ones may live on, until each rank collects its garbage.
        self.joinables = _joinables_of_new_join() or [joinable]
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._missed = False
        _HOOKS.add(self)
        this = weakref.ref(self)
        engine.joining = lambda: hook if (hook := this()) and hook._is_enabled() else None

    def notify(self) -> None:
        """Join waits for its first joinable, which may be an optimizer that steps later."""
        if not isinstance(first := self.joinables[0], DistributedDataParallel):
            Join.notify_join_context(first)

    def main_hook(self) -> None:
        if self._error:
            raise self._error
        if self._thread is None and self._is_current():
            self._thread = threading.Thread(target=self._follow, name="kvlane-join", daemon=True)
            self._thread.start()

    def post_hook(self, is_last_joiner: bool) -> None:
        if not self._is_current():
            return
        thread, self._thread = self._thread, None
        if thread:
            thread.join()
        else:
            self._follow()
        if self._error:
            raise self._error
        self._engine.settle(behind=self._missed)

    def _is_enabled(self) -> bool:
        return bool(self._joinable._join_config.enable)

    def _is_current(self) -> bool:
        """An optimizer has two hooks in a Join that lists it and its DDP model."""
        return self._engine.joining() is self and not self._engine.closed

    def _follow(self) -> None:
        try:
            self._missed = self._engine.follow()
        except BaseException as error:
            self._error = error


def _joinables_of_new_join() -> list[Joinable]:
    for frame in callers("torch.distributed.algorithms.join"):
        if isinstance(join := frame.f_locals.get("self"), Join):
            return list(join._joinables)
    return []


class _Hooks(JoinHook):
    def __init__(self, own: JoinHook, followers: list[Follower]) -> None:
        self._own = own
        self._followers = followers

    def main_hook(self) -> None:
        for hook in *self._followers, self._own:
            hook.main_hook()

    def post_hook(self, is_last_joiner: bool) -> None:
        for hook in self._own, *self._followers:
            hook.post_hook(is_last_joiner)


class _JoinHookOf:
    """Stands in for a model's `join_hook`, so that `model.join()` covers its optimizers."""

    def __init__(self, model: DistributedDataParallel) -> None:
        self._model = weakref.ref(model)

    def __reduce__(self) -> tuple[Any, ...]:
        return _JoinHookOf, (self._model(),)

    def __call__(self, **options: Any) -> JoinHook:
        model = self._model()
        assert model is not None
        divides = options.get("divide_by_initial_world_size", False)
        engines = [each for each in ENGINES.all() if model_of(each) is model]
        followers = [Follower(engine, model, divides) for engine in engines]
        return _Hooks(type(model).join_hook(model, **options), followers)


def model_of(engine: Engine) -> DistributedDataParallel | None:
    return next((model for part in engine.parts if (model := part.ddp()) is not None), None)


def find_models(engine: Engine) -> None:
    """After an optimizer has been given parameters."""
    for model in DDP_MODELS:
        if "module" in model._modules:
            _link(model, model.module, engine)


def _link(model: DistributedDataParallel, module: nn.Module, engine: Engine) -> None:
    parts = [part for each in module.parameters() if (part := engine.part_of.get(each))]
    for part in parts:
        part.ddp = weakref.ref(model)
    if parts and "join_hook" not in vars(model):
        vars(model)["join_hook"] = _JoinHookOf(model)
        vars(model)["_kvlane_anchors"] = [p for p in module.parameters() if isinstance(p, Anchor)]
        model.register_forward_pre_hook(_before_forward)
        model.register_forward_hook(_after_forward)


def _notice_model(model: nn.Module, name: str, module: nn.Module | None) -> None:
    """Runs as DDP takes its module, before it makes its buckets."""
    if name != "module" or module is None or not isinstance(model, DistributedDataParallel):
        return
    DDP_MODELS.add(model)
    named = dict(module.named_parameters(remove_duplicate=False))
    vars(model)["_kvlane_frozen"] = [each for each in named.values() if not each.requires_grad]
    anchors = {path for path, each in named.items() if isinstance(each, Anchor)}
    # The servers average the rows. But DDP refuses a model in which it has nothing to do.
    if any(each.requires_grad for path, each in named.items() if path not in anchors):
        model.parameters_to_ignore.update(anchors)
    for engine in ENGINES.all():
        _link(model, module, engine)


def _check_order(model: DistributedDataParallel) -> None:
    config = model._join_config
    if config.enable and not config.is_first_joinable:
        for hook in _HOOKS:
            first, *others = hook.joinables
            if model in others and isinstance(first, torch.optim.Optimizer):
                raise UsageError("Join needs the DDP model before its optimizers, as it runs first")


def _rows_parts(model: DistributedDataParallel) -> list[RowsPart]:
    trainers = (anchor.rows.trainer for anchor in vars(model)["_kvlane_anchors"])
    return [each for each in trainers if isinstance(each, RowsPart)]


def _average_rows(model: DistributedDataParallel) -> None:
    """Now, as DDP does: later, one rank alone might look at the gradient."""
    wanted = {part for part in _rows_parts(model) if part.mode == "sync"}
    for engine in ENGINES.all():
        if not wanted.isdisjoint(engine.parts) and model.process_group.size() > 1:
            engine.average(wanted.__contains__)


def _before_forward(model: DistributedDataParallel, _inputs: Any) -> None:
    _check_order(model)
    for part in _rows_parts(model) if torch.is_grad_enabled() else ():
        part.hold_gradient()


def _after_forward(model: DistributedDataParallel, _inputs: Any, outputs: Any) -> None:
    if not torch.is_grad_enabled():  # Another thread may be training meanwhile.
        return
    parts = _rows_parts(model)
    syncs, queued = model.require_backward_grad_sync, False

    def return_gradients() -> None:
        for part in parts:
            part.return_gradient()

    def after_backward(accumulates: bool) -> None:
        nonlocal queued
        queued = False
        return_gradients()
        if syncs and accumulates:
            _average_rows(model)

    def before_backward(_gradient: Tensor) -> None:
        nonlocal queued
        for part in parts:
            part.expect_gradient()
            part.hold_gradient()
        if not queued:
            queued = True
            accumulates = torch.autograd._is_checkpoint_valid()  # False in autograd.grad
            at_end = Variable._execution_engine.queue_callback
            at_end(lambda: at_end(lambda: after_backward(accumulates)))  # after DDP's own callback

    return_gradients()
    for output in tensors_in(outputs) if parts else ():
        for each in output, output._base:  # A view loses its hooks if it is changed in place.
            if each is not None and each.grad_fn:
                each.register_hook(before_backward)


register_module_module_registration_hook(_notice_model)
