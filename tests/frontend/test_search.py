"""Heuristics, engines, knobs, tags, filters, errata, cuDNN's search calls and the plan cache."""

import json

import pytest
import torch
from support.graphs import (
    assert_matches,
    configs_of,
    conv,
    engine_of,
    graph_of,
    plan_of,
    reference_conv,
    short_graph,
    with_knobs,
)
from support.searching import assert_right, make_the_last_fastest, on_the_evaluator, operands, sabotage, small_graph

import tridnn.frontend as fe

NOTE = fe.NumericalNote


@pytest.fixture
def graph(handle):
    return small_graph(handle, taps=3)


def two_groups(handle):
    images, weights = torch.randn(1, 16, 6, 6).half(), torch.randn(32, 16, 1, 1).half()
    graph, data, y = short_graph(handle, lambda x, w: x.conv(w).softmax(-1).output(), images, weights)
    assert len(graph.groups) == 2
    return graph, data, y, reference_conv(images, weights).softmax(-1)


def test_modes(graph):
    a, b, instant, fallback = (
        fe.get_heuristics_list([fe.HeurMode[m]], graph) for m in ("A", "B", "INSTANT", "FALLBACK")
    )
    assert a == b == instant
    assert a[0] == graph.config()
    assert fallback == [config for config in a if config.choices[0].engine.portable]
    assert fallback == fe.EngineFallbackListBuilder().set_operation_graph(graph).build().fallback_list
    assert fe.get_heuristics_list(["heuristics_mode_a", "heuristics_fallback"], graph) == a
    with pytest.raises(fe.BadParamError, match="'mode_a', expected one of heuristics_instant"):
        fe.get_heuristics_list(["mode_a"], graph)


def test_exact_configs_come_before_tf32_and_transforms(handle):
    configs = configs_of(small_graph(handle, dtype=torch.float32, taps=3))
    tiers = [2 if c.numerical_notes & {NOTE.WINOGRAD, NOTE.FFT} else c.knobs[0].get("tf32", 0) for c in configs]
    assert tiers == sorted(tiers)
    assert set(tiers) == {0, 1, 2}


def test_an_engine_that_does_not_fit_says_why(handle):
    graph = small_graph(handle)
    with pytest.raises(fe.NotSupportedError, match=r"\(winograd\) does not run ConvFwd_: .*3"):
        engine_of(graph, "winograd")
    with pytest.raises(fe.NotSupportedError, match="it serves other operations"):
        engine_of(graph, "matmul")
    with pytest.raises(fe.BadParamError, match=f"expected at most {graph.engine_count - 1}"):
        fe.EngineBuilder().set_operation_graph(graph).set_global_engine_idx(graph.engine_count).build()


def test_knobs_set_the_launch(graph):
    engine = engine_of(graph, "implicit_gemm")
    knobs = {knob.name: knob for knob in engine.supported_knobs}
    assert (knobs["block_m"].min_value, knobs["block_m"].max_value) == (16, 256)
    config = with_knobs(engine, block_m=16, block_n=16, warps=8, stages=1)
    assert config not in engine.engine_configs
    plan = plan_of(config)
    assert (plan.launches[-1].grid, plan.launches[-1].block) == ((4, 1, 1), (256, 1, 1))
    assert "grid 4, block 256" in plan.explain()
    assert graph.config_from_tag(plan.tag) == config
    assert_right(plan)


@pytest.mark.parametrize(
    ("knobs", "error", "message"),
    [
        ({"tile": 1}, fe.BadParamError, "no knob 'tile', expected one of"),
        ({"block_m": 48}, fe.BadParamError, r"block_m is 48, expected one of \[16, 32"),
        ({"stages": True}, fe.BadParamError, "expected an integer"),
        ({"block_m": 256, "block_n": 256, "warps": 4}, fe.NotSupportedError, "registers"),
    ],
)
def test_bad_knobs(graph, knobs, error, message):
    with pytest.raises(error, match=message):
        with_knobs(engine_of(graph, "implicit_gemm"), **knobs)


def test_every_tag_parses_back(handle):
    for graph in (small_graph(handle, taps=3), small_graph(handle, dtype=torch.float32), two_groups(handle)[0]):
        for config in configs_of(graph):
            assert graph.config_from_tag(config.tag) == graph.config_from_tag(graph.tag + config.tag) == config
            assert all(name in config.tag for name in config.engine_names)


