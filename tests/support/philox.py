"""The stream of the RNG operation, worked out in NumPy."""

import numpy as np
import torch

UNIT = 2.0**-24
WORD = 2**32


def philox(key, count, offset, first=0):
    """The four words of Philox4x32-10 for `count` counters from (first, offset) on."""
    counter = np.arange(first, first + count, dtype=np.uint64), np.full(count, offset, np.uint64)
    words = [word for half in counter for word in np.divmod(half, np.uint64(WORD))[::-1]]
    for turn in range(10):
        keys = (key + turn * 0x9E3779B9) % WORD, (key // WORD + turn * 0xBB67AE85) % WORD
        high0, low0 = np.divmod(words[0] * np.uint64(0xD2511F53), np.uint64(WORD))
        high1, low1 = np.divmod(words[2] * np.uint64(0xCD9E8D57), np.uint64(WORD))
        words = [high1 ^ words[1] ^ np.uint64(keys[0]), low1, high0 ^ words[3] ^ np.uint64(keys[1]), low0]
    return words


def uniforms(word):
    return torch.from_numpy((word >> np.uint64(8)) * UNIT)
