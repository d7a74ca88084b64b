"""`pytorch.attention`, and torch's attention in the backend."""

import pytest
import torch
import torch.nn.functional as F
from backend_checks import check, compiled, operators
from small_models import on_evaluator
from torch import nn

import tridnn.frontend as fe
from tridnn.frontend import pytorch


def leaves(*shapes, device="cpu", dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]


def assert_same(ours, theirs, inputs, **tolerances):
    dy = torch.randn_like(theirs)
    found, expected = ((y, *torch.autograd.grad(y, inputs, dy)) for y in (ours, theirs))
    torch.testing.assert_close(found, expected, **tolerances)


@on_evaluator
@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 4)], {}),
        ([(5, 8), (7, 8), (7, 8), (5, 7)], {"scale": -0.3}),
        ([(3, 5, 8), (3, 7, 8), (3, 7, 8)], {"is_causal": True}),
        ([(2, 2, 3, 5, 8), (2, 1, 3, 7, 8), (1, 2, 1, 7, 8), (2, 1, 1, 7)], {}),
        ([(2, 9, 5, 8), (2, 3, 7, 8), (2, 1, 7, 8), (9, 1, 7)], {"enable_gqa": True}),
        ([(2, 1, 5, 8), (1, 3, 7, 8), (2, 3, 7, 8)], {}),
        ([(2, 3, 5, 8), (2, 3, 5, 8), (2, 3, 5, 8)], {"attn_mask": torch.eye(5, dtype=torch.bool).roll(1, 0).triu()}),
        ([(0, 3, 5, 8), (0, 3, 7, 8), (0, 3, 7, 8)], {}),
        ([(2, 3, 5, 8), (2, 3, 0, 8), (2, 3, 0, 8)], {}),
    ],
    ids=str,
)
def test_it_matches_torch_with_its_gradients(shapes, options):
    inputs = leaves(*shapes)
    assert_same(pytorch.attention(*inputs, **options), F.scaled_dot_product_attention(*inputs, **options), inputs)


def test_the_kernels_train_in_float32_without_tf32(handle):
    q, k, v = inputs = leaves(*[(2, 3, 20, 16)] * 3, device=handle.device, dtype=torch.float32)
    exact = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True).float()
    assert_same(pytorch.attention(q, k, v, is_causal=True), exact, inputs, atol=1e-5, rtol=1e-5)


@on_evaluator
def test_dropout_and_the_keywords_have_the_right_gradients():
    def function(q, k, v, bias, sink):
        torch.manual_seed(3)
        options = {"alignment": fe.DiagonalAlignment.BOTTOM_RIGHT, "left_bound": 3, "kv_lengths": torch.tensor([4, 2])}
        return pytorch.attention(q, k, v, bias, 0.3, True, enable_gqa=True, alibi=True, sink=sink, **options)

    assert torch.autograd.gradcheck(function, leaves((2, 2, 3, 2), (2, 1, 4, 2), (2, 1, 4, 2), (3, 4), (2,)))


@on_evaluator
def test_each_call_drops_other_weights():
    q, v = torch.zeros(1, 4, 50, 8), torch.eye(50).expand(1, 4, 50, 50)
    first, second = (pytorch.attention(q, q, v, dropout_p=0.25) for _ in range(2))
    assert first.unique().tolist() == pytest.approx([0, 1 / 50 / 0.75])
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.02)
    assert not torch.equal(first, second)


@on_evaluator
def test_pages():
    q, pool = leaves((2, 2, 1, 8), (5, 2, 3, 8))
    table = torch.tensor([[4, 0], [1, 3]])
    whole = pool[table].transpose(1, 2).flatten(2, 3)
    o = pytorch.attention(q, pool, pool, k_pages=table, v_pages=table)
    torch.testing.assert_close(o, F.scaled_dot_product_attention(q, whole, whole))
    with pytest.raises(fe.NotSupportedError, match="over pages has no gradient"):
        o.sum().backward()


