"""The rows, each with the least ratio of kvlane's speed to its peer's that it aims for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import loopback
import memory
import openmpi
import ours
import rdma
import training
from comparison import KIB, MIB, Row, Work

STRAGGLE_US = 5000
MODELS = {"lenet": "a step of LeNet", "mlp": "a step of a 25M-parameter MLP"}


class Rows:
    def __init__(self, quick: bool) -> None:
        def work(keys: int, size: int, workers: int = 2) -> Work:
            if quick:
                return Work(min(keys, 8), min(size, 256 * KIB), workers)
            return Work(keys, size, workers)

        self.huge, self.large, self.small = work(1, 64 * MIB), work(32, MIB), work(256, 4 * KIB)
        self.tiny, self.tiny_alone = work(1, 8), work(1, 8, workers=1)
        self.rdma_large, self.summed = work(8, MIB, workers=1), work(8, 64 * MIB)

    def __iter__(self) -> Iterator[Row]:
        for group in self.shm, self.tcp, self.sums, self.stresses, self.rdma, self.training:
            yield from group()

    def allreduce(
        self, link: str, name: str, work: Work, target: float, joint: bool = False
    ) -> Row:
        peer = f"Open MPI, {'shared memory' if link == 'shm' else 'TCP'}"
        measure = partial(openmpi.beside_allreduce, link, work, 0 if joint else 1)
        text = f"{work}, joint" if joint else str(work)
        return Row(f"{link}-{name}", link, text, peer, "us", target, measure)

    def shm(self) -> Iterator[Row]:
        yield self.allreduce("shm", "64m", self.huge, 4)
        yield self.allreduce("shm", "1m", self.large, 1.5)
        yield self.allreduce("shm", "4k", self.small, 2)
        yield self.allreduce("shm", "8b", self.tiny_alone, 0.25)
        for name, work in ("64m", self.huge), ("1m", self.large):
            measure = partial(memory.beside_writes, work)
            peer = "bare writes of the results"
            yield Row(f"writes-{name}", "shm", str(work), peer, "us", None, measure)

    def tcp(self) -> Iterator[Row]:
        yield self.allreduce("tcp", "4k", self.small, 3)
        yield self.allreduce("tcp", "8b", self.tiny, 0.3333)
        measure = partial(loopback.beside_iperf, self.huge)
        yield Row("tcp-64m", "tcp", str(self.huge), "iperf3", "B/s", 0.6, measure)
        yield self.allreduce("tcp", "joint", self.huge, 1, joint=True)
        measure = partial(loopback.beside_ping_pong, self.tiny_alone)
        peer = "sockperf's ping-pong"
        yield Row("tcp-pingpong", "tcp", str(self.tiny_alone), peer, "us", None, measure)

    def sums(self) -> Iterator[Row]:
        for dtype in "f32", "f16", "bf16":
            measure = partial(ours.beside_read, dtype, self.summed)
            text = f"{self.summed}, {dtype}"
            yield Row(f"sum-{dtype}", "sum", text, "one core's bare read", "B/s", 0.9, measure)

    def stresses(self) -> Iterator[Row]:
        """kvlane beside its own base case."""
        for link in "shm", "tcp":
            measure = partial(ours.with_straggler, link, self.small, STRAGGLE_US)
            text = f"{self.small}, beyond a delay of {STRAGGLE_US // 1000} ms"
            yield Row(f"straggler-{link}", link, text, "kvlane, none late", "us", None, measure)
        for link in "shm", "tcp":
            measure = partial(ours.with_plain_memory, link, self.large)
            text = f"{self.large}, unregistered"
            yield Row(f"plain-{link}", link, text, "kvlane, kvl_alloc", "us", None, measure)
        base = self.small
        grown = {"keys": replace(base, keys=10 * base.keys), "workers": replace(base, workers=20)}
        for name, work in grown.items():
            for link in "shm", "tcp":
                measure = partial(ours.scaled, link, base, work)
                text = f"a tenth of {work}"
                yield Row(f"{name}-{link}", link, text, f"kvlane, {base}", "us", 1, measure)

    def rdma(self) -> Iterator[Row]:
        large, tiny = self.rdma_large, self.tiny_alone
        measure = partial(rdma.beside_bandwidth, large)
        yield Row("rdma-1m", "rdma", str(large), "ib_read_bw and ib_write_bw", "B/s", 0.9, measure)
        measure = partial(rdma.beside_latency, tiny)
        yield Row("rdma-8b", "rdma", str(tiny), "ib_send_lat's round trip", "us", 0.5, measure)
        measure = partial(rdma.receive_completions, tiny)
        peer = "one receive completion a side"
        yield Row("rdma-completions", "rdma", str(tiny), peer, "count", 1, measure)

    def training(self) -> Iterator[Row]:
        for model, text in MODELS.items():
            for link in "shm", "tcp":
                measure = partial(training.beside_mxnet, model, link)
                name = f"training-mxnet-{model}-{link}"
                yield Row(name, link, text, "MXNet's dist_sync", "us", 1, measure)
        for model, text in MODELS.items():
            for method, how in ("hook", "DDP hook"), ("servers", "SGD on servers"):
                measure = partial(training.beside_gloo, model, method)
                name = f"training-gloo-{model}-{method}"
                yield Row(name, "shm", f"{text}, {how}", "DDP on Gloo", "us", 1, measure)
