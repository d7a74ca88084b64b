"""The shared memory through which the Hopper kernel's producers hand x and w to its consumers."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ...hopper.compat import untracked
from ...hopper.pipeline import Pipeline, make_barriers, make_pipeline
from .boxes import allocate_x_stages


class PrologueBarriers(NamedTuple):
    """The barriers around a prologue, one of each kind per stage of x."""

    landed: gl.shared_memory_descriptor
    """Each completes when TMA has written the prologue's input."""
    computed: gl.shared_memory_descriptor
    """Each completes when the prologue has replaced that with x."""


class Operands(NamedTuple):
    """The stages of x and of w, with their barriers.

    The pipeline follows w. A stage of x is filled with the first stage of w that goes with it, and has been released
    by the time that its next use is acquired, since there are as many stages of x as can be in use at once.
    With a resident filter it follows x, and w arrives with the stages of the program's first tile.
    In a cluster, a stage is empty once all the programs have released it.
    """

    x_stages: gl.shared_memory_descriptor
    w_stages: gl.shared_memory_descriptor
    pipeline: Pipeline
    prologue: PrologueBarriers
    """Empty without a prologue."""


@gluon.jit
def allocate_operands(x: gl.tuple, w: tma.tensor_descriptor, G: gl.constexpr) -> Operands:
    PANEL_COLUMNS: gl.constexpr = G.x_vectors.lanes if G.x_vectors.lanes else G.block_c
    X_TYPE: gl.constexpr = x[0].dtype if w.dtype.is_fp8() else w.dtype  # two FP8 types may meet
    COLUMNS: gl.constexpr = G.pipeline.row_pixels * G.block_c // G.pipeline.panels
    x_stages = allocate_x_stages(X_TYPE, G.pipeline, COLUMNS, PANEL_COLUMNS, max(0, G.block_m - G.pipeline.x_rows))
    W_STAGES: gl.constexpr = G.pipeline.resident_steps if G.pipeline.resident_steps else G.pipeline.stages
    w_stages = untracked(gl.allocate_shared_memory(w.dtype, [W_STAGES] + w.block_type.shape, w.layout))
    pipeline = make_pipeline(G.pipeline.stages, G.cluster_size)
    if len(G.prologue_chunks) > 0:
        prologue = PrologueBarriers(make_barriers(G.pipeline.x_stages), make_barriers(G.pipeline.x_stages))
    else:
        prologue = ()  # type: ignore[assignment]
    return Operands(x_stages, w_stages, pipeline, prologue)
