"""The attention operators of `com.microsoft`."""

import math
from collections.abc import Sequence

from planner.errors import UnsupportedModel
from planner.importer.node import Node, operator
from planner.ir.expr import ONE, TRUE, ZERO, Expr, const
from planner.ir.scalar import cast, equal, less, less_equal, select
from planner.ir.shaping import broadcast_load, concat, narrow, reshape
from planner.ir.tensor import Indices, Tensor, compute
from planner.operators.attention import join_heads, raw_scores, split_heads, weighted_values, with_past
from planner.operators.linear import matmul
from planner.operators.microsoft import added
from planner.operators.normalization import softmax_axes


def _unmasked(node: Node, mask: Tensor, shape: Sequence[Expr], i: Indices) -> Expr:
    """Whether a query may see a key. The mask holds lengths, or ends and then starts, or a flag for each key."""
    batch, _, length, total = shape
    if mask.rank == 1:
        position, with_starts = cast(i[3], mask.dtype), mask.size is 2 * batch
        node.same_shape(mask, 2 * batch if with_starts else batch)
        return less(position, mask[i[0]]) & (less_equal(mask[batch + i[0]], position) if with_starts else TRUE)
    if mask.rank not in (2, 3):
        raise UnsupportedModel(f"a mask of rank {mask.rank} is not supported")
    node.stretches(mask, (batch, total) if mask.rank == 2 else (batch, length, total))
    return less(0, broadcast_load(mask, (i[0], i[3]) if mask.rank == 2 else (i[0], *i[2:])))


def _attend(
    node: Node,
    heads: Sequence[Tensor],
    mask: Tensor | None,
    bias: Tensor | None,
    scale: float,
    penalty: float,
    causal_from: Expr | None,
) -> Tensor:
    """`causal_from` is the position of the first query among the keys, if queries may not look ahead."""
    q, k, v = heads
    raw = raw_scores(node, q, k, scale or None)
    if bias is not None:
        node.stretches(bias, raw.shape)

    def score(i: Indices) -> Expr:
        value = raw[i] + (broadcast_load(bias, i) if bias else 0)
        if mask is not None:
            value += select(_unmasked(node, mask, raw.shape, i), const(0, value.dtype), penalty)
        return value if causal_from is None else select(less_equal(i[3], i[2] + causal_from), value, -math.inf)

    return join_heads(weighted_values(node, softmax_axes(node, compute(raw.shape, score), [3]), v, q.dtype))


@operator("com.microsoft.Attention")
def packed_attention(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_length: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Tensor | None]:
    node.only("unidirectional", unidirectional, 0, 1)
    node.only("do_rotary", do_rotary, 0)
    node.only("past_present_share_buffer", past_present_share_buffer, 0)
    widths = node.valid_shape(node.sizes(qkv_hidden_sizes)) or [node.divided(weights.shape[1], 3)] * 3
    node.same(sum(widths, ZERO), weights.shape[1])
    projected, starts = added(node, matmul(node, x, weights), bias), (ZERO, widths[0], widths[0] + widths[1])
    q, k, v = (split_heads(node, narrow(projected, 2, *span), num_heads) for span in zip(starts, widths, strict=True))
    if past is not None:
        node.same(past.shape[0], 2)
        k, v = (with_past(node, reshape(narrow(past, 0, n, 1), past.shape[1:]), new) for n, new in enumerate((k, v)))
    causal_from = k.shape[2] - q.shape[2] if unidirectional else None
    y = _attend(node, (q, k, v), mask, score_bias, scale, mask_filter_value, causal_from)
    if not node.gives(1):
        return [y]
    node.same_shape(v, *k.shape)
    return [y, concat([reshape(part, (ONE, *part.shape)) for part in (k, v)], 0)]


@operator("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    node: Node,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *shared_cache: Tensor | None,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Tensor]:
    node.only("unidirectional", unidirectional, 0, 1)
    if shared_cache or node.gives(3):
        raise UnsupportedModel("a cache that is updated in place, and the output of scores, are not supported")
    if key is None:
        query, key, value = _unpacked(node, query, 3)
    elif value is None:
        key, value = _unpacked(node, key, 2)
    heads, start = [], ZERO
    for part in (query, key, value):
        width = part.shape[2] if part.rank == 3 else part.shape[1] * part.shape[3]
        # Keys and values that come split into heads have had their bias added.
        if bias is not None and part.rank == 3:
            node.require(less_equal(start + width, bias.size), "the bias must cover the query, key and value")
            part = added(node, part, narrow(bias, 0, start, width))
        heads.append(split_heads(node, part, num_heads))
        start += width
    q, k, v = heads[0], with_past(node, past_key, heads[1]), with_past(node, past_value, heads[2])
    causal_from = None
    if unidirectional and q.shape[2] is not ONE:
        causal_from = past_key.shape[2] if past_key else ZERO
        if heads[1].shape[2] is not q.shape[2]:
            # onnxruntime lets a single query see all the keys, however many of them are new.
            causal_from = select(equal(q.shape[2], 1), k.shape[2], causal_from)
    return [_attend(node, (q, k, v), mask, score_bias, scale, mask_filter_value, causal_from), k, v]


def _unpacked(node: Node, packed: Tensor, count: int) -> list[Tensor]:
    """The parts of [batch, length, heads, count, depth], each as [batch, length, hidden]."""
    batch, length, heads, parts, depth = packed.shape
    node.same(parts, count)
    return [reshape(narrow(packed, 3, part, 1), (batch, length, heads * depth)) for part in range(count)]
