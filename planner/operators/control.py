"""If, Loop and Scan. What is known when planning is settled then: a branch is chosen, and a short loop is unrolled."""

from collections.abc import Sequence
from typing import Any

from planner.errors import InvalidModel, UnsupportedModel
from planner.importer.known_values import elements_of, inputs_behind
from planner.importer.measuring import at, measured_condition, value_of
from planner.importer.node import Node, Subgraph, operator
from planner.ir import scalar, shaping
from planner.ir.control import Assign, Block, Branch, Let, Variable
from planner.ir.dtypes import DType
from planner.ir.expr import TRUE, ZERO, Expr, const, walk
from planner.ir.graph import expand
from planner.ir.inlining import is_formula
from planner.ir.shaping import narrow, replaced, reshape
from planner.ir.tensor import Tensor, compute
from planner.operators.loops import repeat
from planner.operators.sequences import is_sequence, items_of, sequence_of, stacked

MOST_UNROLLED = 256


@operator("If")
def choose(node: Node, condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Tensor]:
    value = value_of(condition)
    if value.op == "const" or node.label in node.assumed:
        return then_branch() if node.decide(condition) else else_branch()
    restore, outer = node.flow.checkpoint(), set(node.flow.symbols)
    step = Branch(measured_condition(node, value), Block(), Block())
    sides = []
    for block, side, other in ((step.then, then_branch, else_branch), (step.otherwise, else_branch, then_branch)):
        try:
            with node.flow.inside(block):
                sides.append(side())
        except InvalidModel as error:
            if any(label.startswith(f"{node.label}/") for label in node.assumed):
                raise  # The fault may be that of an inner If's assumed outcome.
            # An exporter may write a branch that fails at the model's sizes, and that no valid request takes.
            restore()
            holds = measured_condition(node, value)
            node.require(~holds if block is step.then else holds, f"a branch is taken that fails ({error})")
            return other()
    if not all(_can_merge(*pair) for pair in zip(*sides, strict=True)):
        restore()
        return then_branch() if node.decide(condition) else else_branch()
    node.flow.add(step)
    then, otherwise = _limits(node, step.then), _limits(node, step.otherwise)
    for symbol in (symbol for symbol in then if symbol in otherwise):
        node.require(then[symbol] | otherwise[symbol], f"both branches limit {symbol}")
    merge = _Merge(node, step, outer | step.condition.symbols, inputs_behind(condition))
    results = [merge.result(*pair) for pair in zip(*sides, strict=True)]
    if merge.has_two_fixed_sizes and not (node.flow.is_nested or node.flow.is_measured(step.condition)):
        node.flow.doubtful.append(node.label)
    return results


def _limits(node: Node, block: Block) -> dict[Expr, Expr]:
    """What a branch's requirements of the form `a + b < 449`, as a position table makes, demand of each size alone."""
    limits: dict[Expr, Expr] = {}
    for holds in block.requirements:
        if holds.op == "less" and holds.args[1].op == "const" and not node.flow.is_measured(holds):
            terms = sorted(holds.symbols, key=lambda symbol: symbol.rank)
            for symbol in terms if holds.args[0] is sum(terms, ZERO) else ():
                limits[symbol] = limits.get(symbol, TRUE) & scalar.less(symbol, holds.args[1])
    return limits


def _can_merge(a: Tensor, b: Tensor) -> bool:
    if is_sequence(a) and is_sequence(b):
        return a.size is b.size and all(map(_can_merge, items_of(a), items_of(b)))
    return (a.rank, a.dtype, is_sequence(a)) == (b.rank, b.dtype, is_sequence(b))


