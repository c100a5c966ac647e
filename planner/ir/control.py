"""What a graph does beside computing tensors: it measures sizes, takes branches and repeats loops.

The import writes these steps down in blocks. `planner.compiler.segments` then cuts the graph at them, so that no other
pass meets one.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from planner.ir.expr import ZERO, Expr
from planner.ir.primitives import Copy, Input
from planner.ir.tensor import Tensor

Given = Tensor | Expr
"""What a step gives a value to: a variable or a symbol."""


@dataclass(frozen=True, eq=False)
class Variable(Input):
    """A tensor that steps assign: the result of a branch, or what a loop carries or collects."""

    inputs: tuple[str, ...] = ()
    """Some of the model's inputs on whose values it depends."""


@dataclass(frozen=True, eq=False)
class Assignment(Copy):
    """A Copy that is stored in a variable's memory, after `row` others of its size."""

    variable: Tensor
    row: Expr


@dataclass(frozen=True, eq=False)
class Measure:
    """The symbols take the values of integer scalars."""

    sizes: dict[Expr, Tensor]


@dataclass(frozen=True, eq=False)
class Let:
    """The symbol takes the value of a dimension."""

    symbol: Expr
    size: Expr


@dataclass(frozen=True, eq=False)
class Assign:
    """The value becomes all of the variable, or one `row` of a variable that has one more axis."""

    variable: Tensor
    value: Tensor
    row: Expr = ZERO


@dataclass(eq=False)
class Block:
    """Steps in order. A tensor that was made in a block is computed there, and so only if the block runs."""

    steps: list["Step"] = field(default_factory=list)
    requirements: dict[Expr, str] = field(default_factory=dict)
    """Checked during a run, as soon as their symbols have values."""


@dataclass(frozen=True, eq=False)
class Branch:
    condition: Expr
    then: Block
    otherwise: Block


@dataclass(frozen=True, eq=False)
class Loop:
    """While the condition holds: run `body`, and then `advance`, which alone changes what the body has read."""

    condition: Expr
    body: Block
    advance: Block
    count: Expr
    """The symbol for how many trips have begun."""
    trip: Expr
    """The symbol for the current trip's number, from 0."""


Step = Measure | Let | Assign | Branch | Loop


@dataclass
class MeasuredSymbol:
    """See `planner.plan.steps.Measured`."""

    most: Expr
    meaning: str
    bound: str = ""
    lenient: bool = False
    rounded: bool = False
    """Whether floats are rounded to give it, so that an error in their last bits can change it."""
    inputs: tuple[str, ...] = ()
    """Some of the model's inputs on whose values it depends."""


@dataclass
class Flow:
    main: Block = field(default_factory=Block)
    symbols: dict[Expr, MeasuredSymbol] = field(default_factory=dict)
    """The symbols that steps give values to, in the order of their making."""
    homes: dict[Tensor, Block] = field(default_factory=dict)
    """The block of each tensor that was not made in the main one."""

    @property
    def is_straight(self) -> bool:
        return not self.main.steps

    def prune(self, outputs: Iterable[Tensor]) -> None:
        """Drop the steps that neither an output nor a requirement needs, with their symbols."""
        live = _live_steps(self.main, outputs)
        given = {one for step in live for one in given_by(step)}
        self.symbols = {symbol: facts for symbol, facts in self.symbols.items() if symbol in given}
        for block in [self.main, *(block for step in live for block in blocks_of(step))]:
            block.steps = [step for step in block.steps if step in live]


def blocks_of(step: Step) -> tuple[Block, ...]:
    if isinstance(step, Branch):
        return step.then, step.otherwise
    return (step.body, step.advance) if isinstance(step, Loop) else ()


def all_steps(steps: Iterable[Step]) -> Iterator[Step]:
    """Each step, with those of a branch or a loop after it."""
    for step in steps:
        yield step
        for block in blocks_of(step):
            yield from all_steps(block.steps)


def given_by(step: Step) -> list[Given]:
    match step:
        case Measure():
            return list(step.sizes)
        case Let():
            return [step.symbol]
        case Assign():
            return [step.variable]
        case Loop():
            return [step.count, step.trip]
    return []


def tensors_read_by(step: Step) -> list[Tensor]:
    if isinstance(step, Assign):
        return [step.value]
    return list(step.sizes.values()) if isinstance(step, Measure) else []


def _symbols_read_by(step: Step) -> frozenset[Expr]:
    if isinstance(step, Branch | Loop):
        return step.condition.symbols
    return frozenset() if isinstance(step, Measure) else (step.size if isinstance(step, Let) else step.row).symbols


def _symbols_required(block: Block) -> list[Expr]:
    return [symbol for holds in block.requirements for symbol in holds.symbols]


def _live_steps(main: Block, outputs: Iterable[Tensor]) -> set[Step]:
    """The steps on which the outputs and the requirements depend, and the branches and loops around them.

    Requirements count, since an operator may have put a known size in the place of one that it required to be equal.
    """
    givers: dict[Given, list[Step]] = {}
    around: dict[Step, list[Step]] = {}
    pending: list[Given | Step] = [*outputs, *_symbols_required(main)]
    for step in all_steps(main.steps):
        around |= {inner: [step] for block in blocks_of(step) for inner in block.steps}
        for given in given_by(step):
            givers.setdefault(given, []).append(step)
        for block in blocks_of(step):
            pending += [step, *_symbols_required(block)] if block.requirements else []
    seen: set[Given | Step] = set()
    while pending and main.steps:
        if (item := pending.pop()) in seen:
            continue
        seen.add(item)
        if isinstance(item, Tensor):
            pending += [*item.sources, *item.symbols, *givers.get(item, ())]
        elif isinstance(item, Expr):
            pending += givers.get(item, ())
        else:
            pending += [*tensors_read_by(item), *_symbols_read_by(item), *around.get(item, ())]
    return {item for item in seen if not isinstance(item, Tensor | Expr)}
