"""An int8 model stands in for the float one."""

import copy
import dataclasses
import inspect
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from small_models import EVALUATED_INFERENCE, Function, head, relative_error, settled, then, unit
from support.modes import MODES
from torch import nn

import tridnn.frontend as fe
from tridnn.frontend import int8
from tridnn.frontend.int8.passes.recipe import Recipe
from tridnn.frontend.pytorch.nodes import layer_name
from tridnn.frontend.pytorch.programs.architecture import Architecture, eval_copy
from tridnn.frontend.pytorch.programs.copies import copied

pytestmark = EVALUATED_INFERENCE


def images(count=4, size=8):
    return torch.randn(count, 3, size, size)


def in_float(model):
    """With no layer in int8, so that its results are those of the model. It has no example yet."""
    return int8.Int8Model(*Architecture.of(eval_copy(model)), Recipe({}, {}), "nhwc", False, None)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@dataclasses.dataclass
class Result:
    logits: torch.Tensor
    extra: object = None


class Several(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 1)

    def forward(self, pair, mask=None, *, gain=2.0, **more):
        y = self.conv(pair[0] + pair[1]["b"]) * gain
        return Result(y if mask is None else y * mask, [len(y), None, {"top": y.max(1)}, *more.values()])


def test_nested_arguments_and_results():
    model, pair, mask = Several(), (images(), {"b": images()}), torch.rand(8, 8) > 0.5
    packed = in_float(model)
    for args, kwargs in [([pair], {}), ([pair, mask], {"gain": 3}), ([], {"pair": pair, "other": mask})]:
        found, expected = packed(*args, **kwargs), model(*args, **kwargs)
        assert isinstance(found, Result)
        assert_same(vars(found), vars(expected))
        assert_same(found.extra[2]["top"].values, expected.extra[2]["top"].values)


def test_the_ways_to_spell_one_call_share_its_plan():
    packed, pair = in_float(Several()), (images(), {"b": images()})
    assert packed.plans(pair) == packed.plans(pair=pair, mask=None, gain=2.0) != packed.plans(pair, gain=2)


def test_the_signature_is_the_models_and_x_still_names_the_input():
    packed, x = in_float(nn.Conv2d(3, 4, 1)), images()
    assert list(inspect.signature(packed.forward).parameters) == ["input"]
    assert torch.equal(packed(x=x), packed(input=x))


@pytest.mark.parametrize("count", [0, 1, 5])
def test_any_batch_size_even_where_the_model_reads_it(count):
    model, x = then(lambda y: y.view(len(y), -1) / y.shape[0]), images(count, 6)
    found = int8.quantize(model, images(16))(x)
    assert found.shape == (count, 128)
    assert count == 0 or relative_error(found, model(x)) < 0.05


def test_a_sum_over_an_empty_batch():
    model = then(lambda y: y.sum(0))
    assert_same(in_float(model)(images(0)), torch.zeros(8, 6, 6))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_outputs_have_the_models_strides(memory_format):
    model, x = then(torch.relu), images().contiguous(memory_format=memory_format)
    assert int8.quantize(model, images())(x).stride() == model(x).stride()


def test_other_float_types_are_cast_on_the_way_in_and_out():
    packed, x = int8.quantize(then(lambda y: (y, y.argmax(1), y.double())), images()), images().half()
    found = packed(x)
    assert [y.dtype for y in found] == [torch.float16, torch.int64, torch.float64]
    assert relative_error(found[0], packed(x.float())[0]) < 2e-3


def test_writes_to_inputs_and_buffers_happen():
    def function(m, x):
        before = m.total
        m.calls.add_(1)
        m.total = m.total + x.mul_(2).sum()
        return m.conv(x) * m.calls, before

    model = Function(function, conv=nn.Conv2d(3, 4, 1))
    model.register_buffer("calls", torch.zeros(()))
    model.register_buffer("total", torch.zeros(()))
    packed, ours = in_float(model), images()
    theirs = ours.clone()
    for _ in range(3):
        assert_same(packed(ours), model(theirs))
    assert_same((ours, packed.state_dict()), (theirs, model.state_dict()))


def test_a_write_to_a_plain_attribute_is_refused():
    with pytest.raises(fe.NotSupportedError, match="register it as a buffer"):
        in_float(Function(lambda m, x: x * m.calls.add_(1), calls=torch.zeros(1)))(images())


def in_blocks(m, x):
    with torch.enable_grad(), torch.autocast("cpu"):
        y = m.conv(x)
    return y.float() + torch.tensor([1.0], device=x.device)


@pytest.mark.parametrize(
    "function",
    [
        in_blocks,
        lambda m, x: m.conv(x)[x[:, 0, 0, 0] > 0],
        lambda m, x: m.conv(F.pad(x, [1, 1, 2, 0], "circular")),
        lambda m, x: m.conv(x.clone()[0].unsqueeze_(0)),
        lambda m, x: x,
    ],
)
def test_odd_code_gives_the_models_result(function):
    model, x = Function(function, conv=nn.Conv2d(3, 4, 1), lock=threading.Lock()), images()
    torch.testing.assert_close(in_float(model)(x), model(x), rtol=0.02, atol=0.02)


