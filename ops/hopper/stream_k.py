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

_HEADER_LENGTH = gl.constexpr(HEADER_LENGTH)
_LOADED_REGISTERS = gl.constexpr(MAX_ACCUMULATOR_REGISTERS)
_RAISED = gl.constexpr(0x7FA5C3E1_7F96D2B4)  # two signalling NaNs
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
def in_slot_order(sums: gl.tensor) -> gl.tensor:
    """An accumulator as one row, in which each thread's sums come in fours and a warp's are adjacent."""
    ROWS: gl.constexpr = sums.shape[0]
    COLUMNS: gl.constexpr = sums.shape[1]
    return sums.reshape([ROWS // 16, 2, 8, COLUMNS // 8, 4, 2]).permute([0, 3, 2, 4, 1, 5]).reshape([ROWS * COLUMNS])


@gluon.jit
def in_accumulator_order(row: gl.tensor, like: gl.tensor) -> gl.tensor:
    """The inverse of `in_slot_order`. Neither moves a sum out of its register."""
    ROWS: gl.constexpr = like.shape[0]
    COLUMNS: gl.constexpr = like.shape[1]
    tile = row.reshape([ROWS // 16, COLUMNS // 8, 8, 4, 2, 2]).permute([0, 4, 2, 1, 3, 5]).reshape([ROWS, COLUMNS])
    return gl.convert_layout(tile, like.type.layout, assert_trivial=True)


@gluon.jit
def send_piece(exchange: Exchange, accumulators: gl.tuple) -> None:
    """Store the sums of a piece that another program finishes, and raise this program's flag.

    They are to stay in the cache while the whole tiles' operands pass through it.
    """
    SIZE: gl.constexpr = accumulators[0].numel
    slot = exchange.slots + gl.program_id(0) * (len(accumulators) * SIZE)
    for i in gl.static_range(len(accumulators)):
        row = in_slot_order(accumulators[i])
        gl.store(slot + i * SIZE + gl.arange(0, SIZE, row.type.layout), row, eviction_policy="evict_last")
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
    rows = [in_slot_order(sums) for sums in accumulators]
    offsets = gl.arange(0, SIZE, rows[0].type.layout)
    for start in range(0, exchange.helpers, AT_ONCE):
        for i in gl.static_range(AT_ONCE):
            slot = exchange.slots + (first + start + i) * SLOT + offsets
            exists = start + i < exchange.helpers
            added: gl.tuple = ()
            for j in gl.static_range(len(rows)):
                added += (rows[j] + gl.load(slot + j * SIZE, mask=exists, other=0, eviction_policy="evict_first"),)
            rows = added
    return [in_accumulator_order(row, accumulators[0]) for row in rows]
