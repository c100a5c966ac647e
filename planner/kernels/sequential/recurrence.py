"""The recurrence skeleton: a work-group takes one sequence through time, and its threads share out the units.

Each step reads the step before from the result itself, so the kernel needs no other memory.
"""

from planner.ir.expr import TRUE, ZERO, Expr, const, node, variable
from planner.ir.primitives import Recurrence, carried
from planner.ir.rewrite import binding, replace, substitute
from planner.ir.tensor import extents
from planner.kernels.skeletons.schedule import place_group, widest_lanes
from planner.kernels.writer.lanes import Lanes, lane_of
from planner.kernels.writer.source import Candidate, Source


def write(source: Source, op: Recurrence) -> Candidate:
    target, dtype = source.target, op.step.dtype
    (time, *batch, slot, unit), (gate, other) = op.axes, op.over
    (store,) = source.spec.steps[0].stores
    lanes = widest_lanes(unit.extent, target.vector_width) if target.kind == "cpu" else 1
    lane, runs = lane_of(lanes), int(unit.extent) // lanes
    threads = 1 if target.kind == "cpu" else min(-(-runs // 32) * 32, 256, target.max_group_size)
    outer = Lanes(source)
    groups, places = place_group(outer, ["batch"] * len(batch), extents(batch))
    steps, own = time.extent - 1, variable("run", runs) * lanes + lane
    earlier = variable("earlier", steps)
    slots = [const(number) for number in range(int(slot.extent))]

    def placed(expr: Expr, when: Expr, which: Expr, position: Expr = own) -> Expr:
        return substitute(expr, binding(op.axes, (when, *places, which, position)))

    def state(which: Expr, position: Expr) -> Expr:
        return node("read", dtype, (TRUE, placed(store.address, earlier, which, position)), store.slot)

    def stored(block: Lanes, when: Expr, values: list[Expr]) -> Lanes:
        for which, value in zip(slots, values, strict=True):
            tile = source.fresh("state")
            block.tile(tile, dtype, lane)
            block.assign(tile, value, lane)
            block.store(store.slot, placed(store.address, when, which), TRUE, block.register(tile, dtype, lane), lane)
        return block

    count = outer.value(steps)
    clear, gather = outer.inner(), outer.inner()
    known = {carried("state", int(which), dtype): state(which, own) for which in slots}
    for number in range(int(gate.extent)):
        tile, at = source.fresh("gate"), (const(number), variable("other", other.extent))
        clear.tile(tile, dtype, lane)
        clear.assign(tile, const(0, dtype), lane)
        weight = placed(substitute(op.weight, binding(op.over, at)), earlier + 1, ZERO)
        gather.assign(tile, gather.register(tile, dtype, lane) + weight * state(ZERO, at[1]), lane)
        known[carried("gate", number, dtype)] = gather.register(tile, dtype, lane)
    return source.finish(
        "recurrence",
        f"{threads}x{lanes}",
        groups,
        threads=threads,
        outer=outer,
        lanes=lanes,
        runs=runs,
        units=int(unit.extent),
        steps=count,
        start=stored(outer.inner(), ZERO, [placed(op.initial, ZERO, which) for which in slots]),
        clear=clear,
        gather=gather,
        advance=stored(outer.inner(), earlier + 1, [replace(placed(op.step, earlier + 1, s), known) for s in slots]),
    )
