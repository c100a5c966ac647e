"""Support vector machines, as libsvm defines them."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from planner.errors import InvalidModel, UnsupportedModel
from planner.importer.node import Node, operator
from planner.ir.dtypes import DType
from planner.ir.expr import Expr, const, variable
from planner.ir.primitives import Coupling
from planner.ir.scalar import Array, apply, cast, clamped, equal, less, maximum, minimum, select
from planner.ir.shaping import stored_copy
from planner.ir.tensor import Indices, Tensor, axes_for, compute, constant, extents, reduce
from planner.operators.activation import sigmoid
from planner.operators.elementwise import pointwise
from planner.operators.ml import scores

_LEAST_PROBABILITY = 1e-7
_MOST_COEFFICIENTS = 1 << 27
"""For all pairs of classes and all support vectors."""


def _similarities(node: Node, x: Tensor, vectors: Array, kind: str, parameters: Sequence[float]) -> Tensor:
    """The kernel function of each row and each support vector."""
    node.only("kernel_type", kind, "LINEAR", "POLY", "RBF", "SIGMOID")
    gamma, offset, degree = parameters or (0, 0, 0)
    if kind == "RBF":
        # Differences come first, since |x|² - 2xv + |v|² cancels for features that are not centred.
        table, depth = constant(np.ascontiguousarray(vectors.T)), node.same(x.shape[1], vectors.shape[1])

        def square(i: Indices, r: Indices) -> Expr:
            return apply("pow", x[i[0], r[0]] - table[r[0], i[1]], 2)

        distances = reduce("add", (x.shape[0], len(vectors)), [depth], square)
        return pointwise(node, lambda a: apply("exp", a * -gamma), distances)
    products = scores.affine(node, x, vectors)
    if kind == "POLY":
        return pointwise(node, lambda a: apply("pow", a * gamma + offset, degree), products)
    return products if kind == "LINEAR" else pointwise(node, lambda a: apply("tanh", a * gamma + offset), products)


@operator("ai.onnx.ml.SVMRegressor")
def svm_regressor(
    node: Node,
    x: Tensor,
    *,
    coefficients: Sequence[float] = (),
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    rho: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
) -> Tensor:
    x = scores.as_rows(x)
    if n_supports:
        vectors = scores.matrix_of("support_vectors", support_vectors, n_supports)
        x = _similarities(node, x, vectors, kernel_type, kernel_params)
    y = scores.affine(node, x, scores.matrix_of("coefficients", coefficients, 1), rho[:1])
    if one_class:
        y = pointwise(node, lambda a: select(less(0, a), const(1, DType.F32), -1), y)
    return scores.transformed(node, y, post_transform)


@operator("ai.onnx.ml.SVMClassifier")
def svm_classifier(
    node: Node,
    x: Tensor,
    *,
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    coefficients: Sequence[float] = (),
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    rho: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
) -> list[Tensor]:
    """Each pair of classes has a margin, which is positive for the first. The class that wins most is best."""
    x, labels = scores.as_rows(x), scores.class_labels(node, classlabels_ints, classlabels_strings)
    classes = int(labels.size)
    if not any(vectors_per_class):
        raw = scores.affine(node, x, scores.matrix_of("coefficients", coefficients, classes), rho[:1])
        return [scores.label_of_best(labels, raw), scores.transformed(node, raw, post_transform)]
    if len(vectors_per_class) != classes or min(vectors_per_class) < 0 or len(rho) != classes * (classes - 1) // 2:
        raise InvalidModel(f"vectors_per_class and rho do not fit its {classes} classes")
    vectors = scores.matrix_of("support_vectors", support_vectors, sum(vectors_per_class))
    weights = _by_pair(scores.matrix_of("coefficients", coefficients, classes - 1), vectors_per_class)
    margins = scores.affine(node, _similarities(node, x, vectors, kernel_type, kernel_params), weights, rho)

    def wins(i: Indices, r: Indices) -> Expr:
        first_wins = less(0, _of_pair(margins, i[0], i[1], r[0]))
        return cast((less(i[1], r[0]) & first_wins) | (less(r[0], i[1]) & ~first_wins), DType.F32)

    best = scores.label_of_best(labels, reduce("add", (x.shape[0], classes), [classes], wins))
    if prob_a:
        return [best, scores.transformed(node, _probabilities(node, margins, classes, prob_a, prob_b), post_transform)]
    if classes == 2:
        return [best, scores.both_classes(node, margins, post_transform, complement=False)]
    return [best, scores.transformed(node, margins, post_transform)]


def _by_pair(coefficients: Array, counts: Sequence[int]) -> Array:
    """One row for each pair. In the file, a support vector has a coefficient for each class but its own."""
    classes, starts = len(counts), np.cumsum([0, *counts])
    shape = (classes * (classes - 1) // 2, int(starts[-1]))
    if coefficients.shape[1] != shape[1]:
        raise InvalidModel(f"it has coefficients for {coefficients.shape[1]} support vectors, not for {shape[1]}")
    if shape[0] * shape[1] > _MOST_COEFFICIENTS:
        raise UnsupportedModel(f"its pairs of classes times its support vectors are over {_MOST_COEFFICIENTS}")
    weights = np.zeros(shape, np.float32)
    for pair, (first, second) in enumerate(combinations(range(classes), 2)):
        for own, rival in ((first, second - 1), (second, first)):
            weights[pair, starts[own] : starts[own + 1]] = coefficients[rival, starts[own] : starts[own + 1]]
    return weights


def _of_pair(values: Tensor, row: Expr, a: Expr, b: Expr) -> Expr:
    """A row's value for two classes, named in either order. Where they are the same, it is that of some other pair."""
    first, second = minimum(a, b), maximum(a, b)
    pair = first * (2 * a.extent - first - 1) // 2 + second - first - 1
    return values[row, clamped(pair, 0, values.shape[1] - 1)]


def _probabilities(
    node: Node, margins: Tensor, classes: int, slopes: Sequence[float], shifts: Sequence[float]
) -> Tensor:
    """Platt's sigmoid gives the odds within each pair, and coupling finds the probabilities that fit those best."""

    def platt(margin: Expr, slope: Expr, shift: Expr) -> Expr:
        return minimum(maximum(sigmoid(-(margin * slope + shift)), _LEAST_PROBABILITY), 1 - _LEAST_PROBABILITY)

    fitted = (scores.per_column(node, values, margins, DType.F32) for values in (slopes, shifts))
    odds, rows = pointwise(node, platt, margins, *fitted), margins.shape[0]

    def beats(row: Expr, a: Expr, b: Expr) -> Expr:
        first = _of_pair(odds, row, a, b)
        return select(equal(a, b), 0, select(less(a, b), first, 1 - first))

    losses = reduce("add", (rows, classes), [classes], lambda i, r: apply("pow", beats(i[0], r[0], i[1]), 2))

    def entry(i: Indices) -> Expr:
        return select(equal(i[1], i[2]), losses[i[:2]], -beats(*i) * beats(i[0], i[2], i[1]))

    matrix = stored_copy(compute((rows, classes, classes), entry), range(3))
    axes, other = axes_for((rows, classes)), variable("r0", classes)
    return Tensor(extents(axes), DType.F32, Coupling(axes, 1, (other,), matrix[(*axes, other)]))
