"""The row skeleton: any number of reductions along one row, with the elementwise work before, between and after.

Softmax and the norms are this. A short row on a GPU is read once and stays in registers. Otherwise each reduction is a
pass that computes its elements again from memory, and a last pass stores them.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from planner.ir import index, scalar
from planner.ir.dtypes import DType
from planner.ir.expr import TRUE, ZERO, Expr, variable
from planner.ir.index import value_at
from planner.ir.polynomial import content
from planner.ir.primitives import identity_of
from planner.ir.rewrite import replace
from planner.kernels.common.candidate import Candidate
from planner.kernels.common.partition import run_of, widest_lanes
from planner.kernels.spec import Dims, Spec, Statement
from planner.kernels.writer.block import c_type, flag
from planner.kernels.writer.dialect import C_TYPES
from planner.kernels.writer.elements import Elements, accumulate, needed_for
from planner.kernels.writer.holes import BodyHoles
from planner.kernels.writer.lanes import Lanes, lane_of
from planner.kernels.writer.source import Source, WrittenVariant
from planner.target import Target

_MOST_HELD = 32
"""Elements of a row that one thread keeps in registers."""
_WARP = 32


def candidates(spec: Spec, target: Target) -> Iterator[Candidate]:
    length = spec.column.extent
    if target.kind == "cpu":
        lanes = min(2 * target.vector_width, 16)
        yield Candidate(partial(write, team=1, lanes=lanes if length.high >= lanes else widest_lanes(length, lanes)))
        return
    lanes = widest_lanes(length, 4)
    for team in (4, 8, 16, 32, 64, 128, 256):
        if team <= target.max_group_size and (team == 4 or team * lanes < 2 * length.high):
            yield Candidate(partial(write, team=team, lanes=lanes), partial(_cost, spec, target, team, lanes))


def _cost(spec: Spec, target: Target, team: int, lanes: int, dims: Dims) -> float:
    pieces = -(-value_at(spec.column.extent, dims) // (team * lanes))
    streamed = spec.column.extent.high > team * _MOST_HELD
    instructions = (
        60 + 12 * team.bit_length() + 60 * (team > _WARP) + pieces * (12 * lanes + 20) * (2.5 if streamed else 1)
    )
    return instructions * (4 + value_at(spec.row.extent, dims) * team / (128 * target.compute_units))


@dataclass(frozen=True, kw_only=True)
class _Holes(BodyHoles):
    name = "rows"

    outer: Lanes
    team: int
    """Threads that share a row."""
    lanes: int
    rows: str
    rows_per_group: int
    index: str
    """The C type of a row's number."""
    weights: Lanes
    """Fetched before the previous kernel has ended."""
    statements: Lanes


