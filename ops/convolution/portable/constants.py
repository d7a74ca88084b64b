"""What the portable convolution kernels know at compile time."""

from typing import Any, NamedTuple

from ...codegen.hooks import INT32_LIMIT
from ...gemm.problem import ConvAxis
from ...ir.size import SizeFormula, cdiv, formula_of
from ..operations import Convolution, ConvolutionBackwardFilter


class Constants(NamedTuple):
    """The constexpr `G` of the portable fprop, dgrad and wgrad kernels. Each file says what its M, N and K count."""

    d: ConvAxis
    h: ConvAxis
    w: ConvAxis
    pixels: SizeFormula
    """Output pixels over the whole batch, or in a dgrad the pixels of dx in one stride phase."""
    groups: int
    channels: int
    """Input channels per group."""
    filters: int
    """Output channels per group."""
    taps: int
    flips: bool
    block_m: int
    block_n: int
    block_k: int
    column_tiles: int
    """The tiles that cover one GEMM's N."""
    splits: int
    """The programs that share one tile's K (split-K)."""
    steps: int
    """The blocks that cover K, or 0 in a wgrad, where they follow from the pixels."""
    tf32: bool
    wide: bool
    """Whether pixels are numbered in 64 bits."""
    run: int = 1
    """For a gather by tables: how many terms in a row are aligned neighbours in x."""

    @classmethod
    def of(
        cls, conv: Convolution, config: Any, pixels: int, shape: tuple[int, int, int], splits: int = 1
    ) -> "Constants":
        """The constants for GEMMs of this (M, N, K), and a config with the fields of `Tiles`."""
        problem = conv.problem
        d, h, w = (window.forward_axis() for window in problem.windows_3d)
        M, N, K = shape
        return cls(
            d,
            h,
            w,
            pixels=formula_of(pixels),
            groups=problem.groups,
            channels=problem.group_channels,
            filters=problem.group_filters,
            taps=problem.taps,
            flips=conv.desc.flips,
            block_m=config.block_m,
            block_n=config.block_n,
            block_k=config.block_k,
            column_tiles=cdiv(N, config.block_n),
            splits=splits,
            steps=0 if isinstance(conv, ConvolutionBackwardFilter) else cdiv(K, config.block_k),
            tf32=bool(config.tf32),
            wide=max(M + config.block_m, K + splits * config.block_k) >= INT32_LIMIT,
        )

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.block_m, self.block_n, self.block_k
