"""Packs weights into the form that each kind of device reads fastest. The prepare stage does the work."""

import dataclasses
from collections.abc import Sequence

from planner.ir import index
from planner.ir.dtypes import DType
from planner.ir.expr import TRUE, Expr, variable
from planner.ir.graph import expand
from planner.ir.polynomial import content
from planner.ir.primitives import ByteContract, Contract, Copy, Map
from planner.ir.rewrite import binding, branch, replace, substitute
from planner.ir.scalar import less
from planner.ir.tensor import Tensor, axes_for, extents
from planner.target import Target

VECTOR_BYTES = 16
"""What one GPU thread moves at once."""
_FIRST_CAPABILITY = {DType.F16: 75, DType.I8: 75, DType.U8: 75, DType.TF32: 80, DType.F8_E4M3: 89}


def panel_width(target: Target) -> int:
    """Columns in a CPU's register tile."""
    return 2 * target.vector_width


def tile_rows(target: Target) -> int:
    """Rows in a CPU's register tile."""
    return 6 if target.vector_registers < 32 else 8


def uses_tensor_cores(target: Target, operand: DType) -> bool:
    """Whether a product of such operands runs on them. Attention also needs `target.tensor_cores`."""
    return operand in _FIRST_CAPABILITY and target.capability >= _FIRST_CAPABILITY[operand]


def packing_for(target: Target, operand: DType) -> Target:
    """The device for which such operands are packed: any GPU, unless tensor cores multiply them."""
    return target if uses_tensor_cores(target, operand) else dataclasses.replace(target, capability=0)


def is_narrow(target: Target, operands: DType, depth: Expr, columns: Expr) -> bool:
    """Whether all of a product's weights can stay in a block's shared memory, beside another block's."""
    if target.capability != 90 or operands not in (DType.F16, DType.TF32) or not (depth.constant and columns.constant):
        return False
    line, wide = int(depth) * operands.size, narrow_width(columns)
    return line <= 1152 and wide <= 128 and line * wide <= 72 << 10


def narrow_width(columns: Expr) -> int:
    """The columns that a narrow product computes, of which the last may be spare."""
    return -(-columns.high // 32) * 32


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


def pack_weights(product: Tensor, batch: Sequence[Expr], target: Target, stored_as: DType) -> Expr:
    """The right operand of a Contract, in terms of packed weights."""
    op = product.op
    assert isinstance(op, Contract)
    over = op.right_depth
    weights, stored_as = _part_to_pack(op.right, {*over, *op.columns}, stored_as)
    whole = expand(op.right, _is_elementwise) if stored_as.is_integer else op.right
    return replace(whole, {weights: as_matrix(product, weights, batch, over, target, stored_as)})


def as_matrix(
    product: Tensor, weights: Expr, batch: Sequence[Expr], over: Sequence[Expr], target: Target, stored_as: DType
) -> Expr:
    """A load that equals `weights`, from a packed tensor whose padding is zero.

    CPU: panels of [depth][a register tile's columns], where an integer product has 2 or 4 depths side by side.
    Tensor cores: [column][depth]. Other GPUs: [depth][column].
    """
    op = product.op
    assert isinstance(op, Contract)
    depth, width = index.product(extents(over)), index.product(extents(op.columns))
    k, n = index.flatten(over, extents(over)), index.flatten(op.columns, extents(op.columns))
    outer = extents(batch)
    if target.kind == "cpu" and product.dtype is DType.I32:
        panel, group = panel_width(target), 4 if isinstance(op, ByteContract) else 2
        axes = axes_for((*outer, index.ceil_div(width, panel), index.ceil_div(depth, group), panel, group))
        at = [n // panel, k // group, n % panel, k % group]
        k_packed, n_packed = axes[-3] * group + axes[-1], axes[-4] * panel + axes[-2]
    elif target.kind == "cpu":
        panel = panel_width(target)
        axes = axes_for((*outer, index.ceil_div(width, panel), depth, panel))
        at, k_packed, n_packed = [n // panel, k, n % panel], axes[-2], axes[-3] * panel + axes[-1]
    elif target.capability and stored_as is not DType.F32:
        piece = VECTOR_BYTES if isinstance(op, ByteContract) else VECTOR_BYTES // 2
        axes = axes_for((*outer, width, _round_up(depth, piece)))
        at, k_packed, n_packed = [n, k], axes[-1], axes[-2]
    else:
        axes = axes_for((*outer, depth, _round_up(width, 4)))
        at, k_packed, n_packed = [k, n], axes[-2], axes[-1]
    original = (
        *axes[: len(outer)],
        *index.unflatten(k_packed, extents(over)),
        *index.unflatten(n_packed, extents(op.columns)),
    )
    element = substitute(weights, binding((*batch, *over, *op.columns), original))
    body = branch(less(k_packed, depth) & less(n_packed, width), element, 0)
    return _packed(product, weights, axes, body, stored_as)[(*batch, *at)]


def pack_window(owner: Tensor, weights: Expr, order: Sequence[Expr]) -> Expr:
    """The weights of a depthwise window, as a load from a table whose axes are in the given order."""
    part, stored_as = _part_to_pack(weights, set(order), weights.dtype)
    whole = expand(weights, _is_elementwise) if part is not weights else weights
    used = [axis for axis in order if axis in part.variables]
    axes = axes_for(extents(used))
    return replace(whole, {part: _packed(owner, part, axes, substitute(part, binding(used, axes)), stored_as)[used]})


def stays_bytes(weights: Expr) -> bool:
    return _part_to_pack(weights, set(weights.variables), DType.F32)[1].is_integer


def _part_to_pack(weights: Expr, axes: set[Expr], stored_as: DType) -> tuple[Expr, DType]:
    """Weights that are dequantised from bytes stay bytes: the kernel dequantises them as it reads."""
    spanned = weights.variables & axes
    for load in expand(weights, _is_elementwise).loads:
        if load.dtype in (DType.I8, DType.U8) and load.args[0] is TRUE and spanned <= load.variables:
            return load, load.dtype
    return weights, stored_as


def _is_elementwise(tensor: Tensor) -> bool:
    return isinstance(tensor.op, Map) and len(tensor.op.body.loads) <= 3


def _packed(owner: Tensor, weights: Expr, axes: tuple[Expr, ...], body: Expr, stored_as: DType) -> Tensor:
    body = expand(body, lambda t: isinstance(t.op, Copy))
    largest = max((load.value for load in weights.loads), key=lambda t: t.size.high, default=owner)
    packed = Tensor(
        extents(axes), weights.dtype, Copy(axes, body), f"{largest.name}#packed", order=tuple(range(len(axes)))
    )
    packed.stored_as = stored_as
    return packed


def _round_up(size: Expr, unit: int) -> Expr:
    return index.ceil_div(size, unit) * unit
