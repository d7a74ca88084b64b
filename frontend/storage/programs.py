"""A program as JSON. Its kernels are compiled ones, so running it needs neither the engines nor Triton's compiler."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from ...layouts import DataType
from ...ops.ir.size import Size, SizeFormula
from ...ops.ir.tensor import Tensor
from ...ops.program.device import Device
from ...ops.program.launch import BatchSize, Immediate, Launch, Leaf, Pointer, Scalar, Table, TensorMap
from ...ops.program.program import Program, Step, Transform
from ...ops.program.schedule import Schedule
from ...ops.runtime.binaries import Binary
from ...ops.runtime.compiler import compile_launches


def encode_program(program: Program, device: Device, kernel_number: Callable[[Binary], int]) -> dict[str, Any]:
    """It compiles the launches for the device. `kernel_number` gives each binary its place in the file."""
    binaries = dict(zip(program.launches, compile_launches(program.launches, device), strict=True))
    steps = []
    for step in program.steps:
        if isinstance(step, Launch):
            steps.append(_encode_launch(step, kernel_number(binaries[step])))
        else:
            assert isinstance(step, Transform), "the evaluator runs on no GPU"
            steps.append({"transform": [[t.id, *map(_encode_size, t.shape)] for t in (step.source, step.destination)]})
    buffers = [
        [t.id, t.data_type.name, _encode_size(t.layout.span), t.is_virtual, t.is_by_value]
        for t in program.tensors.values()
    ]
    return {"buffers": buffers, "held": sorted(program.held), "steps": steps}


def _encode_launch(launch: Launch, kernel: int) -> dict[str, Any]:
    return {
        "kernel": kernel,
        "programs": _encode_size(launch.programs),
        "pdl": bool(launch.constants.get("USE_PDL")),
        "arguments": list(map(_encode_leaf, launch.leaves)),
    }


def _encode_size(size: int) -> Any:
    """A Size is its formula and then its largest batch. The span of a buffer may have none, and is then its largest."""
    return [*size.formula, size.largest_batch] if isinstance(size, Size) and size.formula else int(size)


def _encode_leaf(leaf: Leaf) -> list[Any]:
    match leaf:
        case BatchSize(value):
            return ["batch", value]
        case Immediate(value, data_type):
            return ["number", data_type.name, float(value).hex() if data_type.is_float else value]
        case Table(values):
            return ["table", list(values)]
        case Schedule(costs, repeats, most_programs, overhead, run, band, parts, partner):
            return ["schedule", list(costs), _encode_size(repeats), most_programs, overhead, run, band, parts, partner]
        case Scalar(tensor):
            return ["scalar", tensor.id]
    place = [leaf.tensor.storage.id, _encode_size(leaf.tensor.offset), leaf.written]
    if isinstance(leaf, Pointer):
        return ["pointer", *place]
    sizes = [list(map(_encode_size, sizes)) for sizes in (leaf.shape, leaf.strides, leaf.box, leaf.steps, leaf.block)]
    return ["map", *place, sizes, leaf.rounds_to_tf32, leaf.interleaved]


def decode_program(content: Any, kernels: Sequence[Binary]) -> Program:
    """Its tensors are flat, since a launch needs no more of them than where they start and end."""
    buffers = {
        uid: Tensor(uid, (_size(span),), (1,), DataType[name], is_virtual=is_virtual, is_by_value=is_by_value)
        for uid, name, span, is_virtual, is_by_value in content["buffers"]
    }
    steps: list[Step] = []
    for step in content["steps"]:
        if "transform" in step:
            ends = (Tensor.scratch(uid, _sizes(shape), buffers[uid].data_type) for uid, *shape in step["transform"])
            steps.append(Transform(*ends))
            continue
        binary, leaves = kernels[step["kernel"]], tuple(_leaf(leaf, buffers) for leaf in step["arguments"])
        constants, warps = {"USE_PDL": step["pdl"]}, binary.threads // 32
        steps.append(Launch(binary, _size(step["programs"]), leaves, constants, warps, name=binary.name))
    return Program(tuple(steps), frozenset(content["held"]))


def _size(value: Any) -> int:
    return Size.of(SizeFormula(*value[:-1]), value[-1]) if isinstance(value, list) else value


def _sizes(values: Sequence[Any]) -> tuple[int, ...]:
    return tuple(map(_size, values))


def _leaf(value: Any, buffers: dict[int, Tensor]) -> Leaf:
    def placed(uid: int, offset: Any) -> Tensor:
        return dataclasses.replace(buffers[uid], buffer=buffers[uid], offset=_size(offset)) if offset else buffers[uid]

    match value:
        case ["pointer", uid, offset, written]:
            return Pointer(placed(uid, offset), written)
        case ["map", uid, offset, written, sizes, rounds_to_tf32, interleaved]:
            shape, strides, box, steps, block = map(_sizes, sizes)
            return TensorMap(
                placed(uid, offset), shape, strides, box, steps, block, written, rounds_to_tf32, interleaved
            )
        case ["batch", batch]:
            return BatchSize(batch)
        case ["number", name, number]:
            return Immediate(float.fromhex(number) if DataType[name].is_float else number, DataType[name])
        case ["table", values]:
            return Table(tuple(values))
        case ["schedule", costs, repeats, most_programs, overhead, *order]:
            return Schedule(tuple(costs), _size(repeats), most_programs, overhead, *order)
        case ["scalar", uid]:
            return Scalar(buffers[uid])
    raise ValueError(f"the argument {str(value)[:60]} is unknown")
