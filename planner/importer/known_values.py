"""Values that are known at planning time: constants, shapes, and arithmetic on them.

No operator has a second, symbolic implementation. An element of a shape tensor is its Map's body at constant indices.
"""

from dataclasses import replace
from itertools import product
from weakref import WeakKeyDictionary

from planner.errors import UnsupportedModel
from planner.importer.refusals import DependsOnInputs
from planner.ir import interpreter, scalar
from planner.ir.control import Variable
from planner.ir.expr import TRUE, Expr, NotConstant, const
from planner.ir.graph import in_order, static_tensors
from planner.ir.inlining import absorbed, is_formula
from planner.ir.interpreter import FOLDING_BYTES, interpreted_bytes
from planner.ir.primitives import Constant, Input, Map, Reduce, Scan, Scatter, identity_of
from planner.ir.rewrite import binding, branch, inline, map_loads, substitute
from planner.ir.scalar import Array
from planner.ir.tensor import Tensor
from planner.plan.seeds import SEEDS

_MOST_ELEMENTS = 256
"""In a tensor that is evaluated element by element."""

_INPUTS: WeakKeyDictionary[Tensor, tuple[str, ...]] = WeakKeyDictionary()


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
