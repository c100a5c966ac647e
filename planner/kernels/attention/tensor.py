"""Attention on NVIDIA's tensor cores: `mma.sync`, or in fp16 on Hopper also `wgmma`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import ceil, log
from typing import NamedTuple

from planner.ir import scalar
from planner.ir.dtypes import DType
from planner.ir.expr import TRUE, ZERO, Expr, walk
from planner.ir.polynomial import content
from planner.ir.primitives import PRODUCT
from planner.ir.rewrite import replace, substitute
from planner.kernels.attention.keys import causal_keys
from planner.kernels.attention.queries import keys_needed, place_queries, typical_sizes
from planner.kernels.common.candidate import Candidate
from planner.kernels.common.operands import finish_elements, operand_at
from planner.kernels.common.partition import name_bounds, run_of
from planner.kernels.common.staging import LINE_BYTES, piece_lane, stage
from planner.kernels.spec import Dims, Spec
from planner.kernels.writer.elements import Elements
from planner.kernels.writer.holes import BodyHoles
from planner.kernels.writer.lanes import Lanes
from planner.kernels.writer.source import Source, WrittenVariant
from planner.layout.packing import VECTOR_BYTES
from planner.target import Target

_FEW_KEYS = 512
"""Up to here, a fixed number of keys is cut into even blocks."""


@dataclass(frozen=True)
class AttentionTiling:
    warps: int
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
    def registers(self) -> int:
        operands = self.block // 16 if self.wgmma else self.depth * self.size // 8
        return (self.block + self.width) // 2 + operands + 40

    @property
    def stage_bytes(self) -> int:
        size = self.block * (self.pitch(self.depth) + self.pitch(self.width) + 4 * self.terms)
        return ceil(size / self.alignment) * self.alignment

    @property
    def shared_bytes(self) -> int:
        operands = 16 * self.warps * self.pitch(self.depth) + self.stages * self.stage_bytes
        return max(operands + self.alignment - VECTOR_BYTES, 16 * self.warps * (self.width + 8) * 4)

    @property
    def label(self) -> str:
        return f"{16 * self.warps} queries, {self.block} keys{', wgmma' * self.wgmma}"


def candidates(spec: Spec, target: Target) -> Iterator[Candidate]:
    keys, rows = spec.over[0].extent, max(spec.row.extent.high, 1)
    depth, width = (16 * ceil(axis.extent.high / 16) for axis in (spec.over[1], spec.column))
    even_blocks = {16 * ceil(max(keys.high, 1) / 16 / parts) for parts in (1, 2, 3, 4)}
    blocks = {32, 64} | ({128} if keys.symbols or keys.high > _FEW_KEYS else even_blocks)
    even_warps = set() if spec.row.extent.symbols else {min(ceil(rows / 16 / parts), 8) for parts in (1, 2)}
    forms = [(warps, False) for warps in sorted({1, 2, 4, 8} | even_warps) if 16 * warps < rows + 16]
    if target.capability == 90 and spec.operand_type is DType.F16 and rows > 32 and width <= 128:
        forms += [(warps, True) for warps in (4, 8, 16) if 16 * warps < rows + 64]
    for block, (warps, wgmma) in product(sorted(blocks), forms):
        stages = 1 if keys.high <= block else 2
        t = AttentionTiling(warps, block, stages, depth, width, spec.operand_type.size, len(_key_terms(spec)), wgmma)
        fits = (block <= 32 and not wgmma) or t.registers <= min(210, 2048 // warps)
        if fits and t.shared_bytes <= target.local_bytes and block < max(keys.high, 1) + 16:
            yield Candidate(partial(write, t=t), partial(_cost, spec, target, t))


def _cost(spec: Spec, target: Target, t: AttentionTiling, dims: Dims) -> float:
    count, queries, keys = typical_sizes(spec, dims)
    groups, blocks = count * ceil(queries / (16 * t.warps)), ceil(keys / t.block)
    line = (t.depth + t.width) * t.size
    per_block, per_key = (250, 6 + line / 128) if t.wgmma else (150, 6 + line / 32)
    per_warp = 400 + blocks * (per_block + t.block * (per_key + line / 64 / t.warps))
    resident = max(min(target.local_bytes // t.shared_bytes, 2048 // (t.warps * t.registers)), 1)
    per_unit = ceil(groups / target.compute_units)
    latency = ceil(per_unit / resident) * (1500 + per_warp + 300 * blocks)
    # Few resident blocks leave the multiprocessor idle while they wait for their loads.
    throughput = per_unit * (t.warps * per_warp / 3 + blocks * t.block * line / 24) * (1 + 1 / resident)
    return latency + throughput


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
class _Holes(BodyHoles):
    name = "attention_tensor"

    setup: Lanes
    key_count: str
    row_count: str | None
    """None if every work-group has all its rows."""
    whole_keys: bool
    """Whether the last block of keys is always full."""
    causal: bool
    """Whether `setup` says how many keys this thread's two queries see, and the fewest and most of its team's."""
    exponent: float
    """Turns a difference of scores into a power of two."""
    rows: int
    block: int
    stages: int
    width: int
    slices: int
    """Matrix instructions along the depth."""
    alignment: int
    stage_bytes: int
    key_pitch: int
    value_pitch: int
    lanes: int
    """Elements in sixteen bytes."""
    half: bool
    zero_if_masked: bool
    multiply: str
    load_matrices: str | None
    shuffle: str
    exp: str
    """With the three before it, the names of helpers."""
    load_queries: str
    load_keys: str
    """Also the values, and the parts of the score that all queries share."""
    score: Lanes
    """Turns a product into a score, with its scale and mask."""
    epilogue: Lanes


def write(source: Source, t: AttentionTiling) -> WrittenVariant:
    spec, lane = source.spec, piece_lane(source.spec)
    (query, key, value, _), (score, factor, stop) = spec.operands, _scoring(spec)
    position, depth = spec.over
    lanes, threads, rows = int(lane.extent), 32 * t.warps, 16 * t.warps
    whole_rows, whole_keys = content(spec.row.extent) % rows == 0, content(position.extent) % t.block == 0

    setup = Lanes(source)
    groups, batch = place_queries(setup, rows)
    key_count, row_count = keys_needed(setup, rows), setup.value(spec.row.extent)

    def shared_loop(count: int, body: Callable[[Lanes], None]) -> str:
        """All threads share `count` items."""
        block = setup.inner()
        body(block)
        check = "" if count % threads == 0 else f"if (item >= {count}) break;\n"
        return f"EACH(turn, {ceil(count / threads)}) {{\nconst int item = ITEM + turn * {threads};\n{check}{block}\n}}"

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
        team = ("ITEM / 128 * 64", 63) if t.wgmma else ("warp * 16", 15)
        own = "warp * 16 + lane / 4"
        for name, offset in (
            ("fewest", team[0]),
            ("most", "{} + {}".format(*team)),
            ("upper", own),
            ("lower", f"{own} + 8"),
        ):
            asking = setup.declare("asking", f"min(first_row + {offset}, {row_count} - 1)", spec.row.extent)
            name_bounds(setup, **{f"{name}_keys": substitute(stop, {spec.row: asking})})

    epilogue = setup.inner()
    row, live = run_of(epilogue, "row", "first_row + warp * 16 + r", spec.row.extent, ZERO, whole_rows)
    column, inside = run_of(epilogue, "run", "c", spec.column.extent, lane, spec.column.extent.high == t.width)
    finish_elements(
        epilogue, Elements({spec.batch: batch, spec.row: row, spec.column: column}, lane, live & inside), "result[l]"
    )

    holes = _Holes(
        threads=threads,
        shared_bytes=t.shared_bytes,
        registers=t.registers,
        hopper=t.wgmma,
        alignment=t.alignment,
        stage_bytes=t.stage_bytes,
        rows=rows,
        block=t.block,
        stages=t.stages,
        width=t.width,
        slices=t.depth * t.size // 32,
        key_pitch=t.pitch(t.depth),
        value_pitch=t.pitch(t.width),
        lanes=lanes,
        half=spec.operand_type is DType.F16,
        zero_if_masked=spec.zero_if_masked,
        multiply=source.helper("wgmma", "float16", t.block)
        if t.wgmma
        else source.helper("mma", spec.operand_type.value),
        load_matrices=None if t.wgmma else source.helper("load_matrices", "plain"),
        shuffle=source.helper("shuffle"),
        exp=source.helper("fast_exp2"),
        setup=setup,
        key_count=key_count,
        row_count=None if whole_rows else row_count,
        whole_keys=whole_keys,
        causal=causal,
        exponent=factor / log(2),
        load_queries=load("queries", query, spec.row, "first_row", rows, whole_rows, depth, t.depth),
        load_keys="\n".join(load_keys),
        score=scoring,
        epilogue=epilogue,
    )
    return source.finish(t.label, groups, holes)
