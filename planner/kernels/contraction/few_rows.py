"""The contraction body for a few rows on NVIDIA's tensor cores, whose time is that of reading the weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import ceil
from typing import NamedTuple

from planner.ir.dtypes import DType
from planner.ir.expr import ONE, ZERO, Expr, variable
from planner.ir.index import value_at
from planner.ir.moments import STRIP
from planner.ir.polynomial import content
from planner.ir.scalar import less
from planner.kernels.common.candidate import Candidate
from planner.kernels.common.operands import finish_elements, normalised, operand_at
from planner.kernels.common.partition import place_block, run_of
from planner.kernels.common.staging import hold, piece_lane
from planner.kernels.contraction.moments import RowMoments, store_strips, strip_statements
from planner.kernels.contraction.tensor_operands import right_is_weights
from planner.kernels.spec import Dims, Spec
from planner.kernels.writer.block import bare, flag
from planner.kernels.writer.elements import Elements
from planner.kernels.writer.holes import BodyHoles
from planner.kernels.writer.lanes import Lanes, lane_of
from planner.kernels.writer.source import Source, WrittenVariant
from planner.layout.packing import VECTOR_BYTES
from planner.layout.quantised_weights import split_nibbles
from planner.target import REGISTER_FILE, Target

_MOST_ROWS = 64
"""Beyond these, the other bodies' reuse of the weights through shared memory always wins."""
_UNSUITED = 1e12
_NIBBLES = 2 * VECTOR_BYTES
"""In a thread's piece of the weights."""


class _Weights(NamedTuple):
    """The right operand as pieces of 16 bytes."""

    read: Expr
    per_piece: int
    """Elements."""
    zero: Expr | None = None
    scale: Expr | None = None
    """With `zero`, of levels of 4 bits. Both are the same throughout a piece."""


