"""Normalisation. A scale or bias may have torch's shape for it, or the input's rank."""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

from ...layouts import DataType, fields
from ...layouts.dtypes import promote
from ...layouts.errors import BadParamError
from ...ops.ir.tensor import Tensor
from ...ops.norm.axes import NormMode, per_channel, statistics_shape
from ...ops.norm.operations import NormBackward, NormForward, NormFwdPhase
from ...ops.norm.statistics import DEFAULT_EPSILON, BNBackwardWeights, BNFinalize, GenStats
from .core import SymbolCore

S = TypeVar("S")
_TRAILING = (NormMode.LAYER_NORM, NormMode.RMS_NORM, NormMode.ADA_LAYER_NORM)


class Normalized(NamedTuple, Generic[S]):
    """A norm's result and statistics. Only those that are used get computed, and those that it lacks are None."""

    y: S
    mean: S | None
    inv_std: S
    running_mean: S | None
    running_var: S | None


class NormGradients(NamedTuple, Generic[S]):
    """A norm's gradients with respect to its input, its scale and its bias."""

    dx: S
    d_scale: S
    d_bias: S


class Finalized(NamedTuple, Generic[S]):
    """A batch norm's statistics, and the per-channel scale and bias that make the norm `x * scale + bias`."""

    scale: S
    bias: S
    mean: S
    inv_std: S
    running_mean: S | None
    running_var: S | None


class BackwardWeights(NamedTuple, Generic[S]):
    """A batch norm's parameter gradients, and the weights that make dx `dy * dy_scale + x * x_scale + bias`."""

    d_scale: S
    d_bias: S
    dy_scale: S
    x_scale: S
    bias: S


