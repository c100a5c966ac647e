"""A fused group: components that run in one kernel, over one space of axes."""

from dataclasses import dataclass, field
from typing import Literal

from planner.ir.expr import TRUE, Expr, node
from planner.ir.primitives import Primitive, Reduction
from planner.ir.tensor import Indices, Tensor

Kind = Literal["loop", "window", "rows", "contraction", "attention", "unfusable", "bands", "patches"]


@dataclass(eq=False)
class Component:
    """A tensor as its group computes it: one element for each point of the group's space."""

    tensor: Tensor
    position: int
    at: Indices
    """The element's indices, as expressions of the group's axes."""
    value: Expr | None
    """The element, or what a reduction combines. None for a complex root, which the skeleton computes."""
    when: Expr = TRUE
    """The part of the space that has an element, if the tensor follows a slice."""
    reduction: Reduction | None = None
    per_row: bool = False
    """In a group that reduces, whether there is one element for each row and not for each point."""
    inlined: list[Tensor] = field(default_factory=list)
    """The Maps that were folded into `value`."""
    partner_distance: int = 0
    """If it also reads the results of another column, how far away that is. See `partners.py`."""

    @property
    def result(self) -> Expr:
        """Stands for the element in later components."""
        return node("result", self.tensor.dtype.computed, (), self.position)


@dataclass(frozen=True)
class Output:
    """An output component. It is the only way for a value to leave its group; all others are `no_alloc`."""

    source: Component
    destination: Tensor
    at: Indices


@dataclass(eq=False)
class Group:
    kind: Kind
    axes: Indices
    """Outermost first."""
    over: Indices = ()
    """The axes that its reductions run along, which are not in `axes`."""
    root: Primitive | None = None
    """A complex first component, with its loads resolved to stored tensors."""
    components: list[Component] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    reads: dict[Tensor, None] = field(default_factory=dict)
    """The tensors that it loads from memory, in order."""
    refusal: str = ""
    """Why the first component that could not join it was refused."""
    apart: str = ""
    """Why it shares no kernel of several products with the group that reads its result, if that was considered."""
    rank: int = 0
    """Its place in an order that respects dependencies."""
    has_dependents: bool = False

    @property
    def ends_because(self) -> str:
        return self.refusal + self.apart

    def stays_apart(self, kind: Kind, reason: str) -> None:
        self.apart = f"; the two do not run in {kind}, because {reason}"

    @property
    def partner_distance(self) -> int:
        return max((component.partner_distance for component in self.components), default=0)

    @property
    def writes(self) -> list[Tensor]:
        return list(dict.fromkeys(output.destination for output in self.outputs))

    @property
    def expressions(self) -> list[Expr]:
        """All that it evaluates."""
        values = (component.value for component in self.components if component.value is not None)
        places = (position for output in self.outputs for position in output.at)
        return [*(self.root.expressions if self.root else ()), *values, *places]

    @property
    def tensors(self) -> list[Tensor]:
        """Everything that it computes."""
        return list(dict.fromkeys(t for component in self.components for t in (*component.inlined, component.tensor)))


class Refused(Exception):
    """A component cannot join a group. The message is the reason that the plan shows."""
