"""What a bundle runs between and around its regions: a list of calls, which no Python source stands behind."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, map_arg
from torch.fx.node import map_aggregate

from ...storage import bundles
from ..nodes import layer_name, with_strides
from ..programs import program_json
from ..programs.program import OWN_DEVICE, Ref, Step
from ..programs.values_json import read_value, written_value
from ..rewrite import filled
from ..runner import Runner

_FOR_THE_CPU = ("mkldnn", "_for_cpu", "_slow_conv", "nnpack")  # in the names of operators that torch has only there


def _own_operators(regions: Sequence[Runner]) -> dict[str, Callable[..., Any]]:
    """What a script may call beside the operators that any file may, by name."""
    named: dict[str, Callable[..., Any]] = {f"region.{index}": region for index, region in enumerate(regions)}
    convert = torch.ops.prims.convert_element_type.default
    return named | {"with_strides": with_strides, "filled": filled, "convert": convert}


class Script:
    """A graph's calls as steps. Its values are the graph's inputs, then its constants, and then each step's result."""

    def __init__(
        self,
        constants: Sequence[torch.Tensor],
        steps: Sequence[Step],
        outputs: Sequence[Any],
        regions: Sequence[Runner],
    ) -> None:
        self._constants, self._steps, self._outputs, self._operators = (
            constants,
            steps,
            outputs,
            _own_operators(regions),
        )
        last_uses = {ref.index: number for number, step in enumerate(steps) for ref in _refs((step.args, step.kwargs))}
        for ref in _refs(outputs):
            last_uses.pop(ref.index, None)
        self._finished: list[list[int]] = [[] for _ in steps]
        for index, number in last_uses.items():
            self._finished[number].append(index)

    @classmethod
    def of(cls, module: GraphModule, regions: Sequence[Runner], device: torch.device) -> "Script":
        """Of a graph that was traced on `device`."""

        def portable(argument: Any) -> Any:
            return OWN_DEVICE if isinstance(argument, torch.device) and argument.type == device.type else argument

        graph = module.graph
        attributes, calls = (
            graph.find_nodes(op="get_attr"),
            [node for node in graph.nodes if node.op == "call_function"],
        )
        refs = {node: Ref(i) for i, node in enumerate([*graph.find_nodes(op="placeholder"), *attributes, *calls])}
        steps = []
        for node in calls:
            args, kwargs = map_aggregate(map_arg((node.args, node.kwargs), refs.__getitem__), portable)  # type: ignore[arg-type]
            steps.append(Step(node.target, args, kwargs, layer_name(node)))
        constants = [operator.attrgetter(node.target)(module) for node in attributes]
        return cls(constants, steps, list(map_arg(graph.output_node().args[0], refs.__getitem__)), regions)  # type: ignore[arg-type]

    def obstacles(self, is_moved: bool) -> Iterator[str]:
        """Each operator and argument that a bundle cannot hold, in words. It `is_moved` from the CPU to a GPU."""
        yield from program_json.obstacles(self._steps, self._operators)
        for step in self._steps if is_moved else ():
            if any(word in str(step.operator) for word in _FOR_THE_CPU):
                yield f"the operator {step.operator} in {step.layer or 'its own code'}, which runs on no GPU"

    def written(self, writer: bundles.Writer, device: torch.device) -> dict[str, Any]:
        """`device` is where it was traced. Any constant that lay elsewhere is on the CPU."""
        return {
            "constants": [[writer.tensor(tensor), tensor.device == device] for tensor in self._constants],
            "steps": [program_json.written_step(step, self._operators) for step in self._steps],
            "outputs": written_value(list(self._outputs)),
        }

    @classmethod
    def read(
        cls, record: Any, input_count: int, regions: Sequence[Runner], reader: bundles.Reader, device: torch.device
    ) -> "Script":
        cpu = torch.device("cpu")
        constants = [reader.tensor(value, device if follows else cpu) for value, follows in record["constants"]]
        known = input_count + len(constants)
        steps = program_json.read_steps(record["steps"], known, _own_operators(regions))
        return cls(constants, steps, read_value(record["outputs"], known + len(steps)), regions)

    def run(self, inputs: Sequence[Any], device: torch.device) -> list[Any]:
        values = [*inputs, *self._constants]
        for step, finished in zip(self._steps, self._finished, strict=True):
            args, kwargs = step.arguments(values, device)
            values.append(step.operator(*args, **kwargs))
            for index in finished:
                values[index] = None
        return [values[output.index] if isinstance(output, Ref) else output for output in self._outputs]


def _refs(nest: Sequence[Any] | Mapping[str, Any]) -> list[Ref]:
    leaves: list[Any] = []
    map_aggregate(nest, leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, Ref)]
