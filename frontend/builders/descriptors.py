"""Builders for the descriptors of operations."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Self

import torch

from ...layouts import DataType, fields
from ...layouts.errors import BadParamError, NotSupportedError
from ...ops.attention.descriptor import DiagonalAlignment, SdpaDesc
from ...ops.convolution.descriptor import ConvDesc, ConvolutionMode
from ...ops.ir.pointwise_descriptor import NanPropagation, PointwiseDesc
from ...ops.ir.pointwise_modes import PointwiseMode
from ...ops.matmul.operation import MatMulDesc
from ...ops.reduction.operation import ReductionDesc, ReductionMode
from ...ops.reduction.softmax import SoftmaxDesc
from ...ops.resample.descriptor import PaddingMode, ResampleDesc, ResampleMode
from ...ops.rng.operation import RngDesc, RngDistribution
from .base import Builder

Fractions = Sequence[int | Fraction | tuple[int, int]]


class _ComputingBuilder(Builder):
    """The base of the builders whose descriptors have a compute type."""

    def set_compute_type(self, compute_type: DataType | torch.dtype) -> Self:
        """The type of the arithmetic, FLOAT by default. Products of int8 need INT32, and those of float64 DOUBLE."""
        return self._set(compute_type=compute_type)

    def _compute_type(self, owner: str) -> DataType:
        return DataType.for_compute(self._fields.get("compute_type", DataType.FLOAT), f"{owner} compute_type")

    def _product_compute_type(self, owner: str) -> DataType:
        is_fast = self._fields.get("compute_type") is DataType.FAST_FLOAT_FOR_FP8
        return DataType.FAST_FLOAT_FOR_FP8 if is_fast else self._compute_type(owner)


class ConvDescBuilder(_ComputingBuilder):
    """Builds a `ConvDesc`. All fields have defaults: as in cuDNN, the mode is CONVOLUTION, which flips the filter."""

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
        """The padding after each spatial axis. It is 0 unless it is set, whatever the pre-padding."""
        return self._set(post_padding=padding)

    def build(self) -> ConvDesc:
        given = self._fields
        owner = "the convolution's"
        count = given.get("spatial_dim_count")
        least = {"spatial_stride": 1, "dilation": 1, "pre_padding": 0, "post_padding": 0}
        return ConvDesc(
            self._product_compute_type(owner),
            fields.instance(given.get("math_mode", ConvolutionMode.CONVOLUTION), ConvolutionMode, f"{owner} math_mode"),
            None if count is None else fields.integer(count, f"{owner} spatial_dim_count", least=1),
            **{name: fields.integers(given.get(name, ()), f"{owner} {name}", least[name]) for name in least},
        )


class PointwiseDescBuilder(_ComputingBuilder):
    """Builds a `PointwiseDesc`. It needs a mode."""

    def set_mode(self, mode: PointwiseMode | NanPropagation) -> Self:
        """The pointwise mode or, as in C++, RELU's NaN propagation, which is on by default."""
        return self._set(nan_propagation=mode) if isinstance(mode, NanPropagation) else self._set(mode=mode)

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
    """A pointwise descriptor from unchecked values."""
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


class MatMulDescBuilder(_ComputingBuilder):
    """Builds a `MatMulDesc`. It needs no field."""

    def set_padding_value(self, value: float) -> Self:
        raise NotSupportedError("the padding value belongs to matmul size overrides, which are not supported")

    def build(self) -> MatMulDesc:
        return MatMulDesc(self._product_compute_type("the matmul's"))


class ReductionDescBuilder(_ComputingBuilder):
    """Builds a `ReductionDesc`. It needs a reduction op."""

    def set_reduction_op(self, mode: ReductionMode) -> Self:
        return self._set(reduction_op=mode)

    def set_is_deterministic(self, deterministic: bool = True) -> Self:
        """Changes nothing: every reduction is deterministic."""
        return self

    def build(self) -> ReductionDesc:
        mode = fields.instance(self._required("reduction_op"), ReductionMode, "the reduction op")
        return ReductionDesc(mode, self._compute_type("the reduction's"))


