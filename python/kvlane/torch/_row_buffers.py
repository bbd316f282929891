"""Memory for a lookup's rows and their gradient, which servers on this host reach in place."""

from __future__ import annotations

import weakref
from collections import deque

import numpy as np

from .. import Array, Error, Table
from .._arrays import numpy_dtype

# Outside of this range, ordinary memory is as quick, or kvlane's would be too much to keep.
_LEAST_BYTES, _MOST_BYTES = 32 << 10, 256 << 20
_MOST_KEPT = 4


class RowBuffers:
    """They are reused, as a new one would cost as much in page faults as the pull itself."""

    def __init__(self) -> None:
        self._free: deque[Array] = deque(maxlen=_MOST_KEPT)

    def take(self, table: Table, count: int) -> Array:
        """For so many rows. The memory comes back when nothing refers to the array any more."""
        (width,), dtype = table.shape, numpy_dtype(table.dtype)
        size = count * width * dtype.itemsize
        if not _LEAST_BYTES <= size <= _MOST_BYTES:
            return np.empty((count, width), dtype)
        try:
            memory = self._reuse_or_allocate(table, size)
        except Error:  # A gradient may be read when the job is over.
            return np.empty((count, width), dtype)
        rows = np.frombuffer(memory.data, dtype, count * width)
        weakref.finalize(rows, self._free.append, memory)
        return rows.reshape(count, width)

    def _reuse_or_allocate(self, table: Table, size: int) -> Array:
        try:
            while len(memory := self._free.pop()) < size:
                pass
        except IndexError:  # The next batch may have a few more distinct ids.
            memory = table.node.zeros(size + size // 8, "uint8")
        return memory
