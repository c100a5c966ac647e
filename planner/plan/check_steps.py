"""The checker's part for a plan with steps: what must hold on every path through its branches and loops.

`check` treats the kernels as one list. Any path through branches is a part of that list, so lifetimes found there hold
for it. What a list cannot show is a value that is missing on some path, or one that a later trip still needs.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from planner.errors import UnsafePlan
from planner.plan.formula import Formula, symbols_in
from planner.plan.records import Kernel, Plan
from planner.plan.steps import Branch, Let, Repeat, Requirement, Segment, Step

_READING_BYTES = 8


@dataclass
class _Known:
    """What has a value at some point of a run, whichever way it came."""

    tensors: set[str] = field(default_factory=set)
    symbols: set[str] = field(default_factory=set)

    def copy(self) -> "_Known":
        return _Known(set(self.tensors), set(self.symbols))


def check_steps(plan: Plan) -> list[tuple[int, int]]:
    """Raise `UnsafePlan` at the first fault. Returns the first and last kernel of each loop."""
    if not plan.steps:
        if plan.measured:
            raise UnsafePlan(f"no step gives {plan.measured[0].name} a value")
        return []
    walk = _Walk(plan)
    given = [plan.status, plan.sizes, *(port.tensor for port in plan.inputs)]
    known = walk.steps(plan.steps, _Known({walk.owner(name) for name in given if name}))
    if walk.position != len(plan.kernels):
        raise UnsafePlan(f"no step runs kernel {plan.kernels[walk.position].name}")
    for port in plan.outputs:
        walk.needs(known, f"output {port.name!r}", port.shape, [port.tensor])
    return walk.loops


class _Walk:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._measured = plan, {symbol.name for symbol in plan.measured}
        self.position = sum(kernel.stage == "prepare" for kernel in plan.kernels)
        self.loops: list[tuple[int, int]] = []
        self._counters: set[str] = set()
        """Of the loops around the current step."""

    def owner(self, name: str) -> str:
        return self._plan.placements[name].alias_of or name

    def needs(self, known: _Known, who: str, sizes: Iterable[Formula], tensors: Iterable[str] = ()) -> None:
        for size in sizes:
            if missing := (symbols_in(size) & self._measured) - known.symbols:
                raise UnsafePlan(f"{who} uses {min(missing)}, which has no value on some path")
        for owner in (self._plan.placements[self.owner(name)] for name in tensors):
            if owner.bytes and owner.memory != "persistent" and owner.name not in known.tensors:
                raise UnsafePlan(f"{who} reads {owner.name!r}, which is not written on some path")

    def steps(self, steps: Sequence[Step], known: _Known) -> _Known:
        known = known.copy()
        for step in steps:
            match step:
                case Segment():
                    self._segment(step, known)
                case Requirement():
                    self.needs(known, "a requirement", [step.holds])
                case Let():
                    self.needs(known, f"the value of {step.symbol}", [step.size])
                    self._give(known, [step.symbol])
                case Branch():
                    self.needs(known, "a branch", [step.condition])
                    then, otherwise = self.steps(step.then, known), self.steps(step.otherwise, known)
                    known = _Known(then.tensors & otherwise.tensors, then.symbols & otherwise.symbols)
                case Repeat():
                    self._repeat(step, known)
        return known

    def _give(self, known: _Known, symbols: Sequence[str]) -> None:
        for name in symbols:
            if name not in self._measured:
                raise UnsafePlan(f"a step gives a value to {name}, which has no bound")
            if name in self._counters:
                raise UnsafePlan(f"a step changes {name}, which counts a loop's trips")
        known.symbols.update(symbols)

    def _segment(self, segment: Segment, known: _Known) -> None:
        plan = self._plan
        if not self.position == segment.first <= segment.stop <= len(plan.kernels):
            raise UnsafePlan(f"a segment runs kernels {segment.first} to {segment.stop}, but {self.position} is next")
        self.position, written = segment.stop, set[str]()
        for kernel in plan.kernels[segment.first : segment.stop]:
            reads = [argument.tensor for argument in kernel.arguments if not argument.writes]
            self.needs(known, f"kernel {kernel.name}", self._sizes_of(kernel), reads)
            written.update(self.owner(argument.tensor) for argument in kernel.arguments if argument.writes)
            known.tensors |= written
        if segment.measures:
            readings = plan.placements[plan.readings] if plan.readings in written else None
            if not readings or readings.memory != "user" or readings.bytes < _READING_BYTES * len(segment.measures):
                raise UnsafePlan(f"the segment that measures {segment.measures[0]} leaves no reading of it")
            self._give(known, segment.measures)

    def _sizes_of(self, kernel: Kernel) -> set[Formula]:
        slots = {slot for variant in kernel.variants for slot in variant.scalars if isinstance(slot, int)}
        read = {self._plan.symbols[slot] for slot in slots} if self._plan.sizes else set()
        return {*read, *(size for variant in kernel.variants for size in variant.grid)}

    def _repeat(self, loop: Repeat, known: _Known) -> None:
        """There may be no trip. Only a tensor with a row for each trip is then complete without having been written."""
        self._give(known, [loop.count])
        self.needs(known, "a loop", [loop.condition])
        first, inside, outer = self.position, known.copy(), self._counters
        self._give(inside, [loop.trip])
        self._counters = outer | {loop.count, loop.trip}
        written = self.steps(loop.body, inside).tensors
        self._counters = outer
        known.tensors.update(name for name in written if self._plan.placements[name].shape[:1] == (loop.count,))
        if first < self.position:
            self.loops.append((first, self.position - 1))
