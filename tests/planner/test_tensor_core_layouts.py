"""Rewrites that only tensor cores get. The interpreter must give the same answers after them."""

import numpy as np
import pytest

from planner import Options
from planner.importer.dimensions import Dimensions
from planner.importer.lowering import import_graph, request_inputs
from planner.importer.model_file import ModelFile
from planner.ir import interpreter
from planner.ir.primitives import Contract, Recurrence, TensorCoreRecurrence
from planner.layout import choose_layout
from planner.simplify import simplify
from tests.kernels.compare import assert_close
from tests.kernels.nvidia import AMPERE, HOPPER
from tests.kernels.nvidia_cases import ALL_CASES, recurrence
from tests.planner.graphs import CPU, Graph, compiled, run_kernels, saved


def laid_out(model, target, precision="fp16", **options):
    with saved(model) as path:
        file, options = ModelFile(path), Options(**options)
        graph = import_graph(file, options, Dimensions.declared(request_inputs(file, options), options))
    simplify(graph)
    choose_layout(graph, target, precision, {})
    return graph


def checked_operations(case, target, precision="fp16"):
    graph, (inputs, expected) = laid_out(case.model, target, precision, **case.options), case.examples()[0]
    results = interpreter.run(
        graph.outputs.values(), {port: inputs[port.name] for port in graph.inputs}, case.shapes[0]
    )
    outputs = {name: result.reshape(expected[name].shape) for name, result in zip(graph.outputs, results, strict=True)}
    assert_close(outputs, expected, 1e-4)
    return [tensor.op for tensor in graph.tensors()]


@pytest.mark.parametrize(
    ("op", "attributes", "precision", "gates"),
    [("LSTM", {}, "fp16", 4), ("GRU", {}, "tf32", 3), ("GRU", {"linear_before_reset": 1}, "fp16", 3)],
)
def test_packed_recurrent_weights(op, attributes, precision, gates):
    operations = checked_operations(recurrence(op, 21, [(3, 4)], **attributes), HOPPER, precision)
    (packed,) = (op for op in operations if isinstance(op, TensorCoreRecurrence))
    assert packed.axes[0] not in packed.weight.variables and int(packed.over[0].extent) == gates


@pytest.mark.parametrize(("target", "precision"), [(AMPERE, "fp16"), (HOPPER, "fp32"), (CPU, "fp16")])
def test_recurrent_weights_stay_plain_without_clusters_or_tensor_cores(target, precision):
    graph = laid_out(ALL_CASES["recurrent_layer"]().model, target, precision)
    assert [type(t.op) for t in graph.tensors() if isinstance(t.op, Recurrence)] == [Recurrence]


def widths(operations):
    return [int(op.columns[0].extent) for op in operations if isinstance(op, Contract)]


def test_narrow_groups_are_merged():
    assert widths(checked_operations(ALL_CASES["narrow_groups"](), HOPPER)) == [64, 32, 72, 24, 16]


def test_products_in_a_batch_are_not_merged():
    g = Graph()
    graph = laid_out(g.model(g.MatMul(g.input("x", 5, 8, 1, 8), g.weight(8, 8, 8))), HOPPER)
    assert widths(tensor.op for tensor in graph.tensors()) == [8]


@pytest.mark.parametrize(
    ("target", "scale", "order", "loads"),
    [(HOPPER, 4, (0, 1, 2, 3), 4), (CPU, 4, (0, 2, 3, 1), 2), (CPU, 0.7, (0, 2, 3, 1), 4)],
)
def test_the_passes_and_the_order_of_a_last_resize(target, scale, order, loads):
    g = Graph()
    scores = g.conv(g.input("x", 2, 8, 6, 6), 8, 5, 1, 1)
    graph = laid_out(g.model(g.Resize(scores, "", np.float32([1, 1, scale, scale]), mode="linear", name="y")), target)
    resized = next(t for t in graph.tensors() if t.origins and t.origins[-1].name == "y")
    assert resized.order == order and [load.value.order for load in resized.op.body.loads] == [order] * loads


@pytest.mark.parametrize(
    ("filters", "also_output", "in_loads"), [(24, False, True), (24, True, False), (256, False, False)]
)
@pytest.mark.usefixtures("default_variants")
def test_squeeze_and_excite_scales_in_the_loads_of_its_only_reader_if_that_is_narrow(filters, also_output, in_loads):
    g = Graph()
    x = g.Relu(g.conv(g.input("x", 2, 8, 6, 6), 8, 32, 1, 1))
    scaled = g.Mul(x, g.Sigmoid(g.conv(g.GlobalAveragePool(x), 32, 32, 1, 1)))
    model = g.model(g.conv(scaled, 32, filters, 1, 1), *[scaled] * also_output)
    kernels = run_kernels(compiled(model, HOPPER, precision="fp16").plan.general)
    assert [kernel.skeleton for kernel in kernels if "Mul" in kernel.ops] == ["contraction" if in_loads else "loop"]
