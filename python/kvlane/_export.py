"""Looking rows up in a file that `kvlane export` wrote."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, TypeVar, overload

import numpy as np

from . import _core
from ._arrays import Ids, as_ids, numpy_dtype
from ._errors import CheckpointError, UsageError, checkpoint_errors

if TYPE_CHECKING:
    from numpy.typing import NDArray

_Out = TypeVar("_Out")


class ExportedTable:
    """One table of an exported file, which needs no job. `name` is optional if there is just one.

    Opening reads the ids, and `pull` reads only the rows that it is asked for. Any thread may make
    any call, and so may a forked child. A missing or damaged file is a CheckpointError.
    """

    def __init__(self, path: str | os.PathLike[str], name: str | None = None) -> None:
        with checkpoint_errors(CheckpointError):
            self._open: _core.Export | None = _core.Export(os.fsencode(path), name)
        name, shape, dtype, _ = self._handle.describe()
        self.name: str = name
        #: Of one row.
        self.shape: tuple[int, ...] = shape
        self.dtype: str = dtype

    def __repr__(self) -> str:
        return f"<kvlane.ExportedTable {self.name!r} {self.shape} {self.dtype}>"

    def __enter__(self) -> ExportedTable:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def step(self) -> int:
        """The table's step, as of the last changes that were applied."""
        return self._handle.describe()[3]

    @overload
    def pull(self, ids: Ids, dst: None = None) -> NDArray[Any]: ...
    @overload
    def pull(self, ids: Ids, dst: _Out) -> _Out: ...
    def pull(self, ids: Ids, dst: Any = None) -> Any:
        """Gives what `Table.pull` gave, so a row that isn't in the file has its initial value."""
        listed = as_ids(ids)
        if dst is None:
            dst = np.empty(listed.shape + self.shape, numpy_dtype(self.dtype))
        self._pull(listed, dst)
        return dst

    def contains(self, ids: Ids) -> NDArray[np.bool_]:
        """For each id, whether its row is in the file."""
        listed = as_ids(ids)
        stored = self._pull(listed, np.empty(listed.shape + self.shape, numpy_dtype(self.dtype)))
        return np.frombuffer(stored, np.uint8).astype(bool).reshape(listed.shape)

    def apply(self, path: str | os.PathLike[str]) -> None:
        """Lays an export of changes over the table. One that leaves a gap in steps is refused.

        A `pull` in another thread sees all of the changes or none.
        """
        with checkpoint_errors(CheckpointError):
            self._handle.apply(os.fsencode(path))

    def close(self) -> None:
        """Closes the files, once the calls of other threads have ended."""
        self._open = None

    @property
    def _handle(self) -> _core.Export:
        if (handle := self._open) is None:
            raise UsageError(f'the exported table "{self.name}" was closed')
        return handle

    def _pull(self, ids: NDArray[Any], dst: Any) -> bytes:
        with checkpoint_errors(CheckpointError):
            return self._handle.pull(ids, dst, self.name)
