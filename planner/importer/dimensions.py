"""The model's dimension symbols: their names, their bounds, and what the graph reveals about them."""

from dataclasses import dataclass, field, replace

import numpy as np
import onnx

from planner.errors import InvalidModel, InvalidOptions
from planner.importer.model_file import text
from planner.ir.expr import Expr, const, symbol, variable
from planner.ir.interpreter import Space
from planner.ir.rewrite import substitute
from planner.options import Options

DEFAULT_BATCH = 32
DEFAULT_TOKENS = 512
DEFAULT_SIDE = 1024
DEFAULT_SAMPLES = 1 << 19
"""For the last axis of a float vector or matrix, such as raw audio."""

_MOST_VALUES_TRIED = 1 << 22
_ROOMY = 1 << 20
_DEFAULT = "a default"


class Revised(Exception):
    """Two symbols have turned out to be one, so the import starts over."""


@dataclass(frozen=True)
class Bounds:
    low: int
    high: int
    given: bool = False
    """Whether an option asked for `high`, which then must not shrink."""
    reason: str = _DEFAULT


@dataclass
class Dimensions:
    bounds: dict[str, Bounds] = field(default_factory=dict)
    synonyms: dict[str, str] = field(default_factory=dict)
    """Every name by which a dimension goes, with its symbol's."""
    fixed: dict[str, int] = field(default_factory=dict)
    """`INPUT.AXIS` names of axes whose size the file states."""

    @classmethod
    def declared(cls, inputs: list[onnx.ValueInfoProto], options: Options) -> "Dimensions":
        dimensions = cls()
        for value in inputs:
            dimensions._declare(value)
        lengthy = [name for name, bounds in dimensions.bounds.items() if bounds.high == DEFAULT_SAMPLES]
        if len(lengthy) > 1:  # These are the sides of matrices, not one long signal.
            dimensions.bounds |= dict.fromkeys(lengthy, Bounds(0, DEFAULT_SIDE))
        for name, size in dimensions.resolve("max", options.max).items():
            dimensions.bounds[name] = Bounds(0, size, True, "set by max")
        for hot in options.hot:
            for name, size in dimensions.resolve("hot", hot).items():
                bounds = dimensions.bounds[name]
                if size > bounds.high and bounds.reason == "set by max":
                    raise InvalidOptions(f"hot gives {name} the size {size}, over its max of {bounds.high}")
                if size > bounds.high:
                    dimensions.bounds[name] = Bounds(0, size, True, "set by hot")
        return dimensions

    def _declare(self, value: onnx.ValueInfoProto) -> None:
        kind = value.type.tensor_type
        for axis, dim in enumerate(kind.shape.dim):
            place = f"{text(value.name)}.{axis}"
            if dim.HasField("dim_value") and dim.dim_value >= 0:
                self.fixed[place] = dim.dim_value
                continue
            # Names such as "?" are placeholders, which say nothing about which sizes are equal.
            name = text(dim.dim_param) if any(c.isalpha() for c in text(dim.dim_param)) else place
            name = place if name.lower() in ("none", "unknown", "unk") else name
            self.synonyms[place] = self.synonyms[name] = name
            self.bounds.setdefault(name, Bounds(0, _default_bound(name, axis, kind)))

    def resolve(self, option: str, sizes: dict[str, int]) -> dict[str, int]:
        """An option's sizes under their symbols' own names. Axes that the file fixes are checked and left out."""
        resolved: dict[str, int] = {}
        for name, size in sizes.items():
            if name in self.fixed:
                if size < self.fixed[name] or (option == "hot" and size != self.fixed[name]):
                    raise InvalidOptions(f"{option} gives {name} the size {size}, but it is always {self.fixed[name]}")
            elif resolved.setdefault(self.name_of(option, name), size) != size:
                raise InvalidOptions(f"{option} gives two sizes to {self.synonyms[name]}, which is also called {name}")
        return resolved

    def name_of(self, option: str, name: str) -> str:
        if name not in self.synonyms:
            known = f"the model's dimensions are {list(self.bounds)}" if self.bounds else "the model's shapes are fixed"
            raise InvalidOptions(f"{option} names the dimension {name!r}, but {known}")
        return self.synonyms[name]

    def size(self, input_name: str, axis: int) -> Expr:
        place = f"{input_name}.{axis}"
        if place in self.fixed:
            return const(self.fixed[place])
        name = self.synonyms[place]
        return symbol(name, self.bounds[name].low, self.bounds[name].high)

    def bound_to(self, sizes: dict[str, int]) -> "Dimensions":
        """The dimensions of a hot plan."""
        for name, size in sizes.items():
            limits = self.bounds[name]
            if not limits.low <= size <= limits.high:
                raise InvalidOptions(f"hot gives {name} the size {size}; the model takes {limits.low} to {limits.high}")
        bounds = self.bounds | {name: Bounds(size, size, True) for name, size in sizes.items()}
        return Dimensions(bounds, dict(self.synonyms), self.fixed)

    def without_defaults(self) -> "Dimensions":
        """A copy in which the bounds that are only defaults are far higher."""
        roomy = {name: replace(b, high=max(b.high, _ROOMY)) for name, b in self.bounds.items() if b.reason == _DEFAULT}
        return Dimensions(self.bounds | roomy, dict(self.synonyms), self.fixed)

    def make_room_for(self, found: "Dimensions") -> None:
        """Raise the bounds that lie below the least size that the graph was found to need."""
        for name, own in self.bounds.items():
            needed = found.bounds[found.synonyms[name]]
            if needed.low > own.high:
                self.bounds[name] = replace(needed, high=min(needed.high, 2 * needed.low))

    def unify(self, a: str, b: str) -> None:
        """Record that two symbols are one. The name that was declared first stays."""
        kept, dropped = sorted((a, b), key=list(self.bounds).index)
        both = (self.bounds[kept], self.bounds.pop(dropped))
        tightest = min(both, key=lambda bounds: (not bounds.given, bounds.high))
        self.bounds[kept] = replace(tightest, low=max(bounds.low for bounds in both))
        self.synonyms = {name: kept if own == dropped else own for name, own in self.synonyms.items()}
        raise Revised

    def narrow(self, condition: Expr, reason: str) -> None:
        """Shrink the bounds of a condition's one symbol to the sizes that meet it.

        Expressions built so far keep the wider bounds, so an import that has narrowed any must be done again.
        """
        (subject,) = condition.symbols
        bounds = self.bounds[subject.value]
        if bounds.high > _MOST_VALUES_TRIED:
            return
        size = variable("size", bounds.high + 1)
        with np.errstate(all="ignore"):
            holds = Space([size], {}, {}).evaluate(substitute(condition, {subject: size}))
        allowed = np.flatnonzero(np.broadcast_to(holds, bounds.high + 1)[bounds.low :]) + bounds.low
        if not allowed.size:
            raise InvalidModel(f"no size of {subject.value} up to {bounds.high} works: {reason}")
        low, high = int(allowed[0]), int(allowed[-1])
        if high < bounds.high and high - low + 1 == allowed.size:
            if bounds.given and low < high:
                raise InvalidOptions(f"{subject.value} can be at most {high}, not {bounds.high}: {reason}")
            self.bounds[subject.value] = Bounds(low, high, False, f"limited by the graph: {reason}")
        else:
            self.bounds[subject.value] = replace(bounds, low=low)


def _default_bound(name: str, axis: int, kind: onnx.TypeProto.Tensor) -> int:
    rank = len(kind.shape.dim)
    lengthy = any(word in name.lower() for word in ("seq", "len", "time", "sample", "frame", "token"))
    if "batch" in name.lower() or (axis == 0 and rank > 1 and not lengthy):
        return DEFAULT_BATCH
    if "total" in name.lower() and lengthy:
        return 2 * DEFAULT_TOKENS
    if "FLOAT" not in onnx.TensorProto.DataType.Name(kind.elem_type if 0 <= kind.elem_type <= 16 else 0):
        return DEFAULT_TOKENS
    return DEFAULT_SAMPLES if rank <= 2 and axis == rank - 1 else DEFAULT_SIDE
