"""Random layouts."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    """A descriptor's dim and stride, which count vectors of `lanes` along axis 1."""

    dim: tuple[int, ...]
    stride: tuple[int, ...]
    lanes: int = 1

    @classmethod
    def of(cls, shape, order, gap=0, lanes=1):
        """`order` lists the axes from the outermost. `gap` is added to each stride but the innermost."""
        dim = tuple(extent // lanes if axis == 1 else extent for axis, extent in enumerate(shape))
        stride, step = [0] * len(dim), 1
        for axis in reversed(order):
            stride[axis] = step
            step = step * dim[axis] + gap
        return cls(dim, tuple(stride), lanes)

    @property
    def span(self):
        return 1 + sum((extent - 1) * step for extent, step in zip(self.dim, self.stride, strict=True))


@dataclass(frozen=True)
class Style:
    """The layout that most tensors of a graph share, and how often one strays from it."""

    channels_last: bool
    lanes: int
    straying: float

    @classmethod
    def draw(cls, rng):
        return cls(rng.chance(0.6), rng.choice([1, 1, 1, 1, 1, 4, 32]), rng.choice([0.0, 0.2, 0.2, 0.8]))

    def place(self, rng, shape):
        rank, strays = len(shape), rng.chance(self.straying)
        lanes = rng.choice([1, 1, 1, 4, 32]) if strays else self.lanes
        if lanes > 1 and rank > 2 and shape[1] % lanes == 0:
            return Placement.of(shape, range(rank), rng.choice([0, 1]) if strays else 0, lanes)
        if strays:
            return Placement.of(shape, rng.sample(range(rank), rank), rng.choice([0, 0, 3, 16]))
        return Placement.of(shape, [0, *range(2, rank), 1] if self.channels_last and rank > 2 else range(rank))
