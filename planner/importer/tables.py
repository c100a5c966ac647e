"""What a file's `ai.onnx.ml` nodes say about the model as a whole."""

from contextlib import suppress
from dataclasses import replace

import onnx

from planner.importer.dimensions import Bounds, Dimensions, Revised
from planner.importer.inputs import request_inputs
from planner.importer.model_file import ModelFile, text
from planner.options import Options

DEFAULT_ROWS = 4096
"""The default bound on a table's rows. They are small, and clients send many at once."""
_BULK_ROWS = 1024
_CONVERTERS = ("skl2onnx", "OnnxMLTools")
_DOMAIN = "ai.onnx.ml"
_ONLY_RELABEL = ("ArrayFeatureExtractor", "CategoryMapper", "LabelEncoder", "ZipMap")


def declared_dimensions(file: ModelFile, options: Options) -> Dimensions:
    """`Dimensions.declared`, with room for a table's rows."""
    dimensions = Dimensions.declared(request_inputs(file, options), options)
    if not _takes_table(file, options):
        return dimensions
    chosen = dimensions.resolve("max", options.max)
    for name, bounds in dimensions.bounds.items():
        kept = name in chosen or (bounds.given and bounds.high > DEFAULT_ROWS)
        dimensions.bounds[name] = replace(bounds if kept else Bounds(0, DEFAULT_ROWS), bulk=_BULK_ROWS)
    if file.proto.producer_name in _CONVERTERS:
        # Each column of a data frame is an input with unnamed rows. No node ties those of a dropped column to the rest.
        for name in list(dimensions.bounds)[1:]:
            with suppress(Revised):
                dimensions.unify(next(iter(dimensions.bounds)), name)
    return dimensions


def _takes_table(file: ModelFile, options: Options) -> bool:
    """Whether the model has such nodes or comes from their converters, and its inputs are rows of a fixed width."""
    shapes = [value.type.tensor_type.shape.dim for value in request_inputs(file, options)]
    flat = all(len(shape) < 2 or (len(shape) == 2 and shape[1].dim_value > 0) for shape in shapes)
    return flat and (file.proto.producer_name in _CONVERTERS or bool(_nodes(file)))


def needs_fp32(file: ModelFile, options: Options) -> bool:
    """Whether its answers turn on thresholds, which a rounded value could fall on the wrong side of."""
    return _takes_table(file, options) or any(node.op_type not in _ONLY_RELABEL for node in _nodes(file))


def column_labels(file: ModelFile) -> dict[str, tuple[int | str, ...]]:
    """For each output that a ZipMap gives, the maps' keys."""
    labels: dict[str, tuple[int | str, ...]] = {}
    for node in file.proto.graph.node:
        if node.output and (node.domain, node.op_type) == (_DOMAIN, "ZipMap"):
            strings = tuple(text(label) for attribute in node.attribute for label in attribute.strings)
            labels[text(node.output[0])] = strings or tuple(n for attribute in node.attribute for n in attribute.ints)
        elif node.output and node.op_type == "Identity" and node.input and node.input[0] in labels:
            labels[text(node.output[0])] = labels[node.input[0]]
    return {name: labels[name] for value in file.proto.graph.output if (name := text(value.name)) in labels}


def _nodes(file: ModelFile) -> list[onnx.NodeProto]:
    nodes = (*file.proto.graph.node, *(node for function in file.proto.functions for node in function.node))
    return [node for node in nodes if node.domain == _DOMAIN]
