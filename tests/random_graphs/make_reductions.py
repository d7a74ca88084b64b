"""Random reductions and softmaxes."""

import torch
from intervals import FUNCTION_ULPS, folded
from sketch import require
from support.graphs import configured

import tridnn.frontend as fe


def _product(x, shape):
    """Refused if a partial product could overflow. One that underflows loses at most the smallest normal number."""
    reach = folded(x.magnitude.clamp(min=1), shape, torch.prod)
    require(reach.max() < 1e30)
    centre, largest = folded(x.middle, shape, torch.prod), folded(x.magnitude, shape, torch.prod)
    if x.is_whole and largest.max() * x.eps < 1:
        return x.hull(centre)
    rounding = 2 * x.count(shape) * (x.eps * largest + torch.finfo(x.working).smallest_normal * reach)
    return x.hull(centre).widened(largest - centre.abs() + rounding)


REDUCTIONS = {
    "ADD": lambda x, shape: x.sum(shape),
    "AVG": lambda x, shape: x.mean(shape),
    "MAX": lambda x, shape: x.max(shape),
    "MIN": lambda x, shape: -(-x).max(shape),
    "AMAX": lambda x, shape: abs(x).max(shape),
    "NORM1": lambda x, shape: abs(x).sum(shape),
    "NORM2": lambda x, shape: x.square().sum(shape).map(torch.relu).through(torch.sqrt),
    "MUL": _product,
    "MUL_NO_ZEROS": lambda x, shape: _product(x.select(x, 1), shape),
}


def reduction(sketch):
    x, mode = sketch.pick(), sketch.choice(list(REDUCTIONS))
    compute = torch.int32 if not x.dtype.is_floating_point and sketch.chance(0.6) else sketch.real_type()
    y = sketch.result(REDUCTIONS[mode](x.to(compute), sketch.collapsed(x.shape)))
    desc = configured(fe.ReductionDescBuilder(), {"reduction_op": fe.ReductionMode[mode], "compute_type": compute})
    sketch.add("REDUCTION", reduction_desc=desc, x_desc=x, y_desc=y)


def softmax(sketch):
    x = sketch.pick()
    desc, rows, log, compute = draw_softmax(sketch, x.shape)
    sketch.add(
        "SOFTMAX_FORWARD", softmax_desc=desc, x_desc=x, y_desc=sketch.result(softmax_of(x.to(compute), rows, log))
    )


def softmax_of(x, rows, log):
    shifted = (x - x.max(rows)).map(lambda end: end.clamp(max=0))
    weights = shifted.through(torch.exp)
    total = weights.sum(rows)
    return shifted - total.through(torch.log).widened(FUNCTION_ULPS * total.eps) if log else weights / total


def softmax_backward(sketch):
    """The formula is defined for any y, so y need not come from a softmax."""
    dy = sketch.pick()
    y = sketch.operand(dy.shape)
    desc, rows, log, compute = draw_softmax(sketch, dy.shape)
    output, slope = y.to(compute), dy.to(compute)
    if log:
        expected = slope - output.through(torch.exp) * slope.sum(rows)
    else:
        expected = output * (slope - (output * slope).sum(rows))
    sketch.add("SOFTMAX_BACKWARD", softmax_desc=desc, y_desc=y, dy_desc=dy, dx_desc=sketch.result(expected))


def draw_softmax(sketch, shape):
    axis, log, compute = sketch.randrange(-len(shape), len(shape)), sketch.chance(0.4), sketch.real_type()
    rows = list(shape)
    rows[axis] = 1
    return configured(fe.SoftmaxDescBuilder(), {"axis": axis, "log": log, "compute_type": compute}), rows, log, compute
