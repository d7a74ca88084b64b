"""Trace to ATen without the decompositions that torch applies on its own.

Interpolation would otherwise arrive as gathers and float32 temporaries, and circular padding as assignments to slices.
Whichever side runs them, the whole operator is faster.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from ...ops.runtime.torch_private import aot_autograd, shaped_by, traced_as
from .fusion import empty_image

aten = torch.ops.aten

_NEAREST = [f"{name}{count}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for count in (1, 2, 3)]
_SMOOTH = ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"]
_OTHERS = ["hardshrink", "softshrink", "multi_margin_loss", "multilabel_margin_loss_forward"]
_LOSSES = ["mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy"]
_DECOMPOSED = [
    *(getattr(aten, f"{name}{direction}") for name in _LOSSES for direction in ("", "_backward")),
    *(aten._fused_rms_norm, aten._fused_rms_norm_backward, aten._prelu_kernel_backward),
    *(aten.binary_cross_entropy_with_logits, aten.log_sigmoid_forward, aten.log_sigmoid_backward),
]


@torch.library.custom_op("tridnn::pad_circular", mutates_args=())
def _pad_circular(x: Tensor, widths: list[int]) -> Tensor:
    """Circular padding, for which ATen has no operator that stays whole."""
    return aten._pad_circular(x, widths)


@_pad_circular.register_fake
def _(x: Tensor, widths: list[int]) -> Tensor:
    return aten._pad_circular.default.decompose(x, widths)


pad_circular = torch.ops.tridnn.pad_circular.default


def _upsample_to_sizes(operator: Any, x: Tensor, sizes: Sequence[int] | None, *rest: Any) -> Tensor:
    """An interpolation's overload that takes sizes or scale factors, as the one that takes both."""
    *align_corners, scales = rest
    if sizes is None:
        sizes = [torch.sym_int(size * scale) for size, scale in zip(x.shape[2:], scales, strict=True)]
    if isinstance(x.shape[0], int) and x.shape[0] == 0:  # torch cannot trace every mode on an empty batch
        return x.reshape(*x.shape[:2], *sizes).clone()
    return operator(x, sizes, *align_corners, *(scales or ()))


def _upsampling_gradient(dy: Tensor, _: object, x_shape: Sequence[int], *options: object) -> Tensor:
    """An empty result. torch's own function for most modes cannot take symbolic sizes."""
    return empty_image(x_shape, dy)


def _substitutes() -> dict[Any, Callable[..., Any] | None]:
    """What to trace in each operator's place. None stands for the operator itself."""
    found: dict[Any, Callable[..., Any] | None] = {}
    for name in (*_NEAREST, *_SMOOTH, *_OTHERS):
        packet = getattr(aten, name)
        found[packet.default] = None
        if name not in _OTHERS:
            found[packet.vec] = functools.partial(_upsample_to_sizes, packet.default)
    return found


def _whole_circular_padding(module: GraphModule) -> None:
    """Where it needs no gradient, and crops nothing."""
    for node in module.graph.nodes:
        if node.op == "call_function" and getattr(node.target, "__name__", None) == "pad":
            given = dict(zip(("input", "pad", "mode", "value"), node.args, strict=False)) | dict(node.kwargs)
            result = node.meta.get("example_value")
            if given.get("mode") == "circular" and result is not None and not result.requires_grad:
                if all(isinstance(width, int) and width >= 0 for width in given["pad"]):
                    node.target, node.args, node.kwargs = pad_circular, (given["input"], list(given["pad"])), {}


def _whole_global_pooling(module: GraphModule) -> None:
    """Where it needs a gradient. torch would follow a mean with an `as_strided`, whose gradient no plan can take."""
    for node in module.graph.find_nodes(op="call_function", target=torch.nn.functional.adaptive_avg_pool2d):
        result = node.meta.get("example_value")
        if result is not None and result.requires_grad and node.args:
            if all(isinstance(size, int) and size == 1 for size in result.shape[-2:]):
                node.target, node.args, node.kwargs = aten._adaptive_avg_pool2d.default, (node.args[0], [1, 1]), {}


def traced(module: GraphModule, example_inputs: Sequence[Any], **options: Any) -> Callable[..., Any]:
    """What AOTAutograd makes of Dynamo's graph, with these options, which name the compilers for the ATen graphs."""
    _whole_circular_padding(module)
    _whole_global_pooling(module)
    module.recompile()
    gradients = [getattr(aten, f"{name}_backward").default for name in (*_NEAREST, *_SMOOTH)]
    with traced_as(_substitutes()), shaped_by(_upsampling_gradient, gradients):
        return aot_autograd(decomposed=_DECOMPOSED, **options)(module, example_inputs)


def inference_graph(module: GraphModule, example_inputs: Sequence[Any]) -> GraphModule:
    """The ATen graph that the backend would get. It ends with a `copy_` into each input that the module writes."""
    graphs: list[GraphModule] = []

    def keep(graph: GraphModule, _: object) -> Callable[..., Any]:
        def boxed(inputs: list[Any]) -> Any:
            return graph(*inputs)

        graphs.append(graph)
        boxed._boxed_call = True  # type: ignore[attr-defined]
        return boxed

    with torch.no_grad():
        traced(module, example_inputs, fw_compiler=keep, keep_inference_input_mutations=True)
    return graphs[0]
