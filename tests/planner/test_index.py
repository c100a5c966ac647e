"""Index arithmetic simplifies as it is built. Whatever it turns into must equal plain integer arithmetic."""

import itertools
import operator
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from planner.ir import index, scalar
from planner.ir.expr import TRUE, ZERO, const, symbol, variable
from planner.ir.interpreter import Space
from planner.ir.shaping import reshaped

N = symbol("n", 1, 4)
AXES = (variable("i", N), variable("j", 6), variable("k", N * 2 + 1))


def draw(generator, depth):
    """An expression, and a function of (n, i, j, k) that computes it with no simplification."""
    if depth == 0:
        leaf, number = generator.randrange(6), generator.randint(-7, 12)
        return ((N, *AXES)[leaf], lambda *at: at[leaf]) if leaf < 4 else (const(number), lambda *_: number)
    (a, f), (b, g) = draw(generator, depth - 1), draw(generator, generator.randrange(depth))
    factor, symbolic = generator.choice([1, 2, 3, 4, 6, 12]), generator.random() < 0.3
    size, sized = (N * factor, lambda n, *_: n * factor) if symbolic else (const(factor), lambda *_: factor)
    kind = generator.choice(["add", "add", "sub", "mul", "mul", "floordiv", "floordiv", "mod", "mod", "min", "max"])
    if kind in ("mul", "floordiv", "mod"):
        b, g = size, sized
    function = {"min": np.minimum, "max": np.maximum}.get(kind) or getattr(operator, kind)
    return scalar.apply(kind, a, b), lambda *at: function(f(*at), g(*at))


@pytest.mark.parametrize("seed", range(4))
def test_values_ranges_and_comparisons_agree_with_brute_force(seed):
    generator = random.Random(seed)
    for _ in range(250):
        (a, f), (b, g) = draw(generator, 4), draw(generator, 2)
        less, equal, top = index.less(a, b), index.equal(a, b), index.greatest(a)
        for n in range(1, 5):
            space = Space(AXES, {}, {"n": n})
            at = (n, *np.indices(space.shape))
            left, right = np.broadcast_arrays(f(*at), g(*at), at[1])[:2]
            assert np.array_equal(space.full(a), left), a
            assert a.low <= left.min() <= left.max() <= a.high, a
            assert np.array_equal(space.full(less), left < right), (a, b)
            assert np.array_equal(space.full(equal), left == right), (a, b)
            assert top is None or left.max() <= space.full(top).max(), a
            assert left.min() >= 0 or not index.never_negative(a), a


def test_a_reshape_and_its_inverse_cancel_at_symbolic_sizes():
    batch, length = symbol("batch", 0, 32), symbol("length", 0, 512)
    shapes = [
        (batch, length, const(384)),
        (batch, length, const(12), const(32)),
        (batch * length, const(384)),
        (batch * length * 384,),
    ]
    for here, there in itertools.permutations(shapes, 2):
        axes = tuple(variable(f"i{position}", size) for position, size in enumerate(here))
        moved = reshaped(axes, here, there)
        assert index.flatten(moved, there) is index.flatten(axes, here)
        assert reshaped(moved, there, here) == axes


def test_ranges_remove_divisions_and_tests():
    i, j, _ = AXES
    assert (i * 6 + j) // 6 is i
    assert (i * 6 + j) % 6 is j
    assert i // N is ZERO
    assert index.less(i, N) is TRUE


def test_threads_that_make_an_expression_at_once_get_the_same_one():
    both = threading.Barrier(2, timeout=60)

    class Name(str):
        """A name is formatted only for an expression that has been looked for and not found."""

        def __format__(self, spec):
            both.wait()
            return str(self)

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(lambda _: symbol(Name("n"), 1, 4), range(2))
    assert first is second
