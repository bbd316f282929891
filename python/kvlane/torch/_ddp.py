"""The communication hook for DistributedDataParallel."""

# No postponed annotations here: DDP compares the hook's with the real types.

import weakref
from collections import Counter
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import GradBucket  # type: ignore[attr-defined, unused-ignore]
from torch.nn.parallel import DistributedDataParallel

from .. import Future, Node, UsageError
from .._process_group import check_job_is_group
from ._common import Registry, Staging, check_dtype, check_on_cpu, count_members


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

    check_job_is_group(node)
    ranks = dist.get_process_group_ranks(model.process_group)
    if len(ranks) < dist.get_world_size():  # The other workers may never come to the round below.
        _check_count(len(ranks), max(node.num_members, len(ranks)))

    release_buckets(node)  # Earlier models may be gone.
    hook = _Hook(node, model)
    parameters = [(name, each.shape, each.dtype) for name, each in model.named_parameters()]
    members = count_members(
        node,
        hook.name,
        repr((ranks, parameters)),
        "the workers registered the hook on different models, or in different process groups",
    )
    _check_count(len(ranks), members)
    model.register_comm_hook(hook, _Hook.average)


def _check_count(ranks: int, members: int) -> None:
    if members != ranks:
        raise UsageError(
            f"the model's process group has {ranks} ranks, but the kvlane job has {members} "
            "workers; they must be the same processes, so open a node for this group alone"
        )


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

    def __init__(self, node: Node, model: DistributedDataParallel) -> None:
        self.name = _HOOKS.add(node, self)
        self._node = node
        self._model = weakref.proxy(model)  # The registry keeps the hook for as long as the node.
        self._buckets: dict[int, _Bucket] = {}
        self._generations: Counter[int] = Counter()
        self._in_flight: dict[int, Future] = {}

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy of a DDP model lists its hooks but never calls them: it uses its process group."""
        return type(None), ()

    def average(self, bucket: GradBucket) -> torch.futures.Future[Tensor]:
        index, gradients = bucket.index(), bucket.buffer()
        group, divisor = self._model.process_group, self._divisor()
        travels = gradients.layout == torch.strided and gradients.numel() > 0
        if travels:
            place = self._place(index, gradients)
            gradients = place.staging.tensor.copy_(gradients)
            self._in_flight[index] = place.key.start_pushpull(place.staging.array)
        elif gradients.is_sparse:  # A key has one size, so the group sums these, as in plain DDP.
            dist.all_reduce(gradients.div_(divisor), group=group)
        scale = group.size() / divisor if travels else 1.0

        outcome: torch.futures.Future[Tensor] = torch.futures.Future()
        # Nothing is left to overlap with, and DDP's own wait would not answer Ctrl-C.
        if bucket.is_last():
            self._wait()
        elif travels:
            # DDP may skip its last bucket, so the others must settle by themselves.
            self._in_flight[index].add_done_callback(partial(_settle, outcome, gradients, scale))
            # DDP would take an exception that Python set for a result; it understands a raised one.
            return outcome.then(torch.futures.Future.value)
        outcome.set_result(_scaled(gradients, scale))
        return outcome

    def _divisor(self) -> int:
        """What DDP divides the sum by. It doesn't tell a hook how many ranks have yet to join."""
        model = self._model
        if not model._join_config.enable or getattr(model, "_divide_by_initial_world_size", True):
            return int(model.process_group.size())
        # A rank that has joined calls the hook too, but outside any backward.
        training = torch.tensor([int(torch._C._current_graph_task_id() >= 0)])
        dist.all_reduce(training, group=model.process_group)
        return int(training)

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


def _scaled(mean: Tensor, scale: float) -> Tensor:
    return mean if scale == 1 else mean * scale


def _settle(
    outcome: torch.futures.Future[Any], mean: Tensor, scale: float, pushpull: Future
) -> None:
    if error := pushpull.exception():
        outcome.set_exception(error)
    else:
        outcome.set_result(_scaled(mean, scale))


_HOOKS: Registry[_Hook] = Registry("ddp")
