"""What a spec says about its keys: which heads share them, and which of them a query can see."""

import math
from typing import NamedTuple

from planner.ir import index
from planner.ir.dtypes import DType
from planner.ir.expr import FALSE, ONE, TRUE, ZERO, Expr, variable, walk
from planner.ir.polynomial import content
from planner.ir.rewrite import replace
from planner.kernels.common.operands import operand_at
from planner.kernels.spec import Spec

_MOST_SHARING = 8
_LOWEST_HALF = -65504.0
"""The mildest penalty that exporters use as a mask."""


def is_cached(spec: Spec) -> bool:
    return spec.ranges is not None and spec.ranges.pasts is not None


def sharing_heads(spec: Spec) -> int:
    """How many neighbouring values of the batch read the same keys and values."""
    for count in range(_MOST_SHARING, 1, -1):
        if content(spec.batch.extent) % count == 0:
            head = variable("head", count)
            batch = variable("group", spec.batch.extent // count) * count + head
            if all(head not in operand_at(e, [spec.batch], [batch]).variables for e in spec.operands[1:3]):
                return count
    return 1


class Visible(NamedTuple):
    """The keys from `start` up to `stop`, which may depend on the spec's `row`. All others have no weight."""

    start: Expr
    stop: Expr
    score: Expr
    """For those keys, and so without the mask that hides the others."""


def visible_keys(spec: Spec) -> Visible:
    """Over a cache, what a causal mask and a window leave. Elsewhere all keys."""
    if not is_cached(spec):
        return Visible(ZERO, spec.over[0].extent, spec.operands[3])
    return causal_keys(spec)


def causal_keys(spec: Spec) -> Visible:
    """The same, but a causal mask also counts where there is no cache. A NaN that it hides is then never read."""
    found = _without_masks(spec, _LOWEST_HALF)
    # A finite penalty hides a key only beside one that has none.
    masks_more = (
        spec.over[0] in found.score.variables if is_cached(spec) else found.score.variables or found.score.loads
    )
    return _without_masks(spec, -math.inf) if masks_more else found


def _without_masks(spec: Spec, penalty: float) -> Visible:
    """The range always holds the query's own key, or without a cache the first. Both of its ends rise with the row."""
    position, score, cached = spec.over[0], spec.operands[3], is_cached(spec)
    own = spec.row + (spec.ranges.own.past if spec.ranges else 0)
    start, stop = ZERO, position.extent
    for test in list(walk([score])):
        if test.op != "less" or test.args[0].dtype is not DType.INDEX or test.loads:
            continue
        excess = test.args[0] - test.args[1]
        if index.stride_along(excess, position) is ONE:
            edge, before, after = position - excess, TRUE, FALSE
        else:
            edge, before, after = position + excess + 1, FALSE, TRUE
        if (lead := edge - own).variables or (cached and lead.constant is None):
            continue
        early, late = (replace(score, {test: side}) for side in (before, after))
        if lead.low > 0 and _is_hidden(late, penalty):
            stop, score = index.minimum(stop, edge), early
        elif cached and lead.high <= 0 and _is_hidden(early, penalty):
            start, score = index.maximum(start, edge), late
    return Visible(start, stop, score)


def _is_hidden(score: Expr, penalty: float) -> bool:
    if score.op == "add" or (score.op == "narrow" and not score.value.is_small):
        return any(_is_hidden(term, penalty) for term in score.args)
    return score.op == "const" and score.value <= penalty
