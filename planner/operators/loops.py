"""A loop that runs on the device for as many trips as a request needs.

Each carried tensor is a variable. A trip reads it and assigns a second one, which is copied back when the trip is over.
Results of each trip are rows of a variable that has room for the most trips.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from planner.errors import InvalidModel, UnsupportedModel
from planner.importer.flow import DEFAULT_MEASURED, UNLIMITED
from planner.importer.known_values import inputs_behind
from planner.importer.measuring import at, greatest_value, integers_of, measured_condition, measured_within, value_of
from planner.importer.node import Node
from planner.ir import scalar, shaping
from planner.ir.control import Assign, Block, Let, Loop, Variable
from planner.ir.dtypes import DType
from planner.ir.expr import ONE, TRUE, ZERO, Expr
from planner.ir.graph import first_source
from planner.ir.tensor import Tensor
from planner.operators.sequences import is_sequence

Trip = Callable[[Expr, Sequence[Tensor]], tuple[Tensor | None, list[Tensor]]]
"""Takes the trip's number and what is carried. Gives whether to go on, and what is carried and then collected."""

_MOST_DERIVED_TRIPS = 1 << 20
"""A higher limit in the graph stands for none."""

_Axis = tuple[int, int]
"""Which of the carried tensors, and which of its axes."""


@dataclass(frozen=True)
class _Varying:
    """A carried size that does not stay as it starts."""

    then: Expr | None
    """What it is from the second trip on, if that is always the same."""


def repeat(
    node: Node, trips: Tensor | None, condition: Tensor | None, state: Sequence[Tensor], trip: Trip
) -> list[Tensor]:
    """The carried tensors after the last trip, and then those collected.

    The body is tried with the sizes that the state starts with, and again whenever one of them turns out to change.
    """
    restore, varying = node.flow.checkpoint(), dict[_Axis, _Varying]()
    while (results := _Attempt(node, trips, condition, state, varying).run(trip)) is None:
        restore()
    return results


