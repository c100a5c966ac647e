"""How the operands of a product on tensor cores reach a stage of shared memory.

A stage holds a line of 128 bytes for each row of the left operand, and then for each column of the right one. Lines are
in 16-byte pieces, swizzled by the line. Columns are permuted, so that a thread's sums are of neighbouring columns.
"""

from typing import NamedTuple

from planner.ir.expr import ONE, TRUE, ZERO, Expr, variable
from planner.ir.rewrite import binding, substitute, under
from planner.ir.scalar import less
from planner.kernels.common.operands import operand_at
from planner.kernels.common.partition import run_of
from planner.kernels.common.staging import (
    LINE_BYTES,
    is_stored_as_wanted,
    levels_and_padding,
    load_piece,
    piece_lane,
    plain_start,
    stage,
)
from planner.kernels.contraction.tensor_epilogue import OutputTile
from planner.kernels.spec import Spec
from planner.kernels.writer.dialect import STORED_TYPES
from planner.kernels.writer.lanes import Lanes
from planner.layout.packing import VECTOR_BYTES
from planner.plan import TensorMap

PIECES = LINE_BYTES // VECTOR_BYTES
LEFT, RIGHT = 0, 1
_LONGEST_PITCH = 1 << 25
"""In elements. A tensor map is written from strides of 32 bits, and its longest spans a group of columns."""


class _Piece(NamedTuple):
    value: Expr
    padding: Expr | None = None
    """As for `stage`."""


class Copier:
    """Writes the copies by which `threads` fill the stage at `to` with step `next`. Each has a `line` and a `piece`."""

    def __init__(self, setup: Lanes, tile: OutputTile, threads: int, steps: Expr, part: Expr = ZERO) -> None:
        self._setup, self._tile, self._lines = setup, tile, threads // PIECES
        self._step, self._lane = variable("next", steps), piece_lane(tile.spec)
        self._k = ((part * steps + self._step) * PIECES + variable("piece", PIECES)) * self._lane.extent + self._lane
        self.pads = False
        """Whether any piece so far may be filled with a zero point, by an ordinary store."""

    def left(self, rows: int) -> Lanes:
        runs = self._tile.spec.depth_shape
        overlapping = len(runs) > 1 and runs[-1].high < 16
        return self._copies({first: self._left(first) for first in range(0, rows, self._lines)}, overlapping, {})

    def right(self, rows: int, columns: int) -> Lanes:
        pieces = {rows + first: self._right(first) for first in range(0, columns, self._lines)}
        return self._copies(pieces, False, self._read_ahead(pieces) if unpacks_weights(self._tile.spec) else {})

    def _read_ahead(self, pieces: dict[int, _Piece]) -> dict[Expr, str]:
        """The words and scales of quantised weights wait in registers, since the step before. Steps come in order."""
        reads = (read for piece in pieces.values() for read in piece.value.loads if len(read.loads) == 1)
        held = {read: "" for read in reads if self._step in read.variables and self._lane not in read.variables}
        for read in held:
            held[read], stored = self._setup.source.fresh("held"), self._tile.spec.parameters[read.value].dtype
            first = _raw(self._setup, substitute(read, {self._step: ZERO}))
            self._setup.add(f"{STORED_TYPES[stored]} {held[read]} = {first};")
        return held

    def is_plain(self) -> bool:
        """Whether both operands' bytes can be copied as they are."""
        return all(plain_start(self._setup, piece.value) is not None for piece in (self._left(0), self._right(0)))

    def _left(self, first: int) -> _Piece:
        spec, (depth,) = self._tile.spec, self._tile.spec.over
        row, live = self._tile.row(self._setup, f"line + {first}")
        at = self._tile.batch, row, self._k
        axes, inside = (spec.batch, spec.row, depth), less(self._k, depth.extent)
        levels, padding = levels_and_padding(spec.operands[LEFT])
        if padding is None:
            return _Piece(operand_at(levels, axes, at, live & inside))
        piece = operand_at(levels, axes, at, live & inside)
        if depth in padding.variables or plain_start(self._setup, piece) is None:
            return _Piece(operand_at(spec.operands[LEFT], axes, at, live & inside))
        # Past the depth's end the right operand is 0, so padding there does no harm.
        return _Piece(piece, under(live, substitute(padding, binding(axes, at))))

    def _right(self, first: int) -> _Piece:
        spec, (depth,), lanes = self._tile.spec, self._tile.spec.over, self._tile.lanes
        column, live = self._tile.column(self._setup, permuted(f"(line + {first})", lanes), ZERO)
        # Packed weights have zeros up to a whole piece.
        inside = less(self._k - self._lane if spec.packed else self._k, depth.extent)
        at = self._tile.batch, self._k, column
        levels, padding = levels_and_padding(spec.operands[RIGHT])
        operand = levels if padding is None else spec.operands[RIGHT]
        return _Piece(operand_at(operand, (spec.batch, depth, spec.column), at, live & inside))

    def _copies(self, pieces: dict[int, _Piece], reused: bool, held: dict[Expr, str]) -> Lanes:
        for piece, padding in pieces.values():
            if padding is not None:
                self.pads = True
                self._setup.named(padding)
            if (start := plain_start(self._setup, piece)) is not None and not start.loads:
                self._setup.hoist(start, [self._step])
                self._setup.hoist(piece.args[0], [self._step])
        block = self._setup.inner()
        for read, name in held.items():
            block.names[read] = block.widened(name, self._tile.spec.parameters[read.value].dtype)
        if not block.source.target.tensor_cores and all(
            plain_start(block, p.value) is not None for p in pieces.values()
        ):
            self._through_registers(block, pieces)
            return block
        for line, (piece, padding) in pieces.items():
            stage(block, f"to + {line} * 128", piece, reused, padding)
        if held:
            after, exists = run_of(block, "after", "next + 1", self._step.extent, ZERO)
            for read, name in held.items():
                block.add(f"{name} = {_raw(block, under(exists, substitute(read, {self._step: after})))};")
        return block

    def _through_registers(self, block: Lanes, pieces: dict[int, _Piece]) -> None:
        """With no `cp.async`, each step's pieces are loaded during the step before."""
        source, held = block.source, block.source.fresh("held")
        self._setup.add(f"uint {held}[{len(pieces)}][4];")

        def loads(inner: Lanes, step: Expr, live: Expr) -> Lanes:
            for number, (piece, padding) in enumerate(pieces.values()):
                read = under(live, substitute(piece, {self._step: step}))
                load_piece(inner, f"{held}[{number}]", read, padding)
            return inner

        block.add(f"if (next == 0) {{\n{loads(block.inner(), ZERO, TRUE)}\n}}")
        for number, line in enumerate(pieces):
            block.add(f"{source.helper('stash_words')}(to + {line} * 128, {held}[{number}]);")
        if self._step is not ZERO:
            loads(block, *run_of(block, "after", "next + 1", self._step.extent, ZERO))


