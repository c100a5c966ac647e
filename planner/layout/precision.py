"""The type in which each tensor is stored. Arithmetic is always float32, so sums, norms and softmax lose nothing."""

from planner.ir.dtypes import DType
from planner.ir.expr import Expr
from planner.ir.graph import Graph, in_order, operands_of, static_tensors
from planner.ir.primitives import Attention, ByteContract, Contract, Map, Primitive, Reduce, RowTable, Sequential
from planner.ir.tensor import Tensor
from planner.layout.packing import uses_tensor_cores
from planner.target import Target

IN_HALVES = ("fp16", "fp8")
"""The precisions that store activations as halves."""


def resolve_precision(requested: str, target: Target) -> str:
    if requested == "fp8" and not (target.fp8 or target.emulates_fp8):
        return "fp16"
    if requested in ("auto", "tf32"):
        return "tf32" if target.tensor_cores else "fp32"
    return requested


def operand_type(product: Tensor, target: Target, precision: str) -> DType:
    """The type in which a Contract, an Attention or a Recurrence wants its operands."""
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
    if precision in IN_HALVES or (product.dtype is DType.F16 and target.tensor_cores and not exact):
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
    if precision in IN_HALVES:
        ranges = _ranges(tensors)
        for tensor in _activations(tensors, operands, ranges) - operands - kept - _scores(tensors, ranges):
            if tensor.dtype is DType.F32 and not tensor.full_range:
                tensor.stored_as = DType.F16


def within_halves(tensors: list[Tensor]) -> set[Tensor]:
    """Those that are expected to stay in half's range, whether or not a product reads them."""
    return _activations(tensors, set(), _ranges(tensors))


def _ranges(tensors: list[Tensor]) -> set[Tensor]:
    """The reductions from which a quantiser's scale follows: of magnitudes, or to both ends of the same tensor."""
    reductions = [(t, t.op.kind, t.op.body.loads) for t in tensors if isinstance(t.op, Reduce)]
    minimised = {load for _, kind, loads in reductions if kind == "min" for load in loads if load.dtype.is_float}
    found: set[Tensor] = set()
    for tensor, kind, loads in reductions:
        floats = [load for load in loads if load.dtype.is_float]
        if kind in ("min", "max") and len(floats) == 1:
            source = floats[0].value
            magnitudes = isinstance(source.op, Map) and source.op.body.op == "abs"
            if magnitudes or source in found or floats[0] in minimised:
                found.add(tensor)
    return found


def _scores(tensors: list[Tensor], ranges: set[Tensor]) -> set[Tensor]:
    """A softmax's or a row's maximum and the elementwise work before it, where a mask's huge numbers are harmless."""
    tops = [tensor for tensor in tensors if _is_row_maximum(tensor.op) and tensor not in ranges]
    before = in_order((source for top in tops for source in top.sources), lambda t: isinstance(t.op, Map))
    return {*tops, *(tensor for tensor in before if isinstance(tensor.op, Map))}


def _is_row_maximum(op: Primitive) -> bool:
    """Along whole axes or a row of a packed batch, unlike pooling."""
    if not isinstance(op, Reduce) or op.kind != "max":
        return False
    whole_axes = op.body.op == "load" and set(op.over) <= set(op.body.args[1:])
    return whole_axes or any(isinstance(load.value.op, RowTable) for load in op.body.loads)


def _activations(tensors: list[Tensor], operands: set[Tensor], ranges: set[Tensor]) -> set[Tensor]:
    """What follows from products and stays in half's range: not powers, scales, sums along an axis or of levels."""
    narrow: set[Tensor] = set()
    wide: set[Tensor] = set()
    unscaled: set[Tensor] = set()
    for tensor in tensors:
        op = tensor.op
        if tensor.dtype is DType.I32 and any(isinstance(t.op, Contract) for t in (tensor, *tensor.sources)):
            unscaled.add(tensor)
        elif isinstance(op, Contract | Attention) or tensor in operands:
            narrow.add(tensor)
        elif tensor.dtype is DType.F8_E8M0 or (
            isinstance(op, Map) and (_leaves_range(op.body) or not wide.isdisjoint(tensor.sources))
        ):
            wide.add(tensor)
        elif isinstance(op, Map) and not unscaled.isdisjoint(tensor.sources):
            (narrow if _applies_scale(op.body, unscaled) else unscaled).add(tensor)
        elif _keeps_scale(op) and tensor not in ranges and not narrow.isdisjoint(tensor.sources):
            narrow.add(tensor)
    return narrow


def _applies_scale(body: Expr, unscaled: set[Tensor]) -> bool:
    """Whether it is sums of levels, as floats, times something else."""
    has_sums = [any(load.value in unscaled for load in arg.loads) for arg in body.args]
    return body.op == "mul" and body.dtype.is_float and sum(has_sums) == 1


def _keeps_scale(op: Primitive) -> bool:
    """Elementwise work, pooling by the largest or least, and weighted windows."""
    return isinstance(op, Map) or (isinstance(op, Reduce) and (op.kind in ("min", "max") or op.body.op == "mul"))


def _leaves_range(body: Expr) -> bool:
    return body.op in ("exp", "pow") or (body.op == "mul" and body.args[0] is body.args[1])
