"""The few primitives onto which every operator is lowered.

Each says what the element at `axes` is. A primitive's variables are its own: they mean nothing outside it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from typing import Any, ClassVar, Literal, Self

import numpy as np

from planner.ir.dtypes import DType
from planner.ir.expr import ZERO, Expr, const, node

Reduction = Literal["add", "mul", "min", "max"]


@dataclass(frozen=True, eq=False)
class Primitive:
    @classmethod
    @cache
    def _expression_fields(cls) -> list[str]:
        return [own.name for own in fields(cls) if own.type is Expr]

    @cached_property
    def expressions(self) -> tuple[Expr, ...]:
        return tuple(getattr(self, name) for name in self._expression_fields())

    @property
    def inner_extents(self) -> tuple[Expr, ...]:
        """Those of `over`, in a primitive that runs over more variables than its axes."""
        return tuple(axis.extent for axis in getattr(self, "over", ()))

    def with_expressions(self, change: Callable[[Expr], Expr]) -> Self:
        """A copy with every expression changed. The result must mean the same."""
        changed: dict[str, Any] = {name: change(getattr(self, name)) for name in self._expression_fields()}
        return self if tuple(changed.values()) == self.expressions else replace(self, **changed)


@dataclass(frozen=True, eq=False)
class Input(Primitive):
    examples: dict[int | None, int] = field(default_factory=dict)
    """For a column that must hold a known category, one of those. The key None stands for all columns."""


@dataclass(frozen=True, eq=False)
class RowTable(Input):
    """A vector that tells where a packed batch's rows lie. Reading it within its bound needs no guard."""


@dataclass(frozen=True, eq=False)
class Constant(Primitive):
    array: np.ndarray[Any, Any]


@dataclass(frozen=True, eq=False)
class Items(Primitive):
    """One of ONNX's sequences, whose tensors are known when planning. Only the import meets one."""

    tensors: tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Computed(Primitive):
    axes: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Map(Computed):
    """An expression of the indices: elementwise work, every layout operator, pad, gather, resize."""

    body: Expr


@dataclass(frozen=True, eq=False)
class Reshape(Map):
    """A Map that keeps the row-major order of its one source."""


@dataclass(frozen=True, eq=False)
class Extreme(Reshape):
    """One end of DynamicQuantizeLinear's range: a scalar, from a reduction over all rows of a request."""

    kind: Reduction


@dataclass(frozen=True, eq=False)
class Copy(Map):
    """A Map that must be stored, because a kernel needs its source in another layout or type."""


@dataclass(frozen=True, eq=False)
class Appended(Copy):
    """A cache, once the elements of `body` are stored in it. The rest stays as earlier runs left it.

    `axes` are those of the new elements, not of the cache. Each goes to `slot` on axis 0 and `position` on `axis`.
    """

    axis: int
    slot: Expr
    position: Expr

    @property
    def place(self) -> tuple[Expr, ...]:
        return self.slot, *self.axes[1 : self.axis], self.position, *self.axes[self.axis + 1 :]


@dataclass(frozen=True, eq=False)
class Concat(Map):
    """A Map whose parts can instead be written straight into it."""

    axis: int
    starts: tuple[Expr, ...]
    """Where each part starts along `axis`, and then where the last one ends."""


@dataclass(frozen=True, eq=False)
class Reduce(Computed):
    """`body`, combined over all values of `over`."""

    over: tuple[Expr, ...]
    kind: Reduction
    body: Expr


@dataclass(frozen=True, eq=False)
class StripMoments(Computed):
    """The mean and the standard deviation of `body` over `over`, along the last of `axes`. See `moments.py`.

    Only the layout makes these, so the interpreter never meets one.
    """

    over: tuple[Expr]
    body: Expr


