"""One kernel's source while it is being written: its parameters, the helpers that it needs, and its template."""

import hashlib
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from planner.ir.expr import Expr, as_expr, const
from planner.kernels.spec import Spec
from planner.kernels.writer.dialect import STORED_TYPES
from planner.plan import Program
from planner.target import Target

# Jinja's usual braces collide with C and PTX. A line that starts with % is a statement, and ${...} is a value.
_TEMPLATES = Environment(
    loader=PackageLoader("planner.kernels"),
    undefined=StrictUndefined,
    line_statement_prefix="%",
    block_start_string="<%",
    block_end_string="%>",
    variable_start_string="${",
    variable_end_string="}",
    comment_start_string="<#",
    comment_end_string="#>",
    auto_reload=False,
)
MOST_SCALARS = 48
_LAUNCH: dict[str, Any] = {"threads": 1, "shared_bytes": 0, "cluster": 1, "resident": 1, "hopper": False}
"""`resident` is the number of work-groups that should fit on one multiprocessor."""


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
        return hashlib.sha256(f"{program.group} {program.shared_bytes} {program.source}".encode()).hexdigest()[:24]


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
            modules = (_TEMPLATES.get_template(file).module for file in ("helpers.jinja", "tensor_helpers.jinja"))
            write = next(getattr(module, macro) for module in modules if hasattr(module, macro))
            self._helpers[name] = str(write(self, name, *args)).strip()
        return name

    def finish(self, template: str, label: str, groups: Expr | int, **values: Any) -> Candidate:
        """Render a skeleton. Its values may also set the launch, by the names in `_LAUNCH`."""
        context: dict[str, Any] = {**_LAUNCH, **values, "source": self, "target": self.target}
        threads, shared_bytes = context["threads"], context["shared_bytes"]
        body = _TEMPLATES.get_template(f"{template}.jinja").render(context)
        entry = f"fuseline_{template}"
        slots = [(self.pointer(i), STORED_TYPES[slot.dtype], slot) for i, slot in enumerate(self.spec.slots)]
        kinds = [slot.constant for slot in self.spec.slots]
        context["buffers"] = buffers = tuple(map(kinds.index, kinds)) if self.spec.whole_regions else ()
        text = _TEMPLATES.get_template("prelude.jinja").render(
            context, entry=entry, slots=slots, scalars=self._scalars, helpers=self._helpers.values(), body=body
        )
        dynamic = shared_bytes if self.target.dialect == "cuda" else 0
        program = Program(entry, _indented(text), (threads, 1, 1), dynamic, bool(context["hopper"]), buffers)
        return Candidate(label, program, as_expr(groups), tuple(self._scalars.values()))


_STRING = re.compile(r'"[^"]*"|//.*')


def _indented(text: str) -> str:
    """Indent by braces, so that templates and generated blocks need not agree on depth."""
    lines: list[str] = []
    depth, continued = 0, False
    for line in map(str.strip, text.splitlines()):
        code = _STRING.sub("", line) if '"' in line or "//" in line else line
        if line or (lines and lines[-1]):
            level = 0 if line.startswith("#") and "unroll" not in line else depth - line.startswith("}") + continued
            lines.append("    " * level + line if line else "")
        depth += code.count("{") - code.count("}")
        continued = bool(line) and not line.startswith(("#", "//")) and not code.rstrip().endswith((";", "{", "}"))
    return "\n".join(lines) + "\n"
