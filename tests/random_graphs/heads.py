"""The main operations of random layers."""

import math
from types import NoneType

import torch
from intervals import Interval
from make_attention import attention_gradient_layer, attention_layer
from make_products import Geometry, input_sizes, output_sizes, transposed
from make_reductions import draw_softmax, softmax_of
from make_resampling import PADDING_MODES, AdaptivePooling, Interpolation, Pooling
from make_views import draw_padding, padded
from sketch import per_channel, require
from support.graphs import operation
from support.philox import philox, uniforms

import tridnn.frontend as fe
from tridnn.ops.attention.operations import SdpaForward, SdpaGradients
from tridnn.ops.convolution.operations import ConvolutionBackwardData, ConvolutionBackwardFilter, ConvolutionForward
from tridnn.ops.matmul.operation import MatMul
from tridnn.ops.resample.operations import ResampleBackward, ResampleForward
from tridnn.ops.rng.operation import Rng
from tridnn.ops.shape.gather import Gather, Remap

NETWORK_WINDOWS = ((1, 1), (1, 1), (1, 2), (3, 1), (3, 1), (3, 1), (3, 2), (2, 2), (5, 1), (7, 2))  # taps and stride


def sums_of_products(layer, known, function, a, b, terms):
    """With the allowances for TF32 and for the methods that transform their operands, where a plan uses those."""
    is_integer = layer.dtype == torch.int8
    a, b = (known[desc].to(torch.float64 if is_integer else layer.working) for desc in (a, b))
    sums, are_whole = a.bilinear(function, b, terms), a.is_whole and b.is_whole
    if any(choice.uses_tf32 for choice in known.choices) and not are_whole:
        sums = sums.widened(2**-9 * function(a.magnitude, b.magnitude))
    notes = frozenset().union(*(choice.notes for choice in known.choices if choice.transforms))
    if notes:  # their errors follow the largest operands, not each sum's own
        error = 2048 * sums.eps
        # Transformed operands are rounded to their own type. That holds the smaller tile's, of small whole numbers.
        if fe.NumericalNote.WINOGRAD in notes and not (are_whole and fe.NumericalNote.WINOGRAD_TILE_4x4 in notes):
            error += 2 * torch.finfo(torch.float16 if layer.dtype.itemsize == 1 else layer.dtype).eps
        sums = sums.widened(error * math.sqrt(terms) * a.magnitude.max() * b.magnitude.max())
    return sums


