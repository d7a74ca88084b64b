"""Run attention's two passes through the short way, and compare them with torch's own in float64."""

import math

import torch
import torch.nn.functional as F

from .attention import alibi_bias, dropout_factors, visible_keys
from .graphs import plans_of, short_graph, uses_tf32


def operands(batch=2, heads=(4, 4, 4), queries=37, keys=50, sizes=(16, 16), dtype=torch.float32):
    """q, k, v and the gradient of o, stored as `[batch, positions, heads, size]`."""
    shapes = zip((queries, keys, keys, queries), (*heads, heads[0]), (sizes[0], *sizes, sizes[1]), strict=True)
    return [torch.randn(batch, *shape).to(dtype).transpose(1, 2) for shape in shapes]


def reference(q, k, v, bias=None, sink=None, *, mask=True, scale=None, causal=False, dropout=0, **options):
    """torch's attention. A sink is one more key, whose logit is a bias, and whose k and v are zero."""
    (batch, heads, queries, size), keys = q.shape, k.shape[2]
    lengths = (options.pop(f"{n}_lengths", torch.tensor(2**30)).view(-1, 1, 1, 1) for n in ("q", "kv"))
    options |= {"right_bound": 0} if causal else {}
    visible = visible_keys(queries, keys, *lengths, options.get("alignment"), **options) & mask
    added = q.new_zeros(batch, heads, queries, keys) + (0 if bias is None else bias)
    added = (added + options.get("alibi", 0) * alibi_bias(heads, queries, keys)).masked_fill(~visible, -math.inf)
    k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    if sink is not None:
        added = torch.cat([added, sink.view(-1, 1, 1).expand(batch, heads, queries, 1)], -1)
        k, v = (F.pad(x, (0, 0, 0, 1)) for x in (k, v))
    identity = torch.eye(k.shape[2], dtype=q.dtype).expand(batch, heads, -1, -1)
    weights = F.scaled_dot_product_attention(q, k, identity, added, scale=size**-0.5 if scale is None else scale)
    if dropout:
        factors = dropout_factors((batch, heads, queries, keys), dropout, options["seed"], options.get("offset", 0))
        weights = weights * F.pad(factors, (0, sink is not None))
    return weights @ v


def both_passes(handle, q, k, v, do, **options):
    """For each exact plan, o and then the gradients."""
    tensors = {name: value for name, value in options.items() if isinstance(value, torch.Tensor)}

    def build(q, k, v, do, *symbols):
        given = options | dict(zip(tensors, symbols, strict=True))
        o, stats = q.attention(k, v, return_stats=True, **given)
        return [y.output() for y in (o, *do.attention_backward(q, k, v, o, stats, **given)) if y is not None]

    graph, data, outputs = short_graph(handle, build, q, k, v, do, *tensors.values())
    results = [plan(data) for plan in plans_of(graph) if not uses_tf32(plan)]
    assert results
    return [[found[y].cpu() for y in outputs] for found in results]


def exact_passes(q, k, v, do, bias=None, sink=None, **options):
    leaves = [None if x is None else x.double().nan_to_num().requires_grad_() for x in (q, k, v, bias, sink)]
    o = reference(*leaves, **options)
    return [o, *torch.autograd.grad(o, [x for x in leaves if x is not None], do.double().nan_to_num())]


def assert_near(found, exact, dtype):
    """Within a few roundings of the largest value: those of the weights, of o and of the result."""
    tolerance = {torch.float64: 1e-13, torch.float32: 1e-5}.get(dtype, 2 * torch.finfo(dtype).eps)
    torch.testing.assert_close(found.double(), exact.detach(), rtol=0, atol=tolerance * exact.abs().max().item())


def check(handle, q, k, v, do, **options):
    expected = exact_passes(q, k, v, do, **options)
    for results in both_passes(handle, q, k, v, do, **options):
        for found, exact in zip(results, expected, strict=True):
            assert_near(found, exact, q.dtype)
    return results
