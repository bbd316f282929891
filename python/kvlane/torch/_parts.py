"""The parts of an optimizer: each is a parameter with the key that the servers step."""

# mypy: allow-untyped-calls

from __future__ import annotations

import ctypes
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from .. import Key, Node, Op, Table, Updater, UsageError
from .._keys import Plane
from ._common import (
    HALF_TYPES,
    Mode,
    Staging,
    as_array,
    as_tensor,
    check_dense,
    check_device,
    ddp_parameters,
)
from ._gradient import RowGradient, add_up
from ._names import Label, describe
from ._rows import Anchor, written_ids

#: A parameter's state in torch.optim's form, as in `optimizer.state[parameter]`.
Entry = dict[str, Any]

_PLANES: dict[str, dict[str, Plane]] = {
    "sgd": {"momentum_buffer": "state0"},
    "adam": {"exp_avg": "state0", "exp_avg_sq": "state1"},
    "adamw": {"exp_avg": "state0", "exp_avg_sq": "state1"},
    "adagrad": {"sum": "state0"},
    "rowwise_adagrad": {"sum": "row_state"},
    "ftrl": {"linear": "state0", "sum": "state1"},
}
#: What the servers hold of an entry. Anything else in it is the program's own.
STATE_NAMES = ("step", "ids", "master", "momentum_buffer", "exp_avg", "exp_avg_sq", "sum", "linear")

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
# Several times faster than torch.equal, and every step compares every weight.
_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


class Part(ABC):
    mode: Mode

    def __init__(self, label: Label, parameter: Tensor) -> None:
        self.label, self.ambiguous = label
        self.parameter = parameter
        self.dtype = parameter.dtype
        #: The settings that the servers have.
        self.sent: Updater | None = None
        #: The DDP model that holds the parameter, if any.
        self.ddp: Callable[[], DistributedDataParallel | None] = lambda: None

    @property
    @abstractmethod
    def key(self) -> Key | Table: ...

    @abstractmethod
    def push(self, share: float) -> Op:
        """Of the gradient times `share`. With no gradient, a worker counts as one of zeros."""

    @abstractmethod
    def abstain(self) -> Op:
        """The push of a worker that is in the round, but not in the mean."""

    @abstractmethod
    def read_state(self) -> Entry: ...

    @abstractmethod
    def write_state(self, entry: Entry) -> None:
        """What the entry lacks starts afresh."""

    @abstractmethod
    def check_state(self, entry: Entry) -> None: ...

    def has_gradient(self) -> bool:
        return self.parameter.grad is not None

    def is_mean(self) -> bool:
        """Whether the gradient itself says that it is the workers' mean."""
        return False

    def state_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    def _planes(self) -> dict[str, Plane]:
        assert self.sent
        stateless = self.sent.kind == "sgd" and not self.sent.momentum
        return {} if stateless else _PLANES[self.sent.kind]

    def _entry(self, read: Callable[[Plane], Tensor]) -> Entry:
        assert self.sent
        steps = self.key.steps()
        if not steps and "sum" not in self._planes():  # The others make state in their first step.
            return {}
        entry = (
            {} if self.sent.kind == "sgd" else {"step": torch.tensor(float(steps), device="cpu")}
        )
        entry |= {name: read(plane) for name, plane in self._planes().items()}
        if self.dtype in HALF_TYPES:
            entry["master"] = read("master")
        return entry

    def _write_steps(self, entry: Entry) -> None:
        has_stepped = any(entry.get(name) is not None for name in ("momentum_buffer", "master"))
        self.key.set_steps(int(entry.get("step", has_stepped)))

    def _check_shapes(self, entry: Entry, fits: Callable[[str, torch.Size], bool]) -> None:
        for name in STATE_NAMES[2:]:
            value = entry.get(name)
            if value is not None and not (isinstance(value, Tensor) and fits(name, value.shape)):
                shape = list(getattr(value, "shape", ()))
                raise UsageError(
                    f'the state "{name}" is {shape}, which doesn\'t fit '
                    f'the parameter "{self.label}", {describe(self.parameter)}'
                )


