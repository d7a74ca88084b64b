"""Amend a kernel's PTX to the forms of Hopper's instructions that Gluon cannot spell.

Its tiles are powers of two, and it has no clusters before Triton 3.8. So a kernel spells the nearest form, and marks it
with comments that say what to make of it. `amended_instructions.py` has the marked forms.
"""

import re

from ..program.schedule import CLUSTER_SIZE

_MARKED = re.compile(r"// <amend (\w+) (\d+)>(.*?)// </amend>", re.DOTALL)
_WGMMA = re.compile(r"m64n\d+(k\S+) \{(.*?)\}")
_TMA_LOAD = re.compile(r"shared::\w+(\.global\.mbarrier::complete_tx::bytes) (.*);")
_ARRIVAL = re.compile(r"(@\S+ )?mbarrier\.arrive\.shared\S* _, \[(.*?)\];")
_CLUSTER_START = re.compile(r"// <cluster threads (\d+)>")


def amended(ptx: str) -> str:
    """The PTX as its marks ask, or the same if it has none. Raises RuntimeError if a mark finds nothing to amend."""
    ptx = _MARKED.sub(_amended_region, ptx)
    if start := _CLUSTER_START.search(ptx):
        ptx = _in_a_cluster(ptx, int(start[1]))
    return ptx


def _amended_region(marked: re.Match[str]) -> str:
    kind, number, region = marked[1], int(marked[2]), marked[3]
    changed = {"columns": _with_columns, "multicast": _multicast, "arrival": _arriving_everywhere}[kind](region, number)
    if changed == region:
        raise RuntimeError(f"it spells no instruction that tridnn knows between the marks for {kind}")
    return changed


def _with_columns(region: str, columns: int) -> str:
    """Its wgmmas with only their first columns, of which a thread holds a quarter in each of two rows."""

    def narrowed(wgmma: re.Match[str]) -> str:
        sums = ",".join(wgmma[2].split(",")[: columns // 2])
        return f"m64n{columns}{wgmma[1]} {{{sums}}}"

    return _WGMMA.sub(narrowed, region)


def _multicast(region: str, programs: int) -> str:
    """Its TMA loads, to the same place and barrier in all these programs."""
    return _TMA_LOAD.sub(rf"shared::cluster\1.multicast::cluster \2, {2**programs - 1};", region)


def _arriving_everywhere(region: str, programs: int) -> str:
    """Its arrivals, at the same barrier in all these programs."""
    arrivals = " ".join(
        rf"mapa.shared::cluster.u32 remote, \2, {rank}; \1mbarrier.arrive.shared::cluster.b64 _, [remote];"
        for rank in range(programs)
    )
    return _ARRIVAL.sub(f"{{ .reg .b32 remote; {arrivals} }}", region)


def _in_a_cluster(ptx: str, threads: int) -> str:
    """The kernel with its cluster declared, which the driver then heeds in an ordinary launch.

    A cluster's barrier counts all threads. Those beyond the first role wait for their roles where no Gluon code
    reaches them, so they arrive as they start.
    """
    body = ptx.index("{", ptx.index(".entry "))
    arrival = f"""{{
    .reg .b32 thread;
    .reg .pred waits_for_a_role;
    mov.u32 thread, %tid.x;
    setp.ge.u32 waits_for_a_role, thread, {threads};
    @waits_for_a_role barrier.cluster.arrive.relaxed;
    }}"""
    return f"{ptx[:body]}.reqnctapercluster {CLUSTER_SIZE}, 1, 1\n{{\n{arrival}{ptx[body + 1 :]}"
