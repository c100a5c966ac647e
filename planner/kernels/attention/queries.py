"""Divides attention's queries among work-groups, in a plain batch or a packed one."""

from planner.ir import index, scalar
from planner.ir.expr import Expr
from planner.ir.index import value_at
from planner.kernels.common.partition import name_bounds, place_group
from planner.kernels.spec import Dims, Spec
from planner.kernels.writer.block import Block


def place_queries(setup: Block, queries: int) -> tuple[Expr, Expr]:
    """Give this work-group so many queries, from `first_row` on. Returns the number of groups, and this one's batch.

    In a packed batch, each row has a group for its first queries. The others need no search either: every
    `queries`-th token of the batch has a group, which takes the first block of its row that starts at or after it.
    Those come first, since they belong to the long rows, which take longest.
    """
    spec, pointer = setup.source.spec, setup.source.pointer
    if (ranges := spec.ranges) is None:
        counts = (spec.batch.extent, index.ceil_div(spec.row.extent, queries))
        groups, (batch, row_block) = place_group(setup, ("batch", "row_block"), counts)
        name_bounds(setup, first_row=row_block * queries)
        return groups, batch
    later = scalar.maximum(ranges.tokens - 1, 0) // queries
    groups, (slot, batch) = place_group(setup, ("turn", "batch"), (later + ranges.own.rows, spec.batch.extent))
    name_bounds(setup, first_block=slot - later, marker=(slot + 1) * queries)
    starts, owners = pointer(ranges.starts), pointer(ranges.owners)
    setup.add(
        f"const int packed_row = first_block < 0 ? {owners}[marker] : first_block;\n"
        f"const int row_start = {starts}[packed_row], row_length = {starts}[packed_row + 1] - row_start;\n"
        f"const int first_row = first_block < 0 ? (marker - row_start + {queries - 1}) / {queries} * {queries} : 0;\n"
        "if (first_row >= row_length || (first_block < 0 && first_row == 0)) LEAVE();"
    )
    setup.names |= {ranges.own.row: "packed_row", ranges.own.start: "row_start", ranges.own.count: "row_length"}
    if ranges.slots is not None and ranges.pasts is not None:
        slots, pasts = pointer(ranges.slots), pointer(ranges.pasts)
        setup.add(f"const int row_slot = {slots}[packed_row], row_past = {pasts}[packed_row];")
        setup.names |= {ranges.own.slot: "row_slot", ranges.own.past: "row_past"}
    return groups, batch


def typical_sizes(spec: Spec, dims: Dims) -> tuple[int, int, int]:
    """For a cost model: how many separate attentions there are, and the queries and the keys of each."""
    count = spec.batch.extent * (spec.ranges.own.rows if spec.ranges else 1)
    queries, keys = (value_at(spec.on_average(axis.extent), dims) for axis in (spec.row, spec.over[0]))
    return value_at(count, dims), queries, keys
