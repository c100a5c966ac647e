"""Shortens the way from integers to integers: from a product's sums, or other levels, to the next levels.

A QDQ file scales, adds a bias or a residual, divides and adds a zero point. All that is one multiply-add for each
integer, with factors that are known at load. Their last bits differ from the file's, as a float product's would, so
`precision=fp32` keeps the file's arithmetic.
"""

from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from planner.ir.dtypes import DType
from planner.ir.expr import ONE, TRUE, Expr, const
from planner.ir.graph import Graph, axes_of, is_view, static_tensors
from planner.ir.primitives import Constant, Map, Reduce, identity_of
from planner.ir.rewrite import inline
from planner.ir.scalar import apply, before_saturation, cast, nearest_byte, select
from planner.ir.tensor import Tensor, origins_of
from planner.simplify.constants import as_weight, is_static, tabulated
from planner.simplify.integers import BYTES, as_dequantised

_SCALES = 1e-18, 1e18
"""Between these, a level times a scale and a scale's reciprocal are ordinary floats."""
_LONGEST = 8
"""The most tensors that are folded into one."""


class _Quantised(NamedTuple):
    """The byte that is nearest to `round(steps) + zero`."""

    steps: Expr
    zero: int


def _as_quantised(tensor: Tensor) -> _Quantised | None:
    if type(tensor.op) is not Map or (whole := before_saturation(tensor.op.body)) is None:
        return None
    rounded, zero = whole.args if whole.op == "add" else (whole, const(0, DType.F32))
    is_level = zero.op == "const" and abs(zero.value) < 256 and zero.value % 1 == 0
    return _Quantised(rounded.args[0], int(zero.value)) if rounded.op == "round" and is_level else None


def _is_scale(e: Expr) -> bool:
    return e.op == "const" and bool(_SCALES[0] < e.value < _SCALES[1])


def shorten_requantisation(graph: Graph, exactly: bool) -> None:
    consumers = graph.consumers()
    static = static_tensors(consumers)
    for tensor in consumers:
        if tensor in static:
            continue
        if (found := _as_quantised(tensor)) is None:
            _shorten_dynamic(tensor, consumers, exactly)
            continue
        if found.steps.op == "mul" and is_static(factor := found.steps.args[1], static):
            steps = found.steps.args[0] * tabulated(factor, tensor, "scale", static)
            tensor.op = Map(axes_of(tensor), nearest_byte(apply("round", steps) + found.zero, tensor.dtype))
        elif found.steps.op == "div" and _is_scale(found.steps.args[1]):
            pooled = _pool_levels(tensor, found)
            if not pooled and not exactly:
                _Folder(tensor, consumers, static).fold(found)


def _shorten_dynamic(tensor: Tensor, consumers: dict[Tensor, list[Tensor]], exactly: bool) -> None:
    """Where a request decides the scale and the zero point, one division serves all of a work-item's elements.

    Ties can then go the other way, so levels that the model itself gives out keep the file's arithmetic.
    """
    whole = before_saturation(tensor.op.body) if type(tensor.op) is Map else None
    if whole is None or whole.op != "add" or whole.args[0].op != "round":
        return
    (steps,), zero = whole.args[0].args, whole.args[1]
    if steps.op != "div" or (scale := steps.args[1]).op != "load" or not scale.variables < steps.args[0].variables:
        return
    if not exactly and tensor not in consumers[tensor]:
        reciprocal = apply("min", 1 / scale, float(np.finfo(np.float32).max))
        tensor.op = Map(axes_of(tensor), nearest_byte(steps.args[0] * reciprocal + zero, tensor.dtype))
    readers = list(consumers.get(scale.value, ()))
    for reader in readers:  # Some multiply it by the scale of a product's weights.
        if is_view(reader):
            readers += [later for later in consumers.get(reader, ()) if later is not reader]
        elif type(op := reader.op) is Map and op.body.op == "mul" and op.body.args[1].op == "const":
            reader.op = Map(op.axes, op.body.args[0] * as_weight(op.body.args[1], f"{reader.name}#scale"))


def _pool_levels(tensor: Tensor, found: _Quantised) -> bool:
    """The greatest of some dequantised levels, quantised as they were, is the greatest level."""
    load, scale = found.steps.args
    pool = load.value.op if load.op == "load" and load is load.value[axes_of(tensor)] else None
    if not isinstance(pool, Reduce) or pool.kind != "max" or load.value.shape != tensor.shape:
        return False
    lowest = identity_of("max", DType.F32)
    guard, tap, padding = pool.body.args if pool.body.op == "select" else (TRUE, pool.body, lowest)
    if tap.op != "load" or tap.args[0] is not guard or padding is not lowest or type(tap.value.op) is not Map:
        return False
    parts = as_dequantised(tap.value.op.body)
    if parts is None or (parts.levels.dtype, parts.scale, parts.zero.constant) != (tensor.dtype, scale, found.zero):
        return False
    body = select(guard, inline(tap, tap.value.op.axes, parts.levels), identity_of("max", tensor.dtype))
    tensor.op = replace(pool, body=body)
    tensor.origins = tuple(dict.fromkeys((*tap.value.origins, *load.value.origins, *tensor.origins)))
    return True


