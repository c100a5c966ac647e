"""Writes down a graph's steps as the import meets them, and makes the symbols that get their values during a run."""

import re
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from planner.ir.control import Block, Flow, MeasuredSymbol, Step
from planner.ir.expr import Expr, SharingName, const, symbol
from planner.ir.tensor import Tensor
from planner.options import LARGEST_DIMENSION

DEFAULT_MEASURED = 4096
"""The bound on a size, or on a loop's trips, that nothing in the graph limits."""
DEFAULT_ELEMENTS = 1 << 22
"""The same for the product of several sizes of one shape."""
UNLIMITED = const(LARGEST_DIMENSION)

_Made = TypeVar("_Made")


class FlowWriter:
    def __init__(self, taken: Iterable[str], asked: Mapping[str, int]) -> None:
        """`taken` has the names of the inputs' dimensions, and `asked` the option `max`."""
        self.flow, self._asked = Flow(), asked
        self.block = self.flow.main
        self._known: ChainMap[Hashable, Any] = ChainMap()
        self._names = set(taken)
        self.doubtful: list[str] = []
        """The Ifs on shapes whose branches give different fixed sizes. The rest of the graph may suit only one."""

    @property
    def is_nested(self) -> bool:
        return self.block is not self.flow.main

    @property
    def symbols(self) -> dict[Expr, MeasuredSymbol]:
        return self.flow.symbols

    def is_measured(self, size: Expr) -> bool:
        return any(one in self.symbols for one in size.symbols)

    def inputs_behind(self, size: Expr) -> list[str]:
        """Some of the inputs on whose values a size depends."""
        used = (facts for one, facts in self.symbols.items() if one in size.symbols)
        return list(dict.fromkeys(name for facts in used for name in facts.inputs))

    def add(self, step: Step) -> None:
        self.block.steps.append(step)

    def place(self, tensor: Tensor) -> None:
        if self.is_nested:
            self.flow.homes[tensor] = self.block

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        outer = self.block, self._known
        self.block, self._known = block, self._known.new_child()
        try:
            yield block
        finally:
            self.block, self._known = outer

    def checkpoint(self) -> Callable[[], None]:
        """Gives a function that forgets all steps and symbols made since, so that a subgraph can be tried again."""
        block, count, requirements = self.block, len(self.block.steps), dict(self.block.requirements)
        known, names, symbols = dict(self._known.maps[0]), set(self._names), dict(self.symbols)

        def restore() -> None:
            del block.steps[count:]
            block.requirements, self._known.maps[0] = dict(requirements), dict(known)
            self._names, self.flow.symbols = set(names), dict(symbols)

        return restore

    def once(self, key: Hashable, make: Callable[[], _Made]) -> _Made:
        """What was made under this key in this block or one around it, so that equal values give one symbol."""
        if key not in self._known:
            self._known[key] = make()
        made: _Made = self._known[key]
        return made

    def remember(self, key: Hashable, made: object) -> None:
        self._known.setdefault(key, made)

    def knows(self, key: Hashable) -> bool:
        return key in self._known

    def bounded(
        self, label: str, meaning: str, most: Expr | None, count: int = 1, default: int = DEFAULT_MEASURED
    ) -> Sequence[Expr]:
        """New symbols whose product has one bound, which `max` can set. It is `most`, if the graph gives a limit."""
        name = self._unique(label)
        limit = UNLIMITED if most is None else most
        usual = limit.high if most is not None else default if count == 1 else DEFAULT_ELEMENTS
        high = max(min(self._asked.get(name, usual), limit.high, LARGEST_DIMENSION), 1)
        names = [name] if count == 1 else [SharingName(self._unique(f"{name}.{axis}")) for axis in range(count)]
        made = [symbol(own, 0, high) for own in names]
        self.symbols.update({one: self._facts(limit, meaning, name) for one in made})
        return made

    def derived(self, label: str, meaning: str, most: Expr) -> Expr:
        """A new symbol that cannot exceed `most`, and so has no bound to set."""
        made = symbol(self._unique(label), 0, min(max(most.high, 1), LARGEST_DIMENSION))
        self.symbols[made] = self._facts(most, meaning)
        return made

    def _facts(self, most: Expr, meaning: str, bound: str = "") -> MeasuredSymbol:
        return MeasuredSymbol(most, meaning, bound, inputs=tuple(self.inputs_behind(most)))

    def _unique(self, label: str) -> str:
        """A node's name, in the characters that an option and a URL can hold as they are."""
        name = stem = re.sub(r"[^\w./-]+", "_", label, flags=re.ASCII).strip("/_")[-100:] or "size"
        number = 1
        while name in self._names:
            number += 1
            name = f"{stem}_{number}"
        self._names.add(name)
        return name
