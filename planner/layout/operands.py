"""Brings the operands of products into the form that their kernels read: one load each, through any views.

Where that load would be slow, a Copy is put in front. The fuser usually turns it into one more store of its producer.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from planner.ir import index
from planner.ir.dtypes import DType
from planner.ir.expr import Expr
from planner.ir.graph import Graph, expand, is_view, static_tensors
from planner.ir.polynomial import content
from planner.ir.primitives import (
    Appended,
    Attention,
    ByteContract,
    Contract,
    Input,
    Recurrence,
    Reduce,
    Sequential,
)
from planner.ir.rewrite import branch
from planner.ir.scalar import cast
from planner.ir.shaping import stored_copy
from planner.ir.tensor import Tensor, extents
from planner.layout.integers import (
    Levels,
    as_levels,
    correct_for_zeros,
    from_bytes,
    multiply_bytes,
    pack_bytes,
    pack_integers,
    signed_zero,
    suits_bytes,
)
from planner.layout.order import in_memory_order
from planner.layout.packing import (
    VECTOR_BYTES,
    is_vectorisable,
    pack_weights,
    pack_window,
    packing_for,
    uses_tensor_cores,
)
from planner.layout.padding import padded, padded_load
from planner.layout.precision import operand_type
from planner.layout.quantised_weights import pack_quantised, read_tables_quantised
from planner.layout.recurrent import on_tensor_cores
from planner.layout.tied import read_tables_packed
from planner.layout.winograd import as_winograd
from planner.simplify.constants import is_static
from planner.target import Target

_WORTH_A_KERNEL = 1 << 14
"""Weights in a product from which a separate kernel to rearrange its input pays for itself."""
_FEW_CHANNELS = 16


def put_weights_right(graph: Graph) -> None:
    tensors = graph.tensors()
    static = static_tensors(tensors)
    for tensor in tensors:
        op = tensor.op
        if isinstance(op, Contract) and is_static(op.left, static) and not is_static(op.right, static):
            tensor.op = replace(op, left=op.right, right=op.left)


def arrange_operands(graph: Graph, target: Target, precision: str, by_winograd: dict[str, bool]) -> None:
    tensors = graph.tensors()
    arranger = _Arranger(graph, target, static_tensors(tensors), by_winograd)
    products = {tensor: tensor.op for tensor in tensors if isinstance(tensor.op, Contract)}
    for tensor in tensors:
        op = tensor.op
        if tensor in arranger.static:
            continue
        if isinstance(op, Contract) and tensor.dtype is DType.I32:
            if not (uses_tensor_cores(target, DType.I8) and arranger.byte_contract(tensor, op)):
                arranger.integer_contract(tensor, op)
        elif isinstance(op, Contract):
            arranger.contract(tensor, op, operand_type(tensor, target, precision))
        elif isinstance(op, Attention):
            arranger.attention(tensor, op, operand_type(tensor, target, precision))
        elif isinstance(op, Recurrence):
            tensor.op = on_tensor_cores(tensor, op, target, operand_type(tensor, target, precision), arranger.static)
        elif isinstance(op, Reduce) and op.body.op == "mul":
            data, weights = op.body.args
            if len(weights.variables) > 1 and weights.loads and is_static(weights, arranger.static):
                order = (*op.over, *in_memory_order(tensor, op.axes))
                tensor.op = replace(op, body=data * pack_window(tensor, weights, order))
    read_tables_packed(tensors, products, arranger.static)
    read_tables_quantised(tensors, products, arranger.static)


class _Arranger:
    def __init__(self, graph: Graph, target: Target, static: set[Tensor], by_winograd: dict[str, bool]) -> None:
        self.target, self.static, self.by_winograd = target, static, by_winograd
        self.user = {*graph.inputs, *graph.outputs.values()}
        self.user.update(tensor for tensor in graph.tensors() if isinstance(tensor.op, Sequential))
        self.copies: dict[tuple[Tensor, tuple[int, ...]], Tensor] = {}

    def contract(self, tensor: Tensor, op: Contract, wanted: DType) -> None:
        on_cpu, tensor_cores = self.target.kind == "cpu", uses_tensor_cores(self.target, wanted)
        if wanted is DType.F8_E4M3:
            op = ByteContract(op.axes, op.over, op.left, op.right, (wanted, wanted))
        width = 1 if on_cpu else VECTOR_BYTES // wanted.size if tensor_cores else 4
        large = index.product(extents((*op.over, *op.columns))).high >= _WORTH_A_KERNEL
        weighted = is_static(op.right, self.static)
        channels = op.over[-1].extent
        awkward = channels.high < _FEW_CHANNELS if on_cpu else content(channels) % width != 0
        if weighted and awkward and (len(op.over) > 1 or (large and not on_cpu)):
            op = padded(op, width, tensor.name) or op
        along, has_taps = op.over[-1:] if on_cpu else op.over, len(op.over) > 1
        left = self._operand(tensor, op.left, along, width, wanted, large or has_taps, contiguous=has_taps)
        op = replace(op, left=left)
        if on_cpu and weighted and wanted is DType.F32:
            op = as_winograd(tensor, op, self.target, self.by_winograd) or op
        tensor.op, packing = op, packing_for(self.target, wanted)
        if weighted and (quantised := pack_quantised(tensor, packing)) is not None:
            right = quantised
        elif weighted and (op.right.loads or on_cpu):
            right = pack_weights(tensor, op.batch, packing, wanted)
        else:
            along = op.over if tensor_cores else op.columns
            right = self._operand(tensor, op.right, along, width, wanted, large, contiguous=True)
        tensor.op = replace(op, right=right)

    def byte_contract(self, tensor: Tensor, op: Contract) -> bool:
        """Arrange an integer product for tensor cores, which take levels of either sign as they are stored."""
        weighted, has_taps = is_static(op.right, self.static), len(op.over) > 1
        left, right = as_levels(op.left, op.over), as_levels(op.right, op.over)
        right_zero = signed_zero(op.right, op.over) if weighted else right and right.zero
        if left is None or right_zero is None:
            return False
        large = index.product(extents((*op.over, *op.columns))).high >= _WORTH_A_KERNEL

        def arranged(levels: Levels) -> Expr:
            load = self._operand(tensor, levels.load, op.over, VECTOR_BYTES, levels.load.dtype, large or has_taps)
            return levels._replace(load=load).uncentred

        awkward = weighted and content(op.over[-1].extent) % VECTOR_BYTES and (has_taps or large)
        types = left.load.dtype, DType.I8 if weighted or right is None else right.load.dtype
        shifted = ByteContract(op.axes, op.over, left.load, op.right + right_zero, types)
        if awkward and not left.zero.variables and (copied := padded(shifted, VECTOR_BYTES, tensor.name, left.zero)):
            shifted = replace(copied, left=cast(copied.left, DType.I32))
        else:
            shifted = replace(shifted, left=arranged(left))
        if weighted or right is None:
            shifted = replace(shifted, right=pack_bytes(replace(tensor, op=shifted), self.target))
        else:
            shifted = replace(shifted, right=arranged(right))
        correct_for_zeros(tensor, shifted, (left.zero, right_zero), left.uncentred - left.zero, op.over)
        return True

    def integer_contract(self, tensor: Tensor, op: Contract) -> None:
        on_cpu, weighted = self.target.kind == "cpu", is_static(op.right, self.static)
        large = index.product(extents((*op.over, *op.columns))).high >= _WORTH_A_KERNEL
        width, has_taps = 1 if on_cpu else 4, len(op.over) > 1

        def arranged(operand: Expr, along: Sequence[Expr]) -> Expr:
            reader = partial(self._operand, tensor, along=along, width=width, wanted=DType.F32, large=large or has_taps)
            return from_bytes(operand, partial(reader, contiguous=True))

        few_channels = on_cpu and weighted and has_taps and op.over[-1].extent.high < _FEW_CHANNELS
        left = padded_load(op.left, {}, op.over[-1], f"{tensor.name}#padded", DType.I16) if few_channels else None
        left = arranged(op.left, op.over[-1:] if on_cpu else op.over) if left is None else cast(left, DType.I32)
        left_zero, right_zero = signed_zero(op.left, op.over), signed_zero(op.right, op.over)
        tensor.op = op = replace(op, left=left)
        if weighted and left_zero is not None and right_zero is not None and suits_bytes(op, left_zero, self.target):
            multiply_bytes(tensor, left_zero, right_zero, self.target)
            return
        packing = packing_for(self.target, DType.I16)
        right = pack_integers(tensor, packing, weighted) if weighted or on_cpu else arranged(op.right, op.columns)
        tensor.op = replace(op, right=right)

    def attention(self, tensor: Tensor, op: Attention, wanted: DType) -> None:
        fast = self.target.tensor_cores and uses_tensor_cores(self.target, wanted)
        width = VECTOR_BYTES // wanted.size if fast else 1
        query, key, value = (
            self._operand(tensor, operand, along, width, wanted, fast)
            for operand, along in ((op.query, op.depth), (op.key, op.depth), (op.value, op.column))
        )
        tensor.op = replace(op, query=query, key=key, value=value)

    def _operand(
        self,
        reader: Tensor,
        operand: Expr,
        along: Sequence[Expr],
        width: int,
        wanted: DType,
        large: bool,
        contiguous: bool = False,
    ) -> Expr:
        """The operand read through its views, or else from a copy in which the axes `along` are contiguous."""
        views: list[Tensor] = []
        load = expand(operand, is_view, views)
        stays = load.op != "load" or load.value in self.static or isinstance(load.value.op, Appended)
        if not stays and operand.op == "load" and along:
            source = load.value
            if width > 1:
                readable = is_vectorisable(load, along, width)
            else:
                stride = index.stride_along(source.address(load.args[1:]), along[-1])
                readable = stride is not None and (stride.constant == 1 or not contiguous)
            rounded = source not in self.user if source.dtype is DType.F32 else source.dtype is wanted
            typed = rounded or not uses_tensor_cores(self.target, wanted)
            if not (readable and typed) and (large or not isinstance(source.op, Input)):
                staged = self._copy(operand, along, wanted)
                if width == 1 or is_vectorisable(staged, along, width):
                    return staged
        reader.origins = (*(origin for view in views for origin in view.origins), *reader.origins)
        return load

    def _copy(self, load: Expr, along: Sequence[Expr], wanted: DType) -> Expr:
        source, at = load.value, load.args[1:]
        depth = {
            p: max((k for k, axis in enumerate(along) if axis in at[p].variables), default=-1)
            for p in range(source.rank)
        }
        order = tuple(sorted(source.order or range(source.rank), key=lambda p: depth[p]))
        if (source, order) not in self.copies:
            copy = self.copies[source, order] = stored_copy(source, order)
            copy.name = f"{source.name}#staged"
            if wanted is not DType.F32 and wanted.is_float:
                copy.dtype = copy.stored_as = DType.F32
        return branch(load.args[0], self.copies[source, order][at], 0)
