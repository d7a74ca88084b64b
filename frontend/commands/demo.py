"""Build, reorder, run and check an int8x32 convolution with bias and ReLU."""

import argparse
from typing import Any

import torch
import torch.nn.functional as F

from ... import frontend as fe
from ... import layouts
from . import common

N, C, K, SIZE = 2, 64, 128, 14
ALPHA = 1 / 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_device(parser)


def run(options: argparse.Namespace) -> int:
    """Print the demo's steps, and with `-v` the plan's explanation. The exit status is 1 if the result is wrong."""
    handle = fe.Handle(options.device)
    print(f"Running on {handle.describe()}.")
    plan = build(handle).plan()
    print(f"Built y = relu(conv(x, w) / {1 / ALPHA:.0f} + b) in int8x32: {N} images, {C} to {K} channels, 3x3 filters.")
    if options.verbose:
        print(f"\n{plan.explain()}\n")
    else:
        print(f"Planned on the engine {', '.join(plan.engine_config.engine_names)}.")
        print(f"It takes {len(plan.launches)} kernel launch(es) and {plan.workspace_size} bytes of workspace.")
    return 0 if check(plan) else 1


def _vectorised(uid: str, dim: list[int], data_type: fe.DataType) -> fe.TensorBuilder:
    """A builder for an NCHW_VECT_C tensor of 32 lanes. Axis 1 of `dim` counts vectors."""
    return fe.TensorBuilder().set_id(uid).set_dim(dim).set_data_type(data_type).set_vector_count_and_dimension(32, 1)


def _pointwise(mode: fe.PointwiseMode, x: fe.Tensor, y: fe.Tensor) -> fe.OperationBuilder:
    desc = fe.PointwiseDescBuilder().set_mode(mode).build()
    return fe.OperationBuilder(fe.OperationType.POINTWISE).set_pw_desc(desc).set_x_desc(x).set_y_desc(y)


def build(handle: fe.Handle) -> fe.OperationGraph:
    """The graph of y = relu(ALPHA * conv(x, w) + b), with the filter and the bias marked as reordered."""
    int8, float32 = fe.DataType.INT8, fe.DataType.FLOAT
    reordered = fe.TensorReordering.INT8x32
    x = _vectorised("x", [N, C // 32, SIZE, SIZE], int8).build()
    w = _vectorised("w", [K, C // 32, 3, 3], int8).set_reorder_type(reordered).build()
    b = _vectorised("b", [1, K // 32, 1, 1], float32).set_reorder_type(reordered).build()
    y = _vectorised("y", [N, K // 32, SIZE, SIZE], int8).build()
    summed, shifted = (_vectorised(uid, list(y.dim), float32).set_virtual().build() for uid in "ca")
    conv = fe.ConvDescBuilder().set_compute_type(fe.DataType.INT32).set_math_mode(fe.ConvolutionMode.CROSS_CORRELATION)
    conv_desc = conv.set_pre_padding([1, 1]).set_post_padding([1, 1]).build()
    convolve = fe.OperationBuilder(fe.OperationType.CONVOLUTION_FORWARD).set_c_desc(conv_desc).set_alpha(ALPHA)
    operations = [
        convolve.set_x_desc(x).set_w_desc(w).set_y_desc(summed).build(),
        _pointwise(fe.PointwiseMode.ADD, summed, shifted).set_b_desc(b).build(),
        _pointwise(fe.PointwiseMode.RELU_FWD, shifted, y).build(),
    ]
    return fe.OperationGraphBuilder().set_handle(handle).set_operation_graph(operations).build()


def check(plan: fe.ExecutionPlan) -> bool:
    """Run a plan of the demo's graph on random data, print each step, and return whether the result is exact."""
    handle, graph = plan.handle, plan.engine_config.graph
    convolution: Any = graph.operations[0]
    x, w, conv_desc = convolution.x, convolution.w, convolution.desc
    (y,) = graph.outputs
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(-100, 100, x.shape, dtype=torch.int8, generator=generator)
    weights = torch.randint(-100, 100, w.shape, dtype=torch.int8, generator=generator)
    bias = torch.randint(-160, 160, (K,), generator=generator) / 8
    packed_images, packed_weights = (layouts.to_vect_c(t.to(handle.device), 32) for t in (images, weights))
    packed_bias = bias.to(handle.device, copy=True)
    fe.reorder_filter_and_bias_int8x32(handle, w, conv_desc, packed_weights, packed_weights, packed_bias, packed_bias)
    print("Reordered the filter and the bias in place.")

    out = torch.empty(y.torch_shape, dtype=torch.int8, device=handle.device)
    data = [packed_images, packed_weights, packed_bias, out]
    plan.execute(fe.VariantPackBuilder().set_uids(["x", "w", "b", "y"]).set_data_pointers(data).build())
    exact = F.conv2d(images.double(), weights.double(), padding=1) * ALPHA + bias.view(K, 1, 1)
    wrong = int((layouts.from_vect_c(out).cpu() != exact.round().clamp(0, 127)).sum())
    print(f"{'FAILED' if wrong else 'OK'}: {out.numel() - wrong} of {out.numel()} values equal torch's in float64.")
    return not wrong
