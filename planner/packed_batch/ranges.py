"""Each row's range among a batch's tokens, and the translation of one row's expressions into that range."""

from collections.abc import Mapping
from dataclasses import replace

from planner.fusion.rules import is_long
from planner.ir import scalar
from planner.ir.dtypes import DType
from planner.ir.expr import ZERO, Expr, NewName, PastName, node, symbol, walk
from planner.ir.graph import expand
from planner.ir.primitives import RowSymbols, RowTable
from planner.ir.rewrite import map_loads, substitute
from planner.ir.shaping import replaced
from planner.ir.tensor import Tensor
from planner.packed_batch.appends import Caches
from planner.packed_batch.kinds import Kind, NotPackable


def token_axis(tensor: Tensor) -> int:
    """Of a tensor whose kind is `TOKEN`."""
    return next(axis for axis, size in enumerate(tensor.shape) if size.symbols)


class Ranges:
    """In the packed graph, `length` stands for the longest row's."""

    def __init__(
        self, kinds: Mapping[Tensor, Kind], length: Expr, rows: Expr, tokens: Expr, caches: Caches | None
    ) -> None:
        self.kinds, self.length, self.rows, self.tokens, self.caches = kinds, length, rows, tokens, caches
        self.starts = Tensor((rows + 1,), DType.I32, RowTable(), "#starts")
        """Each row's first token, and then the number of tokens."""
        self.owners = Tensor((tokens,), DType.I32, RowTable(), "#owners")
        """Each token's row."""
        self.slots = Tensor((rows,), DType.I32, RowTable(), "#slots")
        self.pasts = Tensor((rows,), DType.I32, RowTable(), "#pasts")
        """With `slots`, where each row's caches lie, and how many positions they held before this step."""
        self.own = RowSymbols(
            row=symbol("#row", 0, rows.high),
            start=symbol("#start", 0, tokens.high),
            count=symbol("#count", length.low, length.high),
            rows=rows,
        )
        if caches:
            self.own = replace(
                self.own,
                count=symbol(NewName("#count"), length.low, length.high),
                slot=symbol("#slot", 0, caches.slots),
                past=symbol(PastName("#past"), 0, caches.past.high),
            )
        self.packed: dict[Tensor, Tensor] = {}
        """The new tensor that holds each of the old graph's."""

    @property
    def tables(self) -> tuple[Tensor, ...]:
        return self.starts, self.owners, self.slots, self.pasts

    def owner(self, token: Expr) -> Expr:
        return scalar.clamped(self.owners[token], 0, self.rows.high - 1)

    def position(self, token: Expr) -> Expr:
        """A token's place in its row."""
        return scalar.clamped(token - self.own.start, 0, self.length.high - 1)

    def translated(
        self, reader: Tensor, expr: Expr, moved: Mapping[Expr, Expr], along: tuple[Expr, Expr] | None = None
    ) -> Expr:
        """An expression of the old graph, in terms of the new graph's tensors and of the symbols in `own`.

        `moved` gives the new form of its variables. `along` is a variable that runs along the row, with its token.
        """
        while inlined := {load.value for load in expr.loads if self.kinds[load.value] is Kind.INLINE}:
            expr = expand(expr, inlined.__contains__)
            if is_long(expr):
                raise NotPackable.at(reader, "reads a long chain of results that are not one value for each token")

        def visit(load: Expr) -> Expr:
            source, (guard, *at) = load.value, load.args
            packed = self.packed.get(source, source)
            if self.kinds[source] is Kind.TOKEN:
                axis = token_axis(source)
                at = list(replaced(at, axis, self._token_at(at[axis], along)))
            elif self.kinds[source] is Kind.ROW:
                at = [self.own.row, *at[source.rank + 1 - packed.rank :]]
            elif self.kinds[source] is Kind.CACHE:
                at[0] = self.own.slot
            return node("load", load.dtype, (guard, *at), packed)

        values = {**moved, self.length: self.own.count}
        if self.caches:
            values[self.caches.past] = self.own.past
        if along is not None:
            values[along[0]] = self.position(along[1])
        return substitute(map_loads(expr, visit), values)

    def in_row(self, expr: Expr, row: Expr) -> Expr:
        """With the symbols in `own` read from the tables."""
        start, stop = self.starts[row], self.starts[row + 1]
        values = {
            self.own.row: row,
            self.own.start: scalar.clamped(start, 0, self.tokens.high),
            self.own.count: scalar.clamped(stop - start, self.length.low, self.length.high),
        }
        if self.caches:
            values[self.own.slot] = scalar.clamped(self.slots[row], 0, self.caches.slots - 1)
            values[self.own.past] = scalar.clamped(self.pasts[row], 0, self.caches.past.high)
        return substitute(expr, values)

    def are_read_by(self, expr: Expr) -> bool:
        return any(load.value in self.tables for load in expr.loads)

    def _token_at(self, position: Expr, along: tuple[Expr, Expr] | None) -> Expr:
        if along is not None and along[0] is not ZERO and along[0] not in (shift := position - along[0]).variables:
            return along[1] + shift
        token = self.own.start + position
        # A bad index reads as 0, which in an empty row at the end of a full batch is past the last token.
        may_be_bad = any(expr.op == "checked" for expr in walk([position]))
        return scalar.minimum(token, self.tokens.high - 1) if may_be_bad else token
