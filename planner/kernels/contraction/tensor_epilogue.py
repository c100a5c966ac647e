"""The epilogue of a product on tensor cores, which runs from the registers that hold its sums."""

from collections.abc import Iterator
from math import gcd
from typing import NamedTuple

from planner.ir.expr import TRUE, ZERO, Expr
from planner.ir.polynomial import content
from planner.kernels.common.operands import finish_elements, normalised
from planner.kernels.common.partition import run_of
from planner.kernels.contraction.moments import RowMoments, store_strips
from planner.kernels.spec import Spec
from planner.kernels.writer.elements import Elements
from planner.kernels.writer.lanes import Lanes, lane_of
from planner.layout.packing import VECTOR_BYTES

LOOP_REGISTERS = 48
"""What a main loop needs beside its sums."""
_LATE_BATCH = 8
"""Vectors whose inputs are fetched together, when registers were too few to fetch them before the main loop."""

Place = tuple[Elements, str]
"""One vector of results, and the C expression for its sum in lane `l`."""


def result_lanes(spec: Spec, wide: int) -> int:
    """The neighbouring columns that a thread ends with, where four threads share `wide`. They fill a vector."""
    if spec.operand_type.size > 1:
        return VECTOR_BYTES // spec.operand_type.size
    narrowest = min(spec.parameters[store.parameter].dtype.size for s in spec.statements for store in s.stores)
    return max(gcd(VECTOR_BYTES // narrowest, wide // 4, content(spec.column.extent)), 4)


class OutputTile:
    """Positions in the block of results that starts at `first_row` and `first_column`.

    `rows` and `columns` are the steps in which blocks cover the results. An extent that they divide needs no guard.
    """

    def __init__(self, spec: Spec, batch: Expr, rows: int, columns: int, lanes: int) -> None:
        self.spec, self.batch, self.lanes, self.lane = spec, batch, lanes, lane_of(lanes)
        self._whole_rows = content(spec.row.extent) % rows == 0
        self._whole_columns = content(spec.column.extent) % columns == 0

    def row(self, block: Lanes, offset: str) -> tuple[Expr, Expr]:
        return run_of(block, "row", f"first_row + {offset}", self.spec.row.extent, ZERO, self._whole_rows)

    def column(self, block: Lanes, offset: str, lane: Expr) -> tuple[Expr, Expr]:
        return run_of(block, "column", f"first_column + {offset}", self.spec.column.extent, lane, self._whole_columns)

    def elements(self, row: tuple[Expr, Expr], column: tuple[Expr, Expr], live: Expr = TRUE) -> Elements:
        at = {self.spec.batch: self.batch, self.spec.row: row[0], self.spec.column: column[0]}
        return Elements(at, self.lane, live & column[1], row_live=live & row[1])

    def fragments(self, block: Lanes, down: int, wide: int, row_pitch: int) -> Iterator[Place]:
        """Each vector of `sums[down][wide / 2]`, which a warp holds from `warp_row` and `warp_column` on."""
        rows = {
            (i, lower): self.row(block, f"warp_row + lane / 4 + {i * row_pitch + 8 * lower}")
            for i in range(down)
            for lower in range(2)
        }
        for first in range(0, wide, 4 * self.lanes):
            column = self.column(block, f"warp_column + lane % 4 * {self.lanes} + {first}", self.lane)
            for (i, lower), row in rows.items():
                yield self.elements(row, column), f"sums[{i}][{first // 2 + 2 * lower} + l / 2 * 4 + l % 2]"


class Epilogue(NamedTuple):
    early_weights: Lanes
    """Fetched before the previous kernel has ended."""
    early_inputs: Lanes
    """Fetched before the main loop."""
    beside_products: Lanes
    """Needs no sums, so it runs while the last products do."""
    rest: Lanes
    registers: int
    """What the early fetches hold."""


def write_epilogue(early_weights: Lanes, places: list[Place], spare_registers: int) -> Epilogue:
    spec = early_weights.source.spec
    moments = RowMoments(early_weights, (elements for elements, _ in places), team=4)
    merges_early = moments.loaded_words > spare_registers
    for_moments = moments.merged_words if merges_early else moments.loaded_words
    spare_registers -= for_moments
    inputs, weights = (_words(spec, places, constant) for constant in (False, True))
    for elements, _ in places if inputs + weights <= spare_registers else ():
        elements.fetch(early_weights, spec.statements, "weights")
    moments.load(early_inputs := early_weights.inner())
    for elements, _ in places if inputs <= spare_registers else ():
        elements.fetch(early_inputs, spec.statements, "inputs")
    if merges_early:
        moments.merge(early_inputs)
    beside_products = early_inputs.inner()
    if not merges_early:
        moments.merge(beside_products)
    rest = beside_products.inner()
    # Results wait in registers for their check. One can take its sum's place, but several would spill.
    checked_together = 1 if spec.overflow and len(spec.overflow.results) > 1 else _LATE_BATCH
    for first in range(0, len(places), _LATE_BATCH):
        batch = places[first : first + _LATE_BATCH]
        for elements, _ in batch:
            elements.fetch(rest, spec.statements, "inputs")
        for start in range(0, len(batch), checked_together):
            with rest.range_checks():
                together = batch[start : start + checked_together]
                for elements, sums in together:
                    finish_elements(rest, elements, _normalised(rest, elements, sums))
                store_strips(rest, [elements for elements, _ in together])
    held = max((words for words in (inputs, inputs + weights) if words <= spare_registers), default=0)
    return Epilogue(early_weights, early_inputs, beside_products, rest, held + for_moments)


def _normalised(block: Lanes, elements: Elements, sums: str) -> str:
    spec = block.source.spec
    row = "first_row" if spec.row_factor is None else block.value(elements.at.get(spec.row, ZERO))
    return normalised(block, sums, f"row_squares[{row} - first_row]")


def _words(spec: Spec, places: list[Place], constant: bool) -> int:
    """Registers that the epilogue's weights, or its other inputs, would take."""
    steps, lane = [step for step in spec.statements if step.value is not None], places[0][0].lane
    reads = {read for elements, _ in places for step in steps for read in elements.placed(step).loads}
    parameters = {read: spec.parameters[read.value] for read in reads if read.op == "read"}
    return sum(
        int(lane.extent) * parameter.dtype.size // 4 if lane in read.variables else 1
        for read, parameter in parameters.items()
        if parameter.constant == constant
    )
