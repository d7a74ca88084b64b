"""Batch norm in pieces, for fusing around convolutions: GEN_STATS, BN_FINALIZE_STATISTICS and BN_BWD_WEIGHTS."""

import enum
import math
from dataclasses import dataclass

from ...layouts import DataType
from ...layouts.dtypes import promote
from ..ir.formula import Composite, Formula, Operand, Term
from ..ir.operation import OperationType
from ..ir.pointwise_modes import PointwiseMode
from ..ir.tensor import Tensor
from .axes import per_channel

DEFAULT_EPSILON = 1e-5


class GenStatsMode(enum.Enum):
    """The statistics that `GenStats` gives. cuDNN has one choice."""

    SUM_SQSUM = 0


class BNFinalizeMode(enum.Enum):
    """Whether `BNFinalize` starts from a batch's sums or from the running statistics."""

    TRAINING = 0
    INFERENCE = 1


@dataclass(frozen=True, kw_only=True)
class Statistical(Composite):
    """An operation on statistics, which works in FLOAT, or in DOUBLE if the compute type or the data is."""

    compute_type: DataType = DataType.FLOAT

    def __post_init__(self) -> None:
        super().__post_init__()
        for port in ("epsilon", "exp_decay_factor", "accum_count"):
            tensor = self.ports.get(port)
            if tensor and tensor.packed_element_count != 1:
                raise self.refuse(f"{port} ({tensor.name}) has dim {list(tensor.shape)}, expected all ones")

    @property
    def data(self) -> Tensor:
        """The input whose type, with the compute type, settles the working type."""
        return self.ports["x"]

    def term(self, formula: Formula, tensor: Tensor) -> Term:
        """A tensor as a term in this operation's working type."""
        return formula.term(tensor, promote(self.compute_type, self.data.data_type, DataType.FLOAT))


def inverse_deviation(variance: Term, epsilon: Tensor | None) -> Term:
    """1 / sqrt(variance + epsilon)."""
    return (variance + (epsilon or DEFAULT_EPSILON)).apply(PointwiseMode.RSQRT)


@dataclass(frozen=True, kw_only=True)
class RunningStatistics(Statistical):
    """The ports through which a batch norm keeps its moving averages."""

    exp_decay_factor: Tensor | None = None
    prev_running_mean: Tensor | None = None
    prev_running_var: Tensor | None = None
    next_running_mean: Tensor | None = None
    next_running_var: Tensor | None = None

    def check_running(self, shape: tuple[int, ...]) -> None:
        """Raise unless the running statistics have this shape, and each next one has what it is computed from."""
        for name in ("mean", "var"):
            self.require_shape(f"prev_running_{name}", shape)
            self.require_shape(f"next_running_{name}", shape)
            if f"next_running_{name}" in self.ports:
                self.require_ports(f"next_running_{name}", f"prev_running_{name}", "exp_decay_factor")

    def update_running(self, mean: Term, variance: Term, count: Operand) -> None:
        """Store the next running statistics that are asked for. The running variance is the unbiased one."""
        n = mean.like(count)
        unbiased = variance * n / (n - 1).apply(PointwiseMode.MAX, 1)
        updates = (
            (self.prev_running_mean, mean, self.next_running_mean),
            (self.prev_running_var, unbiased, self.next_running_var),
        )
        for old, current, new in updates:
            if old and new and self.exp_decay_factor:
                decay = mean.like(self.exp_decay_factor)
                (current * decay + (mean.like(1) - decay) * old).store(new)


@dataclass(frozen=True)
class GenStats(Statistical):
    """Each channel's sum and sum of squares."""

    type = OperationType.GEN_STATS
    written = ("sum", "sq_sum")

    x: Tensor
    sum: Tensor | None = None
    sq_sum: Tensor | None = None
    gen_stats_mode: GenStatsMode = GenStatsMode.SUM_SQSUM

    def __post_init__(self) -> None:
        super().__post_init__()
        for port in self.written:
            self.require_shape(port, per_channel(self.x.shape))

    @property
    def tag(self) -> str:
        return "GenStats"

    def expand(self, formula: Formula) -> None:
        x = self.term(formula, self.x)
        if self.sum:
            x.reduce_into(self.sum)
        if self.sq_sum:
            (x * x).reduce_into(self.sq_sum)


