"""Make an engine out of another engine and a rewrite, which puts a convolution in a form that the other runs well."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ....layouts import DataType
from ...engine.cost import LAUNCH_MICROSECONDS, memory_microseconds
from ...engine.notes import NumericalNote
from ...engine.protocol import Candidate, Declined, Engine
from ...ir.tensor import Scratch, Tensor
from ...passes.group import Group
from ...program.device import Device
from ...program.launch import Launch
from ...program.program import Step
from ..operations import Convolution, ConvolutionBackwardData, ConvolutionBackwardFilter, ConvolutionForward


class Rewritten(NamedTuple):
    """A rewritten group, with the launches that prepare its operands and those that restore its result."""

    before: Sequence[Launch]
    group: Group
    after: Sequence[Launch] = ()


Rewrite = Callable[[Group, Convolution, Device, Scratch], Rewritten]


def channels_last_scratch(shape: Sequence[int], conv: Convolution, scratch: Scratch, sums: bool = False) -> Tensor:
    """A channels-last temporary in the convolution's operand type, or with `sums` in its accumulator's type."""
    data_type = conv.operand_type.register_type if sums else conv.operand_type
    return scratch.tensor(shape, data_type, [0, *range(2, len(shape)), 1])


def bare(anchor: Convolution, group: Group) -> Group:
    """A group for a rewritten anchor, with the original group's prologue and no epilogue."""
    prologue = dict.fromkeys(operation for operand in anchor.inputs for operation in group.prologue_of(operand))
    return Group(anchor, (), anchor.outputs, anchor.output_tensor.shape, tuple(prologue))


def rewriting_engine(name: str, rewrite: Rewrite, inner: Engine) -> Engine:
    """An engine that rewrites a group and runs it on `inner`, whose knobs it shares."""

    def rewritten(group: Group, device: Device, scratch: Scratch | None = None) -> Rewritten:
        conv = group.anchor_as(Convolution)  # type: ignore[type-abstract]
        if len(conv.problem.channel_axes) > 1:
            raise Declined("it takes no explicit group axis")
        if {tensor.data_type for tensor in conv.inputs} - {conv.operand_type, DataType.FLOAT}:
            raise Declined(f"it takes operands that are stored as {conv.operand_type}")
        return rewrite(group, conv, device, scratch or Scratch(-(2**61)))

    def candidates(group: Group, device: Device) -> list[Candidate]:
        before, wider, after = rewritten(group, device)
        is_wgrad = isinstance(group.anchor, ConvolutionBackwardFilter)
        passes = [launch for launch in (*before, *after) if is_wgrad or launch.programs > device.multiprocessors]
        traffic = sum(tensor.nbytes for launch in passes for tensor in (*launch.reads, *launch.writes))
        extra = len(passes) * LAUNCH_MICROSECONDS + memory_microseconds(traffic, device)
        notes = set() if is_wgrad else {NumericalNote.SPREADS_NAN}  # the wider filter holds added zeros
        unfused = any(not operation.is_copy for operation in group.prologue)
        return [
            Candidate(c.config, c.microseconds + extra, c.notes | notes, unfused)
            for c in inner.candidates(wider, device)
        ]

    def lower(group: Group, config: Any, device: Device, scratch: Scratch) -> list[Step]:
        before, wider, after = rewritten(group, device, scratch)
        return [*before, *inner.lower(wider, config, device, scratch), *after]

    def check(group: Group, config: Any, device: Device) -> None:
        if inner.check:
            inner.check(rewritten(group, device).group, config, device)

    directions = (ConvolutionForward, ConvolutionBackwardData, ConvolutionBackwardFilter)
    anchors = tuple(kind for kind in directions if issubclass(kind, inner.anchors))
    return Engine(name, anchors, inner.config, candidates, lower, inner.knobs, check, inner.portable)
