"""Rewrites that only tensor cores get. The interpreter must give the same answers after them."""

import numpy as np
import pytest

from planner import Options
from planner.importer.dimensions import Dimensions
from planner.importer.lowering import import_graph, request_inputs
from planner.importer.model_file import ModelFile
from planner.layout import choose_layout
from planner.simplify import simplify
from tests.kernels.nvidia import HOPPER
from tests.planner.graphs import CPU, Graph, saved


def laid_out(model, target, precision="fp16", **options):
    with saved(model) as path:
        file, options = ModelFile(path), Options(**options)
        graph = import_graph(file, options, Dimensions.declared(request_inputs(file, options), options))
    simplify(graph)
    choose_layout(graph, target, precision, {})
    return graph


@pytest.mark.parametrize(("target", "order"), [(HOPPER, (0, 1, 2, 3)), (CPU, (0, 2, 3, 1))])
def test_a_gpu_enlarges_a_last_image_in_the_order_of_the_output(target, order):
    g = Graph()
    scores = g.conv(g.input("x", 2, 8, 6, 6), 8, 5, 1, 1)
    graph = laid_out(g.model(g.Resize(scores, "", np.float32([1, 1, 4, 4]), mode="linear", name="y")), target)
    resized = next(t for t in graph.tensors() if t.origins and t.origins[-1].name == "y")
    assert resized.order == order and len(resized.op.body.loads) == 4
