"""Numeric features, scaled, filled in, picked and joined; and ZipMap, which only names columns."""

import math
from collections.abc import Sequence

from planner.errors import InvalidModel
from planner.importer.node import REFUSED, Node, operator
from planner.ir import index, shaping
from planner.ir.dtypes import DType
from planner.ir.expr import ONE, Expr, const
from planner.ir.scalar import cast, equal, is_nan, less, select
from planner.ir.shaping import reshape
from planner.ir.tensor import Tensor, compute
from planner.operators.elementwise import converted, pointwise
from planner.operators.indexing import gather
from planner.operators.ml.scores import per_column
from planner.operators.reduction import norm_axes, reduce_axes

REFUSED.update(
    dict.fromkeys(
        ("ai.onnx.ml.CastMap", "ai.onnx.ml.DictVectorizer"),
        "maps are not supported; export the model with one input for each column",
    )
)


@operator("ai.onnx.ml.Scaler")
def scaler(node: Node, x: Tensor, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Tensor:
    wide = DType.F64 if x.dtype is DType.F64 else DType.F32
    offsets, scales = (per_column(node, values, x, DType.F32) for values in (offset, scale))

    def scaled(a: Expr, b: Expr, c: Expr) -> Expr:
        return (cast(a, wide) - cast(b, wide)) * cast(c, wide)

    return pointwise(node, scaled, x, offsets, scales, dtype=DType.F32)


@operator("ai.onnx.ml.Normalizer")
def normalizer(node: Node, x: Tensor, *, norm: str = "MAX") -> Tensor:
    """A row whose norm is 0 stays as it is."""
    node.only("norm", norm, "MAX", "L1", "L2")
    x, last = converted(x, DType.F32), [node.axis(-1, x.rank)]
    size = reduce_axes("max", x, last) if norm == "MAX" else norm_axes(node, x, last, int(norm[1]))
    return pointwise(node, lambda a, b: a / select(equal(b, 0), 1, b), x, size)


@operator("ai.onnx.ml.Binarizer")
def binarizer(node: Node, x: Tensor, *, threshold: float = 0.0) -> Tensor:
    limit = threshold if x.dtype.is_float else math.floor(threshold)
    return pointwise(node, lambda a: less(limit, a), x)


@operator("ai.onnx.ml.Imputer")
def imputer(
    node: Node,
    x: Tensor,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    values = imputed_value_floats if x.dtype.is_float else imputed_value_int64s
    if not values:
        raise InvalidModel(f"it has no imputed values for its input of type {x.dtype.value}")
    gap = const(replaced_value_float if x.dtype.is_float else replaced_value_int64, x.dtype)

    def filled(a: Expr, value: Expr) -> Expr:
        return select(is_nan(a) if math.isnan(gap.value) else equal(a, gap), value, a)

    return pointwise(node, filled, x, per_column(node, values, x, x.dtype))


@operator("ai.onnx.ml.ArrayFeatureExtractor")
def array_feature_extractor(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    """A vector gives one row."""
    picked = gather(node, x, indices, axis=-1)
    return reshape(picked, (*(x.shape[:-1] or [ONE]), indices.size))


@operator("ai.onnx.ml.FeatureVectorizer")
def feature_vectorizer(node: Node, *inputs: Tensor, inputdimensions: Sequence[int] = ()) -> Tensor:
    """Each input is cut, or filled with zeros, to its stated width."""
    node.positive("inputdimensions", *inputdimensions)

    def part(x: Tensor, width: int) -> Tensor:
        table = reshape(x, (x.shape[0], index.product(x.shape[1:])) if x.rank > 1 else (ONE, x.size))
        rows = node.same(table.shape[0], inputs[0].shape[0] if inputs[0].rank > 1 else ONE)
        return compute((rows, width), table.padded, DType.F32)

    return shaping.concat([part(x, width) for x, width in zip(inputs, inputdimensions, strict=True)], 1)


@operator("ai.onnx.ml.ZipMap")
def zip_map(
    node: Node, x: Tensor, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> Tensor:
    """The maps stay one tensor of `[rows, classes]`. Their keys reach the plan through `importer.tables`."""
    rows = x if x.rank > 1 else reshape(x, (ONE, x.size))
    node.same_shape(rows, rows.shape[0], len(classlabels_strings or classlabels_int64s))
    return rows
