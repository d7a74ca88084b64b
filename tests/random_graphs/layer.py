"""A random layer: one operation, with pointwise work before and after it and perhaps a reduction.

Unlike a sketch, a layer is drawn without any data. So it is cheap to draw until one suits an engine, it can have any
size, and one plan of it can be checked on many sets of data.
"""

import math
import random
from dataclasses import dataclass

import torch
from intervals import Interval
from make_pointwise import applied
from make_reductions import REDUCTIONS
from placements import Style
from sketch import FP8, per_channel, require
from support.graphs import configured, operation, pointwise

import tridnn.frontend as fe

CHANNELS = (1, 3, 8, 16, 24, 32, 33, 48, 64, 64, 80, 96, 128, 136, 256)
TYPES = (*[torch.float16] * 4, torch.bfloat16, torch.bfloat16, *[torch.int8] * 3, torch.float32, torch.float64, FP8)


@dataclass(frozen=True)
class Size:
    """About the most that an image of the layer has, and the most terms in a convolution's sum."""

    pixels: int
    channels: int
    elements: int
    terms: int


TINY, SMALL, LARGE = Size(90, 33, 2500, 75), Size(600, 256, 50_000, 2400), Size(80_000, 256, 7_000_000, 2400)


class Known(dict):
    """Intervals by descriptor, for the results of a plan that is made of these choices."""

    def __init__(self, values, choices):
        super().__init__({desc: Interval.exactly(value) for desc, value in values.items()})
        self.choices = choices


