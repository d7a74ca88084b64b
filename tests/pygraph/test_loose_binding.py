"""Only a buffer's address counts, unless the buffer is known to be wrong."""

import ctypes

import numpy as np
import pytest
import torch
from script import DEVICE, packed_bits
from small_graphs import FLOAT, A, Linear, new_graph, poisoned, whole, workspace_for

from tridnn.frontend import cudnn

pytestmark = pytest.mark.usefixtures("handle")


def _shifted(array):
    """One element past an aligned address."""
    return torch.cat([array.flatten()[:1], array.flatten()])[1:]


_FORMS = {
    "address": lambda array: array.data_ptr(),
    "flat": torch.flatten,
    "bytes": lambda array: array.view(torch.uint8),
    "transposed": lambda array: array.mT,
    "first element": lambda array: array.flatten()[:1],
}


@pytest.mark.parametrize("is_aligned", [True, False])
@pytest.mark.parametrize("form", _FORMS)
def test_any_form_of_a_buffer(form, is_aligned):
    linear = Linear()
    linear.g.build(A)
    for _ in range(2):
        arrays = {uid: x if is_aligned else _shifted(x).view_as(x) for uid, x in linear.pack().items()}
        for _ in range(2):
            arrays[3].fill_(torch.nan)
            linear.g.execute({uid: _FORMS[form](x) for uid, x in arrays.items()}, workspace_for(linear.g).data_ptr())
            assert torch.equal(arrays[3], linear.expected)


def test_keys_of_every_kind():
    linear = Linear()
    a, b, y = linear.pack().values()
    linear.g.execute({None: None, "a": a, np.int64(2): b, linear.y: y, 99: 0}, 0)
    assert torch.equal(y, linear.expected)
    linear.g.execute([y.zero_(), b, a], tensor_uids=[3, 2, 1])
    assert torch.equal(y, linear.expected)


def test_the_private_ways_in():
    g, handle = (linear := Linear()).g, cudnn.create_handle()
    g.build(A)
    data = linear.pack()
    addresses = [data[uid].data_ptr() for uid in g._get_variant_pack_uids_sorted()]
    array = (ctypes.c_void_p * 3)(*addresses)
    for run in (
        lambda: g._execute(dict(zip(data, addresses, strict=True)), 0, handle),
        lambda: g._execute_with_ptrs(addresses, 0, handle),
        lambda: g._execute_with_raw_ptrs(ctypes.addressof(array), 3, 0, handle),
    ):
        data[3].zero_()
        run()
        assert torch.equal(data[3], linear.expected)


@pytest.mark.parametrize(
    ("buffer", "cause"),
    [
        (lambda: poisoned(511, dtype=torch.half), "'b' has 1022 bytes, expected 2048"),
        (lambda: poisoned(1024, dtype=torch.half)[1:], "has 2046 bytes"),
        (lambda: 0, "address is 0"),
        (lambda: [1.0], "list"),
        (lambda: torch.empty(1024, device="meta"), "meta"),
    ],
)
def test_a_wrong_buffer_is_refused_before_anything_runs(buffer, cause):
    linear = Linear(columns=64)
    linear.check()
    data = linear.pack() | {2: buffer()}
    with pytest.raises(ValueError, match=cause):
        linear.g.execute(data, 0)
    assert data[3].isnan().all()


def test_a_view_does_not_vouch_for_a_smaller_buffer_of_its_shape():
    data = (linear := Linear()).pack()
    linear.g.execute(data | {3: data[3].flatten()[:4]}, 0)
    with pytest.raises(ValueError, match="8 bytes"):
        linear.g.execute(data | {3: poisoned(4, dtype=torch.half)}, 0)


def test_a_missing_tensor():
    data = (linear := Linear()).pack()
    del data[2]
    with pytest.raises(ValueError, match="'b', whose uid is 2"):
        linear.g.execute(data, 0)


def _two_products():
    g = new_graph()
    x = g.tensor([1, 16, 16], uid=1)
    g.matmul(g.matmul(x, x), x).set_output(True).set_uid(2)
    g.build(A)
    return g


def test_the_workspace():
    g, x, y = _two_products(), whole(16, 16), poisoned(16, 16)
    with pytest.raises(ValueError, match=f"workspace has 4 bytes, expected {g.get_workspace_size()}"):
        g.execute({1: x, 2: y}, poisoned(1))
    memory = poisoned(g.get_workspace_size())
    for workspace in (None, memory, memory.data_ptr(), memory.data_ptr() + 1):
        g.execute({1: x, 2: y.zero_()}, workspace)
        assert torch.equal(y, x @ x @ x)


def test_an_output_over_an_input():
    g, x = _two_products(), whole(16, 16)
    expected = x @ x @ x
    g.execute({1: x, 2: x}, workspace_for(g))
    assert torch.equal(x, expected)


def test_an_output_over_a_part_of_its_input():
    g, memory = new_graph(), whole(5004)
    g.neg(g.tensor([5000], uid=1)).set_output(True).set_uid(2)
    expected = -memory[:5000]
    g.execute({1: memory, 2: memory[4:]})
    assert torch.equal(memory[4:], expected)


