"""Lays out the operands of integer products, and keeps quantised activations in bytes between kernels.

The bodies multiply 16-bit integers, which hold any level less any zero point. So an operand is a load of bytes and a
subtraction, which a kernel makes as it widens them. Where a processor or a tensor core multiplies bytes as they are,
the zero points are instead taken from the finished sums.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from planner.ir.dtypes import DType
from planner.ir.expr import TRUE, ZERO, Expr
from planner.ir.graph import Graph, expand, is_view, static_tensors
from planner.ir.primitives import ByteContract, Contract, Map, Reduce
from planner.ir.rewrite import binding, branch, substitute, under
from planner.ir.scalar import cast, select
from planner.ir.tensor import Tensor, extents, reduce
from planner.layout.packing import as_matrix
from planner.simplify.integers import Dequantised, as_dequantised, outside_sum
from planner.target import Target

_LOW_ZERO, _PICTURE_CHANNELS = 32, 4


class Levels(NamedTuple):
    """An operand that is `load - zero` where `guard` holds, and 0 elsewhere. The zero point is the same along a sum."""

    load: Expr
    guard: Expr
    zero: Expr

    @property
    def uncentred(self) -> Expr:
        levels = cast(self.load, DType.I32)
        return levels if self.zero.constant == 0 else select(self.guard, levels, self.zero)


def from_bytes(operand: Expr, arrange: Callable[[Expr], Expr]) -> Expr:
    """An operand in terms of its bytes. `arrange` gives a load that equals one, and is fast for the kernel to read."""
    load = expand(operand, is_view)
    if (found := _centred(load)) is None:
        return cast(arrange(operand), DType.I32)
    guard, at = load.args[0], binding(load.value.op.axes, load.args[1:])
    levels = cast(arrange(under(guard, substitute(found.levels, at))), DType.I32)
    zero = substitute(found.zero, at)
    return select(guard, levels - (under(guard, zero) if zero.variables else zero), 0)


def pack_integers(product: Tensor, target: Target, is_weight: bool) -> Expr:
    """The right operand, packed. Weights become signed bytes, less a zero point. Anything else takes 16 bits."""
    op = product.op
    assert isinstance(op, Contract)
    zero = signed_zero(op.right, op.over) if is_weight else None
    if zero is None:
        return cast(as_matrix(product, cast(op.right, DType.I16), op.batch, op.over, target, DType.I16), DType.I32)
    levels = as_matrix(product, cast(op.right + zero, DType.I8), op.batch, op.over, target, DType.I8)
    return cast(levels, DType.I32) - zero


def takes_signed_bytes(target: Target) -> bool:
    """On the left of its dot product. Arm does, and x86 takes unsigned ones."""
    return target.multiplies_bytes and target.byte_products == "asimddp"


def suits_bytes(op: Contract, left_zero: Expr, target: Target) -> bool:
    """AVX2 and AVX-512 multiply bytes even without VNNI, but quickly only small ones, such as most after a ReLU.

    A picture's bytes start at zero too, but are not small. It is known by its few channels.
    """
    low_zero = left_zero.op == "const" and left_zero.value + 128 <= _LOW_ZERO
    mostly_small = low_zero and op.over[-1].extent.high > _PICTURE_CHANNELS
    return target.multiplies_bytes or (target.kind == "cpu" and target.vector_width >= 8 and mostly_small)


def multiply_bytes(product: Tensor, left_zero: Expr, right_zero: Expr, target: Target) -> None:
    """Write `sum(a * b)` as `sum((a + p) * (b + q)) - p * sum(b + q) - q * sum(a)`, with bytes in the first sum.

    The zero points are those of signed levels. The left operand has been arranged, and the right one is weights.
    """
    op = product.op
    assert isinstance(op, Contract)
    offset = left_zero + 128 * (not takes_signed_bytes(target))
    guard, centred, padding = op.left.args if op.left.op == "select" else (TRUE, op.left, op.left)
    shifted = ByteContract(op.axes, op.over, select(guard, centred + offset, padding + offset), op.right + right_zero)
    weights = pack_bytes(replace(product, op=shifted), target)
    correct_for_zeros(product, replace(shifted, right=weights), (offset, right_zero), op.left, op.over)


def pack_bytes(product: Tensor, target: Target) -> Expr:
    """The right operand of a ByteContract, from packed signed bytes."""
    op = product.op
    assert isinstance(op, ByteContract)
    return cast(as_matrix(product, cast(op.right, DType.I8), op.batch, op.over, target, DType.I8), DType.I32)


def correct_for_zeros(
    product: Tensor, op: ByteContract, zeros: tuple[Expr, Expr], centred_left: Expr, over: Sequence[Expr]
) -> None:
    """Make the product from `op`, whose operands are the product's plus `zeros`. `centred_left` runs along `over`."""
    sums = replace(product, op=op, name=f"{product.name}#bytes")

    def total(operand: Expr, over: Sequence[Expr], name: str) -> Expr:
        own = [axis for axis in op.axes if axis in operand.variables]
        tensor = reduce(
            "add",
            extents(own),
            extents(over),
            lambda i, r: substitute(operand, binding((*own, *over), (*i, *r))),
        )
        tensor.name = f"{product.name}#{name}"
        return tensor[own]

    body = sums[op.axes]
    for zero, other in zip(zeros, ((op.right, op.over, "column_sums"), (centred_left, over, "row_sums")), strict=True):
        body = body if zero.constant == 0 else body - zero * total(*other)
    if body.op == "load":
        product.op = sums.op
    else:
        product.op, product.origins = Map(op.axes, body), ()


