"""Tree ensembles: the file's two forms of them, read into one `Forest`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from planner.errors import InvalidModel
from planner.importer.node import Node, operator
from planner.ir.dtypes import DType
from planner.ir.scalar import Array
from planner.ir.tensor import Tensor
from planner.operators.elementwise import converted, pointwise
from planner.operators.ml import scores
from planner.operators.ml.branches import MODES, Tests
from planner.operators.ml.forest import AGGREGATES, Forest, Votes, predict

_Attributes = Mapping[str, Any]
_LEAF = len(MODES)
_MODE_NUMBERS = {f"BRANCH_{mode}": number for number, mode in enumerate(MODES) if mode != "MEMBER"} | {"LEAF": _LEAF}


@operator("ai.onnx.ml.TreeEnsemble")
def tree_ensemble(
    node: Node, x: Tensor, *, aggregate_function: int = 1, post_transform: int = 0, n_targets: int = 0, **lists: Any
) -> Tensor:
    node.only("aggregate_function", aggregate_function, *range(len(AGGREGATES)))
    node.only("post_transform", post_transform, *range(len(scores.TRANSFORMS)))
    count, leaves = len(lists["nodes_featureids"]), len(lists["leaf_targetids"])

    def children(side: str) -> Array:
        is_leaf, numbers = (_column(lists, f"nodes_{side}{what}", count) for what in ("leafs", "nodeids"))
        _within(f"nodes_{side}nodeids", numbers, np.where(is_leaf, leaves, count))
        return np.where(is_leaf, count + numbers, numbers)

    tests = Tests(
        _within("nodes_modes", _column(lists, "nodes_modes", count), len(MODES)),
        _column(lists, "nodes_featureids", count),
        _column(lists, "nodes_splits", count, np.float64),
        _missing(lists, count),
        children("true"),
        children("false"),
        np.asarray(lists.get("membership_values", ()), np.float64).reshape(-1),
    )
    targets = _column(lists, "leaf_targetids", leaves)
    n_targets = n_targets or int(targets.max()) + 1
    weights = _column(lists, "leaf_weights", leaves, np.float64)
    votes = Votes(np.arange(leaves), _within("leaf_targetids", targets, n_targets), weights)
    forest = Forest(tests, _within("tree_roots", np.array(lists["tree_roots"]), count), leaves, votes, n_targets)
    wide = x.dtype.computed
    raw = predict(node, scores.as_rows(x, wide), forest, AGGREGATES[aggregate_function], wide)
    return converted(scores.transformed(node, raw, scores.TRANSFORMS[post_transform]), x.dtype)


@operator("ai.onnx.ml.TreeEnsembleRegressor")
def tree_ensemble_regressor(
    node: Node,
    x: Tensor,
    *,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    n_targets: int = 1,
    **lists: Any,
) -> Tensor:
    node.only("aggregate_function", aggregate_function, *AGGREGATES)
    raw = _scores(node, x, _read_forest(lists, "target", n_targets), aggregate_function, _floats(lists, "base_values"))
    return scores.transformed(node, raw, post_transform)


@operator("ai.onnx.ml.TreeEnsembleClassifier")
def tree_ensemble_classifier(
    node: Node,
    x: Tensor,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    **lists: Any,
) -> list[Tensor]:
    """For two classes, exporters write only the second's score, and most give it the class number 0."""
    labels, base = scores.class_labels(node, classlabels_int64s, classlabels_strings), _floats(lists, "base_values")
    voted = set(lists.get("class_ids", ()))
    one_score = int(labels.size) == 2 and base.size < 2 and voted <= {0}
    forest = _read_forest(lists, "class", 1 if one_score else int(labels.size))
    raw = _scores(node, x, forest, "SUM", base)
    is_probability = post_transform in ("NONE", "PROBIT") and bool((forest.votes.weights >= 0).all())
    if one_score or (int(labels.size) == 2 and not base.size and voted == {1}):
        best = scores.label_by_threshold(labels, raw, 0.5 if is_probability else 0)
    else:
        best = scores.label_of_best(labels, raw)
    if one_score:
        return [best, scores.both_classes(node, raw, post_transform, complement=is_probability)]
    return [best, scores.transformed(node, raw, post_transform)]


