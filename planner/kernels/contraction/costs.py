"""Fitted estimates of the time that a tensor-core product takes. They order a kernel's candidates for the tuner.

Each model is a record of constants, and a formula over a record of features, which are plain numbers that describe one
tiling at one shape. Constants are in nanoseconds for each of what their names say, so the two models compare.
`python -m bench.costs` refits them.
"""

from dataclasses import dataclass
from math import cbrt, ceil, sqrt


@dataclass(frozen=True)
class TensorFeatures:
    """See `tensor_tilings.features`."""

    rows: int
    columns: int
    live_rows: int
    live_columns: int
    """With `live_rows`, the part of a block that lies within the results."""
    threads: int
    wgmma: bool
    overlapped: bool
    split: int
    blocks: int
    units: int
    resident: int
    steps: int
    ahead: int
    """Steps that are being fetched while one is multiplied."""
    unpacked: int
    """Lines of a stage that are computed from quantised weights."""
    size: int
    """Bytes of an operand's element."""
    arithmetic: int
    """Operations of the epilogue for each result."""


@dataclass(frozen=True)
class TensorCosts:
    large_cluster: float
    """A factor, since clusters of more than two blocks leave multiprocessors idle."""
    wgmma_sum: float
    mma_sum: float
    fetched_line: float
    unpacked_line: float
    result_byte: float
    result_operation: float
    exchanged_sum: float
    step: float
    unoverlapped_step: float
    fetch_latency: float
    exchange: float
    exchange_partner: float
    block_throughput: float
    block_latency: float
    cached_line: float

    def nanoseconds(self, f: TensorFeatures) -> float:
        """A soft maximum of three limits: a multiprocessor's throughput, a block's latency, and the shared cache."""
        area = f.rows * f.columns
        per_unit = ceil(f.blocks * (self.large_cluster if f.split > 2 else 1) / f.units)
        multiply = area * (self.wgmma_sum if f.wgmma else self.mma_sum)
        transfer = (f.rows + f.columns) * self.fetched_line + f.unpacked * self.unpacked_line
        per_result = self.result_byte * f.size + self.result_operation * f.arithmetic
        epilogue = f.rows * f.live_columns / f.split * per_result + self.exchanged_sum * area * (f.split > 1)
        alone = multiply + self.step + self.unoverlapped_step * (not f.overlapped)
        step = max(alone, transfer, self.fetch_latency / f.ahead)
        exchange = self.exchange + self.exchange_partner * f.split if f.split > 1 else 0

        throughput = per_unit * (self.block_throughput + f.steps * max(multiply, transfer) + epilogue)
        block = self.block_latency + f.steps * step + epilogue * sqrt(256 / f.threads) + exchange
        latency = ceil(per_unit / f.resident) * block
        cache = f.blocks * f.steps * (f.live_rows + f.live_columns) * self.cached_line / f.units
        return cbrt(throughput**3 + latency**3 + cache**3)


TENSOR_COSTS = TensorCosts(
    large_cluster=1.17,
    wgmma_sum=0.0167,
    mma_sum=0.026,
    fetched_line=1.22,
    unpacked_line=2,
    result_byte=0.0107,
    result_operation=0.0027,
    exchanged_sum=0.139,
    step=61,
    unoverlapped_step=94,
    fetch_latency=404,
    exchange=194,
    exchange_partner=186,
    block_throughput=163,
    block_latency=142,
    cached_line=1.18,
)
"""Fitted to 2,000 timings on an H100."""


@dataclass(frozen=True)
class PipelinedFeatures:
    """See `pipelined.features`."""

    rows: int
    columns: int
    turns: int
    """Consumers that take a tile each, or 1 if they divide one."""
    tiles: int
    """For each multiprocessor."""
    steps: int
    fetched: int
    """Lines of a stage."""
    copied: int
    """Those that come by `cp.async`, not through a tensor map."""
    results: int
    """Of one tile."""
    size: int
    inputs: int
    """Tensors other than weights that the epilogue reads."""
    arithmetic: int


@dataclass(frozen=True)
class PipelinedCosts:
    launch: float
    fetch_step: float
    fetched_line: float
    copied_line: float
    multiply_step: float
    sum: float
    copied_line_stall: float
    """What a line that comes by `cp.async` takes from the consumers."""
    epilogue: float
    result_byte: float
    shared_operation: float
    alternating_operation: float

    def nanoseconds(self, f: PipelinedFeatures) -> float:
        fetch = self.fetch_step + self.fetched_line * f.fetched + self.copied_line * f.copied
        multiply = self.multiply_step + self.sum * f.rows * f.columns + self.copied_line_stall * f.copied
        loop = f.steps * max(fetch, multiply)
        arithmetic = f.arithmetic * (self.alternating_operation if f.turns > 1 else self.shared_operation)
        epilogue = self.epilogue + f.results * (self.result_byte * (1 + f.inputs) * f.size + arithmetic)
        in_turns = ceil(f.tiles / f.turns) * (loop + epilogue) + (f.tiles - 1) % f.turns * loop
        return self.launch + max(f.tiles * loop + epilogue, in_turns)


PIPELINED_COSTS = PipelinedCosts(
    launch=260,
    fetch_step=18,
    fetched_line=1.07,
    copied_line=0.35,
    multiply_step=10,
    sum=0.0193,
    copied_line_stall=0.33,
    epilogue=400,
    result_byte=0.0078,
    shared_operation=0.0024,
    alternating_operation=0.0076,
)
"""Fitted to about 900 timings on an H200."""
