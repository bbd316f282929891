"""Checkpoints of the optimizers and embeddings of a node, and of the rest of a model."""

# mypy: allow-untyped-calls, allow-untyped-decorators

from __future__ import annotations

import copy
import errno
import itertools
import os
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import CheckpointError, Node, UsageError
from .._node import after_restore
from ._common import as_tensor, on_device_of
from ._ddp import release_buckets
from ._embedding import TableModule, without_tables
from ._engine import ENGINES, Engine, Settings
from ._founding import confusable
from ._loading import is_customized
from ._names import describe, pair_up, paths_in, some_of, unwrapped
from ._parts import Part, Weights
from ._plain import find_unfit, without_numpy
from ._rounds import decode, drop, drop_released, encode, wait_for_members
from ._rows import TABLES, Anchor, Rows
from ._snapshot import Start
from ._state_dict import family_of, fit_groups, settings_of
from ._team import leave_bounds

_FORMAT = "kvlane.torch 2"
# It has only the groups' settings, and its keys of unnamed parameters are named by position.
_FORMAT_1 = "kvlane.torch 1"


def save(
    node: Node,
    folder: str | os.PathLike[str],
    extra: Any = None,
    *,
    model: nn.Module | None = None,
    incremental: bool = False,
) -> None:
    """Saves the embeddings, the optimizers with their parameters and state, and `extra`.

    Every worker calls this together, between steps. With `model`, it also saves what the servers
    don't hold of that, such as its buffers. Those and `extra` are the lowest rank's. `extra` may
    hold what torch.load takes with weights_only=True: an epoch, or a scheduler's state_dict().
    With `incremental`, the embeddings' rows are written only if they changed, as in Node.save.
    """
    engines = ENGINES.on(node)
    paths = {} if model is None else paths_in(model)
    contents = {
        "format": _FORMAT,
        "optimizers": {name: _catalog(engine, paths) for name, engine in engines.items()},
        "embeddings": {name: tuple(rows.start) for name, rows in _tables(node).items()},
        "model": None if model is None else _rest_of(node, _state_of(model)),
        "extra": without_numpy(extra),
    }
    try:
        decode(blob := encode(contents))
    except UsageError:
        raise
    except Exception as error:
        unfit = next(filter(None, itertools.starmap(find_unfit, contents.items())), "something")
        raise UsageError(
            f"{unfit} could not be restored; keep to tensors, numbers and strings, and lists, "
            "tuples and dicts of them"
        ) from error
    if node.member_rank is None:
        node.save(folder, blob, incremental=incremental)
        return
    _settle(node, list(engines.values()))
    with _only_parameters(node, list(engines.values())):
        node.save(folder, blob, incremental=incremental)


def restore(
    node: Node,
    folder: str | os.PathLike[str],
    *,
    model: nn.Module | None = None,
    strict: bool = True,
) -> Any:
    """Loads the folder's newest checkpoint, and returns its `extra`.

    Every worker calls this together, once it has made its optimizers and their schedulers. It sets
    their parameters, state and settings, and the rest of `model`. NoCheckpointError says that there
    is none. One that doesn't fit is refused, and nothing changes; with strict=False it may lack
    some parameters, which stay as they are.
    """
    saved = _read(node, folder)
    engines = ENGINES.on(node)
    if saved["format"] == _FORMAT_1:
        strict = False
        catalogs = {
            name: _catalog_1(engines[name], groups)
            for name, groups in saved["groups"].items()
            if name in engines
        }
    else:
        catalogs = saved["optimizers"]
    if node.member_rank is not None:
        _check_has_optimizers(engines, catalogs, saved.get("embeddings", ()))
    paths = {} if model is None else paths_in(model)
    plans = [
        _Plan(engine, catalogs[name], paths) for name, engine in engines.items() if name in catalogs
    ]
    if strict:
        lacking = [name for name in engines if name not in catalogs]
        lacking += [name for name in _tables(node) if name not in saved["embeddings"]]
        _check_none_lacks(lacking + [name for plan in plans for name in plan.lacking])
    if model is not None:
        _check_rest(node, model, saved.get("model") or {}, strict)

    if node.member_rank is None:
        node._restore(folder)
    else:
        if not strict:  # Keeps edits of parameters that the checkpoint lacks.
            _settle(node, list(engines.values()))
        old_names = {part: name for plan in plans for part, name in plan.old_names().items()}
        with ExitStack() as stack:
            stack.enter_context(_reseeded(node, saved.get("embeddings", {})))
            stack.enter_context(_renamed(node, old_names))
            stack.enter_context(_only_parameters(node, list(engines.values())))
            node._restore(folder)
            for plan in plans:
                plan.adopt_settings()
    _note_restore(node, None, but=catalogs)
    for name in engines.keys() & catalogs.keys():
        engines[name].fetch()
    if node.member_rank is not None:  # Or a slow async worker could fetch a quick one's step.
        wait_for_members(node, "kvlane.torch.restore")
    if model is not None and saved.get("model"):
        unwrapped(model).load_state_dict(saved["model"], strict=False)
    return saved["extra"]