@dataclass(frozen=True)
class BNFinalize(RunningStatistics):
    """The scale and bias that apply a batch norm, from sums, or for inference from the running statistics."""

    type = OperationType.BN_FINALIZE_STATISTICS
    written = ("eq_scale", "eq_bias", "saved_mean", "saved_inv_var", "next_running_mean", "next_running_var")

    bn_finalize_mode: BNFinalizeMode = BNFinalizeMode.TRAINING
    sum: Tensor | None = None
    sq_sum: Tensor | None = None
    scale: Tensor | None = None
    bias: Tensor | None = None
    epsilon: Tensor | None = None
    accum_count: Tensor | None = None
    eq_scale: Tensor | None = None
    eq_bias: Tensor | None = None
    saved_mean: Tensor | None = None
    saved_inv_var: Tensor | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bn_finalize_mode is BNFinalizeMode.TRAINING:
            self.require_ports("TRAINING", "sum", "sq_sum", "accum_count")
        else:
            self.require_ports("INFERENCE", "prev_running_mean", "prev_running_var")
            if self.next_running_mean or self.next_running_var:
                raise self.refuse("INFERENCE does not update the running statistics, so the next ones must not be set")
        shape = self.data.shape
        for port in self.ports.keys() - {"epsilon", "exp_decay_factor", "accum_count"}:
            self.require_shape(port, shape)
        self.check_running(shape)

    @property
    def tag(self) -> str:
        return "BNFinalize"

    @property
    def data(self) -> Tensor:
        return self.ports["sum" if self.bn_finalize_mode is BNFinalizeMode.TRAINING else "prev_running_mean"]

    def expand(self, formula: Formula) -> None:
        ports = self.ports
        if self.bn_finalize_mode is BNFinalizeMode.TRAINING:  # in DOUBLE, since the difference cancels
            mean, square = (formula.term(ports[p], DataType.DOUBLE) / ports["accum_count"] for p in ("sum", "sq_sum"))
            variance = (square - mean * mean).apply(PointwiseMode.RELU_FWD)
            self.update_running(mean, variance, ports["accum_count"])
        else:
            mean, variance = (self.term(formula, ports[port]) for port in ("prev_running_mean", "prev_running_var"))
        inverse = inverse_deviation(variance, self.epsilon)
        scale = inverse * self.scale if self.scale else inverse
        mean.store(self.saved_mean)
        inverse.store(self.saved_inv_var)
        scale.store(self.eq_scale)
        (mean.like(self.bias or 0) - mean * scale).store(self.eq_bias)


@dataclass(frozen=True)
class BNBackwardWeights(Statistical):
    """A batch norm's parameter gradients, and the coefficients of dx = eq_dy_scale * dy + eq_x_scale * x + eq_bias."""

    type = OperationType.BN_BWD_WEIGHTS
    written = ("d_scale", "d_bias", "eq_dy_scale", "eq_x_scale", "eq_bias")

    x: Tensor
    dy: Tensor
    saved_mean: Tensor
    saved_inv_var: Tensor
    scale: Tensor | None = None
    d_scale: Tensor | None = None
    d_bias: Tensor | None = None
    eq_dy_scale: Tensor | None = None
    eq_x_scale: Tensor | None = None
    eq_bias: Tensor | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for port in self.ports:
            self.require_shape(port, self.x.shape if port in ("x", "dy") else per_channel(self.x.shape))

    @property
    def tag(self) -> str:
        return "Dgrad_Drelu_BN_Bwd"

    def expand(self, formula: Formula) -> None:
        x = self.term(formula, self.x)
        channels = per_channel(self.x.shape)
        dy, inverse = x.like(self.dy), x.like(self.saved_inv_var)
        count = math.prod(x.shape) // math.prod(channels)
        d_bias = dy.reduce(channels)
        d_scale = (dy * (x - self.saved_mean)).reduce(channels) * inverse
        dy_scale = inverse * self.scale if self.scale else inverse
        x_scale = dy_scale * inverse * d_scale / -count
        d_scale.store(self.d_scale)
        d_bias.store(self.d_bias)
        dy_scale.store(self.eq_dy_scale)
        x_scale.store(self.eq_x_scale)
        (dy_scale * d_bias / -count - x_scale * self.saved_mean).store(self.eq_bias)