class Weights(Part):
    """A dense parameter. Its key is in row-major order whatever the parameter's strides.

    A step's gradient goes out through the staging memory, and the new value comes back there. It
    stays until the next step, which so can tell whether the program has changed the parameter.
    """

    def __init__(self, node: Node, name: str, label: Label, parameter: Tensor, mode: Mode) -> None:
        super().__init__(label, parameter)
        self.mode = mode
        self.declare(node, name)
        self._staging = Staging(node, parameter)
        self.nbytes = self._staging.tensor.nbytes
        self._weighted: Callable[[], Tensor | None] = lambda: None

    @property
    def key(self) -> Key:
        return self._key

    def declare(self, node: Node, name: str) -> Key:
        self._key = node.declare(
            name,
            tuple(self.parameter.shape),
            self.dtype,
            mode=self.mode,
            reduce="mean",
            needs_init=True,
            master_copy=self.dtype in HALF_TYPES,
        )
        return self._key

    def is_edited(self) -> bool:
        """By its bits, since PyTorch doesn't record a change through .data or NumPy."""
        mine, given = self.parameter, self._staging.tensor
        if mine.dtype != given.dtype or mine.shape != given.shape:
            raise UsageError(
                f'the parameter "{self.key.name}" has become {describe(mine)}, but its optimizer '
                f"was made for {describe(given)}; close that, and make another"
            )
        if mine.device != given.device:  # The model has moved, as by model.cuda().
            check_device(mine, f'the parameter "{self.key.name}"')
            self._staging = Staging(self.key.node, mine)
            given = self._staging.tensor.copy_(given)
        if mine.is_cpu and mine.is_contiguous():
            return bool(_memcmp(mine.data_ptr(), given.data_ptr(), self.nbytes))
        return not torch.equal(_bits(mine), _bits(given))

    def edited_elements(self) -> tuple[Tensor, Tensor]:
        """Their places in row-major order, and their bits."""
        bits = _bits(self.parameter).flatten()
        places = (bits != _bits(self._staging.tensor).flatten()).nonzero().flatten()
        return places.cpu(), bits[places].cpu()

    def with_elements(self, places: Tensor, bits: Tensor) -> Tensor:
        """The servers' value with those replaced."""
        value = as_tensor(self.key.pull())
        _bits(value).view(-1)[places] = bits
        return value

    def set(self, value: Tensor, first: bool = False) -> None:
        refines = self.dtype in HALF_TYPES and not first
        master = as_tensor(self.key.pull_state("master")) if refines else None
        self.key.set(as_array(value))
        if master is not None:
            self.key.set_state("master", as_array(_refined(value, master)))

    def has_gradient(self) -> bool:
        gradient = self.parameter.grad
        if gradient is not None:
            check_dense(gradient, f'the gradient of the parameter "{self.key.name}"')
        return gradient is not None

    def take_mean(self, mean: Tensor, share: float) -> None:
        gradient = self.parameter.grad
        gradient.copy_(mean)
        if share != 1:
            gradient.mul_(share)
            self._weighted = weakref.ref(gradient)

    def has_share(self) -> bool:
        """Whether `take_mean` has weighted the gradient since the last step."""
        return (gradient := self._weighted()) is not None and gradient is self.parameter.grad

    def push(self, share: float) -> Op:
        gradient, staged = self.parameter.grad, self._staging.tensor
        self._weighted = lambda: None
        if gradient is None:
            staged.zero_()
        else:
            staged.copy_(gradient)
        if share != 1:
            staged.mul_(share)
        return Op("pushpull", self.key, self._staging.array)

    def abstain(self) -> Op:
        return Op("push", self.key)

    def pull(self) -> Op:
        return Op("pull", self.key, None, self._staging.array)

    def receive(self) -> None:
        """After the operation from `push` or `pull`."""
        self.parameter.copy_(self._staging.tensor)

    def withdraw(self) -> None:
        """In place of `receive`, after a refusal."""
        self._staging.tensor.copy_(self.parameter)

    def read_state(self) -> Entry:
        return self._entry(lambda plane: as_tensor(self.key.pull_state(plane)))

    def write_state(self, entry: Entry) -> None:
        for name, plane in self._planes().items():
            value = entry.get(name)
            value = torch.zeros(self.key.shape, device="cpu") if value is None else value.to_dense()
            self.key.set_state(plane, as_array(value.to("cpu", self.state_dtype())))
        if self.dtype in HALF_TYPES and entry.get("master") is not None:
            refined = _refined(as_tensor(self.key.pull()), entry["master"])
            self.key.set_state("master", as_array(refined))
        self._write_steps(entry)

    def check_state(self, entry: Entry) -> None:
        self._check_shapes(entry, lambda _, shape: shape == self.key.shape and "ids" not in entry)


