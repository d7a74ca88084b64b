"""The module's names, its tensors, and the steps from a graph to its plans."""

import json

import pytest
import torch
from small_graphs import FLOAT, HALF, A, Linear, new_graph, poisoned, whole, workspace_for

from tridnn.frontend import cudnn

pytestmark = pytest.mark.usefixtures("handle")


def test_the_versions_that_it_stands_for():
    assert (cudnn.__version__, cudnn.backend_version(), cudnn.backend_version_string()) == ("1.23.0", 91900, "9.19.0")


def test_enums_behave_as_nvidias():
    first = cudnn.diagonal_alignment.TOP_LEFT
    assert (first.name, first.value, int(first), str(first)) == ("TOP_LEFT", 0, 0, "diagonal_alignment.TOP_LEFT")
    assert first
    assert first != 0
    assert first.BOTTOM_RIGHT is cudnn.diagonal_alignment.BOTTOM_RIGHT
    assert not issubclass(cudnn.cudnnGraphNotSupportedError, RuntimeError)


def test_handles():
    handle = cudnn.create_handle()
    assert cudnn.get_stream(handle) == 0
    cudnn.set_stream(handle=handle, stream=1234)
    assert cudnn.get_stream(handle) == 1234
    cudnn.destroy_handle(handle)
    with pytest.raises(RuntimeError, match="destroyed"):
        cudnn.pygraph(handle=handle)


def test_a_tensor_is_mutable_until_the_graph_is_built():
    linear = Linear()
    assert (linear.y.get_dim(), linear.y.get_name()) == ([], "relu::OUT_0")
    linear.g.validate()
    assert (linear.y.get_dim(), linear.y.get_stride(), linear.y.get_data_type()) == ([1, 32, 16], [512, 16, 1], HALF)
    linear.y.set_stride([512, 1, 32]).set_data_type(torch.float32)
    linear.g.build(A)
    linear.y.set_stride([512, 16, 1])
    data = linear.pack() | {3: poisoned(16, 32)}
    linear.g.execute(data, workspace_for(linear.g))
    assert torch.equal(data[3].T, linear.expected[0].float())
    assert linear.g.query_tensor_attributes_of_uid(3).get_stride() == [512, 1, 32]
    assert json.loads(repr(linear.y))["data_type"] == "FLOAT"


def test_uids_skip_those_that_are_taken():
    g = new_graph()
    a, b, c = g.tensor([4], [1], uid=0), g.tensor([4], [1], uid=2), g.tensor([4], [1])
    y = g.add(g.mul(a, b), c).set_output(True)
    assert y.get_uid() == 0
    g.build()
    assert [each.get_uid() for each in (a, b, c, y)] == [0, 2, 1, 3]
    assert g.get_execution_plan_count() == 0


def test_an_output_does_not_take_an_expanded_operands_strides():
    g = new_graph()
    y = g.add(g.tensor([4, 8], [1, 4]), g.tensor([4, 8], [0, 1])).set_output(True)
    g.validate()
    assert y.get_stride() == [1, 4]


def test_tensor_like():
    g = new_graph()
    scalar = g.tensor_like(torch.ones(1, 1, dtype=torch.half))
    assert (scalar.get_is_pass_by_value(), scalar.get_data_type(), scalar.get_dim()) == (True, HALF, [1, 1])
    copy = g.tensor_like(g.tensor([2, 3], [1, 2], name="first", uid=5), name="second")
    assert (copy.get_stride(), copy.get_name(), copy.get_uid()) == ([1, 2], "second", 0)


def _image(g, **options):
    return g.tensor([2, 8, 4, 4], [128, 1, 32, 8], **options)


def _sdpa(g, **options):
    q = g.tensor([1, 2, 8, 8], [128, 64, 8, 1], HALF)
    return g.sdpa(q, q, q, **{"generate_stats": False} | options)[0]


def _stored(result):
    return result.set_dim([1, 2, 8, 8]).set_stride([128, 64, 8, 1])


_MISTAKES = {
    "no padding": (lambda g: g.conv_fprop(_image(g), _image(g)), ValueError, "padding"),
    "no dim": (lambda g: g.conv_dgrad(_image(g), _image(g), [0, 0], [1, 1], [1, 1]), ValueError, "dim of .*DX"),
    "no stride for O": (_sdpa, ValueError, "dim of .*::O"),
    "a repeated uid": (lambda g: g.add(_image(g, uid=7), _image(g, uid=7)), RuntimeError, "uid 7"),
    "a bad permutation": (lambda g: g.transpose(_image(g), [0, 1, 1, 3]), RuntimeError, "permutation"),
    "unlike sizes": (lambda g: g.matmul(_image(g), g.tensor([2, 8, 5, 4]), name="mm"), RuntimeError, "matmul 'mm'"),
    "a virtual input": (lambda g: g.relu(_image(g, is_virtual=True)), ValueError, "no earlier operation writes"),
    "an array for a tensor": (lambda g: g.relu(3), TypeError, "relu: input"),
    "an unknown keyword": (lambda g: g.relu(_image(g), slope=1), TypeError, "slope"),
    "a text for a dim": (lambda g: g.tensor("abc", [1]), TypeError, "dim"),
    "two bands": (lambda g: _sdpa(g, use_causal_mask=True, diagonal_band_right_bound=1), RuntimeError, "same bound"),
    "no word on statistics": (lambda g: _sdpa(g, generate_stats=None), RuntimeError, "generate_stats"),
    "padding without lengths": (lambda g: _stored(_sdpa(g, use_padding_mask=True)), ValueError, "seq_len_q"),
    "certain dropout": (lambda g: _sdpa(g, dropout=(1.0, _image(g), _image(g))), ValueError, "probability is 1"),
}


