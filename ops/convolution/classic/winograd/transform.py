"""One kernel for Winograd's three transforms. Each takes a small patch P to L P R^T, per item and channel.

An item is a tile of the image, or for the filter transform a filter. The patch stays in registers, so the sums are
written out in full and the matrices' zeros cost nothing.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import triton
import triton.language as tl

from .....layouts import DataType
from ....codegen.hooks import Arguments, Space, load_hook, store_hook
from ....codegen.language import pdl_wait, size_of
from ....codegen.names import kernel_name
from ....fusion.epilogue import lower_epilogue
from ....fusion.partials import Band
from ....ir.size import SizeFormula, cdiv, formula_of
from ....ir.tensor import Scratch, Tensor
from ....passes.group import Group
from ....program.device import Device
from ....program.launch import Hook, Launch
from ...operations import ConvolutionForward
from ...spaces import filter_space, image_space
from .matrices import Matrix, Transforms, transforms

_BLOCK_ELEMENTS = 256


class Tiling(NamedTuple):
    """How Winograd's tiles cover an image: that of x, with the padding, or that of y."""

    rows: int
    columns: int
    tile_rows: int
    """The tiles down one image."""
    tile_columns: int
    """The tiles across one image."""
    m_rows: int
    """The outputs down one tile."""
    m_columns: int
    """The outputs across one tile."""
    top: int
    left: int


class Constants(NamedTuple):
    """The constexpr `G` of the Winograd transform kernel."""

    items: SizeFormula
    channels: int
    block_items: int
    block_channels: int
    left: Matrix
    right: Matrix
    tiling: Tiling
    flips: bool


