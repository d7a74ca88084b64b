"""Builders for tensors and for the descriptors of operations."""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch

from ..layouts import DataType, fields
from ..layouts.algebra import packed_strides
from ..layouts.dtypes import scalar
from ..layouts.errors import BadParamError, NotSupportedError
from ..ops.convolution.descriptor import ConvDesc, ConvolutionMode
from ..ops.pointwise.descriptor import NanPropagation, PointwiseDesc, PointwiseMode
from ..ops.tensor import Tensor, TensorReordering, tensor_id, tensor_name
from .builder import Builder


class TensorBuilder(Builder):
    """Needs an id, dims and a data type."""

    def set_id(self, uid: int | str) -> Self:
        """A non-negative integer or one character. Descriptors with the same id are the same tensor."""
        return self._set(id=uid)

    def set_data_type(self, data_type: DataType | torch.dtype) -> Self:
        return self._set(data_type=data_type)

    def set_dim(self, dim: Sequence[int]) -> Self:
        """Sizes in logical order (N, C, spatial axes), whatever the layout. A vectorised axis counts vectors."""
        return self._set(dim=dim)

    def set_stride(self, stride: Sequence[int]) -> Self:
        """In elements, or in vectors if the tensor is vectorised. The default is packed row-major."""
        return self._set(stride=stride)

    def set_alignment(self, alignment: int) -> Self:
        """Promise that the address is a multiple of this many bytes. `execute` holds the tensor to it."""
        return self._set(alignment=alignment)

    def set_virtual(self, virtual: bool = True) -> Self:
        """An intermediate result that the caller never binds."""
        return self._set(virtual=virtual)

    def set_by_value(self, by_value: bool = True) -> Self:
        """A scalar that is bound as a Python number."""
        return self._set(by_value=by_value)

    def set_const_value(self, value: float) -> Self:
        """A scalar that is fixed now, and never bound."""
        return self._set(const_value=value)

    def set_vector_count_and_dimension(self, count: int, dimension: int) -> Self:
        """Lanes per vector and the axis that they belong to: (32, 1) for NCHW_VECT_C, and (1, -1) for none."""
        return self._set(vector_count=count, vector_dimension=dimension)

    def set_reorder_type(self, reorder_type: TensorReordering) -> Self:
        """Declare that the buffer is already in cuDNN's order, as `reorder_filter_and_bias_int8x32` leaves it."""
        return self._set(reorder_type=reorder_type)

    def set_ragged_offset(self, offsets: Tensor) -> Self:
        raise NotSupportedError("ragged tensors are not supported; pad each batch entry to one length")

    def clone_from(self, tensor: Tensor, uid: int | str) -> Self:
        """Take every field of `tensor` but its id and constant value. Later setters override them."""
        fields.instance(tensor, Tensor, "the tensor to clone")
        copied = ("dim", "stride", "data_type", "alignment", "vector_count", "vector_dimension", "reorder_type")
        self._set(**{name: getattr(tensor, name) for name in copied})
        return self._set(id=uid, virtual=tensor.is_virtual, by_value=tensor.is_by_value)

    def build(self) -> Tensor:
        given = self._fields
        uid = tensor_id(self._required("id"), "a tensor's id")
        name = tensor_name(uid)
        dim = fields.integers(self._required("dim", name), f"{name}: dim", least=1)
        data_type = DataType.of(self._required("data_type", name), f"{name}: data_type")
        lanes = fields.integer(given.get("vector_count", 1), f"{name}: the vector count", least=1)
        axis = fields.integer(given.get("vector_dimension", -1), f"{name}: the vector dimension")
        alignment, value = given.get("alignment"), given.get("const_value")
        reorder_type = given.get("reorder_type", TensorReordering.NONE)
        return Tensor(
            uid,
            dim,
            fields.integers(given.get("stride", packed_strides(dim)), f"{name}: stride", least=0),
            data_type,
            alignment=None if alignment is None else fields.integer(alignment, f"{name}: alignment", least=1),
            is_virtual=fields.instance(given.get("virtual", False), bool, f"{name}: virtual"),
            is_by_value=fields.instance(given.get("by_value", False), bool, f"{name}: by_value") or value is not None,
            const_value=None if value is None else scalar(value, data_type, f"{name}: the constant value"),
            vector_count=lanes,
            vector_dimension=axis if lanes > 1 else -1,
            reorder_type=fields.instance(reorder_type, TensorReordering, f"{name}: reorder_type"),
        )


