"""The reductions and the norms."""

from collections.abc import Mapping, Sequence
from typing import Any

from ....layouts.errors import NotSupportedError
from ....ops.ir.tensor import Tensor
from ....ops.norm.axes import NormMode, per_channel, statistics_for_scale
from ....ops.norm.operations import NormBackward, NormForward, NormFwdPhase
from ....ops.norm.statistics import GenStats
from ....ops.reduction.operation import Reduction, ReductionDesc, ReductionMode
from .. import enums
from ..enums import data_type, reduction_mode
from ..lowering import Lowering, channels_last, ordered_like, row_major
from ..recording import Method, Ports, Recording
from ..tensors import tensor

NOT_SET = data_type.NOT_SET
Phase = enums.norm_forward_phase
_SUMS = ("_sum_output", "_sq_sum_output")
_GRADIENTS = ("DX", "DSCALE", "DBIAS")
_OVER_IMAGES = (NormMode.BATCH_NORM, NormMode.INSTANCE_NORM)


def _reduction(
    graph: Lowering, input: tensor, mode: reduction_mode, compute_data_type: data_type = NOT_SET, name: str = ""
) -> None:
    """The axes that are 1 in the output's dim are reduced."""
    if mode is reduction_mode.NOT_SET:
        raise ValueError("the mode is not set")
    x, desc = graph.read(input), ReductionDesc(ReductionMode[mode.name], graph.compute_type(compute_data_type))
    graph.add_operation(Reduction(desc, x, graph.write("Y", x.shape, channels_last)))


def _genstats(graph: Lowering, input: tensor, compute_data_type: data_type = NOT_SET, name: str = "") -> None:
    x = graph.read(input)
    total, squares = (graph.write(port, per_channel(x.shape), channels_last) for port in _SUMS)
    graph.add_operation(GenStats(x, total, squares, compute_type=graph.compute_type(compute_data_type)))


def _shared_fields(graph: Lowering, mode: NormMode, **operands: tensor | None) -> dict[str, Any]:
    """The fields of a norm in either direction, with its further operands by port."""
    arguments = graph.node.arguments
    if arguments.get("peer_stats"):
        raise NotSupportedError("peer statistics are out of scope, since a plan runs on one GPU")
    x = graph.read(arguments["input"])
    operands["scale"] = arguments["scale"]
    found: dict[str, Any] = {port: graph.optional(operand, len(x.dim)) for port, operand in operands.items()}
    compute_type = graph.compute_type(arguments.get("compute_data_type", NOT_SET))
    return found | {"normalization_mode": mode, "x": x, "compute_type": compute_type}


def _write_like_input(graph: Lowering, x: Tensor) -> Tensor:
    return graph.write("Y", x.shape, lambda _: graph.inferred[graph.node.arguments["input"]].stride)


def _forward(graph: Lowering, mode: NormMode, phase: Phase, **operands: tensor | None) -> None:
    """A norm that computes its statistics."""
    if phase is Phase.NOT_SET or operands["epsilon"] is None:
        raise ValueError(f"{'norm_forward_phase' if phase is Phase.NOT_SET else 'epsilon'} is not set")
    ports = _shared_fields(graph, mode, **operands)
    x = ports["x"]
    shape = statistics_for_scale(mode, x, ports["scale"])
    like_x = ordered_like(graph.inferred[graph.node.arguments["input"]].stride)
    ports["y"] = _write_like_input(graph, x)
    statistics = {"MEAN": "saved_mean", "INV_VARIANCE": "saved_inv_var"}
    statistics |= {"NEXT_RUNNING_MEAN": "next_running_mean", "NEXT_RUNNING_VAR": "next_running_var"}
    for theirs, own in statistics.items():
        ports[own] = graph.write_if_present(theirs, shape, channels_last if mode in _OVER_IMAGES else like_x)
    # The inverse deviation's dim tells the operation its axes, so it gets one even in inference.
    ports["saved_inv_var"] = ports["saved_inv_var"] or Tensor.scratch(graph.new_id(), shape, x.data_type.register_type)
    graph.add_operation(NormForward(norm_fwd_phase=NormFwdPhase.TRAINING, **ports))


def _backward(graph: Lowering, mode: NormMode, grad: tensor, mean: tensor | None, inv_variance: tensor | None) -> None:
    ports = _shared_fields(graph, mode, dy=grad, saved_mean=mean, saved_inv_var=inv_variance)
    x, shape, strides = ports["x"], (1, *ports["x"].shape[1:]), channels_last
    if mode in _OVER_IMAGES:
        shape = per_channel(x.shape)
    elif mode is NormMode.ADA_LAYER_NORM:
        shape, strides = ports["scale"].shape, row_major
    first, *parameters = graph.node.outputs
    ports["dx"] = graph.write(first, x.shape, strides)
    for theirs, own in zip(parameters, ("d_scale", "d_bias"), strict=False):
        ports[own] = graph.write(theirs, shape, strides)
    graph.add_operation(NormBackward(**ports))


