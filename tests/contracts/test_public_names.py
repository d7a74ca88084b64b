"""The public names and signatures stay as they are pinned. New names and new optional parameters are welcome.

To pin what has been added, run this file.
"""

import dataclasses
import enum
import inspect
import re
import types
from pathlib import Path

import pytest

import tridnn.frontend as fe
from tridnn import layouts
from tridnn.frontend import cudnn, int8, pytorch
from tridnn.frontend.cudnn.recording import Method

PINNED = Path(__file__).with_name("public_names.txt")
MODULES = {"fe": fe, "fe.classic": fe.classic, "layouts": layouts, "pytorch": pytorch, "int8": int8, "cudnn": cudnn}
MADE_DIRECTLY = {
    "EngineConfigGenerator",
    "ExecutionPlanCache",
    "Handle",
    "Workspace",
    "pygraph",
    "Graph",
}  # like the builders
OPERATORS = re.compile(r"__(call|len|[gl][te]|r?(add|sub|mul|truediv|pow)|matmul|and|or|neg|abs|invert)__")
INTERNAL = re.compile(
    r"Operation\.(?!describe|inputs|outputs|output_tensor|ports|tag)|Tensor\.(scratch|view_key|unsqueeze)"
    r"|Symbol\.(of|operand|number|style)$|GraphBuilder\.(new_id|unsqueeze|pointwise_since)|\.(choices|program|groups|description)$"
    r"|Handle\.(place|require_device)|Placement\.of$|^tensor\.update$|kernel_cache\.(?!(de)?serialize)"
    r"|GraphBuilder\.recorded|Tensor\.is_ragged"
)


def parameters_of(function):
    """Without annotations, and without self."""
    given = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([p for p in given if p.name not in ("self", "cls")]))


def members(kind):
    """Those that the package defines, each with its parameters if it is a method."""
    if issubclass(kind, enum.Enum):
        yield from ((name, f" = {member.value}") for name, member in kind.__members__.items())
    elif dataclasses.is_dataclass(kind):
        yield from ((field.name, "") for field in dataclasses.fields(kind))
    for owner in reversed(kind.__mro__):
        for name, value in vars(owner).items():
            if owner.__module__.startswith("tridnn") and not isinstance(value, kind | enum.property):
                function = getattr(value, "__func__", value)
                function = types.MethodType(value, kind) if isinstance(value, Method) else function
                yield name, parameters_of(function) if inspect.isroutine(function) and callable(function) else ""


def interface():
    """Each name with its parameters, or with what it is equal to."""
    found, classes = {}, {}
    for prefix, module in MODULES.items():
        for name in sorted(module.__all__, key=len):
            value, path = getattr(module, name), f"{prefix}.{name}"
            if not inspect.isclass(value):
                found[path] = parameters_of(value) if inspect.isfunction(value) else ""
            elif classes.setdefault(value, path) != path:
                found[path] = f" = {classes[value]}"
            else:
                is_made_directly = "Builder" in name or name in MADE_DIRECTLY
                found[path] = parameters_of(value.__init__) if is_made_directly else ""
                for member, shape in members(value):
                    if (member[0] != "_" or OPERATORS.fullmatch(member)) and not INTERNAL.search(f"{name}.{member}"):
                        found[f"{path}.{member}"] = shape
    return found


def split(shape):
    """The positional parameters in order, and the rest."""
    items = re.findall(r"(?:<.*?>|\(.*?\)|[^, ])+", shape[1:-1])
    end = next((index for index, item in enumerate(items) if item.startswith("*")), len(items))
    return items[:end], set(items[end:]) - {"*"}


def serves(old, new):
    """Whether every call of the old shape still means the same."""
    if not (old.startswith("(") and new.startswith("(")):
        return old == new
    (old_positions, old_rest), (new_positions, new_rest) = split(old), split(new)
    added = {*new_positions[len(old_positions) :], *(new_rest - old_rest)}
    is_kept = new_positions[: len(old_positions)] == old_positions and old_rest <= new_rest | added
    return is_kept and all("=" in item or item.startswith("*") for item in added)


def test_everything_pinned_still_serves():
    now = interface()
    pinned = dict(re.fullmatch(r"([\w.]+)(.*)", line).groups() for line in PINNED.read_text().splitlines())
    assert {"fe.TensorBuilder.set_dim", "fe.classic.convolution_forward", "layouts.to_vect_c"} <= pinned.keys()
    assert {"pytorch.conv", "pytorch.Report", "int8.quantize", "int8.Int8Model.save"} <= pinned.keys()
    assert [name for name in pinned if name not in now] == []
    assert {name: (old, now[name]) for name, old in pinned.items() if not serves(old, now[name])} == {}


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ("(x, axis=-1, log=False, *, tune=False, limit=None)", True),
        ("(x, axis=-1, tune=False)", True),
        ("(x, axis=0, *, tune=False)", False),
        ("(y, axis=-1, *, tune=False)", False),
        ("(x, log=False, axis=-1, *, tune=False)", False),
        ("(x, axis=-1, *, tune=False, limit)", False),
        ("(x, axis=-1)", False),
        ("", False),
    ],
)
def test_only_optional_additions_are_let_through(new, expected):
    assert serves("(x, axis=-1, *, tune=False)", new) is expected


if __name__ == "__main__":
    PINNED.write_text("".join(f"{name}{shape}\n" for name, shape in sorted(interface().items())))