@triton.jit
def in_image(
    item: tl.tensor, c: tl.tensor, ok: tl.tuple, a: tl.tensor, b: tl.tensor, G: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    """Element (a, b) of a tile, as coordinates and masks of x or y."""
    T: tl.constexpr = G.tiling
    h = item // T.tile_columns % T.tile_rows * T.m_rows - T.top + a
    w = item % T.tile_columns * T.m_columns - T.left + b
    coords = (item // (T.tile_columns * T.tile_rows), item * 0, h, w, c)
    return coords, (ok[0], ok[0], (h >= 0) & (h < T.rows), (w >= 0) & (w < T.columns), ok[1])


@triton.jit
def in_filter(
    item: tl.tensor, c: tl.tensor, ok: tl.tuple, a: tl.tensor, b: tl.tensor, G: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    """Element (a, b) of a filter, as coordinates and masks of w."""
    tap = tl.cast(a * WIDTH + b, tl.int32)
    return (item, len(G.left[0]) * WIDTH - 1 - tap if G.flips else tap, c), (ok[0], ok[0], ok[1])


@triton.jit
def in_domain(
    item: tl.tensor, c: tl.tensor, ok: tl.tuple, a: tl.tensor, b: tl.tensor, G: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    """Element (a, b) of a patch, as coordinates and masks of a transformed tensor."""
    return (tl.cast(a * WIDTH + b, tl.int32), item, c), (ok[0], ok[0], ok[1])


@triton.jit
def mix(values: tl.tuple, WEIGHTS: tl.constexpr, START: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """The sum of every STEP-th value from START on, each times its weight."""
    total = tl.zeros_like(values[0])
    for i in tl.static_range(len(WEIGHTS)):
        if WEIGHTS[i] != 0:
            total += values[START + i * STEP] * WEIGHTS[i]
    return total


@triton.jit
def transform_kernel(
    args: tl.tuple,
    G: tl.constexpr,
    SOURCE: tl.constexpr,
    DESTINATION: tl.constexpr,
    LOAD: tl.constexpr,
    STORE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Transform the patches of one tile of items by channels. SOURCE and DESTINATION place their elements."""
    CHANNEL_TILES: tl.constexpr = (G.channels + G.block_channels - 1) // G.block_channels
    item_tile, channel_tile = tl.program_id(0) // CHANNEL_TILES, tl.program_id(0) % CHANNEL_TILES
    item = (item_tile * G.block_items + tl.arange(0, G.block_items))[:, None]
    c = (channel_tile * G.block_channels + tl.arange(0, G.block_channels))[None, :]
    ok = item < size_of(G.items, args), c < G.channels
    pdl_wait(USE_PDL)
    half: tl.tuple = ()  # P R^T
    for a in tl.static_range(len(G.left[0])):
        row: tl.tuple = ()
        for b in tl.static_range(len(G.right[0])):
            coords, masks = SOURCE(item, c, ok, a, b, G, len(G.right[0]))
            row += (LOAD(args, coords, masks),)
        for j in tl.static_range(len(G.right)):
            half += (mix(row, G.right[j], 0, 1),)
    for i in tl.static_range(len(G.left)):
        for j in tl.static_range(len(G.right)):
            coords, masks = DESTINATION(item, c, ok, i, j, G, len(G.right))
            slots = ((item_tile * len(G.left) + i) * len(G.right) + j, channel_tile)
            STORE(args, (mix(half, G.left[i], j, len(G.right)),), coords, masks, slots)


class Domain:
    """A convolution's tiles at one size, and the launches that take its tensors to and from them.

    The transformed tensors have their channels adjacent, or if the domain is `planar` their tiles.
    """

    def __init__(self, group: Group, m: Sequence[int], device: Device, scratch: Scratch, planar: bool = False) -> None:
        self.group, self.device, self.scratch, self.planar = group, device, scratch, planar
        self.conv = group.anchor_as(ConvolutionForward)
        self.problem = self.conv.problem
        _, h, w = self.problem.windows_3d
        self.along: tuple[Transforms, Transforms] = transforms(m[0], h.taps), transforms(m[1], w.taps)
        tiles = cdiv(h.outputs, m[0]), cdiv(w.outputs, m[1])
        self.x_tiling = Tiling(h.size, w.size, *tiles, m[0], m[1], h.pre_padding, w.pre_padding)
        self.y_tiling = Tiling(h.outputs, w.outputs, *tiles, m[0], m[1], 0, 0)
        self.tiles = self.problem.N * tiles[0] * tiles[1]
        self.positions = len(self.along[0].inputs) * len(self.along[1].inputs)

    def load(self, role: str, arguments: Arguments, space: Space, tensor: Tensor) -> Hook:
        """The hook that loads x or w through its prologue, rounded to the operand type and widened for the sums."""
        types = self.conv.operand_type, self.conv.operand_type.register_type
        return load_hook(role, arguments, space, tensor, types, self.group.prologue_of(tensor))

    def filters(self, last: bool = False) -> tuple[Tensor, Launch]:
        """The transformed filter, and the launch that writes it.

        It is `[position, group, channel, filter]`, with the channels adjacent, unless the filters are to be `last`.
        """
        problem = self.problem
        arguments = Arguments()
        shape = [self.positions, problem.groups, problem.group_channels, problem.group_filters]
        result = self.scratch.tensor(shape, self.conv.operand_type, None if last else [0, 1, 3, 2])
        load = self.load("load_w", arguments, filter_space(problem), self.conv.w)
        store = store_hook(arguments, filters_space(result), result, self.conv.operand_type.register_type)
        G = self._constants("taps", problem.K, problem.group_channels, self.x_tiling)
        return result, self._launch("winograd_filter", problem.K, G, arguments, in_filter, in_domain, load, store)

    def by_tile(self, channels: int, data_type: DataType) -> Tensor:
        """A temporary of `[position, group, tile, channel]`."""
        outer = (self.positions, self.problem.groups)
        if not self.planar:
            return self.scratch.tensor([*outer, self.tiles, channels], data_type)
        padded = self.scratch.tensor([*outer, cdiv(self.tiles, 32) * 32, channels], data_type, [0, 1, 3, 2])
        return replace(padded, dim=(*outer, self.tiles, channels))

    def inputs(self) -> tuple[Tensor, Launch]:
        """The transformed x, laid out `by_tile`, and the launch that writes it."""
        problem = self.problem
        arguments = Arguments()
        result = self.by_tile(problem.group_channels, self.conv.operand_type)
        load = self.load("load_x", arguments, image_space(self.conv.x, problem), self.conv.x)
        store = store_hook(arguments, _tiles_space(result), result, self.conv.operand_type.register_type)
        G = self._constants("inputs", self.tiles, problem.C, self.x_tiling)
        return result, self._launch("winograd_input", self.tiles, G, arguments, in_image, in_domain, load, store)

    def outputs(self, products: Tensor) -> list[Launch]:
        """The launches that transform products laid out `by_tile` back to y, and run the epilogue."""
        problem = self.problem
        arguments = Arguments()
        G = self._constants("outputs", self.tiles, problem.K, self.y_tiling)
        load = load_hook("load_products", arguments, _tiles_space(products), products, products.data_type)
        slots = cdiv(self.tiles, G.block_items) * len(G.left) * len(G.right)
        bands = [Band("ndhw", 0, slots), Band("c", 1, cdiv(problem.K, G.block_channels))]
        space = image_space(self.conv.y, problem)
        epilogue = lower_epilogue(self.group, arguments, space, bands, self.device, self.scratch, self.conv.blend)
        main = self._launch("winograd_output", self.tiles, G, arguments, in_domain, in_image, load, epilogue.hook)
        return [main, *epilogue.finishing]

    def _constants(self, matrix: str, items: int, channels: int, tiling: Tiling) -> Constants:
        """The constants of one transform. `matrix` names a field of `Transforms`."""
        block_channels = min(4 if self.planar and matrix != "taps" else 32, triton.next_power_of_2(channels))
        left, right = (getattr(axis, matrix) for axis in self.along)
        return Constants(
            formula_of(items),
            channels,
            _BLOCK_ELEMENTS // block_channels,
            block_channels,
            left,
            right,
            tiling,
            self.conv.desc.flips,
        )

    def _launch(self, method: str, items: int, G: Constants, arguments: Arguments, *functions: object) -> Launch:
        """One transform's launch. `functions` are the kernel's SOURCE, DESTINATION, LOAD and STORE."""
        programs = cdiv(items, G.block_items) * cdiv(G.channels, G.block_channels)
        constants = dict(zip(("SOURCE", "DESTINATION", "LOAD", "STORE"), functions, strict=True))
        constants |= {"G": G, "USE_PDL": self.device.has_pdl}
        name = kernel_name(method, self.group, (G.block_items, G.block_channels))
        return Launch(transform_kernel, programs, (arguments.collected(),), constants, name=name)


def filters_space(filters: Tensor) -> Space:
    """The coordinates of a transformed filter: position, filter, and channel within the group."""
    return Space(filters.shape, {"position": [0], "k": [1, 3], "c": [2]})


def _tiles_space(tensor: Tensor) -> Space:
    return Space(tensor.shape, {"position": [0], "tile": [2], "c": [1, 3]})
