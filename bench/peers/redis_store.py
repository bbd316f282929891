"""Redis, by a client in C. It has no password, so it runs in a network namespace of its own."""

from __future__ import annotations

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import objects
from children import json_lines, need, run, started
from comparison import Setup, Work
from loopback import ADDRESS, private_network

PORT = 6379
WAYS_TO_WAIT = "blocking", "polling"


def find_server(setup: Setup) -> str | Path:
    """Debian's redis-server package starts a service. Its program is a link to one of the tools."""
    if path := shutil.which("redis-server"):
        return path
    link = setup.scratch / "redis-server"
    link.symlink_to(need("redis-check-rdb", "redis-tools"))
    return link


def over_tcp(work: Work, setup: Setup) -> objects.Contest:
    # By default it listens on every address, and saves its data in the current folder.
    server = [find_server(setup), "--bind", ADDRESS, "--port", PORT]
    server += ["--save", "", "--dir", setup.scratch]
    client, source = setup.scratch / "redis_client", Path(__file__).with_name("redis_client.c")
    run([need("cc", "gcc"), "-O2", source, "-o", client])
    load = objects.object_count(work, setup), work.size, work.keys, round(setup.seconds * 1000)

    with private_network("Redis") as enter, started([*enter, *server]) as redis:
        ready = redis.awaited(r"Redis version=([\d.]+)[\s\S]*Ready to accept")
        setup.versions["Redis"] = ready[1]

        def theirs(way: str) -> objects.Times:
            return objects.times_of(json_lines(run([*enter, client, PORT, *load, way])))

        return objects.contest(
            setup.passes,
            partial(objects.puts_and_gets, replace(setup, wrapper=enter), "tcp", [work], "plain"),
            {f"a {way} client, no saving": partial(theirs, way) for way in WAYS_TO_WAIT},
        )
