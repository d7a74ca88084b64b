"""Random pooling and interpolation, forward and backward."""

import math

import torch
import torch.nn.functional as F
from intervals import Interval
from make_pointwise import prepared
from make_products import input_sizes, is_image, output_sizes, transposed
from sketch import MOST_ELEMENTS, require
from support.graphs import configured

import tridnn.frontend as fe

MOST_POSITIONS = 12
PADDING_MODES = {
    "MAXPOOL": ("NEG_INF_PAD", "NEG_INF_PAD", "ZERO_PAD", "EDGE_VAL_PAD"),
    "AVGPOOL_INCLUDE_PADDING": ("ZERO_PAD", "ZERO_PAD", "EDGE_VAL_PAD"),
    "AVGPOOL_EXCLUDE_PADDING": ("ZERO_PAD",),
}


class Pooling:
    def __init__(self, sketch, mode, spatial):
        self.mode, self.padding = mode, sketch.choice(PADDING_MODES[mode])
        self.window, self.stride = ([sketch.randint(1, most) for _ in range(spatial)] for most in (4, 3))
        self.pre, self.post = ([sketch.randrange(size) for size in self.window] for _ in range(2))
        self.margins = [size - pre - post for size, pre, post in zip(self.window, self.pre, self.post, strict=True)]
        self.positions = math.prod(self.window)
        require(self.positions <= MOST_POSITIONS)

    def descriptor(self, compute):
        modes = {"resample_mode": fe.ResampleMode[self.mode], "padding_mode": fe.PaddingMode[self.padding]}
        arrays = {"spatial_dim": self.window, "spatial_stride": self.stride}
        padding = {"pre_padding": self.pre, "post_padding": self.post}
        return configured(fe.ResampleDescBuilder(), {"compute_type": compute, **modes, **arrays, **padding})

    def windows(self, x):
        """y's shape, with a last axis of the window's elements in row-major order."""
        sides = [side for pair in zip(self.pre[::-1], self.post[::-1], strict=True) for side in pair]
        if self.padding == "ZERO_PAD":
            x = F.pad(x, sides)
        elif self.mode == "MAXPOOL":  # a repeated edge adds no maximum, and the index is that of the edge itself
            x = F.pad(x, sides, value=-math.inf)
        else:
            x = F.pad(x, sides, "replicate")
        for axis, (size, stride) in enumerate(zip(self.window, self.stride, strict=True), start=2):
            x = x.unfold(axis, size, stride)
        return x.flatten(-len(self.window))

    def divisor(self, x_shape):
        excludes = self.mode == "AVGPOOL_EXCLUDE_PADDING"
        return self.windows(torch.ones(x_shape)).sum(-1) if excludes else self.positions

    def index(self, x):
        """From the first position that can hold the first maximum to the last that can."""
        low, high = self.windows(x.low), self.windows(x.high)
        earlier = F.pad(low.cummax(-1).values[..., :-1], (1, 0), value=-math.inf)
        possible = ((high > earlier) & (high >= low.amax(-1, keepdim=True))).byte()
        return Interval(possible.argmax(-1).double(), self.positions - 1 - possible.flip(-1).argmax(-1).double())

    def forward(self, x):
        if self.mode == "MAXPOOL":
            return x.map(lambda end: self.windows(end).amax(-1))
        return x.linear(lambda end: self.windows(end).sum(-1), self.positions) / self.divisor(x.shape)

    def backward(self, dy, x_shape, index):
        if self.mode == "MAXPOOL":
            elsewhere = index.map(lambda end: end[..., None]).differs(torch.arange(self.positions))
            shares = elsewhere.negation().select(dy.map(lambda end: end[..., None]), 0)
        else:
            shares = (dy / self.divisor(x_shape)).map(lambda end: end[..., None].expand(*dy.shape, self.positions))
        return shares.linear(lambda end: transposed(self.windows, x_shape, end), self.positions**2)


