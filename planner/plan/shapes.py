"""How a request's shapes become values of the symbols, and what it is told when they do not fit."""

from collections.abc import Iterable, Mapping, Sequence

from planner.errors import InvalidInput
from planner.options import written
from planner.plan.formula import Apply, describe, evaluate, symbols_in
from planner.plan.records import Port, Symbol
from planner.plan.steps import Requirement

Dims = Mapping[str, int]


def bind_ports(ports: Sequence[Port], shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """The values of the symbols that the ports name. Raises `InvalidInput`."""
    dims: dict[str, int] = {}
    sources: dict[str, str] = {}
    for port in ports:
        shape = shapes[port.name]
        if len(shape) != len(port.shape):
            raise InvalidInput(_mismatch(port, shape))
        for axis, (size, declared) in enumerate(zip(shape, port.shape, strict=True)):
            if isinstance(declared, int) and size != declared:
                raise InvalidInput(_mismatch(port, shape))
            if isinstance(declared, str):
                source = sources.setdefault(declared, f"axis {axis} of input {port.name!r}")
                if dims.setdefault(declared, size) != size:
                    raise InvalidInput(
                        f"{_mismatch(port, shape)}: its axis {axis} must equal {source}, which is {dims[declared]}"
                    )
    for port in ports:
        for size, declared in zip(shapes[port.name], port.shape, strict=True):
            if isinstance(declared, Apply) and size != (needed := evaluate(declared, dims)):
                raise InvalidInput(f"{_mismatch(port, shapes[port.name])}, and {describe(declared)} is {needed}")
    return dims


def places_of(ports: Iterable[Port]) -> dict[str, str]:
    """The symbol at each `INPUT.AXIS` that has one."""
    return {f"{p.name}.{axis}": size for p in ports for axis, size in enumerate(p.shape) if isinstance(size, str)}


def _mismatch(port: Port, shape: Sequence[int]) -> str:
    return f"input {port.name!r} has shape {list(shape)}, but the model takes [{', '.join(map(describe, port.shape))}]"


def within(symbols: Sequence[Symbol], dims: Dims, ignored: str | None = None) -> bool:
    """Whether the shape has just these symbols, each in its range. That of `ignored` is not checked."""
    return len(symbols) == len(dims) and all(
        symbol.name in dims and (symbol.low <= dims[symbol.name] <= symbol.high or symbol.name == ignored)
        for symbol in symbols
    )


def out_of_bounds(
    dims: Dims,
    choices: Sequence[Sequence[Symbol]],
    batch: str | None,
    conditions: Sequence[Requirement],
    places: Mapping[str, str],
) -> InvalidInput:
    """The refusal of a shape that is within none of the `choices`, the first of which is the usual one.

    `batch` is the symbol along which a request is split. `conditions` are those that hold whatever the bounds.
    """
    usual = sorted(choices[0], key=lambda symbol: symbol.name == batch)
    for symbol in usual:
        if dims[symbol.name] < symbol.low:
            return InvalidInput(f"{symbol.name} is {dims[symbol.name]}, but the model needs at least {symbol.low}")
    most = {symbol.name: max(s.high for own in choices for s in own if s.name == symbol.name) for symbol in usual}
    over = [symbol for symbol in usual if dims[symbol.name] > symbol.high]
    worst = next((s for s in over if dims[s.name] > most[s.name] and s.name != batch), over[0])
    name, size = worst.name, dims[worst.name]
    bound = most[name] if size > most[name] else f"{worst.high} in a request of the shape {dict(dims)}"
    problem = f"{name} is {size}, over its bound of {bound}"
    for condition in conditions:
        if symbols_in(condition.holds) <= dims.keys() and not evaluate(condition.holds, dims):
            return InvalidInput(f"{problem}, and no option would let the model take this shape: {condition.message}")
    # A default bound can shrink to make room for the one that is raised, so the advice names those that matter too.
    kept = [symbol for symbol in usual if symbol is not worst and symbol.name != batch and dims[symbol.name] > 1]
    bounds = {symbol.name: max(dims[symbol.name], symbol.high) for symbol in (worst, *kept)}
    return InvalidInput(f"{problem}; send less, or upload the model with {written('max', bounds, places)}", bounds)
