"""Convolution and its two gradients: their checks and their meaning.

All three relate the same x, w and y, and differ in which one they write. So dx is `x`, dw is `w` and dy is `y`.
"""

import abc
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn import grad

from ...layouts import DataType
from ..gemm.operand_types import host_operands, host_sums, operand_type
from ..gemm.problem import ChannelProduct, ConvAxis, ImplicitGemmProblem, Product
from ..ir.operation import OperationType, Reader
from ..ir.pointwise import Pointwise
from ..ir.tensor import Tensor
from ..passes.group import Group
from .descriptor import ConvDesc, Window
from .problem import Problem


@dataclass(frozen=True)
class Convolution(Product):
    """A convolution in any of its three directions: output = alpha * result + beta * output."""

    desc: ConvDesc
    x: Tensor
    w: Tensor
    y: Tensor
    alpha: float = 1.0
    beta: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        with self.naming_errors():
            expected = self.problem.y_shape
            operands = self.operand_type
        self.require_shape("y", expected, self.problem.filter_count_hint(self.y))
        output = self.output_tensor
        if self.beta and output.is_virtual:
            raise self.refuse(f"beta is {self.beta}, expected 0: virtual {output.name} has no earlier contents")
        if output.data_type is DataType.BOOLEAN:
            raise self.refuse(f"{output.name} is BOOLEAN, expected a numeric type for {operands} data")

    @cached_property
    def problem(self) -> Problem:
        return Problem(self.desc, self.x, self.w)

    @property
    def operand_type(self) -> DataType:
        first, second = self.inputs
        return operand_type(first, second, self.desc.compute_type)

    @cached_property
    def blend(self) -> Pointwise:
        return Pointwise.blend(self.operand_type.register_type, self.output_tensor, self.alpha, self.beta)

    @property
    def bands(self) -> Sequence[Sequence[int]]:
        return [0, *self.problem.spatial_axes], self.problem.channel_axes

    def free_axes(self, port: str) -> Sequence[int]:
        return () if port == "w" else (0,)

    def gemm_problem(self, group: Group) -> ImplicitGemmProblem:
        problem = self.problem
        return ImplicitGemmProblem(
            group.behind_views(self.x),
            group.behind_views(self.w),
            self.blend,
            self.operand_type,
            x_axes=[[0], *problem.axes_3d, problem.channel_axes],
            w_axes=[problem.spatial_axes, problem.filter_axes, [problem.filter_axes.stop]],
            conv_axes=(ConvAxis.identity(problem.N), *map(Window.forward_axis, problem.windows_3d)),
            groups=problem.groups,
            flips=self.desc.flips,
            w_is_weights=True,
        )

    def with_zeros_around(
        self, padded: Tensor, x: Tensor, before: Sequence[int], after: Sequence[int]
    ) -> "Convolution":
        first = self.problem.spatial_axes[0]
        is_spatial = not any((*before[:first], *after[:first])) and min(*before, *after) >= 0
        keeps_vectors = x.vector_dimension in (-1, first - 1)
        if self.x.view_key != padded.view_key or "x" in self.written or not (is_spatial and keeps_vectors):
            return self
        if x.data_type is not self.w.data_type and not x.is_virtual:  # only a virtual operand is rounded to match
            return self
        windows = self.problem.windows
        pre = tuple(window.pre_padding + more for window, more in zip(windows, before[first:], strict=True))
        post = tuple(window.post_padding + more for window, more in zip(windows, after[first:], strict=True))
        return replace(self, x=x, desc=replace(self.desc, pre_padding=pre, post_padding=post))

    def evaluate(self, read: Reader) -> tuple[torch.Tensor, ...]:
        total = self._in_torch(*host_operands(self.operand_type, *map(read, self.inputs)))
        total = host_sums(total, self.operand_type).reshape(self.output_tensor.shape)
        return self.blend.evaluate(lambda tensor: total if tensor is self.blend.x else read(tensor))

    @abc.abstractmethod
    def _in_torch(self, first: torch.Tensor, second: torch.Tensor, /) -> torch.Tensor:
        """The result before blending, from the two inputs in the order x, w, y."""

    def _image(self, values: torch.Tensor) -> torch.Tensor:
        """x or y with any group axis merged into the channels, as torch takes it."""
        return values.flatten(1, self.problem.channel_axes[-1])

    def _padded(self, x: torch.Tensor, sign: int = 1) -> torch.Tensor:
        """x with the convolution's padding added, or with a sign of -1 taken off."""
        padding = []
        for window in reversed(self.problem.windows):
            padding += [sign * window.pre_padding, sign * window.post_padding]
        return F.pad(x, padding)

    def _oriented(self, w: torch.Tensor) -> torch.Tensor:
        """w with its taps flipped if the mode asks for that, since torch only correlates."""
        return w.flip(list(range(-len(self.problem.windows), 0))) if self.desc.flips else w

    def _filter(self, w: torch.Tensor) -> torch.Tensor:
        """w as torch takes it: oriented, and with any group axis merged into the filters."""
        return self._oriented(w.flatten(0, self.problem.filter_axes[-1]))

    @property
    def _options(self) -> dict[str, Any]:
        windows = self.problem.windows
        strides, dilations = [w.stride for w in windows], [w.dilation for w in windows]
        return {"stride": strides, "dilation": dilations, "groups": self.problem.groups}