def as_levels(operand: Expr, over: Sequence[Expr]) -> Levels | None:
    load = expand(operand, is_view)
    if (found := _centred(load)) is None or (zero := outside_sum(found.zero, load, over)) is None:
        return None
    at = binding(load.value.op.axes, load.args[1:])
    return Levels(under(load.args[0], substitute(found.levels, at)), load.args[0], zero)


def _centred(load: Expr) -> Dequantised | None:
    plain = load.op == "load" and type(load.value.op) is Map and load.dtype is DType.I32
    return as_dequantised(load.value.op.body) if plain else None


def signed_zero(operand: Expr, over: Sequence[Expr]) -> Expr | None:
    """An operand's zero point, were its levels signed. Merged siblings choose among theirs by the column."""

    def zero_of(e: Expr) -> Expr | None:
        if e.op == "select":
            test, then, otherwise = e.args[0], zero_of(e.args[1]), zero_of(e.args[2])
            if then is None or otherwise is None or not test.variables.isdisjoint(over):
                return None
            return branch(test, then, otherwise)
        if (found := _centred(e)) is None or (zero := outside_sum(found.zero, e, over)) is None:
            return None
        return zero - 128 * (found.levels.dtype is DType.U8)

    return zero_of(expand(operand, is_view))


def dequantise_late(graph: Graph) -> None:
    """Let elementwise work and windows dequantise what they read. Otherwise the producer would store the floats."""
    consumers = graph.consumers()
    static = static_tensors(consumers)
    for tensor, readers in consumers.items():
        op = tensor.op
        if tensor in static or type(op) is not Map or tensor.dtype is not DType.F32 or not as_dequantised(op.body):
            continue
        if tensor not in readers and all(map(_takes_expressions, readers)):
            for reader in readers:
                reader.op = reader.op.with_expressions(partial(expand, wanted={tensor}.__contains__))
                reader.origins = tuple(dict.fromkeys((*tensor.origins, *reader.origins)))


def _takes_expressions(reader: Tensor) -> bool:
    """Views and reductions along whole axes are known by being plain loads."""
    op = reader.op
    if isinstance(op, Reduce):
        return op.body.op != "load" or not all(i is ZERO or i.op == "variable" for i in op.body.args[1:])
    return type(op) is Map and not is_view(reader)