class SoftmaxDescBuilder(_ComputingBuilder):
    """Builds a `SoftmaxDesc`. It needs no field."""

    def set_axis(self, axis: int) -> Self:
        """The axis to normalise over, the last by default."""
        return self._set(axis=axis)

    def set_log(self, log: bool = True) -> Self:
        return self._set(log=log)

    def build(self) -> SoftmaxDesc:
        owner = "the softmax's"
        axis = fields.integer(self._fields.get("axis", -1), f"{owner} axis")
        log = fields.instance(self._fields.get("log", False), bool, f"{owner} log")
        return SoftmaxDesc(axis, log, self._compute_type(owner))


class ResampleDescBuilder(_ComputingBuilder):
    """Builds a `ResampleDesc`. It needs a mode, and for pooling a window.

    For interpolation a value may be a Fraction, or a (numerator, denominator) pair.
    """

    def set_resample_mode(self, mode: ResampleMode) -> Self:
        return self._set(resample_mode=mode)

    def set_padding_mode(self, mode: PaddingMode) -> Self:
        """What the padding holds: by default NEG_INF_PAD for MAXPOOL, and otherwise ZERO_PAD."""
        return self._set(padding_mode=mode)

    def set_nan_propagation(self, propagation: NanPropagation) -> Self:
        return self._set(nan_propagation=propagation)

    def set_spatial_dim(self, window: Fractions) -> Self:
        """The window's size along each spatial axis."""
        return self._set(window_dim=window)

    def set_spatial_stride(self, stride: Fractions) -> Self:
        return self._set(spatial_stride=stride)

    def set_pre_padding(self, padding: Fractions) -> Self:
        return self._set(pre_padding=padding)

    def set_post_padding(self, padding: Fractions) -> Self:
        return self._set(post_padding=padding)

    def set_dilation(self, dilation: Sequence[int]) -> Self:
        """For MAXPOOL, the distance between a window's taps."""
        return self._set(dilation=dilation)

    def set_adaptive(self, adaptive: bool = True) -> Self:
        """Pool with no window, as torch's adaptive pooling does: y's dim decides."""
        return self._set(adaptive=adaptive)

    def set_align_corners(self, align_corners: bool = True) -> Self:
        """Put an interpolation's first and last outputs on the first and last inputs."""
        return self._set(align_corners=align_corners)

    def set_source_steps(self, steps: Sequence[float]) -> Self:
        """An interpolation's inputs per output along each axis, which is torch's 1 / scale_factor."""
        return self._set(source_steps=steps)

    def build(self) -> ResampleDesc:
        given = self._fields
        owner = "the resampling's"
        mode = fields.instance(self._required("resample_mode"), ResampleMode, f"{owner} mode")
        natural = PaddingMode.NEG_INF_PAD if mode is ResampleMode.MAXPOOL else PaddingMode.ZERO_PAD
        propagation = given.get("nan_propagation", NanPropagation.PROPAGATE_NAN)
        arrays = ("window_dim", "spatial_stride", "pre_padding", "post_padding")
        steps = fields.ordered(given.get("source_steps", ()), f"{owner} source_steps")
        return ResampleDesc(
            mode,
            fields.instance(given.get("padding_mode", natural), PaddingMode, f"{owner} padding_mode"),
            self._compute_type(owner),
            fields.instance(propagation, NanPropagation, f"{owner} nan_propagation"),
            **{name: _fractions(given.get(name, ()), f"{owner} {name}") for name in arrays},
            dilation=fields.integers(given.get("dilation", ()), f"{owner} dilation", least=1),
            adaptive=fields.instance(given.get("adaptive", False), bool, f"{owner} adaptive"),
            align_corners=fields.instance(given.get("align_corners", False), bool, f"{owner} align_corners"),
            source_steps=tuple(fields.real(step, f"a value of {owner} source_steps") for step in steps),
        )


