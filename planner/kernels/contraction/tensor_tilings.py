"""The tuning space of the tensor-core contraction, and an estimate of each point's time."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil

from planner.fusion import rules
from planner.ir.expr import walk
from planner.ir.index import value_at
from planner.ir.rewrite import replace
from planner.ir.scalar import before_saturation, cast
from planner.kernels.common.staging import LINE_BYTES
from planner.kernels.contraction.costs import TENSOR_COSTS, TensorFeatures
from planner.kernels.contraction.moments import for_each_element
from planner.kernels.contraction.tensor_operands import unpacks_weights
from planner.kernels.spec import Dims, Spec
from planner.target import REGISTER_FILE, Target


@dataclass(frozen=True)
class TensorTiling:
    rows: int
    columns: int
    teams: tuple[int, int]
    """How the block is divided, down and across, among warps, or with `wgmma` among groups of four warps."""
    stages: int
    wgmma: bool
    overlapped: bool = False
    """Whether a step's products may still run during the next step's barrier, which costs one stage of look-ahead."""
    split: int = 1
    """Blocks that share the depth."""
    normed: bool = False
    """Whether the block also sums the squares of its rows, which takes all of their depth."""

    @property
    def threads(self) -> int:
        return self.teams[0] * self.teams[1] * (128 if self.wgmma else 32)

    @property
    def sums(self) -> int:
        """For each thread."""
        return self.rows * self.columns // self.threads

    @property
    def shared_bytes(self) -> int:
        inbox = self.rows * self.columns * 4 + 16 if self.split > 1 else 0
        return self.stages * (self.rows + self.columns) * LINE_BYTES + inbox + 4 * self.rows * self.normed + 1024

    @property
    def label(self) -> str:
        split = f" split {self.split}" if self.split > 1 else ""
        stages = f"{self.stages}{'+' if self.overlapped else ''}"
        return f"{'wgmma' if self.wgmma else 'mma'} {self.rows}x{self.columns}/{self.threads} stages {stages}{split}"

    def resident(self, target: Target) -> int:
        """Blocks that fit on a multiprocessor, leaving each thread registers for more than its sums."""
        by_registers = REGISTER_FILE // (self.threads * (self.sums + (56 if self.wgmma else 96)))
        return max(min((target.local_bytes + 1024) // (self.shared_bytes + 1024), by_registers, 4), 1)


# Rows, columns, teams, and the numbers of stages to try.
_WGMMA = (
    (128, 256, (2, 1), (4,)),
    (256, 128, (2, 1), (4,)),
    (192, 192, (3, 1), (4,)),
    (192, 96, (3, 1), (3, 6)),
    (128, 192, (2, 1), (5,)),
    (128, 128, (2, 1), (3, 6)),
    (128, 160, (2, 1), (3, 5)),
    (128, 96, (2, 1), (4, 7)),
    (128, 64, (2, 1), (3, 4, 7)),
    (128, 32, (2, 1), (3, 5)),
    (64, 128, (1, 1), (3, 4, 7)),
    (64, 96, (1, 1), (5, 8)),
    (64, 64, (1, 1), (3, 6, 12)),
    (64, 32, (1, 1), (4, 8, 12)),
)
_MMA = (
    (128, 128, (2, 2), (3,)),
    (128, 128, (2, 4), (3, 4)),
    (128, 64, (2, 2), (3, 4)),
    (64, 128, (2, 2), (3,)),
    (64, 64, (2, 2), (3, 6)),
    (128, 32, (4, 1), (3,)),
    (64, 32, (4, 1), (4, 8)),
    (32, 64, (2, 2), (8,)),
    (32, 32, (2, 1), (8,)),
)
_TURING = (
    (128, 64, (4, 2), (2,)),
    (128, 64, (2, 2), (2,)),
    (64, 128, (2, 2), (2,)),
    (64, 64, (2, 2), (2,)),
    (128, 32, (4, 1), (2,)),
    (64, 32, (4, 1), (2,)),
    (32, 64, (2, 2), (2,)),
    (32, 32, (2, 1), (2,)),
)
"""With no `cp.async`, one more step waits in registers."""


def steps_of(spec: Spec, split: int) -> int:
    """The most stages' worth of depth that one block sums."""
    return max(ceil(spec.over[0].extent.high * spec.operand_type.size / LINE_BYTES / split), 1)


def slices_of(spec: Spec) -> int:
    """The matrix instructions, of 32 bytes of depth each, that one stage takes."""
    return min(max(ceil(spec.over[0].extent.high * spec.operand_type.size / 32), 1), LINE_BYTES // 32)


def epilogue_arithmetic(spec: Spec) -> int:
    """Rounding to a byte takes less than one instruction."""
    values = [for_each_element(step.value) for step in spec.statements if step.value is not None]
    for_bytes = {e: cast(steps, e.dtype) for e in walk(values) if (steps := before_saturation(e)) is not None}
    return sum(rules.cost(replace(value, for_bytes)) for value in values)


def tilings(spec: Spec, target: Target) -> Iterator[TensorTiling]:
    wgmma = target.capability == 90
    clusters = wgmma and target.dialect == "cuda" and not target.chains and not spec.over[0].extent.symbols
    normed = spec.row_factor is not None
    found: dict[TensorTiling, None] = {}
    for rows, columns, teams, depths in _WGMMA if wgmma else _MMA if target.tensor_cores else _TURING:
        if columns >= spec.column.extent.high + 32 and columns > 32:
            continue
        for split in (1, 2, 4, 8) if clusters and not normed and rows * columns <= 128 * 128 else (1,):
            steps = steps_of(spec, split)
            for stages in depths if split == 1 or (steps >= 2 and steps * (split - 1) < steps_of(spec, 1)) else ():
                overlapped = wgmma and (stages >= 4 or steps <= stages)
                found[TensorTiling(rows, columns, teams, min(stages, steps), wgmma, overlapped, split, normed)] = None
    return (t for t in found if t.shared_bytes <= target.local_bytes and t.threads <= target.max_group_size)


def features(spec: Spec, target: Target, t: TensorTiling, dims: Dims) -> TensorFeatures:
    batch, rows, columns, depth = (value_at(a.extent, dims) for a in (spec.batch, spec.row, spec.column, *spec.over))
    steps = ceil(depth * spec.operand_type.size / LINE_BYTES / t.split)
    return TensorFeatures(
        rows=t.rows,
        columns=t.columns,
        live_rows=min(t.rows, rows),
        live_columns=min(t.columns, columns),
        threads=t.threads,
        wgmma=t.wgmma,
        overlapped=t.overlapped,
        split=t.split,
        blocks=batch * ceil(rows / t.rows) * ceil(columns / t.columns) * t.split,
        units=target.compute_units,
        resident=t.resident(target),
        steps=steps,
        ahead=max(t.stages - 1 - t.overlapped if steps > t.stages else steps, 1),
        unpacked=t.columns * unpacks_weights(spec),
        size=spec.operand_type.size,
        arithmetic=epilogue_arithmetic(spec),
    )


def cost(spec: Spec, target: Target, t: TensorTiling, dims: Dims) -> float:
    return TENSOR_COSTS.nanoseconds(features(spec, target, t, dims))
