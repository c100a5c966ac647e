"""Control flow that is decided at planning time: a branch is chosen, and a loop is unrolled."""

from collections.abc import Sequence

from planner.errors import UnsupportedModel
from planner.importer.known_values import elements_of, inputs_behind
from planner.importer.node import Node, Subgraph, operator
from planner.ir.dtypes import DType
from planner.ir.expr import ONE, TRUE, const
from planner.ir.shaping import narrow, replaced, reshape
from planner.ir.tensor import Tensor, compute
from planner.operators.layout import concat

MOST_ITERATIONS = 256


@operator("If")
def choose(node: Node, condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Tensor]:
    return then_branch() if node.decide(condition) else else_branch()


@operator("OptionalHasElement")
def has_element(node: Node, x: Tensor | None = None) -> Tensor:
    """Optional values are refused where they are made, so what arrives here is a tensor or nothing."""
    return compute((), lambda _: const(x is not None, DType.BOOL))


@operator("OptionalGetElement")
def get_element(node: Node, x: Tensor) -> Tensor:
    return x


@operator("Loop")
def loop(
    node: Node, trips: Tensor | None = None, condition: Tensor | None = None, *state: Tensor, body: Subgraph
) -> list[Tensor]:
    limit = None if trips is None else int(node.size(trips))
    going = condition or compute((), lambda _: TRUE)
    rounds: list[list[Tensor]] = []
    while limit is None or len(rounds) < limit:
        if condition is not None and inputs_behind(going) and rounds:
            raise UnsupportedModel("the loop runs until a condition on values holds")
        if condition is not None and not int(elements_of(going)[0]):
            break
        _within_limit(len(rounds) + 1)
        with node.draws.in_trip(const(len(rounds))):
            going, *results = body(compute((), lambda _: const(len(rounds)), DType.I64), going, *state)
        state = tuple(results[: len(state)])
        rounds.append(results[len(state) :])
    return [*state, *_stacked(node, rounds, node.output_count - len(state))]


@operator("Scan")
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
    state, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    axes = [node.axis(a, x.rank) for a, x in zip(scan_input_axes or [0] * len(scanned), scanned, strict=True)]
    for axis, x in zip(axes, scanned, strict=True):
        node.same(x.shape[axis], scanned[0].shape[axes[0]])
    length = _within_limit(int(scanned[0].shape[axes[0]]))
    rounds = []
    for step in range(length):
        walks = zip(scanned, axes, scan_input_directions or [0] * len(scanned), strict=True)
        items = [
            reshape(narrow(x, axis, length - 1 - step if backwards else step, 1), replaced(x.shape, axis))
            for x, axis, backwards in walks
        ]
        with node.draws.in_trip(const(step)):
            results = body(*state, *items)
        state = tuple(results[: len(state)])
        rounds.append(results[len(state) :])
    count = node.output_count - len(state)
    return [*state, *_stacked(node, rounds, count, scan_output_axes, scan_output_directions)]


def _within_limit(iterations: int) -> int:
    if iterations > MOST_ITERATIONS:
        raise UnsupportedModel(f"loops are unrolled, and this one has over {MOST_ITERATIONS} iterations")
    return iterations


def _stacked(
    node: Node, rounds: list[list[Tensor]], count: int, axes: Sequence[int] = (), directions: Sequence[int] = ()
) -> list[Tensor]:
    """Each of the `count` results of the rounds, joined along a new axis."""
    if count > 0 and not rounds:
        raise UnsupportedModel("the loop never runs, so its results have no shape")
    results = []
    for number, parts in enumerate(zip(*rounds, strict=True)):
        axis = node.axis(axes[number] if axes else 0, parts[0].rank + 1)
        slabs = [reshape(part, (*part.shape[:axis], ONE, *part.shape[axis:])) for part in parts]
        results.append(concat(node, *(slabs[::-1] if directions and directions[number] else slabs), axis=axis))
    return results
