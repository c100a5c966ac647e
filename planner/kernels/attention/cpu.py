"""Attention for CPUs."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil

from planner.ir import index, scalar
from planner.ir.dtypes import DType
from planner.ir.expr import Expr
from planner.ir.primitives import PRODUCT
from planner.ir.rewrite import replace
from planner.kernels.attention.queries import keys_needed, place_queries
from planner.kernels.common.candidate import Candidate
from planner.kernels.common.operands import finish_elements, operand_at
from planner.kernels.common.partition import even_part, run_of, widest_lanes
from planner.kernels.spec import Spec
from planner.kernels.writer.elements import Elements
from planner.kernels.writer.holes import BodyHoles
from planner.kernels.writer.lanes import Lanes, lane_of
from planner.kernels.writer.source import Source, WrittenVariant
from planner.target import Target

_BLOCK_BYTES = 24 * 1024
"""A block of keys and values, which stays in L1."""
_MOST_QUERIES = 128


def candidates(spec: Spec, target: Target) -> Iterator[Candidate]:
    yield Candidate(write)


@dataclass(frozen=True, kw_only=True)
class _Holes(BodyHoles):
    name = "attention_cpu"

    setup: Lanes
    row_count: str
    key_count: str
    lanes: int
    vectors: int
    """Vectors of queries that one work-item takes."""
    depth: Expr
    width: int
    """With `depth`, the lengths of a key and of a value."""
    block: int
    """Keys that are held at a time."""
    at_once: int
    """Sums that one pass keeps in registers."""
    store_lanes: Expr
    zero_if_masked: bool
    exp: str
    transpose: str
    load_query: Lanes
    load_key: Lanes
    load_value: Lanes
    score: Lanes
    """Turns a product into a score, with its scale and mask."""
    epilogue: Lanes


def write(source: Source) -> WrittenVariant:
    spec, target = source.spec, source.target
    query, key, value, score = spec.operands
    position, depth = spec.over
    lanes = min(2 * target.vector_width, 16)
    at_once = 6 if lanes > target.vector_width and target.vector_registers < 32 else 12
    lane, rows, keys, width = lane_of(lanes), spec.row.extent, position.extent, spec.column.extent
    block = even_part(keys, min(_BLOCK_BYTES // (4 * (depth.extent.high + width.high)), 72), at_once)
    queries = even_part(rows, max(_MOST_QUERIES // ceil(target.compute_units / 4), lanes), lanes)

    setup = Lanes(source)
    groups, batch = place_queries(setup, queries)
    row_count, key_count = setup.value(rows), keys_needed(setup, queries)

    def copy(statement: str, operand: Expr, outer: Expr, place: str, inner: Expr) -> Lanes:
        """A loop that runs `statement` for the operand's elements `c + l` along `inner`, at `place` along `outer`."""
        code, run = setup.inner(), lane_of(widest_lanes(inner.extent, target.vector_width))
        at = code.declare("at", place, outer.extent)
        body = code.inner()
        along, _ = run_of(body, "run", "c", inner.extent, run, whole=True)
        element = operand_at(operand, (spec.batch, outer, inner), (batch, at, along))
        body.each_lane(run, statement if run.op == "variable" else statement.replace(" + l", ""), element)
        code.add(f"#pragma nounroll\nfor (int c = 0; c < {inner.extent}; c += {run.extent}) {{\n{body}\n}}")
        return code

    scoring = setup.inner()
    vector = scoring.declare("vector", "first_row / LANES + q", index.ceil_div(rows, lanes))
    at = (batch, scalar.minimum(vector * lanes + lane, rows - 1), scoring.declare("key", "first_key + j", keys))
    scored = operand_at(score, (spec.batch, spec.row, position), at)
    scoring.assign("scores[j]", replace(scored, {PRODUCT: scoring.register("scores[j]", DType.F32, lane)}), lane)

    epilogue, store_lane = setup.inner(), lane_of(widest_lanes(width, target.vector_width))
    row = epilogue.declare("row", "first_row + q * LANES + r", rows)
    column, _ = run_of(epilogue, "run", "c", width, store_lane, whole=True)
    elements = Elements({spec.batch: batch, spec.row: row, spec.column: column}, store_lane)
    finish_elements(epilogue, elements, "lines[r][c + l]")

    holes = _Holes(
        setup=setup,
        lanes=lanes,
        vectors=queries // lanes,
        depth=depth.extent,
        width=int(width),
        block=block,
        at_once=at_once,
        store_lanes=store_lane.extent,
        zero_if_masked=spec.zero_if_masked,
        exp=source.helper("inline_decay", f"float{lanes}"),
        transpose=source.helper("transpose_square"),
        load_query=copy("lines[r][c + l] = {0};", query, spec.row, "first_row + min(q * LANES + r, rows - 1)", depth),
        load_key=copy("key[j][c + l] = {0};", key, position, "first_key + min(j, keys - 1)", depth),
        load_value=copy("value[j][c + l] = {0};", value, position, "first_key + j", spec.column),
        score=scoring,
        epilogue=epilogue,
        row_count=row_count,
        key_count=key_count,
    )
    return source.finish(f"{queries} queries", groups, holes)
