"""Make a program of a model's `forward`, with `torch.export`."""

import contextlib
import inspect
import warnings
from collections.abc import Container, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.fx import GraphModule, Interpreter
from torch.fx.traceback import preserve_node_meta
from torch.overrides import TorchFunctionMode

from ....layouts.errors import NotSupportedError
from .calls import Binder, CallSpec
from .conditions import SymbolicSizes
from .graph_reader import ROOT, GraphReader, Rewrite
from .nests import flatten
from .program import Program

_LONGEST_SIZE = 150  # characters of its formula


def exported(
    model: nn.Module, binder: Binder, key: CallSpec, rewrite: Rewrite | None, free_axes: Container[int] = ()
) -> Program:
    """The program for a call. It takes other sizes along `free_axes` too, as far as its conditions say."""
    flat, tensors = _Flat(model, binder, key), key.stand_in().tensors
    free = [{axis: Dim.AUTO for axis, size in enumerate(x.shape) if axis in free_axes and size > 1} for x in tensors]
    with warnings.catch_warnings(), _symbolic_len(model) if free_axes else contextlib.nullcontext():
        warnings.filterwarnings("ignore", r"The tensor attributes? \S*weight")  # of recurrent layers and weight norms
        found = torch.export.export(flat, (tensors,), dynamic_shapes=(free,) if any(free) else None, strict=False)
    reader = GraphReader(found, model, key.device, rewrite)
    outputs = reader.read(found.graph_module, reader.inputs, None)
    conditions = flat.seen.sizes.conditions()
    return Program(reader.weights, reader.constants, tuple(reader.steps), outputs, flat.seen.result, conditions)


class _Flat(nn.Module):
    """A model as a function from a list of tensors to a list of tensors."""

    def __init__(self, model: nn.Module, binder: Binder, key: CallSpec) -> None:
        super().__init__()
        self.add_module(ROOT, model)
        self.arguments = lambda tensors: binder.arguments(key, tensors)
        self.seen = SimpleNamespace()  # torch undoes what `forward` assigns to the module itself

    def forward(self, tensors: list[Tensor]) -> list[Any]:
        self.seen.sizes = SymbolicSizes(tensors)
        model, bound = getattr(self, ROOT), self.arguments(tensors)
        buffers = dict(model.named_buffers(remove_duplicate=False))
        with _ForAnyStrides(), _WithShortSizes():
            if isinstance(model, GraphModule) and not bound.kwargs:
                interpreter = Interpreter(model)
                interpreter.extra_traceback = False  # it would be added to each error's message
                with preserve_node_meta():  # its nodes know the layers that they came from
                    result = interpreter.run(*bound.args)
            else:
                result = model(*bound.args, **bound.kwargs)
        leaves: list[tuple[str, Any]] = []
        self.seen.result = flatten(result, "the model's result", leaves)
        outputs = [leaf for _, leaf in leaves]
        return _with_assignments_as_writes(model, buffers, outputs)


def _with_assignments_as_writes(model: nn.Module, before: Mapping[str, Tensor], outputs: list[Any]) -> list[Any]:
    """Copy each tensor that was assigned to a buffer into the earlier one, since export would drop the assignment."""
    after = model.named_buffers(remove_duplicate=False)
    assigned = {name: value.clone() for name, value in after if before.get(name, value) is not value}
    if assigned:  # an output may be a view of an earlier value
        outputs = [y.clone() if isinstance(y, Tensor) else y for y in outputs]
    for name, value in assigned.items():
        if (value.shape, value.dtype) != (before[name].shape, before[name].dtype):
            raise NotSupportedError(f"the model's forward gives its buffer {name} another shape or type")
        before[name].copy_(value)
    return outputs


class _ForAnyStrides(TorchFunctionMode):
    """Records `contiguous` even where it does nothing, and `view` as `reshape`, so that a program fits any layout."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.contiguous:
            func = torch.ops.aten.contiguous.default
        elif func is Tensor.view and not kwargs and not isinstance(args[-1], torch.dtype):
            func = Tensor.reshape
        return func(*args, **kwargs)


class _WithShortSizes(TorchFunctionMode):
    """Gives up on symbolic sizes that grow with each layer, as under TensorFlow's padding. sympy would take minutes."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and any(len(str(size)) > _LONGEST_SIZE for size in result.shape):
            raise NotSupportedError("the model's sizes are too intricate to be left free")
        return result


@contextlib.contextmanager
def _symbolic_len(model: nn.Module) -> Iterator[None]:
    """Shadow `len` where the model's code is defined. Python's own makes a plain number of a symbolic batch size."""

    def length(sized: Any) -> Any:
        return sized.shape[0] if isinstance(sized, Tensor) and sized.ndim else len(sized)

    classes = {kind for module in model.modules() for kind in type(module).__mro__}
    attributes = (value for owner in (*model.modules(), *classes) for value in vars(owner).values())
    scopes = {id(value.__globals__): value.__globals__ for value in attributes if inspect.isfunction(value)}
    shadowed = [s for s in scopes.values() if "len" not in s and not s.get("__name__", "").startswith("torch.")]
    for scope in shadowed:
        scope["len"] = length
    try:
        yield
    finally:
        for scope in shadowed:
            del scope["len"]
