"""The all-reduce of three MPIs, each with the settings that a short trial finds best."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from children import Failed, Unavailable, json_lines, need, run
from comparison import KIB, Figures, Setup, Work
from ours import Collective
from race import STYLES, Contender, race

SOURCE = Path(__file__).with_name("allreduce.c")
LOOPBACK = "127.0.0.1"
LOOPBACK_BYTES = Path("/sys/class/net/lo/statistics/tx_bytes")
# A setting must win by this much, or noise would choose.
MARGIN = 0.95
# Below this, no choice of algorithm or of protocol changes how a call travels.
SMALL = KIB
LARGE = 128 * KIB
# Or the scratch buffer of each large call is mapped and faulted in anew.
KEEP_HEAP = "MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=4294967296"


def parse(settings: str) -> dict[str, str]:
    """Settings are written as a shell would take them: `NAME=value ...`, of variables."""
    return {name: value for name, _, value in (word.partition("=") for word in settings.split())}


class Mpi:
    name: str
    # The settings that keep it to each link and to loopback, and those for more ranks than CPUs.
    shm: str
    tcp: str
    yielding: str

    def __init__(self, setup: Setup) -> None:
        self.program = setup.scratch / f"allreduce-{type(self).__name__}"
        self.variables: dict[str, str] = {}  # which only say where it is installed
        self.locate(setup)
        if not self.program.exists():
            setup.versions[self.name] = self.build()

    def locate(self, setup: Setup) -> None:
        raise NotImplementedError

    def build(self) -> str:
        """Builds the program, and gives the MPI's version."""
        raise NotImplementedError

    def launcher(self, ranks: int) -> list[object]:
        raise NotImplementedError

    def choices(self, link: str, work: Work) -> Iterator[str]:
        """The changes of settings that are worth a trial."""
        raise NotImplementedError


class OpenMpi(Mpi):
    name = "Open MPI"
    common = "OMPI_MCA_pml=ob1 OMPI_MCA_oob_tcp_if_include=lo"
    shm = f"{common} OMPI_MCA_btl=vader,self"
    tcp = f"{common} OMPI_MCA_btl=tcp,self OMPI_MCA_btl_tcp_if_include=lo"
    yielding = "OMPI_MCA_mpi_yield_when_idle=1 OMPI_MCA_hwloc_base_binding_policy=none"

    def locate(self, setup: Setup) -> None:
        # Debian gives the plain names to one of the MPIs that are installed.
        self.mpirun, self.mpicc = (
            shutil.which(f"{name}.openmpi") or need(name, "openmpi-bin and libopenmpi-dev")
            for name in ("mpirun", "mpicc")
        )

    def build(self) -> str:
        version = re.search(r"\((?:Open MPI|OpenRTE)\) (\S+)", run([self.mpirun, "--version"]))
        if not version:
            raise Unavailable(f"{self.mpirun} isn't Open MPI's; install openmpi-bin")
        run([self.mpicc, "-O3", SOURCE, "-o", self.program])
        return version[1]

    def launcher(self, ranks: int) -> list[object]:
        return [self.mpirun, "--allow-run-as-root", "-H", f"localhost:{ranks}", "-n", ranks]

    def choices(self, link: str, work: Work) -> Iterator[str]:
        if link == "shm":
            yield "OMPI_MCA_pml=ucx OMPI_MCA_pml_ucx_tls=any OMPI_MCA_pml_ucx_devices=any"
        if work.size < SMALL:
            return
        # Recursive doubling or a segmented ring, and Rabenseifner. MPI_Iallreduce has its own
        # numbers, and a plain ring.
        for blocking, others in (5, 1) if work.size >= LARGE else (3, 4), (6, 3):
            yield (
                "OMPI_MCA_coll_tuned_use_dynamic_rules=1 "
                f"OMPI_MCA_coll_tuned_allreduce_algorithm={blocking} "
                f"OMPI_MCA_coll_libnbc_iallreduce_algorithm={others}"
            )
        if link == "shm" and work.size < LARGE:
            yield "OMPI_MCA_btl_vader_eager_limit=32768"
        elif link == "shm":
            yield "OMPI_MCA_btl_vader_single_copy_mechanism=none"
        elif work.size >= LARGE:
            yield "OMPI_MCA_btl_tcp_eager_limit=4194304 OMPI_MCA_btl_tcp_max_send_size=4194304"


class FromPypi(Mpi):
    """MPICH and Intel MPI, which have one ABI and one launcher."""

    environment: str

    def locate(self, setup: Setup) -> None:
        self.prefix = setup.environment(self.environment).resolve()
        self.mpiexec = self.prefix / "bin" / "mpiexec"
        if not self.mpiexec.exists():
            raise Unavailable(
                f"{self.name} is missing; `tests/python/environment {self.environment}` installs "
                f"it, or --{self.environment} names its prefix"
            )

    def build(self) -> str:
        headers, libraries = self.prefix / "include", self.prefix / "lib"
        flags = f"-I{headers}", f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-l:libmpi.so.12"
        run([need("cc", "gcc"), "-O3", SOURCE, "-o", self.program, *flags])
        output = run([self.mpiexec, "--version"], self.variables)
        version = re.search(r"Version:? +([\d.]+)", output)
        return version[1] if version else "unknown"

    def launcher(self, ranks: int) -> list[object]:
        """By default it would use the host's name and address, and any batch system around it."""
        hosts = "-localhost", LOOPBACK, "-hosts", LOOPBACK, "-iface", "lo"
        return [self.mpiexec, "-launcher", "fork", *hosts, "-n", ranks]


