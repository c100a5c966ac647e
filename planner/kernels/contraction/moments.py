"""The two ends of a layer norm in a product's epilogue: storing the moments of strips, and merging those of rows.

Both rest on neighbouring threads that have neighbouring columns of one row. `ir/moments.py` says what is stored.
"""

from collections.abc import Iterable, Sequence
from math import ceil

from planner.ir.dtypes import DType
from planner.ir.expr import TRUE, ZERO, Expr, const, walk
from planner.ir.moments import ROW_MOMENTS, STRIP, STRIP_PITCH
from planner.ir.rewrite import replace, substitute
from planner.kernels.spec import Spec, Statement
from planner.kernels.writer.block import bare, flag
from planner.kernels.writer.elements import Elements
from planner.kernels.writer.lanes import Lanes


def strip_statements(spec: Spec) -> list[Statement]:
    """They are the only ones of a product that have no value for each element."""
    return [statement for statement in spec.statements if statement.per_row]


def store_strips(block: Lanes, places: Sequence[Elements]) -> None:
    """The places are taken together, so that their exchanges between threads overlap."""
    source, lane = block.source, places[0].lane
    team = STRIP // int(lane.extent)
    for statement in strip_statements(source.spec):
        sums = source.fresh("strip_sums")
        block.add(f"// {statement.label}: the moments of strips\nfloat {sums}[{len(places)}][2];")
        for number, elements in enumerate(places):
            own, (element,) = f"{sums}[{number}]", elements.value(statement).args
            block.add(f"{own}[0] = {own}[1] = -0.0f;")
            block.each_lane(lane, f"{own}[0] += {{0}}, {own}[1] += {{0}} * {{0}};", element)
        exchange = f"{sums}[i][j] += {source.helper('shuffle')}({sums}[i][j], 1 << round);"
        block.add(f"EACH(round, {team.bit_length() - 1}) EACH(i, {len(places)}) EACH(j, 2) {exchange}")
        for number, elements in enumerate(places):
            wanted = bare(block.value(elements.live & elements.row_live & flag(f"(ITEM % {team} == 0)")))
            for store in statement.stores:
                address = substitute(substitute(store.address, elements.at), {lane: ZERO})
                to = f"{source.pointer(store.parameter)} + {block.value(address)}"
                block.add(f"{source.helper('store_moments', STRIP)}({to}, {sums}[{number}], {wanted});")


class RowMoments:
    """The moments of the rows that a thread finishes. A `team` of neighbouring threads shares each row's strips.

    The places then take them from registers. Those that only a part of the results needs are left to each thread.
    """

    def __init__(self, block: Lanes, places: Iterable[Elements], team: int) -> None:
        spec, self._team, self._places = block.source.spec, team, list(places)
        values = [s.value for s in spec.statements if s.value is not None and s.when is TRUE]
        wanted = [e for e in walk(values) if e.op in ROW_MOMENTS and spec.column not in e.variables]
        self._rows: dict[tuple[int, Expr, Expr, int], str] = {}
        self._registers: dict[str, Expr] = {}
        for elements in self._places:
            for moment in wanted:
                (first,) = moment.args
                guard, address = (substitute(part, elements.at) for part in first.args)
                start = first.value, address, guard & elements.row_live, moment.value
                if start not in self._rows:
                    self._rows[start] = block.source.fresh("moments")
                name = f"{self._rows[start]}[{ROW_MOMENTS.index(moment.op)}]"
                elements.given[moment] = self._registers.setdefault(name, block.register(name, DType.F32, ZERO))

    @property
    def loaded_words(self) -> int:
        """The registers that they take between `load` and `merge`."""
        return sum(ceil(strips / self._team) for *_, strips in self._rows)

    @property
    def merged_words(self) -> int:
        return len(self._registers)

    def load(self, block: Lanes) -> None:
        source = block.source
        for (parameter, address, guard, strips), name in self._rows.items():
            first = f"{source.pointer(parameter)} + {block.value(address)}"
            arguments = f"{first}, ITEM % {self._team}, {bare(block.value(guard))}"
            block.add(f"uint {name}_strips[{ceil(strips / self._team)}];")
            block.add(f"{source.helper('load_strips', strips, STRIP_PITCH, self._team)}({name}_strips, {arguments});")

    def merge(self, block: Lanes) -> None:
        """Also computes all that follows from the moments alone, such as a row's factor."""
        for (*_, strips), name in self._rows.items():
            merge = block.source.helper("merge_strips", strips, self._team)
            block.add(f"float {name}[2]; {merge}({name}, {name}_strips);")
        if not self._rows:
            return
        own, statements = set(self._registers.values()), block.source.spec.statements
        values = [elements.placed(s) for elements in self._places for s in statements if s.value is not None]
        for e in walk(values, lambda e: not _follows_from(e, own)):
            if _follows_from(e, own):
                block.named(e)


def _follows_from(e: Expr, registers: set[Expr]) -> bool:
    return bool(e.loads) and not e.variables and registers.issuperset(e.loads)


def for_each_element(value: Expr) -> Expr:
    """For estimates of cost: a statement's value without the work that is done once for a row, from its moments."""
    firsts = {load for e in walk([value]) if e.op in ROW_MOMENTS for load in e.loads}
    once = [e for e in walk([value]) if e.loads and e.dtype is DType.F32 and firsts.issuperset(e.loads)]
    return replace(value, dict.fromkeys(once, const(3, DType.F32))) if once else value
