"""The loop skeleton as nested loops, for CPUs: lines, the rows along a line, and the columns of a row.

What does not change along a row is worked out once for the row. That includes whether a window's tap falls on padding,
in which case the row reads it from zeros, so the loop over columns has no tests.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from planner.ir import index, scalar
from planner.ir.dtypes import DType
from planner.ir.expr import ONE, TRUE, ZERO, Expr, const, variable, walk
from planner.ir.polynomial import content
from planner.ir.tensor import extents
from planner.kernels.common.partition import even_part, place_group, widest_lanes
from planner.kernels.spec import Spec
from planner.kernels.writer.block import c_type
from planner.kernels.writer.elements import Elements
from planner.kernels.writer.holes import BodyHoles
from planner.kernels.writer.lanes import Lanes, lane_of
from planner.kernels.writer.source import Source, WrittenVariant
from planner.target import Target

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


WriteStatements = Callable[[Lanes, list[Elements]], None]
_Range = tuple[Expr, Expr]


class _Shape(NamedTuple):
    """The space as lines, steps of `rows` rows along a line, and runs of `lanes` columns."""

    rows: int
    lanes: int
    width: Expr
    """The rows of a line."""
    lines: Expr
    steps: Expr
    runs: Expr


def _shape(spec: Spec, target: Target) -> _Shape:
    columns, taps = spec.column.extent, index.product(extents(spec.over))
    lanes = (
        target.vector_width if columns.high >= 2 * target.vector_width else widest_lanes(columns, target.vector_width)
    )
    width = spec.row_shape[-1] if spec.row_shape else ONE
    overlapping = 1 < taps.high <= 9 and not taps.symbols
    rows = next(count for count in (4, 7, 2, 1) if count == 1 or (overlapping and content(width) % count == 0))
    if rows > 1 and lanes < _CACHE_LINE and content(columns) % (2 * lanes) == 0 and content(width) % 2 == 0:
        rows, lanes = 2, 2 * lanes
    return _Shape(rows, lanes, width, index.product(spec.row_shape[:-1]), width // rows, columns // lanes)


def write(source: Source, write_statements: WriteStatements) -> WrittenVariant:
    shape, taps = _shape(source.spec, source.target), index.product(extents(source.spec.over))
    work = max(_WORK_PER_GROUP // (min(taps.high, 256) * shape.rows or 1), 1)
    group_runs = even_part(shape.runs, work, 1)
    group_steps = even_part(shape.steps, max(work // group_runs, 1), 1)
    group_lines = even_part(shape.lines, max(work // (group_runs * group_steps), 1), 1)
    run_parts = ONE if shape.runs.high <= group_runs else scalar.maximum(index.ceil_div(shape.runs, group_runs), 1)
    counts = (index.ceil_div(shape.lines, group_lines), index.ceil_div(shape.steps, group_steps), run_parts)
    setup = Lanes(source)
    groups, parts = place_group(setup, ("lines", "steps", "runs"), counts)
    sizes, totals = (group_lines, group_steps, group_runs), (shape.lines, shape.steps, shape.runs)
    ranges = [(p * size, scalar.minimum((p + 1) * size, n)) for p, size, n in zip(parts, sizes, totals, strict=True)]
    holes = _holes(setup, write_statements, shape, ranges, scalar.equal(parts[2], run_parts - 1))
    return source.finish(f"{shape.rows}x{shape.lanes}", groups, holes)


def on_rows(source: Source, write_statements: WriteStatements, first: Expr, stop: Expr) -> str:
    """As one stage of a kernel of bands: all columns of some rows, which are whole lines."""
    shape = _shape(source.spec, source.target)
    ranges = [(first // shape.width, stop // shape.width), (ZERO, shape.steps), (ZERO, shape.runs)]
    return _holes(Lanes(source), write_statements, shape, ranges, TRUE).render(source=source, target=source.target)


def _holes(
    setup: Lanes, write_statements: WriteStatements, shape: _Shape, ranges: Sequence[_Range], has_tail: Expr
) -> _Holes:
    """`ranges` are this work-item's lines, steps and runs. `has_tail` says if it also takes the columns after those."""
    source, spec, columns = setup.source, setup.source.spec, setup.source.spec.column.extent
    rows, lanes, width, lines, steps, runs = shape

    def loop(name: str, extent: Expr, first: Expr, stop: Expr) -> tuple[Expr, str]:
        """A variable that takes this work-item's part of the extent, and the head of its loop."""
        if (axis := variable(name, extent)) is ZERO:
            return axis, ""
        return (
            axis,
            f"for ({c_type(2 * extent)} {name} = {setup.value(first)}; {name} < {setup.value(stop)}; ++{name}) ",
        )

    line, each_line = loop("line", lines, *ranges[0])
    step, each_step = loop("step", steps, *ranges[1])
    run, each_run = loop("run", runs, *ranges[2])

    def fill(block: Lanes, column: Expr, lane: Expr) -> Lanes:
        first = line * width + step * rows
        write_statements(block, [Elements({spec.row: first + r, spec.column: column}, lane) for r in range(rows)])
        return block

    tail = None
    if content(columns) % lanes:
        tail = _Tail(
            is_due=setup.value(has_tail),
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
    return _Holes(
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
