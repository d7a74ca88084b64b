"""Handles, streams, workspaces, other libraries' arrays, and the conversions of data types."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.graphs import short_graph
from support.searching import on_the_evaluator

import tridnn.frontend as fe


@pytest.fixture(autouse=True)
def no_default_handle():
    yield
    fe.set_default_handle(None)


def in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def doubling(handle, example):
    g = fe.GraphBuilder(handle)
    x = g.input_like(example)
    y = (x * 2).output()
    return g.build().plan(), x, y


def test_is_available_never_raises(monkeypatch):
    assert fe.is_available() == (fe.Handle().description.backend.name == "CUDA")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: 1 / 0)
    assert fe.is_available() is False


def test_each_thread_has_its_own_default_handle():
    own = fe.Handle("cpu")
    fe.set_default_handle(own)
    g = fe.GraphBuilder()
    g.input([4], torch.float32).relu().output()
    assert g.build().handle is fe.default_handle() is own
    assert in_a_thread(fe.default_handle) is not own
    fe.set_default_handle(None)
    assert fe.default_handle() == fe.Handle()


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: fe.Handle("gpu"), fe.BadParamError, "expected 'cuda', 'cuda:N' or 'cpu'"),
        (lambda: fe.Handle("meta"), fe.NotSupportedError, "runs on CUDA devices and the CPU"),
        (lambda: fe.Handle("cuda:99"), fe.NotSupportedError, "torch sees"),
        (lambda: fe.Handle(stream=0), fe.BadParamError, "stream is 0"),
        (lambda: fe.set_default_handle("cpu"), fe.BadParamError, "of type Handle"),
        (lambda: fe.Workspace().get(-1), fe.BadParamError, "size is -1"),
    ],
)
def test_refusals(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


def test_a_workspace_only_grows_and_threads_do_not_share_it(handle):
    workspace = fe.Workspace()
    first = workspace.get(1000, handle.device)
    assert workspace.get(10, handle.device) is first
    grown = workspace.get(2000, handle.device)
    assert (grown.nbytes, workspace.nbytes) == (2000, 2000)
    assert in_a_thread(lambda: workspace.get(10, handle.device)).data_ptr() != grown.data_ptr()


def test_plans_share_a_workspace(any_handle):
    workspace, sizes = fe.Workspace(), []
    for rows in (32, 16):
        a = torch.randint(-2, 3, (rows, rows)).float()
        graph, data, y = short_graph(any_handle, lambda x: (x @ x @ x).output(), a)
        plan = graph.plan()
        sizes.append(plan.workspace_size)
        assert torch.equal(plan(data, workspace)[y].cpu(), a @ a @ a)
    assert workspace.nbytes == sizes[0] > sizes[1] > 0


@on_the_evaluator
def test_numpy_arrays_are_used_in_place(any_handle):
    values, out = np.arange(24, dtype=np.float32).reshape(4, 6)[:, ::2].T, np.zeros((3, 4), np.float32, order="F")
    plan, x, y = doubling(None, values)
    plan.execute(fe.VariantPackBuilder().set_data_pointers({x: values, y: out}).build())
    np.testing.assert_array_equal(out, 2 * values)
    images, weights, result = np.ones((1, 2, 3, 3)), np.ones((1, 2, 2, 2)), np.ones((1, 1, 2, 2))
    fe.classic.convolution_forward(images, weights, result, beta=1, workspace=np.empty(64, np.uint8))
    assert (result == 9).all()


class OnlyDlpack:
    """An array with no flags or strides to look at."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@on_the_evaluator
def test_arrays_that_cannot_be_shared(any_handle):
    values, frozen = np.ones(4, np.float32), np.zeros(4, np.float32)
    frozen.flags.writeable = False
    plan, x, y = doubling(any_handle, values)
    for data, message in [
        ({x: values[::-1]}, "expected none to be negative"),
        ({x: values, y: frozen}, "read-only"),
        ({x: OnlyDlpack(values[::-1])}, "expected none to be negative"),
        ({x: values, y: OnlyDlpack(frozen)}, "read-only"),
        ({x: values.astype(">f4")}, "torch cannot share"),
        ({x: values.astype(object)}, "torch cannot share"),
        ({x: values.astype(np.float64)}, "has dtype torch.float64"),
        ({x: values.tolist()}, "is a list"),
    ]:
        with pytest.raises(fe.BadParamError, match=message):
            plan(data)
    assert not frozen.any()
    assert not plan({x: OnlyDlpack(frozen)})[y].any()


