"""Run many small, independent pointwise launches as one.

A network prepares each layer's weights on every call: a batch norm's scale and shift, or a filter in another layout.
One launch for each would take longer than the work does.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..codegen.language import pdl_wait
from ..program.launch import Access, Immediate, Launch, Leaf
from ..program.program import Step
from .pointwise import pointwise_kernel, tile_of

_MOST_LEAVES = 500  # a launch has 4 KiB for its parameters


class Member(NamedTuple):
    """The launches of a batch that differ only in their arguments, and so share their code."""

    launches: int
    programs: int
    """Of all of them together, like `leaves`."""
    leaves: int
    G: Any
    EPILOGUE: Any
    is_branch: bool = False


class Branch(NamedTuple):
    """Two runs of launches, each a `Member` or a `Branch`."""

    programs: int
    leaves: int
    left: Any
    right: Any
    is_branch: bool = True


@triton.jit
def run_members(args: tl.tuple, program: tl.tensor, M: tl.constexpr) -> None:
    """Find this program's launch by bisection, since each branch that it passes costs a fetch of instructions.

    Each side is passed only its own arguments. Triton takes seconds over calls that have hundreds.
    """
    if M.is_branch:
        if program < M.left.programs:
            run_members(args[0 : M.left.leaves], program, M.left)
        else:
            run_members(args[M.left.leaves : M.leaves], program - M.left.programs, M.right)
    else:
        PROGRAMS: tl.constexpr = M.programs // M.launches
        LEAVES: tl.constexpr = M.leaves // M.launches
        own = args[0:LEAVES]
        for i in tl.static_range(1, M.launches):
            if program // PROGRAMS == i:
                own = args[i * LEAVES : (i + 1) * LEAVES]
        coords, masks, slots = tile_of(program % PROGRAMS, own, M.G)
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
    room = 0
    for step in steps:
        if not (isinstance(step, Launch) and step.kernel is pointwise_kernel):
            others.append(step)
            continue
        if (needed := len(_leaves([step]))) > room:
            batches.append([])
            room = _MOST_LEAVES
        batches[-1].append(step)
        room -= needed
    return [*(batch[0] if len(batch) == 1 else _launch(batch) for batch in batches), *others]


def _leaves(launches: Sequence[Launch]) -> tuple[Leaf, ...]:
    return tuple(leaf for launch in launches for leaf in launch.leaves)


def _tree(members: Sequence[Member]) -> Member | Branch:
    if len(members) == 1:
        return members[0]
    left, right = _tree(members[: len(members) // 2]), _tree(members[len(members) // 2 :])
    return Branch(left.programs + right.programs, left.leaves + right.leaves, left, right)


def _form(leaf: Leaf) -> object:
    """What a kernel's code depends on."""
    if isinstance(leaf, Access):
        return type(leaf), leaf.tensor.data_type, leaf.tensor.is_aligned
    return leaf.data_type if isinstance(leaf, Immediate) else type(leaf)


def _launch(launches: Sequence[Launch]) -> Launch:
    alike: dict[Hashable, list[Launch]] = defaultdict(list)
    for launch in launches:
        alike[launch.programs, *launch.constants.values(), *map(_form, launch.leaves)].append(launch)
    members = []
    for first, *others in alike.values():
        count, constants = 1 + len(others), (first.constants["G"], first.constants["EPILOGUE"])
        members.append(Member(count, count * first.programs, count * len(_leaves([first])), *constants))
    tree, leaves = _tree(members), _leaves([launch for found in alike.values() for launch in found])
    warps = max(launch.warps for launch in launches)
    named = {"MEMBERS": tree, "USE_PDL": launches[0].constants["USE_PDL"]}
    return Launch(batch_kernel, tree.programs, (leaves,), named, warps, name="prepare_weights")
