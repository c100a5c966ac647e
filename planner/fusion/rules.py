"""The rules of fusion that do not depend on the walk. Each refusal's message ends up in the plan."""

from collections.abc import Mapping

from planner.fusion.group import Group, Refused
from planner.ir import index
from planner.ir.dtypes import DType
from planner.ir.expr import TRUE, Expr, walk
from planner.ir.graph import is_view
from planner.ir.primitives import Attention, Contract, Map, Primitive, Reduce
from planner.ir.tensor import Indices, Tensor

_MOST_COMPONENTS = 96
"""Compilers take longer than linear time over one kernel."""
_MOST_FOLDED = 40
"""The cost of a Map that is folded into its one reader."""
_MOST_REPEATED = 8
"""The cost of a Map that is computed again wherever it is read."""
_MOST_NODES = 400
_CHEAP = {"add", "sub", "mul", "neg", "abs", "min", "max", "cast", "narrow", "select", "load"}

Readers = Mapping[Tensor, list[Tensor]]


def cost(body: Expr) -> int:
    """Roughly the instructions for one element. Anything like `exp` or a division is too dear to repeat."""
    work = (e for e in walk([body]) if e.dtype is not DType.INDEX and (e.loads or e.dtype is not DType.BOOL) and e.args)
    return sum(1 if e.op in _CHEAP or not e.dtype.is_float or e.is_dimension else _MOST_REPEATED for e in work)


def is_cheap(body: Expr) -> bool:
    return cost(body) <= _MOST_REPEATED


def is_long(body: Expr) -> bool:
    """Whether an expression is too large to fold into another. This keeps planning linear, and kernels short."""
    return sum(1 for _ in walk([body])) > _MOST_NODES


def fits_one_reader(body: Expr) -> bool:
    return not is_long(body) and cost(body) <= _MOST_FOLDED


def may_float(tensor: Tensor, body: Expr, readers: Readers, most_arguments: int) -> bool:
    """No duplicated expensive work: only a cheap Map is folded into several readers, or into one that rereads it."""
    if len({load.value for load in body.loads}) > most_arguments // 2 or is_long(body):
        return False
    return cost(body) <= (_MOST_FOLDED if _is_read_once(tensor, readers) else _MOST_REPEATED)


def _is_read_once(tensor: Tensor, readers: Readers) -> bool:
    while len(readers.get(tensor, ())) == 1:
        (reader,) = readers[tensor]
        op = reader.op
        if not isinstance(op, Map | Reduce) or sum(load.value is tensor for load in op.body.loads) > 1:
            return False
        if (reader.size * index.product(op.inner_extents)).high > tensor.size.high:
            return False
        if not is_view(reader):
            return True
        tensor = reader
    return False


def belongs_to_its_reduction(tensor: Tensor, body: Expr, readers: Readers) -> bool:
    """A Map such as the square in a norm, whose source is stored anyway, would cost its producer a second store."""
    own = readers.get(tensor, [])
    if len(own) != 1 or not isinstance(own[0].op, Reduce) or not _is_read_once(tensor, readers):
        return False
    return is_cheap(body) and all(len(readers[source]) > 1 for source in tensor.sources)


def check_room(group: Group, op: Primitive) -> None:
    if group.kind == "unfusable":
        raise Refused("its component cannot be fused")
    if len(group.components) >= _MOST_COMPONENTS:
        raise Refused("the group is as long as one kernel should be")
    if isinstance(op, Reduce) and group.kind not in ("loop", "rows"):
        raise Refused("the next component is a reduction, which needs whole rows of this result")


def reduced_axes(group: Group, kept: Indices, reduced: Indices, when: Expr, per_row: bool) -> Indices:
    """The axes of the group that a reduction runs along. All of its reductions share the same, innermost ones."""
    along = frozenset[Expr]().union(*(position.variables for position in reduced))
    if per_row or when is not TRUE or any(not along.isdisjoint(position.variables) for position in kept):
        raise Refused("the next component reduces across the rows that this kernel works on")
    innermost = group.over or group.axes[len(group.axes) - len(along) :]
    if along != frozenset(innermost):
        raise Refused("the next component reduces along other axes than those that this kernel walks")
    return innermost


def complex_component(op: Primitive) -> str:
    if isinstance(op, Contract):
        return (
            f"the next component is a {'convolution' if len(op.over) > 1 else 'matrix product'}, which starts a kernel"
        )
    if isinstance(op, Attention):
        return "the next component is attention, which starts a kernel"
    return f"the next component is a {type(op).__name__.lower()}, which cannot be fused"


def misplaced(tensor: Tensor) -> str:
    if isinstance(tensor.op, Reduce):
        return "the next component reduces over a window, which needs neighbouring elements"
    return "the next component reads elements that other work-items compute"


def drop_unused(group: Group) -> None:
    """Remove the components, mostly index maps, that no output depends on, and the reads that only they made."""
    live = {output.source.position for output in group.outputs}
    for component in reversed(group.components):
        if component.position in live and component.value is not None:
            live.update(use.value for use in component.value.loads if use.op == "result")
    group.components = [component for component in group.components if component.position in live]
    group.reads = dict.fromkeys(load.value for e in group.expressions for load in e.loads if load.op == "load")
