"""A kernel with the model taken out: slots instead of tensors, addresses instead of indices.

Repeated layers have equal specs, so their source is written and compiled once. No name from the model gets this far.
"""

from dataclasses import dataclass

from planner.fusion.group import Kind
from planner.ir.dtypes import DType
from planner.ir.expr import Expr
from planner.ir.primitives import Primitive, Reduction


@dataclass(frozen=True)
class Slot:
    """One pointer argument."""

    dtype: DType
    writes: bool = False
    constant: bool = False
    """A weight: no kernel of the run writes it, so it may be read before the previous kernel has finished."""


@dataclass(frozen=True)
class Store:
    slot: int
    address: Expr


@dataclass(frozen=True)
class Step:
    """One component. In `value`, `read(guard, address)` has a slot as its value, and `result` an earlier step's id."""

    id: int
    label: str
    dtype: DType
    value: Expr | None
    tile: int
    when: Expr
    stores: tuple[Store, ...]
    reduction: Reduction | None
    per_row: bool


@dataclass(frozen=True)
class Spec:
    kind: Kind
    slots: tuple[Slot, ...]
    steps: tuple[Step, ...]
    batch: Expr
    row: Expr
    column: Expr
    """With `batch` and `row`, the variables that the steps are written in. The column is the innermost."""
    over: tuple[Expr, ...] = ()
    """The variables of a window; a contraction's depth; or attention's position and depth."""
    runs: tuple[Expr, ...] = ()
    """The extents of the axes that were flattened into a window's `row`, or into a contraction's depth."""
    operands: tuple[Expr, ...] = ()
    """The root's expressions, in the order of its primitive's fields."""
    operand_type: DType = DType.F32
    packed: bool = False
    """Whether the right operand may be read past its last column, up to the edge of its packing."""
    winograd: tuple[Expr, ...] = ()
    """The image's height and width, if the contraction is in Winograd's form. Its points are `over[1]`."""
    zero_if_masked: bool = False
    relaxed: bool = False
    """Whether every result is rounded to 11 bits, so that approximate instructions make no difference."""
    whole_regions: bool = False
    """Whether the weights are passed as one buffer, and all other tensors as another."""
    root: Primitive | None = None
    """An unfusable primitive, with its loads turned into reads."""

    @property
    def expressions(self) -> list[Expr]:
        values = [step.value for step in self.steps if step.value is not None]
        addresses = [store.address for step in self.steps for store in step.stores]
        return [*self.operands, *values, *addresses, *(step.when for step in self.steps)]
