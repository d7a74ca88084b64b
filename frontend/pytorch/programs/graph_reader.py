"""Read the weights, constants and steps of a program from the graph that `torch.export` makes."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.node import map_aggregate

from ....layouts.errors import BadParamError, NotSupportedError
from ....ops.runtime.torch_private import argument_names
from ..nodes import layer_name, operator_name
from .copies import named_tensors
from .program import OWN_DEVICE, Constant, Ref, Step

Rewrite = Callable[[Graph], None]
ROOT = "exported_model"
"""The model's name within the module that is exported."""
_IDLE = ("_assert_tensor_metadata", "_set_grad_enabled", "profiler.")


class SeveralGraphs(NotSupportedError):
    """The model has control flow that depends on its data."""


class GraphReader:
    """Lists the steps of an exported graph, with those of its `no_grad` and `autocast` blocks in line."""

    def __init__(self, found: ExportedProgram, model: nn.Module, device: torch.device, rewrite: Rewrite | None) -> None:
        self._device, self._rewrite = device, rewrite
        names = {tensor: name for name, tensor in named_tensors(model).items()}
        stored: Mapping[str, Any] = {**found.state_dict, **found.constants}
        given: list[Node] = []
        weights: dict[Node, str] = {}
        constants: dict[Node, Constant] = {}
        placeholders = found.graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, found.graph_signature.input_specs, strict=True):
            if spec.target is None:
                given.append(node)
            elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
                tensor = operator.attrgetter(spec.target.removeprefix(f"{ROOT}."))(model)
                weights[node] = node.meta["name"] = names[tensor]
            else:
                constants[node] = self._constant(spec.target, stored[spec.target])
        self.weights, self.constants = tuple(dict.fromkeys(weights.values())), tuple(constants.values())
        order = {source: Ref(index) for index, source in enumerate([*given, *self.weights, *constants])}
        self.inputs = [order[weights.get(node, node)] for node in placeholders]
        self._first_step = len(order)
        self.steps: list[Step] = []

    def read(self, module: GraphModule, inputs: Sequence[Any], autocast: torch.dtype | None) -> tuple[Any, ...]:
        """Add a graph's steps, and return its outputs."""
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        if self._rewrite:
            self._rewrite(module.graph)
        for node in module.graph.nodes:
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function" and not operator_name(node).startswith(_IDLE):
                values[node] = self._called(node, *map_arg((node.args, node.kwargs), values.get), autocast)
        outputs = map_arg(module.graph.output_node().args[0], values.get)
        return tuple(outputs) if isinstance(outputs, tuple | list) else (outputs,)

    def _called(self, node: Node, args: Any, kwargs: Any, autocast: torch.dtype | None) -> Any:
        name = getattr(node.target, "__name__", "")
        if name == "wrap_with_set_grad_enabled":
            return self.read(args[1], args[2:], autocast)
        if name == "wrap_with_autocast":
            device_type, dtype, is_enabled, _, body, *inputs = args
            if device_type == self._device.type:
                autocast = (dtype or torch.get_autocast_dtype(device_type)) if is_enabled else None
            return self.read(body, inputs, autocast)
        if node.target is operator.getitem and isinstance(args[0], tuple):  # of such a block
            return args[0][args[1]]
        if any(isinstance(argument, GraphModule) for argument in args):
            raise SeveralGraphs(f"torch cannot trace the model to one graph: it calls {name}")
        if "device" in kwargs and "dtype" in argument_names(node.target) and isinstance(node.meta.get("val"), Tensor):
            if "dtype" not in argument_names(node.target)[: len(args)]:
                kwargs = {**kwargs, "dtype": node.meta["val"].dtype}  # the default type may change
        args, kwargs = map_aggregate((args, kwargs), self._portable)
        layer = layer_name(node).removeprefix(ROOT).removeprefix(".")
        self.steps.append(Step(node.target, args, kwargs, layer, autocast))  # type: ignore[arg-type]
        return Ref(self._first_step + len(self.steps) - 1)

    def _constant(self, name: str, value: Any) -> Constant:
        if not isinstance(value, Tensor) or value.is_meta:
            name = name.removeprefix(f"{ROOT}.")
            raise BadParamError(f"the model reads {name}, which is no parameter or buffer, and has no values")
        return Constant(value.detach().to("cpu", copy=True), self._portable(value.device))

    def _portable(self, argument: Any) -> Any:
        if isinstance(argument, torch.device) and argument in (self._device, torch.device(self._device.type)):
            return OWN_DEVICE
        return argument
