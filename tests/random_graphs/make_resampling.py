"""Random pooling and interpolation, forward and backward."""

import itertools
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
        is_dilated = mode == "MAXPOOL" and self.padding != "EDGE_VAL_PAD" and sketch.chance(0.4)
        self.dilation = [sketch.randint(1, 3) for _ in range(spatial)] if is_dilated else []
        self.gaps = self.dilation or [1] * spatial
        self.reaches = [(size - 1) * gap + 1 for size, gap in zip(self.window, self.gaps, strict=True)]
        self.margins = [size - pre - post for size, pre, post in zip(self.reaches, self.pre, self.post, strict=True)]
        self.positions = math.prod(self.window)
        require(self.positions <= MOST_POSITIONS)

    def descriptor(self, compute):
        modes = {"resample_mode": fe.ResampleMode[self.mode], "padding_mode": fe.PaddingMode[self.padding]}
        arrays = {"spatial_dim": self.window, "spatial_stride": self.stride, "dilation": self.dilation}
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
        for axis, (size, stride, gap) in enumerate(zip(self.reaches, self.stride, self.gaps, strict=True), start=2):
            x = x.unfold(axis, size, stride)[..., ::gap]
        return x.flatten(-len(self.window))

    def require_inputs(self, x_shape):
        """Give up if a dilated window steps over the whole image."""
        output_sizes(x_shape[2:], self.margins, self.stride)
        require(self.windows(torch.ones(1, 1, *x_shape[2:])).amax(-1).isfinite().all())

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


