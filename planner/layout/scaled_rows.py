"""Moves a scaling of a narrow product's input into its loads, as after squeeze and excite.

Such a product takes its rows through registers and reads each element once, so the scaling needs no pass of its own.
"""

from dataclasses import replace

from planner.ir import index
from planner.ir.dtypes import DType
from planner.ir.graph import Graph, expand, in_order, static_tensors
from planner.ir.primitives import Contract, Map
from planner.ir.tensor import Tensor, extents
from planner.layout.packing import VECTOR_BYTES, is_narrow, is_vectorisable
from planner.layout.precision import operand_type
from planner.simplify.constants import is_static
from planner.target import Target


def scale_rows_in_loads(graph: Graph, target: Target, precision: str) -> None:
    readers = graph.consumers()
    static = static_tensors(readers)
    for tensor in readers:
        op = tensor.op
        if type(op) is not Contract or op.batch or op.left.op != "load" or op.right.op != "load":
            continue
        scaled, wanted = op.left.value, operand_type(tensor, target, precision)
        sizes = (index.product(extents(axes)) for axes in (op.over, op.columns))
        if len(readers[scaled]) > 1 or not _is_scaling(scaled) or not is_narrow(target, wanted, *sizes):
            continue
        left = expand(op.left, {scaled}.__contains__)
        in_pieces = all(is_vectorisable(load, op.over, VECTOR_BYTES // wanted.size) for load in left.loads)
        if in_pieces and len(op.over) == 1 and is_static(op.right, static):
            tensor.op, tensor.origins = replace(op, left=left), (*scaled.origins, *tensor.origins)


def _is_scaling(tensor: Tensor) -> bool:
    """Whether it is a tensor times a smaller one made from it, which its producer therefore cannot apply."""
    if type(op := tensor.op) is not Map or op.body.op != "mul" or tensor.dtype is not DType.F32:
        return False
    if any(factor.op != "load" for factor in op.body.args):
        return False
    scales, whole = sorted((factor.value for factor in op.body.args), key=lambda factor: factor.size.high)
    return scales.size.high < whole.size.high and whole in in_order([scales], lambda t: t.size.high < whole.size.high)
