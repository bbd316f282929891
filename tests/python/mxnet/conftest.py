import os
import subprocess
import sys

import pytest


@pytest.fixture(scope="session")
def launch():
    """Runs Python with these arguments as a job of two workers, all of it on loopback."""

    def run(*arguments, flags=(), **variables):
        environment = {
            **os.environ,
            "DMLC_NODE_HOST": "127.0.0.1",
            "DMLC_INTERFACE": "lo",
            "OMP_NUM_THREADS": "1",
            **variables,
        }
        command = ["kvlane", "run", "-n", "2", *flags, sys.executable, *arguments]
        # Through `timeout`, since the launcher answers TERM by stopping its job and saying why.
        return subprocess.run(
            ["timeout", "600", *command],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )

    return run
