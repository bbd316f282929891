"""A model's weights as one version of an object."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import Future, Node, NoObjectError, OpenObject, UsageError
from . import _safetensors
from ._loading import Load, Model, check_plain, place_of, plain_name
from ._safetensors import Entry


class Fetched(NamedTuple):
    """What `fetch` loaded."""

    version: int
    #: As it was given to `publish`.
    metadata: dict[str, Any]
    #: As from `load_state_dict`.
    missing_keys: list[str]
    unexpected_keys: list[str]
    #: The tensors, on the CPU, if there was no model to load them into. Otherwise it is empty.
    state_dict: dict[str, Tensor]


def publish(node: Node, name: str, model: Model, metadata: Mapping[str, Any] | None = None) -> int:
    """Puts a module's state_dict, or the one given, as the object's next version, and gives that.

    The object is a safetensors file. Contiguous tensors are sent from where they are, and tied ones
    once. `metadata` has strings, or whatever JSON can hold, such as {"step": 1200}.
    """
    tensors, tied = _without_ties(_state_of(model))
    header, order = _safetensors.encode(tensors, tied, metadata or {})
    # One op reaches one GPU.
    gpu = next((each.device for each in tensors.values() if each.is_cuda), None)
    parts: list[Any] = [header]
    for tensor in map(tensors.__getitem__, order):
        if tensor.numel():
            tensor = tensor if tensor.device == gpu else tensor.cpu()
            parts.append(_bytes_of(tensor.resolve_conj().resolve_neg().contiguous()))
    return node.put(name, parts)


def fetch(
    node: Node,
    name: str,
    model: Model | None = None,
    *,
    strict: bool = True,
    after: int | None = None,
    timeout: float | None = None,
) -> Fetched:
    """Loads the object's newest version into a module, or into the tensors of a state_dict.

    All of it is of one version, whatever is published meanwhile. A contiguous tensor of the same
    dtype is read in place. Names and shapes are checked first, as `load_state_dict` checks them.
    With no model, the result has new tensors.

    With `after`, it first waits for a version later than that, or with 0 for any, and raises
    TimeoutError after `timeout` seconds. Otherwise a missing object is a KeyError.
    """
    if after is None and timeout is not None:
        raise UsageError("fetch has a timeout but no `after`; pass after=0 to wait for any version")
    with _open(node, name, after, timeout) as source:
        entries, metadata = _safetensors.read_header(source)
        if model is None:
            tensors = {each: _new_tensor(each) for each in set(entries.values())}
            _read(source, tensors)
            state = {key: tensors[entry] for key, entry in entries.items()}
            return Fetched(source.version, metadata, [], [], state)
        load = Load(model, entries, strict, f'version {source.version} of object "{name}"')
        tensors = {each: _new_tensor(each) for each in load.staged} | load.in_place
        _read(source, tensors)
    return Fetched(source.version, metadata, *load.finish(tensors), {})


def _state_of(model: Model) -> dict[str, Tensor]:
    if not isinstance(model, (nn.Module, Mapping)):
        raise TypeError(f"publish needs a module or a state_dict, not {type(model).__name__}")
    state = {}
    for key, value in (model.state_dict() if isinstance(model, nn.Module) else model).items():
        if not isinstance(key, str):
            raise UsageError(f"the state_dict has the key {key!r}, but needs strings")
        check_plain(key, value)
        plain = plain_name(model, key)
        if plain in state:
            raise UsageError(f'without its wrappers, the model has two tensors named "{plain}"')
        state[plain] = value.detach()
    return state


def _without_ties(state: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Each tensor under its first name, and that name for each of its others."""
    firsts: dict[object, str] = {}
    tensors, tied = {}, {}
    for key, tensor in state.items():
        first = firsts.setdefault(place_of(tensor), key) if tensor.numel() else key
        if first == key:
            tensors[key] = tensor
        else:
            tied[key] = first
    return tensors, tied


def _open(node: Node, name: str, after: int | None, timeout: float | None) -> OpenObject:
    if after is None:
        return node.open(name)
    began, left = time.monotonic(), timeout
    while True:
        node.await_version(name, after, left)
        with contextlib.suppress(NoObjectError):  # It may have been deleted since.
            return node.open(name)
        left = None if timeout is None else timeout - (time.monotonic() - began)


def _new_tensor(entry: Entry) -> Tensor:
    return torch.empty(entry.shape, dtype=entry.dtype, device="cpu")


def _bytes_of(tensor: Tensor) -> Tensor:
    """Of a contiguous tensor. An array of NumPy's would make its storage unresizable for good."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _read(source: OpenObject, tensors: Mapping[Entry, Tensor]) -> None:
    """Tensors that lie end to end share a read, which reaches at most one GPU."""
    runs: list[tuple[int, list[Tensor]]] = []
    end, gpu = None, None
    for entry in sorted((each for each in tensors if each.nbytes), key=lambda each: each.offset):
        tensor = tensors[entry]
        if entry.offset != end or (tensor.is_cuda and gpu not in (None, tensor.device)):
            runs.append((entry.offset, []))
            gpu = None
        runs[-1][1].append(_bytes_of(tensor))
        end, gpu = entry.offset + entry.nbytes, tensor.device if tensor.is_cuda else gpu
    futures: list[Future] = []
    try:
        for offset, rooms in runs[:-1]:
            futures.append(source.start_read(rooms, offset=offset))
        for offset, rooms in runs[-1:]:
            source.read(rooms, offset=offset)
    finally:
        failures = [each.exception() for each in futures]
    for failure in filter(None, failures):
        raise failure
