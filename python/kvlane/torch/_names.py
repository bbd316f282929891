"""Names that identify parameters on every worker and in every run, whatever their order."""

from __future__ import annotations

import gc
import zlib
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from ._rows import Anchor

# A key's name has at most 255 bytes, with its optimizer's.
_LONGEST = 180


class Label(NamedTuple):
    text: str
    #: Only its position tells the parameter from another.
    ambiguous: bool = False


def unwrapped(model: nn.Module) -> nn.Module:
    """What DDP, DataParallel and torch.compile hold."""
    while True:
        is_parallel = isinstance(model, (nn.parallel.DistributedDataParallel, nn.DataParallel))
        inner = "module" if is_parallel else "_orig_mod"
        if inner not in model._modules:
            return model
        model = model.get_submodule(inner)


def paths_in(model: nn.Module) -> dict[Tensor, str]:
    """A tied parameter has the least of its names."""
    paths: dict[Tensor, str] = {}
    for path, parameter in nn.Module.named_parameters(unwrapped(model), remove_duplicate=False):
        path = path.replace("_orig_mod.", "")
        paths[parameter] = min(paths.get(parameter, path), path)
    return paths


def find_labels(parameters: Sequence[Tensor], taken: Collection[str]) -> list[Label]:
    """Each one's name in its model. Where that is lacking or shared, its shape is added."""
    owners = _find_owners(parameters)
    texts = [owners[each][1] if each in owners else "" for each in parameters]
    counts = Counter([*texts, *taken, ""])
    for place, parameter in enumerate(parameters):
        if counts[texts[place]] > 1:
            path = ".".join(owners.get(parameter, ()))
            texts[place] = f"{path} {describe(parameter)}".lstrip()
    counts = Counter([*texts, *taken])
    return [
        Label(_shortened(f"{text} #{len(taken) + place}"), ambiguous=True)
        if counts[text] > 1
        else Label(_shortened(text))
        for place, text in enumerate(texts)
    ]


def describe(parameter: Tensor) -> str:
    if isinstance(parameter, Anchor):
        return f"(rows of {parameter.rows.name})"
    return f"{list(parameter.shape)} {str(parameter.dtype).removeprefix('torch.')}"


def pair_up(ours: Collection[str], theirs: Collection[str]) -> dict[str, str]:
    """Their name for each of ours that they have. One side's model may be inside another."""
    if ours and theirs and len(ours) == len(theirs):
        mine, other = min(ours), min(theirs)
        long, short = sorted((mine, other), key=len, reverse=True)
        prefix = long.removesuffix(short)
        if prefix.endswith("."):
            pairs = {n: n.removeprefix(prefix) if long == mine else prefix + n for n in ours}
            if set(pairs.values()) == set(theirs):
                return pairs
    return {name: name for name in set(ours).intersection(theirs)}


def some_of(names: Collection[str]) -> str:
    """For a message."""
    listed = ", ".join(f'"{name}"' for name in sorted(names)[:4])
    return listed + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _find_owners(parameters: Sequence[Tensor]) -> dict[Tensor, tuple[str, str]]:
    """The class of the outermost module that holds each parameter, and its path there.

    A parameter doesn't know its module, so this looks through all that are alive.
    """
    modules = [
        each
        for each in gc.get_objects()
        if issubclass(type(each), nn.Module) and "_modules" in vars(each)
    ]
    inner = {id(child) for each in modules for child in each._modules.values()}
    candidates = []
    for root in (unwrapped(each) for each in modules if id(each) not in inner):
        paths = paths_in(root)
        if held := {each: paths[each] for each in parameters if each in paths}:
            candidates.append((len(held), len(paths), type(root).__name__, held))
    candidates.sort(key=lambda each: (*each[:3], sorted(each[3].values())))
    return {each: (kind, path) for *_, kind, held in candidates for each, path in held.items()}


def _shortened(text: str) -> str:
    data = text.encode()
    if len(data) <= _LONGEST:
        return text
    return f"{zlib.crc32(data):08x}...{data[11 - _LONGEST :].decode(errors='ignore')}"
