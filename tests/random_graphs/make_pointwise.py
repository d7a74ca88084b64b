"""Random pointwise operations."""

import math

import torch
import torch.nn.functional as F
from intervals import FUNCTION_ULPS, Interval
from sketch import FACTORS, require
from support.graphs import configured
from support.pointwise_references import ACTIVATIONS, REFERENCES, gradient

import tridnn.frontend as fe

COMMON = ("ADD", "ADD", "SUB", "MUL", "MUL", "RELU_FWD", "IDENTITY")
CURVATURE = 4  # bounds the second derivative of each wavy function here, and of each activation's slope
ATTRIBUTES = {
    "RELU": {"relu_lower_clip": (0.0, -0.5), "relu_upper_clip": (1.0, 6.0), "relu_lower_clip_slope": (0.125, 0.5)},
    "ELU": {"elu_alpha": (0.5, 2.0)},
    "SOFTPLUS": {"softplus_beta": (0.5, 2.0)},
    "SWISH": {"swish_beta": (0.5, 2.0)},
}
PREDICATES = {
    "CMP_GT": lambda x, b: x.above(b),
    "CMP_LT": lambda x, b: b.above(x),
    "CMP_GE": lambda x, b: b.above(x).negation(),
    "CMP_LE": lambda x, b: x.above(b).negation(),
    "CMP_NEQ": lambda x, b: x.differs(b),
    "CMP_EQ": lambda x, b: x.differs(b).negation(),
    "LOGICAL_AND": lambda x, b: x.truth().corners(torch.minimum, b.truth()),
    "LOGICAL_OR": lambda x, b: x.truth().corners(torch.maximum, b.truth()),
    "LOGICAL_NOT": lambda x: x.negation(),
}


def pointwise(sketch, mode, x=None, dtype=None):
    x = x or _first_operand(sketch, mode)
    arity = REFERENCES[mode][0]
    b = _second_operand(sketch, mode, x) if arity > 1 else None
    t = _condition(sketch, x, b) if arity > 2 else None
    if b and mode not in ("DIV", "MOD", "POW") and sketch.chance(0.3):
        x, b = b, x
    compute = _compute_type(sketch, mode, x, b)
    options = ATTRIBUTES.get(mode.rpartition("_")[0], {})
    attributes = {name: sketch.choice(values) for name, values in options.items() if sketch.chance(0.5)}
    alpha, alpha2 = (sketch.factor() if given and compute.is_floating_point else 1.0 for given in (x, b))

    rounding = torch.float64 if compute == torch.bool else compute
    operands = [value.to(rounding) * factor for value, factor in ((x, alpha), (b, alpha2)) if value]
    if mode == "GEN_INDEX":
        attributes["axis"] = axis = sketch.randrange(x.rank)
        expected = Interval.exactly(torch.ones(x.shape).cumsum(axis) - 1)
    elif mode == "BINARY_SELECT":
        expected = t.expected.select(*operands)
    elif mode == "DIV" and not compute.is_floating_point:
        require(not operands[1].contains(0).any())
        expected = operands[0].corners(torch.div, operands[1]).map(torch.trunc)
    else:
        expected = applied(mode, *operands, **attributes)
    if mode in PREDICATES and sketch.chance(0.7):
        dtype = dtype or torch.bool
    require(expected.magnitude.max() < 2**31)
    y = sketch.result(expected.to(rounding), dtype)

    settings = {"mode": fe.PointwiseMode[mode], "compute_type": compute, **attributes}
    ports = {"dy_desc": b, "dx_desc": y} if mode.endswith("_BWD") else {"b_desc": b, "t_desc": t, "y_desc": y}
    desc = configured(fe.PointwiseDescBuilder(), settings)
    sketch.add("POINTWISE", pw_desc=desc, x_desc=x, alpha=alpha, alpha2=alpha2, **ports)
    return y


def prepared(sketch, value):
    """The tensor, or sometimes a pointwise result of its shape and type, which an anchor can take as a prologue."""
    if sketch.chance(0.75):
        return value
    result = pointwise(sketch, sketch.choice(COMMON), value, value.dtype)
    require(result.shape == value.shape)
    return result


def _first_operand(sketch, mode):
    x = sketch.pick()
    if mode in ("LOG", "SQRT", "RSQRT", "RECIPROCAL") and x.expected.low.min() <= 0:
        return pointwise(sketch, sketch.choice(["SIGMOID_FWD", "SOFTPLUS_FWD", "EXP"]), x, torch.float32)
    if mode.startswith("LOGICAL") and not x.expected.contains(0).any():
        return pointwise(sketch, sketch.choice(["RELU_FWD", "CMP_GT", "FLOOR"]), x)
    return x


def _second_operand(sketch, mode, x):
    if mode == "POW" and x.expected.low.min() <= 0:
        return sketch.scalar(sketch.choice([2, 3]), x.rank)
    if mode in ("DIV", "MOD"):
        return sketch.positive(x.shape if sketch.chance(0.5) else sketch.collapsed(x.shape))
    if mode == "LOGICAL_OR":
        return sketch.operand(x.shape, torch.bool)
    return _partner(sketch, x)


