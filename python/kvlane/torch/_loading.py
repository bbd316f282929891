"""How an object's tensors get into a model: which names pair up, and what is read in place.

What is read in place then goes through the model's `load_state_dict` with the rest. That copies
nothing from a tensor to itself, but tells autograd of the change. A module with a loader or a hook
of its own may do anything with what it is given, so its tensors are never read in place.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Union

import torch
from torch import Tensor, nn

from .. import UsageError
from ._names import some_of
from ._safetensors import Entry

#: A module, or a state_dict.
Model = Union[nn.Module, Mapping[str, Tensor]]

_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_COMPILED = "_orig_mod"
_COUNT = "num_batches_tracked"
_MOST_SHAPES_SHOWN = 4
# Loaders that take no other shape than their module's.
_USUAL_LOADERS = {
    each._load_from_state_dict for each in (nn.Module, nn.BatchNorm1d, nn.InstanceNorm1d)
}


class _MismatchError(UsageError, RuntimeError):
    """`load_state_dict` raises a RuntimeError."""


def check_plain(key: str, value: object) -> None:
    """Refuses all but a dense tensor with memory of its own."""
    if fault := _why_not_plain(value):
        raise UsageError(f'"{key}" {fault}')


def place_of(tensor: Tensor) -> tuple[object, ...]:
    """The same for tensors that are tied."""
    layout = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), *layout


def plain_name(model: Model | None, key: str) -> str:
    """Without the parts that DDP, DataParallel and torch.compile add."""
    return ".".join(
        part
        for part, module in _walk(model, key)
        if part != _COMPILED and not (part == "module" and isinstance(module, _PARALLEL))
    )


class Load:
    """The plan for one version. Making it writes nothing, and refuses what doesn't match."""

    def __init__(self, model: Model, entries: Mapping[str, Entry], strict: bool, what: str) -> None:
        self._model, self._strict, self._what = model, strict, what
        if isinstance(model, nn.Module):
            self._state = model.state_dict(keep_vars=True)
            own = set(map(id, itertools.chain(model.parameters(), model.buffers())))
        elif isinstance(model, Mapping):
            self._state = dict(model)
            own = set(map(id, model.values()))
        else:
            raise TypeError(f"fetch needs a module or a state_dict, not {type(model).__name__}")

        names = _pair_up(model, self._state, entries)
        self._sources = {key: entries[name] for key, name in names.items()}
        # The other entries are made for the state_dict, and only their module knows what fits.
        targets = {
            key: tensor
            for key, tensor in self._state.items()
            if id(tensor) in own and not nn.parameter.is_lazy(tensor)
        }
        for key in self._sources.keys() & targets.keys():
            check_plain(key, targets[key])
        self._add_tied(targets)
        self._own = [each for each in targets.values() if not _why_not_plain(each)]
        self._targets = {key: each for key, each in targets.items() if key in self._sources}

        paired = set(names.values())
        self._missing = [key for key in self._state if key not in self._sources]
        self._unexpected = [name for name in entries if name not in paired]
        misfits = self._misfits()
        certain = [key for key in misfits if key in targets and not is_customized(model, key)]
        if faults := [*self._faults_of_names(), *self._faults_of_shapes(certain)]:
            remedy = [] if certain else ["strict=False loads those that both have"]
            raise self._mismatch("; ".join(faults + remedy))

        # Only its module knows whether it takes another shape or name, so this may be undone.
        self._is_doubtful = bool(misfits or (strict and (self._missing or self._unexpected)))
        self._offer_unexpected(entries)
        #: The model's own tensor for each entry that can be read straight into one.
        self.in_place = {} if self._is_doubtful else self._choose_in_place()
        #: The entries that need a tensor of their own.
        self.staged = set(self._sources.values()).difference(self.in_place)

    def finish(self, tensors: Mapping[Entry, Tensor]) -> tuple[list[str], list[str]]:
        """Once the tensors have been read. It gives the missing and the unexpected keys."""
        state: Any = OrderedDict((key, tensors[entry]) for key, entry in self._sources.items())
        is_frozen = any(each.is_inference() for each in self._targets.values())
        with torch.inference_mode() if is_frozen else torch.no_grad():
            if not isinstance(self._model, nn.Module):
                for key, target in self._targets.items():
                    target.copy_(state[key])
                return self._missing, self._unexpected
            state._metadata = self._versions()
            with self._undone_if_refused() if self._is_doubtful else contextlib.nullcontext():
                outcome = self._model.load_state_dict(state, strict=self._strict)
        missing, unexpected = outcome or ([], [])
        return missing, self._unexpected + unexpected

    def _versions(self) -> dict[str, Any]:
        """The names are those of these modules' versions. But an old BatchNorm had no count."""
        old = {key.rpartition(".")[0] for key in self._missing if key.endswith(_COUNT)}
        versions = getattr(self._state, "_metadata", {})
        return {path: version for path, version in versions.items() if path not in old}

    @contextlib.contextmanager
    def _undone_if_refused(self) -> Iterator[None]:
        saved = [(each, each.to("cpu", copy=True)) for each in self._own if each.numel()]
        try:
            yield
        except RuntimeError as error:
            for target, values in saved:
                if target.shape == values.shape:
                    target.copy_(values)
                else:
                    target.data = values.to(target.device)
            raise self._mismatch(str(error)) from error

    def _mismatch(self, fault: str) -> _MismatchError:
        return _MismatchError(f"{self._what} doesn't fit the model: {fault}")

    def _add_tied(self, targets: Mapping[str, Tensor]) -> None:
        """A file that safetensors saved has only one name of a tied tensor."""
        places = {
            key: place_of(each) if not _why_not_plain(each) and each.numel() else id(each)
            for key, each in targets.items()
        }
        loaded = {places[key]: entry for key, entry in self._sources.items() if key in places}
        for key, place in places.items():
            if place in loaded:
                self._sources.setdefault(key, loaded[place])

    def _misfits(self) -> list[str]:
        return [
            key
            for key, value in self._state.items()
            if key in self._sources
            and not _why_not_plain(value)
            and value.shape != self._sources[key].shape
        ]

    def _faults_of_names(self) -> Iterator[str]:
        for whose, names in ("it", self._missing), ("the model", self._unexpected):
            if certain := [each for each in names if self._strict and not self._may_pass(each)]:
                yield f"{whose} lacks {some_of(certain)}"

    def _may_pass(self, name: str) -> bool:
        """Whether a module may translate or forgive a name that only one side has."""
        name = _wrapped_name(self._model, name)
        has_count = name.endswith(_COUNT) and name in self._state
        return isinstance(self._model, nn.Module) and (
            has_count
            or is_customized(self._model, name)
            or any(each._load_state_dict_post_hooks for each in _modules_to(self._model, name))
        )

    def _faults_of_shapes(self, misfits: Sequence[str]) -> Iterator[str]:
        for key in misfits[:_MOST_SHAPES_SHOWN]:
            theirs, ours = list(self._sources[key].shape), list(self._state[key].shape)
            yield f'"{key}" has the shape {theirs}, but {ours} in the model'
        if len(misfits) > _MOST_SHAPES_SHOWN:
            yield f"{len(misfits) - _MOST_SHAPES_SHOWN} more shapes differ"

    def _offer_unexpected(self, entries: Mapping[str, Entry]) -> None:
        """A module's own loader or hook may know other names. The rest needn't be read."""
        unread = []
        for name in self._unexpected:
            if self._may_pass(name):
                self._sources.setdefault(_wrapped_name(self._model, name), entries[name])
            else:
                unread.append(name)
        self._unexpected = unread

    def _choose_in_place(self) -> dict[Entry, Tensor]:
        tangled = _tangled(self._targets, self._sources)
        lent = {entry for key, entry in self._sources.items() if is_customized(self._model, key)}
        return {
            entry: tensor.detach()
            for key, tensor in self._targets.items()
            if (entry := self._sources[key]) not in lent
            and key not in tangled
            and _has_layout_of(tensor, entry)
        }


