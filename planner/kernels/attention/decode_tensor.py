"""Attention over a cache of halves on NVIDIA's tensor cores, where each row brings one query or a few."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import ceil

from planner.ir import index
from planner.ir.dtypes import DType
from planner.ir.expr import TRUE, ZERO, Expr
from planner.kernels.attention.keys import sharing_heads, visible_keys
from planner.kernels.attention.queries import place_queries, typical_sizes
from planner.kernels.attention.scores import write_score
from planner.kernels.common.candidate import Candidate
from planner.kernels.common.operands import finish_elements, operand_at
from planner.kernels.common.partition import run_of
from planner.kernels.common.staging import hold, piece_lane
from planner.kernels.spec import Dims, Spec
from planner.kernels.writer.block import flag
from planner.kernels.writer.elements import Elements
from planner.kernels.writer.holes import BodyHoles
from planner.kernels.writer.lanes import Lanes
from planner.kernels.writer.source import Source, WrittenVariant
from planner.target import REGISTER_FILE, Target

_TILE = 16
"""Keys."""


@dataclass(frozen=True)
class _Team:
    heads: int
    split: int
    """Blocks, which form a cluster."""
    warps: int
    at_once: int
    """Tiles that a warp holds."""
    deep: int
    wide: int
    """A key's features in units of 32, and a value's in units of 64."""

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def registers(self) -> int:
        return self.at_once * (8 * self.deep + 16 * self.wide + 4) + 4 * self.deep + 32 * self.wide + 40

    @property
    def resident(self) -> int:
        return REGISTER_FILE // (self.threads * self.registers)

    @property
    def shared_bytes(self) -> int:
        inbox = 16 * (64 * self.wide * self.heads + self.split + 1) if self.split > 1 else 0
        return 4 * self.warps * self.heads * (64 * self.wide + 4) + inbox


def _is_whole_cache(spec: Spec, operand: Expr) -> bool:
    """Whether it reads a cache's positions in their order. Only then are its first keys those of earlier runs."""
    if operand.op != "read" or not spec.parameters[operand.value].state or spec.ranges is None:
        return False
    (guard, address), position, own = operand.args, spec.over[0], spec.ranges.own
    stride = index.stride_along(address, position)
    return guard is TRUE and position.extent is own.past + own.count and stride is not None and stride.low > 0


def candidates(spec: Spec, target: Target) -> Iterator[Candidate]:
    cached = all(_is_whole_cache(spec, operand) for operand in spec.operands[1:3])
    if not target.tensor_cores or spec.operand_type is not DType.F16 or not cached:
        return
    deep, wide = ceil(spec.over[1].extent.high / 32), ceil(spec.column.extent.high / 64)
    for split, warps, at_once in product((1, 2, 4, 8) if target.clusters else (1,), (4, 8, 16), (1, 2)):
        team = _Team(sharing_heads(spec), split, warps, at_once, deep, wide)
        if team.resident and team.registers <= 240 and team.shared_bytes <= target.local_bytes:
            yield Candidate(partial(write, team=team), partial(_cost, spec, target, team))


def _cost(spec: Spec, target: Target, team: _Team, dims: Dims) -> float:
    """In nanoseconds. Contexts grow, so it counts half as many keys again as the typical past has."""
    count, queries, keys = typical_sizes(spec, dims)
    per_unit = ceil(count * queries / team.heads * team.split / target.compute_units)
    rounds = ceil(1.5 * keys / (_TILE * team.warps * team.split * team.at_once))
    through_a_unit = per_unit * 1.5 * keys / team.split * (64 * team.deep + 128 * team.wide) / 60
    waits = (ceil(per_unit / team.resident) * rounds - 1) * 700
    joining = 300 * (team.split > 1) + 20 * (team.warps + team.split) + 100 * team.at_once
    return max(through_a_unit, waits) + waits / 4 + ceil(per_unit / team.resident) * joining


