"""The import's entry points: which inputs requests supply, and the graph once all is known about its symbols."""

import onnx

from planner.errors import InvalidModel, InvalidOptions, UnsupportedModel
from planner.importer.dimensions import Dimensions, Revised
from planner.importer.model_file import ModelFile
from planner.importer.refusals import NeedsFixedShapes
from planner.importer.walk import Walk
from planner.ir.graph import Graph
from planner.options import Options

__all__ = ["Dimensions", "ModelFile", "NeedsFixedShapes", "import_graph", "request_inputs"]

_MOST_ASSUMPTIONS = 4


def request_inputs(file: ModelFile, options: Options) -> list[onnx.ValueInfoProto]:
    """The inputs that requests supply. Old files list their weights as inputs too."""
    graph = file.proto.graph
    weights = {tensor.name for tensor in graph.initializer}
    names = [value.name for value in graph.input if value.name not in weights]
    if unknown := [name for name in options.fix if name not in names]:
        raise InvalidOptions(f"fix names {unknown[0]!r}, but the model's inputs are {names}")
    return [value for value in graph.input if value.name not in weights and value.name not in options.fix]


def import_graph(file: ModelFile, options: Options, dimensions: Dimensions) -> Graph:
    """What the graph reveals about the symbols is recorded in `dimensions`."""
    try:
        return _import(file, options, dimensions, {})
    except InvalidModel as error:
        # The graph may only need more than a default bound allows, as a speech model needs its 3,000 frames.
        roomy = dimensions.without_defaults()
        if roomy.bounds == dimensions.bounds:
            raise
        try:
            _import(file, options, roomy, {})
        except InvalidModel:
            raise error from None
        dimensions.make_room_for(roomy)
        return _import(file, options, dimensions, {})


def _import(file: ModelFile, options: Options, dimensions: Dimensions, assumed: dict[str, bool]) -> Graph:
    while True:
        walk = Walk(file, dimensions, assumed)
        before = dict(dimensions.bounds)
        try:
            graph = walk.model(request_inputs(file, options), options.fix)
            if dimensions.bounds == before:
                return graph
        except Revised:
            continue
        except UnsupportedModel as error:
            if dimensions.bounds != before:
                continue
            if isinstance(error, NeedsFixedShapes) and walk.undecided and len(assumed) < _MOST_ASSUMPTIONS:
                return _only_valid_branch(file, options, dimensions, assumed, walk.undecided[0], error)
            raise


def _only_valid_branch(
    file: ModelFile, options: Options, dimensions: Dimensions, assumed: dict[str, bool], node: str, refusal: Exception
) -> Graph:
    """Settle an If on shapes, where the rest of the graph is well formed after only one of its branches.

    PyTorch writes `squeeze` that way. The If's condition then becomes a requirement on requests.
    """
    valid = []
    for outcome in (True, False):
        trial = dimensions.copy()
        try:
            valid.append((_import(file, options, trial, assumed | {node: outcome}), trial))
        except InvalidModel:
            continue
    if len(valid) != 1:
        raise refusal
    graph, trial = valid[0]
    dimensions.bounds, dimensions.synonyms, dimensions.tied = trial.bounds, trial.synonyms, trial.tied
    return graph