def _fractions(values: object, what: str) -> tuple[int | Fraction, ...]:
    """Checked values, with pairs turned into fractions and whole fractions into integers."""

    def exact(value: object) -> int | Fraction:
        if isinstance(value, tuple | list) and len(value) == 2:
            value = Fraction(
                fields.integer(value[0], what), fields.integer(value[1], f"a denominator in {what}", least=1)
            )
        if isinstance(value, Fraction):
            return value if value.denominator > 1 else value.numerator
        return fields.integer(value, f"a value of {what}")

    return tuple(map(exact, fields.ordered(values, what)))


class RngDescBuilder(Builder):
    """Builds an `RngDesc`. It needs a distribution.

    The parameters default to the standard normal, uniform on [0, 1), and a fair coin.
    """

    def set_rng_distribution(self, distribution: RngDistribution) -> Self:
        return self._set(rng_distribution=distribution)

    def set_normal_dist_params(self, mean: float, std_dev: float) -> Self:
        return self._set(normal_dist_mean=mean, normal_dist_std_dev=std_dev)

    def set_normal_dist_mean(self, mean: float) -> Self:
        return self._set(normal_dist_mean=mean)

    def set_normal_dist_std_dev(self, std_dev: float) -> Self:
        return self._set(normal_dist_std_dev=std_dev)

    def set_uniform_dist_params(self, maximum: float, minimum: float) -> Self:
        """The bounds of the uniform distribution. The maximum comes first, as in cuDNN."""
        return self._set(uniform_dist_max=maximum, uniform_dist_min=minimum)

    def set_uniform_dist_max(self, maximum: float) -> Self:
        return self._set(uniform_dist_max=maximum)

    def set_uniform_dist_min(self, minimum: float) -> Self:
        return self._set(uniform_dist_min=minimum)

    def set_bernoulli_dist_probability(self, probability: float) -> Self:
        """The probability of a 1, so dropout passes one less its rate."""
        return self._set(bernoulli_dist_probability=probability)

    def build(self) -> RngDesc:
        distribution = fields.instance(self._required("rng_distribution"), RngDistribution, "the RNG's distribution")
        numbers = {name: value for name, value in self._fields.items() if name != "rng_distribution"}
        return RngDesc(
            distribution, **{name: fields.real(value, f"the RNG's {name}") for name, value in numbers.items()}
        )


class SdpaDescBuilder(Builder):
    """Builds an `SdpaDesc`. By default every query sees every key, with no ALiBi and no dropout."""

    def set_diagonal_alignment(self, alignment: DiagonalAlignment) -> Self:
        return self._set(diagonal_alignment=alignment)

    def set_left_bound(self, bound: int | None) -> Self:
        """The keys that a query sees up to its diagonal, that one included: the length of a sliding window."""
        return self._set(left_bound=bound)

    def set_right_bound(self, bound: int | None) -> Self:
        """The keys that a query sees past its diagonal. 0 makes attention causal."""
        return self._set(right_bound=bound)

    def set_alibi(self, alibi: bool = True) -> Self:
        return self._set(alibi=alibi)

    def set_dropout_probability(self, probability: float) -> Self:
        """The probability that a weight is dropped."""
        return self._set(dropout_probability=probability)

    def set_max_seq_len_q(self, longest: int | None) -> Self:
        """The most queries of one sample in a ragged batch."""
        return self._set(max_seq_len_q=longest)

    def set_max_seq_len_kv(self, longest: int | None) -> Self:
        """The most keys of one sample, in a ragged batch or in pages."""
        return self._set(max_seq_len_kv=longest)

    def build(self) -> SdpaDesc:
        def count(name: str) -> int | None:
            value = self._fields.get(name)
            return None if value is None else fields.integer(value, f"attention's {name}")

        alignment = self._fields.get("diagonal_alignment", DiagonalAlignment.TOP_LEFT)
        return SdpaDesc(
            fields.instance(alignment, DiagonalAlignment, "attention's diagonal alignment"),
            count("left_bound"),
            count("right_bound"),
            fields.instance(self._fields.get("alibi", False), bool, "attention's alibi"),
            fields.real(self._fields.get("dropout_probability", 0.0), "attention's dropout probability"),
            count("max_seq_len_q"),
            count("max_seq_len_kv"),
        )
