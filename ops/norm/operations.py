"""Batch, layer, instance, group and RMS norm, forward and backward.

The variance is the mean square of the centred values, so a large mean does not cancel it away.
"""

import enum
import math
from dataclasses import dataclass
from functools import cached_property

from ..ir.formula import Formula, Term
from ..ir.operation import OperationType
from ..ir.tensor import Tensor
from .axes import Grouping, NormMode, statistics_shape
from .statistics import RunningStatistics, Statistical, inverse_deviation


class NormFwdPhase(enum.Enum):
    """Whether a forward norm is for inference or for training."""

    INFERENCE = 0
    TRAINING = 1


@dataclass(frozen=True, kw_only=True)
class _Norm(Statistical):
    """The ports and checks that a norm has in both directions."""

    normalization_mode: NormMode
    x: Tensor
    scale: Tensor | None = None
    epsilon: Tensor | None = None
    saved_mean: Tensor | None = None
    saved_inv_var: Tensor | None = None
    """1 / sqrt(variance + epsilon)."""
    group_count: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for port in ("scale", "bias", "d_scale", "d_bias"):
            self.require_broadcast(port, self.x.shape)
        with self.naming_errors():
            shape = self.statistics_shape
        for port in ("saved_mean", "saved_inv_var"):
            self.require_shape(port, shape)
            if not self.is_grouped:
                self.require_broadcast(port, self.x.shape)
        if self.saved_mean and not self.has_mean:
            raise self.refuse(f"RMS_NORM has no mean, but {self.saved_mean.name} is given; call set_saved_inv_var")
        if self.group_count and not self.is_grouped:
            raise self.refuse(f"set_group_count does not apply to {self.normalization_mode.name}")

    @property
    def has_mean(self) -> bool:
        return self.normalization_mode is not NormMode.RMS_NORM

    @property
    def is_grouped(self) -> bool:
        return self.normalization_mode is NormMode.GROUP_NORM

    @cached_property
    def statistics_shape(self) -> tuple[int, ...]:
        parameters = [self.ports[port] for port in ("scale", "bias", "d_scale", "d_bias") if port in self.ports]
        parameter = parameters[0] if parameters else None
        statistic = self.saved_inv_var or self.saved_mean
        return statistics_shape(self.normalization_mode, self.x, statistic, parameter, self.group_count)

    def _grouping(self, formula: Formula) -> Grouping:
        return Grouping(formula, self.statistics_shape[1] if self.is_grouped else None)

    def _moments(self, x: Term, views: Grouping) -> tuple[Term, Term, Term]:
        """The mean, the centred values and the variance."""
        shape = views.shape(self.statistics_shape)
        mean = x.mean(shape) if self.has_mean else x.like(0)
        centred = x - mean if self.has_mean else x
        return mean, centred, (centred * centred).mean(shape)

    def _saved(self, x: Term, views: Grouping) -> tuple[Term, Term]:
        """The centred values and the inverse deviation, from the saved statistics."""
        centred = x - views.input(self.ports["saved_mean"]) if self.has_mean else x
        return centred, x.like(views.input(self.ports["saved_inv_var"]))


def _store(views: Grouping, value: Term, output: Tensor | None) -> None:
    if output:
        with views.output(output) as view:
            value.store(view)


@dataclass(frozen=True, kw_only=True)
class NormForward(_Norm, RunningStatistics):
    """y = scale * (x - mean) * inverse deviation + bias.

    A batch norm's inference reads its statistics: the saved ones, or else the running ones. All others compute them.
    """

    type = OperationType.NORM_FORWARD
    written = ("y", "saved_mean", "saved_inv_var", "next_running_mean", "next_running_var")

    norm_fwd_phase: NormFwdPhase
    y: Tensor | None = None
    bias: Tensor | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_shape("y", self.x.shape)
        running = [port for port in self.ports if "running" in port]
        if running and self.normalization_mode is not NormMode.BATCH_NORM:
            raise self.refuse(f"{running[0]} is set, but only BATCH_NORM has running statistics")
        self.check_running(self.statistics_shape)
        if self.reads_statistics:
            if self.next_running_mean or self.next_running_var:
                raise self.refuse("INFERENCE does not update the running statistics, so the next ones must not be set")
            ports = ("prev_running_mean", "prev_running_var") if running else ("saved_mean", "saved_inv_var")
            self.require_ports("BATCH_NORM's INFERENCE", *ports)

    @property
    def tag(self) -> str:
        return "Norm_Fwd"

    @property
    def reads_statistics(self) -> bool:
        return self.normalization_mode is NormMode.BATCH_NORM and self.norm_fwd_phase is NormFwdPhase.INFERENCE

    @property
    def output_ports(self) -> tuple[str, ...]:
        return ("y",) if self.reads_statistics else self.written

    def expand(self, formula: Formula) -> None:
        views = self._grouping(formula)
        x = self.term(formula, views.input(self.x))
        if not self.reads_statistics:
            mean, centred, variance = self._moments(x, views)
            inverse = inverse_deviation(variance, self.epsilon)
            _store(views, mean, self.saved_mean)
            _store(views, inverse, self.saved_inv_var)
            self.update_running(mean, variance, math.prod(x.shape) // math.prod(variance.shape))
        elif self.saved_mean and self.saved_inv_var:
            centred, inverse = self._saved(x, views)
        else:
            centred = x - self.ports["prev_running_mean"]
            inverse = inverse_deviation(x.like(self.ports["prev_running_var"]), self.epsilon)
        y = centred * inverse
        if self.scale:
            y = y * views.input(self.scale)
        if self.bias:
            y = y + views.input(self.bias)
        _store(views, y, self.y)


@dataclass(frozen=True, kw_only=True)
class NormBackward(_Norm):
    """A norm's gradients in a training pass. Statistics that were not saved are computed again from x."""

    type = OperationType.NORM_BACKWARD
    written = ("dx", "d_scale", "d_bias")

    dy: Tensor
    dx: Tensor | None = None
    d_scale: Tensor | None = None
    d_bias: Tensor | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for port in ("dy", "dx"):
            self.require_shape(port, self.x.shape)
        if self.has_mean and (self.saved_mean or self.saved_inv_var):
            self.require_ports("using saved statistics", "saved_mean", "saved_inv_var")

    @property
    def tag(self) -> str:
        return "Norm_Bwd"

    def expand(self, formula: Formula) -> None:
        views = self._grouping(formula)
        x = self.term(formula, views.input(self.x))
        shape = views.shape(self.statistics_shape)
        if self.saved_inv_var:
            centred, inverse = self._saved(x, views)
        else:
            _, centred, variance = self._moments(x, views)
            inverse = inverse_deviation(variance, self.epsilon)
        normal = centred * inverse
        dy = x.like(views.input(self.dy))
        for terms, output in ((dy * normal, self.d_scale), (dy, self.d_bias)):
            if output:
                with views.output(output) as view:
                    terms.reduce_into(view)
        scaled = dy * views.input(self.scale) if self.scale else dy
        residual = scaled - normal * (scaled * normal).mean(shape)
        if self.has_mean:
            residual = residual - scaled.mean(shape)
        _store(views, residual * inverse, self.dx)
