"""The layout algebra, NCHW_VECT_C and the int8x32 orders."""

import itertools

import pytest
import torch
from support.graphs import conv_desc, random, tensor

import tridnn.frontend as fe
from tridnn import layouts
from tridnn.layouts import Layout


@pytest.mark.parametrize("shape", [(2, 7), (2, 8, 5), (3, 33, 2, 4), (1, 4, 2, 3, 2), (0, 4, 2)])
@pytest.mark.parametrize("lanes", [4, 32])
def test_vect_c_pads_with_zeros_and_inverts(shape, lanes):
    plain = random(shape, torch.int8)
    packed = layouts.to_vect_c(plain, lanes)
    assert packed.is_contiguous()
    assert packed.shape == (shape[0], -(-shape[1] // lanes), *shape[2:], lanes)
    for channel in range(packed.shape[1] * lanes):
        lane = packed[:, channel // lanes, ..., channel % lanes]
        assert torch.equal(lane, plain[:, channel] if channel < shape[1] else torch.zeros_like(lane))
    assert torch.equal(layouts.from_vect_c(packed, shape[1]), plain)


def test_a_3d_filter_follows_cudnns_formula_with_the_taps_as_one_axis():
    K, C, window = 16, 64, (2, 3, 2)
    plain = random((K, C, *window), torch.int8)
    reordered = layouts.reorder_filter_int8x32(layouts.to_vect_c(plain, 32))
    k, c, tap = torch.meshgrid(torch.arange(K), torch.arange(C), torch.arange(12), indexing="ij")
    place = (
        (c // 32 * 12 + tap) * 32 * K + 256 * (k // 8) + 128 * (k % 2) + 16 * (c % 32 // 4) + 4 * (k % 8 // 2) + c % 4
    )
    assert torch.equal(reordered.flatten()[place], plain.flatten(2))
    assert torch.equal(layouts.from_vect_c(layouts.unreorder_filter_int8x32(reordered)), plain)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: layouts.reorder_filter_int8x32(torch.zeros(12, 1, 1, 1, 32, dtype=torch.int8)), "append 4 filters"),
        (lambda: layouts.reorder_filter_int8x32(torch.zeros(8, 32, 3, 3, dtype=torch.int8)), "to_vect_c"),
        (lambda: layouts.reorder_filter_int8x32(torch.zeros(8, 1, 1, 1, 32)), "expected torch.int8"),
        (lambda: layouts.reorder_bias_int8x32(torch.zeros(40)), "append 24 values of zeros to make K = 64"),
        (lambda: layouts.unreorder_bias_int8x32(torch.zeros(32).half()), "expected torch.float32"),
        (lambda: layouts.to_vect_c(torch.zeros(4), 4), r"expected \[N, C"),
        (lambda: layouts.to_vect_c(torch.zeros(4, 4), 0), "lanes is 0"),
        (lambda: layouts.from_vect_c(torch.zeros(1, 1, 4), 5), "channels is 5, expected at most 4"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(fe.BadParamError, match=message):
        call()


def test_equal_arrangements_are_equal_layouts():
    nhwc = Layout.strided([2, 32, 3, 5], [480, 1, 160, 32])
    assert Layout.strided([2, 1, 3, 5], [15, 999, 5, 1]).vectorize(1, 32) == nhwc
    assert nhwc.merge([[0, 2, 3], [1]]) == Layout.strided([30, 32], [32, 1])
    assert nhwc.split(1, 4).merge([[0], [1, 2], [3], [4]]) == nhwc
    assert nhwc.order == (0, 2, 3, 1)


def test_a_layout_that_overlaps_is_always_reported():
    for strides in itertools.product(range(8), repeat=2):
        layout = Layout.strided([3, 2], strides)
        addresses = layout.read(torch.arange(layout.span))
        assert layout.may_overlap or addresses.unique().numel() == 6
    assert not Layout.strided([3, 2], [7, 3]).may_overlap


@pytest.mark.filterwarnings("ignore:.*is not marked INT8x32")  # bare descriptors show that only the dim is consulted
class TestReorderCall:
    @staticmethod
    def call(handle, dim, *buffers, spatial=2):
        desc = fe.TensorBuilder().set_id("w").set_dim(dim).set_data_type(torch.int8).build()
        fe.reorder_filter_and_bias_int8x32(handle, desc, conv_desc(torch.int8, stride=[1] * spatial), *buffers)

    @pytest.mark.parametrize(
        ("dim", "spatial"), [([64, 2, 3, 2], 2), ([4, 16, 2, 3, 2], 2), ([64, 2, 3, 1, 2], 3), ([16, 4, 2, 1, 3, 2], 3)]
    )
    def test_every_rank_keeps_every_filter(self, handle, dim, spatial):
        w, bias = random([*dim, 32], torch.int8).to(handle.device), torch.randn(64, device=handle.device)
        w_out, bias_out = torch.zeros_like(w), torch.zeros_like(bias)
        self.call(handle, dim, w, w_out, bias, bias_out, spatial=spatial)
        assert torch.equal(w_out.flatten(), layouts.reorder_filter_int8x32(w.view(64, 2, 6, 32)).flatten())
        assert torch.equal(bias_out, layouts.reorder_bias_int8x32(bias))

    def test_either_source_may_be_absent(self):
        w, bias = random([32, 1, 1, 1, 32], torch.int8), torch.arange(32.0)
        w_out, bias_out = torch.zeros_like(w), torch.zeros_like(bias)
        self.call(None, [32, 1, 1, 1], None, w_out, bias, bias_out)
        assert (w_out.any(), bias_out.any()) == (False, True)
        self.call(None, [32, 1, 1, 1], w, w_out, None, None)
        assert w_out.any()

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ({"w_out": None}, "filter is given without a destination"),
            ({"bias_out": None}, "bias is given without a destination"),
            ({"K": 40}, "K = 40.*multiple of 32"),
            ({"K": 12}, "K = 12.*multiple of 8"),
            ({"spatial": 1}, "1 spatial axes"),
            ({"spatial": 3}, "rank 4, expected 5 or 6"),
            ({"bias": torch.zeros(33)}, r"shape \[33\]"),
            ({"w": torch.zeros(32, 32, 3, 3, dtype=torch.int8)}, r"expected \[32, 1, 3, 3, 32\]"),
            ({"bias_out": torch.zeros(64)[::2]}, "contiguous"),
        ],
    )
    def test_a_refused_call_writes_nothing(self, change, message):
        K = change.get("K", 32)
        w = random([K, 1, 3, 3, 32], torch.int8)
        buffers = {"w": w, "w_out": (kept := torch.zeros_like(w)), "bias": torch.ones(K), "bias_out": torch.zeros(K)}
        with pytest.raises(fe.BadParamError, match=message):
            self.call(
                None, [K, 1, 3, 3], *(change.get(k, v) for k, v in buffers.items()), spatial=change.get("spatial", 2)
            )
        assert not kept.any()

    def test_a_plan_reads_a_reordered_filter_with_a_group_axis(self):
        w = random([2, 8, 1, 2, 2, 32], torch.int8)
        builder = fe.TensorBuilder().set_id("w").set_dim(w.shape[:-1]).set_data_type(torch.int8)
        desc = builder.set_vector_count_and_dimension(32, 2).set_reorder_type(fe.TensorReordering.INT8x32).build()
        plain = w.movedim(-1, 3).flatten(2, 3).clone()
        fe.reorder_filter_and_bias_int8x32(None, desc, conv_desc(torch.int8), w, w)
        assert torch.equal(desc.layout.read(w), plain)


def test_the_reorder_mark_needs_a_size_that_the_order_can_hold():
    with pytest.raises(fe.BadParamError, match=r"tensor 'w' has K = 12.*append 4 filters"):
        tensor("w", [12, 32, 1, 1], torch.int8, "x32", reorder_type=fe.TensorReordering.INT8x32)
    with pytest.raises(fe.BadParamError, match=r"tensor 'b' has K = 16.*multiple of 32"):
        tensor("b", [1, 16, 1, 1], reorder_type=fe.TensorReordering.INT8x32)
