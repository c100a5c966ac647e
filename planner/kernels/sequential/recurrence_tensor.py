"""The recurrence on NVIDIA's tensor cores: a cluster of blocks takes a few sequences through time.

The weights stay on chip as far as they fit, and the blocks write the hidden state into each other's shared memory.
The hardware starts a cluster's blocks together, and no cluster waits for another, so launches can run side by side.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import ceil

from planner.ir import index
from planner.ir.dtypes import DType
from planner.ir.expr import TRUE, ZERO, Expr, const, variable
from planner.ir.index import value_at
from planner.ir.primitives import TensorCoreRecurrence, carried
from planner.ir.rewrite import binding, replace, substitute
from planner.ir.tensor import extents
from planner.kernels.common.candidate import Candidate
from planner.kernels.common.partition import name_bounds, place_group
from planner.kernels.sequential.recurrence_tilings import RecurrenceTiling, tilings
from planner.kernels.spec import Dims, Spec
from planner.kernels.writer.block import flag
from planner.kernels.writer.dialect import STORED_TYPES
from planner.kernels.writer.holes import BodyHoles
from planner.kernels.writer.lanes import Lanes
from planner.kernels.writer.source import Source, WrittenVariant
from planner.layout.recurrent import SLICE_BYTES, TILE_UNITS
from planner.target import Target


def candidates(op: TensorCoreRecurrence, spec: Spec, target: Target) -> Iterator[Candidate]:
    ways, rows = (index.product(extents(axes)) for axes in _batch_axes(op))

    def cost(t: RecurrenceTiling, dims: Dims) -> float:
        return t.clocks(target, *(max(value_at(size, dims), 1) for size in (ways, rows, op.axes[0].extent - 1)))

    for t in tilings(target, int(op.axes[-1].extent), int(op.over[0].extent), spec.operand_type, rows.high):
        yield Candidate(partial(write, op=op, t=t), partial(cost, t))


def _batch_axes(op: TensorCoreRecurrence) -> tuple[list[Expr], list[Expr]]:
    """Those that have weights of their own, as directions do, and those along which sequences share them."""
    batch = op.axes[1:-2]
    return [axis for axis in batch if axis in op.weight.variables], [a for a in batch if a not in op.weight.variables]


@dataclass(frozen=True)
class _Cell:
    """One unit of one sequence, as a thread has it. Past the last of either, it repeats that one and stores nothing."""

    at: dict[Expr, Expr]
    """The batch axes and the unit."""
    live: Expr
    slots: list[str]
    gates: str
    """With `slots`, the names of the registers that hold its sums and its state."""
    row: str
    """Among the cluster's."""
    place: str
    """The byte at which shared memory has its hidden state."""
    hidden: str
    """That state. Padding is zero."""
    is_shared: str


@dataclass(frozen=True, kw_only=True)
class _Holes(BodyHoles):
    name = "recurrence_tensor"

    t: RecurrenceTiling
    stored: str
    """The operands' type."""
    fetch: str
    setup: Lanes
    first_weight: str
    """Of this warp's tile of units."""
    expected_bytes: str
    """What a block receives at each step."""
    cells: list[_Cell]
    start: Lanes
    """Stores the initial state, and reads what is the same at all times."""
    fetch_first: Lanes
    """Reads what the first step needs, such as the input's share of the gates."""
    advance: Lanes
    """Does the same for the next step, and stores this one's state."""


