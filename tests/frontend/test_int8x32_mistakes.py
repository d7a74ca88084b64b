"""The mistakes that a newcomer makes with int8x32, and the cause and cure that each message must name."""

import re
import warnings

import pytest
import torch

import tridnn.frontend as fe
from tridnn.frontend import cli

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

N, C, SIZE = 2, 64, 4
INT8x32 = fe.TensorReordering.INT8x32
CONV = fe.ConvDescBuilder().set_compute_type(fe.DataType.INT32).set_pre_padding([1, 1]).set_post_padding([1, 1]).build()


def described(uid, dim, lanes=32):
    data_type = torch.int8 if uid in "xwy" else torch.float32
    return fe.TensorBuilder().set_id(uid).set_dim(dim).set_data_type(data_type).set_vector_count_and_dimension(lanes, 1)


class Layer:
    """relu(conv(x, w) + b), described rightly until a test changes one of its builders."""

    def __init__(self, K=128, lanes=32):
        out = [N, K // lanes, SIZE, SIZE]
        dims = {"x": [N, C // lanes, SIZE, SIZE], "w": [K, C // lanes, 3, 3], "b": [1, K // lanes, 1, 1], "y": out}
        self.builders = {uid: described(uid, dim, lanes) for uid, dim in dims.items()}
        self.builders |= {uid: described(uid, out, lanes).set_virtual() for uid in "ca"}
        self.data = {uid: torch.zeros(*dim, lanes, dtype=torch.int8) for uid, dim in dims.items()}
        self.data["b"] = torch.zeros(K)

    def __getitem__(self, uid):
        return self.builders[uid]

    def leave_undivided(self, uids):
        for uid in uids:
            self[uid].set_dim(self[uid].build().shape)

    def graph(self):
        x, w, b, y, c, a = (self[uid].build() for uid in "xwbyca")

        def pointwise(mode):
            desc = fe.PointwiseDescBuilder().set_mode(mode).build()
            return fe.OperationBuilder(fe.OperationType.POINTWISE).set_pw_desc(desc)

        convolve = fe.OperationBuilder(fe.OperationType.CONVOLUTION_FORWARD).set_c_desc(CONV)
        operations = [
            convolve.set_x_desc(x).set_w_desc(w).set_y_desc(c).build(),
            pointwise(fe.PointwiseMode.ADD).set_x_desc(c).set_b_desc(b).set_y_desc(a).build(),
            pointwise(fe.PointwiseMode.RELU_FWD).set_x_desc(a).set_y_desc(y).build(),
        ]
        return fe.OperationGraphBuilder().set_handle(fe.Handle("cpu")).set_operation_graph(operations).build()

    def run(self):
        self.graph().plan().execute(fe.VariantPackBuilder().set_data_pointers(self.data).build())


def saying(*parts):
    return ".*".join(map(re.escape, parts))


def refused(*parts):
    return pytest.raises(fe.BadParamError, match=saying(*parts))


def warned(*parts):
    return pytest.warns(UserWarning, match=saying(*parts))


@pytest.mark.parametrize("lanes", [4, 32])
def test_the_right_layer_runs_without_a_warning(lanes):
    Layer(lanes=lanes).run()


@pytest.mark.parametrize("order", fe.TensorReordering)
@pytest.mark.parametrize("K", [32, 128, 256, 1024])
def test_k_divided(K, order):
    layer = Layer(K)
    layer["w"].set_dim([K // 32, 2, 3, 3]).set_reorder_type(order)
    with refused("K counts single filters and is not divided by 32", f"set_dim([{K}, 2, 3, 3])"):
        layer.graph()


def test_k_divided_shows_in_the_reorder_call():
    w, data = described("w", [8, 2, 3, 3]).set_reorder_type(INT8x32).build(), Layer(256).data["w"]
    with refused("is not divided by 32", "set_dim([256, 2, 3, 3])"):
        fe.reorder_filter_and_bias_int8x32(None, w, CONV, data, data)


@pytest.mark.parametrize("lanes", [4, 32])
def test_no_dims_divided(lanes):
    layer = Layer(lanes=lanes)
    layer.leave_undivided("xwbyca")
    with refused(
        f"divide the channels by {lanes} in every vectorised descriptor",
        f"'x' needs set_dim([2, {C // lanes}, 4, 4])",
        f"'w' needs set_dim([128, {C // lanes}, 3, 3])",
    ):
        layer.graph()


def test_no_dims_divided_with_plain_virtual_tensors():
    layer = Layer()
    layer.leave_undivided("xwbyca")
    for uid in "bca":
        layer[uid].set_vector_count_and_dimension(1, -1)
    with refused("divide the channels by 32 in every vectorised descriptor", "'y' needs set_dim([2, 4, 4, 4])"):
        layer.graph()


@pytest.mark.parametrize("uid", "wbyca")
def test_one_tensor_undivided(uid):
    layer = Layer()
    dim = list(layer[uid].build().dim)
    layer.leave_undivided(uid)
    with refused("counts vectors", f"tensor '{uid}' needs set_dim({dim})"):
        layer.graph()


@pytest.mark.parametrize("uid", "bca")
def test_divided_but_not_vectorised(uid):
    layer = Layer()
    layer[uid].set_vector_count_and_dimension(1, -1)
    with refused(f"tensor '{uid}' counts vectors, add set_vector_count_and_dimension(32, 1)"):
        layer.graph()


def test_only_x_undivided_warns_at_build_and_is_refused_at_execute():
    layer, cure = Layer(), "tensor 'x' needs set_dim([2, 2, 4, 4])"
    layer.leave_undivided("x")
    with warned("32 groups", cure) as caught, refused("tensor 'x' has shape", cure):
        layer.run()
    assert [warning.filename for warning in caught] == [__file__]


def test_only_x_undivided_is_refused_at_build_where_the_groups_do_not_fit():
    x, w = described("x", [N, C, SIZE, SIZE]).build(), described("w", [8, 2, 3, 3]).build()
    convolve = fe.OperationBuilder(fe.OperationType.CONVOLUTION_FORWARD).set_c_desc(CONV).set_x_desc(x).set_w_desc(w)
    with refused("do not divide into 32 groups", "tensor 'x' needs set_dim([2, 2, 4, 4])"):
        convolve.set_y_desc(described("y", [N, 8, SIZE, SIZE], lanes=1).build()).build()


def test_a_real_layer_of_32_groups_does_not_warn():
    layer = Layer(1024)
    layer["x"].set_dim([N, 32, SIZE, SIZE])
    layer["w"].set_dim([1024, 1, 3, 3])
    layer.graph()


@pytest.mark.parametrize("uid", "xwy")
def test_strides_in_elements(uid):
    layer = Layer()
    cure = f"set_stride({list(layer[uid].build().stride)})"
    layer[uid].set_stride(layer.data[uid].stride()[:-1])
    with warned("strides count vectors of 32", cure), refused("count vectors of 32, not elements", cure):
        layer.run()


def test_strides_in_elements_of_a_flat_bias():
    layer = Layer()
    layer["b"].set_stride([128, 32, 32, 32])
    with warned("count vectors of 32"), refused("count vectors of 32, not elements"):
        layer.run()


def test_the_strides_of_the_unpacked_tensor():
    layer = Layer()
    layer["x"].set_stride(torch.empty(N, C, SIZE, SIZE).stride())
    with refused("count vectors of 32, not elements", "set_stride([32, 16, 4, 1])"):
        layer.run()


def test_strides_in_elements_of_a_reordered_filter():
    with refused("expected the packed [18, 9, 3, 1]", "count vectors of 32, not elements"):
        Layer()["w"].set_stride([576, 288, 96, 32]).set_reorder_type(INT8x32).build()


def test_a_slice_of_the_channels_does_not_warn():
    layer = Layer()
    layer.data["x"] = torch.zeros(N, 64, SIZE, SIZE, 32, dtype=torch.int8)[:, :2]
    layer["x"].set_stride([1024, 16, 4, 1])
    layer.run()


def test_data_that_is_not_packed():
    layer = Layer()
    layer.data["x"] = torch.zeros(N, C, SIZE, SIZE, dtype=torch.int8)
    with refused("to_vect_c(data, 32)"):
        layer.run()


def test_a_missing_set_virtual():
    layer = Layer()
    layer["c"].set_virtual(False)
    with refused("tensor 'c' is not bound", "both writes and reads tensor 'c';", "set_virtual()"):
        layer.run()


@pytest.mark.parametrize("uid", "xy")
def test_an_unbound_input_or_final_output_gets_no_hint(uid):
    layer = Layer()
    del layer.data[uid]
    with refused("is not bound") as caught:
        layer.run()
    assert "set_virtual" not in str(caught.value)


def test_reordering_through_an_unmarked_descriptor_warns_and_still_reorders():
    layer = Layer()
    w = torch.randint(-100, 100, layer.data["w"].shape, dtype=torch.int8)
    unmarked, marked = torch.empty_like(w), torch.empty_like(w)
    with warned("not marked INT8x32", "add set_reorder_type") as caught:
        fe.reorder_filter_and_bias_int8x32(None, layer["w"].build(), CONV, w, unmarked)
    assert [warning.filename for warning in caught] == [__file__]
    fe.reorder_filter_and_bias_int8x32(None, layer["w"].set_reorder_type(INT8x32).build(), CONV, w, marked)
    assert torch.equal(unmarked, marked)


def test_reordering_only_the_bias_needs_no_mark_on_the_filter():
    layer = Layer()
    with warnings.catch_warnings(record=True) as caught:
        fe.reorder_filter_and_bias_int8x32(None, layer["w"].build(), CONV, None, None, layer.data["b"], layer.data["b"])
    assert not caught


def test_the_demo_is_brief_unless_asked(capsys):
    assert cli.main(["demo", "--device", "cpu", "-v"]) == 0
    assert "Group 1:" in capsys.readouterr().out
    assert cli.main(["demo", "--device", "cpu"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 6
    assert lines[-1].startswith("OK")
