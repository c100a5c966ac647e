"""The tuning space of the tensor-core contraction, and an estimate of each point's time."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil

from planner.ir.index import value_at
from planner.kernels.skeletons.schedule import Dims
from planner.kernels.spec import Spec
from planner.target import Target

LINE_BYTES = 128
"""Depth in one stage."""


@dataclass(frozen=True)
class Tiling:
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

    @property
    def threads(self) -> int:
        return self.teams[0] * self.teams[1] * (128 if self.wgmma else 32)

    @property
    def sums(self) -> int:
        """For each thread."""
        return self.rows * self.columns // self.threads

    @property
    def shared_bytes(self) -> int:
        inbox = self.rows * (self.columns + 4) * 4 if self.split > 1 else 0
        return self.stages * (self.rows + self.columns) * LINE_BYTES + inbox + 1024

    @property
    def label(self) -> str:
        split = f" split {self.split}" if self.split > 1 else ""
        stages = f"{self.stages}{'+' if self.overlapped else ''}"
        return f"{'wgmma' if self.wgmma else 'mma'} {self.rows}x{self.columns}/{self.threads} stages {stages}{split}"

    def resident(self, target: Target) -> int:
        """Blocks that fit on a multiprocessor, leaving each thread registers for more than its sums."""
        by_registers = 65536 // (self.threads * (self.sums + (56 if self.wgmma else 96)))
        return max(min((target.local_bytes + 1024) // (self.shared_bytes + 1024), by_registers, 4), 1)


# Rows, columns, teams, and the numbers of stages to try.
_WGMMA = (
    (128, 256, (2, 1), (4,)),
    (256, 128, (2, 1), (4,)),
    (128, 192, (2, 1), (5,)),
    (128, 128, (2, 1), (3, 6)),
    (128, 96, (2, 1), (4,)),
    (128, 64, (2, 1), (3, 4, 6)),
    (128, 32, (2, 1), (3, 5)),
    (64, 128, (1, 1), (3, 4, 6)),
    (64, 96, (1, 1), (5,)),
    (64, 64, (1, 1), (3, 6)),
    (64, 32, (1, 1), (4, 8)),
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


def steps_of(spec: Spec, split: int) -> int:
    """The most stages' worth of depth that one block sums."""
    return max(ceil(spec.over[0].extent.high * spec.operand_type.size / LINE_BYTES / split), 1)


def tilings(spec: Spec, target: Target) -> Iterator[Tiling]:
    wgmma = target.capability == 90
    clusters = wgmma and target.dialect == "cuda" and not spec.over[0].extent.symbols
    found: dict[Tiling, None] = {}
    for rows, columns, teams, depths in _WGMMA if wgmma else _MMA:
        if columns >= spec.column.extent.high + 32 and columns > 32:
            continue
        for split in (1, 2, 4, 8) if clusters and rows * columns <= 128 * 128 else (1,):
            steps = steps_of(spec, split)
            for stages in depths if split == 1 or (steps >= 2 and steps * (split - 1) < steps_of(spec, 1)) else ():
                overlapped = wgmma and (stages >= 4 or steps <= stages)
                found[Tiling(rows, columns, teams, min(stages, steps), wgmma, overlapped, split)] = None
    return (t for t in found if t.shared_bytes <= target.local_bytes and t.threads <= target.max_group_size)


def cost(spec: Spec, target: Target, t: Tiling, dims: Dims) -> float:
    """In cycles."""
    batch, rows, columns, depth = (
        value_at(axis.extent, dims) for axis in (spec.batch, spec.row, spec.column, *spec.over)
    )
    blocks = batch * ceil(rows / t.rows) * ceil(columns / t.columns) * t.split
    steps = ceil(depth * spec.operand_type.size / LINE_BYTES / t.split)
    per_unit = ceil(blocks / target.compute_units)
    together = min(t.resident(target), max(per_unit, 1))
    multiply = t.rows * t.columns / (32 if t.wgmma else 18)
    transfer = (min(t.rows, rows) + t.columns) * LINE_BYTES / 40
    epilogue = t.rows * t.columns / t.split * (4 + 2 * len(spec.steps)) / 128
    busy = steps * max(multiply, transfer) + epilogue
    ahead = max(t.stages - 1 - t.overlapped, 1) if steps > t.stages else steps or 1
    alone = (
        1500
        + steps * max(multiply + 100 * (not t.overlapped), transfer, 200, 900 / ahead)
        + epilogue * 256 / t.threads
        + 900 * (t.split > 1)
    )
    return max(per_unit * busy + 1500, ceil(per_unit / together) * alone) + 0.1 * alone
