"""Skeletons for scans, scatters and sorts, which work on *lines*: the elements along one axis.

Each element of a result has one writer, which works in a fixed order, so there are no atomics and no races.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from planner.ir import index, scalar
from planner.ir.expr import ONE, ZERO, Expr, node, variable
from planner.ir.index import value_at
from planner.ir.primitives import Recurrence, Scan, Scatter, Sequential, Sort, identity_of
from planner.ir.rewrite import binding, substitute
from planner.ir.shaping import replaced
from planner.ir.tensor import extents
from planner.kernels.skeletons import recurrence
from planner.kernels.skeletons.schedule import Dims, Schedule
from planner.kernels.spec import Spec
from planner.kernels.writer.block import Block, bare, c_type
from planner.kernels.writer.dialect import C_TYPES, STORED_TYPES
from planner.kernels.writer.source import Candidate, Source
from planner.target import Target

_CPU_RUN = 64
"""Neighbouring lines that a CPU scatters together, where lines lie across memory."""


def schedules(spec: Spec, target: Target) -> Iterator[Schedule]:
    op = spec.root
    if isinstance(op, Recurrence):
        yield Schedule(partial(recurrence.write, op=op))
    elif isinstance(op, Sort):
        yield Schedule(partial(_sort, op=op))
    else:
        assert isinstance(op, Scan | Scatter)
        teams = (32, 2048) if isinstance(op, Scatter) else [n for n in (32, 256) if n <= target.max_group_size]
        for team in (1, *(teams if target.kind == "gpu" else ())):
            if team == 1 or team < 2 * op.axes[op.axis].extent.high:
                write = (
                    partial(_scan, op=op, team=team) if isinstance(op, Scan) else partial(_scatter, op=op, team=team)
                )
                yield Schedule(write, partial(_cost, op, target, team))


def _cost(op: Scan | Scatter, target: Target, team: int, dims: Dims) -> float:
    """One thread's chain of work, and then the work of all threads."""
    lines = value_at(index.product(replaced(extents(op.axes), op.axis)), dims)
    share = value_at(op.axes[op.axis].extent, dims) / team
    chain = share + value_at(op.over[0].extent, dims) if isinstance(op, Scatter) else share * min(team, 2) + team / 8
    return chain * (4 + lines * team / (128 * target.compute_units))


class _Lines:
    """Prints a primitive's expressions on the line numbered `line`, whose results are `cells[position * stride]`."""

    def __init__(self, source: Source, op: Sequential) -> None:
        self.source, self.op, self.outer = source, op, Block(source)
        others = replaced(op.axes, op.axis)
        self.count, self.along = index.product(extents(others)), op.axes[op.axis]
        self.at = binding(others, index.unflatten(variable("line", self.count), extents(others)))
        (self.store,) = source.spec.steps[0].stores
        stride = index.stride_along(self.store.address, self.along)
        assert stride is not None
        self.stride = stride
        self.threads = 1 if source.target.kind == "cpu" else min(128, source.target.max_group_size)

    def statement(self, form: str, *exprs: Expr) -> Block:
        """`form` with the expressions in its fields. The position along the line is the C variable `position`."""
        block, at = Block(self.source), self.at | binding([self.along], [variable("position", self.along.extent)])
        block.add(form.format(*(bare(block.value(substitute(expr, at))) for expr in exprs)))
        return block

    def finish(self, template: str, label: str, groups: Expr, **values: Any) -> Candidate:
        stored = STORED_TYPES[self.source.spec.slots[self.store.slot].dtype]
        first = substitute(self.store.address, binding([self.along], [ZERO]))
        largest = (self.count + 4096) * (self.along.extent + 4096 + sum(extents(getattr(self.op, "over", ())), ZERO))
        return self.source.finish(
            template,
            label,
            groups * scalar.minimum(self.along.extent, 1),
            threads=self.threads,
            index=c_type(largest),
            lines=self.outer.value(self.count),
            length=self.outer.value(self.along.extent),
            stride=self.outer.value(self.stride),
            cells=self.statement(f"GLOBAL {stored} *cells = {self.source.pointer(self.store.slot)} + ({{0}});", first),
            outer=self.outer,
            **values,
        )


def _local(name: str, like: Expr) -> Expr:
    """A value that the template declares."""
    return node("register", like.dtype, (), (name, 0))


def _scan(source: Source, op: Scan, team: int) -> Candidate:
    lines, total = _Lines(source, op), _local("total", op.body)
    lines.threads = max(lines.threads // team, 1) * team
    per_group = (
        max(4096 // max(lines.along.extent.high, 1), 1) if source.target.kind == "cpu" else lines.threads // team
    )
    return lines.finish(
        "scan",
        f"team {team}",
        index.ceil_div(lines.count, per_group),
        shared_bytes=8 * lines.threads if team > 1 else 0,
        team=team,
        per_group=per_group,
        type=C_TYPES[op.body.dtype],
        restart=lines.statement("total = {0};", identity_of(op.kind, total.dtype)),
        add_element=lines.statement("total = {0};", scalar.apply(op.kind, total, op.body)),
        add_piece=lines.statement("total = {0};", scalar.apply(op.kind, total, _local("pieces[earlier]", total))),
    )


def _scatter(source: Source, op: Scatter, team: int) -> Candidate:
    lines, (number,) = _Lines(source, op), op.over
    lines.at |= binding([number], [variable("update", number.extent)])
    across = lines.stride is not ONE
    run = _CPU_RUN if across and source.target.kind == "cpu" else 1
    value = op.update if op.kind is None else scalar.apply(op.kind, _local("(*cell)", op.update), op.update)
    return lines.finish(
        "scatter",
        f"team {team}",
        index.ceil_div(lines.count * team, lines.threads * run),
        team=team,
        run=run,
        across=across,
        type=STORED_TYPES[op.update.dtype],
        updates=lines.outer.value(number.extent),
        copy=lines.statement("*cell = {0};", op.base),
        aim=lines.statement("const long aim = {0};", op.target),
        update=lines.statement("*cell = {0};", value),
    )


def _sort(source: Source, op: Sort) -> Candidate:
    lines, size = _Lines(source, op), op.over[0].extent

    def precedes(first: str, second: str) -> Block:
        """Sets `wins` to whether one candidate, named by its C variable, comes before another."""
        a, b = variable(first, size), variable(second, size)
        low, high = (substitute(op.key, binding(op.over, [at])) for at in ((b, a) if op.descending else (a, b)))
        ahead, tied = scalar.less(low, high), scalar.equal(low, high)
        if op.key.dtype.is_float:
            ahead |= scalar.is_nan(high) & ~scalar.is_nan(low)
            tied |= scalar.is_nan(high) & scalar.is_nan(low)
        return lines.statement("wins = {0};", ahead | (tied & scalar.less(a, b)))

    items = lines.count if source.target.kind == "cpu" else lines.count * size
    return lines.finish(
        "sort", "sort", index.ceil_div(items, lines.threads), candidates=lines.outer.value(size), precedes=precedes
    )
