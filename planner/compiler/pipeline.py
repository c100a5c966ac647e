"""The planner's entry points."""

import uuid
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from planner.compiler.assembly import Assembler, port
from planner.compiler.interpretation import interpret_graph
from planner.compiler.model import ModelPlanner
from planner.compiler.stages import Shared, plan_prepare
from planner.importer.dimensions import Dimensions
from planner.importer.inputs import request_inputs
from planner.importer.lowering import import_graph
from planner.importer.model_file import ModelFile
from planner.importer.refusals import advice_on_faults
from planner.ir.memo import forgetting
from planner.ir.noise import Noise
from planner.ir.scalar import Array
from planner.kernels.variants import KernelLibrary
from planner.options import LARGEST_DIMENSION, Options
from planner.plan.model_plan import Compiled
from planner.plan.seeds import SEEDS, seeds_for
from planner.plan.strings import StringCodes
from planner.target import Target


def compile_model(path: Path, options: Options, target: Target, *, fused: bool = True) -> Compiled:
    """Plan a model, whose external data lies beside it. With `fused` off, each component is a kernel of its own."""
    return compile_together([(path, options)], target, fused=fused)[0]


@forgetting()
def compile_together(
    files: Sequence[tuple[Path, Options]], target: Target, *, fused: bool = True, sequences_only: Collection[Path] = ()
) -> list[Compiled]:
    """Plan models that have weights in common, such as an encoder with and without pooling, over one copy of them.

    The files in `sequences_only` are never run outside a sequence, so their caches can grow in place.
    """
    shared = Shared()
    with advice_on_faults():
        models = [
            ModelPlanner(ModelFile(Path(path)), options, target, fused, shared, path in sequences_only)
            for path, options in files
        ]
        drafts = {model: model.drafts() for model in models}
    runs = [draft.run for own in drafts.values() for draft in own]
    prepare = plan_prepare(dict.fromkeys(weight for run in runs for weight in run.weights), target)
    assembler = Assembler(prepare, runs, KernelLibrary(target))
    plans = {model: model.plans(assembler, drafts[model]) for model in models}
    summaries = [model.summary(plans[model], assembler.library.programs) for model in models]
    weights_id = uuid.uuid4().hex if len(models) > 1 else ""
    return [Compiled(replace(summary, weights_id=weights_id), assembler.weights) for summary in summaries]


@forgetting()
def interpret(
    path: Path, options: Options, inputs: Mapping[str, Array], *, noise: float = 0.0, seed: int | None = None
) -> dict[str, Array]:
    """Run a model in NumPy, as imported: no fusion, no kernels, no reduced precision.

    `noise` is the relative size of simulated rounding errors. `seed` is that of a request.
    """
    file = ModelFile(Path(path))
    options = replace(options, override=tuple(name for name in options.override if name in inputs))
    dimensions = Dimensions.declared(request_inputs(file, options), options)
    dimensions = dimensions.with_places_apart(dimensions.bounds)
    known = {*dimensions.places, *dimensions.sums, *dimensions.fixed}
    shapes = {name: np.shape(array) for name, array in inputs.items() if f"{name}.0" in known}
    axes = {f"{name}.{axis}": size for name, shape in shapes.items() for axis, size in enumerate(shape)}
    sizes = {place: size for place, size in axes.items() if place in known}
    dimensions.bounds = {name: replace(b, high=LARGEST_DIMENSION) for name, b in dimensions.bounds.items()}
    graph = import_graph(file, options, dimensions.bound_to(dimensions.resolve("hot", sizes)))
    rounded = Noise(noise)
    if graph.inputs and graph.inputs[-1].name == SEEDS:
        inputs = {**inputs, SEEDS: seeds_for([int(graph.inputs[-1].shape[0])], seed)}
    codes = StringCodes(file.vocabulary.strings, file.vocabulary.known)
    arrays = codes.encode(inputs, [port(tensor.name, tensor, "") for tensor in graph.inputs])
    given = {tensor: rounded(tensor, np.asarray(arrays[tensor.name])) for tensor in graph.inputs}
    results = interpret_graph(graph, given, {}, rounded)
    outputs = dict(zip(graph.outputs, map(np.array, results), strict=True))
    return codes.decode(outputs, [port(name, tensor, "") for name, tensor in graph.outputs.items()])


def external_files(path: Path) -> list[str]:
    """The external data locations that a model names."""
    return ModelFile(Path(path)).external_locations()
