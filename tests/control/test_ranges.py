"""A Range of integers is exact up to the ends of int64, where its length or a distance in it overflows."""

import numpy as np
import pytest

from planner import InvalidInput
from tests.operators.support import interpret_general, model_of, run_kernels, saved

LEAST, MOST, HALF = -(2**63), 2**63 - 1, 2**62
FROM_VALUES = model_of("(int64 start, int64 limit, int64 step) => (y) { y = Range(start, limit, step) }")
RANGES = [
    *[(0, 10, 3), (10, 0, -3), (0, 9, 3), (4, 4, 1), (4, 4, -1), (0, 5, MOST), (5, 0, LEAST), (0, 5, LEAST)],
    *[(0, MOST, HALF), (LEAST, MOST, HALF), (LEAST, MOST, MOST), (MOST, LEAST, -HALF), (MOST, LEAST, LEAST)],
    *[(MOST, LEAST, 1), (LEAST, MOST, -1), (5, LEAST, 1), (MOST - 3, MOST, 2), (LEAST + 3, LEAST, -2)],
]


def feed_of(edges):
    return dict(zip(("start", "limit", "step"), map(np.array, edges), strict=True))


@pytest.mark.parametrize("run", [interpret_general, run_kernels])
def test_from_values(run, tmp_path):
    path = saved(FROM_VALUES, tmp_path)
    assert [result["y"].tolist() for result in run(path, list(map(feed_of, RANGES)))] == [[*range(*r)] for r in RANGES]
    with pytest.raises(InvalidInput, match="the length of the range"):
        run(path, [feed_of((LEAST, MOST, 1))])


def test_up_to_a_size(tmp_path):
    model = model_of("(float[n] x) => (y) { limit = Size(x) y = Range(start, limit, step) }", start=LEAST, step=HALF)
    (result,) = run_kernels(saved(model, tmp_path), [{"x": np.zeros(2, np.float32)}])
    assert result["y"].tolist() == [LEAST, -HALF, 0]
