"""RNN, GRU and LSTM: one matrix product for the inputs of all steps, then one kernel that walks through time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from planner.errors import InvalidModel, UnsupportedModel
from planner.importer.node import Node, operator
from planner.ir.expr import TRUE, Expr, const, variable
from planner.ir.primitives import Recurrence, carried
from planner.ir.rewrite import branch
from planner.ir.scalar import apply, equal, less, maximum, minimum, select
from planner.ir.shaping import stored_copy, transpose
from planner.ir.tensor import Indices, Tensor, axes_for, compute, contract, extents
from planner.operators.activation import ACTIVATIONS
from planner.operators.elementwise import pick
from planner.operators.indexing import checked_count

_FUNCTIONS: dict[str, tuple[Callable[..., Expr], int]] = {
    "tanh": (lambda a: apply("tanh", a), 0),
    "affine": (lambda a, alpha, beta: a * alpha + beta, 2),
    "scaledtanh": (lambda a, alpha, beta: alpha * apply("tanh", a * beta), 2),
    "hardsigmoid": (ACTIVATIONS["HardSigmoid"], 2),
    **{name.lower(): (ACTIVATIONS[name], 1) for name in ("LeakyRelu", "ThresholdedRelu", "Elu")},
    **{name.lower(): (ACTIVATIONS[name], 0) for name in ("Relu", "Sigmoid", "Softsign", "Softplus")},
}
"""Each with the number of parameters that it takes."""


@dataclass
class _Step:
    """What a cell sees while it computes one unit."""

    direction: Expr
    unit: Expr
    phase: Expr
    given: list[Expr]
    """For each gate: the input's share, with its bias."""
    gates: list[Expr]
    """The state's share."""
    biases: list[Expr]
    """The bias of the state's share."""
    states: list[Expr]
    functions: list[Callable[[Expr], Expr]]

    def total(self, gate: int) -> Expr:
        return self.given[gate] + self.gates[gate] + self.biases[gate]


@dataclass
class _Layer:
    """The inputs and attributes that the three operators share."""

    node: Node
    x: Tensor
    w: Tensor
    r: Tensor
    bias: Tensor | None = None
    lengths: Tensor | None = None
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    activations: Sequence[str] = ()
    clip: float | None = None
    direction: str = "forward"
    hidden_size: int | None = None
    layout: int = 0

    def __post_init__(self) -> None:
        self.node.only("direction", self.direction, "forward", "reverse", "bidirectional")
        self.x = self.time_first(self.x)
        self.time, self.batch, self.features = self.x.shape
        self.ways, self.units = 1 + (self.direction == "bidirectional"), int(self.r.shape[-1])
        self.node.same(self.hidden_size or self.units, self.units)
        self.node.positive("hidden_size", self.units)
        if self.lengths is not None:
            self.node.same_shape(self.lengths, self.batch)

    def time_first(self, x: Tensor) -> Tensor:
        return transpose(x, (1, 0, 2)) if self.layout else x

    def length(self, row: Expr) -> Expr:
        return self.time if self.lengths is None else checked_count(self.node, self.lengths, row, self.time)

    def position(self, step: Expr, way: Expr, row: Expr) -> Expr:
        """The position in the sequence that a step reads. It is its own inverse, and past the end it is still valid."""
        backwards = TRUE if self.direction == "reverse" else equal(way, 1)
        from_end = self.length(row) - 1 - step
        return select(backwards, from_end if self.lengths is None else maximum(from_end, 0), step)

    def functions(self, defaults: Sequence[str], way: Expr) -> list[Callable[[Expr], Expr]]:
        names = self.activations or list(defaults) * self.ways
        parameters = [list(self.activation_alpha), list(self.activation_beta)]
        chosen = []
        for name in names[: len(defaults) * self.ways]:
            if name.lower() not in _FUNCTIONS:
                raise UnsupportedModel(f"the activation {name!r} is not supported")
            function, count = _FUNCTIONS[name.lower()]
            chosen.append((function, [values.pop(0) for values in parameters[:count] if values]))
        if len(chosen) < len(defaults) * self.ways:
            raise InvalidModel(f"it names {len(chosen)} activations, but needs {len(defaults) * self.ways}")

        def nth(number: int) -> Callable[[Expr], Expr]:
            return lambda a: pick(way, [function(a, *values) for function, values in chosen[number :: len(defaults)]])

        return [nth(number) for number in range(len(defaults))]

    def clipped(self, value: Expr) -> Expr:
        return value if self.clip is None else minimum(maximum(value, -self.clip), self.clip)

    def run(
        self,
        gates: int,
        defaults: Sequence[str],
        initial: Sequence[Tensor | None],
        cell: Callable[[_Step], list[Expr]],
        phases: Sequence[Sequence[int]] = (),
    ) -> list[Tensor]:
        """The hidden states of all steps, then each slot's last state. Slot 0 is the hidden state.

        A step can take several `phases`, each of which multiplies slot 0 by the weights of the gates that it lists.
        """
        node, units, ways, dtype, wide = self.node, self.units, self.ways, self.x.dtype, self.x.dtype.computed
        phases = phases or [range(gates)]
        node.same_shape(self.w, ways, gates * units, self.features)
        node.same_shape(self.r, ways, gates * units, units)
        starts = [state and self.time_first(state) for state in initial]
        for state in filter(None, starts):
            node.same_shape(state, ways, self.batch, units)
        if self.bias is not None:
            node.same_shape(self.bias, ways, 2 * gates * units)

        def bias(way: Expr, position: Expr) -> Expr:
            return const(0, wide) if self.bias is None else self.bias[way, position]

        shape = (self.time, self.batch, ways, gates * units)
        given = contract(
            shape, [self.features], lambda i, k: (self.x[i[0], i[1], k[0]], self.w[i[2], i[3], k[0]]), wide
        )
        weights = stored_copy(self.r, (0, 2, 1))
        axes = time, way, row, slot, unit = axes_for(
            (self.time * len(phases) + 1, ways, self.batch, len(starts), units)
        )
        over = gate, other = variable("r0", len(phases[0])), variable("r1", units)
        number, phase = (time - 1) // len(phases), (time - 1) % len(phases)
        live, places = less(number, self.length(row)), [unit + g * units for g in range(gates)]
        step = _Step(
            way,
            unit,
            phase,
            [given[self.position(number, way, row), row, way, at] + bias(way, at) for at in places],
            [carried("gate", g, wide) for g in range(len(phases[0]))],
            [bias(way, at + gates * units) for at in places],
            [carried("state", s, wide) for s in range(len(starts))],
            self.functions(defaults, way),
        )
        used = pick(phase, [pick(gate, [const(g) for g in listed]) for listed in phases]) if phases[1:] else gate
        op = Recurrence(
            axes,
            0,
            over,
            initial=pick(slot, [state[way, row, unit] if state else const(0, wide) for state in starts]),
            weight=weights[way, used * units + unit, other],
            step=select(live, pick(slot, cell(step)), pick(slot, step.states)),
            phases=len(phases),
        )
        states = Tensor(extents(axes), wide, op)

        def hidden(i: Indices) -> Expr:
            after = (self.position(i[0], i[1], i[2]) + 1) * len(phases)
            return branch(less(i[0], self.length(i[2])), states[after, i[1], i[2], 0, i[3]], 0)

        def last(s: int) -> Tensor:
            # As in onnxruntime, a sequence of length 0 ends with zeros, not with its initial state.
            def element(i: Indices) -> Expr:
                ran = TRUE if self.lengths is None else less(0, self.length(i[1]))
                return select(ran, states[time.extent - 1, i[0], i[1], s, i[2]], 0)

            return self.time_first(compute((ways, self.batch, units), element, dtype))

        y = compute((self.time, ways, self.batch, units), hidden, dtype)
        return [transpose(y, (2, 0, 1, 3)) if self.layout else y, *map(last, range(len(starts)))]


