"""Matrix products."""

from planner.importer.node import Node, operator
from planner.ir.expr import ONE, Expr
from planner.ir.shaping import broadcast_load, reshape, transpose
from planner.ir.tensor import Indices, Tensor, contract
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
    product = matmul(node, transpose(a, (1, 0)) if transA else a, transpose(b, (1, 0)) if transB else b)
    if alpha != 1:
        product = pointwise(node, lambda value: value * alpha, product)
    return product if c is None or beta == 0 else pointwise(node, lambda value, bias: value + bias * beta, product, c)
