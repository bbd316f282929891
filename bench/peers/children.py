"""Other programs: each runs with default options and a time limit, and ends with its caller."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

TIME_LIMIT = 60
GRACE = 5
# These would change an option, or make a child take itself for part of the job that we are in.
JOB_PREFIXES = (
    *("KVLANE_", "DMLC_", "PS_", "PMI_", "PMIX_", "SLURM_", "TORCHELASTIC_", "GLOO_"),
    *("OMPI_", "I_MPI_", "MPIR_CVAR_", "MPICH_", "HYDRA_", "FI_", "UCX_", "MC_"),
)
JOB_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "TF_CONFIG")


class Unavailable(Exception):
    """This machine lacks something that a row needs."""


class Failed(Exception):
    """A program failed, or printed no result."""


def need(program: str, package: str) -> str:
    path = shutil.which(program)
    if not path:
        raise Unavailable(f"{program} is missing; install {package}")
    return path


class Child:
    def __init__(self, process: subprocess.Popen[bytes], name: str, files: Sequence[IO[bytes]]):
        self.process, self.name, self.files = process, name, files

    def printed(self) -> list[str]:
        """Its stdout and stderr so far."""
        descriptors = [file.fileno() for file in self.files]
        return [
            os.pread(fd, os.fstat(fd).st_size, 0).decode(errors="replace") for fd in descriptors
        ]

    def failure(self, what: str) -> Failed:
        output, errors = self.printed()
        last_words = " ".join((errors.strip() or output).split())[-500:]
        return Failed(f"{self.name} {what}: {last_words or 'it printed nothing'}")

    def output(self, limit: float = TIME_LIMIT) -> str:
        """Waits for it to succeed."""
        try:
            status = self.process.wait(limit)
        except subprocess.TimeoutExpired:
            raise self.failure(f"took over {limit:g} s") from None
        if status:
            raise self.failure(f"exited with {status}")
        return self.printed()[0]

    def awaited(self, pattern: str) -> re.Match[str]:
        """Waits for it to print that, and to go on running."""
        deadline = time.monotonic() + TIME_LIMIT
        while self.process.poll() is None and time.monotonic() < deadline:
            if found := re.search(pattern, "".join(self.printed())):
                return found
            time.sleep(0.02)
        raise self.failure("didn't get ready")

    def end(self) -> None:
        # A launcher needs the chance to end its own children, which may be in other groups.
        for number in signal.SIGTERM, signal.SIGKILL:
            if self.process.poll() is None:
                os.killpg(self.process.pid, number)
                with suppress(subprocess.TimeoutExpired):
                    self.process.wait(GRACE)


@contextmanager
def started(command: Sequence[object], variables: Mapping[str, str] = {}) -> Iterator[Child]:
    words = [str(word) for word in command]
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(JOB_PREFIXES) and name not in JOB_VARIABLES
    }
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        try:
            process = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                env={**inherited, "LC_ALL": "C", **variables},
                start_new_session=True,
            )
        except OSError as error:
            raise Failed(f"can't run {words[0]}: {error.strerror}") from None
        name = shlex.join([os.path.basename(words[0]), *words[1:]])
        child = Child(process, name, (output, errors))
        try:
            yield child
        finally:
            child.end()


def run(
    command: Sequence[object], variables: Mapping[str, str] = {}, limit: float = TIME_LIMIT
) -> str:
    with started(command, variables) as child:
        return child.output(limit)


def json_lines(output: str) -> list[Any]:
    try:
        objects = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    except ValueError:
        objects = []
    if not objects:
        raise Failed(f"a program printed no JSON result, but {output[-200:]!r}")
    return objects
