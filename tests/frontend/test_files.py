"""Graphs and plans to and from JSON."""

import json
import math
from fractions import Fraction

import pytest
import torch
from support.graphs import configs_of, configured, graph_of, operation, pointwise, short_graph, tensor
from support.searching import assert_right, on_the_evaluator, small_graph

import tridnn.frontend as fe
from tridnn.frontend.storage import document


def load_graph(text, handle):
    return fe.OperationGraphBuilder().set_handle(handle).load_from_json(text)


def load_plan(text, handle):
    return fe.ExecutionPlanBuilder().set_handle(handle).load_from_json(text)


def test_values_that_json_has_no_word_for(handle):
    def function(x):
        return (x.clamp(-math.inf, 6) + math.inf).where(x > 0, x * math.nan).output()

    text = short_graph(handle, function, torch.ones(4))[0].json_representation
    json.loads(text, parse_constant=pytest.fail)
    loaded = load_graph(text, handle)
    assert loaded.json_representation == text
    assert {"inf", "nan"} <= {repr(t.const_value) for t in loaded.graph.tensors.values()}


def test_fractions_large_ids_and_reordered_filters(handle):
    x, y = tensor(0xD0D0CACA, [1, 2, 4, 4]), tensor(2**63 - 1, [1, 2, 6, 6], alignment=4)
    setters = {"resample_mode": fe.ResampleMode.NEAREST, "spatial_stride": [Fraction(2, 3)] * 2}
    desc = configured(fe.ResampleDescBuilder(), setters | {"spatial_dim": [1, 1], "post_padding": [Fraction(1, 2)] * 2})
    g = fe.GraphBuilder(handle)
    images, weights = (
        g.input([1, 1, 4, 4], torch.int8, lanes=32),
        g.input([32, 1, 3, 3], torch.int8, lanes=32, reordered=True),
    )
    images.conv(weights).output(torch.int8)
    for graph in (graph_of(handle, operation("RESAMPLE_FWD", resample_desc=desc, x_desc=x, y_desc=y)), g.build()):
        assert load_graph(graph.json_representation, handle) == graph


def test_a_loaded_plan_is_equal_and_right(any_handle):
    graph = small_graph(any_handle)
    plan = fe.ExecutionPlan(configs_of(graph)[:2][-1])
    loaded = load_plan(plan.json_representation, any_handle)
    assert loaded == plan
    assert load_graph(plan.json_representation, any_handle) == graph
    assert_right(loaded)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text), sort_keys=True, indent="\t"),
    ],
    ids=["BOM", "BOM and CRLF", "UTF-16", "sorted"],
)
@on_the_evaluator
def test_files_as_other_programs_save_them(any_handle, resave):
    graph = small_graph(any_handle)
    assert load_graph(resave(graph.json_representation), any_handle) == graph
    assert load_plan(resave(graph.plan().json_representation), any_handle) == graph.plan()


def test_a_graph_written_by_hand(handle):
    tensors = [{"id": uid, "dim": [2, 3], "data_type": "FLOAT"} for uid in "xy"]
    operations = [{"type": "POINTWISE", "desc": {"mode": "RELU_FWD"}, "x": 0, "y": 1}]
    text = json.dumps({"format": "tridnn.graph", "version": 1, "tensors": tensors, "operations": operations})
    assert load_graph(text, handle) == graph_of(handle, pointwise("RELU_FWD", tensor("y", [2, 3]), tensor("x", [2, 3])))


