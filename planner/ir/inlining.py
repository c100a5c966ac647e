"""Writes short Maps and single elements of constants into the expressions that load them."""

from itertools import islice

from planner.ir.expr import Expr, const, walk
from planner.ir.memo import remembered
from planner.ir.primitives import Constant, Copy, Map, Reshape
from planner.ir.rewrite import binding, branch, inline, map_loads, substitute
from planner.ir.tensor import Tensor

_LARGEST_FORMULA = 48
"""Nodes in a body that is copied into its readers."""
_MOST_LAYERS = 16
_MOST_LOADS = 256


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


@remembered
def _formula_at(axes: tuple[Expr, ...], body: Expr, access: tuple[Expr, ...]) -> Expr:
    """Each layer of a model repeats the same arithmetic on shapes."""
    return branch(access[0], substitute(body, binding(axes, access[1:])), 0)


def in_terms_of_stored(expr: Expr) -> Expr:
    """With the first few layers of Maps written out, and elements of constants put in."""

    def visit(load: Expr) -> Expr:
        op = load.value.op
        return inline(load, op.axes, op.body) if isinstance(op, Map) else absorbed(load)

    for _ in range(_MOST_LAYERS):
        if len(expr.loads) > _MOST_LOADS:
            break
        expr = map_loads(expr, visit)
    return expr