class _Folder:
    """Writes a tensor's steps as a sum of integers, each times a static factor, and a static shift."""

    def __init__(self, tensor: Tensor, consumers: dict[Tensor, list[Tensor]], static: set[Tensor]) -> None:
        self.tensor, self.consumers, self.static = tensor, consumers, static
        self.terms: list[tuple[Expr, Expr]] = []
        self.shifts: list[Expr] = []
        self.folded: list[Tensor] = []

    def fold(self, found: _Quantised) -> None:
        """Ties go to even steps. An odd zero point would turn them round, so then the level's complement is found."""
        tensor, (value, scale), sign = self.tensor, found.steps.args, -1 if found.zero % 2 else 1
        zero = found.zero if sign > 0 else int(sum(tensor.dtype.limits)) - found.zero
        bounds = []
        while (value := self._opened(value)).op in ("min", "max") and value.args[1].op == "const":
            bounds.append((value.op if sign > 0 else {"min": "max", "max": "min"}[value.op], value.args[1]))
            value = value.args[0]
        if not self._add(value, const(sign, DType.F32)) or not self.terms:
            return
        steps = self._table(reduce(Expr.__add__, self.shifts, const(0, DType.F32)) / scale + zero, "shift")
        for number, (integer, factor) in enumerate(self.terms):
            steps = integer * self._table(factor / scale, f"factor{number}") + steps
        for op, bound in reversed(bounds):
            limit, (low, high) = bound * sign / scale + zero, tensor.dtype.limits
            saturates_anyway = limit.value <= low if op == "max" else limit.value >= high
            steps = steps if saturates_anyway else apply(op, steps, limit)
        level = nearest_byte(steps, tensor.dtype)
        tensor.op = Map(axes_of(tensor), level if sign > 0 else apply("not", level))
        tensor.origins = origins_of((*reversed(self.folded), tensor))

    def _table(self, value: Expr, role: str) -> Expr:
        """Even a lone number is a weight. As text, it would keep repeated layers from sharing a program."""
        if value.op != "const" or value.value == 0:
            return tabulated(value, self.tensor, role, self.static)
        table = Tensor((ONE,), DType.F32, Constant(np.array([value.value], np.float32)), f"{self.tensor.name}#{role}")
        self.static.add(table)
        return table[0]

    def _add(self, e: Expr, factor: Expr) -> bool:
        """Add `e` times `factor` to the sum, if it has that form."""
        e = self._opened(e)
        fixed = [is_static(arg, self.static) for arg in e.args]
        if is_static(e, self.static):
            self.shifts.append(cast(e, DType.F32) * factor)
        elif e.op == "cast" and e.dtype is DType.F32 and e.args[0].dtype in BYTES:
            self.terms.append((e, factor))
        elif e.op == "cast" and e.dtype is DType.F32 and e.args[0].dtype is DType.I32:
            whole = self._opened(e.args[0])
            corrected = whole.op == "sub" and is_static(whole.args[1], self.static)
            self.shifts += [-cast(whole.args[1], DType.F32) * factor] if corrected else []
            self.terms.append((cast(whole.args[0] if corrected else whole, DType.F32), factor))
        elif e.op in ("add", "sub"):
            return self._add(e.args[0], factor) and self._add(e.args[1], factor if e.op == "add" else -factor)
        elif e.op == "mul" and any(fixed):
            return self._add(e.args[fixed[0]], factor * e.args[not fixed[0]])
        else:
            return False
        return True

    def _opened(self, e: Expr) -> Expr:
        """In place of a load of elementwise work, that work, unless others need it too and it is no dequantising.

        Merged siblings each take a slice of the work that they share.
        """
        while e.op == "load" and e.args[0] is TRUE and len(self.folded) < _LONGEST:
            source = e.value
            if type(source.op) is not Map or source in self.static or source.dtype not in (DType.F32, DType.I32):
                break
            at, axes = e.args[1:], axes_of(self.tensor)
            if len(at) != len(axes) or any((i - axis).constant is None for i, axis in zip(at, axes, strict=True)):
                break
            readers, sliced = self.consumers.get(source, ()), source.shape != self.tensor.shape
            if len(readers) > 1 and not as_dequantised(source.op.body) and not (sliced and all(map(is_view, readers))):
                break
            self.folded.append(source)
            e = inline(e, source.op.axes, source.op.body)
        return e
