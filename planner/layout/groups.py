"""Merges the narrow groups of a convolution, so that they fill the tiles of tensor cores.

The merged weights are block-diagonal. Multiplying their zeros costs less than any other way of doing the sums. It does
turn an infinite pixel into NaN in the groups that were merged with its own.
"""

from planner.ir.dtypes import DType
from planner.ir.expr import Expr, variable, walk
from planner.ir.graph import Graph, static_tensors
from planner.ir.primitives import Contract, Reduce
from planner.ir.rewrite import binding, branch, substitute
from planner.ir.scalar import equal
from planner.ir.shaping import reshape
from planner.ir.tensor import Indices, Size, Tensor, contract
from planner.layout.packing import VECTOR_BYTES, stays_bytes, uses_tensor_cores
from planner.layout.precision import operand_type
from planner.simplify.constants import is_static
from planner.target import Target

_MERGED_CHANNELS = 32
_FEWEST_CHANNELS = 16
"""In a merged group, for tensor cores to gain."""
_VECTOR = VECTOR_BYTES // DType.F16.size


def merge_groups(graph: Graph, target: Target, precision: str) -> None:
    tensors = graph.tensors()
    static = static_tensors(tensors)
    for tensor in tensors:
        op = tensor.op
        if tensor in static or tensor.dtype.computed is not DType.F32 or not isinstance(op, Contract | Reduce):
            continue
        operand = operand_type(tensor, target, precision)
        if operand in (DType.F16, DType.TF32) and uses_tensor_cores(target, operand) and (split := _as_groups(op)):
            weighted = split.right.loads and is_static(split.right, static) and not stays_bytes(split.right)
            if weighted and (merged := _merged(split, tensor)):
                tensor.op = reshape(merged, tensor.shape).op


def _as_groups(op: Contract | Reduce) -> Contract | None:
    """A grouped convolution as a product whose axis 1 is the group, and whose axis 2 is the channel within that."""
    if len(op.axes) < 3 or not op.over:
        return None
    if isinstance(op, Contract):
        return op if op.batch == op.axes[1:2] and op.columns == op.axes[2:3] else None
    if op.kind != "add" or op.body.op != "mul":
        return None
    channel = op.axes[1]
    widths = [e.args[1] for e in walk(op.body.args[:1]) if e.op == "floordiv" and e.args[0] is channel]
    if len(widths) != 1 or widths[0].symbols or channel.extent.symbols or int(channel.extent) % int(widths[0]):
        return None
    group, own = variable("group", channel.extent // widths[0]), variable("own", widths[0])
    left, right = (substitute(operand, {channel: group * widths[0] + own}) for operand in op.body.args)
    return _as_groups(Contract((op.axes[0], group, own, *op.axes[2:]), op.over, left, right))


def _merged(op: Contract, tensor: Tensor) -> Tensor | None:
    group, column, channel = op.axes[1], op.axes[2], op.over[-1]
    groups, width, depth = (axis.extent.high for axis in (group, column, channel))  # Weights have fixed sizes.
    counts = range(1, _MERGED_CHANNELS // max(width, depth, 1) + 1)
    count = max((n for n in counts if groups % n == 0 and n * depth % _VECTOR == 0), default=1)
    position = group * depth + channel
    side_by_side = op.left.op == "load" and position in op.left.args[1:]
    if count == 1 or count * width < _FEWEST_CHANNELS or not side_by_side:
        return None

    def operands(i: Indices, r: Indices) -> tuple[Expr, Expr]:
        at = binding((*op.axes, *op.over), (*i, *r)) | {column: i[2] % width, channel: r[-1] % depth}
        left = substitute(op.left, at | {group: i[1] * count + r[-1] // depth})
        right = substitute(op.right, at | {group: i[1] * count + i[2] // width})
        return left, branch(equal(r[-1] // depth, i[2] // width), right, 0)

    shape: list[Size] = [op.axes[0].extent, groups // count, count * width, *(axis.extent for axis in op.axes[3:])]
    merged = contract(shape, [*(axis.extent for axis in op.over[:-1]), count * depth], operands, tensor.dtype)
    merged.name, merged.origins, tensor.origins = f"{tensor.name}#merged", tensor.origins, ()
    return merged
