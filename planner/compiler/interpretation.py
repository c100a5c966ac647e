"""Runs a whole graph in NumPy, following its steps as a lane does."""

from collections.abc import Callable, Mapping

import numpy as np

from planner.compiler.segments import Segments
from planner.ir import interpreter
from planner.ir.control import Variable
from planner.ir.graph import Graph
from planner.ir.index import value_at
from planner.ir.scalar import Array
from planner.ir.tensor import Tensor
from planner.plan.steps import Follower, Segment


def interpret_graph(
    graph: Graph,
    inputs: Mapping[Tensor, Array],
    dims: Mapping[str, int],
    alter: Callable[[Tensor, Array], Array] = lambda _, value: value,
) -> list[Array]:
    """The outputs, in order. The arguments are those of `interpreter.run`."""
    if graph.flow.is_straight:
        return interpreter.run(list(graph.outputs.values()), inputs, dims, alter)
    segments, values = Segments(graph), dict(inputs)
    variables = {t: np.zeros(0, t.dtype.numpy) for t in segments.tensors if isinstance(t.op, Variable)}
    outputs: list[Array] = []

    def play(segment: Segment, sizes: Mapping[str, int]) -> list[int]:
        piece = segments.pieces[segment.first]
        given = {tensor: value for tensor, value in values.items() if tensor not in piece.computes}
        for variable, flat in variables.items():
            if all(symbol.value in sizes for symbol in variable.symbols):
                shape = [value_at(size, sizes) for size in variable.shape]
                given[variable] = flat.reshape(shape) if flat.size == np.prod(shape) else np.zeros(shape, flat.dtype)
        roots = [*piece.exports, *piece.assignments, *piece.outputs.values()]
        results = dict(zip(roots, interpreter.run(roots, given, sizes, alter), strict=True))
        values.update({tensor: results[tensor] for tensor in piece.exports})
        outputs.extend(results[tensor] for tensor in piece.outputs.values())
        for tensor, op in piece.assignments.items():
            if op.variable is segments.readings:
                return [int(size) for size in results[tensor]]
            kept = variables[op.variable][: value_at(op.row, sizes) * results[tensor].size]
            variables[op.variable] = np.concatenate([kept, results[tensor].ravel()])
        return []

    Follower({symbol.name: symbol for symbol in segments.measured}, dims, play).follow(segments.steps)
    return outputs
