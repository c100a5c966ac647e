"""Sizes that depend on the values of tensors. Each becomes a symbol, which a step measures during the run."""

from collections.abc import Sequence
from itertools import product

from planner.errors import InvalidModel, UnsupportedModel
from planner.importer.known_values import elements_of, inputs_behind
from planner.importer.node import Node
from planner.ir import index, scalar
from planner.ir.control import Let, Measure
from planner.ir.dtypes import DType
from planner.ir.expr import ONE, TRUE, Expr, const, walk
from planner.ir.graph import in_order
from planner.ir.inlining import absorbed
from planner.ir.primitives import Map, Reduce, Scan
from planner.ir.rewrite import inline, map_loads
from planner.ir.tensor import Tensor, compute, extents

_MOST_VALUES = 256
_DEEPEST = 32
"""How many tensors are looked through, to simplify a value or to find its bound."""


def depends_on_values(*tensors: Tensor | None) -> bool:
    return any(inputs_behind(tensor) for tensor in tensors if tensor is not None)


def values_of(tensor: Tensor) -> list[Expr]:
    """A small tensor's elements. Those that come from shapes are dimensions, and the others load from tensors."""
    if not inputs_behind(tensor):
        return elements_of(tensor)
    if int(tensor.size) > _MOST_VALUES:
        raise UnsupportedModel(f"{tensor.name!r} is used as a shape, but has {tensor.size} elements")
    return [_looked_through(tensor[at]) for at in product(*(range(int(size)) for size in tensor.shape))]


def value_of(tensor: Tensor) -> Expr:
    """The one element of a scalar."""
    (value,) = values_of(tensor)
    return value


def integers_of(value: Tensor | Sequence[int]) -> list[Expr]:
    """As `values_of`, in int64."""
    if not isinstance(value, Tensor):
        return [const(number, DType.I64) for number in value]
    if not value.dtype.is_integer:
        raise InvalidModel(f"{value.name!r} is used as a size, but its type is {value.dtype.value}")
    return [scalar.cast(element, DType.I64) for element in values_of(value)]


def _looked_through(value: Expr) -> Expr:
    """The value without the casts, reshapes and concatenations around it, so that equal sizes are seen to be equal."""

    def visit(load: Expr) -> Expr:
        source, op = load.value, load.value.op
        if not inputs_behind(source) and source.size.op == "const" and source.size.value <= _MOST_VALUES:
            if load.args[0] is TRUE and (flat := index.flatten(load.args[1:], source.shape)).op == "const":
                return elements_of(source)[int(flat)]
        elif isinstance(op, Map) and not source.dtype.is_float:
            return inline(load, op.axes, op.body)
        return absorbed(load)

    for _ in range(_DEEPEST):
        simpler = map_loads(value, visit)
        if simpler is value or len(simpler.loads) > _DEEPEST:
            break
        value = simpler
    return value


def as_dimension(value: Expr) -> Expr | None:
    size = scalar.as_index(value)
    return size if size is not None and size.is_dimension else None


def measured_size(node: Node, value: Expr, meaning: str, most: Expr | None = None, lenient: bool = False) -> Expr:
    """An int64 value as a size. `meaning` completes "at node X". With `lenient`, a negative value counts as 0."""
    if (known := as_dimension(value)) is not None:
        return scalar.maximum(known, 0) if lenient else node.valid_shape([known])[0]

    def measure() -> Expr:
        limit = _least(most, greatest_value(value))
        (symbol,) = _measure(node, [value], node.flow.bounded(node.label, at(node, meaning), limit))
        node.flow.symbols[symbol].lenient = lenient
        return symbol

    symbol = node.flow.once(value, measure)
    if node.flow.symbols[symbol].lenient and not lenient:
        # The symbol stays lenient, since this node may be in a branch that is not taken.
        require_value(node, scalar.less_equal(0, value), f"{meaning} must not be negative")
    return symbol


def size_from(node: Node, value: Tensor, meaning: str, most: Expr | None = None) -> Expr:
    """An input of one integer, whether shapes or values decide it."""
    if not inputs_behind(value):
        return node.size(value)
    (element,) = integers_of(value)
    return measured_size(node, element, meaning, most)


def measured_shape(node: Node, values: Sequence[Expr], most: Expr | None = None) -> list[Expr]:
    """int64 values as one shape. Sizes that have no limit of their own share a bound, on their product."""
    unknown = [value for value in values if as_dimension(value) is None and not node.flow.knows(value)]
    unlimited = [value for value in unknown if most is not None or greatest_value(value) is None]
    if len(unlimited) < 2:
        return [measured_size(node, value, "a size", most) for value in values]

    meaning = at(node, "the product of the sizes")
    made = _measure(node, unlimited, node.flow.bounded(node.label, meaning, most, len(unlimited)))
    for value, symbol in zip(unlimited, made, strict=True):
        node.flow.remember(value, symbol)
    symbols = iter(made)
    return [next(symbols) if value in unlimited else measured_size(node, value, "a size") for value in values]


