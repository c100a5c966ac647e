"""A file's inputs: those that requests supply, those that `fix` makes constant, and weights listed among them."""

import math
from collections.abc import Iterator
from copy import deepcopy

import numpy as np
import onnx

from planner.errors import InvalidOptions
from planner.importer.model_file import ModelFile, element_type, text
from planner.importer.ordering import names_read
from planner.ir.dtypes import DType
from planner.ir.expr import const
from planner.ir.tensor import Tensor, compute, constant
from planner.options import Options
from planner.plan.fixed import FixedInput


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


def fixed_tensor(value: onnx.ValueInfoProto, numbers: tuple[int | float, ...]) -> Tensor:
    """The constant that takes the place of an input for which `fix` gives these numbers."""
    kind = value.type.tensor_type
    if not value.type.HasField("tensor_type"):
        raise InvalidOptions(f"fix names {value.name!r}, which is not a tensor")
    if (dtype := element_type(kind.elem_type)) is DType.STRING:
        raise InvalidOptions(f"fix names {value.name!r}, which holds strings; send it with each request instead")
    shape = [dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else -1 for dim in kind.shape.dim]
    low, high = dtype.limits
    if not dtype.is_float and not all(low <= number <= high and number == int(number) for number in numbers):
        raise InvalidOptions(f"fix gives {value.name} the values {list(numbers)}, but its type is {dtype.value}")
    try:
        with np.errstate(over="ignore"):
            array = np.array(numbers if dtype.is_float else [int(number) for number in numbers], dtype.numpy)
        if len(numbers) == 1 and -1 not in shape:
            return compute(shape, lambda _: const(array[0], dtype), dtype)
        return constant(array.reshape(shape))
    except (ValueError, OverflowError):
        raise InvalidOptions(
            f"fix gives {value.name} {len(numbers)} values, which do not fill its shape {shape}"
        ) from None


def fixed_inputs(file: ModelFile, options: Options) -> Iterator[FixedInput]:
    """What a request must hold if it sends those inputs all the same."""
    for value in file.proto.graph.input:
        if (values := options.fix.get(value.name)) is not None:
            kind = value.type.tensor_type
            size = max(len(values), math.prod(max(dim.dim_value, 1) for dim in kind.shape.dim)) if values else 0
            dtype = element_type(kind.elem_type)
            yield FixedInput(value.name, dtype.value, size, tuple(str(v if dtype.is_float else int(v)) for v in values))
