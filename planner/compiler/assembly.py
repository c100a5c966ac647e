"""Writes the planned stages down as plain data: names, the memory map and the kernel list."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from planner.compiler.joining import with_positions
from planner.compiler.stages import RunStage
from planner.ir import index
from planner.ir.dtypes import DType
from planner.ir.expr import ZERO, Expr
from planner.ir.primitives import Appended, Constant, Input
from planner.ir.scalar import Array, minimum
from planner.ir.shaping import replaced
from planner.ir.tensor import Origin, Tensor, bytes_of, extents
from planner.kernels.formulas import formula
from planner.kernels.lowering import Lowered
from planner.kernels.spec import Dims
from planner.kernels.variants import KernelLibrary
from planner.memory import arena
from planner.memory.aliases import shared_memory
from planner.memory.weights import PrepareStage
from planner.plan import Argument, Kernel, MemoryClass, MemoryUse, Placement, Plan, Port, Requirement, Upload


class _Names:
    """A tensor from the file keeps its name. Where two tensors have one name, the later gets a number."""

    def __init__(self, taken: set[str] | None = None) -> None:
        self.of: dict[Tensor, str] = {}
        self.taken = set(taken or ())
        self._repeats: Counter[str] = Counter()

    def add(self, tensor: Tensor) -> str:
        if tensor not in self.of:
            name = tensor.name
            while name in self.taken:
                self._repeats[tensor.name] += 1
                name = f"{tensor.name}#{self._repeats[tensor.name] + 1}"
            self.of[tensor] = name
            self.taken.add(name)
        return self.of[tensor]


class Assembler:
    """Holds what all plans of a model share: the prepare stage, the weights and the programs."""

    def __init__(self, prepare: PrepareStage, runs: Sequence[RunStage], library: KernelLibrary) -> None:
        self.prepare, self.library = prepare, library
        self.names = _Names(
            {t.name for run in runs for t in (*run.user, *run.values)} | {n for run in runs for n in run.results}
        )
        regions: dict[MemoryClass, arena.Arena] = {"persistent": prepare.persistent, "prepare": prepare.temporary}
        self.placements = [
            _placement(
                self.names.add(tensor), tensor, memory, offset, prepare.spans.get(tensor, (len(prepare.kernels),) * 2)
            )
            for memory, region in regions.items()
            for tensor, offset in region.offsets.items()
        ]
        self.kernels = self._kernels(prepare.kernels, "prepare", self.names, self.placements, [{}])
        self.weights: dict[int, Array] = {}
        self.uploads = []
        position = 0
        for tensor, before in prepare.originals:
            assert isinstance(tensor.op, Constant)
            self.weights[position] = tensor.op.array
            self.uploads.append(Upload(self.names.of[tensor], position, bytes_of(tensor), before))
            position += -(-bytes_of(tensor) // 64) * 64

    def plan(
        self, run: RunStage, bound: dict[str, int], requirements: Sequence[Requirement], samples: Sequence[Dims]
    ) -> Plan:
        target, start = self.library.target, len(self.kernels)
        last = start + max(len(run.kernels) - 1, 0)
        names = _Names(set(self.names.of.values()))
        names.of = dict(self.names.of)
        aux = arena.by_lifetime(run.lifetimes, target)
        user = arena.in_sequence(run.user, target, aux.size)
        placements = [replace(p, last=last) if p.memory == "persistent" else p for p in self.placements]
        placements += [_placement(names.add(t), t, "user", offset, (start, last)) for t, offset in user.offsets.items()]
        state = arena.in_sequence(run.caches, target)
        placements += [_placement(names.add(t), t, "state", at, (start, last)) for t, at in state.offsets.items()]
        for name, owner in run.graph.outputs.items():
            if name not in names.taken:
                names.taken.add(name)
                placements.append(_alias(name, run.results[name], names.of[owner], 0, bytes_of(owner)))
                names.of.setdefault(run.results[name], name)
        for tensor, (first, final) in run.lifetimes.spans.items():
            placement = _placement(
                names.add(tensor), tensor, "aux", aux.offsets[tensor], (start + first, start + final)
            )
            donor = run.lifetimes.overwrites.get(tensor)
            placements.append(replace(placement, overwrites=names.of[donor] if donor else None))
        aliases = shared_memory(run.values, {*user.offsets, *aux.offsets, *run.weights})
        for view in run.values:
            if view.name not in names.taken and (found := aliases.get(view)) is not None:
                owner, width = found[0], found[0].stored_as.size
                length = min(view.size.high * width, bytes_of(owner) - found[1] * width)
                placements.append(_alias(names.add(view), view, names.of[owner], found[1] * width, length))
        unsplit = max(aux.size + user.size, self.prepare.persistent.size, state.size) < target.max_buffer_bytes
        whole_regions = unsplit and (target.kind == "gpu" or target.chains)
        lowered = [replace(kernel, spec=replace(kernel.spec, whole_regions=whole_regions)) for kernel in run.kernels]
        kernels = self._kernels(lowered, "run", names, placements, samples)
        placements += [_placement(names.add(t), t, "no_alloc") for t in run.values if t.name not in names.taken]

        def size(tensor: Tensor) -> int:
            return arena.aligned_bytes(tensor, target)

        return Plan(
            bound,
            tuple(port(tensor.name, tensor, names.of[tensor]) for tensor in run.graph.inputs),
            tuple(port(name, run.results[name], names.of[owner]) for name, owner in run.graph.outputs.items()),
            tuple(requirements),
            (*self.kernels, *kernels),
            tuple(placements),
            tuple(self.uploads),
            MemoryUse(
                aux.size,
                run.lifetimes.peak(size),
                sum(map(size, aux.offsets)),
                user.size,
                self.prepare.persistent.size,
                self.prepare.temporary.size,
                state.size,
            ),
            names.of.get(run.faults.status),
            tuple(run.faults.messages),
            names.of.get(run.sizes.tensor),
            run.sizes.symbols,
            steps=with_positions(run.steps, lambda position: start + position),
            measured=run.measured,
            readings=names.of[run.readings] if run.readings else None,
        )

    def _kernels(
        self,
        kernels: Sequence[Lowered],
        stage: Literal["prepare", "run"],
        names: _Names,
        placements: list[Placement],
        samples: Sequence[Dims],
    ) -> list[Kernel]:
        """Also adds each kernel's `no_alloc` values to `placements`."""
        records = []
        for number, kernel in enumerate(kernels):
            group, spec = kernel.group, kernel.spec
            internal = [t for t in group.tensors if t not in names.of and t.name not in names.taken]
            placements += [_placement(names.add(tensor), tensor, "no_alloc") for tensor in internal]
            origins = _origins(kernel)
            written = self.library.write(spec, samples, once=stage == "prepare")
            flops, traffic = _work(kernel)
            records.append(
                Kernel(
                    f"{'k' if stage == 'run' else 'p'}{number}",
                    stage,
                    spec.kind,
                    tuple(origin.op for origin in origins) or ("Pack" if stage == "prepare" else "Copy",),
                    tuple(origin.name for origin in origins),
                    sum(len({s.tile for s in part.spec.statements}) for part in kernel.stages or [kernel]),
                    group.ends_because
                    or ("run kernels read its result" if stage == "prepare" else "its results are final"),
                    tuple(
                        Argument(names.of[t], parameter.writes, kernel.parts.get(t))
                        for t, parameter in zip(kernel.tensors, spec.parameters, strict=True)
                    ),
                    tuple(names.of[tensor] for tensor in internal),
                    written.variants,
                    formula(written.size),
                    written.choices,
                    formula(flops),
                    formula(traffic),
                    tuple(tuple(origin.op for origin in _origins(part)) for part in kernel.stages),
                )
            )
        return records


