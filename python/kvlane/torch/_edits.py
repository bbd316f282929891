"""How a program's changes to weights and to `optimizer.state` reach the servers."""

from __future__ import annotations

import errno
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import Node, OutOfMemoryError, UsageError
from ._common import Mode, checksum
from ._parts import Part, Weights
from ._rounds import gather, wait_for_members
from ._state import State


class Edits:
    """This worker's, to some parts, since it last had their values from the servers."""

    def __init__(self, parts: Sequence[Part], state: State) -> None:
        self._state = state
        self._weights = [each for each in parts if isinstance(each, Weights) and each.is_edited()]
        self._entries = state.edits() if parts else {}

    def any(self, mode: Mode) -> bool:
        return any(each.mode == mode for each in (*self._weights, *self._entries))

    def digest(self) -> int:
        return zlib.crc32(repr(self._digests("async")).encode())

    def publish_alone(self) -> None:
        """Those of async parts. Other elements keep what the other workers have made of them."""
        for weights in self.weights("async"):
            weights.set(weights.with_elements(*weights.edited_elements()))
        for part in self._entries:
            if part.mode == "async":
                part.write_state(self._state.entry(part))

    def weights(self, mode: Mode) -> list[Weights]:
        return [each for each in self._weights if each.mode == mode]

    def publish_together(self, node: Node, name: str, parts: Sequence[Part]) -> list[Weights]:
        """Those of sync parts, from any of the members. If two conflict, all raise."""
        reports = gather(node, name, self._digests("sync"))
        new_values: dict[Weights, tuple[int, Tensor]] = {}
        new_entries: list[Part] = []
        for part in parts:
            of_value, of_state = (
                {
                    rank: each[i][part.label]
                    for rank, each in reports.items()
                    if part.label in each[i]
                }
                for i in range(2)
            )
            if len(set(of_state.values())) > 1:
                raise _conflict(list(of_state), f'the state of "{part.key.name}"')
            if min(of_state, default=None) == node.rank:
                new_entries.append(part)
            if of_value and isinstance(part, Weights):
                alike = len(set(of_value.values())) == 1
                value = part.parameter if alike else self._merge(node, name, part)
                new_values[part] = min(of_value), value

        for weights, (writer, value) in new_values.items():
            if writer == node.rank:
                weights.set(value)
        if any(entries for _, entries in reports.values()):
            wait_for_members(node, name)  # A master copy is fitted to the new value.
            self._write_together(node, name, new_entries)
        else:
            wait_for_members(node, name)
        return list(new_values)

    def _write_together(self, node: Node, name: str, parts: Sequence[Part]) -> None:
        """A state may bring new rows. If they don't fit all raise, and it stays an edit."""
        refusal = ""
        try:
            for part in parts:
                part.write_state(self._state.entry(part))
        except OutOfMemoryError as error:
            refusal = str(error)
        for each in filter(None, gather(node, name, refusal).values()):
            raise OutOfMemoryError(
                f'the optimizer "{name}" could not take its new state: {each}', errno.ENOMEM
            )

    def _digests(self, mode: Mode) -> tuple[dict[str, int], dict[str, str]]:
        """Of the values and of the state, by label."""
        return (
            {each.label: checksum(each.parameter) for each in self.weights(mode)},
            dict(sorted((p.label, each) for p, each in self._entries.items() if p.mode == mode)),
        )

    def _merge(self, node: Node, name: str, weights: Weights) -> Tensor:
        """Workers may change different elements, as nn.Embedding's max_norm does."""
        mine = weights.edited_elements() if weights in self._weights else None
        edits = {rank: each for rank, each in gather(node, name, mine).items() if each}
        places, bits = (torch.cat(column) for column in zip(*edits.values()))
        merged = weights.with_elements(places, bits)
        if not torch.equal(merged.view(-1).view(bits.dtype)[places], bits):
            raise _conflict(list(edits), f'the parameter "{weights.key.name}"')
        return merged


def _conflict(ranks: list[int], what: str) -> UsageError:
    return UsageError(
        f"the workers {ranks} changed {what} in different ways, and the servers hold it once; "
        "make the same change on all of them, or make it on one"
    )
