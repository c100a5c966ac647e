"""What an operator's function can ask about its node, and the table of those functions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx

from planner.errors import InvalidModel, UnsupportedModel
from planner.importer import known_values
from planner.importer.dimensions import Dimensions
from planner.importer.draws import Draws
from planner.importer.flow import FlowWriter
from planner.importer.strings import Vocabulary
from planner.ir import scalar
from planner.ir.expr import FALSE, ONE, TRUE, Expr, NotConstant, as_expr, walk
from planner.ir.scalar import Array
from planner.ir.tensor import Tensor

Lowering = Callable[..., Tensor | Sequence[Tensor | None]]
OPERATORS: dict[str, Lowering] = {}
"""By operator type, with the domain and a dot in front for any domain but the default."""
REFUSED: dict[str, str] = {}
"""Why an operator stays out."""
Subgraph = Callable[..., list[Tensor]]
"""A graph attribute. Each call inlines it once, on the inputs given."""

_Function = TypeVar("_Function", bound=Lowering)


def operator(*names: str) -> Callable[[_Function], _Function]:
    """Register a function that takes the `Node`, then the inputs by position (None where omitted), then the attributes
    by keyword, with strings decoded and tensors as arrays. It returns the output or outputs."""

    def register(function: _Function) -> _Function:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


@dataclass(frozen=True)
class Node:
    """Raise `InvalidModel` or `UnsupportedModel` from an operator; the importer adds the node's name."""

    proto: onnx.NodeProto
    label: str
    opset: int
    draws: Draws
    dimensions: Dimensions
    requirements: dict[Expr, str]
    assumed: Mapping[str, bool]
    undecided: list[str]
    vocabulary: Vocabulary
    flow: FlowWriter
    adopt: Callable[[Tensor], Tensor]
    """Names a new tensor that is not among the node's results, but that a step or a sequence holds."""

    @property
    def op(self) -> str:
        return str(self.proto.op_type)

    @property
    def output_count(self) -> int:
        return len(self.proto.output)

    def gives(self, output: int) -> bool:
        """Whether the node has this optional output."""
        return output < self.output_count and bool(self.proto.output[output])

    def axes(self, value: Tensor | Sequence[int], rank: int) -> list[int]:
        axes = [self.axis(axis, rank) for axis in self.ints(value)]
        if len(set(axes)) < len(axes):
            raise InvalidModel(f"the axes {axes} repeat")
        return axes

    def axis(self, axis: int, rank: int) -> int:
        if not -rank <= axis < rank:
            raise InvalidModel(f"axis {axis} is out of range for rank {rank}")
        return axis % rank

    def require(self, condition: Expr, message: str, narrows: bool = True) -> None:
        """State a condition on dimensions. It narrows a symbol's bounds if it can, and each request must meet it.

        One on measured sizes, or within a branch or a loop, is checked only when a run gets there.
        """
        if condition is FALSE:
            raise InvalidModel(message)
        if condition is not TRUE and condition not in self.requirements:
            message = f"{message} at node {self.label!r}"
            if self.flow.is_nested or self.flow.is_measured(condition):
                self.flow.block.requirements.setdefault(condition, message)
                return
            if narrows and len(condition.symbols) == 1:
                self.dimensions.narrow(condition, message)
            self.requirements[condition] = message

    def same(self, a: Expr | int, b: Expr | int) -> Expr:
        """Require two sizes to be equal, and give the simpler."""
        a, b = as_expr(a), as_expr(b)
        if a is b:
            return a
        measured = self.flow.is_measured
        if a.op == b.op == "symbol" and not (self.flow.is_nested or measured(a) or measured(b)):
            self.dimensions.unify(a.value, b.value)
        self.require(scalar.equal(a, b), f"the sizes {a} and {b} must be equal")
        return min(
            a, b, key=lambda size: (measured(size) and size.high, len(size.symbols), sum(1 for _ in walk([size])))
        )

    def valid_shape(self, sizes: Sequence[Expr]) -> Sequence[Expr]:
        for size in sizes:
            if size.low < 0:
                self.require(scalar.less_equal(0, size), f"the size {size} must not be negative")
        return sizes

    def positive(self, attribute: str, *values: int) -> None:
        if any(value < 1 for value in values):
            raise InvalidModel(f"{attribute} must be positive")

    def divided(self, size: Expr, parts: int) -> Expr:
        """The size of each of a number of equal parts."""
        self.positive("the number of parts", parts)
        self.require(scalar.equal(size % parts, 0), f"the size {size} must divide into {parts} parts")
        return size // parts

    def same_shape(self, x: Tensor, *shape: Expr | int) -> None:
        if x.rank != len(shape):
            raise InvalidModel(f"an input has the shape {list(x.shape)}, where {list(shape)} is needed")
        for a, b in zip(x.shape, shape, strict=True):
            self.same(a, b)

    def stretches(self, x: Tensor, shape: Sequence[Expr]) -> None:
        """Require that a tensor can be broadcast to `shape`."""
        trailing = shape[max(len(shape) - x.rank, 0) :]
        for own, size in zip(x.shape, trailing, strict=False):
            self._note_tie(own, size)
        self.same_shape(x, *(ONE if own is ONE else size for own, size in zip(x.shape, trailing, strict=False)))

    def decide(self, condition: Tensor) -> bool:
        """The value of a condition that chooses between branches."""
        (value,) = known_values.elements_of(condition)
        if value.op == "const":
            return bool(value.value)
        if self.label not in self.assumed:
            self.undecided.append(self.label)
            raise NotConstant(value)
        self.require(value if self.assumed[self.label] else ~value, "the only valid branch must be taken")
        return self.assumed[self.label]

    def broadcast(self, *shapes: Sequence[Expr]) -> tuple[Expr, ...]:
        """NumPy's rule, but symbolic sizes must be equal. A request that makes one 1 has a plan of its own."""
        rank = max(map(len, shapes))
        result = []
        for sizes in zip(*((ONE,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True):
            common = ONE
            for size in sizes:
                self._note_tie(common, size)
                common = size if common is ONE else common if size is ONE else self.same(common, size)
            result.append(common)
        return tuple(result)

    def _note_tie(self, a: Expr, b: Expr) -> None:
        if a.op == b.op == "symbol" and a is not b:
            self.dimensions.tied |= {a.value, b.value}

    def sizes(self, value: Tensor | Sequence[int]) -> list[Expr]:
        """An integer input or attribute whose values may depend on shapes, but not on data."""
        if not isinstance(value, Tensor):
            return [as_expr(number) for number in value]
        if not value.dtype.is_integer:
            raise InvalidModel(f"{value.name!r} is used as a size or an axis, but its type is {value.dtype.value}")
        sizes = []
        for element in known_values.elements_of(value):
            if (size := scalar.as_index(element)) is None:
                raise NotConstant(element)
            sizes.append(size)
        return sizes

    def ints(self, value: Tensor | Sequence[int]) -> list[int]:
        """An integer input or attribute that must be constant."""
        return [int(size) for size in self.sizes(value)]

    def size(self, value: Tensor) -> Expr:
        """An input of one integer, which may depend on shapes."""
        (size,) = self.sizes(value)
        return size

    def array(self, tensor: Tensor) -> Array:
        """An input that must be constant."""
        return known_values.array_of(tensor)

    def only(self, attribute: str, value: Any, *supported: Any) -> None:
        if value not in supported:
            raise UnsupportedModel(f"{attribute}={value!r} is not supported")
