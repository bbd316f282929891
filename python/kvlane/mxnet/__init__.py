"""MXNet's distributed stores, on kvlane.

    import kvlane.mxnet  # before mxnet
    import mxnet as mx

    trainer = mx.gluon.Trainer(net.collect_params(), "sgd", kvstore="dist_sync")

From this import on, "dist_sync", "dist_async" and their aliases name kvlane's store. In a process
that was started as a server or the scheduler, the import serves the job and exits, as MXNet's does.
docs/porting.md is the manual.
"""

from ._roles import import_mxnet_or_serve

import_mxnet_or_serve()

from ._hooks import install  # noqa: E402
from ._store import KVStore  # noqa: E402

install()

__all__ = ["KVStore"]
