"""Short ways to describe test graphs, to run them with guarded buffers, and to get the right answer from torch."""

import os
import zlib
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import tridnn.frontend as fe
from tridnn.ops.program.device import Backend
from tridnn.ops.registry import ENGINES
from tridnn.ops.selection import choice_with

OTHER_ALGORITHMS = {"precomputed_gemm", "explicit_gemm", "direct", "winograd", "winograd_nonfused", "fft", "fft_tiling"}
GUARD_BYTES = 512
POISON = 0x7F  # as every byte of a float: NaN in fp16 and FP8, and over 1e38 otherwise


def golden(name):
    with np.load(Path(__file__).parents[1] / "golden" / f"{name}.npz") as arrays:
        return {key: torch.from_numpy(arrays[key]) for key in arrays}


def random(shape, dtype):
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    if dtype.is_floating_point:
        return torch.randn(shape, dtype=torch.float64).to(dtype)
    return torch.randint(0 if dtype == torch.uint8 else -128, 128, shape).to(dtype)


def strides_for(dim, layout):
    """`layout` is "nchw", "nhwc", "chwn", or one of the first two with "_gaps" (16-byte aligned) or "_odd"."""
    rank = len(dim)
    order = {"nchw": range(rank), "nhwc": [0, *range(2, rank), 1], "chwn": [*range(1, rank), 0]}[layout[:4]]
    strides, step = [0] * rank, 1
    for axis in reversed(order):
        strides[axis] = step
        step = step * dim[axis] + {"": 0, "_gaps": 16, "_odd": 3}[layout[4:]]
    return strides