@dataclass(frozen=True)
class _Tiling:
    rows: int
    columns: int
    warps: int
    at_once: int
    """Steps whose weights a warp holds. A step is four pieces of each column."""
    rounds: int
    pieces: int
    """Of the left operand, for one of the right."""

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def lanes(self) -> int:
        """Results that a thread finishes."""
        return max(2, 1 << (ceil(self.rows * self.columns / self.threads) - 1).bit_length())

    @property
    def registers(self) -> int:
        weights = self.at_once * self.columns // 8 * (4 if self.pieces == 1 else 5)
        inputs = min(self.at_once * self.pieces, 4) * self.rows // 2
        return weights + inputs + self.rows * (self.columns + 16) // 32 + 32

    @property
    def shared_bytes(self) -> int:
        return 4 * self.warps * self.rows * (self.columns + 4)

    @property
    def resident(self) -> int:
        return min(REGISTER_FILE // (self.threads * self.registers), 2048 // self.threads)


def _weights_of(spec: Spec) -> _Weights | None:
    right, (depth,) = spec.operands[1], spec.over
    if not right_is_weights(spec) or spec.batch.extent is not ONE or not depth.extent.constant:
        return None
    if spec.operand_type not in (DType.F16, DType.TF32):
        return None
    if spec.packed and right.op == "read" and spec.parameters[right.value].dtype is spec.operand_type:
        return _Weights(right, VECTOR_BYTES // spec.operand_type.size)
    if spec.operand_type is not DType.F16 or (found := split_nibbles(right, depth)) is None:
        return None
    words, zero, scale = found
    within = variable("within", _NIBBLES)
    at = variable("run", ceil(depth.extent.high / _NIBBLES)) * _NIBBLES + within
    if any(within in operand_at(e, [depth], [at]).variables for e in (zero, scale)):
        return None
    return _Weights(words, _NIBBLES, zero, scale)


def candidates(spec: Spec, target: Target) -> Iterator[Candidate]:
    if not target.tensor_cores or spec.row.extent.low > _MOST_ROWS or len(spec.depth_shape) > 1:
        return
    if (weights := _weights_of(spec)) is None:
        return
    steps = ceil(spec.over[0].extent.high / (4 * weights.per_piece))
    pieces = weights.per_piece // int(piece_lane(spec).extent)
    teams = (2, 3, 4, 6, 8) if target.chains else (2, 3, 4, 6, 8, 9, 12, 16)  # Eight warps fit into any chain.
    widths = [width for width in (16, 32, 64) if width >= STRIP or not strip_statements(spec)]
    for rows, columns, warps, at_once in product((8, 16, 32), widths, teams, (2, 3, 4, 6, 8)):
        t = _Tiling(rows, columns, warps, at_once, ceil(steps / (warps * at_once)), pieces)
        wasted = t.rounds * warps * at_once > 1.15 * steps and (warps, at_once) != (2, 2)
        too_large = (rows > 8 and rows >= 2 * spec.row.extent.high) or columns >= spec.column.extent.high + 16
        if not wasted and not too_large and t.lanes <= 8 and t.registers <= 168 and t.resident:
            yield Candidate(partial(write, tiling=t), partial(_cost, spec, target, t), _MOST_ROWS)


def _cost(spec: Spec, target: Target, t: _Tiling, dims: Dims) -> float:
    """In nanoseconds, like the costs of the other bodies for tensor cores."""
    rows, columns, depth = (value_at(axis.extent, dims) for axis in (spec.row, spec.column, spec.over[0]))
    if rows > _MOST_ROWS:
        return _UNSUITED
    per_unit = ceil(ceil(rows / t.rows) * ceil(columns / t.columns) / target.compute_units)
    line = depth * spec.operand_type.size
    from_memory = columns * line / t.pieces / (22 * target.compute_units)
    through_a_unit = per_unit * line * (min(rows, t.rows) + t.columns / t.pieces / 2) / 90
    waves = ceil(per_unit / t.resident)
    waits = (waves * t.rounds - 1) * 600
    in_turn = t.rounds * t.at_once * t.pieces * (30 + t.rows * t.columns / 32) + 2 * t.warps * t.lanes
    return max(from_memory, through_a_unit, waits) + (through_a_unit + waits) / 4 + waves * (600 + in_turn)


@dataclass(frozen=True, kw_only=True)
class _Holes(BodyHoles):
    name = "contraction_few_rows"

    setup: Lanes
    rows: int
    columns: int
    warps: int
    at_once: int
    rounds: int
    pieces: int
    lanes: int
    normed: bool
    multiply: str
    unpack: str | None
    permute: str | None
    """With the two before it, the names of helpers."""
    load_weights: Lanes
    load_inputs: Lanes
    early_weights: Lanes
    early_inputs: Lanes
    epilogue: Lanes


def write(source: Source, tiling: _Tiling) -> WrittenVariant:
    spec, t, setup = source.spec, tiling, Lanes(source)
    weights, (depth,) = _weights_of(spec), spec.over
    assert weights is not None
    groups, _, _ = place_block(setup, t.rows, t.columns)

    def row_at(block: Lanes, offset: str) -> tuple[Expr, Expr]:
        whole = content(spec.row.extent) % t.rows == 0
        return run_of(block, "row", f"first_row + {offset}", spec.row.extent, ZERO, whole)

    def column_at(block: Lanes, offset: str, lane: Expr) -> tuple[Expr, Expr]:
        whole = content(spec.column.extent) % t.columns == 0
        return run_of(block, "column", f"first_column + {offset}", spec.column.extent, lane, whole)

    def start_of_piece(block: Lanes) -> Expr:
        return block.declare("run", "step * 4 + piece", 4 * t.rounds * t.warps * t.at_once) * weights.per_piece

    load_weights = setup.inner()
    (column, live), k = column_at(load_weights, "8 * j + line", ZERO), start_of_piece(load_weights)
    _load_weights(load_weights, weights, (k, column), live & less(k, depth.extent))

    load_inputs, lane = setup.inner(), piece_lane(spec)
    row, live = row_at(load_inputs, "8 * i + line")
    k = start_of_piece(load_inputs) + load_inputs.declare("part", "p", t.pieces) * lane.extent + lane
    left = operand_at(spec.operands[0], (spec.row, depth), (row, k), live & less(k, depth.extent))
    hold(load_inputs, "inputs[u][i] + 4 * p", left)

    early_weights, lane = setup.inner(), lane_of(t.lanes)
    row, row_live = row_at(early_weights, f"(uint)ITEM / {t.columns // t.lanes}")
    column, live = column_at(early_weights, f"(uint)ITEM * {t.lanes} % COLUMNS", lane)
    row_live &= flag(f"(ITEM < {t.rows * t.columns // t.lanes})")
    elements = Elements({spec.row: row, spec.column: column}, lane, live, row_live=row_live)
    moments = RowMoments(early_weights, [elements], team=min(t.columns // t.lanes, 8))
    elements.fetch(early_weights, spec.statements, "weights")
    moments.load(early_inputs := early_weights.inner())
    elements.fetch(early_inputs, spec.statements, "inputs")
    epilogue = early_inputs.inner()
    moments.merge(epilogue)
    finish_elements(epilogue, elements, normalised(epilogue, "totals[l]", "row_squares"))
    store_strips(epilogue, [elements])

    holes = _Holes(
        threads=t.threads,
        shared_bytes=t.shared_bytes,
        registers=t.registers,
        resident=min(t.resident, 4),
        setup=setup,
        rows=t.rows,
        columns=t.columns,
        warps=t.warps,
        at_once=t.at_once,
        rounds=t.rounds,
        pieces=t.pieces,
        lanes=t.lanes,
        normed=spec.row_factor is not None,
        multiply=source.helper("mma", spec.operand_type.value),
        unpack=None if weights.scale is None else source.helper("unpack_nibbles"),
        permute=None if weights.scale is None else source.helper("permute_bytes"),
        load_weights=load_weights,
        load_inputs=load_inputs,
        early_weights=early_weights,
        early_inputs=early_inputs,
        epilogue=epilogue,
    )
    label = f"few rows {t.rows}x{t.columns}/{t.threads} steps {t.at_once}x{t.rounds}"
    return source.finish(label, groups, holes)


def _load_weights(block: Lanes, weights: _Weights, at: tuple[Expr, Expr], live: Expr) -> None:
    """Packed weights have zeros up to a whole piece."""
    source, axes = block.source, (block.source.spec.over[0], block.source.spec.column)
    address = block.value(operand_at(weights.read.args[1], axes, at))
    pointer, load = source.pointer(weights.read.value), source.helper("load_once")
    block.add(f"{load}(weights[u][j], {pointer} + {address}, {bare(block.value(live))});")
    if weights.zero is not None and weights.scale is not None:
        block.assign("zeros[u][j]", operand_at(weights.zero, axes, at, live), ZERO)
        block.assign("scales[u][j]", operand_at(weights.scale, axes, at, live), ZERO)
