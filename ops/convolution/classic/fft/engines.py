"""FFT transforms each whole image. FFT_TILING transforms small overlapping blocks, so its filter spectra stay small."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import triton

from ....codegen.hooks import INT32_LIMIT, Arguments, Space, load_hook, store_hook
from ....codegen.names import kernel_name
from ....engine.cost import LAUNCH_MICROSECONDS, memory_microseconds
from ....engine.notes import NumericalNote
from ....engine.protocol import Candidate, Declined, Engine, require_triton
from ....fusion.epilogue import lower_epilogue
from ....fusion.partials import Band
from ....ir.size import cdiv, formula_of
from ....ir.tensor import Scratch, Tensor
from ....passes.group import Group
from ....program.device import Device
from ....program.launch import Launch, Pointer
from ....program.program import Step, Transform
from ...descriptor import Window
from ...operations import ConvolutionForward
from ...spaces import image_space
from .kernels import BlockAxis, CopyConstants, ProductConstants, collect_kernel, spectral_product_kernel, spread_kernel

_BLOCK_LENGTHS = (8, 16, 32, 64, 128, 256, 512, 1024)


class WholeConfig(NamedTuple):
    """The config of the FFT engine, which has nothing to choose."""


class TiledConfig(NamedTuple):
    """The knob of the FFT_TILING engine."""

    length: int
    """The positions in a block, along each axis that is longer than this."""


def _needed(window: Window) -> int:
    """The positions of the padded input that the outputs read."""
    return (window.outputs - 1) * window.stride + window.reach


def _fast_length(least: int) -> int:
    """The first length from `least` on with no prime factor above 5."""
    return next(n for n in itertools.count(least) if 30 ** n.bit_length() % n == 0)


def _blocks(conv: ConvolutionForward, config: WholeConfig | TiledConfig) -> list[BlockAxis]:
    """How x is cut into blocks along the depth, height and width."""
    longest = config.length if isinstance(config, TiledConfig) else INT32_LIMIT
    axes = []
    for window in conv.problem.windows_3d:
        length = min(_fast_length(_needed(window)), longest)
        step = length - window.reach + 1
        axes.append(
            BlockAxis(length, cdiv(_needed(window) - window.reach + 1, step), step, window.size, window.pre_padding)
        )
    return axes


def _candidate(group: Group, config: WholeConfig | TiledConfig, device: Device) -> Candidate:
    conv = group.anchor_as(ConvolutionForward)
    problem, axes = conv.problem, _blocks(conv, config)
    blocks, points = problem.N * math.prod(a.blocks for a in axes), math.prod(a.length for a in axes)
    planes = blocks * (problem.C + problem.K) + problem.K * problem.group_channels
    if max(max(blocks, problem.K) * points, planes) >= INT32_LIMIT // 2:
        raise Declined("it numbers the points of its blocks in 32 bits")
    moving = memory_microseconds(8 * planes * points * conv.operand_type.register_type.size, device)
    products = 2 * blocks * problem.K * problem.group_channels * points
    cost = 10 * LAUNCH_MICROSECONDS + moving + products / (30 * device.multiprocessors * device.cycles_per_microsecond)
    return Candidate(config, cost, frozenset({NumericalNote.FFT}))


def _require_floats(group: Group, device: Device) -> ConvolutionForward:
    require_triton(group, device)
    conv = group.anchor_as(ConvolutionForward)
    if not conv.operand_type.is_float:
        raise Declined("its transforms round, so it cannot be exact on integers")
    return conv


def whole_candidates(group: Group, device: Device) -> list[Candidate]:
    _require_floats(group, device)
    return [_candidate(group, WholeConfig(), device)]


def tiled_candidates(group: Group, device: Device) -> list[Candidate]:
    windows = _require_floats(group, device).problem.windows
    reach, needed = max(window.reach for window in windows), max(map(_needed, windows))
    lengths = [length for length in _BLOCK_LENGTHS if 2 * (reach - 1) <= length < needed]
    if not lengths:
        raise Declined(f"a block long enough for a filter that spans {reach} would hold the whole input, which is FFT")
    return sorted((_candidate(group, TiledConfig(n), device) for n in lengths), key=lambda c: c.microseconds)[:2]


def lower(group: Group, config: WholeConfig | TiledConfig, device: Device, scratch: Scratch) -> list[Step]:
    conv = group.anchor_as(ConvolutionForward)
    problem = conv.problem
    windows = problem.windows_3d
    real = conv.operand_type.register_type
    axes = _blocks(conv, config)
    lengths = [axis.length for axis in axes][-len(problem.windows) :]
    blocks = problem.N * math.prod(axis.blocks for axis in axes)

    def pair(count: int, channels: int) -> tuple[Tensor, Tensor]:
        """Temporaries for real blocks, and for their spectra."""
        spectrum = [count, channels, *lengths[:-1], lengths[-1] // 2 + 1, 2]
        return scratch.tensor([count, channels, *lengths], real), scratch.tensor(spectrum, real)

    def to_spectra(tensor: Tensor, space: Space, layout: Sequence[BlockAxis], count: int) -> tuple[Tensor, list[Step]]:
        signal, spectra = pair(count, space.extents[-1])
        arguments = Arguments()
        load = load_hook("load", arguments, space, tensor, (conv.operand_type, real), group.prologue_of(tensor))
        store = store_hook(arguments, _block_space(signal), signal, real)
        rows = count * math.prod(lengths)
        G = _copy_constants(layout, rows, signal.shape[1])
        constants = {"G": G, "LOAD": load, "STORE": store, "USE_PDL": device.has_pdl}
        name = kernel_name("fft_spread", group, (G.block_rows, G.block_channels))
        spread = Launch(spread_kernel, _programs(rows, G), (arguments.collected(),), constants, name=name)
        return spectra, [spread, Transform(signal, spectra)]

    depth, height, width = problem.axes_3d
    w_space = Space(
        conv.w.shape, {"n": problem.filter_axes, "d": depth, "h": height, "w": width, "c": [problem.filter_axes.stop]}
    )
    taps = [
        BlockAxis(a.length, 1, 0, w.taps, 0, w.dilation, conv.desc.flips) for a, w in zip(axes, windows, strict=True)
    ]
    w_spectra, w_steps = to_spectra(conv.w, w_space, taps, problem.K)
    x_spectra, x_steps = to_spectra(conv.x, image_space(conv.x, problem), axes, blocks)

    y_signal, y_spectra = pair(blocks, problem.K)
    frequencies = math.prod(y_spectra.shape[2:-1])
    tile = (min(8, triton.next_power_of_2(blocks)), min(8, triton.next_power_of_2(problem.group_filters)), 32)
    product = ProductConstants(
        formula_of(blocks), problem.groups, problem.group_channels, problem.group_filters, frequencies, *tile
    )
    programs = problem.groups * math.prod(map(cdiv, (blocks, problem.group_filters, frequencies), tile))
    given = (Arguments().collected(), Pointer(x_spectra), Pointer(w_spectra), Pointer(y_spectra, written=True))
    name = kernel_name("fft_product", group, tile)
    multiply = Launch(
        spectral_product_kernel, programs, given, {"G": product, "USE_PDL": device.has_pdl}, warps=1, name=name
    )

    outputs = [a._replace(size=w.outputs, spacing=w.stride) for a, w in zip(axes, windows, strict=True)]
    G = _copy_constants(outputs, problem.pixels, problem.K)
    arguments = Arguments()
    load = load_hook("load", arguments, _block_space(y_signal), y_signal, real)
    space = Space(group.domain, dict(zip(("pixel", "k"), conv.bands, strict=True)))
    bands = [Band(["pixel"], 0, cdiv(problem.pixels, G.block_rows)), Band("k", 1, G.channel_tiles)]
    epilogue = lower_epilogue(group, arguments, space, bands, device, scratch, conv.blend)
    constants = {"G": G, "LOAD": load, "STORE": epilogue.hook, "USE_PDL": device.has_pdl}
    name = kernel_name("fft_collect", group, (G.block_rows, G.block_channels))
    collect = Launch(collect_kernel, _programs(problem.pixels, G), (arguments.collected(),), constants, name=name)
    return [*w_steps, *x_steps, multiply, Transform(y_spectra, y_signal), collect, *epilogue.finishing]


def _block_space(signal: Tensor) -> Space:
    return Space(signal.shape, {"row": [0, *range(2, len(signal.shape))], "c": [1]})


def _copy_constants(axes: Sequence[BlockAxis], rows: int, channels: int) -> CopyConstants:
    block_channels = min(16, triton.next_power_of_2(channels))
    d, h, w = axes
    return CopyConstants(
        d, h, w, formula_of(rows), channels, 2048 // block_channels, block_channels, cdiv(channels, block_channels)
    )


def _programs(rows: int, G: CopyConstants) -> int:
    return cdiv(rows, G.block_rows) * G.channel_tiles


FFT = Engine("fft", (ConvolutionForward,), WholeConfig, whole_candidates, lower)
FFT_TILING = Engine("fft_tiling", (ConvolutionForward,), TiledConfig, tiled_candidates, lower)
