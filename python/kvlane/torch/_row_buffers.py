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


class _Loan(weakref.ref):  # type: ignore[type-arg]
    """Of memory to an array. Its callback is in C, as Python would lose a Ctrl-C in one."""

    memory: Array


class _Lent(np.ndarray):  # type: ignore[type-arg, unused-ignore]
    """The base of such an array, which keeps the loan until the array has gone."""

    loan: _Loan


class RowBuffers:
    """They are reused, as a new one would cost as much in page faults as the pull itself."""

    def __init__(self) -> None:
        self._free: deque[_Loan] = deque(maxlen=_MOST_KEPT)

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
        lent = memory.view(_Lent)
        rows = np.frombuffer(lent.data, dtype, count * width)
        lent.loan = _Loan(rows, self._free.append)
        lent.loan.memory = memory
        return rows.reshape(count, width)

    def _reuse_or_allocate(self, table: Table, size: int) -> Array:
        try:
            while len(memory := self._free.pop().memory) < size:
                pass
        except IndexError:  # The next batch may have a few more distinct ids.
            memory = table.node.zeros(size + size // 8, "uint8")
        return memory
