"""Run many small, independent pointwise launches as one.

A network prepares each layer's weights on every call: a batch norm's scale and shift, or a filter in another layout.
One launch for each would take longer than the work does.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..codegen.language import pdl_wait
from ..program.launch import Launch, Leaf
from ..program.program import Step
from .pointwise import pointwise_kernel, tile_of

_MOST_LEAVES = 500  # a launch has 4 KiB for its parameters


class Member(NamedTuple):
    """One of the launches in a batch: its first program, its range of arguments, and its own constants."""

    first_program: int
    first_argument: int
    end_argument: int
    G: Any
    EPILOGUE: Any
    is_branch: bool = False


class Branch(NamedTuple):
    """Two runs of launches, each a `Member` or a `Branch`."""

    first_program: int
    left: Any
    right: Any
    is_branch: bool = True


@triton.jit
def run_members(args: tl.tuple, program: tl.tensor, M: tl.constexpr) -> None:
    """Find this program's launch by bisection, since each branch that it passes costs a fetch of instructions."""
    if M.is_branch:
        if program < M.right.first_program:
            run_members(args, program, M.left)
        else:
            run_members(args, program, M.right)
    else:
        own = args[M.first_argument : M.end_argument]
        coords, masks, slots = tile_of(program - M.first_program, own, M.G)
        M.EPILOGUE(own, (), coords, masks, slots)


@triton.jit
def batch_kernel(args: tl.tuple, MEMBERS: tl.constexpr, USE_PDL: tl.constexpr) -> None:
    """Run one tile of one of the launches in a tree of `Branch`es."""
    pdl_wait(USE_PDL)
    run_members(args, tl.program_id(0), MEMBERS)


def batched(steps: Sequence[Step]) -> list[Step]:
    """The same work in fewer launches. Each buffer must have one writer, so that only reads order the steps."""
    depths: dict[int, int] = {}
    levels: dict[int, list[Step]] = defaultdict(list)
    for step in steps:
        depth = max((depths.get(tensor.storage.id, 0) for tensor in step.reads), default=0)
        depths |= {tensor.storage.id: depth + 1 for tensor in step.writes}
        levels[depth].append(step)
    return [step for depth in sorted(levels) for step in _merged(levels[depth])]


def _merged(steps: Sequence[Step]) -> list[Step]:
    batches: list[list[Launch]] = []
    others = []
    for step in steps:
        if not (isinstance(step, Launch) and step.kernel is pointwise_kernel):
            others.append(step)
        elif batches and len(_leaves([*batches[-1], step])) <= _MOST_LEAVES:
            batches[-1].append(step)
        else:
            batches.append([step])
    return [*(batch[0] if len(batch) == 1 else _launch(batch) for batch in batches), *others]


def _leaves(launches: Sequence[Launch]) -> tuple[Leaf, ...]:
    return tuple(leaf for launch in launches for leaf in launch.leaves)


def _tree(members: Sequence[Member]) -> Member | Branch:
    if len(members) == 1:
        return members[0]
    half = len(members) // 2
    return Branch(members[0].first_program, _tree(members[:half]), _tree(members[half:]))


def _launch(launches: Sequence[Launch]) -> Launch:
    programs = [0, *itertools.accumulate(launch.programs for launch in launches)]
    arguments = [0, *itertools.accumulate(len(_leaves([launch])) for launch in launches)]
    members = []
    for index, launch in enumerate(launches):
        own = launch.constants["G"], launch.constants["EPILOGUE"]
        members.append(Member(programs[index], arguments[index], arguments[index + 1], *own))
    constants = {"MEMBERS": _tree(members), "USE_PDL": launches[0].constants["USE_PDL"]}
    warps = max(launch.warps for launch in launches)
    return Launch(batch_kernel, programs[-1], (_leaves(launches),), constants, warps, name="prepare_weights")
