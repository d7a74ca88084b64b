"""Barriers in shared memory: pipelines from a producer to its consumers, and the turns that consumers take.

An mbarrier holds one phase bit, which flips each time it completes. To wait for phase p is to wait until the bit has
left p, so a wait for phase 1 passes at once on a new barrier.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier


class Pipeline(NamedTuple):
    """The barriers of a ring of stages, one of each kind per stage."""

    full_barriers: gl.shared_memory_descriptor
    """Each completes when TMA has written its stage."""
    empty_barriers: gl.shared_memory_descriptor
    """Each completes when its consumers have finished with its stage."""


class PipelineState(NamedTuple):
    """Where one producer or consumer is in a ring."""

    stage: gl.tensor
    phase: gl.tensor
    """It flips with each trip around the ring."""


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr = 1) -> gl.shared_memory_descriptor:
    """Barriers that each complete on this many arrivals.

    They must be used. Triton would give their memory to a buffer, which the GPU then overwrites with their state.
    """
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(made.index(index), count=ARRIVALS)
    return made


@gluon.jit
def make_pipeline(STAGES: gl.constexpr, CONSUMERS: gl.constexpr = 1) -> Pipeline:
    """A pipeline in which this many consumers read each stage."""
    return Pipeline(make_barriers(STAGES), make_barriers(STAGES, CONSUMERS))


@gluon.jit
def first_state() -> PipelineState:
    return PipelineState(gl.to_tensor(0), gl.to_tensor(0))


@gluon.jit
def state_after(count: gl.tensor, STAGES: gl.constexpr) -> PipelineState:
    """The state after this many stages have been used."""
    return PipelineState(count % STAGES, count // STAGES & 1)


@gluon.jit
def advance(state: PipelineState, STAGES: gl.constexpr) -> PipelineState:
    """The state at the next stage."""
    wraps = state.stage == STAGES - 1
    return PipelineState(gl.where(wraps, 0, state.stage + 1), state.phase ^ wraps.to(gl.int32))


@gluon.jit
def producer_acquire(pipeline: Pipeline, state: PipelineState) -> None:
    """Wait until a stage is empty, as all are at first."""
    mbarrier.wait(pipeline.empty_barriers.index(state.stage), state.phase ^ 1)


@gluon.jit
def full_barrier(pipeline: Pipeline, state: PipelineState) -> gl.shared_memory_descriptor:
    """The barrier that a stage's TMA loads must signal."""
    return pipeline.full_barriers.index(state.stage)


@gluon.jit
def producer_commit(pipeline: Pipeline, state: PipelineState, BYTES: gl.constexpr) -> gl.shared_memory_descriptor:
    """Say how many bytes will fill a stage. Gives its `full_barrier`."""
    full = full_barrier(pipeline, state)
    if BYTES > 0:
        mbarrier.expect(full, BYTES)
    else:
        mbarrier.arrive(full)
    return full


@gluon.jit
def consumer_wait(pipeline: Pipeline, state: PipelineState) -> None:
    """Wait until a stage is full."""
    mbarrier.wait(pipeline.full_barriers.index(state.stage), state.phase)


@gluon.jit
def consumer_release(pipeline: Pipeline, stage: gl.tensor, was_used: gl.tensor) -> None:
    """Hand a stage back to the producer, if `was_used`. The wgmmas that read it must have finished."""
    mbarrier.arrive(pipeline.empty_barriers.index(stage), pred=was_used)


@gluon.jit
def make_order_barriers(RESOURCES: gl.constexpr, CONSUMERS: gl.constexpr = 2) -> gl.shared_memory_descriptor:
    """Barriers by which consumers take turns at each of some resources, and a last one that is always open."""
    return make_barriers(CONSUMERS * RESOURCES + 1)


@gluon.jit
def wait_turn(
    order_barriers: gl.shared_memory_descriptor,
    RESOURCE: gl.constexpr,
    CONSUMER: gl.constexpr,
    phase: gl.tensor,
    CONSUMERS: gl.constexpr = 2,
) -> None:
    """Wait until the one before passes a resource on. Consumer 0 has it first, and `phase` flips with each turn."""
    mbarrier.wait(order_barriers.index(CONSUMERS * RESOURCE + CONSUMER), phase ^ (1 if CONSUMER == 0 else 0))


@gluon.jit
def pass_turn(
    order_barriers: gl.shared_memory_descriptor,
    RESOURCE: gl.constexpr,
    CONSUMER: gl.constexpr,
    CONSUMERS: gl.constexpr = 2,
    is_done: gl.tensor = True,
) -> None:
    """Pass a resource from this consumer to the next, if it `is_done` with it."""
    mbarrier.arrive(order_barriers.index(CONSUMERS * RESOURCE + (CONSUMER + 1) % CONSUMERS), pred=is_done)


@gluon.jit
def scheduling_fence(order_barriers: gl.shared_memory_descriptor) -> None:
    """A wait that always passes. It is a branch, across which ptxas moves no instruction."""
    mbarrier.wait(order_barriers.index(order_barriers.shape[0] - 1), 1)
