"""How the operands of a kernel of patches reach the chip. `source` is always that of the stage whose operand it is."""

from collections.abc import Callable
from math import ceil

from planner.ir import index
from planner.ir.expr import ZERO, Expr, const, node, variable
from planner.ir.tensor import extents
from planner.kernels.common.operands import operand_at
from planner.kernels.common.partition import run_of
from planner.kernels.common.staging import piece_lane, stage
from planner.kernels.contraction.tensor_operands import permuted
from planner.kernels.patches.places import Places, Position, channel
from planner.kernels.patches.tilings import GROUP, PatchTiling
from planner.kernels.spec import Spec
from planner.kernels.writer.lanes import Lanes
from planner.kernels.writer.source import Source


def inputs(source: Source, t: PatchTiling, places: Places) -> Lanes:
    """Copies the first product's left operand, for all the hidden pixels, into buffer `ahead`."""
    spec, pieces = source.spec, 2 * t.slices
    x, piece = f"(piece / {pieces})", f"piece % {pieces}"
    overlapping = len(spec.depth_shape) > 1
    if overlapping and spec.depth_shape[-1].high <= int(piece_lane(spec).extent):
        # With so few channels, a piece's neighbour in memory is the next pixel's.
        x, piece = f"(piece % {t.seen[1]})", f"piece / {t.seen[1]}"

    def value(block: Lanes) -> Expr:
        (row, live), (k, within) = places.hidden_pixel(block, "line", x), _depth(block, t, piece, t.sizes.depth)
        return operand_at(spec.operands[0], (spec.row, *spec.over), (row, k), live & within)

    to = f"{t.layout.inputs.buffer('ahead')} + {places.slot('line', x)} * INPUT_PITCH + {piece} * 16"
    return _copies(source, t, t.seen[0], t.seen[1] * pieces, to, value, overlapping)


def pixels(source: Source, t: PatchTiling, places: Places) -> Lanes:
    """Where the window comes first, copies its pixels' channels of step `next` into buffer `ahead`."""
    read, x, plane = _factors(source.spec)[0], f"(piece / {t.planes})", f"piece % {t.planes}"

    def value(block: Lanes) -> Expr:
        lane = piece_lane(source.spec)
        channels, live = channel(block, t, "next", f"{plane} * {lane.extent}", lane)
        address = places.hidden_pixel(block, "line", x)[0] * t.sizes.hidden + channels
        return node("read", read.dtype, (live, address), read.value)

    to = f"{t.layout.hidden.buffer('ahead')} + {plane} * HIDDEN_PLANE + {places.slot('line', x)} * 16"
    return _copies(source, t, t.seen[0], t.seen[1] * t.planes, to, value)


def expanding(source: Source, t: PatchTiling) -> Lanes:
    """Copies the first product's weights of step `next`."""
    spec = source.spec

    def value(block: Lanes) -> Expr:
        # Packed weights have zeros up to a whole piece.
        k, within = _depth(block, t, "piece", ceil(t.sizes.depth / GROUP) * GROUP if spec.packed else t.sizes.depth)
        column, live = channel(block, t, "next", permuted("line", t.hidden_lanes))
        return operand_at(spec.operands[1], (*spec.over, spec.column), (k, column), live & within)

    to = f"{t.layout.expanding.buffer('next')} + line * INPUT_PITCH + piece * 16"
    return _copies(source, t, t.chunk, 2 * t.slices, to, value)


def projecting(source: Source, t: PatchTiling) -> Lanes:
    """Copies the last product's weights of step `next`."""
    spec, lane, whole = source.spec, piece_lane(source.spec), t.padded_columns == t.sizes.columns

    def value(block: Lanes) -> Expr:
        k, within = channel(block, t, "next", f"piece * {lane.extent}", lane)
        column, live = run_of(block, "column", permuted("line", t.lanes), spec.column.extent, ZERO, whole)
        return operand_at(spec.operands[1], (*spec.over, spec.column), (k, column), live & within)

    to = f"{t.layout.projecting.buffer('next')} + line * PROJECTING_PITCH + piece * 16"
    return _copies(source, t, t.padded_columns, t.planes, to, value)


def taps(source: Source, t: PatchTiling) -> Lanes:
    """Loads the window's weights of a step. A thread has those of the channel that is its column of a right operand."""
    block, spec = Lanes(source), source.spec
    inner, tap = block.inner(), index.unflatten(variable("tap", t.sizes.taps), extents(spec.over))
    column, live = channel(inner, t, "step", f"warp * GROUPS * 8 + {permuted('(j * 8 + lane / 4)', t.hidden_lanes)}")
    weight = inner.value(operand_at(_factors(spec)[1], (*spec.over, spec.column), (*tap, column), live))
    block.add("float taps[GROUPS][TAPS_DOWN * TAPS_ACROSS];")
    block.add(f"EACH(j, GROUPS) EACH(tap, TAPS_DOWN * TAPS_ACROSS) {{\n{inner}")
    block.add(f"taps[j][tap] = {weight};\n}}")
    return block


def _copies(
    source: Source,
    t: PatchTiling,
    lines: int,
    pieces: int,
    to: str,
    value: Callable[[Lanes], Expr],
    reused: bool = False,
) -> Lanes:
    """Fills so many lines. `to` and `value` are those of a `piece` of a `line`.

    A thread keeps to one piece as it goes down the lines, so its addresses differ only by constants.
    """
    block, inner = Lanes(source), Lanes(source)
    stage(inner, to, value(inner), reused)
    sweeps, at_once = ceil(pieces / t.threads), min(max(t.threads // pieces, 1), lines)
    tests = [f"item < {at_once * pieces}"] * (at_once * pieces < sweeps * t.threads)
    tests += [f"line < {lines}"] * bool(lines % at_once)
    block.add(f"EACH(sweep, {sweeps}) EACH(turn, {ceil(lines / at_once)}) {{")
    block.add(f"const int item = thread + sweep * {t.threads};")
    block.add(f"const int piece = item % {pieces}, line = item / {pieces} + turn * {at_once};")
    block.add(f"if ({' && '.join(tests)}) {{\n{inner}\n}}\n}}" if tests else f"{inner}\n}}")
    return block


def _depth(block: Lanes, t: PatchTiling, piece: str, depth: int) -> Position:
    """Of a piece of one of the first product's operands."""
    lane = piece_lane(block.source.spec)
    return run_of(block, "k", f"{piece} * {lane.extent}", const(depth), lane, depth >= 2 * t.slices * int(lane.extent))


def _factors(window: Spec) -> tuple[Expr, Expr]:
    """Of a window's terms: the pixel, and the weight."""
    value = window.statements[0].value
    assert value is not None
    first, second = value.args
    return (first, second) if window.row in first.variables else (second, first)