class _Plan:
    """How one optimizer takes up a checkpoint. Making it checks that it can."""

    def __init__(self, engine: Engine, catalog: Settings, paths: dict[Tensor, str]) -> None:
        self._engine = engine
        if catalog["kind"] != engine.front._KIND:
            raise UsageError(
                f'the checkpoint\'s optimizer "{engine.name}" is {catalog["kind"]}, but this '
                f"job's is {engine.front._KIND}"
            )
        saved = catalog["parameters"]
        parts = {part.label: part for part in engine.parts}
        pairs = pair_up(parts, saved)
        if spare := saved.keys() - pairs.values():
            raise UsageError(
                f"the checkpoint's optimizer \"{engine.name}\" has parameters that this job's "
                f"lacks: {some_of(spare)}"
            )
        self.lacking = [f"{engine.name}/{label}" for label in parts if label not in pairs]
        self._records = {
            part: saved[pairs[label]] for label, part in parts.items() if label in pairs
        }
        for part, record in self._records.items():
            _check_record(part, record, paths.get(part.parameter))
        group_of = {part.parameter: record["group"] for part, record in self._records.items()}
        self._groups = fit_groups(engine, catalog["groups"], group_of)

    def old_names(self) -> dict[Weights, str]:
        """Of the keys that the checkpoint has under other names."""
        return {
            part: record["key"]
            for part, record in self._records.items()
            if isinstance(part, Weights) and record["key"] != part.key.name
        }

    def adopt_settings(self) -> None:
        for group, settings in zip(self._engine.front.param_groups, self._groups):
            group.update(settings)
        self._engine.send_settings(self._engine.parts)


def _note_restore(node: Node, key: str | None, but: Collection[str] = ()) -> None:
    """A key comes back with the settings that it was saved with, but its optimizer's own count."""
    for rows in TABLES.on(node).values():
        rows.prefetches.clear()
    for name, engine in ENGINES.on(node).items():
        if name not in but and node.member_rank is not None:
            engine.send_settings(part for part in engine.parts if key in (None, part.key.name))
            engine.state.expire(but=engine.state.edits())


after_restore.append(_note_restore)


def _read(node: Node, folder: str | os.PathLike[str]) -> Any:
    blob = node.read_blob(folder)
    try:
        saved = decode(blob)
        written_as = saved["format"]
    except Exception as error:  # Another program's bytes can make the parser raise anything.
        raise CheckpointError(
            f"{os.fspath(folder)}: kvlane.torch.save didn't write it", errno.EBADMSG
        ) from error
    if written_as not in (_FORMAT, _FORMAT_1):
        raise CheckpointError(
            f"{os.fspath(folder)}: its format is {written_as!r}; upgrade kvlane", errno.ENOTSUP
        )
    return saved


