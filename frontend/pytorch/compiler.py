"""The `torch.compile` backend: its options, and the importer's policy for inference.

Nothing is planned until the graph is called. Of its symbolic sizes, only the batch stays free after that.
"""

import logging
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ...layouts import fields
from ...layouts.errors import BadParamError, NotSupportedError
from ...ops.runtime.torch_private import static_input_positions
from ..core.shape_cache import ShapeCache, checked_capacity
from ..planning.batch_plans import NeedsOneBatchSize
from . import reports
from .free_batch import batch_symbol
from .importer import Imported, Policy
from .nodes import is_operator
from .reports import Placement
from .rewrite import RUNNING_NORM
from .tracing import traced

_PLAIN_MODES = ("default", "reduce-overhead")  # an ordinary call has little overhead to reduce
_TUNING_MODES = ("max-autotune", "max-autotune-no-cudagraphs")
_NEEDS_GRADIENTS = "autograd is recording; tridnn's backend is for inference, so call the model under torch.no_grad()"
logger = logging.getLogger("tridnn")


@dataclass(frozen=True)
class Options:
    """What `torch.compile`'s `mode` and `options` ask for."""

    tune: bool = False
    """Time each fusion group's candidates, as `plan(tune=True)` does."""
    frozen: bool = False
    """The caller promises not to write into the weights, so plans hold them packed, and prepare them once."""
    max_shapes: int | None = None
    """The most input shapes that keep their plans."""

    @classmethod
    def of(cls, mode: str | None, options: Mapping[str, object] | None) -> "Options":
        if mode not in (None, *_PLAIN_MODES, *_TUNING_MODES):
            raise NotSupportedError(f"the mode is {mode!r}, expected 'default', 'reduce-overhead' or 'max-autotune'")
        given: dict[str, Any] = {"tune": mode in _TUNING_MODES, **(options or {})}
        if unknown := given.keys() - cls.__annotations__.keys():
            raise BadParamError(f"there is no option {min(unknown)!r}, expected tune, frozen or max_shapes")
        max_shapes = checked_capacity(given.pop("max_shapes", None))
        switches = {name: fields.instance(value, bool, f"the option {name}") for name, value in given.items()}
        return cls(**switches, max_shapes=max_shapes)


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
    """A graph without gradients. It is imported for each set of sizes, apart from the batch if that can be free."""

    def __init__(self, module: GraphModule, options: Options, names: Sequence[str]) -> None:
        super().__init__(module)
        self._options = options
        self._placeholders = module.graph.find_nodes(op="placeholder")
        self._names = dict(enumerate(names)) if len(names) == len(self._placeholders) else {}
        self._static = frozenset(static_input_positions())
        values = [node.meta.get("val") for node in self._placeholders]
        self._sizes = [index for index, value in enumerate(values) if isinstance(value, torch.SymInt)]
        symbol = batch_symbol(module.graph)
        self._batch = next((index for index in self._sizes if values[index].node.expr == symbol), None)
        self._imported: ShapeCache[Imported] = ShapeCache("a compiled model", options.max_shapes)

    def __call__(self, inputs: list[Any]) -> Any:
        # torch guards all else about the inputs, and passes each size or stride that may vary as an input of its own.
        position = self._batch
        if position is not None and inputs[position] > 1:
            others = tuple(None if index == position else inputs[index] for index in self._sizes)
            try:
                found = self._imported.get(others, lambda: self._import(inputs, has_free_batch=True))
            except NeedsOneBatchSize as reason:
                logger.info("each batch size is planned by itself, since %s", reason)
                self._batch = None
            else:
                return found(inputs, inputs[position])
        sizes = tuple(inputs[index] for index in self._sizes)
        return self._imported.get(sizes, lambda: self._import(inputs, has_free_batch=False))(inputs)

    def _import(self, inputs: Sequence[Any], has_free_batch: bool) -> Imported:
        return Imported(self.module, inputs, self._policy(inputs), has_free_batch)

    def _policy(self, inputs: Sequence[Any]) -> Policy:
        """`frozen` speaks of parameters and running statistics. Other buffers may well change on every call."""
        weights = {index for index, x in enumerate(inputs) if isinstance(x, torch.nn.Parameter)}
        weights |= {index for index in self._static if _is_statistic(self._placeholders[index])}
        policy = Policy(names=self._names, tune=self._options.tune, max_shapes=self._options.max_shapes)
        if self._options.frozen:
            return replace(policy, constants=weights)
        return replace(policy, weights=weights | self._static)


def _is_statistic(node: Node) -> bool:
    return any(user.target is RUNNING_NORM and node in user.args[3:5] for user in node.users)
