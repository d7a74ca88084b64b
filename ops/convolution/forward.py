"""Forward convolution: its checks and its meaning."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F

from ...layouts import DataType
from ...layouts.dtypes import convert
from ...layouts.errors import BadParamError, NotSupportedError
from ..operation import Operation, OperationType, Reader
from ..pointwise.operation import Pointwise
from ..products import operand_type
from ..tensor import Tensor
from .descriptor import ConvDesc
from .problem import Problem

_ACCUMULATOR_ID = -(2**62)  # it lives in registers, so one id serves every convolution


@dataclass(frozen=True)
class ConvolutionForward(Operation):
    """y = alpha * conv(x, w) + beta * y."""

    type = OperationType.CONVOLUTION_FORWARD
    output_ports = ("y",)

    desc: ConvDesc
    x: Tensor
    w: Tensor
    y: Tensor
    alpha: float = 1.0
    beta: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            expected, operands = self.problem.y_shape, self.operand_type
        except (BadParamError, NotSupportedError) as error:
            raise type(error)(f"{self.describe()}: {error}") from None
        self.require_shape("y", expected)
        if self.beta and self.y.is_virtual:
            raise self.refuse(f"beta is {self.beta}, expected 0: virtual {self.y.name} has no earlier contents")
        if self.y.data_type is DataType.BOOLEAN:
            raise self.refuse(f"y ({self.y.name}) is BOOLEAN, expected a numeric type for {operands} data")

    @property
    def tag(self) -> str:
        return "ConvFwd"

    @cached_property
    def problem(self) -> Problem:
        return Problem(self.desc, self.x, self.w)

    @property
    def operand_type(self) -> DataType:
        return operand_type(self.x, self.w, self.desc.compute_type)

    @cached_property
    def blend(self) -> Pointwise:
        """From the accumulator, which is its x, to y."""
        accumulator = Tensor.scratch(_ACCUMULATOR_ID, self.y.shape, self.operand_type.register_type)
        return Pointwise.blend(accumulator, self.y, self.alpha, self.beta)

    def evaluate(self, read: Reader) -> tuple[torch.Tensor, ...]:
        problem, accumulator = self.problem, self.blend.x
        x, w = (convert(read(tensor), self.operand_type) for tensor in (self.x, self.w))
        # float64 holds integer sums exactly, and keeps a GPU from using TF32.
        dtype = torch.float32 if accumulator.data_type is DataType.FLOAT and x.is_cpu else torch.float64
        x = x.to(dtype).flatten(1, problem.channel_axes[-1])
        w = w.to(dtype).flatten(0, problem.filter_axes[-1])
        if self.desc.flips:
            w = w.flip(list(range(2, w.ndim)))
        padding = [side for window in reversed(problem.windows) for side in (window.pre_padding, window.post_padding)]
        total = (F.conv1d, F.conv2d, F.conv3d)[len(problem.windows) - 1](
            F.pad(x, padding),
            w,
            stride=[window.stride for window in problem.windows],
            dilation=[window.dilation for window in problem.windows],
            groups=problem.groups,
        )
        if accumulator.data_type is DataType.INT32:
            total = total.round().long()  # and from there it wraps, like the kernels' accumulators
        total = total.to(accumulator.data_type.dtype).reshape(self.y.shape)
        return self.blend.evaluate(lambda tensor: total if tensor is accumulator else read(tensor))
