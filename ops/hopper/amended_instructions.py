"""Instructions that Gluon cannot spell. Each marks the nearest that it can, and `amendments.py` does the rest."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..program import schedule
from .compat import tma_load

CLUSTER_SIZE = gl.constexpr(schedule.CLUSTER_SIZE)


@gluon.constexpr_function
def with_number(text: str, number: int) -> str:
    return text.format(number)


@gluon.jit
def emit(TEXT: gl.constexpr, NUMBER: gl.constexpr = 0) -> None:
    """Put a line into the PTX, where it keeps its place among the other instructions that have side effects."""
    gl.inline_asm_elementwise(with_number(TEXT, NUMBER), "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def narrow_wgmma(
    a: gl.shared_memory_descriptor, b: gl.shared_memory_descriptor, running: gl.base_value, COLUMNS: gl.constexpr
) -> gl.base_value:
    """An asynchronous wgmma on b's first columns alone. One instruction must span the accumulator's width."""
    emit("// <amend columns {}>", COLUMNS)
    running = hopper.warpgroup_mma(a, b, running, is_async=True)
    emit("// </amend>")
    return running


@gluon.jit
def start_cluster() -> None:
    """Run the kernel in clusters, and wait until all of this one's barriers are made. Call it before the roles part."""
    emit("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;")
    emit("// <cluster threads {}>", 32 * gl.num_warps())


@gluon.jit
def multicast_load(
    tensor_map: tma.tensor_descriptor,
    at: gl.tuple,
    barrier: gl.shared_memory_descriptor,
    buffer: gl.shared_memory_descriptor,
    turn: gl.tensor,
) -> None:
    """A TMA load that all the programs of a cluster need. They take turns to issue it for all."""
    is_issuer = (turn + gl.program_id(0)) % CLUSTER_SIZE == 0
    emit("// <amend multicast {}>", CLUSTER_SIZE)
    tma_load(tensor_map, at, barrier, buffer, pred=is_issuer)
    emit("// </amend>")


@gluon.jit
def arrive_in_cluster(barrier: gl.shared_memory_descriptor, arrives: gl.tensor) -> None:
    """Arrive at this barrier in each program of the cluster."""
    emit("// <amend arrival {}>", CLUSTER_SIZE)
    mbarrier.arrive(barrier, pred=arrives)
    emit("// </amend>")