@on_evaluator
def test_a_ragged_batch_trains():
    inputs, offsets = leaves(*[(1, 2, 12, 8)] * 3), torch.tensor([0, 3, 3, 10])
    options = {"q_offsets": offsets, "kv_offsets": offsets, "max_queries": 7, "max_keys": 7}
    parts = zip(*(x.split([3, 7, 2], 2)[:2] for x in inputs), strict=True)
    theirs = torch.cat([F.scaled_dot_product_attention(*part, is_causal=True) for part in parts], 2)
    assert_same(pytorch.attention(*inputs, is_causal=True, **options), F.pad(theirs, (0, 0, 0, 2)), inputs)


@torch.no_grad()
def test_compiled_it_still_clears_the_rows_that_no_sample_has(handle):
    def function(q, offsets):
        return pytorch.attention(q, q, q, q_offsets=offsets, kv_offsets=offsets, max_queries=7, max_keys=7) + 1

    q, offsets = torch.randn(1, 2, 12, 8, device=handle.device), torch.tensor([0, 3, 10], device=handle.device)
    assert (compiled(function)(q, offsets)[:, :, 10:] == 1).all()
    assert operators(pytorch.report(compiled(function), q, offsets).left) == ["attention_result"]


@on_evaluator
@torch.no_grad()
def test_a_softmax_between_linear_layers_still_takes_any_batch(tmp_path):
    model, x = nn.Sequential(nn.Linear(32, 10), nn.Softmax(-1), nn.Linear(10, 32)).eval(), torch.randn(3, 32)
    pytorch.export(model, x, tmp_path / "router.bundle", batch=(2, 4))
    torch.testing.assert_close(pytorch.load(tmp_path / "router.bundle", device="cpu")(x[:2]), model(x[:2]))


@on_evaluator
def test_it_follows_autocast():
    inputs = leaves(*[(1, 2, 5, 8)] * 3, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = pytorch.attention(*inputs), F.scaled_dot_product_attention(*inputs)
    assert_same(ours, theirs, inputs, atol=0.05, rtol=0.02)


@on_evaluator
def test_it_is_compiled_for_inference_and_for_training():
    def function(q, k, v):
        return pytorch.attention(q, k, v, is_causal=True, left_bound=2)

    inputs = leaves(*[(2, 3, 5, 8)] * 3)
    assert_same(torch.compile(function, backend="aot_eager", fullgraph=True)(*inputs), function(*inputs), inputs)
    report = check(function, *(x.detach() for x in inputs), dynamic=True)
    assert (len(report.plans), operators(report.left)) == (1, [])
    dropping, q = compiled(lambda q: pytorch.attention(q, q, q, dropout_p=0.5)), inputs[0].detach()
    assert not torch.equal(dropping(q), dropping(q))


@on_evaluator
@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(2, 4, 5, 8), (2, 2, 5, 8), (2, 2, 5, 8)], {}, "4, 2 and 2 heads; pass enable_gqa=True"),
        ([(2, 4, 5, 8), (2, 3, 5, 8), (2, 3, 5, 8)], {"enable_gqa": True}, "expected a divisor of q's 4"),
        ([(2, 4, 5, 8), (3, 4, 5, 8), (3, 4, 5, 8)], {}, "do not broadcast"),
        ([(8,), (5, 8), (5, 8)], {}, r"query has shape \[8\]"),
        ([(5, 8), (5, 8), (5, 8), (3, 5)], {}, r"expected each axis as in \[1, 1, 5, 5\] or 1"),
        ([(5, 8)] * 3, {"kv_lengths": [5]}, "kv_lengths is a list, expected a value of type Tensor"),
        ([(5, 8)] * 3, {"q_offsets": torch.zeros(2, 2), "max_queries": 2}, r"expected \[batch \+ 1\]"),
        ([(5, 8)] * 3, {"max_keys": 6.0}, "given as 6.0, expected an integer"),
        ([(5, 8), (0, 8), (5, 8)], {}, "expected at least one element"),
        ([(5, 8)] * 3, {"is_causal": True, "right_bound": 1}, "right_bound is 1"),
    ],
    ids=str,
)
def test_refusals(shapes, options, message):
    with pytest.raises(fe.BadParamError, match=message):
        pytorch.attention(*leaves(*shapes), **options)