def _layer(
    node: Node, inputs: Sequence[Tensor | None], attributes: dict[str, Any]
) -> tuple[_Layer, list[Tensor | None]]:
    """The layer, and its inputs from the initial hidden state on."""
    padded = [*inputs, *[None] * (8 - len(inputs))]
    x, w, r, bias, lengths, *rest = padded
    assert x and w and r
    return _Layer(node, x, w, r, bias, lengths, **attributes), rest


@operator("RNN")
def rnn(node: Node, *inputs: Tensor | None, **attributes: Any) -> list[Tensor]:
    layer, (hidden, *_) = _layer(node, inputs, attributes)
    return layer.run(1, ["tanh"], [hidden], lambda s: [s.functions[0](layer.clipped(s.total(0)))])


@operator("GRU")
def gru(node: Node, *inputs: Tensor | None, linear_before_reset: int = 0, **attributes: Any) -> list[Tensor]:
    layer, (hidden, *_) = _layer(node, inputs, attributes)

    def gate(s: _Step, number: int) -> Expr:
        return s.functions[0](layer.clipped(s.total(number)))

    def mixed(s: _Step, update: Expr, old: Expr, recurrent: Expr) -> Expr:
        return (1 - update) * s.functions[1](layer.clipped(s.given[2] + recurrent)) + update * old

    def in_one_phase(s: _Step) -> list[Expr]:
        return [mixed(s, gate(s, 0), s.states[0], gate(s, 1) * (s.gates[2] + s.biases[2]))]

    def in_two_phases(s: _Step) -> list[Expr]:
        """The first leaves the reset state for the second to multiply, and keeps the state and the update gate."""
        first = [gate(s, 1) * s.states[0], s.states[0], gate(s, 0)]
        new = mixed(s, s.states[2], s.states[1], s.gates[0] + s.biases[2])
        return [select(equal(s.phase, 0), value, new) for value in first]

    if linear_before_reset:
        return layer.run(3, ["sigmoid", "tanh"], [hidden], in_one_phase)
    return layer.run(3, ["sigmoid", "tanh"], [hidden, None, None], in_two_phases, [(0, 1), (2, 2)])[:2]


@operator("LSTM")
def lstm(node: Node, *inputs: Tensor | None, input_forget: int = 0, **attributes: Any) -> list[Tensor]:
    layer, (hidden, memory, peepholes) = _layer(node, inputs, attributes)
    if peepholes is not None:
        node.same_shape(peepholes, layer.ways, 3 * layer.units)

    def cell(s: _Step) -> list[Expr]:
        def gate(number: int, seen: Expr) -> Expr:
            peek = seen * peepholes[s.direction, number * layer.units + s.unit] if peepholes else 0
            return s.functions[0](layer.clipped(s.total(number) + peek))

        admit = gate(0, s.states[1])
        keep = 1 - admit if input_forget else gate(2, s.states[1])
        new = keep * s.states[1] + admit * s.functions[1](layer.clipped(s.total(3)))
        return [gate(1, new) * s.functions[2](new), new]

    return layer.run(4, ["sigmoid", "tanh", "tanh"], [hidden, memory], cell)
