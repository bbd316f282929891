"""The rows, each with the least ratio of kvlane's speed to its peer's that it aims for."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import loopback
import memory
import mooncake
import mooncake_store
import mpi
import objects
import ours
import rdma
import redis_store
import training
from comparison import KIB, MIB, Row, Setup, Work

STRAGGLE_US = 5000
MODELS = {"lenet": "a step of LeNet", "mlp": "a step of a 25M-parameter MLP"}
METHODS = {"ddp": "DDP", "fsdp": "FSDP2", "servers": "SGD on servers"}
OBJECT_OPS = {
    "get": "get",
    "put": "put",
    "new": "put of a new name, and a deletion,",
    "stat": "stat",
}


class Rows:
    def __init__(self, quick: bool) -> None:
        def work(keys: int, size: int, workers: int = 2) -> Work:
            if quick:
                return Work(min(keys, 8), min(size, 256 * KIB), workers)
            return Work(keys, size, workers)

        self.huge, self.large, self.small = work(1, 64 * MIB), work(32, MIB), work(256, 4 * KIB)
        self.tiny, self.tiny_alone = work(1, 8), work(1, 8, workers=1)
        self.rdma_large, self.summed = work(8, MIB, workers=1), work(8, 64 * MIB)
        self.alone = {"1m": self.rdma_large, "4k": replace(self.small, workers=1)}
        self.medium = work(1, 16 * MIB)
        self.objects = ObjectRows(work, 100 if quick else 100_000)

    def __iter__(self) -> Iterator[Row]:
        yield from self.mpi()
        yield from self.gloo()
        for group in self.limits, self.sums, self.stresses:
            yield from group()
        yield from self.objects
        for group in self.rdma, self.training, self.fbgemm:
            yield from group()

    def crowds(self) -> Iterator[tuple[str, Work]]:
        for ranks in 4, 8:
            for name, work in ("16m", self.medium), ("8b", self.tiny):
                yield f"{ranks}-{name}", replace(work, workers=ranks)

    def mpi(self) -> Iterator[Row]:
        rows = [
            ("shm", "64m", self.huge, 1.5),
            ("shm", "1m", self.large, 1.15),
            ("shm", "4k", self.small, 1.5),
            ("shm", "8b", self.tiny, 0.33),
            ("tcp", "64m", self.huge, 1.3),
            ("tcp", "4k", self.small, 4),
            ("tcp", "8b", self.tiny, 0.8),
            *(("shm", name, work, 1) for name, work in self.crowds()),
        ]
        for link, name, work, target in rows:
            measure = partial(mpi.beside_allreduce, link, work)
            text = f"all-reduce of {work}"
            yield Row(f"mpi-{link}-{name}", link, text, "the best MPI", "us", target, measure)

    def gloo(self) -> Iterator[Row]:
        rows = [("64m", self.huge, 4), ("8b", self.tiny, 10)]
        rows += [(name, work, 1) for name, work in self.crowds()]
        for name, work, target in rows:
            # One job times all the sizes for its number of ranks.
            sizes = [each.size for _, each, _ in rows if each.workers == work.workers]
            measure = partial(training.beside_gloo_allreduce, work, sizes)
            text = f"dist.all_reduce of {work}"
            yield Row(f"gloo-{name}", "shm", text, "Gloo", "us", target, measure)

    def limits(self) -> Iterator[Row]:
        """Pushpull beside tools that only move the bytes."""
        for name, work in ("64m", self.huge), ("1m", self.large):
            measure = partial(memory.beside_writes, work)
            peer = "bare writes of the results"
            yield Row(f"writes-{name}", "shm", f"pushpull of {work}", peer, "us", None, measure)
        measure = partial(loopback.beside_iperf, self.huge)
        yield Row("tcp-64m", "tcp", f"pushpull of {self.huge}", "iperf3", "B/s", 0.6, measure)
        measure = partial(loopback.beside_ping_pong, self.tiny_alone)
        peer = "sockperf's ping-pong"
        yield Row(
            "tcp-pingpong", "tcp", f"pushpull of {self.tiny_alone}", peer, "us", None, measure
        )
        yield from self.mooncake("tcp")

    def mooncake(self, link: str) -> Iterator[Row]:
        """Both sides count all the payload that they move, whichever way."""
        for name, work in self.alone.items():
            measure = partial(mooncake.over_tcp if link == "tcp" else mooncake.over_rdma, work)
            row = f"{link}-mooncake-{name}"
            yield Row(row, link, f"pushpull of {work}", "Mooncake", "B/s", 1, measure)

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
        for link, target in ("shm", 0.4), ("tcp", None):
            measure = partial(ours.with_plain_memory, link, self.huge)
            text = f"pushpull of {self.huge}, in ordinary memory"
            yield Row(f"plain-{link}", link, text, "kvlane, kvl_alloc", "us", target, measure)
        base = self.small
        grown = {"keys": replace(base, keys=10 * base.keys), "workers": replace(base, workers=20)}
        for name, work in grown.items():
            for link in "shm", "tcp":
                measure = partial(ours.scaled, link, base, work)
                text = f"a tenth of {work}"
                yield Row(f"{name}-{link}", link, text, f"kvlane, {base}", "us", 1, measure)

    def rdma(self) -> Iterator[Row]:
        large, tiny = self.rdma_large, self.tiny_alone
        # An emulated CPU adds floats far more slowly than integers, and slower than its link.
        for name, dtype in ("rdma-allreduce", "f32"), ("rdma-allreduce-i32", "i32"):
            measure = partial(rdma.allreduce_beside_bandwidth, self.medium, dtype)
            text = f"all-reduce of {self.medium}, {dtype}"
            yield Row(name, "rdma", text, "ib_write_bw", "B/s", 0.9, measure)
        measure = partial(rdma.beside_bandwidth, large)
        yield Row(
            "rdma-1m",
            "rdma",
            f"pushpull of {large}",
            "ib_read_bw and ib_write_bw",
            "B/s",
            0.9,
            measure,
        )
        yield from self.mooncake("rdma")
        measure = partial(rdma.beside_latency, tiny)
        yield Row(
            "rdma-8b", "rdma", f"pushpull of {tiny}", "ib_send_lat's round trip", "us", 0.5, measure
        )
        measure = partial(rdma.program_beside_latency, tiny)
        text = f"pushpull of {tiny}, by a program under kvlane run"
        yield Row("rdma-8b-program", "rdma", text, "ib_send_lat's round trip", "us", 0.5, measure)
        measure = partial(rdma.receive_completions, tiny)
        peer = "one receive completion a side"
        yield Row("rdma-completions", "rdma", f"pushpull of {tiny}", peer, "count", 1, measure)

    def training(self) -> Iterator[Row]:
        for model, text in MODELS.items():
            for link in "shm", "tcp":
                measure = partial(training.beside_mxnet, model, link)
                name = f"training-mxnet-{model}-{link}"
                yield Row(name, link, text, "MXNet's dist_sync", "us", 1, measure)
        for model, text in MODELS.items():
            for method in training.TORCH_METHODS[model]:
                measure = partial(training.beside_gloo, model, method)
                name, work = f"training-gloo-{model}-{method}", f"{text}, {METHODS[method]}"
                peer = "FSDP2 on Gloo" if method == "fsdp" else "DDP on Gloo"
                yield Row(name, "shm", work, peer, "us", 1, measure)
        for method in "ddp", "fsdp":
            measure = partial(training.added_beside_gloo, "mlp", method)
            work = f"what communication adds to {MODELS['mlp']}, {METHODS[method]}"
            yield Row(f"training-added-{method}", "shm", work, "Gloo", "us", 3, measure)

    def fbgemm(self) -> Iterator[Row]:
        for width in 16, 128:
            for ids, text in ("zipf", "Zipf"), ("uniform", "uniform"):
                measure = partial(training.beside_fbgemm, ids, width)
                work = f"a step of 1,024 bags of 20 {text} ids, width {width}"
                yield Row(f"fbgemm-{ids}-{width}", "shm", work, "FBGEMM", "us", 1, measure)


class ObjectRows:
    def __init__(self, work: Callable[[int, int], Work], few_objects: int) -> None:
        self.huge, self.medium = work(1, 64 * MIB), work(1, 16 * MIB)
        self.batches = {"4k": work(64, 4 * KIB), "1m": work(8, MIB)}
        self.crowd_batch, self.few_objects = work(64, 64), few_objects

    def __iter__(self) -> Iterator[Row]:
        """Those on RDMA come last, to share a guest with the rows that follow."""
        yield from self.gets_beside_pulls("shm", self.huge)
        yield from self.among_a_million()
        yield from self.gets_beside_pulls("tcp", self.huge)
        small, works = self.batches["4k"], list(self.batches.values())
        hold = partial(redis_store.over_tcp, small)
        yield from self.beside_store("tcp", "redis", "Redis", hold, {"4k": small})
        hold = partial(mooncake_store.over_tcp, works)
        yield from self.beside_store("tcp", "mooncake", "Mooncake's store", hold, self.batches)
        yield from self.gets_beside_pulls("rdma", self.medium)
        hold = partial(mooncake_store.over_rdma, works)
        yield from self.beside_store("rdma", "mooncake", "Mooncake's store", hold, self.batches)

    def gets_beside_pulls(self, link: str, work: Work) -> Iterator[Row]:
        for memory_kind, place in ("alloc", "from kvl_alloc"), ("plain", "from malloc"):
            measure = partial(objects.beside_pull, link, work, memory_kind)
            row, text = f"objects-{link}-pull-{memory_kind}", f"get of {work}, into memory {place}"
            yield Row(row, link, text, "kvlane's pull", "us", 0.9, measure)

    def among_a_million(self) -> Iterator[Row]:
        work, few, many = self.crowd_batch, self.few_objects, 10 * self.few_objects
        hold = partial(objects.among_more, work, few, many)
        for op, name in OBJECT_OPS.items():
            case = objects.Case(op, work.size, work.keys)
            measure = partial(objects.figures_of, "million", hold, case)
            row = f"objects-shm-million-{op}"
            text = f"a {name} in a batch of {work}, among {many:,}"
            yield Row(row, "shm", text, f"kvlane, among {few:,}", "us", 0.5, measure)

    def beside_store(
        self,
        link: str,
        name: str,
        peer: str,
        hold: Callable[[Setup], objects.Contest],
        batches: Mapping[str, Work],
    ) -> Iterator[Row]:
        start = f"objects-{link}-{name}"
        for (size, batch), op in itertools.product(batches.items(), ("get", "put")):
            for depth, work, text in (
                ("alone", replace(batch, keys=1), f"a {op} of"),
                ("batch", batch, f"a {op} in a batch of"),
            ):
                case = objects.Case(op, work.size, work.keys)
                measure = partial(objects.figures_of, start, hold, case)
                row = f"{start}-{size}-{op}-{depth}"
                yield Row(row, link, f"{text} {work}", peer, "us", 1, measure)
