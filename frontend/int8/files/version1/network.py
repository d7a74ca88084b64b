"""A version 1 file's arithmetic, spelled in torch so that the int8 passes find the same integers."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .....layouts.errors import NotSupportedError
from ....pytorch.programs.calls import CPU
from ....pytorch.programs.nests import filled, flatten
from ....pytorch.quantized import fake_quantize
from ...passes.recipe import HIGHEST, LOWEST
from .layers import OPERATORS, Layer, Source

FLOAT_MODEL = "float_model."
"""How the names of the float model's tensors begin, within a `Network`."""


class Operation(nn.Module):
    """A layer with its weights. `step` is the scale of its result in int8, or 0 if that is not rounded."""

    def __init__(self, layer: Layer, weights: Mapping[str, Tensor], step: float, folded_scale: float) -> None:
        super().__init__()
        self.layer, self.step, self.folded_scale = layer, step, folded_scale
        for role, tensor in weights.items():
            self.register_buffer(role, tensor.contiguous())

    def forward(self, results: Sequence[Tensor], steps: Sequence[float]) -> Tensor:
        """Its unrounded result, from the results and steps of the layers before it."""
        operator, arguments, options, _ = self.layer
        x, step = results[self.layer.sources[0]], steps[self.layer.sources[0]]

        def per_channel(role: str) -> Tensor:
            return self.get_buffer(role).view(-1, *[1] * (x.ndim - 2))

        def operand(index: int, argument: Any) -> Any:
            if hasattr(self, f"operand{index}"):
                return per_channel(f"operand{index}")
            return results[argument.number] if isinstance(argument, Source) else argument

        if operator == "convolution":
            convolve: Any = (F.conv1d, F.conv2d, F.conv3d)[x.ndim - 3]
            sums = convolve(x * (1 / step), self.get_buffer("filter").float(), **options)
            return (sums * per_channel("scale") + per_channel("bias")) * (1 / self.folded_scale)
        if operator == "softmax":
            return x.log_softmax(1) if options.get("log") else x.softmax(1)
        return OPERATORS[operator](*(operand(index, argument) for index, argument in enumerate(arguments)), **options)


class Network(nn.Module):
    """A file's layers, whose outputs have the shapes and the nesting that the float model gives its own.

    In a trace, `type_as` pairs each output with the float model's. `compare_and_drop_float_model` parts them again.
    """

    def __init__(self, operations: Sequence[Operation], outputs: Sequence[int], model: nn.Module) -> None:
        super().__init__()
        self.layers, self.outputs, self.float_model = nn.ModuleList(operations), outputs, model
        self.steps = [operation.step for operation in operations]
        self.register_buffer("one", torch.ones((), dtype=torch.float32, device=CPU))
        self.register_buffer("zero", torch.zeros((), dtype=torch.float32, device=CPU))
        _register_tensor_attributes(model)

    def forward(self, x: Tensor) -> Any:
        dtype = next((w.dtype for w in self.float_model.parameters() if w.is_floating_point()), x.dtype)
        floats: list[tuple[str, Any]] = []
        nest = flatten(self.float_model(x.new_zeros(2, *x.shape[1:], dtype=dtype)), "the model's result", floats)
        if len(floats) != len(self.outputs):
            raise NotSupportedError(f"it has {len(floats)} outputs, where the packed model has {len(self.outputs)}")

        exact = [x[..., None, None] if x.ndim == 2 else x]
        results = [self._rounded(exact[0], self.steps[0])]
        for layer, step in zip(list(self.layers)[1:], self.steps[1:], strict=True):
            exact.append(layer(results, self.steps))
            results.append(self._rounded(exact[-1], step) if step else exact[-1])
        pairs = zip(self.outputs, floats, strict=True)
        return filled(nest, (_shaped_like(exact[number], like).type_as(like) for number, (_, like) in pairs))

    def _rounded(self, x: Tensor, step: float) -> Tensor:
        return fake_quantize(x * (1 / step), self.one, self.zero, LOWEST, HIGHEST) * step


def _shaped_like(images: Tensor, like: Tensor) -> Tensor:
    """A new view, in which each image is flattened, or has gained or lost axes of extent 1."""
    if like.ndim == 2:
        return images.flatten(1)
    sizes = (size for size in images.shape[2:] if size != 1)
    pixel = [1 if size == 1 else next(sizes, 1) for size in like.shape[2:]]
    return images.reshape(*images.shape[:2], *pixel, *sizes)  # sizes are left over only with another model


def _register_tensor_attributes(model: nn.Module) -> None:
    """Make them buffers, which need no values and follow the input's device."""
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, Tensor):
                delattr(module, name)
                module.register_buffer(name, value)
