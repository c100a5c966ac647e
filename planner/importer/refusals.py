"""Everything in a model that cannot be planned, gathered into one message."""

from planner.errors import UnsupportedModel
from planner.ir.expr import NotConstant

_MOST_NAMES = 50
"""For one reason. A model with more has the same problem in every layer."""


class NeedsFixedShapes(UnsupportedModel):
    """The graph cannot be solved symbolically, but may be at given shapes."""


class AlreadyRefused(Exception):
    """A node depends on one that is refused, so nothing more can be said about it."""


class Refusals:
    def __init__(self) -> None:
        self._names: dict[tuple[str, str, str], dict[str, None]] = {}
        self._symbolic = False
        self._final = False

    def add(self, kind: str, name: str, error: UnsupportedModel | NotConstant, op: str = "") -> None:
        """`kind` is what `name` names: a node, an input or a weight."""
        self._names.setdefault((kind, op, str(error)), {})[name] = None
        self._symbolic |= isinstance(error, NotConstant)
        self._final |= not isinstance(error, NotConstant)

    def raise_any(self) -> None:
        if not self._names:
            return
        lines = []
        for (kind, op, reason), names in self._names.items():
            listed = f"{kind}{'s' * (len(names) > 1)} {', '.join(map(repr, list(names)[:_MOST_NAMES]))}"
            listed += f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
            lines.append(f"{op} ({listed}): {reason}" if op else f"{listed}: {reason}")
        advice = "; name the shapes to serve with the option hot" if self._symbolic else ""
        error = UnsupportedModel if self._final else NeedsFixedShapes
        raise error(f"the model cannot be planned: {'; '.join(lines)}{advice}")
