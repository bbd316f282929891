"""The communication hook for DistributedDataParallel."""

# No postponed annotations here: DDP compares the hook's with the real types.

import weakref
import zlib
from functools import partial
from typing import Any, Optional

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import GradBucket  # type: ignore[attr-defined, unused-ignore]
from torch.nn.parallel import DistributedDataParallel

from .. import Error, Node, UsageError
from .._process_group import check_job_is_group
from ._common import (
    Registry,
    as_array,
    check_device,
    check_dtype,
    future_for,
    is_elastic,
    on_device_of,
)
from ._means import Mean, Means, link_members
from ._rounds import gather


def register_comm_hook(model: DistributedDataParallel, node: Node) -> None:
    """Has kvlane average the model's gradients, in place of its process group.

    Every worker calls this, before its first backward. If the job fails, backward raises.
    """
    if not isinstance(model, DistributedDataParallel):
        raise TypeError(f"the model is a {type(model).__name__}, not a DistributedDataParallel")
    for name, parameter in model.module.named_parameters():
        if parameter.requires_grad:
            check_device(parameter, f'the parameter "{name}"')
            check_dtype(parameter.dtype, f'the parameter "{name}"')

    check_job_is_group(node)
    ranks = dist.get_process_group_ranks(model.process_group)
    if len(ranks) < dist.get_world_size():  # The other workers may never come to the round below.
        _check_count(len(ranks), max(node.num_members, len(ranks)))

    release_buckets(node)  # Earlier models may be gone.
    hook = _Hook(node, model)
    parameters = [(name, each.shape, each.dtype) for name, each in model.named_parameters()]
    digest = zlib.crc32(repr((ranks, parameters)).encode())
    members = gather(node, f"{hook.name} agreement", (digest, is_elastic(node)))
    if any(theirs != digest for theirs, _ in members.values()):
        raise UsageError(
            "the workers registered the hook on different models, or in different process groups"
        )
    _check_count(len(ranks), len(members))
    if not any(elastic for _, elastic in members.values()):
        hook.means.group = link_members(node, hook.name, list(members))
    weakref.finalize(model, setattr, hook.means, "group", None)  # A dropped group closes.
    model.register_comm_hook(hook, _Hook.average)


def _check_count(ranks: int, members: int) -> None:
    if members != ranks:
        raise UsageError(
            f"the model's process group has {ranks} ranks, but the kvlane job has {members} "
            "workers; they must be the same processes, so open a node for this group alone"
        )


def release_buckets(node: Node) -> None:
    """Frees any keys that the node's hooks have. A backward makes them again."""
    for hook in _HOOKS.on(node).values():
        hook.release()


class _Hook:
    """The state of one model's hook."""

    def __init__(self, node: Node, model: DistributedDataParallel) -> None:
        self.name = _HOOKS.add(node, self)
        self.means = Means(node, self.name)
        self._model = weakref.proxy(model)  # The registry keeps the hook for as long as the node.
        self._in_flight: dict[int, Mean] = {}

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy of a DDP model lists its hooks but never calls them: it uses its process group."""
        return type(None), ()

    def average(self, bucket: GradBucket) -> torch.futures.Future[Tensor]:
        index, gradients = bucket.index(), bucket.buffer()
        group, divisor = self._model.process_group, self._divisor(gradients.device)
        travels = gradients.layout == torch.strided and gradients.numel() > 0
        if travels:
            if index in self._in_flight:  # from a backward in which DDP skipped its last bucket
                self._in_flight.pop(index).wait()
            self._in_flight[index] = self.means.start(index, as_array(gradients), gradients.dtype)
        elif gradients.is_sparse:  # The process group sums these, as in plain DDP.
            dist.all_reduce(gradients.div_(divisor), group=group)
        scale = group.size() / divisor if travels else 1.0

        outcome: torch.futures.Future[Tensor] = future_for([gradients])
        # Nothing is left to overlap with, and DDP's own wait would not answer Ctrl-C.
        if bucket.is_last():
            self._wait()
        elif travels:
            # DDP may skip its last bucket, so the others must settle by themselves.
            self._in_flight[index].when_done(partial(_settle, outcome, gradients, scale))
            # DDP would take an exception that Python set for a result; it understands a raised one.
            return outcome.then(torch.futures.Future.value)
        outcome.set_result(_scaled(gradients, scale))
        return outcome

    def _divisor(self, device: torch.device) -> int:
        """What DDP divides the sum by. It doesn't tell a hook how many ranks have yet to join."""
        model = self._model
        if not model._join_config.enable or getattr(model, "_divide_by_initial_world_size", True):
            return int(model.process_group.size())
        # A rank that has joined calls the hook too, but outside any backward.
        training = torch.tensor([int(torch._C._current_graph_task_id() >= 0)], device=device)
        dist.all_reduce(training, group=model.process_group)
        return int(training)

    def release(self) -> None:
        self._wait()
        self.means.release_keys()

    def _wait(self) -> None:
        while self._in_flight:
            self._in_flight.popitem()[1].wait()


def _scaled(mean: Tensor, scale: float) -> Tensor:
    return mean if scale == 1 else mean * scale


def _settle(
    outcome: torch.futures.Future[Any], mean: Tensor, scale: float, error: Optional[Error]
) -> None:
    with on_device_of([mean]):
        if error:
            outcome.set_exception(error)
        else:
            outcome.set_result(_scaled(mean, scale))


_HOOKS: Registry[_Hook] = Registry("ddp")