class _Merge:
    """Makes one value of what the two sides of a branch give."""

    def __init__(self, node: Node, step: Branch, outer: set[Expr], inputs: Sequence[str]) -> None:
        self._node, self._step, self._inputs = node, step, inputs
        self._inner = node.flow.symbols.keys() - outer
        """The symbols that have a value on one side only."""
        self._sizes: dict[tuple[Expr, Expr], Expr] = {}

    @property
    def has_two_fixed_sizes(self) -> bool:
        return any(a.op == b.op == "const" for a, b in self._sizes)

    def result(self, a: Tensor, b: Tensor) -> Tensor:
        node, step = self._node, self._step
        if is_sequence(a):
            return sequence_of(node, map(self.result, items_of(a), items_of(b)), a.dtype)
        if a.shape == b.shape and self._holds_on_both_sides(a) and self._holds_on_both_sides(b):
            # Sizes stay sizes, and need not be measured.
            return compute(a.shape, lambda i: expand(scalar.select(step.condition, a[i], b[i]), is_formula), a.dtype)
        inputs = tuple(dict.fromkeys((*self._inputs, *inputs_behind(a), *inputs_behind(b))))
        variable = Tensor(tuple(map(self._size, a.shape, b.shape)), a.dtype, Variable(inputs=inputs))
        step.then.steps.append(Assign(variable, a))
        step.otherwise.steps.append(Assign(variable, b))
        return variable

    def _holds_on_both_sides(self, x: Tensor) -> bool:
        """Whether it is a formula that can be worked out even where its side is not taken."""
        if not is_formula(x) or not self._inner.isdisjoint(x.symbols):
            return False
        return all(e.op != "checked" for e in walk(x.op.expressions))

    def _size(self, a: Expr, b: Expr) -> Expr:
        node = self._node
        if a is b and self._inner.isdisjoint(a.symbols):
            return a
        if (a, b) not in self._sizes:
            symbol = node.flow.derived(f"{node.label}.size", at(node, "a size"), scalar.maximum(a, b))
            node.flow.symbols[symbol].inputs += tuple(self._inputs)
            self._step.then.steps.insert(_first_assignment(self._step.then), Let(symbol, a))
            self._step.otherwise.steps.insert(_first_assignment(self._step.otherwise), Let(symbol, b))
            self._sizes[a, b] = symbol
        return self._sizes[a, b]


def _first_assignment(block: Block) -> int:
    """Of those that end the block. They stay together, so that they share a segment."""
    position = len(block.steps)
    while position and isinstance(block.steps[position - 1], Assign):
        position -= 1
    return position


@operator("OptionalHasElement")
def has_element(node: Node, x: Tensor | None = None) -> Tensor:
    """Optional values are refused where they are made, so what arrives here is a tensor, a sequence or nothing."""
    return compute((), lambda _: const(x is not None, DType.BOOL))


@operator("OptionalGetElement")
def get_element(node: Node, x: Tensor) -> Tensor:
    return x


@operator("Loop")
def loop(
    node: Node, trips: Tensor | None = None, condition: Tensor | None = None, *state: Tensor, body: Subgraph
) -> list[Tensor]:
    """As in onnxruntime, the body can end a loop that has no `condition`, though ONNX's text says otherwise."""
    restore = node.flow.checkpoint()
    if (results := _unrolled(node, trips, condition, state, body)) is not None:
        return results
    restore()
    going = node.adopt(compute(condition.shape if condition else (), lambda _: TRUE))

    def trip(number: Expr, carried: Sequence[Tensor]) -> tuple[Tensor | None, list[Tensor]]:
        with node.draws.in_trip(number):
            more, *results = body(compute((), lambda _: number), going, *carried)
        return more, results

    return repeat(node, trips, condition, state, trip)


def _known(value: Tensor) -> int | None:
    """A scalar's value, if it is a constant."""
    number = None if inputs_behind(value) else elements_of(value)[0].constant
    return None if number is None else int(number)


