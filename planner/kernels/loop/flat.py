"""The loop skeleton: each item computes a few neighbouring elements on its own.

It also serves windows (depthwise convolution, pooling, sums across memory), where an item first reduces its taps. It
then takes several neighbouring rows, whose windows overlap and share their loads.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

from planner.ir import index
from planner.ir.expr import FALSE, TRUE, Expr, const, walk
from planner.ir.index import value_at
from planner.ir.polynomial import content
from planner.ir.primitives import Reduction, identity_of
from planner.ir.rewrite import binding, replace
from planner.ir.tensor import extents
from planner.kernels.common.candidate import Candidate
from planner.kernels.common.partition import widest_lanes
from planner.kernels.loop import nested
from planner.kernels.loop.patches import Patch, fits_line, windows_overlap
from planner.kernels.spec import Dims, Spec
from planner.kernels.writer.block import c_type
from planner.kernels.writer.elements import Elements, accumulate
from planner.kernels.writer.holes import BodyHoles
from planner.kernels.writer.lanes import Lanes, lane_of
from planner.kernels.writer.source import Source, WrittenVariant
from planner.target import Target

_MOST_UNROLLED_TAPS = 64
_LONGEST_WINDOW_LINE = 32
_BAND_BYTES = 128
_MOST_PATCHES = 8
"""Sources along one row, as in a long Concat. With more, testing each for every lane takes very long to compile."""
_CPU_ITEMS_PER_GROUP = 1024


def has_many_sources(spec: Spec) -> bool:
    reads = {read for e in spec.expressions for read in e.loads if read.op == "read"}
    return not spec.over and sum(spec.column in read.args[0].variables for read in reads) > _MOST_PATCHES


def candidates(spec: Spec, target: Target) -> Iterator[Candidate]:
    if has_many_sources(spec):
        yield Candidate(partial(write, patch=Patch(1)))
        return
    if target.kind == "cpu":
        yield Candidate(_write_for_cpu)
        return
    columns = spec.column.extent
    width = spec.row_shape[-1] if spec.over and spec.row_shape else const(1)
    small = 1 < _taps(spec).high <= 9 and not _taps(spec).symbols
    row_counts = [count for count in (1, 2, 4, 7) if content(width) % count == 0 and (small or count == 1)]
    narrowest = min(p.dtype.size for p in spec.parameters if p.dtype.is_float or p.writes)
    widest = widest_lanes(columns, max(16 // narrowest, 4) if target.capability else 8 if narrowest < 4 else 4)
    for lanes, rows in product(sorted({widest, max(widest // 2, 1), max(widest // 4, 1)}), row_counts):
        if spec.over or lanes == widest:
            yield Candidate(partial(write, patch=Patch(lanes, rows)), partial(_cost, spec, target, lanes, rows))
    for patch in () if spec.over else _for_large_loops(spec, target, widest):
        yield Candidate(partial(write, patch=patch), partial(_large_loop_cost, spec, target, patch))
    large = not small and not _taps(spec).symbols and spec.over and spec.over[-1].extent.high <= _LONGEST_WINDOW_LINE
    if large and windows_overlap(spec):
        for lanes, rows in product(sorted({min(widest, 2), min(widest, 4)}), (2, 4, 7, 8, 14)):
            if fits_line(spec, rows):
                patch = Patch(lanes, rows, _band(content(columns) // lanes, lanes * narrowest), rolled=True)
                yield Candidate(partial(write, patch=patch), partial(_rolled_cost, spec, target, patch))


def _for_large_loops(spec: Spec, target: Target, lanes: int) -> Iterator[Patch]:
    """An H200 starts one block in 1.25 ns, and so cannot fill its bandwidth with blocks that move little."""
    if target.capability and not target.chains and Patch(lanes).items(spec).high > _many_items(target):
        for rows, threads in ((1, 256), (1, 512), (2, 256)):
            if content(spec.row.extent) % rows == 0:
                yield Patch(lanes, rows, threads=threads)


def _many_items(target: Target) -> int:
    """Twice what a card holds at once."""
    return 2 * 2048 * target.compute_units


def _large_loop_cost(spec: Spec, target: Target, patch: Patch, dims: Dims) -> float:
    usual = _cost(spec, target, patch.lanes, 1, dims)
    return usual * (0.9 if value_at(Patch(patch.lanes).items(spec), dims) > _many_items(target) else 1.1)


def _band(runs: int, size: int) -> int:
    """How many runs of `size` bytes to take side by side: whole sectors of memory, and at most a line of the cache."""
    counts = [count for count in range(1, _BAND_BYTES // size + 1) if runs % count == 0 and count * size % 32 == 0]
    return max(counts, default=runs)


def _write_for_cpu(source: Source) -> WrittenVariant:
    """One flat loop has the fewest forms, and so lets the most kernels of the prepare stage share a program."""
    if source.generic:
        return write(source, Patch(widest_lanes(source.spec.column.extent, source.target.vector_width)))
    return nested.write(source, _write_statements)


def on_rows(source: Source, first: Expr, stop: Expr) -> str:
    """As one stage of a kernel of bands."""
    return nested.on_rows(source, _write_statements, first, stop)


def _taps(spec: Spec) -> Expr:
    return index.product(extents(spec.over))


def _cost(spec: Spec, target: Target, lanes: int, rows: int, dims: Dims) -> float:
    """One thread's serial work, and then the instructions of all threads."""
    threads = value_at(spec.row.extent * spec.column.extent, dims) / (lanes * rows)
    instructions = 40 + value_at(_taps(spec), dims) * (rows * lanes + (rows + 2) / 3 * (lanes + 12))
    crowding: float = max(lanes, 2) ** 0.7  # A wide thread holds every tap's weights, so fewer threads fit.
    return instructions * (4 + threads / (128 * target.compute_units)) * crowding


