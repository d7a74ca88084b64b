"""Programs of all the operations but attention. Each gives its main result, for more operations to follow."""

import math

import torch
import torch.nn.functional as F
from script import Value, strides
from support.pointwise_references import ACTIVATIONS, REFERENCES, gradient


def _backward(function):
    return lambda loss, x: gradient(function)(x, loss)


def _leaky(x):
    return F.leaky_relu(x, 0.25)


def _clipped(x):
    return x.clamp(-0.53, 0.77)


def _swish(x):
    return x * torch.sigmoid(1.5 * x)


_PLAIN = {mode.lower(): reference for mode, reference in REFERENCES.items() if not mode.endswith(("_FWD", "_BWD"))}
_CLIPS = {"lower_clip": -0.53, "upper_clip": 0.77}
POINTWISE = {
    **{name: (name, *reference, {}) for name, reference in _PLAIN.items()},
    **{name.lower(): (name.lower(), 1, function, {}) for name, function in ACTIVATIONS.items()},
    **{f"{n.lower()}_backward": (f"{n.lower()}_backward", 2, _backward(f), {}) for n, f in ACTIVATIONS.items()},
    "bias": ("bias", 2, torch.add, {}),
    "scale": ("scale", 2, torch.mul, {}),
    "gen_index": ("gen_index", 1, lambda x: torch.arange(x.shape[-1]).expand(x.shape), None),
    "leaky_relu": ("leaky_relu", 1, _leaky, {"negative_slope": 0.25}),
    "leaky_relu_backward": ("leaky_relu_backward", 2, _backward(_leaky), {"negative_slope": 0.25}),
    "relu with a slope": ("relu", 1, _leaky, {"negative_slope": 0.25}),
    "relu with clips": ("relu", 1, _clipped, _CLIPS),
    "relu_backward with clips": ("relu_backward", 2, _backward(_clipped), _CLIPS),
    "swish with beta": ("swish", 1, _swish, {"swish_beta": 1.5}),
    "swish_backward with beta": ("swish_backward", 2, _backward(_swish), {"swish_beta": 1.5}),
}
"""By title: the method, its number of operands, its meaning and its attributes."""
_POSITIVE = ("log", "sqrt", "rsqrt", "reciprocal", "div", "pow", "mod")
_SMOOTH = [
    *"add sub mul bias scale max min add_square abs neg sin cos erf identity relu leaky_relu tanh sigmoid".split(),  # noqa: SIM905
    *("elu", "gelu", "gelu_approx_tanh", "softplus", "swish", "relu with clips", "swish with beta"),
    *("relu_backward", "tanh_backward", "sigmoid_backward", "gelu_backward", "binary_select"),
]
"""Those that change little if their first operand changes by a rounding."""
REDUCTIONS = {
    "ADD": torch.sum,
    "AVG": torch.mean,
    "MIN": torch.amin,
    "MAX": torch.amax,
    "AMAX": lambda x, *axes, **keep: x.abs().amax(*axes, **keep),
    "NORM1": lambda x, *axes, **keep: x.abs().sum(*axes, **keep),
    "NORM2": lambda x, *axes, **keep: x.square().sum(*axes, **keep).sqrt(),
    "MUL": lambda x, *axes, **keep: x.log().sum(*axes, **keep).exp(),
    "MUL_NO_ZEROS": lambda x, *axes, **keep: x.where(x != 0, 1).log().sum(*axes, **keep).exp(),
}


def channels(s):
    """Mostly a number that cuDNN's engines take."""
    return s.random.choice([8, 16, 16, 24, 32, 32, 64, 48 if s.is_usual else 5])


def order_for(s, dim):
    usual = "channels_last" if len(dim) > 3 else "rows"
    return usual if s.random.random() < 0.9 or s.is_usual else tuple(s.random.sample(range(len(dim)), len(dim)))


def activation(s, rank=4):
    dim = [s.random.randint(1, 4), *(s.random.choice([4, 6, 9, 16]) for _ in range(rank - 1))]
    dim[1 if rank > 3 else -1] = channels(s)
    return s.input(dim, order_for(s, dim))


def apply(s, title, *operands):
    method, _, function, attributes = POINTWISE[title]
    attributes = {"axis": len(operands[0].dim) - 1} if attributes is None else attributes
    if method.startswith("logical"):
        attributes = {"compute_data_type": s.types.BOOLEAN}
    tensor = getattr(s.g, method)(*(operand.tensor for operand in operands), **attributes)
    if method.startswith(("cmp", "logical")):
        tensor.set_data_type(s.types.BOOLEAN)
    return s.result(tensor, function(*(operand.exact for operand in operands)).double())