@dataclass(frozen=True, eq=False)
class Contract(Computed):
    """The float32 sum of `left * right` over `over`: matrix products, and convolution as an implicit one.

    Put the axis that is contiguous in memory last in `over`. In an int32 tensor the sum is exact, and both operands
    lie within 255 of zero. Only `simplify/integers.py` makes those.
    """

    over: tuple[Expr, ...]
    left: Expr
    right: Expr

    @property
    def batch(self) -> tuple[Expr, ...]:
        return tuple(axis for axis in self.axes if axis in self.left.variables and axis in self.right.variables)

    @property
    def rows(self) -> tuple[Expr, ...]:
        return tuple(axis for axis in self.axes if axis.op == "variable" and axis not in self.right.variables)

    @property
    def columns(self) -> tuple[Expr, ...]:
        return tuple(axis for axis in self.axes if axis in self.right.variables and axis not in self.left.variables)

    @property
    def right_depth(self) -> tuple[Expr, ...]:
        """The axes, other than columns and batch axes, that the right operand runs over."""
        return self.over


@dataclass(frozen=True, eq=False)
class ByteContract(Contract):
    """A product whose operands fit the bytes of a processor's dot product. Only the layout makes these."""

    types: tuple[DType, DType] = (DType.I8, DType.I8)
    """Those in which tensor cores read the left operand and the right one."""


SQUARES = node("sum_of_squares", DType.F32)


@dataclass(frozen=True, eq=False)
class NormedContract(Contract):
    """A product whose sums are multiplied by `factor`, which holds an RMS norm. The interpreter never meets one.

    In `factor`, `SQUARES` stands for the sum over `over` of the square of `left`.
    """

    factor: Expr


@dataclass(frozen=True, eq=False)
class Winograd(Contract):
    """A 3 x 3 convolution that is computed by Winograd's algorithm. A channel's nine weights are packed together.

    Only the layout stage makes these, so the interpreter never meets one.
    """

    TILE: ClassVar[int] = 4
    """The side of the square of results that one patch of the input gives."""

    image: tuple[Expr, ...]
    """The result's height and width."""

    @property
    def right_depth(self) -> tuple[Expr, ...]:
        return (self.over[-1], *self.over[:-1])


PRODUCT = node("product_of_query_and_key", DType.F32)


@dataclass(frozen=True, eq=False)
class Attention(Computed):
    """The sum over `position` of `softmax(score) * value`.

    `score` is any expression of `PRODUCT`, which stands for the sum over `depth` of `query * key`. It holds the scale,
    masks and biases exactly as the graph wrote them. `row` and `column` are two of `axes`; the rest are batch axes.
    """

    row: tuple[Expr, ...]
    column: tuple[Expr, ...]
    position: tuple[Expr, ...]
    depth: tuple[Expr, ...]
    query: Expr
    key: Expr
    value: Expr
    score: Expr
    zero_if_masked: bool
    """Whether a row whose softmax is NaN gives zeros."""


@dataclass(frozen=True)
class RowSymbols:
    """Stand for one row of a packed batch: its number, its first token and how many tokens it has."""

    row: Expr
    start: Expr
    count: Expr
    rows: Expr
    """How many rows the batch has."""
    slot: Expr = ZERO
    past: Expr = ZERO
    """In a model with caches, the row's slot in them, and how many positions that held before this step."""


@dataclass(frozen=True, eq=False)
class RaggedAttention(Attention):
    """Attention in a packed batch. `row` runs over all tokens, and `own` stands for the row that has the query.

    `owner` is a load from the table of each token's row, and `first` one from that of each row's first token.
    With caches, `slot` and `past` are loads from their tables, and the keys run over `own.past + own.count`.
    """

    owner: Expr
    first: Expr
    own: RowSymbols
    slot: Expr = ZERO
    past: Expr = ZERO


@dataclass(frozen=True, eq=False)
class Sequential(Computed):
    """The elements along `axis` depend on one another, so it is a kernel of its own and its result is always stored."""

    axis: int


@dataclass(frozen=True, eq=False)
class Scan(Sequential):
    """`body`, combined over all positions along `axis` up to and including the element's own."""

    kind: Reduction
    body: Expr