def shape_from(node: Node, value: Tensor | Sequence[int]) -> Sequence[Expr]:
    """An input or attribute that holds sizes, whether shapes or values decide them."""
    if isinstance(value, Tensor) and inputs_behind(value):
        return measured_shape(node, integers_of(value))
    return node.valid_shape(node.sizes(value))


def measured_within(node: Node, value: Expr, meaning: str, most: Expr) -> Expr:
    """An int64 value that is sure to lie from 0 to `most`, and takes no memory of its own."""
    if (known := as_dimension(value)) is not None:
        return known
    return node.flow.once(
        (value, most), lambda: _measure(node, [value], [node.flow.derived(node.label, at(node, meaning), most)])[0]
    )


def measured_condition(node: Node, value: Expr) -> Expr:
    """A boolean value as a condition on symbols."""
    if value.is_dimension and not any(e.dtype not in (DType.INDEX, DType.BOOL) for e in walk([value])):
        return value

    def measure() -> Expr:
        symbol = node.flow.derived(f"{node.label}.condition", at(node, "the condition"), ONE)
        return _measure(node, [value], [symbol])[0]

    return scalar.less(0, node.flow.once((measured_condition, value), measure))


def require_value(node: Node, holds: Expr, message: str) -> None:
    """Fail each request in which a boolean value is false."""
    node.require(measured_condition(node, holds), message)


def abbreviated(node: Node, size: Expr) -> Expr:
    """A symbol that stands for a size made of many measured ones, which would swell every index that it is in."""

    def name() -> Expr:
        symbol = node.flow.derived(node.label, at(node, "a size"), size)
        node.flow.add(Let(symbol, size))
        return symbol

    return node.flow.once(size, name)


def _measure(node: Node, values: Sequence[Expr], symbols: Sequence[Expr]) -> Sequence[Expr]:
    scalars = [node.adopt(compute((), lambda _, value=value: value, DType.I64)) for value in values]  # type: ignore[misc]
    for symbol, tensor in zip(symbols, scalars, strict=True):
        node.flow.symbols[symbol].rounded = _rounds_floats(tensor)
        node.flow.symbols[symbol].inputs = inputs_behind(tensor)
    node.flow.add(Measure(dict(zip(symbols, scalars, strict=True))))
    return symbols


def _rounds_floats(size: Tensor) -> bool:
    """Whether the integers behind a size are cast from floats. Counts of comparisons are not: all of a detector lies
    behind those, and a box at the very threshold matters little."""
    integers = in_order([size], lambda tensor: tensor.dtype.is_integer and isinstance(tensor.op, Map | Reduce | Scan))
    nodes = walk(e for tensor in integers if tensor.dtype.is_integer for e in tensor.op.expressions)
    return any(e.op == "cast" and e.dtype.is_integer and e.args[0].dtype.is_float and e.loads for e in nodes)


def greatest_value(value: Expr, depth: int = _DEEPEST) -> Expr | None:
    """A dimension that an integer or a boolean never exceeds, where the graph shows one: as for the sum of a mask."""
    if (exact := scalar.as_index(value)) is not None:
        return exact if exact.is_dimension else index.greatest(exact)
    if value.dtype is DType.BOOL:
        return ONE
    if depth == 0 or not value.dtype.is_integer:
        return None
    if value.op == "load":
        op = value.value.op
        if not isinstance(op, Map | Reduce | Scan) or (each := greatest_value(op.body, depth - 1)) is None:
            return None
        each = scalar.maximum(each, 0)
        if isinstance(op, Map) or op.kind in ("min", "max"):
            return each
        terms = index.product(extents(op.over)) if isinstance(op, Reduce) else op.axes[op.axis].extent
        return each * terms if op.kind == "add" else None
    if value.op == "cast":
        wraps = value.dtype.limits[0] == 0 and value.args[0].dtype.limits[0] < 0
        return None if wraps else greatest_value(value.args[0], depth - 1)
    if value.op == "sub" and (less := as_dimension(value.args[1])) is not None:
        first = greatest_value(value.args[0], depth - 1)
        return None if first is None else first - less
    if value.op not in ("min", "max", "select", "add"):
        return None
    a, b = (greatest_value(arg, depth // 2) for arg in value.args[-2:])
    if value.op == "min" or a is None or b is None:
        return _least(a, b) if value.op == "min" else None
    return a + b if value.op == "add" else scalar.maximum(a, b)


def _least(a: Expr | None, b: Expr | None) -> Expr | None:
    """The tighter of two limits. One beyond any tensor's size, as in a Clip at the type's largest value, is none."""
    limits = [limit for limit in (a, b) if limit is not None and (limit.symbols or limit.high < 1 << 30)]
    return scalar.minimum(limits[0], limits[-1]) if limits else None


def at(node: Node, meaning: str) -> str:
    return f"{meaning} at node {node.label!r}"