def _catalog(engine: Engine, paths: dict[Tensor, str]) -> Settings:
    """What a checkpoint says of an optimizer."""
    if unnamed := [part.label for part in engine.parts if part.ambiguous]:
        raise confusable(engine.name, unnamed, "in a restore")
    groups = engine.front.param_groups
    group_of = {each: number for number, group in enumerate(groups) for each in group["params"]}
    return {
        "kind": engine.front._KIND,
        "groups": [without_numpy(settings_of(each)) for each in groups],
        "parameters": {
            part.label: {
                "key": part.key.name,
                "shape": describe(part.parameter),
                "group": group_of.get(part.parameter),
                "path": paths.get(part.parameter),
            }
            for part in engine.parts
        },
    }


def _catalog_1(engine: Engine, groups: list[Settings]) -> Settings:
    """What format 1 implies, for an optimizer that is made as it was then."""
    kind = family_of(groups[0])
    if kind == "Adam" and "decoupled_weight_decay" not in groups[0]:
        kind = "AdamW"
    records = {}
    for number, group in enumerate(engine.front.param_groups[: len(groups)]):
        for place, parameter in enumerate(group["params"]):
            if part := engine.part_of[parameter]:
                label = part.label if "param_names" in group else f"{number}.{place}"
                records[part.label] = {
                    "key": f"{engine.name}/{label}",
                    "shape": describe(parameter),
                    "group": number,
                    "path": None,
                }
    return {"kind": kind, "groups": groups, "parameters": records}


def _check_record(part: Part, record: Settings, path: str | None) -> None:
    shape = describe(part.parameter)
    if record["shape"] != shape:
        raise UsageError(
            f'the parameter "{part.label}" is {record["shape"]} in the checkpoint, but {shape} here'
        )
    if path and record["path"] and not pair_up([path], [record["path"]]):
        raise UsageError(
            f'the key "{part.key.name}" was the model\'s "{record["path"]}" in the checkpoint, but '
            f'is its "{path}" here; make the optimizers in the same order, or name them'
        )


def _check_has_optimizers(
    ours: Collection[str], catalogs: Settings, tables: Collection[str]
) -> None:
    """Only an embedding has its key without one."""
    for name, catalog in catalogs.items():
        keys = (record["key"] for record in catalog["parameters"].values())
        if name not in ours and any(key not in tables for key in keys):
            raise UsageError(
                f'the checkpoint has weights of the optimizer "{name}", which this job lacks: make '
                "it as the saved job did, also only to evaluate"
            )


def _check_none_lacks(names: list[str]) -> None:
    if names:
        raise UsageError(
            f"the checkpoint lacks {some_of(names)}; to restore the rest, pass strict=False"
        )


def _tables(node: Node) -> dict[str, Rows]:
    return {name: rows for name, rows in sorted(TABLES.on(node).items()) if rows.is_declared()}


def _state_of(model: nn.Module) -> Any:
    with without_tables():
        return unwrapped(model).state_dict(keep_vars=True)


def _rest_of(node: Node, whole: Any) -> Any:
    """A model's state without what the servers hold."""
    on_servers = {part.parameter for each in ENGINES.on(node).values() for part in each.parts}
    state = copy.copy(whole)  # which keeps its `_metadata`
    for name, value in whole.items():
        if isinstance(value, Tensor):
            if isinstance(value, Anchor) or value in on_servers:
                del state[name]
            else:
                state[name] = value.detach()
    return state


def _check_rest(node: Node, model: nn.Module, saved: Settings, strict: bool) -> None:
    ours = _state_of(model)  # Whole, as what was frozen at the save may be on the servers now.
    if strict:
        _check_none_lacks([name for name in _rest_of(node, ours) if name not in saved])
    if spare := saved.keys() - ours.keys():
        raise UsageError(f"the checkpoint's model has {some_of(spare)}, which this one lacks")
    for name, value in saved.items():
        differs = isinstance(value, Tensor) and value.shape != ours[name].shape
        if differs and not _would_load(unwrapped(model), name, value):
            raise UsageError(
                f'the model\'s "{name}" is {describe(value)} in the checkpoint, but '
                f"{describe(ours[name])} here"
            )


