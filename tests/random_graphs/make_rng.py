"""Random RNG operations, with their stream worked out in NumPy."""

import math

import numpy as np
import torch
from intervals import Interval

import tridnn.frontend as fe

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


def rng(sketch):
    shape = sketch.pick().shape
    shape = sketch.collapsed(shape) if sketch.chance(0.2) else shape
    seed, offset = sketch.getrandbits(sketch.choice([8, 63])), sketch.getrandbits(sketch.choice([0, 8, 40]))
    ports = {"seed": seed} if sketch.chance(0.5) else {"seed_desc": sketch.scalar(seed, len(shape), torch.int64)}
    ports["offset_desc"] = sketch.scalar(offset, len(shape), torch.int64) if offset else None
    words = philox(seed, math.prod(shape), offset)
    first, second = (uniforms(word).view(shape) for word in words[:2])

    distribution = sketch.choice(list(fe.RngDistribution))
    builder = fe.RngDescBuilder().set_rng_distribution(distribution)
    scale, shift = sketch.choice([1.0, 0.5, 6.0]), sketch.choice([0.0, -1.0, 0.25])
    if distribution is fe.RngDistribution.BERNOULLI:
        probability = sketch.choice([0.25, 0.5, 0.875])
        builder.set_bernoulli_dist_probability(probability)
        y = sketch.result(Interval.exactly(first < probability), sketch.some_type())
    elif distribution is fe.RngDistribution.UNIFORM:
        builder.set_uniform_dist_params(shift + scale, shift)
        y = sketch.result(Interval.exactly(first).to(torch.float32) * scale + shift)
    else:
        builder.set_normal_dist_params(shift, scale)
        radius = (-2 * (first + UNIT).log()).sqrt()
        normal = Interval.exactly(radius * (math.tau * second).cos()).to(torch.float32)
        y = sketch.result(normal.widened(16 * normal.eps * radius) * scale + shift)  # mostly the angle's rounding
    sketch.add("RNG", rng_desc=builder.build(), y_desc=y, **ports)
