"""Linear models."""

from collections.abc import Sequence

from planner.importer.node import Node, operator
from planner.ir.tensor import Tensor
from planner.operators.ml import scores


@operator("ai.onnx.ml.LinearRegressor")
def linear_regressor(
    node: Node,
    x: Tensor,
    *,
    coefficients: Sequence[float] = (),
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Tensor:
    weights = scores.matrix_of("coefficients", coefficients, targets)
    return scores.transformed(node, scores.affine(node, scores.as_rows(x), weights, intercepts), post_transform)


@operator("ai.onnx.ml.LinearClassifier")
def linear_classifier(
    node: Node,
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> list[Tensor]:
    """`multi_class` only tells how the model was trained."""
    x, labels = scores.as_rows(x), scores.class_labels(node, classlabels_ints, classlabels_strings)
    classes = int(labels.size)
    one_score = classes == 2 and (len(intercepts) == 1 or x.shape[1].constant == len(coefficients))
    raw = scores.affine(
        node, x, scores.matrix_of("coefficients", coefficients, 1 if one_score else classes), intercepts
    )
    if one_score:
        both = scores.both_classes(node, raw, post_transform, complement=post_transform == "NONE")
        return [scores.label_by_threshold(labels, raw, 0), both]
    return [scores.label_of_best(labels, raw), scores.transformed(node, raw, post_transform)]
