"""Read a float model's layers from `torch.export`, folding its batch norms on the way."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from ...layouts.errors import BadParamError, Error, NotSupportedError
from ..core.handle import Handle
from ..pytorch.functions import POINTWISE, WINDOWED
from ..pytorch.fusion import Geometry
from ..pytorch.nodes import constants_of, evaluate, layer_name, operator_name
from ..pytorch.rewrite import norm_scale, scaled_filter, shift
from ..symbolic.graph_builder import GraphBuilder
from .network import Kind, Layer, Network

aten = torch.ops.aten
_BATCH = 2  # one would be taken for an axis that broadcasts
_RESHAPES = ("flatten", "view", "reshape", "squeeze", "unsqueeze", "unflatten", "contiguous", "clone", "detach")
_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")


class TracingError(NotSupportedError):
    """torch could not run the model's code on a symbolic input."""


def in_eval_mode(model: torch.nn.Module, convert: Callable[[Tensor], Tensor] = Tensor.detach) -> torch.nn.Module:
    """A copy of a model in eval mode, with its tensors converted. By default they share the model's memory."""
    if not isinstance(model, torch.nn.Module):
        raise BadParamError(f"the model is a {type(model).__name__}, expected a torch.nn.Module")
    model = getattr(model, "_orig_mod", model)  # of torch.compile
    attributes = (value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor))
    copies: dict[int, Any] = {id(tensor): convert(tensor) for tensor in (*model.buffers(), *attributes)}
    copies |= {id(weight): torch.nn.Parameter(convert(weight), requires_grad=False) for weight in model.parameters()}
    return copy.deepcopy(model, copies).eval()


def placement(model: torch.nn.Module) -> dict[str, Any]:
    """The device and type that a model's input should have."""
    weight = next((weight for weight in model.parameters() if weight.is_floating_point()), None)
    if weight is None:
        raise BadParamError("the model has no float parameters, so there is nothing to quantise")
    return {"device": weight.device, "dtype": weight.dtype}