def tensor(uid, shape, dtype=torch.float32, layout="nchw", **setters):
    """`shape` counts elements. The layouts "x4" and "x32" are NCHW_VECT_C. Other keywords name setters."""
    builder = fe.TensorBuilder().set_id(uid).set_data_type(dtype)
    if layout.startswith("x"):
        lanes = int(layout[1:])
        builder.set_dim([shape[0], shape[1] // lanes, *shape[2:]]).set_vector_count_and_dimension(lanes, 1)
    else:
        builder.set_dim(shape).set_stride(strides_for(shape, layout))
    return configured(builder, setters)


def virtual(uid, shape, dtype=torch.float32, layout="nchw"):
    return tensor(uid, shape, dtype, layout, virtual=True)


def configured(builder, setters):
    for name, value in setters.items():
        getattr(builder, f"set_{name}")(value)
    return builder.build()


def operation(kind, score_function=None, **setters):
    builder = fe.OperationBuilder(fe.OperationType[kind])
    return configured(builder.set_score_function(*score_function) if score_function else builder, setters)


def conv_desc(dtype=torch.float32, stride=(), dilation=(), pre=(), post=None, flip=False):
    compute_type = {torch.int8: torch.int32, torch.float64: torch.float64}.get(dtype, torch.float32)
    mode = fe.ConvolutionMode.CONVOLUTION if flip else fe.ConvolutionMode.CROSS_CORRELATION
    builder = fe.ConvDescBuilder().set_compute_type(compute_type).set_math_mode(mode).set_spatial_stride(stride)
    return builder.set_dilation(dilation).set_pre_padding(pre).set_post_padding(pre if post is None else post).build()


def conv(x, w, y, alpha=1.0, beta=0.0, **geometry):
    desc = conv_desc(w.data_type.dtype, **geometry)
    return operation("CONVOLUTION_FORWARD", x_desc=x, w_desc=w, y_desc=y, c_desc=desc, alpha=alpha, beta=beta)


def pointwise(mode, y, x, b=None, t=None, alpha=1.0, alpha2=1.0, **attributes):
    desc = configured(fe.PointwiseDescBuilder().set_mode(fe.PointwiseMode[mode]), attributes)
    ports = {"dx_desc": y, "dy_desc": b} if mode.endswith("_BWD") else {"y_desc": y, "b_desc": b, "t_desc": t}
    given = {name: port for name, port in ports.items() if port is not None}
    return operation("POINTWISE", pw_desc=desc, x_desc=x, alpha=alpha, alpha2=alpha2, **given)


def graph_of(handle, *operations):
    return fe.OperationGraphBuilder().set_handle(handle).set_operation_graph(operations).build()


def configs_of(graph):
    return fe.EngineHeuristicsBuilder().set_operation_graph(graph).build().engine_configs


def engine_of(graph, name):
    index = [engine.name for engine in ENGINES].index(name)
    return fe.EngineBuilder().set_operation_graph(graph).set_global_engine_idx(index).build()


def with_knobs(engine, **knobs):
    builder = fe.EngineConfigBuilder().set_engine(engine)
    for name, value in knobs.items():
        builder.set_knob_choice(name, value)
    return builder.build()


def plan_of(config):
    return fe.ExecutionPlanBuilder().set_engine_config(config).build()


def plans_of(graph, every_config=False):
    """Each engine's best config, exact and TF32. On a GPU, also one other, which varies from test to test.

    The other forward algorithms have tests of their own, and come here only as the first choice.
    """
    families = {}
    for config in configs_of(graph):
        if not families or OTHER_ALGORITHMS.isdisjoint(config.engine_names):
            families.setdefault((config.engine_names, config.numerical_notes), []).append(config)
    seed = zlib.crc32(os.environ.get("PYTEST_CURRENT_TEST", "").encode())
    for configs in families.values():
        if not (every_config or os.environ.get("TRIDNN_TEST_ALL_CONFIGS")):
            others = configs[1:] if graph.handle.description.backend is Backend.CUDA else []
            configs = [configs[0], *([others[seed % len(others)]] if others else [])]
        yield from map(plan_of, configs)


def plan_with(graph, engine, **knobs):
    """The best plan, except that this engine runs the groups that it serves, with these knobs."""
    config, device = configs_of(graph)[0], graph.handle.description
    (chosen,) = (each for each in ENGINES if each.name == engine)
    choices = tuple(
        choice_with(chosen, knobs, group, device) if isinstance(group.anchor, chosen.anchors) else choice
        for group, choice in zip(config.groups, config.choices, strict=True)
    )
    return plan_of(fe.EngineConfig(graph.handle, config.graph, choices, config.groups))


def uses_tf32(plan):
    return any(choice.uses_tf32 for choice in plan.engine_config.choices)


class Buffer:
    """Poisoned memory for a descriptor, between guard bands. Values go in and out in their logical shape."""

    def __init__(self, desc, device, values=None, shift=0):
        self.desc, dtype = desc, desc.data_type.dtype
        lanes = [desc.vector_count] if desc.vector_count > 1 else []
        shape, strides = [*desc.dim, *lanes], [*(s * desc.vector_count for s in desc.stride), *[1] * len(lanes)]
        span = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
        self.raw = torch.full(
            (2 * GUARD_BYTES + (span + shift) * dtype.itemsize,), POISON, dtype=torch.uint8, device=device
        )
        self.geometry = (shape, strides, GUARD_BYTES // dtype.itemsize + shift)
        self.data = self.raw.view(dtype).as_strided(*self.geometry)
        if values is not None:
            self.data.copy_(values.unflatten(1, (-1, *lanes)).movedim(2, -1) if lanes else values)

    def values(self):
        """Also asserts that nothing outside the tensor's own elements has changed."""
        outside = self.raw.clone()
        poison = torch.full((self.data.element_size(),), POISON, dtype=torch.uint8, device=outside.device)
        bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[self.data.element_size()]
        outside.view(bits).as_strided(*self.geometry).fill_(poison.view(bits)[0])
        assert (outside == POISON).all(), f"stray write around {self.desc.name}"
        return (self.data.movedim(-1, 2).flatten(1, 2) if self.desc.vector_count > 1 else self.data).cpu()


def run(plan, values):
    """Execute with logical values by descriptor, and return the outputs likewise. Numbers are bound as they are."""
    device, graph = plan.handle.device, plan.engine_config.graph
    numbers = {desc: value for desc, value in values.items() if desc.is_by_value}
    buffers = {desc: Buffer(desc, device, values.get(desc)) for desc in {*values, *graph.outputs} - numbers.keys()}
    workspace = Buffer(tensor(0, [max(1, plan.workspace_size)], torch.uint8), device)
    pack = fe.VariantPackBuilder().set_data_pointers({desc: b.data for desc, b in buffers.items()} | numbers)
    plan.execute(pack.set_workspace_pointer(workspace.data).build())
    workspace.values()
    return {desc: buffers[desc].values() for desc in graph.outputs}


def reference_conv(x, w, stride=1, dilation=1, pre=(), post=None, flip=False):
    """In float64. A GPU does the larger ones, if there is one."""
    spatial = x.ndim - 2
    pre = pre or [0] * spatial
    padding = [side for pair in reversed(list(zip(pre, post or pre, strict=True))) for side in pair]
    device = "cuda" if torch.cuda.is_available() and x.numel() > 2**18 else "cpu"
    x, w = F.pad(x.to(device).double(), padding), w.to(device).double()
    w = w.flip(list(range(2, w.ndim))) if flip else w
    return getattr(F, f"conv{spatial}d")(x, w, None, stride, 0, dilation, x.shape[1] // w.shape[1]).cpu()


def saturated(exact, dtype):
    return exact.round().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


def assert_matches(actual, exact, tf32=False, label="", summation=None):
    """Integers are equal to the rounded, saturated value. Floats are within one rounding, plus the sums' own error."""
    assert actual.shape == exact.shape
    if not actual.dtype.is_floating_point:
        expected = saturated(exact, actual.dtype) if exact.is_floating_point() else exact.to(actual.dtype)
        assert torch.equal(actual, expected), f"{label}: {(actual != expected).sum()} of {actual.numel()} differ"
        return
    summation = summation or (1e-13 if actual.dtype == torch.float64 else 5e-3 if tf32 else 2e-5)
    scale = exact.double().nan_to_num(0, 0, 0).square().mean().sqrt().item()
    info = torch.finfo(actual.dtype)
    torch.testing.assert_close(
        actual.double(),
        exact.double(),
        rtol=info.eps,
        atol=summation * scale + info.smallest_normal * info.eps,
        equal_nan=True,
        msg=lambda text: f"{label}: {text}",
    )


def check(graph, values, expected, every_config=False):
    """Run the graph on each engine and compare its outputs. Returns the plans."""
    plans = list(plans_of(graph, every_config))
    for plan in plans:
        results = run(plan, values)
        assert results.keys() == expected.keys()
        for desc, exact in expected.items():
            assert_matches(results[desc], exact, uses_tf32(plan), f"{desc.name} by {plan.engine_config.describe()}")
    return plans


def main_launches(plan):
    """The launches of a plan, less those that only repack an operand."""
    ids = plan.engine_config.graph.tensors
    return [launch for launch in plan.launches if any(tensor.id in ids for tensor in launch.writes)]


def short_graph(handle, function, *tensors):
    """Apply `function` to symbols for these tensors. Gives the graph, its data and what `function` returned."""
    g = fe.GraphBuilder(handle)
    data = {g.input_like(t): t for t in (t.to(handle.device) for t in tensors)}
    results = function(*data)
    return g.build(), data, results


def compute(handle, function, *tensors):
    """The output of `function`, which returns one output symbol, and the plan."""
    graph, data, y = short_graph(handle, function, *tensors)
    plan = graph.plan()
    return plan(data)[y].cpu(), plan


def check_short(handle, function, tensors, expected):
    """`function` returns output symbols, to be compared with `expected` on each engine. Returns the plans."""
    graph, data, symbols = short_graph(handle, function, *tensors)
    plans = list(plans_of(graph))
    for plan in plans:
        results = plan(data)
        for index, (symbol, exact) in enumerate(zip(symbols, expected, strict=True)):
            label = f"output {index} by {plan.engine_config.describe()}"
            assert_matches(results[symbol].cpu(), exact.detach().reshape(symbol.shape), uses_tf32(plan), label)
    return plans