def write(source: Source, team: int, lanes: int) -> WrittenVariant:
    spec, target = source.spec, source.target
    on_cpu = target.kind == "cpu"
    threads = 1 if on_cpu else max(team, min(128, target.max_group_size))
    rows_per_group = max(4096 // max(spec.column.extent.high, 1), 1) if on_cpu else threads // team
    outer = Lanes(source)
    rows = outer.value(spec.row.extent)
    weights = outer.inner()
    writer = _RowWriter(weights, team, lanes)
    holes = _Holes(
        threads=threads,
        statements=writer.statements(),
        shared_bytes=8 * threads if writer.uses_local_memory else 0,
        outer=outer,
        weights=weights,
        team=team,
        lanes=lanes,
        rows=rows,
        rows_per_group=rows_per_group,
        index=c_type(spec.row.extent + rows_per_group),
    )
    return source.finish(f"{team}x{lanes}", index.ceil_div(spec.row.extent, rows_per_group), holes)


class _RowWriter:
    def __init__(self, early: Lanes, team: int, lanes: int) -> None:
        self.spec, self.team, self.lane = early.source.spec, team, lane_of(lanes)
        self.on_cpu = early.on_cpu
        self.row = Elements({}, ZERO, TRUE if self.on_cpu else flag("live"))
        self.uses_local_memory = False
        self.held: list[Elements] = []
        self.elementwise = [statement for statement in self.spec.statements if not statement.per_row]
        pieces = -(-self.spec.column.extent.high // (team * lanes))
        if not self.on_cpu and pieces * lanes <= _MOST_HELD:
            for piece in range(pieces):
                whole = (piece + 1) * team * lanes <= self.spec.column.extent.low
                self.held.append(self._elements(early, f"({piece * team} + member) * {lanes}", self.lane, whole))
                self.held[-1].fetch(early, self.elementwise, "weights")
        self.block = early.inner()

    def _elements(self, block: Lanes, start: str, lane: Expr, whole: bool) -> Elements:
        column, inside = run_of(block, "run", start, self.spec.column.extent, lane, whole)
        return Elements({self.spec.column: column}, lane, self.row.live & (TRUE if self.on_cpu else inside), self.row)

    def statements(self) -> Lanes:
        block = self.block
        for elements in self.held:
            elements.fetch(block, (s for s in self.spec.statements if s.reduction or not s.per_row))
        for statement in self.spec.statements:
            if statement.reduction:
                self._reduce(statement)
            elif statement.per_row:
                self.row.compute(block, statement)
            else:
                for elements in self.held:
                    elements.run(block, [statement])
            if statement.per_row:
                self.row.store(block, statement, TRUE if self.on_cpu else flag("(member == 0)"))
        stored = [statement for statement in self.elementwise if statement.stores]
        if stored and not self.held:
            self._pass(block, lambda body, elements: elements.run(body, needed_for(self.spec.statements, stored)))
        return block

    def _pass(self, block: Lanes, visit: Callable[[Lanes, Elements], None]) -> None:
        """A loop over the row. A CPU ends with single elements where a GPU's last threads have nothing to do."""
        length, lanes = self.spec.column.extent, int(self.lane.extent)
        kind, stop = c_type(length + self.team * lanes), block.value(length // lanes * lanes)
        body = block.inner()
        visit(body, self._elements(body, "start", self.lane, whole=True))
        first = "0" if self.on_cpu else f"member * {lanes}"
        block.add(f"for ({kind} start = {first}; start < {stop}; start += {self.team * lanes}) {{\n{body}\n}}")
        if content(length) % lanes:
            limit = block.value(length)
            body = block.inner()
            visit(body, Elements({self.spec.column: variable("column", length)}, ZERO, self.row.live, self.row))
            block.add(f"for ({kind} column = {stop}; column < {limit}; ++column) {{\n{body}\n}}")

    def _reduce(self, statement: Statement) -> None:
        assert statement.reduction is not None
        block, start = self.block, identity_of(statement.reduction, statement.dtype)
        block.add(f"// {statement.label}: {statement.reduction} along the row")
        total, partial_sums = self.row.tile_for(block, statement), block.source.fresh("partial")
        block.assign(total, start, ZERO)
        block.tile(partial_sums, statement.dtype, self.lane)
        block.assign(partial_sums, start, self.lane)

        def gather(body: Lanes, elements: Elements) -> None:
            for earlier in () if self.held else needed_for(self.spec.statements, [statement])[:-1]:
                elements.compute(body, earlier)
            tile = partial_sums if elements.lane is self.lane else total
            # A row past the last one may sum what it likes, since nothing of it is stored.
            inside = replace(elements.live, {self.row.live: TRUE}) if self.held else TRUE
            accumulate(body, tile, statement, elements.value(statement), elements.lane, inside)

        for elements in self.held:
            gather(block, elements)
        if not self.held:
            self._pass(block, gather)
        own = block.register(total, statement.dtype, ZERO)
        block.each_lane(
            self.lane,
            f"{total} = {{0}};",
            scalar.apply(statement.reduction, own, block.register(partial_sums, statement.dtype, self.lane)),
        )
        if self.team > 1:
            self._combine(statement, total)

    def _combine(self, statement: Statement, total: str) -> None:
        """Leave the whole team's result in every member."""
        block, kind = self.block, C_TYPES[statement.dtype]

        def merged_with(other: str) -> Lanes:
            body = block.inner()
            body.add(f"const {kind} other = {other};")
            accumulate(body, total, statement, body.register("other", statement.dtype, ZERO), ZERO)
            return body

        stride = 1
        if block.source.target.capability and statement.dtype is DType.F32:
            stride = min(self.team, _WARP)
            exchange = merged_with(f"{block.source.helper('shuffle')}({total}, 1 << round)")
            block.add(f"EACH(round, {stride.bit_length() - 1}) {{\n{exchange}\n}}")
        if stride == self.team:
            return
        self.uses_local_memory = True
        cells = f"((LOCAL {kind} *)shared)"
        block.add(f"BARRIER();\n{cells}[ITEM] = {total};\nBARRIER();")
        if stride == 1 and self.team > 16:
            stride = 8
            block.add(f"if (member % 8 == 0) EACH(next, 7) {{\n{merged_with(f'{cells}[ITEM + 1 + next]')}\n}}")
            block.add(f"if (member % 8 == 0) {cells}[ITEM] = {total};\nBARRIER();")
        block.add(f"{total} = {cells}[ITEM - member];")
        rest = merged_with(f"{cells}[ITEM - member + (next + 1) * {stride}]")
        block.add(f"EACH(next, {self.team // stride - 1}) {{\n{rest}\n}}")
