import itertools
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from planner.memory.packing import lower_bound, pack

BLOCK = st.builds(
    lambda start, length, size: (start, start + length, size), st.integers(-3, 8), st.integers(0, 6), st.integers(0, 9)
)


def arena(blocks, offsets):
    """The height of a packing, once it is shown that no two blocks collide."""
    start, end, size = np.array(blocks).reshape(-1, 3).T
    low = np.array(offsets, dtype=int)
    real = (size > 0) & (start < end)
    before = (end[:, None] <= start) | ((low + size)[:, None] <= low) | ~real
    assert (before | before.T | np.eye(len(blocks), dtype=bool)).all()
    assert (low >= 0).all()
    return (low + size).max(where=real, initial=0)


def cut_rectangle(pieces, seed):
    """Blocks that fill 1,000 units exactly, made by covering a skyline, so that the best packing is known."""
    draw = random.Random(seed)
    skyline, blocks = [0] * pieces, []
    while (level := min(skyline)) < 1000:
        start = end = skyline.index(level)
        while end < pieces and skyline[end] == level:
            end += 1
        start, end = sorted(draw.sample(range(start, end + 1), 2)) if end - start > 3 else (start, end)
        size = min(20 * draw.randint(1, 8), 1000 - level)
        skyline[start:end] = [level + size] * (end - start)
        blocks.append((start, end, size))
    draw.shuffle(blocks)
    return blocks


def best_by_brute_force(blocks):
    best = sum(size for _, _, size in blocks)
    for order in itertools.permutations(blocks):
        tops = []
        for start, end, size in order:
            tops.append((start, end, size + max((top for a, b, top in tops if a < end and start < b), default=0)))
        best = min(best, max(top for _, _, top in tops))
    return best


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(BLOCK, max_size=25), st.sampled_from([1, 256, 1 << 36]))
def test_packings_are_valid_and_keep_a_common_unit(blocks, unit):
    blocks = [(start, end, size * unit) for start, end, size in blocks]
    live = [sum(size for start, end, size in blocks if start <= time < end) for time in range(-3, 15)]
    assert lower_bound(blocks) == max(live)
    offsets = pack(blocks, 0.05)
    assert arena(blocks, offsets) >= max(live)
    assert all(type(offset) is int and offset % unit == 0 for offset in offsets)


def test_a_block_may_start_where_another_ends():
    assert pack([(0, 1, 5), (1, 2, 7)]) == [0, 0]
    assert sorted(pack([(0, 2, 5), (1, 2, 5)])) == [0, 5]


def test_the_search_reaches_the_bound_where_greedy_orders_miss_it():
    cases = [cut_rectangle(24, seed) for seed in range(12)]
    hard = [blocks for blocks in cases if arena(blocks, pack(blocks, 0)) > 1000]
    assert len(hard) >= 6
    assert [arena(blocks, pack(blocks)) for blocks in hard] == [1000] * len(hard)
    assert pack(hard[0]) == pack(hard[0])


def test_the_search_stops_once_it_has_shown_the_bound_to_be_out_of_reach():
    blocks = [(0, 1, 4), (0, 2, 2), (1, 3, 3), (1, 4, 1), (2, 3, 1), (2, 4, 1), (3, 5, 4), (4, 5, 2)]
    assert arena(blocks, pack(blocks, seconds=1e9)) == best_by_brute_force(blocks) > lower_bound(blocks)


def test_a_very_deep_chain_needs_no_recursion():
    draw = random.Random(1)
    blocks = [(step, step + draw.choice([2, 2, 2, 3, 4, 6]), draw.randint(1, 19)) for step in range(1500)]
    assert arena(blocks, pack(blocks, 0)) > arena(blocks, pack(blocks, 5)) == lower_bound(blocks)


@pytest.mark.parametrize(
    ("blocks", "seconds"), [([(2, 1, 4)], 1), ([(0, 1, -4)], 1), ([(0, 1)], 1), ([], -1), ([], float("nan"))]
)
def test_nonsense_is_refused(blocks, seconds):
    with pytest.raises(ValueError, match=r"ends before|finite|unpack"):
        pack(blocks, seconds)