class NormMethods(SymbolCore):
    """`Symbol`'s normalisations, their gradients and their statistics."""

    def norm(
        self,
        mode: NormMode,
        scale: Self | None = None,
        bias: Self | None = None,
        *,
        eps: Self | float = DEFAULT_EPSILON,
        groups: int | None = None,
        trailing_axes: int | None = None,
        running: tuple[Self, Self] | None = None,
        momentum: Self | float = 0.1,
    ) -> Normalized[Self]:
        """A training pass, with its statistics. `running` is a batch norm's mean and variance, to be updated.

        Layer and RMS norm cover `trailing_axes`: by default those of the scale or bias, or else the last.
        """
        shape = self._statistics_shape(mode, scale if scale is not None else bias, groups, trailing_axes)
        y = self._result()
        mean, inv_std = self._statistic(shape), self._statistic(shape)
        ports, updated = self._running(running, momentum)
        has_mean = mode is not NormMode.RMS_NORM
        self.builder.add_operation(
            NormForward(
                normalization_mode=mode,
                norm_fwd_phase=NormFwdPhase.TRAINING,
                x=self.tensor,
                y=y.tensor,
                scale=self._parameter(scale, mode),
                bias=self._parameter(bias, mode),
                epsilon=self.number(eps),
                saved_mean=mean.tensor if has_mean else None,
                saved_inv_var=inv_std.tensor,
                group_count=_group_count(groups),
                **ports,
            )
        )
        return Normalized(y, mean if has_mean else None, inv_std, *updated)

    def layer_norm(self, scale: Self | None = None, bias: Self | None = None, **options: Any) -> Self:
        """Normalise over the trailing axes. The options are those of `norm`."""
        return self.norm(NormMode.LAYER_NORM, scale, bias, **options).y

    def rms_norm(self, scale: Self | None = None, **options: Any) -> Self:
        """Divide by the root mean square over the trailing axes. The options are those of `norm`."""
        return self.norm(NormMode.RMS_NORM, scale, **options).y

    def instance_norm(self, scale: Self | None = None, bias: Self | None = None, **options: Any) -> Self:
        """Normalise each channel of each image. The options are those of `norm`."""
        return self.norm(NormMode.INSTANCE_NORM, scale, bias, **options).y

    def group_norm(self, groups: int, scale: Self | None = None, bias: Self | None = None, **options: Any) -> Self:
        """Normalise each group of channels of each image. The options are those of `norm`."""
        return self.norm(NormMode.GROUP_NORM, scale, bias, groups=groups, **options).y

    def batch_norm(
        self,
        mean: Self,
        var: Self,
        scale: Self | None = None,
        bias: Self | None = None,
        eps: Self | float = DEFAULT_EPSILON,
    ) -> Self:
        """Batch norm for inference, from the running mean and variance. `norm` does a training pass."""
        y = self._result()
        self.builder.add_operation(
            NormForward(
                normalization_mode=NormMode.BATCH_NORM,
                norm_fwd_phase=NormFwdPhase.INFERENCE,
                x=self.tensor,
                y=y.tensor,
                scale=self._parameter(scale),
                bias=self._parameter(bias),
                epsilon=self.number(eps),
                prev_running_mean=self._parameter(mean),
                prev_running_var=self._parameter(var),
            )
        )
        return y

    def norm_backward(
        self,
        mode: NormMode,
        x: Self,
        scale: Self | None = None,
        *,
        mean: Self | None = None,
        inv_std: Self | None = None,
        eps: Self | float = DEFAULT_EPSILON,
        groups: int | None = None,
        trailing_axes: int | None = None,
    ) -> NormGradients[Self]:
        """A norm's gradients, with this symbol as dy. Without `inv_std`, the statistics are computed again."""
        x = self._own(x, "x")
        scale_tensor = self._parameter(scale, fields.instance(mode, NormMode, "mode"))
        if inv_std is None:
            _, mean, inv_std, *_ = x.norm(
                mode, eps=eps, groups=groups, trailing_axes=self._trailing(scale, trailing_axes)
            )
        kept = self._own(inv_std, "inv_std").shape
        if scale_tensor is not None:
            parameter_shape = scale_tensor.shape
        elif mode in _TRAILING:
            parameter_shape = tuple(n if k == 1 else 1 for n, k in zip(x.shape, kept, strict=False))
        else:
            parameter_shape = per_channel(x.shape)
        dx = self._result()
        d_scale, d_bias = self._statistic(parameter_shape), self._statistic(parameter_shape)
        self.builder.add_operation(
            NormBackward(
                normalization_mode=mode,
                x=x.tensor,
                dy=self.tensor,
                scale=scale_tensor,
                saved_mean=self._parameter(mean),
                saved_inv_var=self._parameter(inv_std),
                group_count=_group_count(groups),
                dx=dx.tensor,
                d_scale=d_scale.tensor,
                d_bias=d_bias.tensor,
            )
        )
        return NormGradients(dx, d_scale, d_bias)

    def gen_stats(self) -> tuple[Self, Self]:
        """Each channel's sum and sum of squares."""
        total, squares = (self._statistic(per_channel(self.shape)) for _ in range(2))
        self.builder.add_operation(GenStats(self.tensor, total.tensor, squares.tensor))
        return total, squares

    def bn_finalize(
        self,
        sq_sum: Self,
        count: Self | int,
        scale: Self | None = None,
        bias: Self | None = None,
        *,
        eps: Self | float = DEFAULT_EPSILON,
        running: tuple[Self, Self] | None = None,
        momentum: Self | float = 0.1,
    ) -> Finalized[Self]:
        """Finish a batch norm's statistics, with this symbol as the sums of `count` values per channel."""
        eq_scale, eq_bias, mean, inv_std = (self._statistic(self.shape) for _ in range(4))
        ports, updated = self._running(running, momentum)
        self.builder.add_operation(
            BNFinalize(
                sum=self.tensor,
                sq_sum=self._parameter(sq_sum),
                accum_count=self.number(count, DataType.INT64),
                scale=self._parameter(scale),
                bias=self._parameter(bias),
                epsilon=self.number(eps),
                eq_scale=eq_scale.tensor,
                eq_bias=eq_bias.tensor,
                saved_mean=mean.tensor,
                saved_inv_var=inv_std.tensor,
                **ports,
            )
        )
        return Finalized(eq_scale, eq_bias, mean, inv_std, *updated)

    def bn_backward_weights(
        self, x: Self, mean: Self, inv_std: Self, scale: Self | None = None
    ) -> BackwardWeights[Self]:
        """The per-channel terms of a batch norm's backward pass, with this symbol as dy."""
        results = [self._statistic(per_channel(self.shape)) for _ in BackwardWeights._fields]
        given = (self._own(x, "x").tensor, self.tensor, *map(self._parameter, (mean, inv_std, scale)))
        self.builder.add_operation(BNBackwardWeights(*given, *(result.tensor for result in results)))  # type: ignore[arg-type]
        return BackwardWeights(*results)

    def _statistic(self, shape: Sequence[int]) -> Self:
        """A new virtual tensor for a statistic, in FLOAT or wider."""
        return self._result(shape, promote(self.tensor.data_type, DataType.FLOAT))

    def _parameter(self, symbol: Self | None, mode: NormMode = NormMode.BATCH_NORM) -> Tensor | None:
        """A parameter at this symbol's rank: along the last axes for layer and RMS norm, else along the channels."""
        if symbol is None:
            return None
        tensor = self._own(symbol, "a norm's parameter").tensor
        missing = max(0, len(self.shape) - len(tensor.shape))
        before = missing if mode in _TRAILING else min(1, missing)
        return self.builder.unsqueeze(tensor, before, missing - before)

    def _trailing(self, parameter: Self | None, trailing_axes: int | None) -> int:
        """The number of last axes that a layer or RMS norm covers."""
        if trailing_axes is not None:
            return fields.integer(trailing_axes, "trailing_axes", 1, len(self.shape))
        shape = () if parameter is None else self._own(parameter, "a norm's parameter").shape
        varying = [len(shape) - axis for axis, extent in enumerate(shape) if extent > 1]
        return min(max(varying, default=1), len(self.shape))

    def _statistics_shape(
        self, mode: NormMode, parameter: Self | None, groups: int | None, trailing_axes: int | None
    ) -> tuple[int, ...]:
        if fields.instance(mode, NormMode, "mode") in _TRAILING:
            count = self._trailing(parameter, trailing_axes)
            return self.shape[:-count] + (1,) * count
        return statistics_shape(mode, self.tensor, None, None, _group_count(groups))

    def _running(
        self, running: tuple[Self, Self] | None, momentum: Self | float
    ) -> tuple[dict[str, Any], tuple[Self | None, Self | None]]:
        """The ports of the running statistics, and their new values."""
        if running is None:
            return {}, (None, None)
        given = fields.ordered(running, "running")
        if len(given) != 2:
            raise BadParamError(f"running has {len(given)} entries, expected the mean and the variance")
        mean, var = (self._statistic(per_channel(self.shape)) for _ in range(2))
        old_mean, old_var = (self._parameter(self._own(symbol, "a running statistic")) for symbol in given)
        ports = {"prev_running_mean": old_mean, "prev_running_var": old_var}
        ports |= {"next_running_mean": mean.tensor, "next_running_var": var.tensor}
        return ports | {"exp_decay_factor": self.number(momentum)}, (mean, var)


def _group_count(groups: object) -> int | None:
    return None if groups is None else fields.integer(groups, "groups", least=1)
