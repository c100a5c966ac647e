"""Attention for CPUs where the queries are few, or the keys lie in a cache."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

from planner.ir import index, scalar
from planner.ir.dtypes import DType
from planner.ir.expr import ONE, TRUE, ZERO, Expr
from planner.ir.primitives import PRODUCT
from planner.ir.rewrite import replace
from planner.kernels.attention.keys import sharing_heads, visible_keys
from planner.kernels.attention.queries import place_queries
from planner.kernels.common.candidate import Candidate
from planner.kernels.common.operands import finish_elements, operand_at
from planner.kernels.common.partition import run_of, widest_lanes
from planner.kernels.spec import Spec
from planner.kernels.writer.dialect import STORED_TYPES
from planner.kernels.writer.elements import Elements
from planner.kernels.writer.holes import BodyHoles
from planner.kernels.writer.lanes import Lanes, lane_of
from planner.kernels.writer.source import Source, WrittenVariant
from planner.target import Target

_BLOCK_BYTES = 16 * 1024
"""A block of keys and values, which stays in L1."""
_QUERIES = 24
"""About how many a work-item takes, over all its heads."""
_MOST_HELD = 12


def candidates(spec: Spec, target: Target) -> Iterator[Candidate]:
    key, value = spec.operands[1:3]
    if _is_dense(spec, key, spec.over[1]) and _is_dense(spec, value, spec.column) and _lanes(spec, target) >= 4:
        yield Candidate(write)


def _is_dense(spec: Spec, operand: Expr, axis: Expr) -> bool:
    """Whether it can be read through a pointer, in vectors along the axis."""
    if operand.op != "read" or spec.parameters[operand.value].dtype not in (DType.F32, DType.F16):
        return False
    return operand.args[0] is TRUE and index.stride_along(operand.args[1], axis) is ONE


def _lanes(spec: Spec, target: Target) -> int:
    return gcd(*(widest_lanes(axis.extent, target.vector_width) for axis in (spec.over[1], spec.column)))


class _Vectors(NamedTuple):
    """How a key or a value is read."""

    type: str
    load: str
    find: Lanes
    """Points to its first element."""


@dataclass(frozen=True, kw_only=True)
class _Holes(BodyHoles):
    name = "attention_decode_cpu"

    setup: Lanes
    row_count: str
    lanes: int
    most_rows: int
    heads: int
    """Those that share keys. A work-item has a query for each of them in each of its rows."""
    depth: int
    width: int
    """With `depth`, the lengths of a key and of a value."""
    block: int
    """Keys that all the queries pass over before any goes on."""
    held: int
    """Vectors of a result that one pass keeps in registers."""
    zero_if_masked: bool
    exp: str
    find_query: Lanes
    """Names the row and the batch of query `q`, for the holes below."""
    find_keys: Lanes
    load_query: Lanes
    key: _Vectors
    value: _Vectors
    score: Lanes
    """Turns products into scores."""
    epilogue: Lanes


def write(source: Source) -> WrittenVariant:
    spec = source.spec
    query, key, value, _ = spec.operands
    position, depth = spec.over
    lanes, heads, visible = _lanes(spec, source.target), sharing_heads(spec), visible_keys(spec)
    lane, width, most_rows = lane_of(lanes), int(spec.column.extent), min(_QUERIES // heads, spec.row.extent.high)

    setup = Lanes(source)
    groups, group = place_queries(setup, max(most_rows, 1), heads)
    row_count = setup.value(spec.row.extent)

    find_query = setup.inner()
    row = find_query.declare("row", "first_row + q / HEADS", spec.row.extent)
    batch = group * heads + find_query.declare("head", "q % HEADS", heads)

    find_keys = find_query.inner()
    for name, edge in (("starts", visible.start), ("stops", visible.stop)):
        find_keys.add(f"{name}[q] = {find_keys.value(operand_at(edge, [spec.row], [row]))};")

    load_query = find_query.inner()
    along, _ = run_of(load_query, "run", "d", depth.extent, lane, whole=True)
    element = operand_at(query, (spec.batch, spec.row, depth), (batch, row, along))
    load_query.assign("(queries[q] + d)", element, lane)

    def vectors(name: str, operand: Expr, axis: Expr, place: str) -> _Vectors:
        find, stored = find_query.inner(), spec.parameters[operand.value].dtype
        at = (batch, find.declare("key", place, position.extent), ZERO)
        address = find.value(operand_at(operand.args[1], (spec.batch, position, axis), at))
        find.add(f"{name} = {source.pointer(operand.value)} + {address};")
        return _Vectors(STORED_TYPES[stored], source.helper("load_vector", stored.value, lanes), find)

    scoring = find_query.inner()
    at = scalar.minimum(scoring.declare("key", "first + j", position.extent) + lane, position.extent - 1)
    scored = operand_at(visible.score, (spec.batch, spec.row, position), (batch, row, at))
    tile = "(scores + j)"
    scoring.assign(tile, replace(scored, {PRODUCT: scoring.register(tile, DType.F32, lane)}), lane)

    epilogue = find_query.inner()
    column, _ = run_of(epilogue, "run", "c", spec.column.extent, lane, whole=True)
    elements = Elements({spec.batch: batch, spec.row: row, spec.column: column}, lane)
    finish_elements(epilogue, elements, "empty ? 0.0f : sums[q][c + l] * inverse")

    holes = _Holes(
        setup=setup,
        row_count=row_count,
        lanes=lanes,
        most_rows=max(most_rows, 1),
        heads=heads,
        depth=int(depth.extent),
        width=width,
        block=max(min(_BLOCK_BYTES // (4 * (depth.extent.high + width)), 64) // lanes, 1) * lanes,
        held=max(count for count in range(1, _MOST_HELD + 1) if width // lanes % count == 0),
        zero_if_masked=spec.zero_if_masked,
        exp=source.helper("inline_decay", f"float{lanes}"),
        find_query=find_query,
        find_keys=find_keys,
        load_query=load_query,
        key=vectors("key[t]", key, depth, "first + min(j + t, keys - 1)"),
        value=vectors("value", value, spec.column, "first + j"),
        score=scoring,
        epilogue=epilogue,
    )
    return source.finish(f"{heads} heads, vectors along the depth", groups, holes)
