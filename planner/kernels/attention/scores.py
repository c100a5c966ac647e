"""The step from a product to a score, for the GPU bodies in which a thread takes one key at a time."""

from collections.abc import Sequence

from planner.ir import scalar
from planner.ir.dtypes import DType
from planner.ir.expr import TRUE, ZERO, Expr
from planner.ir.primitives import PRODUCT
from planner.ir.rewrite import replace
from planner.kernels.common.operands import operand_at
from planner.kernels.writer.block import flag
from planner.kernels.writer.lanes import Lanes


def write_score(block: Lanes, to: str, score: Expr, at: Sequence[Expr], product: str, live: Expr = TRUE) -> None:
    """`at` is a batch, a row and a key. Where the template's `present` is false, the key gets no weight."""
    spec, present = block.source.spec, flag("present")
    scored = operand_at(score, (spec.batch, spec.row, spec.over[0]), at, live & present)
    scored = replace(scored, {PRODUCT: block.register(product, DType.F32, ZERO)})
    block.assign(to, scalar.select(present, scored, float("-inf")), ZERO)
