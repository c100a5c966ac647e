"""What trees, linear models and SVMs share: rows of features in, and scores and labels out."""

import math
from collections.abc import Sequence

import numpy as np

from planner.errors import InvalidModel
from planner.importer.node import Node
from planner.ir.dtypes import DType
from planner.ir.expr import ONE, Expr, const
from planner.ir.scalar import Array, apply, clamped, equal, less, select
from planner.ir.shaping import reshape
from planner.ir.tensor import Tensor, compute, constant, contract
from planner.operators.activation import sigmoid
from planner.operators.elementwise import converted, pointwise
from planner.operators.normalization import softmax_axes
from planner.operators.reduction import position_of, reduce_axes

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
"""In the order of the numbers that TreeEnsemble gives them."""
_ZERO_SCORE = 1e-7
"""SOFTMAX_ZERO leaves out scores up to this size."""
_WINITZKI = 0.147


def as_rows(x: Tensor, dtype: DType = DType.F32) -> Tensor:
    """As `[rows, features]`. A vector is one row."""
    if x.rank not in (1, 2):
        raise InvalidModel(f"it takes rows of features, not a tensor of rank {x.rank}")
    return converted(x if x.rank == 2 else reshape(x, (ONE, *x.shape)), dtype)


def matrix_of(attribute: str, values: Sequence[float], rows: int) -> Array:
    if rows < 1 or not values or len(values) % rows:
        raise InvalidModel(f"its attribute {attribute} has {len(values)} values, which do not fill {rows} rows")
    return np.array(values, np.float32).reshape(rows, -1)


def per_column(node: Node, values: Sequence[float] | Array, x: Tensor, dtype: DType) -> Tensor:
    """An attribute that has one value for each column of `x`, or one for all, in a shape that broadcasts."""
    if len(values) == 1:
        return constant(np.array(values[0], dtype.numpy))
    node.same(x.shape[-1], len(values))
    return constant(np.array(values, dtype.numpy))


def affine(node: Node, x: Tensor, weights: Array, offsets: Sequence[float] = ()) -> Tensor:
    """Each row of `x` times each row of `weights`, plus that row's offset."""
    table, depth = constant(weights), node.same(x.shape[1], weights.shape[1])
    y = contract((x.shape[0], len(weights)), [depth], lambda i, r: (x[i[0], r[0]], table[i[1], r[0]]), DType.F32)
    return pointwise(node, lambda a, b: a + b, y, per_column(node, offsets, y, DType.F32)) if offsets else y


def _probit(probability: Expr) -> Expr:
    """By Winitzki's approximation of the inverse error function, as in ONNX's reference and onnxruntime."""
    x = 2 * probability - 1
    logarithm = apply("log", (1 - x) * (1 + x))
    middle = 2 / (math.pi * _WINITZKI) + logarithm / 2
    size = math.sqrt(2) * apply("sqrt", apply("sqrt", middle * middle - logarithm / _WINITZKI) - middle)
    return select(less(x, 0), -size, size)


def transformed(node: Node, scores: Tensor, transform: str) -> Tensor:
    """The attribute `post_transform`. A softmax of one column would always give 1, so it is left out."""
    node.only("post_transform", transform, *TRANSFORMS)
    if transform in ("LOGISTIC", "PROBIT"):
        return pointwise(node, sigmoid if transform == "LOGISTIC" else _probit, scores)
    if transform == "NONE" or scores.shape[1] is ONE:
        return scores
    if transform == "SOFTMAX":
        return softmax_axes(node, scores, [1])

    kept = pointwise(node, lambda a: select(less(_ZERO_SCORE, apply("abs", a)), a, -math.inf), scores)
    top = reduce_axes("max", kept, [1])
    powers = pointwise(node, lambda a, b: select(equal(b, -math.inf), 1, apply("exp", a - b)), kept, top)
    return pointwise(node, lambda a, total: a / total, powers, reduce_axes("add", powers, [1]))


def both_classes(node: Node, score: Tensor, transform: str, complement: bool) -> Tensor:
    """Two classes' final scores from the second's alone. With `complement` it is a probability, and else a margin."""

    def element(i: Sequence[Expr]) -> Expr:
        own = score[i[0], 0]
        return select(equal(i[1], 1), own, 1 - own if complement else -own)

    return transformed(node, compute((score.shape[0], 2), element), transform)


def class_labels(node: Node, numbers: Sequence[int], strings: Sequence[str]) -> Tensor:
    if bool(numbers) == bool(strings):
        raise InvalidModel("it must have class labels, as either integers or strings")
    return node.vocabulary.constant(np.array(strings, object) if strings else np.array(numbers, np.int64))


def label_of_best(labels: Tensor, scores: Tensor) -> Tensor:
    """The label of each row's highest score. Of equal scores the first wins."""
    best = position_of("max", scores, 1)
    return compute(scores.shape[:1], lambda i: labels[clamped(best[i[0], 0], 0, labels.size - 1)], labels.dtype)


def label_by_threshold(labels: Tensor, score: Tensor, threshold: float) -> Tensor:
    """The second of two labels where the last column's score is over the threshold, and else the first."""
    limit, last = const(threshold, score.dtype), score.shape[1] - 1
    return compute(
        score.shape[:1], lambda i: select(less(limit, score[i[0], last]), labels[1], labels[0]), labels.dtype
    )
