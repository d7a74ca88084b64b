"""Resampling: its checks and its meaning."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from ...layouts import DataType
from ...layouts.dtypes import convert, promote
from ...layouts.errors import NotSupportedError
from ..ir.anchor import Anchor
from ..ir.formula import Composite, Formula
from ..ir.operation import OperationType, Reader
from ..ir.pointwise import Pointwise
from ..ir.tensor import Tensor
from . import in_torch
from .descriptor import ResampleDesc, ResampleMode

MAX_SIZE = 2**29 - 2**14  # the kernel adds up to four of these in 32 bits, with room for a tile


@dataclass(frozen=True, kw_only=True)
class Resample(Anchor, Composite):
    """A pooling or an interpolation, in either direction.

    output = alpha * result + beta * output. `idx` is each maximum's row-major position inside its window.
    """

    desc: ResampleDesc
    idx: Tensor | None = None
    alpha: float = 1.0
    beta: float = 0.0

    @property
    def source(self) -> Tensor:
        """The tensor that is resampled: x forward, and dy backward."""
        return self.ports[self.prologue_ports[0]]

    @property
    def label(self) -> str:
        method = self.desc.mode.name.lower().partition("_")[0]
        return f"{method}_backward" if self.type is OperationType.RESAMPLE_BWD else method

    @property
    def operand_type(self) -> DataType:
        return self.source.data_type

    @property
    def working_type(self) -> DataType:
        """The type of the sums, FLOAT or DOUBLE. An integer compute type gets one that holds the source's values."""
        compute_type, source = self.desc.compute_type, self.source.data_type
        if not compute_type.is_float and source in (DataType.INT32, DataType.INT64):
            return DataType.DOUBLE
        return promote(compute_type, DataType.FLOAT)

    @cached_property
    def blend(self) -> Pointwise:
        return Pointwise.blend(self.working_type, self.output_tensor, self.alpha, self.beta)

    @property
    def bands(self) -> Sequence[Sequence[int]]:
        return [0, *range(2, len(self.source.shape))], [1]

    def free_axes(self, port: str) -> Sequence[int]:
        return (0,)

    @property
    def sizes(self) -> list[tuple[int, int]]:
        """Along each spatial axis, the extents of the forward operation's input and output."""
        pairs = zip(self.source.shape[2:], self.output_tensor.shape[2:], strict=True)
        return [(b, a) if self.type is OperationType.RESAMPLE_BWD else (a, b) for a, b in pairs]

    @property
    def window(self) -> tuple[int, ...]:
        """A pooling's taps along each axis. Adaptive windows all count as the largest."""
        if self.desc.adaptive:
            return tuple(in_torch.adaptive_window(inputs, outputs) for inputs, outputs in self.sizes)
        return tuple(map(int, self.desc.window_dim))

    def _check_source_steps(self) -> None:
        steps = self.desc.source_steps
        if len(steps) != len(self.sizes):
            raise self.refuse(f"source_steps has {len(steps)} values, expected one for each of {len(self.sizes)} axes")
        for axis, (step, (inputs, outputs)) in enumerate(zip(steps, self.sizes, strict=True)):
            if (outputs - 1) * step >= inputs:
                raise self.refuse(
                    f"on spatial axis {axis}, {outputs} outputs that are {step} apart run past the {inputs} inputs"
                )

    def _check(self, x_port: str, y_port: str) -> None:
        """Raise unless the ports on the input's side and on the output's side suit the descriptor."""
        x, y, desc = self.ports[x_port], self.ports[y_port], self.desc
        count = desc.spatial_dim_count
        if len(x.shape) not in ([count + 2] if count else [3, 4, 5]):
            raise self.refuse(
                f"{x_port} ({x.name}) has dim {list(x.shape)}, expected [N, C] and {count or '1 to 3'} spatial axes"
            )
        sizes = desc.output_sizes(x.shape[2:]) if count else (y.shape + (1,) * 3)[2 : len(x.shape)]
        if min(sizes) < 1:
            raise self.refuse(
                f"the window {list(desc.window_dim)} does not fit the padded {list(x.shape[2:])} of {x.name}"
            )
        if (
            largest := max(*x.shape[2:], *sizes, *desc.spatial_stride, *desc.reaches, math.prod(desc.window_dim))
        ) > MAX_SIZE:
            raise NotSupportedError(
                f"{self.describe()}: a spatial size, a stride or the window's volume is {largest}, "
                f"and the limit is {MAX_SIZE}"
            )
        self.require_shape(y_port, x.shape[:2] + sizes)
        self.require_shape("idx", y.shape)
        if desc.source_steps:
            self._check_source_steps()
        if self.source.is_by_value:
            raise self.refuse(f"{self.source.name} is by-value, expected a tensor in memory")
        if self.beta and self.output_tensor.is_virtual:
            raise self.refuse(
                f"beta is {self.beta}, expected 0: virtual {self.output_tensor.name} has no earlier contents"
            )
        if self.idx:
            if desc.mode is not ResampleMode.MAXPOOL:
                raise self.refuse(f"idx ({self.idx.name}) is set, but only MAXPOOL has an index")
            dtype, positions = self.idx.data_type.dtype, math.prod(self.window)
            if dtype.is_floating_point or dtype == torch.bool or positions > torch.iinfo(dtype).max + 1:
                raise self.refuse(
                    f"idx ({self.idx.name}) is {self.idx.data_type}, "
                    f"expected an integer type that holds {positions} positions"
                )

    def _blended(self, result: torch.Tensor, read: Reader) -> torch.Tensor:
        """alpha * result + beta * output, for the evaluator."""
        result = result.to(self.working_type.dtype)
        return self.blend.evaluate(lambda tensor: result if tensor is self.blend.x else read(tensor))[0]


