"""Everything in a model that cannot be planned, gathered into one message with the options that would lift it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import onnx

from planner.errors import InvalidModel, UnreadableFile, UnsupportedModel
from planner.importer.dimensions import Dimensions
from planner.importer.model_file import text
from planner.ir.expr import NotConstant
from planner.options import Options, written

_MOST_NAMES = 50
"""For one reason. A model with more has the same problem in every layer."""
_MOST_FIXED_VALUES = 64


class DependsOnInputs(UnsupportedModel):
    """Something that must be known at planning time comes from the values of inputs."""

    def __init__(self, subject: str, inputs: Sequence[str]) -> None:
        super().__init__(
            f"{subject} must be known at planning time, but it depends on the values of {_listed('input', inputs)}"
        )
        self.inputs = tuple(inputs)


class AlreadyRefused(Exception):
    """A node depends on one that is refused, so little more can be said about it."""


@dataclass(frozen=True)
class Blocker:
    kind: str
    """What `name` names: a node, an input or a weight."""
    name: str
    op: str
    reason: str
    inputs: tuple[str, ...] = ()
    """It goes away if `fix` gives all these."""
    symbols: tuple[str, ...] = ()
    """It goes away if `hot` gives all these."""


class Refused(UnsupportedModel):
    """`inputs` are those that requests supply."""

    def __init__(self, blockers: Iterable[Blocker], inputs: Sequence[onnx.ValueInfoProto]) -> None:
        self.blockers = tuple(dict.fromkeys(blockers))
        settings = {text(value.name) for value in inputs if _is_setting(value)}
        fixable = [blocker for blocker in self.blockers if blocker.inputs and settings.issuperset(blocker.inputs)]
        self.fix = list(dict.fromkeys(name for blocker in fixable for name in blocker.inputs))
        if len(self.fix) == len(inputs):  # A model with nothing left to send is of no use.
            fixable, self.fix = [], []
        self.hot = list(dict.fromkeys(name for blocker in self.blockers for name in blocker.symbols))
        self.final = {blocker for blocker in self.blockers if not blocker.symbols}.difference(fixable)
        """The blockers that no option lifts."""
        super().__init__(f"the model cannot be planned: {'; '.join([self.reasons, *self._advice(inputs)])}")

    @property
    def reasons(self) -> str:
        groups: dict[tuple[str, str, str], list[str]] = {}
        for blocker in self.blockers:
            groups.setdefault((blocker.kind, blocker.op, blocker.reason), []).append(blocker.name)
        return "; ".join(
            f"{op} ({_listed(kind, names)}): {reason}" if op else f"{_listed(kind, names)}: {reason}"
            for (kind, op, reason), names in groups.items()
        )

    def _advice(self, inputs: Sequence[onnx.ValueInfoProto]) -> Iterable[str]:
        if any(";" not in blocker.reason for blocker in self.final):  # A reason's own advice follows a semicolon.
            yield "export the model without what is named here, and do that part in the client (see docs/operators.md)"
        if self.fix:
            values = written("fix", dict.fromkeys(self.fix, "VALUE"), {})
            that = "that input never changes" if len(self.fix) == 1 else "those inputs never change"
            yield f"if {that}, use the option {values}{' once the rest is mended' if self.final else ''}"
        if self.hot and not self.final:
            sizes = written("hot", dict.fromkeys(self.hot, "SIZE"), Dimensions.declared(list(inputs), Options()).places)
            yield f"name each shape to serve with the option {sizes}{' as well' if self.fix else ''}"


class NeedsFixedShapes(Refused):
    """The graph cannot be solved symbolically, but may be at given shapes."""


def refusal(blockers: Sequence[Blocker], inputs: Sequence[onnx.ValueInfoProto]) -> Refused:
    return (NeedsFixedShapes if all(blocker.symbols for blocker in blockers) else Refused)(blockers, inputs)


class Refusals:
    def __init__(self, dimensions: Dimensions) -> None:
        self._dimensions = dimensions
        self.blockers: list[Blocker] = []

    def add(self, kind: str, name: str, error: UnsupportedModel | NotConstant, op: str = "") -> None:
        if isinstance(error, NotConstant):
            varying = tuple(filter(self._dimensions.varies, self._dimensions.bounds))
            named = {symbol.value for symbol in error.expr.symbols}
            symbols = tuple(symbol for symbol in varying if symbol in named) or varying
            reason = f"it needs a number at planning time that depends on {_listed('the variable size', symbols)}"
            self.blockers.append(Blocker(kind, name, op, reason if symbols else str(error), symbols=symbols))
        else:
            inputs = error.inputs if isinstance(error, DependsOnInputs) else ()
            self.blockers.append(Blocker(kind, name, op, str(error), inputs))

    @contextmanager
    def reported(self, inputs: Sequence[onnx.ValueInfoProto]) -> Iterator[None]:
        """Raise them all when the block ends, or add them to the message of a fault that ends it early."""
        try:
            yield
        except InvalidModel as error:
            if not self.blockers:
                raise
            raise InvalidModel(f"{error}; besides, {Refused(self.blockers, inputs).reasons}") from error.__cause__
        if self.blockers:
            raise refusal(self.blockers, inputs)


@contextmanager
def advice_on_faults() -> Iterator[None]:
    """Say what to do about a graph that is wrong. An unreadable file's message says that already."""
    try:
        yield
    except UnreadableFile:
        raise
    except InvalidModel as error:
        advice = "mend the graph or export the model again (onnx.checker finds most such faults)"
        raise InvalidModel(f"{error}; {advice}") from error.__cause__


def _listed(kind: str, names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return f"{kind}{'s' * (len(names) > 1)} {', '.join(map(repr, names[:_MOST_NAMES]))}{more}"


def _is_setting(value: onnx.ValueInfoProto) -> bool:
    """Whether an input could be a rate, a switch or a list of axes, rather than the model's data."""
    kind = value.type.tensor_type
    if all(dim.dim_value > 0 for dim in kind.shape.dim):
        return math.prod(dim.dim_value for dim in kind.shape.dim) <= _MOST_FIXED_VALUES
    return len(kind.shape.dim) == 1 and kind.elem_type in (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