def write(source: Source, op: TensorCoreRecurrence, t: RecurrenceTiling) -> WrittenVariant:
    time, (slot, unit), (ways, rows) = op.axes[0], op.axes[-2:], _batch_axes(op)
    sequences, steps = index.product(extents(rows)), time.extent - 1
    setup = Lanes(source)
    counts = (*extents(ways), index.ceil_div(sequences, t.rows), const(t.blocks))
    groups, (*way, row_block, block) = place_group(setup, (*["way"] * len(ways), "row_block", "block"), counts)
    name_bounds(setup, first_row=row_block * t.rows, first_unit=block * t.units, sequences=sequences, steps=steps)
    tiles = ceil(int(unit.extent) / TILE_UNITS)
    tile = setup.declare("tile", f"min(first_unit / 16 + tile, {tiles - 1})", tiles)
    weight = substitute(op.weight, binding((*ways, unit, *op.over), (*way, tile * TILE_UNITS, ZERO, ZERO)))
    first_weight = f"{source.pointer(weight.value)} + {setup.value(weight.args[1])}"

    own_unit = setup.declare("unit", f"min(first_unit + ITEM % UNITS, {unit.high})", unit.extent)
    cells = [_cell(setup, op, t, number, binding((*ways, unit), (*way, own_unit))) for number in range(t.cells)]
    slots, earlier = [const(number) for number in range(int(slot.extent))], variable("earlier", steps)

    def placed(expr: Expr, cell: _Cell, when: Expr) -> list[Expr]:
        return [substitute(expr, cell.at | binding((time, slot), (when, which))) for which in slots]

    def store(block: Lanes, cell: _Cell, when: Expr, values: list[Expr]) -> None:
        """Every slot is computed before any is overwritten."""
        (result,) = source.spec.statements[0].stores
        texts = [block.value(value) for value in values]
        names = [source.fresh("next") for _ in values]
        block.add(f"const float {', '.join(f'{name} = {text}' for name, text in zip(names, texts, strict=True))};")
        for register, name, address in zip(cell.slots, names, placed(result.address, cell, when), strict=True):
            block.add(f"{register} = {name};")
            block.store(result.parameter, address, cell.live, block.register(name, DType.F32, ZERO), ZERO)
        if source.spec.overflow:
            block.check_range(block.register(names[0], DType.F32, ZERO), cell.live, ZERO)

    start = setup.inner()
    for cell in cells:
        start.add(f"float {', '.join(cell.slots)};")
        store(start, cell, ZERO, placed(op.initial, cell, ZERO))
    stepped = [placed(op.step, cell, earlier + 1) for cell in cells]
    fetch_first = start.inner()
    advance, known = _read_ahead(fetch_first, [value for values in stepped for value in values], earlier)
    for cell, values in zip(cells, stepped, strict=True):
        own = {carried("state", s, DType.F32): name for s, name in enumerate(cell.slots)}
        own |= {carried("gate", g, DType.F32): f"{cell.gates}.{field}" for g, field in enumerate("xyzw")}
        registers = {value: advance.register(name, DType.F32, ZERO) for value, name in own.items()}
        store(advance, cell, earlier + 1, [replace(value, known | registers) for value in values])

    from_threads = f"min(sequences - first_row, ROWS) * {t.blocks * t.units * t.size}"
    holes = _Holes(
        threads=t.threads,
        shared_bytes=t.shared_bytes,
        cluster=t.blocks,
        t=t,
        stored=source.spec.operand_type.value,
        fetch=source.helper("stream_weights"),
        setup=setup,
        first_weight=first_weight,
        expected_bytes=f"{t.blocks - 1} * OWN_BYTES" if t.in_bulk else from_threads,
        cells=cells,
        start=start,
        fetch_first=fetch_first,
        advance=advance,
    )
    return source.finish(t.label, groups, holes)


def _cell(setup: Lanes, op: TensorCoreRecurrence, t: RecurrenceTiling, number: int, at: dict[Expr, Expr]) -> _Cell:
    """A thread's cells have one unit, and so share their biases."""
    rows, units = _batch_axes(op)[1], int(op.axes[-1].extent)
    row, is_shared, own = f"cell{number}", f"is_shared{number}", f"ITEM / UNITS + {number * t.threads // t.units}"
    setup.add(f"const int {row} = min({own}, ROWS - 1);")
    setup.add(f"const bool {is_shared} = {own} < min(sequences - first_row, ROWS);")
    sequence = setup.declare("sequence", f"min(first_row + {row}, sequences - 1)", index.product(extents(rows)))
    is_unit = "true" if t.blocks * t.units == units else f"first_unit + ITEM % UNITS < {units}"
    slots = [f"state{number}_{slot}" for slot in range(int(op.axes[-2].extent))]
    per_slice = SLICE_BYTES // t.size
    return _Cell(
        at=at | binding(rows, index.unflatten(sequence, extents(rows))),
        live=flag(f"({is_shared} && {is_unit})"),
        slots=slots,
        gates=f"gates{number}",
        row=row,
        place=f"((first_unit + ITEM % UNITS) / {per_slice} * ROWS + {row}) * 32 + ITEM % {per_slice} * {t.size}",
        hidden=f"{is_unit} ? {slots[0]} : 0.0f",
        is_shared=is_shared,
    )


def _read_ahead(before: Lanes, values: list[Expr], earlier: Expr) -> tuple[Lanes, dict[Expr, Expr]]:
    """Move the reads out of a step's way: before the loop if they are always the same, and else one step ahead.

    Returns the start of the step, and what stands for each read that it has from the step before.
    """
    source, reads = before.source, dict.fromkeys(read for value in values for read in value.loads)
    for read in reads:
        if earlier not in read.variables:
            before.value(read)
    moving = [read for read in reads if earlier in read.variables and read.dtype is DType.F32]
    names = {read: source.fresh("ahead") for read in moving}

    def fetch(block: Lanes, when: Expr, declared: bool) -> None:
        """As they are stored, since a conversion would wait for them."""
        for read, name in names.items():
            guard, address = (substitute(arg, {earlier: when}) for arg in read.args)
            element = f"{source.pointer(read.value)}[{block.value(address)}]"
            kind = "" if declared else f"{STORED_TYPES[source.spec.parameters[read.value].dtype]} "
            block.add(f"{kind}{name} = {element if guard is TRUE else f'{block.value(guard)} ? {element} : 0'};")

    fetch(before, ZERO, declared=False)
    step, known = before.inner(), {}
    for read, name in names.items():
        step.add(f"const float {name}_now = {step.widened(name, source.spec.parameters[read.value].dtype)};")
        known[read] = step.register(f"{name}_now", DType.F32, ZERO)
    if names:
        fetch(step, step.declare("later", "min(earlier + 1, steps - 1)", earlier.extent), declared=True)
    return step, known
