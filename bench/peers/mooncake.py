"""Mooncake's transfer engine, by its own benchmark, with the settings that suit each row best.

Its target lets anyone who connects read and write its buffer, and listens on every address. So it
runs only in a network namespace of its own or in a Soft-RoCE guest.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import rdma
from children import Child, Failed, Unavailable, started
from comparison import KIB, MIB, Figures, Setup, Work, in_turns
from loopback import ADDRESS, private_network
from ours import Pushpull

PACKAGE = "mooncake_transfer_engine_non_cuda"
PROGRAM = "transfer_engine_bench"
LARGE = 64 * KIB
SECONDS = 1  # the least that it takes

# Names in capitals are variables of its environment, and the others are flags.
Settings = Mapping[str, object]


@dataclass(frozen=True)
class Search:
    start: Settings
    choices: Mapping[str, Sequence[object]]


# By link, and by whether the transfers are large. Each starts from the best of a wider sweep, which
# docs/performance.md describes, and tries the settings that came closest.
SEARCHES = {
    ("tcp", True): Search(
        {"operation": "read", "threads": 1, "batch_size": 8, "MC_TCP_SLICE_SIZE": 256 * KIB},
        {
            "MC_TCP_PROTO": [1],
            "MC_TCP_LANES_PER_PEER": [1, 2],
            "MC_TCP_SLICE_SIZE": [64 * KIB, MIB],
            "operation": ["write"],
            "batch_size": [1, 4, 32],
            "threads": [2],
        },
    ),
    ("tcp", False): Search(
        {"operation": "read", "threads": 1, "batch_size": 128},
        {
            "MC_TCP_PROTO": [1],
            "MC_TCP_LANES_PER_PEER": [2, 8, 16],
            "operation": ["write"],
            "batch_size": [32, 512],
            "threads": [2],
        },
    ),
    ("rdma", True): Search(
        {"operation": "write", "threads": 1, "batch_size": 8, "MC_WORKERS_PER_CTX": 1},
        {"operation": ["read"], "MC_SLICE_SIZE": [256 * KIB], "threads": [2]},
    ),
    ("rdma", False): Search(
        {"operation": "write", "threads": 1, "batch_size": 128, "MC_WORKERS_PER_CTX": 1},
        {"operation": ["read"], "batch_size": [512]},
    ),
}


@dataclass(frozen=True)
class Engine:
    command: Sequence[object]
    address: str
    size: int

    def bytes_per_second(self, settings: Settings) -> float:
        variables = {name: str(value) for name, value in settings.items() if name.isupper()}
        variables["MC_TCP_BIND_ADDRESS"] = self.address
        flags = [f"-{name}={value}" for name, value in settings.items() if name.islower()]
        # It enlarges the buffer to what the threads' batches need. By default, the metadata server
        # and the segment are hosts on its authors' network.
        flags += [f"-block_size={self.size}", f"-buffer_size={MIB}"]
        flags += ["-metadata_server=P2PHANDSHAKE", f"-local_server_name={self.address}"]
        command = [*self.command, *flags]

        # An idle target would take CPU time from kvlane's turn, so each run has its own.
        with started(
            [*command, "-mode=target", f"-segment_id={self.address}"], variables
        ) as target:
            port = target.awaited(r"listening on \S+:(\d+)[\s\S]*DRAM is used")[1]
            wait_until_idle(target)
            command += ["-mode=initiator", f"-segment_id={self.address}:{port}"]
            with started([*command, f"-duration={SECONDS}", "-report_unit=KB"], variables) as run:
                run.output()
                result = re.search(r"throughput ([\d.]+) KB/s", run.printed()[1])
                if not result:
                    raise run.failure("gave no result")
            target.process.kill()  # or it would take a second to end
        return 1000 * float(result[1])


def wait_until_idle(target: Child) -> None:
    """It says nothing once it has registered its buffer, but then its main thread sleeps."""
    status = Path(f"/proc/{target.process.pid}/status")
    while target.process.poll() is None and "\nState:\tS" not in status.read_text():
        time.sleep(0.02)


def best_settings(engine: Engine, search: Search) -> Settings:
    """Tries one change at a time, and keeps those that help."""
    best, most = search.start, engine.bytes_per_second(search.start)
    for name, values in search.choices.items():
        for settings in [{**best, name: value} for value in values]:
            with suppress(Failed):  # some settings overrun its queues
                if (rate := engine.bytes_per_second(settings)) > most:
                    best, most = settings, rate
    return best


def find_package(setup: Setup) -> Path:
    """The folder of its programs. Its own commands are only Python scripts that start those."""
    for packages in setup.environment("mooncake").glob("lib/python*/site-packages"):
        for info in packages.glob(f"{PACKAGE}-*.dist-info"):
            setup.versions["Mooncake"] = info.stem.removeprefix(f"{PACKAGE}-")
            return packages / "mooncake"
    raise Unavailable("Mooncake is missing; run tests/python/environment mooncake")


def guest_device(setup: Setup) -> rdma.Device:
    if "SOFT_ROCE_GUEST" not in os.environ:
        raise Unavailable(
            "Mooncake opens its memory to the host's networks, so it runs only in a guest; "
            "use soft-roce/run --always-guest"
        )
    return rdma.find_device(setup)


def described(settings: Settings) -> str:
    return " ".join(f"{name}={value}" for name, value in settings.items())


def compare(engine: Engine, search: Search, ours: Pushpull, setup: Setup) -> Figures:
    settings = search.start if setup.quick else best_settings(engine, search)
    ours.seconds = SECONDS
    theirs = partial(engine.bytes_per_second, settings)
    return in_turns(setup.passes, ours.bytes_per_second, theirs, described(settings))


def over_tcp(work: Work, setup: Setup) -> Figures:
    """kvlane runs in the namespace too, so that both have the same TCP settings."""
    program = find_package(setup) / PROGRAM
    with private_network("Mooncake") as enter:
        engine = Engine([*enter, program, "-protocol=tcp"], ADDRESS, work.size)
        ours = Pushpull(replace(setup, wrapper=enter), "tcp", work)
        return compare(engine, SEARCHES["tcp", work.size >= LARGE], ours, setup)


def over_rdma(work: Work, setup: Setup) -> Figures:
    program, device = find_package(setup) / PROGRAM, guest_device(setup)
    command = [program, "-protocol=rdma", f"-device_name={device.name}"]
    engine = Engine(command, device.address, work.size)
    figures = compare(
        engine, SEARCHES["rdma", work.size >= LARGE], rdma.pushpull(device, work, setup), setup
    )
    figures.emulated = device.emulated
    return figures
