"""How the depthwise kernels are set up for one group and one config: their constants and their registers."""

import functools
import itertools
import math
from typing import NamedTuple

from ...gemm.problem import ImplicitGemmProblem
from ...ir.size import cdiv, formula_of
from ...ir.tensor import Tensor
from ...passes.group import Group
from ...program.device import Device
from ..operations import Convolution, ConvolutionBackwardFilter
from ..split_k import MOST_SPLIT_K_BYTES, split_bytes
from .kernels import Constants

_MOST_ALIVE = 8  # of an epilogue's values
_WIDENED_FOR_FREE = 20  # of a step's inputs, whose registers the estimate's other terms cover


class Config(NamedTuple):
    """The knobs of the depthwise engine. The kernels' `Constants` say what each one counts."""

    block_columns: int
    block_channels: int
    warps: int
    ahead: int
    splits: int
    beside: int = 1

    @property
    def thread_elements(self) -> int:
        """Of a tile, those that one thread holds."""
        return cdiv(self.block_columns * self.block_channels, 32 * self.warps)


def convolution_of(group: Group) -> Convolution:
    return group.anchor_as(Convolution)  # type: ignore[type-abstract]


def has_channels_adjacent(group: Group) -> bool:
    conv = convolution_of(group)
    return conv.x.layout.run(conv.problem.channel_axes[-1]) > 1


def _runs_on(group: Group) -> bool:
    """Whether a tile that does not divide the channels may go on into the next columns.

    A reduction's tile must hold each channel once. In NCHW_VECT_C, Triton would no longer see that lanes are adjacent.
    """
    return has_channels_adjacent(group) and not group.reductions and widest_vector(group) == 1


def epilogue_images(group: Group) -> list[Tensor]:
    """The full-size tensors that an fprop's or a dgrad's epilogue loads."""
    is_wgrad = isinstance(group.anchor, ConvolutionBackwardFilter)
    return [] if is_wgrad else [tensor for tensor in group.epilogue_inputs if tensor.shape == group.domain]


def widest_vector(group: Group) -> int:
    return max(tensor.vector_count for tensor in (*group.inputs, *group.stored) if not tensor.is_weight)


@functools.lru_cache(maxsize=16)
def constants_of(group: Group, config: Config) -> Constants:
    problem = ImplicitGemmProblem.of(group)
    channels = convolution_of(group).problem.C
    images, _, h, w = problem.conv_axes
    reads = [[b * w.stride + s * w.dilation for s in range(w.taps)] for b in range(config.beside)]
    offsets = sorted(set(itertools.chain(*reads)))
    runs = cdiv(w.outputs, config.beside)
    period = config.block_channels // math.gcd(config.block_channels, channels) if _runs_on(group) else 1
    if isinstance(group.anchor, ConvolutionBackwardFilter) and period * split_bytes(group) > MOST_SPLIT_K_BYTES:
        period = 1  # each column of a period has a partial of its own
    return Constants(
        h,
        w,
        beside=config.beside,
        offsets=tuple(offsets),
        picks=tuple(tuple(map(offsets.index, row)) for row in reads),
        runs=runs,
        columns=formula_of(images.outputs * runs),
        period=period,
        channels=channels,
        flips=problem.flips,
        phases=min(h.stride, h.taps),
        depth=cdiv(h.taps, h.stride),
        block_columns=config.block_columns,
        block_channels=config.block_channels,
        channel_tiles=cdiv(channels * period, config.block_channels),
        splits=config.splits,
        block_rows=cdiv(h.outputs, config.splits),
        ahead=config.ahead,
    )


def column_tile_count(group: Group, G: Constants) -> int:
    return cdiv(convolution_of(group).problem.N * G.runs, G.block_columns * G.period)


def thread_registers(group: Group, config: Config) -> int:
    """An estimate of the registers that one thread needs."""
    G = constants_of(group, config)
    operands, elements = convolution_of(group).operand_type, config.thread_elements
    held = G.h.taps * G.w.taps + G.beside * (G.depth + 1) + 2 + min(len(group.epilogue), _MOST_ALIVE)
    coming = G.ahead * (G.phases * len(G.offsets) + G.beside) * cdiv(elements * operands.size, 4)
    return 24 + elements * held * operands.register_type.size // 4 + coming + fetched_registers(group, config)


def fetched_registers(group: Group, config: Config) -> int:
    """Of those, the ones for the epilogue's images that are on their way."""
    per_column = sum(cdiv(config.thread_elements * x.data_type.size, 4) for x in epilogue_images(group))
    return config.ahead * config.beside * per_column


def register_cap(group: Group, config: Config) -> int:
    """The limit to set on a thread's registers.

    Left alone, the compiler takes a few more, and an SM then holds one program fewer. A stride makes a step
    widen many inputs at once, which would spill.
    """
    G = constants_of(group, config)
    widened = G.phases * len(G.offsets) * config.thread_elements
    needed = thread_registers(group, config) + max(0, widened - _WIDENED_FOR_FREE)
    return next((cap for cap in (96, 128, 168) if needed <= cap), 255)


def resident_programs(group: Group, config: Config, device: Device) -> int:
    """The programs that run at once."""
    return device.multiprocessors * min(16, 2048 // (thread_registers(group, config) * config.warps))
