"""A long reduction across memory on a GPU, such as the mean of each channel of a channels-last image.

Neighbouring threads read neighbouring columns, and several such rows of threads share the terms.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import ceil

from planner.ir import index
from planner.ir.expr import ONE, TRUE, variable
from planner.ir.index import value_at
from planner.ir.polynomial import content
from planner.ir.primitives import identity_of
from planner.ir.rewrite import binding
from planner.ir.tensor import extents
from planner.kernels.common.candidate import Candidate
from planner.kernels.common.partition import place_group, widest_lanes
from planner.kernels.spec import Dims, Spec
from planner.kernels.writer.block import c_type, flag
from planner.kernels.writer.dialect import C_TYPES
from planner.kernels.writer.elements import Elements, accumulate
from planner.kernels.writer.holes import BodyHoles
from planner.kernels.writer.lanes import Lanes, lane_of
from planner.kernels.writer.source import Source, WrittenVariant
from planner.target import Target

_FEWEST_TERMS = 65
"""One thread can have the loads of fewer under way at once."""
_FEWEST_LANES = 4


def suits(spec: Spec) -> bool:
    """Whether each term is one plain read of a float, in which the columns lie side by side."""
    first = spec.statements[0]
    if not first.reduction or first.value is None or index.product(extents(spec.over)).high < _FEWEST_TERMS:
        return False
    reads = first.value.loads
    if len(reads) != 1 or reads[0].args[0] is not TRUE or not first.dtype.is_float:
        return False
    return content(spec.column.extent) % _FEWEST_LANES == 0 and index.stride_along(reads[0].args[1], spec.column) is ONE


def candidates(spec: Spec, target: Target) -> Iterator[Candidate]:
    assert spec.statements[0].value is not None
    size = spec.parameters[spec.statements[0].value.loads[0].value].dtype.size
    lanes = widest_lanes(spec.column.extent, 8 if size < 4 else 4)
    sizes = sorted({min(threads, target.max_group_size) for threads in (128, 256, 512)})
    for threads, across in product(sizes, (1, 2, 4, 8, 16, 32)):
        fits = threads * lanes * spec.statements[0].dtype.size <= target.local_bytes
        if fits and 2 * across <= threads and across * lanes < 2 * spec.column.extent.high:
            team = 1 << (threads // across).bit_length() - 1
            cost = partial(_cost, spec, target, size, lanes, across, team)
            yield Candidate(partial(write, lanes=lanes, across=across, team=team), cost)


def _cost(spec: Spec, target: Target, size: int, lanes: int, across: int, team: int, dims: Dims) -> float:
    """In clocks: a thread's waits for memory, and then the lines and sectors that pass through a multiprocessor."""
    groups = value_at(spec.row.extent, dims) * ceil(value_at(spec.column.extent, dims) / (lanes * across))
    terms, per_unit = value_at(index.product(extents(spec.over)), dims), ceil(groups / target.compute_units)
    latency = ceil(per_unit * team * across / 1024) * (600 * ceil(terms / team / 8) + 80 * team.bit_length())
    return latency + per_unit * terms * (1 + max(lanes * across * size, 32) / 50)


@dataclass(frozen=True, kw_only=True)
class _Holes(BodyHoles):
    name = "loop_columns"

    lanes: int
    across: int
    team: int
    setup: Lanes
    terms: str
    index: str
    """The C type of a term's number."""
    type: str
    tile: str
    """With `type`, what holds a thread's results."""
    gather: Lanes
    """Adds term number `term`."""
    combine: Lanes
    """Adds the tile `other`."""
    epilogue: Lanes


def write(source: Source, lanes: int, across: int, team: int) -> WrittenVariant:
    spec, setup, lane = source.spec, Lanes(source), lane_of(lanes)
    first, runs, terms = spec.statements[0], spec.column.extent // lanes, index.product(extents(spec.over))
    assert first.reduction
    groups, (row, band) = place_group(setup, ("row", "band"), (spec.row.extent, index.ceil_div(runs, across)))
    setup.add(f"const int member = ITEM / {across}, own_run = {setup.value(band)} * {across} + ITEM % {across};")
    last = setup.value(runs - 1)
    run = setup.declare("run", f"own_run < {last} ? own_run : {last}", runs)
    at = {spec.row: row, spec.column: run * lanes + lane}
    elements = Elements(at, lane, flag(f"(member == 0 && own_run <= {last})"))
    tile, count = elements.tile_for(setup, first), setup.value(terms)
    setup.assign(tile, identity_of(first.reduction, first.dtype), lane)

    gather, combine, epilogue = setup.inner(), setup.inner(), setup.inner()
    term = binding(spec.over, index.unflatten(variable("term", terms), extents(spec.over)))
    accumulate(gather, tile, first, Elements(at, lane).value(first, term), lane)
    accumulate(combine, tile, first, combine.register("other", first.dtype, lane), lane)
    elements.run(epilogue, spec.statements)
    holes = _Holes(
        threads=across * team,
        shared_bytes=across * team * lanes * first.dtype.size,
        lanes=lanes,
        across=across,
        team=team,
        setup=setup,
        terms=count,
        index=c_type(terms + team),
        type=C_TYPES[first.dtype],
        tile=tile,
        gather=gather,
        combine=combine,
        epilogue=epilogue,
    )
    return source.finish(f"{team} down, {across}x{lanes} across", groups, holes)