@pytest.mark.parametrize(
    ("tag", "message"),
    [
        ("", "does not start with"),
        ("Matmul_eng6_matmul", "does not start with"),
        ("eng0_direct", "expected _implicit_gemm"),
        ("eng999_implicit_gemm", "engine index is 999"),
        ("eng0_implicit_gemm_block_m=3", "block_m is 3"),
        ("eng0_implicit_gemm_eng0_implicit_gemm", "names 2 engine"),
    ],
)
def test_bad_tags(graph, tag, message):
    with pytest.raises(fe.BadParamError, match=message):
        graph.config_from_tag(tag)


def test_filters_reject_and_leave_their_source_whole(graph):
    configs = configs_of(graph)
    kept = fe.filter_configs(configs, fe.has_numerical_note(NOTE.WINOGRAD), fe.has_numerical_note(NOTE.FFT))
    assert {c.engine_names[0] for c in configs if c not in kept} == {"winograd", "winograd_nonfused", "fft"}
    assert configs == configs_of(graph)
    assert {config.memory for config in fe.filter_configs(configs, fe.exceeds_workspace(0))} == {0}
    (fft,) = engine_of(graph, "fft").engine_configs
    assert fe.exceeds_workspace(fft.workspace_size)(fft)
    assert not fe.exceeds_workspace(fft.memory)(fft)
    compiles = fe.has_behavior_note(fe.BehaviorNote.RUNTIME_COMPILATION)
    assert compiles(graph.plan()) == fe.is_available()
    with pytest.raises(fe.BadParamError, match=r"one of NumericalNote\."):
        fe.has_numerical_note(fe.BehaviorNote.RUNTIME_COMPILATION)


def test_the_limits_of_plan(graph):
    def all_but(name):
        return lambda config: config.engine_names != (name,)

    assert graph.config(workspace_limit=0).memory == 0
    assert graph.config(allow=[NOTE.FFT], reject=all_but("fft")).engine_names == ("fft",)
    with pytest.raises(fe.NotSupportedError, match="every config for ConvFwd was rejected"):
        graph.config(reject=all_but("fft"))
    with pytest.raises(fe.NotSupportedError, match=r"needs a workspace of \d+ bytes, past the limit of 16"):
        graph.config(reject=all_but("explicit_gemm"), workspace_limit=16)
    for name, value in {"reject": [all_but("fft")], "allow": NOTE.FFT, "workspace_limit": -1}.items():
        with pytest.raises(fe.BadParamError, match=f"{name} is"):
            graph.config(**{name: value})


def test_the_workspace_limit_counts_what_passes_between_groups(handle):
    graph = two_groups(handle)[0]
    needed = sum(tensor.nbytes for tensor in graph.groups[0].stored)
    assert graph.config(workspace_limit=needed).memory == needed
    with pytest.raises(fe.NotSupportedError, match="past the limit"):
        graph.config(workspace_limit=needed - 1)


@pytest.mark.parametrize("allowed", [False, True])
def test_tf32_follows_torch(handle, monkeypatch, allowed):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
    considered = []
    small_graph(handle, dtype=torch.float32).config(reject=considered.append)
    assert any(config.knobs[0].get("tf32") for config in considered) == allowed


def errata(**rule):
    return fe.Errata.from_json(json.dumps({"version": 1, "rules": [{"operation": "ConvFwd", "engine": 0} | rule]}))


