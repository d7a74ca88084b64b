"""torch's own samples of each operator that the backend takes, and their gradients, against eager torch.

A few samples of each run by default. With TRIDNN_TEST_ALL_SAMPLES=1 they all do.
"""

import functools
import itertools
import os
import random
from unittest import mock

import pytest
import torch
from small_models import on_evaluator
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from tridnn.frontend.pytorch import backend, region, reports, tracing
from tridnn.frontend.pytorch.importer import Imported, Policy
from tridnn.frontend.pytorch.rules import RULES

RUNS_ALL = bool(os.environ.get("TRIDNN_TEST_ALL_SAMPLES"))
FLOATS = (torch.float32, torch.float16)
NUMBERS = (*FLOATS, torch.int64)
ALL_TYPES = (*NUMBERS, torch.bool)


def namesakes(names, overload="default"):
    return {name: f"{name}.{overload}" for name in names.split()}


# Each table gives an OpInfo's name, without "nn.functional.", and the rules that its samples must reach.
VIEWS = {
    **namesakes("view permute t unsqueeze clone expand split_with_sizes"),
    **namesakes("transpose select", "int"),
    **namesakes("split unsafe_split slice", "Tensor"),
    "unbind": "unbind.int getitem",
    "squeeze": "squeeze.default squeeze.dim",
    "squeeze.multiple": "squeeze.dims",
    **dict.fromkeys(["reshape", "flatten", "chunk", "movedim"], ""),
}
OF_ALL_TYPES = {
    **VIEWS,
    **namesakes("cat stack repeat flip roll constant_pad_nd slice_scatter select_scatter index_select"),
    **namesakes("pixel_shuffle pixel_unshuffle logical_and logical_or logical_xor logical_not isnan isinf"),
    **namesakes("eq ne lt le gt ge", "Tensor"),
    **namesakes("cos erf exp expm1 log reciprocal rsqrt sigmoid sin sqrt tan tanh"),
    **dict.fromkeys(["double", "bool", "long", "tile", "pad.constant", "__getitem__"], ""),
    "div.no_rounding_mode": "div.Tensor",
    "where": "where.self",
    "masked_fill": "masked_fill.Scalar masked_fill.Tensor",
    "half": "_to_copy.default",
    "pad.reflect": "reflection_pad1d.default reflection_pad2d.default",
    "pad.replicate": "replication_pad1d.default replication_pad2d.default",
    "pad.replicate_negative": "",
}
OF_NUMBERS = {
    **namesakes("abs neg relu maximum minimum"),
    **namesakes("add sub rsub mul", "Tensor"),
}
OF_FLOATS = {
    **namesakes("ceil floor sign log1p silu gelu leaky_relu hardtanh hardsigmoid hardswish elu celu softplus mish"),
    **namesakes("mm addmm bmm amax amin embedding layer_norm group_norm batch_norm"),
    **namesakes("avg_pool2d avg_pool3d max_pool2d max_pool3d"),
    **dict.fromkeys(["selu", "relu6", "linear", "avg_pool1d", "max_pool1d", "interpolate.area"], ""),
    **dict.fromkeys(["adaptive_avg_pool1d", "adaptive_max_pool1d", "softmin", "addmm.decomposed"], ""),
    **{f"conv{kind}{count}d": "convolution.default" for kind in ("", "_transpose") for count in (1, 2, 3)},
    **{f"adaptive_avg_pool{count}d": f"_adaptive_avg_pool{count}d.default" for count in (2, 3)},
    **{f"adaptive_max_pool{count}d": "adaptive_max_pool" for count in (2, 3)},
    "square": "pow.Tensor_Scalar",
    "prelu": "_prelu_kernel.default",
    "mean": "mean.default mean.dim",
    "sum": "sum.default sum.dim_IntList",
    "softmax": "_softmax.default",
    "log_softmax": "_log_softmax.default",
    "interpolate.nearest": " ".join(f"upsample_nearest{count}d.default" for count in (1, 2, 3)),
    "interpolate.nearest-exact": " ".join(f"_upsample_nearest_exact{count}d.default" for count in (1, 2, 3)),
    "interpolate.linear": "upsample_linear1d.default",
    "interpolate.bilinear": "upsample_bilinear2d.default",
    "interpolate.trilinear": "upsample_trilinear3d.default",
    "interpolate.bicubic": "upsample_bicubic2d.default",
}
OF_TRUTH_VALUES = {**namesakes("bitwise_and bitwise_or bitwise_xor", "Tensor"), **namesakes("bitwise_not")}
TABLES = [(OF_ALL_TYPES, ALL_TYPES), (OF_NUMBERS, NUMBERS), (OF_FLOATS, FLOATS), (OF_TRUTH_VALUES, (torch.bool,))]
LISTED = {name: (rules.split(), types) for table, types in TABLES for name, rules in table.items()}

