"""The import's entry point. It walks the file again and again, until nothing new is learnt about the symbols."""

from contextlib import suppress

from planner.errors import InvalidModel, UnsupportedModel
from planner.importer.dimensions import Dimensions, Revised
from planner.importer.inputs import request_inputs
from planner.importer.model_file import ModelFile
from planner.importer.refusals import NeedsFixedShapes
from planner.importer.walk import Walk
from planner.ir.graph import Graph
from planner.options import Options

__all__ = ["Dimensions", "ModelFile", "NeedsFixedShapes", "import_graph", "request_inputs"]

_MOST_ASSUMPTIONS = 4
_MOST_ONES = 2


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
        walk = Walk(file, dimensions, assumed, options.max)
        before = dict(dimensions.bounds)
        dimensions.squeezed = {size: True for size, is_one in dimensions.squeezed.items() if is_one}
        try:
            graph = walk.model(request_inputs(file, options), options.fix)
            if dimensions.bounds == before:
                with suppress(UnsupportedModel):
                    return _only_valid_branch(file, options, dimensions, assumed, walk.flow.doubtful) or graph
                return graph
        except Revised:
            continue
        except InvalidModel:
            if (squeezed := _with_a_size_of_one(file, options, dimensions, assumed)) is None:
                raise
            return squeezed
        except UnsupportedModel as error:
            if dimensions.bounds != before:
                continue
            nodes = walk.undecided + walk.flow.doubtful if isinstance(error, NeedsFixedShapes) else []
            if (settled := _only_valid_branch(file, options, dimensions, assumed, nodes)) is None:
                raise
            return settled


def _with_a_size_of_one(
    file: ModelFile, options: Options, dimensions: Dimensions, assumed: dict[str, bool]
) -> Graph | None:
    """A model that was traced with one row may be well formed only if a Squeeze with no axes drops that axis."""
    for size in [size for size, is_one in dimensions.squeezed.items() if not is_one][:_MOST_ASSUMPTIONS]:
        trial = dimensions.copy()
        trial.squeezed[size] = True
        if sum(trial.squeezed.values()) <= _MOST_ONES:
            with suppress(InvalidModel):
                graph = _import(file, options, trial, assumed)
                dimensions.become(trial)
                return graph
    return None


def _only_valid_branch(
    file: ModelFile, options: Options, dimensions: Dimensions, assumed: dict[str, bool], nodes: list[str]
) -> Graph | None:
    """Settle the first of these Ifs on shapes, if the rest of the graph is well formed after only one of its branches.

    PyTorch writes `squeeze` that way. The If's condition then becomes a requirement on requests.
    """
    if not nodes or len(assumed) >= _MOST_ASSUMPTIONS:
        return None
    valid = []
    for outcome in (True, False):
        trial = dimensions.copy()
        try:
            valid.append((_import(file, options, trial, assumed | {nodes[0]: outcome}), trial))
        except InvalidModel:
            continue
    if len(valid) != 1:
        return None
    graph, trial = valid[0]
    dimensions.become(trial)
    return graph
