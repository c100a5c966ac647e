"""A forest as tensors: a `Descent` finds each tree's leaf, and a reduction combines the leaves' weights.

Weights are added as 64-bit integers, in units of a power of two. Such sums are the same in any order, so classes with
equal votes tie exactly, on every device and in every batch.
"""

from dataclasses import dataclass

import numpy as np

from planner.errors import InvalidModel, UnsupportedModel
from planner.importer.node import Node
from planner.ir.dtypes import DType
from planner.ir.expr import Expr, const, variable
from planner.ir.primitives import Descent, Reduction, identity_of
from planner.ir.scalar import Array, cast, clamped, equal, less, select
from planner.ir.shaping import stored_copy
from planner.ir.tensor import Indices, Tensor, axes_for, compute, constant, extents, reduce
from planner.operators.ml.branches import Branches, Tests, as_branches
from planner.operators.ml.keys import key_of

AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
"""In the order of the numbers that TreeEnsemble gives them."""
DEEPEST_TREE = 2048
_MOST_WEIGHTS = 1 << 27
"""For all leaves and all targets that their trees vote on."""
_SUM_BITS = 62
_SMALLEST_UNIT = -126
"""As an exponent. Devices may flush smaller floats to zero."""


@dataclass(frozen=True)
class Votes:
    """Each gives a weight to a target, if a row ends at its leaf."""

    leaves: Array
    targets: Array
    weights: Array


@dataclass(frozen=True)
class Forest:
    tests: Tests
    roots: Array
    leaves: int
    votes: Votes
    targets: int


def predict(node: Node, x: Tensor, forest: Forest, aggregate: str, dtype: DType) -> Tensor:
    """The scores, as `[rows, targets]` of `dtype`. A target that gets no vote scores 0."""
    features = forest.tests.features
    if (features < 0).any() or not forest.roots.size or not forest.leaves:
        raise InvalidModel("it needs trees that have leaves, and features that are numbered from 0")
    last = int(features.max(initial=0))
    node.require(less(last, x.shape[1]), f"the trees read feature {last}, counted from 0, but rows have {x.shape[1]}")
    branches = as_branches(forest.tests, x.dtype)
    first_leaf = len(branches.low)
    roots = np.where(forest.roots < len(features), forest.roots, forest.roots - len(features) + first_leaf)
    depths, least, greatest = (values[roots] for values in _summaries(branches, forest))

    # Boosting grows separate trees for each class. Those are grouped, so that a leaf needs only one weight.
    grouped = bool((least >= greatest).all()) and forest.targets <= len(roots)
    groups = np.maximum(greatest, 0) if grouped else np.zeros_like(roots)
    trees = _arranged(groups, depths, forest.targets if grouped else 1)
    kind: Reduction = "min" if aggregate == "MIN" else "max" if aggregate == "MAX" else "add"
    weights, units, leaf_rows = _weights(forest, 1 if grouped else forest.targets, kind)
    roots, depths = np.append(roots, first_leaf + forest.leaves)[trees], np.append(depths, 0)[trees]
    reached = _descend(x, last + 1, branches, leaf_rows, roots.reshape(-1), depths.reshape(-1))

    table, unit, per_group = constant(weights), constant(units.astype(dtype.numpy)), trees.shape[1]

    def weight(i: Indices) -> Expr:
        tree, column = (i[1] * per_group + i[2], 0) if grouped else (i[2], i[1])
        return table[clamped(reached[i[0], tree], 0, len(weights) - 1), column]

    # As a reduction along a whole axis, it can be shared among a GPU's threads.
    terms = compute((x.shape[0], forest.targets, per_group), weight)
    totals = reduce(kind, terms.shape[:2], [per_group], lambda i, r: terms[(*i, *r)])

    def score(i: Indices) -> Expr:
        total = totals[i] if kind == "add" else select(equal(totals[i], identity_of(kind, DType.I64)), 0, totals[i])
        value = cast(total, dtype) * unit[0 if grouped else i[1]]
        return value / len(forest.roots) if aggregate == "AVERAGE" else value

    return compute(totals.shape, score)


