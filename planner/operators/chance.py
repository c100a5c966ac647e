"""Random operators. `importer/draws.py` makes their bits."""

import math
from collections.abc import Sequence

import numpy as np

from planner.errors import InvalidModel
from planner.importer import known_values
from planner.importer.draws import mixed
from planner.importer.model_file import element_type
from planner.importer.node import Node, operator
from planner.ir.dtypes import DType
from planner.ir.expr import FALSE, Expr, as_expr, const
from planner.ir.scalar import apply, cast, less, less_equal, minimum, select
from planner.ir.tensor import Indices, Tensor, compute
from planner.operators.elementwise import only_element
from planner.operators.reduction import position_of


def _bits(node: Node, seed: float | None, at: Indices) -> Expr:
    """As in onnxruntime, nodes with the same `seed` attribute draw the same numbers."""
    return node.draws.bits(f"{node.label} {node.proto.output[0]}" if seed is None else repr(float(seed)), at)


def _fraction(bits: Expr, dtype: DType = DType.F32) -> Expr:
    """A uniform float from the top bits. It is exact, and neither 0 nor 1, so logarithms are safe."""
    digits, integer = (52, DType.I64) if dtype is DType.F64 else (23, DType.I32)
    return (cast(cast(apply("shift_right", bits, 64 - digits), integer), dtype) + 0.5) * 2.0**-digits


def _result(node: Node, like: Tensor | None, shape: Sequence[int], dtype: int) -> tuple[Sequence[Expr], DType]:
    kind = element_type(dtype) if dtype else DType.F32 if like is None else like.dtype
    if not kind.is_float:
        raise InvalidModel(f"its result must be a float, not {kind.value}")
    return node.valid_shape(list(map(as_expr, shape))) if like is None else like.shape, kind


@operator("RandomUniform", "RandomUniformLike")
def uniform(
    node: Node,
    like: Tensor | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int = 0,
    low: float = 0,
    high: float = 1,
    seed: float | None = None,
) -> Tensor:
    sizes, kind = _result(node, like, shape, dtype)
    with np.errstate(over="ignore"):
        below_high = float(np.nextafter(np.array(high, kind.numpy), np.array(low, kind.numpy)))

    def element(i: Indices) -> Expr:
        value = _fraction(_bits(node, seed, i), kind.computed) * (high - low) + low
        return minimum(value, below_high) if low < high else value  # Rounding alone could reach `high`.

    return compute(sizes, element, kind)


@operator("RandomNormal", "RandomNormalLike")
def normal(
    node: Node,
    like: Tensor | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int = 0,
    mean: float = 0,
    scale: float = 1,
    seed: float | None = None,
) -> Tensor:
    """By the Box-Muller transform."""
    sizes, kind = _result(node, like, shape, dtype)

    def element(i: Indices) -> Expr:
        bits = _bits(node, seed, i)
        others = mixed(bits) if kind is DType.F64 else apply("shift_left", bits, 32)
        radius = apply("sqrt", apply("log", _fraction(bits, kind.computed)) * -2)
        return radius * apply("cos", _fraction(others, kind.computed) * math.tau) * scale + mean

    return compute(sizes, element, kind)


@operator("Bernoulli")
def bernoulli(node: Node, p: Tensor, *, dtype: int = 0, seed: float | None = None) -> Tensor:
    kind = element_type(dtype) if dtype else p.dtype
    return compute(p.shape, lambda i: less(_fraction(_bits(node, seed, i), p.dtype.computed), p[i]), kind)


@operator("Multinomial")
def multinomial(
    node: Node, logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    """The class whose logit is the greatest after Gumbel noise is added. That needs no softmax and no running sum."""
    rows, classes = logits.shape
    node.positive("sample_size", sample_size)
    node.require(less(0, classes), "there must be a class to draw")
    if (kind := element_type(dtype)) not in (DType.I32, DType.I64):
        raise InvalidModel(f"its result must be int32 or int64, not {kind.value}")

    def noisy(i: Indices) -> Expr:
        fraction = _fraction(_bits(node, seed, i), logits.dtype.computed)
        return logits[i[0], i[2]] - apply("log", -apply("log", fraction))

    best = position_of("max", compute((rows, sample_size, classes), noisy), 2)
    return compute((rows, sample_size), lambda i: best[(*i, 0)], kind)


@operator("Dropout")
def dropout(
    node: Node,
    x: Tensor,
    rate: Tensor | None = None,
    training: Tensor | None = None,
    *,
    ratio: float = 0,
    seed: int | None = None,
) -> list[Tensor]:
    """The attribute `ratio` is from opsets that have no training mode."""
    wide, mask = x.dtype.computed, DType.BOOL if node.opset >= 10 else x.dtype
    trains = FALSE if training is None else _scalar(node, training)
    wanted = const(0.5, wide) if rate is None or trains is FALSE else cast(_scalar(node, rate), wide)
    share = select(trains, wanted, 0)
    if share.constant == 0:
        return [x, compute(x.shape, lambda _: const(1, mask), mask)]
    if share.op == "const" and not 0 < share.value < 1:
        raise InvalidModel(f"the ratio is {share.value:g}, but must be at least 0 and below 1")
    kept = compute(x.shape, lambda i: less_equal(share, _fraction(_bits(node, seed, i), wide)))
    return [compute(x.shape, lambda i: select(kept[i], x[i] / (1 - share), 0), x.dtype), kept]


def _scalar(node: Node, x: Tensor) -> Expr:
    """A constant where planning can know it, so that a Dropout that is switched off draws nothing."""
    element = only_element(node, x)
    return element if known_values.inputs_behind(x) else known_values.elements_of(x)[0]
