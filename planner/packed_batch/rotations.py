"""Folds a rotary embedding into its one reader: attention for the queries, and the append to a cache for the keys.

Left alone, the queries would take a kernel in every layer, and a step of a few tokens is bound by its launches. The
append mixes two features of a product's result, so it joins that product only where its epilogue has partners.
"""

from dataclasses import replace

from planner.fusion.rules import fits_one_reader
from planner.ir import index
from planner.ir.expr import Expr
from planner.ir.graph import Graph, expand, in_order, is_view, static_tensors
from planner.ir.primitives import Appended, Attention, Copy, Map
from planner.ir.tensor import Tensor, extents, origins_of


def fold_rotations(graph: Graph) -> None:
    consumers = graph.consumers()
    static = static_tensors(consumers)

    def is_elementwise(tensor: Tensor) -> bool:
        return isinstance(tensor.op, Map) and not isinstance(tensor.op, Copy) and tensor not in static

    def is_whole_view(view: Tensor, private: set[Tensor], op: Appended) -> bool:
        """The new keys before their rotation. Through that view, the fuser can place the append in their product."""
        source = next(tensor for tensor in in_order([view], is_view) if not is_view(tensor))
        return source not in private and view.size is index.product(extents(op.axes))

    def folded(reader: Tensor, operand: Expr) -> Expr:
        """With the work that only `reader` needs written out, if that is short and reads a tensor at two places."""
        private, inlined = {reader}, list[Tensor]()
        for tensor in reversed(in_order([load.value for load in operand.loads], is_elementwise)):
            if is_elementwise(tensor) and private.issuperset(consumers[tensor]):
                private.add(tensor)
        if isinstance(reader.op, Appended):
            private -= {tensor for tensor in private if is_view(tensor) and is_whole_view(tensor, private, reader.op)}
        whole = expand(operand, private.__contains__, inlined)
        sources = [load.value for load in whole.loads if load.value not in static]
        if len(set(sources)) == len(sources) or not fits_one_reader(whole):
            return operand
        reader.origins = origins_of([*inlined, reader])
        return whole

    for tensor in consumers:
        if isinstance(op := tensor.op, Attention):
            tensor.op = replace(op, query=folded(tensor, op.query))
        elif isinstance(op, Appended):
            tensor.op = replace(op, body=folded(tensor, op.body))
