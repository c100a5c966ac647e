"""A copy of a tensor with updates applied in order, at positions that come from data."""

from dataclasses import dataclass
from functools import partial

from planner.ir import scalar
from planner.ir.expr import ONE, variable
from planner.ir.index import value_at
from planner.ir.primitives import Scatter
from planner.ir.rewrite import binding
from planner.kernels.common.candidate import Candidate
from planner.kernels.sequential.lines import Geometry, Lines, declared, line_cost, team_sizes
from planner.kernels.spec import Dims
from planner.kernels.writer.block import Block
from planner.kernels.writer.dialect import STORED_TYPES
from planner.kernels.writer.holes import BodyHoles
from planner.kernels.writer.source import Source, WrittenVariant
from planner.target import Target

_CPU_RUN = 64
"""Neighbouring lines that a CPU scatters together, where lines lie across memory."""


@dataclass(frozen=True, kw_only=True)
class _Holes(BodyHoles):
    name = "scatter"

    lines: Geometry
    team: int
    """Threads that share a line."""
    run: int
    """Lines for one work-item of a CPU."""
    across: bool
    """Whether lines lie across memory."""
    type: str
    updates: str
    copy: Block
    aim: Block
    """Declares the position that an update goes to, which is negative if it is on another line."""
    update: Block


def candidates(op: Scatter, target: Target) -> list[Candidate]:
    teams = team_sizes(op, target, (32, 2048))
    return [Candidate(partial(write, op=op, team=team), partial(_cost, op, target, team)) for team in teams]


def _cost(op: Scatter, target: Target, team: int, dims: Dims) -> float:
    share = value_at(op.axes[op.axis].extent, dims) / team
    return line_cost(op, target, team, share + value_at(op.over[0].extent, dims), dims)


def write(source: Source, op: Scatter, team: int) -> WrittenVariant:
    lines, (number,) = Lines(source, op), op.over
    lines.at |= binding([number], [variable("update", number.extent)])
    across = lines.stride is not ONE
    run = _CPU_RUN if across and source.target.kind == "cpu" else 1
    value = op.update if op.kind is None else scalar.apply(op.kind, declared("(*cell)", op.update), op.update)
    holes = _Holes(
        threads=lines.threads,
        team=team,
        run=run,
        across=across,
        type=STORED_TYPES[op.update.dtype],
        updates=lines.outer.value(number.extent),
        copy=lines.statement("*cell = {0};", op.base),
        aim=lines.statement("const long aim = {0};", op.target),
        update=lines.statement("*cell = {0};", value),
        lines=lines.geometry(),
    )
    return source.finish(f"team {team}", lines.groups(lines.count * team, lines.threads * run), holes)
