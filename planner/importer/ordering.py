"""Which nodes of a graph are needed, and in what order."""

from collections.abc import Container, Iterable, Sequence
from graphlib import CycleError, TopologicalSorter

import onnx

from planner.errors import InvalidModel


def names_read(node: onnx.NodeProto) -> list[str]:
    """The node's inputs, and the names that its subgraphs take from the scopes around them."""
    names = [name for name in node.input if name]
    for attribute in node.attribute:
        if attribute.HasField("g"):
            graph = attribute.g
            own = {value.name for value in graph.input} | {weight.name for weight in graph.initializer}
            own.update(name for inner in graph.node for name in inner.output)
            read = [name for inner in graph.node for name in names_read(inner)] + [out.name for out in graph.output]
            names += [name for name in read if name not in own]
    return names


def needed_in_order(
    nodes: Sequence[onnx.NodeProto], outputs: Iterable[str], defined: Container[str]
) -> tuple[list[int], set[str]]:
    """The positions of the nodes that the outputs depend on, and every name that is read on the way.

    The order is the file's if that is valid, as it nearly always is.
    """
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers:
                raise InvalidModel(f"the name {name!r} is defined twice")
            producers[name] = position
    read = set(outputs)
    needs: dict[int, list[int]] = {}
    pending = [producers[name] for name in read if name in producers]
    while pending:
        if (position := pending.pop()) in needs:
            continue
        node, names = nodes[position], names_read(nodes[position])
        if missing := [name for name in names if name not in producers and name not in defined]:
            raise InvalidModel(f"node {node.name!r} ({node.op_type}) reads {missing[0]!r}, which nothing produces")
        read.update(names)
        needs[position] = [producers[name] for name in names if name in producers]
        pending += needs[position]
    if all(earlier < position for position, sources in needs.items() for earlier in sources):
        return sorted(needs), read
    try:
        return list(TopologicalSorter(dict(sorted(needs.items()))).static_order()), read
    except CycleError as error:
        names = [nodes[position].name or nodes[position].op_type for position in error.args[1][:6]]
        raise InvalidModel(f"the graph has a cycle through the nodes {names}") from None
