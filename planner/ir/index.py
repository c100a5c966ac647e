"""Index arithmetic that simplifies by ranges, so that a reshape and its inverse cancel even at symbolic sizes.

Division rounds down, and a divisor is never negative.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

from planner.ir import polynomial as poly
from planner.ir.dtypes import DType
from planner.ir.expr import FALSE, ONE, TRUE, ZERO, Expr, as_expr, const, node
from planner.ir.memo import remembered
from planner.ir.polynomial import Polynomial, terms


@remembered
def add(a: Expr, b: Expr, scale: int = 1) -> Expr:
    return a if b is ZERO else _normal(poly.plus(terms(a), terms(b), scale))


@remembered
def multiply(a: Expr, b: Expr) -> Expr:
    return a if b is ONE else b if a is ONE else poly.expression(poly.times(terms(a), terms(b)))


def weighted_sum(pairs: Iterable[tuple[Expr, Expr]]) -> Expr:
    total: Polynomial = {}
    for a, b in pairs:
        total = poly.plus(total, poly.times(terms(a), terms(b)))
    return _normal(total)


def product(sizes: Iterable[Expr]) -> Expr:
    result = ONE
    for size in sizes:
        result = multiply(result, size)
    return result


def exact_quotient(a: Expr, b: Expr) -> Expr | None:
    quotient = poly.divide(terms(a), terms(b))
    return None if quotient is None else poly.expression(quotient)


def cancelled(a: Expr, divisors: Iterable[Expr]) -> tuple[Expr, Expr]:
    """`a` over the product of `divisors`, as a ratio without the factors that they are seen to share."""
    left = ONE
    for divisor in divisors:
        number = const(poly.content(divisor) or 1)
        rest = poly.expression({atoms: factor // number.value for atoms, factor in terms(divisor).items()})
        for factor in (number, *(rest.args if rest.op == "product" else (rest,))):
            quotient = exact_quotient(a, factor)
            a, left = (a, multiply(left, factor)) if quotient is None else (quotient, left)
    return a, left


def ceil_div(a: Expr, b: Expr | int) -> Expr:
    return (a + b - 1) // b


@remembered
def floordiv(a: Expr, d: Expr) -> Expr:
    if d is ZERO:
        return ZERO
    whole, rest = _split(a, d)
    return add(whole, _floordiv_rest(rest, d))


def _floordiv_rest(a: Expr, d: Expr) -> Expr:
    if _within(a, d):
        return ZERO
    if (factored := _factor(a, d)) is not None:
        return floordiv(factored.coarse, factored.steps)
    for atoms, factor in terms(a).items():
        if factor == 1 and len(atoms) == 1 and atoms[0].op == "floordiv":
            inner, step = atoms[0].args
            if (others := add(a, atoms[0], -1)).is_dimension and (a.is_dimension or others is ZERO):
                return floordiv(add(inner, multiply(others, step)), multiply(step, d))
    if a.op == "mod" and (steps := exact_quotient(a.args[1], d)) is not None:
        return mod(floordiv(a.args[0], d), steps)
    corners = [value // max(size, 1) for value in (a.low, a.high) for size in (d.low, d.high)]
    low, high = min(corners), max(corners)
    if (count := _quotient_extent(a, d)) is not None:
        high = max(min(high, count.high - 1), low)
    if d.low <= 0:
        low, high = min(low, 0), max(high, 0)
    return const(low) if low == high else node("floordiv", DType.INDEX, (a, d), None, low, high)


@remembered
def mod(a: Expr, d: Expr) -> Expr:
    if d is ZERO:
        return ZERO
    _, a = _split(a, d)
    if _within(a, d):
        return a
    if (factored := _factor(a, d)) is not None:
        return add(multiply(factored.unit, mod(factored.coarse, factored.steps)), factored.fine)
    if a.op == "mod" and exact_quotient(a.args[1], d) is not None:
        return mod(a.args[0], d)
    high = max(d.high - 1, 0)
    return node("mod", DType.INDEX, (a, d), None, 0, min(high, a.high) if a.low >= 0 else high)


def _split(a: Expr, d: Expr) -> tuple[Expr, Expr]:
    """Write `a` as `whole * d + rest`, moving every term that `d` divides into `whole`."""
    divisor = terms(d)
    whole: Polynomial = {}
    pieces = (
        [{atoms: factor} for atoms, factor in terms(a).items()]
        if len(divisor) == 1
        else [poly.times({moving: 1}, stride) for moving, stride in poly.by_variables(terms(a)).items()]
    )
    for piece in pieces:
        if d.op == "const" and () in piece:
            piece = {(): piece[()] - piece[()] % d.value} if piece[()] // d.value else {}
        whole = poly.plus(whole, poly.divide(piece, divisor) or {})
    return poly.expression(whole), poly.expression(poly.plus(terms(a), poly.times(whole, divisor), -1))


class _Factored:
    """`a = unit * coarse + fine` with `0 <= fine < unit`, and `d = unit * steps`."""

    def __init__(self, a: Expr, unit: Expr, steps: Expr) -> None:
        self.unit, self.steps = unit, steps
        self.coarse, self.fine = _split(a, unit)


def _factor(a: Expr, d: Expr) -> _Factored | None:
    strides = [poly.expression(stride) for stride in poly.by_variables(terms(a)).values()]
    numbers = {math.gcd(poly.content(stride), poly.content(d)) for stride in strides}
    for unit in [*strides, *map(const, sorted(numbers, reverse=True))]:
        if unit.low >= 0 and unit.high > 1 and unit is not d and (steps := exact_quotient(d, unit)) is not None:
            factored = _Factored(a, unit, steps)
            if factored.coarse is not ZERO and _within(factored.fine, unit):
                return factored
    return None


def _within(a: Expr, d: Expr) -> bool:
    return a is ZERO or (never_negative(a) and never_negative(add(add(d, a, -1), ONE, -1)))


def _quotient_extent(a: Expr, d: Expr) -> Expr | None:
    """A dimension that `a // d` stays below, where `a` runs over whole multiples of `d`."""
    if a.is_dimension or a.low < 0 or not d.is_dimension:
        return None
    top = greatest(a)
    return None if top is None else exact_quotient(add(top, ONE), d)


def greatest(a: Expr) -> Expr | None:
    """A dimension that the index never exceeds."""
    least = _least(poly.plus({}, terms(a), -1))
    return None if least is None else add(ZERO, least, -1)


@remembered
def never_negative(a: Expr) -> bool:
    """Whether `a >= 0` can be proved, knowing that each variable stays below its extent."""
    if a.low >= 0 or a.high < 0:
        return a.low >= 0
    least = _least(terms(a))
    return least is not None and (least.low >= 0 or _without_remainders(least).low >= 0)


def _without_remainders(size: Expr) -> Expr:
    """A lower bound, in which each remainder that is subtracted has become its divisor."""
    total: Polynomial = {}
    for atoms, factor in terms(size).items():
        remainder = factor < 0 and len(atoms) == 1 and atoms[0].op == "mod"
        total = poly.plus(total, terms(atoms[0].args[1]) if remainder else {atoms: 1}, factor)
    return poly.expression(total)


def _least(polynomial: Polynomial) -> Expr | None:
    """A lower bound that holds no variables, but may hold symbols."""
    total: Polynomial = {}
    for atoms, factor in polynomial.items():
        term: Polynomial = {(): factor}
        for atom in atoms:
            if atom.low < 0 and len(atoms) > 1:
                return None
            bound = atom if atom.is_dimension else const(atom.low) if factor > 0 else _greatest_atom(atom)
            term = poly.times(term, terms(bound))
        total = poly.plus(total, term)
    return poly.expression(total)


def _greatest_atom(atom: Expr) -> Expr:
    extent = None
    if atom.op == "variable":
        extent = atom.extent
    elif atom.op in ("mod", "checked") and atom.args[-1].is_dimension:
        extent = atom.args[-1]
    elif atom.op == "floordiv":
        extent = _quotient_extent(*atom.args)
    return const(atom.high) if extent is None else add(extent, ONE, -1)


def _normal(polynomial: Polynomial) -> Expr:
    while len(polynomial) > 1 and (joined := _rejoin(polynomial)) is not None:
        polynomial = joined
    return poly.expression(polynomial)


def _rejoin(polynomial: Polynomial) -> Polynomial | None:
    """Undo one split: `x % d + x // d * d` is `x`, and `x % d + x // d % e * d` is `x % (d * e)`."""
    remainders = [(atoms, atom) for atoms in polynomial for atom in atoms if atom.op == "mod"]
    for atoms, remainder in remainders:
        x, d = remainder.args
        position = atoms.index(remainder)
        stride = {atoms[:position] + atoms[position + 1 :]: polynomial[atoms]}
        quotient = floordiv(x, d)
        wraps = [other.args[1] for _, other in remainders if other is not remainder]
        for wrap in (None, *wraps):
            upper = poly.times(poly.times(stride, terms(d)), terms(quotient if wrap is None else mod(quotient, wrap)))
            upper.pop((), None)
            if upper and atoms not in upper and all(polynomial.get(term) == factor for term, factor in upper.items()):
                high_part = quotient if wrap is None else mod(quotient, wrap)
                parts = poly.plus(terms(remainder), terms(multiply(high_part, d)))
                whole = terms(x if wrap is None else mod(x, multiply(d, wrap)))
                if whole != parts:
                    return poly.plus(polynomial, poly.times(stride, poly.plus(whole, parts, -1)))
    return None


def minimum(a: Expr, b: Expr) -> Expr:
    if never_negative(add(b, a, -1)):
        return a
    if never_negative(add(a, b, -1)):
        return b
    return node("min", DType.INDEX, poly.monomial((a, b)), None, min(a.low, b.low), min(a.high, b.high))


def maximum(a: Expr, b: Expr) -> Expr:
    if never_negative(add(a, b, -1)):
        return a
    if never_negative(add(b, a, -1)):
        return b
    return node("max", DType.INDEX, poly.monomial((a, b)), None, max(a.low, b.low), max(a.high, b.high))


def without_clamps(size: Expr) -> Expr:
    """A sum in which the lengths of two slices add up again: `min(n, 2) + max(n - 2, 0)` is `n`."""
    atoms = [atoms[0] for atoms, factor in terms(size).items() if factor == 1 and len(atoms) == 1]
    for low, high in itertools.permutations(atoms, 2):
        if (low.op, high.op) == ("min", "max"):
            a, b = low.args
            for c, d in itertools.permutations(high.args):
                if a - b is c - d:
                    return without_clamps(size - low - high + a + d)
    return size


@remembered
def less(a: Expr, b: Expr) -> Expr:
    excess = add(a, b, -1)
    if never_negative(excess):
        return FALSE
    if never_negative(add(const(-1), excess, -1)):
        return TRUE
    # Comparing coarse parts alone lets every lane of an aligned vector share one test.
    for unit in sorted({abs(factor) for atoms, factor in terms(excess).items() if atoms}, reverse=True):
        coarse, fine = _split(excess, const(unit))
        if unit > 1 and _within(fine, const(unit)):
            return less(coarse, ZERO)
    return node("less", DType.BOOL, _sides(excess))


def equal(a: Expr, b: Expr) -> Expr:
    if a is b:
        return TRUE
    if less(a, b) is TRUE or less(b, a) is TRUE:
        return FALSE
    return node("equal", DType.BOOL, poly.monomial(_sides(add(a, b, -1))))


def _sides(difference: Expr) -> tuple[Expr, Expr]:
    parts = terms(difference).items()
    return poly.expression({t: c for t, c in parts if c > 0}), poly.expression({t: -c for t, c in parts if c < 0})


def strides(shape: Sequence[Expr]) -> tuple[Expr, ...]:
    """Row-major."""
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def flatten(indices: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    return _flatten(tuple(indices), tuple(shape))


@remembered
def _flatten(indices: tuple[Expr, ...], shape: tuple[Expr, ...]) -> Expr:
    return weighted_sum(zip(indices, strides(shape), strict=True))


def unflatten(flat: Expr, shape: Sequence[Expr]) -> tuple[Expr, ...]:
    """The inverse of `flatten`, for a position that lies within the shape."""
    indices: list[Expr] = []
    outermost = True
    for size, stride in zip(shape, strides(shape), strict=True):
        quotient = floordiv(flat, stride)
        indices.append(ZERO if size is ONE else quotient if outermost else mod(quotient, size))
        outermost &= size is ONE
    return tuple(indices)


def stride_along(address: Expr, axis: Expr) -> Expr | None:
    """How far `address` moves with each step of `axis`, or None if the steps are uneven."""
    groups = poly.by_variables(terms(address))
    stride = groups.pop((axis,), {})
    uneven = any(axis in atom.variables for moving in groups for atom in moving)
    return None if uneven else poly.expression(stride)


def value_at(expr: Expr | int, dims: Mapping[str, int] | None = None) -> int:
    """A dimension's value, with each symbol at its entry in `dims`, or else at its bound."""
    expr = as_expr(expr)
    if not expr.symbols:
        return int(expr)
    from planner.ir.rewrite import substitute  # It builds on this module.

    return int(substitute(expr, {s: const((dims or {}).get(s.value, s.high)) for s in expr.symbols}))