VARIANTS = {
    "plain": lambda q, k, v: F.scaled_dot_product_attention(q, k, v),
    "causal": lambda q, k, v: F.scaled_dot_product_attention(q, k[:, :, :16], v[:, :, :16], is_causal=True, scale=0.1),
    "grouped": lambda q, k, v: F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], enable_gqa=True),
    "bias": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, q[:1, :1, :, :24].contiguous()),
    "mask": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, k[:, :1, None, :, 0] > 0),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_the_backend_takes_torchs_attention(any_handle, name):
    inputs = torch.randn(3, 2, 24, 4, 32, device=any_handle.device).half().transpose(2, 3).unbind()
    ours = compiled(VARIANTS[name])
    exact = VARIANTS[name](*(x.double() for x in inputs))
    torch.testing.assert_close(ours(*inputs).double(), exact, atol=3e-3, rtol=0)
    report = pytorch.report(ours, *inputs)
    assert "scaled_dot_product_attention" in operators(report.taken)
    assert (len(report.plans), operators(report.left)) == (1, [])


def test_the_backend_takes_float32_at_its_full_precision(any_handle):
    inputs = torch.randn(3, 2, 24, 4, 32, device=any_handle.device).transpose(2, 3).unbind()
    ours = compiled(VARIANTS["plain"])
    exact = VARIANTS["plain"](*(x.double() for x in inputs))
    torch.testing.assert_close(ours(*inputs).double(), exact, atol=3e-6, rtol=0)
    assert operators(pytorch.report(ours, *inputs).left) == []


@pytest.mark.gpu
def test_the_backend_takes_dropout_with_a_seed_from_torch(handle):
    q = torch.zeros(1, 4, 64, 64, dtype=torch.half, device=handle.device)
    v = torch.eye(64).to(q).repeat(1, 4, 1, 1)
    ours = compiled(lambda q, v: F.scaled_dot_product_attention(q, q, v, dropout_p=0.5))
    results = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(ours(q, v))
    assert results[0].unique().tolist() == [0, 1 / 32]
    assert (results[0] == 0).float().mean().item() == pytest.approx(0.5, abs=0.02)
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])
    assert operators(pytorch.report(ours, q, v).taken) == ["attention_result"]


@pytest.mark.gpu
def test_the_backend_takes_a_diagonal_at_the_bottom_right(handle):
    q, k, v = (torch.randn(2, 4, rows, 32, dtype=torch.half, device=handle.device) for rows in (5, 24, 24))
    ours = compiled(lambda q, k, v: torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, is_causal=True)[0])
    visible = torch.ones(5, 24, dtype=torch.bool, device=handle.device).tril(19)
    exact = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), visible)
    torch.testing.assert_close(ours(q, k, v).double(), exact, atol=3e-3, rtol=0)
    assert operators(pytorch.report(ours, q, k, v).left) == []


@on_evaluator
@torch.no_grad()
def test_attention_that_a_model_spells_out_is_recognised():
    def windows(qkv, bias, mask):
        """As in a Swin transformer."""
        q, k, v = qkv.unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        scores = (q * 0.3) @ k.transpose(-2, -1) + bias
        scores = (scores.view(-1, 3, 2, 5, 5) + mask[:, None]).view(-1, 2, 5, 5)
        return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)

    def causal(q, k, v, hidden):
        return (q @ k.mT / 8**0.5).masked_fill(hidden, -torch.inf).softmax(-1) @ v

    for function, inputs in (
        (windows, (torch.randn(6, 5, 48), torch.randn(2, 5, 5), torch.randn(3, 5, 5))),
        (causal, (*torch.randn(3, 2, 3, 5, 8), torch.ones(5, 5, dtype=torch.bool).triu(1))),
    ):
        (plan,) = check(function, *inputs).plans
        assert [group.anchor.tag for group in plan.engine_config.groups if group.anchor] == ["SdpaFwd"]


@on_evaluator
@torch.no_grad()
def test_a_transformer_block_is_one_plan_at_every_batch_size():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)

        def forward(self, x):
            q, k, v = self.qkv(x).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
            return x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    model = Block()
    ours = compiled(model)
    for batch in (2, 3, 7):
        torch.testing.assert_close(ours(x := torch.randn(batch, 5, 16)), model(x))
    (plan,) = pytorch.report(ours, x).plans
    assert [group.anchor.label for group in plan.engine_config.groups if group.anchor] == [
        "matmul",
        "forward",
        "matmul",
    ]