SLOPES = "hardtanh silu gelu mish sigmoid tanh leaky_relu softplus hardsigmoid hardswish elu"
WITHOUT_GRADIENT = namesakes("logical_and logical_or logical_xor logical_not isnan isinf eq ne lt le gt ge bool long")
GRADIENTS = {
    **{name: "" for name, (_, types) in LISTED.items() if torch.float32 in types and name not in WITHOUT_GRADIENT},
    "abs": "sgn.default",
    "pad.reflect": "reflection_pad1d_backward.default reflection_pad2d_backward.default",
    "pad.replicate": "replication_pad1d_backward.default replication_pad2d_backward.default",
    **{name: f"{name}_backward.default" for name in [*SLOPES.split(), "slice", "select", "avg_pool2d", "avg_pool3d"]},
    **{f"conv{kind}{count}d": "convolution_backward.default" for kind in ("", "_transpose") for count in (1, 2, 3)},
    **{f"adaptive_avg_pool{count}d": f"_adaptive_avg_pool{count}d_backward.default" for count in (2, 3)},
    **{f"max_pool{count}d": "max_pool_with_positions max_pool_backward" for count in (2, 3)},
    **{name: f"native_{name}.default native_{name}_backward.default" for name in ("layer_norm", "group_norm")},
    **{name: f"_{name}_backward_data.default" for name in ("softmax", "log_softmax")},
    **{name: rules.replace("d.", "d_backward.") for name, rules in OF_FLOATS.items() if "interpolate." in name},
    **dict.fromkeys(["mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "cross_entropy", "logsigmoid"], ""),
    **dict.fromkeys(["binary_cross_entropy", "binary_cross_entropy_with_logits", "instance_norm", "rms_norm"], ""),
    "relu": "threshold_backward.default",
    "batch_norm": """
        _native_batch_norm_legit_functional.default _native_batch_norm_legit.no_stats
        native_batch_norm_backward.default""",
    "nll_loss": """
        nll_loss_forward.default nll_loss_backward.default nll_loss2d_forward.default nll_loss2d_backward.default""",
}
"""The rules that each OpInfo's samples must reach in training."""
GRADIENTS_LEFT_TO_TORCH = {
    **dict.fromkeys(["embedding", "index_select", "__getitem__"], "they add at indices that may repeat"),
    **dict.fromkeys([f"adaptive_max_pool{count}d" for count in (1, 2, 3)], "the samples' windows differ in size"),
    "binary_cross_entropy": "the samples' targets need gradients too",
}

WITHOUT_OPINFO = {
    "tridnn's own": """
        tridnn.conv.default tridnn.softmax.default tridnn.pad_circular.default attention_result
        tridnn.attention.default tridnn.attention_backward.default tridnn.conv_backward_data.default
        tridnn.conv_backward_filter.default tridnn.conv_backward_bias.default tridnn.activation_backward.default
        tridnn.softmax_backward.default""",
    "test_training.py has its own, since they are random or need two operators": """
        dropout_mask native_dropout_backward.default normalized""",
    "its samples draw dropout, so test_torch_attention.py has its own": """
        scaled_dot_product_attention.default _safe_softmax.default""",
    "only the int8 passes make them": """
        affine int8__adaptive_avg_pool2d int8__adaptive_avg_pool3d int8__upsample_nearest_exact1d
        int8__upsample_nearest_exact2d int8__upsample_nearest_exact3d int8_adaptive_avg_pool1d
        int8_adaptive_avg_pool2d int8_adaptive_avg_pool3d int8_adaptive_max_pool int8_avg_pool1d int8_avg_pool2d
        int8_avg_pool3d int8_convolution int8_max_pool1d int8_max_pool2d int8_max_pool3d int8_mean int8_mm
        int8_upsample_bicubic2d int8_upsample_bilinear2d int8_upsample_linear1d int8_upsample_nearest1d
        int8_upsample_nearest2d int8_upsample_nearest3d int8_upsample_trilinear3d to_int8""",
    "the samples have tensors where these have numbers": """
        add.Scalar sub.Scalar rsub.Scalar mul.Scalar div.Scalar eq.Scalar ne.Scalar lt.Scalar le.Scalar gt.Scalar
        ge.Scalar clamp.default clamp_min.default clamp_max.default""",
    "tracing spells them as others": """
        relu6.default max_pool1d.default avg_pool1d.default adaptive_avg_pool1d.default adaptive_avg_pool2d.default
        adaptive_avg_pool3d.default""",
    "only tracing makes them": "alias.default detach.default _unsafe_view.default copy.default",
    "no sample has such operands": """
        reflection_pad3d.default replication_pad3d.default index.Tensor reflection_pad3d_backward.default
        replication_pad3d_backward.default""",
}


def rule_name(key):
    return str(key).removeprefix("aten.") if hasattr(key, "overloadpacket") else key.__name__


@functools.cache
def opinfos():
    with mock.patch("torch.backends.disable_global_flags"):  # or later tests could not set torch's switches
        from torch.testing._internal.common_methods_invocations import op_db  # which takes seconds

    return {info.full_name.removeprefix("nn.functional."): info for info in op_db}


def as_function(name, sample):
    """A sample as a function of tensors alone, and those tensors."""
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))

    def function(*tensors):
        given = iter(tensors)
        x, arguments, options = tree_unflatten([next(given) if torch.is_tensor(v) else v for v in leaves], structure)
        results = tree_leaves(opinfos()[name].op(x, *arguments, **options))
        # A view joins a plan only if something there reads it.
        return [torch.stack([y]) for y in results] if name in (*VIEWS, "__getitem__") else results

    return function, [leaf for leaf in leaves if torch.is_tensor(leaf)]


