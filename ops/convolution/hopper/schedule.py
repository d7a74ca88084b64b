"""Cover the output pixels with boxes, and share the uneven tiles among the programs."""

import functools
import heapq
import itertools
import math
from collections.abc import Iterator, Sequence

import triton

from ..descriptor import Window
from .geometry import Axis

MAX_BOX_REACH = 256  # TMA's limit along one axis, counted in the tensor and so including the stride
_TILE_OVERHEAD = 0.5  # what starting and finishing a tile costs, in taps


def boxed_axis(window: Window, box: int) -> Axis:
    tiles = triton.cdiv(window.outputs, box)
    return Axis(
        window.size, window.outputs, window.taps, window.stride, window.dilation, window.pre_padding, box, tiles
    )


def live_taps(axis: Axis) -> list[int]:
    """For each box along an axis, how many taps the kernel visits."""
    counts = []
    for origin in range(0, axis.outputs, axis.box):
        last = min(origin + axis.box, axis.outputs) - 1
        first = min(-(-max(axis.padding - last * axis.stride, 0) // axis.dilation), axis.taps - 1)
        end = -(-max(axis.size + axis.padding - origin * axis.stride, 0) // axis.dilation)
        counts.append(max(min(end, axis.taps) - first, 1))
    return counts


@functools.lru_cache(maxsize=256)
def choose_box(windows: tuple[Window, ...], block_m: int, exact: bool, width: int) -> tuple[Axis, ...]:
    """The box of at most `block_m` pixels that leaves the least work. An `exact` box has just that many.

    Thin boxes skip more padding and wide ones read longer runs, so `width` asks for at least that many columns, as far
    as that adds no tiles.
    """

    @functools.cache
    def along(window: Window, size: int) -> tuple[int, int]:
        axis = boxed_axis(window, size)
        return axis.tiles, axis.tiles * axis.taps if axis.taps == 1 or axis.tiles > 64 else sum(live_taps(axis))

    def rank(box: tuple[int, ...]) -> tuple[float, ...]:
        tiles, taps = map(math.prod, zip(*map(along, windows, box), strict=True))
        work = taps + _TILE_OVERHEAD * tiles
        return (*((tiles, -min(box[-1], width)) if width > 1 else ()), work, *(-size for size in reversed(box)))

    return tuple(map(boxed_axis, windows, min(_boxes(windows, block_m, exact), key=rank)))


def _boxes(windows: Sequence[Window], room: int, exact: bool) -> Iterator[tuple[int, ...]]:
    *outer, window = windows
    longest = min(room, (MAX_BOX_REACH - 1) // window.stride + 1)
    if not outer:  # the batch takes what is left
        yield (room if exact else min(room, window.outputs),)
        return
    if exact:
        sizes = {size for size in (2**power for power in range(9)) if size <= longest and size < 2 * window.outputs}
    else:  # of the sizes that make equally many boxes, only the smallest can win
        sizes = {-(-window.outputs // -(-window.outputs // size)) for size in range(1, longest + 1)}
    for size in sizes:
        yield from ((*box, size) for box in _boxes(outer, room // size, exact))


def tile_taps(axes: Sequence[Axis], filter_tiles: int) -> list[int]:
    """The taps of every tile, in the order in which the kernel numbers them."""
    return [math.prod(taps) for taps in itertools.product(*map(live_taps, axes)) for _ in range(filter_tiles)]


def balance(taps: Sequence[int], programs: int) -> list[list[int]]:
    """Each program's tiles: the longest first, each to the program with the least work so far."""
    rows: list[list[int]] = [[] for _ in range(min(programs, len(taps)))]
    loads = [(0.0, program) for program in range(len(rows))]
    for tile in sorted(range(len(taps)), key=lambda tile: -taps[tile]):
        load, program = loads[0]
        rows[program].append(tile)
        heapq.heapreplace(loads, (load + taps[tile] + _TILE_OVERHEAD, program))
    return rows
