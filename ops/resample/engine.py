"""The engine for resampling."""

import math
from dataclasses import replace
from typing import NamedTuple

import triton
import triton.language as tl

from ...layouts import DataType
from ..codegen.hooks import INT32_LIMIT, Arguments, Space, load_hook
from ..codegen.language import TRITON_TYPES
from ..engine.cost import LAUNCH_MICROSECONDS, memory_microseconds
from ..engine.protocol import Candidate, Engine, require_triton
from ..fusion.epilogue import Band, lower_epilogue
from ..ir.pointwise import Pointwise
from ..ir.pointwise_descriptor import NanPropagation
from ..ir.tensor import Scratch
from ..passes.group import Group
from ..program.device import Device
from ..program.launch import Launch
from .descriptor import PaddingMode, ResampleMode
from .kernel import Axis, Geometry, resample_kernel
from .operations import Resample, ResampleBackward


class Config(NamedTuple):
    block_pixels: int
    block_channels: int
    warps: int


def _axes(op: Resample) -> list[Axis]:
    """Depth, height and width."""
    desc, backward = op.desc, isinstance(op, ResampleBackward)
    x, y = (op.output_tensor, op.source) if backward else (op.source, op.output_tensor)
    missing = 5 - len(x.shape)
    pooling = zip(desc.window_dim, desc.spatial_stride, desc.pre_padding, strict=True)
    windows = [(1, 1, 0)] * missing + list(pooling) if desc.mode.is_pooling else [(1, 1, 0)] * 3
    repeats = desc.mode is ResampleMode.AVGPOOL_INCLUDE_PADDING and desc.padding_mode is PaddingMode.EDGE_VAL_PAD
    axes = []
    for inputs, outputs, geometry in zip(
        (1,) * missing + x.shape[2:], (1,) * missing + y.shape[2:], windows, strict=True
    ):
        window, stride, padding = map(int, geometry)
        if desc.mode.is_pooling:
            visits = triton.cdiv(window * (1 + repeats), stride) if backward else window
        elif desc.mode is ResampleMode.NEAREST:
            visits = triton.cdiv(outputs, inputs) if backward else 1
        else:
            visits = triton.cdiv(2 * outputs, inputs) + 2 if backward else 2
        destinations, sources = (inputs, outputs) if backward else (outputs, inputs)
        if desc.mode is ResampleMode.BILINEAR or backward:
            visits = min(visits, sources)
        axes.append(
            Axis(
                desc.mode.value,
                inputs,
                outputs,
                window,
                stride,
                padding,
                repeats,
                backward,
                destinations,
                sources,
                visits,
            )
        )
    return axes


def candidates(group: Group, device: Device) -> list[Candidate]:
    require_triton(group, device)
    source = group.anchor_as(Resample).source  # type: ignore[type-abstract]
    channels = triton.next_power_of_2(source.shape[1])
    pixels = triton.next_power_of_2(math.prod(group.domain) // source.shape[1])
    block_channels = min(channels, 128 // source.data_type.size if source.layout.run(1) > 1 else 8)
    microseconds = LAUNCH_MICROSECONDS + memory_microseconds(group.traffic, device)
    configs = [Config(min(pixels, elements // block_channels), block_channels, 4) for elements in (1024, 2048)]
    return [Candidate(config, microseconds) for config in dict.fromkeys(configs)]


def lower(group: Group, config: Config, device: Device, scratch: Scratch) -> list[Launch]:
    op, arguments = group.anchor_as(Resample), Arguments()  # type: ignore[type-abstract]
    d, h, w = _axes(op)
    rank, channels = len(group.domain), group.domain[1]
    pixels = math.prod(group.domain) // channels
    largest = max(
        pixels + config.block_pixels,
        channels + config.block_channels,
        *(4 * (a.inputs + a.visits) * (a.outputs + a.visits) * (not op.desc.mode.is_pooling) for a in (d, h, w)),
    )
    geometry = Geometry(
        d,
        h,
        w,
        pixels=pixels,
        channels=channels,
        block_pixels=config.block_pixels,
        block_channels=config.block_channels,
        channel_tiles=triton.cdiv(channels, config.block_channels),
        pads_with_zeros=op.desc.padding_mode is PaddingMode.ZERO_PAD,
        propagates_nan=op.desc.nan_propagation is NanPropagation.PROPAGATE_NAN,
        has_index=op.idx is not None,
        index_type=tl.int64 if largest >= INT32_LIMIT else tl.int32,
    )
    spatial: list[list[int]] = [[] for _ in range(5 - rank)] + [[axis] for axis in range(2, rank)]
    sources = Space(op.source.shape, dict(zip("ndhwc", [[0], *spatial, [1]], strict=True)))
    load = load_hook("load", arguments, sources, op.source, op.working_type, group.prologue_of(op.source))
    load_index, given = None, []
    if op.idx and w.backward:
        load_index = load_hook("load_index", arguments, sources, op.idx, DataType.INT32, group.prologue_of(op.idx))
    elif op.idx:
        given = [scratch.tensor(op.idx.shape, DataType.INT32)]
        group = replace(group, epilogue=(Pointwise.copy(given[0], op.idx), *group.epilogue))
    space = Space(group.domain, dict(zip(("pixel", "c"), op.bands, strict=True)))
    bands = [Band(["pixel"], 0, triton.cdiv(pixels, config.block_pixels)), Band("c", 1, geometry.channel_tiles)]
    epilogue = lower_epilogue(group, arguments, space, bands, device, scratch, op.blend, given)
    constants = {
        "G": geometry,
        "WORKING": TRITON_TYPES[op.working_type],
        "LOAD": load,
        "LOAD_INDEX": load_index,
        "EPILOGUE": epilogue.hook,
        "USE_PDL": device.has_pdl,
    }
    main = Launch(resample_kernel, bands[0].slots * bands[1].slots, (arguments.collected(),), constants, config.warps)
    return [main, *epilogue.finishing]


RESAMPLE = Engine("resample", (Resample,), candidates, lower)
