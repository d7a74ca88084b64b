"""The real launcher, run against a stand-in for libcuda. The functions without `test_` run in the compiler process."""

import ctypes
import struct

import pytest
import torch
from support.compiling import parameter_sizes
from support.fake_cuda import STREAM, TensorMap, check_tensor_map, faked, last_byte

import tridnn.frontend as fe
from tridnn import layouts
from tridnn.ops.program import launch as leaves
from tridnn.ops.program.schedule import Schedule

pytestmark = pytest.mark.every_triton


def nhwc(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype).contiguous(memory_format=torch.channels_last)


def x32(*shape):
    return layouts.to_vect_c(torch.empty(shape, dtype=torch.int8), 32)


LAYERS = {
    "halo, residual": (
        lambda x, w, z: (x.conv(w, padding=1) + z).relu(),
        [nhwc(9, 64, 15, 14), nhwc(64, 64, 3, 3), nhwc(9, 64, 15, 14)],
    ),
    "interleaved": (lambda x, w: x.conv(w, padding=1), [x32(32, 64, 28, 28), x32(64, 64, 3, 3)]),
    "strided NCHW TF32": (
        lambda x, w: x.conv(w, stride=[8, 3]),
        [torch.empty(4, 24, 99, 41), torch.empty(48, 24, 2, 2)],
    ),
    "filter gradient": (
        lambda x, dy: dy.conv_backward_filter(x, [64, 64, 3, 3], padding=1),
        [nhwc(8, 64, 16, 16), nhwc(8, 64, 16, 16)],
    ),
}


def check_parameters(launch, recorded, binary, memory):
    """Each of a launch's arguments reached the parameter that the PTX has for it, and at that parameter's width."""
    given = iter(zip(recorded.parameters, parameter_sizes(binary.ptx), strict=True))
    for leaf in launch.leaves:
        value, size = next(given)
        if isinstance(leaf, leaves.TensorMap):
            start, end = memory[leaf.tensor.id]
            assert (size, value.address) == (128, start)
            assert last_byte(value) < end
            expected = [*((extent, 4) for extent in leaf.shape), *((stride, 8) for stride in leaf.strides)]
            assert [next(given) for _ in expected] == expected
        elif isinstance(leaf, leaves.Pointer):
            assert (size, value) == (8, memory[leaf.tensor.id][0])
        elif isinstance(leaf, leaves.Table | Schedule):
            assert size == 8
            assert tuple((ctypes.c_int32 * len(leaf.values)).from_address(value)) == leaf.values
        else:
            assert (size, value) == (4, leaf.value)
    assert set(given) <= {(0, 8)}  # Triton's scratch pointers


def launch_twice(target, name, engine):
    """With other tensors the second time. Gives the first call's tensor maps."""
    function, examples = LAYERS[name]
    with faked(target) as (cuda, handle):
        g = fe.GraphBuilder(handle)
        symbols = [g.input_like(t, vectorized=t.ndim == 5) for t in examples]
        function(*symbols).output(examples[0].dtype)
        plan = g.build().plan(reject=lambda config: config.engine_names != (engine,))
        steps, kept = plan.engine_config.program, []
        for _ in range(2):
            cuda.launches.clear()
            data = {symbol.id: example.clone() for symbol, example in zip(symbols, examples, strict=True)}
            workspace = torch.empty(plan.workspace_size, dtype=torch.uint8)
            data |= plan(data, workspace)
            kept.append((data, workspace))
            memory = {uid: (t.data_ptr(), t.data_ptr() + t.nbytes) for uid, t in data.items()}
            for uid, offset in steps.offsets.items():
                memory[uid] = workspace.data_ptr() + offset, workspace.data_ptr() + offset + steps.tensors[uid].nbytes
            binaries = cuda.binaries[-len(plan.launches) :]
            for launch, recorded, binary in zip(plan.launches, cuda.launches, binaries, strict=True):
                assert (recorded.grid, recorded.threads) == (list(launch.grid), launch.block[0])
                assert (recorded.stream, recorded.overlaps) == (STREAM, target == "h100")
                check_parameters(launch, recorded, binary, memory)
        assert not cuda.has_context
        return cuda.maps


@pytest.mark.parametrize(
    ("name", "engine", "shows"),
    [
        ("halo, residual", "hopper_conv", lambda given: given.swizzle == 3),
        ("interleaved", "hopper_conv", lambda given: given.interleave == 1),
        ("strided NCHW TF32", "hopper_conv", lambda given: given.data_type == 11 and 8 in given.steps),
        ("filter gradient", "hopper_filter_gradient", lambda given: len(given.dim) == 5),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_hopper_launches(compiler_process, name, engine, shows):
    assert any(map(shows, compiler_process.submit(launch_twice, "h100", name, engine).result()))


@pytest.mark.parametrize("engine", ["implicit_gemm", "precomputed_gemm"])
def test_portable_launches(compiler_process, engine):
    assert compiler_process.submit(launch_twice, "a100", "halo, residual", engine).result() == []


def scalars_as_launched(dtype, values):
    with faked("h100") as (cuda, handle):
        g = fe.GraphBuilder(handle)
        x, factor = g.input([8], dtype), g.scalar(dtype)
        (x * factor).output()
        plan = g.build().plan()
        for value in values:
            plan({x: torch.ones(8, dtype=dtype), factor: value})
        (launch,) = plan.launches
        (index,) = (i for i, leaf in enumerate(launch.leaves) if isinstance(leaf, leaves.Scalar))
        size = parameter_sizes(cuda.binaries[0].ptx)[index]
        return [recorded.parameters[index].to_bytes(size, "little") for recorded in cuda.launches]


@pytest.mark.parametrize(
    ("dtype", "code", "values"),
    [(torch.half, "f", [1.5, -2]), (torch.double, "d", [0.1, 1e300]), (torch.int64, "q", [-(2**40), 3])],
    ids=["half", "double", "int64"],
)
def test_scalars_arrive_in_their_register_type(compiler_process, dtype, code, values):
    found = compiler_process.submit(scalars_as_launched, dtype, values).result()
    assert found == [struct.pack(code, value) for value in values]


def launch_that_the_driver_refuses():
    with faked("h100") as (cuda, handle):
        g = fe.GraphBuilder(handle)
        x = g.input([8], torch.float32)
        (-x).output()
        plan = g.build().plan()
        vars(cuda.binaries[0])["shared_bytes"] += 1
        try:
            with pytest.raises(fe.ExecutionError, match="CUDA error 1 in the launch of pointwise"):
                plan({x: torch.ones(8)})
        finally:
            vars(cuda.binaries[0])["shared_bytes"] -= 1
        return cuda.has_context


def test_a_refusal_is_raised_and_leaves_no_context(compiler_process):
    assert compiler_process.submit(launch_that_the_driver_refuses).result() is False


@pytest.mark.parametrize(
    "change",
    [{"address": 8}, {"dim": [64, 0]}, {"strides": [136]}, {"box": [64, 257]}, {"box": [128, 8]}, {"steps": [1, 9]}],
    ids=str,
)
def test_the_stand_in_knows_the_limits(change):
    good = TensorMap(1, 4096, [64, 100], [128], [64, 8], [1, 1], 0, 3)
    check_tensor_map(good)
    with pytest.raises(AssertionError):
        check_tensor_map(good._replace(**change))
