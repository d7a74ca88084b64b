"""The tile scheduler's table, read as the kernels read it."""

import collections
import random

import pytest

from tridnn.ops.hopper.pieces import busiest_share
from tridnn.ops.program.schedule import HEADER_LENGTH, MOST_CUT_TILES, MOST_PARTS, Piece, Schedule


def read(schedule):
    """Each program's pieces, and its helpers."""
    table, parts, found = schedule.values, schedule.parts, []
    for program in range(schedule.programs):
        length, first, start, helpers = table[program * HEADER_LENGTH :][:HEADER_LENGTH]
        *numbers, after = table[start : start + length + 1]
        assert (first, after) == ([*numbers, 0][0], 0)
        found.append(([Piece(n // parts**2, n // parts % parts, n % parts + 1) for n in numbers], helpers))
    return found


def drawn(seed):
    draw = random.Random(seed)
    is_even = draw.random() < 0.5
    costs = tuple(1 if is_even else draw.choice((0, 4, 6, 9)) for _ in range(draw.randint(1, 12)))
    band, parts = draw.choice((0, 3)) * is_even, draw.choice((1, 2, 3, 7, 16, MOST_PARTS))
    return Schedule(costs, draw.randint(1, 50), draw.choice((4, 132)), draw.random() / 4, band=band, parts=parts)


@pytest.mark.parametrize("seed", range(200))
def test_every_part_is_computed_once_and_reaches_its_finisher(seed):
    schedule = drawn(seed)
    programs, by_tile = read(schedule), collections.defaultdict(list)
    for program, (pieces, _) in enumerate(programs):
        assert all(piece.end == schedule.parts for piece in pieces[1:]), "only a first piece has a slot"
        for piece in pieces:
            by_tile[piece.tile].append((program, piece))
    assert sorted(by_tile) == list(range(schedule.repeats * len(schedule.costs)))
    for shares in by_tile.values():
        assert [part for _, piece in shares for part in range(piece.first, piece.end)] == list(range(schedule.parts))
        if len(shares) > 1:
            finisher, last = shares[-1]
            pieces, helpers = programs[finisher]
            assert pieces[-1] == last
            assert [program for program, _ in shares] == list(range(finisher - helpers, finisher + 1))


@pytest.mark.parametrize(
    ("tiles", "parts", "overhead", "most_parts"),
    [(32, 4, 0.1, 1), (297, 4, 0.1, 9), (75, 16, 0.05, 10), (75, 16, 0.3, 16), (264, 8, 0.1, 16), (147, 2, 0.6, 4)],
)
def test_tiles_are_cut_where_that_pays_and_the_estimate_agrees(tiles, parts, overhead, most_parts):
    programs = read(Schedule((1,), tiles, 132, overhead, parts=parts))
    share = busiest_share(tiles, 132, parts, overhead)
    assert share.whole * parts + share.parts == most_parts
    own = max(sum(piece.end - piece.first for piece in pieces) for pieces, _ in programs)
    assert own == most_parts
    assert any(helpers for _, helpers in programs) == bool(share.helpers)


def test_neighbouring_whole_tiles_start_together():
    """Sixty-six programs first send a piece. They take the last whole tiles of each wave, and not every other one."""
    programs = read(Schedule((1,), 2 * 132 + 66, 132, 0.1, parts=2))
    late = [piece.tile for pieces, _ in programs if pieces[0].end < 2 for piece in pieces[1:]]
    assert sorted(late) == [*range(66, 132), *range(198, 264)]


def test_the_last_piece_has_a_32_bit_number():
    assert Piece(MOST_CUT_TILES - 1, MOST_PARTS - 1, MOST_PARTS).number(MOST_PARTS) < 2**31
