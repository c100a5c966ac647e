"""Small models in ONNX's text form, run through Fuseline and through onnxruntime."""

from dataclasses import dataclass, field, replace
from functools import cache
from unittest.mock import patch

import numpy as np
import onnx

import planner
from gpu_runtime import Session, open_device
from planner import InvalidInput, Options
from planner.compiler.interpretation import interpret_graph
from planner.importer.lowering import Dimensions, ModelFile, import_graph, request_inputs
from planner.ir import interpreter
from planner.ir.expr import TRUE, const
from planner.ir.rewrite import substitute
from tests.kernels import compare


def model_of(text, opset=21, **weights):
    """`text` starts at the graph's inputs. Results may be declared by name alone."""
    imports = f'"": {opset}, "com.microsoft": 1, "local": 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> graph {text}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), name) for name, v in weights.items())
    return model


def saved(model, folder):
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def imported(path, options=None):
    file, options = ModelFile(path), options or Options()
    dimensions = Dimensions.declared(request_inputs(file, options), options)
    return import_graph(file, options, dimensions), dimensions


def load_within_bounds(space, load, guard, indices, unchecked=interpreter.Space._load):
    """The interpreter clips a stray index, where a kernel would read another tensor's memory."""
    for position, size in zip(indices, space.values[load.value].shape, strict=True):
        assert 0 in space.shape or not (guard & ((position < 0) | (position >= size))).any(), f"{load} is out of range"
    return unchecked(space, load, guard, indices)


def interpret_general(path, feeds, options=None):
    """Import once with symbolic sizes, as the general plan does, and interpret that graph at each shape."""
    graph, _ = imported(path, options)
    results = []
    for feed in feeds:
        sizes = {s: n for x in graph.inputs for s, n in zip(x.shape, feed[x.name].shape, strict=True)}
        if not all(size.low <= n <= size.high for size, n in sizes.items()):
            raise InvalidInput(f"{sizes} is out of bounds")
        for condition, message in graph.requirements.items():
            if substitute(condition, {size: const(n) for size, n in sizes.items()}) is not TRUE:
                raise InvalidInput(message)
        dims = {size.value: n for size, n in sizes.items() if size.op == "symbol"}
        with patch.object(interpreter.Space, "_load", load_within_bounds):
            arrays = interpret_graph(graph, {x: feed[x.name] for x in graph.inputs}, dims)
        results.append(dict(zip(graph.outputs, arrays, strict=True)))
    return results


@cache
def processor():
    return open_device("cpu")


def gpu_like():
    """The target of a GPU without tensor cores, whose kernels the processor can run too."""
    return replace(processor().target, kind="gpu", max_group_size=256, compute_units=16)


def run_kernels(path, feeds, options=None, target=None, variant=None):
    compiled = planner.compile_model(path, options or Options(), target or processor().target)
    results = []
    with Session(compiled, processor(), variant=variant) as session:
        for feed in feeds:
            session.poison()
            results.append(session.run(feed))
    return results


def reference(model, feeds):
    return list(map(compare.reference(model), feeds))


def assert_same(results, expected, tolerance=2e-5):
    for result, outputs in zip(results, expected, strict=True):
        for name, wanted in outputs.items():
            assert (result[name].dtype, result[name].shape) == (wanted.dtype, wanted.shape), name
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(result[name], wanted, rtol=tolerance, atol=tolerance, err_msg=name)
            else:
                np.testing.assert_array_equal(result[name], wanted, err_msg=name)


@dataclass
class Example:
    """A model, and the sizes to run it at. Inputs are random, unless `values` has a function for them."""

    text: str
    shapes: list
    opset: int = 21
    weights: dict = field(default_factory=dict)
    values: dict = field(default_factory=dict)
    tolerance: float = 2e-5

    @property
    def model(self):
        return model_of(self.text, self.opset, **self.weights)

    @property
    def feeds(self):
        """Each shape gives the symbols' sizes in the order in which the inputs first name them."""
        return self.feeds_for(self.model)

    def feeds_for(self, model):
        random, inputs = np.random.default_rng(0), model.graph.input
        symbols = dict.fromkeys(d.dim_param for x in inputs for d in x.type.tensor_type.shape.dim if d.dim_param)
        feeds = []
        for shape in self.shapes:
            dims, feed = dict(zip(symbols, shape, strict=True)), {}
            for x in inputs:
                sizes = [dims.get(d.dim_param, d.dim_value) for d in x.type.tensor_type.shape.dim]
                dtype = onnx.helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type)
                if x.name in self.values:
                    values = self.values[x.name](random, sizes, dims)
                elif dtype.kind in "iub":
                    values = random.integers(0, 2 if dtype.kind == "b" else 256, sizes)
                else:
                    values = random.standard_normal(sizes)
                feed[x.name] = np.asarray(values).astype(dtype)
            feeds.append(feed)
        return feeds

    def check(self, folder, run=interpret_general, **how):
        model, feeds = self.model, self.feeds
        assert_same(run(saved(model, folder), feeds, **how), reference(model, feeds), self.tolerance)


def normal(*shape, scale=0.3):
    return (np.random.default_rng(shape).standard_normal(shape) * scale).astype(np.float32)


def integers(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def between(low, high):
    """Input values from `low` up to `high`, either of which can be a symbol's name, or its negative as "-name"."""

    def bound(value, dims):
        return value if isinstance(value, int) else -dims[value[1:]] if value[0] == "-" else dims[value]

    return lambda random, sizes, dims: random.integers(bound(low, dims), bound(high, dims), sizes)


def floats(*values):
    return np.array(values, np.float32)
