"""Chooses Winograd's algorithm for a CPU's 3 x 3 convolutions.

A tile of 4 x 4 results takes 36 products for each channel instead of 144. The kernel transforms the weights as well as
the input, which a tiny image has too few results to pay for.
"""

from planner.ir import index
from planner.ir.dtypes import DType
from planner.ir.expr import ONE, Expr
from planner.ir.polynomial import content
from planner.ir.primitives import Contract, Winograd
from planner.ir.tensor import Tensor, extents
from planner.layout.order import in_memory_order
from planner.layout.packing import stays_bytes
from planner.target import Target

_SMALLEST_SIDE = 6
_CHANNELS = range(32, 1025)


def as_winograd(product: Tensor, op: Contract, target: Target, chosen: dict[str, bool]) -> Winograd | None:
    """The same convolution by Winograd's algorithm, if it is one that gains.

    `chosen` keeps the first plan's choice for each convolution, so that all plans share one form of its weights.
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
    if not chosen.setdefault(product.name, side >= _SMALLEST_SIDE):
        return None
    return Winograd(op.axes, op.over, op.left, op.right, extents(rows[-2:]))


def _slides(address: Expr, output: Expr, tap: Expr) -> bool:
    """Whether the stride and the dilation are equal, so that the next output reads what the next tap does."""
    stride = index.stride_along(address, output)
    return stride is not None and stride is index.stride_along(address, tap)
