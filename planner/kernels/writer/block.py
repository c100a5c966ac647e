"""A block of C statements, and how one scalar expression is printed into it."""

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Self

from planner.ir import polynomial
from planner.ir.dtypes import DType
from planner.ir.expr import TRUE, Expr, node, variable, walk
from planner.ir.moments import ROW_MOMENTS, STRIP_PITCH
from planner.kernels.writer.dialect import C_TYPES, CONVERSIONS, FLOAT_FUNCTIONS, INFIX, INTEGER_HELPERS, literal

if TYPE_CHECKING:
    from planner.kernels.writer.source import Source

_ALWAYS_NAMED = {"read", "checked", "floordiv", "mod"}
_REPEATS_OPERANDS = {"min", "max", "abs"}
_INT_RANGE = range(-(2**31) + 1, 2**31)


def flag(text: str) -> Expr:
    """A condition that the skeleton computes."""
    return node("register", DType.BOOL, (), (text, 0))


def c_type(expr: Expr) -> str:
    """Indices are 32-bit wherever their range allows."""
    if expr.dtype is DType.INDEX:
        return "int" if expr.low in _INT_RANGE and expr.high in _INT_RANGE else "long"
    return C_TYPES[expr.dtype]


def bare(text: str) -> str:
    """Without the parentheses around the whole."""
    if not text.startswith("("):
        return text
    depth = 0
    for position, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if depth == 0:
            return text[1:-1] if position == len(text) - 1 else text
    return text


def _is_whole(e: Expr) -> bool:
    """Whether a float has no fraction, like a rounded quotient plus a zero point."""
    if e.op == "add":
        return all(map(_is_whole, e.args))
    return e.op == "round" or (e.op == "cast" and e.args[0].dtype.is_integer) or (e.op == "const" and e.value % 1 == 0)


