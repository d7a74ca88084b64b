"""A matmul whose operands both have the summed axis outermost, as a linear layer's weight gradient does.

That is the filter gradient of a 1x1 convolution over a row of K pixels, whose kernel reads both operands where they lie
and splits the sum among the SMs.
"""

import math
from dataclasses import replace

from ...engine.protocol import Candidate, Declined, Engine
from ...ir.pointwise import Pointwise
from ...ir.pointwise_modes import PointwiseMode
from ...ir.tensor import Scratch, Tensor
from ...matmul.operation import MatMul
from ...passes.group import Group
from ...program.device import Device
from ...program.program import Step
from ..descriptor import ConvDesc
from ..hopper_wgrad.engine import HOPPER_FILTER_GRADIENT as _INNER
from ..hopper_wgrad.plan import Config
from ..operations import ConvolutionBackwardFilter


def _as_filter_gradient(group: Group) -> Group:
    product = group.anchor_as(MatMul)
    a, b = group.behind_views(product.a), group.behind_views(product.b)
    if math.prod(product.c.shape[:-2]) > 1:
        raise Declined("it takes no batch")
    if a.layout.run(len(a.shape) - 2) == 1 or b.layout.run(len(b.shape) - 1) == 1:
        raise Declined("it is for an a whose columns are contiguous and a b whose rows are")
    if group.prologue_of(a) or group.prologue_of(b):
        raise Declined("it takes no prologue")
    if not all(isinstance(op, Pointwise) and op.desc.mode is not PointwiseMode.GEN_INDEX for op in group.epilogue):
        raise Declined("its epilogue takes neither reductions nor indices")

    def as_filter(matrix: Tensor) -> Tensor:
        return _with_axes(matrix, -2, -1, None)

    x, dy = _with_axes(b, None, -1, -2), _with_axes(a, None, -2, -1)
    anchor = ConvolutionBackwardFilter(ConvDesc(product.desc.compute_type), x, as_filter(product.c), dy)
    epilogue = tuple(operation.with_tensors(as_filter) for operation in group.epilogue)
    return Group(anchor, epilogue, tuple(map(as_filter, group.stored)), anchor.w.shape)


def _with_axes(matrix: Tensor, *axes: int | None) -> Tensor:
    """The same elements along these of its axes. None adds one of extent 1."""
    if matrix.vector_count > 1 or matrix.arrangement:
        raise Declined(f"{matrix.name} has several strides along one axis")
    pairs = [(1, 1) if axis is None else (matrix.dim[axis], matrix.stride[axis]) for axis in axes]
    dim, stride = zip(*pairs, strict=True)
    return replace(matrix, dim=dim, stride=stride)


def candidates(group: Group, device: Device) -> list[Candidate]:
    return list(_INNER.candidates(_as_filter_gradient(group), device))


def lower(group: Group, config: Config, device: Device, scratch: Scratch) -> list[Step]:
    return list(_INNER.lower(_as_filter_gradient(group), config, device, scratch))


def check(group: Group, config: Config, device: Device) -> None:
    assert _INNER.check
    _INNER.check(_as_filter_gradient(group), config, device)


TRANSPOSED_MATMUL = Engine(
    "transposed_matmul", (MatMul,), Config, candidates, lower, _INNER.knobs, check, portable=False
)