def _would_load(model: nn.Module, name: str, value: Tensor) -> bool:
    """Of another shape. A module's own loader may resize a buffer, which a copy of it shows."""
    path, _, own_name = name.rpartition(".")
    with suppress(Exception):
        owner = model.get_submodule(path)
        if isinstance(owner, TableModule):
            return True
        if is_customized(owner, own_name):
            copy.deepcopy(owner).load_state_dict({own_name: value}, strict=False)
            return True
    return False


def _settle(node: Node, engines: list[Engine]) -> None:
    """All at once, since a worker that is out of step may be waiting in any of them."""
    if len(engines) < 2 or node.num_workers == 1:
        for engine in engines:
            engine.settle()
        return
    parameters = [part.parameter for engine in engines for part in engine.parts]
    devices = {each.device for each in parameters if each.is_cuda}
    streams = [torch.cuda.current_stream(each) for each in devices]

    def settle(engine: Engine) -> None:
        with on_device_of(parameters), ExitStack() as stack:
            for stream in streams:  # A new thread would start on the default ones.
                stack.enter_context(torch.cuda.stream(stream))
            engine.settle()

    with ThreadPoolExecutor(len(engines)) as pool:
        try:
            for settled in as_completed([pool.submit(settle, engine) for engine in engines]):
                settled.result()
        except BaseException as error:
            node.abort(f"{error!r} before a checkpoint")  # The other rounds may never end.
            raise


@contextmanager
def _only_parameters(node: Node, engines: list[Engine]) -> Iterator[None]:
    """A later job could not restore keys that it doesn't declare, such as those of a backward."""
    leave_bounds(node, [engine.team for engine in engines])
    release_buckets(node)
    for engine in engines:
        engine.team.release()
    drop_released(node, [part.key.name for engine in engines for part in engine.parts])

    def restart() -> None:
        for engine in engines:
            engine.team.start()

    with _then(restart):
        yield


@contextmanager
def _reseeded(node: Node, saved: dict[str, tuple[int, float]]) -> Iterator[None]:
    """The rows that were never written are part of a checkpoint too."""
    own = {}
    for name, rows in _tables(node).items():
        if saved.get(name, rows.start) != rows.start:
            own[rows] = rows.start
            rows.restart(Start(*saved[name]))
    try:
        yield
    except (CheckpointError, UsageError):
        for rows, start in own.items():
            rows.restart(start)
        raise


@contextmanager
def _renamed(node: Node, names: dict[Weights, str]) -> Iterator[None]:
    own = {weights: weights.key.name for weights in names}
    _rename(node, names)
    with _then(lambda: _rename(node, own)):
        yield


def _rename(node: Node, names: dict[Weights, str]) -> None:
    """Moves values and state to new keys. One's old name may be another's new one."""
    if not names:
        return
    wait = partial(wait_for_members, node, "kvlane.torch.restore")
    moved = list(names) if wait() == node.rank else []
    contents = [(each, as_tensor(each.key.pull()), each.read_state()) for each in moved]
    for weights in names:
        weights.key.undeclare()
    wait()
    for weights in moved:
        drop(node, weights.key.name)
    wait()
    for weights, name in names.items():
        assert weights.sent
        weights.declare(node, name).set_updater(weights.sent)
    for weights, value, entry in contents:
        weights.set(value, first=True)
        weights.write_state(entry)
    wait()


@contextmanager
def _then(rounds: Callable[[], None]) -> Iterator[None]:
    """Also after an error that every worker gets. After another, some may never come."""
    try:
        yield
    except (CheckpointError, UsageError):
        rounds()
        raise
    rounds()
