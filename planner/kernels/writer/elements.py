"""Writes a spec's statements, for the elements that one work-item has in hand."""

from collections.abc import Iterable, Mapping, Sequence

from planner.ir import scalar
from planner.ir.expr import TRUE, ZERO, Expr, node, walk
from planner.ir.primitives import identity_of
from planner.ir.rewrite import rebuild, replace, substitute, transform, under
from planner.kernels.spec import Statement, Store
from planner.kernels.writer.lanes import Fetched, Lanes


class Elements:
    """The statements at one place. `at` gives the spec's variables there, and `live` is false past the space's edge.

    This is where tiles are declared. A statement takes the tile that fusion gave it, and so overwrites a dead operand.
    """

    def __init__(
        self,
        at: Mapping[Expr, Expr],
        lane: Expr,
        live: Expr = TRUE,
        outer: "Elements | None" = None,
        row_live: Expr = TRUE,
    ) -> None:
        self.row_live = row_live
        """A further condition on the row alone. Reads that no row affects go without it, and so are shared by rows."""
        self.at = {axis: value for axis, value in at.items() if axis is not ZERO}
        self.lane, self.live, self.outer = lane, live, outer
        self.results: dict[Expr, Expr] = {}
        self.given: dict[Expr, Expr] = {}
        """Parts of the statements that the skeleton has in registers. It must say so before any is placed."""
        self._tiles: dict[int, str] = {}
        self._placed: dict[int, Expr] = {}

    def placed(self, statement: Statement) -> Expr:
        """The statement's value here, safe to evaluate past the edge, with earlier results still to be filled in."""
        assert statement.value is not None
        if statement.id not in self._placed:
            value = replace(statement.value, self.given) if self.given else statement.value
            value = value if self.row_live is TRUE else transform(value, self._within_rows, lambda _: True)
            self._placed[statement.id] = under(
                self.live & substitute(statement.when, self.at), substitute(value, self.at)
            )
        return self._placed[statement.id]

    def _within_rows(self, e: Expr) -> Expr:
        by_row = any(axis.value[0] == "row" for axis in e.variables)
        return (
            rebuild(e, (self.row_live & e.args[0], *e.args[1:]))
            if e.op == "checked" or (e.op == "read" and by_row)
            else e
        )

    def value(self, statement: Statement, at: Mapping[Expr, Expr] | None = None) -> Expr:
        known = (self.outer.results if self.outer else {}) | self.results
        placed = substitute(self.placed(statement), at or {})
        return _with_partners(replace(placed, known)) if known else placed

    def fetch(self, block: Lanes, statements: Iterable[Statement], which: Fetched = "all") -> None:
        for statement in statements:
            if statement.value is not None:
                block.fetch(self.placed(statement), self.lane, which)
            for store in statement.stores:
                if store.address.loads:
                    block.fetch(self._address(store, self._guard(statement)), self.lane, which)

    def tile_for(self, block: Lanes, statement: Statement) -> str:
        """The name of the tile that the caller is about to fill with the statement's result."""
        if statement.tile not in self._tiles:
            self._tiles[statement.tile] = block.source.fresh("tile")
            block.tile(self._tiles[statement.tile], statement.dtype, self.lane)
        self.results[node("result", statement.dtype, (), statement.id)] = block.register(
            self._tiles[statement.tile], statement.dtype, self.lane
        )
        return self._tiles[statement.tile]

    def result(self, statement: Statement) -> Expr:
        return self.results[node("result", statement.dtype, (), statement.id)]

    def compute(self, block: Lanes, statement: Statement) -> None:
        value = self.value(statement)
        if statement.label:
            block.add(f"// {statement.label}")
        block.assign(self.tile_for(block, statement), value, self.lane)

    def store(self, block: Lanes, statement: Statement, only_if: Expr = TRUE) -> None:
        for store in statement.stores:
            guard = self._guard(statement) & only_if
            block.store(store.parameter, self._address(store, guard), guard, self.result(statement), self.lane)

    def run(self, block: Lanes, statements: Iterable[Statement]) -> None:
        """Compute and store. A root or a reduction must already be in its tile."""
        for statement in statements:
            if statement.value is not None and not statement.reduction:
                self.compute(block, statement)
            self.store(block, statement)

    def _address(self, store: Store, guard: Expr) -> Expr:
        """One in a cache is read from tables."""
        return under(guard, substitute(store.address, self.at))

    def _guard(self, statement: Statement) -> Expr:
        return self.live & self.row_live & substitute(statement.when, self.at)


def _with_partners(value: Expr) -> Expr:
    """A partner's result is in the other lane of a pair, in the same tile."""
    tiles = {e: e.args[0] for e in walk([value]) if e.op == "partner"}
    others = {e: rebuild(tile, (tile.args[0] + 1 - tile.args[0] % 2 * 2,)) for e, tile in tiles.items()}
    return replace(value, others) if others else value


def accumulate(block: Lanes, tile: str, statement: Statement, value: Expr, lane: Expr, live: Expr = TRUE) -> None:
    """Combine one more value into each lane of a reduction's tile."""
    assert statement.reduction is not None
    term = scalar.select(live, value, identity_of(statement.reduction, statement.dtype))
    block.assign(tile, scalar.apply(statement.reduction, block.register(tile, statement.dtype, lane), term), lane)


def needed_for(statements: Sequence[Statement], wanted: Iterable[Statement]) -> list[Statement]:
    """The wanted statements and the elementwise ones that they need, in order. Results for whole rows are known."""
    live = {statement.id for statement in wanted}
    for statement in reversed(statements):
        if statement.id in live and statement.value is not None:
            uses = {use.value for use in statement.value.loads if use.op == "result"}
            live |= {earlier.id for earlier in statements if earlier.id in uses and not earlier.per_row}
    return [statement for statement in statements if statement.id in live]
