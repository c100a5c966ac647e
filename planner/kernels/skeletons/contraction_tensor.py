"""The contraction body for NVIDIA's tensor cores: `mma.sync` from Ampere on, and `wgmma` on Hopper."""

from collections.abc import Iterator
from functools import partial
from math import ceil

from planner.ir import index
from planner.ir.expr import TRUE, ZERO, Expr, variable
from planner.ir.polynomial import content
from planner.ir.scalar import less
from planner.kernels.skeletons.schedule import Schedule, finish_elements, operand_at, place_block, run_of
from planner.kernels.skeletons.staging import piece_lane, plain_start, stage
from planner.kernels.skeletons.tensor_tilings import LINE_BYTES, Tiling, cost, steps_of, tilings
from planner.kernels.spec import Spec
from planner.kernels.writer.block import flag
from planner.kernels.writer.lanes import Lanes
from planner.kernels.writer.source import Candidate, Source
from planner.kernels.writer.steps import Elements
from planner.target import Target

_PIECES = 8
"""In one line of a stage."""
_LOOP_REGISTERS = 48
"""What the main loop needs beside its sums."""
_LATE_BATCH = 8
"""Vectors whose inputs are fetched together, when registers were too few to fetch them before the main loop."""


def schedules(spec: Spec, target: Target) -> Iterator[Schedule]:
    for tiling in tilings(spec, target):
        yield Schedule(partial(write, tiling=tiling), partial(cost, spec, target, tiling))


