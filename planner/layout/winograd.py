"""Chooses Winograd's algorithm for a CPU's 3 x 3 convolutions, and transforms their weights in the prepare stage.

A tile of m x m results takes (m + 2)² products for each channel instead of 9 m², at the price of weights that are
(m + 2)² / 9 times as large. Small images have too few tiles to pay for reading those.
"""

import numpy as np

from planner.ir import index
from planner.ir.dtypes import DType
from planner.ir.expr import ONE, Expr, const
from planner.ir.polynomial import content
from planner.ir.primitives import Contract, Winograd
from planner.ir.rewrite import binding, substitute
from planner.ir.tensor import Tensor, axes_for, constant, extents
from planner.layout.order import in_memory_order
from planner.layout.packing import stays_bytes
from planner.target import Target

_FILTERS = {
    2: [[1, 0, 0], [1 / 2, 1 / 2, 1 / 2], [1 / 2, -1 / 2, 1 / 2], [0, 0, 1]],
    4: [
        [1 / 4, 0, 0],
        [-1 / 6, -1 / 6, -1 / 6],
        [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6],
        [1 / 24, -1 / 12, 1 / 6],
        [0, 0, 1],
    ],
}
"""A three-tap filter's values at the points 0, 1, -1, (2, -2) and infinity, scaled to suit the kernel's transforms."""
_SMALLEST_SIDE = {4: 20, 2: 12}
_CHANNELS = range(32, 513)


def as_winograd(product: Tensor, op: Contract, target: Target, tiles: dict[str, int]) -> Winograd | None:
    """The same convolution with transformed weights, if it is one that gains.

    `tiles` keeps the first plan's choice for each convolution, so that all plans share one form of its weights.
    """
    rows = tuple(axis for axis in in_memory_order(product, op.axes) if axis in op.rows)
    if len(op.over) != 3 or len(rows) < 2 or op.batch or len(op.columns) != 1 or op.left.op != "load":
        return None
    *taps, channel = op.over
    sizes = (channel.extent, op.columns[0].extent)
    if [tap.extent.constant for tap in taps] != [3, 3] or stays_bytes(op.right):
        return None
    if any(size.high not in _CHANNELS or content(size) % target.vector_width for size in sizes):
        return None
    guard, address = op.left.args[0], op.left.value.address(op.left.args[1:])
    dense = op.left.value.dtype is DType.F32 and index.stride_along(address, channel) is ONE
    if not dense or channel in guard.variables or not all(map(_slides, [address] * 2, rows[-2:], taps)):
        return None
    side = min(axis.extent.high for axis in rows[-2:])
    tile = tiles.setdefault(product.name, next((m for m, least in _SMALLEST_SIDE.items() if side >= least), 0))
    if not tile:
        return None

    table = constant(np.array(_FILTERS[tile], np.float32))
    table.name = f"#winograd{tile}"
    points = axes_for((tile + 2, tile + 2), "r")
    right = const(0, DType.F32)
    for y in range(3):
        for x in range(3):
            weight = substitute(op.right, binding(taps, (const(y), const(x))))
            right += table[points[0], y] * table[points[1], x] * weight
    return Winograd(op.axes, op.over, op.left, right, points, extents(rows[-2:]))


def _slides(address: Expr, output: Expr, tap: Expr) -> bool:
    """Whether the stride and the dilation are equal, so that the next output reads what the next tap does."""
    stride = index.stride_along(address, output)
    return stride is not None and stride is index.stride_along(address, tap)
