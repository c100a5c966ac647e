"""Finds the outputs that are an input with a step's new positions appended, and turns them into caches."""

from collections.abc import Mapping
from dataclasses import dataclass

from planner.ir import scalar
from planner.ir.expr import ONE, ZERO, Expr
from planner.ir.graph import Graph, axes_of, expand, is_view
from planner.ir.primitives import Appended, Map, Reshape
from planner.ir.rewrite import binding, substitute
from planner.ir.shaping import replaced
from planner.ir.tensor import Tensor, axes_for
from planner.packed_batch.kinds import NotPackable


@dataclass(frozen=True)
class Caches:
    """What a row keeps between steps."""

    pairs: Mapping[str, str]
    """Each input, with the output that should be it with more positions."""
    past: Expr
    """The symbol that counts the positions in those inputs."""
    slots: int

    @property
    def most_positions(self) -> int:
        return self.past.high + 1


def with_appends(graph: Graph, caches: Caches, length: Expr) -> Graph:
    """One row's graph without the caches' ports. The tensors that held their outputs become `Appended`."""
    pasts = {tensor: caches.pairs[tensor.name] for tensor in graph.inputs if tensor.name in caches.pairs}
    joined = {name: _appended(past, name, graph.outputs[name], caches.past, length) for past, name in pasts.items()}
    rest = Graph(
        [tensor for tensor in graph.inputs if tensor not in pasts],
        {name: tensor for name, tensor in graph.outputs.items() if name not in joined},
        graph.requirements,
    )
    consumers = rest.consumers()
    for past, name in pasts.items():
        if past in consumers:
            raise NotPackable.at(consumers[past][0], f"reads {past.name!r} itself, and not as a part of {name!r}")
        if joined[name] not in consumers:
            raise NotPackable(f"no other output depends on {name!r}")
    return rest


def _appended(past: Tensor, name: str, output: Tensor, count: Expr, length: Expr) -> Tensor:
    """The test is on elements, so it does not matter which operators put them there."""
    refusal = NotPackable.at(output, f"does not give {past.name!r} with one position appended for each new token")
    axis = past.shape.index(count)
    if output.shape != replaced(past.shape, axis, count + length) or past.shape[0] is not ONE:
        raise refusal
    while _is_unchanged(output):
        (output,) = output.sources
    op = output.op
    if not isinstance(op, Map) or isinstance(op, Appended):
        raise refusal
    old, new = axes_for(past.shape), axes_for(replaced(past.shape, axis, length))
    kept = expand(substitute(op.body, binding(op.axes, old)), _is_view_or_rounding)
    # A file in halves may have float32 ports. Its past has been rounded before, so that changes nothing.
    if kept is not past[old] and kept is not scalar.cast(past[old], output.dtype):
        raise refusal
    position = count + new[axis]
    body = substitute(op.body, binding(op.axes, replaced(new, axis, position)))
    output.op, output.name = Appended(new, body, axis, ZERO, position), name
    return output


def _is_unchanged(tensor: Tensor) -> bool:
    """Whether it is its one source, element for element, though maybe in a wider type."""
    op, sources = tensor.op, tensor.sources
    if type(op) not in (Map, Reshape) or len(sources) != 1 or sources[0].shape != tensor.shape:
        return False
    return op.expressions == (sources[0][axes_of(tensor)],)


def _is_view_or_rounding(tensor: Tensor) -> bool:
    op = tensor.op
    return is_view(tensor) or (type(op) is Map and op.body.op == "narrow" and op.body.args[0].op == "load")
