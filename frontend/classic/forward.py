"""Forward convolution, and the questions that can be asked before it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypedDict, Unpack

import torch

from ...layouts import fields
from ...layouts.errors import BadParamError, NotSupportedError
from ...ops.convolution.descriptor import ConvolutionMode
from ..core.arrays import Array
from ..core.handle import Handle
from ..core.workspace import Workspace
from ..search.timing import SamplingTechnique
from ..symbolic.geometry import Padding, PerAxis
from ..symbolic.graph_builder import GraphBuilder
from ..symbolic.symbol import Symbol
from .algorithms import AlgoTable, ConvolutionFwdAlgo, compare, config_for, plan_for
from .call import Call, TensorSpec, blending, frozen, run, shared, tensors_of, workspace_size


class Geometry(TypedDict, total=False):
    """A convolution's keyword options, as `Symbol.conv` takes them. The default mode is CROSS_CORRELATION."""

    stride: PerAxis
    padding: Padding
    dilation: PerAxis
    mode: ConvolutionMode
    groups: int | None


class Options(Geometry, total=False):
    """A forward convolution's keyword options: its geometry, and how its tensors are packed."""

    vectorized: bool
    """The tensors are NCHW_VECT_C, with a last axis of lanes."""
    reordered: bool
    """The filter is in cuDNN's int8x32 order, and so the tensors are vectorized."""


def check_keywords(given: Geometry, kind: type) -> None:
    """Raise for a keyword that the TypedDict `kind` does not have."""
    if unknown := given.keys() - kind.__annotations__.keys():
        raise BadParamError(f"there is no option {min(unknown)!r}, expected one of {', '.join(kind.__annotations__)}")


def convolution_forward_output_dim(
    x_dim: Sequence[int], w_dim: Sequence[int], **geometry: Unpack[Geometry]
) -> tuple[int, ...]:
    check_keywords(geometry, Geometry)
    x_dim = fields.integers(x_dim, "x_dim", least=0)
    g = GraphBuilder(Handle("cpu"))
    x, w = g.input([1, *x_dim[1:]], torch.float32), g.input(w_dim, torch.float32)
    return x_dim[:1] + x.conv(w, **geometry).shape[1:]


def convolution_forward(
    x: Array,
    w: Array,
    y: Array | None = None,
    algo: ConvolutionFwdAlgo | None = None,
    alpha: float = 1,
    beta: float = 0,
    *,
    tune: bool = False,
    workspace: Array | Workspace | None = None,
    workspace_limit: int | None = None,
    **options: Unpack[Options],
) -> torch.Tensor:
    """y = alpha * conv(x, w) + beta * y. A new y has x's layout and type, or int32 for int8.

    Without `algo`, the best estimate picks among the methods that are neither Winograd's nor FFT's. If the best
    config needs more than a `workspace` array holds, the best that fits takes its place.
    """
    call, inputs, out = _call(x, w, y, options)
    scales, blends = blending(alpha, beta, out, "y")
    call = replace(call, scales=scales, blends=blends) if scales or blends else call
    if inputs[0].shape[:1] == (0,):
        return empty_result(call, out)
    limit = None if workspace_limit is None else fields.integer(workspace_limit, "workspace_limit", least=0)
    chooser = plan_for, (_algo(algo), bool(tune), limit)
    try:
        if workspace is not None and not isinstance(workspace, Workspace):
            workspace = shared(workspace, "the workspace", written=True)
            if workspace.nbytes < workspace_size(call, chooser):
                chooser = plan_for, (algo, bool(tune), workspace.nbytes)
        return run(call, inputs, out, chooser, alpha, beta, workspace)
    except NotSupportedError as reason:
        raise _naming(algo, reason) from None


def get_convolution_forward_workspace_size(
    x: Array,
    w: Array,
    y: Array | None = None,
    *,
    algo: ConvolutionFwdAlgo | None = None,
    tune: bool = False,
    workspace_limit: int | None = None,
    **options: Unpack[Options],
) -> int:
    """The bytes of workspace needed. For FFT and FFT_TILING they include what the transforms take from torch."""
    graph, _ = _with_a_batch(_call(x, w, y, options)[0]).built
    try:
        return config_for(graph, _algo(algo), tune, workspace_limit).memory
    except NotSupportedError as reason:
        raise _naming(algo, reason) from None


def find_convolution_forward_algorithm(
    x: Array,
    w: Array,
    y: Array | None = None,
    *,
    tune: bool = False,
    workspace_limit: int | None = None,
    technique: SamplingTechnique = SamplingTechnique.MEDIAN_OF_THREE,
    **options: Unpack[Options],
) -> AlgoTable:
    """All eight algorithms, usable ones first and fastest first. The tensors' values are neither read nor written.

    Each is timed with the config that `convolution_forward` uses for the same arguments.
    """
    return compare(_with_a_batch(_call(x, w, y, options)[0]).built[0], tune, workspace_limit, technique)


def empty_result(call: Call, out: torch.Tensor | None) -> torch.Tensor:
    """The result for an empty batch, which launches nothing and is checked like a batch of one."""
    (result,) = _with_a_batch(call).built[0].outputs
    if out is None:
        return torch.empty((0, *result.torch_shape[1:]), dtype=result.data_type.dtype, device=call.device)
    if len(out):
        raise BadParamError(f"the output has a batch of {len(out)}, expected 0 like the input's")
    return out


def _with_a_batch(call: Call) -> Call:
    """A call with any empty batch replaced by a batch of one."""

    def filled(spec: TensorSpec) -> TensorSpec:
        return spec._replace(shape=(1, *spec.shape[1:])) if spec.shape[:1] == (0,) else spec

    return replace(call, inputs=(filled(call.inputs[0]), *call.inputs[1:]), output=call.output and filled(call.output))


def _call(
    x: Array, w: Array, y: Array | None, options: Options
) -> tuple[Call, list[torch.Tensor], torch.Tensor | None]:
    """A forward convolution's call, its input tensors, and its output tensor if one is given."""
    check_keywords(options, Options)
    geometry = dict(options)
    out = None if y is None else shared(y, "y", written=True)
    reordered = fields.instance(geometry.pop("reordered", False), bool, "reordered")
    vectorized = fields.instance(geometry.pop("vectorized", False), bool, "vectorized") or reordered
    inputs = tensors_of(x=x, w=w) if out is None else tensors_of(x=x, w=w, y=out)[:2]
    specs = TensorSpec.of(inputs[0], "x", vectorized), TensorSpec.of(inputs[1], "w", vectorized, reordered)
    output = None if out is None else TensorSpec.of(out, "y", vectorized and out.ndim == inputs[0].ndim)
    return Call(Symbol.conv, inputs[0].device, specs, frozen(geometry), output), inputs, out


def _algo(algo: object) -> ConvolutionFwdAlgo | None:
    return None if algo is None else fields.instance(algo, ConvolutionFwdAlgo, "algo")


def _naming(algo: ConvolutionFwdAlgo | None, reason: NotSupportedError) -> NotSupportedError:
    """A refusal, with the name of the algorithm that was asked for before it."""
    return reason if algo is None else NotSupportedError(f"{algo.name} does not run this convolution: {reason}")
