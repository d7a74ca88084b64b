"""Who gets the FP8 instructions, whose sums keep fewer digits. These tests plan for an H100, and run nothing on one."""

import json

import pytest
import torch
from support.graphs import configs_of, engine_of, graph_of, operation, run, tensor, with_knobs

import tridnn.frontend as fe
from tridnn.frontend.execution.engine_config import dump_config, parse_config
from tridnn.ops.program import tritons

pytestmark = pytest.mark.skipif(not tritons.installed(), reason="the Hopper engine declines")

NOTE = fe.NumericalNote.REDUCED_PRECISION_REDUCTION
FAST = fe.DataType.FAST_FLOAT_FOR_FP8
H100 = fe.Handle.for_target("h100")


def product(handle, compute_type, dtype=torch.float8_e4m3fn, size=2048):
    a, b, c = tensor("a", [1, size, size], dtype), tensor("b", [1, size, size], dtype), tensor("c", [1, size, size])
    desc = fe.MatMulDescBuilder().set_compute_type(compute_type).build()
    return graph_of(handle, operation("MATMUL", a_mat_desc=a, b_mat_desc=b, c_mat_desc=c, matmul_desc=desc)), (a, b, c)


def test_float_stays_exact_in_every_config():
    graph, _ = product(H100, fe.DataType.FLOAT)
    assert not any(NOTE in config.numerical_notes for config in (graph.config(), *configs_of(graph)))


def test_the_compute_type_or_allow_selects_them():
    assert NOTE in product(H100, FAST)[0].config().numerical_notes
    assert NOTE in configs_of(product(H100, FAST)[0])[0].numerical_notes
    assert NOTE in product(H100, fe.DataType.FLOAT)[0].config(allow=[NOTE]).numerical_notes


def test_they_can_be_rejected():
    config = product(H100, FAST)[0].config(reject=lambda config: NOTE in config.numerical_notes)
    assert NOTE not in config.numerical_notes


def test_two_consumers_are_refused_a_tile_in_strips_where_they_would_wait_for_each_other():
    engine = engine_of(product(H100, FAST)[0], "hopper_conv")
    with pytest.raises(fe.NotSupportedError, match="one consumer"):
        with_knobs(engine, block_m=64, block_n=256, consumers=2, warps=4, transposed=0, parts=1, fp8=1)


def test_other_operands_take_it_for_float():
    fast, exact = (product(H100, compute_type, torch.float16)[0].config() for compute_type in (FAST, torch.float32))
    assert fast.choices == exact.choices


@pytest.mark.parametrize(("compute_type", "allow"), [(FAST, []), (fe.DataType.FLOAT, [NOTE])], ids=["asked", "allowed"])
def test_a_saved_config_keeps_them(compute_type, allow):
    config = product(H100, compute_type)[0].config(allow=allow)
    loaded = parse_config(dump_config(config), H100)
    assert loaded.choices == config.choices
    assert loaded.graph.operations[0].desc.compute_type is compute_type


def test_a_config_saved_before_the_later_knobs_keeps_its_way_of_summing():
    saved = json.loads(dump_config(product(H100, FAST, size=8192)[0].config()))
    for knob in ("parts", "height", "fp8", "pairs", "pixels", "cluster_m", "cluster_n"):
        del saved["choices"][0]["knobs"][knob]
    (knobs,) = parse_config(json.dumps(saved), H100).knobs
    assert (knobs["parts"], knobs["fp8"]) == (1, 0)


def test_it_runs_on_any_device(any_handle):
    graph, (a, b, c) = product(any_handle, FAST, size=32)
    values = {desc: torch.randint(-3, 4, desc.shape).to(torch.float8_e4m3fn) for desc in (a, b)}
    assert torch.equal(run(graph.plan(), values)[c].double(), values[a].double() @ values[b].double())
