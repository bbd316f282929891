"""Runs an unchanged MXNet program on kvlane: python -m kvlane.mxnet SCRIPT [ARGUMENT...]"""

import os
import runpy
import sys

del sys.argv[0]
if not sys.argv or not os.path.isfile(sys.argv[0]):
    if sys.argv and not sys.argv[0].startswith("-"):
        print(f"{sys.argv[0]}: no such file", file=sys.stderr)
    print("usage: python -m kvlane.mxnet SCRIPT [ARGUMENT...]", file=sys.stderr)
    sys.exit(2)
sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
