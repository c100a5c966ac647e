"""The attention of onnxruntime-genai's decoders: `com.microsoft` GroupQueryAttention and RotaryEmbedding."""

import math

from planner.errors import InvalidModel, UnsupportedModel
from planner.importer.node import Node, operator
from planner.ir import index
from planner.ir.dtypes import DType
from planner.ir.expr import ONE, TRUE, ZERO, Expr, const
from planner.ir.inlining import in_terms_of_stored
from planner.ir.primitives import Reduce
from planner.ir.rewrite import map_loads
from planner.ir.scalar import apply, as_index, cast, checked, equal, less, less_equal, select
from planner.ir.shaping import broadcast_load, narrow, reshape
from planner.ir.tensor import Indices, Tensor, compute, extents
from planner.operators.attention import (
    join_heads,
    raw_scores,
    rotary_width,
    rotated,
    split_heads,
    weighted_values,
    with_past,
)
from planner.operators.indexing import checked_index
from planner.operators.normalization import softmax_axes

_UNPADDED = (
    "GroupQueryAttention takes no padding: each row's length must be that of the cache and the new tokens together. "
    "Send a mask of all ones, and rows of different lengths in separate requests"
)


@operator("com.microsoft.GroupQueryAttention")
def group_query_attention(
    node: Node,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total_length: Tensor,
    cosines: Tensor | None = None,
    sines: Tensor | None = None,
    positions: Tensor | None = None,
    bias: Tensor | None = None,
    *others: Tensor | None,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
) -> list[Tensor]:
    node.only("causal", causal, 1)
    node.only("qk_output", qk_output, 0)
    node.only("sliding_window_cache", sliding_window_cache, 0)
    node.only("smooth_softmax", smooth_softmax, 0, -1)
    if positions or any(others) or node.gives(3):
        raise UnsupportedModel("position_ids, inputs after attention_bias, and the output of scores are not supported")
    if (key is None) != (value is None) or (past_key is None) != (past_value is None):
        raise InvalidModel("keys and values must be given together")
    if local_window_size != -1:
        node.positive("local_window_size", local_window_size)
    q, k, v = _heads(node, query, key, value, num_heads, kv_num_heads)
    past = past_key.shape[2] if past_key else ZERO
    if do_rotary:
        if cosines is None or sines is None:
            raise InvalidModel("do_rotary needs cos_cache and sin_cache")
        q, k = (_turned(node, x, cosines, sines, past, rotary_interleaved) for x in (q, k))
    k, v = with_past(node, past_key, k), with_past(node, past_value, v)
    raw = raw_scores(node, q, k, scale or None)
    if bias is not None:
        node.stretches(bias, raw.shape)

    def score(i: Indices) -> Expr:
        capped = softcap * apply("tanh", raw[i] / softcap) if softcap > 0 else raw[i]
        seen = less_equal(i[3], past + i[2])
        if local_window_size > 0:
            seen &= less(past + i[2] - local_window_size, i[3])
        return select(seen, capped + (broadcast_load(bias, i) if bias else 0), -math.inf)

    y = join_heads(weighted_values(node, softmax_axes(node, compute(raw.shape, score), [3]), v, query.dtype))
    return [_if_unpadded(node, y, last_positions, total_length, k.shape[2]), k, v]


def _heads(
    node: Node, query: Tensor, key: Tensor | None, value: Tensor | None, heads: int, shared: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The queries, new keys and new values, each as [batch, heads, length, depth]."""
    node.positive("the number of heads", heads, shared)
    if any(x.rank != 3 for x in (query, key, value) if x):
        raise InvalidModel("the query, key and value must have rank 3")
    if key is None or value is None:
        depth = node.divided(query.shape[2], heads + 2 * shared)
        key, value = (narrow(query, 2, first * depth, shared * depth) for first in (heads, heads + shared))
        query = narrow(query, 2, 0, heads * depth)
    for x in (key, value):
        node.same_shape(x, *query.shape[:2], shared * node.divided(query.shape[2], heads))
    return split_heads(node, query, heads), split_heads(node, key, shared), split_heads(node, value, shared)


def _if_unpadded(node: Node, y: Tensor, last_positions: Tensor, total_length: Tensor, length: Expr) -> Tensor:
    """`y`, for a request in which every row is `length` long. What shapes do not prove is checked as it runs."""
    batch = y.shape[0]
    node.same(last_positions.size, batch)
    node.same(total_length.size, 1)
    last, total = reshape(last_positions, [batch]), reshape(total_length, [])

    def holds(given: Expr, wanted: Expr) -> Expr:
        known = as_index(map_loads(in_terms_of_stored(given), _sum_of_equals))
        if known is None or not known.is_dimension:
            return equal(cast(given, DType.I64), cast(wanted, DType.I64))
        node.require(equal(known, wanted), _UNPADDED)
        return TRUE

    def zero(i: Indices) -> Expr:
        unpadded = holds(last[i], length - 1) & holds(total[()], length)
        return cast(checked(select(unpadded, const(0, DType.I64), 1), ONE, _UNPADDED), y.dtype.computed)

    zeros = compute([batch], zero)
    return compute(y.shape, lambda i: y[i] + zeros[i[0]], y.dtype) if zeros.sources else y


def _sum_of_equals(load: Expr) -> Expr:
    """The sum of a mask whose elements are all one integer, as a product."""
    op = load.value.op
    if not (isinstance(op, Reduce) and op.kind == "add" and load.args[0] is TRUE):
        return load
    term = as_index(in_terms_of_stored(op.body))
    if term is None or not term.is_dimension:
        return load
    return cast(term * index.product(extents(op.over)), load.dtype)


def _turned(
    node: Node, x: Tensor, cosines: Tensor, sines: Tensor, positions: Tensor | Expr, interleaved: int, width: int = 0
) -> Tensor:
    """`positions` has one for each token, or is that of every row's first token."""
    if cosines.rank != 2:
        raise InvalidModel("cos_cache and sin_cache must have rank 2")
    entries, turned = cosines.shape[0], rotary_width(node, x, cosines, sines, width or 2 * int(cosines.shape[1]))
    if isinstance(positions, Expr):
        node.require(less_equal(positions + x.shape[2], entries), f"a table has only {entries} entries")
    else:
        node.same_shape(positions, x.shape[0], x.shape[2])

    def angle(i: Indices) -> tuple[Expr, Expr]:
        row = positions + i[1] if isinstance(positions, Expr) else checked_index(node, positions, i[:2], entries)
        return cosines[row, i[2]], sines[row, i[2]]

    return rotated(x, turned, bool(interleaved), angle)


@operator("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    node: Node,
    x: Tensor,
    positions: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    node.only("is_packed_batching", is_packed_batching, 0)
    node.only("scale", scale, 1.0)
    if x.rank not in (3, 4):
        raise InvalidModel("the input must have rank 3 or 4")
    if x.rank == 3 and not num_heads:
        num_heads = int(node.divided(x.shape[2], 2 * int(cosines.shape[-1])))
    heads = split_heads(node, x, num_heads)
    if positions.rank < 2:
        node.same(positions.size, 1)
        first = reshape(positions, [])[()]
        positions = compute((heads.shape[0], heads.shape[2]), lambda i: first + cast(i[1], first.dtype))
    y = _turned(node, heads, cosines, sines, positions, interleaved, rotary_embedding_dim or int(heads.shape[3]))
    return y if x.rank == 4 else join_heads(y)
