"""Running sums and products along an axis."""

from dataclasses import dataclass
from functools import partial

from planner.ir import scalar
from planner.ir.index import value_at
from planner.ir.primitives import Scan, identity_of
from planner.kernels.common.candidate import Candidate
from planner.kernels.sequential.lines import Geometry, Lines, declared, line_cost, team_sizes
from planner.kernels.spec import Dims
from planner.kernels.writer.block import Block
from planner.kernels.writer.dialect import C_TYPES
from planner.kernels.writer.holes import BodyHoles
from planner.kernels.writer.source import Source, WrittenVariant
from planner.target import Target


@dataclass(frozen=True, kw_only=True)
class _Holes(BodyHoles):
    name = "scan"

    lines: Geometry
    team: int
    """Threads that share a line."""
    per_group: int
    """Lines for one work-group."""
    type: str
    restart: Block
    add_element: Block
    add_piece: Block
    """Adds the total of an earlier thread's piece of the line."""


def candidates(op: Scan, target: Target) -> list[Candidate]:
    teams = team_sizes(op, target, [size for size in (32, 256) if size <= target.max_group_size])
    return [Candidate(partial(write, op=op, team=team), partial(_cost, op, target, team)) for team in teams]


def _cost(op: Scan, target: Target, team: int, dims: Dims) -> float:
    share = value_at(op.axes[op.axis].extent, dims) / team
    return line_cost(op, target, team, share * min(team, 2) + team / 8, dims)


def write(source: Source, op: Scan, team: int) -> WrittenVariant:
    lines, total = Lines(source, op), declared("total", op.body)
    threads = max(lines.threads // team, 1) * team
    per_group = max(4096 // max(lines.along.extent.high, 1), 1) if source.target.kind == "cpu" else threads // team
    holes = _Holes(
        threads=threads,
        shared_bytes=8 * threads if team > 1 else 0,
        team=team,
        per_group=per_group,
        type=C_TYPES[op.body.dtype],
        restart=lines.statement("total = {0};", identity_of(op.kind, total.dtype)),
        add_element=lines.statement("total = {0};", scalar.apply(op.kind, total, op.body)),
        add_piece=lines.statement("total = {0};", scalar.apply(op.kind, total, declared("pieces[earlier]", total))),
        lines=lines.geometry(),
    )
    return source.finish(f"team {team}", lines.groups(lines.count, per_group), holes)
