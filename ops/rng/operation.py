"""The RNG operation and its stream.

Element i, counted in row-major order whatever the strides, takes the first two words of Philox4x32-10 with the seed
as its key and (i, offset) as its counter.
"""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from ...layouts import DataType
from ...layouts.errors import BadParamError
from ..ir.anchor import Anchor
from ..ir.operation import OperationType, Reader
from ..ir.pointwise import Pointwise
from ..ir.tensor import Tensor

UNIT = 2.0**-24  # a word's top 24 bits, which a float32 holds exactly, give a number in [0, 1)
WORD = 0xFFFFFFFF


class RngDistribution(enum.Enum):
    """cuDNN's distributions of random numbers, with its numbers."""

    BERNOULLI = 0
    UNIFORM = 1
    NORMAL = 2


@dataclass(frozen=True)
class RngDesc:
    """A distribution and its parameters. A distribution ignores the parameters of the others."""

    distribution: RngDistribution
    normal_dist_mean: float = 0.0
    normal_dist_std_dev: float = 1.0
    uniform_dist_max: float = 1.0
    uniform_dist_min: float = 0.0
    bernoulli_dist_probability: float = 0.5
    """The probability of a 1."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, float) and not math.isfinite(value):
                raise BadParamError(f"the RNG's {name} is {value}, expected a finite number")
        if self.distribution is RngDistribution.BERNOULLI and not 0 <= self.bernoulli_dist_probability <= 1:
            raise BadParamError(f"the RNG's probability is {self.bernoulli_dist_probability}, expected 0 to 1")
        if self.distribution is RngDistribution.NORMAL and self.normal_dist_std_dev < 0:
            raise BadParamError(f"the RNG's standard deviation is {self.normal_dist_std_dev}, expected at least 0")
        if self.distribution is RngDistribution.UNIFORM and self.uniform_dist_min > self.uniform_dist_max:
            raise BadParamError(
                f"the RNG's minimum is {self.uniform_dist_min}, expected at most its maximum {self.uniform_dist_max}; "
                "as in cuDNN, set_uniform_dist_params takes the maximum first"
            )

    @property
    def scale_and_shift(self) -> tuple[float, float]:
        """The factor and the addend that take the standard form of the distribution to this one."""
        if self.distribution is RngDistribution.NORMAL:
            return self.normal_dist_std_dev, self.normal_dist_mean
        if self.distribution is RngDistribution.UNIFORM:
            return self.uniform_dist_max - self.uniform_dist_min, self.uniform_dist_min
        return 1.0, 0.0

    def describe(self) -> str:
        name = self.distribution.name.lower()
        return ", ".join([self.distribution.name, *(f"{k} {v}" for k, v in vars(self).items() if k.startswith(name))])


@dataclass(frozen=True)
class Rng(Anchor):
    """Fill y with random numbers."""

    type = OperationType.RNG
    written = ("y",)

    desc: RngDesc
    y: Tensor
    seed: int = 0
    seed_desc: Tensor | None = None
    """A tensor that holds the seed. It takes precedence over `seed`."""
    offset_desc: Tensor | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for tensor in self.inputs:
            if tensor.packed_element_count != 1 or tensor.data_type not in (DataType.INT32, DataType.INT64):
                raise self.refuse(f"({tensor.describe()}) gives a seed or offset, expected one INT64 or INT32")

    @property
    def tag(self) -> str:
        return "Rng"

    @property
    def label(self) -> str:
        return self.desc.distribution.name.lower()

    @property
    def operand_type(self) -> DataType:
        return DataType.FLOAT

    @cached_property
    def blend(self) -> Pointwise:
        return Pointwise.blend(DataType.FLOAT, self.y)

    def free_axes(self, port: str) -> Sequence[int]:
        return range(len(self.y.shape)) if port == "y" else ()

    def evaluate(self, read: Reader) -> tuple[torch.Tensor, ...]:
        seed = int(read(self.seed_desc)) if self.seed_desc else self.seed
        offset = int(read(self.offset_desc)) if self.offset_desc else 0
        index = torch.arange(self.y.packed_element_count, device="cpu").view(self.y.shape)
        first, second = philox_uniforms(seed, index, offset)
        if self.desc.distribution is RngDistribution.BERNOULLI:
            return ((first < self.desc.bernoulli_dist_probability).float(),)
        if self.desc.distribution is RngDistribution.NORMAL:
            first = (-2 * (first + UNIT).log()).sqrt() * (second * math.tau).cos()
        scale, shift = self.desc.scale_and_shift
        return (first * scale + shift,)


def philox_uniforms(seed: int, index: torch.Tensor, offset: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Two numbers in [0, 1) for each index."""
    a, b = philox(seed, index, offset)
    return (a >> 8).float() * UNIT, (b >> 8).float() * UNIT


def philox(seed: int, index: torch.Tensor, offset: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The first two words of Philox4x32-10 for each index.

    Words are held in int64, whose products wrap to the same low 64 bits as unsigned ones.
    """
    a, b = index & WORD, index >> 32
    c, d = (torch.full_like(index, offset >> shift & WORD) for shift in (0, 32))
    keys = seed & WORD, seed >> 32 & WORD
    for _ in range(10):
        from_a, from_c = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (
            (from_c >> 32 ^ b ^ keys[0]) & WORD,
            from_c & WORD,
            (from_a >> 32 ^ d ^ keys[1]) & WORD,
            from_a & WORD,
        )
        keys = keys[0] + 0x9E3779B9 & WORD, keys[1] + 0xBB67AE85 & WORD
    return a, b
