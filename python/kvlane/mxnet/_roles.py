"""Keeps `import mxnet` from starting ps-lite, which it does for any DMLC_ROLE but "worker"."""

import importlib
import os
import sys

import kvlane

# If so, under a launcher that runs the program in every role, the other roles are ps-lite's.
MXNET_CAME_FIRST = "mxnet" in sys.modules


def import_mxnet_or_serve() -> None:
    roles = (os.environ.get(name, "").strip().lower() for name in ("KVLANE_ROLE", "DMLC_ROLE"))
    if next(filter(None, roles), None) in ("server", "scheduler"):
        try:
            with kvlane.Node() as node:
                node.serve()
        except kvlane.Error as error:
            sys.exit(str(error))
        sys.exit()

    role = os.environ.pop("DMLC_ROLE", None)
    try:
        importlib.import_module("mxnet")
    finally:
        if role is not None:
            os.environ["DMLC_ROLE"] = role
