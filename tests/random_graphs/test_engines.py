"""Every engine on random layers, against float64 torch.

A case is one plan on one set of data. Each test compiles a plan, and its name holds the engine and the seed that
repeat it. On a GPU there are at least 2,000 cases, and a third of the layers give each multiprocessor many tiles.
"""

import dataclasses
import importlib
import math
import mmap
import pkgutil
from functools import partial

import pytest
import torch
from aim import TARGETS, aim
from layer import Layer
from support.graphs import POISON, run
from triton.runtime import KernelInterface

import tridnn.frontend as fe
from tridnn import ops
from tridnn.ops import registry
from tridnn.ops.fusion.batch import batch_kernel
from tridnn.ops.program import device

GPU_CASES, GPU_DATA_SETS, REPEATS = 2000, 8, 100
SHARES = {name: 1 if engine.portable else 2 for name, (engine, _) in TARGETS.items()}  # only a GPU checks the latter
GPU_LAYERS = {name: n * math.ceil(GPU_CASES / GPU_DATA_SETS / sum(SHARES.values())) for name, n in SHARES.items()}
MAP_NORESERVE = 0x4000  # Linux's, which mmap names only from Python 3.13


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        first, count = metafunc.config.getoption("--first-seed"), metafunc.config.getoption("--layers")
        counts = {name: count or (1 if device.INTERPRETING else usual) for name, usual in GPU_LAYERS.items()}
        turns = ((name, first + turn) for turn in range(max(counts.values())) for name in counts if turn < counts[name])
        metafunc.parametrize(("target", "seed"), list(turns))


@pytest.fixture(autouse=True)
def release_memory():
    """For the processes that share the GPU."""
    yield
    torch.cuda.empty_cache()


def test_layer(handle, target, seed, record_property):
    aimed = aim(target, seed, handle.description)
    plan, data_sets = aimed.plan(handle), 1 if device.INTERPRETING else GPU_DATA_SETS
    for data_set in reversed(range(1, data_sets + 1)):  # ending on real numbers, whose sums show their order
        data = aimed.check(handle, data_set, partial(run, plan))
    if aimed.confines_nan:
        aimed.check(handle, 0, partial(run, plan), nan=True)
    if not device.INTERPRETING and fe.NumericalNote.NONDETERMINISTIC not in plan.numerical_notes:
        assert not changed_bits(plan, data, REPEATS), f"{aimed.name}: {plan.engine_config.describe()} does not repeat"
    record_property("cases", data_sets)


def bind(plan, data, new_bytes):
    """Gives the data as `plan` takes it, and the bytes behind each tensor."""
    bound, memory = dict(data), {}
    for desc in {*data, *plan.engine_config.graph.outputs}:
        if not desc.is_by_value:
            memory[desc] = new_bytes(desc.nbytes)
            bound[desc] = memory[desc].view(desc.data_type.dtype).as_strided(desc.torch_shape, desc.torch_stride)
            if desc in data:
                lanes = desc.vector_count
                bound[desc].copy_(data[desc].unflatten(1, (-1, lanes)).movedim(2, -1) if lanes > 1 else data[desc])
    return bound, memory


def poisoned(plan, size):
    return torch.full([size], POISON, dtype=torch.uint8, device=plan.handle.device)


def changed_bits(plan, data, repeats):
    """Whether any run differs from the first. Each finds other leftovers in its workspace."""
    bound, memory = bind(plan, data, partial(poisoned, plan))
    outputs, workspace = [memory[y] for y in plan.engine_config.graph.outputs], poisoned(plan, plan.workspace_size)
    before, first, changed = [raw.clone() for raw in outputs], None, False
    for repeat in range(repeats):
        for raw, earlier in zip(outputs, before, strict=True):
            raw.copy_(earlier)
        plan(bound, workspace.fill_(repeat * 37 % 256))
        bits = torch.cat(outputs)
        first = bits if first is None else first
        changed = (bits != first).any() | changed
    return bool(changed)


def run_in(new_bytes, plan, data):
    results = plan(bind(plan, data, new_bytes)[0], new_bytes(max(1, plan.workspace_size)))
    logical = {y: results[y] for y in plan.engine_config.graph.outputs}
    return {y: t.movedim(-1, 2).flatten(1, 2) if y.vector_count > 1 else t for y, t in logical.items()}


@pytest.mark.gpu
@pytest.mark.parametrize("target", TARGETS)
def test_each_kernel_without_room_to_spare(handle, target):
    """The sample for a memory checker, from which guard bands would hide stray reads.

    It has a small layer, a large one, and each further one that launches another kernel.
    """
    seen = set()
    for seed in range(GPU_LAYERS[target]):
        aimed = aim(target, seed, handle.description)
        kernels = aimed.kernels(handle.description)
        if seed in (0, 2) or kernels - seen:
            seen |= kernels
            plan = aimed.plan(handle)
            aimed.check(handle, 1, partial(run_in, partial(poisoned, plan), plan))


def test_the_layers_launch_every_kernel_on_an_h100():
    """A kernel is whatever calls `pdl_wait`. The one that batches work on weights belongs to no engine."""
    assert {engine for engine, _ in TARGETS.values()} == set(registry.ENGINES) - {registry.EVALUATOR}
    launched = {kernel for target in TARGETS for kernel in aim(target, 0, device.H100).kernels(device.H100)}
    modules = [importlib.import_module(found.name) for found in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}.")]
    functions = [
        value.fn for module in modules for value in vars(module).values() if isinstance(value, KernelInterface)
    ]
    kernels = {function for function in functions if "pdl_wait" in function.__code__.co_names} - {batch_kernel.fn}
    for seed, target in sorted((seed, target) for target, count in GPU_LAYERS.items() for seed in range(1, count)):
        if kernels - launched:
            launched |= aim(target, seed, device.H100).kernels(device.H100)
    assert {kernel.__name__ for kernel in launched ^ kernels} == set()


class WideLayer(Layer):
    """The slowest axis of each tensor in memory reaches past 2^31 elements."""

    def tensor(self, shape, dtype, **setters):
        desc = super().tensor(shape, dtype, **setters)
        if not desc.is_virtual and max(desc.dim) > 1:
            _, slowest = max((step, axis) for axis, step in enumerate(desc.stride) if desc.dim[axis] > 1)
            step = 2**31 // desc.vector_count // (desc.dim[slowest] - 1) + 1
            stride = tuple(step if axis == slowest else own for axis, own in enumerate(desc.stride))
            self.tensors[-1] = dataclasses.replace(desc, stride=stride)
        return self.tensors[-1]


@pytest.mark.skipif(not device.INTERPRETING, reason="a GPU has no untouched pages, and runs large tensors instead")
@pytest.mark.parametrize("target", TARGETS)
def test_offsets_past_32_bits(handle, target):
    """The interpreter's integers wrap like a GPU's, and memory that is never touched costs nothing."""

    def untouched(size):
        return torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | MAP_NORESERVE), dtype=torch.uint8)

    aimed = aim(target, 0, handle.description, WideLayer)
    aimed.check(handle, 0, partial(run_in, untouched, aimed.plan(handle)))
