"""The host's costs under cuDNN's Python interface, for NVIDIA's module and tridnn's: one call, and a new size."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tridnn.frontend import cudnn as ours

from . import saving
from .report import Row, table_line

_CALLS, _ROUNDS, _SETS = 200, 15, 50
Sizes = tuple[int, int]
"""The batch, and the length of a sequence."""
Program = Callable[[Any, Any, int, int], list[Any]]
"""It records a graph for a batch and a length, and gives the tensors that need buffers."""


def _input(g: Any, *dim: int, dtype: torch.dtype = torch.bfloat16, order: Sequence[int] | None = None) -> Any:
    stride = torch.empty_permuted(dim, tuple(order or range(len(dim))), device="meta").stride()
    return g.tensor(dim=dim, stride=stride, data_type=dtype)


def _stored(result: Any, like: Any) -> Any:
    result.set_dim(like.get_dim()).set_stride(like.get_stride())
    return result.set_output(True).set_data_type(like.get_data_type())


def convolution(cudnn: Any, g: Any, batch: int, length: int) -> list[Any]:
    dims = (batch, 128, 14, 14), (128, 128, 3, 3), (1, 128, 1, 1)
    x, w, bias = (_input(g, *dim, order=(0, 2, 3, 1)) for dim in dims)
    return [x, w, bias, _stored(g.relu(g.bias(g.conv_fprop(x, w, [1, 1], [1, 1], [1, 1]), bias)), x)]


def matmul(cudnn: Any, g: Any, batch: int, length: int) -> list[Any]:
    a, b, bias = _input(g, 1, batch * length, 256), _input(g, 1, 256, 256, order=(0, 2, 1)), _input(g, 1, 1, 256)
    return [a, b, bias, _stored(g.gelu(g.bias(g.matmul(a, b), bias)), a)]


def layer_norm(cudnn: Any, g: Any, batch: int, length: int) -> list[Any]:
    x, scale, bias = (_input(g, rows, 256, 1, 1) for rows in (batch * length, 1, 1))
    epsilon = g.tensor_like(torch.ones(1, 1, 1, 1))
    y, _, _ = g.layernorm(cudnn.norm_forward_phase.INFERENCE, x, scale, bias, epsilon)
    return [x, scale, bias, epsilon, _stored(y, x)]


def attention(cudnn: Any, g: Any, batch: int, length: int) -> list[Any]:
    q, k, v = (_input(g, batch, 4, length, 64, order=(0, 2, 1, 3)) for _ in range(3))
    o, _ = g.sdpa(q, k, v, generate_stats=False, attn_scale=0.125, use_causal_mask=True)
    return [q, k, v, _stored(o, q)]


def attention_backward(cudnn: Any, g: Any, batch: int, length: int) -> list[Any]:
    operands = [_input(g, batch, 4, length, 64, order=(0, 2, 1, 3)) for _ in range(5)]
    stats = _input(g, batch, 4, length, 1, dtype=torch.float32)
    gradients = g.sdpa_backward(*operands, stats, attn_scale=0.125, use_causal_mask=True)
    return [*operands, stats, *map(_stored, gradients, operands)]


PROGRAMS: dict[str, Program] = {
    "Convolution, bias, ReLU": convolution,
    "Matmul, bias, GELU": matmul,
    "Layer norm": layer_norm,
    "Causal attention": attention,
    "Its backward pass": attention_backward,
}
FIRST: Sizes = (24, 512)
LATER: Sequence[Sizes] = ((20, 512), (31, 512), (24, 640), (3, 333), (9, 1000), (48, 384), (100, 768), (200, 300))
SAME_BUCKET: Sequence[Sizes] = ((23, 512), (22, 512), (21, 512))


def built(cudnn: Any, program: Program, sizes: Sizes, **options: Any) -> tuple[Any, list[Any]]:
    wide = cudnn.data_type.FLOAT
    g = cudnn.pygraph(intermediate_data_type=wide, compute_data_type=wide, **options)
    tensors = program(cudnn, g, *sizes)
    g.validate()
    g.build_operation_graph()
    g.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    g.check_support()
    g.build_plans()
    return g, tensors


def buffers_for(cudnn: Any, tensors: Sequence[Any]) -> dict[Any, torch.Tensor]:
    found = {}
    for each in tensors:
        dtype = cudnn.datatypes._cudnn_to_torch_data_type(each.get_data_type())
        device = "cpu" if each.get_is_pass_by_value() else "cuda"
        found[each] = torch.empty_strided(each.get_dim(), each.get_stride(), dtype=dtype, device=device).fill_(0.01)
    return found


def _ways_to_call(cudnn: Any, program: Program) -> dict[str, Callable[[], None]]:
    """Each makes `_CALLS` calls, of a graph so small that the GPU keeps up."""
    handle = cudnn.create_handle()
    g, tensors = built(cudnn, program, (2, 128), handle=handle)
    sets = [buffers_for(cudnn, tensors) for _ in range(_SETS)]
    workspace = torch.empty(max(1, g.get_workspace_size()), dtype=torch.uint8, device="cuda")
    addresses = {each.get_uid(): buffer.data_ptr() for each, buffer in sets[0].items()}

    def calls(packs: Sequence[Any], memory: Any) -> None:
        for pack in packs:
            g.execute(pack, memory, handle=handle)

    return {
        "same": functools.partial(calls, sets[:1] * _CALLS, workspace),
        "changing": functools.partial(calls, sets * (_CALLS // _SETS), workspace),
        "raw": functools.partial(calls, [addresses] * _CALLS, workspace.data_ptr()),
    }


def call_microseconds(modules: dict[str, Any], program: Program) -> dict[str, dict[str, float]]:
    """The modules take turns, and each one's best round counts."""
    ways = {side: _ways_to_call(cudnn, program) for side, cudnn in modules.items()}
    best: dict[str, dict[str, float]] = {side: {} for side in modules}
    for _ in range(_ROUNDS):
        for side, calls in ways.items():
            for way, run in calls.items():
                torch.cuda.synchronize()
                start = time.perf_counter()
                run()
                took = round((time.perf_counter() - start) / _CALLS * 1e6, 1)
                best[side][way] = min(took, best[side].get(way, took))
    return best