@dataclass(frozen=True, kw_only=True)
class _Holes(BodyHoles):
    name = "attention_decode_tensor"

    setup: Lanes
    start: str
    stop: str
    """With `start`, the range of keys that the row can see."""
    heads: int
    split: int
    warps: int
    at_once: int
    deep: int
    wide: int
    width: Expr
    zero_if_masked: bool
    exp: str
    multiply: str
    pair: str
    permute: str
    shuffle: str
    expect: str | None
    await_phase: str | None
    send: str | None
    """With the seven before it, the names of helpers."""
    load_query: Lanes
    load_key: Lanes
    load_value: Lanes
    score: Lanes
    """Turns a product into a score."""
    epilogue: Lanes


def write(source: Source, team: _Team) -> WrittenVariant:
    spec, lane, visible = source.spec, piece_lane(source.spec), visible_keys(source.spec)
    query, key, value, _ = spec.operands
    position, depth = spec.over

    setup = Lanes(source)
    groups, group = place_queries(setup, 1, team.heads, team.split)
    row = setup.declare("row", "first_row", spec.row.extent)
    start, stop = (setup.value(operand_at(edge, [spec.row], [row])) for edge in (visible.start, visible.stop))

    def with_head(head: str) -> tuple[Lanes, Expr]:
        block = setup.inner()
        return block, group * team.heads + block.declare("head", head, team.heads)

    def piece_of(block: Lanes, axis: Expr, unit: int, own: str) -> tuple[Expr, Expr]:
        return run_of(block, "run", f"{unit} * c + 8 * {own}", axis.extent, lane, axis.extent.high % unit == 0)

    load_query, batch = with_head("line")
    run, inside = piece_of(load_query, depth, 32, "piece")
    element = operand_at(query, (spec.batch, spec.row, depth), (batch, row, run), inside & flag("(line < HEADS)"))
    hold(load_query, "queries[c]", element)

    def load(to: str, operand: Expr, axis: Expr, unit: int, own: str) -> Lanes:
        block = setup.inner()
        at, (run, inside) = block.declare("key", "at", position.extent), piece_of(block, axis, unit, own)
        place = group * team.heads, at, run
        hold(block, to, operand_at(operand, (spec.batch, position, axis), place, flag("present") & inside))
        return block

    scoring, batch = with_head("line")
    at = batch, row, scoring.declare("key", "at", position.extent)
    write_score(scoring, "scores[u][j][l]", visible.score, at, "product")

    epilogue, batch = with_head("(uint)item / WIDTH")
    column = epilogue.declare("column", "(uint)item % WIDTH", spec.column.extent)
    elements = Elements({spec.batch: batch, spec.row: row, spec.column: column}, ZERO)
    finish_elements(epilogue, elements, "empty ? 0.0f : sum / divisor")

    holes = _Holes(
        threads=team.threads,
        registers=team.registers,
        shared_bytes=team.shared_bytes,
        resident=team.resident,
        cluster=team.split,
        setup=setup,
        start=start,
        stop=stop,
        heads=team.heads,
        split=team.split,
        warps=team.warps,
        at_once=team.at_once,
        deep=team.deep,
        wide=team.wide,
        width=spec.column.extent,
        zero_if_masked=spec.zero_if_masked,
        exp=source.helper("fast_exp") if spec.relaxed else "exp",
        multiply=source.helper("mma", DType.F16.value),
        pair=source.helper("half_pair"),
        permute=source.helper("permute_bytes"),
        shuffle=source.helper("shuffle"),
        expect=source.helper("expect_bytes") if team.split > 1 else None,
        await_phase=source.helper("await_phase") if team.split > 1 else None,
        send=source.helper("send_counted") if team.split > 1 else None,
        load_query=load_query,
        load_key=load("keys[u][j][c]", key, depth, 32, "piece"),
        load_value=load("values[u][j][c]", value, spec.column, 64, "line"),
        score=scoring,
        epilogue=epilogue,
    )
    label = f"mma {team.heads} heads, keys in {team.split}x{team.warps}x{team.at_once} tiles"
    return source.finish(label, groups, holes)
