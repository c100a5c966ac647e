"""Values that are known at planning time: constants, shapes, and arithmetic on them.

No operator has a second, symbolic implementation. An element of a shape tensor is its Map's body at constant indices.
"""

import math
from dataclasses import replace
from functools import lru_cache
from itertools import islice, product
from weakref import WeakKeyDictionary

from planner.errors import UnsupportedModel
from planner.importer.refusals import DependsOnInputs
from planner.ir import interpreter, scalar
from planner.ir.control import Variable
from planner.ir.expr import TRUE, Expr, NotConstant, const, walk
from planner.ir.graph import in_order, static_tensors
from planner.ir.primitives import Constant, Copy, Input, Map, Reduce, Reshape, Scan, Scatter, Sequential, identity_of
from planner.ir.rewrite import binding, branch, inline, map_loads, substitute
from planner.ir.scalar import Array
from planner.ir.tensor import Tensor
from planner.plan.seeds import SEEDS

_LARGEST_FORMULA = 48
"""Nodes in a body that is copied into its readers."""
_MOST_ELEMENTS = 256
"""In a tensor that is evaluated element by element."""
_MOST_LAYERS = 16
FOLDING_BYTES = 1 << 28
"""The largest intermediate that the interpreter may build while planning."""

_INPUTS: WeakKeyDictionary[Tensor, tuple[str, ...]] = WeakKeyDictionary()


def is_formula(tensor: Tensor) -> bool:
    """Whether the tensor is a short expression that reads no memory, such as a scalar, a range or a shape."""
    op = tensor.op
    if not isinstance(op, Map) or isinstance(op, Copy) or op.body.loads:
        return False
    return next(islice(walk([op.body]), _LARGEST_FORMULA, None), None) is None


def absorb_formulas(tensor: Tensor) -> None:
    """Rewrite the tensor so that it loads neither formulas nor single elements of constants."""
    op = tensor.op.with_expressions(lambda expr: map_loads(expr, absorbed))
    tensor.op = Map(op.axes, op.body) if isinstance(op, Reshape) and op.body.op != "load" else op


def absorbed(load: Expr) -> Expr:
    """What the load gives, if it reads a formula or one element of a constant. Otherwise the load itself."""
    source, at = load.value, load.args[1:]
    if is_formula(source):
        return _formula_at(source.op.axes, source.op.body, load.args)
    if isinstance(source.op, Constant) and all(i.op == "const" for i in at):
        inside = all(0 <= i.value < size for i, size in zip(at, source.op.array.shape, strict=True))
        element = source.op.array[tuple(i.value for i in at)] if inside else 0
        return branch(load.args[0], const(element, source.dtype), 0)
    return load


@lru_cache(maxsize=1 << 12)
def _formula_at(axes: tuple[Expr, ...], body: Expr, access: tuple[Expr, ...]) -> Expr:
    """Each layer of a model repeats the same arithmetic on shapes."""
    return branch(access[0], substitute(body, binding(axes, access[1:])), 0)


def in_terms_of_stored(expr: Expr) -> Expr:
    """With the first few layers of Maps written out, and elements of constants put in."""

    def visit(load: Expr) -> Expr:
        op = load.value.op
        return inline(load, op.axes, op.body) if isinstance(op, Map) else absorbed(load)

    for _ in range(_MOST_LAYERS):
        if len(expr.loads) > _MOST_ELEMENTS:
            break
        expr = map_loads(expr, visit)
    return expr


