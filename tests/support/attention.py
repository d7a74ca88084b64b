"""The parts of attention's definition, in float64 torch and with all the scores in memory."""

import math

import numpy as np
import torch

import tridnn.frontend as fe

from .philox import philox


def visible_keys(queries, keys, q_lengths, kv_lengths, diagonal_alignment=None, left_bound=None, right_bound=None, **_):
    """A length is a number, or a tensor that broadcasts to the scores."""
    i, j = torch.arange(queries)[:, None], torch.arange(keys)
    q_lengths, kv_lengths = torch.as_tensor(q_lengths).clamp(0, queries), torch.as_tensor(kv_lengths).clamp(0, keys)
    diagonal = i + kv_lengths - q_lengths if diagonal_alignment is fe.DiagonalAlignment.BOTTOM_RIGHT else i
    least = -math.inf if left_bound is None else diagonal - left_bound
    most = math.inf if right_bound is None else diagonal + right_bound
    return (i < q_lengths) & (j < kv_lengths) & (j > least) & (j <= most)


def alibi_bias(heads, queries, keys):
    """The slopes are a geometric series for a power of two, and then every other one of the series for twice that."""

    def series(count):
        return 2 ** (-8 * torch.arange(1, count + 1, dtype=torch.float64) / count)

    power = 2 ** int(math.log2(heads))
    slopes = torch.cat([series(power), series(2 * power)[::2]])[:heads]
    return slopes[:, None, None] * (torch.arange(keys) - torch.arange(queries)[:, None])


def dropout_factors(shape, probability, seed, offset):
    """Each head's two words of Philox, hashed with the query and the key in numpy's wrapping 32 bits."""
    batch, heads, queries, keys = shape
    first, second = (
        np.stack([philox(seed % 2**64, heads, offset % 2**64, b << 32)[word] for b in range(batch)])
        .astype(np.uint32)
        .reshape(batch, heads, 1, 1)
        for word in (0, 1)
    )
    i, j = np.arange(queries, dtype=np.uint32)[:, None], np.arange(keys, dtype=np.uint32)
    x = i * np.uint32(0x9E3779B1) + j * np.uint32(0x85EBCA77) + first
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
    x = (x ^ x >> 15 ^ second) * np.uint32(0x846CA68B)
    return torch.tensor(x / 2**32 < 1 - probability, dtype=torch.float64) / (1 - probability)


def unpaged(pool, table, keys):
    """A page that the pool does not have holds zeros."""
    pages = table.long().flatten(1)
    pages = pages.where((pages >= 0) & (pages < len(pool)), len(pool))
    return torch.cat([pool, torch.zeros_like(pool[:1])])[pages].transpose(1, 2).flatten(2, 3)[:, :, :keys]
