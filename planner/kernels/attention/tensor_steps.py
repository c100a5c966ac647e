"""What attention's two bodies for tensor cores share: their tiles, and the steps that `tensor_steps.jinja` writes."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil, log
from typing import NamedTuple

from planner.ir import scalar
from planner.ir.dtypes import DType
from planner.ir.expr import TRUE, ZERO, Expr, walk
from planner.ir.polynomial import content
from planner.ir.primitives import PRODUCT
from planner.ir.rewrite import replace, substitute
from planner.kernels.attention.keys import causal_keys, is_cached
from planner.kernels.attention.queries import keys_needed
from planner.kernels.common.operands import finish_elements, operand_at
from planner.kernels.common.partition import name_bounds, run_of
from planner.kernels.common.staging import LINE_BYTES, piece_lane, stage
from planner.kernels.spec import Spec
from planner.kernels.writer.elements import Elements
from planner.kernels.writer.lanes import Lanes, lane_of
from planner.layout.packing import VECTOR_BYTES

_FEW_KEYS = 512
"""Up to here, a fixed number of keys is cut into even blocks."""


@dataclass(frozen=True)
class AttentionTiling:
    warps: int
    """Each has 16 queries."""
    block: int
    """Keys in one stage."""
    stages: int
    depth: int
    width: int
    """With `depth`, rounded up to whole matrix instructions."""
    size: int
    terms: int
    wgmma: bool

    def pitch(self, elements: int) -> int:
        """Bytes for one row. `mma.sync` has an odd number of pieces, so that eight rows fall into different banks."""
        size = elements * self.size
        return ceil(size / LINE_BYTES) * LINE_BYTES if self.wgmma else size + VECTOR_BYTES

    def place(self, row: str, piece: str, rows: int, elements: int) -> str:
        """A piece's offset in a tile. `wgmma` reads panels that are one swizzled line wide."""
        if self.wgmma:
            return f"({piece} / 8 * {rows} + {row}) * 128 + ({piece} % 8 ^ {row} % 8) * 16"
        return f"{row} * {self.pitch(elements)} + {piece} * 16"

    @property
    def alignment(self) -> int:
        return 8 * LINE_BYTES if self.wgmma else VECTOR_BYTES

    @property
    def rows(self) -> int:
        return 16 * self.warps

    @property
    def stage_bytes(self) -> int:
        size = self.block * (self.pitch(self.depth) + self.pitch(self.width) + 4 * self.terms)
        return ceil(size / self.alignment) * self.alignment


def tiling_of(spec: Spec, warps: int, block: int, stages: int, wgmma: bool) -> AttentionTiling:
    depth, width = (16 * ceil(axis.extent.high / 16) for axis in (spec.over[1], spec.column))
    size, terms = spec.operand_type.size, len(_key_terms(spec))
    return AttentionTiling(warps, block, stages, depth, width, size, terms, wgmma)


def block_sizes(spec: Spec) -> list[int]:
    keys = spec.over[0].extent
    even = {16 * ceil(max(keys.high, 1) / 16 / parts) for parts in (1, 2, 3, 4)}
    sizes = {32, 64} | ({128} if keys.symbols or keys.high > _FEW_KEYS else even)
    return sorted(size for size in sizes if size < max(keys.high, 1) + 16)


def share_of_keys(spec: Spec, t: AttentionTiling, keys: int) -> float:
    """For a cost model: how much of the work is left where a causal mask ends each tile's keys."""
    is_causal = not is_cached(spec) and spec.row in causal_keys(spec).stop.variables
    return min(0.5 + max(t.rows, t.block) / 2 / max(keys, 1), 1.0) if is_causal else 1.0


def _key_terms(spec: Spec) -> list[Expr]:
    """The parts of the score that read memory but are the same for every query, such as a padding mask."""

    def shared(e: Expr) -> bool:
        return spec.row not in e.variables and e.dtype in (DType.F32, DType.BOOL) and PRODUCT not in set(walk([e]))

    return [e for e in walk([_scoring(spec).score], lambda e: not shared(e)) if e.loads and shared(e)]


class _Scoring(NamedTuple):
    """A score is `factor` times `score` for the keys before `stop`, which rises with the row. The rest are hidden."""

    score: Expr
    factor: float
    stop: Expr


def _scoring(spec: Spec) -> _Scoring:
    """Most blocks of keys need no causal mask, and a plain scale can join the one that an exponential needs anyway."""
    start, stop, score = causal_keys(spec)
    if start is not ZERO or spec.row not in stop.variables:
        stop, score = spec.over[0].extent, spec.operands[3]
    while score.op == "add" and score.args[1].constant == 0:
        score = score.args[0]
    if score.op == "mul" and score.args[0] is PRODUCT and 0 < (factor := score.args[1].constant or 0) <= 1:
        return _Scoring(PRODUCT, float(factor), stop)
    return _Scoring(score, 1.0, stop)


