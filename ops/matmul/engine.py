"""The portable matrix product. One program computes an M x N tile of one batch entry, summing over K."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ..codegen.hooks import INT32_LIMIT, Arguments, Space, load_hook
from ..codegen.language import TRITON_TYPES, multiply_add, pdl_wait, size_of
from ..codegen.names import kernel_name
from ..engine.protocol import Candidate, Engine, require_triton
from ..engine.tiles import TILE_KNOBS, Tiles, check_tiles, prologue_bytes, reduction_cycles, tile_candidates
from ..fusion.epilogue import lower_epilogue
from ..fusion.partials import Band
from ..ir.size import SizeFormula, cdiv, formula_of
from ..ir.tensor import Scratch, Tensor
from ..passes.group import Group
from ..program.device import Device
from ..program.launch import Hook, Launch
from .operation import MatMul

STRIPE = tl.constexpr(8)  # row tiles that run side by side, so that a wave's operands stay in the cache


class Constants(NamedTuple):
    """The constexpr `G` of the portable matmul kernel."""

    M: SizeFormula
    N: SizeFormula
    K: int
    block_m: int
    block_n: int
    block_k: int
    steps: int
    tf32: bool
    wide: bool
    """Whether coordinates need 64 bits."""


@triton.jit
def matmul_kernel(
    args: tl.tuple,
    G: tl.constexpr,
    ACCUMULATOR: tl.constexpr,
    LOAD_A: tl.constexpr,
    LOAD_B: tl.constexpr,
    EPILOGUE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Compute one tile of one batch entry. Programs walk the tiles in stripes of rows."""
    M, N = size_of(G.M, args, G.wide), size_of(G.N, args, G.wide)
    row_tiles, column_tiles = tl.cdiv(M, G.block_m).to(tl.int32), tl.cdiv(N, G.block_n).to(tl.int32)
    batch = tl.program_id(0) // (row_tiles * column_tiles)
    tile = tl.program_id(0) % (row_tiles * column_tiles)
    first_row = tile // (STRIPE * column_tiles) * STRIPE
    height = tl.minimum(row_tiles - first_row, STRIPE)
    row_tile = first_row + tile % (STRIPE * column_tiles) % height
    column_tile = tile % (STRIPE * column_tiles) // height
    INDEX: tl.constexpr = tl.int64 if G.wide else tl.int32
    m = (row_tile.to(INDEX) * G.block_m + tl.arange(0, G.block_m))[:, None]
    n = (column_tile.to(INDEX) * G.block_n + tl.arange(0, G.block_n))[None, :]
    batch_ok, m_ok, n_ok = tl.full((), True, tl.int1), m < M, n < N

    pdl_wait(USE_PDL)
    acc = tl.zeros((G.block_m, G.block_n), ACCUMULATOR)
    for step in range(G.steps):
        k = tl.cast(step, INDEX) * G.block_k + tl.arange(0, G.block_k)
        a = LOAD_A(args, (batch, m, k[None, :]), (batch_ok, m_ok, k[None, :] < G.K))
        b = LOAD_B(args, (batch, k[:, None], n), (batch_ok, k[:, None] < G.K, n_ok))
        acc = multiply_add(a, b, acc, G.tf32)
    EPILOGUE(args, (acc,), (batch, m, n), (batch_ok, m_ok, n_ok), (batch, row_tile, column_tile))


def candidates(group: Group, device: Device) -> list[Candidate]:
    require_triton(group, device)
    product = group.anchor_as(MatMul)
    *batch, M, N = product.c.shape
    shape = (M, N, product.a.shape[-1])
    loaded = prologue_bytes(group, product.a), prologue_bytes(group, product.b)
    return tile_candidates(
        shape,
        math.prod(batch),
        product.operand_type,
        group.traffic,
        device,
        loaded=loaded,
        reducing=reduction_cycles(group),
    )


def lower(group: Group, config: Tiles, device: Device, scratch: Scratch, method: str = "gemm") -> list[Launch]:
    """The launches of a matmul. `method` is the first word of the kernel's name, for an engine that borrows it."""
    product = group.anchor_as(MatMul)
    *batch, M, N = product.c.shape
    K = product.a.shape[-1]
    arguments = Arguments()

    def space(tensor: Tensor, rows: str, columns: str) -> Space:
        return Space((*batch, *tensor.shape[-2:]), dict(zip(("batch", rows, columns), product.bands, strict=True)))

    def load(role: str, tensor: Tensor, rows: str, columns: str) -> Hook:
        over = space(tensor, rows, columns)
        return load_hook(role, arguments, over, tensor, product.operand_type, group.prologue_of(tensor))

    G = Constants(
        formula_of(M),
        formula_of(N),
        K,
        block_m=config.block_m,
        block_n=config.block_n,
        block_k=config.block_k,
        steps=cdiv(K, config.block_k),
        tf32=bool(config.tf32),
        wide=max(M, N, K) + max(config) >= INT32_LIMIT,
    )
    load_a, load_b = load("load_a", product.a, "m", "k"), load("load_b", product.b, "k", "n")
    bands = [
        Band(["batch"], None, math.prod(batch)),
        Band("m", 0, cdiv(M, config.block_m)),
        Band("n", 1, cdiv(N, config.block_n)),
    ]
    epilogue = lower_epilogue(group, arguments, space(product.c, "m", "n"), bands, device, scratch, product.blend)
    constants = {
        "G": G,
        "ACCUMULATOR": TRITON_TYPES[product.operand_type.register_type],
        "LOAD_A": load_a,
        "LOAD_B": load_b,
        "EPILOGUE": epilogue.hook,
        "USE_PDL": device.has_pdl,
    }
    programs = math.prod(band.slots for band in bands)
    name = kernel_name(method, group, (G.block_m, G.block_n, G.block_k), G.tf32)
    main = Launch(matmul_kernel, programs, (arguments.collected(),), constants, config.warps, config.stages, name=name)
    return [main, *epilogue.finishing]


MATMUL = Engine("matmul", (MatMul,), Tiles, candidates, lower, TILE_KNOBS, check_tiles)