class Layer(random.Random):
    """Also the source of every random choice. `head` adds the main operation, and gives its result."""

    def __init__(self, seed, size, heads):
        super().__init__(seed)
        self.size, self.dtype = size, self.choice(TYPES)
        self.dtype = self.choice(FP8) if self.dtype is FP8 else self.dtype
        self.working = torch.float64 if self.dtype == torch.float64 else torch.float32
        self.output_type = self.dtype if self.chance(0.8) else self.working
        lanes = self.choice([1, 4, 32, 32] if self.dtype == torch.int8 else [1] * 9 + [4])
        self.style = Style(self.chance(0.7), lanes, self.choice([0, 0, 0.2, 0.8]))
        self.tensors, self.inputs, self.rules, self.operations = [], [], {}, []
        self.fixed = {}
        self.steps_left = self.choice([0, 1, 2, 3])
        y = self.choice(heads)(self)
        while self.steps_left:
            self.steps_left -= 1
            y = self.follow(y)
        if self.chance(0.2):
            self.reduce(y, self.tensor(self.collapsed(y.shape), self.working))
        require(size is not LARGE or max(desc.packed_element_count for desc in self.tensors) > size.elements / 20)

    def chance(self, probability):
        return self.random() < probability

    def real_type(self):
        return self.working

    def channels(self):
        if self.style.lanes > 1:
            return self.style.lanes * self.randint(1, min(self.size.channels, 128) // self.style.lanes)
        return self.choice([count for count in CHANNELS if count <= self.size.channels])

    def pixels(self, axes, depth):
        """A batch and spatial sizes, for an image with `depth` elements to a pixel."""
        share = self.uniform(0.7, 1) * (1 if self.size is LARGE else self.choice([1, 1, 0.2, 0.02]))
        count = min(self.size.pixels, self.size.elements / depth) * share
        side = (count / self.choice([1, 2, 7, 30, 200])) ** (1 / axes)
        sizes = [max(1, round(side * self.uniform(0.6, 1.2))) for _ in range(axes)]
        return max(1, round(count / math.prod(sizes))), *sizes

    def image(self, growth=1):
        """A shape that leaves room for tensors `growth` times its size."""
        channels = self.channels()
        batch, *sizes = self.pixels(self.choice([1, 2, 2, 2, 3]), channels * growth)
        return batch, channels, *sizes

    def collapsed(self, shape):
        return self.choice([per_channel(shape), (1,) * len(shape), tuple(self.choice([1, n]) for n in shape)])

    def tensor(self, shape, dtype, **setters):
        place = self.style.place(self, shape)
        builder = fe.TensorBuilder().set_id(len(self.tensors)).set_vector_count_and_dimension(place.lanes, 1)
        self.tensors.append(
            configured(builder, {"dim": place.dim, "stride": place.stride, "data_type": dtype} | setters)
        )
        return self.tensors[-1]

    def input(self, shape, dtype=None, **setters):
        self.inputs.append(self.tensor(shape, dtype or self.dtype, **setters))
        return self.inputs[-1]

    def holding(self, values):
        """An input that has these values in every set of data."""
        self.fixed[self.input(values.shape, values.dtype)] = values
        return self.inputs[-1]

    def operand(self, shape):
        """An input, or sometimes a pointwise result of one, which a kernel can compute as it loads."""
        x = self.input(shape)
        if self.chance(0.85):
            return x
        return self.apply("ADD", self.tensor(shape, self.dtype, virtual=True), x, self.input(per_channel(shape)))

    def result(self, shape):
        """The output, or else an intermediate that is sometimes stored too."""
        if self.steps_left:
            return self.tensor(shape, self.working, virtual=self.chance(0.85))
        return self.tensor(shape, self.output_type)

    def add(self, op, y, rule):
        """`rule` gives y's interval, before it is rounded, from what is known."""
        self.operations.append(op)
        self.rules[y] = rule
        return y

    def blend(self, kind, port, shape, rule, alpha=1.0, **setters):
        """Add an operation that stores alpha * result + beta * output."""
        y = self.result(shape)
        beta = self.choice([1.0, -0.5]) if not y.is_virtual and self.chance(0.25) else 0.0
        self.inputs += [y] * bool(beta)

        def blended(known):
            if alpha == 1 and not beta:
                return rule(known)
            scaled = rule(known).to(self.working) * alpha
            return scaled + known[y].to(self.working) * beta if beta else scaled

        return self.add(operation(kind, alpha=alpha, beta=beta, **setters, **{port: y}), y, blended)

    def apply(self, mode, y, *operands):
        op = pointwise(mode, y, *operands, compute_type=self.working)
        return self.add(op, y, lambda known: applied(mode, *(known[desc].to(self.working) for desc in operands)))

    def follow(self, x):
        mode, y = (
            self.choice(["ADD", "ADD", "ADD", "MUL", "MAX", "RELU_FWD", "RELU_FWD", "GELU_FWD"]),
            self.result(x.shape),
        )
        if mode.endswith("_FWD"):
            return self.apply(mode, y, x)
        if mode == "ADD" and self.chance(0.5):
            return self.apply(mode, y, x, self.input(x.shape))
        shape = per_channel(x.shape) if self.chance(0.6) else self.collapsed(x.shape)
        return self.apply(mode, y, x, self.input(shape, self.working, by_value=max(shape) == 1))

    def reduce(self, x, y):
        mode = self.choice(["ADD", "ADD", "AVG", "MIN", "AMAX", "NORM2"])
        desc = configured(
            fe.ReductionDescBuilder(), {"reduction_op": fe.ReductionMode[mode], "compute_type": self.working}
        )
        op = operation("REDUCTION", reduction_desc=desc, x_desc=x, y_desc=y)
        return self.add(op, y, lambda known: REDUCTIONS[mode](known[x].to(self.working), y.shape))

    def data(self, seed, device):
        """For an even seed the floats are small whole numbers, whose sums of products are exact at any length."""
        options = {"generator": torch.Generator(device).manual_seed(seed), "device": device}

        def draw(shape, dtype):
            if not dtype.is_floating_point:
                return torch.randint(-128, 128, shape, **options).to(dtype)
            if seed % 2 == 0:
                return torch.randint(-3, 4, shape, **options).float().to(dtype)
            return torch.randn(shape, dtype=self.working, **options).to(dtype)

        values = {desc: draw(desc.shape, desc.data_type.dtype) for desc in self.inputs}
        values |= {desc: fixed.to(device) for desc, fixed in self.fixed.items()}
        return {desc: value.item() if desc.is_by_value else value for desc, value in values.items()}

    def with_a_nan(self, data):
        """In the main operation's first operand."""
        x = self.inputs[0]
        values = data[x].to(self.working, copy=True).flatten()
        values[self.randrange(len(values))] = math.nan
        return data | {x: values.view(x.shape).to(self.dtype)}

    def expected(self, data, choices, device):
        """The outputs' intervals, worked out on `device`."""
        with torch.device(device):
            known = Known(data, choices)
            for y, rule in self.rules.items():
                known[y] = rule(known).to(y.data_type.dtype)
        return {y: known[y] for y in self.rules if not y.is_virtual}