def _why_not_plain(value: object) -> str | None:
    if not isinstance(value, Tensor):
        return f"is a {type(value).__name__}, and safetensors holds only tensors"
    if nn.parameter.is_lazy(value):
        return "is of a lazy module that has had no input yet"
    if value.is_meta:
        return "is on the meta device; give the model memory first, as `to_empty` does"
    if value.layout != torch.strided or value.is_quantized or value.is_nested:
        return "is sparse, quantized or nested, and safetensors holds only dense tensors"
    if type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return f"is a {type(value).__name__}; use plain tensors, such as a full state_dict's"
    return None


def _walk(model: Model | None, key: str) -> Iterator[tuple[str, nn.Module | None]]:
    """Each part of a key, with the module that it is in, as far as the model has one."""
    module = model if isinstance(model, nn.Module) else None
    for part in key.split("."):
        yield part, module
        # A scripted module's has no `get`.
        module = module._modules[part] if module is not None and part in module._modules else None


def _wrapped_name(model: Model, name: str) -> str:
    """With the parts that this model's wrappers add, where it lacks them."""
    parts = name.split(".")
    for place, (part, module) in enumerate(_walk(model, name)):
        inner = "module" if isinstance(module, _PARALLEL) else _COMPILED
        if module is not None and inner in module._modules and part != inner:
            return _wrapped_name(model, ".".join([*parts[:place], inner, *parts[place:]]))
    return name


