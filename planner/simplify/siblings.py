"""Merges matrix products that read the same input, such as Q, K and V, into one with their weights side by side."""

from collections.abc import Hashable, Sequence
from itertools import accumulate

from planner.ir import scalar
from planner.ir.expr import ZERO, Expr
from planner.ir.graph import Graph, axes_of, expand, is_view, static_tensors
from planner.ir.primitives import Contract, Map
from planner.ir.rewrite import branch, inline, rebuild, substitute
from planner.ir.shaping import narrow, replaced
from planner.ir.tensor import Tensor, axes_for
from planner.simplify.constants import as_weight, is_static, tabulated
from planner.simplify.quantised_weights import as_quantised

_MOST_SIBLINGS = 4
"""More would keep results alive long before they are needed."""
_VECTOR = 16
"""Wide siblings merge only if no vector of columns would straddle two of them."""
_SCALING = ("cast", "mul", "add")
"""The operations after siblings that merge with them: scales and biases."""


def merge_siblings(graph: Graph, gates: bool) -> None:
    """Quantised weights stay so, and therefore join only others of their form.

    With `gates`, the two products of a gated unit merge too, for an epilogue that has both results in hand.
    """
    consumers = graph.consumers()
    static = static_tensors(consumers)
    families: dict[Hashable, list[Tensor]] = {}
    for tensor in consumers:
        op = tensor.op
        if not isinstance(op, Contract) or tensor in static or not is_static(op.right, static):
            continue
        if len(op.columns) == 1 and not op.batch:
            axis, width = op.axes.index(op.columns[0]), int(op.columns[0].extent)
            if width % _VECTOR == 0 or width < 2 * _VECTOR:
                key = (expand(op.left, is_view), op.over, axis, replaced(tensor.shape, axis), tensor.dtype)
                quantised = as_quantised(op.right, op.over)
                families.setdefault((key, quantised and quantised.form(op.over)), []).append(tensor)
    for family in families.values():
        separate = _with_separate_epilogues(family, consumers) if len(family) > 1 else []
        if gates and len(family) == 2 and family[0].shape == family[1].shape and family[0].dtype.is_float:
            separate = family
        for start in range(0, len(separate) - 1, _MOST_SIBLINGS):
            _merge(separate[start : start + _MOST_SIBLINGS], consumers, static)


def _with_separate_epilogues(family: list[Tensor], consumers: dict[Tensor, list[Tensor]]) -> list[Tensor]:
    """Where two results meet element by element, as in a gated unit, the second's epilogue does that for free."""
    separate, taken = [], set[Tensor]()
    for tensor in family:
        epilogue = [tensor]
        for member in epilogue:
            if len(epilogue) < 32:
                epilogue += [
                    t for t in consumers[member] if type(t.op) is Map and t.shape == tensor.shape and t not in epilogue
                ]
        if taken.isdisjoint(epilogue):
            separate.append(tensor)
            taken.update(epilogue)
    return separate


def _merge(family: list[Tensor], consumers: dict[Tensor, list[Tensor]], static: set[Tensor]) -> None:
    ops = [tensor.op for tensor in family if isinstance(tensor.op, Contract)]
    axis = ops[0].axes.index(ops[0].columns[0])
    starts = list(accumulate((tensor.shape[axis] for tensor in family), initial=ZERO))
    shape = replaced(family[0].shape, axis, starts[-1])
    axes = axes_for(shape)

    def side_by_side(pieces: Sequence[Expr]) -> Expr:
        shifted = [
            substitute(p, {op.columns[0]: axes[axis] - s}) for p, op, s in zip(pieces, ops, starts, strict=False)
        ]
        result = shifted[-1]
        for piece, stop in reversed(list(zip(shifted[:-1], starts[1:], strict=False))):
            result = branch(scalar.less(axes[axis], stop), piece, result)
        return result

    def joined(parts: list[Tensor], op: Map | Contract) -> Tensor:
        origins = tuple(origin for part in parts for origin in part.origins)
        return Tensor(shape, family[0].dtype, op, "+".join(part.name for part in parts), origins)

    merged = joined(family, Contract(axes, ops[0].over, ops[0].left, side_by_side([op.right for op in ops])))

    def in_common(pieces: Sequence[Expr]) -> Expr | None:
        """One expression for all columns, from those of the siblings, if they differ only in weights."""
        first, own = pieces[0], [{op.columns[0]} for op in ops]
        if all(piece is tensor[axes_of(tensor)] for piece, tensor in zip(pieces, family, strict=True)):
            return merged[axes]
        if all(piece is first for piece in pieces) and first.variables.isdisjoint(set().union(*own)):
            return first
        if all(is_static(p, static) and p.variables <= columns for p, columns in zip(pieces, own, strict=True)):
            whole, role = side_by_side(pieces), f"columns{len(static)}"
            if whole.loads or not whole.dtype.is_float:
                return tabulated(whole, merged, role, static)
            static.add((table := as_weight(whole, f"{merged.name}#{role}")).value)
            return table
        pieces = [_opened_scale(piece, family[0]) for piece in pieces]
        if (first := pieces[0]).op not in _SCALING or any((p.op, p.dtype) != (first.op, first.dtype) for p in pieces):
            return None
        args = [in_common(same) for same in zip(*(piece.args for piece in pieces), strict=True)]
        return None if None in args else rebuild(first, tuple(arg for arg in args if arg is not None))

    while (readers := _only_readers(family, consumers)) and (
        body := in_common([reader.op.expressions[0] for reader in readers])
    ) is not None:
        family = readers
        merged = joined(family, Map(axes, body))
    for tensor, start in zip(family, starts, strict=False):
        tensor.op, tensor.origins = narrow(merged, axis, start, tensor.shape[axis]).op, ()


def _only_readers(family: list[Tensor], consumers: dict[Tensor, list[Tensor]]) -> list[Tensor]:
    """Empty unless each tensor has one reader, which is elementwise work of its shape, and all are of one type."""
    readers = [consumers[tensor][0] for tensor in family]
    for tensor, reader in zip(family, readers, strict=True):
        alone = len(consumers[tensor]) == 1 and reader is not tensor and readers.count(reader) == 1
        if not alone or type(reader.op) is not Map or (reader.shape, reader.dtype) != (tensor.shape, readers[0].dtype):
            return []
    return readers


def _opened_scale(piece: Expr, product: Tensor) -> Expr:
    """A dynamically quantised product's scale is its input's times its weights'. Siblings share the first."""
    op = piece.value.op if piece.op == "load" and piece.value.shape != product.shape else None
    return inline(piece, op.axes, op.body) if type(op) is Map and op.body.op == "mul" else piece
