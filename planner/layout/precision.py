"""The type in which each tensor is stored. Arithmetic is always float32, so sums, norms and softmax lose nothing."""

from planner.ir.dtypes import DType
from planner.ir.expr import Expr
from planner.ir.graph import Graph, in_order, operands_of, static_tensors
from planner.ir.primitives import Attention, ByteContract, Contract, Map, Primitive, Reduce, RowTable, Sequential
from planner.ir.tensor import Tensor
from planner.layout.packing import uses_tensor_cores
from planner.target import Target


def resolve_precision(requested: str, target: Target) -> str:
    if requested in ("auto", "tf32"):
        return "tf32" if target.tensor_cores else "fp32"
    return requested


def operand_type(product: Tensor, target: Target, precision: str) -> DType:
    """The type in which a Contract or an Attention wants its operands."""
    op = product.op
    if isinstance(op, ByteContract):
        return op.types[0]
    if isinstance(op, Contract) and product.dtype is DType.I32:
        return DType.I16
    if isinstance(op, Contract) and uses_tensor_cores(target, DType.F8_E4M3) and all(map(_is_e4m3, op.expressions)):
        return DType.F8_E4M3
    if product.full_range:
        return DType.TF32 if target.tensor_cores else DType.F32
    # A file's own halves multiply exactly on tensor cores, but attention would round its softmax to halves there.
    exact = precision == "fp32" and isinstance(op, Attention)
    if precision == "fp16" or (product.dtype is DType.F16 and target.tensor_cores and not exact):
        return DType.F16
    return DType.TF32 if precision == "tf32" else DType.F32


def _is_e4m3(operand: Expr) -> bool:
    return operand.op == "load" and operand.value.dtype is DType.F8_E4M3


def choose_stored_types(graph: Graph, target: Target, precision: str) -> None:
    """Operands are rounded by the kernel that stores them: tensor cores would truncate, and that bias adds up."""
    tensors = graph.tensors()
    kept = {*graph.inputs, *graph.outputs.values(), *static_tensors(tensors)}
    kept.update(tensor for tensor in tensors if isinstance(tensor.op, Sequential))
    operands = set()
    # Where two products share an operand, the one that needs the full range has the last word.
    for tensor in sorted(tensors, key=lambda t: t.full_range):
        for operand in operands_of(tensor):
            if operand.op == "load" and operand.value not in kept and operand.value.dtype is DType.F32:
                operand.value.stored_as = operand_type(tensor, target, precision)
                operands.add(operand.value)
    if precision == "fp16":
        for tensor in _activations(tensors, operands) - operands - kept - _scores(tensors):
            if tensor.dtype is DType.F32 and not tensor.full_range:
                tensor.stored_as = DType.F16


def _scores(tensors: list[Tensor]) -> set[Tensor]:
    """A softmax's or a row's maximum and the elementwise work before it, where a mask's huge numbers are harmless."""
    tops = [tensor for tensor in tensors if _is_row_maximum(tensor.op)]
    before = in_order((source for top in tops for source in top.sources), lambda t: isinstance(t.op, Map))
    return {*tops, *(tensor for tensor in before if isinstance(tensor.op, Map))}


def _is_row_maximum(op: Primitive) -> bool:
    """Along whole axes or a row of a packed batch, unlike pooling."""
    if not isinstance(op, Reduce) or op.kind != "max":
        return False
    whole_axes = op.body.op == "load" and set(op.over) <= set(op.body.args[1:])
    return whole_axes or any(isinstance(load.value.op, RowTable) for load in op.body.loads)


def _activations(tensors: list[Tensor], operands: set[Tensor]) -> set[Tensor]:
    """What follows from products and stays in half's range: not powers, float8e8m0 scales or sums along an axis."""
    narrow: set[Tensor] = set()
    wide: set[Tensor] = set()
    for tensor in tensors:
        op = tensor.op
        if isinstance(op, Contract) and tensor.dtype is DType.I32:
            wide.add(tensor)
        elif isinstance(op, Contract | Attention) or tensor in operands:
            narrow.add(tensor)
        elif (
            tensor.dtype is DType.F8_E8M0
            or (isinstance(op, Map) and (_leaves_range(op.body) or not wide.isdisjoint(tensor.sources)))
            or (tensor.dtype is DType.I32 and any(isinstance(source.op, Contract) for source in tensor.sources))
        ):
            wide.add(tensor)
        elif _keeps_scale(op) and not narrow.isdisjoint(tensor.sources):
            narrow.add(tensor)
    return narrow


def _keeps_scale(op: Primitive) -> bool:
    """Elementwise work, pooling by the largest or least, and weighted windows."""
    return isinstance(op, Map) or (isinstance(op, Reduce) and (op.kind in ("min", "max") or op.body.op == "mul"))


def _leaves_range(body: Expr) -> bool:
    return body.op in ("exp", "pow") or (body.op == "mul" and body.args[0] is body.args[1])
