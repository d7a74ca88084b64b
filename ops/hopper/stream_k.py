"""Stream-K: how the programs that share a tile's sum pass their pieces to the one that finishes it.

A program computes at most one piece that it does not finish, before all its other work. It stores those sums to its own
slot of the workspace, and raises its flag. The finisher adds the slots of the programs just before it, in a fixed
order. So no program waits for one that starts later, and the bits repeat.

A raised flag is one particular 64-bit word, which the finisher clears. So the workspace needs no launch to zero it.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..program.schedule import HEADER_LENGTH
from .budgets import MAX_ACCUMULATOR_REGISTERS
from .compat import thread_barrier
from .wgmma import indices_along

_HEADER_LENGTH = gl.constexpr(HEADER_LENGTH)
_LOADED_REGISTERS = gl.constexpr(MAX_ACCUMULATOR_REGISTERS)
_RAISED = gl.constexpr(0x7FA5C3E1_7F96D2B4)  # two signalling NaNs, which no arithmetic leaves in a workspace
_WAIT_AND_CLEAR = gl.constexpr(
    f"""{{
    .reg .pred waiting;
    .reg .b64 seen;
    mov.b32 $0, 0;
    setp.ne.b32 waiting, $2, 0;
    @!waiting bra done;
    poll:
    ld.acquire.gpu.global.b64 seen, [$1];
    setp.ne.b64 waiting, seen, {_RAISED.value};
    @waiting bra poll;
    st.relaxed.gpu.global.b64 [$1], 0;
    done:
    }}"""
)


class Piece(NamedTuple):
    """A tile, and the range of its sum's steps that one program computes."""

    tile: gl.tensor
    first: gl.tensor
    end: gl.tensor
    starts: gl.tensor
    """Whether it has the sum's first part."""
    finishes: gl.tensor
    """Whether it has the last."""


class Exchange(NamedTuple):
    """The workspace through which pieces pass, with a slot and a flag for each program."""

    slots: gl.tensor
    flags: gl.tensor
    helpers: gl.tensor
    """How many programs have a piece of the tile that this one finishes."""


@gluon.jit
def part_start(part: gl.tensor, steps: gl.tensor, PARTS: gl.constexpr) -> gl.tensor:
    """`part * steps // PARTS`, which may not overflow on the way."""
    return part * (steps // PARTS) + part * (steps % PARTS) // PARTS


@gluon.jit
def piece_of(number: gl.tensor, steps: gl.tensor, PARTS: gl.constexpr) -> Piece:
    """The piece that has this number in a `Schedule`, of a sum of this many steps."""
    first, last = number // PARTS % PARTS, number % PARTS
    start, end = part_start(first, steps, PARTS), part_start(last + 1, steps, PARTS)
    return Piece(number // (PARTS * PARTS), start, end, first == 0, last == PARTS - 1)


@gluon.jit
def read_exchange(schedule: gl.tensor, workspace: gl.tuple) -> Exchange:
    """`workspace` has the slots and the flags, or nothing if no sum is cut. The result is then empty too."""
    exchange = ()
    if len(workspace) > 0:
        helpers = gl.load(schedule + gl.program_id(0) * _HEADER_LENGTH + 3)
        exchange = Exchange(workspace[0], workspace[1], helpers)  # type: ignore[assignment]
    return exchange  # type: ignore[return-value]


@gluon.jit
def slot_offsets(sums: gl.tensor) -> gl.tensor:
    """Where an accumulator's elements lie in a slot: in strips of 8 columns, so that a warp moves whole lines."""
    LAYOUT: gl.constexpr = sums.type.layout
    rows, columns = indices_along(0, sums.shape[0], LAYOUT), indices_along(1, sums.shape[1], LAYOUT)
    return columns // 8 * (8 * sums.shape[0]) + rows * 8 + columns % 8


@gluon.jit
def send_piece(exchange: Exchange, accumulators: gl.tuple) -> None:
    """Store the sums of a piece that another program finishes, and raise this program's flag."""
    SIZE: gl.constexpr = accumulators[0].numel
    slot = exchange.slots + gl.program_id(0) * (len(accumulators) * SIZE) + slot_offsets(accumulators[0])
    for i in gl.static_range(len(accumulators)):
        gl.store(slot + i * SIZE, accumulators[i])
    thread_barrier()
    gl.atomic_xchg(exchange.flags + gl.program_id(0), _RAISED, sem="release", scope="gpu")


@gluon.jit
def add_pieces(exchange: Exchange, accumulators: gl.tuple, PARTS: gl.constexpr) -> gl.tuple:
    """The sums of a tile's last piece with those of all its others added, once they have arrived."""
    THREADS: gl.constexpr = 32 * gl.num_warps()
    SIZE: gl.constexpr = accumulators[0].numel
    SLOT: gl.constexpr = len(accumulators) * SIZE
    AT_ONCE: gl.constexpr = max(1, min(PARTS - 1, _LOADED_REGISTERS * THREADS // SLOT))
    first = gl.program_id(0) - exchange.helpers
    helper = gl.arange(0, THREADS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    polled = [exchange.flags + first + helper, (helper < exchange.helpers).to(gl.int32)]
    gl.inline_asm_elementwise(_WAIT_AND_CLEAR, "=r,l,r,~{memory}", polled, gl.int32, is_pure=False, pack=1)
    thread_barrier()
    for start in range(0, exchange.helpers, AT_ONCE):
        for i in gl.static_range(AT_ONCE):
            slot = exchange.slots + (first + start + i) * SLOT + slot_offsets(accumulators[0])
            exists = start + i < exchange.helpers
            added: gl.tuple = ()
            for j in gl.static_range(len(accumulators)):
                added += (accumulators[j] + gl.load(slot + j * SIZE, mask=exists, other=0, cache_modifier=".cg"),)
            accumulators = added
    return accumulators
