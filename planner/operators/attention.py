"""Attention and rotary embeddings. Attention is spelled as exporters spell it, and found by the same pattern."""

import math
from collections.abc import Callable

from planner.errors import InvalidModel
from planner.importer.node import Node, operator
from planner.ir.dtypes import DType
from planner.ir.expr import ONE, TRUE, ZERO, Expr
from planner.ir.rewrite import branch
from planner.ir.scalar import apply, cast, equal, is_nan, less, less_equal, select
from planner.ir.shaping import broadcast_load, concat, replaced, reshape, transpose
from planner.ir.tensor import Indices, Tensor, compute, contract
from planner.operators.elementwise import converted, pointwise
from planner.operators.indexing import checked_index
from planner.operators.normalization import softmax_axes


def split_heads(node: Node, x: Tensor, heads: int) -> Tensor:
    """From [batch, length, hidden] to [batch, heads, length, depth]. A tensor of rank 4 is that already."""
    if x.rank == 4:
        return x
    batch, length, hidden = x.shape
    return transpose(reshape(x, (batch, length, heads, node.divided(hidden, heads))), (0, 2, 1, 3))


def join_heads(x: Tensor) -> Tensor:
    batch, heads, length, depth = x.shape
    return reshape(transpose(x, (0, 2, 1, 3)), (batch, length, heads * depth))


def with_past(node: Node, past: Tensor | None, new: Tensor) -> Tensor:
    if past is None:
        return new
    node.same_shape(past, *replaced(new.shape, 2, past.shape[2]))
    return concat([past, new], 2)


def raw_scores(node: Node, q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    """Several heads of the query can share one of the key."""
    batch, heads, length, depth = q.shape
    node.same_shape(k, batch, *k.shape[1:3], depth)
    sharing, wide = node.divided(heads, int(k.shape[1])), q.dtype.computed
    product = contract(
        (batch, heads, length, k.shape[2]),
        [depth],
        lambda i, r: (q[(*i[:3], r[0])], k[i[0], i[1] // sharing, i[3], r[0]]),
        wide,
    )
    factor = 1 / apply("sqrt", cast(depth, wide)) if scale is None else scale
    return compute(product.shape, lambda i: product[i] * factor)


def weighted_values(node: Node, weights: Tensor, v: Tensor, dtype: DType) -> Tensor:
    batch, heads, length, positions = weights.shape
    node.same_shape(v, batch, v.shape[1], positions, v.shape[3])
    sharing = node.divided(heads, int(v.shape[1]))
    return contract(
        (batch, heads, length, v.shape[3]),
        [positions],
        lambda i, r: (weights[(*i[:3], r[0])], cast(v[i[0], i[1] // sharing, r[0], i[3]], weights.dtype)),
        dtype,
    )


@operator("Attention")
def attention(
    node: Node,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
) -> list[Tensor]:
    node.only("qk_matmul_output_mode", qk_matmul_output_mode, 0, 1, 2, 3)
    q = split_heads(node, query, q_num_heads)
    k = with_past(node, past_key, split_heads(node, key, kv_num_heads))
    v = with_past(node, past_value, split_heads(node, value, kv_num_heads))
    raw = raw_scores(node, q, k, scale)
    capped = pointwise(node, lambda a: softcap * apply("tanh", a / softcap), raw) if softcap > 0 else raw
    if mask is not None:
        node.stretches(mask, (*raw.shape[:3], mask.shape[-1]))
        node.require(less_equal(mask.shape[-1], k.shape[2]), "the mask must not be longer than the keys")
    if lengths is not None:
        node.same_shape(lengths, q.shape[0])

    def masked(i: Indices) -> Expr:
        score, seen, position = capped[i], TRUE, cast(i[3], DType.I64)
        ahead = cast(i[3] - i[2] - (past_key.shape[2] if past_key else 0), DType.I64)
        if lengths is not None:
            seen, ahead = less(position, lengths[i[0]]), ahead - lengths[i[0]] + cast(q.shape[2], DType.I64)
        if is_causal or right_window_size >= 0:
            seen &= less_equal(ahead, 0 if is_causal else right_window_size)
        if left_window_size >= 0:
            seen &= less_equal(-left_window_size, ahead)
        if mask is not None:
            covered = less(i[3], mask.shape[-1])
            entry = branch(covered, broadcast_load(mask, i), 0)
            seen &= entry if mask.dtype is DType.BOOL else covered
            score += 0 if mask.dtype is DType.BOOL else cast(entry, score.dtype)
        return select(seen, score, -math.inf)

    scores = compute(raw.shape, masked)
    weights = softmax_axes(node, scores, [3])
    if mask is not None or lengths is not None or left_window_size >= 0:
        weights = pointwise(node, lambda a: select(is_nan(a), 0, a), weights)
    y = weighted_values(node, weights, v, query.dtype)
    shown = converted((raw, capped, scores, weights)[qk_matmul_output_mode], query.dtype)
    return [y if query.rank == 4 else join_heads(y), k, v, shown]


def rotated(x: Tensor, width: Expr, interleaved: bool, angle: Callable[[Indices], tuple[Expr, Expr]]) -> Tensor:
    """Turn a head's first `width` features in pairs. `angle` maps (batch, position, pair) to a cosine and a sine."""

    def element(i: Indices) -> Expr:
        half, feature = width // 2, i[3]
        pair, second = (feature // 2, feature % 2) if interleaved else (feature % half, feature // half)
        partner = feature + (1 - 2 * second) * (ONE if interleaved else half)
        cosine, sine = angle((i[0], i[2], pair))
        turned = x[i] * cosine + x[(*i[:3], partner)] * select(equal(second, 0), -sine, sine)
        return branch(less(feature, width), turned, x[i])

    return compute(x.shape, element, x.dtype)


def rotary_width(node: Node, x: Tensor, cosines: Tensor, sines: Tensor, given: int) -> Expr:
    width = x.shape[3] if given == 0 else ZERO + given
    node.require(less_equal(2, width) & less_equal(width, x.shape[3]), f"{width} features of a head cannot be turned")
    node.require(less_equal(node.divided(width, 2), cosines.shape[-1]), "the tables need an entry for each pair")
    node.same_shape(sines, *cosines.shape)
    return width


@operator("RotaryEmbedding")
def rotary_embedding(
    node: Node,
    x: Tensor,
    cosines: Tensor,
    sines: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = split_heads(node, x, num_heads)
    width, rows = rotary_width(node, heads, cosines, sines, rotary_embedding_dim), (heads.shape[0], heads.shape[2])
    if cosines.rank != (2 if positions else 3):
        raise InvalidModel("the tables must have rank 2 with position_ids, and rank 3 without")
    if positions is None:
        node.stretches(cosines, (*rows, cosines.shape[2]))
    else:
        node.stretches(positions, rows)

    def angle(i: Indices) -> tuple[Expr, Expr]:
        if positions is None:
            return broadcast_load(cosines, i), broadcast_load(sines, i)
        at = tuple(
            ZERO if size is ONE else k for k, size in zip(i[2 - positions.rank :], positions.shape, strict=False)
        )
        row = checked_index(node, positions, at, cosines.shape[0])
        return cosines[row, i[2]], sines[row, i[2]]

    y = rotated(heads, width, bool(interleaved), angle)
    return y if x.rank == 4 else join_heads(y)
