"""Random RNG operations."""

import math

import torch
from intervals import Interval
from support.philox import UNIT, philox, uniforms

import tridnn.frontend as fe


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
