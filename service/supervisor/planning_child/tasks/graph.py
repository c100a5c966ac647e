"""A model's graph while a task's stages are added to it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from planner import Options
from planner.importer.lowering import ModelFile, request_inputs

_DOMAIN = "fuseline"
_STAGES = [
    function
    for name in ("stages.onnxtxt", "decoding.onnxtxt")
    for function in onnx.parser.parse_model(Path(__file__).with_name(name).read_text()).functions
]


class TaskGraph:
    def __init__(self, path: Path, options: Options) -> None:
        file = ModelFile(path)
        self._model, self._graph = file.proto, file.proto.graph
        self.inputs = {value.name: value for value in request_inputs(file, options)}
        self.outputs = {value.name: value for value in self._graph.output}

    @property
    def nodes(self) -> Sequence[onnx.NodeProto]:
        nodes: Sequence[onnx.NodeProto] = self._graph.node
        return nodes

    def add(self, stage: str, *inputs: str | NDArray[Any], output: str = "", **attributes: Any) -> str:
        """Append a function of the `.onnxtxt` files, or else an operator of that name, and name its result."""
        name = f"task.{stage}.{len(self._graph.node)}"
        names = [given if isinstance(given, str) else f"{name}.{place}" for place, given in enumerate(inputs)]
        for given, weight in zip(inputs, names, strict=True):
            if not isinstance(given, str):
                self._graph.initializer.append(numpy_helper.from_array(given.astype(np.float32), weight))
        domain = _DOMAIN if any(function.name == stage for function in _STAGES) else ""
        self._graph.node.append(helper.make_node(stage, names, [output or name], name, domain=domain, **attributes))
        return output or name

    def add_input(self, name: str, element_type: int, like: str, sizes: list[int] | None = None) -> None:
        """It has the batch axis of the input `like`, and then these sizes, or else the rest of that input's."""
        value = self._graph.input.add()
        value.CopyFrom(self.inputs[like])
        value.name, value.type.tensor_type.elem_type = name, element_type
        if sizes is not None:
            del value.type.tensor_type.shape.dim[1:]
            value.type.tensor_type.shape.dim.extend(onnx.TensorShapeProto.Dimension(dim_value=size) for size in sizes)
        self.inputs[name] = value

    def declare_input(self, name: str, element_type: int, shape: Sequence[int | str]) -> None:
        self.inputs[name] = self._graph.input.add()
        self.inputs[name].CopyFrom(helper.make_tensor_value_info(name, element_type, shape))

    def remove_input(self, name: str) -> None:
        self._graph.input.remove(self.inputs.pop(name))

    def take_branch(self, condition: str) -> None:
        """Put the nodes of its `then` side in place of each If on this input."""
        graph = self._graph
        for node in [node for node in graph.node if node.op_type == "If" and node.input[:1] == [condition]]:
            for side in (attribute.g for attribute in node.attribute if attribute.name == "then_branch"):
                graph.initializer.extend(side.initializer)
                graph.node.extend(side.node)
                for inner, outer in zip(side.output, node.output, strict=False):
                    if inner.name != outer:
                        self.add("Identity", inner.name, output=outer)
            graph.node.remove(node)

    def save(self, path: Path, outputs: Sequence[onnx.ValueInfoProto]) -> None:
        """Write the model with only these outputs, so that the planner leaves out what they do not need."""
        del self._graph.output[:]
        self._graph.output.extend(outputs)
        self._model.functions.extend(_STAGES)
        self._model.opset_import.append(helper.make_opsetid(_DOMAIN, 1))
        path.write_bytes(self._model.SerializeToString())


def sizes_of(value: onnx.ValueInfoProto) -> list[int | None]:
    """The declared shape, with None for a size that is not fixed."""
    return [dim.dim_value if dim.dim_value > 0 else None for dim in value.type.tensor_type.shape.dim]


def names_of(value: onnx.ValueInfoProto, axis: int) -> set[str]:
    """What an option can call an input's axis."""
    return {f"{value.name}.{axis}", value.type.tensor_type.shape.dim[axis].dim_param}