def _origins(kernel: Lowered) -> list[Origin]:
    """The nodes that it computes, in the file's order."""
    return sorted({o for tensor in kernel.group.tensors for o in tensor.origins}, key=lambda o: (o.position, o.name))


def port(name: str, tensor: Tensor, owner: str) -> Port:
    shape, strings = tuple(map(formula, tensor.shape)), tensor.dtype is DType.STRING
    examples = tuple(tensor.op.examples.items()) if isinstance(tensor.op, Input) else ()
    return Port(name, tensor.dtype.stored.value, shape, owner, strings, examples=examples)


def _placement(
    name: str, tensor: Tensor, memory: MemoryClass, offset: int = 0, span: tuple[int, int] = (0, 0)
) -> Placement:
    size = 0 if memory == "no_alloc" else bytes_of(tensor)
    return Placement(name, memory, tensor.stored_as.value, tuple(map(formula, tensor.shape)), offset, size, *span)


def _alias(name: str, view: Tensor, owner: str, offset: int, size: int) -> Placement:
    return Placement(
        name, "alias", view.dtype.stored.value, tuple(map(formula, view.shape)), offset, size, alias_of=owner
    )


def _work(kernel: Lowered) -> tuple[Expr, Expr]:
    """Floating-point operations, and the fewest bytes moved."""
    spec = kernel.spec
    if kernel.stages:
        flops = sum((_work(stage)[0] for stage in kernel.stages), ZERO)
        return flops, sum((tensor.size * tensor.stored_as.size for tensor in kernel.tensors), ZERO)
    rows = spec.batch.extent * spec.row_count
    elements = rows * spec.column.extent
    points = elements * spec.on_average(index.product(extents(spec.over)))
    if spec.kind == "attention":
        flops = 2 * rows * spec.on_average(spec.over[0].extent) * (spec.over[1].extent + spec.column.extent)
    else:
        flops = 2 * points if spec.over else elements * len(spec.statements)
    traffic = ZERO
    for tensor in kernel.tensors:
        touched = tensor.size if spec.kind == "unfusable" else minimum(tensor.size, points)
        if isinstance(tensor.op, Appended):
            new = extents(tensor.op.axes)
            if spec.ranges and tensor not in kernel.writes:
                new = replaced(new, tensor.op.axis, spec.ranges.own.rows * spec.on_average(spec.over[0].extent))
            touched = index.product(new)
        if part := kernel.parts.get(tensor):
            touched = minimum(touched, (part[1] - part[0]) // tensor.stored_as.size)
        traffic += touched * tensor.stored_as.size
    return flops, traffic