def _rolled_cost(spec: Spec, target: Target, patch: Patch, dims: Dims) -> float:
    """In the same unit. A thread waits for memory once for each line of its windows."""
    lines, taps = (axis.extent.high for axis in spec.over)
    sums, threads = patch.rows * patch.lanes, value_at(patch.items(spec), dims)
    instructions = 40 + lines * (taps * (sums + patch.lanes) + (patch.rows + taps - 1) * (patch.lanes + 1))
    crowding = math.sqrt(max(sums, 28) / 11)
    return (instructions * (4 + threads / (128 * target.compute_units)) + 300 * lines) * crowding


@dataclass(frozen=True, kw_only=True)
class _Holes(BodyHoles):
    name = "loop"

    outer: Lanes
    lanes: int
    rows: int
    index: str
    """The C type of an item's number."""
    items: str
    items_per_group: int
    statements: Lanes


def write(source: Source, patch: Patch) -> WrittenVariant:
    spec, target = source.spec, source.target
    outer, lane, items = Lanes(source), lane_of(patch.lanes), patch.items(spec)
    threads = 1 if target.kind == "cpu" else min(patch.threads, target.max_group_size)
    per_group = _CPU_ITEMS_PER_GROUP if target.kind == "cpu" else threads
    count, statements = outer.value(items), outer.inner()
    rows, run = patch.place(statements)
    places = [Elements({spec.row: row, spec.column: run * patch.lanes + lane}, lane, own) for row, own in rows]
    _write_statements(statements, places, patch.rolled)
    holes = _Holes(
        threads=threads,
        lanes=patch.lanes,
        rows=patch.rows,
        index=c_type(items + per_group),
        items=count,
        outer=outer,
        items_per_group=per_group,
        statements=statements,
    )
    return source.finish(patch.label, index.ceil_div(items, per_group), holes)


def _write_statements(block: Lanes, places: list[Elements], rolled: bool = False) -> None:
    """With `rolled`, the window's first axis is a loop."""
    statements = block.source.spec.statements
    if block.source.target.kind == "gpu":
        for elements in places:
            elements.fetch(block, [statement for statement in statements if not statement.reduction])
    if statements[0].reduction:
        _reduce_window(block, places, rolled)
    for elements in places:
        elements.run(block, statements)


def _reduce_window(block: Lanes, places: list[Elements], rolled: bool) -> None:
    spec, lane = block.source.spec, places[0].lane
    first, over, count = spec.statements[0], spec.over, _taps(spec)
    assert first.reduction
    tiles = [elements.tile_for(block, first) for elements in places]
    for tile in tiles:
        block.assign(tile, identity_of(first.reduction, first.dtype), lane)
    looped = over[:1] if rolled else over if count.symbols or count.high > _MOST_UNROLLED_TAPS else ()
    unrolled = over[len(looped) :]
    # A pixel that is not the thread's own is still in the image. Without its guard, it shares its neighbours' loads.
    unguarded = [Elements(elements.at, lane) for elements in places]
    taps = product(*(map(const, range(int(axis.extent))) for axis in unrolled))
    values = [
        (tile, e.value(first, binding(unrolled, tap))) for tap in taps for tile, e in zip(tiles, unguarded, strict=True)
    ]
    body, stops = block.inner() if looped else block, {axis: axis.extent for axis in looped}
    if looped and len(values) == 1:
        values = [(tiles[0], _stopping_early(values[0][1], first.reduction, stops, lane))]
    for tile, value in values:
        accumulate(body, tile, first, value, lane)
    if looped:
        loops = [f"for ({c_type(a)} {a} = 0; {a} < {block.value(stops[a])}; ++{a})" for a in looped]
        block.add(f"{' '.join(loops[:-1])}\n#pragma unroll {1 if rolled else 4}\n{loops[-1]} {{\n{body}\n}}")


def _stopping_early(value: Expr, kind: Reduction, stops: dict[Expr, Expr], lane: Expr) -> Expr:
    """Where the terms past some point change nothing, as past the end of a packed row, lower `stops` to that point.

    Returns the value without that test.
    """
    for test in walk([value]):
        if test.op == "less" and test.args[0] in stops and test.args[1].variables.isdisjoint((*stops, lane)):
            axis, stop = test.args
            if stop.loads and replace(value, {test: FALSE}) is identity_of(kind, value.dtype):
                stops[axis] = index.minimum(stops[axis], stop)
                return replace(value, {test: TRUE})
    return value
