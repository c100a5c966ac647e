"""The tuning space of the tensor-core contraction, and an estimate of each point's time."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import cbrt, ceil, sqrt

from planner.fusion import rules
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
    (192, 192, (3, 1), (4,)),
    (192, 96, (3, 1), (3, 6)),
    (128, 192, (2, 1), (5,)),
    (128, 128, (2, 1), (3, 6)),
    (128, 160, (2, 1), (3, 5)),
    (128, 96, (2, 1), (4, 7)),
    (128, 64, (2, 1), (3, 4, 6)),
    (128, 32, (2, 1), (3, 5)),
    (64, 128, (1, 1), (3, 4, 6)),
    (64, 96, (1, 1), (5,)),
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


def steps_of(spec: Spec, split: int) -> int:
    """The most stages' worth of depth that one block sums."""
    return max(ceil(spec.over[0].extent.high * spec.operand_type.size / LINE_BYTES / split), 1)


def slices_of(spec: Spec) -> int:
    """The matrix instructions, of 32 bytes of depth each, that one stage takes."""
    return min(max(ceil(spec.over[0].extent.high * spec.operand_type.size / 32), 1), LINE_BYTES // 32)


def epilogue_arithmetic(spec: Spec) -> int:
    return sum(rules.cost(step.value) for step in spec.steps if step.value is not None)


def tilings(spec: Spec, target: Target) -> Iterator[Tiling]:
    wgmma = target.capability == 90
    clusters = wgmma and target.dialect == "cuda" and not target.chains and not spec.over[0].extent.symbols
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
    """In nanoseconds: a soft maximum of three limits, with constants fitted to 2,000 timings on an H100."""
    batch, rows, columns, depth = (value_at(a.extent, dims) for a in (spec.batch, spec.row, spec.column, *spec.over))
    size, area = spec.operand_type.size, t.rows * t.columns
    blocks = batch * ceil(rows / t.rows) * ceil(columns / t.columns) * t.split
    steps = ceil(depth * size / LINE_BYTES / t.split)
    per_unit = ceil(blocks * (1.17 if t.split > 2 else 1) / target.compute_units)  # Large clusters leave units idle.
    multiply = area * (0.0167 if t.wgmma else 0.026)
    transfer = (t.rows + t.columns) * 1.22
    epilogue = t.rows * min(t.columns, columns) / t.split * (0.0107 * size + 0.0027 * epilogue_arithmetic(spec))
    epilogue += 0.139 * area * (t.split > 1)
    ahead = max(t.stages - 1 - t.overlapped if steps > t.stages else steps, 1)
    step = max(multiply + 61 + 94 * (not t.overlapped), transfer, 404 / ahead)
    exchange = 194 + 186 * t.split if t.split > 1 else 0

    throughput = per_unit * (163 + steps * max(multiply, transfer) + epilogue)
    latency = ceil(per_unit / t.resident(target)) * (142 + steps * step + epilogue * sqrt(256 / t.threads) + exchange)
    cache = blocks * steps * (min(t.rows, rows) + min(t.columns, columns)) * 1.18 / target.compute_units
    return cbrt(throughput**3 + latency**3 + cache**3)
