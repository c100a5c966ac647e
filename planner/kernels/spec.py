"""A kernel with the model taken out: parameters instead of tensors, addresses instead of indices.

Repeated layers have equal specs, so their source is written and compiled once. No name from the model gets this far.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from planner.fusion.bands import Lines
from planner.fusion.group import Kind
from planner.fusion.patches import Window
from planner.ir.dtypes import DType
from planner.ir.expr import Expr, const
from planner.ir.primitives import Primitive, Reduction, RowSymbols
from planner.ir.rewrite import substitute

Dims = Mapping[str, int]
"""A value for each symbol."""
_TYPICAL_PAST = 512
_NO_LINES = Lines(0, 0, None)


@dataclass(frozen=True)
class Parameter:
    """One pointer argument."""

    dtype: DType
    writes: bool = False
    constant: bool = False
    """A weight: no kernel of the run writes it, so it may be read before the previous kernel has finished."""
    state: bool = False
    """A cache, which lies in a region of its own."""
    row_table: bool = False
    """It tells where a packed batch's rows lie. No kernel writes it, so it may be read as early as a weight."""


@dataclass(frozen=True)
class Store:
    parameter: int
    address: Expr


@dataclass(frozen=True)
class Statement:
    """One component of a fused group: it computes `value` wherever `when` holds, and may store it.

    In `value`, a `read(guard, address)` names a parameter by position, and a `result` an earlier statement by id.
    """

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
class OverflowReport:
    """How a kernel reports that it has rounded a finite value to a half's infinity. All are positions of parameters."""

    results: tuple[int, ...]
    """Those whose stores are checked."""
    status: int
    code: int
    """A weight that holds what to store in the status."""


@dataclass(frozen=True)
class RowRanges:
    """Where attention finds the rows of a packed batch. Its `row` and its keys then run over one of those."""

    own: RowSymbols
    tokens: Expr
    starts: int
    owners: int
    """With `starts`, the parameters that hold each row's first token and each token's row."""
    slots: int | None = None
    pasts: int | None = None
    """With caches, those that hold each row's `own.slot` and `own.past`."""


@dataclass(frozen=True)
class Stage:
    """One of the kernels that a kernel of bands or patches is made of."""

    spec: "Spec"
    arguments: tuple[int | None, ...]
    """For each of its parameters, that of the whole kernel, or None for the result that it passes on or is passed."""
    lines: Lines = _NO_LINES
    held: int = 0
    """In bands, the most lines of its result that one pass needs."""


@dataclass(frozen=True)
class Spec:
    kind: Kind
    parameters: tuple[Parameter, ...]
    statements: tuple[Statement, ...]
    batch: Expr
    row: Expr
    column: Expr
    """With `batch` and `row`, the variables that statements are written in. The column is the innermost."""
    over: tuple[Expr, ...] = ()
    """The variables of a window; a contraction's depth; or attention's position and depth."""
    row_shape: tuple[Expr, ...] = ()
    """The extents of the axes that were flattened into the `row` of a loop or a window."""
    depth_shape: tuple[Expr, ...] = ()
    """The extents of the axes that were flattened into a contraction's depth, such as 3, 3 and the channels."""
    operands: tuple[Expr, ...] = ()
    """The root's expressions, in the order of its primitive's fields."""
    operand_type: DType = DType.F32
    right_type: DType = DType.F32
    """A product's right operand has the same type, but that one of bytes may differ in sign."""
    packed: bool = False
    """Whether the right operand may be read past its last column, up to the edge of its packing."""
    row_factor: Expr | None = None
    """What a contraction's sums are multiplied by, in terms of the `SQUARES` of their row of the left operand."""
    winograd: tuple[Expr, ...] = ()
    """The image's height and width, if the contraction is in Winograd's form."""
    zero_if_masked: bool = False
    overflow: OverflowReport | None = None
    ranges: RowRanges | None = None
    relaxed: bool = False
    """Whether approximate instructions may be used, because the precision allows it and results have 11 bits."""
    whole_regions: bool = False
    """Whether the weights are passed as one buffer, the caches as another, and all other tensors as a third."""
    symbols: tuple[str, ...] = ()
    """The symbols whose values the parameter at position `sizes` holds, in order."""
    sizes: int = 0
    root: Primitive | None = None
    """An unfusable primitive, with its loads turned into reads."""
    keeps_stages: bool = False
    """Whether the plan also has each of the `stages` as a kernel, so that the tuner can time both forms."""
    stages: tuple[Stage, ...] = ()
    """A kernel of bands has these for statements. Its `batch` is the image, and its `row` the last stage's line."""
    bands: int = 0
    """In an image, if it is the only one."""
    window: Window | None = None
    """A kernel of patches has `stages` too, and the last one's axes. One of them may be this window."""

    @property
    def row_count(self) -> Expr:
        """The values of `row` in all, for one value of `batch`."""
        return self.ranges.tokens if self.ranges else self.row.extent

    def on_average(self, size: Expr) -> Expr:
        """A size that may depend on a packed row's length, for a row of the mean length and a typical past."""
        if self.ranges is None:
            return size
        own = self.ranges.own
        past = const(min(own.past.high // 2, _TYPICAL_PAST))
        return substitute(size, {own.count: self.ranges.tokens // own.rows, own.past: past})

    @property
    def expressions(self) -> list[Expr]:
        values = [statement.value for statement in self.statements if statement.value is not None]
        addresses = [store.address for statement in self.statements for store in statement.stores]
        return [*self.operands, *values, *addresses, *(statement.when for statement in self.statements)]

    @property
    def stores_only_e4m3(self) -> bool:
        """Whether every result is rounded to four bits."""
        stores = (store for statement in self.statements for store in statement.stores)
        return all(self.parameters[store.parameter].dtype is DType.F8_E4M3 for store in stores)

    def may_exceed_half(self, operand: Expr) -> bool:
        """False for halves, and for weights, which the planner has measured."""
        stored = [self.parameters[read.value] for read in operand.loads if read.op == "read"]
        return not (all(p.constant for p in stored) or (operand.op == "read" and stored[-1].dtype is DType.F16))
