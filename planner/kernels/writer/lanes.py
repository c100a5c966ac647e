"""Statements on tiles: short private arrays with one element for each *lane*, the variable `l`.

Whatever does not depend on the lane is computed once. Lanes that lie side by side in memory move as one vector. A GPU
computes lane by lane in an unrolled loop; a CPU computes on whole vector registers.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

from planner.ir.dtypes import DType
from planner.ir.expr import FALSE, TRUE, ZERO, Expr, const, node, variable, walk
from planner.ir.polynomial import content
from planner.ir.rewrite import substitute
from planner.ir.scalar import as_index, before_saturation, maximum, minimum
from planner.kernels.writer.block import Block, bare, c_type
from planner.kernels.writer.dialect import C_TYPES, INFIX, VECTOR_ELEMENTS
from planner.kernels.writer.source import Source

_PACKED = (DType.F32, DType.TF32, DType.F16, DType.I8, DType.U8, DType.I32, DType.F8_E4M3)
"""Stored types that move as vectors."""
_INTEGERS = (DType.I8, DType.U8, DType.I16, DType.I32)
"""On a CPU these do too."""
_BYTES = (DType.I8, DType.U8)
_NOT_ARITHMETIC = {"read", "register", "cast", "narrow", "reinterpret", "select"}

Fetched = Literal["all", "weights", "inputs"]


class _RangeChecks(NamedTuple):
    probe: str
    """The name of a word that stays 0 while all halves are finite."""
    exact_checks: list[str]


def lane_of(count: int) -> Expr:
    return variable("l", count)


class Lanes(Block):
    def __init__(self, source: Source, outer: Block | None = None) -> None:
        super().__init__(source, outer)
        self.elements: dict[Expr, str] = dict(outer.elements) if isinstance(outer, Lanes) else {}
        """How to spell lane `l` of each read that was fetched as a vector."""
        self.vectors: dict[Expr, str] = dict(outer.vectors) if isinstance(outer, Lanes) else {}
        self.on_cpu = source.target.kind == "cpu"
        self._range_checks: _RangeChecks | None = None

    def tile(self, name: str, dtype: DType, lane: Expr) -> None:
        size = "" if lane is ZERO else f"[{lane.extent}]"
        aligned = "" if not size else " ALIGNED" if self.on_cpu else " __attribute__((aligned(4)))" * (dtype in _BYTES)
        self.add(f"{C_TYPES[dtype]} {name}{size}{aligned};")

    def register(self, name: str, dtype: DType, lane: Expr) -> Expr:
        """A tile's present contents as an expression. A later call gives a different one, as it may be overwritten."""
        return node("register", dtype, () if lane is ZERO else (lane,), (name, self.source.fresh("version")))

    def fetch(self, expr: Expr, lane: Expr, which: Fetched = "all") -> None:
        """Start the expression's loads here, well before their use. Those that need an earlier result must wait."""
        for read in expr.loads:
            if read.op == "read" and not any(use.op == "result" for use in read.loads):
                direct = all(e.op != "checked" for e in walk([read]))
                stored = (self.source.spec.parameters[e.value] for e in read.loads if e.op == "read")
                if which == ("inputs" if direct and all(p.constant or p.row_table for p in stored) else "weights"):
                    continue
                if lane in read.variables:
                    self._fetch_vector(read, lane)
                else:
                    self.value(read)

    def assign(self, name: str, expr: Expr, lane: Expr) -> None:
        if (word := self._word(expr, lane) if _is_worth_words(expr) else None) is not None:
            self.add(f"EACH(w, {int(lane.extent) // 4}) ((uint *){name})[w] = {word};")
        elif lane is ZERO:
            self.add(f"{name} = {bare(self.value(expr))};")
        elif self.on_cpu and expr.dtype is DType.F32 and expr.op not in ("cast", "narrow"):
            self.add(f"VECTOR({lane.extent}, {name}) = {bare(self.vector(expr, lane))};")
        elif self.on_cpu and expr.dtype is not DType.BOOL and _is_native(expr, lane):
            self.add(f"*({_vector_type(expr, lane)} *){name} = {bare(self.vector(expr, lane))};")
        else:
            self.each_lane(lane, f"{name}[l] = {{0}};", expr)

    def _word(self, e: Expr, lane: Expr, word: str = "w") -> str | None:
        """On NVIDIA's cards, four lanes of bytes as one word, if they can be had without taking any apart."""
        source, kind = self.source, e.dtype.value
        if source.target.capability < 75 or e.dtype not in _BYTES or int(lane.extent) % 4:
            return None
        if lane not in e.variables:
            return f"((uchar){self.value(e)} * 0x01010101u)"
        if e.op == "register":
            return f"((const uint *){e.value[0]})[{word}]"
        if e.op == "read":
            self._fetch_vector(e, lane)
            return f"{self.vectors[e]}[{word}]" if e in self.vectors else None
        if (steps := before_saturation(e)) is not None:
            self.tile(floats := source.fresh("steps"), DType.F32, lane)
            self.assign(floats, steps, lane)
            return f"{source.helper('nearest_bytes', kind)}({floats} + 4 * {word})"
        if e.op == "select" and lane not in e.args[0].variables:
            form, args = f"({self.value(e.args[0])} ? {{}} : {{}})", e.args[1:]
        elif e.op in ("min", "max") and source.target.capability >= 90:
            form, args = f"{source.helper('extreme_bytes', e.op, kind)}({{}}, {{}})", e.args
        elif e.op == "not":
            form, args = "~{}", e.args
        else:
            return None
        words = [self._word(arg, lane, word) for arg in args]
        return None if None in words else form.format(*words)

    def store(self, parameter: int, address: Expr, guard: Expr, tile: Expr, lane: Expr) -> None:
        """Write a register to memory."""
        pointer, stored = self.source.pointer(parameter), self.source.spec.parameters[parameter].dtype
        start = self.vector_start(address, guard, stored, lane) if tile.args else None
        if start is None and tile.args and self._store_by_parity(parameter, address, guard, tile, lane):
            return
        if (report := self.source.spec.overflow) and parameter in report.results:
            self.check_range(tile, guard, lane)
        condition = "" if guard is TRUE else "if ({2}) "
        if start is None:
            saturates = stored is DType.F8_E4M3 and self.source.target.fp8
            value = f"{self.source.helper('e4m3_pair')}({{1}}, 0.0f)" if saturates else self.rounded("{1}", stored)
            self.each_lane(lane, f"{condition}{pointer}[{{0}}] = {value};", address, tile, guard)
        else:
            helper = self.source.helper("store_vector", stored.value, int(lane.extent))
            self.each_lane(
                ZERO, f"{condition}{helper}({pointer} + {{1}}, {tile.value[0]});", ZERO, start, guard, whole=True
            )

    def _store_by_parity(self, parameter: int, address: Expr, guard: Expr, tile: Expr, lane: Expr) -> bool:
        """Where columns lie in pairs of partners, the even lanes can be one vector and the odd ones another."""
        stored, count = self.source.spec.parameters[parameter].dtype, int(lane.extent)
        if self.on_cpu or count % 4 or not stored.is_float:
            return False
        half = lane_of(count // 2)
        sides = [[substitute(e, {lane: 2 * half + odd}) for e in (address, guard, tile)] for odd in range(2)]
        sides = [side for side in sides if side[1] is not FALSE]
        if any(self.vector_start(at, when, stored, half) is None for at, when, _ in sides):
            return False
        for at, when, values in sides:
            name = self.source.fresh("side")
            self.tile(name, tile.dtype, half)
            self.assign(name, values, half)
            self.store(parameter, at, when, self.register(name, tile.dtype, half), half)
        return True

    def check_range(self, tile: Expr, guard: Expr, lane: Expr) -> None:
        """Fail the request if a register holds a finite value that is infinite as a half."""
        source, report, count = self.source, self.source.spec.overflow, int(lane.extent)
        assert report is not None
        fault = f"*{source.pointer(report.status)} = *{source.pointer(report.code)};"
        if not tile.args or lane in guard.variables:
            self.each_lane(lane, f"if (({{0}}) && {source.helper('overflows')}({{1}})) {fault}", guard, tile)
            return
        condition = "" if guard is TRUE else f"{self.value(guard)} && "
        exact, name = f"if ({condition}{source.helper('any_overflows', count)}({{0}})) {fault}", tile.value[0]
        if not source.target.tensor_cores or count % 2:
            self.add(exact.format(name))
            return
        with self.range_checks() as batch:
            held = source.fresh("held")
            if not batch.exact_checks:
                self.add(f"uint {batch.probe} = 0;")
            self.add(f"float {held}[{count}]; EACH(l, {count}) {held}[l] = {name}[l];")
            self.add(f"{batch.probe} = {source.helper('probe_halves', count)}({batch.probe}, {held});")
            batch.exact_checks.append(exact.format(held))

    @contextmanager
    def range_checks(self) -> Iterator[_RangeChecks]:
        """The checks within share one branch, which is taken only if some half is not finite, for whatever reason.

        Probing for that costs one instruction for two values, a quarter of the exact check.
        """
        if self._range_checks is not None:
            yield self._range_checks
            return
        batch = self._range_checks = _RangeChecks(self.source.fresh("probe"), [])
        yield batch
        self._range_checks = None
        if batch.exact_checks:
            self.lines += [f"if ({batch.probe}) {{", *batch.exact_checks, "}"]

    def each_lane(self, lane: Expr, statement: str, *exprs: Expr, whole: bool = False) -> None:
        """A statement for every lane, with the expressions' texts in its numbered fields."""
        if lane is ZERO:
            texts = [self.value(expr) for expr in exprs]
            self.add(statement.format(*(texts if whole else map(bare, texts))))
            return
        for e in walk(exprs, lambda e: lane in e.variables and e not in self.elements):
            if e.op == "read" and lane in e.variables:
                self._fetch_vector(e, lane)
        for e in walk(exprs, lambda e: lane in e.variables and e not in self.elements):
            if lane not in e.variables:
                self.named(e)
        body = Block(self.source, self)
        body.names |= self.elements | self._bytes_as_floats(exprs, lane)
        body.add(statement.format(*(bare(body.value(expr)) for expr in exprs)))
        self.add(f"EACH(l, {lane.extent}) " + (str(body) if len(body.lines) == 1 else f"{{\n{body}\n}}"))

    def _bytes_as_floats(self, exprs: Iterable[Expr], lane: Expr) -> dict[Expr, str]:
        """NVIDIA's spelling of each byte that is taken from a word and made a float, with or without a zero point."""
        texts = {}
        for e in walk(exprs) if self.source.target.capability else ():
            whole = e.op == "sub" and (zero := e.args[1].constant) is not None and abs(zero) < 256 and zero % 1 == 0
            widened, less = e.args if whole else (e, const(0, DType.F32))
            if widened.op != "cast" or widened.dtype is not DType.F32 or (byte := widened.args[0]).dtype not in _BYTES:
                continue
            if byte.op in ("read", "register") and lane in byte.variables and (word := self._word(byte, lane, "l / 4")):
                helper = self.source.helper("float_of_byte", byte.dtype.value)
                texts[e] = f"{helper}({word}, l % 4, {self.value(less)})"
        return texts

    def vector_start(self, address: Expr, guard: Expr, stored: DType, lane: Expr) -> Expr | None:
        """Lane 0's address, if the lanes can move as one."""
        start = address - lane
        if lane is ZERO or lane in start.variables or lane in guard.variables:
            return None
        if stored is DType.F8_E4M3 and not self.source.target.fp8:
            return None
        if self.on_cpu:
            return start if int(lane.extent) in (2, 4, 8, 16) and stored in (*_PACKED, *_INTEGERS) else None
        if stored not in _PACKED:
            return None
        size = int(lane.extent) * stored.size
        return start if size % 4 == 0 and content(start) * stored.size % min(size, 16) == 0 else None

    def _fetch_vector(self, read: Expr, lane: Expr) -> None:
        guard, address = read.args
        stored, count = self.source.spec.parameters[read.value].dtype, int(lane.extent)
        if read in self.elements or (start := self.vector_start(address, guard, stored, lane)) is None:
            return
        pointer, condition = f"{self.source.pointer(read.value)} + {self.value(start)}", bare(self.value(guard))
        name = self.source.fresh("v")
        if self.on_cpu:
            kind = _vector_type(read, lane)
            reader = self.source.helper("load_vector", stored.value, count)
            load = f"{reader}({pointer})" if guard is TRUE else f"({condition}) ? {reader}({pointer}) : ({kind})0"
            self.add(f"const {kind} {name} = {load};")
            self.vectors[read], self.elements[read] = name, f"((const {c_type(read)} *)&{name})[l]"
            return
        words = count * stored.size // 4
        self.add(f"uint {name}[{words}]; {self.source.helper('load_words', words)}({name}, {pointer}, {condition});")
        if stored.size == 4:
            self.elements[read] = f"AS_FLOAT({name}[l])" if stored.is_float else f"((int){name}[l])"
        elif stored.size == 2:
            self.elements[read] = f"{self.source.helper('half_of')}({name}[l / 2], l % 2)"
        elif stored.is_float:
            self.elements[read] = self.widened(f"(uchar)({name}[l / 4] >> l % 4 * 8)", stored)
        else:
            self.vectors[read], self.elements[read] = name, f"(({c_type(read)})({name}[l / 4] >> l % 4 * 8))"

    def vector(self, expr: Expr, lane: Expr) -> str:
        """On a CPU, an expression or a condition on floats as one vector. Other parts go lane by lane."""
        texts: dict[Expr, str] = {}
        expr = _upper_limit_first(expr)
        nodes = list(walk([expr], lambda e: _is_native(e, lane)))
        uses = [arg for e in nodes if _is_native(e, lane) for arg in e.args * (1 + (e.op in ("min", "max")))]
        for e in nodes:
            kind = _vector_type(e, lane)
            if lane not in e.variables:
                texts[e] = f"(({kind}){'-(int)' * (e.dtype is DType.BOOL)}{self.named(e)})"
            elif not _is_native(e, lane):
                texts[e] = self._gathered(e, lane)
            else:
                texts[e] = self._native(e, [texts[arg] for arg in e.args], lane)
                if uses.count(e) > 1:
                    name = self.source.fresh("v")
                    self.add(f"const {kind} {name} = {bare(texts[e])};")
                    texts[e] = name
        return texts[expr]

    def _native(self, e: Expr, args: list[str], lane: Expr) -> str:
        kind = _vector_type(e, lane)
        if e.op == "select":
            return f"({args[0]} ? {args[1]} : {args[2]})"
        if e.op == "cast":
            # Processors convert floats only to and from integers of their own size.
            direct = DType.I32 in (e.dtype, e.args[0].dtype)
            return f"CONVERT({kind}, {bare(args[0]) if direct else f'CONVERT(int{lane.extent}, {bare(args[0])})'})"
        if e.dtype is DType.BOOL:
            return f"(~{args[0]})" if e.op == "not" else f"({args[0]} {INFIX[e.op]} {args[1]})"
        if e.op in ("min", "max") and e.dtype.is_integer:
            return f"({args[0]} {'<' if e.op == 'min' else '>'} {args[1]} ? {args[0]} : {args[1]})"
        if e.op == "shift_right":
            return f"({args[0]} >> {args[1]})"
        if e.dtype is DType.I32:
            sign = "<<" if e.op == "shift_left" else INFIX[e.op]
            return f"as_{kind}(as_u{kind}({bare(args[0])}) {sign} as_u{kind}({bare(args[1])}))"
        return self.float_operation(e, args, kind)

    def _gathered(self, e: Expr, lane: Expr) -> str:
        is_mask = e.dtype is DType.BOOL
        if e.op == "read":
            self._fetch_vector(e, lane)
        if e in self.vectors:
            return self.vectors[e]
        if e.op == "register" and not is_mask:
            name = e.value[0]
        else:
            name = self.source.fresh("v")
            self.tile(name, DType.I32 if is_mask else e.dtype, lane)
            self.each_lane(lane, f"{name}[l] = -(int)({{0}});" if is_mask else f"{name}[l] = {{0}};", e)
        return f"VECTOR({lane.extent}, {name})" if e.dtype is DType.F32 else f"(*({_vector_type(e, lane)} *){name})"


def _upper_limit_first(e: Expr) -> Expr:
    """Compilers make a lower limit of 0 into a mask of bits, after which they miss the instruction for a minimum."""
    if e.op == "min" and (raised := e.args[0]).op == "max" and raised.args[1].constant == 0 < (e.args[1].constant or 0):
        return maximum(minimum(raised.args[0], e.args[1]), raised.args[1])
    return e


def _is_worth_words(e: Expr) -> bool:
    return e.op in ("const", "read", "register", "min", "max", "not") or before_saturation(e) is not None


def _vector_type(e: Expr, lane: Expr) -> str:
    """A condition is a mask of integers."""
    return f"{'int' if e.dtype is DType.BOOL else VECTOR_ELEMENTS[e.dtype]}{lane.extent}"


def _is_native(e: Expr, lane: Expr) -> bool:
    if lane not in e.variables or not e.args:
        return False
    if e.dtype is DType.BOOL:
        return e.op in ("and", "or", "xor", "not") or (e.op in INFIX and e.args[0].dtype is DType.F32)
    if e.op == "cast":
        return e.dtype in VECTOR_ELEMENTS and e.args[0].dtype in VECTOR_ELEMENTS
    if e.dtype in _INTEGERS and e.op in ("min", "max"):
        return True
    if e.dtype is DType.I32 and e.op in ("shift_left", "shift_right"):
        return (places := as_index(e.args[1])) is not None and places.low >= 0 and places.high < 32
    if e.dtype is DType.I32:
        return e.op in ("add", "sub", "mul", "select")
    return e.dtype is DType.F32 and (e.op == "select" or e.op not in _NOT_ARITHMETIC)
