"""The path by which each tensor of a group reaches the Hopper kernel, or leaves it."""

from collections.abc import Sequence
from dataclasses import dataclass

from ....layouts import DataType, Layout
from ...codegen.hooks import Space
from ...engine.protocol import Declined
from ...hopper.budgets import MAX_ACCUMULATOR_REGISTERS
from ...hopper.tma import SWIZZLE_BYTES, TmaView, tma_view
from ...ir.tensor import Tensor
from ...passes.group import Group
from ..copies import channels_last
from ..problem import ConvAxis, ImplicitGemmProblem
from .config import Config
from .views import AxisMerge, axis_merges, image_view, is_ready

_FETCHED_VALUES = 256  # of per-channel vectors, which wait in registers through the main loop
_MAX_FETCHED = 2
MOST_STAGED = (4, 2)
"""The tensors that are staged each way, and those where that leaves no room. Further ones go through pointers."""
ESTIMATING_IDS = (-(2**60), -(2**60) - 1)
"""Stand-ins for the ids of the copies of x and w, while a config is only being judged."""


@dataclass(frozen=True)
class EpiloguePaths:
    """How the epilogue's tensors travel. Any that is not named here goes through pointers.

    A staged tensor passes through shared memory by TMA. A plane has its pixels adjacent, and passes through shared
    memory by the consumer's own threads.
    """

    fetched: list[Tensor]
    """Inputs that do not vary with the pixel, which are loaded before the main loop."""
    staged_inputs: list[TmaView]
    staged_outputs: list[TmaView]
    input_plane: Tensor | None
    """It arrives through the output plane's buffer."""
    output_plane: Tensor | None
    """If there is one, no output is staged by TMA."""
    through_pointers: int
    """How many full-size tensors take none of these paths."""
    vector_bytes: int
    """Of one channel, in all the inputs that do not vary with the pixel."""

    @property
    def given(self) -> list[Tensor]:
        """What the kernel hands to the epilogue hook, after the accumulator."""
        planes = [self.input_plane] if self.input_plane else []
        return [*self.fetched, *(view.tensor for view in self.staged_inputs), *planes]

    @property
    def returned(self) -> list[Tensor]:
        """What the epilogue hook hands back for the kernel to store."""
        return [self.output_plane] if self.output_plane else [view.tensor for view in self.staged_outputs]


@dataclass(frozen=True)
class OperandPaths:
    """How x and w reach shared memory, and how the epilogue's tensors travel."""

    merge: AxisMerge
    x: TmaView
    """Of x itself, of its channels-last copy, or of the input that the prologue computes x from."""
    copies_x: bool
    computes_x: bool
    """Whether the kernel runs x's prologue, or widens x, as each box lands."""
    prologue_fetched: list[Tensor]
    """The prologue's inputs that do not vary with the pixel."""
    prologue_is_crowded: bool
    """Whether x is 8-bit and further inputs go through pointers. They then fill far more registers than x does."""
    w: TmaView
    """Of the filter or its copy, as taps x filters x channels unless `filters_last`."""
    filters_last: bool
    space: Space
    """The coordinates of the result."""
    epilogue: EpiloguePaths


def operand_paths(
    group: Group,
    problem: ImplicitGemmProblem,
    config: Config,
    copy_ids: tuple[int, int] = ESTIMATING_IDS,
    most_staged: int = MOST_STAGED[0],
) -> OperandPaths:
    """Raises Declined if an operand fits no tensor map. `copy_ids` are for the copies of x and w, if they are made."""
    merge, x = _x_path(group, problem, config, copy_ids[0])
    w, filters_last = _w_path(group, problem, copy_ids[1])
    copies_x = x.tensor.id == copy_ids[0]
    computes_x = not (copies_x or is_ready(problem.x, group, problem))
    inputs = [tensor for tensor in group.prologue_inputs(problem.x) if tensor != x.tensor]
    fetched = [tensor for tensor in inputs if _is_per_channel(tensor, problem)][:_MAX_FETCHED]
    space = Space(group.domain, dict(zip("ndhwk", [*merge, problem.channel_axes], strict=True)))
    return OperandPaths(
        merge=merge,
        x=x,
        copies_x=copies_x,
        computes_x=computes_x,
        prologue_fetched=fetched,
        prologue_is_crowded=computes_x and problem.operand_type.size == 1 and len(inputs) > len(fetched),
        w=w,
        filters_last=filters_last,
        space=space,
        epilogue=_epilogue_paths(group, problem, config, space, most_staged),
    )


def has_pixels_adjacent(tensor: Tensor, problem: ImplicitGemmProblem) -> bool:
    return tensor.layout.order[-1] in problem.pixel_axes and tensor.vector_count == 1


def full_size(tensors: Sequence[Tensor], group: Group) -> list[Tensor]:
    """Those that have the result's shape."""
    return [tensor for tensor in tensors if tensor.shape == group.domain]


def _is_per_channel(tensor: Tensor, problem: ImplicitGemmProblem) -> bool:
    return tensor.data_type.size <= 4 and all(tensor.shape[axis] == 1 for axis in problem.pixel_axes)


def _view(tensor: Tensor, layout: Layout, problem: ImplicitGemmProblem, written: bool = False) -> TmaView | None:
    """The map of a vectorised tensor has no depth, so it cannot pad or clip along one."""
    view = image_view(tensor, layout, written)
    has_depth = problem.conv_axes[1] != ConvAxis()
    return None if view and view.lanes and has_depth else view