class Trace:
    """A model in eval mode, traced for inputs of one shape, which leaves out the batch."""

    def __init__(self, model: torch.nn.Module, shape: Sequence[int]) -> None:
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
                self.program = torch.export.export(model, (torch.zeros(_BATCH, *shape, **placement(model)),))
        except Error:
            raise
        except Exception as error:  # it runs the model's own code
            cause = str(error).strip().partition("\n")[0]
            raise TracingError(f"torch cannot trace the model on inputs of shape {list(shape)}: {cause}") from error
        graph = self.program.graph
        stored = {**self.program.state_dict, **self.program.constants}
        specs = list(zip(graph.find_nodes(op="placeholder"), self.program.graph_signature.input_specs, strict=True))
        self.weights: dict[Node, Any] = {node: stored[spec.target] for node, spec in specs if spec.target}
        (self.input,) = (node for node, spec in specs if not spec.target)
        self._constants = constants_of(graph, self.weights)
        self._known = dict(self.weights)
        self.layers = {self.input: Layer("input", Kind.INPUT, (*shape, 1, 1) if len(shape) == 1 else tuple(shape))}
        """For each node that depends on the input, the layer that has its values."""
        self.reshapes: list[Node] = []
        self._read_all([node for node in graph.nodes if node.op == "call_function" and node not in self._constants])

        outputs = graph.output_node().args[0]
        if not (isinstance(outputs, Sequence) and all(node in self.layers for node in outputs)):
            raise NotSupportedError("the model returns something that is not a tensor computed from its input")
        results = tuple((self.layers[node], _shape(node)) for node in outputs)
        self.network = Network(_leading_to([layer for layer, _ in results], list(self.layers.values())), results)

    def _read_all(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node.meta.get("val") is not None:  # the others are torch's own assertions
                try:
                    self.layers[node] = self._read(node)
                except Error as error:
                    name = layer_name(node)
                    place = f"the layer {name}" if name else "the model's own code"
                    raise NotSupportedError(f"{operator_name(node)} in {place} cannot run in int8: {error}") from None

    def _read(self, node: Node) -> Layer:
        """The layer that has a node's values. Raises NotSupportedError if it cannot run in int8."""
        operator = _out_of_place(node.target)
        name = operator_name(node).removesuffix("_")
        source = node.args[0] if node.args else None
        if name in _DROPOUTS and node.args[2] and node.args[1]:
            raise NotSupportedError("it is random even in eval mode")
        if name in (*_RESHAPES, *_DROPOUTS) or (name == "to" and node.meta["val"].is_floating_point()):
            return self._reshaped(node)
        if operator is not node.target and isinstance(source, Node) and self._is_shared(source):
            raise NotSupportedError("it writes in place to memory that is also read in another shape")
        if operator in POINTWISE or name == "prelu":
            return self._pointwise(node, operator)
        readers: dict[str, Callable[..., Layer]] = {
            **dict.fromkeys(("conv1d", "conv2d", "conv3d"), self._convolution),
            **dict.fromkeys(("softmax", "log_softmax"), self._softmax),
            "linear": self._linear,
            "batch_norm": self._batch_norm,
            "mean": self._mean,
        }
        if name not in readers and operator not in WINDOWED:
            raise NotSupportedError("tridnn has no int8 form of it")
        x, *arguments = map_arg(node.args, self._operand)
        if not isinstance(x, Layer) or any(isinstance(argument, Layer) for argument in arguments):
            raise NotSupportedError("its first tensor must come from the input, and the others must be weights")
        if name in readers:
            return readers[name](node, x, *arguments, **map_arg(node.kwargs, self._operand))
        return _checked(Layer(_name(node), Kind.WINDOWED, _shape(node), operator, (self._image(node), *arguments)))

    def _operand(self, node: Node) -> Any:
        """A node's layer if it depends on the input, and otherwise its constant value."""
        return self.layers[node] if node in self.layers else evaluate(node, self._known, self.program.graph_module)

    def _is_shared(self, node: Node) -> bool:
        """Whether a node's memory is also read in another shape."""
        if node in self.reshapes:
            source = node.all_input_nodes[0]
            return len(source.users) > 1 or self._is_shared(source)
        return any(user in self.reshapes for user in node.users)

    def _image(self, node: Node) -> Layer:
        """A node's first argument, which must not have been flattened."""
        source = node.all_input_nodes[0]
        if _shape(source) != self.layers[source].shape:
            raise NotSupportedError("its input was reshaped, and int8 activations are kept as images")
        return self.layers[source]

    def _reshaped(self, node: Node) -> Layer:
        """The layer behind a reshape, which must flatten each sample or keep its channels."""
        x = self.layers[node.all_input_nodes[0]]
        shape = tuple(node.meta["val"].shape)
        channels, *sizes = x.shape
        kept = shape[1:2] == (channels,) and [size for size in shape[2:] if size > 1] == [s for s in sizes if s > 1]
        if shape[:1] != (_BATCH,) or not (kept or len(shape) == 2):
            raise NotSupportedError("only a reshape that flattens each sample, or keeps its channels, has an int8 form")
        self.reshapes.append(node)
        return x

    def _convolution(
        self,
        node: Node,
        x: Layer,
        w: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Layer:
        if w.ndim != len(self._image(node).shape) + 1:
            raise NotSupportedError("its input has no batch axis")
        geometry = Geometry.of(w.ndim - 2, stride, 0 if isinstance(padding, str) else padding, dilation, groups)
        if isinstance(padding, str):
            geometry = geometry._replace(padding=padding)  # type: ignore[arg-type]  # `Symbol.conv` takes these too
        bias = w.new_zeros(len(w)) if bias is None else bias
        return Layer(_name(node), Kind.CONVOLUTION, _shape(node), None, (x, w.float(), bias.float()), geometry=geometry)

    def _linear(self, node: Node, x: Layer, w: Tensor, bias: Tensor | None = None) -> Layer:
        if len(_shape(node)) != 1:
            raise NotSupportedError("its input has more axes than [N, features]")
        axes = len(x.shape) - 1
        bias = w.new_zeros(len(w)) if bias is None else bias
        arguments = x, w.float().reshape(len(w), *x.shape), bias.float()
        geometry = Geometry.of(axes, 1, 0, 1, 1)
        return Layer(_name(node), Kind.CONVOLUTION, (len(w), *[1] * axes), None, arguments, geometry=geometry)

    def _batch_norm(self, node: Node, x: Layer, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Layer:
        """A batch norm, folded into the convolution before it where that has no other reader."""
        from_batch, _, eps, _ = rest
        if from_batch:
            raise NotSupportedError("it has no running statistics")
        if len(mean) != x.shape[0]:
            raise NotSupportedError("it follows a flattened image, and so has more weights than there are channels")
        scale = norm_scale(weight, variance, eps).float()
        source = node.all_input_nodes[0]
        if x.kind is Kind.CONVOLUTION and len(source.users) == 1 and source not in self.reshapes:
            inner, w, earlier = x.arguments
            return replace(x, arguments=(inner, scaled_filter(w, scale), shift(scale, bias, mean, earlier).float()))
        scaled = Layer(_name(node), Kind.POINTWISE, x.shape, aten.mul.Tensor, (x, scale))
        return replace(scaled, operator=aten.add.Tensor, arguments=(scaled, shift(scale, bias, mean, None).float()))

    def _mean(self, node: Node, x: Layer, axes: Any = None, keepdim: bool = False, dtype: object = None) -> Layer:
        rank = len(self._image(node).shape) + 1
        if sorted(axis % rank for axis in axes or ()) != list(range(2, rank)):
            raise NotSupportedError("only a mean over all the spatial axes has an int8 form")
        pixel = [1] * (rank - 2)
        operator = getattr(aten, f"adaptive_avg_pool{rank - 2}d").default
        return Layer(_name(node), Kind.WINDOWED, (x.shape[0], *pixel), operator, (x, pixel))

    def _softmax(self, node: Node, x: Layer, axis: int, dtype: object = None) -> Layer:
        if axis % (len(_shape(node)) + 1) != 1 or _shape(node)[0] != x.shape[0]:
            raise NotSupportedError("only a softmax over the channels has an int8 form")
        options = {"log": operator_name(node) == "log_softmax"}
        return Layer(_name(node), Kind.SOFTMAX, x.shape, None, (x,), options)

    def _pointwise(self, node: Node, operator: Any) -> Layer:
        arguments: list[Any] = list(map_arg(node.args, self._operand))
        sources = [source for source in node.all_input_nodes if source in self.layers]
        shapes = {self.layers[source].shape for source in sources}
        result = _shape(node)
        are_images = all(_shape(source) == self.layers[source].shape for source in sources)
        are_alike = len(shapes) == 1 and all(_shape(source) == result for source in sources)
        if not (are_alike or (are_images and {shape[0] for shape in shapes} == {result[0]})):
            raise NotSupportedError("its operands differ in their channels, or were reshaped in different ways")
        shape = shapes.pop() if are_alike else result
        if operator_name(node) == "prelu":
            operator = aten._prelu_kernel.default
            arguments[1] = arguments[1].view(-1, *[1] * (len(result) - 1))
        for index, weights in enumerate(arguments):
            if isinstance(weights, Tensor):
                extents = (1,) * (len(result) + 1 - weights.ndim) + tuple(weights.shape)
                is_per_channel = weights.numel() == extents[1] == shape[0]
                if weights.ndim > len(result) + 1 or not (weights.numel() == 1 or is_per_channel):
                    raise NotSupportedError(f"its weights have shape {list(weights.shape)}, and not one per channel")
                arguments[index] = weights.float().flatten().expand(shape[0])
        return _checked(Layer(_name(node), Kind.POINTWISE, shape, operator, tuple(arguments), dict(node.kwargs)))


def _checked(layer: Layer) -> Layer:
    """A layer, once its function has accepted stand-in operands, so that a refusal can still name the layer."""
    g = GraphBuilder(Handle("cpu"))
    arguments = []
    for argument in layer.arguments:
        if isinstance(argument, Layer):
            arguments.append(g.input((1, *argument.shape), torch.float32))
        elif isinstance(argument, Tensor):
            arguments.append(g.input((1, *layer.shape), torch.float32))
        else:
            arguments.append(argument)
    (POINTWISE | WINDOWED)[layer.operator](*arguments, **layer.options)
    return layer


def _out_of_place(operator: Any) -> Any:
    """The out-of-place variant of an in-place aten operator, and any other operator as it is."""
    name, _, overload = getattr(operator, "__name__", ".").partition(".")
    if not name.endswith("_") or getattr(operator, "namespace", None) != "aten":
        return operator
    return getattr(getattr(aten, name[:-1], None), overload, None)


def _leading_to(outputs: Sequence[Layer], layers: Sequence[Layer]) -> tuple[Layer, ...]:
    """The layers that the outputs depend on, each after its sources."""
    needed = set(outputs)
    for layer in reversed(layers):
        if layer in needed:
            needed.update(layer.sources, *(source.sources for source in layer.sources))
    return tuple(dict.fromkeys(x for layer in layers if layer in needed for x in (*layer.sources, layer)))


def _shape(node: Node) -> tuple[int, ...]:
    """The shape of a node's value, less the batch."""
    return tuple(node.meta["val"].shape[1:])


def _name(node: Node) -> str:
    return layer_name(node) or operator_name(node)
