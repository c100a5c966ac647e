"""What an operator's function can ask about its node, and the table of those functions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx

from planner.errors import InvalidModel, UnsupportedModel
from planner.importer import known_values
from planner.importer.dimensions import Dimensions
from planner.ir import scalar
from planner.ir.expr import FALSE, ONE, TRUE, Expr, NotConstant, as_expr, walk
from planner.ir.scalar import Array
from planner.ir.tensor import Tensor

Lowering = Callable[..., Tensor | Sequence[Tensor | None]]
OPERATORS: dict[str, Lowering] = {}
"""By operator type, with the domain and a dot in front for any domain but the default."""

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
    dimensions: Dimensions
    requirements: dict[Expr, str]

    @property
    def op(self) -> str:
        return str(self.proto.op_type)

    @property
    def output_count(self) -> int:
        return len(self.proto.output)

    def axis(self, axis: int, rank: int) -> int:
        if not -rank <= axis < rank:
            raise InvalidModel(f"axis {axis} is out of range for rank {rank}")
        return axis % rank

    def require(self, condition: Expr, message: str) -> None:
        """State a condition on dimensions. It narrows a symbol's bounds where it can, and is checked for each request."""
        if condition is FALSE:
            raise InvalidModel(message)
        if condition is not TRUE:
            message = f"{message} at node {self.label!r}"
            if len(condition.symbols) == 1:
                self.dimensions.narrow(condition, message)
            self.requirements.setdefault(condition, message)

    def same(self, a: Expr | int, b: Expr | int) -> Expr:
        """Require two sizes to be equal, and give the simpler."""
        a, b = as_expr(a), as_expr(b)
        if a is b:
            return a
        if a.op == b.op == "symbol":
            self.dimensions.unify(a.value, b.value)
        self.require(scalar.equal(a, b), f"the sizes {a} and {b} must be equal")
        return min(a, b, key=lambda size: (len(size.symbols), sum(1 for _ in walk([size]))))

    def broadcast(self, *shapes: Sequence[Expr]) -> tuple[Expr, ...]:
        """NumPy's rule. A symbolic size is never stretched, even when a request makes it 1."""
        rank = max(map(len, shapes))
        result = []
        for sizes in zip(*((ONE,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True):
            common = ONE
            for size in sizes:
                common = size if common is ONE else common if size is ONE else self.same(common, size)
            result.append(common)
        return tuple(result)

    def sizes(self, value: Tensor | Sequence[int]) -> list[Expr]:
        """An integer input or attribute whose values may depend on shapes, but not on data."""
        if not isinstance(value, Tensor):
            return [as_expr(number) for number in value]
        sizes = []
        for element in known_values.elements_of(value):
            if (size := scalar.as_index(element)) is None:
                raise NotConstant(element)
            sizes.append(size)
        return sizes

    def ints(self, value: Tensor | Sequence[int]) -> list[int]:
        """An integer input or attribute that must be constant."""
        return [int(size) for size in self.sizes(value)]

    def array(self, tensor: Tensor) -> Array:
        """An input that must be constant."""
        return known_values.array_of(tensor)

    def only(self, attribute: str, value: Any, *supported: Any) -> None:
        if value not in supported:
            raise UnsupportedModel(f"{attribute}={value!r} is not supported")
