"""The engine for resampling."""

import math
from dataclasses import replace
from typing import NamedTuple

import triton
import triton.language as tl

from ...layouts import DataType
from ..codegen.hooks import INT32_LIMIT, Arguments, Space, load_hook
from ..codegen.language import TRITON_TYPES
from ..codegen.names import kernel_name
from ..engine.cost import LAUNCH_MICROSECONDS, memory_microseconds
from ..engine.protocol import Candidate, Declined, Engine, powers_of_two, require_triton
from ..fusion.epilogue import lower_epilogue
from ..fusion.partials import Band
from ..ir.pointwise import Pointwise
from ..ir.pointwise_descriptor import NanPropagation
from ..ir.size import cdiv, formula_of
from ..ir.tensor import Scratch
from ..passes.group import Group
from ..program.device import Device
from ..program.launch import Launch
from .axis import ResampleAxis, axes_of
from .descriptor import PaddingMode, ResampleMode
from .kernel import Constants, resample_kernel
from .operations import Resample, ResampleForward


class Config(NamedTuple):
    """The knobs of the resample engine: a tile of pixels by channels, and the warps that share it."""

    block_pixels: int
    block_channels: int
    warps: int


def _unrolled_visits(d: ResampleAxis, h: ResampleAxis, w: ResampleAxis, picks_bytes: bool) -> int:
    """The visits to unroll: a whole small window, or else one short row of it. A loop would unpack its bytes."""
    visits = d.visits * h.visits * w.visits
    if visits < (50 if picks_bytes else 10):
        return visits
    return w.visits if w.visits < 5 else 1


def _picks_bytes(op: Resample) -> bool:
    """Whether it only chooses among int8 values, and gives them as they are."""
    picks = isinstance(op, ResampleForward) and (op.desc.mode.is_nearest or op.desc.mode is ResampleMode.MAXPOOL)
    are_bytes = op.source.data_type is op.output_tensor.data_type is DataType.INT8
    return picks and are_bytes and (op.idx, op.alpha, op.beta) == (None, 1, 0)


def candidates(group: Group, device: Device) -> list[Candidate]:
    require_triton(group, device)
    source = group.anchor_as(Resample).source  # type: ignore[type-abstract]
    channels = triton.next_power_of_2(source.shape[1])
    pixels = triton.next_power_of_2(math.prod(group.domain) // source.shape[1])
    block_channels = min(channels, 128 // source.data_type.size if source.layout.run(1) > 1 else 8)
    microseconds = LAUNCH_MICROSECONDS + memory_microseconds(group.traffic, device)
    tiles = [2048, 4096, 1024] if source.data_type.size == 1 else [1024, 2048]  # the first has 16 bytes per thread
    if group.reductions:  # a tile's reduction across its threads costs as much as dozens of elements for each
        tiles = [4096, 2048]
    configs = [Config(min(pixels, elements // block_channels), block_channels, 4) for elements in tiles]
    return [Candidate(config, microseconds) for config in dict.fromkeys(configs)]


def check(group: Group, config: Config, device: Device) -> None:
    if config.block_pixels * config.block_channels > 64 * 32 * config.warps:
        raise Declined("each thread would hold more than 64 elements")


def lower(group: Group, config: Config, device: Device, scratch: Scratch) -> list[Launch]:
    op = group.anchor_as(Resample)  # type: ignore[type-abstract]
    arguments = Arguments()
    d, h, w = axes_of(op)
    rank, channels = len(group.domain), group.domain[1]
    pixels = math.prod(group.domain) // channels
    largest = max(pixels + config.block_pixels, channels + config.block_channels)
    if not op.desc.has_window:
        largest = max(largest, *(axis.largest_product for axis in (d, h, w)))
    geometry = Constants(
        d,
        h,
        w,
        pixels=formula_of(pixels),
        channels=channels,
        block_pixels=config.block_pixels,
        block_channels=config.block_channels,
        channel_tiles=cdiv(channels, config.block_channels),
        pads_with_zeros=op.desc.padding_mode is PaddingMode.ZERO_PAD and op.desc.has_window,
        propagates_nan=op.desc.nan_propagation is NanPropagation.PROPAGATE_NAN,
        has_index=op.idx is not None,
        picks_bytes=_picks_bytes(op),
        index_type=tl.int64 if largest >= INT32_LIMIT else tl.int32,
        unrolled=_unrolled_visits(d, h, w, _picks_bytes(op)),
    )
    spatial: list[list[int]] = [[] for _ in range(5 - rank)] + [[axis] for axis in range(2, rank)]
    sources = Space(op.source.shape, dict(zip("ndhwc", [[0], *spatial, [1]], strict=True)))
    blend = Pointwise.blend(DataType.INT8, op.output_tensor) if geometry.picks_bytes else op.blend
    load = load_hook("load", arguments, sources, op.source, blend.x.data_type, group.prologue_of(op.source))
    load_index, given = None, []
    if op.idx and w.backward:
        load_index = load_hook("load_index", arguments, sources, op.idx, DataType.INT32, group.prologue_of(op.idx))
    elif op.idx:
        given = [scratch.tensor(op.idx.shape, DataType.INT32)]
        group = replace(group, epilogue=(Pointwise.copy(given[0], op.idx), *group.epilogue))
    space = Space(group.domain, dict(zip(("pixel", "c"), op.bands, strict=True)))
    bands = [Band(["pixel"], 0, cdiv(pixels, config.block_pixels)), Band("c", 1, geometry.channel_tiles)]
    epilogue = lower_epilogue(group, arguments, space, bands, device, scratch, blend, given)
    constants = {
        "G": geometry,
        "WORKING": TRITON_TYPES[op.working_type],
        "LOAD": load,
        "LOAD_INDEX": load_index,
        "EPILOGUE": epilogue.hook,
        "USE_PDL": device.has_pdl,
    }
    programs = bands[0].slots * bands[1].slots
    name = kernel_name("resample", group, (config.block_pixels, config.block_channels))
    main = Launch(resample_kernel, programs, (arguments.collected(),), constants, config.warps, name=name)
    return [main, *epilogue.finishing]


_KNOBS = {"block_pixels": powers_of_two(1, 4096)}
RESAMPLE = Engine("resample", (Resample,), Config, candidates, lower, _KNOBS, check)