def _modules_to(model: Model, key: str) -> Iterator[nn.Module]:
    return (module for _, module in _walk(model, key) if module is not None)


def is_customized(model: Model, key: str) -> bool:
    """Whether a loader or a hook other than PyTorch's usual ones sees that entry."""
    return any(
        module._load_state_dict_pre_hooks
        or type(module)._load_from_state_dict not in _USUAL_LOADERS
        or type(module).load_state_dict is not nn.Module.load_state_dict
        for module in _modules_to(model, key)
    )


def _pair_up(model: Model, ours: Collection[str], theirs: Collection[str]) -> dict[str, str]:
    """Their name for each of our keys that they have. Either side may have had wrappers."""
    best = {key: key for key in ours if key in theirs}
    if len(best) == len(ours):
        return best
    mine = {plain_name(model, key): key for key in ours}
    others = {plain_name(None, name): name for name in theirs}
    for left, right in itertools.product(
        _with_and_without_ddp(mine), _with_and_without_ddp(others)
    ):
        pairs = {key: right[plain] for plain, key in left.items() if plain in right}
        best = max(best, pairs, key=len)
    return best


def _with_and_without_ddp(names: dict[str, str]) -> Iterable[dict[str, str]]:
    """A state_dict doesn't say whether a "module." is DDP's."""
    yield names
    if all(plain.startswith("module.") for plain in names):
        yield {plain.removeprefix("module."): name for plain, name in names.items()}
    bare = {
        ".".join(part for part in plain.split(".") if part != "module"): name
        for plain, name in names.items()
    }
    if len(bare) == len(names):
        yield bare


def _has_layout_of(tensor: Tensor, entry: Entry) -> bool:
    if not (tensor.is_cpu or tensor.is_cuda) or tensor.is_conj() or tensor.is_neg():
        return False
    return tensor.is_contiguous() and (tensor.dtype, tensor.shape) == (entry.dtype, entry.shape)


def _tangled(targets: Mapping[str, Tensor], sources: Mapping[str, Entry]) -> set[str]:
    """The keys that share memory but not their values, so that the order of loading matters."""
    spans = []
    for key, tensor in targets.items():
        if tensor.numel():
            last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
            start = tensor.data_ptr()
            spans.append((str(tensor.device), start, start + (last + 1) * tensor.itemsize, key))
    clusters: list[list[str]] = []
    reach = ("", 0)
    for device, start, end, key in sorted(spans):
        if (device, start) >= reach:
            clusters.append([])
        clusters[-1].append(key)
        reach = max(reach, (device, end))
    return {
        key
        for keys in clusters
        if len(keys) > 1 and len({(place_of(targets[each]), sources[each]) for each in keys}) > 1
        for key in keys
    }
