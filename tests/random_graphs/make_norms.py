"""Random norms, forward and backward, and the operations that make up a batch norm in pieces."""

import torch
from sketch import per_channel, require

import tridnn.frontend as fe

DEFAULT_EPSILON = 1e-5
MODES = ("BATCH_NORM", "BATCH_NORM", "LAYER_NORM", "INSTANCE_NORM", "GROUP_NORM", "RMS_NORM")


class Statistics:
    """What all these operations draw: a compute type and an epsilon."""

    def __init__(self, sketch, data, epsilon=True):
        self.sketch, compute = sketch, sketch.real_type()
        self.working = torch.float64 if data.dtype == torch.float64 else compute
        given = epsilon and sketch.chance(0.7)
        self.epsilon = sketch.scalar(sketch.choice([1e-3, 0.125]), data.rank, sketch.real_type()) if given else None
        self.setters = {"compute_type": compute, "epsilon_tensor": self.epsilon}

    def read(self, value, otherwise=None):
        return value.to(self.working) if value else otherwise

    def optional(self, shape):
        return self.sketch.operand(shape) if self.sketch.chance(0.8) else None

    def inverse_deviation(self, variance):
        return (variance + self.read(self.epsilon, DEFAULT_EPSILON)).through(torch.rsqrt)

    def given(self, setter, shape):
        """Draws a mean and a positive companion, for the operation to read."""
        self.setters[setter] = pair = self.sketch.operand(shape), self.sketch.positive(shape)
        return map(self.read, pair)

    def update_running(self, mean, variance, count):
        old = self.given("prev_running_mean_and_var", mean.shape)
        decay = self.setters["exp_decay_factor_tensor"] = self.sketch.scalar(0.125, len(mean.shape))
        current = mean, variance * count / max(count - 1, 1)
        rate = decay.contents.item()
        new = [now * rate + before * (1 - rate) for before, now in zip(old, current, strict=True)]
        self.setters["next_running_mean_and_var"] = tuple(map(self.sketch.result, new))


