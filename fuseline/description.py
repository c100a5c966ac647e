"""A model's inputs, outputs and metadata, in onnxruntime's words."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from planner import ModelPlan
from planner.importer.model_file import text


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    """Such as `tensor(float)`."""
    shape: list[int | str | None]
    """For each axis, its size, its name, or None if it has neither."""


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class Description:
    def __init__(self, model: onnx.ModelProto) -> None:
        graph = model.graph
        weights = {weight.name for weight in graph.initializer}
        self.inputs = [_declared(value) for value in graph.input if value.name not in weights]
        # Before IR version 4 a file had to list every weight as an input, so there it means nothing.
        self.listed_weights = [_declared(v) for v in graph.input if v.name in weights and model.ir_version >= 4]
        self.outputs = [_declared(value) for value in graph.output]
        self.dtypes: dict[str, np.dtype[np.generic]] = {
            text(value.name): onnx.helper.tensor_dtype_to_np_dtype(code)
            for value in graph.input
            if (code := value.type.tensor_type.elem_type) in onnx.helper.get_all_tensor_dtypes()
        }
        self.metadata = ModelMetadata(
            producer_name=text(model.producer_name),
            graph_name=text(graph.name),
            domain=text(model.domain),
            description=text(model.doc_string),
            graph_description=text(graph.doc_string),
            version=model.model_version if model.HasField("model_version") else np.iinfo(np.int64).max,
            custom_metadata_map={text(entry.key): text(entry.value) for entry in model.metadata_props},
        )

    def add_inferred_shapes(self, plan: ModelPlan) -> None:
        """Files often leave their outputs' sizes open, and onnxruntime reports those that it can infer."""
        names = {size for value in self.inputs for size in value.shape if isinstance(size, str)}
        shapes = {port.name: port.shape for port in plan.outputs if not port.labels}
        self.outputs = [
            replace(value, shape=_merged(value.shape, shapes[value.name], names)) if value.name in shapes else value
            for value in self.outputs
        ]


def _merged(declared: Sequence[int | str | None], found: Sequence[object], names: set[str]) -> list[int | str | None]:
    declared = declared if len(declared) == len(found) else [None] * len(found)
    return [
        size if isinstance(size, int) or (own is None and isinstance(size, str) and size in names) else own
        for own, size in zip(declared, found, strict=True)
    ]


def _declared(value: onnx.ValueInfoProto) -> NodeArg:
    shape = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else text(dim.dim_param) or None
        for dim in value.type.tensor_type.shape.dim
    ]
    return NodeArg(text(value.name), _type_name(value.type), shape)


def _type_name(kind: onnx.TypeProto) -> str:
    if kind.HasField("sequence_type"):
        return f"seq({_type_name(kind.sequence_type.elem_type)})"
    if kind.HasField("map_type"):
        return f"map({_element_name(kind.map_type.key_type)},{_type_name(kind.map_type.value_type)})"
    return f"tensor({_element_name(kind.tensor_type.elem_type)})"


def _element_name(code: int) -> str:
    types = onnx.TensorProto.DataType
    return str(types.Name(code if code in types.values() else onnx.TensorProto.UNDEFINED)).lower()
