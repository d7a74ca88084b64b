"""The `torch.compile` backend: its options, and the importer's policies for inference and for training.

Nothing is planned until the graph is called. Of its symbolic sizes, only inference's batch stays free after that.
"""

import abc
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ...layouts import fields
from ...layouts.errors import BadParamError, NotSupportedError
from ...ops.ir.graph import Graph
from ...ops.runtime.torch_private import static_input_positions
from ..core.shape_cache import ShapeCache, checked_capacity
from ..planning.batch_plans import NeedsOneBatchSize
from .concrete import size_at, size_places
from .free_batch import batch_symbol
from .importer import Imported, Policy
from .joint import forward_and_backward
from .rewrite import RUNNING_NORM, gather_copies, stack_in_place
from .tracing import traced

_PLAIN_MODES = ("default", "reduce-overhead")  # an ordinary call has little overhead to reduce
_TUNING_MODES = ("max-autotune", "max-autotune-no-cudagraphs")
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
    forward_outputs: list[int] = []

    def partition(joint: GraphModule, inputs: Any, **settings: Any) -> tuple[GraphModule, GraphModule]:
        forward_outputs.append(settings["num_fwd_outputs"])
        return forward_and_backward(joint, inputs, **settings)

    return traced(
        module,
        example_inputs,
        inference_compiler=lambda graph, _: _Inference(graph, chosen, names),
        fw_compiler=lambda graph, _: _Forward(graph, chosen, names, forward_outputs[-1]),
        bw_compiler=lambda graph, _: _Backward(graph, chosen),
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )


def _input_name(node: Node) -> str:
    """`layer1.0.conv1.weight`, from the identifier that Dynamo makes of a parameter's path."""
    path = re.sub(r"_+(modules|parameters|buffers)_", ".", str(node.target)).strip("_")
    return re.sub(r"^[LG]_(self\.|fn\.)?", "", path) or node.name


class _Compiled(abc.ABC):
    """One graph, with the calling convention of AOTAutograd. It is imported for each set of sizes."""

    def __init__(self, module: GraphModule, options: Options, names: Sequence[str] = ()) -> None:
        self.module, self._options, self._boxed_call = module, options, True
        self._placeholders = module.graph.find_nodes(op="placeholder")
        self._sizes = size_places(module)
        self._imported: ShapeCache[Imported] = ShapeCache("a compiled model", options.max_shapes)
        self._shared_policy = Policy(
            names=dict(enumerate(names)) if len(names) == len(self._placeholders) else {},
            tune=options.tune,
            passes=[lambda graph, _: gather_copies(graph)],
            max_shapes=options.max_shapes,
        )

    def __call__(self, inputs: list[Any]) -> Any:
        # torch guards all else about the inputs.
        sizes = tuple(size_at(place, inputs) for place in self._sizes.values())
        return self._imported.get(sizes, lambda: Imported(self.module, inputs, self._policy(inputs)))(inputs)

    @abc.abstractmethod
    def _policy(self, inputs: Sequence[Any]) -> Policy: ...


class _Inference(_Compiled):
    """A graph without gradients. One import serves all its batch sizes, if the batch can be free."""

    def __init__(self, module: GraphModule, options: Options, names: Sequence[str]) -> None:
        super().__init__(module, options, names)
        self._static = frozenset(static_input_positions())
        self._batch = self._sizes.get(batch_symbol(module.graph))

    def __call__(self, inputs: list[Any]) -> Any:
        if self._batch and (batch := size_at(self._batch, inputs)) > 1:
            others = tuple(None if place == self._batch else size_at(place, inputs) for place in self._sizes.values())
            try:
                found = self._imported.get(others, lambda: Imported(self.module, inputs, self._policy(inputs), True))
            except NeedsOneBatchSize as reason:
                logger.info("each batch size is planned by itself, since %s", reason)
                self._batch = None
            else:
                return found(inputs, batch)
        return super().__call__(inputs)

    def _policy(self, inputs: Sequence[Any]) -> Policy:
        """`frozen` speaks of parameters and running statistics. Other buffers may well change on every call."""
        weights = _parameters(inputs) | {index for index in self._static if _is_statistic(self._placeholders[index])}
        if self._options.frozen:
            return replace(self._shared_policy, constants=weights)
        return replace(self._shared_policy, weights=weights | self._static)


class _Forward(_Compiled):
    """The forward pass of training. Its outputs after the first `visible` are saved, in any layout."""

    def __init__(self, module: GraphModule, options: Options, names: Sequence[str], visible: int) -> None:
        super().__init__(module, options, names)
        self._static = frozenset(static_input_positions())
        self._saved = frozenset(range(visible, len(module.graph.output_node().args[0])))  # type: ignore[arg-type]

    def _policy(self, inputs: Sequence[Any]) -> Policy:
        return replace(self._shared_policy, weights=_parameters(inputs) | self._static, unpinned=self._saved)


class _Backward(_Compiled):
    """The backward pass of training."""

    def _policy(self, inputs: Sequence[Any]) -> Policy:
        weights = {index for index, node in enumerate(self._placeholders) if "is_weight" in node.meta}
        passes = [*self._shared_policy.passes, lambda graph, _: stack_in_place(graph)]
        saved = replace(self._shared_policy, has_any_strides=True, frees_inputs=True)
        return replace(saved, weights=weights, passes=passes, arrange=_as_recorded)


def _as_recorded(graph: Graph) -> Graph:
    """In torch's order. A graph's own puts all that a checkpoint computes again first, and so in memory at once."""
    return Graph(tuple(sorted(graph.operations, key=lambda operation: min(y.id for y in operation.outputs))))


def _parameters(inputs: Sequence[Any]) -> set[int]:
    return {index for index, x in enumerate(inputs) if isinstance(x, torch.nn.Parameter)}


def _is_statistic(node: Node) -> bool:
    return any(user.target is RUNNING_NORM and node in user.args[3:5] for user in node.users)
