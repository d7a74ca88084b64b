"""A random graph while it grows: its tensors with their expected values, and the operations between them."""

import math
import random
from dataclasses import dataclass

import torch
from intervals import Interval
from placements import Placement, Style

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
TYPES = (*FLOATS, *FP8, torch.int8, torch.int32, torch.bool)
FACTORS = (0.5, 2.0, -1.0, 0.75, -1.5, 0.125)  # every float type holds them, so it is moot how they travel

MOST_ELEMENTS = 12_000
LARGEST = 2**23  # so integers never wrap, and float32 holds them
SHARP_WIDTH, SHARP_SHARE = 0.02, 0.9


class Unsuitable(Exception):
    """The operation that was drawn does not suit the tensors at hand."""


def require(condition):
    if not condition:
        raise Unsuitable


@dataclass(eq=False)
class Value:
    expected: Interval
    dtype: torch.dtype
    placement: Placement
    contents: torch.Tensor | None = None
    """What is bound: an input's elements, or those that beta scales."""
    role: str = "stored"
    """Or "virtual", which holds only if something reads it, or "by_value", or "constant"."""

    @property
    def shape(self):
        return self.expected.shape

    @property
    def rank(self):
        return len(self.shape)

    def to(self, dtype):
        return self.expected.to(dtype)


@dataclass
class Step:
    kind: str
    setters: dict
    """Arguments by the setter's name, less its "set_". A tuple is several arguments, and None skips the setter."""
    results: list[Value]

    @property
    def operands(self):
        given = (item for v in self.setters.values() for item in (v if type(v) in (tuple, list) else [v]))
        return [item for item in given if isinstance(item, Value) and item not in self.results]


