"""Sequences of tensors. Their lengths are known when planning, so they leave no trace in the graph."""

from collections.abc import Iterable, Sequence

from planner.errors import InvalidModel, UnsupportedModel
from planner.importer.known_values import elements_of, inputs_behind
from planner.importer.model_file import element_type
from planner.importer.node import Node, Subgraph, operator
from planner.ir import shaping
from planner.ir.dtypes import DType
from planner.ir.expr import ONE, ZERO, const
from planner.ir.primitives import Items
from planner.ir.scalar import minimum
from planner.ir.tensor import Tensor, compute
from planner.operators.indexing import gather
from planner.operators.layout import concat

MOST_ITEMS = 4096


def sequence_of(node: Node, tensors: Iterable[Tensor], dtype: DType) -> Tensor:
    items = tuple(map(node.adopt, tensors))
    if other := [item.dtype for item in items if item.dtype is not dtype]:
        raise InvalidModel(f"a sequence of {dtype.value} cannot hold {other[0].value}")
    return Tensor((const(len(items)),), dtype, Items(items))


def items_of(sequence: Tensor) -> list[Tensor]:
    assert isinstance(sequence.op, Items)
    return list(sequence.op.tensors)


def is_sequence(value: Tensor) -> bool:
    return isinstance(value.op, Items)


def stacked(node: Node, tensors: Sequence[Tensor], axis: int) -> Tensor:
    """Joined along a new axis."""
    axis = node.axis(axis, tensors[0].rank + 1)
    return concat(node, *(shaping.reshape(x, (*x.shape[:axis], ONE, *x.shape[axis:])) for x in tensors), axis=axis)


def _position(node: Node, position: Tensor, length: int, last: int) -> int:
    if not -length <= (number := int(node.size(position))) <= last:
        raise InvalidModel(f"position {number} is out of range for a sequence of {length}")
    return number + length if number < 0 else number


@operator("SequenceEmpty")
def empty(node: Node, *, dtype: int = 1) -> Tensor:
    return sequence_of(node, (), element_type(dtype))


@operator("SequenceConstruct")
def construct(node: Node, *tensors: Tensor) -> Tensor:
    return sequence_of(node, tensors, tensors[0].dtype)


@operator("SequenceLength")
def length_of(node: Node, sequence: Tensor) -> Tensor:
    return compute((), lambda _: sequence.size)


@operator("SequenceAt")
def item_at(node: Node, sequence: Tensor, position: Tensor) -> Tensor:
    items = items_of(sequence)
    chosen_at_run_time = inputs_behind(position) or elements_of(position)[0].op != "const"
    if chosen_at_run_time and len({item.shape for item in items}) == 1:
        return gather(node, stacked(node, items, 0), node.adopt(shaping.reshape(position, ())))
    return items[_position(node, position, len(items), len(items) - 1)]


@operator("SequenceInsert")
def insert(node: Node, sequence: Tensor, x: Tensor, position: Tensor | None = None) -> Tensor:
    items = items_of(sequence)
    items.insert(len(items) if position is None else _position(node, position, len(items), len(items)), x)
    return sequence_of(node, items, sequence.dtype)


@operator("SequenceErase")
def erase(node: Node, sequence: Tensor, position: Tensor | None = None) -> Tensor:
    items = items_of(sequence)
    del items[-1 if position is None else _position(node, position, len(items), len(items) - 1)]
    return sequence_of(node, items, sequence.dtype)


@operator("SplitToSequence")
def split(node: Node, x: Tensor, parts: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> Tensor:
    axis = node.axis(axis, x.rank)
    length = x.shape[axis]
    if parts is not None and parts.rank:
        sizes = node.valid_shape(node.sizes(parts))
    else:
        each = 1 if parts is None else int(node.size(parts))
        node.positive("the size of a part", each)
        if int(length) > each * MOST_ITEMS:
            raise UnsupportedModel(f"the sequence would hold over {MOST_ITEMS} tensors")
        sizes = [minimum(length - start, each) for start in range(0, int(length), each)]
    items, start = [], ZERO
    for size in sizes:
        item = shaping.narrow(x, axis, start, size)
        items.append(item if keepdims or parts else shaping.reshape(item, shaping.replaced(x.shape, axis)))
        start += size
    node.same(start, length)
    return sequence_of(node, items, x.dtype)


@operator("ConcatFromSequence")
def join(node: Node, sequence: Tensor, *, axis: int, new_axis: int = 0) -> Tensor:
    if not (items := items_of(sequence)):
        raise InvalidModel("the sequence is empty")
    return stacked(node, items, axis) if new_axis else concat(node, *items, axis=axis)


@operator("SequenceMap")
def map_items(node: Node, *inputs: Tensor, body: Subgraph) -> list[Tensor]:
    count = len(items_of(inputs[0]))
    columns = [items_of(x) if is_sequence(x) else [x] * count for x in inputs]
    results = []
    for number, row in enumerate(zip(*columns, strict=True)):
        with node.draws.in_trip(const(number)):
            results.append(body(*row))
    if not results:
        raise UnsupportedModel("the sequence is empty, so the results have no type")
    return [sequence_of(node, column, column[0].dtype) for column in zip(*results, strict=True)]
