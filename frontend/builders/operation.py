"""The builder of operations. Setters fill ports, and each kind of operation says which ports it takes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Self

import torch

from ...layouts import DataType, fields
from ...layouts.errors import BadParamError, NotSupportedError
from ...ops.attention.descriptor import SdpaDesc
from ...ops.attention.operations import SdpaBackward, SdpaForward
from ...ops.attention.score_function import steps_of
from ...ops.convolution.descriptor import ConvDesc
from ...ops.convolution.operations import ConvolutionBackwardData, ConvolutionBackwardFilter, ConvolutionForward
from ...ops.ir.operation import Operation, OperationType
from ...ops.ir.pointwise import Pointwise
from ...ops.ir.pointwise_descriptor import PointwiseDesc
from ...ops.ir.tensor import Tensor
from ...ops.ir.view import Concat
from ...ops.matmul.operation import MatMul, MatMulDesc
from ...ops.norm.axes import NormMode
from ...ops.norm.operations import NormBackward, NormForward, NormFwdPhase
from ...ops.norm.statistics import BNBackwardWeights, BNFinalize, BNFinalizeMode, GenStats, GenStatsMode
from ...ops.reduction.operation import Reduction, ReductionDesc
from ...ops.reduction.softmax import SoftmaxBackward, SoftmaxDesc, SoftmaxForward
from ...ops.resample.descriptor import ResampleDesc
from ...ops.resample.operations import ResampleBackward, ResampleForward
from ...ops.rng.operation import Rng, RngDesc
from ...ops.shape.gather import Gather, Pad, PadMode
from ...ops.shape.reshape import Reshape, ReshapeMode
from ...ops.shape.views import Expand, PixelShuffle, Slice
from .base import Builder
from .likely_mistakes import warn_of_undivided_input


class _Kind(NamedTuple):
    """A kind of operation: its class, and how the builder's ports map to that class's fields."""

    operation: type[Operation]
    renamed: Mapping[str, str] = {}
    """From a port to the operation's field, where the two differ. Ports that share a field are spellings of it."""


_KINDS = {
    kind.operation.type: kind
    for kind in (
        _Kind(ConvolutionForward, {"conv": "desc"}),
        _Kind(ConvolutionBackwardData, {"conv": "desc", "dx": "x", "dy": "y"}),
        _Kind(ConvolutionBackwardFilter, {"conv": "desc", "dw": "w", "dy": "y"}),
        _Kind(Pointwise, {"pw": "desc"}),
        _Kind(MatMul, {"matmul": "desc", "a_mat": "a", "b_mat": "b", "c_mat": "c"}),
        _Kind(Reduction, {"reduction": "desc"}),
        _Kind(SoftmaxForward, {"softmax": "desc"}),
        _Kind(SoftmaxBackward, {"softmax": "desc"}),
        _Kind(ResampleForward, {"resample": "desc"}),
        _Kind(ResampleBackward, {"resample": "desc"}),
        _Kind(NormForward),
        _Kind(NormBackward),
        _Kind(GenStats),
        _Kind(BNFinalize),
        _Kind(BNBackwardWeights),
        _Kind(Rng, {"rng": "desc"}),
        _Kind(Reshape),
        _Kind(Concat),
        _Kind(Slice),
        _Kind(Pad),
        _Kind(Expand),
        _Kind(PixelShuffle),
        _Kind(Gather),
        _Kind(SdpaForward, {"sdpa": "desc"}),
        _Kind(SdpaBackward, {"sdpa": "desc"}),
    )
}
_POINTWISE_BACKWARD = _Kind(Pointwise, {"pw": "desc", "dy": "b", "dx": "y"})
_IRREGULAR_SETTERS = {
    "conv": "set_c_desc",
    "saved_mean": "set_saved_mean_and_inv_var",
    "saved_inv_var": "set_saved_mean_and_inv_var",
    "normalization_mode": "set_normalization_mode",
    "norm_fwd_phase": "set_norm_fwd_phase",
    "parts": "set_input_descs",
    "axis": "set_axis",
    "start": "set_slice",
    "pre_padding": "set_padding",
}


def operation_class(kind: OperationType) -> type[Operation]:
    """The class of an operation type. Raises NotSupportedError for a type that has none."""
    if kind not in _KINDS:
        raise NotSupportedError(f"{kind.name} is not supported; give SDPA_FORWARD the page tables, or GATHER the pages")
    return _KINDS[kind].operation


