"""A part of torch's graph that runs as one plan."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from ...layouts.errors import Error, NotSupportedError
from ..classic.call import TensorSpec
from ..core.handle import Handle
from ..execution.plan import ExecutionPlan
from ..search.options import torch_allows_tf32
from . import reports
from .nodes import evaluate
from .rules import FREE, RULES
from .values import Value, ViewBuilder
from .weights import WeightSet, refuse_to_plan_in_capture

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def refusal(node: Node) -> str | None:
    """Why a node cannot join a region, if it cannot. Its rule is tried on inputs of the right shapes."""
    if node.target not in RULES:
        return "tridnn has no such operation"
    tensors = (node, *node.all_input_nodes)
    if not all("example" in tensor.meta for tensor in tensors):
        return "it depends on a size or a number that only the data decides, or on a tensor that is not strided"
    examples, devices = [t.meta["example"] for t in tensors], {t.meta["device"] for t in tensors}
    if other := next((example.dtype for example in examples if example.dtype not in _FLOATS), None):
        return f"it involves {other}, and only float16, bfloat16, float32 and float64 are taken over"
    if not (examples[0].ndim and all(example.numel() for example in examples)):
        return "its result is a single number, or one of its tensors is empty"
    if len(devices) > 1:
        return f"its tensors are on {' and '.join(sorted(map(str, devices)))}"
    try:
        handle = Handle(*devices)
        handle.describe()  # raises for a GPU that the kernels do not run on
        builder = ViewBuilder(handle)
        _lowered(node, lambda source: _declared(builder, source, _traced_form(source)))
    except Error as error:
        return str(error)
    return None


class _Output(NamedTuple):
    id: int
    form: TensorSpec
    """As torch gets it."""
    stored: TensorSpec
    """The same memory as the plan writes it."""


class _Lowered(NamedTuple):
    plan: ExecutionPlan
    inputs: tuple[tuple[int, int, TensorSpec | None], ...]
    """Each one's id, its position among the region's inputs, and its form if it is another view of that input."""
    constants: Mapping[int, tuple[Node, TensorSpec]]
    outputs: tuple[_Output, ...]


class Region:
    """It is planned when it is first called with inputs of some layout, and prepared for each set of weights."""

    __name__ = "region"  # for torch.fx

    def __init__(
        self,
        module: torch.nn.Module,
        outputs: Mapping[Node, bool],
        members: Collection[Node],
        constants: Collection[Node],
        tune: bool,
    ) -> None:
        """`outputs` says of each result whether it must have the strides that torch gave it."""
        self._module, self._outputs, self._tune = module, outputs, tune
        self._nodes = _ancestors(outputs, lambda node: node in members and node not in constants)
        sources = dict.fromkeys(s for node in self._nodes for s in node.all_input_nodes if s not in self._nodes)
        self.inputs = [node for node in sources if node not in constants]
        needed = _ancestors((node for node in sources if node in constants), lambda node: True)
        self.weights = [node for node in needed if node.op == "placeholder"]
        self._device = next(iter(outputs)).meta["device"]
        self._lowered: dict[object, _Lowered] = {}

    def __call__(self, held: WeightSet, weights: Sequence[torch.Tensor], *inputs: torch.Tensor) -> list[torch.Tensor]:
        forms = tuple(TensorSpec.of(tensor, "an input") for tensor in inputs)
        key = forms, torch_allows_tf32()
        if key not in self._lowered:
            refuse_to_plan_in_capture(self._device)
            self._lowered[key] = self._lower(forms)
        lowered = self._lowered[key]
        plan = held.plan((self, key), self._device, lambda: self._prepare(lowered, weights))
        reports.note_plan(plan)
        data, results = {uid: _in_form(inputs[index], form) for uid, index, form in lowered.inputs}, []
        for uid, form, stored in lowered.outputs:
            results.append(torch.empty_strided(form.shape, form.stride, dtype=form.dtype, device=self._device))
            data[uid] = _in_form(results[-1], stored)
        plan(data)
        return results

    def _lower(self, forms: Sequence[TensorSpec]) -> _Lowered:
        builder, given = ViewBuilder(Handle(self._device)), dict(zip(self.inputs, forms, strict=True))
        values: dict[Node, Value] = {}

        def value_of(node: Node) -> Value:
            if node not in values:
                values[node] = _declared(builder, node, given.get(node) or _traced_form(node))
            return values[node]

        for node in self._nodes:
            value = _lowered(node, value_of)
            values[node] = value.rounded() if len(node.users) > 1 else value
        outputs = tuple(_stored(values[node], node, is_pinned) for node, is_pinned in self._outputs.items())
        graph = builder.build()
        sources = {tensor.id: builder.sources[tensor.id] for tensor in graph.inputs}
        inputs = tuple(
            (uid, self.inputs.index(node), None if form == given[node] else form)
            for uid, (node, form) in sources.items()
            if node in given
        )
        constants = {uid: source for uid, source in sources.items() if source[0] not in given}
        return _Lowered(graph.plan(self._tune), inputs, constants, outputs)

    def _prepare(self, lowered: _Lowered, weights: Sequence[torch.Tensor]) -> ExecutionPlan:
        known: dict[Node, Any] = dict(zip(self.weights, weights, strict=True))

        def data(node: Node, form: TensorSpec) -> torch.Tensor:
            value, traced = evaluate(node, known, self._module), _traced_form(node)
            if value.stride() != traced.stride:
                value = value.new_empty_strided(traced.shape, traced.stride).copy_(value)
            return _in_form(value, form)

        with torch.no_grad():
            return lowered.plan.prepare({uid: data(*source) for uid, source in lowered.constants.items()})


def _ancestors(nodes: Iterable[Node], is_included: Callable[[Node], bool]) -> dict[Node, None]:
    """These nodes and the included ones that lead to them, in the graph's order."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += filter(is_included, node.all_input_nodes)
    return dict.fromkeys(sorted(found))


def _form(example: torch.Tensor) -> TensorSpec:
    return TensorSpec(tuple(example.shape), example.stride(), example.dtype, is_aligned=True)


def _traced_form(node: Node) -> TensorSpec:
    return _form(node.meta["example"])


def _in_form(tensor: torch.Tensor, form: TensorSpec | None) -> torch.Tensor:
    return tensor if form is None else tensor.as_strided(form.shape, form.stride)


def _declared(builder: ViewBuilder, node: Node, form: TensorSpec) -> Value:
    view = torch.empty_strided(form.shape, form.stride, dtype=form.dtype, device="meta")
    return Value(builder.declare(node, form), view)


def _lowered(node: Node, value_of: Callable[[Node], Value]) -> Value:
    arguments, options = map_arg((node.args, node.kwargs), value_of)  # type: ignore[arg-type]
    value, example = RULES[node.target](*arguments, **options), node.meta["example"]
    if value.shape != example.shape:
        raise NotSupportedError(f"tridnn's result would have shape {list(value.shape)}, not {list(example.shape)}")
    if node.target in FREE:
        return value
    return replace(value, view=example.new_empty_strided(value.shape, value.view.stride()))


def _stored(value: Value, node: Node, is_pinned: bool) -> _Output:
    """Where it can, the base is stored straight into the memory of the view that torch gets."""
    wanted = node.meta["example"] if is_pinned else torch.empty_like(value.view)
    if (view := value.in_base_coordinates(wanted)) is None:
        return _Output(value.symbol.output(stride=wanted.stride()).id, _form(wanted), _form(wanted))
    return _Output(value.rounded().base.output(stride=view.stride()).id, _form(wanted), _form(view))
