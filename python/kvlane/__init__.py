"""kvlane moves and sums tensors between training processes.

    with kvlane.Node() as node:                    # the environment describes the job
        key = node.declare("gradient", 1000)
        gradient = node.zeros(1000)                # any array works; this is the fastest
        key.pushpull(gradient)                     # now the sum over all the workers

docs/python.md is the manual.
"""

try:
    from . import _core
except ImportError as error:
    if "cannot open shared object file" not in str(error):
        raise
    raise ImportError(
        f"kvlane needs a system library that is missing ({error}). On Debian and Ubuntu, install "
        "libhwloc15 libsodium23 libjansson4"
    ) from None

from ._arrays import Array, DType, Ids, Shape
from ._changes import Changes
from ._errors import (
    CheckpointError,
    Error,
    GroupError,
    JobError,
    NoCheckpointError,
    NoObjectError,
    OutOfMemoryError,
    UsageError,
)
from ._export import ExportedTable
from ._future import Future, ObjectInfo, Received
from ._group import Group, GroupOp
from ._keys import Key, Op, Table
from ._node import LinkCounters, Node, connect
from ._objects import ObjectUsage, OpenObject
from ._updater import Updater

__all__ = [
    "Array",
    "Changes",
    "CheckpointError",
    "DType",
    "Error",
    "ExportedTable",
    "Future",
    "Group",
    "GroupError",
    "GroupOp",
    "Ids",
    "JobError",
    "Key",
    "LinkCounters",
    "NoCheckpointError",
    "NoObjectError",
    "Node",
    "ObjectInfo",
    "ObjectUsage",
    "Op",
    "OpenObject",
    "OutOfMemoryError",
    "Received",
    "Shape",
    "Table",
    "Updater",
    "UsageError",
    "connect",
]

__version__: str = _core.version()
