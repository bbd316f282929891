"""The limits of this machine's RDMA device, from perftest."""

from __future__ import annotations

import re
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from children import Failed, Unavailable, json_lines, need, run, started
from comparison import MIB, Figures, Setup, Work, in_turns
from loopback import free_port
from ours import Collective, Pushpull

DEVICES = Path("/sys/class/infiniband")
CONNECT_ATTEMPTS = 10
# The columns of perftest's results, counted from 0.
AVERAGE_BANDWIDTH, TYPICAL_LATENCY = 3, 4
COUNTED_ROUNDS = 3000
PROGRAM_ROUNDS = 10000


@dataclass(frozen=True)
class Device:
    name: str
    address: str

    @property
    def emulated(self) -> bool:
        """Only a Soft-RoCE device has a parent: the network interface that it runs on."""
        return (DEVICES / self.name / "parent").exists()


def interfaces_of(device: Path) -> list[str]:
    """RoCE names them in its GID table, and IPoIB's share the device's PCI function."""
    names = []
    for path in (*device.glob("ports/*/gid_attrs/ndevs/0"), device / "parent"):
        with suppress(OSError):
            names.append(path.read_text().strip())
    return names + [path.name for path in device.glob("device/net/*")]


def has_device() -> bool:
    return any("ACTIVE" in state.read_text() for state in DEVICES.glob("*/ports/*/state"))


def find_device(setup: Setup) -> Device:
    """The address is always the device's own, so that traffic never leaves this machine."""
    for device in sorted(DEVICES.glob("*")):
        for interface in interfaces_of(device) if setup.device in (None, device.name) else ():
            shown = run(
                [need("ip", "iproute2"), "-o", "-4", "address", "show", "dev", interface, "up"]
            )
            if address := re.search(r"inet ([\d.]+)", shown):
                return Device(device.name, address[1])
    named = f" named {setup.device}" if setup.device else ""
    raise Unavailable(f"no RDMA device{named} has an IPv4 address; soft-roce/run gives one")


def perftest(
    device: Device, program: str, size: int, iterations: int, column: int, *flags: str
) -> float:
    # Through rdma_cm, which kvlane asks for its path too, so that both get the same GID and MTU.
    command = [
        need(program, "perftest"),
        "--rdma_cm",
        "--CPU-freq",
        "--ib-dev",
        device.name,
        *flags,
    ]
    command += ["--port", str(free_port()), "--size", str(size), "--iters", str(iterations)]
    with started(command) as server:
        # The server gives no sign that it listens.
        for attempt in range(1, CONNECT_ATTEMPTS + 1):
            time.sleep(0.2 * attempt)
            try:
                output = run([*command, device.address])
                break
            except Failed:
                if attempt == CONNECT_ATTEMPTS or server.process.poll() is not None:
                    raise
    for words in map(str.split, output.splitlines()):
        if len(words) > column and words[0] == str(size):
            return float(words[column])
    raise Failed(f"{program} gave no result, but {output[-200:]!r}")


def pushpull(device: Device, work: Work, setup: Setup) -> Pushpull:
    return Pushpull(setup, "rdma", work, "--device", device.name)


def note_version(setup: Setup) -> None:
    # It exits with 1 after printing this.
    with started([need("ib_write_bw", "perftest"), "--version"]) as child:
        with suppress(Failed):
            child.output()
        if version := re.search(r"Version: (\S+)", child.printed()[0]):
            setup.versions["perftest"] = version[1]


def beside_perftest(
    device: Device, setup: Setup, ours: Callable[[], float], theirs: Callable[[], float]
) -> Figures:
    note_version(setup)
    figures = in_turns(setup.passes, ours, theirs, f"{device.name}, by rdma_cm")
    figures.emulated = device.emulated
    return figures


