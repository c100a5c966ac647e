"""The import's entry points: which inputs requests supply, and the graph once all is known about its symbols."""

from contextlib import suppress
from copy import deepcopy

import onnx

from planner.errors import InvalidModel, InvalidOptions, UnsupportedModel
from planner.importer.dimensions import Dimensions, Revised
from planner.importer.model_file import ModelFile, text
from planner.importer.ordering import names_read
from planner.importer.refusals import NeedsFixedShapes
from planner.importer.walk import Walk
from planner.ir.graph import Graph
from planner.options import Options

__all__ = ["Dimensions", "ModelFile", "NeedsFixedShapes", "import_graph", "request_inputs"]

_MOST_ASSUMPTIONS = 4
_MOST_ONES = 2


def request_inputs(file: ModelFile, options: Options) -> list[onnx.ValueInfoProto]:
    """The inputs that requests supply, and then the weights that `override` makes inputs."""
    graph = file.proto.graph
    weights = {tensor.name for tensor in graph.initializer}
    names = [value.name for value in graph.input if value.name not in weights]
    if unknown := [name for name in options.fix if name not in names]:
        raise InvalidOptions(f"fix names {unknown[0]!r}, but the model's inputs are {names}")
    listed = listed_weights(file)
    if unknown := [name for name in options.override if name not in listed]:
        known = f"those are {list(listed)[:20]}" if listed else "export it with keep_initializers_as_inputs"
        raise InvalidOptions(
            f"override names {unknown[0]!r}, which is no weight that the file lists as an input; {known}"
        )
    if strings := [name for name in options.override if listed[name].data_type == onnx.TensorProto.STRING]:
        raise InvalidOptions(f"override names {strings[0]!r}, which holds strings; export it as an input with no value")
    sent = [onnx.helper.make_tensor_value_info(n, listed[n].data_type, listed[n].dims) for n in options.override]
    supplied = [value for value in graph.input if value.name not in weights and value.name not in options.fix]
    return _apart_from_branches(graph, supplied) + sent


def _apart_from_branches(graph: onnx.GraphProto, inputs: list[onnx.ValueInfoProto]) -> list[onnx.ValueInfoProto]:
    """Gives sizes of their own to the inputs that only the `then` side reads, in a model that is one If on an input.

    A merged decoder's first step is sent a cache of any length, though the file gives that the encoder's name.
    """
    if [node.op_type for node in graph.node] != ["If"] or not any(v.name in graph.node[0].input for v in inputs):
        return inputs
    sides = (attribute.g for attribute in graph.node[0].attribute if attribute.name == "else_branch")
    read = {name for side in sides for node in side.node for name in names_read(node)}
    shared = {dim.dim_param for value in inputs if value.name in read for dim in value.type.tensor_type.shape.dim}
    inputs = [value if value.name in read else deepcopy(value) for value in inputs]
    for value in (value for value in inputs if value.name not in read):
        for dim in value.type.tensor_type.shape.dim[1:]:
            if dim.dim_param and dim.dim_param in shared:
                dim.dim_param = f"past_{text(dim.dim_param)}"
    return inputs


def listed_weights(file: ModelFile) -> dict[str, onnx.TensorProto]:
    """The weights that the file lists as inputs too, as old files do with all."""
    inputs = {value.name for value in file.proto.graph.input}
    return {text(weight.name): weight for weight in file.proto.graph.initializer if weight.name in inputs}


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
