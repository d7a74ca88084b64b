"""Cover the output pixels with boxes, and share the uneven tiles among the programs.

A box's pixels are laid out with the rows outermost. One row of it, over all its images and columns, is a slab. A tap
that is one row lower then reads the same shared memory, one slab further on. So a box that is loaded with a halo of
extra rows serves a whole column of taps, or with a stride all those that read the same rows of x.
"""

import functools
import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...engine.protocol import Declined
from ...hopper.tma import MAX_BOX_REACH, SWIZZLE_ROWS
from ...ir.buckets import typical_batches
from ...ir.size import Size, cdiv, largest_batch_of, size_at
from ...program.schedule import Schedule
from ..problem import ConvAxis
from .constants import Load

MOST_HALO_TAPS = 33  # a column of them is unrolled
_TILE_OVERHEAD = 0.5  # what starting and finishing a tile costs, in taps
_LOAD_SHARE = 0.4  # of a tap's cost, that of loading its pixels


def boxed_axis(axis: ConvAxis, box: int) -> ConvAxis:
    """The axis with its outputs cut into boxes of this size."""
    return axis._replace(box=box, tiles=axis.input_dilation * cdiv(axis.outputs, box * axis.input_dilation))


def axis_at(axis: ConvAxis, batch: int) -> ConvAxis:
    """The axis for one batch size of its bucket."""
    if isinstance(axis.outputs, Size):
        return boxed_axis(ConvAxis.identity(size_at(axis.outputs, batch)), axis.box)
    return axis


