"""The positions of a line's first elements in sorted order. Ties keep their order."""

from collections.abc import Callable
from dataclasses import dataclass

from planner.ir import scalar
from planner.ir.expr import variable
from planner.ir.primitives import Sort
from planner.ir.rewrite import binding, substitute
from planner.kernels.sequential.lines import Geometry, Lines
from planner.kernels.writer.block import Block
from planner.kernels.writer.holes import BodyHoles
from planner.kernels.writer.source import Source, WrittenVariant


@dataclass(frozen=True, kw_only=True)
class _Holes(BodyHoles):
    name = "sort"

    lines: Geometry
    candidates: str
    """How many elements compete for the line's places."""
    precedes: Callable[[str, str], Block]


def write(source: Source, op: Sort) -> WrittenVariant:
    lines, size = Lines(source, op), op.over[0].extent

    def precedes(first: str, second: str) -> Block:
        """Sets `wins` to whether one candidate, named by its C variable, comes before another."""
        a, b = variable(first, size), variable(second, size)
        low, high = (substitute(op.key, binding(op.over, [at])) for at in ((b, a) if op.descending else (a, b)))
        ahead, tied = scalar.less(low, high), scalar.equal(low, high)
        if op.key.dtype.is_float:
            ahead |= scalar.is_nan(high) & ~scalar.is_nan(low)
            tied |= scalar.is_nan(high) & scalar.is_nan(low)
        return lines.statement("wins = {0};", ahead | (tied & scalar.less(a, b)))

    items = lines.count if source.target.kind == "cpu" else lines.count * size
    candidates = lines.outer.value(size)
    holes = _Holes(threads=lines.threads, candidates=candidates, precedes=precedes, lines=lines.geometry())
    return source.finish("sort", lines.groups(items, lines.threads), holes)