def _raw(block: Lanes, read: Expr) -> str:
    """An element as it is stored, so that nothing waits for it yet."""
    if read.op != "read":
        return "0"
    return f"{block.value(read.args[0])} ? {block.source.pointer(read.value)}[{block.value(read.args[1])}] : 0"


def unpacks_weights(spec: Spec) -> bool:
    """Whether the right operand is computed from quantised weights on its way to a stage."""
    return spec.operand_type.size > 1 and spec.operands[RIGHT].op != "read" and right_is_weights(spec)


def operand_types(spec: Spec) -> str:
    """As the helpers that multiply take them: one name, or two if they differ."""
    return "_by_".join(dict.fromkeys((spec.operand_type.value, spec.right_type.value)))


def right_is_weights(spec: Spec) -> bool:
    """If so, it can be read before the previous kernel has ended."""
    return all(spec.parameters[read.value].constant for read in spec.operands[RIGHT].loads)


class _Matrix(NamedTuple):
    parameter: int
    start: int
    pitch: int
    odd: int
    """Columns count in pairs, which may be partners: `pitch` leads to the next pair, and this to a pair's second.

    Rows count singly. All three are in bytes.
    """


def matrix_of(spec: Spec, side: int, lanes: int) -> _Matrix | None:
    """The operand as lines of depth at an even pitch, if a tensor map can describe it so."""
    operand, _ = levels_and_padding(spec.operands[side])
    line, size = (spec.row, spec.column)[side], spec.operand_type.size
    if not is_stored_as_wanted(spec, operand) or operand.args[0] is not TRUE:
        return None
    if line.extent.high < 2 or spec.over[0].extent.high * size % LINE_BYTES:  # The engine is slow on parts of lines.
        return None
    if side == RIGHT and (line.extent.constant or 1) % column_group(lanes):
        return None
    axes = (variable("pair", line.extent // 2), variable("odd", 2)) if side == RIGHT else (line, ZERO)
    address = substitute(operand.args[1], {line: 2 * axes[0] + axes[1]} if side == RIGHT else {}) - spec.over[0]
    start = substitute(address, dict.fromkeys(axes, ZERO))
    pitch, odd = (substitute(address, dict.fromkeys(axes, ZERO) | {axis: ONE}) - start for axis in axes)
    if address is not start + axes[0] * pitch + axes[1] * odd or None in (start.constant, pitch.constant, odd.constant):
        return None
    found = _Matrix(operand.value, int(start) * size, int(pitch) * size, int(odd) * size)
    within = spec.over[0].extent.high <= int(pitch) < _LONGEST_PITCH and 0 <= found.odd < 1 << 31
    return found if within and (found.start | found.pitch | found.odd) % VECTOR_BYTES == 0 else None


def column_group(lanes: int) -> int:
    """Columns that are permuted among themselves, so that each of four threads has `lanes` neighbours."""
    return 4 * lanes


def permuted(line: str, lanes: int) -> str:
    """The column that a line of a right operand holds."""
    if lanes == 2:
        return line
    group = column_group(lanes)
    return f"{line} / {group} * {group} + {line} % 8 / 2 * {lanes} + {line} % {group} / 8 * 2 + {line} % 2"


def tensor_map(spec: Spec, side: int, lines: int, lanes: int) -> TensorMap:
    """One box fills `lines` of a stage. On the right, three axes within each group of columns permute them.

    It reaches to the bound of the rows. Those past a request's last give sums that are never stored.
    """
    matrix, group = matrix_of(spec, side, lanes), column_group(lanes) if side == RIGHT else 1
    assert matrix is not None
    sizes, pitch = (2, 4, group // 8) if side == RIGHT else (), matrix.pitch
    strides = (matrix.odd, group // 8 * pitch, pitch, group // 2 * pitch) if side == RIGHT else (pitch,)
    count = (spec.row, spec.column)[side].extent.high // group
    return TensorMap(
        matrix.parameter,
        matrix.start,
        sizes=(int(spec.over[0].extent) * spec.operand_type.size, *sizes, count),
        strides=(1, *strides),
        box=(LINE_BYTES, *sizes, lines // group),
    )
