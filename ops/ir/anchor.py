"""What an operation with kernels of its own must provide."""

import abc
from collections.abc import Sequence
from typing import ClassVar

import torch

from ...layouts import DataType
from .operation import Operation, Reader
from .pointwise import Pointwise
from .tensor import Tensor


class Anchor(Operation):
    """An operation with a main loop of its own. A fusion group has at most one, with pointwise work around it."""

    prologue_ports: ClassVar[tuple[str, ...]] = ()
    """The inputs that its kernels can compute as they load them."""

    @property
    @abc.abstractmethod
    def label(self) -> str:
        """The operation's word in kernel names, such as "fprop"."""

    @property
    @abc.abstractmethod
    def operand_type(self) -> DataType:
        """The type in which its kernels take their operands."""

    @property
    @abc.abstractmethod
    def blend(self) -> Pointwise:
        """The first step of the epilogue, which turns a kernel's accumulator into the first output."""

    @property
    def bands(self) -> Sequence[Sequence[int]]:
        """The result's axes, as its kernels group them. An epilogue can reduce over whole bands, if there are any."""
        return ()

    def free_axes(self, port: str) -> Sequence[int]:
        """The axes of one of its tensors whose extents its kernels can take at run time, as that of the batch."""
        return ()

    def with_zeros_around(self, padded: Tensor, x: Tensor, before: Sequence[int], after: Sequence[int]) -> "Anchor":
        """The same operation on x, if it can supply the zeros that make its operand `padded` of x. Otherwise itself."""
        return self

    @abc.abstractmethod
    def evaluate(self, read: Reader) -> tuple[torch.Tensor, ...]:
        """The operation's meaning in plain torch, by which its kernels are judged."""