@pytest.mark.parametrize("title", _MISTAKES)
def test_mistakes_raise_what_cudnn_raises(title):
    (record, kind, cause), g = _MISTAKES[title], new_graph()
    with pytest.raises(kind, match=cause):  # noqa: PT012
        record(g).set_output(True)
        g.validate()


def test_a_graph_without_outputs():
    g = new_graph()
    g.relu(_image(g))
    with pytest.raises(ValueError, match="set_output"):
        g.build(A)
    assert "set_output" in cudnn.get_last_error_string()


def test_a_name_never_reaches_the_kernels():
    g, name = new_graph(), "'\"\n); import os #"
    x = g.tensor([8], [1], name=name)
    y = g.neg(x, name=name).set_output(True)
    data = {name: whole(8), y: poisoned(8)}
    g.execute(data)
    assert torch.equal(data[y], -data[name])


def test_the_plans_can_be_run_by_index():
    g = (linear := Linear()).g
    g.validate()
    g.build_operation_graph()
    g.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.B, cudnn.heur_mode.FALLBACK])
    g.check_support()
    g.build_plans(cudnn.build_plan_policy.ALL)
    count = g.get_execution_plan_count()
    assert len({g.get_plan_name_at_index(index) for index in range(count)}) == count > 1
    for index in range(count):
        data = linear.pack()
        g.execute_plan_at_index(data, poisoned(g.get_workspace_size_plan_at_index(index)), index)
        assert torch.equal(data[3], linear.expected)
    with pytest.raises(RuntimeError, match=f"has {count} execution plan"):
        g.build_plan_at_index(count)


def test_engines_and_knobs():
    g, refusals = (linear := Linear()).g, []
    g.build()
    for engine in range(g.get_engine_count()):
        try:
            (knob,) = g.get_knobs_for_engine(engine)
        except RuntimeError as refusal:
            refusals.append(str(refusal))
            continue
        g.create_execution_plan(engine, {knob.type: knob.max_value})
        with pytest.raises(RuntimeError, match="KERNEL_CFG is"):
            g.create_execution_plan(engine, {knob.type: knob.max_value + knob.stride})
    assert refusals
    assert g.get_execution_plan_count() == g.get_engine_count() - len(refusals)
    g.build_plans()
    linear.check()


def test_a_barred_plan_keeps_its_index():
    g = (linear := Linear()).g
    g.build(A)
    first = g.get_plan_name_at_index(0)
    g = (linear := Linear()).g
    g.create_execution_plans(A)
    g.deselect_engines([first])
    g.build_plans()
    assert g.get_plan_name_at_index(0) == first
    with pytest.raises(cudnn.cudnnGraphNotSupportedError, match="its name has"):
        g.build_plan_at_index(0)
    linear.check()


@pytest.mark.parametrize(
    ("method", "argument", "cause"),
    [
        ("select_numeric_notes", [cudnn.numerical_note.FFT], "lacks the note FFT"),
        ("deselect_behavior_notes", [cudnn.behavior_note.RUNTIME_COMPILATION], "has the note RUNTIME_COMPILATION"),
        ("select_behavior_notes", [cudnn.behavior_note.SUPPORTS_CUDA_GRAPH_NATIVE_API], "lacks the note"),
        ("deselect_workspace_greater_than", -1, "bytes of workspace"),
    ],
)
def test_barring_every_plan_says_why(method, argument, cause):
    g = Linear().g
    g.create_execution_plans(A)
    getattr(g, method)(argument)
    with pytest.raises(cudnn.cudnnGraphNotSupportedError, match=cause):
        g.check_support()


def test_usual_filters_leave_a_plan():
    g = (linear := Linear(sm_count=4)).g
    g.create_execution_plans(A)
    g.deselect_numeric_notes([cudnn.numerical_note.NONDETERMINISTIC, cudnn.numerical_note.DOWN_CONVERT_INPUTS])
    g.deselect_workspace_greater_than(0)
    g.build_plans()
    assert g.get_workspace_size() == 0
    assert g.get_behavior_notes() == [cudnn.behavior_note.RUNTIME_COMPILATION]
    linear.check()


def test_a_built_graph_takes_no_more_operations():
    linear = Linear()
    linear.g.build(A)
    linear.g.neg(linear.y).set_output(True).set_data_type(FLOAT)
    with pytest.raises(RuntimeError, match="after the graph was built"):
        linear.g.build(A)