def pointwise(s, title):
    dim, (method, arity, _, _) = [2, 16, 4, 6], POINTWISE[title]
    values = [s.normal(dim) for _ in range(arity)]
    if method in _POSITIVE or method == "tan":
        values = [x.abs().clamp(max=1) + 0.25 for x in values]
    if method.startswith("cmp"):
        values = [x.round() for x in values]
    masks = range(arity) if method.startswith("logical") else [2]
    operands = [
        s.input(x > 0, "channels_last", torch.bool) if n in masks else s.input(x, "channels_last")
        for n, x in enumerate(values)
    ]
    return apply(s, title, *operands)


def more_pointwise(s, x):
    """One more operation, whose other operands may be broadcast or passed by value."""
    title, dim = s.random.choice(_SMOOTH), x.dim
    method, arity, _, _ = POINTWISE[title]
    order, others = "channels_last" if len(dim) > 3 else "rows", []
    kind = "whole" if method.endswith("backward") else s.random.choice(["whole", "channel", "channel", "value"])
    if arity > 1 and kind == "value":
        others.append(s.scalar(s.random.choice([0.5, -1.25]), len(dim)))
    elif arity > 1:
        channel = 1 if len(dim) > 3 else len(dim) - 1
        others.append(s.input([n if kind == "whole" or axis == channel else 1 for axis, n in enumerate(dim)], order))
    if arity > 2:
        others.append(apply(s, "cmp_gt", s.input(dim, order), s.input(dim, order)))
    return apply(s, title, x, *others)


def rounded(s, x):
    """As an operand of a product."""
    x.tensor.set_data_type(s.dtype)
    return Value(x.tensor, x.exact.to(s.dtype).double())


