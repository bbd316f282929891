"""Names that identify parameters on every worker and in every run, whatever their order."""

from __future__ import annotations

import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from torch import Tensor, nn

from ._rows import Anchor
from ._search import is_module, outermost_modules, variables

# A key's name has at most 255 bytes, with its optimizer's.
_LONGEST = 180


class Label(NamedTuple):
    text: str
    #: Only its position tells the parameter from another.
    ambiguous: bool = False


class _Owner(NamedTuple):
    """The outermost module that holds a parameter."""

    module: nn.Module
    path: str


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
    """Each one's name in its model. Where that is lacking or shared, more is said of it."""
    owners = _find_owners(parameters)
    texts = [owners[each].path if each in owners else "" for each in parameters]
    for place in (place for clash in _clashes(texts, taken) for place in clash):
        owner = owners.get(parameters[place])
        path = f"{type(owner.module).__name__}.{owner.path} " if owner else ""
        texts[place] = path + describe(parameters[place])

    shapes_of = cache(_digest_of_shapes)
    for place in (place for clash in _clashes(texts, taken) for place in clash):
        if owner := owners.get(parameters[place]):
            texts[place] += f" in {shapes_of(owner.module):08x}"

    clashes = _clashes(texts, taken)
    for scope in _scopes() if clashes else ():
        for clash in clashes:
            members = (parameters[place] for place in clash)
            names = [
                scope.get(id(owners[each].module if each in owners else each)) for each in members
            ]
            if None not in names:
                for place, name in zip(clash, names):
                    texts[place] = f"{name}: {texts[place]}"
                clash.clear()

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


def _clashes(texts: Sequence[str], taken: Collection[str]) -> list[list[int]]:
    """The places of the texts that don't yet identify a parameter, by text."""
    places = defaultdict(list)
    for place, text in enumerate(texts):
        places[text].append(place)
    return [each for text, each in places.items() if len(each) > 1 or not text or text in taken]


def _digest_of_shapes(module: nn.Module) -> int:
    shapes = sorted((path, describe(each)) for each, path in paths_in(module).items())
    return zlib.crc32(repr(shapes).encode())


def _scopes() -> Iterator[dict[int, str]]:
    """For each caller, the outermost first, what it calls its tensors and modules, by their ids.

    A list's items have no names. Of several names the first counts, as the others are aliases.
    """
    for named in variables():
        names: dict[int, str] = {}
        for name, value in named:
            if issubclass(type(value), (Tensor, nn.Module)):
                names.setdefault(id(value), name)
            if is_module(value):
                names.setdefault(id(unwrapped(value)), name)
        yield names


def _find_owners(parameters: Sequence[Tensor]) -> dict[Tensor, _Owner]:
    wanted = set(parameters)
    candidates = []
    for root in map(unwrapped, outermost_modules(parameters)):
        paths = paths_in(root)
        if held := {each: path for each, path in paths.items() if each in wanted}:
            candidates.append((len(held), len(paths), type(root).__name__, held, root))
    candidates.sort(key=lambda each: (*each[:3], sorted(each[3].values())))
    return {
        each: _Owner(root, path) for *_, held, root in candidates for each, path in held.items()
    }


def _shortened(text: str) -> str:
    data = text.encode()
    if len(data) <= _LONGEST:
        return text
    return f"{zlib.crc32(data):08x}...{data[11 - _LONGEST :].decode(errors='ignore')}"
