"""A case through cuDNN's graph API, and through torch's fused cuDNN calls."""

import functools
import time
from typing import Any

import cudnn
import torch

from .cases import BUFFER_SETS, Case, Run

_MOST_PLANS = 20
_BUILD_SECONDS = 15


def graph_runs(case: Case, per_channel: bool = True) -> dict[str, Run]:
    """A run for each of the first plans of all three heuristic modes. The very first is often not the fastest."""
    handle, kinds, layer = cudnn.create_handle(), cudnn.data_type, case.layer
    graph = cudnn.pygraph(intermediate_data_type=kinds.FLOAT, compute_data_type=kinds.FLOAT, handle=handle)
    buffers: dict[Any, list[torch.Tensor]] = {}

    def declare(*tensors: torch.Tensor) -> Any:
        dim, stride = list(tensors[0].shape), list(tensors[0].stride())
        if dim[2:] == [1, 1]:  # cuDNN reads the layout from the strides of size-1 axes too
            stride = [dim[1], 1, dim[1], dim[1]]
        buffers[node := graph.tensor(dim=dim, stride=stride, data_type=tensors[0].dtype)] = list(tensors)
        return node

    y = graph.conv_fprop(
        image=declare(*case.xs),
        weight=declare(case.w),
        padding=[layer.R // 2] * 2,
        stride=[layer.stride] * 2,
        dilation=[1, 1],
        compute_data_type=kinds.INT32 if case.is_int8 else kinds.FLOAT,
    )
    if case.is_int8:
        y = graph.mul(a=y, b=declare(case.scale if per_channel else case.scale[:, :1]))
    if layer.residual:
        y = graph.add(a=y, b=declare(*case.zs))
    y = graph.relu(input=graph.add(a=y, b=declare(case.bias)))
    y.set_output(True).set_data_type(case.dtype).set_dim(list(case.ys[0].shape)).set_stride(list(case.ys[0].stride()))
    buffers[y] = case.ys
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.B, cudnn.heur_mode.FALLBACK])
    graph.check_support()

    def run(index: int, workspace: torch.Tensor, call: int) -> torch.Tensor:
        cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
        pack = {node: tensors[call % len(tensors)] for node, tensors in buffers.items()}
        graph.execute_plan_at_index(pack, workspace, index, handle=handle)
        return pack[y]

    runs: dict[str, Run] = {}
    deadline = time.monotonic() + _BUILD_SECONDS
    for index in range(graph.get_execution_plan_count()):
        name = f"graph {graph.get_plan_name_at_index(index)}" + ", one scale" * (not per_channel)
        if name in runs or len(runs) >= _MOST_PLANS or time.monotonic() > deadline:
            continue
        try:
            graph.build_plan_at_index(index)
        except (cudnn.cudnnGraphNotSupportedError, RuntimeError):
            continue
        workspace = torch.empty(graph.get_workspace_size_plan_at_index(index) + 1, dtype=torch.uint8, device="cuda")
        runs[name] = functools.partial(run, index, workspace)
    return runs


def torch_runs(case: Case) -> dict[str, Run]:
    torch.backends.cudnn.benchmark = True
    layer, bias = case.layer, case.bias.flatten()
    geometry = ([layer.stride] * 2, [layer.R // 2] * 2, [1, 1], 1)

    def run(call: int) -> torch.Tensor:
        x = case.xs[call % BUFFER_SETS]
        if layer.residual:
            return torch.cudnn_convolution_add_relu(x, case.w, case.zs[call % BUFFER_SETS], 1, bias, *geometry)
        return torch.cudnn_convolution_relu(x, case.w, bias, *geometry)

    return {"torch, cudnn.benchmark": run}