class ConvDescBuilder(Builder):
    """Every field has a default. As in cuDNN, the math mode's is CONVOLUTION, which flips the filter."""

    def set_compute_type(self, compute_type: DataType | torch.dtype) -> Self:
        """The accumulator's type: FLOAT (the default), DOUBLE, or INT32 for int8 data."""
        return self._set(compute_type=compute_type)

    def set_math_mode(self, mode: ConvolutionMode) -> Self:
        return self._set(math_mode=mode)

    def set_spatial_dim_count(self, count: int) -> Self:
        return self._set(spatial_dim_count=count)

    def set_spatial_stride(self, stride: Sequence[int]) -> Self:
        return self._set(spatial_stride=stride)

    def set_dilation(self, dilation: Sequence[int]) -> Self:
        return self._set(dilation=dilation)

    def set_pre_padding(self, padding: Sequence[int]) -> Self:
        return self._set(pre_padding=padding)

    def set_post_padding(self, padding: Sequence[int]) -> Self:
        """Independent of the pre-padding, and 0 unless it is set."""
        return self._set(post_padding=padding)

    def build(self) -> ConvDesc:
        given, owner = self._fields, "the convolution's"
        count = given.get("spatial_dim_count")
        least = {"spatial_stride": 1, "dilation": 1, "pre_padding": 0, "post_padding": 0}
        return ConvDesc(
            DataType.for_compute(given.get("compute_type", DataType.FLOAT), f"{owner} compute_type"),
            fields.instance(given.get("math_mode", ConvolutionMode.CONVOLUTION), ConvolutionMode, f"{owner} math_mode"),
            None if count is None else fields.integer(count, f"{owner} spatial_dim_count", least=1),
            **{name: fields.integers(given.get(name, ()), f"{owner} {name}", least[name]) for name in least},
        )


class PointwiseDescBuilder(Builder):
    """Needs a mode."""

    def set_mode(self, mode: PointwiseMode | NanPropagation) -> Self:
        """As in C++, this also takes RELU's NaN propagation, which is on by default."""
        return self._set(nan_propagation=mode) if isinstance(mode, NanPropagation) else self._set(mode=mode)

    def set_compute_type(self, compute_type: DataType | torch.dtype) -> Self:
        return self._set(compute_type=compute_type)

    def set_relu_lower_clip(self, clip: float) -> Self:
        return self._set(relu_lower_clip=clip)

    def set_relu_upper_clip(self, clip: float) -> Self:
        return self._set(relu_upper_clip=clip)

    def set_clipping(self, lower: float, upper: float) -> Self:
        return self._set(relu_lower_clip=lower, relu_upper_clip=upper)

    def set_relu_lower_clip_slope(self, slope: float) -> Self:
        return self._set(relu_lower_clip_slope=slope)

    def set_elu_alpha(self, alpha: float) -> Self:
        return self._set(elu_alpha=alpha)

    def set_softplus_beta(self, beta: float) -> Self:
        return self._set(softplus_beta=beta)

    def set_swish_beta(self, beta: float) -> Self:
        return self._set(swish_beta=beta)

    def set_axis(self, axis: int) -> Self:
        """The axis that GEN_INDEX counts along."""
        return self._set(axis=axis)

    def build(self) -> PointwiseDesc:
        self._required("mode")
        return pointwise_desc(**self._fields)


def pointwise_desc(
    mode: object,
    compute_type: object = DataType.FLOAT,
    nan_propagation: object = NanPropagation.PROPAGATE_NAN,
    axis: object = -1,
    **numbers: object,
) -> PointwiseDesc:
    """A descriptor from unchecked values."""
    owner = "the pointwise descriptor's"
    known = [name for name, value in vars(PointwiseDesc).items() if isinstance(value, float)]
    attributes: dict[str, Any] = {name: fields.real(value, f"{owner} {name}") for name, value in numbers.items()}
    for name, value in attributes.items():
        if name not in known:
            raise BadParamError(f"a pointwise descriptor has no attribute {name}, expected one of {', '.join(known)}")
        if math.isnan(value):
            raise BadParamError(f"{owner} {name} is nan, expected a number")
    return PointwiseDesc(
        fields.instance(mode, PointwiseMode, f"{owner} mode"),
        DataType.for_compute(compute_type, f"{owner} compute_type"),
        fields.instance(nan_propagation, NanPropagation, f"{owner} NaN propagation"),
        axis=fields.integer(axis, f"{owner} axis"),
        **attributes,
    )