@pytest.mark.gpu
def test_cupy_arrays(handle):
    cupy = pytest.importorskip("cupy")
    values = np.arange(64, dtype=np.float32)
    source, out = cupy.asarray(values), cupy.asarray(-values)
    plan, x, y = doubling(handle, source)
    plan({x: source, y: out})
    torch.cuda.synchronize()
    np.testing.assert_array_equal(out.get(), 2 * values)


@pytest.mark.gpu
def test_jax_arrays(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    source = pytest.importorskip("jax.numpy").asarray(np.arange(64, dtype=np.float32))
    plan, x, y = doubling(None, source)
    assert torch.equal(plan({x: source})[y].cpu(), 2 * torch.arange(64.0))


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["torch's", "the plan's", "execute's", "the default handle's"])
def test_work_runs_on_the_stream_asked_for(way):
    """The input is filled late on that stream, so work on any other would read zeros."""
    stream, values = torch.cuda.Stream(), torch.zeros(1, 1, 64, device="cuda")
    out, two, on_stream = torch.zeros_like(values), values.new_full((1, 1, 1), 2), fe.Handle(stream=stream)
    plan, x, y = doubling(on_stream if way == "the plan's" else None, values)
    pack = fe.VariantPackBuilder().set_data_pointers({x: values, y: out}).build()
    fe.classic.convolution_forward(values, two, out)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        values.fill_(1)
    if way == "the default handle's":
        fe.set_default_handle(on_stream)
        fe.classic.convolution_forward(values, two, out)
    else:
        with torch.cuda.stream(stream if way == "torch's" else None):
            plan.execute(pack, on_stream if way == "execute's" else None)
    stream.synchronize()
    assert (out == 2).all()
    assert pickle.loads(pickle.dumps(on_stream)) == fe.Handle()


@pytest.mark.gpu
def test_streams_do_not_share_a_workspace():
    workspace = fe.Workspace()
    first = workspace.get(1024)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert workspace.get(1024).data_ptr() != first.data_ptr()
    assert workspace.get(1024) is first


@pytest.mark.parametrize(
    ("name", "dlpack", "dtype"),
    [
        ("FLOAT", (2, 32, 1), torch.float32),
        ("DOUBLE", (2, 64, 1), torch.float64),
        ("HALF", (2, 16, 1), torch.float16),
        ("BFLOAT16", (4, 16, 1), torch.bfloat16),
        ("FP8_E4M3", (10, 8, 1), torch.float8_e4m3fn),
        ("FP8_E5M2", (12, 8, 1), torch.float8_e5m2),
        ("INT8", (0, 8, 1), torch.int8),
        ("INT32", (0, 32, 1), torch.int32),
        ("INT64", (0, 64, 1), torch.int64),
        ("UINT8", (1, 8, 1), torch.uint8),
        ("BOOLEAN", (6, 8, 1), torch.bool),
        ("INT8x4", (0, 8, 4), torch.int8),
        ("UINT8x4", (1, 8, 4), torch.uint8),
        ("INT8x32", (0, 8, 32), torch.int8),
    ],
)
def test_data_types(name, dlpack, dtype):
    data_type = fe.DataType[name]
    assert data_type.dlpack == fe.DLDataType(*dlpack)
    assert fe.DataType.from_dlpack(*dlpack) is data_type
    assert (data_type.lane_type.dtype, data_type.lanes) == (dtype, dlpack[2])
    assert fe.DataType.of(dtype) is data_type.lane_type


def test_data_types_without_a_match():
    with pytest.raises(fe.NotSupportedError, match="code 2, 32 bits and 4 lane"):
        fe.DataType.from_dlpack(2, 32, 4)
    with pytest.raises(fe.NotSupportedError, match="has no DLPack type"):
        _ = fe.DataType.FAST_FLOAT_FOR_FP8.dlpack
    with pytest.raises(fe.BadParamError, match=r"torch\.complex64, expected one of FLOAT"):
        fe.DataType.of(torch.complex64)
    with pytest.raises(fe.BadParamError, match="a whole vector"):
        _ = fe.DataType.INT8x32.dtype
