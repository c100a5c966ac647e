"""`precision=fp8`: products with weights take both operands as e4m3, and their epilogues undo the scales.

Each column of weights has a scale. An activation gets its scale in one of three ways, none of which sees another row:

- A norm's kernel has the whole row in hand, and finds its largest element.
- After an activation function or attention, a row spans work-groups. But e4m3 keeps all its digits over a range of
  28,000 to 1, so a loose bound serves as well as the largest element, and `norm_bounds.py` can often prove one.
- Otherwise a further kernel passes over the rows, if the product is large enough to repay that. If not, it stays fp16.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from planner.ir.dtypes import DType
from planner.ir.expr import ONE, TRUE, ZERO, Expr, const
from planner.ir.graph import Graph, in_order, static_tensors
from planner.ir.primitives import Attention, Constant, Contract, Map
from planner.ir.rewrite import binding, substitute
from planner.ir.scalar import apply, cast, maximum, minimum
from planner.ir.shaping import replaced
from planner.ir.tensor import Tensor, compute, extents, reduce
from planner.layout.norm_bounds import NormBounds, has_weight_matrix
from planner.simplify.constants import as_weight

E4M3 = DType.F8_E4M3
LARGEST_E4M3 = E4M3.float_format.largest
_LEAST_PEAK = 1e-30
"""Stands for the largest element of a row of zeros."""
_LOOSEST = 1024
"""A bound may be this many times a typical value. Values a 28th of that are then still normal numbers."""
_ROUNDING_ROOM = 1.13
"""Rounding both operands of the earlier product can each add a sixteenth to its result."""
_LEAST_SIDE, _DEPTH_UNIT = 64, 16
_WORTH_A_PASS = 1024, 2048
"""The depth and the columns from which a product saves more time than a pass over its rows takes."""


class _Scaled(NamedTuple):
    """An activation, as `levels` times `scales`."""

    levels: Tensor
    scales: Tensor
    """With the shape of `levels` and a depth of 1, or else one weight for all rows."""


def multiply_in_fp8(graph: Graph) -> None:
    tensors = graph.tensors()
    static = static_tensors(tensors)
    bounds = NormBounds(static)
    activations: dict[tuple[Tensor, int], _Scaled] = {}
    chosen: list[tuple[Tensor, Contract, _Scaled]] = []
    inner = set(in_order(source for t in tensors if isinstance(t.op, Contract | Attention) for source in t.sources))
    for tensor in tensors:
        op = tensor.op
        if type(op) is Contract and tensor not in static and _can_be_scaled(tensor, op, static):
            if tensor not in inner and bounds.as_normalised(op.left, op.over[0]):
                continue  # A model's head: logits are small differences of large sums.
            key = op.left.value, op.left.args[1:].index(op.over[0])
            if scaled := activations.get(key) or _scaled(*key, op, bounds):
                activations[key] = scaled
                chosen.append((tensor, op, scaled))
    for tensor, op, scaled in chosen:
        _rewrite(tensor, op, scaled)


def describe_fp8(roots: Iterable[Tensor]) -> str:
    """A note on a plan, from the first tensor of each of its kernels."""
    products = [root for root in roots if isinstance(root.op, Contract)]
    count = sum(any(source.dtype is E4M3 for source in product.sources) for product in products)
    rest = "; the others are convolutions or heads, are too small, or have no cheap scale for their rows"
    return f"{count} of the {len(products)} products run in fp8{rest * (count < len(products))}"


def _can_be_scaled(product: Tensor, op: Contract, static: set[Tensor]) -> bool:
    """Whether it multiplies whole rows of a float tensor by a matrix of float weights, and is not tiny."""
    if product.full_range or not product.dtype.is_float or not has_weight_matrix(op, static):
        return False
    depth, width, left = int(op.over[0].extent), int(op.columns[0].extent), op.left
    if depth % _DEPTH_UNIT or min(depth, width) < _LEAST_SIDE or left.op != "load" or left.args[0] is not TRUE:
        return False
    at = left.args[1:]
    whole = all(i is ZERO or i.op == "variable" for i in at) and extents(at) == left.value.shape
    quantised = any(t.dtype.size == 1 for t in in_order(load.value for load in op.right.loads))
    return whole and at.count(op.over[0]) == 1 and not quantised


def _scaled(x: Tensor, axis: int, op: Contract, bounds: NormBounds) -> _Scaled | None:
    """None where no scale is cheap enough."""
    norm = bounds.as_normalised(op.left, op.over[0])
    # Where only a few of a norm's rows go on, as to a classifier, its kernel cannot reduce those alone.
    if norm and norm.size is x.size:
        return _by_rows(x, axis)
    proved, typical = (span.size for span in bounds.of(op.left))
    if _LEAST_PEAK < proved < min(_LOOSEST * typical, math.sqrt(np.finfo(np.float32).max)):
        return _by_bound(x, proved * _ROUNDING_ROOM)
    sides = int(op.over[0].extent), int(op.columns[0].extent)
    return _by_rows(x, axis) if all(side >= least for side, least in zip(sides, _WORTH_A_PASS, strict=True)) else None


def _by_rows(x: Tensor, axis: int) -> _Scaled:
    shape = replaced(x.shape, axis, ONE)
    sizes = _named(compute(x.shape, lambda i: apply("abs", x[i])), x, "sizes")
    peaks = _named(reduce("max", shape, [x.shape[axis]], lambda i, r: sizes[replaced(i, axis, r[0])]), x, "peaks")
    scales = _named(compute(shape, lambda i: maximum(peaks[i], _LEAST_PEAK) / LARGEST_E4M3), x, "scales")
    factors = _named(compute(shape, lambda i: 1 / scales[i]), x, "factors")
    levels = compute(x.shape, lambda i: _rounded(x[i] * factors[replaced(i, axis, ZERO)]), E4M3)
    return _Scaled(_named(levels, x, "e4m3"), scales)


def _by_bound(x: Tensor, bound: float) -> _Scaled:
    scale = as_weight(const(bound / LARGEST_E4M3, DType.F32), f"{x.name}#scale")
    factor = as_weight(const(LARGEST_E4M3 / bound, DType.F32), f"{x.name}#factor")
    return _Scaled(_named(compute(x.shape, lambda i: _rounded(x[i] * factor), E4M3), x, "e4m3"), scale.value)


def _rewrite(product: Tensor, op: Contract, left: _Scaled) -> None:
    (depth,), (column,) = op.over, op.columns
    owner = max((load.value for load in op.right.loads), key=lambda t: t.size.high, default=product)

    def weight(k: Expr, n: Expr) -> Expr:
        return substitute(op.right, binding((depth, column), (k, n)))

    peaks = reduce("max", [column.extent], [depth.extent], lambda i, r: apply("abs", weight(r[0], i[0])))
    scales = _named(compute(peaks.shape, lambda i: maximum(peaks[i], _LEAST_PEAK) / LARGEST_E4M3), owner, "scales")
    levels = compute(extents((depth, column)), lambda i: _rounded(weight(*i) / scales[i[1]]), E4M3)
    _named(peaks, owner, "peaks")
    _named(levels, owner, "e4m3")

    at = op.left.args[1:]
    sums = Tensor(product.shape, DType.F32, Contract(op.axes, op.over, left.levels[at], levels[depth, column]))
    _named(sums, product, "sums").origins = product.origins
    if isinstance(left.scales.op, Constant):
        both = _named(compute(peaks.shape, lambda i: scales[i] * left.scales[0]), product, "scales")
        body = sums[op.axes] * both[column]
    else:
        body = sums[op.axes] * left.scales[replaced(at, at.index(depth), ZERO)] * scales[column]
    product.op, product.origins = Map(op.axes, body), ()


def _rounded(value: Expr) -> Expr:
    return cast(minimum(maximum(value, -LARGEST_E4M3), LARGEST_E4M3), E4M3)


def before_rounding(value: Expr) -> Expr | None:
    """The float that a value is the saturated rounding of, if it is that."""
    inner = value
    for op in ("narrow", "min", "max"):
        if inner.op != op:
            return None
        inner = inner.args[0]
    return inner if value is _rounded(inner) else None


def _named(tensor: Tensor, owner: Tensor, role: str) -> Tensor:
    """Scales and unscaled sums do not fit halves."""
    tensor.name, tensor.full_range = f"{owner.name}#{role}", True
    return tensor
