"""Integer formulas over dimension symbols: the form in which sizes appear in a plan."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Apply:
    op: str
    args: tuple["int | str | Apply", ...]


Formula = int | str | Apply
"""A number, a symbol's name, or an operation on formulas. Comparisons give 0 or 1."""

TOKENS = "#tokens"
"""The operation `tokens` of rows and a length is their product, unless the sizes have an entry under this name.

That of a packed batch does, as its rows can be shorter than the longest.
"""

_OPERATIONS: dict[str, Callable[[Sequence[int]], int]] = {
    "+": sum,
    "*": math.prod,
    "tokens": math.prod,
    "//": lambda v: v[0] // v[1] if v[1] else 0,
    "%": lambda v: v[0] % v[1] if v[1] else 0,
    "min": min,
    "max": max,
    "<": lambda v: int(v[0] < v[1]),
    "==": lambda v: int(v[0] == v[1]),
    "and": lambda v: int(all(v)),
    "or": lambda v: int(any(v)),
    "not": lambda v: int(not v[0]),
    "if": lambda v: v[1] if v[0] else v[2],
}


def evaluate(formula: Formula, dims: Mapping[str, int]) -> int:
    if isinstance(formula, int):
        return formula
    if isinstance(formula, str):
        return dims[formula]
    if formula.op == "tokens" and TOKENS in dims:
        return dims[TOKENS]
    return _OPERATIONS[formula.op]([evaluate(arg, dims) for arg in formula.args])


def symbols_in(formula: Formula) -> set[str]:
    if isinstance(formula, Apply):
        return {TOKENS} if formula.op == "tokens" else set().union(*map(symbols_in, formula.args))
    return {formula} if isinstance(formula, str) else set()


def span(formula: Formula, ranges: Mapping[str, tuple[int, int]]) -> tuple[int, int]:
    """A least and a greatest value, inclusive, while each symbol stays in its range. They need not be tight."""
    if isinstance(formula, int):
        return formula, formula
    if isinstance(formula, str):
        return ranges[formula]
    if formula.op == "tokens" and TOKENS in ranges:
        return ranges[TOKENS]
    spans = [span(arg, ranges) for arg in formula.args]
    lows, highs = zip(*spans, strict=True)
    operation = _OPERATIONS[formula.op]
    if lows == highs or formula.op in ("+", "min", "max"):
        return operation(lows), operation(highs)
    if formula.op in ("*", "tokens") or (formula.op == "//" and lows[1] > 0):
        corners = [operation(corner) for corner in itertools.product(*spans)]
        return min(corners), max(corners)
    if formula.op == "if":
        return min(lows[1:]), max(highs[1:])
    if formula.op == "//":
        most = max(-lows[0], highs[0])
        return (0 if min(lows) >= 0 else -most), most
    return (min(lows[1] + 1, 0), max(highs[1] - 1, 0)) if formula.op == "%" else (0, 1)


def describe(formula: Formula, nested: bool = False) -> str:
    """The formula as a person would write it."""
    if not isinstance(formula, Apply):
        return str(formula)
    if formula.op in ("min", "max", "not", "if", "tokens"):
        return f"{formula.op}({', '.join(map(describe, formula.args))})"
    text = f" {formula.op} ".join(describe(arg, nested=True) for arg in formula.args).replace("+ -", "- ")
    return f"({text})" if nested else text
