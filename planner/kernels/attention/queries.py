"""Divides attention's queries among work-groups, in a plain batch or a packed one."""

from planner.ir import index, scalar
from planner.ir.expr import Expr
from planner.ir.index import value_at
from planner.ir.polynomial import content
from planner.ir.rewrite import substitute
from planner.kernels.attention.keys import causal_keys
from planner.kernels.common.partition import name_bounds, place_group
from planner.kernels.spec import Dims, Spec
from planner.kernels.writer.block import Block

_CACHED_BYTES = 16 << 20
_MOST_TOGETHER = 256


def place_queries(
    setup: Block, queries: int, heads: int = 1, parts: int = 1, number: str = "GROUP", skip: str = "LEAVE()"
) -> tuple[Expr, Expr]:
    """Give this work-group so many queries, from `first_row` on, for so many neighbouring values of the batch.

    Returns the number of groups, and this one's batch in units of `heads`. Groups that each have one of the `parts`
    of a single query's keys are neighbours. A body that does the work of many groups gives the `number` of one, and
    the statement that will `skip` it.

    In a packed batch, each row has a group for its first queries. The others need no search either: every
    `queries`-th token of the batch has a group, which takes the first block of its row that starts at or after it.
    Those come first, since they belong to the long rows, which take longest.
    """
    spec, pointer = setup.source.spec, setup.source.pointer
    batches = spec.batch.extent // heads
    if (ranges := spec.ranges) is None:
        is_causal = spec.row in causal_keys(spec).stop.variables
        together = _sorted_together(spec, batches) if is_causal and setup.source.target.kind == "gpu" else 1
        counts = (batches // together, index.ceil_div(spec.row.extent, queries), together)
        groups, (batch, row_block, member) = place_group(setup, ("batch", "row_block", "member"), counts, number)
        if is_causal:  # The last queries have the most keys, so they start first.
            row_block = counts[1] - 1 - row_block
        name_bounds(setup, first_row=row_block * queries)
        return groups, batch * together + member
    starts, owners = pointer(ranges.starts), pointer(ranges.owners)
    find_row = f"const int row_start = {starts}[packed_row], row_length = {starts}[packed_row + 1] - row_start;"
    if queries == 1:
        groups, (token, batch, _) = place_group(setup, ("turn", "batch", "share"), (ranges.tokens, batches, parts))
        name_bounds(setup, token=token)
        setup.add(f"const int packed_row = {owners}[token];\n{find_row}\nconst int first_row = token - row_start;")
    else:
        later = scalar.maximum(ranges.tokens - 1, 0) // queries
        groups, (slot, batch) = place_group(setup, ("turn", "batch"), (later + ranges.own.rows, batches), number)
        name_bounds(setup, first_block=slot - later, marker=(slot + 1) * queries)
        rounded_up = f"(marker - row_start + {queries - 1}) / {queries} * {queries}"
        setup.add(
            f"const int packed_row = first_block < 0 ? {owners}[marker] : first_block;\n{find_row}\n"
            f"const int first_row = first_block < 0 ? {rounded_up} : 0;\n"
            f"if (first_row >= row_length || (first_block < 0 && first_row == 0)) {skip};"
        )
    setup.names |= {ranges.own.row: "packed_row", ranges.own.start: "row_start", ranges.own.count: "row_length"}
    if ranges.slots is not None and ranges.pasts is not None:
        slots, pasts = pointer(ranges.slots), pointer(ranges.pasts)
        setup.add(f"const int row_slot = {slots}[packed_row], row_past = {pasts}[packed_row];")
        setup.names |= {ranges.own.slot: "row_slot", ranges.own.past: "row_past"}
    return groups, batch


def _sorted_together(spec: Spec, batches: Expr) -> int:
    """How many attentions have their groups sorted as one list, longest first. Their keys must stay in the cache."""
    each = spec.over[0].extent.high * (spec.over[1].extent.high + spec.column.extent.high) * spec.operand_type.size
    most = min(_CACHED_BYTES // max(each, 1), _MOST_TOGETHER)
    return next((count for count in range(most, 1, -1) if content(batches) % count == 0), 1)


def keys_needed(setup: Block, queries: int) -> str:
    """How many keys the work-group must go over. Under a causal mask, its last query decides."""
    spec = setup.source.spec
    stop = causal_keys(spec).stop
    if spec.row in stop.variables:
        last = f"min(first_row + {queries}, {setup.value(spec.row.extent)}) - 1"
        return setup.named(substitute(stop, {spec.row: setup.declare("last_row", last, spec.row.extent)}))
    return setup.value(stop)


def typical_sizes(spec: Spec, dims: Dims) -> tuple[int, int, int]:
    """For a cost model: how many separate attentions there are, and the queries and the keys of each."""
    count = spec.batch.extent * (spec.ranges.own.rows if spec.ranges else 1)
    queries, keys = (value_at(spec.on_average(axis.extent), dims) for axis in (spec.row, spec.over[0]))
    return value_at(count, dims), queries, keys
