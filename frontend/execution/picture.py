"""A config's graph and its fusion groups, in Graphviz's DOT language."""

from ...ops.ir.tensor import Tensor
from .engine_config import EngineConfig

_HEADER = """digraph plan {
  graph [fontname=Helvetica, fontsize=11, labeljust=l, style="rounded,filled", color=gray70, fillcolor=gray96]
  node [fontname=Helvetica, fontsize=10, shape=box, style="rounded,filled", fillcolor=white]
"""


def picture(config: EngineConfig) -> str:
    """A config as DOT text, with a box around each fusion group's operations.

    Tensors in memory stand outside the boxes, with dashes if they are in the workspace.
    """
    lines = []
    in_memory: dict[int, Tensor] = {}
    for number, (group, choice) in enumerate(zip(config.groups, config.choices, strict=True), start=1):
        for tensor in (*group.inputs, *group.stored):
            in_memory.setdefault(tensor.storage.id, tensor.storage)
        nodes, edges = [], []
        makers: dict[object, str] = {}
        for index, operation in enumerate(group.operations):
            node = f"g{number}_{index}"
            fill = ", fillcolor=lightblue" if operation is group.anchor else ""
            nodes.append(f'  {node} [label="{operation.tag}"{fill}]')
            sources = (makers.get(t.view_key, _node(t)) for t in operation.inputs if t.const_value is None)
            edges += [f"{source} -> {node}" for source in dict.fromkeys(sources)]
            edges += [f"{node} -> {_node(tensor)}" for tensor in operation.outputs if tensor in group.stored]
            makers |= {tensor.view_key: node for tensor in operation.outputs}
        lines += [f"subgraph cluster_{number} {{", f'  label="{number}: {choice.engine.name}"', *nodes, "}", *edges]
    for tensor in in_memory.values():
        name = tensor.name.replace("\\", "\\\\").replace('"', '\\"')
        label = f"{name}\\n{tensor.data_type} {list(tensor.shape)}"
        style = "dashed" if tensor.is_virtual else "solid"
        lines.append(f'{_node(tensor)} [label="{label}", style={style}]')
    return _HEADER + "".join(f"  {line}\n" for line in lines) + "}\n"


def _node(tensor: Tensor) -> str:
    return f'"t{tensor.storage.id}"'