def _summaries(branches: Branches, forest: Forest) -> tuple[Array, Array, Array]:
    """For each branch and leaf: the most steps from there to a leaf, and the least and greatest target voted on."""
    count = len(branches.low) + forest.leaves
    depths, least, greatest = np.zeros(count, np.int64), np.full(count, forest.targets), np.full(count, -1)
    np.minimum.at(least, len(branches.low) + forest.votes.leaves, forest.votes.targets)
    np.maximum.at(greatest, len(branches.low) + forest.votes.leaves, forest.votes.targets)
    pending, done = np.arange(len(branches.low)), np.arange(count) >= len(branches.low)
    for depth in range(1, DEEPEST_TREE + 1):
        ready = done[branches.inside[pending]] & done[branches.outside[pending]]
        if not ready.any():
            if pending.size:
                raise InvalidModel("one of its trees has a cycle")
            return depths, least, greatest
        now, pending = pending[ready], pending[~ready]
        inside, outside = branches.inside[now], branches.outside[now]
        least[now], greatest[now] = (
            np.minimum(least[inside], least[outside]),
            np.maximum(greatest[inside], greatest[outside]),
        )
        depths[now], done[now] = depth, True
    raise UnsupportedModel(f"a tree has {DEEPEST_TREE} levels or more; train it with a lower max_depth")


def _arranged(groups: Array, depths: Array, count: int) -> Array:
    """The trees' numbers, in one row for each group, filled up with -1. Neighbours are walked together, so rows are
    sorted by depth."""
    order, sizes = np.lexsort((-depths, groups)), np.bincount(groups, minlength=count)
    if count * sizes.max() > _MOST_WEIGHTS:
        raise UnsupportedModel(f"its targets times the trees of one target are over {_MOST_WEIGHTS}")
    trees = np.full((count, sizes.max()), -1)
    trees[np.arange(sizes.max()) < sizes[:, None]] = order
    return trees


def _weights(forest: Forest, columns: int, kind: Reduction) -> tuple[Array, Array, Array]:
    """The distinct rows of weights as integers, each column's unit, and each leaf's row.

    One more leaf comes last, which has no votes.
    """
    votes, shape = forest.votes, (forest.leaves + 1, columns)
    if shape[0] * shape[1] > _MOST_WEIGHTS:
        raise UnsupportedModel(f"its leaves times its targets are over {_MOST_WEIGHTS}")
    if not np.isfinite(votes.weights).all():
        raise UnsupportedModel("a leaf's weight is NaN or infinite")
    table = np.full(shape, identity_of(kind, DType.F64).value)
    {"add": np.add, "min": np.minimum, "max": np.maximum}[kind].at(
        table, (votes.leaves, votes.targets % columns), votes.weights
    )
    voted = np.isfinite(table)
    table[~voted] = 0
    largest_sum = np.abs(table).max(axis=0) * (len(forest.roots) if kind == "add" else 1)
    units = np.ldexp(1.0, np.maximum(np.frexp(largest_sum)[1] - _SUM_BITS, _SMALLEST_UNIT))
    whole = np.where(voted, np.rint(table / units).astype(np.int64), identity_of(kind, DType.I64).value)
    _, firsts, rows = np.unique(whole.view(f"V{8 * columns}").reshape(-1), return_index=True, return_inverse=True)
    return whole[firsts], units, rows


def _descend(x: Tensor, features: int, branches: Branches, leaf_rows: Array, roots: Array, depths: Array) -> Tensor:
    """For each row and tree, the row of weights of the leaf that it reaches."""
    keys = stored_copy(compute((x.shape[0], features), lambda i: key_of(x[i])), range(2))
    # Records 2n and 2n + 1 are the children of branch n, and the roots follow.
    sources = np.concatenate([np.stack([branches.inside, branches.outside], axis=1).reshape(-1), roots])
    count, leaves = len(branches.low), len(leaf_rows)
    records = np.stack(
        [
            np.concatenate([branches.low, leaf_rows])[sources],
            np.concatenate([branches.high - branches.low, np.full(leaves, -1)])[sources],
            np.concatenate([branches.features, np.zeros(leaves, np.int64)])[sources],
            np.where(sources < count, 2 * sources, np.arange(len(sources))),
        ],
        axis=1,
    )
    table, levels = constant(records.astype(keys.dtype.numpy)), constant(depths.astype(np.int32))
    row, tree = axes = axes_for((x.shape[0], len(roots)))
    record, field, feature = over = variable("r0", len(records)), variable("r1", 4), variable("r2", features)
    root = tree + const(2 * count)
    return Tensor(
        extents(axes), DType.I32, Descent(axes, over, root, levels[tree], table[record, field], keys[row, feature])
    )