class RowsPart(Part):
    """An embedding. Its state has a row for each of its "ids"."""

    parameter: Anchor

    def __init__(
        self,
        label: Label,
        anchor: Anchor,
        average: Callable[[Callable[[Part], bool]], None],
        give_up: Callable[[], None],
    ) -> None:
        super().__init__(label, anchor)
        self.rows = anchor.rows
        self.mode = self.rows.mode
        self._average = average
        self._give_up = give_up
        self._stand_in: Tensor | None = None
        self._held: Tensor | None = None

    @property
    def key(self) -> Table:
        assert self.rows.table
        return self.rows.table

    def gradient(self) -> RowGradient:
        gradient = self.parameter.grad
        return gradient if isinstance(gradient, RowGradient) else self.rows.gradient()

    def expect_gradient(self) -> None:
        """Clipping must see the other workers' rows, even if this one looks up none."""
        if self.parameter.requires_grad and self.parameter.grad is None:
            self.parameter.grad = self._stand_in = self.rows.gradient()

    def hold_gradient(self) -> None:
        """In a model of embeddings alone, DDP may put a view of its bucket in its place."""
        if isinstance(self.parameter.grad, RowGradient) or self.parameter.grad is None:
            self._held = self.parameter.grad

    def return_gradient(self) -> None:
        held, self._held = self._held, None
        if held is not None and not isinstance(self.parameter.grad, RowGradient):
            self.parameter.grad = held

    def has_gradient(self) -> bool:
        gradient = self.parameter.grad
        if gradient is self._stand_in:
            return bool(len(self.gradient().entries.ids))
        return gradient is not None

    def is_mean(self) -> bool:
        return self.gradient().entries.averaged

    def weighted(self, share: float) -> tuple[Tensor, Tensor]:
        """The ids and the rows of the gradient, times `share` unless averaging has seen to that."""
        entries = self.gradient().entries
        values = entries.values if share == 1 or entries.averaged else entries.values * share
        return entries.ids, values

    def push(self, share: float) -> Op:
        entries = self.gradient().entries
        if share == 1 and (shared := entries.shared):
            listed = entries.ids.numpy()
            return Op("push", self.key, shared.rows.numpy(), ids=listed, places=shared.places)
        ids, values = self.weighted(share)
        return Op("push", self.key, as_array(values), ids=ids.numpy())

    def abstain(self) -> Op:
        return Op("push", self.key, None, ids=[])

    def entries(self) -> tuple[Tensor, Tensor]:
        entries = self.gradient().entries
        return entries.ids, entries.values.cpu()

    def take_mean(self, entries: list[tuple[Tensor, Tensor]], share: float) -> None:
        """Makes the gradient the mean of the workers' `entries`, times `share`."""
        ids, total = add_up([(ids, values.to(self.state_dtype())) for ids, values in entries])
        self.parameter.grad = gradient = self.gradient()
        gradient.entries.runs = [
            (ids, total.mul_(share / len(entries)).to(gradient.device, self.dtype))
        ]
        gradient.entries.averaged = True

    def average_like_ddp(self) -> None:
        if self.ddp() is not None:
            self._average(lambda part: isinstance(part, RowsPart) and part.ddp() is not None)

    def average_beside_ddp(self, clipped: Sequence[Tensor]) -> None:
        """By its own rows each worker would scale a DDP model's gradients differently."""
        if not self.is_mean() and not ddp_parameters().isdisjoint(clipped):
            given = set(clipped)
            self._average(lambda part: isinstance(part, RowsPart) and part.parameter in given)

    def give_up(self) -> None:
        self._give_up()

    def across_tables(self, change: Callable[[], None], leads: bool) -> None:
        """Keeps the settings and the state while the rows get a new table."""
        assert self.sent
        entry = self.read_state() if leads else None
        change()
        self.key.set_updater(self.sent)
        if entry:
            self.write_state(entry)

    def read_state(self) -> Entry:
        ids = written_ids(self.key)

        def read(plane: Plane) -> Tensor:
            return as_tensor(self.key.pull_state(plane, ids.numpy()))

        entry = self._entry(read)
        return entry | {"ids": ids} if entry else entry

    def write_state(self, entry: Entry) -> None:
        written = written_ids(self.key)

        def rows_of(name: str) -> tuple[Tensor, Tensor]:
            ids, values = self._rows_of(entry, name)
            if not any(self.rows.lifetime):
                return ids, values
            exists = torch.isin(ids, written)  # A write would bring the others back.
            return ids[exists], values[exists.to(values.device)]

        for name, plane in self._planes().items():
            ids, values = rows_of(name)
            others = written[~torch.isin(written, ids)]
            zeros = torch.zeros((), device="cpu").expand(len(others), *self._row_shape(name))
            self._write_plane(plane, others, zeros)
            self._write_plane(plane, ids, values)
        if self.dtype in HALF_TYPES:
            ids, master = rows_of("master")
            values = self.rows.read(self.key.pull, ids, self.dtype)
            self._write_plane("master", ids, _refined(values, master))
        self._write_steps(entry)

    def check_state(self, entry: Entry) -> None:
        ids = entry.get("ids")

        def fits(name: str, shape: torch.Size) -> bool:
            has_ids = ids is None or (ids.dtype == torch.int64 and ids.shape == shape[:1])
            return bool(has_ids and shape and shape[1:] == self._row_shape(name))

        self._check_shapes(entry, fits)

    def _row_shape(self, name: str) -> tuple[int, ...]:
        """Of what the state of this name has for one id."""
        return () if self._planes().get(name) == "row_state" else (self.rows.width,)

    def _rows_of(self, entry: Entry, name: str) -> tuple[Tensor, Tensor]:
        """The state of an nn.Embedding has no ids: its rows count from 0."""
        values = entry.get(name)
        if values is None:
            return torch.arange(0, device="cpu"), torch.empty(
                0, *self._row_shape(name), device="cpu"
            )
        return entry.get("ids", torch.arange(len(values))).cpu(), values.to_dense()

    def _write_plane(self, plane: Plane, ids: Tensor, values: Tensor) -> None:
        for piece in self.rows.pieces(len(ids)):
            rows = as_array(values[piece].to("cpu", self.state_dtype()))
            self.key.set_state(plane, ids[piece].numpy(), rows)


def _bits(tensor: Tensor) -> Tensor:
    return tensor.detach().view(_INTEGERS[tensor.element_size()])


def _refined(value: Tensor, master: Tensor) -> Tensor:
    """A master copy of a 16-bit value: the old one, wherever that still rounds to it."""
    value, master = value.cpu(), master.cpu()
    return torch.where(master.to(value.dtype) == value, master.float(), value.float())
