"""Runs lowered kernels in NumPy. It checks simplification, layout and fusion far faster than a device builds kernels.

Every tensor has its own array, filled with NaN. An address outside it, or one that is stored twice, is a failure.
"""

import numpy as np

from planner import Options
from planner.compiler.stages import Shared, plan_run
from planner.importer.dimensions import Dimensions
from planner.importer.lowering import import_graph, request_inputs
from planner.importer.model_file import ModelFile
from planner.ir import interpreter
from planner.ir.expr import node
from planner.ir.index import value_at
from planner.ir.moments import ROW_MOMENTS, STRIP, STRIP_PITCH
from planner.ir.primitives import PRODUCT, identity_of
from tests.planner.graphs import saved

_REDUCERS = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


class Emulator:
    def __init__(self, model, target, fused=True, precision="fp32", **options):
        with saved(model) as path:
            file, options = ModelFile(path), Options(**options)
            graph = import_graph(file, options, Dimensions.declared(request_inputs(file, options), options))
        self.stage = plan_run(graph, target, precision, Shared(), fused)
        weights = zip(self.stage.weights, interpreter.run(self.stage.weights), strict=True)
        self.weights = {
            tensor: array.transpose(tensor.order or range(tensor.rank)).ravel().astype(tensor.stored_as.numpy)
            for tensor, array in weights
        }

    def run(self, inputs):
        ports = self.stage.graph.inputs
        sizes = (pair for port in ports for pair in zip(port.shape, inputs[port.name].shape, strict=True))
        dims = {size.value: number for size, number in sizes if size.op == "symbol"}
        memory = self.weights | {port: inputs[port.name].ravel() for port in ports}
        memory[self.stage.sizes.tensor] = np.array([dims[name] for name in self.stage.sizes.symbols], np.int32)
        with np.errstate(all="ignore"):
            for kernel in (part for whole in self.stage.kernels for part in whole.stages or [whole]):
                for tensor in kernel.writes:
                    blank = np.full(value_at(tensor.size, dims), np.nan).astype(tensor.stored_as.numpy)
                    memory.setdefault(tensor, blank)
                _Launch(kernel.spec, [memory[tensor] for tensor in kernel.tensors], dims).run()
        return {
            name: memory[owner].reshape([value_at(size, dims) for size in self.stage.results[name].shape])
            for name, owner in self.stage.graph.outputs.items()
        }


class _Launch(interpreter.Space):
    def __init__(self, spec, slots, dims):
        axes = [spec.batch, spec.row, spec.column, *spec.over]
        super().__init__(axes, {}, dims)
        self.spec, self.slots, self.results, self.live = spec, slots, {}, True

    def run(self):
        spec, inner = self.spec, tuple(range(3, len(self.axes)))
        along = (2,) if spec.kind == "rows" else inner
        if 0 in self.shape[: 2 if spec.kind == "rows" else 3]:
            return
        for step in spec.statements:
            self.live = self.evaluate(step.when) & (0 not in self.shape or (step.per_row and not step.reduction))
            if step.per_row and spec.kind == "contraction":
                self._store_strips(step)
                continue
            value = self._root() if step.value is None else self.evaluate(step.value, self.results)
            if step.reduction:
                start = identity_of(step.reduction, step.dtype).value
                whole = np.broadcast_to(value, self.shape)
                value = _REDUCERS[step.reduction].reduce(whole, along, keepdims=True, initial=start)
            self.results[node("result", step.dtype, (), step.id)] = np.where(
                self.evaluate(step.when), value, value == 0
            )
            shape = [1 if p in inner or (step.per_row and p in along) else n for p, n in enumerate(self.shape)]
            for store in step.stores:
                live = np.broadcast_to(self.evaluate(step.when), shape)
                at, values = (np.broadcast_to(a, shape)[live] for a in (self.evaluate(store.address), value))
                assert np.unique(at).size == at.size, "an element is stored twice"
                self.slots[store.parameter][self._checked(at, store.parameter)] = values

    def _store_strips(self, step):
        def in_strips(expr):
            return np.broadcast_to(self.evaluate(expr, self.results), (*self.shape[:3], 1)).reshape(-1, STRIP)

        elements = in_strips(step.value.args[0])
        for store in step.stores:
            at = in_strips(store.address)
            assert (at == at[:, :1]).all() and np.unique(at).size == len(at), "strips do not have a place each"
            for offset, moment in enumerate((elements.mean(1), elements.std(1))):
                self.slots[store.parameter][self._checked(at[:, 0] + offset, store.parameter)] = moment

    def _row_moment(self, e):
        (first,) = e.args
        at = self.evaluate(first.args[1])[..., None] + STRIP_PITCH * np.arange(e.value)
        slot = self.slots[first.value].astype(np.float32)
        means, deviations = (slot[self._checked(at + offset, first.value)] for offset in range(2))
        mean, variance = means.mean(-1), means.var(-1) + np.square(deviations).mean(-1)
        return mean if e.op == "row_mean" else np.maximum(variance, np.square(mean / 2**11))

    def _root(self):
        first, second, *rest = self.spec.operands
        product = self.contract(self.evaluate(first), self.evaluate(second), self.spec.over[-1:])
        if not rest:
            return product
        score = self.evaluate(rest[1], {PRODUCT: product}) + np.zeros((self.shape[3], 1), np.float32)
        weights = np.exp(score - score.max(3, keepdims=True, initial=-np.inf))
        return self.contract(weights / weights.sum(3, keepdims=True), self.evaluate(rest[0]), self.spec.over[:1])

    def _checked(self, at, slot):
        assert ((at >= 0) & (at < self.slots[slot].size)).all(), "an address lies outside its tensor"
        return at

    def _node(self, e, args):
        if e.op in ROW_MOMENTS:
            return self._row_moment(e)
        if e.op == "partner":
            return args[0][:, :, np.arange(self.shape[2]) ^ 1]
        if e.op != "read":
            return super()._node(e, args)
        guard, at = np.broadcast_arrays(args[0] & self.live, args[1])
        value = np.zeros(at.shape, e.dtype.numpy)
        value[guard] = self.slots[e.value][self._checked(at[guard], e.value)]
        return value
