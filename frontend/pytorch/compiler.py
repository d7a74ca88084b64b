"""The `torch.compile` backend.

    torch's graph -> ATen operators -> one concrete graph per input shape -> batch norms folded -> regions -> plans

Nothing is planned until the graph is called, so symbolic sizes never reach tridnn.
"""

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ...layouts import fields
from ...layouts.errors import BadParamError, NotSupportedError
from ...ops.runtime.torch_private import aot_autograd
from . import reports
from .concrete import concrete_graph
from .nodes import constants_of, is_operator
from .partition import cut
from .reports import Placement
from .rewrite import RUNNING_NORM, drop_idle_restriding, fold_batch_norms, keep_first_results
from .weights import WeightSets

_TUNING_MODES = ("max-autotune", "max-autotune-no-cudagraphs")
_NEEDS_GRADIENTS = "autograd is recording; tridnn's backend is for inference, so call the model under torch.no_grad()"
_MOST_SHAPES = 16  # each has its own packed weights


@dataclass(frozen=True)
class Options:
    tune: bool = False
    """Time each fusion group's candidates, as `plan(tune=True)` does."""
    frozen: bool = False
    """The caller promises not to write into the weights, so they are not compared with their copies on each call."""

    @classmethod
    def of(cls, mode: str | None, options: Mapping[str, object] | None) -> "Options":
        if mode not in (None, "default", *_TUNING_MODES):
            raise NotSupportedError(
                f"the mode is {mode!r}, expected 'default' or 'max-autotune'; "
                "to save the launches' overhead, capture the compiled model with torch.cuda.graph"
            )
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
    return aot_autograd(
        inference_compiler=lambda graph, _: _Inference(graph, chosen),
        fw_compiler=lambda graph, _: _Training(graph),
        bw_compiler=lambda graph, _: _Boxed(graph),
        decomposed=[torch.ops.aten._fused_rms_norm],
    )(module, example_inputs)


class _Boxed:
    """Runs a graph in torch, with the calling convention of AOTAutograd."""

    def __init__(self, module: GraphModule) -> None:
        self.module, self._boxed_call = module, True

    def __call__(self, inputs: list[Any]) -> Any:
        return self.module.forward(*inputs)


class _Training(_Boxed):
    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        warnings.warn(f"tridnn leaves this graph to torch: {_NEEDS_GRADIENTS}", stacklevel=2)
        self._placements = [Placement.of(node, _NEEDS_GRADIENTS) for node in filter(is_operator, module.graph.nodes)]

    def __call__(self, inputs: list[Any]) -> Any:
        reports.note_placements(self._placements)
        return super().__call__(inputs)


class _Inference(_Boxed):
    def __init__(self, module: GraphModule, options: Options) -> None:
        super().__init__(module)
        self._options, self._lock = options, threading.Lock()
        traced = (node.meta.get("val") for node in module.graph.find_nodes(op="placeholder"))
        self._sizes = [index for index, value in enumerate(traced) if isinstance(value, torch.SymInt)]
        self._specialisations: dict[tuple[int, ...], _Specialisation] = {}

    def __call__(self, inputs: list[Any]) -> Any:
        # torch guards all else about the inputs, and passes each size or stride that may vary as an input of its own.
        sizes = tuple(inputs[index] for index in self._sizes)
        with self._lock:
            found = self._specialisations.pop(sizes, None) or _Specialisation(self.module, inputs, self._options)
            self._specialisations[sizes] = found
            if len(self._specialisations) > _MOST_SHAPES:
                del self._specialisations[next(iter(self._specialisations))]
        return found(inputs)


class _Specialisation:
    """A graph for one set of input shapes."""

    def __init__(self, module: GraphModule, inputs: Sequence[Any], options: Options) -> None:
        graph = concrete_graph(module, inputs)
        placeholders = graph.find_nodes(op="placeholder")
        weights = {node for node, value in zip(placeholders, inputs, strict=True) if _is_weight(node, value)}
        keep_first_results(graph)
        drop_idle_restriding(graph)
        constants = constants_of(graph, weights)
        folded = [Placement(name, "batch_norm") for name in fold_batch_norms(graph, constants)]
        self._program, regions, placements = cut(module, graph, constants, options.tune)
        self._placements = placements + folded
        held = {node for region in regions for node in region.weights}
        self._held = [index for index, node in enumerate(placeholders) if node in held]
        self._weight_sets = WeightSets(options.frozen)

    def __call__(self, inputs: Sequence[Any]) -> Any:
        reports.note_placements(self._placements)
        return self._program.forward(self._weight_sets.of([inputs[index] for index in self._held]), *inputs)


def _is_weight(node: Node, value: object) -> bool:
    """Parameters and running statistics. Other buffers may well change on every call, and are read where they are."""
    is_statistic = any(user.target is RUNNING_NORM and node in user.args[1:] for user in node.users)
    return isinstance(value, torch.nn.Parameter) or is_statistic
