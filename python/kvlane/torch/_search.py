"""Where a program keeps its tensors, found without disturbing it or its other threads."""

from __future__ import annotations

import inspect
import sys
import traceback
from collections.abc import Collection, Iterable, Iterator
from types import FrameType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .._core import instances_of

# An output may refer to much else, such as a whole data set.
_DEEPEST = 5
_HOLD_NO_OUTPUT = (int, float, str, type, ModuleType, nn.Module)


def outermost_modules(parameters: Collection[Tensor]) -> list[nn.Module]:
    """A parameter doesn't know its module, so this looks through all that are alive.

    Other threads may be changing theirs, so each dict is read in one step.
    """
    modules = list(filter(is_module, instances_of(nn.Module)))
    inner = {id(child) for each in modules for child in list(each._modules.values())}
    wanted = set(map(id, parameters))
    return [each for each in modules if id(each) not in inner and _holds_any(each, wanted)]


def _holds_any(root: nn.Module, wanted: set[int]) -> bool:
    left: list[nn.Module | None] = [root]
    seen = set()
    while left:
        if (module := left.pop()) is not None and id(module) not in seen:
            if not wanted.isdisjoint(map(id, list(module._parameters.values()))):
                return True
            seen.add(id(module))
            left += module._modules.values()
    return False


def is_module(value: Any) -> bool:
    """One whose constructor has got far enough. A proxy isn't asked for its `__class__`."""
    return issubclass(type(value), nn.Module) and "_modules" in vars(value)


def tensors_in(output: Any) -> Iterator[Tensor]:
    """Those that a model returns, also as attributes of any object but a module."""
    level = tree_leaves(output)
    seen: set[int] = set()
    for _ in range(_DEEPEST):
        below: list[Any] = []
        for each in level:
            if isinstance(each, Tensor):
                yield each
            elif not isinstance(each, _HOLD_NO_OUTPUT) and id(each) not in seen:
                seen.add(id(each))
                below += _contents(each)
        level = below


def _contents(value: Any) -> Iterable[Any]:
    if isinstance(value, (dict, list, tuple)):
        return value.values() if isinstance(value, dict) else value
    slots = [
        getattr(value, name, None)
        for kind in type(value).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if inspect.ismemberdescriptor(member)
    ]
    return [*slots, *getattr(value, "__dict__", {}).values()]


def variables() -> Iterator[list[tuple[str, Any]]]:
    """The globals and then the locals of each of the program's callers, the outermost first.

    They include the attributes of `self`, and a dict's values under string keys.
    """
    for frame, _ in reversed(list(traceback.walk_stack(sys._getframe()))):
        if str(frame.f_globals.get("__name__")).partition(".")[0] in ("kvlane", "torch"):
            continue
        for scope in dict(frame.f_globals), _locals_of(frame):
            named = [*scope.items(), *dict(getattr(scope.get("self"), "__dict__", {})).items()]
            for name, items in [(name, each.copy()) for name, each in named if type(each) is dict]:
                named += ((f"{name}[{key}]", items[key]) for key in items if type(key) is str)
            yield named


def _locals_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13 a function's frame keeps this copy, and so what it later deletes."""
    scope, code = frame.f_locals, frame.f_code
    found = dict(scope)
    is_copy = type(scope) is dict and code.co_flags & inspect.CO_OPTIMIZED
    # The program may hold it too, from `locals()`, and a debugger writes it back to the frame.
    if is_copy and sys.getrefcount(scope) <= 3 and not frame.f_trace:
        for name in code.co_varnames + code.co_cellvars + code.co_freevars:
            scope.pop(name, None)
    return found
