"""Cuts a graph at its steps, into pieces that are each a plain graph of tensors.

A tensor is computed as late as its block allows. One that a later piece needs is an output of its own piece and an
input of the later one. Views, formulas and constants cost nothing, so each piece has its own copies of those.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from planner.ir import control, shaping
from planner.ir.control import Assign, Assignment, Block, Given, Measure, Variable, all_steps, given_by, tensors_read_by
from planner.ir.dtypes import DType
from planner.ir.expr import ONE, Expr, const
from planner.ir.graph import Graph, in_order, is_view, redirected, static_tensors
from planner.ir.inlining import is_formula
from planner.ir.primitives import Input
from planner.ir.tensor import Tensor, axes_for
from planner.kernels.formulas import formula
from planner.options import LARGEST_DIMENSION
from planner.plan.steps import Branch, Let, Measured, Repeat, Requirement, Segment, Step

_MOST_JOINED = 16


@dataclass(eq=False)
class Piece:
    """The work between two steps."""

    computes: set[Tensor] = field(default_factory=set)
    exports: dict[Tensor, None] = field(default_factory=dict)
    """Those that later pieces read."""
    assignments: dict[Tensor, Assignment] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)
    exact: bool = False
    """Whether floats that it computes are rounded to give a size."""


@dataclass(frozen=True)
class Extract:
    """A piece as a graph of its own. Its outputs are the model's, by name, and then all else that it stores."""

    graph: Graph
    homes: dict[Tensor, Tensor]
    """For each of the graph's inputs and assignments, the tensor whose memory it is."""
    exports: dict[str, Tensor]
    """By their keys in `graph.outputs`."""