class AdaptivePooling(Pooling):
    """Windows as torch bounds them, filled up to the size of the largest."""

    def __init__(self, sketch, x_shape):
        self.mode = sketch.choice(["MAXPOOL", "AVGPOOL_EXCLUDE_PADDING"])
        self.sizes = [sketch.randint(max(1, extent // 4), extent + 2) for extent in x_shape[2:]]
        self.spans = [
            [range(o * inputs // outputs, math.ceil((o + 1) * inputs / outputs)) for o in range(outputs)]
            for inputs, outputs in zip(x_shape[2:], self.sizes, strict=True)
        ]
        self.window = [max(map(len, spans)) for spans in self.spans]
        self.positions = math.prod(self.window)
        require(self.positions <= 2 * MOST_POSITIONS)

    def descriptor(self, compute):
        setters = {"compute_type": compute, "resample_mode": fe.ResampleMode[self.mode], "adaptive": True}
        return configured(fe.ResampleDescBuilder(), setters)

    def windows(self, x):
        filler = -math.inf if self.mode == "MAXPOOL" else 0
        for axis, (spans, size) in enumerate(zip(self.spans, self.window, strict=True), start=2):
            pieces = (x.narrow(axis, span.start, len(span)).movedim(axis, -1) for span in spans)
            x = torch.stack([F.pad(piece, (0, size - piece.shape[-1]), value=filler) for piece in pieces], axis)
        return x.flatten(-len(self.window))


def pooling(sketch):
    x, pool, compute = _draw_pooling(sketch)
    pool.require_inputs(x.shape)
    _add_pooling(sketch, x, pool, compute)


def adaptive_pooling(sketch):
    x, compute = prepared(sketch, sketch.pick(is_image)), sketch.real_type()
    pool = AdaptivePooling(sketch, x.shape)
    if sketch.chance(0.6):
        _add_pooling(sketch, x, pool, compute)
        return
    dy, source = sketch.operand((*x.shape[:2], *pool.sizes)), x if pool.mode == "MAXPOOL" else None
    _add_pooling_gradient(sketch, pool, compute, dy, x.shape, source and pool.index(x.to(compute)), x_desc=source)


def _add_pooling(sketch, x, pool, compute):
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
    pool.require_inputs(shape)
    x = sketch.operand(shape) if pool.mode == "MAXPOOL" else None
    _add_pooling_gradient(sketch, pool, compute, dy, shape, x and pool.index(x.to(compute)), x_desc=x)


def _draw_pooling(sketch):
    source, mode = prepared(sketch, sketch.pick(is_image)), sketch.choice(["MAXPOOL", *PADDING_MODES])
    return source, Pooling(sketch, mode, source.rank - 2), sketch.real_type()


def _add_pooling_gradient(sketch, pool, compute, dy, shape, index, **ports):
    dx, factors = sketch.blended(pool.backward(dy.to(compute), shape, index))
    sketch.add("RESAMPLE_BWD", resample_desc=pool.descriptor(compute), dy_desc=dy, dx_desc=dx, **ports, **factors)


class Interpolation:
    """From one shape to a random one. Along each axis it is a matrix, which torch gives by resizing an identity."""

    def __init__(self, sketch, source_shape, backward):
        self.mode, self.backward = sketch.choice(["NEAREST", "NEAREST_EXACT", "BILINEAR", "BICUBIC"]), backward
        sizes = [sketch.choice([2 * n, sketch.randint(1, 2 * n + 1)]) for n in source_shape[2:]]
        self.shape = (*source_shape[:2], *sizes)
        self.sizes = [(b, a) if backward else (a, b) for a, b in zip(source_shape[2:], sizes, strict=True)]
        self.aligned, self.steps = "NEAREST" not in self.mode and sketch.chance(0.4), []
        if not self.aligned and sketch.chance(0.3):  # scale factors that round down to these sizes
            self.steps = [n / (m + (sketch.choice([0, 0.3, 0.75]) if m != n else 0)) for n, m in self.sizes]

    def descriptor(self, compute):
        setters = {"resample_mode": fe.ResampleMode[self.mode], "compute_type": compute}
        return configured(
            fe.ResampleDescBuilder(), setters | {"align_corners": self.aligned, "source_steps": self.steps}
        )

    def matrix(self, inputs, outputs, step):
        """The weight of each input in each output."""
        identity, scale = torch.eye(inputs, dtype=torch.float64), step and 1 / step
        if self.mode == "BILINEAR":
            return torch.ops.aten.upsample_linear1d(identity[None], [outputs], self.aligned, scale)[0]
        if self.mode == "BICUBIC":
            rows = torch.ops.aten.upsample_bicubic2d(identity[None, :, None], [1, outputs], self.aligned, None, scale)
            return rows[0, :, 0]
        halves = 2 * torch.arange(outputs) + (self.mode == "NEAREST_EXACT")
        positions = (halves.float() / 2 * step).long() if step else halves * inputs // (2 * outputs)
        return identity[:, positions.clamp(max=inputs - 1)]

    def apply(self, source):
        matrices = [self.matrix(*sizes, step) for sizes, step in itertools.zip_longest(self.sizes, self.steps)]
        matrices = [matrix.T if self.backward else matrix for matrix in matrices]
        terms = math.prod(int(matrix.count_nonzero(0).max()) for matrix in matrices)

        def resized(values, change=torch.clone):
            for axis, matrix in enumerate(matrices, start=2):
                values = (values.movedim(axis, -1) @ change(matrix)).movedim(-1, axis)
            return values

        if "NEAREST" in self.mode:
            return source.linear(resized, terms)
        centre = resized(source.middle)
        spread = resized(source.width / 2 + (terms + 4) * source.eps * source.magnitude, torch.abs)
        # A weight is a function of a coordinate's fraction, so it has that coordinate's error.
        drift = terms * sum(map(sum, self.sizes)) * source.eps * source.magnitude.max()
        return Interval(centre, centre, source.working).widened(spread + drift)


def interpolation(sketch, backward=False):
    source, compute = prepared(sketch, sketch.pick(is_image)), sketch.real_type()
    resize = Interpolation(sketch, source.shape, backward)
    require(math.prod(resize.shape) <= MOST_ELEMENTS)
    result, factors = sketch.blended(resize.apply(source.to(compute)))
    ports = {"dy_desc": source, "dx_desc": result} if backward else {"x_desc": source, "y_desc": result}
    kind = "RESAMPLE_BWD" if backward else "RESAMPLE_FWD"
    sketch.add(kind, resample_desc=resize.descriptor(compute), **ports, **factors)


def interpolation_backward(sketch):
    interpolation(sketch, backward=True)
