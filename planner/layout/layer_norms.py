"""Dissolves a layer norm that lies between products on tensor cores, so that it has no kernel and is never stored.

With its gain in their weights, and each column of those centred, the products after it read the rows as they were
before it. Their epilogues divide by the row's deviation, and add what the norm's shift comes to. A residual that reads
the norm computes it again. The moments that both need come from the product before it: see `ir/moments.py`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from planner.ir.dtypes import DType
from planner.ir.expr import TRUE, Expr, const
from planner.ir.graph import Graph, axes_of, expand, in_order, is_view, static_tensors
from planner.ir.moments import STRIP, row_moments, strip_moments
from planner.ir.primitives import SQUARES, Contract, Map, Reshape
from planner.ir.rewrite import binding, map_loads, replace, substitute
from planner.ir.tensor import Indices, Tensor, origins_of, reduce
from planner.layout.half_range import WeightBounds
from planner.layout.norm_bounds import has_weight_matrix
from planner.layout.precision import within_halves
from planner.simplify.constants import tabulated, values_of
from planner.simplify.norms import LayerNorm, as_layer_norm, has_own_floats
from planner.simplify.scales import with_constant

_MOST_STRIPS = 64
"""A reader's thread holds a quarter of a row's strips. Beside products of wider rows, a norm takes little time."""


class _Stays(Exception):
    """A norm keeps its kernel. The message is the reason that the plan shows."""


@dataclass
class _Readers:
    views: set[Tensor]
    """The norm's result, and the views through which the others read it."""
    products: list[Tensor] = field(default_factory=list)
    residuals: list[Tensor] = field(default_factory=list)


def dissolve_layer_norms(graph: Graph, bounds: WeightBounds) -> dict[Tensor, str]:
    """Gives the reason for each norm that stays, by its result.

    No reason depends on a size that requests choose, so all of a model's plans pack the same weights.
    """
    norms = _Norms(graph, bounds)
    reasons, dissolved = {}, []
    for norm in norms.found():
        try:
            dissolved.append((norm, norms.readers(norm)))
        except _Stays as reason:
            reasons[norm.result] = str(reason)
    for norm, readers in dissolved:
        norms.dissolve(norm, readers)
    return reasons


