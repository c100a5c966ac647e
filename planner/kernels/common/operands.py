"""The two ends of a product or of attention: reading its operands, and handing its sums to the epilogue."""

from collections.abc import Sequence

from planner.ir.dtypes import DType
from planner.ir.expr import TRUE, ZERO, Expr
from planner.ir.primitives import SQUARES
from planner.ir.rewrite import binding, replace, substitute, under
from planner.ir.scalar import select
from planner.kernels.writer.elements import Elements
from planner.kernels.writer.lanes import Lanes


def operand_at(operand: Expr, axes: Sequence[Expr], positions: Sequence[Expr], live: Expr = TRUE) -> Expr:
    """An operand's element, which is zero wherever `live` is false."""
    return select(live, under(live, substitute(operand, binding(axes, positions))), 0)


def fetch_tile(block: Lanes, value: Expr, lane: Expr) -> str:
    """Put an operand's lanes into a new tile, and give its name."""
    name = block.source.fresh("operand")
    block.tile(name, value.dtype, lane)
    block.assign(name, value, lane)
    return name


def normalised(block: Lanes, sums: str, squares: str) -> str:
    """A product's sums, times the factor that its row gets for this sum of squares, if it has one."""
    if (factor := block.source.spec.row_factor) is None:
        return sums
    return f"{sums} * {block.named(replace(factor, {SQUARES: block.register(squares, DType.F32, ZERO)}))}"


def finish_elements(block: Lanes, elements: Elements, sums: str) -> None:
    """The epilogue of a complex root, whose results are the C expression `sums` of the lane `l`.

    It leaves out the moments of strips, which threads find together.
    """
    statements = [statement for statement in block.source.spec.statements if not statement.per_row]
    tile = elements.tile_for(block, statements[0])
    if elements.lane is ZERO:
        block.add(f"{{ const int l = 0; {tile} = {sums}; }}")
    else:
        block.add(f"EACH(l, {elements.lane.extent}) {tile}[l] = {sums};")
    elements.run(block, statements)
