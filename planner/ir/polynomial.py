"""Polynomials over atoms: the normal form behind every index expression.

An atom is any index that is not a constant, sum or product: a symbol, a variable, a quotient, a remainder.
"""

import math
from collections import Counter
from collections.abc import Iterable

from planner.ir.dtypes import DType
from planner.ir.expr import Expr, NewName, PastName, SharingName, const, node

Monomial = tuple[Expr, ...]
Polynomial = dict[Monomial, int]


def terms(expr: Expr) -> Polynomial:
    if expr.op == "const":
        return {(): expr.value} if expr.value else {}
    if expr.op != "sum":
        return {_atoms(expr): 1}
    factors, offset = expr.value
    result = {_atoms(arg): factor for factor, arg in zip(factors, expr.args, strict=True)}
    if offset:
        result[()] = offset
    return result


def _atoms(expr: Expr) -> Monomial:
    return expr.args if expr.op == "product" else (expr,)


def monomial(atoms: Iterable[Expr]) -> Monomial:
    return tuple(sorted(atoms, key=lambda atom: atom.rank))


def plus(left: Polynomial, right: Polynomial, scale: int = 1) -> Polynomial:
    result = dict(left)
    for atoms, factor in right.items():
        if total := result.get(atoms, 0) + scale * factor:
            result[atoms] = total
        else:
            result.pop(atoms, None)
    return result


def times(left: Polynomial, right: Polynomial) -> Polynomial:
    result: Polynomial = {}
    for a, x in left.items():
        for b, y in right.items():
            atoms = monomial(a + b) if a and b else a or b
            result[atoms] = result.get(atoms, 0) + x * y
    return {atoms: factor for atoms, factor in result.items() if factor}


def divide(dividend: Polynomial, divisor: Polynomial) -> Polynomial | None:
    """The quotient, or None unless the division is exact."""
    if not divisor:
        return None
    lead = max(divisor, key=_degree)
    quotient: Polynomial = {}
    while dividend:
        top = max(dividend, key=_degree)
        rest = Counter(top) - Counter(lead)
        if rest.total() != len(top) - len(lead) or dividend[top] % divisor[lead]:
            return None
        step = {monomial(rest.elements()): dividend[top] // divisor[lead]}
        quotient |= step
        dividend = plus(dividend, times(step, divisor), -1)
    return quotient


def _degree(atoms: Monomial) -> tuple[int, list[int]]:
    return len(atoms), [atom.rank for atom in reversed(atoms)]


def by_variables(polynomial: Polynomial) -> dict[Monomial, Polynomial]:
    """Group terms by the part that varies within a kernel. Each group's value is its stride, a dimension."""
    groups: dict[Monomial, Polynomial] = {}
    for atoms, factor in polynomial.items():
        moving = tuple(atom for atom in atoms if not atom.is_dimension)
        groups.setdefault(moving, {})[tuple(atom for atom in atoms if atom.is_dimension)] = factor
    return groups


def expression(polynomial: Polynomial) -> Expr:
    """The canonical expression, with its range."""
    offset = polynomial.get((), 0)
    parts = [(factor, _product(atoms)) for atoms, factor in polynomial.items() if atoms]
    if not parts:
        return const(offset)
    if len(parts) == 1 and parts[0][0] == 1 and not offset:
        return parts[0][1]
    parts.sort(key=lambda part: (-part[0], part[1].rank))
    low = offset + sum(min(factor * term.low, factor * term.high) for factor, term in parts)
    high = offset + sum(max(factor * term.low, factor * term.high) for factor, term in parts)
    slack = _beyond_a_cache(parts)
    factors, args = zip(*parts, strict=True)
    return node("sum", DType.INDEX, args, (factors, offset), low - min(slack, 0), high - max(slack, 0))


def _beyond_a_cache(parts: list[tuple[int, Expr]]) -> int:
    """How far the sum's range is overstated by taking a cache's past and its new positions both at their bounds."""
    for a, past in parts:
        if type(past.value) is PastName:
            for b, new in parts:
                if type(new.value) is NewName and a * b > 0:
                    return min(a, b, key=abs) * (new.high - 1)
    return 0


def _product(atoms: Monomial) -> Expr:
    if len(atoms) == 1:
        return atoms[0]
    low = high = 1
    counted: dict[str, list[Expr]] = {}
    for atom in atoms:
        if isinstance(atom.value, SharingName):
            sharing = counted.setdefault(atom.value.bound, [])
            sharing.append(atom)
            if len(sharing) > 1 and sharing.count(atom) == 1:
                continue
        corners = (low * atom.low, low * atom.high, high * atom.low, high * atom.high)
        low, high = min(corners), max(corners)
    return node("product", DType.INDEX, atoms, None, low, high)


def content(expr: Expr) -> int:
    """The largest number that is known to divide the index; 0 for the constant 0."""
    return math.gcd(*terms(expr).values())
