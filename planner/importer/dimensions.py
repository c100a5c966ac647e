"""The model's dimension symbols: their names, their bounds, and what the graph reveals about them."""

from collections.abc import Collection
from copy import deepcopy
from dataclasses import dataclass, field, replace

import numpy as np
import onnx

from planner.errors import InvalidModel, InvalidOptions
from planner.importer.model_file import text
from planner.ir.expr import ZERO, Expr, const, symbol, variable
from planner.ir.interpreter import Space
from planner.ir.rewrite import substitute
from planner.options import Options

DEFAULT_BATCH = 32
DEFAULT_TOKENS = 512
DEFAULT_SIDE = 1024
DEFAULT_SAMPLES = 1 << 19
"""For the last axis of a float vector or matrix, such as raw audio."""

_ORDINARY_SIDE = 1536
"""Detectors take pictures of up to 1,333 pixels."""
_MOST_VALUES_TRIED = 1 << 22
_ROOMY = 1 << 20
_FAR = 1 << 16
"""Up to this size, at the least, the graph's own limits are looked for."""
_DEFAULT = "a default"
_SET_BY_MAX = "set by max"
_LIMITED = "limited by the graph"


class Revised(Exception):
    """Something new is known about the sizes, such as that two symbols are one, so the import starts over."""


class NothingApart(Exception):
    """The graph ties together again all the axes that `with_places_apart` parted, so the import can stop."""


@dataclass(frozen=True)
class Bounds:
    low: int
    high: int
    given: bool = False
    """Whether an option asked for `high`, which then must not shrink."""
    reason: str = _DEFAULT
    ordinary: int = 0
    """The size that one input should be allowed, even where a batch of them would take too much memory."""
    bulk: int = 0
    """For a table's rows, the size of a large request. Kernels are also chosen and tuned for that."""

    @property
    def is_limit(self) -> bool:
        """Whether the graph allows no more than `high`."""
        return self.reason.startswith(_LIMITED)

    @property
    def is_from_max(self) -> bool:
        """Whether the option `max` names this symbol, or a sum that has it as a term."""
        return self.reason.startswith(_SET_BY_MAX)


