"""Packs a recurrent layer's weights for the body that keeps them on chip, and multiplies on tensor cores.

They lie as [direction][tile of units][slice of the depth][gate][thread], and a thread's sixteen bytes are its share of
the left operand of one `mma.sync`. So any part of them goes into registers or shared memory with no rearranging.
"""

from planner.ir import index
from planner.ir.dtypes import DType
from planner.ir.expr import Expr, const, variable
from planner.ir.graph import expand
from planner.ir.primitives import Copy, Recurrence, TensorCoreRecurrence, carried
from planner.ir.rewrite import binding, branch, replace, substitute
from planner.ir.scalar import equal, less, select
from planner.ir.tensor import Tensor, axes_for, extents
from planner.layout.packing import uses_tensor_cores
from planner.simplify.constants import is_static
from planner.target import Target

TILE_UNITS = 16
SLICE_BYTES = 32
"""With `TILE_UNITS`, the rows and the depth of one matrix instruction."""
_MOST_UNITS = 2048
_SLICE_MULTIPLE = 4
"""The depth is padded, so that up to so many warps can share it evenly."""


def depth_slices(units: int, operand: DType) -> int:
    return -(-units * operand.size // (SLICE_BYTES * _SLICE_MULTIPLE)) * _SLICE_MULTIPLE


def on_tensor_cores(tensor: Tensor, op: Recurrence, target: Target, operand: DType, static: set[Tensor]) -> Recurrence:
    """The same recurrence over packed weights, or `op` itself where the body does not apply."""
    _, *batch, _, unit = op.axes
    suited = target.clusters and uses_tensor_cores(target, operand) and tensor.dtype is DType.F32
    if not suited or not 1 < unit.extent.high <= _MOST_UNITS:
        return op
    matrices, step = _for_all_phases(op)
    if not all(matrix.loads and is_static(matrix, static) for matrix in matrices):
        return op
    gate, other, units = variable("r0", len(matrices)), op.over[1], int(unit.extent)
    ways = [axis for axis in batch if any(axis in matrix.variables for matrix in matrices)]
    per_word = 4 // operand.size
    tiles = index.ceil_div(unit.extent, TILE_UNITS)
    axes = axes_for((*extents(ways), tiles, depth_slices(units, operand), len(matrices), 8, 4, 2, 2, per_word))
    *way, tile, piece, own_gate, line, pair, word, lower, element = axes
    own_unit, own_other = tile * TILE_UNITS + lower * 8 + line, ((piece * 4 + pair) * 2 + word) * per_word + element
    weight = _chosen(
        own_gate, [substitute(m, binding((*ways, unit, other), (*way, own_unit, own_other))) for m in matrices]
    )
    body = expand(branch(less(own_unit, units) & less(own_other, units), weight, 0), lambda t: isinstance(t.op, Copy))
    name = max((load.value for load in body.loads), key=lambda t: t.size.high, default=tensor).name
    packed = Tensor(extents(axes), DType.F32, Copy(axes, body), f"{name}#packed", order=tuple(range(len(axes))))
    packed.stored_as = operand
    words = other // per_word
    place = (unit // TILE_UNITS, words // 8, gate, unit % 8, words // 2 % 4, words % 2, unit // 8 % 2, other % per_word)
    return TensorCoreRecurrence(op.axes, op.axis, (gate, other), op.initial, packed[(*ways, *place)], step)


def _for_all_phases(op: Recurrence) -> tuple[list[Expr], Expr]:
    """The distinct gates' weights of all phases, and a step that takes the sums of its own phase from among those."""
    time, gate, dtype = op.axes[0], op.over[0], op.step.dtype
    matrices: dict[Expr, int] = {}
    sums = {}
    for number in range(int(gate.extent)):
        at = [binding((time, gate), (const(phase + 1), const(number))) for phase in range(op.phases)]
        places = [matrices.setdefault(substitute(op.weight, values), len(matrices)) for values in at]
        sums[carried("gate", number, dtype)] = _chosen(
            (time - 1) % op.phases, [carried("gate", p, dtype) for p in places]
        )
    return list(matrices), replace(op.step, sums)


def _chosen(position: Expr, values: list[Expr]) -> Expr:
    result = values[-1]
    for number, value in enumerate(values[:-1]):
        result = select(equal(position, number), value, result)
    return result
