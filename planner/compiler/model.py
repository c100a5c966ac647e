"""Decides which plans a model gets, and what holds for them all: its precision, bounds, batching and state."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from planner.compiler.assembly import Assembler
from planner.compiler.batching import Proof, find_proof
from planner.compiler.bounds import shrink_defaults, typical_shapes
from planner.compiler.caches import InPlace, plan_in_place
from planner.compiler.extra import Extra, ExtraPlanner
from planner.compiler.joining import plan_steps
from planner.compiler.measured_bounds import check_names, describe_bounds, lowered_defaults
from planner.compiler.packing import check_room, one_row, packing_notes, with_packing
from planner.compiler.request_ranges import add_seeds, give_rows_ranges
from planner.compiler.stages import RunStage, Shared, plan_run
from planner.compiler.state import with_state
from planner.errors import InvalidOptions, PlannerError, UnsupportedModel
from planner.importer import tables
from planner.importer.advice import completed
from planner.importer.dimensions import Dimensions
from planner.importer.inputs import fixed_inputs, listed_weights
from planner.importer.lowering import import_graph
from planner.importer.model_file import ModelFile
from planner.importer.refusals import NeedsFixedShapes, Refused
from planner.ir.dtypes import DType
from planner.ir.graph import Graph
from planner.kernels.formulas import formula
from planner.layout.fp8 import describe_fp8
from planner.layout.precision import resolve_precision
from planner.options import Options
from planner.packed_batch import NotPackable, PackedGraph
from planner.plan import Plan, Port, Program, Requirement, Symbol
from planner.plan.check import check_plan
from planner.plan.formula import Apply
from planner.plan.model_plan import Batching, ModelPlan
from planner.plan.seeds import SEEDS
from planner.plan.steps import with_typical_sizes
from planner.target import Target


class Draft(NamedTuple):
    """A plan whose kernels are ordered, but not yet written."""

    run: RunStage
    dimensions: Dimensions
    bound: dict[str, int]
    imported: Graph
    extra: Extra | None = None


class ModelPlanner:
    """What is decided once for all of a model's plans."""

    def __init__(
        self, file: ModelFile, options: Options, target: Target, fused: bool, shared: Shared, sequences_only: bool
    ) -> None:
        # Only extra plans take weights from requests.
        self.overrides, options = options.override, replace(options, override=())
        self.file, self.options, self.target, self.fused = file, options, target, fused
        exact = options.precision == "auto" and tables.needs_fp32(file, options)
        self.precision = resolve_precision("fp32" if exact else options.precision, target)
        self.dimensions = tables.declared_dimensions(file, options)
        self.shared, self.sequences_only = shared, sequences_only
        self.asked = dict(options.max)
        """`options.max` also gains the default bounds of measured sizes that had to be lowered."""
        self.batching: Batching | None = None
        self.in_place: InPlace | None = None
        self.not_packed = ""
        """What keeps rows of different lengths apart, in a model whose equal rows share batches."""
        self.notes: list[str] = []
        self.conditions: tuple[Requirement, ...] = ()
        if options.precision not in ("auto", self.precision):
            missing = "tensor cores for 8-bit floats" if options.precision == "fp8" else "tensor cores"
            self.notes.append(f"the device has no {missing}, so {options.precision} runs as {self.precision}")
        if limit := target.workspace_limit:
            self.notes.append(
                f"default bounds and further plans keep to the {limit} bytes that the memory budget leaves"
            )

    @property
    def batch(self) -> str | None:
        """The symbol that requests vary most freely."""
        return self.batching.symbol if self.batching else self.dimensions.likely_batch

    def drafts(self) -> list[Draft]:
        if self.sequences_only and self.options.sequences != 0 and (drafts := self.in_place_draft()):
            return drafts
        try:
            drafts = self.usual_drafts()
        except Refused as error:
            raise completed(self.file, self.options, error) from None
        if not drafts:
            raise InvalidOptions("hot names none of the model's variable dimensions")
        check_names(self.asked, self.dimensions, [symbol for draft in drafts for symbol in draft.run.measured])
        if drafts[0].bound and self.overrides:
            raise InvalidOptions("override needs a model that can be planned without hot; leave override out")
        return drafts if drafts[0].bound or self.sequences_only else [*drafts, *self.extra_drafts(drafts[0].run)]

    def in_place_draft(self) -> list[Draft]:
        """Empty unless all that sequences keep is proved to grow in place."""
        how = self.target, self.precision, self._plan_run
        try:
            self.in_place = found = plan_in_place(self.file, self.options, self.dimensions, *how)
        except NotPackable as reason:
            self.notes.append(f"the caches are copied at every step and do not grow in place, because {reason}")
            return []
        self.dimensions, self.batching = found.dimensions, found.batching
        check_names(self.asked, self.dimensions, ())
        if self.options.hot or self.overrides:
            self.notes.append("hot and override do not apply to steps whose caches grow in place")
            self.overrides = ()
        return [Draft(found.run, found.dimensions, {}, found.ports)]

    def usual_drafts(self) -> list[Draft]:
        """The general plan guesses which sizes a Squeeze with no axes drops. Hot shapes say so, and overrule it."""
        try:
            return [*self.general_draft(), *self.hot_drafts()]
        except PlannerError:
            if self.options.hot and self.dimensions.squeezed:
                self.dimensions, self.batching = tables.declared_dimensions(self.file, self.options), None
                self.not_packed = ""
                with suppress(PlannerError):
                    if drafts := self.hot_drafts():
                        self.notes.append("only the hot shapes are served, because a Squeeze has no axes")
                        return drafts
            raise

    def general_draft(self) -> list[Draft]:
        """Empty if the graph cannot be solved symbolically."""
        while True:
            try:
                graph = import_graph(self.file, self.options, self.dimensions)
            except NeedsFixedShapes as error:
                if not self.options.hot:
                    raise
                self.notes.append(f"only the hot shapes are served, because at symbolic sizes {error.reasons}")
                return []
            self.batching = proof.batching if (proof := self._proved(graph)) else None
            run, hot = self._packed_run(graph) or self._plan_run(graph), self._hot_sizes()
            if lowered := lowered_defaults(run, self.dimensions, self.batch, self.asked, self.target):
                self.options = replace(self.options, max=self.options.max | lowered)
                continue
            least = {name: max(sizes.get(name, 0) for sizes in hot) for sizes in hot for name in sizes}
            if not shrink_defaults(self.dimensions, self.batch, run, least, self.target):
                return [Draft(run, self.dimensions, {}, graph)]

    def hot_drafts(self) -> list[Draft]:
        drafts: list[Draft] = []
        for sizes in self._hot_sizes():
            dimensions = self.dimensions.bound_to(sizes)
            bound = {symbol.name: sizes[symbol.name] for symbol in self._symbols() if symbol.name in sizes}
            if bound and all(bound != draft.bound for draft in drafts):
                graph = import_graph(self.file, self.options, dimensions)
                if self.batching and self.batching.whole_requests:
                    add_seeds(graph)  # Its requests can then also join a batch of the general plan.
                drafts.append(Draft(self._plan_run(graph), dimensions, bound, graph))
        return drafts

    def extra_drafts(self, general: RunStage) -> list[Draft]:
        batching = None if self.batching and self.batching.whole_requests else self.batching
        extras = ExtraPlanner(self.file, self.options, self.target, self.dimensions, batching, self._plan_run)
        self.conditions = extras.conditions
        plans = (*extras.plans(general), *extras.overriding(self.overrides))
        return [Draft(extra.run, extra.dimensions, {}, extra.graph, extra) for extra in plans]

    def plans(self, assembler: Assembler, drafts: Sequence[Draft]) -> list[Plan]:
        plans = [self.plan(assembler, draft) for draft in drafts if not draft.extra]
        if self.precision == "fp8":
            self.notes.append(describe_fp8(kernel.group.components[0].tensor for kernel in drafts[0].run.kernels))
        for draft in drafts:
            if extra := draft.extra:
                with suppress(UnsupportedModel):
                    plans.append(replace(self.plan(assembler, draft), limits=extra.limits, batched=extra.batched))
                    bounds = ", ".join(f"{s.name} up to {s.high}" for s in extra.limits if s.low < s.high)
                    self.notes.append(f"a further plan takes {extra.purpose}: {bounds}".removesuffix(": "))
        return plans

    def plan(self, assembler: Assembler, draft: Draft) -> Plan:
        run, dimensions, bound, imported, extra = draft
        requirements = [Requirement(formula(holds), message) for holds, message in run.graph.requirements.items()]
        requirements += [] if extra else self._found_when_hot(dimensions, bound)
        batch = self.batch if self.batch in dimensions.bounds else None
        if self.in_place:
            shapes = self.in_place.typical_shapes
        else:
            shapes = typical_shapes(dimensions, batch, requirements, extra.typical if extra else {})
        if not shapes:
            raise UnsupportedModel(
                f"no shape within the bounds was found that meets the model's conditions ({requirements[0].message}); "
                "set the bounds with the option max"
            )
        symbols = extra.limits if extra else self._symbols()
        samples = [run.with_tokens({s.name: dims[dimensions.synonyms[s.name]] for s in symbols}) for dims in shapes]
        plan = assembler.plan(run, bound, requirements, [with_typical_sizes(run.measured, dims) for dims in samples])
        if run.packed:
            plan = with_packing(plan, run.packed, imported)
        check_plan(plan, self.target)
        return plan

    def summary(self, plans: list[Plan], programs: dict[str, Program]) -> ModelPlan:
        general = None if plans[0].bound else plans[0]
        widest = [general] if general else plans
        symbols = self._symbols()
        notes = [f"{s.name} can be {s.low} to {s.high} ({self.dimensions.bounds[s.name].reason})" for s in symbols]
        outputs = map(_in_common, zip(*(plan.outputs for plan in widest), strict=True))
        labels = tables.column_labels(self.file)
        has_strings = any(port.strings for port in (*plans[0].inputs, *plans[0].outputs))
        pad = tuple(self.dimensions.name_of("pad", name) for name in self.options.pad)
        notes += packing_notes(general.packing if general else None, self.not_packed, pad)
        model = ModelPlan(
            self.target,
            self.precision,
            symbols,
            inputs=tuple(self._as_declared(port) for port in plans[0].inputs if port.name != SEEDS),
            outputs=tuple(replace(port, labels=labels.get(port.name, ())) for port in outputs),
            general=general,
            hot=tuple(plan for plan in plans if plan.bound),
            programs=programs,
            batching=self.batching,
            pad=pad,
            notes=(*notes, *describe_bounds(plans[0].measured, self.asked), *self.notes),
            extra=tuple(plan for plan in plans if plan.limits),
            conditions=self.conditions,
            fixed=tuple(fixed_inputs(self.file, self.options)),
            vocabulary=self.file.vocabulary.strings if has_strings else (),
            listed_weights={name: name in self.overrides for name in listed_weights(self.file)},
            synonyms={name: own for name, own in self.dimensions.synonyms.items() if name != own},
        )
        if self.in_place:
            state = self.in_place.state(plans[0], self.options)
            return replace(model, state=state, notes=(*model.notes, self.in_place.note(state)))
        return with_state(model, self.options, self.batch, self.sequences_only)

    def _as_declared(self, port: Port) -> Port:
        sizes = (self.dimensions.size(port.name, axis) for axis in range(len(port.shape)))
        return replace(port, shape=tuple(map(formula, sizes)))

    def _symbols(self) -> tuple[Symbol, ...]:
        return tuple(Symbol(name, b.low, b.high) for name, b in self.dimensions.bounds.items() if b.low < b.high)

    def _hot_sizes(self) -> list[dict[str, int]]:
        return [self.dimensions.resolve("hot", sizes) for sizes in self.options.hot]

    def _found_when_hot(self, own: Dimensions, bound: dict[str, int]) -> list[Requirement]:
        """Binding some symbols can reveal more about the others than the general plan knows."""
        found = []
        for symbol in self._symbols():
            name, twin = symbol.name, own.synonyms[symbol.name]
            bounds = own.bounds[twin]
            if twin != name:
                found.append(Requirement(Apply("==", (name, twin)), f"{name} must equal {twin}"))
            elif name not in bound and (bounds.low, bounds.high) != (symbol.low, symbol.high):
                within = Apply("and", (Apply("<", (bounds.low - 1, name)), Apply("<", (name, bounds.high + 1))))
                found.append(Requirement(within, f"{name} must be {bounds.low} to {bounds.high}"))
        return found

    def _proved(self, graph: Graph) -> Proof | None:
        """Where requests merge only if each keeps its quantisers' ranges, the graph is rewritten to see to that."""
        proof = find_proof(graph, with_ranges=not self.sequences_only)
        if proof and proof.batching.whole_requests:
            give_rows_ranges(graph, proof)
        return proof

    def _unpacked_run(self) -> RunStage:
        self._proved(graph := import_graph(self.file, self.options, self.dimensions))
        return self._plan_run(graph)

    def _packed_run(self, graph: Graph) -> RunStage | None:
        """The general plan's, if rows of different lengths are proved to share a batch."""
        self.not_packed = ""
        if self.batching is None or len(self._symbols()) < 2 or not self.fused:
            return None
        try:
            run = self._plan_run(*one_row(self.file, self.options, self.dimensions, graph, self.batching))
            # Planning changes a graph, and this one must still give the ports their shapes.
            check_room(run, self._unpacked_run, self.target)
        except NotPackable as reason:
            self.not_packed = str(reason)
            return None
        return run

    def _plan_run(self, graph: Graph, pack: Callable[[Graph], PackedGraph] | None = None) -> RunStage:
        how = self.target, self.precision, self.shared, self.fused
        run = plan_run(graph, *how, pack) if graph.flow.is_straight else plan_steps(graph, *how)
        tensors = (t for kernel in run.kernels for t in (*kernel.tensors, *kernel.group.tensors))
        if not self.target.fp64 and (wide := [t for t in (*graph.tensors(), *tensors) if t.dtype is DType.F64]):
            raise UnsupportedModel(f"tensor {wide[0].name!r} is float64, which this device does not support")
        return run


def _in_common(ports: Sequence[Port]) -> Port:
    """One output as several plans have it, with `?` for the sizes on which they differ."""
    axes = zip(*(port.shape for port in ports), strict=False)
    return replace(ports[0], shape=tuple(sizes[0] if len(set(sizes)) == 1 else "?" for sizes in axes))
