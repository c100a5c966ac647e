"""Brings the operands of products into the form that their kernels read: one load each, through any views.

Where that load would be slow, a Copy is put in front. The fuser usually turns it into one more store of its producer.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from planner.ir import index
from planner.ir.dtypes import DType
from planner.ir.expr import ZERO, Expr, const, variable
from planner.ir.graph import Graph, expand, is_view, static_tensors
from planner.ir.polynomial import content
from planner.ir.primitives import Appended, Attention, Contract, Copy, Input, Reduce, Sequential
from planner.ir.rewrite import binding, branch, substitute
from planner.ir.scalar import cast, less
from planner.ir.shaping import stored_copy
from planner.ir.tensor import Tensor, axes_for, extents
from planner.layout.integers import from_bytes, multiply_bytes, pack_integers, signed_zero, suits_bytes
from planner.layout.order import in_memory_order, sorted_by_stride
from planner.layout.packing import VECTOR_BYTES, pack_weights, pack_window, uses_tensor_cores
from planner.layout.precision import operand_type
from planner.layout.quantised_weights import pack_quantised, read_tables_quantised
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


def arrange_operands(graph: Graph, target: Target, precision: str, winograd_tiles: dict[str, int]) -> None:
    tensors = graph.tensors()
    arranger = _Arranger(graph, target, static_tensors(tensors), winograd_tiles)
    products = {tensor: tensor.op for tensor in tensors if isinstance(tensor.op, Contract)}
    for tensor in tensors:
        op = tensor.op
        if tensor in arranger.static:
            continue
        if isinstance(op, Contract) and tensor.dtype is DType.I32:
            arranger.integer_contract(tensor, op)
        elif isinstance(op, Contract):
            arranger.contract(tensor, op, operand_type(tensor, target, precision))
        elif isinstance(op, Attention):
            arranger.attention(tensor, op, operand_type(tensor, target, precision))
        elif isinstance(op, Reduce) and op.body.op == "mul":
            data, weights = op.body.args
            if len(weights.variables) > 1 and weights.loads and is_static(weights, arranger.static):
                order = (*op.over, *in_memory_order(tensor, op.axes))
                tensor.op = replace(op, body=data * pack_window(tensor, weights, order))
    read_tables_packed(tensors, products, arranger.static)
    if target.few_bits:
        read_tables_quantised(tensors, products, arranger.static)


def is_vectorisable(load: Expr, axes: Sequence[Expr], width: int) -> bool:
    """Whether each run of `width` steps along the flattened `axes` is one aligned piece of memory, under one guard."""
    size = index.product(extents(axes))
    if load.op != "load" or content(size) % width:
        return False
    lane = variable("lane", width)
    moved = substitute(
        load, binding(axes, index.unflatten(variable("run", size // width) * width + lane, extents(axes)))
    )
    if moved.op != "load":
        return False
    start = moved.value.address(moved.args[1:]) - lane
    return lane not in start.variables and lane not in moved.args[0].variables and content(start) % width == 0


class _Arranger:
    def __init__(self, graph: Graph, target: Target, static: set[Tensor], winograd_tiles: dict[str, int]) -> None:
        self.target, self.static, self.winograd_tiles = target, static, winograd_tiles
        self.user = {*graph.inputs, *graph.outputs.values()}
        self.user.update(tensor for tensor in graph.tensors() if isinstance(tensor.op, Sequential))
        self.copies: dict[tuple[Tensor, tuple[int, ...]], Tensor] = {}

    def contract(self, tensor: Tensor, op: Contract, wanted: DType) -> None:
        on_cpu, tensor_cores = self.target.kind == "cpu", uses_tensor_cores(self.target, wanted)
        width = 1 if on_cpu else VECTOR_BYTES // wanted.size if tensor_cores else 4
        large = index.product(extents((*op.over, *op.columns))).high >= _WORTH_A_KERNEL
        weighted = is_static(op.right, self.static)
        channels = op.over[-1].extent
        awkward = channels.high < _FEW_CHANNELS if on_cpu else content(channels) % width != 0
        if weighted and awkward and (len(op.over) > 1 or (large and not on_cpu)):
            op = _padded(op, width, tensor.name) or op
        along, has_taps = op.over[-1:] if on_cpu else op.over, len(op.over) > 1
        left = self._operand(tensor, op.left, along, width, wanted, large or has_taps, contiguous=has_taps)
        op = replace(op, left=left)
        if on_cpu and weighted and wanted is DType.F32:
            op = as_winograd(tensor, op, self.target, self.winograd_tiles) or op
        tensor.op = op
        if weighted and self.target.few_bits and (quantised := pack_quantised(tensor, self.target)) is not None:
            right = quantised
        elif weighted and (op.right.loads or on_cpu):
            right = pack_weights(tensor, op.batch, self.target, wanted)
        else:
            along = op.over if tensor_cores else op.columns
            right = self._operand(tensor, op.right, along, width, wanted, large, contiguous=True)
        tensor.op = replace(op, right=right)

    def integer_contract(self, tensor: Tensor, op: Contract) -> None:
        on_cpu, weighted = self.target.kind == "cpu", is_static(op.right, self.static)
        large = index.product(extents((*op.over, *op.columns))).high >= _WORTH_A_KERNEL
        width, has_taps = 1 if on_cpu else 4, len(op.over) > 1

        def arranged(operand: Expr, along: Sequence[Expr]) -> Expr:
            reader = partial(self._operand, tensor, along=along, width=width, wanted=DType.F32, large=large or has_taps)
            return from_bytes(operand, partial(reader, contiguous=True))

        few_channels = on_cpu and weighted and has_taps and op.over[-1].extent.high < _FEW_CHANNELS
        left = _padded_load(op.left, {}, op.over[-1], f"{tensor.name}#padded", DType.I16) if few_channels else None
        left = arranged(op.left, op.over[-1:] if on_cpu else op.over) if left is None else cast(left, DType.I32)
        left_zero, right_zero = signed_zero(op.left, op.over), signed_zero(op.right, op.over)
        tensor.op = op = replace(op, left=left)
        if weighted and left_zero is not None and right_zero is not None and suits_bytes(op, left_zero, self.target):
            multiply_bytes(tensor, left_zero, right_zero, self.target)
            return
        right = pack_integers(tensor, self.target, weighted) if weighted or on_cpu else arranged(op.right, op.columns)
        tensor.op = replace(op, right=right)

    def attention(self, tensor: Tensor, op: Attention, wanted: DType) -> None:
        fast = uses_tensor_cores(self.target, wanted)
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
            if wanted is not DType.F32:
                copy.dtype = copy.stored_as = DType.F32
        return branch(load.args[0], self.copies[source, order][at], 0)


def _padded(op: Contract, width: int, name: str) -> Contract | None:
    """The same product over a channels-last copy of its input with the padding written out, so reads need no guard.

    Channels are filled up to a whole vector. An image's three fill half of one, and then taps are read in pairs.
    """
    channels = op.over[-1].extent
    choices = [(*extents(op.over[:-1]), index.ceil_div(channels, width) * width)]
    if len(op.over) > 1 and 2 * channels.high <= width:
        choices.insert(0, (*extents(op.over[:-2]), index.ceil_div(op.over[-2].extent, 2) * 2, const(width // 2)))
    for sizes in choices:
        over = axes_for(sizes, "r")
        moved = binding(op.over, over)
        left = _padded_load(op.left, moved, over[-1], f"{name}#padded")
        if left is not None and (width == 1 or is_vectorisable(left, over, width)):
            right = substitute(op.right, moved)
            for old, new in moved.items():
                right = branch(less(new, old.extent), right, 0)
            return replace(op, over=over, left=left, right=right)
    return None


def _padded_load(
    load: Expr, moved: dict[Expr, Expr], channel: Expr, name: str, dtype: DType = DType.F32
) -> Expr | None:
    if load.op != "load" or len(load.loads) > 1:
        return None
    source = load.value
    inside = source.padded(load.args[1:])
    at = [substitute(position, moved) for position in load.args[1:]]
    tops = [index.greatest(position) for position in at]
    if inside is not load or any(top is None for top in tops):
        return None
    starts = [const(min(position.low, 0)) for position in at]
    shape = [top - start + 1 for top, start in zip(tops, starts, strict=True) if top is not None]
    axes = axes_for(source.shape)
    order = sorted(sorted_by_stride(source.address(axes), axes), key=lambda p: channel in at[p].variables)
    if len(order) > 2 and shape[order[-2]] is not ZERO:
        shape[order[-2]] = index.ceil_div(shape[order[-2]], 2) * 2
    axes = axes_for(shape)
    body = source.padded([axis + start for axis, start in zip(axes, starts, strict=True)])
    copy = Tensor(extents(axes), dtype, Copy(axes, cast(body, dtype)), name, order=tuple(order))
    return copy[[position - start for position, start in zip(at, starts, strict=True)]]