class Norm(Statistics):
    """A mode with its axes. A group norm's statistics are repeated for each channel of the group."""

    def __init__(self, sketch, x):
        super().__init__(sketch, x)
        self.mode, self.x, shape = sketch.choice(MODES), self.read(x), x.shape
        self.setters |= {"normalization_mode": fe.NormMode[self.mode], "x_desc": x}
        self.parameter_shape, self.members = per_channel(shape), 1
        if self.mode == "BATCH_NORM":
            self.shape = per_channel(shape)
        elif self.mode in ("LAYER_NORM", "RMS_NORM"):
            first = sketch.choice([1, *(axis for axis in range(1, x.rank) if shape[axis] > 1)])
            self.shape, self.parameter_shape = shape[:first] + (1,) * (x.rank - first), (1,) * first + shape[first:]
            require(shape[first] > 1)
        else:
            if self.mode == "GROUP_NORM":
                self.members = sketch.choice([count for count in range(1, shape[1] + 1) if shape[1] % count == 0])
                self.setters["group_count"] = shape[1] // self.members
            self.shape = (shape[0], shape[1] // self.members) + (1,) * (x.rank - 2)
        # Only a scale tells a layer norm that it starts after axis 1.
        optional = self.parameter_shape[1] == shape[1] and sketch.chance(0.2)
        self.setters["scale"] = scale = None if optional else sketch.operand(self.parameter_shape)
        self.scale, self.has_mean = self.read(scale, 1), self.mode != "RMS_NORM"

    def mean(self, terms):
        if self.members == 1:
            return terms.mean(self.shape)
        grouped = terms.map(lambda end: end.unflatten(1, (-1, self.members)))
        return grouped.mean((*self.shape, 1)).map(lambda end: end.squeeze(2))

    def spread(self, statistic):
        return statistic.map(lambda end: end.repeat_interleave(self.members, 1))

    def centred(self, terms, mean):
        return terms - self.spread(mean) if self.has_mean else terms

    def moments(self):
        mean = self.mean(self.x)
        return mean, self.mean(self.centred(self.x, mean).square())

    def normalised(self, mean, inverse):
        return self.centred(self.x, mean) * self.spread(inverse)


def has_channels(value):
    """For float data, since the working type of a norm is defined by it."""
    return value.rank > 1 and value.dtype.is_floating_point


def norm(sketch):
    op, training = Norm(sketch, sketch.pick(has_channels)), sketch.chance(0.7)
    bias = op.optional(op.parameter_shape)
    if training or op.mode != "BATCH_NORM":
        mean, variance = op.moments()
        inverse = op.inverse_deviation(variance)
        if op.mode == "BATCH_NORM" and sketch.chance(0.5):
            op.update_running(mean, variance, op.x.count(op.shape))
        if op.has_mean:
            op.setters["saved_mean_and_inv_var"] = sketch.maybe_all(mean, inverse)
        else:
            op.setters["saved_inv_var"] = sketch.maybe(inverse)
    elif sketch.chance(0.5):
        mean, inverse = op.given("saved_mean_and_inv_var", op.shape)
    else:
        mean, variance = op.given("prev_running_mean_and_var", op.shape)
        inverse = op.inverse_deviation(variance)
    y = sketch.result(op.normalised(mean, inverse) * op.scale + op.read(bias, 0))
    phase = fe.NormFwdPhase.TRAINING if training else fe.NormFwdPhase.INFERENCE
    sketch.add("NORM_FORWARD", norm_fwd_phase=phase, bias=bias, y_desc=y, **op.setters)


def norm_backward(sketch):
    """The formula is defined for any saved statistics, so they need not be those of x."""
    x, dy = _image_and_gradient(sketch)
    op = Norm(sketch, x)
    if sketch.chance(0.5):
        mean, variance = op.moments()
        inverse = op.inverse_deviation(variance)
    elif op.has_mean:
        mean, inverse = op.given("saved_mean_and_inv_var", op.shape)
    else:
        op.setters["saved_inv_var"] = sketch.positive(op.shape)
        mean, inverse = None, op.read(op.setters["saved_inv_var"])
    normal, slope = op.normalised(mean, inverse), op.read(dy)
    scaled = slope * op.scale
    residual = op.centred(scaled - normal * op.spread(op.mean(scaled * normal)), op.mean(scaled))
    d_scale, d_bias = (sketch.maybe(terms.sum(op.parameter_shape)) for terms in (slope * normal, slope))
    dx = sketch.result(residual * op.spread(inverse)) if sketch.chance(0.9) else None
    sketch.add("NORM_BACKWARD", dy_desc=dy, dx_desc=dx, d_scale=d_scale, d_bias=d_bias, **op.setters)


def gen_stats(sketch):
    """Gives the two sums, and the number of terms in each."""
    x = sketch.pick(has_channels)
    op, shape = Statistics(sketch, x, epsilon=False), per_channel(x.shape)
    total, squares = (sketch.result(terms.sum(shape), op.working) for terms in (op.read(x), op.read(x).square()))
    sketch.add("GEN_STATS", x_desc=x, sum_desc=total, sq_sum_desc=squares, **op.setters)
    return total, squares, x.expected.count(shape)


def bn_finalize(sketch):
    if sketch.chance(0.75):
        total, squares, count = gen_stats(sketch)
        op, shape = Statistics(sketch, total), total.shape
        op.working = torch.float64
        mean = op.read(total) / count
        variance = (op.read(squares) / count - mean.square()).map(torch.relu)
        counter = sketch.scalar(count, total.rank, torch.int64)
        op.setters |= {"sum_desc": total, "sq_sum_desc": squares, "accum_count_tensor": counter}
        if sketch.chance(0.5):
            op.update_running(mean, variance, count)
    else:
        running_mean = sketch.operand(per_channel(sketch.pick(has_channels).shape), suits=has_channels)
        require(has_channels(running_mean))
        op, shape = Statistics(sketch, running_mean), running_mean.shape
        running = running_mean, sketch.positive(shape)
        op.setters |= {"bn_finalize_mode": fe.BNFinalizeMode.INFERENCE, "prev_running_mean_and_var": running}
        mean, variance = map(op.read, running)
    scale, bias, inverse = op.optional(shape), op.optional(shape), op.inverse_deviation(variance)
    factor = inverse * op.read(scale, 1)
    equivalents = sketch.result(factor), sketch.result(-(mean * factor) + op.read(bias, 0))
    outputs = {"eq_scale_and_bias": equivalents, "saved_mean_and_inv_var": sketch.maybe_all(mean, inverse)}
    sketch.add("BN_FINALIZE_STATISTICS", scale=scale, bias=bias, **outputs, **op.setters)


def bn_backward_weights(sketch):
    x, dy = _image_and_gradient(sketch)
    op, shape = Statistics(sketch, x, epsilon=False), per_channel(x.shape)
    mean, inverse = op.given("saved_mean_and_inv_var", shape)
    scale, count = op.optional(shape), x.expected.count(shape)
    d_scale, d_bias = (op.read(dy) * (op.read(x) - mean)).sum(shape) * inverse, op.read(dy).sum(shape)
    dy_scale = inverse * op.read(scale, 1)
    x_scale = -(dy_scale * inverse * d_scale / count)
    coefficients = sketch.maybe_all(dy_scale, x_scale, -(dy_scale * d_bias / count) - x_scale * mean)
    outputs = {"d_scale_and_d_bias": sketch.maybe_all(d_scale, d_bias), "eq_scales_and_bias": coefficients}
    sketch.add("BN_BWD_WEIGHTS", x_desc=x, dy_desc=dy, scale=scale, **outputs, **op.setters)


def _image_and_gradient(sketch):
    first = sketch.pick(has_channels)
    second = sketch.operand(first.shape)
    return (second, first) if has_channels(second) and sketch.chance(0.5) else (first, second)