class Block:
    """A variable is printed as its name, so the skeleton must declare it. A named value is never recomputed."""

    def __init__(self, source: "Source", outer: "Block | None" = None) -> None:
        self.source = source
        self.lines: list[str] = []
        self.names: dict[Expr, str] = dict(outer.names) if outer else {}

    def __str__(self) -> str:
        return "\n".join(self.lines)

    def inner(self) -> Self:
        """A block that comes later or deeper, and so sees this one's names."""
        return type(self)(self.source, self)

    def add(self, line: str) -> None:
        self.lines.append(line)

    def declare(self, prefix: str, value: str, extent: Expr | int) -> Expr:
        """An index that the skeleton computes. It must be below `extent` wherever it is used unguarded."""
        name = self.source.fresh(prefix)
        axis = variable(name, extent)
        self.add(f"const {c_type(axis)} {name} = {value};")
        return axis if axis.op == "variable" else node("variable", DType.INDEX, (), (name, axis.extent), 0, 0)

    def value(self, expr: Expr) -> str:
        """Its text, after statements for the parts that are loaded or used twice."""
        nodes = list(walk([expr], lambda e: e not in self.names))
        uses = Counter(arg for e in nodes if e not in self.names for arg in e.args * (1 + (e.op in _REPEATS_OPERANDS)))
        texts: dict[Expr, str] = {}
        for e in nodes:
            if e in self.names:
                texts[e] = self.names[e]
                continue
            texts[e] = self.spell(e, [texts[arg] for arg in e.args])
            if e.op in _ALWAYS_NAMED or (uses[e] > 1 and e.args and e.op != "register"):
                texts[e] = self._name(e, texts[e])
        return texts[expr]

    def named(self, expr: Expr) -> str:
        text = self.value(expr)
        return text if expr in self.names or not expr.args or expr.op == "register" else self._name(expr, text)

    def _name(self, expr: Expr, text: str) -> str:
        name = self.source.fresh({DType.INDEX: "i", DType.BOOL: "is"}.get(expr.dtype, "x"))
        self.add(f"const {c_type(expr)} {name} = {bare(text)};")
        self.names[expr] = name
        return name

    def hoist(self, expr: Expr, moving: Iterable[Expr]) -> None:
        """Compute here whatever in the expression does not depend on the variables of a loop further in."""
        moving = frozenset(moving)
        for e in walk([expr], lambda e: not moving.isdisjoint(e.variables)):
            if e.op == "sum" and not moving.isdisjoint(e.variables):
                fixed = {
                    atoms: c
                    for atoms, c in polynomial.terms(e).items()
                    if all(moving.isdisjoint(a.variables) for a in atoms)
                }
                self.named(polynomial.expression(fixed))
            elif moving.isdisjoint(e.variables) and e.op != "product":
                self.named(e)

    def spell(self, e: Expr, args: list[str]) -> str:
        match e.op:
            case "const":
                return (e.dtype is DType.INDEX and self.source.size(e.value)) or literal(e.value, e.dtype)
            case "symbol":
                return self.source.symbol(e)
            case "variable":
                return str(e.value[0])
            case "register":
                return f"{e.value[0]}[{bare(args[0])}]" if args else str(e.value[0])
            case "read":
                element = self.widened(
                    f"{self.source.pointer(e.value)}[{bare(args[1])}]", self.source.spec.parameters[e.value].dtype
                )
                return element if e.args[0] is TRUE else f"({args[0]} ? {element} : {literal(0, e.dtype)})"
            case "checked":
                status, code = (self.source.pointer(e.value[0]), e.value[1]) if e.value else ("0", 0)
                return f"{self.source.helper('checked_index')}({', '.join(map(bare, args))}, {status}, {code})"
            case "select":
                return f"({args[0]} ? {args[1]} : {args[2]})"
            case "cast" | "to_index":
                return f"(({c_type(e)}){args[0]})"
            case "reinterpret":
                return f"{self.source.helper('reinterpret', c_type(e.args[0]), c_type(e))}({bare(args[0])})"
            case "narrow":
                return self.widened(self.rounded(args[0], e.value), e.value)
            case "row_mean" | "row_variance":
                return self._row_moment(e)
            case "less" | "less_equal" | "equal":
                return f"({args[0]} {INFIX[e.op]} {args[1]})"
        if e.dtype is DType.INDEX:
            return self._index(e, args)
        return self.float_operation(e, args, c_type(e)) if e.dtype.is_float else self._integer(e, args)

    def _row_moment(self, e: Expr) -> str:
        if (first := e.args[0]).op != "read":  # Its guard never holds.
            return literal(0, e.dtype)
        guard, address = map(self.value, first.args)
        arguments = f"{ROW_MOMENTS.index(e.op)}, {self.source.pointer(first.value)} + {address}, {bare(guard)}"
        return f"{self.source.helper('row_moment', e.value, STRIP_PITCH)}({arguments})"

    def widened(self, text: str, stored: DType) -> str:
        helper = CONVERSIONS.get(stored, ((), ()))[0]
        if helper:
            return f"{self.source.helper(*helper)}({text})"
        return f"({text} != 0)" if stored is DType.BOOL else text

    def rounded(self, text: str, stored: DType) -> str:
        return f"{self.source.helper(*CONVERSIONS[stored][1])}({bare(text)})" if stored in CONVERSIONS else text

    def _index(self, e: Expr, args: list[str]) -> str:
        wide = "long" in map(c_type, (e, *e.args))
        cast = "(long)" if wide else ""
        if e.op == "sum":
            return self._sum(e, args, cast)
        if e.op == "product":
            return f"({cast}{' * '.join(args)})"
        a, b = args
        if e.op in ("min", "max"):
            return f"({a} {'<' if e.op == 'min' else '>'} {b} ? {a} : {b})"
        b = b if e.args[1].low > 0 else f"({b} > 0 ? {b} : 1)"
        kind = "long" if wide else "int"
        if e.args[0].low < 0:
            return (
                f"{self.source.helper('floor_div' if e.op == 'floordiv' else 'floor_mod', kind)}({bare(a)}, {bare(b)})"
            )
        return f"(({kind})((u{kind}){a} {'/' if e.op == 'floordiv' else '%'} (u{kind}){b}))"

    def _sum(self, e: Expr, args: list[str], cast: str) -> str:
        factors, offset = e.value
        terms = list(zip(factors, e.args, args, strict=True))
        parts = []
        # A part of the sum that `hoist` named is reused.
        for known in reversed(self.names):
            if known.op == "sum" and known.value[1] == offset and len(known.args) < len(terms):
                inside = set(zip(known.value[0], known.args, strict=True))
                if inside <= {term[:2] for term in terms}:
                    parts, terms, offset = [f"{cast}{self.names[known]}"], [t for t in terms if t[:2] not in inside], 0
                    break
        for factor, _, text in terms:
            number = self.source.size(abs(factor)) or literal(abs(factor), DType.INDEX)
            parts.append(f"{'-' if factor < 0 else '+'} {cast}{text}" + ("" if abs(factor) == 1 else f" * {number}"))
        if offset:
            parts.append(
                f"{'-' if offset < 0 else '+'} {self.source.size(abs(offset)) or literal(abs(offset), DType.INDEX)}"
            )
        return f"({' '.join(parts).removeprefix('+ ')})"

    def float_operation(self, e: Expr, args: list[str], kind: str) -> str:
        """`kind` is the C type, which on a CPU may be a vector."""
        a, b = args[0], args[-1]
        target = self.source.target
        fast = self.source.spec.relaxed and target.capability > 0 and e.dtype is DType.F32
        if e.op == "neg":
            return f"(-{a})"
        if e.op in ("min", "max"):
            loses, wins = ("<", ">") if e.op == "max" else (">", "<")
            is_limit = e.args[1].op == "const" and e.args[1].value == e.args[1].value
            if target.capability >= 80 and e.dtype is DType.F32 and (fast or not is_limit):  # A limit keeps a -0.
                return f"{self.source.helper('extreme', e.op)}({bare(a)}, {bare(b)})"
            if is_limit:
                return f"({a} {loses} {b} ? {b} : {a})"
            return f"(({a} {wins} {b}) | ({a} != {a}) ? {a} : {b})"
        if e.op == "div" and self.source.spec.relaxed and 1e-30 < abs(e.args[1].constant or 0) < 1e30:
            return f"({a} * {literal(1 / e.args[1].value, e.dtype)})"
        if fast and e.op in ("erf", "tanh") and target.fp8 and self.source.spec.stores_only_e4m3:
            return f"{self.source.helper(f'rough_{e.op}')}({bare(a)})"
        if fast and e.op in ("div", "exp", "erf", "tanh", "sqrt"):
            return f"{self.source.helper(f'fast_{e.op}')}({', '.join(map(bare, args))})"
        if e.op in ("normal_cdf", "logistic"):
            return f"{self.source.helper(e.op, 'fast' if fast else 'exact')}({bare(a)})"
        if e.op in INFIX:
            return f"({a} {INFIX[e.op]} {b})"
        if target.kind == "cpu" and e.op == "round" and _is_whole(e.args[0]):
            return a
        if target.kind == "cpu" and e.dtype is DType.F32 and e.op in ("exp", "erf", "tanh", "round"):
            return f"{self.source.helper(f'inline_{e.op}', kind)}({bare(a)})"
        if target.kind == "cpu" and e.dtype is DType.F32 and e.op in ("sin", "cos", "tan"):
            return f"{self.source.helper('inline_circular', e.op, kind)}({bare(a)})"
        return f"{FLOAT_FUNCTIONS.get(e.op, e.op)}({', '.join(map(bare, args))})"

    def _integer(self, e: Expr, args: list[str]) -> str:
        a, b, kind = args[0], args[-1], c_type(e)
        if e.dtype is DType.BOOL:
            logic = {"and": "&&", "min": "&&", "mul": "&&", "or": "||", "max": "||", "add": "||", "xor": "!="}
            return f"(!{a})" if e.op == "not" else f"({a} {logic[e.op]} {b})"
        if e.op in INTEGER_HELPERS:
            return f"{self.source.helper(INTEGER_HELPERS[e.op], kind)}({bare(a)}, {bare(b)})"
        if e.op in ("min", "max"):
            return f"({a} {'<' if e.op == 'min' else '>'} {b} ? {a} : {b})"
        # Unsigned arithmetic wraps around, where signed overflow would be undefined.
        wrap = "(ulong)" if e.dtype.size == 8 else "(uint)"
        unary = {"neg": f"0 - {wrap}{a}", "not": f"~{a}", "abs": f"{a} < 0 ? 0 - {wrap}{a} : {wrap}{a}"}
        return f"(({kind})({unary.get(e.op) or f'{wrap}{a} {INFIX[e.op]} {wrap}{b}'}))"