@pytest.mark.parametrize(
    ("rule", "blocks"),
    [
        ({}, True),
        ({"engine": "implicit_gemm", "rule_id": "any text"}, True),
        ({"engine": "direct"}, False),
        ({"operation": "ConvFwd_Relu"}, False),
        ({"knob": ["block_m=128", "warps=4"]}, True),
        ({"knob": ["block_m=128", "warps=8"]}, False),
        ({"knob": ["block_m=12"]}, False),
        ({"input_shape": [-1, 16, 8, 6], "shape_format": "NCHW", "filter_shape": [32, -1, 3, 3]}, True),
        ({"input_shape": [1, 8, 6, 16], "shape_format": "NHWC", "filter_shape": [32, 16, 3, 3]}, True),
        ({"input_shape": [1, 8, 6, 16], "shape_format": "NHWC", "filter_shape": [32, 3, 3, 16]}, True),
        ({"input_shape": [1, 8, 6, 16], "shape_format": "NHWC", "filter_shape": [32, 16, 1, 1]}, False),
        ({"input_shape": [1, 16, 8, 6], "shape_format": "NCHW", "filter_shape": [32, 3, 3, 16]}, False),
        ({"input_shape": [1, 8, 6, 16], "shape_format": "NCHW"}, False),
        ({"filter_shape": [-1, -1, 1, 1]}, False),
        ({"tridnn_version_start": fe.__version__, "tridnn_version_end": -1}, True),
        ({"tridnn_version_end": fe.__version__}, False),
        ({"tridnn_version_start": "99.0.0"}, False),
        ({"engine": "implicit_gemm", "cudnn_version_start": 8000}, True),
    ],
)
def test_errata_rules(graph, rule, blocks):
    config = with_knobs(engine_of(graph, "implicit_gemm"), block_m=128, warps=4)
    assert errata(**rule)(config) == blocks


def test_errata_steer_a_plan_and_judge_one(graph):
    plan = graph.plan()
    rules = errata(engine=plan.engine_config.engine_names[0])
    assert rules(plan)
    assert graph.config(reject=rules).engine_names != plan.engine_config.engine_names


def test_errata_read_a_filter_shape_as_kcrs_in_either_format():
    shapes = {"input_shape": [-1] * 4, "filter_shape": [128, 64, 3, 3]}
    (rule,) = errata(shape_format="NHWC", **shapes).rules
    assert (rule,) == errata(shape_format="NCHW", **shapes).rules


@pytest.mark.parametrize(
    ("rule", "sign"),
    [
        (
            {"engine": 57, "knob": ["k2=4"], "cudnn_version_start": 8000, "cudnn_version_end": -1},
            "only cuDNN's versions",
        ),
        ({"engine": 1, "knob": ["k2=4", "k3=0"]}, "cuDNN's numbered knobs"),
        ({"engine": 57}, "the engine 57, and tridnn's end at"),
    ],
)
def test_a_rule_for_cudnn_is_ignored_with_a_warning(caplog, rule, sign):
    assert not errata(**rule).rules
    assert sign in caplog.text


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"engine": "gemm"}, "engine is 'gemm', expected an index or one of implicit_gemm"),
        ({"engine": 999, "tridnn_version_start": "0.1.0"}, "engine is 999"),
        ({"knobs": []}, "unknown key 'knobs'"),
        ({"knob": "warps=4"}, "expected a JSON array"),
        ({"knob": ["warps = 4"]}, "expected a name and a value"),
        ({"input_shape": [1, 2, 3, 4]}, "shape_format is None"),
        ({"tridnn_version_end": 100}, "expected a version such as"),
    ],
)
def test_bad_errata(rule, message):
    with pytest.raises(fe.BadParamError, match=f"errata rule 0.*{message}"):
        errata(**rule)


def test_errata_files(tmp_path, monkeypatch):
    monkeypatch.delenv("TRIDNN_ERRATA_JSON_FILE", raising=False)
    path = tmp_path / "errata.json"
    assert fe.load_errata() == fe.Errata()
    with pytest.raises(fe.BadParamError, match=r"errata\.json cannot be read: No such file"):
        fe.load_errata(path)
    path.write_bytes(b'\xef\xbb\xbf{"rules":\r\n[{"operation": "ConvFwd_", "engine": 0}]}\r\n')
    assert fe.load_errata(path) == errata()
    monkeypatch.setenv("TRIDNN_ERRATA_JSON_FILE", str(path))
    assert fe.load_errata(tmp_path / "other.json") == errata()


def first(count):
    return lambda graph: configs_of(graph)[:count]


def test_get_plan_keeps_the_order_of_its_sources(graph):
    a, b, c = configs_of(graph)[:3]
    generator = fe.EngineConfigGenerator([lambda _: [c], first(3)])
    assert generator.generate_engine_config(graph) == [c, a, b]
    assert [plan.engine_config for plan in generator.get_plan(graph, lambda config: config == a)] == [c, b]
    assert [plan.engine_config for plan in fe.EngineConfigGenerator().get_plan(graph, max_plans=1)] == [a]
    with pytest.raises(fe.BadParamError, match="a source cannot be called"):
        fe.EngineConfigGenerator([a])