class Segments:
    """Until the kernels are known, a `Segment` in `steps` counts in pieces, and has one."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._flow = graph, graph.flow
        read = (tensor for step in all_steps(self._flow.main.steps) for tensor in tensors_read_by(step))
        self.tensors = in_order([*graph.outputs.values(), *read])
        self._free = static_tensors(self.tensors) | {t for t in self.tensors if is_view(t) or is_formula(t)}
        self._needs: dict[Tensor, frozenset[Given]] = {}
        for tensor in self.tensors:
            own: set[Given] = {tensor} if isinstance(tensor.op, Variable) else set()
            own.update(symbol for symbol in tensor.symbols if symbol in self._flow.symbols)
            self._needs[tensor] = frozenset(own).union(*(self._needs[source] for source in tensor.sources))
        self._computed_in: dict[Tensor, Piece] = {}
        self.pieces: list[Piece] = []
        self.readings = Tensor((const(max(len(self._flow.symbols), 1)),), DType.I64, Variable(), "#readings")
        """Where a piece leaves the sizes that it measures."""
        self.steps = self._block(self._flow.main, graph.outputs)
        self._mark_exact()

    @property
    def measured(self) -> tuple[Measured, ...]:
        records, known = [], {symbol for tensor in self._graph.inputs for symbol in tensor.symbols}
        for symbol, facts in self._flow.symbols.items():
            most = formula(facts.most) if facts.most.symbols <= known else facts.most.high
            derived = most != LARGEST_DIMENSION and symbol.high >= facts.most.high
            name = str(symbol.value)
            records.append(Measured(name, symbol.high, most, facts.meaning, facts.bound, facts.lenient, derived))
            known.add(symbol)
        return tuple(records)

    def extract(self, piece: Piece, owners: Mapping[Tensor, Tensor]) -> Extract:
        """`owners` has, for each export of an earlier piece, the tensor that holds its elements in row-major order."""
        exports = {f"\0{number}": tensor for number, tensor in enumerate(piece.exports)}
        outputs = piece.outputs | exports | {f"\0={number}": t for number, t in enumerate(piece.assignments)}
        copies: dict[Tensor, Tensor] = {}
        inputs: dict[Tensor, Tensor] = {}

        def is_own(tensor: Tensor) -> bool:
            return tensor in piece.computes or tensor in self._free or tensor in piece.assignments

        for tensor in in_order(outputs.values(), is_own):
            if is_own(tensor):
                copies[tensor] = replace(tensor, op=redirected(tensor.op, copies))
                continue
            owner = owners.get(tensor, tensor)
            op = owner.op if isinstance(owner.op, Input) else Input()
            given = inputs.setdefault(owner, replace(owner, op=op, order=None))
            copies[tensor] = given if given.shape == tensor.shape else shaping.reshape(given, tensor.shape)
            copies[tensor].name = copies[tensor].name or tensor.name
        named = [copies[t] for t in self._graph.named if t in copies and is_own(t)]
        graph = Graph(list(inputs.values()), {key: copies[tensor] for key, tensor in outputs.items()}, named=named)
        homes = {copy: owner for owner, copy in inputs.items()}
        return Extract(graph, homes | {copies[t]: op.variable for t, op in piece.assignments.items()}, exports)

    def _block(self, block: Block, outputs: Mapping[str, Tensor] | None = None) -> tuple[Step, ...]:
        """Keeps the block's order, except that all sizes which can be measured are measured at one wait."""
        waiting, requirements = list(block.steps), dict(block.requirements)
        gives = {step: {given for inner in all_steps([step]) for given in given_by(inner)} for step in waiting}
        steps: list[Step] = []
        while True:
            unknown = {given for step in waiting for given in gives[step]}
            for holds in [holds for holds in requirements if unknown.isdisjoint(holds.symbols)]:
                steps.append(Requirement(formula(holds), requirements.pop(holds)))
            if not waiting:
                break
            first, piece = waiting[0], Piece()
            taken: Sequence[control.Step] = [first]
            if isinstance(first, control.Let):
                steps.append(Let(first.symbol.value, formula(first.size)))
            elif isinstance(first, Assign):
                taken = self._assign_all(piece, waiting)
                steps += self._closed(piece)
            elif ready := [step for step in waiting if isinstance(step, Measure) and self._is_ready(step, unknown)]:
                sizes = {symbol: value for step in ready for symbol, value in step.sizes.items()}
                self._assign(piece, Assign(self.readings, _joined(list(sizes.values()))))
                steps += self._closed(piece, sizes)
                taken = ready
            else:
                self._compute(piece, self._captured(first))
                steps += [*self._closed(piece), self._nested(first)]
            waiting = [step for step in waiting if step not in taken]
        if outputs is not None:
            piece = Piece(outputs=dict(outputs))
            self._compute(piece, outputs.values())
            steps += self._closed(piece)
        return tuple(steps)

    def _is_ready(self, step: Measure, unknown: set[Given]) -> bool:
        return all(unknown.isdisjoint(self._needs[tensor]) for tensor in step.sizes.values())

    def _closed(self, piece: Piece, measures: Iterable[Expr] = ()) -> list[Segment]:
        if not (piece.computes or piece.assignments or piece.outputs):
            return []
        self.pieces.append(piece)
        return [Segment(len(self.pieces) - 1, len(self.pieces), tuple(str(symbol.value) for symbol in measures))]

    def _nested(self, step: control.Step) -> Step:
        if isinstance(step, control.Branch):
            return Branch(formula(step.condition), self._block(step.then), self._block(step.otherwise))
        assert isinstance(step, control.Loop)
        body = self._block(step.body) + self._block(step.advance)
        return Repeat(formula(step.condition), body, step.count.value, step.trip.value)

    def _captured(self, step: control.Step) -> list[Tensor]:
        """The tensors from outside a branch or a loop that it reads."""
        steps = list(all_steps([step]))
        inner = {block for one in steps for block in control.blocks_of(one)}

        def is_inside(tensor: Tensor) -> bool:
            return tensor in self._free or self._flow.homes.get(tensor) in inner

        return [t for t in in_order((t for one in steps for t in tensors_read_by(one)), is_inside) if not is_inside(t)]

    def _assign_all(self, piece: Piece, steps: Iterable[control.Step]) -> list[Assign]:
        """Take the leading assignments. A piece never reads a variable that it assigns."""
        taken: list[Assign] = []
        for step in steps:
            if not isinstance(step, Assign) or any(other.variable in self._needs[step.value] for other in taken):
                break
            self._assign(piece, step)
            taken.append(step)
        return taken

    def _assign(self, piece: Piece, step: Assign) -> None:
        value, axes = step.value, axes_for(step.value.shape)
        op = Assignment(axes, value[axes], step.variable, step.row)
        tensor = Tensor(value.shape, value.dtype, op, step.variable.name, step.variable.origins, (*range(value.rank),))
        piece.assignments[tensor] = op
        self._compute(piece, [value])

    def _compute(self, piece: Piece, roots: Iterable[Tensor]) -> None:
        for tensor in in_order(roots, lambda t: t not in self._computed_in):
            if tensor not in self._free and not isinstance(tensor.op, Input):
                home = self._computed_in.setdefault(tensor, piece)
                if home is piece:
                    piece.computes.add(tensor)
                else:
                    home.exports[tensor] = None

    def _mark_exact(self) -> None:
        measures = (step for step in all_steps(self._flow.main.steps) if isinstance(step, Measure))
        sizes = (pair for step in measures for pair in step.sizes.items())
        for tensor in in_order(value for symbol, value in sizes if self._flow.symbols[symbol].rounded):
            if tensor in self._computed_in:
                self._computed_in[tensor].exact = True


def _joined(scalars: Sequence[Tensor]) -> Tensor:
    parts = [shaping.reshape(scalar, [ONE]) for scalar in scalars]
    while len(parts) > 1:
        parts = [shaping.concat(parts[k : k + _MOST_JOINED], 0) for k in range(0, len(parts), _MOST_JOINED)]
    for tensor in in_order(parts, lambda t: not t.name):
        tensor.name = tensor.name or "#readings"
    return parts[0]
