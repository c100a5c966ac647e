"""Matrix products."""

import re
from collections import Counter
from collections.abc import Sequence

from planner.errors import InvalidModel
from planner.importer.node import Node, operator
from planner.ir.dtypes import DType
from planner.ir.expr import ONE, ZERO, Expr
from planner.ir.scalar import cast
from planner.ir.shaping import broadcast_load, reshape, transpose
from planner.ir.tensor import Indices, Tensor, contract, reduce
from planner.operators.elementwise import pointwise


@operator("MatMul")
def matmul(node: Node, a: Tensor, b: Tensor) -> Tensor:
    if a.rank == 1:
        result = matmul(node, reshape(a, (ONE, *a.shape)), b)
        return reshape(result, result.shape[:-1] if b.rank == 1 else (*result.shape[:-2], result.shape[-1]))
    if b.rank == 1:
        result = matmul(node, a, reshape(b, (*b.shape, ONE)))
        return reshape(result, result.shape[:-1])

    def operands(i: Indices, r: Indices) -> tuple[Expr, Expr]:
        return broadcast_load(a, (*i[:-1], r[0])), broadcast_load(b, (*i[:-2], r[0], i[-1]))

    shape = (*node.broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    return contract(shape, [node.same(a.shape[-1], b.shape[-2])], operands, a.dtype)


def transposed(x: Tensor) -> Tensor:
    """With its last two axes swapped."""
    return x if x.rank < 2 else transpose(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2))


@operator("Gemm")
def gemm(
    node: Node,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if a.rank == 1 and node.opset < 29:
        a = reshape(a, (ONE, *a.shape))  # As in onnxruntime. A Squeeze with no axes leaves one row so.
    if b.rank != 2 or (a.rank != 2 and node.opset < 29):
        raise InvalidModel(f"it multiplies matrices, not tensors of ranks {a.rank} and {b.rank}")

    def times(value: Expr, factor: float) -> Expr:
        return value * factor if value.dtype.is_float or factor == 1 else cast(cast(value, DType.F64) * factor, a.dtype)

    product = matmul(node, transposed(a) if transA else a, transposed(b) if transB else b)
    if alpha != 1:
        product = pointwise(node, lambda value: times(value, alpha), product)
    return product if c is None or beta == 0 else pointwise(node, lambda y, bias: y + times(bias, beta), product, c)


_Term = tuple[Tensor, Sequence[str]]


@operator("Einsum")
def einsum(node: Node, *inputs: Tensor, equation: str) -> Tensor:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms: list[_Term] = [(x, _labels(term, x.rank)) for x, term in zip(inputs, left.split(","), strict=True)]
    sizes: dict[str, Expr] = {}
    for x, labels in terms:
        for label, size in zip(labels, x.shape, strict=True):
            (sizes[label],) = node.broadcast([sizes.get(label, ONE)], [size])
    if not arrow:
        right = "..." + "".join(sorted(c for c, count in Counter(left).items() if c.isalpha() and count == 1))
    result = _labels(right, len(right.replace("...", "")) + sum(label[0] == "." for label in sizes) * ("..." in right))
    if len(set(result)) < len(result):
        raise InvalidModel(f"the result of {equation!r} repeats a label")
    while len(terms) > 2:
        needed = {*result, *(label for _, labels in terms[2:] for label in labels)}
        kept = [label for label in dict.fromkeys([*terms[0][1], *terms[1][1]]) if label in needed]
        terms[:2] = [(_summed(terms[:2], kept, sizes), kept)]
    return _summed(terms, result, sizes)


def _labels(term: str, rank: int) -> list[str]:
    """An ellipsis becomes the labels ".N", numbered from the right so that they broadcast."""
    if not re.fullmatch(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*", term):
        raise InvalidModel(f"{term!r} is not a term of an equation")
    head, dots, tail = term.partition("...")
    return [*head, *(f".{n}" for n in range(rank - len(head + tail), 0, -1) if dots), *tail]


def _summed(terms: Sequence[_Term], kept: Sequence[str], sizes: dict[str, Expr]) -> Tensor:
    over = [label for label in dict.fromkeys(label for _, labels in terms for label in labels) if label not in kept]

    def loads(i: Indices, r: Indices) -> list[Expr]:
        at = dict(zip([*kept, *over], i + r, strict=True))
        return [
            x[[ZERO if size is ONE else at[c] for c, size in zip(labels, x.shape, strict=True)]] for x, labels in terms
        ]

    shape, inner, dtype = [sizes[label] for label in kept], [sizes[label] for label in over], terms[0][0].dtype
    if len(terms) == 1:
        return reduce("add", shape, inner, lambda i, r: loads(i, r)[0], dtype)
    return contract(shape, inner, lambda i, r: (loads(i, r)[0], loads(i, r)[1]), dtype)