class OperationBuilder(Builder):
    """Builds one operation of a given type. `build` names any port that is missing or does not apply."""

    def __init__(self, kind: OperationType) -> None:
        super().__init__()
        self._kind = fields.instance(kind, OperationType, "the operation's kind")
        operation_class(kind)
        self._setters: dict[str, str] = {}

    def set_x_desc(self, x: Tensor) -> Self:
        return self._port("set_x_desc", Tensor, x=x)

    def set_w_desc(self, w: Tensor) -> Self:
        return self._port("set_w_desc", Tensor, w=w)

    def set_y_desc(self, y: Tensor) -> Self:
        return self._port("set_y_desc", Tensor, y=y)

    def set_b_desc(self, b: Tensor) -> Self:
        """The second operand of a pointwise mode."""
        return self._port("set_b_desc", Tensor, b=b)

    def set_t_desc(self, t: Tensor) -> Self:
        """BINARY_SELECT's condition."""
        return self._port("set_t_desc", Tensor, t=t)

    def set_dx_desc(self, dx: Tensor) -> Self:
        return self._port("set_dx_desc", Tensor, dx=dx)

    def set_dy_desc(self, dy: Tensor) -> Self:
        return self._port("set_dy_desc", Tensor, dy=dy)

    def set_c_desc(self, conv: ConvDesc) -> Self:
        return self._port("set_c_desc", ConvDesc, conv=conv)

    def set_pw_desc(self, pointwise: PointwiseDesc) -> Self:
        return self._port("set_pw_desc", PointwiseDesc, pw=pointwise)

    def set_alpha(self, alpha: float) -> Self:
        """Scales a convolution's result, or a pointwise mode's x."""
        return self._port("set_alpha", float, alpha=fields.real(alpha, "alpha"))

    def set_alpha2(self, alpha2: float) -> Self:
        """Scales a pointwise mode's second operand."""
        return self._port("set_alpha2", float, alpha2=fields.real(alpha2, "alpha2"))

    def set_beta(self, beta: float) -> Self:
        """Scales the output's earlier contents, which are then added. At 0 they are not read."""
        return self._port("set_beta", float, beta=fields.real(beta, "beta"))

    def set_dw_desc(self, dw: Tensor) -> Self:
        return self._port("set_dw_desc", Tensor, dw=dw)

    def set_matmul_desc(self, matmul: MatMulDesc) -> Self:
        return self._port("set_matmul_desc", MatMulDesc, matmul=matmul)

    def set_a_mat_desc(self, a_mat: Tensor) -> Self:
        return self._port("set_a_mat_desc", Tensor, a_mat=a_mat)

    def set_b_mat_desc(self, b_mat: Tensor) -> Self:
        return self._port("set_b_mat_desc", Tensor, b_mat=b_mat)

    def set_c_mat_desc(self, c_mat: Tensor) -> Self:
        return self._port("set_c_mat_desc", Tensor, c_mat=c_mat)

    def set_reduction_desc(self, reduction: ReductionDesc) -> Self:
        return self._port("set_reduction_desc", ReductionDesc, reduction=reduction)

    def set_softmax_desc(self, softmax: SoftmaxDesc) -> Self:
        return self._port("set_softmax_desc", SoftmaxDesc, softmax=softmax)

    def set_resample_desc(self, resample: ResampleDesc) -> Self:
        return self._port("set_resample_desc", ResampleDesc, resample=resample)

    def set_idx_desc(self, idx: Tensor) -> Self:
        """Each maximum's position inside its pooling window, or the positions that a GATHER takes."""
        return self._port("set_idx_desc", Tensor, idx=idx)

    def set_reshape_mode(self, reshape_mode: ReshapeMode) -> Self:
        return self._port("set_reshape_mode", ReshapeMode, reshape_mode=reshape_mode)

    def set_input_descs(self, inputs: Sequence[Tensor]) -> Self:
        """The tensors that a CONCAT joins, in order."""
        what = f"{self._kind.name}: the inputs given to set_input_descs"
        parts = tuple(fields.instance(part, Tensor, f"one of {what}") for part in fields.ordered(inputs, what))
        return self._port("set_input_descs", tuple, parts=parts)

    def set_axis(self, axis: int) -> Self:
        """The axis of a CONCAT or a GATHER."""
        return self._port("set_axis", int, axis=fields.integer(axis, "the axis"))

    def set_in_place_index(self, index: int) -> Self:
        """cuDNN's promise that this input of a CONCAT is bound to its place in y. Any input may be, without it."""
        return self._port("set_in_place_index", int, in_place_index=fields.integer(index, "the in-place index"))

    def set_slice(self, start: Sequence[int], stop: Sequence[int], step: Sequence[int] = ()) -> Self:
        """Along each axis, a SLICE takes the elements `range(start, stop, step)`. The steps default to 1."""
        given = {"start": start, "stop": stop, "step": step}
        return self._port("set_slice", tuple, **{name: fields.integers(given[name], name) for name in given})

    def set_padding(self, before: Sequence[int], after: Sequence[int]) -> Self:
        """The elements that a PAD adds at each end of each axis. A negative width removes that many."""
        given = {"pre_padding": before, "post_padding": after}
        return self._port("set_padding", tuple, **{name: fields.integers(given[name], name) for name in given})

    def set_pad_mode(self, pad_mode: PadMode) -> Self:
        return self._port("set_pad_mode", PadMode, pad_mode=pad_mode)

    def set_pad_value(self, value: float) -> Self:
        """What CONSTANT padding holds. The default is 0."""
        return self._port("set_pad_value", float, pad_value=fields.real(value, "the padding's value"))

    def set_rng_desc(self, rng: RngDesc) -> Self:
        return self._port("set_rng_desc", RngDesc, rng=rng)

    def set_seed(self, seed: int) -> Self:
        return self._port("set_seed", int, seed=fields.integer(seed, "the seed", least=-(2**63)))

    def set_seed_desc(self, seed_desc: Tensor) -> Self:
        """A seed that is bound at execution. It takes precedence over `set_seed`."""
        return self._port("set_seed_desc", Tensor, seed_desc=seed_desc)

    def set_offset_desc(self, offset_desc: Tensor) -> Self:
        return self._port("set_offset_desc", Tensor, offset_desc=offset_desc)

    def set_normalization_mode(self, normalization_mode: NormMode) -> Self:
        return self._port("set_normalization_mode", NormMode, normalization_mode=normalization_mode)

    def set_norm_fwd_phase(self, norm_fwd_phase: NormFwdPhase) -> Self:
        return self._port("set_norm_fwd_phase", NormFwdPhase, norm_fwd_phase=norm_fwd_phase)

    def set_gen_stats_mode(self, gen_stats_mode: GenStatsMode) -> Self:
        return self._port("set_gen_stats_mode", GenStatsMode, gen_stats_mode=gen_stats_mode)

    def set_bn_finalize_mode(self, bn_finalize_mode: BNFinalizeMode) -> Self:
        return self._port("set_bn_finalize_mode", BNFinalizeMode, bn_finalize_mode=bn_finalize_mode)

    def set_compute_type(self, compute_type: DataType | torch.dtype) -> Self:
        """The compute type of a norm or of its statistics, which have no descriptor to hold it."""
        return self._port("set_compute_type", DataType, compute_type=DataType.for_compute(compute_type, "compute_type"))

    def set_group_count(self, groups: int) -> Self:
        """GROUP_NORM's number of groups. It can be left out if saved statistics of dim [N, G, 1, ...] give it."""
        return self._port("set_group_count", int, group_count=fields.integer(groups, "the group count", least=1))

    def set_sum_desc(self, sum: Tensor) -> Self:
        return self._port("set_sum_desc", Tensor, sum=sum)

    def set_sq_sum_desc(self, sq_sum: Tensor) -> Self:
        return self._port("set_sq_sum_desc", Tensor, sq_sum=sq_sum)

    def set_scale(self, scale: Tensor) -> Self:
        return self._port("set_scale", Tensor, scale=scale)

    def set_bias(self, bias: Tensor) -> Self:
        return self._port("set_bias", Tensor, bias=bias)

    def set_scale_and_bias(self, scale: Tensor, bias: Tensor) -> Self:
        return self._port("set_scale_and_bias", Tensor, scale=scale, bias=bias)

    def set_epsilon_tensor(self, epsilon: Tensor) -> Self:
        return self._port("set_epsilon_tensor", Tensor, epsilon=epsilon)

    def set_exp_decay_factor_tensor(self, exp_decay_factor: Tensor) -> Self:
        return self._port("set_exp_decay_factor_tensor", Tensor, exp_decay_factor=exp_decay_factor)

    def set_accum_count_tensor(self, accum_count: Tensor) -> Self:
        return self._port("set_accum_count_tensor", Tensor, accum_count=accum_count)

    def set_prev_running_mean_and_var(self, prev_running_mean: Tensor, prev_running_var: Tensor) -> Self:
        return self._port(
            "set_prev_running_mean_and_var",
            Tensor,
            prev_running_mean=prev_running_mean,
            prev_running_var=prev_running_var,
        )

    def set_next_running_mean_and_var(self, next_running_mean: Tensor, next_running_var: Tensor) -> Self:
        return self._port(
            "set_next_running_mean_and_var",
            Tensor,
            next_running_mean=next_running_mean,
            next_running_var=next_running_var,
        )

    def set_saved_mean_and_inv_var(self, saved_mean: Tensor, saved_inv_var: Tensor) -> Self:
        return self._port("set_saved_mean_and_inv_var", Tensor, saved_mean=saved_mean, saved_inv_var=saved_inv_var)

    def set_saved_inv_var(self, saved_inv_var: Tensor) -> Self:
        return self._port("set_saved_inv_var", Tensor, saved_inv_var=saved_inv_var)

    def set_eq_scale_and_bias(self, eq_scale: Tensor, eq_bias: Tensor) -> Self:
        return self._port("set_eq_scale_and_bias", Tensor, eq_scale=eq_scale, eq_bias=eq_bias)

    def set_eq_scales_and_bias(self, eq_dy_scale: Tensor, eq_x_scale: Tensor, eq_bias: Tensor) -> Self:
        return self._port(
            "set_eq_scales_and_bias", Tensor, eq_dy_scale=eq_dy_scale, eq_x_scale=eq_x_scale, eq_bias=eq_bias
        )

    def set_d_scale(self, d_scale: Tensor) -> Self:
        return self._port("set_d_scale", Tensor, d_scale=d_scale)

    def set_d_bias(self, d_bias: Tensor) -> Self:
        return self._port("set_d_bias", Tensor, d_bias=d_bias)

    def set_d_scale_and_d_bias(self, d_scale: Tensor, d_bias: Tensor) -> Self:
        return self._port("set_d_scale_and_d_bias", Tensor, d_scale=d_scale, d_bias=d_bias)

    def set_sdpa_desc(self, sdpa: SdpaDesc) -> Self:
        return self._port("set_sdpa_desc", SdpaDesc, sdpa=sdpa)

    def set_q_desc(self, q: Tensor) -> Self:
        return self._port("set_q_desc", Tensor, q=q)

    def set_k_desc(self, k: Tensor) -> Self:
        return self._port("set_k_desc", Tensor, k=k)

    def set_v_desc(self, v: Tensor) -> Self:
        return self._port("set_v_desc", Tensor, v=v)

    def set_o_desc(self, o: Tensor) -> Self:
        return self._port("set_o_desc", Tensor, o=o)

    def set_stats_desc(self, stats: Tensor) -> Self:
        """The logarithm of each softmax's denominator in attention."""
        return self._port("set_stats_desc", Tensor, stats=stats)

    def set_do_desc(self, do: Tensor) -> Self:
        return self._port("set_do_desc", Tensor, do=do)

    def set_dq_desc(self, dq: Tensor) -> Self:
        return self._port("set_dq_desc", Tensor, dq=dq)

    def set_dk_desc(self, dk: Tensor) -> Self:
        return self._port("set_dk_desc", Tensor, dk=dk)

    def set_dv_desc(self, dv: Tensor) -> Self:
        return self._port("set_dv_desc", Tensor, dv=dv)

    def set_mask_desc(self, mask: Tensor) -> Self:
        """True where a query may see a key."""
        return self._port("set_mask_desc", Tensor, mask=mask)

    def set_seq_len_q_desc(self, seq_len_q: Tensor) -> Self:
        """Each sample's number of queries. Likewise its keys."""
        return self._port("set_seq_len_q_desc", Tensor, seq_len_q=seq_len_q)

    def set_seq_len_kv_desc(self, seq_len_kv: Tensor) -> Self:
        return self._port("set_seq_len_kv_desc", Tensor, seq_len_kv=seq_len_kv)

    def set_ragged_offset_q_desc(self, ragged_offset_q: Tensor) -> Self:
        """The row at which each sample's queries start, and then where the last one's end. Likewise the keys."""
        return self._port("set_ragged_offset_q_desc", Tensor, ragged_offset_q=ragged_offset_q)

    def set_ragged_offset_kv_desc(self, ragged_offset_kv: Tensor) -> Self:
        return self._port("set_ragged_offset_kv_desc", Tensor, ragged_offset_kv=ragged_offset_kv)

    def set_score_function(self, scores: Tensor, operations: Sequence[Operation]) -> Self:
        """Pointwise operations, in order, that start from attention's `scores`. The last one's result replaces those.

        They belong to this operation, and are not listed in the graph.
        """
        listed = fields.ordered(operations, "the score function")
        pointwise = [
            fields.instance(operation, Pointwise, "an operation of the score function") for operation in listed
        ]
        steps, inputs = steps_of(fields.instance(scores, Tensor, "the score function's scores"), pointwise)
        return self._port("set_score_function", tuple, score_function=steps, score_inputs=inputs)

    def set_sink_desc(self, sink: Tensor) -> Self:
        """One more logit for each head of attention, which has no value."""
        return self._port("set_sink_desc", Tensor, sink=sink)

    def set_d_sink_desc(self, d_sink: Tensor) -> Self:
        return self._port("set_d_sink_desc", Tensor, d_sink=d_sink)

    def set_page_table_k_desc(self, page_table_k: Tensor) -> Self:
        """With a table, k is a pool of pages. Likewise v."""
        return self._port("set_page_table_k_desc", Tensor, page_table_k=page_table_k)

    def set_page_table_v_desc(self, page_table_v: Tensor) -> Self:
        return self._port("set_page_table_v_desc", Tensor, page_table_v=page_table_v)

    def set_m_override_desc(self, sizes: Tensor) -> NoReturn:
        raise NotSupportedError("matmul size overrides are not supported; mask with GEN_INDEX and BINARY_SELECT")

    set_n_override_desc = set_k_override_desc = set_m_override_desc

    def add_peer_stat_tensor(self, peer: Tensor | Sequence[Tensor]) -> NoReturn:
        raise NotSupportedError(
            "multi-GPU peer statistics are not supported; add up GEN_STATS' sums across the GPUs, "
            "and pass them to BN_FINALIZE_STATISTICS"
        )

    set_peer_stat_tensor = add_peer_stat_tensor

    def build(self) -> Operation:
        pointwise = self._fields.get("pw")
        backward = self._kind is OperationType.POINTWISE and pointwise and pointwise.mode.is_backward
        kind = _POINTWISE_BACKWARD if backward else _KINDS[self._kind]
        accepted = {field.name: field for field in dataclasses.fields(kind.operation)}
        values: dict[str, Any] = {}
        setters: dict[str, str] = {}
        for port, value in self._fields.items():
            name = kind.renamed.get(port, port)
            setter = self._setters[port]
            if name in setters:
                raise BadParamError(f"{self._kind.name}: {setters[name]} and {setter} spell one port; call only one")
            if name in accepted:
                values[name], setters[name] = value, setter
            elif (port, value) not in (("alpha", 1), ("alpha2", 1), ("beta", 0)):  # C++ callers set these everywhere
                raise BadParamError(f"{self._kind.name}: {setter} does not apply to this operation")
        for name, field in accepted.items():
            if name not in values and field.default is dataclasses.MISSING:
                port = next((port for port, target in kind.renamed.items() if target == name), name)
                setter = _IRREGULAR_SETTERS.get(port, f"set_{port}_desc")
                raise BadParamError(f"{self._kind.name}: {port} is not set; call {setter} before build")
        operation = kind.operation(**values)
        warn_of_undivided_input(operation)
        return operation

    def _port(self, setter: str, kind: type, **values: object) -> Self:
        """Fill ports with values checked to be of `kind`, and remember the setter's name for messages."""
        for port, value in values.items():
            fields.instance(value, kind, f"{self._kind.name}: the {port} given to {setter}")
            self._setters[port] = setter
        return self._set(**values)
