"""Every kind of test in a tree, brought into one form: is a feature's key within a range?

NaN has the least key, so a range that starts there takes missing values too. One comparison then decides any branch.
"""

from dataclasses import dataclass

import numpy as np

from planner.errors import InvalidModel
from planner.ir.dtypes import DType
from planner.ir.scalar import Array
from planner.operators.ml.keys import keys_around, keys_of

MODES = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER")
"""In the order of the numbers that TreeEnsemble gives them."""
_LEQ, _LT, _GTE, _GT, _EQ, _NEQ, _MEMBER = range(len(MODES))


@dataclass(frozen=True)
class Tests:
    """The inner nodes of all trees, as the file has them. Leaves are numbered on from the last of these."""

    modes: Array
    features: Array
    thresholds: Array
    missing: Array
    """Whether NaN passes the test."""
    true: Array
    false: Array
    members: Array
    """The sets of the tests for membership, in order, each ended by NaN."""


@dataclass(frozen=True)
class Branches:
    """Each goes to `inside` if its feature's key is from `low` to `high`, and else to `outside`.

    The first stand for the tests of the same numbers. Leaves are numbered on from the last.
    """

    features: Array
    low: Array
    high: Array
    inside: Array
    outside: Array


def as_branches(tests: Tests, dtype: DType) -> Branches:
    """For features of type `dtype`. Thresholds may be finer than that, and still compare exactly."""
    modes, count = tests.modes, len(tests.modes)
    nan = int(keys_of(np.array(np.nan, dtype.numpy)))
    no_key = nan + 1
    below, above = (keys.astype(np.int64) for keys in keys_around(tests.thresholds, dtype))
    # GTE, GT and NEQ are LT, LEQ and EQ with their sides swapped. NaN differs from everything, so it passes NEQ.
    swapped, ordering = np.isin(modes, (_GTE, _GT, _NEQ)), modes < _EQ
    takes_nan = (tests.missing | (modes == _NEQ)) != swapped
    low = np.where(ordering, np.where(takes_nan, nan, no_key), above)
    high = np.where(np.isin(modes, (_LT, _GTE)), above - 1, below)
    # No number passes a comparison with NaN, or equals a threshold that lies between two floats.
    undefined = np.isnan(tests.thresholds)
    high = np.where(undefined, np.where(swapped & ordering, -no_key, no_key), high)
    empty = ~ordering & (undefined | (below != above))
    low, high = np.where(empty, no_key, low), np.where(empty, no_key, high)
    inside, outside = np.where(swapped, tests.false, tests.true), np.where(swapped, tests.true, tests.false)
    table = np.stack([tests.features, low, high, inside, outside], axis=1)
    # While branches are added, leaves have negative numbers.
    table[:, 3:] = np.where(table[:, 3:] < count, table[:, 3:], count - 1 - table[:, 3:])

    added: list[list[int]] = []

    def add(branch: list[int]) -> int:
        added.append(branch)
        return count + len(added) - 1

    def search(feature: int, keys: list[int], found: int, absent: int) -> list[int]:
        """The top of a binary search among keys."""
        if len(keys) == 1:
            return [feature, keys[0], keys[0], found, absent]
        halves = keys[: len(keys) // 2], keys[len(keys) // 2 :]
        return [feature, nan, halves[0][-1], *(add(search(feature, half, found, absent)) for half in halves)]

    sets = _sets(tests, dtype)
    for test in np.flatnonzero(~ordering & takes_nan | (modes == _MEMBER)).tolist():
        feature, key, _, found, absent = table[test].tolist()
        table[test] = search(feature, [nan] * int(takes_nan[test]) + (sets.get(test, [key]) or [no_key]), found, absent)
    table = np.concatenate([table, np.array(added, np.int64).reshape(-1, 5)])
    table[:, 3:] = np.where(table[:, 3:] >= 0, table[:, 3:], len(table) - 1 - table[:, 3:])
    return Branches(*table.T.copy())


def _sets(tests: Tests, dtype: DType) -> dict[int, list[int]]:
    """The sorted keys of each test for membership."""
    owners, members = np.flatnonzero(tests.modes == _MEMBER), tests.members
    ends = np.flatnonzero(np.isnan(members))
    if len(ends) + bool(members.size and not np.isnan(members[-1])) != len(owners):
        raise InvalidModel(f"its attribute membership_values does not hold the {len(owners)} sets that its nodes test")
    below, above = keys_around(members, dtype)
    parts = zip(
        owners.tolist(), np.split(below, ends), np.split((below == above) & ~np.isnan(members), ends), strict=False
    )
    return {owner: np.unique(keys[exact]).tolist() for owner, keys, exact in parts}
