"""IMPLICIT_GEMM: each step works out where its tile lies in x. It serves every geometry, layout and type."""

import triton
import triton.language as tl

from ...codegen.hooks import Arguments, load_hook
from ...codegen.language import size_of
from ...engine.protocol import Engine
from ...engine.tiles import TILE_KNOBS, Tiles, check_tiles
from ...ir.tensor import Scratch
from ...passes.group import Group
from ...program.device import Device
from ...program.launch import Hook, Launch
from ..operations import ConvolutionForward
from ..spaces import image_space
from .fprop import MainLoop, candidates, reduction_indices
from .gather import input_position


@triton.jit
def gather_by_arithmetic(
    args: tl.tuple,
    extra: tl.tuple,
    pixel: tl.tensor,
    group: tl.tensor,
    step: tl.tensor,
    G: tl.constexpr,
    LOAD_X: tl.constexpr,
) -> tl.tensor:
    """One step's tile of x, pixels by terms, at coordinates that are worked out from their numbers."""
    tap, c, exists = reduction_indices(step, G, 0)
    row = pixel // G.w.outputs
    plane = row // G.h.outputs
    d, d_ok = input_position(plane, tap // (G.w.taps * G.h.taps), G.d)
    h, h_ok = input_position(row, tap // G.w.taps, G.h)
    w, w_ok = input_position(pixel, tap, G.w)
    coords = (plane // G.d.outputs, d, h, w, group * G.channels + c)
    return LOAD_X(args, coords, (pixel < size_of(G.pixels, args, G.wide), d_ok, h_ok, w_ok, exists))


def image_hook(group: Group, arguments: Arguments) -> Hook:
    """The hook that loads an fprop's x, through its prologue."""
    conv = group.anchor_as(ConvolutionForward)
    space = image_space(conv.x, conv.problem)
    return load_hook("load_x", arguments, space, conv.x, conv.operand_type, group.prologue_of(conv.x))


def lower(group: Group, config: Tiles, device: Device, scratch: Scratch) -> list[Launch]:
    return launches_of(MainLoop("implicit_gemm", group, config, device, scratch), group)


def launches_of(loop: MainLoop, group: Group) -> list[Launch]:
    """All the launches of a main loop that gathers by arithmetic."""
    return [*loop.before, loop.launch(gather_by_arithmetic, image_hook(group, loop.arguments)), *loop.after]


IMPLICIT_GEMM = Engine("implicit_gemm", (ConvolutionForward,), Tiles, candidates, lower, TILE_KNOBS, check_tiles)