class Sketch(random.Random):
    """Also the source of every random choice."""

    def __init__(self, seed):
        super().__init__(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.style = Style.draw(self)
        self.usual_type = self.choice([*FLOATS, torch.float16, torch.int8, torch.int8, self.choice(FP8)])
        self.steps: list[Step] = []
        self._pending: list[Value] = []
        self.input(self.some_shape(), self.usual_type)
        self.values: list[Value] = self._pending[:]

    def attempt(self, maker):
        """Let `maker` add operations, and take them back if it gives up."""
        steps, values, self._pending = self.steps[:], self.values[:], []
        try:
            maker(self)
        except Unsuitable:
            self.steps, self.values = steps, values
        return len(self.steps) > len(steps)

    def add(self, kind, **setters):
        """Record an operation. It writes the results made since the last one."""
        results = [value for value in self._pending if value.role == "result"]
        require(results)
        for value in results:
            value.role = "virtual" if value.contents is None and self.chance(0.75) else "stored"
        self.steps.append(Step(kind, setters, results))
        self.values += [
            value for value in self._pending if value.role in ("virtual", "stored") and value.dtype in TYPES
        ]
        self._pending = []

    def chance(self, probability):
        return self.random() < probability

    def factor(self, otherwise=1.0):
        return self.choice(FACTORS) if self.chance(0.25) else otherwise

    def channels(self):
        if self.style.lanes > 1 and self.chance(0.8):
            return self.style.lanes * self.randint(1, 2 if self.style.lanes == 32 else 6)
        return self.choice([1, 2, 3, 4, 6, 8, 12, 16, 16, 24, 32, 33, 48, 64, 80])

    def some_shape(self):
        spatial = self.choice([1, 1, 2, 2, 2, 3])
        shape = [
            self.randint(1, 3),
            self.channels(),
            *(self.randint(1, (70, 12, 5)[spatial - 1]) for _ in range(spatial)),
        ]
        return tuple(shape) if math.prod(shape) <= MOST_ELEMENTS // 2 else self.some_shape()

    def collapsed(self, shape):
        """The shape with some axes set to 1."""
        if len(shape) > 1 and self.chance(0.3):
            return per_channel(shape)
        return tuple(1 if self.chance(0.5) else extent for extent in shape)

    def some_type(self):
        return self.choice([self.usual_type, self.usual_type, torch.float32, torch.float32, self.choice(TYPES)])

    def real_type(self):
        return torch.float64 if self.chance(0.8 if self.usual_type == torch.float64 else 0.05) else torch.float32

    def pick(self, suits=lambda _: True):
        """A tensor of the graph. Results that nothing reads yet are the likeliest."""
        read = {value for step in self.steps for value in step.operands}
        written = {value for step in self.steps for value in step.results}
        candidates = list(filter(suits, self.values))
        require(candidates)
        weights = [1 if value not in written else 3 if value in read else 12 for value in candidates]
        return self.choices(candidates, weights)[0]

    def operand(self, shape, dtype=None, suits=lambda _: True, **drawing):
        """A tensor of this shape: mostly one of the graph's if there is one, or else a new input."""

        def matches(value):
            return value.shape == tuple(shape) and dtype in (None, value.dtype) and suits(value)

        if any(map(matches, self.values)) and self.chance(0.7):
            return self.pick(matches)
        return self.input(shape, dtype or self.some_type(), **drawing)

    def positive(self, shape):
        return self.operand(shape, suits=lambda value: value.expected.low.min() > 0, positive=True)

    def input(self, shape, dtype, **drawing):
        return self.holding(self.numbers(shape, dtype, **drawing))

    def holding(self, contents):
        require(contents.numel() <= 5 * MOST_ELEMENTS)
        value = Value(Interval.exactly(contents), contents.dtype, self.style.place(self, contents.shape), contents)
        self._pending.append(value)
        return value

    def scalar(self, number, rank, dtype=None):
        """In memory, bound by value, or constant."""
        value = self.holding(torch.full((1,) * rank, number, dtype=dtype or self.choice(FLOATS)))
        value.role = self.choice(["stored", "by_value", "constant"])
        return value

    def numbers(self, shape, dtype, scale=1.0, positive=False):
        """Floats are sometimes small whole numbers, which give ties and exact sums."""
        normal = torch.randn(tuple(shape), dtype=torch.float64, generator=self.generator)
        if dtype == torch.bool:
            return (normal > 0) | positive
        if not dtype.is_floating_point:
            normal, scale = (normal * self.choice([2, 2, 60])).round(), 1
        elif self.chance(0.2):
            normal, scale = (normal * 2).round(), 1
        values = normal.abs() + (0.25 if dtype.is_floating_point else 1) if positive else normal * scale
        return Interval.exactly(values).to(dtype).low.to(dtype)

    def type_for(self, expected):
        """A type that keeps something of these values. Integers and FP8 may saturate."""
        dtype, largest = self.some_type(), expected.magnitude.max()
        least, most = {torch.int8: (2, 1000), torch.int32: (2, LARGEST), torch.float16: (0, 60_000)}.get(
            dtype, (0.05, 2000) if dtype in FP8 else (0, LARGEST)
        )
        return dtype if least <= largest <= most and dtype != torch.bool else torch.float32

    def result(self, expected, dtype=None, placement=None, contents=None):
        """An output of the next operation. It is refused if comparing it would show little."""
        require(expected.low.numel() <= MOST_ELEMENTS and expected.magnitude.max() <= LARGEST)
        dtype = dtype or self.type_for(expected)
        expected = expected.to(dtype)
        require(is_telling(expected))
        value = Value(expected, dtype, placement or self.style.place(self, expected.shape), contents, "result")
        self._pending.append(value)
        return value

    def maybe(self, expected):
        """An optional output."""
        return self.result(expected) if self.chance(0.6) else None

    def maybe_all(self, *expected):
        """Optional outputs that share a setter."""
        return tuple(map(self.result, expected)) if self.chance(0.6) else None

    def blended(self, expected):
        """The output alpha * result + beta * output, and the setters of the two factors."""
        alpha, beta = self.factor(), self.factor(otherwise=0.0)
        if self.usual_type == torch.int8 and expected.magnitude.max() > 1000 and self.chance(0.5):
            alpha = 2.0 ** -math.floor(math.log2(expected.magnitude.max() / 128))
        dtype = self.type_for(expected * alpha)
        working = torch.float64 if dtype in (torch.float64, torch.int32) else expected.working
        expected, earlier = expected.to(working) * alpha, self.numbers(expected.shape, dtype) if beta else None
        if beta:
            expected += Interval.exactly(earlier).to(working) * beta
        return self.result(expected, dtype, contents=earlier), {"alpha": alpha, "beta": beta}


def per_channel(shape):
    return tuple(extent if axis == 1 else 1 for axis, extent in enumerate(shape))


def is_telling(expected):
    """Whether the values are finite and not all alike, and nearly all the ranges are narrow beside them."""
    sharp = expected.width <= SHARP_WIDTH * expected.middle.square().mean().sqrt()
    varied = expected.low.numel() < 4 or expected.low.max() > expected.high.min()
    return expected.magnitude.isfinite().all() and varied and sharp.double().mean() >= SHARP_SHARE