def imported(function):
    """As `torch.compile` would run it, without the time that Dynamo takes."""
    from torch._functorch.aot_autograd import aot_function

    def compiler(module, examples):
        def run(inputs):
            return Imported(module, inputs, Policy())(inputs)

        run._boxed_call = True
        return run

    def call(*tensors):
        with torch.no_grad(), tracing.traced_as(tracing._substitutes()):
            return aot_function(function, compiler)(*tensors)

    return call


def compare(function, tensors):
    """Returns the report. Where two roundings differ, tridnn's must be no further from float64 than torch's."""
    expected = function(*[x.clone() for x in tensors])
    token = reports._current.set(report := reports.Report())
    try:
        found = imported(function)(*tensors)
    finally:
        reports._current.reset(token)
    assert [(y.shape, y.dtype) for y in found] == [(y.shape, y.dtype) for y in expected]
    try:
        torch.testing.assert_close(found, expected, equal_nan=True)
    except AssertionError:
        exact = function(*tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, tensors))
        for ours, theirs, truth in zip(found, expected, exact, strict=True):
            if not (ours.is_floating_point() and (ours - truth).norm() <= 2 * (theirs - truth).norm()):
                raise
    return report


@pytest.fixture
def reached(monkeypatch):
    """The names of the rules that have added to a plan."""
    names, lowered = set(), region.lowered

    def noting(node, *rest):
        names.add(rule_name(node.target))
        return lowered(node, *rest)

    monkeypatch.setattr(region, "lowered", noting)
    return names