def convolution(s, direction, axes=2, groups=1, uneven=False, flips=False, prologue=False):
    draw, count = s.random, range(axes)
    taps, stride = [draw.choice([1, 2, 3, 3]) for _ in count], [draw.choice([1, 1, 2]) for _ in count]
    dilation, before = [draw.choice([1, 1, 1, 2]) for _ in count], [draw.randint(0, n // 2) for n in taps]
    after = [n + 1 for n in before] if uneven else before
    C, K = channels(s), channels(s)
    x_dim, w_dim = [draw.randint(1, 3), groups * C, *(draw.randint(5, 9) for _ in count)], [groups * K, C, *taps]

    def forward(x, w):
        padded = F.pad(x, [n for pair in zip(before[::-1], after[::-1], strict=True) for n in pair])
        oriented = w.flip(list(range(2, 2 + axes))) if flips else w
        return (F.conv1d, F.conv2d, F.conv3d)[axes - 1](padded, oriented, None, stride, 0, dilation, groups)

    options = {"pre_padding": before, "post_padding": after} if uneven else {"padding": before}
    options |= {"stride": stride, "dilation": dilation}
    if flips:
        options["convolution_mode"] = s.cudnn._compiled_module.convolution_mode.CONVOLUTION
    order = "channels_last" if draw.random() < 0.85 or s.is_usual else "rows"
    x, w = s.normal(x_dim), s.normal(w_dim, (C * math.prod(taps)) ** -0.5)
    dy_dim = forward(x, w).shape
    if direction == "dgrad":
        dy, w = s.input(dy_dim, order), s.input(w, order)
        dx = s.g.conv_dgrad(dy.tensor, w.tensor, **options).set_dim(x_dim)
        return s.result(dx, gradient(lambda x: forward(x, w.exact))(x, dy.exact))
    x = s.input(x, order)
    if prologue:
        scale, shift = (s.input([1, x_dim[1], *[1] * axes], order) for _ in range(2))
        x = rounded(s, apply(s, "relu", apply(s, "bias", apply(s, "scale", x, scale), shift)))
    if direction == "wgrad":
        dy = s.input(s.normal(dy_dim, 0.125), order)
        dw = s.g.conv_wgrad(x.tensor, dy.tensor, **options).set_dim(w_dim)
        return s.result(dw, gradient(lambda w: forward(x.exact, w))(w, dy.exact))
    w = s.input(w, order)
    return s.result(s.g.conv_fprop(x.tensor, w.tensor, **options), forward(x.exact, w.exact))


def matmul(s, prologue=False):
    batch, (M, K, N) = s.random.randint(1, 3), (2 * channels(s) for _ in range(3))
    a = s.input([batch, M, K], s.random.choice(["rows", "rows", (0, 2, 1)]))
    b = s.input(
        s.normal([max(s.random.choice([1, batch]), batch * s.is_usual), K, N], K**-0.5),
        s.random.choice(["rows", (0, 2, 1)]),
    )
    a = rounded(s, apply(s, "relu", a)) if prologue else a
    return s.result(s.g.matmul(a.tensor, b.tensor), a.exact @ b.exact)


def integer_product(s, is_convolution):
    dims = ([2, 32, 6, 6], [16, 32, 3, 3]) if is_convolution else ([2, 32, 64], [2, 64, 48])
    orders = ["channels_last"] * 2 if is_convolution else ["rows", (0, 2, 1)]
    a, b = (s.input(s.normal(dim, 20).round(), order, torch.int8) for dim, order in zip(dims, orders, strict=True))
    if is_convolution:
        y = s.g.conv_fprop(a.tensor, b.tensor, [1, 1], [1, 1], [1, 1], compute_data_type=s.types.INT32)
        return s.result(y.set_data_type(torch.int32), F.conv2d(a.exact, b.exact, padding=1))
    y = s.g.matmul(a.tensor, b.tensor, compute_data_type=s.types.INT32)
    return s.result(y.set_data_type(torch.int32), a.exact @ b.exact)


def mixed_matmul(s, dtype):
    """One operand has another type, and no cast."""
    a, b = s.input(s.normal([2, 32, 64], 4).round(), dtype=dtype), s.input(s.normal([2, 64, 16], 0.03))
    return s.result(s.g.matmul(a.tensor, b.tensor), a.exact @ b.exact)


def reduction(s, mode, x=None):
    if x is None:
        values = 1 + s.normal([2, 16, 4, 6], 0.05)
        x = s.input(values.where(values < 1.05, 0) if mode == "MUL_NO_ZEROS" else values, "channels_last")
    rank, channel = len(x.dim), 1 if len(x.dim) > 3 else len(x.dim) - 1
    axes = s.random.choice(
        [[a for a in range(rank) if a != channel], [channel], list(range(rank))][: 2 + ("MUL" not in mode)]
    )
    exact = REDUCTIONS[mode](x.exact, axes, keepdim=True)
    y = s.g.reduction(x.tensor, getattr(s.cudnn.reduction_mode, mode)).set_dim(exact.shape)
    return s.result(y.set_data_type(torch.float32), exact)


def genstats(s, x=None):
    x = x or convolution(s, "fprop")
    axes = [0, *range(2, len(x.dim))]
    for tensor, terms in zip(s.g.genstats(x.tensor), (x.exact, x.exact**2), strict=True):
        s.output(s.result(tensor, terms.sum(axes, keepdim=True)), torch.float32)
    return x


NORMS = ("batchnorm", "instancenorm", "layernorm", "adalayernorm", "rmsnorm")
_EPSILON = 2**-10


def _norm_operands(s, kind):
    """x, the scale, the bias, and the axes of the statistics."""
    if kind in NORMS[:2]:
        x = activation(s)
        dim, axes = [1, x.dim[1], 1, 1], [0, 2, 3][kind == "instancenorm" :]
    elif kind == "adalayernorm":
        x = s.input([s.random.randint(2, 3), s.random.choice([4, 8]), 8 * channels(s)])
        dim, axes = [x.dim[0], 1, x.dim[2]], [2]
    else:
        x = s.input([s.random.choice([4, 7, 16]), 8 * channels(s), 1, 1], "channels_last")
        dim, axes = [1, *x.dim[1:]], [1, 2, 3]
    order, dtype = "channels_last" if len(dim) > 3 else "rows", torch.float32 if kind in NORMS[:2] else None
    return x, s.input(dim, order, dtype), s.input(dim, order, dtype), axes


def _statistics(kind, x, axes):
    mean = x.mean(axes, keepdim=True) * (kind != "rmsnorm")
    return mean, ((x - mean).square().mean(axes, keepdim=True) + _EPSILON).rsqrt()


def norm(s, kind, trains=True, has_bias=True, keeps_running=True):
    x, scale, bias, axes = _norm_operands(s, kind)
    mean, inverse = _statistics(kind, x.exact, axes)
    y = (x.exact - mean) * inverse * scale.exact + bias.exact * has_bias
    given = {"input": x.tensor, "scale": scale.tensor, "bias": bias.tensor if has_bias else None}
    expected = [inverse] if kind == "rmsnorm" else [mean, inverse]
    if kind == "batchnorm" and not trains:
        mean, inverse = (s.input(each, "channels_last", torch.float32).tensor for each in expected)
        return s.result(s.g.batchnorm_inference(mean=mean, inv_variance=inverse, **given), y)
    given["epsilon"] = s.scalar(_EPSILON, len(x.dim)).tensor
    if kind != "batchnorm":
        given["norm_forward_phase"] = getattr(s.cudnn.norm_forward_phase, "TRAINING" if trains else "INFERENCE")
    elif keeps_running:
        old = [s.input(scale.dim, "channels_last", torch.float32) for _ in range(2)]
        given |= {"in_running_mean": old[0].tensor, "in_running_var": old[1].tensor}
        given["momentum"] = s.scalar(0.125, 4).tensor
        expected += [a.exact.lerp(b, 0.125) for a, b in zip(old, (mean, x.exact.var(axes, keepdim=True)), strict=True)]
    else:
        given |= dict.fromkeys(("in_running_mean", "in_running_var", "momentum"))
    tensor, *others = getattr(s.g, kind)(**given)
    assert len([other for other in others if other is not None]) == len(expected) * trains
    for other, exact in zip(others, expected * trains, strict=False):
        s.output(s.result(other, exact), torch.float32)
    return s.result(tensor, y)


def norm_with_mask(s, kind):
    """A ReLU follows, and whether it let each value through is stored as a bit."""
    y = apply(s, "relu", before := norm(s, kind))
    s.output(apply(s, "cmp_gt", y, s.scalar(0, 4)), is_defined=before.exact.abs() > 0.01)
    return y


def norm_backward(s, kind, has_bias=True, has_mask=False):
    x, scale, _, axes = _norm_operands(s, kind)
    order = "channels_last" if len(x.dim) > 3 else "rows"
    dy = s.input(x.dim, order)
    if has_mask:
        dy = apply(s, "mul", dy, s.input(s.normal(x.dim) > 0, order, torch.bool))
    leaves = [each.clone().requires_grad_() for each in (x.exact, scale.exact, scale.exact)]
    mean, inverse = _statistics(kind, leaves[0], axes)
    dx, *expected = torch.autograd.grad((leaves[0] - mean) * inverse * leaves[1] + leaves[2], leaves, dy.exact)
    given = (
        {"has_dbias": has_bias} if kind == "rmsnorm" else {"mean": s.input(mean.detach(), order, torch.float32).tensor}
    )
    given["inv_variance"] = s.input(inverse.detach(), order, torch.float32).tensor
    tensor, *others = getattr(s.g, f"{kind}_backward")(dy.tensor, x.tensor, scale.tensor, **given)
    for other, exact in zip(others, expected[: 1 + has_bias], strict=False):
        s.output(s.result(other, exact), torch.float32 if kind in NORMS[:2] else None)
    return s.result(tensor, dx)


def sliced(s):
    x, picked = s.input([3, 48, 64]), [slice(1, None), slice(8, 40), slice(s.random.choice([0, 16]), -16)]
    return s.result(s.g.slice(x.tensor, picked).set_data_type(s.dtype), x.exact[tuple(picked)])


def sliced_with_steps(s):
    x, picked = s.input([3, 48, 64]), [slice(None), slice(1, None, 3), slice(None, None, 2)]
    return apply(s, "relu", s.result(s.g.slice(x.tensor, picked).set_data_type(s.dtype), x.exact[tuple(picked)]))


def sliced_product(s):
    a = sliced(s)
    b = s.input(s.normal([2, a.dim[2], 16], 0.125))
    return s.result(s.g.matmul(a.tensor, b.tensor), a.exact @ b.exact)


def transposed(s):
    x = activation(s)
    permutation = s.random.sample(range(4), 4)
    return s.result(s.g.transpose(x.tensor, permutation).set_data_type(s.dtype), x.exact.permute(permutation))


def reshaped(s, is_logical):
    """A product, whose rows are then cut in two."""
    x = matmul(s)
    batch, M, N = x.dim
    dim, mode = [batch, 2 * M, N // 2], getattr(s.cudnn.reshape_mode, "LOGICAL" if is_logical else "VIEW_ONLY")
    y = s.g.reshape(x.tensor, reshape_mode=mode).set_dim(dim)
    if is_logical:  # its strides are inferred, and its type must be its input's
        return s.result(y.set_data_type(torch.float32), x.exact.reshape(dim))
    return s.result(y.set_stride(strides(dim, "rows")), x.exact.reshape(dim))


def concatenated(s):
    first, axis = activation(s), s.random.choice([0, 1, 1])
    second = s.input([8 if each == axis else n for each, n in enumerate(first.dim)], "channels_last")
    return s.result(s.g.concatenate([first.tensor, second.tensor], axis), torch.cat([first.exact, second.exact], axis))
