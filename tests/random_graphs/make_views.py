"""Random concatenations, slices, padding, expansion, pixel shuffles and look-ups."""

import itertools
import math

import torch
import torch.nn.functional as F
from intervals import Interval
from make_pointwise import COMMON, pointwise
from make_products import Geometry, convolution, is_image
from sketch import require

import tridnn.frontend as fe


def concatenation(sketch):
    """Of tensors of the graph, which may be concatenations or repeat, of new results and of new inputs."""
    first = sketch.pick()
    axis = _some_axis(sketch, first)
    parts = [first, *(_neighbour(sketch, first, axis) for _ in range(sketch.randint(0, 3)))]
    _join(sketch, sketch.sample(parts, len(parts)), axis)


def prefixes(sketch):
    """As in DenseNet: each concatenation is the one before it, or its parts, and a result computed from that."""
    first = sketch.pick()
    axis, parts, joined = _some_axis(sketch, first), [first], first
    for _ in range(sketch.randint(2, 3)):
        source = _stretch(sketch, joined, axis, _some_run(sketch, joined.shape[axis]))
        parts.append(_computed_from(sketch, source))
        joined = _join(sketch, [joined, parts[-1]] if sketch.chance(0.4) else parts, axis)


def chunks(sketch):
    """A tensor cut into pieces that are joined again, at times out of order, changed or with others."""
    x = sketch.pick()
    axis = _some_axis(sketch, x)
    extent = x.shape[axis]
    require(extent > 1)
    cuts = {extent // 2} if sketch.chance(0.5) else {sketch.randrange(1, extent) for _ in range(2)}
    parts = [_stretch(sketch, x, axis, range(*ends)) for ends in itertools.pairwise([0, *sorted(cuts), extent])]
    if sketch.chance(0.25):
        sketch.shuffle(parts)
    if sketch.chance(0.6):
        parts.insert(sketch.choice([0, 1, len(parts), len(parts)]), _computed_from(sketch, sketch.choice(parts)))
    _join(sketch, parts, axis)


def slicing(sketch):
    x = sketch.pick()
    ranges = [_some_run(sketch, extent) if sketch.chance(0.4) else range(extent) for extent in x.shape]
    steps = (sketch.choice([1] * 9 + [2, 2, 3, 4, -1, -2]) for _ in ranges)
    ranges = [picked[::step] for picked, step in zip(ranges, steps, strict=True)]
    _slice(sketch, x, ranges)


def padding(sketch):
    x = sketch.pick()
    _pad(sketch, x, *draw_padding(sketch, x.shape, x.dtype))


def draw_padding(sketch, shape, dtype):
    """The widths before and after, the mode and the value."""
    mode = sketch.choice(list(fe.PadMode))
    before, after = (
        [sketch.randint(-min(2, extent - 1), _widest(mode, extent)) if sketch.chance(0.5) else 0 for extent in shape]
        for _ in range(2)
    )
    value = sketch.choice([0, 1] if dtype == torch.bool else [0, 3, -2]) if mode is fe.PadMode.CONSTANT else 0
    require(min(map(sum, zip(shape, before, after, strict=True))) > 0)
    return before, after, mode, value


def padded(values, before, after, mode, value):
    """torch pads one axis at a time. What a negative width removes is still there to be mirrored or wrapped."""
    for axis, (pre, post) in enumerate(zip(before, after, strict=True)):
        lines = values.movedim(axis, -1)
        flat, size = lines.reshape(1, -1, lines.shape[-1]), lines.shape[-1] + pre + post
        wider = F.pad(flat, (max(pre, 0), max(post, 0)), mode.name.lower(), value or None)
        values = wider.narrow(-1, max(-pre, 0), size).reshape(*lines.shape[:-1], size).movedim(-1, axis)
    return values.contiguous()


def padded_convolution(sketch):
    """Zeros around the spatial axes, which a convolution can supply itself."""
    x = sketch.pick(is_image)
    before, after = ([0, 0, *Geometry.draw(sketch, x.rank - 2).pre] for _ in range(2))
    result = _pad(sketch, x, before, after, fe.PadMode.CONSTANT, 0)
    values, sketch.values = sketch.values, [result]
    convolution(sketch)
    sketch.values = values + sketch.values[1:]


def expansion(sketch):
    x = sketch.pick(lambda value: 1 in value.shape)
    shape = [sketch.choice([1, 2, 3, 4, 8]) if extent == 1 else extent for extent in x.shape]
    y = _moved(sketch, x, lambda end: end.expand(shape).contiguous())
    sketch.add("EXPAND", x_desc=x, y_desc=y)


def pixel_shuffle(sketch):
    factor = sketch.choice([2, 2, 3])
    if sketch.chance(0.5):
        x = sketch.pick(lambda value: value.rank > 2 and value.shape[-3] % factor**2 == 0)
        y = _moved(sketch, x, lambda end: F.pixel_shuffle(end, factor))
    else:
        x = sketch.pick(lambda value: value.rank > 2 and math.gcd(*value.shape[-2:]) % factor == 0)
        y = _moved(sketch, x, lambda end: F.pixel_unshuffle(end, factor))
    sketch.add("PIXEL_SHUFFLE", x_desc=x, y_desc=y)


def look_up(sketch):
    x = sketch.pick()
    axis = sketch.randrange(x.rank)
    shape = [sketch.randint(1, 5) for _ in range(sketch.choice([1, 1, 2]))]
    require(x.rank + len(shape) <= 6)
    positions = torch.randint(min(x.shape[axis], 128), shape, generator=sketch.generator)
    idx = sketch.holding(positions.to(sketch.choice([torch.int64, torch.int32, torch.int8, torch.uint8])))
    y = _moved(sketch, x, lambda end: end[(*[slice(None)] * axis, positions)].contiguous())
    sketch.add("GATHER", x_desc=x, idx_desc=idx, y_desc=y, axis=axis)


def _some_axis(sketch, x):
    return 1 if x.rank > 1 and sketch.chance(0.6) else sketch.randrange(x.rank)


def _some_run(sketch, extent):
    """Consecutive positions, which often start and end with a vector."""
    unit = sketch.choice([size for size in (1, 4, 8, 32) if extent % size == 0])
    return range(*(unit * end for end in sorted(sketch.sample(range(extent // unit + 1), 2))))


def _widest(mode, extent):
    return min(4, {fe.PadMode.REFLECT: extent - 1, fe.PadMode.CIRCULAR: extent}.get(mode, 4))


def _moved(sketch, x, function):
    expected = x.expected.map(function)
    return sketch.result(expected, x.dtype if sketch.chance(0.9) else None)


def _computed_from(sketch, x):
    result = pointwise(sketch, sketch.choice(COMMON), x, x.dtype)
    require(result.shape == x.shape)
    return result


def _neighbour(sketch, first, axis):
    """A tensor that can lie beside `first` along an axis."""

    def fits(value):
        return value.rank == first.rank and all(value.shape[a] == n for a, n in enumerate(first.shape) if a != axis)

    if sketch.chance(0.3):
        extent = sketch.channels() if axis == 1 else sketch.randint(1, 4)
        found = sketch.input((*first.shape[:axis], extent, *first.shape[axis + 1 :]), first.dtype)
    else:
        found = sketch.pick(fits)
    return _computed_from(sketch, found) if sketch.chance(0.5) else found


def _join(sketch, parts, axis):
    low, high = (torch.cat([getattr(part.expected, end) for part in parts], axis) for end in ("low", "high"))
    y = sketch.result(Interval(low, high), parts[0].dtype if sketch.chance(0.9) else None)
    sketch.add("CONCAT", input_descs=list(parts), y_desc=y, axis=axis)
    return y


def _stretch(sketch, x, axis, picked):
    return _slice(sketch, x, [picked if other == axis else range(extent) for other, extent in enumerate(x.shape)])


def _slice(sketch, x, ranges):
    def function(end):
        for axis, picked in enumerate(ranges):
            end = end.index_select(axis, torch.tensor(picked))
        return end

    y = _moved(sketch, x, function)
    stops = [picked[-1] + (1 if picked.step > 0 else -1) for picked in ranges]
    sketch.add("SLICE", x_desc=x, y_desc=y, slice=([r.start for r in ranges], stops, [r.step for r in ranges]))
    return y


def _pad(sketch, x, before, after, mode, value):
    y = _moved(sketch, x, lambda end: padded(end, before, after, mode, value))
    sketch.add("PAD", x_desc=x, y_desc=y, padding=(before, after), pad_mode=mode, pad_value=value)
    return y