class Convolution:
    """Half of them are like those of networks, and the rest have any geometry."""

    def __init__(self, layer):
        self.layer, axes = layer, layer.choice([1, 2, 2, 2, 2, 3])
        if axes == 2 and layer.chance(0.7):
            taps, stride = layer.choice(NETWORK_WINDOWS)
            padding = [(taps - 1) // 2] * 2
            self.geometry = Geometry([taps] * 2, [stride] * 2, [1, 1], padding, padding, layer.chance(0.3))
        else:
            self.geometry = Geometry.draw(layer, axes)
        channels, filters, groups = layer.channels(), layer.channels(), 1
        match layer.choice(["dense"] * 5 + ["stem", "grouped", "grouped", "depthwise"]):
            case "stem":
                channels = layer.randint(1, 4)
            case "grouped":
                groups, width = layer.choice([(2, 64), (2, 32), (3, 16), (8, 4), (4, 8), (3, 5)])
                channels, filters = groups * width, groups * width * layer.choice([1, 1, 2])
            case "depthwise":
                groups = filters = channels
        margins, stride = self.geometry.margins, self.geometry.stride
        batch, *sizes = layer.pixels(axes, max(filters, channels * math.prod(stride)))
        self.x, self.y = (batch, channels, *input_sizes(layer, sizes, margins, stride)), (batch, filters, *sizes)
        self.w = (filters, channels // groups, *self.geometry.taps)
        require(math.prod(self.x) <= 1.5 * layer.size.elements)
        require(max(channels, filters) // groups * math.prod(self.geometry.taps) <= layer.size.terms)

    def add(self, kind, port, shape, function, terms, **operands):
        layer = self.layer
        desc = self.geometry.descriptor(torch.int32 if layer.dtype == torch.int8 else layer.working)
        spread = math.sqrt(terms) * (128 if layer.dtype == torch.int8 else 1)
        alpha = 2.0 ** -round(math.log2(spread)) if spread > 64 or layer.chance(0.2) else 1.0

        def rule(known):
            return sums_of_products(layer, known, function, *operands.values(), terms)

        return layer.blend(kind, port, shape, rule, alpha, c_desc=desc, **operands)


def convolution(layer):
    conv = Convolution(layer)
    operands = {"x_desc": layer.operand(conv.x), "w_desc": layer.input(conv.w)}
    return conv.add("CONVOLUTION_FORWARD", "y_desc", conv.y, conv.geometry.convolve, math.prod(conv.w[1:]), **operands)


def data_gradient(layer):
    conv = Convolution(layer)

    def product(dy, w):
        return transposed(lambda x: conv.geometry.convolve(x, w), conv.x, dy)

    operands = {"dy_desc": layer.operand(conv.y), "w_desc": layer.input(conv.w)}
    return conv.add("CONVOLUTION_BACKWARD_DATA", "dx_desc", conv.x, product, math.prod(conv.w) // conv.x[1], **operands)


def filter_gradient(layer):
    conv = Convolution(layer)

    def product(x, dy):
        return transposed(lambda w: conv.geometry.convolve(x, w), conv.w, dy)

    operands = {"x_desc": layer.operand(conv.x), "dy_desc": layer.operand(conv.y)}
    terms = math.prod(conv.y) // conv.y[1]
    return conv.add("CONVOLUTION_BACKWARD_FILTER", "dw_desc", conv.w, product, terms, **operands)


def matmul(layer):
    terms, columns = (layer.channels() * layer.choice([1, 1, 4]) for _ in range(2))
    batch, rows = layer.pixels(1, max(terms, columns))
    shared = batch * terms * columns > layer.size.elements or layer.chance(0.5)
    a, b = layer.operand((batch, rows, terms)), layer.operand((1 if shared else batch, terms, columns))
    layer.output_type = torch.int32 if layer.output_type == torch.int8 else layer.output_type
    c = layer.result((batch, rows, columns))
    desc = fe.MatMulDescBuilder().set_compute_type(torch.int32 if layer.dtype == torch.int8 else layer.working).build()
    op = operation("MATMUL", matmul_desc=desc, a_mat_desc=a, b_mat_desc=b, c_mat_desc=c)
    return layer.add(op, c, lambda known: sums_of_products(layer, known, torch.matmul, a, b, terms))


def pooling(layer):
    shape = layer.image(growth=8)
    if layer.chance(0.25):
        pool = AdaptivePooling(layer, shape)
        sizes = pool.sizes
    else:
        pool = Pooling(layer, layer.choice(list(PADDING_MODES)), len(shape) - 2)
        pool.require_inputs(shape)
        sizes = output_sizes(shape[2:], pool.margins, pool.stride)
    working = layer.working
    pooled, desc = (*shape[:2], *sizes), pool.descriptor(working)
    if layer.chance(0.5):
        x = layer.operand(shape)
        ports = {"resample_desc": desc, "x_desc": x}
        return layer.blend("RESAMPLE_FWD", "y_desc", pooled, lambda known: pool.forward(known[x].to(working)), **ports)
    dy = layer.operand(pooled)
    source = {"x_desc": layer.input(shape)} if pool.mode == "MAXPOOL" else {}

    def rule(known):
        return pool.backward(known[dy].to(working), shape, source and pool.index(known[source["x_desc"]]))

    return layer.blend("RESAMPLE_BWD", "dx_desc", shape, rule, resample_desc=desc, dy_desc=dy, **source)


def interpolation(layer):
    source, backward = layer.operand(layer.image(growth=8)), layer.chance(0.5)
    resize = Interpolation(layer, source.shape, backward)
    shape, desc = resize.shape, resize.descriptor(layer.working)
    kind, read, written = ("RESAMPLE_BWD", "dy_desc", "dx_desc") if backward else ("RESAMPLE_FWD", "x_desc", "y_desc")

    def rule(known):
        return resize.apply(known[source].to(layer.working))

    return layer.blend(kind, written, shape, rule, resample_desc=desc, **{read: source})


def padding(layer):
    x = layer.operand(layer.image(growth=4))
    before, after, mode, value = draw_padding(layer, x.shape, layer.dtype)
    y = layer.result(list(map(sum, zip(x.shape, before, after, strict=True))))
    setters = fe.OperationBuilder(fe.OperationType.PAD).set_x_desc(x).set_y_desc(y).set_padding(before, after)
    op = setters.set_pad_mode(mode).set_pad_value(value).build()
    return layer.add(op, y, lambda known: known[x].map(lambda end: padded(end, before, after, mode, value)))


def look_up(layer):
    """In a table of 256 rows, so that every byte is an index."""
    batch, channels, *sizes = layer.image()
    x, idx = layer.operand((256, channels)), layer.input((batch, math.prod(sizes)), torch.uint8)
    y = layer.result((*idx.shape, channels))
    op = operation("GATHER", x_desc=x, idx_desc=idx, y_desc=y, axis=0)
    return layer.add(op, y, lambda known: known[x].map(lambda end: end[known[idx].low.long()]))


def noise(layer):
    layer.output_type = layer.output_type if layer.output_type.is_floating_point else layer.working
    y, offset = layer.result(layer.image(growth=16)), layer.getrandbits(40)
    seed = layer.input([1], torch.int64, by_value=layer.chance(0.5))
    desc = fe.RngDescBuilder().set_rng_distribution(fe.RngDistribution.UNIFORM).build()
    counter = layer.tensor([1], torch.int64, const_value=offset)

    def rule(known):
        words = philox(int(known[seed].low) % 2**64, math.prod(y.shape), offset)
        return Interval.exactly(uniforms(words[0]).view(y.shape))

    return layer.add(operation("RNG", rng_desc=desc, y_desc=y, seed_desc=seed, offset_desc=counter), y, rule)


def elementwise(layer):
    return layer.follow(layer.input(layer.image()))


def reduction(layer):
    x = layer.operand(layer.image())
    layer.output_type = layer.working
    return layer.reduce(x, layer.result(layer.collapsed(x.shape)))


def softmax(layer):
    """Of floats, since that of int8 values is all but 0 or 1."""
    require(layer.dtype.is_floating_point)
    x = layer.operand(layer.image())
    (desc, rows, log, working), y = draw_softmax(layer, x.shape), layer.result(x.shape)
    op = operation("SOFTMAX_FORWARD", softmax_desc=desc, x_desc=x, y_desc=y)
    return layer.add(op, y, lambda known: softmax_of(known[x].to(working), rows, log))


def norm(layer):
    x, mode = layer.operand(layer.image()), layer.choice([fe.NormMode.BATCH_NORM, fe.NormMode.LAYER_NORM])
    kept = per_channel(x.shape) if mode is fe.NormMode.BATCH_NORM else (x.shape[0], *[1] * (len(x.shape) - 1))
    y = layer.result(x.shape)

    def rule(known):
        centred = known[x].to(layer.working) - known[x].to(layer.working).mean(kept)
        return centred * (centred.square().mean(kept) + 1e-5).through(torch.rsqrt)

    op = operation("NORM_FORWARD", normalization_mode=mode, norm_fwd_phase=fe.NormFwdPhase.TRAINING, x_desc=x, y_desc=y)
    return layer.add(op, y, rule)


HEADS = {  # by the kind of anchor that they can give a group
    ConvolutionForward: [convolution],
    ConvolutionBackwardData: [data_gradient],
    ConvolutionBackwardFilter: [filter_gradient],
    MatMul: [matmul],
    ResampleForward: [pooling, interpolation],
    ResampleBackward: [pooling, interpolation],
    Remap: [padding],
    Gather: [look_up],
    Rng: [noise],
    SdpaForward: [attention_layer],
    SdpaGradients: [attention_gradient_layer],
    NoneType: [elementwise, reduction, softmax, norm],
}