class ConvolutionForward(Convolution, ChannelProduct):
    """The forward convolution (fprop): y from x and w."""

    type = OperationType.CONVOLUTION_FORWARD
    written = ("y",)
    prologue_ports = ("x",)
    label = "fprop"

    @property
    def tag(self) -> str:
        return "ConvFwd"

    def _in_torch(self, x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        convolve = (F.conv1d, F.conv2d, F.conv3d)[len(self.problem.windows) - 1]
        return convolve(self._padded(self._image(x)), self._filter(w), **self._options)


class ConvolutionBackwardData(Convolution, ChannelProduct):
    """The data gradient (dgrad): dx from w and dy.

    Several sizes of x fit one strided y, so x's descriptor decides. What no tap reaches is zero.
    """

    type = OperationType.CONVOLUTION_BACKWARD_DATA
    written = ("x",)
    prologue_ports = ("y",)
    label = "dgrad"

    @property
    def tag(self) -> str:
        return "ConvBwdData"

    def gemm_problem(self, group: Group) -> ImplicitGemmProblem:
        """The dgrad as an fprop of dy, by the flipped filter with its filters and channels exchanged."""
        forward = super().gemm_problem(group)
        taps, filters, channels = forward.w_axes
        return replace(
            forward,
            x=group.behind_views(self.y),
            w_axes=[taps, channels, filters],
            conv_axes=(forward.conv_axes[0], *map(Window.backward_axis, self.problem.windows_3d)),
            flips=not forward.flips,
            backward=True,
            w_is_weights=False,
        )

    def _in_torch(self, w: torch.Tensor, dy: torch.Tensor) -> torch.Tensor:
        problem = self.problem
        gradient = (grad.conv1d_input, grad.conv2d_input, grad.conv3d_input)[len(problem.windows) - 1]
        padded_shape = [problem.N, problem.C, *(window.padded_size for window in problem.windows)]
        return self._padded(gradient(padded_shape, self._filter(w), self._image(dy), **self._options), -1)


class ConvolutionBackwardFilter(Convolution):
    """The filter gradient (wgrad): dw from x and dy."""

    type = OperationType.CONVOLUTION_BACKWARD_FILTER
    written = ("w",)
    prologue_ports = ("x", "y")
    label = "wgrad"

    @property
    def tag(self) -> str:
        return "ConvBwdFilter"

    @property
    def bands(self) -> Sequence[Sequence[int]]:
        return ()

    def _in_torch(self, x: torch.Tensor, dy: torch.Tensor) -> torch.Tensor:
        problem = self.problem
        gradient = (grad.conv1d_weight, grad.conv2d_weight, grad.conv3d_weight)[len(problem.windows) - 1]
        shape = [problem.K, problem.group_channels, *(window.taps for window in problem.windows)]
        return self._oriented(gradient(self._padded(self._image(x)), shape, self._image(dy), **self._options))
