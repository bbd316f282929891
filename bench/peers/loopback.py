"""Servers on loopback, and its limits for TCP: iperf3's bandwidth and sockperf's ping-pong."""

from __future__ import annotations

import json
import os
import re
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from children import TIME_LIMIT, Failed, Unavailable, need, run, started
from comparison import MIB, Figures, Setup, Work, in_turns
from ours import Pushpull

ADDRESS = "127.0.0.1"
LISTENING = "0A"
IPERF_CHOICES = [
    f"--parallel {streams} --length {length}{zero_copy}"
    for streams in (1, 2)
    for length in ("128K", "1M")
    for zero_copy in ("", " --zerocopy")
]
IPERF_TRIAL_BYTES = 512 * MIB
# sockperf takes over three seconds to time half of one.
MAX_PING_PONG_PASSES = 3


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((ADDRESS, 0))
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    """A trial connection would be taken for the client."""
    sockets = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines())
    return any(each[1].endswith(f":{port:04X}") and each[3] == LISTENING for each in sockets)


@contextmanager
def serving(command: Sequence[object]) -> Iterator[int]:
    """Starts a server that takes --port, and gives the port once it listens."""
    port, deadline = free_port(), time.monotonic() + TIME_LIMIT
    with started([*command, "--port", port]) as server:
        while not is_listening(port):
            if server.process.poll() is not None or time.monotonic() > deadline:
                raise server.failure("didn't listen")
            time.sleep(0.01)
        yield port


@contextmanager
def private_network(peer: str) -> Iterator[list[object]]:
    """Gives the words that run a command in a namespace that has nothing but loopback."""
    unshare, nsenter = (need(name, "util-linux") for name in ("unshare", "nsenter"))
    script = '"$0" link set lo up && echo ready && exec sleep infinity'
    command = [unshare, "--map-root-user", "--net", "sh", "-c", script, need("ip", "iproute2")]
    with started(command) as holder:
        try:
            holder.awaited("ready")
        except Failed as failure:
            raise Unavailable(f"{peer} needs a network namespace, but {failure}") from None
        pid = holder.process.pid
        yield [nsenter, "--target", pid, "--user", "--net", "--preserve-credentials"]


def iperf(flags: str, total: int) -> float:
    """Bytes a second, as the receiver counts them."""
    with serving(["iperf3", "--server", "--one-off", "--bind", ADDRESS]) as port:
        client = ["iperf3", "--client", ADDRESS, "--port", port, "--bytes", total, "--json"]
        output = run([*client, *flags.split()])
    try:
        return float(json.loads(output)["end"]["sum_received"]["bits_per_second"]) / 8
    except (ValueError, KeyError):
        raise Failed(f"iperf3 gave no result, but {output[-200:]!r}") from None


def beside_iperf(work: Work, setup: Setup) -> Figures:
    version = run([need("iperf3", "iperf3"), "--version"])
    setup.versions["iperf3"] = version.split()[1]
    flags, total = IPERF_CHOICES[0], 16 * MIB
    if not setup.quick:
        rate, flags = max((iperf(each, IPERF_TRIAL_BYTES), each) for each in IPERF_CHOICES)
        total = int(rate * setup.seconds)
    ours = Pushpull(setup, "tcp", work)
    return in_turns(setup.passes, ours.bytes_per_second, lambda: iperf(flags, total), flags)


def ping_pong(flags: str, setup: Setup) -> float:
    """The median round trip, in microseconds."""
    common = ["--tcp", "--ip", ADDRESS, *flags.split()]
    with serving(["sockperf", "server", *common]) as port:
        output = run(["sockperf", "ping-pong", *common, "--port", port, "--time", 1, "--full-rtt"])
    median = re.search(r"percentile 50\.000 = +([\d.]+)", output)
    if not median:
        raise Failed(f"sockperf gave no result, but {output[-200:]!r}")
    if version := re.search(r"version #([\d.]+)", output):
        setup.versions["sockperf"] = version[1]
    return float(median[1])


def beside_ping_pong(work: Work, setup: Setup) -> Figures:
    need("sockperf", "sockperf")
    flags = "--nonblocked" if len(os.sched_getaffinity(0)) > 1 else ""
    return in_turns(
        min(setup.passes, MAX_PING_PONG_PASSES),
        Pushpull(setup, "tcp", work).microseconds,
        lambda: ping_pong(flags, setup),
        f"{'polling' if flags else 'blocking'}, with its smallest message, of 14 B",
    )