def _scores(node: Node, x: Tensor, forest: Forest, aggregate: str, base: Array) -> Tensor:
    rows = scores.as_rows(x, DType.F64 if x.dtype is DType.F64 else DType.F32)
    raw = predict(node, rows, forest, aggregate, DType.F32)
    return pointwise(node, lambda a, b: a + b, raw, scores.per_column(node, base, raw, DType.F32)) if base.size else raw


def _read_forest(lists: _Attributes, voter: str, targets: int) -> Forest:
    """The older form, in which leaves are nodes too, and a node is named by its tree's number and its own.

    The attributes with the leaves' weights begin with `voter`. A tree's first node in the file is its root.
    """
    count, vote_count = len(lists.get("nodes_nodeids", ())), len(lists.get(f"{voter}_ids", ()))
    if not count:
        raise InvalidModel("it has no trees")
    trees, words = _column(lists, "nodes_treeids", count), lists.get("nodes_modes", ())
    if unknown := set(words).difference(_MODE_NUMBERS):
        raise InvalidModel(f"its attribute nodes_modes holds {min(unknown)!r}; the modes are {list(_MODE_NUMBERS)}")
    modes = _column({"nodes_modes": [_MODE_NUMBERS[word] for word in words]}, "nodes_modes", count)
    is_test = modes != _LEAF
    tests = int(is_test.sum())
    numbers = np.where(is_test, np.cumsum(is_test), tests + np.cumsum(~is_test)) - 1
    names, order = np.unique(_names(trees, _column(lists, "nodes_nodeids", count)), return_index=True)
    if len(names) < count:
        raise InvalidModel("two nodes of one tree have the same number")

    def find(attribute: str, of_trees: Array, ids: Array) -> Array:
        wanted = _names(of_trees, ids)
        at = np.minimum(np.searchsorted(names, wanted), count - 1)
        if (lost := np.flatnonzero(names[at] != wanted)).size:
            raise InvalidModel(f"{attribute} names node {ids[lost[0]]}, which tree {of_trees[lost[0]]} lacks")
        found: Array = numbers[order[at]]
        return found

    true, false = (
        find(name, trees[is_test], _column(lists, name, count)[is_test])
        for name in ("nodes_truenodeids", "nodes_falsenodeids")
    )
    features, thresholds = _column(lists, "nodes_featureids", count), _floats(lists, "nodes_values", count)
    voters = find(f"{voter}_nodeids", *(_column(lists, f"{voter}_{of}ids", vote_count) for of in ("tree", "node")))
    at_leaf = voters >= tests
    votes = Votes(
        voters[at_leaf] - tests,
        _within(f"{voter}_ids", _column(lists, f"{voter}_ids", vote_count), targets)[at_leaf],
        _floats(lists, f"{voter}_weights", vote_count)[at_leaf],
    )
    columns = (column[is_test] for column in (modes, features, thresholds, _missing(lists, count)))
    roots = numbers[np.unique(trees, return_index=True)[1]]
    return Forest(Tests(*columns, true, false, np.zeros(0)), roots, count - tests, votes, targets)  # type: ignore[call-arg]


def _names(trees: Array, ids: Array) -> Array:
    """One integer for each pair of a tree's number and a node's."""
    _within("nodes_treeids", trees, 1 << 31)
    names: Array = trees << 32 | _within("nodes_nodeids", ids, 1 << 32)
    return names


def _column(lists: _Attributes, name: str, count: int, dtype: type = np.int64) -> Array:
    values: Array = np.asarray(lists.get(name, ()), dtype).reshape(-1)
    if values.size != count:
        raise InvalidModel(f"its attribute {name} has {values.size} values, where {count} are needed")
    return values


def _floats(lists: _Attributes, name: str, count: int | None = None) -> Array:
    """An attribute that is a list of float32, or else a tensor, which can hold float64."""
    name = f"{name}_as_tensor" if f"{name}_as_tensor" in lists else name
    return _column(lists, name, np.size(lists.get(name, ())) if count is None else count, np.float64)


def _missing(lists: _Attributes, count: int) -> Array:
    name = "nodes_missing_value_tracks_true"
    return _column(lists, name, count) != 0 if lists.get(name) else np.zeros(count, bool)


def _within(name: str, values: Array, stop: int | Array) -> Array:
    if (wrong := np.flatnonzero((values < 0) | (values >= stop))).size:
        raise InvalidModel(f"its attribute {name} holds {values[wrong[0]]}, which is out of range")
    return values