def pooling(sketch):
    x, pool, compute = _draw_pooling(sketch)
    output_sizes(x.shape[2:], pool.margins, pool.stride)
    y, factors = sketch.blended(pool.forward(x.to(compute)))
    indexed = pool.mode == "MAXPOOL" and sketch.chance(0.6)
    index = sketch.result(pool.index(x.to(compute)), sketch.choice([torch.int8, torch.int32])) if indexed else None
    sketch.add("RESAMPLE_FWD", resample_desc=pool.descriptor(compute), x_desc=x, y_desc=y, idx_desc=index, **factors)
    if indexed and sketch.chance(0.4):
        _add_pooling_gradient(sketch, pool, compute, sketch.operand(y.shape), x.shape, index.expected, idx_desc=index)


def pooling_backward(sketch):
    dy, pool, compute = _draw_pooling(sketch)
    shape = (*dy.shape[:2], *input_sizes(sketch, dy.shape[2:], pool.margins, pool.stride))
    require(math.prod(shape) <= MOST_ELEMENTS)
    x = sketch.operand(shape) if pool.mode == "MAXPOOL" else None
    _add_pooling_gradient(sketch, pool, compute, dy, shape, x and pool.index(x.to(compute)), x_desc=x)


def _draw_pooling(sketch):
    source, mode = prepared(sketch, sketch.pick(is_image)), sketch.choice(["MAXPOOL", *PADDING_MODES])
    return source, Pooling(sketch, mode, source.rank - 2), sketch.real_type()


def _add_pooling_gradient(sketch, pool, compute, dy, shape, index, **ports):
    dx, factors = sketch.blended(pool.backward(dy.to(compute), shape, index))
    sketch.add("RESAMPLE_BWD", resample_desc=pool.descriptor(compute), dy_desc=dy, dx_desc=dx, **ports, **factors)


def interpolation(sketch, backward=False):
    source, compute = prepared(sketch, sketch.pick(is_image)), sketch.real_type()
    mode, shape = draw_interpolation(sketch, source.shape)
    require(math.prod(shape) <= MOST_ELEMENTS)
    result, factors = sketch.blended(interpolated(source.to(compute), mode, shape, backward))
    desc = configured(fe.ResampleDescBuilder(), {"resample_mode": fe.ResampleMode[mode], "compute_type": compute})
    ports = {"dy_desc": source, "dx_desc": result} if backward else {"x_desc": source, "y_desc": result}
    sketch.add("RESAMPLE_BWD" if backward else "RESAMPLE_FWD", resample_desc=desc, **ports, **factors)


def draw_interpolation(sketch, shape):
    """A mode, and the result's shape."""
    mode = sketch.choice(["NEAREST", "BILINEAR"])
    return mode, (*shape[:2], *(sketch.choice([2 * n, sketch.randint(1, 2 * n + 1)]) for n in shape[2:]))


def interpolated(source, mode, shape, backward):
    resize = _nearest if mode == "NEAREST" else _bilinear

    def function(end):
        return transposed(lambda x: resize(x, source.shape[2:]), shape, end) if backward else resize(end, shape[2:])

    sizes = zip(source.shape[2:], shape[2:], strict=True)
    terms = math.prod(2 * math.ceil(own / other) + 1 if backward else 2 for own, other in sizes)
    expected = source.linear(function, terms)
    if mode == "NEAREST":
        return expected
    # A weight is the fraction of a coordinate, so it has that coordinate's error.
    return expected.widened(terms * sum(source.shape[2:] + shape[2:]) * source.eps * source.magnitude.max())


def interpolation_backward(sketch):
    interpolation(sketch, backward=True)


def _nearest(x, sizes):
    for axis, size in enumerate(sizes, start=2):
        x = x.index_select(axis, torch.arange(size) * x.shape[axis] // size)
    return x


def _bilinear(x, sizes):
    return F.interpolate(x, sizes, mode=("linear", "bilinear", "trilinear")[len(sizes) - 1], align_corners=False)
