"""Mooncake's store: its master, a process that holds the objects, and a client that times them.

Like its transfer engine, it runs only in a network namespace of its own or in a Soft-RoCE guest.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import mooncake
import objects
from children import json_lines, run, started
from comparison import KIB, MIB, Setup, Work
from loopback import ADDRESS, free_port, private_network

CLIENT = Path(__file__).with_name("mooncake_client.py")
CLIENT_LIMIT = 180
# By link. The client takes turns with each, and the holder has the first.
SETTINGS: dict[str, list[Mapping[str, object]]] = {
    "tcp": [
        {"MC_TCP_SLICE_SIZE": 256 * KIB},
        {"MC_TCP_SLICE_SIZE": MIB, "MC_TCP_LANES_PER_PEER": 1},
        {"MC_TCP_SLICE_SIZE": MIB, "MC_TCP_PROTO": 1},
    ],
    "rdma": [{"MC_WORKERS_PER_CTX": 1}],
}


def contest(
    package: Path, link: str, address: str, device: str, works: Sequence[Work], setup: Setup
) -> objects.Contest:
    port = free_port()
    master = [*setup.wrapper, package / "mooncake_master", "-enable_metric_reporting=false"]
    master += [f"-rpc_address={address}", f"-rpc_port={port}"]
    master += [f"-metrics_host={ADDRESS}", f"-metrics_port={free_port()}"]
    # Without -I, it would import this folder's mooncake.py.
    client = [*setup.wrapper, setup.environment("mooncake").absolute() / "bin" / "python", "-I"]
    client += [CLIENT, f"--address={address}", f"--master={address}:{port}"]
    client += [f"--protocol={link}", f"--device={device}"]
    loads = [f"{objects.object_count(work, setup)},{work.size},{work.keys}" for work in works]
    choices = SETTINGS[link][: 1 if setup.quick else None]

    def variables(settings: Mapping[str, object]) -> dict[str, str]:
        always = {"MC_TCP_BIND_ADDRESS": address, "MC_STORE_CLIENT_METRIC": "0"}
        return {**always, **{name: str(value) for name, value in settings.items()}}

    def theirs(settings: Mapping[str, object]) -> objects.Times:
        command = [*client, f"--seconds={setup.seconds}", *loads]
        return objects.times_of(json_lines(run(command, variables(settings), CLIENT_LIMIT)))

    # These two sleep during kvlane's turns.
    with started(master) as directory:
        directory.awaited("admin server started")
        with started(client, variables(choices[0])) as holder:
            holder.awaited("holding")
            return objects.contest(
                setup.passes,
                partial(objects.puts_and_gets, setup, link, works, "registered"),
                {mooncake.described(each): partial(theirs, each) for each in choices},
            )


def over_tcp(works: Sequence[Work], setup: Setup) -> objects.Contest:
    package = mooncake.find_package(setup)
    with private_network("Mooncake") as enter:
        return contest(package, "tcp", ADDRESS, "", works, replace(setup, wrapper=enter))


def over_rdma(works: Sequence[Work], setup: Setup) -> objects.Contest:
    package, device = mooncake.find_package(setup), mooncake.guest_device(setup)
    cases = contest(package, "rdma", device.address, device.name, works, setup)
    return {case: replace(figures, emulated=device.emulated) for case, figures in cases.items()}
