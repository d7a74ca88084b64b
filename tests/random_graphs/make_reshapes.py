"""Random reshapes."""

import math

import torch
from placements import Placement

import tridnn.frontend as fe


def reshape(sketch):
    x = sketch.pick()
    shape = _shape_of_size(sketch, math.prod(x.shape))
    y = sketch.result(x.expected.map(lambda end: end.reshape(shape)), x.dtype if sketch.chance(0.7) else None)
    sketch.add("RESHAPE", x_desc=x, y_desc=y, reshape_mode=fe.ReshapeMode.LOGICAL)


def view(sketch):
    """The same memory with its axes permuted or, if it has no gaps, under any shape."""
    x = sketch.pick(lambda value: value.placement.lanes == 1)
    old = x.placement
    if old.span == math.prod(x.shape) and sketch.chance(0.5):
        shape = _shape_of_size(sketch, old.span)
        new = Placement.of(shape, sketch.sample(range(len(shape)), len(shape)))
    else:
        order = sketch.sample(range(x.rank), x.rank)
        new = Placement(tuple(old.dim[axis] for axis in order), tuple(old.stride[axis] for axis in order))

    def reread(values):
        memory = torch.zeros(old.span, dtype=values.dtype)
        memory.as_strided(old.dim, old.stride).copy_(values)
        return memory.as_strided(new.dim, new.stride).contiguous()

    y = sketch.result(x.expected.map(reread), x.dtype, new)
    sketch.add("RESHAPE", x_desc=x, y_desc=y, reshape_mode=fe.ReshapeMode.VIEW_ONLY)


def _shape_of_size(sketch, size):
    """Sometimes that of another tensor, so that the two can meet."""
    if sketch.chance(0.3):
        return sketch.pick(lambda value: math.prod(value.shape) == size).shape
    shape = []
    for _ in range(sketch.choice([0, 1, 2, 2, 3, 3, 4])):
        shape.append(sketch.choice([n for n in range(1, 81) if size % n == 0]))
        size //= shape[-1]
    return sketch.sample([*shape, size], len(shape) + 1)