def _batchnorm(
    graph: Lowering,
    input: tensor,
    scale: tensor | None,
    bias: tensor | None,
    in_running_mean: tensor | None,
    in_running_var: tensor | None,
    epsilon: tensor,
    momentum: tensor | None,
    peer_stats: Sequence[tensor] = (),
    compute_data_type: data_type = NOT_SET,
    name: str = "",
) -> None:
    """`momentum` weighs the new batch."""
    running = {"prev_running_mean": in_running_mean, "prev_running_var": in_running_var, "exp_decay_factor": momentum}
    given = running if "NEXT_RUNNING_MEAN" in graph.node.outputs else {}
    _forward(graph, NormMode.BATCH_NORM, Phase.TRAINING, bias=bias, epsilon=epsilon, **given)


def _batchnorm_ports(arguments: Mapping[str, Any]) -> Sequence[str | None]:
    has_running = all(arguments[name] for name in ("in_running_mean", "in_running_var", "momentum"))
    return "Y", "MEAN", "INV_VARIANCE", *(("NEXT_RUNNING_MEAN", "NEXT_RUNNING_VAR") if has_running else (None, None))


def _batchnorm_inference(
    graph: Lowering,
    input: tensor,
    mean: tensor,
    inv_variance: tensor,
    scale: tensor | None,
    bias: tensor | None,
    compute_data_type: data_type = NOT_SET,
    name: str = "",
) -> None:
    ports = _shared_fields(graph, NormMode.BATCH_NORM, bias=bias, saved_mean=mean, saved_inv_var=inv_variance)
    y = _write_like_input(graph, ports["x"])
    graph.add_operation(NormForward(norm_fwd_phase=NormFwdPhase.INFERENCE, y=y, **ports))


def _batchnorm_backward(
    graph: Lowering,
    grad: tensor,
    input: tensor,
    scale: tensor | None,
    mean: tensor,
    inv_variance: tensor,
    peer_stats: Sequence[tensor] = (),
    compute_data_type: data_type = NOT_SET,
    name: str = "",
) -> None:
    _backward(graph, NormMode.BATCH_NORM, grad, mean, inv_variance)


def _rmsnorm_backward(
    graph: Lowering,
    grad: tensor,
    input: tensor,
    scale: tensor | None,
    inv_variance: tensor,
    has_dbias: bool,
    compute_data_type: data_type = NOT_SET,
    name: str = "",
) -> None:
    _backward(graph, NormMode.RMS_NORM, grad, None, inv_variance)


def _in_training(*statistics: str) -> Ports:
    def ports(arguments: Mapping[str, Any]) -> Sequence[str | None]:
        trains = arguments["norm_forward_phase"] is Phase.TRAINING
        return "Y", *(port if trains else None for port in statistics)

    return ports


def _norm(mode: NormMode) -> Method[...]:
    def lower(
        graph: Lowering,
        norm_forward_phase: Phase,
        input: tensor,
        scale: tensor | None,
        bias: tensor | None = None,
        epsilon: tensor | None = None,
        compute_data_type: data_type = NOT_SET,
        name: str = "",
    ) -> None:
        _forward(graph, mode, norm_forward_phase, bias=bias, epsilon=epsilon)

    statistics = ["INV_VARIANCE"] if mode is NormMode.RMS_NORM else ["MEAN", "INV_VARIANCE"]
    return Method(_in_training(*statistics), lower)


def _norm_backward(mode: NormMode) -> Method[...]:
    def lower(
        graph: Lowering,
        grad: tensor,
        input: tensor,
        scale: tensor,
        mean: tensor | None = None,
        inv_variance: tensor | None = None,
        compute_data_type: data_type = NOT_SET,
        name: str = "",
    ) -> None:
        """Without the statistics, it computes them again with an epsilon of 1e-5."""
        _backward(graph, mode, grad, mean, inv_variance)

    return Method(_GRADIENTS, lower)


class NormMethods(Recording):
    """`pygraph`'s reductions and norms."""

    reduction = Method(["Y"], _reduction)
    genstats = Method(_SUMS, _genstats)
    batchnorm = Method(_batchnorm_ports, _batchnorm)
    batchnorm_inference = Method(["Y"], _batchnorm_inference)
    batchnorm_backward = Method(_GRADIENTS, _batchnorm_backward)
    layernorm = _norm(NormMode.LAYER_NORM)
    layernorm_backward = _norm_backward(NormMode.LAYER_NORM)
    adalayernorm = _norm(NormMode.ADA_LAYER_NORM)
    adalayernorm_backward = _norm_backward(NormMode.ADA_LAYER_NORM)
    instancenorm = _norm(NormMode.INSTANCE_NORM)
    instancenorm_backward = _norm_backward(NormMode.INSTANCE_NORM)
    rmsnorm = _norm(NormMode.RMS_NORM)
    rmsnorm_backward = Method(
        lambda given: ("DX", "Dscale", "Dbias" if given["has_dbias"] else None), _rmsnorm_backward
    )
