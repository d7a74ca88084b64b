"""Tensors as users hold them give the clean result, or a message that names the cause."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.graphs import assert_matches, compute, graph_of, pointwise, tensor

import tridnn.frontend as fe
from tridnn import layouts


def in_inference_mode(t):
    with torch.inference_mode():
        return t.clone()


# Each gives a tensor of t's shape. The first and the third axis have extent 1.
WRITABLE = {
    "sliced": lambda t: F.pad(t, [1, 2, 0, 0, 3, 1])[:, 3:-1, :, 1:-2],
    "stepped": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "offset": lambda t: F.pad(t.flatten(), [1, 0])[1:].view(t.shape),
    "transposed": lambda t: t.transpose(1, 3).contiguous().transpose(1, 3),
    "odd strides on axes of size 1": lambda t: t.as_strided(t.shape, [3, t.stride(1), 0, 1]),
    "parameter": torch.nn.Parameter,
    "with a gradient function": lambda t: t.requires_grad_() * 1,
    "made in inference mode": in_inference_mode,
}
READABLE = WRITABLE | {
    "expanded": lambda t: t[:, :1].expand(t.shape),
    "overlapping windows": lambda t: t.as_strided(t.shape, [1, 1, 1, 1]),
}


def doubles(handle, *shapes):
    return [torch.randn(shape, dtype=torch.float64).to(handle.device) for shape in shapes]


def plain(t):
    return t.detach().cpu().clone(memory_format=torch.contiguous_format)


@pytest.mark.parametrize("held", READABLE)
def test_inputs(any_handle, held):
    x, w, dy = map(READABLE[held], doubles(any_handle, [1, 5, 1, 9], [1, 5, 1, 3], [1, 1, 1, 7]))
    leaves = [plain(t).requires_grad_() for t in (x, w)]
    y = F.conv2d(*leaves)
    dx, dw = torch.autograd.grad(y, leaves, plain(dy))
    classic = fe.classic
    assert_matches(classic.convolution_forward(x, w).cpu(), y.detach())
    assert_matches(classic.convolution_backward_data(dy, w).cpu(), dx)
    assert_matches(classic.convolution_backward_filter(x, dy).cpu(), dw)
    assert_matches(classic.softmax_forward(x, 3).cpu(), plain(x).softmax(3))
    assert torch.equal(layouts.from_vect_c(layouts.to_vect_c(x, 4), 5), x)


@pytest.mark.parametrize("held", READABLE)
def test_prepared_inputs(any_handle, held):
    x, w = map(READABLE[held], doubles(any_handle, [1, 5, 1, 9], [1, 5, 1, 3]))
    g = fe.GraphBuilder()
    images, weights = g.input_like(x), g.input_like(w)
    y = images.conv(weights).output()
    with torch.inference_mode():
        actual = g.build().plan().prepare({weights: w})({images: x})[y]
    assert_matches(actual.cpu(), F.conv2d(plain(x), plain(w)))


@pytest.mark.parametrize("held", WRITABLE)
def test_outputs(any_handle, held):
    x, w, y = doubles(any_handle, [1, 5, 1, 9], [4, 5, 1, 3], [1, 4, 1, 7])
    y = WRITABLE[held](y)
    memory = y.detach().as_strided([y.untyped_storage().nbytes() // 8], [1], 0)
    expected = plain(memory)
    expected.as_strided(y.shape, y.stride(), y.storage_offset()).add_(F.conv2d(x.cpu(), w.cpu()))
    assert fe.classic.convolution_forward(x, w, y, beta=1) is y
    assert_matches(plain(memory), expected)


@pytest.mark.parametrize("held", sorted(READABLE.keys() - WRITABLE.keys()))
def test_an_output_that_overlaps_itself_is_refused(handle, held):
    x, w, y = doubles(handle, [1, 5, 1, 9], [4, 5, 1, 3], [1, 4, 1, 7])
    before = y.clone()
    with pytest.raises(fe.BadParamError, match="gives several elements one address"):
        fe.classic.convolution_forward(x, w, READABLE[held](y))
    assert torch.equal(y, before)


def test_any_two_views_of_a_buffer_are_right_or_refused(any_handle):
    """A call that runs has an output that is the input itself or shares no element with it."""
    strides, outcomes = ([3, 1], [6, 1], [6, 2], [1, 2]), set()
    for read, written in itertools.product(strides, repeat=2):
        x, y = (tensor(uid, [2, 3], stride=stride, alignment=4) for uid, stride in (("x", read), ("y", written)))
        plan = graph_of(any_handle, pointwise("NEG", y, x)).plan()
        for offset in range(13):
            memory, expected = torch.arange(1.0, 25, device=any_handle.device), torch.arange(1.0, 25)
            try:
                plan({x: memory.as_strided([2, 3], read, 6), y: memory.as_strided([2, 3], written, offset)})
            except fe.BadParamError as error:
                outcomes.add(str(error)[:46])
            else:
                source, destination = expected.as_strided([2, 3], read, 6), expected.as_strided([2, 3], written, offset)
                assert torch.equal(source, destination) or not set(source.flatten().tolist()) & set(
                    destination.flatten().tolist()
                )
                destination.copy_(-source)
                outcomes.add("ran")
            assert torch.equal(memory.cpu(), expected)
    assert outcomes == {"ran", "output tensor 'y' shares memory with tensor 'x"}


def negation(handle):
    return graph_of(handle, pointwise("NEG", tensor("y", [4]), tensor("x", [4]))).plan()


@pytest.mark.parametrize("start", [0, 4])
def test_a_tensor_whose_storage_was_freed_is_refused(handle, start):
    plan, data = negation(handle), torch.ones(8, device=handle.device)[start : start + 4]
    data.untyped_storage().resize_(0)
    for call in (plan, plan.prepare):
        with pytest.raises(fe.BadParamError, match="tensor 'x' has no memory of its own"):
            call({"x": data})


def test_a_tensor_inside_vmap_is_refused(handle):
    plan = negation(handle)
    with pytest.raises(fe.BadParamError, match=r"tensor 'x' has no memory .* torch\.func"):
        torch.vmap(lambda row: plan({"x": row})["y"])(torch.ones(2, 4, device=handle.device))


def test_autograd_notices_that_a_saved_tensor_was_overwritten(any_handle):
    leaf = torch.ones(4, device=any_handle.device, requires_grad=True)
    saved = leaf.exp()
    negation(any_handle)({"x": leaf, "y": saved})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


def test_an_empty_batch_is_a_no_op(handle):
    x, w, dy = doubles(handle, [0, 4, 9], [6, 4, 3], [0, 6, 7])
    assert fe.classic.convolution_forward(x, w).shape == dy.shape
    assert fe.classic.convolution_forward(x, w, dy, beta=1) is dy
    assert fe.classic.convolution_backward_data(dy, w).shape == x.shape
    assert torch.equal(fe.classic.convolution_backward_filter(x, dy), torch.zeros_like(w))
    assert fe.classic.softmax_forward(x).shape == fe.classic.softmax_backward(x, x).shape == x.shape
    assert layouts.from_vect_c(layouts.to_vect_c(x, 32), 4).shape == x.shape


def test_a_tensor_without_axes_is_one_element(any_handle):
    assert compute(any_handle, lambda x: (x * 3).output(), torch.tensor(2.0))[0].tolist() == [6]


USES_OF_DIMS = {
    "dim": lambda dims: tensor("x", [9, 9], dim=dims).dim,
    "stride": lambda dims: tensor("x", [1, 1], stride=dims).stride,
    "dilation": lambda dims: fe.ConvDescBuilder().set_dilation(dims).build().dilation,
    "window": lambda dims: (
        fe.ResampleDescBuilder().set_resample_mode(fe.ResampleMode.MAXPOOL).set_spatial_dim(dims).build().window_dim
    ),
    "input": lambda dims: fe.GraphBuilder().input(dims, torch.float32).shape,
    "reshape": lambda dims: fe.GraphBuilder().input([6], torch.float32).reshape(dims).shape,
    "pool": lambda dims: fe.GraphBuilder().input([1, 1, 6, 6], torch.float32).max_pool(dims).shape[:1:-1],
    "padding": lambda dims: tuple(
        n // 2 for n in fe.classic.convolution_forward_output_dim([1] * 4, [1] * 4, padding=dims)[2:]
    ),
}


@pytest.mark.parametrize("use", USES_OF_DIMS)
def test_what_serves_as_dims(use):
    for dims in ([2, 3], (2, 3), torch.Size([2, 3]), range(2, 4), np.array([2, 3]), [np.int8(2), np.uint64(3)]):
        found = USES_OF_DIMS[use](dims)
        assert found == (2, 3)
        assert set(map(type, found)) == {int}
    for dims in ([2.0, 3], [True, 3], [np.True_, 3], np.array([2.0, 3]), {2, 3}, {2: 2, 3: 3}, "23", np.array(2), None):
        with pytest.raises(fe.BadParamError, match=r"expected an integer|expected a sequence|or numbers"):
            USES_OF_DIMS[use](dims)
