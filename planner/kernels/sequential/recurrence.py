"""The recurrence skeleton: a work-group takes one sequence through time, and its threads share out the units.

Each step reads the step before from the result itself, so the kernel needs no other memory.
"""

from dataclasses import dataclass

from planner.ir.expr import TRUE, ZERO, Expr, const, node, variable
from planner.ir.primitives import Recurrence, carried
from planner.ir.rewrite import binding, replace, substitute
from planner.ir.tensor import extents
from planner.kernels.common.partition import place_group, widest_lanes
from planner.kernels.writer.holes import BodyHoles
from planner.kernels.writer.lanes import Lanes, lane_of
from planner.kernels.writer.source import Source, WrittenVariant


@dataclass(frozen=True, kw_only=True)
class _Holes(BodyHoles):
    name = "recurrence"

    outer: Lanes
    lanes: int
    units: int
    runs: int
    """Vectors of units."""
    steps: str
    """Time steps after the initial state."""
    start: Lanes
    """Stores the initial state."""
    clear: Lanes
    gather: Lanes
    """Adds unit `other` of the earlier state to each gate."""
    advance: Lanes
    """Stores the next state."""


def write(source: Source, op: Recurrence) -> WrittenVariant:
    target, dtype = source.target, op.step.dtype
    (time, *batch, part, unit), (gate, other) = op.axes, op.over
    (store,) = source.spec.statements[0].stores
    lanes = widest_lanes(unit.extent, target.vector_width) if target.kind == "cpu" else 1
    lane, runs = lane_of(lanes), int(unit.extent) // lanes
    threads = 1 if target.kind == "cpu" else min(-(-runs // 32) * 32, 256, target.max_group_size)
    outer = Lanes(source)
    groups, places = place_group(outer, ["batch"] * len(batch), extents(batch))
    steps, own = time.extent - 1, variable("run", runs) * lanes + lane
    earlier = variable("earlier", steps)
    parts = [const(number) for number in range(int(part.extent))]

    def placed(expr: Expr, when: Expr, which: Expr, position: Expr = own) -> Expr:
        return substitute(expr, binding(op.axes, (when, *places, which, position)))

    def state(which: Expr, position: Expr) -> Expr:
        return node("read", dtype, (TRUE, placed(store.address, earlier, which, position)), store.parameter)

    def stored(block: Lanes, when: Expr, values: list[Expr]) -> Lanes:
        for which, value in zip(parts, values, strict=True):
            tile = source.fresh("state")
            block.tile(tile, dtype, lane)
            block.assign(tile, value, lane)
            block.store(
                store.parameter, placed(store.address, when, which), TRUE, block.register(tile, dtype, lane), lane
            )
        return block

    count = outer.value(steps)
    clear, gather = outer.inner(), outer.inner()
    known = {carried("state", int(which), dtype): state(which, own) for which in parts}
    for number in range(int(gate.extent)):
        tile, at = source.fresh("gate"), (const(number), variable("other", other.extent))
        clear.tile(tile, dtype, lane)
        clear.assign(tile, const(0, dtype), lane)
        weight = placed(substitute(op.weight, binding(op.over, at)), earlier + 1, ZERO)
        gather.assign(tile, gather.register(tile, dtype, lane) + weight * state(ZERO, at[1]), lane)
        known[carried("gate", number, dtype)] = gather.register(tile, dtype, lane)
    holes = _Holes(
        threads=threads,
        outer=outer,
        lanes=lanes,
        runs=runs,
        units=int(unit.extent),
        steps=count,
        start=stored(outer.inner(), ZERO, [placed(op.initial, ZERO, which) for which in parts]),
        clear=clear,
        gather=gather,
        advance=stored(outer.inner(), earlier + 1, [replace(placed(op.step, earlier + 1, s), known) for s in parts]),
    )
    return source.finish(f"{threads}x{lanes}", groups, holes)
