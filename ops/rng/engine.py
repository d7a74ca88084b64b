"""The kernel for RNG. It walks y in the order of its memory, and numbers the elements in logical order."""

from dataclasses import replace
from typing import NamedTuple

import triton
import triton.language as tl

from ...layouts import DataType, Layout
from ...layouts.algebra import packed_strides
from ..codegen.hooks import INT32_LIMIT, Arguments, HookWriter, Space, tuple_code
from ..codegen.language import pdl_wait, size_of
from ..codegen.names import kernel_name
from ..engine.cost import LAUNCH_MICROSECONDS, memory_microseconds
from ..engine.protocol import Candidate, Engine, require_triton
from ..fusion.epilogue import lower_epilogue
from ..ir.size import SizeFormula, cdiv, formula_of
from ..ir.tensor import Scratch, Tensor
from ..passes.group import Group
from ..program.device import Device
from ..program.launch import Immediate, Launch
from .operation import UNIT, Rng, RngDistribution

BERNOULLI, UNIFORM, NORMAL = (tl.constexpr(distribution.value) for distribution in RngDistribution)
STEP = tl.constexpr(UNIT)


class Config(NamedTuple):
    """The knobs of the RNG engine: the elements of one program, and its warps."""

    block: int
    warps: int


class Constants(NamedTuple):
    """The constexpr `G` of the RNG kernel."""

    size: SizeFormula
    block: int
    distribution: int
    wide: bool


@triton.jit
def philox_uniforms(seed: tl.tensor, index: tl.tensor, offset: tl.tensor) -> tl.tuple:
    """Two numbers in [0, 1) for each of a block of 64-bit indices."""
    offset += tl.zeros_like(index)
    words = tl.philox(
        seed, index.to(tl.uint32), (index >> 32).to(tl.uint32), offset.to(tl.uint32), (offset >> 32).to(tl.uint32)
    )
    return (words[0] >> 8).to(tl.float32) * STEP, (words[1] >> 8).to(tl.float32) * STEP


@triton.jit
def rng_kernel(
    args: tl.tuple,
    parameters: tl.tuple,
    G: tl.constexpr,
    COUNTER: tl.constexpr,
    EPILOGUE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Draw one block of numbers, and run the epilogue on it. COUNTER gives the seed, the indices and the offset."""
    element = tl.program_id(0).to(tl.int64 if G.wide else tl.int32) * G.block + tl.arange(0, G.block)
    coords, masks = (element,), (element < size_of(G.size, args, G.wide),)
    probability, scale, shift = parameters
    pdl_wait(USE_PDL)
    seed, index, offset = COUNTER(args, coords, masks)
    value, second = philox_uniforms(seed, index + tl.zeros((G.block,), tl.int64), offset)
    if G.distribution == BERNOULLI:
        value = (value < probability).to(tl.float32)
    elif G.distribution == NORMAL:
        angle = second * 6.283185307179586
        value = tl.sqrt_rn(-2 * tl.log(value + STEP)) * tl.cos(angle)
    EPILOGUE(args, (value * scale + shift,), coords, masks, ())


def candidates(group: Group, device: Device) -> list[Candidate]:
    require_triton(group, device)
    return [Candidate(Config(1024, 4), LAUNCH_MICROSECONDS + memory_microseconds(group.traffic, device))]


def lower(group: Group, config: Config, device: Device, scratch: Scratch) -> list[Launch]:
    rng = group.anchor_as(Rng)
    arguments = Arguments()
    space = Space(group.domain, {"element": group.full_layouts[0].order})
    writer = HookWriter(arguments, space)
    ones = (1,) * len(group.domain)

    def number(name: str, tensor: Tensor | None, default: int) -> str:
        if tensor is None:
            return arguments.number(rng.y, name, default, DataType.INT64)
        return writer.convert(writer.value(replace(tensor, dim=ones, stride=ones)), DataType.INT64).code

    index = writer.convert(writer.position(Layout.strided(group.domain, packed_strides(group.domain))), DataType.INT64)
    counter = tuple_code([number("seed", rng.seed_desc, rng.seed), index.code, number("offset", rng.offset_desc, 0)])
    size, desc = rng.y.packed_element_count, rng.desc
    wide = size + config.block >= INT32_LIMIT
    constants = {
        "G": Constants(formula_of(size), config.block, desc.distribution.value, wide),
        "COUNTER": writer.finish("counter", "args, coords, masks", counter),
        "EPILOGUE": lower_epilogue(group, arguments, space, (), device, scratch, rng.blend).hook,
        "USE_PDL": device.has_pdl,
    }
    programs = cdiv(size, config.block)
    name = kernel_name("rng", group, [config.block])
    parameters = tuple(Immediate(x, DataType.FLOAT) for x in (desc.bernoulli_dist_probability, *desc.scale_and_shift))
    return [Launch(rng_kernel, programs, (arguments.collected(), parameters), constants, config.warps, name=name)]


RNG = Engine("rng", (Rng,), Config, candidates, lower)
