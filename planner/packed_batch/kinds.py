"""How each tensor of one row's graph is held in a packed batch."""

from enum import Enum, auto

from planner.errors import InvalidInput
from planner.ir import interpreter
from planner.ir.expr import TRUE, Expr, const, walk
from planner.ir.graph import Graph, in_order, static_tensors
from planner.ir.interpreter import FOLDING_BYTES, interpreted_bytes
from planner.ir.polynomial import terms
from planner.ir.primitives import Appended, Contract, Map, Reduce, Scan
from planner.ir.rewrite import substitute
from planner.ir.tensor import Tensor

_LARGEST_TABLE_BYTES = 64 << 20


class Kind(Enum):
    STATIC = auto()
    """The same for every request."""
    TABLE = auto()
    """A longer row only adds elements to it, as with position embeddings. It is made once, for the longest row."""
    TOKEN = auto()
    """One axis is the length. It becomes an axis of all the batch's tokens."""
    ROW = auto()
    """Its shape is fixed, as after pooling. It gains an axis of rows."""
    INLINE = auto()
    """A Map of any other shape, such as a mask of length by length. Its readers compute the elements that they need."""
    CACHE = auto()
    """A row's past with its new positions appended. It becomes that row's slot in a tensor that outlasts the run."""


class NotPackable(Exception):
    """The message says what keeps rows of different lengths apart."""

    @classmethod
    def at(cls, tensor: Tensor, reason: str) -> "NotPackable":
        if not tensor.origins:
            return cls(f"tensor {tensor.name!r} {reason}")
        node = tensor.origins[-1]
        return cls(f"node {node.name!r} ({node.op}) {reason}")


def classify(graph: Graph, length: Expr) -> dict[Tensor, Kind]:
    """The kinds of the inputs and of all that the outputs depend on, sources first."""
    tensors = in_order([*graph.inputs, *graph.outputs.values()])
    static = static_tensors(tensors)
    # Tables are made for the length's bound. At a length that the graph refuses, they could read past a weight's end.
    has_tables = all(substitute(holds, {length: const(length.high)}) is TRUE for holds in graph.requirements)
    shared = (Kind.STATIC, Kind.TABLE)
    kinds: dict[Tensor, Kind] = {}
    for tensor in tensors:
        varying = [size for size in tensor.shape if size.symbols]
        if isinstance(tensor.op, Appended):
            kinds[tensor] = Kind.CACHE
        elif tensor in static:
            kinds[tensor] = Kind.STATIC
        elif has_tables and all(kinds[source] in shared for source in tensor.sources) and _is_table(tensor, length):
            kinds[tensor] = Kind.TABLE
        elif varying in ([], [length]):
            kinds[tensor] = Kind.TOKEN if varying else Kind.ROW
        elif isinstance(tensor.op, Map):
            kinds[tensor] = Kind.INLINE
        else:
            sizes = " by ".join(map(str, varying))
            raise NotPackable.at(tensor, f"has a result of {sizes}, which is not one value for each token or each row")
    return kinds


def grows_with(size: Expr, length: Expr) -> bool:
    """Whether a size is fixed, or a multiple of the length plus a number. It is then largest in the longest row."""
    return all(not atoms or (atoms == (length,) and factor > 0) for atoms, factor in terms(size).items())


def _is_table(tensor: Tensor, length: Expr) -> bool:
    """Given that its sources are static or tables."""
    op = tensor.op
    if not isinstance(op, Map | Reduce | Contract | Scan):
        return False
    if any(expr.symbols for expr in (*op.expressions, *op.inner_extents)):
        return False
    if not all(grows_with(size, length) for size in tensor.shape):
        return False
    return tensor.size.high * tensor.dtype.size <= _LARGEST_TABLE_BYTES and _never_faults(tensor, length)


def _never_faults(tensor: Tensor, length: Expr) -> bool:
    """A bad index in a table would go unreported, as tables are made before any request."""
    if all(expr.op != "checked" for expr in walk(tensor.op.expressions)):
        return True
    if any(ancestor.sources and interpreted_bytes(ancestor) > FOLDING_BYTES for ancestor in in_order([tensor])):
        return False
    try:
        interpreter.run([tensor], dims={length.value: length.high})
    except InvalidInput:
        return False
    return True
