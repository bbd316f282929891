"""How the workers make sure that they have given an optimizer the same parameters."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Mapping

from torch import Tensor

from .. import Node, Updater, UsageError
from ._common import checksum
from ._names import Label, describe, pair_up, some_of
from ._rounds import gather


def digest_of(labels: Mapping[Tensor, Label]) -> int:
    return zlib.crc32(repr(sorted(_shapes(labels).items())).encode())


def agree(
    node: Node, name: str, labels: dict[Tensor, Label], updaters: Mapping[Tensor, Updater]
) -> tuple[int, dict[Tensor, Label]]:
    """Gives the lowest rank among the members, and its labels. If they differ, all raise."""
    # Parameters with no name of their own can still be told apart by their settings or values.
    unnamed = {each: (describe(each), repr(updaters[each])) for each in labels if labels[each][1]}
    alike = Counter(unnamed.values())
    traits = [(*trait, checksum(each) * (alike[trait] > 1)) for each, trait in unnamed.items()]
    reports = gather(node, name, (digest_of(labels), traits))
    if len({digest for digest, _ in reports.values()}) > 1:
        labels = _adopt_leaders(node, name, labels)
    if len(reports) > 1 and any(
        theirs != traits or len(set(theirs)) < len(theirs) for _, theirs in reports.values()
    ):
        raise confusable(name, [labels[each].text for each in unnamed], "between the workers")
    return min(reports), labels


def confusable(name: str, labels: list[str], where: str) -> UsageError:
    return UsageError(
        f'parameters of the optimizer "{name}" could be confused {where}, since they have one '
        f"shape and no module or variable names them apart: {some_of(labels)}; give it (name, "
        "parameter) pairs, or keep them in one nn.Module"
    )


def _shapes(labels: Mapping[Tensor, Label]) -> dict[str, str]:
    return {label.text: describe(each) for each, label in labels.items()}


def _adopt_leaders(node: Node, name: str, labels: dict[Tensor, Label]) -> dict[Tensor, Label]:
    """The model may be inside another module on some workers."""
    reports = gather(node, name, _shapes(labels))
    leader = min(reports)
    for rank, shapes in reports.items():
        pairs = pair_up(shapes, reports[leader])
        theirs = {(pairs.get(text, text), shape) for text, shape in shapes.items()}
        if odd := theirs ^ reports[leader].items():
            listed = some_of({" ".join(each) for each in odd})
            raise UsageError(
                f'the workers {leader} and {rank} gave the optimizer "{name}" parameters that '
                f"differ in number, name, shape or type: {listed}"
            )
    pairs = pair_up(reports[node.rank], reports[leader])
    return {each: label._replace(text=pairs[label.text]) for each, label in labels.items()}
