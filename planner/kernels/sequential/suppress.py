"""Non-maximum suppression, a round of the best remaining boxes at a time, so that no line is ever sorted whole."""

from dataclasses import dataclass

from planner.ir.expr import variable
from planner.ir.primitives import Suppress
from planner.ir.rewrite import binding
from planner.kernels.sequential.lines import Geometry, Lines
from planner.kernels.writer.block import Block
from planner.kernels.writer.holes import BodyHoles
from planner.kernels.writer.source import Source, WrittenVariant

_ROUND = 256
"""The most boxes in a round. On a GPU each has a thread."""


@dataclass(frozen=True, kw_only=True)
class _Holes(BodyHoles):
    name = "suppress"

    lines: Geometry
    round: int
    candidates: str
    settings: Block
    """Declares `overlap` and `limit`."""
    score: Block
    """Declares `score` and `eligible`, for the box numbered `candidate`."""
    corners: Block
    """Sets the four floats of `box` for the box numbered `candidate`."""


def write(source: Source, op: Suppress) -> WrittenVariant:
    lines, count = Lines(source, op), op.over[0].extent
    lines.at |= binding(op.over, [variable("candidate", count)])
    on_gpu = source.target.kind == "gpu"
    size = min(_ROUND, max(source.target.max_group_size // 32, 1) * 32) if on_gpu else _ROUND
    holes = _Holes(
        threads=size if on_gpu else 1,
        shared_bytes=(16 + size * (28 + max(size // 8, 16))) * on_gpu,
        round=size,
        candidates=lines.outer.value(count),
        settings=lines.statement("const float overlap = {0};\nconst int limit = {1};", op.overlap, op.limit),
        score=lines.statement("const float score = {0};\nconst bool eligible = {1};", op.score, op.eligible),
        corners=lines.statement(
            "box.x = {0}, box.y = {1}, box.z = {2}, box.w = {3};", op.top, op.left, op.bottom, op.right
        ),
        lines=lines.geometry(),
    )
    return source.finish(f"rounds of {size}", lines.count, holes)
