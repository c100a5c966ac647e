"""The limit that top-k and top-p set on a line's logits, found by bisection. One work-group takes one line."""

from dataclasses import dataclass

from planner.ir.expr import variable
from planner.ir.primitives import Cutoff
from planner.ir.rewrite import binding
from planner.kernels.sequential.lines import Geometry, Lines
from planner.kernels.writer.block import Block
from planner.kernels.writer.holes import BodyHoles
from planner.kernels.writer.source import Source, WrittenVariant

_MOST_THREADS = 512
_TEAMS = 16
"""A group's results are joined in two stages: to so many, and then to one."""
_BATCH = 16


@dataclass(frozen=True, kw_only=True)
class _Holes(BodyHoles):
    name = "cutoff"

    lines: Geometry
    candidates: str
    teams: int
    batch: int
    """The logits that a thread loads together."""
    number: str
    """The C type in which it takes them: a whole vector on a CPU."""
    settings: Block
    """Declares `factor`, `count` and `share`."""
    load_logit: Block
    """Sets `logits[i]` to the one numbered `candidate`."""


def write(source: Source, op: Cutoff) -> WrittenVariant:
    lines, size, target = Lines(source, op), op.over[0].extent, source.target
    lines.at |= binding(op.over, [variable("candidate", size)])
    on_gpu = target.kind == "gpu"
    threads = max(min(_MOST_THREADS, target.max_group_size) // _TEAMS, 1) * _TEAMS if on_gpu else 1
    batch = _BATCH if on_gpu else min(2 * target.vector_width, _BATCH)
    holes = _Holes(
        threads=threads,
        shared_bytes=16 * (threads + _TEAMS) * on_gpu,
        registers=64,
        candidates=lines.outer.value(size),
        teams=_TEAMS,
        batch=batch,
        number="float" if on_gpu else f"float{batch}",
        settings=lines.statement("const float factor = {0}, count = {1}, share = {2};", op.factor, op.count, op.share),
        load_logit=lines.statement("logits[i] = {0};", op.logit),
        lines=lines.geometry(),
    )
    return source.finish("bisection", lines.count, holes)
