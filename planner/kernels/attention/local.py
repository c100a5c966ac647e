"""Attention for any GPU, through local memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import ceil

from planner.ir.expr import ZERO, Expr
from planner.kernels.attention.queries import keys_needed, place_queries, typical_sizes
from planner.kernels.attention.scores import write_score
from planner.kernels.common.candidate import Candidate
from planner.kernels.common.operands import finish_elements, operand_at
from planner.kernels.common.partition import run_of
from planner.kernels.spec import Dims, Spec
from planner.kernels.writer.elements import Elements
from planner.kernels.writer.holes import BodyHoles
from planner.kernels.writer.lanes import Lanes, lane_of
from planner.kernels.writer.source import Source, WrittenVariant
from planner.target import Target

_KEYS_AT_ONCE = 8
_MOST_HELD = 128
"""Features of a query and of its result that one thread can keep in registers."""


def candidates(spec: Spec, target: Target) -> Iterator[Candidate]:
    for threads in (32, 64, 128):
        if threads <= target.max_group_size:
            yield Candidate(partial(write, threads=threads), partial(_cost, spec, target, threads))


def _team(spec: Spec, target: Target) -> int:
    """The threads that divide a wide head's features. They need warp shuffles to add up their parts of a score."""
    features = spec.over[1].extent.high + spec.column.extent.high
    return next((team for team in (1, 2, 4, 8) if features <= team * _MOST_HELD), 16) if target.capability else 1


def _cost(spec: Spec, target: Target, threads: int, dims: Dims) -> float:
    return ceil(typical_sizes(spec, dims)[1] * _team(spec, target) / threads) * (threads + 16)


@dataclass(frozen=True, kw_only=True)
class _Holes(BodyHoles):
    name = "attention_local"

    setup: Lanes
    key_count: str
    depth: int
    width: int
    """With `depth`, the lengths of a key and of a value, rounded up to four for each thread of a team."""
    team: int
    block: int
    """Keys that are held at a time."""
    zero_if_masked: bool
    load_query: Lanes
    load_keys: Lanes
    load_values: Lanes
    score: Lanes
    """Turns a product into a score, with its scale and mask."""
    epilogue: Lanes


def write(source: Source, threads: int) -> WrittenVariant:
    spec, four = source.spec, lane_of(4)
    query, key, value, score = spec.operands
    position, depth = spec.over
    team = _team(spec, source.target)
    queries = threads // team
    padded_depth, padded_width = (4 * team * ceil(axis.extent.high / (4 * team)) for axis in (depth, spec.column))

    def four_of(block: Lanes, axis: Expr, start: str) -> tuple[Expr, Expr]:
        return run_of(block, "run", start, axis.extent, four, whole=ceil(axis.extent.high / 4) % team == 0)

    setup = Lanes(source)
    groups, batch = place_queries(setup, queries)
    row, live = run_of(setup, "row", "first_row + ITEM / TEAM", spec.row.extent, ZERO)
    key_count = keys_needed(setup, queries)

    load_query = setup.inner()
    d, inside = four_of(load_query, depth, "4 * (d * TEAM + member)")
    element = operand_at(query, (spec.batch, spec.row, depth), (batch, row, d), live & inside)
    load_query.each_lane(four, "query[4 * d + l] = {0};", element)

    def load(name: str, operand: Expr, axis: Expr, size: int) -> Lanes:
        block = setup.inner()
        at, present = run_of(block, "key", f"first_key + piece / {size // 4}", position.extent, ZERO)
        run, inside = four_of(block, axis, f"piece % {size // 4} * 4")
        element = operand_at(operand, (spec.batch, position, axis), (batch, at, run), present & inside)
        block.each_lane(four, f"{name}[4 * piece + l] = {{0}};", element)
        return block

    scoring = setup.inner()
    at = (batch, row, scoring.declare("key", "first_key + j", position.extent))
    write_score(scoring, "scores[j]", score, at, "scores[j]", live)

    epilogue = setup.inner()
    column, inside = four_of(epilogue, spec.column, "4 * (c * TEAM + member)")
    elements = Elements({spec.batch: batch, spec.row: row, spec.column: column}, four, live & inside)
    finish_elements(epilogue, elements, "empty ? 0.0f : sums[4 * c + l] * inverse")

    holes = _Holes(
        threads=threads,
        registers=(padded_depth + padded_width) // team + 48,
        shared_bytes=4 * _KEYS_AT_ONCE * (padded_depth + padded_width),
        setup=setup,
        depth=padded_depth,
        width=padded_width,
        team=team,
        block=_KEYS_AT_ONCE,
        key_count=key_count,
        zero_if_masked=spec.zero_if_masked,
        load_query=load_query,
        load_keys=load("keys", key, depth, padded_depth),
        load_values=load("values", value, spec.column, padded_width),
        score=scoring,
        epilogue=epilogue,
    )
    return source.finish(f"{queries} queries", groups, holes)