def origins(axis: ConvAxis) -> list[int]:
    """The first output of each box along an axis."""
    apart = axis.input_dilation
    return [tile // apart * apart * axis.box + tile % apart for tile in range(axis.tiles)]


def live_taps(axis: ConvAxis) -> list[range]:
    """For each box along an axis, the taps that the kernel visits."""
    if axis.taps == axis.input_dilation == 1 or not axis.skips_padding:
        return [range(axis.taps)] * int(axis.tiles)
    found = []
    for origin in origins(axis):
        last = min(origin + (axis.box - 1) * axis.input_dilation, axis.outputs - 1)
        first = cdiv(max(axis.padding - last * axis.stride, 0), axis.dilation)
        first += (axis.padding - origin - first) % axis.input_dilation
        reach = (axis.size - 1) * axis.input_dilation + 1 + axis.padding - origin * axis.stride
        found.append(range(first, min(cdiv(max(reach, 0), axis.dilation), axis.taps), axis.input_dilation))
    return found


def mean_taps(axis: ConvAxis) -> float:
    """The taps that a box visits along an axis. Among many boxes, the few that skip some are not counted."""
    return sum(map(len, live_taps(axis))) / int(axis.tiles) if axis.tiles <= 64 else axis.taps / axis.input_dilation


def column_loads(rows: ConvAxis, height: int, slab: int = 1) -> tuple[Load, ...]:
    """The loads for a column of taps, for a box of `height` rows with `slab` pixels in each.

    Taps that read the same rows of x share a load.
    """
    alike: dict[int, list[int]] = {}
    for tap in range(rows.taps):
        alike.setdefault(tap * rows.dilation % rows.stride, []).append(tap)
    found = []
    for taps in alike.values():
        below = [(tap - taps[0]) * rows.dilation // rows.stride for tap in taps]
        tall = height + below[-1]
        found.append(Load(taps[0] * rows.dilation, tall, tall * slab, tuple(taps), tuple(i * slab for i in below)))
    return tuple(found)


def halo_rows(rows: ConvAxis) -> int:
    """The rows that a halo adds to a box."""
    return column_loads(rows, 0)[0].rows


def loads_of(axes: Sequence[ConvAxis], halo: int) -> tuple[Load, ...]:
    """The loads for a column of taps. Without a halo a column is one tap."""
    n, d, h, w = axes
    return column_loads(h if halo else h._replace(taps=1), h.box, n.box * d.box * w.box)


def in_pairs(loads: Sequence[Load], columns: ConvAxis) -> tuple[Load, ...]:
    """The loads for a whole window, from those for one column. Each serves the taps on both sides of a pair."""
    alike: dict[int, list[tuple[int, int]]] = {}
    for tap in range(columns.taps):
        pair, side = divmod(tap + columns.padding % 2, 2)
        alike.setdefault(pair, []).append((tap, side))
    return tuple(
        load._replace(
            taps=tuple(row * columns.taps + tap for row in load.taps for tap, _ in reads),
            shifts=tuple(shift for shift in load.shifts for _ in reads),
            column=pair,
            sides=tuple(side for _ in load.taps for _, side in reads),
        )
        for pair, reads in alike.items()
        for load in loads
    )


def axis_of_pairs(columns: ConvAxis) -> ConvAxis:
    """The columns as they are walked once `in_pairs` serves their taps."""
    return columns._replace(size=columns.size // 2, taps=1, stride=1, padding=cdiv(columns.padding, 2))


def input_box(axes: Sequence[ConvAxis], load: Load) -> list[int]:
    """How many pixels a copy of x moves along each axis."""
    n, d, _, w = axes
    return [n.box, d.box, load.rows, w.box]


def loads_in_use(loads: Sequence[Load], steps: int) -> int:
    """The most stages of x that this many steps in a row take from."""
    is_first = [tap == load.taps[0] for load in loads for tap in load.taps]
    starts = range(len(is_first))
    return 1 + max(sum(is_first[(start + i) % len(is_first)] for i in range(1, steps)) for start in starts)


class BoxLimits(NamedTuple):
    """What a box must keep to."""

    pixels: int
    """The most that it may hold."""
    is_full: bool
    """Whether it must hold just that many."""
    width: int = 1
    """The fewest columns that it should have. Thin boxes skip more padding, and wide ones read longer runs."""
    height: int = 0
    """The most rows, or 0 for any number. A tall halo would win even where it hangs over the image."""
    one_image: bool = False


@functools.lru_cache(maxsize=256)
def choose_box(conv_axes: tuple[ConvAxis, ...], limits: BoxLimits, halo: bool) -> tuple[ConvAxis, ...]:
    """The axes with the box that leaves the least work."""
    rows = conv_axes[2]
    if halo and (rows.input_dilation > 1 or not 1 < rows.taps <= MOST_HALO_TAPS or not halo_rows(rows)):
        raise Declined(f"a halo needs up to {MOST_HALO_TAPS} rows of taps, some of which read the same rows of x")

    @functools.cache
    def along(position: int, size: int) -> tuple[float, float]:
        """The boxes of this size along one axis, and the taps that they visit in all."""
        axis = boxed_axis(conv_axes[position], size)
        if isinstance(axis.tiles, Size) or (position == 3 and _is_narrow_bucket(axis.outputs)):
            return _tiles_per_sample(axis), _tiles_per_sample(axis)
        if halo and position == 2:
            loads = sum(load.rows for load in column_loads(axis, size)) / size
            return axis.tiles, axis.tiles * ((1 - _LOAD_SHARE) * axis.taps + _LOAD_SHARE * loads)
        counted = axis.taps > 1 and axis.tiles <= 64
        return axis.tiles, sum(map(len, live_taps(axis))) if counted else axis.tiles * axis.taps / axis.input_dilation

    def rank(box: tuple[int, ...]) -> tuple[float, ...]:
        """The widest first, up to the limits' width. Then the cheapest, and then the longest along the inner axes."""
        counts = [along(position, size) for position, size in enumerate(box)]
        tiles, taps = math.prod(tiles for tiles, _ in counts), math.prod(taps for _, taps in counts)
        useful_width = min(box[-1], limits.width, int(conv_axes[-1].outputs))
        return -useful_width, taps + _TILE_OVERHEAD * tiles, *(-size for size in reversed(box))

    boxes = _boxes(conv_axes, limits.pixels, limits.is_full)
    if limits.height:
        boxes = (box for box in boxes if box[2] <= limits.height)
    if limits.one_image:
        boxes = ((1, *box[1:]) for box in boxes)
    best = min(_with_room_for_a_halo(boxes, limits.pixels, rows) if halo else boxes, key=rank, default=None)
    if best is None:
        raise Declined("its halo would be larger than the box")
    return tuple(map(boxed_axis, conv_axes, best))


def _is_narrow_bucket(rows: int) -> bool:
    """Whether one box may hold all of a product's rows. In a wide one, TMA would often spend long on its zeros."""
    return isinstance(rows, Size) and len(typical_batches(rows.largest_batch)) == 1


def _tiles_per_sample(axis: ConvAxis) -> float:
    """The mean over the bucket's typical batches, since a box of many images is half empty at the smaller ones."""
    batches = typical_batches(largest_batch_of(axis.outputs))
    return statistics.fmean(size_at(axis.tiles, batch) / batch for batch in batches)


def _boxes(conv_axes: Sequence[ConvAxis], room: int, exact: bool) -> Iterator[tuple[int, ...]]:
    """The boxes worth ranking that hold at most `room` pixels, or exactly that many."""
    *outer, axis = conv_axes
    longest = min(room, (MAX_BOX_REACH - 1) // (axis.stride * axis.input_dilation) + 1)
    outputs = cdiv(int(axis.outputs), axis.input_dilation)
    if not outer:  # the batch takes what is left
        yield (room if exact else min(room, outputs),)
        return
    sizes = {size for size in (2**power for power in range(9)) if size <= longest and size < 2 * outputs}
    if not exact:  # of the other sizes that make equally many boxes, only the smallest can win
        sizes = {min(size, outputs) for size in sizes}
        sizes |= {cdiv(outputs, cdiv(outputs, size)) for size in range(1, longest + 1)}
    for size in sizes:
        yield from ((*box, size) for box in _boxes(outer, room // size, exact))


def _with_room_for_a_halo(boxes: Iterator[tuple[int, ...]], block_m: int, rows: ConvAxis) -> Iterator[tuple[int, ...]]:
    """The boxes with their images changed so that each slab is whole swizzles, if the halo then fits."""
    halo = halo_rows(rows)
    for images, d, h, w in boxes:
        multiple = SWIZZLE_ROWS // math.gcd(SWIZZLE_ROWS, d * w)
        n = min(images + -images % multiple, block_m // (d * h * w * multiple) * multiple)
        if n and halo * n * d * w <= block_m and (h + halo - 1) * rows.stride < MAX_BOX_REACH:
            yield n, d, h, w


def schedule_of(axes: Sequence[ConvAxis], filter_tiles: int, programs: int) -> Schedule:
    """The schedule of all the tiles, whose costs are their taps, in the order in which the kernel numbers them."""
    is_product = axes[-1].taps == axes[-1].input_dilation == 1 and all(
        axis.tiles == axis.taps == 1 for axis in axes[:-1]
    )
    outermost = len(axes) - 1 if is_product or isinstance(axes[-1].outputs, Size) else 0
    counts = (list(map(len, live_taps(axis))) for position, axis in enumerate(axes) if position != outermost)
    taps = tuple(math.prod(taps) for taps in itertools.product(*counts) for _ in range(filter_tiles))
    return Schedule(taps, axes[outermost].tiles, programs, _TILE_OVERHEAD)