def build_milliseconds(cudnn: Any, program: Program) -> list[float]:
    """With a kernel cache, or without one where the module then has no engine."""
    handle = cudnn.create_handle()
    try:
        return _timed_builds(cudnn, program, LATER, handle=handle, kernel_cache=cudnn.create_kernel_cache())
    except cudnn.cudnnGraphNotSupportedError:
        return _timed_builds(cudnn, program, LATER, handle=handle)


def _timed_builds(cudnn: Any, program: Program, later: Sequence[Sizes], **options: Any) -> list[float]:
    """From `pygraph()` to the end of `build_plans` for each of the later sizes, once the first has been built."""
    times = []
    for sizes in (FIRST, *later):
        start = time.perf_counter()
        built(cudnn, program, sizes, **options)
        times.append(round((time.perf_counter() - start) * 1e3, 1))
    return times[1:]


def tables(rows: Sequence[Row]) -> str:
    ways = {"same": "The same tensors", "changing": "Changing tensors", "raw": "Raw addresses"}
    calls = [table_line(["`execute`, tridnn / NVIDIA", *ways.values()]), "|---|--:|--:|--:|"]
    builds = [table_line(["A new size, median / slowest", "tridnn", "NVIDIA", "tridnn, no cache"]), "|---|--:|--:|--:|"]
    for row in rows:
        times = row["call_us"]
        calls.append(table_line([row["program"], *(f"{times['tridnn'][w]} / {times['nvidia'][w]}" for w in ways)]))
        spans = (f"{statistics.median(each):,.1f} / {max(each):,.1f}" for each in row["build_ms"].values())
        builds.append(table_line([row["program"], *spans]))
    return "\n".join([*calls, "", *builds])


def main() -> None:
    import cudnn as nvidia

    options = saving.parse(argparse.ArgumentParser(prog="python -m benchmarks.pygraph", description=__doc__))
    modules, rows = {"tridnn": ours, "nvidia": nvidia}, []
    for title, program in PROGRAMS.items():
        builds = {side: build_milliseconds(cudnn, program) for side, cudnn in modules.items()}
        builds["tridnn without a cache"] = _timed_builds(ours, program, SAME_BUCKET)
        rows.append({"program": title, "build_ms": builds, "call_us": call_microseconds(modules, program)})
        saving.write(options.output, rows=rows)
    print(tables(rows))
    saving.save(options.output, frontend=nvidia.__version__, rows=rows)


if __name__ == "__main__":
    main()
