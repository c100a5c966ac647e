"""Class probabilities from those within pairs of classes. One thread takes one line."""

from dataclasses import dataclass

from planner.ir.expr import variable
from planner.ir.primitives import Coupling
from planner.ir.rewrite import binding, substitute
from planner.kernels.sequential.lines import Geometry, Lines
from planner.kernels.writer.block import Block
from planner.kernels.writer.holes import BodyHoles
from planner.kernels.writer.source import Source, WrittenVariant

_LINES_ON_A_CPU = 64


@dataclass(frozen=True, kw_only=True)
class _Holes(BodyHoles):
    name = "coupling"

    lines: Geometry
    per_group: int
    sweeps: int
    tolerance: float
    load_entry: Block
    """Sets `entry` to the matrix's element at `position` and `other`."""


def write(source: Source, op: Coupling) -> WrittenVariant:
    lines, classes = Lines(source, op), op.over[0].extent
    per_group = _LINES_ON_A_CPU if source.target.kind == "cpu" else lines.threads
    entry = substitute(op.matrix, binding(op.over, [variable("other", classes)]))
    holes = _Holes(
        threads=lines.threads,
        per_group=per_group,
        sweeps=op.MOST_SWEEPS,
        tolerance=op.TOLERANCE / int(classes),
        load_entry=lines.statement("const float entry = {0};", entry),
        lines=lines.geometry(),
    )
    return source.finish("coupling", lines.groups(lines.count, per_group), holes)
