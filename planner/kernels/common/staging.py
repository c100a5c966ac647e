"""Moves the operands of tensor-core kernels into shared memory or registers, sixteen bytes at a time."""

from planner.ir.dtypes import DType
from planner.ir.expr import TRUE, Expr
from planner.ir.scalar import cast, conjuncts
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


def is_stored_as_wanted(spec: Spec, value: Expr) -> bool:
    """Whether it is a read of bytes that tensor cores take as they are."""
    return value.op == "read" and spec.parameters[value.value].dtype in (spec.operand_type, spec.right_type)


def levels_and_padding(operand: Expr) -> tuple[Expr, Expr | None]:
    """An integer operand as a read of bytes, if it is one, and its value where that read's guard fails, unless 0."""
    guard, levels, padding = operand.args if operand.op == "select" else (None, operand, None)
    if levels.dtype is not DType.I32 or levels.op != "cast" or (read := levels.args[0]).op != "read":
        return operand, None
    if read.dtype.size > 1 or (guard is not None and conjuncts(guard) != conjuncts(read.args[0])):
        return operand, None
    return read, None if padding is None or padding.constant == 0 else padding


def plain_start(block: Lanes, value: Expr) -> Expr | None:
    """The piece's address, if its bytes can be copied as they are."""
    spec = block.source.spec
    if not is_stored_as_wanted(spec, value):
        return None
    return block.vector_start(value.args[1], value.args[0], spec.operand_type, piece_lane(spec))


def load_piece(block: Lanes, to: str, read: Expr, padding: Expr | None) -> None:
    """Put a plain piece into the four registers at `to`."""
    start = plain_start(block, read)
    wanted = "false" if start is None else block.value(read.args[0])
    pointer = "0" if start is None else f"{block.source.pointer(read.value)} + {block.value(start)}"
    filler = "0" if padding is None else f"(uchar){block.value(padding)} * 0x01010101u"
    block.add(f"{block.source.helper('load_or_fill')}({to}, {pointer}, {bare(wanted)}, {filler});")


def stage(block: Lanes, to: str, value: Expr, reused: bool = False, padding: Expr | None = None) -> None:
    """A plain piece is copied asynchronously, through L1 if it is `reused` soon. Any other is computed in registers.

    `padding` is the byte that a plain piece is filled with where its guard fails, if that is not 0.
    """
    source = block.source
    if (start := plain_start(block, value)) is not None and source.target.tensor_cores:
        copy = source.helper("copy_async" if padding is None else "copy_or_fill", "ca" if reused else "cg")
        arguments = [to, f"{source.pointer(value.value)} + {block.value(start)}", bare(block.value(value.args[0]))]
        arguments += [] if padding is None else [bare(block.value(padding))]
        block.add(f"{copy}({', '.join(arguments)});")
    else:
        block.add(f"{source.helper('stash', source.spec.operand_type.value)}({to}, {_computed(block, value)});")


def hold(block: Lanes, to: str, value: Expr) -> None:
    """Put a piece into the four registers at `to`."""
    source = block.source
    if (start := plain_start(block, value)) is not None:
        pointer, wanted = f"{source.pointer(value.value)} + {block.value(start)}", bare(block.value(value.args[0]))
        block.add(f"{source.helper('load_words', 4)}({to}, {pointer}, {wanted});")
    else:
        block.add(f"{source.helper('round_piece', source.spec.operand_type.value)}({to}, {_computed(block, value)});")


def _computed(block: Lanes, value: Expr) -> str:
    """The name of a tile with the piece's values, which are about to be rounded."""
    spec, lane = block.source.spec, piece_lane(block.source.spec)
    value = cast(value, DType.I32) if spec.operand_type.is_integer else value
    tile = fetch_tile(block, value, lane)
    if spec.overflow and spec.operand_type is DType.F16 and spec.may_exceed_half(value):
        block.check_range(block.register(tile, DType.F32, lane), TRUE, lane)
    return tile
