"""The `torch.compile` backend: its options, and the importer's policy for inference.

Nothing is planned until the graph is called, so symbolic sizes never reach tridnn.
"""

import re
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ...layouts import fields
from ...layouts.errors import BadParamError, NotSupportedError
from ...ops.runtime.torch_private import static_input_positions
from . import reports
from .importer import Imported, Policy
from .nodes import is_operator
from .reports import Placement
from .rewrite import RUNNING_NORM
from .tracing import traced

_PLAIN_MODES = ("default", "reduce-overhead")  # an ordinary call has little overhead to reduce
_TUNING_MODES = ("max-autotune", "max-autotune-no-cudagraphs")
_NEEDS_GRADIENTS = "autograd is recording; tridnn's backend is for inference, so call the model under torch.no_grad()"
_MOST_SHAPES = 16


@dataclass(frozen=True)
class Options:
    """What `torch.compile`'s `mode` and `options` ask for."""

    tune: bool = False
    """Time each fusion group's candidates, as `plan(tune=True)` does."""
    frozen: bool = False
    """The caller promises not to write into the weights, so plans hold them packed, and prepare them once."""

    @classmethod
    def of(cls, mode: str | None, options: Mapping[str, object] | None) -> "Options":
        if mode not in (None, *_PLAIN_MODES, *_TUNING_MODES):
            raise NotSupportedError(f"the mode is {mode!r}, expected 'default', 'reduce-overhead' or 'max-autotune'")
        given = {"tune": mode in _TUNING_MODES, **(options or {})}
        if unknown := given.keys() - cls.__annotations__.keys():
            raise BadParamError(f"there is no option {min(unknown)!r}, expected {' or '.join(cls.__annotations__)}")
        return cls(**{name: fields.instance(value, bool, f"the option {name}") for name, value in given.items()})


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
) -> Callable[..., Any]:
    """What `backend="tridnn"` names. It can also be passed to `torch.compile` itself."""
    chosen = Options.of(mode, options)
    names = [_input_name(node) for node in module.graph.find_nodes(op="placeholder")]
    return traced(
        module,
        example_inputs,
        inference_compiler=lambda graph, _: _Inference(graph, chosen, names),
        fw_compiler=lambda graph, _: _Training(graph),
        bw_compiler=lambda graph, _: _Boxed(graph),
    )


def _input_name(node: Node) -> str:
    """`layer1.0.conv1.weight`, from the identifier that Dynamo makes of a parameter's path."""
    path = re.sub(r"_+(modules|parameters|buffers)_", ".", str(node.target)).strip("_")
    return re.sub(r"^[LG]_(self\.|fn\.)?", "", path) or node.name


class _Boxed:
    """Runs a graph in torch, with the calling convention of AOTAutograd."""

    def __init__(self, module: GraphModule) -> None:
        self.module, self._boxed_call = module, True

    def __call__(self, inputs: list[Any]) -> Any:
        return self.module.forward(*inputs)


class _Training(_Boxed):
    """A forward graph that autograd records. torch runs it, with a warning."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        warnings.warn(f"tridnn leaves this graph to torch: {_NEEDS_GRADIENTS}", stacklevel=2)
        self._placements = [Placement.of(node, _NEEDS_GRADIENTS) for node in filter(is_operator, module.graph.nodes)]

    def __call__(self, inputs: list[Any]) -> Any:
        reports.note_placements(self._placements)
        return super().__call__(inputs)


class _Inference(_Boxed):
    """A graph without gradients. It is imported once for each set of sizes that it is called with."""

    def __init__(self, module: GraphModule, options: Options, names: Sequence[str]) -> None:
        super().__init__(module)
        self._options, self._lock = options, threading.Lock()
        self._placeholders = module.graph.find_nodes(op="placeholder")
        self._names = dict(enumerate(names)) if len(names) == len(self._placeholders) else {}
        self._static = frozenset(static_input_positions())
        values = (node.meta.get("val") for node in self._placeholders)
        self._sizes = [index for index, value in enumerate(values) if isinstance(value, torch.SymInt)]
        self._imported: dict[tuple[int, ...], Imported] = {}

    def __call__(self, inputs: list[Any]) -> Any:
        # torch guards all else about the inputs, and passes each size or stride that may vary as an input of its own.
        sizes = tuple(inputs[index] for index in self._sizes)
        with self._lock:
            found = self._imported.pop(sizes, None) or Imported(self.module, inputs, self._policy(inputs))
            self._imported[sizes] = found
            if len(self._imported) > _MOST_SHAPES:
                del self._imported[next(iter(self._imported))]
        return found(inputs)

    def _policy(self, inputs: Sequence[Any]) -> Policy:
        """`frozen` speaks of parameters and running statistics. Other buffers may well change on every call."""
        weights = {index for index, x in enumerate(inputs) if isinstance(x, torch.nn.Parameter)}
        weights |= {index for index in self._static if _is_statistic(self._placeholders[index])}
        if self._options.frozen:
            return Policy(constants=weights, names=self._names, tune=self._options.tune)
        return Policy(weights | self._static, names=self._names, tune=self._options.tune)


def _is_statistic(node: Node) -> bool:
    return any(user.target is RUNNING_NORM and node in user.args[3:5] for user in node.users)
