"""Substitution. Rebuilt nodes pass through the simplifying constructors again."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from planner.ir import index, scalar
from planner.ir.expr import FALSE, ONE, TRUE, Expr, Operand, as_expr, const, node, walk
from planner.ir.memo import remembered
from planner.ir.primitives import RowTable


def rebuild(expr: Expr, args: tuple[Expr, ...]) -> Expr:
    """The same operation on other arguments."""
    if args == expr.args:
        return expr
    match expr.op:
        case "sum":
            return _rebuild_sum(expr, args)
        case "product":
            return index.product(args)
        case "select":
            return scalar.select(*args)
        case "cast":
            return scalar.cast(args[0], expr.dtype)
        case "narrow":
            return scalar.cast(args[0], expr.value)
        case "to_index":
            return scalar.clamped(args[0], expr.low, expr.high)
        case "checked":
            return scalar.checked(args[1], args[2], expr.value, args[0])
        case "load" | "read":
            return const(0, expr.dtype) if args[0] is FALSE else node(expr.op, expr.dtype, args, expr.value)
    if expr.op in scalar.FUNCTIONS:
        return scalar.apply(expr.op, *args)
    return node(expr.op, expr.dtype, args, expr.value, expr.low, expr.high)


@remembered
def _rebuild_sum(expr: Expr, args: tuple[Expr, ...]) -> Expr:
    factors, offset = expr.value
    return index.weighted_sum([*zip(map(const, factors), args, strict=True), (const(offset), ONE)])


def transform(expr: Expr, visit: Callable[[Expr], Expr], affected: Callable[[Expr], bool]) -> Expr:
    """Rebuild bottom-up, passing each affected node to `visit` once its arguments are done."""
    done: dict[Expr, Expr] = {}
    for old in walk([expr], affected):
        done[old] = visit(rebuild(old, tuple(done[arg] for arg in old.args))) if affected(old) else old
    return done[expr]


def substitute(expr: Expr, values: Mapping[Expr, Expr]) -> Expr:
    """Replace variables and symbols, all at once."""
    leaves = frozenset(old for old, new in values.items() if old is not new)

    def affected(e: Expr) -> bool:
        return not (leaves.isdisjoint(e.variables) and leaves.isdisjoint(e.symbols))

    if not affected(expr):
        return expr
    done: dict[Expr, Expr] = {}
    for old in walk([expr], affected):
        if old.args and affected(old):
            done[old] = rebuild(old, tuple(done[arg] for arg in old.args))
        else:
            done[old] = values[old] if old in leaves else old
    return done[expr]


def replace(expr: Expr, values: Mapping[Expr, Expr]) -> Expr:
    """Replace whole subexpressions, outermost first."""
    done: dict[Expr, Expr] = {}
    for old in walk([expr], lambda e: e not in values):
        done[old] = values[old] if old in values else rebuild(old, tuple(done[arg] for arg in old.args))
    return done[expr]


def binding(axes: Iterable[Expr], indices: Sequence[Expr]) -> dict[Expr, Expr]:
    """The substitution that evaluates a body over `axes` at `indices`."""
    return {axis: value for axis, value in zip(axes, indices, strict=True) if axis.op == "variable"}


def map_loads(expr: Expr, visit: Callable[[Expr], Expr]) -> Expr:
    """Replace each load, inner ones first."""
    if not expr.loads:
        return expr
    done: dict[Expr, Expr] = {}
    for old in walk([expr], lambda e: bool(e.loads)):
        new = rebuild(old, tuple(done[arg] for arg in old.args)) if old.loads else old
        done[old] = visit(new) if old.op in ("load", "read") and new.op == old.op else new
    return done[expr]


def under(guard: Expr, expr: Expr) -> Expr:
    """The expression, made safe to evaluate where `guard` is false: it then touches no memory and raises no fault."""
    if guard is TRUE:
        return expr

    def visit(e: Expr) -> Expr:
        guarded = e.op in ("load", "read", "checked") and not _is_harmless(e)
        return rebuild(e, (guard & e.args[0], *e.args[1:])) if guarded else e

    return transform(expr, visit, lambda _: True)


def _is_harmless(e: Expr) -> bool:
    """Without guards of their own, such loads stay the same expression everywhere, and are made once."""
    if e.op != "load" or not isinstance(e.value.op, RowTable):
        return False
    return bool(e.args[1].low >= 0 and e.args[1].high < e.value.size.high)


def branch(condition: Expr, then: Expr, otherwise: Operand) -> Expr:
    """A select that reads memory only on the side that it takes."""
    return scalar.select(condition, under(condition, then), under(~condition, as_expr(otherwise, then.dtype)))


def inline(load: Expr, axes: Sequence[Expr], body: Expr) -> Expr:
    """What a load gives, if its tensor is `body` over `axes`."""
    return branch(load.args[0], substitute(body, binding(axes, load.args[1:])), 0)
