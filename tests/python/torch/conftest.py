"""Starts the jobs of this folder's tests."""

import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
sys.path += [str(HERE), str(ROOT / "examples")]

for name in list(os.environ):
    if name.startswith(("KVLANE_", "DMLC_")):
        del os.environ[name]
os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would ignore it.

# Seconds. Only a hang takes this long.
HANG_LIMIT = 600


class Process(subprocess.Popen):
    def __init__(self, *command, folder, **variables):
        super().__init__(
            list(map(str, command)),
            cwd=folder,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def finish(self):
        try:
            self.out, self.err = self.communicate(timeout=HANG_LIMIT)
        except subprocess.TimeoutExpired:
            self.terminate()
            _, warnings = self.communicate()  # They say whom it waited for.
            pytest.fail(f"it hung for {HANG_LIMIT} s:\n{warnings}")
        except BaseException:
            self.terminate()  # which a launcher passes on
            raise
        return self

    def output(self):
        """Of a process that must succeed."""
        assert self.finish().returncode == 0, self.err
        return self.out


@pytest.fixture(scope="session")
def start():
    return Process


@pytest.fixture(scope="session")
def torchrun():
    """Its rendezvous is on loopback, at a port that the kernel picks."""
    return (
        "torchrun",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    )


@pytest.fixture
def here(monkeypatch, capsys, tmp_path):
    """Runs a script in this process, and gives its output."""
    monkeypatch.chdir(tmp_path)

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [str(each) for each in (script, *arguments)])
        runpy.run_path(str(script), run_name="__main__")
        return capsys.readouterr().out

    return run