@dataclass(frozen=True, kw_only=True)
class ResampleForward(Resample):
    """Pool or interpolate x into y."""

    type = OperationType.RESAMPLE_FWD
    written = ("y", "idx")
    prologue_ports = ("x",)

    x: Tensor
    y: Tensor | None = None
    """May be left out if only the index is wanted."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("x", "y" if self.y else "idx")

    def expand(self, formula: Formula) -> None:
        if self.y:
            formula.add(self)
            return
        index = self.output_tensor
        formula.add(
            replace(self, y=formula.scratch.tensor(index.shape, self.working_type, index.layout.order), beta=0.0)
        )

    @property
    def tag(self) -> str:
        return "Resample_fwd"

    def evaluate(self, read: Reader) -> tuple[torch.Tensor, ...]:
        x = convert(read(self.x), self.working_type).double()
        if self.desc.mode is not ResampleMode.MAXPOOL:
            return (self._blended(in_torch.linear(self.desc, x, self.output_tensor.shape[2:]), read),)
        largest, index = in_torch.max_pool(self.desc, x, self.output_tensor.shape[2:])
        if len(self.outputs) == 1:
            return (self._blended(largest, read),)
        return self._blended(largest, read), index


@dataclass(frozen=True, kw_only=True)
class ResampleBackward(Resample):
    """The gradient dx of a pooling or an interpolation, from dy.

    MAXPOOL needs `idx`, or else `x` to find it again. y is accepted, as in cuDNN, and never read.
    """

    type = OperationType.RESAMPLE_BWD
    written = ("dx",)
    prologue_ports = ("dy",)

    dy: Tensor
    dx: Tensor
    x: Tensor | None = None
    y: Tensor | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("dx", "dy")
        self.require_shape("x", self.dx.shape)
        self.require_shape("y", self.dy.shape)
        if self.desc.mode is ResampleMode.MAXPOOL and not self.idx:
            self.require_ports("MAXPOOL without idx", "x")

    @property
    def tag(self) -> str:
        return "Resample_bwd"

    def expand(self, formula: Formula) -> None:
        index = self.idx
        if self.desc.mode is ResampleMode.MAXPOOL and self.x and not index:
            narrowest = DataType.INT8 if math.prod(self.window) <= 128 else DataType.INT32
            index = formula.scratch.tensor(self.dy.shape, narrowest, self.dy.layout.order)
            ResampleForward(desc=self.desc, x=self.x, idx=index).expand(formula)
        formula.add(replace(self, idx=index, x=None, y=None))

    def evaluate(self, read: Reader) -> tuple[torch.Tensor, ...]:
        dy = convert(read(self.dy), self.working_type).double()
        index = read(self.idx) if self.idx else None
        return (self._blended(in_torch.gradient(self.desc, dy, index, self.dx.shape), read),)