def test_two_outputs_in_one_place_are_refused():
    g = new_graph()
    x = g.tensor([8], uid=1)
    y, z = g.neg(x).set_output(True), g.abs(x).set_output(True)
    with pytest.raises(RuntimeError, match="shares memory"):
        g.execute({1: whole(8)} | dict.fromkeys((y, z), poisoned(8)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int32])
def test_a_host_scalar_is_read_at_each_call(dtype):
    g, scalar, x, y = new_graph(), torch.zeros(1, dtype=dtype), whole(8), poisoned(8)
    g.mul(g.tensor([8], uid=1), g.tensor_like(scalar).set_uid(2)).set_output(True).set_uid(3)
    for number, given in enumerate([scalar, scalar, scalar.data_ptr(), scalar.view(torch.uint8).numpy(), 6.0], 2):
        scalar.fill_(number)
        g.execute({1: x, 2: given, 3: y}, 0)
        assert torch.equal(y, x * number)


def test_a_mask_is_bits_unless_its_buffer_has_a_bool_for_each_element():
    g, x, mask = new_graph(), whole(3, 12), whole(3, 12) > 0
    tensors = [g.tensor([3, 12]), g.tensor([3, 12], data_type=torch.bool)]
    tensors.append(g.binary_select(tensors[0], g.neg(tensors[0]), tensors[1]).set_output(True))
    tensors.append(g.logical_not(tensors[1]).set_output(True).set_data_type(torch.bool))
    for form in (lambda flags: flags, lambda flags: packed_bits(flags.flatten().cpu()).to(DEVICE)):
        arrays = [x, form(mask), poisoned(3, 12), form(mask.clone())]
        g.execute(dict(zip(tensors, arrays, strict=True)))
        assert torch.equal(arrays[2], x.where(mask, -x))
        assert torch.equal(arrays[3], form(~mask))


def test_lengths_as_running_totals_and_offsets_in_tokens():
    """These and the statistics in base 2 are from later versions of NVIDIA's module."""
    g, totals, x = new_graph(torch.half), torch.tensor([0, 5, 17], dtype=torch.int32), whole(17, 2, 8).half() / 4
    starts = g.tensor([3, 1, 1, 1], data_type=torch.int32)
    layout = [2, 2, 12, 8], [192, 8, 16, 1]
    q = g.tensor(*layout, ragged_offset=starts, ragged_offset_multiplier=16)
    lengths = {"use_padding_mask": True, "cu_seq_len_q": starts, "cu_seq_len_kv": starts}
    o, stats = g.sdpa(q, q, q, generate_stats=True, stats_use_log2=True, **lengths)
    o.set_output(True).set_dim(layout[0]).set_stride(layout[1]).set_ragged_offset(starts).set_ragged_offset_multiplier(
        16
    )
    stats.set_output(True).set_data_type(FLOAT)
    data = {starts: totals.to(DEVICE), q: x, o: torch.zeros_like(x), stats: poisoned(2, 2, 12)}
    g.execute(data)
    for sample, (own, found) in enumerate(zip(x.double().split([5, 12]), data[o].split([5, 12]), strict=True)):
        scores = (own := own.transpose(0, 1)) @ own.mT
        torch.testing.assert_close(found.transpose(0, 1).double(), scores.softmax(-1) @ own, atol=2e-3, rtol=0)
        torch.testing.assert_close(data[stats][sample, :, : len(found)], scores.exp().sum(-1).log2().float())


@pytest.mark.gpu
def test_a_cpu_tensor_is_refused_on_a_gpu():
    data = (linear := Linear()).pack()
    with pytest.raises(ValueError, match="is on cpu"):
        linear.g.execute(data | {1: data[1].cpu()}, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("is_aligned", [True, False])
def test_work_is_queued_on_the_handles_stream(is_aligned):
    handle, stream = cudnn.create_handle(), torch.cuda.Stream()
    linear = Linear(handle=handle)
    data = linear.pack() | {1: torch.zeros_like(linear.arrays[0])}
    data = data if is_aligned else {uid: _shifted(x).view_as(x) for uid, x in data.items()}
    linear.g.execute(data, 0)
    torch.cuda.synchronize()
    cudnn.set_stream(handle, stream.cuda_stream)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        data[1].copy_(linear.arrays[0])
    linear.g.execute(data, 0)
    stream.synchronize()
    assert torch.equal(data[3], linear.expected)


@pytest.mark.gpu
def test_a_call_can_be_captured():
    g, x, y = _two_products(), whole(16, 16), poisoned(16, 16)
    handle, workspace, captured = cudnn.create_handle(), workspace_for(g), torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        cudnn.set_stream(handle, torch.cuda.current_stream().cuda_stream)
        g.execute({1: x, 2: y}, workspace, handle=handle)
    x.copy_(whole(16, 16))
    captured.replay()
    assert torch.equal(y, x @ x @ x)