@dataclass(frozen=True, kw_only=True)
class Steps:
    key_count: str
    row_count: str | None
    """None if every work-group has all its rows."""
    whole_keys: bool
    """Whether there is a block of keys, and the last one is always full."""
    causal: bool
    """Whether `setup` says how many keys this thread's two queries see, and the fewest and most of its team's."""
    exponent: float
    """Turns a difference of scores into a power of two."""
    zero_if_masked: bool
    load_queries: str
    load_keys: str
    """Also the values, and the parts of the score that all queries share."""
    score: Lanes
    """Turns a product into a score, with its scale and mask."""
    epilogue: Lanes


def write_steps(setup: Lanes, batch: Expr, t: AttentionTiling, threads: int) -> Steps:
    """For the queries that `setup` has placed. So many `threads` fetch the operands."""
    spec, lane = setup.source.spec, piece_lane(setup.source.spec)
    (query, key, value, _), (score, factor, stop) = spec.operands, _scoring(spec)
    position, depth = spec.over
    lanes, whole_rows = int(lane.extent), content(spec.row.extent) % t.rows == 0
    whole_keys = content(position.extent) % t.block == 0 and position.extent.low > 0
    key_count, row_count = keys_needed(setup, t.rows), setup.value(spec.row.extent)

    def shared_loop(count: int, body: Callable[[Lanes], None]) -> str:
        """All threads share `count` items."""
        block = setup.inner()
        body(block)
        check = "" if count % threads == 0 else f"if (item >= {count}) break;\n"
        item = f"const int item = (uint)ITEM % {threads} + turn * {threads};"
        return f"EACH(turn, {ceil(count / threads)}) {{\n{item}\n{check}{block}\n}}"

    def load(
        to: str, operand: Expr, line_axis: Expr, first: str, lines: int, whole: bool, axis: Expr, size: int
    ) -> str:
        def body(block: Lanes) -> None:
            pieces = size // lanes
            line, present = run_of(block, "line", f"{first} + (uint)item / {pieces}", line_axis.extent, ZERO, whole)
            run, inside = run_of(
                block, "run", f"(uint)item % {pieces} * {lanes}", axis.extent, lane, axis.extent.high == size
            )
            element = operand_at(operand, (spec.batch, line_axis, axis), (batch, line, run), present & inside)
            place = t.place(f"(uint)item / {pieces}", f"(uint)item % {pieces}", lines, size)
            stage(block, f"{to} + {place}", element)

        return shared_loop(lines * size // lanes, body)

    terms = _key_terms(spec)

    def load_terms(block: Lanes) -> None:
        at, present = run_of(block, "key", "next * BLOCK + item", position.extent, ZERO, whole_keys)
        for number, term in enumerate(terms):
            element = operand_at(scalar.cast(term, DType.F32), (spec.batch, position), (batch, at), present)
            block.assign(f"terms[{number} * BLOCK + item]", element, ZERO)

    load_keys = [
        load("keys", key, position, "next * BLOCK", t.block, whole_keys, depth, t.depth),
        load("values", value, position, "next * BLOCK", t.block, whole_keys, spec.column, t.width),
        shared_loop(t.block, load_terms) if terms else "",
    ]

    scoring = setup.inner()
    known = {
        term: scalar.cast(scoring.register(f"terms[{n} * BLOCK + j]", DType.F32, ZERO), term.dtype)
        for n, term in enumerate(terms)
    }
    remaining = replace(score, known | {PRODUCT: scoring.register("scores[n]", DType.F32, ZERO)})
    row, live = run_of(scoring, "row", "first_row + r", spec.row.extent, ZERO, whole_rows)
    at, present = run_of(scoring, "key", "first_key + j", position.extent, ZERO, whole_keys)
    reads = any(use.op == "read" for use in remaining.loads)
    scored = operand_at(
        remaining, (spec.batch, spec.row, position), (batch, row, at), live & present if reads else TRUE
    )
    scoring.assign("scores[n]", scored, ZERO)

    if causal := spec.row in stop.variables:
        team = ("warp / 4 * 64", 63) if t.wgmma else ("warp * 16", 15)
        own = "warp * 16 + lane / 4"
        for name, offset in (
            ("fewest", team[0]),
            ("most", "{} + {}".format(*team)),
            ("upper", own),
            ("lower", f"{own} + 8"),
        ):
            asking = setup.declare("asking", f"min(first_row + {offset}, {row_count} - 1)", spec.row.extent)
            name_bounds(setup, **{f"{name}_keys": substitute(stop, {spec.row: asking})})

    epilogue, four = setup.inner(), lane_of(4)
    row, live = run_of(epilogue, "row", "first_row + warp * 16 + r", spec.row.extent, ZERO, whole_rows)
    column, inside = run_of(epilogue, "run", "c", spec.column.extent, four, spec.column.extent.high == t.width)
    finish_elements(
        epilogue, Elements({spec.batch: batch, spec.row: row, spec.column: column}, four, live & inside), "result[l]"
    )
    return Steps(
        key_count=key_count,
        row_count=None if whole_rows else row_count,
        whole_keys=whole_keys,
        causal=causal,
        exponent=factor / log(2),
        zero_if_masked=spec.zero_if_masked,
        load_queries=load("queries", query, spec.row, "first_row", t.rows, whole_rows, depth, t.depth),
        load_keys="\n".join(load_keys),
        score=scoring,
        epilogue=epilogue,
    )
