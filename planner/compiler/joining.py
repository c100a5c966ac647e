"""Plans each piece of a graph that has steps, and joins them into one list of kernels over one arena."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from planner.compiler.segments import Segments
from planner.compiler.stages import RunStage, Shared, plan_run
from planner.ir.graph import Graph
from planner.ir.tensor import Tensor
from planner.kernels.lowering import Faults, Lowered, Sizes
from planner.memory.lifetimes import Lifetimes
from planner.plan.steps import Branch, Repeat, Segment, Step, segments_of
from planner.target import Target


def plan_steps(graph: Graph, target: Target, precision: str, shared: Shared, fused: bool) -> RunStage:
    """As `plan_run`, for a graph that has steps."""
    segments, faults = Segments(graph), Faults()
    sizes = Sizes([*(size for tensor in graph.inputs for size in tensor.shape), *graph.flow.symbols])
    runs: list[RunStage] = []
    kernels: list[Lowered] = []
    starts = [0]
    owners: dict[Tensor, Tensor] = {}
    outputs: dict[str, Tensor] = {}
    for piece in segments.pieces:
        extract = segments.extract(piece, owners)
        run = plan_run(
            extract.graph, target, "fp32" if piece.exact else precision, shared, fused, whole=(faults, sizes)
        )
        homes, stored = extract.homes, run.graph.outputs
        owners |= {tensor: homes.get(stored[key], stored[key]) for key, tensor in extract.exports.items()}
        outputs |= {name: homes.get(stored[name], stored[name]) for name in piece.outputs}
        kernels += [replace(kernel, tensors=[homes.get(t, t) for t in kernel.tensors]) for kernel in run.kernels]
        runs.append(run)
        starts.append(len(kernels))
    steps = with_positions(segments.steps, starts.__getitem__)
    joined = RunStage(
        replace(graph, outputs=outputs),
        {name: runs[-1].results[name] for name in outputs},
        [value for run in runs for value in run.values],
        kernels,
        Lifetimes({}, {}),
        list(dict.fromkeys(weight for run in runs for weight in run.weights)),
        faults,
        sizes,
        None,
        steps,
        segments.measured,
        segments.readings if any(segment.measures for segment in segments_of(steps)) else None,
    )
    elsewhere = {*joined.user, *joined.weights}
    spans = Lifetimes.of(kernels, lambda tensor: tensor not in elsewhere, {}).spans
    for first, last in _loops(steps):
        spans = {tensor: _across(span, first, last) for tensor, span in spans.items()}
    # A piece overwrites only what it has made itself, and so nothing that another trip or another piece needs.
    overwrites = {result: donor for run in runs for result, donor in run.lifetimes.overwrites.items()}
    return replace(joined, lifetimes=Lifetimes(spans, overwrites))


def with_positions(steps: Sequence[Step], position: Callable[[int], int]) -> tuple[Step, ...]:
    """The steps with each segment's ends mapped. Empty segments are dropped, and neighbours become one."""
    moved: list[Step] = []
    for step in steps:
        if isinstance(step, Branch):
            then, otherwise = with_positions(step.then, position), with_positions(step.otherwise, position)
            moved.append(Branch(step.condition, then, otherwise))
        elif isinstance(step, Repeat):
            moved.append(replace(step, body=with_positions(step.body, position)))
        elif not isinstance(step, Segment):
            moved.append(step)
        elif (first := position(step.first)) < (stop := position(step.stop)):
            if moved and isinstance(before := moved[-1], Segment) and not before.measures:
                first = before.first
                del moved[-1]
            moved.append(Segment(first, stop, step.measures))
    return tuple(moved)


def _loops(steps: Sequence[Step]) -> Iterator[tuple[int, int]]:
    """The first and the last kernel of each loop, inner loops first."""
    for step in steps:
        if isinstance(step, Branch):
            yield from _loops(step.then + step.otherwise)
        elif isinstance(step, Repeat) and (segments := list(segments_of(step.body))):
            yield from _loops(step.body)
            yield segments[0].first, segments[-1].stop - 1


def _across(span: tuple[int, int], first: int, last: int) -> tuple[int, int]:
    """A tensor that enters or leaves a loop holds its bytes throughout it, since every trip comes after another."""
    born, dies = span
    if dies < first or last < born or (first <= born and dies <= last):
        return span
    return min(born, first), max(dies, last)