@dataclass
class Dimensions:
    bounds: dict[str, Bounds] = field(default_factory=dict)
    synonyms: dict[str, str] = field(default_factory=dict)
    """Every name by which a dimension goes, with its symbol's."""
    fixed: dict[str, int] = field(default_factory=dict)
    """`INPUT.AXIS` names of axes whose size the file states."""
    places: dict[str, str] = field(default_factory=dict)
    """The other axes, each with the name that the file gives it."""
    sums: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """Every name of a dimension such as `past + sequence`, with its terms. It is no symbol."""
    tied: set[str] = field(default_factory=set)
    """Symbols that were made one with another by broadcasting, which would also allow them to be 1."""
    apart: dict[str, str] = field(default_factory=dict)
    """Axes that have been given symbols of their own, each with the name that it shares with another."""
    squeezed: dict[str, bool] = field(default_factory=dict)
    """Variable sizes that a Squeeze with no axes meets, each with whether this plan takes it to be 1."""
    declined_masks: set[str] = field(default_factory=set)
    """Values at which the size of a masked read has turned out not to cancel."""

    @classmethod
    def declared(cls, inputs: list[onnx.ValueInfoProto], options: Options) -> "Dimensions":
        dimensions = cls()
        for value in inputs:
            dimensions._declare(value)
        dimensions._find_sums()
        lengthy = [name for name, bounds in dimensions.bounds.items() if bounds.high == DEFAULT_SAMPLES]
        if len(lengthy) > 1:  # These are the sides of matrices, not one long signal.
            dimensions.bounds |= dict.fromkeys(lengthy, Bounds(0, DEFAULT_SIDE, ordinary=_ORDINARY_SIDE))
        for name, size in options.max.items():
            for term in dimensions.sums.get(name, ()):
                dimensions.bounds[term] = Bounds(0, size, reason=f"{_SET_BY_MAX} on {name}", ordinary=size)
        for name, size in dimensions.resolve("max", options.max).items():
            dimensions.bounds[name] = Bounds(0, size, True, _SET_BY_MAX)
        for hot in options.hot:
            for name, size in dimensions.resolve("hot", hot).items():
                bounds = dimensions.bounds[name]
                if size > bounds.high and bounds.reason == _SET_BY_MAX:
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
            self.synonyms[place] = self.synonyms[name] = self.places[place] = name
            default = _default_bound(name, axis, kind)
            self.bounds.setdefault(name, Bounds(0, default, ordinary=_ordinary_size(name, default)))

    def _find_sums(self) -> None:
        """A name such as `past + 1` stays a symbol, because exporters write it whatever the number of new tokens."""
        for name in list(self.bounds):
            terms = tuple(term.strip() for term in name.split("+"))
            if len(terms) > 1 and all(term in self.bounds for term in terms):
                del self.bounds[name]
                for other in [other for other, own in self.synonyms.items() if own == name]:
                    self.sums[other] = terms
                    self.places.pop(other, None)
                    del self.synonyms[other]

    def copy(self) -> "Dimensions":
        return deepcopy(self)

    def become(self, trial: "Dimensions") -> None:
        """Take over what an import has found out in a copy."""
        vars(self).update(vars(trial))

    def varies(self, name: str) -> bool:
        """Whether requests can choose the size that goes by this name."""
        bounds = self.bounds[self.synonyms[name]]
        return bounds.low < bounds.high

    @property
    def likely_batch(self) -> str | None:
        return next((name for name, b in self.bounds.items() if b.low < b.high <= DEFAULT_BATCH), None)

    def resolve(self, option: str, sizes: dict[str, int]) -> dict[str, int]:
        """An option's sizes under their symbols' own names. Axes that the file fixes are checked and left out."""
        resolved: dict[str, int] = {}
        for name, size in sizes.items():
            if name in self.fixed:
                if size < self.fixed[name] or (option == "hot" and size != self.fixed[name]):
                    raise InvalidOptions(f"{option} gives {name} the size {size}, but it is always {self.fixed[name]}")
            elif option == "max" and not self.has(name):
                continue  # It may be a measured size, which only the import finds.
            elif name not in self.sums:
                own = self.name_of(option, name)
                if resolved.setdefault(own, size) != size and option != "max":
                    raise InvalidOptions(f"{option} gives two sizes to {own}, which is also called {name}")
                resolved[own] = max(resolved[own], size)
        for name in [name for name in sizes if name in self.sums and option == "hot"]:
            terms = [self.synonyms[term] for term in self.sums[name]]
            missing = [term for term in terms if term not in resolved]
            rest = sizes[name] - sum(resolved.get(term, 0) for term in terms)
            if rest < 0 or (rest and not missing):
                raise InvalidOptions(f"hot gives {name} the size {sizes[name]}, which is not {' + '.join(terms)}")
            if len(missing) == 1:
                resolved[missing[0]] = rest
        return resolved

    def has(self, name: str) -> bool:
        return name in self.synonyms or name in self.fixed or name in self.sums

    def name_of(self, option: str, name: str) -> str:
        if name not in self.synonyms:
            known = f"the model's dimensions are {list(self.bounds)}" if self.bounds else "the model's shapes are fixed"
            raise InvalidOptions(f"{option} names the dimension {name!r}, but {known}")
        return self.synonyms[name]

    def size(self, input_name: str, axis: int) -> Expr:
        place = f"{input_name}.{axis}"
        if place in self.fixed:
            return const(self.fixed[place])
        names = [self.synonyms[term] for term in self.sums.get(place, (place,))]
        return sum((symbol(name, self.bounds[name].low, self.bounds[name].high) for name in names), ZERO)

    def bound_to(self, sizes: dict[str, int]) -> "Dimensions":
        """The dimensions of a hot plan."""
        for name, size in sizes.items():
            limits = self.bounds[name]
            if not limits.low <= size <= limits.high:
                raise InvalidOptions(f"hot gives {name} the size {size}; the model takes {limits.low} to {limits.high}")
        return self._with({name: Bounds(size, size, True) for name, size in sizes.items()})

    def without_defaults(self) -> "Dimensions":
        """A copy in which the bounds that are only defaults are far higher."""
        roomy = {name: replace(b, high=max(b.high, _ROOMY)) for name, b in self.bounds.items() if b.reason == _DEFAULT}
        return self._with(roomy)

    def beyond_bounds(self, batch: str | None) -> "Dimensions":
        """A copy in which all bounds but the batch's are far higher, so that an import finds the graph's own limits."""
        free = {name: b for name, b in self.bounds.items() if b.low < b.high and not b.is_limit and name != batch}
        far = {name: max(min(4 * b.high, _MOST_VALUES_TRIED - 1), b.high, b.ordinary, _FAR) for name, b in free.items()}
        return self._with({name: Bounds(free[name].low, high, reason="") for name, high in far.items()})

    def with_places_apart(self, names: Collection[str]) -> "Dimensions":
        """A copy in which each axis that repeats one of these names is a symbol of its own."""
        parted, seen = self.copy(), set()
        for place, name in self.places.items():
            if name in names and name in seen:
                parted.bounds[place], parted.synonyms[place], parted.apart[place] = self.bounds[name], place, name
            seen.add(name)
        return parted

    def _with(self, bounds: dict[str, Bounds]) -> "Dimensions":
        changed = self.copy()
        changed.bounds |= bounds
        return changed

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
        self.bounds[kept] = replace(tightest, low=max(b.low for b in both), ordinary=max(b.ordinary for b in both))
        self.synonyms = {name: kept if own == dropped else own for name, own in self.synonyms.items()}
        if self.apart and all(self.synonyms[place] == self.synonyms[name] for place, name in self.apart.items()):
            raise NothingApart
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
            self.bounds[subject.value] = Bounds(low, high, False, f"{_LIMITED}: {reason}")
        else:
            self.bounds[subject.value] = replace(bounds, low=low)


def _is_lengthy(name: str) -> bool:
    return any(word in name.lower() for word in ("seq", "len", "time", "sample", "frame", "token"))


def _ordinary_size(name: str, default: int) -> int:
    if default in (DEFAULT_BATCH, DEFAULT_SAMPLES):
        return default
    if "sample" in name.lower():
        return DEFAULT_SAMPLES
    return 4 * default if default == DEFAULT_TOKENS or _is_lengthy(name) or "past" in name else _ORDINARY_SIDE


def _default_bound(name: str, axis: int, kind: onnx.TypeProto.Tensor) -> int:
    rank = len(kind.shape.dim)
    lengthy = _is_lengthy(name)
    if "batch" in name.lower() or (axis == 0 and rank > 1 and not lengthy):
        return DEFAULT_BATCH
    if "total" in name.lower() and lengthy:
        return 2 * DEFAULT_TOKENS
    if "FLOAT" not in onnx.TensorProto.DataType.Name(kind.elem_type if 0 <= kind.elem_type <= 16 else 0):
        return DEFAULT_TOKENS
    return DEFAULT_SAMPLES if rank <= 2 and axis == rank - 1 else DEFAULT_SIDE
