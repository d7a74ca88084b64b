"""Dropout's random stream, on the device and in torch.

Philox4x32-10, with the seed as its key and (head, sample, offset) as its counter, gives each head two words. A weight's
number is a hash of those words with its query and its key. That takes eight instructions where a Philox of its own
would take sixty, and is the same whichever way a kernel lays its tile out.
"""

import torch
import triton
import triton.language as tl

from ..rng.operation import WORD, philox

_QUERY_STEP, _KEY_STEP = tl.constexpr(0x9E3779B1), tl.constexpr(0x85EBCA77)
_FIRST_FACTOR, _SECOND_FACTOR = tl.constexpr(0x7FEB352D), tl.constexpr(0x846CA68B)  # of Wellons's lowbias32


def threshold(probability: float) -> int:
    """The largest number with which a weight is kept."""
    return max(round((1 - probability) * 2**32) - 1, 0)


@triton.jit
def draw(seed: tl.tensor, offset: tl.tensor, b: tl.tensor, h: tl.tensor, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """A 32-bit number for each weight."""
    words = tl.philox(seed, h.to(tl.uint32), b.to(tl.uint32), offset.to(tl.uint32), (offset >> 32).to(tl.uint32))
    x = (i.to(tl.uint32) * _QUERY_STEP + words[0]) + j.to(tl.uint32) * _KEY_STEP
    x = (x ^ (x >> 16)) * _FIRST_FACTOR
    return (x ^ (x >> 15) ^ words[1]) * _SECOND_FACTOR


def draw_in_torch(
    seed: int, offset: int, b: torch.Tensor, h: torch.Tensor, i: torch.Tensor, j: torch.Tensor
) -> torch.Tensor:
    """As `draw`, in int64."""
    words = philox(seed, b << 32 | h, offset)
    x = (i * _QUERY_STEP.value + words[0] + j * _KEY_STEP.value) & WORD
    x = (x ^ (x >> 16)) * _FIRST_FACTOR.value & WORD
    return (x ^ (x >> 15) ^ words[1]) * _SECOND_FACTOR.value & WORD
