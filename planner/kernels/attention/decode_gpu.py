"""Attention for any GPU where the queries are few: a work-group divides one row's keys among its threads."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import ceil

from planner.ir.expr import ZERO, Expr
from planner.kernels.attention.keys import sharing_heads, visible_keys
from planner.kernels.attention.queries import place_queries, typical_sizes
from planner.kernels.attention.scores import write_score
from planner.kernels.common.candidate import Candidate
from planner.kernels.common.operands import finish_elements, operand_at
from planner.kernels.common.partition import run_of
from planner.kernels.spec import Dims, Spec
from planner.kernels.writer.block import flag
from planner.kernels.writer.elements import Elements
from planner.kernels.writer.holes import BodyHoles
from planner.kernels.writer.lanes import Lanes, lane_of
from planner.kernels.writer.source import Source, WrittenVariant
from planner.target import REGISTER_FILE, Target

_FEATURES = 8
"""Of a key and of a value, for one thread."""
_KEYS_AT_ONCE = 4


@dataclass(frozen=True)
class _Split:
    threads: int
    heads: int
    pieces: int
    """Threads that share one key."""

    @property
    def stripes(self) -> int:
        return self.threads // self.pieces

    @property
    def shared_bytes(self) -> int:
        return 4 * self.heads * (self.threads * _FEATURES + 2 * self.stripes)

    @property
    def registers(self) -> int:
        return 2 * _FEATURES * (self.heads + _KEYS_AT_ONCE) + 2 * self.heads + 8


def candidates(spec: Spec, target: Target) -> Iterator[Candidate]:
    """With one head to a work-group, a small batch occupies more of the device."""
    features, sharing = max(spec.over[1].extent.high, spec.column.extent.high), sharing_heads(spec)
    pieces = max(1 << (ceil(features / _FEATURES) - 1).bit_length(), 4)
    shares = [heads for heads in range(1, 5) if sharing % heads == 0]
    for threads, heads in product((32, 64, 128, 256, 512), sorted({1, shares[-1]})):
        split = _Split(threads, heads, pieces)
        fits = split.shared_bytes <= target.local_bytes and threads * split.registers <= REGISTER_FILE
        if fits and pieces <= threads <= target.max_group_size:
            yield Candidate(partial(write, split=split), partial(_cost, spec, target, split))


def _cost(spec: Spec, target: Target, split: _Split, dims: Dims) -> float:
    """A rough count of cycles, which has not been fitted to a device."""
    count, queries, keys = typical_sizes(spec, dims)
    rounds, per_unit = (
        ceil(keys / (split.stripes * _KEYS_AT_ONCE)),
        ceil(count * queries / split.heads / target.compute_units),
    )
    instructions = rounds * (120 + 160 * split.heads) + split.heads * (40 + split.stripes)
    resident = max(min(REGISTER_FILE // (split.threads * split.registers), target.local_bytes // split.shared_bytes), 1)
    latency = ceil(per_unit / resident) * (instructions + 600 * rounds)
    return latency + per_unit * instructions * split.threads / 128


@dataclass(frozen=True, kw_only=True)
class _Holes(BodyHoles):
    name = "attention_decode_gpu"

    setup: Lanes
    start: str
    stop: str
    """With `start`, the range of keys that the row can see."""
    heads: int
    pieces: int
    features: int
    keys_at_once: int
    width: Expr
    zero_if_masked: bool
    exp: str
    load_query: Lanes
    load_key: Lanes
    load_value: Lanes
    score: Lanes
    """Turns a product into a score."""
    epilogue: Lanes


def write(source: Source, split: _Split) -> WrittenVariant:
    spec, lane, visible = source.spec, lane_of(_FEATURES), visible_keys(source.spec)
    query, key, value, _ = spec.operands
    position, depth = spec.over

    setup = Lanes(source)
    groups, group = place_queries(setup, 1, split.heads)
    row = setup.declare("row", "first_row", spec.row.extent)
    start, stop = (setup.value(operand_at(edge, [spec.row], [row])) for edge in (visible.start, visible.stop))

    def with_head() -> tuple[Lanes, Expr]:
        block = setup.inner()
        return block, group * split.heads + block.declare("head", "h", split.heads)

    def piece_of(block: Lanes, axis: Expr) -> tuple[Expr, Expr]:
        whole = ceil(axis.extent.high / _FEATURES) == split.pieces
        return run_of(block, "run", "piece * FEATURES", axis.extent, lane, whole)

    load_query, batch = with_head()
    run, inside = piece_of(load_query, depth)
    element = operand_at(query, (spec.batch, spec.row, depth), (batch, row, run), inside)
    load_query.each_lane(lane, "queries[h][l] = {0};", element)

    def load(name: str, operand: Expr, axis: Expr) -> Lanes:
        block = setup.inner()
        at, (run, inside) = block.declare("key", "at", position.extent), piece_of(block, axis)
        place = (group * split.heads, at, run)
        element = operand_at(operand, (spec.batch, position, axis), place, flag("present") & inside)
        block.each_lane(lane, f"{name}[j][l] = {{0}};", element)
        return block

    scoring, batch = with_head()
    at = (batch, row, scoring.declare("key", "at", position.extent))
    write_score(scoring, "scores[j]", visible.score, at, "product")

    epilogue, batch = with_head()
    column = epilogue.declare("column", "c", spec.column.extent)
    elements = Elements({spec.batch: batch, spec.row: row, spec.column: column}, ZERO)
    finish_elements(epilogue, elements, "empty ? 0.0f : sum / total")

    holes = _Holes(
        threads=split.threads,
        registers=split.registers,
        shared_bytes=split.shared_bytes,
        setup=setup,
        start=start,
        stop=stop,
        heads=split.heads,
        pieces=split.pieces,
        features=_FEATURES,
        keys_at_once=_KEYS_AT_ONCE,
        width=spec.column.extent,
        zero_if_masked=spec.zero_if_masked,
        exp=source.helper("fast_exp") if spec.relaxed and source.target.capability else "exp",
        load_query=load_query,
        load_key=load("keys", key, depth),
        load_value=load("values", value, spec.column),
        score=scoring,
        epilogue=epilogue,
    )
    return source.finish(f"{split.heads} heads, keys in {split.stripes} stripes", groups, holes)
