"""Moves the operands of tensor-core kernels into shared memory, sixteen bytes at a time."""

from planner.ir.dtypes import DType
from planner.ir.expr import TRUE, Expr
from planner.kernels.common.operands import fetch_tile
from planner.kernels.spec import Spec
from planner.kernels.writer.block import bare
from planner.kernels.writer.lanes import Lanes, lane_of
from planner.layout.packing import VECTOR_BYTES

LINE_BYTES = 128
"""One swizzled line of shared memory, and a product's depth in one stage."""


def piece_lane(spec: Spec) -> Expr:
    """The elements of one piece."""
    return lane_of(VECTOR_BYTES // spec.operand_type.size)


def plain_start(block: Lanes, value: Expr) -> Expr | None:
    """The piece's address, if its bytes can be copied as they are."""
    spec = block.source.spec
    if value.op != "read" or spec.parameters[value.value].dtype is not spec.operand_type:
        return None
    return block.vector_start(value.args[1], value.args[0], spec.operand_type, piece_lane(spec))


def stage(block: Lanes, to: str, value: Expr, reused: bool = False) -> None:
    """A plain piece is copied asynchronously, through L1 if it is `reused` soon. Any other is computed in registers."""
    source = block.source
    if (start := plain_start(block, value)) is not None:
        copy = source.helper("copy_async", "ca" if reused else "cg")
        block.add(
            f"{copy}({to}, {source.pointer(value.value)} + {block.value(start)}, {bare(block.value(value.args[0]))});"
        )
    else:
        assert value.dtype is DType.F32
        spec, lane = source.spec, piece_lane(source.spec)
        tile = fetch_tile(block, value, lane)
        if spec.overflow and spec.operand_type is DType.F16 and spec.may_exceed_half(value):
            block.check_range(block.register(tile, DType.F32, lane), TRUE, lane)
        block.add(f"{source.helper('stash', spec.operand_type.value)}({to}, {tile});")