def _unrolled(
    node: Node, trips: Tensor | None, condition: Tensor | None, state: Sequence[Tensor], body: Subgraph
) -> list[Tensor] | None:
    """None unless the loop is known to end soon."""
    limit = MOST_UNROLLED + 1 if trips is None else _known(trips)
    if limit is None or (condition is None and limit > MOST_UNROLLED):
        return None
    going = condition or compute((), lambda _: TRUE)
    rounds: list[list[Tensor]] = []
    while len(rounds) < limit:
        if (goes_on := _known(going)) == 0:
            break
        if goes_on is None or len(rounds) == MOST_UNROLLED:
            return None
        with node.draws.in_trip(const(len(rounds))):
            going, *results = body(compute((), lambda _: const(len(rounds)), DType.I64), going, *state)
        state = results[: len(state)]
        rounds.append(results[len(state) :])
    if not rounds and node.output_count > len(state):
        return None  # Only the body tells what shapes the empty results have.
    return [*state, *(stacked(node, parts, 0) for parts in zip(*rounds, strict=True))]


@operator("Scan")
def scan_any_opset(node: Node, *inputs: Tensor, directions: Sequence[int] = (), **attributes: Any) -> list[Tensor]:
    """In opset 8 the first input has lengths, and every other tensor a batch axis."""
    if node.opset > 8:
        return scan(node, *inputs, **attributes)
    if node.proto.input[0] or not 0 < (rows := int(inputs[1].shape[0])) <= MOST_UNROLLED:
        raise UnsupportedModel("opset 8's form works only for a small batch with no sequence_lens; convert it to 9")
    for x in inputs[1:]:
        node.same(x.shape[0], rows)
    results = []
    for row in range(rows):
        alone = [node.adopt(reshape(narrow(x, 0, row, 1), x.shape[1:])) for x in inputs[1:]]
        with node.draws.in_trip(const(row)):
            results.append(scan(node, *alone, scan_input_directions=directions, **attributes))
    return [stacked(node, parts, 0) for parts in zip(*results, strict=True)]


def scan(
    node: Node,
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Tensor]:
    node.positive("num_scan_inputs", num_scan_inputs)
    state, scanned = list(inputs[:-num_scan_inputs]), inputs[-num_scan_inputs:]
    axes = [node.axis(a, x.rank) for a, x in zip(scan_input_axes or [0] * len(scanned), scanned, strict=True)]
    length = scanned[0].shape[axes[0]]
    for axis, x in zip(axes, scanned, strict=True):
        length = node.same(x.shape[axis], length)

    def trip(number: Expr, carried: Sequence[Tensor]) -> tuple[None, list[Tensor]]:
        node.require(scalar.less(number, length), "a trip must have an element to scan")
        walks = zip(scanned, axes, scan_input_directions or [0] * len(scanned), strict=True)
        items = [
            reshape(narrow(x, axis, length - 1 - number if backwards else number, 1), replaced(x.shape, axis))
            for x, axis, backwards in walks
        ]
        with node.draws.in_trip(number):
            return None, body(*carried, *items)

    if length.op == "const" and 0 < length.value <= MOST_UNROLLED:
        rounds = []
        for number in range(length.value):
            _, results = trip(const(number), state)
            state = results[: len(state)]
            rounds.append(results[len(state) :])
        collected = [stacked(node, parts, 0) for parts in zip(*rounds, strict=True)]
    else:
        results = repeat(node, node.adopt(compute((), lambda _: length)), None, state, trip)
        state, collected = results[: len(state)], results[len(state) :]
    none = [0] * len(collected)
    ways = zip(collected, scan_output_axes or none, scan_output_directions or none, strict=True)
    return [*state, *(_arranged(x, node.axis(axis, x.rank), backwards) for x, axis, backwards in ways)]


def _arranged(rows: Tensor, axis: int, backwards: int) -> Tensor:
    """With the first axis moved to `axis`."""
    flipped = compute(rows.shape, lambda i: rows[(rows.shape[0] - 1 - i[0], *i[1:])], rows.dtype)
    return shaping.transpose(flipped if backwards else rows, [*range(1, axis + 1), 0, *range(axis + 1, rows.rank)])
