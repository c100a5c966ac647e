"""One kernel's source while it is being written: its parameters, the helpers that it needs, and its template."""

import copy
import hashlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from planner.ir.expr import Expr, as_expr, const
from planner.kernels.spec import Spec, Stage
from planner.kernels.writer.block import Block, bare
from planner.kernels.writer.dialect import STORED_TYPES
from planner.kernels.writer.holes import BodyHoles
from planner.kernels.writer.prelude import Prelude
from planner.kernels.writer.rendering import helper_macro, indented
from planner.plan import Parts, Pointer, Program
from planner.target import Target

MOST_SCALARS = 48


@dataclass(frozen=True)
class WrittenVariant:
    """A candidate whose source has been written."""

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
        self._symbols: dict[str, int] = {}
        self._helpers: dict[str, str] = {}
        self._counts: Counter[str] = Counter()
        self._arguments: Sequence[int | None] | None = None

    def fresh(self, prefix: str) -> str:
        self._counts[prefix] += 1
        return f"{prefix}{self._counts[prefix] - 1}"

    def pointer(self, parameter: int) -> str:
        number = parameter if self._arguments is None else self._arguments[parameter]
        assert number is not None, "what passes between stages has no pointer"
        return f"{'out' if self.spec.parameters[parameter].writes else 'in'}{number}"

    def of_stage(self, stage: Stage) -> "Source":
        """For writing a stage's expressions straight into this kernel's body, with this kernel's pointers."""
        own = copy.copy(self)
        own.spec, own._arguments = stage.spec, stage.arguments
        return own

    def symbol(self, symbol: Expr) -> str:
        """Its place among the sizes is an argument, so that kernels which differ only in that share a program."""
        number = self._symbols.setdefault(symbol.value, len(self._symbols))
        if number < MOST_SCALARS:
            self._scalars[f"slot{number}"] = const(self.spec.symbols.index(symbol.value))
        return f"dim{number}"

    def size(self, number: int) -> str | None:
        """A parameter that stands for a number, if this source is generic."""
        if not self.generic or not 1 < abs(number) < 2**31 or len(self._scalars) >= MOST_SCALARS - 8:
            return None
        name = self.fresh("size")
        self._scalars[name] = const(number)
        return name

    def helper(self, macro: str, *args: str | int) -> str:
        """Include a function from `helpers/`, and give its name."""
        name = "_".join(map(str, (macro, *args)))
        if name not in self._helpers:
            self._helpers[name] = str(helper_macro(macro)(self, name, *args)).strip()
        return name

    def call(
        self, spec: Spec, write: Callable[["Source"], str], pointers: Sequence[str], indices: Mapping[str, str]
    ) -> str:
        """Include another spec's body as a function, and give the statement that calls it with these arguments.

        It is never inlined: in one long function, compilers spill a product's sums from their registers.
        """
        own = copy.copy(self)  # It shares the names, the symbols and the helpers.
        own.spec = spec
        body = write(own)
        indices = {**indices, **{f"dim{number}": f"dim{number}" for number in self._symbols.values()}}
        declared = map(own._declared, range(len(spec.parameters)))
        parameters = [f"GLOBAL {p.type} *{'RESTRICT ' * (p.base == 'weights')}{p.name}" for p in declared]
        head = ",\n".join([*parameters, ", ".join(f"int {index}" for index in indices)])
        name = (
            f"stage_{hashlib.sha256((head + body).encode()).hexdigest()[:8]}"  # A chain holds several kernels' stages.
        )
        self._helpers[name] = f"static __attribute__((noinline)) void {name}(\n{head}) {{\n{body.strip()}\n}}"
        return f"{name}({', '.join([*pointers, *indices.values()])});"

    def finish(self, label: str, groups: Expr | int, holes: BodyHoles) -> WrittenVariant:
        """Fill a skeleton's template, and frame it as a kernel of so many work-groups."""
        spec, target = self.spec, self.target
        body, entry = holes.render(source=self, target=target), f"fuseline_{holes.name}"
        if not self.generic:
            body = self._opening(as_expr(groups)) + body
        pointers = tuple(map(self._declared, range(len(spec.parameters))))
        pointers += (Pointer("const uchar", "maps", "maps"),) * bool(holes.maps)
        bases = [pointer.base for pointer in pointers]
        buffers = tuple(map(bases.index, bases)) if spec.whole_regions and target.dialect == "opencl" else ()
        helpers, scalars = tuple(self._helpers.values()), tuple(self._scalars)
        text = Prelude(
            entry=entry, launch=holes, pointers=pointers, buffers=buffers, scalars=scalars, helpers=helpers, body=body
        ).render(target=target)
        parts = None
        if target.chains and spec.whole_regions:
            parts = Parts(helpers, pointers, scalars, body, holes.shared_bytes, holes.registers)
        dynamic = holes.shared_bytes if target.dialect == "cuda" else 0
        group = holes.threads, 1, 1
        program = Program(entry, indented(text), group, dynamic, holes.hopper, buffers, parts, holes.maps)
        return WrittenVariant(label, program, as_expr(groups), tuple(self._scalars.values()))

    def _opening(self, groups: Expr) -> str:
        """Reads the symbols. A launch may be made for a larger shape, so its spare work-groups leave here."""
        block = Block(self)
        block.add(f"const int groups = {bare(block.value(groups))};")
        if groups.symbols:
            block.add("if (IS_SPARE) LEAVE();" if self.target.kind == "cpu" else "if (GROUP >= groups) LEAVE();")
        slots = [f"slot{n}" if n < MOST_SCALARS else self.spec.symbols.index(name) for name, n in self._symbols.items()]
        reads = (f"const int dim{n} = {self.pointer(self.spec.sizes)}[{slot}];" for n, slot in enumerate(slots))
        return "\n".join([*reads, *block.lines, ""])

    def _declared(self, position: int) -> Pointer:
        parameter = self.spec.parameters[position]
        kind = "const " * (not parameter.writes) + STORED_TYPES[parameter.dtype]
        name = self.pointer(position)
        return Pointer(kind, name, "weights" if parameter.constant else "state" if parameter.state else "workspace")
