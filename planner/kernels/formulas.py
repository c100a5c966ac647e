"""Turns dimensions into the plain formulas that a plan holds."""

from planner.ir.expr import Expr, NotConstant
from planner.ir.memo import remembered
from planner.plan.formula import Apply, Formula

_NAMES = {"product": "*", "floordiv": "//", "mod": "%", "less": "<", "equal": "==", "select": "if"}


@remembered
def formula(expr: Expr) -> Formula:
    if expr.op == "const":
        return int(expr.value)
    if expr.op == "symbol":
        return str(expr.value)
    args = tuple(map(formula, expr.args))
    if expr.op == "sum":
        factors, offset = expr.value
        terms = [arg if factor == 1 else Apply("*", (factor, arg)) for factor, arg in zip(factors, args, strict=True)]
        terms += [offset] if offset else []
        return terms[0] if len(terms) == 1 else Apply("+", tuple(terms))
    if expr.op not in (*_NAMES, "min", "max", "and", "or", "not"):
        raise NotConstant(expr)
    return Apply(_NAMES.get(expr.op, expr.op), args)
