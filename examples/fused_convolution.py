"""A convolution with its bias and ReLU as one plan, built both ways: with cuDNN's builders, and the short way."""

import torch
import torch.nn.functional as F

import tridnn.frontend as fe

handle = fe.Handle()
images = torch.randn(4, 32, 14, 14).to(handle.device, torch.float16, memory_format=torch.channels_last)
weights = (torch.randn(64, 32, 3, 3) / 17).to(handle.device, torch.float16, memory_format=torch.channels_last)
bias = torch.randn(1, 64, 1, 1).to(handle.device, torch.float16)


def with_builders() -> torch.Tensor:
    out = torch.empty(4, 64, 14, 14, dtype=torch.float16, device=handle.device, memory_format=torch.channels_last)

    def like(uid: str, data: torch.Tensor) -> fe.TensorBuilder:
        return fe.TensorBuilder().set_id(uid).set_dim(data.shape).set_stride(data.stride()).set_data_type(data.dtype)

    def pointwise(mode: fe.PointwiseMode) -> fe.OperationBuilder:
        desc = fe.PointwiseDescBuilder().set_mode(mode).build()
        return fe.OperationBuilder(fe.OperationType.POINTWISE).set_pw_desc(desc)

    data = {"x": images, "w": weights, "b": bias, "y": out}
    x, w, b, y = (like(uid, tensor).build() for uid, tensor in data.items())
    sums, biased = (like(uid, out).set_data_type(fe.DataType.FLOAT).set_virtual().build() for uid in "AB")
    conv = fe.ConvDescBuilder().set_math_mode(fe.ConvolutionMode.CROSS_CORRELATION)
    conv.set_pre_padding([1, 1]).set_post_padding([1, 1])
    forward = fe.OperationBuilder(fe.OperationType.CONVOLUTION_FORWARD).set_c_desc(conv.build())
    operations = [
        forward.set_x_desc(x).set_w_desc(w).set_y_desc(sums).build(),
        pointwise(fe.PointwiseMode.ADD).set_x_desc(sums).set_b_desc(b).set_y_desc(biased).build(),
        pointwise(fe.PointwiseMode.RELU_FWD).set_x_desc(biased).set_y_desc(y).build(),
    ]
    graph = fe.OperationGraphBuilder().set_handle(handle).set_operation_graph(operations).build()
    config = fe.EngineHeuristicsBuilder().set_operation_graph(graph).build().engine_configs[0]
    plan = fe.ExecutionPlanBuilder().set_engine_config(config).build()
    plan.execute(fe.VariantPackBuilder().set_uids(list(data)).set_data_pointers(list(data.values())).build())
    return out


def the_short_way() -> torch.Tensor:
    g = fe.GraphBuilder(handle)
    x, w, b = g.input_like(images), g.input_like(weights), g.input_like(bias)
    y = x.conv(w, b, padding=1).relu().output()
    return g.build().plan()({x: images, w: weights, b: bias})[y]


expected = (F.conv2d(images.double(), weights.double(), padding=1) + bias).relu().half()
for way in (with_builders, the_short_way):
    torch.testing.assert_close(way(), expected)
    print(f"{way.__name__} matches torch on {handle.describe()}")
