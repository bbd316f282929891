"""Open MPI's all-reduce on two ranks, with the settings that a short trial finds best."""

from __future__ import annotations

import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from children import Failed, Unavailable, json_lines, need, run
from comparison import Figures, Setup, Work, in_turns
from ours import Pushpull

BLOCKING = "MPI_Allreduce", "MPI_Allreduce in place"
OVERLAPPED = "MPI_Iallreduce", "MPI_Iallreduce in place"
TRIAL_SECONDS = 0.03
# A setting must win by this much, or noise would choose.
MARGIN = 0.97

# Each is `name=value ...`, of MCA parameters; bind-to is mpirun's own flag.
COMMON = "pml=ob1 oob_tcp_if_include=lo bind-to=none"
LINKS = {"shm": "btl=vader,self", "tcp": "btl=tcp,self btl_tcp_if_include=lo"}
LINK_CHOICES = {
    "shm": [
        "btl_vader_single_copy_mechanism=none",  # the default is cma, where that is allowed
        "btl_vader_eager_limit=32768",
        "pml=ucx pml_ucx_tls=any pml_ucx_devices=any",
    ],
    "tcp": ["btl_tcp_eager_limit=4194304 btl_tcp_max_send_size=4194304"],
}
# Recursive doubling, ring, segmented ring and Rabenseifner. MPI_Iallreduce has no segmented ring,
# and tries its binomial tree in that turn.
ALGORITHMS = [
    f"coll_tuned_use_dynamic_rules=1 coll_tuned_allreduce_algorithm={blocking} "
    f"coll_libnbc_iallreduce_algorithm={overlapped}"
    for blocking, overlapped in ((3, 4), (4, 1), (5, 2), (6, 3))
]


def parse(settings: str) -> dict[str, str]:
    return {name: value for name, _, value in (word.partition("=") for word in settings.split())}


def find(program: str, package: str) -> str:
    """Debian gives the plain name to one of the MPIs that are installed."""
    return shutil.which(f"{program}.openmpi") or need(program, package)


class Allreduce:
    def __init__(self, setup: Setup, link: str, work: Work) -> None:
        self.setup, self.link, self.work = setup, link, work
        self.mpirun = find("mpirun", "openmpi-bin and libopenmpi-dev")
        self.program = setup.scratch / "allreduce"
        if not self.program.exists():
            self.build()
        self.settings = self.defaults = parse(f"{COMMON} {LINKS[link]}")
        self.styles: Sequence[str] = BLOCKING

    def build(self) -> None:
        version = re.search(r"\((?:Open MPI|OpenRTE)\) (\S+)", run([self.mpirun, "--version"]))
        if not version:
            raise Unavailable(f"{self.mpirun} isn't Open MPI's; install openmpi-bin")
        source = Path(__file__).with_name("allreduce.c")
        run([find("mpicc", "libopenmpi-dev"), "-O3", source, "-o", self.program])
        self.setup.versions["Open MPI"] = version[1]

    def times(
        self, settings: dict[str, str], styles: Sequence[str], seconds: float
    ) -> dict[str, float]:
        """The median round of each style, in microseconds."""
        command: list[object] = [self.mpirun, "--allow-run-as-root", "-H", "localhost:2", "-n", 2]
        for name, value in settings.items():
            command += ["--bind-to", value] if name == "bind-to" else ["--mca", name, value]
        command += [self.program, self.work.size, self.work.keys, seconds, *styles]
        lines = json_lines(run(command, {"UCX_TLS": "sm,self"}))
        return {line["style"]: line["median_us"] for line in lines}

    def best_time(self, settings: dict[str, str], seconds: float) -> float:
        return min(self.times(settings, self.styles, seconds).values())

    def tune(self) -> None:
        """Tries one change at a time, and keeps those that help."""
        times = self.times(self.settings, BLOCKING + OVERLAPPED, TRIAL_SECONDS)
        self.styles = [min(kind, key=times.__getitem__) for kind in (BLOCKING, OVERLAPPED)]
        changes = ["bind-to=core", *ALGORITHMS, *LINK_CHOICES[self.link]]
        for change in () if self.setup.quick else changes:
            settings = {**self.settings, **parse(change)}
            # The best so far is timed afresh, since a machine's speed drifts by more than a gain.
            to_beat = MARGIN * self.best_time(self.settings, TRIAL_SECONDS)
            # Not every build of Open MPI has every choice.
            with suppress(Failed):
                if self.best_time(settings, TRIAL_SECONDS) < to_beat:
                    self.settings = settings

    def microseconds(self) -> float:
        """The least of the finalists, so that a trial which noise misled can't flatter kvlane."""
        seconds = self.setup.seconds / len(self.styles)
        plain = [] if self.settings == self.defaults else [self.defaults]
        return min(self.best_time(settings, seconds) for settings in (*plain, self.settings))

    def __str__(self) -> str:
        return f"{' or '.join(self.styles)}; " + " ".join(map("=".join, self.settings.items()))


def beside_allreduce(link: str, work: Work, servers: int, setup: Setup) -> Figures:
    peer = Allreduce(setup, link, work)
    peer.tune()
    ours = Pushpull(setup, link, work, "-s", servers)
    return in_turns(setup.passes, ours.microseconds, peer.microseconds, str(peer))