def test_the_graph_has_named_weights_and_layers_and_no_bmm():
    model = Function(lambda m, x: m.block(x.transpose(1, 2)) @ m.block[0].weight, block=nn.Sequential(nn.Linear(8, 8)))
    architecture, tensors = Architecture.of(eval_copy(torch.compile(model, backend="eager")))
    trace = architecture.traced(architecture.call([images()], {}), {"block.0.bias": tensors["block.0.bias"]})
    graph = trace.module.graph
    products = [(layer_name(node), str(node.target)) for node in graph.nodes if "mm" in str(node.target)]
    assert products == [("block.0", "aten.addmm.default"), ("", "aten.mm.default")]
    weights = {node.meta["name"]: getattr(trace.module, node.target) for node in graph.find_nodes(op="get_attr")}
    assert weights["block.0.weight"].is_meta
    assert weights["block.0.bias"] is tensors["block.0.bias"]


@pytest.mark.parametrize("mode", MODES)
def test_the_callers_modes_change_nothing(mode):
    model, x = settled(nn.Sequential(unit(3, 4), head(4))), images().requires_grad_()
    with mode():
        packed = in_float(model)
        found = packed(x)
    assert not found.requires_grad
    assert_same((found, packed(x)), (model(x), model(x)))


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (torch.relu, fe.BadParamError, "expected a torch.nn.Module"),
        (nn.LazyConv2d(4, 1), fe.BadParamError, "weight belongs to a lazy module"),
        (then(lambda y: y if y.sum() > 0 else -y), fe.NotSupportedError, "torch cannot trace .* its submodules"),
        (then(lambda y: {y}), fe.NotSupportedError, "the model's result is a set"),
    ],
)
def test_a_model_that_cannot_be_traced_is_refused(model, error, message):
    with pytest.raises(error, match=message):
        in_float(model)(images())


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([torch.zeros(2, 5, 8, 8)], r"cannot take .* \[2, 5, 8, 8\].* 3 channels.* calibrated on .* \[4, 3, 8, 8\]"),
        ([images().to(torch.int8)], r"x is torch\.int8 on cpu, expected floats"),
        ([images().to("meta")], "is on meta, expected cpu"),
        ([images().to_sparse()], "x is sparse"),
        ([images().numpy()], "x is a ndarray, expected a tensor"),
        ([None], "no tensor"),
        ([images(), images()], r"do not fit the model's forward\(x\): too many"),
    ],
)
def test_a_bad_input_is_refused(args, message):
    packed = in_float(then(torch.relu))
    packed(images())
    with pytest.raises(fe.BadParamError, match=message):
        packed(*args)


def test_only_the_most_recent_shapes_keep_their_plans():
    packed = in_float(nn.Conv2d(3, 4, 1))
    packed.max_shapes = 2
    one, two, again, _ = (packed.plan(images(count)) for count in (1, 2, 1, 3))
    assert one is again is packed.plan(images(1))
    assert two is not packed.plan(images(2))


def test_several_plans_are_listed():
    packed = in_float(Function(lambda m, x: m.conv(m.conv(x).sort().values), conv=nn.Conv2d(3, 3, 1)))
    assert len(packed.plans(images())) == 2
    with pytest.raises(fe.NotSupportedError, match=r"2 plans.* plans\(\.\.\.\) lists them"):
        packed.plan(images())


def test_threads_call_it_with_new_and_known_shapes():
    model, batches = then(torch.relu), [images(1 + index % 4) for index in range(24)]
    packed, expected = in_float(model), list(map(model, batches))
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(packed, batches)), expected)


def test_it_works_inside_a_compiled_module():
    packed, x = int8.quantize(then(torch.relu), images()), images(3)
    outer = nn.Sequential(nn.Conv2d(3, 3, 1), packed, nn.Flatten())
    assert torch.equal(torch.compile(outer, backend="eager")(x), outer(x))
    assert torch.equal(torch.compile(packed, backend="eager")(x), packed(x))
    with pytest.raises(fe.NotSupportedError, match="be quantised again"):
        int8.quantize(outer, x)
    assert copied(outer, lambda _, tensor: tensor)[1] is packed


def test_a_state_dict_replaces_every_tensor():
    source, target = (nn.Sequential(int8.quantize(then(torch.relu), images())) for _ in range(2))
    x, state = images(), source.state_dict()
    assert not torch.equal(target(x), source(x))
    target.load_state_dict(state)
    assert torch.equal(target(x), source(x))
    assert target[0].report().error is None
    state["0.extra"], state["0.conv:scale"] = state.pop("0.conv.bias"), torch.ones(3)
    with pytest.raises(RuntimeError, match=r'(?s)Missing.*"0.conv.bias".*Unexpected.*"0.extra".*mismatch.*conv:scale'):
        target.load_state_dict(state)


def test_copies_and_pickles_need_no_code():
    model, x = then(lambda y: y / len(y)), images(3)
    model.lock = threading.Lock()
    packed = int8.quantize(model, images())
    torch.save(packed, buffer := io.BytesIO())
    unpickled = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
    for other in (unpickled, copy.deepcopy(packed), copy.deepcopy(unpickled).half()):
        assert torch.equal(other(x), packed(x))
    assert copy.deepcopy(packed).to("meta").device.type == "meta" != packed.device.type


def test_a_model_without_an_example_takes_its_first_call(tmp_path):
    packed = in_float(then(torch.relu))
    for use in (packed.report, lambda: packed.save(tmp_path / "model"), lambda: torch.save(packed, io.BytesIO())):
        with pytest.raises(fe.BadParamError, match="call it once, or pass example="):
            use()
    with pytest.raises(fe.BadParamError, match="cannot take"):
        packed(torch.zeros(3))
    packed(images())
    assert [layer.name for layer in packed.report()] == ["conv"]
