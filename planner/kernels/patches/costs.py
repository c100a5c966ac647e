"""A fitted estimate of the time that a kernel of patches takes.

As in `contraction/costs.py`, the model is a record of constants in nanoseconds, and a formula over plain features.
`python -m bench.costs` refits it.
"""

from dataclasses import dataclass
from math import ceil, hypot


@dataclass(frozen=True)
class PatchFeatures:
    """One tiling at one shape. Instructions are counted for one warp in one step."""

    blocks: int
    """Patches times parts."""
    units: int
    resident: int
    warps: int
    steps: int
    cluster: int
    stays: bool
    mmas: float
    matrices: float
    """Loads and stores of four matrices."""
    slices: int
    """Matrix instructions that each wait for the one before."""
    operations: float
    """Of the hidden epilogues."""
    taps: int
    """Weights of the window that a thread loads."""
    weight_copies: float
    gathers: float
    """Copies of inputs that come in short runs, as a convolution's or a window's do, for the whole patch."""
    results: float
    """That a thread has at the end of a patch."""
    streamed_bytes: int
    """What all blocks read and write, weights aside."""


@dataclass(frozen=True)
class PatchCosts:
    large_cluster: float
    """A factor, since clusters of more than two blocks leave multiprocessors idle."""
    mma: float
    matrix: float
    operation: float
    tap: float
    weight_copy: float
    gather: float
    exchanged_result: float
    """With the six before it, what a warp takes of its multiprocessor's time."""
    lone_mma: float
    lone_matrix: float
    lone_slice: float
    lone_operation: float
    lone_gather: float
    lone_byte: float
    """With the five before it, what a block takes when it runs alone."""
    step_latency: float
    fetch_latency: float
    exchange: float
    block: float
    first_weight_copy: float
    """Of a block's first weights, which come while the kernel before still runs."""
    cached_weight_copy: float
    """What all blocks' copies take of the shared cache."""
    byte: float
    """What a multiprocessor takes for its share of the streamed bytes."""

    def nanoseconds(self, f: PatchFeatures) -> float:
        """A start, and then a soft maximum of a multiprocessor's throughput, a block's latency, and memory."""
        per_unit = ceil(f.blocks * (self.large_cluster if f.cluster > 2 else 1) / f.units)
        together, rounds = min(per_unit, f.resident), ceil(per_unit / f.resident)
        first_chunks = min(f.steps, 2)
        later_chunks = together - 1 if f.stays else per_unit * f.steps - first_chunks
        # A multiprocessor's quarters have warps of their own, and the busiest sets the pace.
        uneven = 4 * ceil(together * f.warps / 4) / (together * f.warps)

        step = (f.mmas * self.mma + f.operations * self.operation) * uneven + f.matrices * self.matrix
        patch = f.steps * step + f.gathers * self.gather + f.results * self.exchanged_result * (f.cluster > 1)
        chunk = f.weight_copies * self.weight_copy + f.taps * self.tap
        throughput = f.warps * (per_unit * patch + later_chunks * chunk)

        alone = f.mmas * self.lone_mma + f.matrices * self.lone_matrix + f.slices * self.lone_slice
        alone = (
            f.steps * (alone + f.operations * self.lone_operation + self.step_latency) + f.gathers * self.lone_gather
        )
        alone += self.exchange * (f.cluster > 1)
        fetch = self.fetch_latency + f.streamed_bytes / max(f.blocks, 1) * self.lone_byte
        latency = rounds * alone + (1 if f.stays else rounds) * fetch

        copies = f.warps * first_chunks * f.weight_copies
        start = together * (self.block + copies * self.first_weight_copy)
        start += min(f.blocks / f.units, together) * copies * self.cached_weight_copy
        return start + hypot(throughput, latency, f.streamed_bytes / f.units * self.byte)


PATCH_COSTS = PatchCosts(
    large_cluster=1.16,
    mma=0.459,
    matrix=1.83,
    operation=0.147,
    tap=1.45,
    weight_copy=8.11,
    gather=9.66,
    exchanged_result=4.04,
    lone_mma=3.04,
    lone_matrix=1.87,
    lone_slice=3.87,
    lone_operation=0.99,
    lone_gather=12.1,
    lone_byte=0.0125,
    step_latency=368,
    fetch_latency=99,
    exchange=101,
    block=70.7,
    first_weight_copy=0.0458,
    cached_weight_copy=7.74,
    byte=0.0613,
)
"""Fitted to about 1,700 timings on an H200, of more layers than `bench.costs` has."""
