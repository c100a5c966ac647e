"""Writes a group's steps, for the elements that one work-item has in hand."""

from collections.abc import Iterable, Mapping, Sequence

from planner.ir import scalar
from planner.ir.expr import TRUE, ZERO, Expr, node
from planner.ir.primitives import identity_of
from planner.ir.rewrite import rebuild, replace, substitute, transform, under
from planner.kernels.spec import Step
from planner.kernels.writer.lanes import Fetched, Lanes


class Elements:
    """The steps at one place. `at` gives the spec's variables there, and `live` is false past the edge of the space.

    This is where tiles are declared. A step takes the tile that fusion gave it, and so overwrites a dead operand.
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
        self._tiles: dict[int, str] = {}
        self._placed: dict[int, Expr] = {}

    def placed(self, step: Step) -> Expr:
        """The step's value here, safe to evaluate past the edge, with earlier results still to be filled in."""
        assert step.value is not None
        if step.id not in self._placed:
            value = step.value if self.row_live is TRUE else transform(step.value, self._within_rows, lambda _: True)
            self._placed[step.id] = under(self.live & substitute(step.when, self.at), substitute(value, self.at))
        return self._placed[step.id]

    def _within_rows(self, e: Expr) -> Expr:
        by_row = any(axis.value[0] == "row" for axis in e.variables)
        return (
            rebuild(e, (self.row_live & e.args[0], *e.args[1:]))
            if e.op == "checked" or (e.op == "read" and by_row)
            else e
        )

    def value(self, step: Step, at: Mapping[Expr, Expr] | None = None) -> Expr:
        known = (self.outer.results if self.outer else {}) | self.results
        placed = substitute(self.placed(step), at or {})
        return replace(placed, known) if known else placed

    def fetch(self, block: Lanes, steps: Iterable[Step], which: Fetched = "all") -> None:
        for step in steps:
            if step.value is not None:
                block.fetch(self.placed(step), self.lane, which)

    def tile_for(self, block: Lanes, step: Step) -> str:
        """The name of the tile that the caller is about to fill with the step's result."""
        if step.tile not in self._tiles:
            self._tiles[step.tile] = block.source.fresh("tile")
            block.tile(self._tiles[step.tile], step.dtype, self.lane)
        self.results[node("result", step.dtype, (), step.id)] = block.register(
            self._tiles[step.tile], step.dtype, self.lane
        )
        return self._tiles[step.tile]

    def result(self, step: Step) -> Expr:
        return self.results[node("result", step.dtype, (), step.id)]

    def compute(self, block: Lanes, step: Step) -> None:
        value = self.value(step)
        if step.label:
            block.add(f"// {step.label}")
        block.assign(self.tile_for(block, step), value, self.lane)

    def store(self, block: Lanes, step: Step, only_if: Expr = TRUE) -> None:
        for store in step.stores:
            block.store(
                store.slot,
                substitute(store.address, self.at),
                self._guard(step) & only_if,
                self.result(step),
                self.lane,
            )

    def run(self, block: Lanes, steps: Iterable[Step]) -> None:
        """Compute and store. A root or a reduction must already be in its tile."""
        for step in steps:
            if step.value is not None and not step.reduction:
                self.compute(block, step)
            self.store(block, step)

    def _guard(self, step: Step) -> Expr:
        return self.live & self.row_live & substitute(step.when, self.at)


def accumulate(block: Lanes, tile: str, step: Step, value: Expr, lane: Expr, live: Expr = TRUE) -> None:
    """Combine one more value into each lane of a reduction's tile."""
    assert step.reduction is not None
    term = scalar.select(live, value, identity_of(step.reduction, step.dtype))
    block.assign(tile, scalar.apply(step.reduction, block.register(tile, step.dtype, lane), term), lane)


def needed_for(steps: Sequence[Step], wanted: Iterable[Step]) -> list[Step]:
    """The wanted steps and the elementwise steps that they need, in order. Results for whole rows are already known."""
    live = {step.id for step in wanted}
    for step in reversed(steps):
        if step.id in live and step.value is not None:
            uses = {use.value for use in step.value.loads if use.op == "result"}
            live |= {earlier.id for earlier in steps if earlier.id in uses and not earlier.per_row}
    return [step for step in steps if step.id in live]
