"""A case through cuDNN's graph API."""

import functools
import time
from typing import Any

import cudnn
import torch

from .case import Case, Stage, Tensors

_MOST_PLANS = 20
_BUILD_SECONDS = 15

_handle = functools.cache(cudnn.create_handle)


def _strides(tensor: torch.Tensor, channels_last: bool) -> list[int]:
    """cuDNN reads the layout from the strides of size-1 axes too."""
    if tensor.ndim < 4 or not channels_last:
        return list(torch.empty(tensor.shape, device="meta").stride())
    first, *spatial, channels = torch.empty(tensor.movedim(1, -1).shape, device="meta").stride()
    return [first, channels, *spatial]


class _Nodes:
    """The case's tensors as attributes, each declared in the graph when it is first used."""

    reductions = cudnn.reduction_mode

    def __init__(self, case: Case, graph: Any) -> None:
        self._graph, self._tensors = graph, case.activations | case.weights | case.outputs | case.temporaries()
        self._channels_last = not next(iter(case.activations.values())).is_contiguous()
        self.bound: dict[str, Any] = {}
        self.summing = {"compute_data_type": cudnn.data_type.INT32} if case.dtype == torch.int8 else {}

    def __getattr__(self, name: str) -> Any:
        return self.bound[name] if name in self.bound else self._declare(name, self._tensors[name])

    def first_of(self, name: str) -> Any:
        return self._declare(name, self._tensors[name][:, :1])

    def shaped(self, node: Any, name: str) -> Any:
        return node.set_dim(list(self._tensors[name].shape)).set_stride(self._strides(self._tensors[name]))

    def store(self, name: str, node: Any) -> None:
        self.bound[name] = self.shaped(node, name).set_output(True).set_data_type(self._tensors[name].dtype)

    def _strides(self, tensor: torch.Tensor) -> list[int]:
        return _strides(tensor, self._channels_last)

    def _declare(self, name: str, like: torch.Tensor) -> Any:
        self.bound[name] = self._graph.tensor(dim=list(like.shape), stride=self._strides(like), data_type=like.dtype)
        return self.bound[name]


class CudnnGraph:
    """The first plans of all three heuristic modes. The very first is often not the fastest.

    Raises RuntimeError if cuDNN has none. Building needs no data.
    """

    def __init__(self, case: Case, stage: Stage) -> None:
        kinds = cudnn.data_type
        graph = cudnn.pygraph(intermediate_data_type=kinds.FLOAT, compute_data_type=kinds.FLOAT, handle=_handle())
        self._graph, self._nodes = graph, _Nodes(case, graph)
        self.written = list(outputs := stage(graph, self._nodes))
        for name, node in outputs.items():
            self._nodes.store(name, node)
        try:
            graph.validate()
            graph.build_operation_graph()
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.B, cudnn.heur_mode.FALLBACK])
            if case.is_exact_fp32:
                graph.deselect_numeric_notes([cudnn.numerical_note.TENSOR_CORE])
            graph.check_support()
        except (cudnn.cudnnGraphNotSupportedError, ValueError) as error:
            raise RuntimeError(str(error)) from error
        self.plans: dict[str, int] = {}
        deadline = time.monotonic() + _BUILD_SECONDS
        for index in range(graph.get_execution_plan_count()):
            if len(self.plans) == _MOST_PLANS or (self.plans and time.monotonic() > deadline):
                break
            try:
                if (name := graph.get_plan_name_at_index(index)) not in self.plans:
                    graph.build_plan_at_index(index)
                    self.plans[name] = index
            except (cudnn.cudnnGraphNotSupportedError, RuntimeError):
                continue
        if not self.plans:
            raise RuntimeError("no plan could be built")

    @property
    def workspace_size(self) -> int:
        return max(map(self._graph.get_workspace_size_plan_at_index, self.plans.values()))

    def execute(self, plan: str, tensors: Tensors, workspace: torch.Tensor) -> None:
        cudnn.set_stream(handle=_handle(), stream=torch.cuda.current_stream().cuda_stream)
        pack = {node: tensors[name].data_ptr() for name, node in self._nodes.bound.items()}
        self._graph.execute_plan_at_index(pack, workspace, self.plans[plan], handle=_handle())