def _w_path(group: Group, problem: ImplicitGemmProblem, copy_id: int) -> tuple[TmaView, bool]:
    """The filter in place if it can be, and whether its filters are then last."""
    w, (tap, k, c) = problem.w, problem.w_axes
    if is_ready(w, group, problem):
        if view := tma_view(w, w.layout.merge([tap, k, c])):
            return view, False
        if problem.operand_type.size == 2 and (view := tma_view(w, w.layout.merge([tap, c, k]))):
            return view, True  # wgmma transposes 16-bit operands, and no others
    copy = channels_last(w, c, problem.operand_type, copy_id)
    if view := tma_view(copy, copy.layout.merge([tap, k, c])):
        return view, False
    raise Declined(f"{w.name} does not fit a tensor map")


def _prologue_input(group: Group, problem: ImplicitGemmProblem, config: Config) -> Tensor | None:
    """The one full-size input of x's prologue, if the kernel can make x of it as it lands."""
    full = [tensor for tensor in group.prologue_inputs(problem.x) if tensor.shape == problem.x.shape]
    if len(full) != 1 or problem.operand_type is DataType.FLOAT or config.fp8 or config.consumers * config.warps < 8:
        return None
    (source,) = full
    fits = source.data_type.size <= problem.operand_type.size and source.data_type is not DataType.BOOLEAN
    return source if fits else None


def _computes_in_vectors(source: TmaView, problem: ImplicitGemmProblem, config: Config) -> bool:
    """Whether a prologue can work on a stage of NCHW_VECT_C, where each result must take its own input's place."""
    return source.tensor.data_type.size == problem.operand_type.size and not config.halo


def _x_path(group: Group, problem: ImplicitGemmProblem, config: Config, copy_id: int) -> tuple[AxisMerge, TmaView]:
    """The best merge of axes that x and the epilogue's full-size tensors allow, and the view of x under it."""
    merges = axis_merges(problem)

    def view_under(merge: AxisMerge, tensor: Tensor) -> TmaView | None:
        return _view(tensor, tensor.layout.merge([*merge, problem.channel_axes]), problem)

    x_is_ready = is_ready(problem.x, group, problem)
    source = problem.x if x_is_ready else _prologue_input(group, problem, config)
    in_place = view_under(merges[-1], source) if source and not config.repack else None
    if in_place and (x_is_ready or not in_place.lanes or _computes_in_vectors(in_place, problem, config)):
        x = in_place.tensor
    else:
        x = channels_last(problem.x, problem.channel_axes, problem.type_of(problem.x), copy_id)
    others = full_size([*_epilogue_inputs(group, problem), *group.stored], group)
    stageable = [tensor for tensor in others if view_under(merges[-1], tensor)]
    for merge in merges:
        view = view_under(merge, x)
        if view and all(view_under(merge, tensor) for tensor in stageable):
            return merge, view
    raise Declined(f"the groups of {problem.x.name} do not start on 16-byte boundaries")


def _epilogue_inputs(group: Group, problem: ImplicitGemmProblem) -> list[Tensor]:
    """What the epilogue loads from memory, which with a beta includes the output."""
    earlier_output = [problem.blend.b] if problem.blend.b else []
    return list(dict.fromkeys(earlier_output + group.epilogue_inputs))


def _epilogue_paths(
    group: Group, problem: ImplicitGemmProblem, config: Config, space: Space, most_staged: int
) -> EpiloguePaths:
    def staged(tensors: Sequence[Tensor], written: bool) -> list[TmaView]:
        views = []
        for tensor in tensors:
            view = _view(tensor, space.view(tensor.layout), problem, written)
            is_wide_enough = view and config.block_n >= max(view.lanes, SWIZZLE_BYTES[0] // tensor.data_type.size)
            if view and is_wide_enough and tensor.data_type is not DataType.BOOLEAN:
                views.append(view)
        return views[:most_staged]

    loaded = _epilogue_inputs(group, problem)
    inputs, outputs = full_size(loaded, group), full_size(group.stored, group)
    most_fetched = _MAX_FETCHED if config.transposed else min(_MAX_FETCHED, _FETCHED_VALUES // config.block_n)
    if config.fp8 and config.accumulator_registers == MAX_ACCUMULATOR_REGISTERS:  # promotion takes their registers
        most_fetched = 0
    vectors = [t for t in loaded if t.shape != group.domain and _is_per_channel(t, problem)]
    fetched, vector_bytes = vectors[:most_fetched], sum(t.data_type.size for t in vectors)
    staged_inputs = staged(inputs, written=False)

    planes = [t for t in outputs if has_pixels_adjacent(t, problem) and t.data_type.size <= 4]
    planes = [t for t in planes if t.data_type is not DataType.BOOLEAN]
    if not (config.transposed and planes):
        staged_outputs = staged(outputs, written=True)
        unstaged = len(inputs) + len(outputs) - len(staged_inputs) - len(staged_outputs)
        return EpiloguePaths(fetched, staged_inputs, staged_outputs, None, None, unstaged, vector_bytes)

    left = [t for t in inputs if all(t != view.tensor for view in staged_inputs)]
    input_plane = next(
        (t for t in left if has_pixels_adjacent(t, problem) and t.data_type is planes[0].data_type), None
    )
    unstaged = len(left) - bool(input_plane) + len(outputs) - 1
    return EpiloguePaths(fetched, staged_inputs, [], input_plane, planes[0], unstaged, vector_bytes)