@dataclass(frozen=True, eq=False)
class Scatter(Sequential):
    """`base`, after `update` has been put at position `target` along `axis`, for each value of `over` in turn.

    `target` and `update` do not depend on `axes[axis]`. A target of -1 drops the update.
    """

    over: tuple[Expr]
    kind: Reduction | None
    """How an update is combined with what is there. None replaces it."""
    base: Expr
    target: Expr
    update: Expr


@dataclass(frozen=True, eq=False)
class Sort(Sequential):
    """The values of `over` in the order of their `key`, as far as `axis` has room. Ties keep their order.

    `key` does not depend on `axes[axis]`. NaN is greater than every number.
    """

    over: tuple[Expr]
    descending: bool
    key: Expr


@dataclass(frozen=True, eq=False)
class Suppress(Sequential):
    """Non-maximum suppression. Along `axis` lie how many values of `over` are kept, then those, and then -1.

    The `eligible` ones are taken by falling `score`, and ties in their order. One is kept unless its box's intersection
    over union with one that was kept before is over `overlap`. At most `limit` are kept, as far as `axis` has room.
    No expression depends on `axes[axis]`, and neither `overlap` nor `limit` on `over`.
    """

    over: tuple[Expr]
    score: Expr
    eligible: Expr
    top: Expr
    left: Expr
    bottom: Expr
    right: Expr
    overlap: Expr
    limit: Expr


@dataclass(frozen=True, eq=False)
class Recurrence(Sequential):
    """A recurrent layer's states. `axes` are time (which is `axis`), any batch axes, slot and unit.

    At time 0 the state is `initial`, and at each later time it is `step`. `over` is a gate and a unit. In `step`,
    `carried("state", s)` stands for slot s of the same unit one time earlier, and `carried("gate", g)` for the sum over
    the units of `weight` at gate g times slot 0 one time earlier.
    """

    over: tuple[Expr, Expr]
    initial: Expr
    weight: Expr
    step: Expr
    phases: int = 1
    """`weight` is the same again after so many steps."""


@dataclass(frozen=True, eq=False)
class TensorCoreRecurrence(Recurrence):
    """One whose `weight` is a load from weights that are packed for tensor cores. Only the layout makes these."""


@dataclass(frozen=True, eq=False)
class Coupling(Sequential):
    """The probabilities p along `axis` that minimise p'Qp, by the iteration of Wu, Lin and Weng that libsvm uses.

    `matrix` is Q's element in row `axes[axis]` and column `over`.
    """

    MOST_SWEEPS = 100
    TOLERANCE = 0.005
    """Divided by the number of classes. The iteration stops once every element of Qp is that close to p'Qp."""

    over: tuple[Expr]
    matrix: Expr


@dataclass(frozen=True, eq=False)
class Cutoff(Sequential):
    """The least `logit` along `over` that top-k and then top-p keep, or minus infinity if neither applies.

    Top-k keeps the `count` greatest, unless that is 0 or all. A `share` below 1 then keeps the fewest of the greatest
    that have so much of the weight that is left. A weight is `exp(logit * factor)`. Ties are kept together, and NaN is
    passed over. `axis` has the size 1, and only `logit` depends on `over`.
    """

    over: tuple[Expr]
    logit: Expr
    factor: Expr
    count: Expr
    share: Expr


@dataclass(frozen=True, eq=False)
class Descent(Computed):
    """The result of the leaf that a row reaches in a tree. `axes` are the row and the tree.

    `over` is a node, a field and a feature. `record` is that field of that node, of `low`, `span`, `feature` and
    `child`, and `key` is the row's integer for that feature. The walk starts at node `root` and takes `depth` steps.
    Each goes to `child` if the key is from `low` to `low + span`, and else to the node after `child`. A leaf spans all
    keys, is its own child, and has its result in `low`.
    """

    over: tuple[Expr, Expr, Expr]
    root: Expr
    depth: Expr
    record: Expr
    key: Expr


def carried(what: Literal["state", "gate"], number: int, dtype: DType) -> Expr:
    return node(f"carried_{what}", dtype, (), number)


def identity_of(kind: Reduction, dtype: DType) -> Expr:
    low, high = dtype.limits
    return const({"add": 0, "mul": 1, "min": high, "max": low}[kind], dtype)