def interpreted_bytes(tensor: Tensor) -> int:
    """A bound on the memory that the interpreter takes to compute a tensor from its sources."""
    count = math.prod(max(size.high, 1) for size in tensor.shape)
    inner = math.prod(axis.extent.high for axis in getattr(tensor.op, "over", ()))
    if isinstance(tensor.op, Sequential):
        return 8 * max(count, count // max(tensor.shape[tensor.op.axis].high, 1) * inner)
    return 8 * count * max(inner, 1)


def inputs_behind(tensor: Tensor) -> tuple[str, ...]:
    """The first few of the inputs whose values a tensor depends on. Each tensor is visited once in all."""
    for new in in_order([tensor], lambda t: t not in _INPUTS):
        if new not in _INPUTS:
            behind = dict.fromkeys(name for source in new.sources for name in _INPUTS[source])
            _INPUTS[new] = (new.name,) if isinstance(new.op, Input) else tuple(behind)[:4]
            if isinstance(new.op, Variable) and new.op.inputs:
                _INPUTS[new] = new.op.inputs[:4]
    return _INPUTS[tensor]


def is_small_and_planned(tensor: Tensor) -> bool:
    """Whether the tensor could be a shape: a few elements that no input's values affect."""
    return tensor.size.op == "const" and tensor.size.value <= 16 and not inputs_behind(tensor)


def array_of(tensor: Tensor) -> Array:
    """The values of a tensor that depends on neither inputs nor symbols."""
    if isinstance(tensor.op, Constant):
        return tensor.op.array
    ancestors = _planned_ancestors(tensor)
    if tensor not in static_tensors(ancestors):
        raise NotConstant(tensor.size)
    if sum(interpreted_bytes(t) for t in ancestors if not isinstance(t.op, Constant)) > FOLDING_BYTES:
        raise UnsupportedModel(f"{tensor.name!r} is needed at planning time, but is too large to compute there")
    return interpreter.run([tensor])[0]


def elements_of(tensor: Tensor) -> list[Expr]:
    """A small tensor's values in row-major order, as constants or expressions of the symbols."""
    ancestors = _planned_ancestors(tensor)
    if int(tensor.size) > _MOST_ELEMENTS:
        raise UnsupportedModel(f"{tensor.name!r} is used as a shape, but has {tensor.size} elements")
    places = list(product(*(range(int(size)) for size in tensor.shape))) if tensor.size.high else []
    if is_formula(tensor):
        return [absorbed(tensor[at]) for at in places]
    static = static_tensors(ancestors)
    if tensor in static:
        return [const(value, tensor.dtype) for value in array_of(tensor).reshape(-1)]
    return [_resolved(tensor[at], static) for at in places]


def _planned_ancestors(tensor: Tensor) -> list[Tensor]:
    if SEEDS in inputs_behind(tensor):
        raise UnsupportedModel(f"{tensor.name!r} must be known at planning time, but it is random")
    if inputs := inputs_behind(tensor):
        raise DependsOnInputs(repr(tensor.name), inputs)
    return in_order([tensor])


def _resolved(expr: Expr, static: set[Tensor]) -> Expr:
    def visit(load: Expr) -> Expr:
        source, op = load.value, load.value.op
        if isinstance(op, Map):
            return inline(load, op.axes, op.body)
        if isinstance(op, Reduce | Scan | Scatter) and interpreted_bytes(source) <= 8 * _MOST_ELEMENTS:
            return inline(load, op.axes, _unrolled(op))
        if source not in static or any(i.op != "const" for i in load.args[1:]):
            raise NotConstant(load)
        known = replace(source, op=Constant(array_of(source)))
        return branch(load.args[0], absorbed(known[load.args[1:]]), 0)

    def innermost(load: Expr) -> Expr:
        return visit(load) if len(load.loads) == 1 else load

    while expr.loads:
        expr = map_loads(expr, innermost)
    return expr


def _unrolled(op: Reduce | Scan | Scatter) -> Expr:
    """The element at the primitive's axes, with its loop written out."""
    over: tuple[Expr, ...]
    if isinstance(op, Scatter):
        total, over, term, counts = op.base, op.over, op.update, scalar.equal(op.target, op.axes[op.axis])
    else:
        over = op.over if isinstance(op, Reduce) else (op.axes[op.axis],)
        total, term, counts = identity_of(op.kind, op.body.dtype), op.body, TRUE
    for at in product(*(map(const, range(int(axis.extent))) for axis in over)):
        step, value = binding(over, at), substitute(term, binding(over, at))
        taken = scalar.less_equal(at[0], over[0]) if isinstance(op, Scan) else substitute(counts, step)
        total = scalar.select(taken, scalar.apply(op.kind, total, value) if op.kind else value, total)
    return total
