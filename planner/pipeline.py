"""The planner's entry points."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from planner.assembly import Assembler
from planner.batching import prove_batching
from planner.bounds import shrink_defaults, typical_shapes
from planner.check import check_plan
from planner.errors import InvalidOptions, UnsupportedModel
from planner.formula import Apply
from planner.importer.dimensions import DEFAULT_BATCH, Dimensions
from planner.importer.lowering import NeedsFixedShapes, import_graph, request_inputs
from planner.importer.model_file import ModelFile
from planner.ir import interpreter
from planner.ir.dtypes import DType
from planner.ir.scalar import Array
from planner.kernels.formulas import formula
from planner.kernels.variants import KernelLibrary
from planner.layout.precision import resolve_precision
from planner.model_plan import Batching, Compiled, ModelPlan
from planner.options import Options
from planner.plan import Plan, Port, Requirement, Symbol
from planner.stages import RunStage, Shared, plan_prepare, plan_run
from planner.target import Target


def compile_model(path: Path, options: Options, target: Target, *, fused: bool = True) -> Compiled:
    """Plan a model, whose external data lies beside it. With `fused` off, each component is a kernel of its own."""
    model = _Model(ModelFile(Path(path)), options, target, fused)
    general = model.general_run()
    hot = model.hot_runs()
    runs = [*([general] if general else []), *(run for _, _, run in hot)]
    prepare = plan_prepare(dict.fromkeys(weight for run in runs for weight in run.weights), target)
    assembler = Assembler(prepare, runs, KernelLibrary(target))
    general_plan = general and model.plan(assembler, general, model.dimensions, {})
    hot_plans = tuple(model.plan(assembler, run, dimensions, bound) for bound, dimensions, run in hot)
    return Compiled(model.summary(general_plan, hot_plans, assembler.library), assembler.weights)


def interpret(path: Path, options: Options, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """Run a model in NumPy, as imported: no fusion, no kernels, no reduced precision."""
    file = ModelFile(Path(path))
    dimensions = Dimensions.declared(request_inputs(file, options), options)
    sizes = {f"{name}.{axis}": size for name, array in inputs.items() for axis, size in enumerate(np.shape(array))}
    graph = import_graph(file, options, dimensions.bound_to(dimensions.resolve("hot", sizes)))
    results = interpreter.run(
        list(graph.outputs.values()), {tensor: np.asarray(inputs[tensor.name]) for tensor in graph.inputs}
    )
    return dict(zip(graph.outputs, map(np.array, results), strict=True))


def external_files(path: Path) -> list[str]:
    """The external data locations that a model names."""
    return ModelFile(Path(path)).external_locations()


class _Model:
    """What is decided once for all of a model's plans."""

    def __init__(self, file: ModelFile, options: Options, target: Target, fused: bool) -> None:
        self.file, self.options, self.target, self.fused = file, options, target, fused
        self.precision = resolve_precision(options.precision, target)
        self.dimensions = Dimensions.declared(request_inputs(file, options), options)
        self.shared = Shared()
        self.batching: Batching | None = None
        self.notes: list[str] = []
        if options.precision not in ("auto", self.precision):
            self.notes.append(f"the device has no tensor cores, so {options.precision} runs as {self.precision}")

    @property
    def batch(self) -> str | None:
        """The symbol that requests vary most freely."""
        likely = (name for name, bounds in self.dimensions.bounds.items() if bounds.low < bounds.high <= DEFAULT_BATCH)
        return self.batching.symbol if self.batching else next(likely, None)

    def general_run(self) -> RunStage | None:
        while True:
            try:
                graph = import_graph(self.file, self.options, self.dimensions)
            except NeedsFixedShapes as error:
                if not self.options.hot:
                    raise
                self.notes.append(f"only the hot shapes are served, because at symbolic sizes {error}")
                return None
            self.batching = prove_batching(graph)
            run = self._checked(plan_run(graph, self.target, self.precision, self.shared, self.fused))
            hot = self._hot_sizes()
            least = {name: max(sizes.get(name, 0) for sizes in hot) for sizes in hot for name in sizes}
            if not shrink_defaults(self.dimensions, self.batch, run.workspace, least, self.target):
                return run

    def hot_runs(self) -> list[tuple[dict[str, int], Dimensions, RunStage]]:
        runs = []
        for sizes in self._hot_sizes():
            dimensions = self.dimensions.bound_to(sizes)
            bound = {symbol.name: sizes[symbol.name] for symbol in self._symbols() if symbol.name in sizes}
            if bound and all(bound != other for other, _, _ in runs):
                graph = import_graph(self.file, self.options, dimensions)
                runs.append(
                    (
                        bound,
                        dimensions,
                        self._checked(plan_run(graph, self.target, self.precision, self.shared, self.fused)),
                    )
                )
        return runs

    def plan(self, assembler: Assembler, run: RunStage, dimensions: Dimensions, bound: dict[str, int]) -> Plan:
        requirements = [
            Requirement(formula(condition), message) for condition, message in run.graph.requirements.items()
        ]
        requirements += self._found_when_hot(dimensions, bound)
        samples = typical_shapes(dimensions, self.batch if self.batch in dimensions.bounds else None, requirements)
        if not samples:
            raise UnsupportedModel(
                f"no shape within the bounds was found that meets the model's conditions ({requirements[0].message}); "
                "set the bounds with the option max"
            )
        symbols = [symbol.name for symbol in self._symbols()]
        plan = assembler.plan(
            run, bound, requirements, [{name: dims[dimensions.synonyms[name]] for name in symbols} for dims in samples]
        )
        check_plan(plan, self.target)
        return plan

    def summary(self, general: Plan | None, hot: tuple[Plan, ...], library: KernelLibrary) -> ModelPlan:
        plans = (general,) if general else hot
        if not plans:
            raise InvalidOptions("hot names none of the model's variable dimensions")
        inputs = tuple(
            Port(
                p.name,
                p.dtype,
                tuple(formula(self.dimensions.size(p.name, axis)) for axis in range(len(p.shape))),
                p.tensor,
            )
            for p in plans[0].inputs
        )
        outputs = tuple(
            Port(
                same[0].name,
                same[0].dtype,
                tuple(
                    sizes[0] if len(set(sizes)) == 1 else "?" for sizes in zip(*(p.shape for p in same), strict=False)
                ),
                same[0].tensor,
            )
            for same in zip(*(plan.outputs for plan in plans), strict=True)
        )
        symbols = self._symbols()
        notes = [f"{s.name} can be {s.low} to {s.high} ({self.dimensions.bounds[s.name].reason})" for s in symbols]
        pad = tuple(self.dimensions.name_of("pad", name) for name in self.options.pad)
        return ModelPlan(
            self.target,
            self.precision,
            symbols,
            inputs,
            outputs,
            general,
            hot,
            library.programs,
            self.batching,
            pad,
            (*notes, *self.notes),
        )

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

    def _checked(self, run: RunStage) -> RunStage:
        if not self.target.fp64 and (wide := [t for t in run.graph.tensors() if t.dtype is DType.F64]):
            raise UnsupportedModel(f"tensor {wide[0].name!r} is float64, which this device does not support")
        return run
