"""The loop skeleton as nested loops, for CPUs: lines, the rows along a line, and the columns of a row.

What does not change along a row is worked out once for the row. That includes whether a window's tap falls on padding,
in which case the row reads it from zeros, so the loop over columns has no tests.
"""

from collections.abc import Callable
from dataclasses import dataclass

from planner.ir import index, scalar
from planner.ir.dtypes import DType
from planner.ir.expr import ONE, TRUE, ZERO, Expr, const, variable, walk
from planner.ir.polynomial import content
from planner.ir.tensor import extents
from planner.kernels.common.partition import even_part, place_group, widest_lanes
from planner.kernels.writer.block import c_type
from planner.kernels.writer.elements import Elements
from planner.kernels.writer.holes import BodyHoles
from planner.kernels.writer.lanes import Lanes, lane_of
from planner.kernels.writer.source import Source, WrittenVariant

_WORK_PER_GROUP = 2048
"""Vector operations that make a work-group worth its dispatch."""
_CACHE_LINE = 16
"""In floats."""
_MOST_ZEROS = 4096


class _RowBlock(Lanes):
    """The body of the loop over columns. It moves the tests of guarded vector loads out, into `row`."""

    row: Lanes | None = None
    run = ZERO
    uses_padding = False

    def _fetch_vector(self, read: Expr, lane: Expr) -> None:
        guard, address = read.args
        first = address - self.run * lane.extent - lane
        fixed = all(
            e.op not in ("read", "checked") and e is not self.run and e is not lane for e in walk([guard, first])
        )
        plain = self.source.spec.parameters[read.value].dtype is DType.F32 and len(read.loads) == 1
        if self.row is not None and read not in self.elements and guard is not TRUE and fixed and plain:
            pointer, name, count = self.source.fresh("tap"), self.source.fresh("v"), int(lane.extent)
            start = f"{self.source.pointer(read.value)} + {self.row.value(first)}"
            self.row.add(f"GLOBAL const float *const {pointer} = {self.row.value(guard)} ? {start} : padding;")
            load = self.source.helper("load_vector", "float32", count)
            self.add(f"const float{count} {name} = {load}({pointer} + {self.value(self.run * count)});")
            self.vectors[read], self.elements[read] = name, f"((const float *)&{name})[l]"
            self.uses_padding = True
        super()._fetch_vector(read, lane)


@dataclass(frozen=True)
class _Tail:
    """The single columns after a row's last whole vector."""

    is_due: str
    start: str
    stop: str
    index: str
    statements: Lanes


@dataclass(frozen=True, kw_only=True)
class _Holes(BodyHoles):
    name = "loop_cpu"

    setup: Lanes
    lanes: int
    rows: int
    loops: str
    each_run: str
    """With `loops`, the heads of the loops over rows and over columns. One of a single pass has none."""
    padding: Expr | None
    """How many zeros the taps on padding read."""
    row: Lanes
    """What is worked out once for a row."""
    statements: Lanes
    tail: _Tail | None


def write(source: Source, write_statements: Callable[[Lanes, list[Elements]], None]) -> WrittenVariant:
    spec, target = source.spec, source.target
    columns, taps = spec.column.extent, index.product(extents(spec.over))
    lanes = (
        target.vector_width if columns.high >= 2 * target.vector_width else widest_lanes(columns, target.vector_width)
    )
    width = spec.row_shape[-1] if spec.row_shape else ONE
    overlapping = 1 < taps.high <= 9 and not taps.symbols
    rows = next(count for count in (4, 7, 2, 1) if count == 1 or (overlapping and content(width) % count == 0))
    if rows > 1 and lanes < _CACHE_LINE and content(columns) % (2 * lanes) == 0 and content(width) % 2 == 0:
        rows, lanes = 2, 2 * lanes
    lines, steps, runs = index.product(spec.row_shape[:-1]), width // rows, columns // lanes

    work = max(_WORK_PER_GROUP // (min(taps.high, 256) * rows or 1), 1)
    group_runs = even_part(runs, work, 1)
    group_steps = even_part(steps, max(work // group_runs, 1), 1)
    group_lines = even_part(lines, max(work // (group_runs * group_steps), 1), 1)
    run_parts = ONE if runs.high <= group_runs else scalar.maximum(index.ceil_div(runs, group_runs), 1)
    counts = (index.ceil_div(lines, group_lines), index.ceil_div(steps, group_steps), run_parts)
    setup = Lanes(source)
    groups, parts = place_group(setup, ("lines", "steps", "runs"), counts)

    def loop(name: str, extent: Expr, part: Expr, size: int) -> tuple[Expr, str]:
        """A variable that takes this work-group's part of the extent, and the head of its loop."""
        axis, stop = variable(name, extent), scalar.minimum((part + 1) * size, extent)
        if axis is ZERO:
            return axis, ""
        first = setup.value(part * size)
        return axis, f"for ({c_type(extent + size)} {name} = {first}; {name} < {setup.value(stop)}; ++{name}) "

    line, each_line = loop("line", lines, parts[0], group_lines)
    step, each_step = loop("step", steps, parts[1], group_steps)
    run, each_run = loop("run", runs, parts[2], group_runs)

    def fill(block: Lanes, column: Expr, lane: Expr) -> Lanes:
        first = line * width + step * rows
        write_statements(block, [Elements({spec.row: first + r, spec.column: column}, lane) for r in range(rows)])
        return block

    tail = None
    if content(columns) % lanes:
        tail = _Tail(
            is_due=setup.value(scalar.equal(parts[2], run_parts - 1)),
            start=setup.value(runs * lanes),
            stop=setup.value(columns),
            index=c_type(columns + 1),
            statements=fill(setup.inner(), variable("column", columns), ZERO),
        )
    row = setup.inner()
    body, lane = _RowBlock(source, row), lane_of(lanes)
    if columns.high <= _MOST_ZEROS and run is not ZERO:
        body.row, body.run = row, run
    fill(body, run * lanes + lane, lane)
    holes = _Holes(
        setup=setup,
        lanes=lanes,
        rows=rows,
        loops=each_line + each_step,
        each_run=each_run,
        padding=const(columns.high) if body.uses_padding else None,
        row=row,
        statements=body,
        tail=tail,
    )
    return source.finish(f"{rows}x{lanes}", groups, holes)