class IntelMpi(FromPypi):
    name, environment = "Intel MPI", "intel-mpi"
    shm = "I_MPI_FABRICS=shm"
    # Without the last, a blocking collective within a host still goes by shared memory.
    tcp = "I_MPI_FABRICS=ofi FI_PROVIDER=tcp FI_TCP_IFACE=lo I_MPI_COLL_INTRANODE=pt2pt"
    yielding = "I_MPI_THREAD_YIELD=2 I_MPI_SPIN_COUNT=1"

    def locate(self, setup: Setup) -> None:
        super().locate(setup)
        libraries = str(self.prefix / "lib")
        self.variables = {
            "I_MPI_ROOT": str(self.prefix),
            "FI_PROVIDER_PATH": libraries,
            "LD_LIBRARY_PATH": libraries,
        }

    def choices(self, link: str, work: Work) -> Iterator[str]:
        if is_crowded(work):
            yield "I_MPI_WAIT_MODE=1"
        if work.size >= LARGE:
            # Rabenseifner, a ring, and a tree in shared memory.
            for number in (2, 8, 12) if link == "shm" else (2, 8):
                yield f"I_MPI_ADJUST_ALLREDUCE={number}"
        elif work.size >= SMALL:
            yield f"I_MPI_ADJUST_ALLREDUCE={12 if link == 'shm' else 1}"  # 1: recursive doubling


class Mpich(FromPypi):
    name, environment = "MPICH", "mpich"
    shm = "MPIR_CVAR_CH4_NETMOD=ucx"
    tcp = "MPIR_CVAR_NOLOCAL=1 MPIR_CVAR_CH4_NETMOD=ofi FI_PROVIDER=tcp FI_TCP_IFACE=lo"
    # Its other settings for yielding have no effect on a program with one thread. Its collectives
    # in shared memory spin whatever is set, and then take seconds for a few megabytes.
    yielding = (
        "MPIR_CVAR_CH4_PROGRESS_THROTTLE=1 MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT=1 "
        "MPIR_CVAR_DEVICE_COLLECTIVES=none"
    )

    def choices(self, link: str, work: Work) -> Iterator[str]:
        if not is_crowded(work):
            yield "HYDRA_BINDING=core"
        if work.size < SMALL:
            return
        if link == "shm":
            yield "MPIR_CVAR_CH4_CMA_ENABLE=0"
        algorithm = "ring" if work.size >= LARGE else "recursive_doubling"
        yield f"MPIR_CVAR_DEVICE_COLLECTIVES=none MPIR_CVAR_ALLREDUCE_INTRA_ALGORITHM={algorithm}"


def is_crowded(work: Work) -> bool:
    return work.workers > len(os.sched_getaffinity(0))


class Allreduce:
    def __init__(self, mpi: Mpi, link: str, work: Work, setup: Setup) -> None:
        self.mpi, self.link, self.work, self.setup = mpi, link, work, setup
        self.defaults = parse(mpi.shm if link == "shm" else mpi.tcp)
        if is_crowded(work):
            self.defaults.update(parse(mpi.yielding))

    def run(self, settings: dict[str, str], styles: Sequence[str], seconds: float) -> list[Any]:
        """Gives a result for each style, the fastest first."""
        work, before = self.work, int(LOOPBACK_BYTES.read_text())
        command = [*self.mpi.launcher(work.workers), self.mpi.program, work.size, work.keys]
        # UCX would open every interface that it finds.
        variables = {"UCX_TLS": "sm,self", **self.mpi.variables, **settings}
        results = json_lines(run([*command, seconds, *styles], variables))
        least = sum(each["rounds"] for each in results) * work.keys * work.size
        if self.link == "tcp" and int(LOOPBACK_BYTES.read_text()) - before < least:
            raise Failed(f"{self.mpi.name} didn't send its data by TCP")
        return sorted(results, key=lambda each: each["median_us"])

    def trial(self, settings: dict[str, str], styles: Sequence[str]) -> list[Any]:
        return self.run(settings, styles, self.setup.trial_seconds)

    def contender(self, settings: dict[str, str], style: str) -> Contender:
        text = " ".join(map("=".join, settings.items()))
        return Contender(
            self.mpi.name,
            f"{style}: {text}",
            lambda: self.run(settings, [style], self.setup.seconds)[0],
        )

    def contenders(self) -> list[Contender]:
        """Tries one change at a time. The defaults contend too, in case noise misled the trial."""
        settings, choices = self.defaults, list(self.mpi.choices(self.link, self.work))
        if self.work.size >= LARGE:
            settings = {**settings, **parse(KEEP_HEAP)}
        results = self.trial(settings, STYLES)
        best, found = results[0], [self.contender(settings, results[0]["style"])]
        # Another algorithm may suit another style, and blocking calls have algorithms of their own.
        ranked = [each["style"] for each in results]
        styles = ranked[:2]
        if not any(style.startswith("blocking") for style in styles):
            styles[1] = next(style for style in ranked if style.startswith("blocking"))
        for choice in () if self.setup.quick else choices:
            changed = {**settings, **parse(choice)}
            # Not every build has every choice.
            with suppress(Failed):
                result = self.trial(changed, styles)[0]
                if result["median_us"] < MARGIN * best["median_us"]:
                    best, settings = result, changed
                    found[1:] = [self.contender(settings, best["style"])]
        return found


def beside_allreduce(link: str, work: Work, setup: Setup) -> Figures:
    peers, absent = [], {}
    for kind in OpenMpi, IntelMpi, Mpich:
        try:
            peers.append(Allreduce(kind(setup), link, work, setup))
        except Unavailable as cause:
            absent[kind.name] = str(cause)
    if not peers:
        raise Unavailable(". ".join(absent.values()))
    ours = Collective(setup, link, work).contenders()
    figures = race(setup.passes, ours, [each for peer in peers for each in peer.contenders()])
    if absent:
        figures.peer_settings += f". Not installed: {', '.join(absent)}"
    return figures