MISSING = object()
BAD, UNSUPPORTED = fe.BadParamError, fe.NotSupportedError
EDITS = [
    ("format", "onnx", BAD, "has the format 'onnx', expected 'tridnn.plan'"),
    ("format", MISSING, BAD, "names no format"),
    ("version", 2, UNSUPPORTED, "format version 2, and this tridnn reads up to 1; upgrade"),
    ("version", "1", BAD, "version is '1', expected an integer"),
    ("source", "print()", BAD, "unknown key 'source'"),
    ("tensors", {}, BAD, "tensors is a dict, expected a JSON array"),
    ("tensors", [{}] * 1000, BAD, "1000 tensors, more than its 1 operation"),
    ("tensors.0.dim", MISSING, BAD, r"tensors\[0\] lacks the key 'dim'"),
    ("tensors.0.dim.1", 16.5, BAD, r"tensors\[0\]: tensor 'x': dim\[1\] is 16.5"),
    ("tensors.0.id", "x; import os", BAD, "expected an integer or a single character"),
    ("tensors.1.data_type", "half", BAD, r"tensors\[1\]: data_type is 'half', expected .*HALF"),
    ("tensors.2.dim.1", 31, BAD, r"operations\[0\]: .*expected \[1, 32, 6, 4\]"),
    ("operations.0.type", "__import__", BAD, "type is '__import__', expected .*CONVOLUTION_FORWARD"),
    ("operations.0.type", "PAGED_CACHE_LOAD", UNSUPPORTED, "PAGED_CACHE_LOAD is not supported"),
    ("operations.0.x", -1, BAD, "x, a position in tensors, is -1"),
    ("operations.0.beta", "__import__('os')", BAD, "expected a real number"),
    ("operations.0.desc.dilation", [0, 1], BAD, r"dilation\[0\] is 0"),
    ("operations", [{}] * 20_001, UNSUPPORTED, "the limit is 20000"),
    ("choices", [], BAD, "names 0 engine"),
    ("choices.0.engine", "os.system", UNSUPPORTED, "the engine is 'os.system', expected one of"),
    ("choices.0", {"engine": "winograd", "knobs": {}}, UNSUPPORTED, "winograd does not run .* as a graph"),
    ("choices.0", {"engine": "implicit_gemm", "knobs": {"warps": "4)"}}, BAD, "warps is '4\\)', expected an integer"),
    ("choices.0.knobs.turbo", 1, BAD, "no knob 'turbo'"),
]


@pytest.mark.parametrize(("place", "value", "error", "message"), EDITS, ids=[edit[0] for edit in EDITS])
def test_an_unusable_plan_is_refused_with_the_cause(handle, place, value, error, message):
    content = parent = json.loads(small_graph(handle).plan().json_representation)
    *path, last = (int(step) if step.isdigit() else step for step in place.split("."))
    for step in path:
        parent = parent[step]
    parent[last] = value
    if value is MISSING:
        del parent[last]
    with pytest.raises(error, match=message):
        load_plan(json.dumps(content), handle)


@on_the_evaluator
def test_text_that_is_no_plan(any_handle, tmp_path):
    graph = small_graph(any_handle)
    text = graph.plan().json_representation
    for given, message in {
        graph.json_representation: "has the format 'tridnn.graph'",
        text.replace('"version": 1', '"version": 1, "version": 1'): "'version' appears twice",
        b"\xff\xfe\xfd": "not valid JSON",
        "[]": "names no format",
        tmp_path: "read the file first",
    }.items():
        with pytest.raises(BAD, match=message):
            load_plan(given, any_handle)
    for length in range(len(text.rstrip())):
        with pytest.raises(BAD, match=r"not valid JSON: .*line \d+"):
            load_plan(text[:length], any_handle)


def test_limits_on_size_and_nesting(handle, tmp_path):
    with pytest.raises(BAD, match="names no format"):
        load_graph("[" * document.MAX_DEPTH + "]" * document.MAX_DEPTH, handle)
    for depth in (document.MAX_DEPTH + 1, 100_000):
        for text in ("[" * depth + "]" * depth, '{"a":' * depth + "1" + "}" * depth):
            with pytest.raises(UNSUPPORTED, match="nested deeper than the limit of 32 levels"):
                load_graph(text, handle)
    with (path := tmp_path / "huge.json").open("wb") as file:
        file.truncate(document.MAX_BYTES + 1)
    with pytest.raises(UNSUPPORTED, match=r"huge\.json: .* longer than the limit of 67108864 bytes"):
        fe.load_errata(path)


@on_the_evaluator
def test_a_prepared_plan_is_not_saved_without_its_data(any_handle):
    graph, data, _ = short_graph(any_handle, lambda x: x.relu().output(), torch.ones(4))
    with pytest.raises(BAD, match="a prepared plan holds data"):
        _ = graph.plan().prepare(data).json_representation