@on_evaluator
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", LISTED)
def test_samples(name, reached):
    """Sampling goes on until tridnn has run most of the samples, and the listed rules have been reached."""
    info, (rules, taken_types) = opinfos()[name], LISTED[name]
    types = [dtype for dtype in ALL_TYPES if info.supports_dtype(dtype, "cpu")]
    assert set(types) & set(taken_types)
    for dtype in types:
        samples = list(itertools.islice(info.sample_inputs("cpu", dtype, set_seed=False), None if RUNS_ALL else 200))
        random.Random(f"{name} {dtype}").shuffle(samples)
        lead = 0  # of the samples that tridnn ran over those that it left
        for sample in samples:
            function, tensors = as_function(name, sample)
            if "max_pool" in name and len(function(*tensors)) > 1:
                continue  # it asks for the indices, which only torch gives
            if name == "__getitem__" and any(index.dtype == torch.bool for index in tensors[1:]):
                continue  # only Dynamo traces a shape that the data decides
            try:
                report = compare(function, tensors)
            except Exception as error:
                error.add_note(f"in {dtype}, for {sample.summary()}")
                raise
            if report.placements and all(x.numel() for x in tensors):
                lead += 1 if report.plans and not report.left else -1
            is_enough = dtype not in taken_types or (lead > 0 and reached.issuperset(rules))
            if is_enough and not RUNS_ALL:
                break
        is_idle = getattr(torch, name, None) == dtype  # such as `long` of an int64 tensor
        if dtype in taken_types and not is_idle:
            assert lead > 0, f"most samples in {dtype} were left to torch"
    assert reached.issuperset(rules)


def compare_gradients(function, tensors):
    """In float64, for every input that OpInfo gives a gradient. Returns the report, if a result has one."""

    def step(run):
        inputs = [x.detach().clone().requires_grad_(x.requires_grad) for x in tensors]
        results = [y for y in run(*inputs) if y.requires_grad]
        slopes = [torch.arange(y.numel()).view(y.shape).sin().to(y.dtype) for y in results]
        leaves = [x for x in inputs if x.requires_grad]
        return results and [results, inputs, torch.autograd.grad(results, leaves, slopes, materialize_grads=True)]

    if not (expected := step(function)):
        return None
    graph = torch.fx.Graph()
    graph.output(graph.call_function(function, tuple(graph.placeholder(f"x{i}") for i in range(len(tensors)))))
    with reports._recording() as report:
        found = step(backend(torch.fx.GraphModule({}, graph), tensors))
    torch.testing.assert_close(found, expected, equal_nan=True)
    return report


@on_evaluator
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients(name, reached):
    info, rules, lead = opinfos()[name], GRADIENTS[name].split(), 0
    samples = info.sample_inputs("cpu", torch.float64, requires_grad=True, set_seed=False)
    samples = list(itertools.islice(samples, None if RUNS_ALL else 200))
    random.Random(name).shuffle(samples)
    for sample in samples:
        function, tensors = as_function(name, sample)
        if name == "__getitem__" and any(index.dtype == torch.bool for index in tensors[1:]):
            continue
        try:
            report = compare_gradients(function, tensors)
        except Exception as error:
            error.add_note(f"for {sample.summary()}")
            raise
        if report and report.placements and all(x.numel() for x in (*tensors, *function(*tensors))):
            lead += 1 if report.plans and not report.left else -1
        if abs(lead) > 2 and reached.issuperset(rules) and not RUNS_ALL:
            break
    assert (lead > 0) == (name not in GRADIENTS_LEFT_TO_TORCH)
    assert reached.issuperset(rules)


def test_every_rule_has_samples_or_is_named_as_having_none():
    sampled = {rule for rules, _ in LISTED.values() for rule in rules}
    sampled |= {rule for rules in GRADIENTS.values() for rule in rules.split()}
    excused = {rule for rules in WITHOUT_OPINFO.values() for rule in rules.split()}
    assert not sampled & excused
    assert sampled | excused == set(map(rule_name, RULES))
