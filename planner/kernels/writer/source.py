"""One kernel's source while it is being written: its parameters, the helpers that it needs, and its template."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from typing import Any

from planner.ir.expr import Expr, as_expr, const
from planner.kernels.spec import Spec
from planner.kernels.writer.dialect import STORED_TYPES
from planner.kernels.writer.rendering import TEMPLATES, indented
from planner.plan import Parts, Pointer, Program
from planner.target import Target

MOST_SCALARS = 48
_LAUNCH: dict[str, Any] = {
    "threads": 1,
    "shared_bytes": 0,
    "cluster": 1,
    "resident": 1,
    "hopper": False,
    "registers": 96,
    "maps": (),
}
"""`resident` is the number of work-groups that should fit on one multiprocessor. `registers` is an estimate."""


@dataclass(frozen=True)
class Candidate:
    """A written variant of a kernel."""

    label: str
    program: Program
    groups: Expr
    scalars: tuple[Expr, ...]

    @property
    def key(self) -> str:
        program = self.program
        text = f"{program.group} {program.shared_bytes} {bool(program.parts)} {program.maps} {program.source}"
        return hashlib.sha256(text.encode()).hexdigest()[:24]


class Source:
    """With `generic`, sizes are passed as arguments, so that kernels of one form but many shapes share a program."""

    def __init__(self, spec: Spec, target: Target, generic: bool = False) -> None:
        self.spec, self.target, self.generic = spec, target, generic
        self._scalars: dict[str, Expr] = {}
        self._helpers: dict[str, str] = {}
        self._counts: Counter[str] = Counter()

    def fresh(self, prefix: str) -> str:
        self._counts[prefix] += 1
        return f"{prefix}{self._counts[prefix] - 1}"

    def pointer(self, slot: int) -> str:
        return f"{'out' if self.spec.slots[slot].writes else 'in'}{slot}"

    def symbol(self, symbol: Expr) -> str:
        name = next((name for name, value in self._scalars.items() if value is symbol), None) or self.fresh("dim")
        self._scalars[name] = symbol
        return name

    def size(self, number: int) -> str | None:
        """A parameter that stands for a number, if this source is generic."""
        if not self.generic or not 1 < abs(number) < 2**31 or len(self._scalars) >= MOST_SCALARS - 8:
            return None
        name = self.fresh("size")
        self._scalars[name] = const(number)
        return name

    def helper(self, macro: str, *args: str | int) -> str:
        """Include a function from one of the helper templates, and give its name."""
        name = "_".join(map(str, (macro, *args)))
        if name not in self._helpers:
            modules = (TEMPLATES.get_template(file).module for file in ("helpers.jinja", "tensor_helpers.jinja"))
            write = next(getattr(module, macro) for module in modules if hasattr(module, macro))
            self._helpers[name] = str(write(self, name, *args)).strip()
        return name

    def finish(self, template: str, label: str, groups: Expr | int, **values: Any) -> Candidate:
        """Render a skeleton. Its values may also set the launch, by the names in `_LAUNCH`."""
        context: dict[str, Any] = {**_LAUNCH, **values, "source": self, "target": self.target}
        threads, shared_bytes = context["threads"], context["shared_bytes"]
        body = TEMPLATES.get_template(f"{template}.jinja").render(context)
        entry = f"fuseline_{template}"
        pointers = [
            Pointer(
                "const " * (not s.writes) + STORED_TYPES[s.dtype],
                self.pointer(i),
                "weights" if s.constant else "workspace",
            )
            for i, s in enumerate(self.spec.slots)
        ]
        pointers += [Pointer("const uchar", "maps", "maps")] * bool(context["maps"])
        bases = [pointer.base for pointer in pointers]
        shares_buffers = self.spec.whole_regions and self.target.dialect == "opencl"
        context["buffers"] = buffers = tuple(map(bases.index, bases)) if shares_buffers else ()
        helpers, scalars = tuple(self._helpers.values()), tuple(self._scalars)
        text = TEMPLATES.get_template("prelude.jinja").render(
            context, entry=entry, pointers=pointers, scalars=scalars, helpers=helpers, body=body
        )
        parts = None
        if self.target.chains and self.spec.whole_regions:
            parts = Parts(helpers, tuple(pointers), scalars, body, shared_bytes, context["registers"])
        dynamic = shared_bytes if self.target.dialect == "cuda" else 0
        program = Program(
            entry, indented(text), (threads, 1, 1), dynamic, bool(context["hopper"]), buffers, parts, context["maps"]
        )
        return Candidate(label, program, as_expr(groups), tuple(self._scalars.values()))
