"""A dense parameter whose value the servers keep."""

from __future__ import annotations

from torch import Tensor

from .. import Node, Op
from ._common import HALF_TYPES, Mode, Staging, check_dense, check_on_cpu


class Weights:
    """A parameter and its key, which is in row-major order whatever the parameter's strides.

    A step's gradient goes out through the staging memory, and the new value comes back there.
    """

    def __init__(self, node: Node, name: str, parameter: Tensor, mode: Mode) -> None:
        self.key = node.declare(
            name,
            tuple(parameter.shape),
            parameter.dtype,
            mode=mode,
            needs_init=True,
            master_copy=parameter.dtype in HALF_TYPES,
        )
        self.mode = mode
        self.parameter = parameter
        self._staging = Staging(node, parameter)
        self.nbytes = self._staging.array.nbytes
        self._unedited: tuple[int, int] | None = None

    def check(self) -> None:
        what = f'the parameter "{self.key.name}"'
        check_on_cpu(self.parameter, what)
        if self.parameter.grad is not None:
            check_dense(self.parameter.grad, f"the gradient of {what}")

    def publish_edit(self) -> None:
        """Gives the servers the parameter, if the program has changed it since they gave it."""
        if self._stamp() != self._unedited:
            self._staging.tensor.copy_(self.parameter)
            self.key.set(self._staging.array)
            self.mark_unedited()

    def step(self) -> Op | None:
        """The step's operation; a frozen parameter has none."""
        array = self._staging.array
        if self.parameter.grad is not None:
            self._staging.tensor.copy_(self.parameter.grad)
            return Op("pushpull", self.key, array, array)
        if not self.parameter.requires_grad:
            return None
        # Other workers may have a gradient.
        return Op("pushpull", self.key, None, array) if self.mode == "sync" else self.pull()

    def pull(self) -> Op:
        return Op("pull", self.key, None, self._staging.array)

    def receive(self) -> None:
        """After the operation from `step` or `pull`."""
        self.parameter.copy_(self._staging.tensor)

    def mark_unedited(self) -> None:
        """Only after all have received, since views of one tensor share its version."""
        self._unedited = self._stamp()

    def _stamp(self) -> tuple[int, int]:
        return self.parameter._version, self.parameter.data_ptr()