def _condition(sketch, x, b):
    return _partner(sketch, x, b) if sketch.chance(0.4) else sketch.operand(x.shape, torch.bool)


def _partner(sketch, *others):
    """A tensor that broadcasts with the others."""
    shape = torch.broadcast_shapes(*(value.shape for value in others))

    def broadcasts(value):
        extents = zip(value.shape, shape, strict=True)
        return value not in others and value.rank == len(shape) and all(a == b or 1 in (a, b) for a, b in extents)

    if any(map(broadcasts, sketch.values)) and sketch.chance(0.7):
        return sketch.pick(broadcasts)
    if sketch.chance(0.05):
        return others[0]
    if sketch.chance(0.25):
        return sketch.scalar(sketch.choice(FACTORS), len(shape))
    wider = [sketch.randint(2, 5) if extent == 1 and sketch.chance(0.2) else extent for extent in shape]
    return sketch.input(wider if sketch.chance(0.4) else sketch.collapsed(wider), sketch.some_type())


def _compute_type(sketch, mode, x, b):
    if mode in PREDICATES and sketch.chance(0.3):
        return torch.bool
    if sketch.chance(0.03 if any(value.dtype.is_floating_point for value in (x, b or x)) else 0.6):
        return torch.int32
    if mode != "GEN_INDEX" and x.dtype in (torch.float16, torch.bfloat16) and sketch.chance(0.2):
        require((b or x).expected.magnitude.max() <= torch.finfo(x.dtype).max)
        return x.dtype
    return sketch.real_type()


def applied(mode, x, b=None, **attributes):
    if mode in PREDICATES:
        return PREDICATES[mode](*filter(None, (x, b)))
    if mode.endswith(("_FWD", "_BWD")):
        name = mode.rpartition("_")[0]
        return _relu(x, b, **attributes) if name == "RELU" else _activation(name, x, b, *attributes.values())
    function = REFERENCES[mode][1]
    match mode:
        case "IDENTITY" | "NEG" | "CEIL" | "FLOOR":
            return x.hull(function(x.low), function(x.high))
        case "ABS":
            return abs(x)
        case "ADD":
            return x + b
        case "SUB":
            return x - b
        case "MUL":
            return x * b
        case "DIV":
            return x / b
        case "ADD_SQUARE":
            return x + b.square()
        case "MIN" | "MAX":
            return x.corners(function, b)
        case "MOD":
            return _remainder(x, b)
        case "POW":  # the base is positive, or else the exponent is whole
            require(x.low.min() > 0 or (b.is_whole and b.low.min() > 0))
            ends = x.corners(function, b)
            return x.hull(ends.low, ends.high, function(x.nearest_zero(), b.low)).approximate()
        case "SIN" | "COS":
            return x.through(function, CURVATURE).widened(FUNCTION_ULPS * x.eps)
        case "TAN":
            wide = x.approximate(2)
            require(torch.equal((wide.low / math.pi).round(), (wide.high / math.pi).round()))
        case "RECIPROCAL" | "RSQRT":
            require(x.low.min() > 0)
    return x.through(function)


def _remainder(x, b):
    """Anything smaller than the divisor, unless that is exact and x stays between two of its multiples."""
    require(not b.contains(0).any())
    low, high = x.low.fmod(b.low), x.high.fmod(b.low)
    settled = (b.width == 0) & (x.width < b.magnitude / 2) & (low <= high)
    return x.hull(low.where(settled, -b.magnitude), high.where(settled, b.magnitude))


def _relu(x, dy, relu_lower_clip=0.0, relu_upper_clip=math.inf, relu_lower_clip_slope=0.0):
    lower, upper, slope = relu_lower_clip, relu_upper_clip, relu_lower_clip_slope
    if dy:
        return x.above(lower).select(x.like(upper).above(x).select(dy, 0), dy * slope)
    below = (x.map(lambda end: end.clamp(max=lower)) - lower) * slope
    return below + x.map(lambda end: end.clamp(lower, upper))


def _activation(name, x, dy, parameter=1.0):
    """The usual formulas for these cancel, so their errors are measured against 1 as well as against the result."""
    function = {
        "ELU": lambda v: F.elu(v, parameter),
        "SOFTPLUS": lambda v: F.softplus(v, parameter, threshold=50),
        "SWISH": lambda v: v * torch.sigmoid(parameter * v),
    }.get(name, ACTIVATIONS[name])
    if not dy:
        dips = name in ("GELU", "GELU_APPROX_TANH", "SWISH")
        return x.through(function, CURVATURE if dips else 0).widened(FUNCTION_ULPS * x.eps)
    if name == "ELU":
        slope = x.above(0).select(x.like(1), x.map(lambda end: end.clamp(max=0)).through(torch.exp) * parameter)
    else:
        slope = x.through(lambda v: gradient(function)(v, torch.ones_like(v)), CURVATURE)
    return dy * slope.widened(FUNCTION_ULPS * x.eps)
