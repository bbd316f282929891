"""A client of Mooncake's store, which either holds the objects or times puts and gets of them.

mooncake_store.py runs it, with the Python that has Mooncake. It prints what kvlane-bench objects
prints, as far as the comparison reads it.
"""

from __future__ import annotations

import argparse
import ctypes
import importlib
import itertools
import json
import mmap
import random
import signal
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

SEGMENT_BYTES = 256 << 20
LOCAL_BUFFER_BYTES = 1 << 20  # only calls that copy use it
MIN_ROUNDS = 5
WARM_UP_SHARE = 0.2


def require(condition: bool, what: str) -> None:
    if not condition:
        raise SystemExit(f"Mooncake's store: {what}")


class Workload:
    """Objects of one size. All calls are those that use a registered buffer in place."""

    def __init__(self, store: Any, objects: int, size: int, batch: int) -> None:
        self.store, self.size, self.batch = store, size, batch
        self.memory = mmap.mmap(-1, size * batch, flags=mmap.MAP_PRIVATE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        require(store.register_buffer(start, size * batch) == 0, "can't register a buffer")
        self.buffers = [start + slot * size for slot in range(batch)]
        self.sizes = [size] * batch
        self.names = [f"bench/{size}/{batch}/{number}" for number in range(objects)]
        self.fresh = (f"bench/{size}/{batch}/new/{number}" for number in itertools.count())
        self.value = b""

    def call(self, function: str, names: list[str], success: int) -> float:
        """Gives its time, which has no Python in it but the call itself."""
        if self.batch == 1:
            bound = partial(getattr(self.store, function), names[0], self.buffers[0], self.size)
        else:
            batched = getattr(self.store, f"batch_{function}")
            bound = partial(batched, names, self.buffers, self.sizes)
        start = time.perf_counter()
        result = bound()
        elapsed = time.perf_counter() - start
        results = [result] if self.batch == 1 else result
        require(results == [success] * self.batch, f"{function} gave {result}")
        return elapsed

    def renew(self) -> None:
        self.value = random.randbytes(self.size)
        self.memory[:] = self.value * self.batch

    def check(self, names: list[str]) -> None:
        self.memory[:] = bytes(len(self.memory))
        self.call("get_into", names, self.size)
        require(self.memory[:] == self.value * self.batch, "a get gave wrong data")

    def remove(self, names: list[str]) -> None:
        require(not any(self.store.batch_remove(names, force=True)), "can't remove objects")

    def get(self, checked: bool) -> float:
        names = random.sample(self.names, self.batch)
        if checked:
            self.check(names)
        return self.call("get_into", names, self.size)

    def put_new(self, checked: bool) -> float:
        """Its put can't replace an object. The removal that makes room again isn't timed."""
        names = list(itertools.islice(self.fresh, self.batch))
        if checked:
            self.renew()
        elapsed = self.call("put_from", names, 0)
        if checked:
            self.check(names)
        self.remove(names)
        return elapsed

    def upsert(self, checked: bool) -> float:
        names = random.sample(self.names, self.batch)
        elapsed = self.call("upsert_from", names, 0)
        if checked:
            self.renew()
            self.call("upsert_from", names, 0)
            self.check(names)
        return elapsed

    def op_us(self, one_round: Callable[[bool], float], seconds: float) -> float:
        for duration in WARM_UP_SHARE * seconds, seconds:
            times: list[float] = []
            deadline = time.monotonic() + duration
            while len(times) < MIN_ROUNDS or time.monotonic() < deadline:
                times.append(one_round(False))
        one_round(True)
        return 1e6 * sum(times) / len(times) / self.batch

    def measure(self, seconds: float) -> Iterator[dict[str, Any]]:
        self.renew()
        for first in range(0, len(self.names), self.batch):
            self.call("put_from", self.names[first : first + self.batch], 0)
        # The gets come first, while every object has the same value.
        for op, one_round in ("get", self.get), ("put", self.upsert), ("put", self.put_new):
            op_us = self.op_us(one_round, seconds)
            yield {"op": op, "size": self.size, "batch": self.batch, "op_us": op_us}
        self.remove(self.names)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "address", "master", "protocol", "device":
        parser.add_argument(f"--{name}", required=True)
    parser.add_argument("--seconds", type=float, help="for each figure")
    parser.add_argument("works", nargs="*", metavar="OBJECTS,SIZE,BATCH", help="with none it holds")
    flags = parser.parse_args()

    # In this folder, "mooncake" is another module, which a plain import would make mypy read.
    store = importlib.import_module("mooncake.store").MooncakeDistributedStore()
    status = store.setup(
        local_hostname=flags.address,
        metadata_server="P2PHANDSHAKE",
        global_segment_size=0 if flags.works else SEGMENT_BYTES,
        local_buffer_size=LOCAL_BUFFER_BYTES,
        protocol=flags.protocol,
        rdma_devices=flags.device,
        master_server_addr=flags.master,
    )
    require(status == 0, f"setup gave {status}")
    if not flags.works:
        print("holding", flush=True)
        signal.pause()
    # Their buffers stay registered, so all are kept to the end.
    workloads = [
        Workload(store, objects, size, batch)
        for objects, size, largest_batch in (map(int, work.split(",")) for work in flags.works)
        for batch in (1, largest_batch)
    ]
    for workload in workloads:
        for result in workload.measure(flags.seconds):
            print(json.dumps(result), flush=True)
    store.close()


if __name__ == "__main__":
    main()
