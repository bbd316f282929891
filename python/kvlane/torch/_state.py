"""`optimizer.state`: fetched from the servers when a program looks, and watched for edits."""

from __future__ import annotations

import sys
import threading
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ._common import checksum
from ._parts import STATE_NAMES, Entry, Part


class State:
    def __init__(self) -> None:
        self._entries: dict[Any, Entry] = defaultdict(dict)
        #: The digest of each entry that is here, as it was fetched; None if it was loaded.
        self._fetched: dict[Part, str | None] = {}
        self._probe = object()
        #: A step holds it too, so another thread reads the state between two steps.
        self.lock = threading.RLock()

    def get(self, parts: Iterable[Part]) -> dict[Any, Entry]:
        with self.lock:
            for part in parts:
                if part not in self._fetched:
                    self._fetch(part)
        return self._entries

    def replace(self, parts: Iterable[Part], entries: dict[Any, Entry]) -> None:
        self._entries = entries
        self._fetched = dict.fromkeys(parts)

    def keep(self, part: Part) -> None:
        """Has a part's state written to the servers again, as if it had been edited."""
        self.get([part])
        self._fetched[part] = None

    def forget(self, part: Part) -> None:
        self._fetched.pop(part, None)
        self._entries.pop(part.parameter, None)

    def entry(self, part: Part) -> Entry:
        return self._entries.get(part.parameter) or {}

    def edits(self) -> dict[Part, str]:
        """The parts whose entries the program has changed, with digests of those."""
        edits = {}
        with self.lock:
            for part, fetched in self._fetched.items():
                part.check_state(self.entry(part))
                if (digest := _digest(self.entry(part))) != fetched:
                    edits[part] = digest
        return edits

    def expire(self, but: Iterable[Part] = ()) -> None:
        """After the servers' state has changed. What the program still holds is kept current."""
        with self.lock:
            for part in self._fetched.keys() - set(but):
                if self._is_held(part):
                    self._fetch(part)
                else:
                    del self._fetched[part]
                    self._update(part, {})

    def _fetch(self, part: Part) -> None:
        self._update(part, part.read_state())
        self._fetched[part] = _digest(self.entry(part))

    def _update(self, part: Part, fresh: Entry) -> None:
        entry = self._entries.get(part.parameter, {})
        for name in STATE_NAMES:
            old, new = entry.get(name), fresh.get(name)
            if new is None:
                entry.pop(name, None)
            elif old is not None and _is_like(old, new):
                old.detach().copy_(new)
            else:
                entry[name] = new
        if entry:
            self._entries[part.parameter] = entry
        elif part not in self._fetched:
            self._entries.pop(part.parameter, None)

    def _is_held(self, part: Part) -> bool:
        """Whether anything but this object refers to the state, the entry or one of its tensors."""
        things: list[Any] = [self._probe, self._entries]
        if part.parameter in self._entries:
            things.append(self._entries[part.parameter])
            things += filter(torch.is_tensor, map(self.entry(part).get, STATE_NAMES))
        alone, *counts = map(sys.getrefcount, things)
        return max(counts) > alone or any(map(_has_views, things[3:]))


def _has_views(tensor: Tensor) -> bool:
    """Such as a slice, its `.data` or a NumPy array."""

    def users(each: Tensor) -> int:
        return int(torch._C._storage_Use_Count(each.untyped_storage()._cdata))

    return tensor.layout == torch.strided and users(tensor) > users(torch.empty(1, device="cpu"))


def _is_like(old: Any, new: Tensor) -> bool:
    facts = "shape", "dtype", "layout"
    return all(getattr(old, fact, None) == getattr(new, fact) for fact in facts)


def _digest(entry: Entry) -> str:
    values = ((name, entry.get(name)) for name in STATE_NAMES)
    return repr(
        [
            (name, float(value) if name == "step" else checksum(value.to_dense().cpu()))
            for name, value in values
            if value is not None
        ]
    )
