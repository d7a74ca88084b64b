"""Random convolutions, their gradients, and matrix products."""

import itertools
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from make_pointwise import pointwise, prepared
from sketch import FP8, MOST_ELEMENTS, require
from support.graphs import configured

import tridnn.frontend as fe

MOST_TAPS = 12


@dataclass
class Geometry:
    taps: list[int]
    stride: list[int]
    dilation: list[int]
    pre: list[int]
    post: list[int]
    flip: bool

    @classmethod
    def draw(cls, sketch, spatial):
        """Often one that keeps the size, so that the result can meet earlier tensors again."""

        def each(*options):
            return [sketch.choice(options) for _ in range(spatial)]

        taps, dilation, flip = each(1, 1, 2, 3, 3, 5), each(1, 1, 1, 2, 3), sketch.chance(0.5)
        require(math.prod(taps) <= MOST_TAPS)
        if sketch.chance(0.6):
            return cls(taps, each(1, 1, 2, 3), dilation, each(0, 1, 2), each(0, 1, 2), flip)
        reach = [(count - 1) * step for count, step in zip(taps, dilation, strict=True)]
        return cls(taps, each(1), dilation, [r // 2 for r in reach], [r - r // 2 for r in reach], flip)

    @property
    def margins(self):
        """For each axis, the size of x that gives one output."""
        axes = zip(self.taps, self.dilation, self.pre, self.post, strict=True)
        return [(taps - 1) * dilation + 1 - pre - post for taps, dilation, pre, post in axes]

    def convolve(self, x, w):
        """One matrix product per tap, so that whole numbers add up exactly on any device."""
        sizes, groups = output_sizes(x.shape[2:], self.margins, self.stride), x.shape[1] // w.shape[1]
        x = F.pad(x, [side for pair in zip(self.pre[::-1], self.post[::-1], strict=True) for side in pair])
        w = w.flip(list(range(2, w.ndim))) if self.flip else w
        x, w, total = x.unflatten(1, (groups, -1)), w.unflatten(0, (groups, -1)), 0
        for tap in itertools.product(*map(range, self.taps)):
            axes = zip(tap, self.dilation, self.stride, sizes, strict=True)
            window = [slice(r * gap, r * gap + (size - 1) * step + 1, step) for r, gap, step, size in axes]
            total = total + torch.einsum("ngc...,gkc->ngk...", x[(..., *window)], w[(..., *tap)])
        return total.flatten(1, 2)

    def descriptor(self, compute):
        mode = fe.ConvolutionMode.CONVOLUTION if self.flip else fe.ConvolutionMode.CROSS_CORRELATION
        arrays = {"spatial_stride": self.stride, "dilation": self.dilation}
        padding = {"pre_padding": self.pre, "post_padding": self.post}
        return configured(fe.ConvDescBuilder(), {"compute_type": compute, "math_mode": mode, **arrays, **padding})


def output_sizes(sizes, margins, strides):
    result = [1 + (size - margin) // stride for size, margin, stride in zip(sizes, margins, strides, strict=True)]
    require(min(result) > 0)
    return result


def input_sizes(sketch, sizes, margins, strides):
    """One of the several that give these output sizes."""
    axes = zip(sizes, margins, strides, strict=True)
    result = [(size - 1) * stride + margin + sketch.randrange(stride) for size, margin, stride in axes]
    require(min(result) > 0)
    return result


def transposed(function, shape, dy):
    """Apply the transpose of a linear function on tensors of this shape."""
    x = torch.zeros(shape, dtype=torch.float64, requires_grad=True)
    return torch.autograd.grad(function(x), x, dy)[0]


def is_image(value):
    return 3 <= value.rank <= 5


def convolution(sketch):
    x, geometry, groups, filters = _draw_convolution(sketch)
    output_sizes(x.shape[2:], geometry.margins, geometry.stride)
    w_shape = (filters, x.shape[1] // groups, *geometry.taps)
    w, compute, sums = _multiply(sketch, x, w_shape, geometry.convolve, math.prod(w_shape[1:]))
    y, factors = sketch.blended(sums)
    sketch.add("CONVOLUTION_FORWARD", x_desc=x, w_desc=w, y_desc=y, c_desc=geometry.descriptor(compute), **factors)


def data_gradient(sketch):
    dy, geometry, groups, channels = _draw_convolution(sketch)
    shape = (dy.shape[0], channels, *input_sizes(sketch, dy.shape[2:], geometry.margins, geometry.stride))
    require(math.prod(shape) <= MOST_ELEMENTS)

    def product(dy, w):
        return transposed(lambda x: geometry.convolve(x, w), shape, dy)

    terms = dy.shape[1] // groups * math.prod(geometry.taps)
    w, compute, sums = _multiply(sketch, dy, (dy.shape[1], channels // groups, *geometry.taps), product, terms)
    dx, factors = sketch.blended(sums)
    desc = geometry.descriptor(compute)
    sketch.add("CONVOLUTION_BACKWARD_DATA", dy_desc=dy, w_desc=w, dx_desc=dx, c_desc=desc, **factors)


def filter_gradient(sketch):
    x, geometry, groups, filters = _draw_convolution(sketch)
    dy_shape = (x.shape[0], filters, *output_sizes(x.shape[2:], geometry.margins, geometry.stride))

    def product(x, dy):
        return transposed(lambda w: geometry.convolve(x, w), (filters, x.shape[1] // groups, *geometry.taps), dy)

    dy, compute, sums = _multiply(sketch, x, dy_shape, product, math.prod(dy_shape) // filters)
    dw, factors = sketch.blended(sums)
    desc = geometry.descriptor(compute)
    sketch.add("CONVOLUTION_BACKWARD_FILTER", x_desc=x, dy_desc=dy, dw_desc=dw, c_desc=desc, **factors)


def matmul(sketch):
    first = _first_operand(sketch, lambda value: value.rank > 1 and math.prod(value.shape[:-2]) <= 24)
    *batch, rows, columns = first.shape
    batch = [sketch.choice([1, extent if extent > 1 else sketch.randint(1, 3)]) for extent in batch]
    if sketch.chance(0.6):
        shape = (*batch, columns, sketch.choice([columns, sketch.channels()]))
        second, compute, sums = _multiply(sketch, first, shape, torch.matmul, columns)
        a, b = first, second
    else:
        shape = (*batch, sketch.choice([rows, sketch.channels()]), rows)
        second, compute, sums = _multiply(sketch, first, shape, lambda b, a: a @ b, rows)
        a, b = second, first
    desc = fe.MatMulDescBuilder().set_compute_type(compute).build()
    sketch.add("MATMUL", matmul_desc=desc, a_mat_desc=a, b_mat_desc=b, c_mat_desc=sketch.result(sums))


def _draw_convolution(sketch):
    """An image, a geometry, a number of groups, and the number of channels on the other side."""
    image = _first_operand(sketch, is_image)
    own = image.shape[1]
    require(own <= 128)
    divisors = [count for count in range(1, own + 1) if own % count == 0 and (count <= 4 or count == own <= 16)]
    groups = sketch.choice(divisors) if sketch.chance(0.35) else 1
    other = own if sketch.chance(0.4) else groups * max(1, sketch.channels() // groups)
    return image, Geometry.draw(sketch, image.rank - 2), groups, other


def _first_operand(sketch, suits):
    value = sketch.pick(suits)
    if value.dtype in (torch.int32, torch.bool) or (value.dtype != sketch.usual_type and sketch.chance(0.5)):
        return pointwise(sketch, "IDENTITY", value, sketch.usual_type)
    return prepared(sketch, value)


def _multiply(sketch, first, shape, product, terms):
    """Draws the second operand. Gives it, the compute type and the sums."""
    dtype, usual = first.dtype, sketch.usual_type
    narrows = first.role == "virtual" and usual.is_floating_point and 1 < usual.itemsize < dtype.itemsize
    if narrows and sketch.chance(0.7):  # a virtual operand is rounded to match the other
        dtype = usual
    other_type = sketch.choice(FP8) if dtype in FP8 else dtype
    second = prepared(sketch, sketch.operand(shape, other_type, scale=max(terms**-0.5, 0.1)))
    if dtype == torch.int8:
        compute, working = torch.int32, torch.float64
    else:
        wide = dtype == torch.float64 or (dtype == first.dtype and sketch.chance(0.05))
        compute = working = torch.float64 if wide else torch.float32
    sums = first.to(dtype).to(working).bilinear(product, second.to(working), terms)
    return second, compute, sums.to(torch.float32) if dtype == torch.int8 else sums
