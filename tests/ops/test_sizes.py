"""Sizes that follow the batch, and the buckets of batch sizes."""

import operator
import pickle
import random

import pytest

from tridnn.ops.ir.buckets import bucket_of, buckets_over
from tridnn.ops.ir.size import Size, SizeFormula, at_most, cdiv, formula_of, known_divisor, size_at

BATCH = Size.of(SizeFormula(1), 64)


def test_arithmetic_gives_the_right_value_for_every_batch_or_no_formula():
    rng, followed = random.Random(0), 0
    operations = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, cdiv]
    for _ in range(3000):
        values = [(BATCH, list(range(1, 65))), *((n, [n] * 64) for n in rng.sample(range(1, 50), 3))]
        for _ in range(4):
            function, (a, each_a), (b, each_b) = rng.choice(operations), values[-1], rng.choice(values)
            if rng.random() < 0.5:
                a, each_a, b, each_b = b, each_b, a, each_a
            if min(each_b) > 0:
                values.append((function(a, b), list(map(function, each_a, each_b))))
        for size, expected in values[4:]:
            assert int(size) == expected[-1]
            if not isinstance(size, Size) or size.formula:
                followed += isinstance(size, Size)
                assert [size_at(size, batch) for batch in range(1, 65)] == expected
                assert not any(value % known_divisor(size) for value in expected if known_divisor(size))
    assert followed > 500


def test_a_size_is_not_mistaken_for_its_largest_value():
    assert BATCH != 64 != BATCH
    assert BATCH * 49 * 2 == BATCH * 98 == pickle.loads(pickle.dumps(BATCH * 98))
    assert BATCH * 4 % 16
    assert BATCH * 32 % 16 == 0
    assert type(cdiv(BATCH, 64)) is int
    assert [size_at(at_most(BATCH * 3, 10), batch) for batch in (2, 3, 4)] == [6, 9, 10]
    with pytest.raises(SyntaxError):
        compile(f"x * {BATCH}", "", "eval")
    with pytest.raises(AssertionError, match="no formula"):
        formula_of(BATCH * BATCH)


def test_buckets_cover_each_size_once():
    assert len(buckets_over(range(1, 257))) == 6
    buckets = buckets_over(range(1, 5000))
    assert [size for bucket in buckets for size in bucket] == list(range(1, buckets[-1].stop))
    assert all(bucket_of(size) == bucket for bucket in buckets for size in bucket)
    assert all(bucket[-1] <= 1.25 * bucket[0] for bucket in buckets[6:])