class _Attempt:
    def __init__(
        self,
        node: Node,
        trips: Tensor | None,
        condition: Tensor | None,
        state: Sequence[Tensor],
        varying: dict[_Axis, _Varying],
    ) -> None:
        _refuse_sequences(state)
        self._node, self._state, self._varying = node, state, varying
        self._inputs = tuple(dict.fromkeys(name for x in (trips, condition, *state) if x for name in inputs_behind(x)))
        self._limit, most = _limit(node, trips)
        self._starts = TRUE if condition is None else measured_condition(node, value_of(condition))
        self._outer = set(node.flow.symbols)
        (self._count,) = node.flow.bounded(f"{node.label}.trips", at(node, "the number of trips"), most)
        node.flow.symbols[self._count].inputs += self._inputs
        self._trip = self._symbol("trip", self._count - 1)
        self._body, self._advance = Block(), Block()
        self._sizes = {
            place: self._varying_size(state[place[0]].shape[place[1]], how) for place, how in varying.items()
        }

    def run(self, trip: Trip) -> list[Tensor] | None:
        """None if another carried size was found to vary."""
        node, count = self._node, len(self._state)
        carried = [self._variable(self._shape(number, 0), x.dtype) for number, x in enumerate(self._state)]
        for variable, first in zip(carried, self._state, strict=True):
            node.flow.add(Assign(variable, first))
        with node.flow.inside(self._body):
            more, results = trip(self._trip, carried)
            _refuse_sequences(results)
            if self._revise(carried, results[:count]):
                return None
            goes_on = TRUE if more is None else measured_condition(node, value_of(more))
        condition = self._going(goes_on) & (TRUE if self._limit is None else scalar.less(self._count, self._limit))
        rows = [self._collected(result) for result in results[count:]]
        self._carry(carried, results[:count])
        self._body.steps += [Assign(variable, x, self._trip) for variable, x in zip(rows, results[count:], strict=True)]
        trips = self._limit if self._starts is goes_on is TRUE else None
        if trips is not None and trips.high > self._count.high:
            node.flow.add(Let(self._count, trips))  # Refuses too many at once, and says how many they are.
        node.flow.add(Loop(condition, self._body, self._advance, self._count, self._trip))
        if trips is not None and trips.high <= self._count.high:
            rows = [shaping.narrow(x, 0, 0, trips) for x in rows]
            node.require(scalar.equal(self._count, trips), "the loop must make all its trips")
        return [*carried, *rows]

    def _symbol(self, role: str, most: Expr) -> Expr:
        return self._node.flow.derived(f"{self._node.label}.{role}", at(self._node, f"the {role}"), most)

    def _variable(self, shape: Sequence[Expr], dtype: DType) -> Tensor:
        return self._node.adopt(Tensor(tuple(shape), dtype, Variable(inputs=self._inputs)))

    def _varying_size(self, first: Expr, how: _Varying) -> tuple[Expr, Expr]:
        """Symbols for the size in this trip, and in the next."""
        node = self._node
        if how.then is None:
            meaning, default = at(node, "a carried size"), first.high + DEFAULT_MEASURED
            (following,) = node.flow.bounded(f"{node.label}.size", meaning, None, default=default)
        else:
            following = self._symbol("size", how.then)
        current = self._symbol("carried", scalar.maximum(first, following))
        node.flow.symbols[current].inputs += self._inputs
        node.flow.add(Let(current, first))
        return current, following

    def _shape(self, number: int, trips_ahead: int) -> list[Expr]:
        shape = enumerate(self._state[number].shape)
        return [self._sizes[number, k][trips_ahead] if (number, k) in self._sizes else size for k, size in shape]

    def _is_invariant(self, size: Expr) -> bool:
        return all(symbol in self._outer or symbol not in self._node.flow.symbols for symbol in size.symbols)

    def _revise(self, carried: Sequence[Tensor], results: Sequence[Tensor]) -> bool:
        before = dict(self._varying)
        for number, (variable, result) in enumerate(zip(carried, results, strict=True)):
            if variable.dtype is not result.dtype:
                raise InvalidModel(f"a carried {variable.dtype.value} comes back as {result.dtype.value}")
            if variable.rank != result.rank:
                raise UnsupportedModel(f"a carried tensor of rank {variable.rank} comes back with rank {result.rank}")
            for axis, (old, new) in enumerate(zip(variable.shape, result.shape, strict=True)):
                if (how := before.get((number, axis))) is None and new is not old:
                    self._varying[number, axis] = _Varying(new if self._is_invariant(new) else None)
                elif how is not None and new is not how.then:
                    self._varying[number, axis] = _Varying(None)
        return self._varying != before

    def _going(self, goes_on: Expr) -> Expr:
        """The condition under which another trip begins, apart from the limit."""
        if self._starts is goes_on is TRUE:
            return TRUE
        going = self._symbol("going", ONE)
        self._node.flow.add(Let(going, scalar.cast(self._starts, DType.INDEX)))
        self._advance.steps.append(Let(going, scalar.cast(goes_on, DType.INDEX)))
        return scalar.less(0, going)

    def _collected(self, result: Tensor) -> Tensor:
        shape = []
        for size in result.shape:
            if not self._is_invariant(size):
                symbol = self._symbol("row", size)
                self._node.flow.add(Let(symbol, ZERO))
                self._body.steps.append(Let(symbol, scalar.select(scalar.equal(self._trip, 0), size, symbol)))
                self._body.requirements[scalar.equal(symbol, size)] = at(self._node, "all trips must give one shape")
            shape.append(size if self._is_invariant(size) else symbol)
        return self._variable((self._count, *shape), result.dtype)

    def _carry(self, carried: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        """A size is checked against its bound before anything of that size is assigned."""
        for (number, axis), (_, following) in self._sizes.items():
            self._body.steps.append(Let(following, results[number].shape[axis]))
        for number, (variable, result) in enumerate(zip(carried, results, strict=True)):
            if first_source(result) is not variable:
                spare = self._variable(self._shape(number, 1), result.dtype)
                self._body.steps.append(Assign(spare, result))
                self._advance.steps.append(Assign(variable, spare))
        self._advance.steps += [Let(current, following) for current, following in self._sizes.values()]


def _limit(node: Node, trips: Tensor | None) -> tuple[Expr | None, Expr | None]:
    """The most trips that this run makes, and that any can make if the graph shows that."""
    if trips is None:
        return None, None
    (value,) = integers_of(trips)
    limit = measured_within(node, scalar.maximum(scalar.minimum(value, UNLIMITED.high), 0), "the limit", UNLIMITED)
    most = greatest_value(value)
    return limit, most if most is not None and most.high <= _MOST_DERIVED_TRIPS else None


def _refuse_sequences(values: Sequence[Tensor]) -> None:
    if any(map(is_sequence, values)):
        raise UnsupportedModel(
            "it carries a sequence, so its trips must be few and known when planning; collect the tensors as the "
            "loop's scan outputs instead"
        )
