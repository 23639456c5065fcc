import operator
import random

import pytest

from opdock.ir import dims
from opdock.ir.dims import Assumptions, Sizes, Undecidable

A, B = dims.symbol("a"), dims.symbol("b")


@pytest.mark.parametrize("seed", range(20))
def test_symbolic_arithmetic_agrees_with_integers(seed):
    rng = random.Random(seed)
    sizes = Sizes({"a": rng.randint(1, 40), "b": rng.randint(1, 40)})
    pool = [(A, sizes[A]), (B, sizes[B]), *((n, n) for n in (1, 2, 3, 8))]
    functions = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, dims.minimum, dims.maximum]
    for _ in range(40):
        function, (left, x), (right, y) = rng.choice(functions), rng.choice(pool), rng.choice(pool)
        if y > 0 and abs(x) < 1000:
            pool.append((function(left, right), function(x, y)))
            assert sizes[pool[-1][0]] == pool[-1][1] >= dims.lower_bound(pool[-1][0])


def test_equal_sizes_are_spelled_alike():
    assert (A + 1) * (B + 2) - 2 * A - B - 2 == B * A
    assert 12 * A * B // (4 * B) == 3 * A


def test_what_structure_cannot_answer_becomes_a_guard():
    assumptions = Assumptions(Sizes({"a": 5, "b": 9}))
    with assumptions.recording():
        assert A + B > 1
        assert not assumptions.guards
        assert A < B
    assert assumptions.hold(Sizes({"a": 1, "b": 2}))
    assert not assumptions.hold(Sizes({"a": 2, "b": 2}))


def test_without_real_sizes_only_a_hope_is_assumed():
    with Assumptions().recording():
        assert dims.assume_equal(A, B)
        with pytest.raises(Undecidable):
            bool(A < 7)