def write(source: Source, tiling: Tiling) -> Candidate:
    spec, t = source.spec, tiling
    block = _Block(source, t)
    down, wide = t.rows // t.teams[0] // (64 if t.wgmma else 16), t.columns // t.teams[1]
    team = "warp / 4" if t.wgmma else "warp"
    refills = steps_of(spec, t.split) > t.stages
    stored = spec.operand_type.value
    load_left, load_right, right_is_weights = block.loads()
    early_weights, early_inputs, epilogue = block.epilogue(down, wide)
    return source.finish(
        "contraction_tensor",
        t.label,
        block.groups,
        threads=t.threads,
        shared_bytes=t.shared_bytes,
        resident=t.resident(source.target),
        cluster=t.split,
        hopper=t.wgmma,
        registers=block.registers,
        rows=t.rows,
        columns=t.columns,
        stages=t.stages,
        ahead=t.stages - 1 - t.overlapped if refills else t.stages,
        refills=refills,
        in_flight=int(t.overlapped),
        down=down,
        wide=wide,
        row_pitch=64 if t.wgmma else 16,
        warp_row=f"{team} / {t.teams[1]} * {t.rows // t.teams[0]}" + " + warp % 4 * 16" * t.wgmma,
        warp_column=f"{team} % {t.teams[1]} * WIDE",
        lanes=block.lanes,
        turns=block.turns,
        slices=min(max(ceil(spec.over[0].extent.high * spec.operand_type.size / 32), 1), LINE_BYTES // 32),
        multiply=source.helper("wgmma", stored, wide) if t.wgmma else source.helper("mma", stored),
        load_matrices=None if t.wgmma else source.helper("load_matrices", "plain"),
        send=source.helper("send") if t.split > 1 else None,
        steps=block.steps_text,
        setup=block.setup,
        load_left=load_left,
        load_right=load_right,
        right_is_weights=right_is_weights,
        early_weights=early_weights,
        early_inputs=early_inputs,
        epilogue=epilogue,
    )


class _Block:
    """Writes the parts of the template that depend on the operands and the epilogue."""

    def __init__(self, source: Source, t: Tiling) -> None:
        self.spec, self.t = source.spec, t
        spec, self.setup = source.spec, Lanes(source)
        self.lane = piece_lane(spec)
        self.lanes = int(self.lane.extent)
        self.turns = ceil(t.rows // t.split * t.columns // self.lanes / t.threads)
        self.steps = index.ceil_div(spec.over[0].extent, _PIECES * self.lanes * t.split)
        self.groups, self.batch, self.part = place_block(self.setup, t.rows, t.columns, t.split)
        self.steps_text = self.setup.value(self.steps)
        self.registers = t.sums + _LOOP_REGISTERS

    def _row(self, block: Lanes, offset: str) -> tuple[Expr, Expr]:
        extent = self.spec.row.extent
        return run_of(block, "row", f"first_row + {offset}", extent, ZERO, content(extent) % self.t.rows == 0)

    def _column(self, block: Lanes, offset: str, lane: Expr) -> tuple[Expr, Expr]:
        extent = self.spec.column.extent
        return run_of(block, "column", f"first_column + {offset}", extent, lane, content(extent) % self.t.columns == 0)

    def loads(self) -> tuple[Lanes, Lanes, bool]:
        """One stage of each operand, and whether the right one can be read before the previous kernel has ended."""
        spec, t, setup = self.spec, self.t, self.setup
        (depth,), lines = spec.over, t.threads // _PIECES
        step = variable("next", self.steps)
        k = ((self.part * self.steps + step) * _PIECES + variable("piece", _PIECES)) * self.lanes + self.lane
        inside = less(k, depth.extent)
        lefts, rights = {}, {}
        for first in range(0, t.rows, lines):
            row, live = self._row(setup, f"line + {first}")
            lefts[first] = operand_at(
                spec.operands[0], (spec.batch, spec.row, depth), (self.batch, row, k), live & inside
            )
        # Packed weights have zeros up to a whole piece.
        padded = less(k - self.lane, depth.extent) if spec.packed else inside
        for first in range(0, t.columns, lines):
            at, group = f"(line + {first})", 4 * self.lanes
            permuted = f"{at} / {group} * {group} + {at} % 8 / 2 * {self.lanes} + {at} % {group} / 8 * 2 + line % 2"
            column, live = self._column(setup, permuted, ZERO)
            rights[t.rows + first] = operand_at(
                spec.operands[1], (spec.batch, depth, spec.column), (self.batch, k, column), live & padded
            )
        for value in (*lefts.values(), *rights.values()):
            if (start := plain_start(setup, value)) is not None and not start.loads:
                setup.hoist(start, [step])
                setup.hoist(value.args[0], [step])
        blocks = setup.inner(), setup.inner()
        overlapping = len(spec.runs) > 1 and spec.runs[-1].high < 16
        for block, values, reused in zip(blocks, (lefts, rights), (overlapping, False), strict=True):
            for line, value in values.items():
                stage(block, f"to + {line} * 128", value, reused)
        return *blocks, all(spec.slots[read.value].constant for read in spec.operands[1].loads)

    def epilogue(self, down: int, wide: int) -> tuple[Lanes, Lanes, Lanes]:
        """What is fetched before the previous kernel has ended, what is fetched before the main loop, and the rest."""
        spec, t = self.spec, self.t
        early_weights = self.setup.inner()
        places = list(self._bands(early_weights) if t.split > 1 else self._fragments(early_weights, down, wide))
        self.registers += 0 if t.wgmma else 4 * down + wide // 4
        spare = min(65536 // (t.threads * t.resident(self.setup.source.target)), 248) - self.registers
        inputs, weights = (self._words(places, constant) for constant in (False, True))
        self.registers += max(words for words in (0, inputs, inputs + weights) if words <= max(spare, 0))
        for elements, _ in places if inputs + weights <= spare else ():
            elements.fetch(early_weights, spec.steps, "weights")
        early_inputs = early_weights.inner()
        for elements, _ in places if inputs <= spare else ():
            elements.fetch(early_inputs, spec.steps, "inputs")
        rest = early_inputs.inner()
        for first in range(0, len(places), _LATE_BATCH):
            for elements, _ in places[first : first + _LATE_BATCH]:
                elements.fetch(rest, spec.steps, "inputs")
            for elements, sums in places[first : first + _LATE_BATCH]:
                finish_elements(rest, elements, sums)
        return early_weights, early_inputs, rest

    def _words(self, places: list[tuple[Elements, str]], constant: bool) -> int:
        """Registers that the epilogue's weights, or its other inputs, would take."""
        slots, steps = self.spec.slots, [step for step in self.spec.steps if step.value is not None]
        reads = {
            read
            for elements, _ in places
            for step in steps
            for read in elements.placed(step).loads
            if read.op == "read"
        }
        return sum(
            self.lanes * slots[read.value].dtype.size // 4 for read in reads if slots[read.value].constant == constant
        )

    def _elements(self, row: tuple[Expr, Expr], column: tuple[Expr, Expr], live: Expr = TRUE) -> Elements:
        at = {self.spec.batch: self.batch, self.spec.row: row[0], self.spec.column: column[0]}
        return Elements(at, self.lane, live & column[1], row_live=row[1])

    def _fragments(self, block: Lanes, down: int, wide: int) -> Iterator[tuple[Elements, str]]:
        """Each vector of sums that a thread holds."""
        pitch, group = 64 if self.t.wgmma else 16, 4 * self.lanes
        rows = {
            (i, lower): self._row(block, f"warp_row + lane / 4 + {i * pitch + 8 * lower}")
            for i in range(down)
            for lower in range(2)
        }
        for first in range(0, wide, group):
            column = self._column(block, f"warp_column + lane % 4 * {self.lanes} + {first}", self.lane)
            for (i, lower), row in rows.items():
                yield self._elements(row, column), f"sums[{i}][{first // 2 + 2 * lower} + l / 2 * 4 + l % 2]"

    def _bands(self, block: Lanes) -> Iterator[tuple[Elements, str]]:
        """Each vector that a thread finishes, of the band of rows that its block of a cluster is given."""
        t = self.t
        band, per_row = t.rows // t.split, t.columns // self.lanes
        for turn in range(self.turns):
            item = f"(ITEM + {turn * t.threads})"
            live = TRUE if (turn + 1) * t.threads <= band * per_row else flag(f"({item} < {band * per_row})")
            row = self._row(block, f"GROUP % {t.split} * {band} + {item} / {per_row}")
            yield (
                self._elements(row, self._column(block, f"{item} % {per_row} * {self.lanes}", self.lane), live),
                f"totals[{turn}][l]",
            )
