"""Random numbers: the stream, and the distributions."""

import pytest
import torch
from support.graphs import check, compute, graph_of, operation, run, tensor

import tridnn.frontend as fe

UNIFORM = fe.RngDescBuilder().set_rng_distribution(fe.RngDistribution.UNIFORM).build()


def test_the_stream_is_philox(any_handle):
    """With key and counter 0, Philox4x32-10's first word is 0x6627E8D5."""
    y = tensor("y", [1])
    check(graph_of(any_handle, operation("RNG", rng_desc=UNIFORM, y_desc=y)), {}, {y: torch.tensor([0x6627E8 / 2**24])})


def test_values_depend_on_seed_offset_and_position_alone(any_handle):
    def draw(seed, offset, layout="nchw", by_value=True):
        y = tensor("y", [3, 8, 5, 11], layout=layout)
        s, o = (tensor(uid, [1], torch.int64, by_value=by_value) for uid in "so")
        plan = graph_of(
            any_handle, operation("RNG", rng_desc=UNIFORM, y_desc=y, seed=1, seed_desc=s, offset_desc=o)
        ).plan()
        wrap = (lambda number: number) if by_value else (lambda number: torch.tensor([number]))
        return run(plan, {s: wrap(seed), o: wrap(offset)})[y]

    first = draw(-5, 2**40)
    assert first.flatten()[[0, -1]].mul(2**24).tolist() == [philox_word(-5, i, 2**40) >> 8 for i in (0, 1319)]
    assert torch.equal(first, draw(-5, 2**40, "x4", by_value=False))
    for other in (draw(-6, 2**40), draw(-5, 2**40 + 1)):
        assert torch.isin(first, other).sum() < 5


def philox_word(seed, index, offset):
    low = 2**32 - 1
    (a, b, c, d), (k0, k1) = (index & low, index >> 32, offset & low, offset >> 32), (seed & low, seed >> 32 & low)
    for _ in range(10):
        (hi0, lo0), (hi1, lo1) = divmod(0xD2511F53 * a, 2**32), divmod(0xCD9E8D57 * c, 2**32)
        a, b, c, d = hi1 ^ b ^ k0, lo1, hi0 ^ d ^ k1, lo0
        k0, k1 = (k0 + 0x9E3779B9) & low, (k1 + 0xBB67AE85) & low
    return a


@pytest.mark.parametrize(
    ("name", "arguments", "distribution"),
    [
        ("uniform", (-2, 6), torch.distributions.Uniform(-2, 6)),
        ("normal", (3, 0.5), torch.distributions.Normal(3, 0.5)),
    ],
)
def test_distributions(any_handle, name, arguments, distribution):
    g = fe.GraphBuilder(any_handle)
    y = getattr(g, name)([8192], *arguments, seed=(seed := g.scalar(torch.int64))).output()
    plan = g.build().plan()
    ranks = distribution.cdf(torch.cat([plan({seed: value})[y].cpu() for value in range(8)]).sort().values)
    count = len(ranks)
    assert (ranks - torch.arange(count) / count).abs().max() < 1.63 / count**0.5  # Kolmogorov-Smirnov at 1%


def test_dropout_is_one_launch(handle):
    y, plan = compute(
        handle, lambda x: (x * x.builder.bernoulli(x.shape, 0.75, seed=3) / 0.75).output(), torch.full([64, 64], 3.0)
    )
    assert len(plan.launches) == 1
    assert y.unique().tolist() == [0, 4]
    assert abs((y > 0).float().mean() - 0.75) < 0.03
