"""Slices, expansion and pixel shuffles: the operations that their readers can follow in place."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...layouts import Layout
from ...layouts.errors import BadParamError, NotSupportedError
from ..ir.formula import Formula
from ..ir.operation import OperationType
from ..ir.tensor import Tensor
from ..ir.view import View
from .gather import AxisMap, Remap


@dataclass(frozen=True)
class Slice(View):
    """Along each axis, y takes the positions `range(start, stop, step)` of x. A negative step runs backwards."""

    type = OperationType.SLICE

    start: tuple[int, ...]
    stop: tuple[int, ...]
    step: tuple[int, ...] = ()
    """Empty for steps of 1."""

    def __post_init__(self) -> None:
        super().__post_init__()
        with self.naming_errors():
            shape = tuple(map(len, self.ranges))
        self.require_shape("y", shape)

    @property
    def tag(self) -> str:
        return "Slice"

    @property
    def ranges(self) -> list[range]:
        return slice_ranges(self.x, self.start, self.stop, self.step or (1,) * len(self.x.shape))

    def stretch_along(self, axis: int) -> range | None:
        ranges = self.ranges
        picked = ranges.pop(axis)
        are_whole = ranges == [range(extent) for other, extent in enumerate(self.x.shape) if other != axis]
        return picked if are_whole and picked.step == 1 and self.x.data_type is self.y.data_type else None

    def of(self, x: Tensor) -> Tensor | None:
        view: Tensor | None = x
        for axis, picked in enumerate(self.ranges):
            view = view and view.sliced(axis, picked)
        return view

    def copy_from(self, x: Tensor, formula: Formula) -> None:
        formula.add(Remap(x, self.y, tuple(AxisMap(picked.start, picked.step) for picked in self.ranges)))


def slice_ranges(x: Tensor, start: Sequence[int], stop: Sequence[int], step: Sequence[int]) -> list[range]:
    """The positions that a slice takes along each axis. Raises BadParamError if any is empty or leaves x."""
    for name, values in (("start", start), ("stop", stop), ("step", step)):
        if len(values) != len(x.shape):
            raise BadParamError(f"{name} is {list(values)}, expected {len(x.shape)} values, one per axis of {x.name}")
    ranges = []
    for axis, (extent, first, end, distance) in enumerate(zip(x.shape, start, stop, step, strict=True)):
        what = f"the slice {first}:{end}:{distance} of {x.name} on axis {axis}"
        if not distance:
            raise BadParamError(f"{what} has a step of 0")
        if not (0 <= first < extent and -1 <= end <= extent):
            raise BadParamError(f"{what} is out of range; the axis has {extent} elements")
        if not (picked := range(first, end, distance)):
            raise BadParamError(f"{what} is empty, expected at least one element")
        ranges.append(picked)
    return ranges


@dataclass(frozen=True)
class Expand(View):
    """y repeats x along the axes on which x has one element."""

    type = OperationType.EXPAND

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.x.shape) == len(self.y.shape):
            for axis, (own, wanted) in enumerate(zip(self.x.shape, self.y.shape, strict=True)):
                if own not in (1, wanted):
                    raise self.refuse(f"{self.x.name} has {own} on axis {axis}, expected 1 or {wanted}")
        self.require_broadcast("x", self.y.shape)

    @property
    def tag(self) -> str:
        return "Expand"

    def of(self, x: Tensor) -> Tensor:
        return x.rearranged(x.layout.broadcast_to(self.y.shape))


@dataclass(frozen=True)
class PixelShuffle(View):
    """Between `[..., C * r * r, H, W]` and `[..., C, H * r, W * r]`, in either direction, as torch orders them."""

    type = OperationType.PIXEL_SHUFFLE

    def __post_init__(self) -> None:
        super().__post_init__()
        with self.naming_errors():
            shape = shuffled_shape(self.x, self.factor, self.is_inverse)
        self.require_shape("y", shape)

    @property
    def tag(self) -> str:
        return "PixelShuffle"

    @property
    def is_inverse(self) -> bool:
        """Whether pixels become channels."""
        return self.y.shape[-1] < self.x.shape[-1]

    @property
    def factor(self) -> int:
        narrow, wide = sorted((self.x.shape[-1], self.y.shape[-1]))
        return wide // narrow

    def of(self, x: Tensor) -> Tensor | None:
        c, r = len(x.shape) - 3, self.factor
        try:
            if self.is_inverse:  # to C, H, i, W, j
                split: Layout = x.layout.split(c + 2, self.y.shape[-1]).split(c + 1, self.y.shape[-2])
                axes = [[c, c + 2, c + 4], [c + 1], [c + 3]]
            else:  # to C, i, j, H, W
                split = x.layout.split(c, self.y.shape[c]).split(c + 1, r)
                axes = [[c], [c + 3, c + 1], [c + 4, c + 2]]
        except NotSupportedError:  # the vectors of NCHW_VECT_C end inside a pixel's channels
            return None
        return x.rearranged(split.merge([*([axis] for axis in range(c)), *axes]))


def shuffled_shape(x: Tensor, factor: int, is_inverse: bool) -> tuple[int, ...]:
    """The shape of a pixel shuffle's result. Raises BadParamError if the factor does not divide x."""
    rank = len(x.shape)
    if rank < 3:
        raise BadParamError(f"{x.name} has dim {list(x.shape)}, expected at least the axes C, H and W")
    divisors = {rank - 2: factor, rank - 1: factor} if is_inverse else {rank - 3: factor**2}
    for axis, divisor in divisors.items():
        if x.shape[axis] % divisor:
            raise BadParamError(f"{x.name} has {x.shape[axis]} on axis {axis}, expected a multiple of {divisor}")
    *batch, channels, height, width = x.shape
    if is_inverse:
        return (*batch, channels * factor**2, height // factor, width // factor)
    return (*batch, channels // factor**2, height * factor, width * factor)
