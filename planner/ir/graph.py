"""The graph of tensors, and the questions that every pass asks of it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from planner.ir.control import Assignment, Flow
from planner.ir.expr import ONE, Expr, node
from planner.ir.primitives import Attention, Computed, Concat, Contract, Copy, Input, Map, Primitive, Reshape
from planner.ir.rewrite import inline, map_loads
from planner.ir.tensor import Tensor
from planner.ir.traversal import post_order


@dataclass
class Graph:
    inputs: list[Tensor]
    outputs: dict[str, Tensor]
    requirements: dict[Expr, str] = field(default_factory=dict)
    """Conditions on the symbols, each with what to tell a request that breaks it."""
    named: list[Tensor] = field(default_factory=list)
    """The tensors that nodes of the file produce, including those that passes have since bypassed."""
    flow: Flow = field(default_factory=Flow)
    """The steps that measure sizes, take branches and repeat loops. Most graphs have none."""

    def tensors(self) -> list[Tensor]:
        return in_order(self.outputs.values())

    def consumers(self) -> dict[Tensor, list[Tensor]]:
        """Each tensor's readers, in dependency order. An output counts as its own reader."""
        readers: dict[Tensor, list[Tensor]] = {}
        for tensor in self.tensors():
            readers[tensor] = []
            for source in tensor.sources:
                readers[source].append(tensor)
        for tensor in self.outputs.values():
            readers[tensor].append(tensor)
        return readers

    def __str__(self) -> str:
        lines = []
        for tensor in self.tensors():
            layout = "" if tensor.order is None else f" as {tensor.stored_as.value} in order {list(tensor.order)}"
            lines.append(f"{tensor}{layout} = {type(tensor.op).__name__}{list(tensor.op.expressions) or ''}")
        return "\n".join(lines)


def in_order(roots: Iterable[Tensor], descend: Callable[[Tensor], bool] = lambda _: True) -> list[Tensor]:
    """The roots and all that they depend on, sources first. The sources of what `descend` rejects are left out."""
    return list(post_order(roots, lambda tensor: tensor.sources if descend(tensor) else ()))


def static_tensors(tensors: Iterable[Tensor]) -> set[Tensor]:
    """Those of `tensors`, given sources first, that depend on neither an input nor a symbol."""
    static: set[Tensor] = set()
    for tensor in tensors:
        if not isinstance(tensor.op, Input | Assignment) and not tensor.symbols and static.issuperset(tensor.sources):
            static.add(tensor)
    return static


def is_view(tensor: Tensor) -> bool:
    """Whether each element is one element of another tensor, or zero, at a place that no data decides."""
    op = tensor.op
    if not isinstance(op, Map) or isinstance(op, Copy | Concat):
        return False
    return op.body.op == "load" and len(op.body.loads) == 1 and op.body.value.dtype is tensor.dtype


def expand(expr: Expr, wanted: Callable[[Tensor], bool], visited: list[Tensor] | None = None) -> Expr:
    """Put the bodies of the wanted Maps in the place of their loads, until none is left, and list them in `visited`."""

    def visit(load: Expr) -> Expr:
        tensor = load.value
        if not wanted(tensor):
            return load
        if visited is not None:
            visited.append(tensor)
        return inline(load, tensor.op.axes, tensor.op.body)

    while any(wanted(load.value) for load in expr.loads):
        expr = map_loads(expr, visit)
    return expr


def redirected(op: Primitive, sources: Mapping[Tensor, Tensor]) -> Primitive:
    """The primitive, reading another tensor of the same shape in the place of each of these."""

    def visit(load: Expr) -> Expr:
        return node("load", load.dtype, load.args, sources.get(load.value, load.value))

    return op.with_expressions(lambda expr: map_loads(expr, visit))


def axes_of(tensor: Tensor) -> tuple[Expr, ...]:
    assert isinstance(tensor.op, Computed)
    return tensor.op.axes


def is_row_major(tensor: Tensor) -> bool:
    order = [axis for axis in tensor.order or () if tensor.shape[axis] is not ONE]
    return order == sorted(order)


def first_source(tensor: Tensor) -> Tensor:
    """The start of a chain of reshapes, which holds the same elements in the same row-major order."""
    while isinstance(tensor.op, Reshape) and is_view(tensor):
        (tensor,) = tensor.sources
    return tensor


def operands_of(tensor: Tensor) -> tuple[Expr, ...]:
    op = tensor.op
    if isinstance(op, Contract):
        return op.left, op.right
    return (op.query, op.key, op.value) if isinstance(op, Attention) else ()