class _Norms:
    def __init__(self, graph: Graph, bounds: WeightBounds) -> None:
        self.consumers, self.bounds = graph.consumers(), bounds
        self.static = static_tensors(self.consumers)
        self.before_products = set(in_order(s for t in self.consumers if type(t.op) is Contract for s in t.sources))
        self.halves = within_halves(graph.tensors())

    def found(self) -> Iterator[LayerNorm]:
        operands = (expand(t.op.left, is_view) for t in self.consumers if type(t.op) is Contract)
        for result in dict.fromkeys(operand.value for operand in operands if operand.op == "load"):
            if result.size.high and (norm := as_layer_norm(result, self.consumers, self.static)) is not None:
                yield norm

    def readers(self, norm: LayerNorm) -> _Readers:
        width = norm.source.shape[-1].constant or 0
        if width % STRIP or not 2 <= width // STRIP <= _MOST_STRIPS:
            raise _Stays(f"its rows are not a multiple of {STRIP} wide, from {2 * STRIP} to {_MOST_STRIPS * STRIP:,}")
        if not self._ends_an_epilogue(norm.source):
            raise _Stays("its rows do not come straight from a product of halves")
        if norm.source.dtype is DType.F32 and (norm.source not in self.halves or self._is_output(norm.source)):
            raise _Stays("its rows are kept in float32, and the products after it would round them to halves")
        readers, unseen = _Readers({norm.result}), [norm.result]
        while unseen:
            for reader in self.consumers[read := unseen.pop()]:
                if reader is read:
                    raise _Stays("its result is an output")
                if is_view(reader) and reader.size is read.size:
                    readers.views.add(reader)
                    unseen.append(reader)
                elif type(reader.op) is Contract:
                    readers.products.append(reader)
                elif reader not in readers.residuals:
                    readers.residuals.append(reader)
        for product in readers.products:
            self._check_product(product, norm, readers.views)
        if not all(self._is_residual(reader, norm, readers.views) for reader in readers.residuals):
            raise _Stays("something other than a product, or a product's epilogue, reads its result")
        return readers

    def _is_output(self, tensor: Tensor) -> bool:
        """Itself, or in another shape."""
        return any(r is tensor or (type(r.op) is Reshape and self._is_output(r)) for r in self.consumers[tensor])

    def _ends_an_epilogue(self, tensor: Tensor) -> bool:
        """Whether its last axis is the columns of a product of halves, through work that nothing else reads."""
        op = tensor.op
        if tensor.full_range or tensor in self.static or not tensor.dtype.is_float:
            return False
        if isinstance(op, Contract):
            return op.columns == op.axes[-1:]
        if not isinstance(op, Map) or type(op) not in (Map, Reshape):
            return False
        sources = (load.value for load in op.body.loads if _reads_rows(load, op.axes[-1]))
        return any(s.size is tensor.size and len(self.consumers[s]) == 1 and self._ends_an_epilogue(s) for s in sources)

    def _check_product(self, product: Tensor, norm: LayerNorm, views: set[Tensor]) -> None:
        op = product.op
        assert isinstance(op, Contract)
        left = expand(op.left, lambda t: t in views and t is not norm.result)
        if not has_weight_matrix(op, self.static) or op.batch or not _reads_rows(left, op.over[0]):
            raise _Stays("a product after it does not multiply its rows by a matrix of weights")
        if not has_own_floats(op.right, self.consumers):
            raise _Stays("a product after it has weights that are quantised or shared")
        # Plans for tasks read less of a model's head than its own plan does, and would pack it differently.
        if product not in self.before_products:
            raise _Stays("a product after it is the model's last")
        beyond = product.full_range or (product.dtype is DType.F16 and norm.source.dtype is not DType.F16)
        if beyond or not np.isfinite(values_of(norm.gain)).all() or self.bounds.exceed_half(2 * _gained(op, norm)):
            raise _Stays("halves might not hold its rows, or the next weights times its gain")

    def _is_residual(self, reader: Tensor, norm: LayerNorm, views: set[Tensor]) -> bool:
        op = reader.op
        if type(op) is not Map or reader.size is not norm.result.size or not self._ends_an_epilogue(reader):
            return False
        body = expand(op.body, lambda t: t in views and t is not norm.result)
        return all(_reads_rows(load, op.axes[-1]) for load in body.loads if load.value is norm.result)

    def dissolve(self, norm: LayerNorm, readers: _Readers) -> None:
        strips = strip_moments(norm.source)
        strips.origins = origins_of([*norm.parts, norm.result])
        for reader in (*readers.products, *readers.residuals):
            reader.op = reader.op.with_expressions(
                lambda e: expand(e, lambda t: t in readers.views and t is not norm.result)
            )
            (self._into_product if reader in readers.products else self._into_residual)(reader, norm, strips)

    def _into_product(self, product: Tensor, norm: LayerNorm, strips: Tensor) -> None:
        op = product.op
        assert isinstance(op, Contract)
        at, gained = op.left.args[1:], _gained(op, norm)
        centred = gained - self._column_sums(product, gained, "sums") / int(op.over[0].extent)
        sums = Tensor(product.shape, DType.F32, Contract(op.axes, op.over, norm.source[at], centred))
        sums.name, sums.origins = f"{product.name}#unscaled", product.origins
        body = sums[op.axes] * (_mean_and_factor(norm, strips, at)[1] * _typical(norm.gain))
        if norm.shift is not None:
            shift = self._column_sums(product, op.right * _at(norm.shift, norm, at), "shift")
            reader, *others = self.consumers[product]
            body = body if not others and self._added_to_bias(reader, shift, op.axes) else body + shift
        product.op, product.origins = Map(op.axes, body), origins_of([strips, product])

    def _into_residual(self, reader: Tensor, norm: LayerNorm, strips: Tensor) -> None:
        op = reader.op
        assert isinstance(op, Map)
        shift = norm.shift
        if shift is not None and op.body.op == "add" and all(arg.op == "load" for arg in op.body.args):
            own, other = sorted(op.body.args, key=lambda load: load.value is not norm.result)
            private = self.consumers.get(other.value) == [reader] and _reads_rows(other, own.args[-1])
            if private and self._added_to_bias(other.value, _at(shift, norm, other.args[1:]), other.args[1:]):
                shift = None

        def again(load: Expr) -> Expr:
            if load.value is not norm.result:
                return load
            mean, factor = _mean_and_factor(norm, strips, at := load.args[1:])
            scaled = (norm.source[at] * factor - mean * factor) * _at(norm.gain, norm, at)
            return scaled if shift is None else scaled + _at(shift, norm, at)

        reader.op, reader.origins = Map(op.axes, map_loads(op.body, again)), origins_of([strips, reader])

    def _column_sums(self, product: Tensor, weights: Expr, role: str) -> Expr:
        """The prepare stage computes them."""
        op = product.op
        assert isinstance(op, Contract)
        axes = (*op.columns, *op.over)
        sums = reduce("add", [axes[0].extent], [axes[1].extent], lambda i, r: substitute(weights, binding(axes, i + r)))
        sums.name = f"{product.name}#{role}"
        self.static.add(sums)
        return sums[op.columns]

    def _added_to_bias(self, tensor: Tensor, shift: Expr, at: Indices) -> bool:
        """If the tensor adds a bias, add its element `at`'s shift to that, so that an epilogue reads only one."""
        if (found := with_constant(tensor, ("add",), self.static)) is None:
            return False
        (source, bias), axes = found, axes_of(tensor)
        shift = substitute(shift, binding(at, axes))
        if len(bias.variables | shift.variables) > 1:
            return False
        tensor.op = Map(axes, source[axes] + tabulated(bias + shift, tensor, "bias", self.static))
        return True


def _reads_rows(load: Expr, along: Expr) -> bool:
    """Whether a load runs through its tensor's last axis with `along`, and has no padding."""
    if load.op != "load" or load.args[0] is not TRUE or load.args[-1] is not along:
        return False
    return load.value.shape[-1] is along.extent and not any(along in at.variables for at in load.args[1:-1])


def _at(vector: Expr, norm: LayerNorm, at: Indices) -> Expr:
    """The norm's gain or shift for the element at these indices."""
    return substitute(vector, {axes_of(norm.result)[-1]: at[-1]})


def _mean_and_factor(norm: LayerNorm, strips: Tensor, at: Indices) -> tuple[Expr, Expr]:
    mean, variance = row_moments(strips, at)
    return mean, replace(norm.of_squares, {SQUARES: variance * int(norm.source.shape[-1])})


def _gained(op: Contract, norm: LayerNorm) -> Expr:
    return op.right * (_at(norm.gain, norm, op.over) / _typical(norm.gain))


def _typical(gain: Expr) -> Expr:
    """The power of two that stays in the epilogue, so that most weights keep their size, and their digits as halves."""
    sizes = np.abs(values_of(gain).astype(np.float64))
    return const(2.0 ** round(math.log2(np.median(sizes[sizes > 0]))) if sizes.any() else 1, DType.F32)
