"""The communication hook for DistributedDataParallel."""

# No postponed annotations here: DDP compares the hook's with the real types.

from collections import Counter
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import GradBucket  # type: ignore[attr-defined, unused-ignore]
from torch.nn.parallel import DistributedDataParallel

from .. import Future, Node, UsageError
from ._common import Registry, Staging, check_dense, check_dtype, check_on_cpu, count_members


def register_comm_hook(model: DistributedDataParallel, node: Node) -> None:
    """Has kvlane's servers average the model's gradients, in place of its process group.

    Every worker calls this, before its first backward. If the job fails, backward raises.
    """
    if not isinstance(model, DistributedDataParallel):
        raise TypeError(f"the model is a {type(model).__name__}, not a DistributedDataParallel")
    for name, parameter in model.module.named_parameters():
        if parameter.requires_grad:
            check_on_cpu(parameter, f'the parameter "{name}"')
            check_dtype(parameter.dtype, f'the parameter "{name}"')

    release_buckets(node)  # Earlier models may be gone.
    hook = _Hook(node)
    members = count_members(
        node,
        hook.name,
        repr([(each.shape, each.dtype) for each in model.parameters()]),
        "the workers registered the hook on different models",
    )
    ranks = dist.get_world_size(model.process_group)
    if members != ranks:
        raise UsageError(
            f"the model's process group has {ranks} ranks, but the kvlane job has {members} "
            "workers; they must be the same processes"
        )
    model.register_comm_hook(hook, _Hook.average)


def release_buckets(node: Node) -> None:
    """Frees the keys and memory of the node's hooks. A backward makes them again."""
    for hook in _HOOKS.on(node).values():
        hook.release()


class _Bucket:
    """The key and the memory for one of DDP's buckets."""

    def __init__(self, node: Node, name: str, gradients: Tensor) -> None:
        self.key = node.declare(name, gradients.numel(), gradients.dtype, reduce="mean")
        self.staging = Staging(node, gradients)

    def fits(self, gradients: Tensor) -> bool:
        mine = self.staging.tensor
        return bool(mine.shape == gradients.shape and mine.dtype == gradients.dtype)


class _Hook:
    """The state of one model's hook."""

    def __init__(self, node: Node) -> None:
        self.name = _HOOKS.add(node, self)
        self._node = node
        self._buckets: dict[int, _Bucket] = {}
        self._generations: Counter[int] = Counter()
        self._in_flight: dict[int, Future] = {}

    def average(self, bucket: GradBucket) -> torch.futures.Future[Tensor]:
        index, gradients = bucket.index(), bucket.buffer()
        check_dense(gradients, "a gradient of the DDP model")
        outcome: torch.futures.Future[Tensor] = torch.futures.Future()
        if gradients.numel():
            place = self._place(index, gradients)
            gradients = place.staging.tensor.copy_(gradients)
            self._in_flight[index] = place.key.start_pushpull(place.staging.array)

        # Nothing is left to overlap with, and DDP's own wait would not answer Ctrl-C.
        if bucket.is_last():
            self._wait()
        elif gradients.numel():
            # DDP may skip its last bucket, so the others must settle by themselves.
            self._in_flight[index].add_done_callback(partial(_settle, outcome, gradients))
            # DDP would take an exception that Python set for a result; it understands a raised one.
            return outcome.then(torch.futures.Future.value)
        outcome.set_result(gradients)
        return outcome

    def release(self) -> None:
        self._wait()
        while self._buckets:
            self._buckets.popitem()[1].key.undeclare()

    def _wait(self) -> None:
        while self._in_flight:
            self._in_flight.popitem()[1].result()

    def _place(self, index: int, gradients: Tensor) -> _Bucket:
        """DDP rebuilds its buckets after the first step, on all ranks at once."""
        if index in self._buckets and not self._buckets[index].fits(gradients):
            self.release()
        if index not in self._buckets:
            # Slower workers may still hold the old key, so the new one needs another name.
            name = f"{self.name}/bucket{index}.{self._generations[index]}"
            self._buckets[index] = _Bucket(self._node, name, gradients)
            self._generations[index] += 1
        return self._buckets[index]


def _settle(outcome: torch.futures.Future[Any], mean: Tensor, pushpull: Future) -> None:
    if error := pushpull.exception():
        outcome.set_exception(error)
    else:
        outcome.set_result(mean)


_HOOKS: Registry[_Hook] = Registry("ddp")
