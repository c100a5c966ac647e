"""The tuning space of the recurrence on tensor cores: how a cluster shares a layer, and where the weights stay."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from math import ceil

from planner.ir.dtypes import DType
from planner.layout.packing import VECTOR_BYTES
from planner.layout.recurrent import SLICE_BYTES, TILE_UNITS, depth_slices
from planner.target import REGISTER_FILE, Target

_MOST_CELLS = 4
_AHEAD_REGISTERS = 48
"""For weights that are on their way from memory."""
_MOST_PROCESSING_CLUSTERS = 8
"""The groups of multiprocessors on a Hopper card. A cluster's blocks must lie in one of them."""


@dataclass(frozen=True)
class RecurrenceTiling:
    blocks: int
    """In a cluster."""
    units: int
    """Of one block."""
    rows: int
    """Sequences of one cluster."""
    parts: int
    """Warps that share the depth."""
    gates: int
    size: int
    """Bytes of an operand."""
    slices: int
    """Matrix instructions along one warp's part of the depth."""
    in_bulk: bool = False
    """Whether the copy engine sends a block's state to the others. Threads start sooner, but send more slowly."""
    held: int = 0
    stashed: int = 0
    """The slices whose weights stay in registers, and in shared memory."""

    @property
    def streamed(self) -> int:
        return self.slices - self.held - self.stashed

    @property
    def ahead(self) -> int:
        return min(self.streamed, _AHEAD_REGISTERS * 256 // max(self.threads, 256) // (4 * self.gates) or 1)

    @property
    def threads(self) -> int:
        return 32 * self.units // TILE_UNITS * self.parts

    @property
    def eights(self) -> int:
        """Matrix instructions along the sequences."""
        return ceil(self.rows / 8)

    @property
    def cells(self) -> int:
        """Sequences in which one thread advances its unit."""
        return ceil(self.rows * self.units / self.threads)

    @property
    def state_bytes(self) -> int:
        return self.rows * max(self.slices * self.parts * SLICE_BYTES, self.blocks * self.units * self.size)

    @property
    def slice_bytes(self) -> int:
        """The weights of one slice, for all warps of a block."""
        return self.threads * self.gates * VECTOR_BYTES

    @property
    def shared_bytes(self) -> int:
        totals = self.parts * self.rows * (self.units + 1) * VECTOR_BYTES
        return VECTOR_BYTES + 2 * self.state_bytes + totals + self.stashed * self.slice_bytes

    @property
    def label(self) -> str:
        places = f"{self.held} held" + f", {self.stashed} stashed" * bool(self.stashed)
        places += f", {self.streamed} streamed" * bool(self.streamed)
        return f"{self.blocks} blocks, {self.rows} rows, {self.parts} parts, {places}{', in bulk' * self.in_bulk}"

    def clocks(self, target: Target, directions: int, sequences: int, steps: int) -> float:
        warps, rows = self.threads // 32, min(self.rows, sequences)
        sent = self.units * self.size * self.blocks
        exchange = 900 + self.rows * sent / 24 if self.in_bulk else 500 + rows * sent / 7 if self.blocks > 1 else 50
        products = self.slices * max(self.gates * self.eights * max(warps, 4) / 1.2, 20)
        from_shared = (self.stashed * self.slice_bytes + warps * self.slices * self.eights * 256) / 128
        from_memory = self.streamed * self.slice_bytes / 30
        cells = 300 + 15 * self.parts + ceil(self.rows * self.units / 128) * (150 + 5 * self.parts)
        step = exchange + max(products, from_shared, from_memory) + 0.3 * (from_shared + from_memory) + cells
        waves = ceil(directions * ceil(sequences / self.rows) / _resident_clusters(target, self.blocks))
        return waves * (self.slices * self.slice_bytes / 40 + steps * step)


def tilings(target: Target, units: int, gates: int, operand: DType, sequences: int) -> Iterator[RecurrenceTiling]:
    """All that fit, for at most so many sequences."""
    tiles, slices, most = ceil(units / TILE_UNITS), depth_slices(units, operand), _largest_cluster(target)
    shares = sorted({ceil(tiles / blocks) for blocks in (1, 2, 4, 8, 16) if blocks <= most})
    for share, rows, parts in product(shares, (1, 2, 4, 8, 12, 16, 32), (1, 2, 4, 8)):
        t = RecurrenceTiling(ceil(tiles / share), share * TILE_UNITS, rows, parts, gates, operand.size, slices // parts)
        fits = t.threads <= 512 and t.cells <= _MOST_CELLS and t.shared_bytes <= target.local_bytes
        if fits and slices % parts == 0 and rows < 2 * max(sequences, 1) and (t.threads >= 128 or parts == 4):
            yield (placed := _with_weights_placed(t, target))
            if t.blocks > 1:
                yield replace(placed, in_bulk=True)


def _with_weights_placed(t: RecurrenceTiling, target: Target) -> RecurrenceTiling:
    """As many as can be in registers, and then in shared memory."""
    limit = min(REGISTER_FILE // (ceil(t.threads / 128) * 128) // 8 * 8, 255)
    free = limit - 44 - 12 * t.cells - 4 * t.gates * t.eights
    room = (target.local_bytes - t.shared_bytes) // t.slice_bytes

    def placed(slices_in_flight: int) -> RecurrenceTiling:
        held = min(max(free // (4 * t.gates) - slices_in_flight, 1), t.slices)
        return replace(t, held=held, stashed=min(room, t.slices - held))

    for in_flight in (0, 1):
        if (kept := placed(in_flight)).held + kept.stashed * in_flight == t.slices:
            return kept
    return placed(max(kept.ahead, 1))


def _largest_cluster(target: Target) -> int:
    """Every card takes 8 blocks. With this many multiprocessors, some group of them has 16."""
    return 16 if target.compute_units > 15 * _MOST_PROCESSING_CLUSTERS else 8


def _resident_clusters(target: Target, blocks: int) -> int:
    """Some groups of multiprocessors have fewer than 16, which costs large clusters one of them."""
    groups = min(target.compute_units // 16, _MOST_PROCESSING_CLUSTERS)
    return max(target.compute_units // blocks if blocks <= 2 else groups * (16 // blocks) - 1, 1)