def beside_bandwidth(work: Work, setup: Setup) -> Figures:
    device = find_device(setup)
    iterations = 40 if device.emulated or setup.quick else 5000

    def limit() -> float:
        """A pushpull is one READ and one WRITE. What perftest calls MB is a MiB."""
        return MIB * statistics.harmonic_mean(
            perftest(device, program, work.size, iterations, AVERAGE_BANDWIDTH)
            for program in ("ib_read_bw", "ib_write_bw")
        )

    return beside_perftest(device, setup, pushpull(device, work, setup).bytes_per_second, limit)


def allreduce_beside_bandwidth(work: Work, dtype: str, setup: Setup) -> Figures:
    """Both sides count the payload that crosses the device, in both directions together."""
    device = find_device(setup)
    iterations = 24 if device.emulated or setup.quick else 5000
    collective = Collective(setup, "rdma", work, "--device", device.name, "--dtype", dtype)

    def ours() -> float:
        return work.workers * float(collective.timed("blocking")["bus_bytes_per_second"])

    def limit() -> float:
        return MIB * max(
            perftest(device, "ib_write_bw", MIB, iterations, AVERAGE_BANDWIDTH, *flags)
            for flags in ([], ["--bidirectional"])
        )

    return beside_perftest(device, setup, ours, limit)


def round_trip(device: Device, work: Work) -> float:
    return 2 * perftest(device, "ib_send_lat", work.size, 1000, TYPICAL_LATENCY)


def beside_latency(work: Work, setup: Setup) -> Figures:
    device = find_device(setup)
    ours = pushpull(device, work, setup).microseconds
    return beside_perftest(device, setup, ours, lambda: round_trip(device, work))


def plain_program(setup: Setup) -> tuple[Path, Path]:
    """kvlane, and pushpull.c on the shared library: the build's, or made for an installation."""
    folder = setup.bench.parent
    if (built := folder / "peers" / "pushpull").exists():
        return folder.parent / "tools" / "kvlane", built
    program, source = setup.scratch / "pushpull", Path(__file__).with_name("pushpull.c")
    asking = [need("pkg-config", "pkg-config"), "kvlane"]
    try:
        flags = run([*asking, "--cflags", "--libs"]).split()
    except Failed:
        raise Unavailable("pkg-config doesn't find kvlane; set PKG_CONFIG_PATH") from None
    flags.append("-Wl,-rpath," + run([*asking, "--variable=libdir"]).strip())
    run([need("cc", "gcc"), "-O2", source, "-o", program, *flags])
    return folder / "kvlane", program


def program_beside_latency(work: Work, setup: Setup) -> Figures:
    device = find_device(setup)
    launcher, program = plain_program(setup)
    command = [launcher, "run", "-n", work.workers, "-s", 1, "--transport", "rdma"]
    command += ["--device", device.name, program, 100 if setup.quick else PROGRAM_ROUNDS]

    def ours() -> float:
        return float(json_lines(run(command).replace("[worker 0] ", ""))[0]["median_us"])

    return beside_perftest(device, setup, ours, lambda: round_trip(device, work))


def receive_completions(work: Work, setup: Setup) -> Figures:
    """For each side and round, as the device counts them. Both sides are on the one device."""
    device = find_device(setup)
    counters = list((DEVICES / device.name).glob("ports/*/hw_counters/rdma_recvs"))
    if not counters:
        raise Unavailable(f"{device.name} doesn't count receive completions; Soft-RoCE does")

    def completed() -> int:
        time.sleep(0.05)  # the kernel reuses a reading for 10 ms
        return sum(int(counter.read_text()) for counter in counters)

    def count(rounds: int) -> tuple[int, int]:
        before = completed()
        result = pushpull(device, work, setup).run(rounds)
        return completed() - before, result["all_rounds"]

    # The difference of two jobs leaves out what starting and ending one costs.
    (few, few_rounds), (many, many_rounds) = count(1), count(COUNTED_ROUNDS)
    each = round((many - few) / (many_rounds - few_rounds) / 2, 2)
    return Figures([each], [1], f"{device.name}'s counter rdma_recvs", device.emulated)
