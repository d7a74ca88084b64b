"""Long plans as CUDA graphs, against a stand-in for libcuda. Functions without `test_` run in the compiler process."""

import torch
from support.fake_cuda import STREAM, faked

import tridnn.frontend as fe

LAUNCHES = 8


def chain(handle):
    """Gives a function that runs a plan of several launches on a tensor."""
    g = fe.GraphBuilder(handle)
    value = x = g.input([16, 16], torch.half)
    for _ in range(LAUNCHES):
        value = value @ x
    y = value.output()
    plan = g.build().plan()
    result, workspace = torch.empty(16, 16).half(), torch.empty(plan.workspace_size, dtype=torch.uint8)
    return lambda data: plan({x: data, y: result}, workspace)


def calls(order, can_capture=True, is_captured=False):
    """For each call, on the buffer that `order` names, whether it was a replay. And the graphs that are left."""
    with faked("h100") as (cuda, handle):
        cuda.can_capture = can_capture
        run, buffers = chain(handle), [torch.empty(16, 16).half() for _ in range(max(order) + 1)]
        first, replayed = {}, []
        for number, index in enumerate(order):
            if is_captured and number == len(order) - 1:
                cuda.captures[STREAM] = cuda.launches
            cuda.launches.clear(), cuda.replays.clear()
            run(buffers[index])
            assert len(cuda.launches) == LAUNCHES
            assert cuda.launches == first.setdefault(index, list(cuda.launches))
            replayed.append(bool(cuda.replays))
        assert first.get(0) != first.get(1)
        return replayed, len(cuda.graphs)


def test_addresses_that_recur_are_replayed_with_the_same_launches(compiler_process):
    replayed, graphs = compiler_process.submit(calls, [0, 1] * 4 + [2, 0]).result()
    assert (replayed, graphs) == ([False] * 6 + [True, True, False, True], 2)


def test_a_stream_that_is_being_captured_gets_the_launches_themselves(compiler_process):
    replayed, _ = compiler_process.submit(calls, [0] * 5, is_captured=True).result()
    assert replayed == [False, False, False, True, False]


def test_the_graphs_are_bounded(compiler_process):
    _, graphs = compiler_process.submit(calls, [index for index in range(24) for _ in range(7)]).result()
    assert graphs == 16


def test_a_driver_that_cannot_capture_only_costs_time(compiler_process):
    assert compiler_process.submit(calls, [0] * 6, can_capture=False).result() == ([False] * 6, 0)