def test_find_plan_sorts_by_time_and_drops_what_is_wrong(graph, monkeypatch):
    a, b, c = configs_of(graph)[:3]
    make_the_last_fastest(monkeypatch)
    sabotage(monkeypatch, lambda choice: choice == b.choices[0])
    generator = fe.EngineConfigGenerator([first(3)])
    assert [(plan.engine_config, plan.execution_time) for plan in generator.find_plan(graph)] == [(c, 0.01), (a, 0.02)]
    assert [plan.engine_config for plan in generator.find_plan(graph, budget=0)] == [a]
    assert generator.find_plan(graph, lambda _: True) == []


def test_a_plans_time_is_the_sum_of_its_groups(handle, monkeypatch):
    make_the_last_fastest(monkeypatch)
    graph, data, y, exact = two_groups(handle)
    plan = graph.plan()
    (timed,) = fe.time_sorted_plan([plan])
    assert (timed, timed.execution_time, plan.execution_time) == (plan, 0.02, None)
    assert_matches(timed(data)[y].cpu(), exact)
    with pytest.raises(fe.BadParamError, match="several graphs"):
        fe.time_sorted_plan([plan, small_graph(handle).config()])


def test_a_search_leaves_torchs_random_state_alone(any_handle):
    before = torch.get_rng_state()
    with torch.inference_mode():
        (plan,) = fe.time_sorted_plan([small_graph(any_handle).config()], fe.SamplingTechnique.TILL_STABLE)
    assert plan.execution_time > 0
    assert torch.equal(torch.get_rng_state(), before)


def test_find_plan_and_cache_waits_for_a_stable_winner(graph, monkeypatch):
    timings, cache = make_the_last_fastest(monkeypatch), fe.ExecutionPlanCache("layers")
    generator = fe.EngineConfigGenerator([first(2)])
    cache.set_saturation_count(2)
    sizes = [(generator.find_plan_and_cache(graph, cache), len(cache))[1] for _ in range(3)]
    assert (sizes, len(timings)) == ([0, 1, 1], 2)
    winner = cache.get_plan_from_cache(graph).engine_config
    assert winner == configs_of(graph)[1]
    assert generator.find_plan_and_cache(graph, cache, lambda config: config == winner).engine_config != winner
    with pytest.raises(fe.NotSupportedError, match="no config"):
        generator.find_plan_and_cache(graph, cache, lambda _: True)


@on_the_evaluator
def test_the_cache_is_keyed_on_the_whole_graph(any_handle):
    def variant(epilogue, padding=(0, 1)):
        images, weights = torch.ones(1, 2, 4, 4), torch.ones(2, 2, 3, 3)
        return short_graph(
            any_handle, lambda x, w: epilogue(x.conv(w, padding=[padding] * 2)).output(), images, weights
        )[0]

    def variants():
        epilogues = [fe.Symbol.relu, fe.Symbol.tanh, *(lambda y, n=n: y / n for n in (2.0, 3.0, float("nan")))]
        return [*map(variant, epilogues), variant(fe.Symbol.relu, (1, 0))]

    cache, plans = fe.ExecutionPlanCache(), []
    for graph in variants():
        assert cache.get_plan_from_cache(graph) is None
        plans.append(graph.plan())
        cache.add_plan_to_cache(graph, plans[-1])
        cache.add_plan_to_cache(graph, graph.plan())
    assert all(cache.get_plan_from_cache(graph) is plan for graph, plan in zip(variants(), plans, strict=True))
    with pytest.raises(fe.BadParamError, match="made for another graph"):
        cache.add_plan_to_cache(variants()[0], plans[1])


@on_the_evaluator
def test_the_cache_drops_the_graph_unused_for_longest(any_handle):
    a, b, c = (graph_of(any_handle, conv(*operands(), alpha=alpha)) for alpha in (1, 2, 3))
    cache = fe.ExecutionPlanCache(capacity=2)
    for graph in (a, b, c):
        cache.add_plan_to_cache(graph, graph.plan())
        cache.get_plan_from_cache(a)
    assert [cache.get_plan_from_cache(graph) is not None for graph in (a, b, c)] == [True, False, True]
    cache.clear()
    assert len(cache) == 0
