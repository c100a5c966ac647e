"""Walks the file's nodes, calls each operator's function, and collects every refusal."""

from collections.abc import Iterable, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np
import onnx

import planner.operators  # noqa: F401  (fills the table of operators)
from planner.errors import InvalidModel, InvalidOptions, UnsupportedModel
from planner.importer.dimensions import Dimensions, Revised
from planner.importer.known_values import absorb_formulas
from planner.importer.model_file import ModelFile, element_type, text
from planner.importer.node import OPERATORS, Node
from planner.ir.expr import Expr, NotConstant
from planner.ir.graph import Graph, in_order
from planner.ir.primitives import Input
from planner.ir.shaping import reshape
from planner.ir.tensor import Origin, Tensor, constant
from planner.options import Options

OLDEST_OPSET = 9


class NeedsFixedShapes(UnsupportedModel):
    """The graph cannot be solved symbolically, but may be at given shapes."""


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
    while True:
        try:
            return _Importer(file, options, dimensions).run()
        except Revised:
            continue


class _Importer:
    def __init__(self, file: ModelFile, options: Options, dimensions: Dimensions) -> None:
        self.file, self.options, self.dimensions = file, options, dimensions
        self.opsets = {_domain(entry.domain): entry.version for entry in file.proto.opset_import}
        self.values: dict[str, Tensor | None] = {}
        """None stands for the result of a refused node."""
        self.requirements: dict[Expr, str] = {}
        self.refusals: dict[tuple[str, str], list[str]] = {}
        self.needs_fixed_shapes = False
        self.named: list[Tensor] = []

    def run(self) -> Graph:
        graph = self.file.proto.graph
        if self.opsets.get("", OLDEST_OPSET) < OLDEST_OPSET:
            raise UnsupportedModel(f"opset {self.opsets['']} is too old; convert the model to {OLDEST_OPSET} or later")
        inputs = [self._input(value) for value in request_inputs(self.file, self.options)]
        for value in graph.input:
            if value.name in self.options.fix:
                self._define(value.name, _fixed(value, self.options.fix[value.name]))
        for weight in graph.initializer:
            self._define(weight.name, constant(self.file.array(weight)))
        for position, proto in _dependency_order(graph.node, self.values):
            self._node(proto, Origin(position, text(proto.op_type), text(proto.name) or f"{proto.op_type}_{position}"))
        if self.refusals:
            raise (NeedsFixedShapes if self.needs_fixed_shapes else UnsupportedModel)(self._refusal())
        outputs = {}
        for value in graph.output:
            if (tensor := self.values.get(value.name)) is None:
                raise InvalidModel(f"no node produces the output {value.name!r}")
            outputs[text(value.name)] = tensor
        return Graph(inputs, outputs, self.requirements, self.named)

    def _input(self, value: onnx.ValueInfoProto) -> Tensor:
        kind = value.type.tensor_type
        shape = tuple(self.dimensions.size(text(value.name), axis) for axis in range(len(kind.shape.dim)))
        try:
            return self._define(value.name, Tensor(shape, element_type(kind.elem_type), Input()))
        except UnsupportedModel as error:
            raise UnsupportedModel(f"input {value.name!r}: {error}") from None

    def _define(self, name: str, tensor: Tensor) -> Tensor:
        if name in self.values:
            raise InvalidModel(f"the name {name!r} is defined twice")
        tensor.name = text(name)
        self.values[name] = tensor
        return tensor

    def _node(self, proto: onnx.NodeProto, origin: Origin) -> None:
        results = self._lower(proto, origin)
        if results is None:
            self.values |= dict.fromkeys(proto.output)
            return
        for name, result in zip(proto.output, [*results, *[None] * len(proto.output)], strict=False):
            if not name:
                continue
            if result is None:
                raise InvalidModel(f"node {origin.name!r} ({origin.op}) has no output to call {name!r}")
            result = reshape(result, result.shape) if result.name else result
            fresh = [tensor for tensor in in_order([result], lambda t: not t.name) if not tensor.name]
            for number, tensor in enumerate(fresh):
                tensor.name, tensor.origins = f"{text(name)}#{number}", (origin,)
                absorb_formulas(tensor)
            self.named.append(self._define(name, result))

    def _lower(self, proto: onnx.NodeProto, origin: Origin) -> Sequence[Tensor | None] | None:
        """The node's outputs, or None if it, or a node before it, is refused."""
        domain = _domain(proto.domain)
        op = f"{domain}.{origin.op}" if domain else origin.op
        try:
            if op not in OPERATORS:
                raise UnsupportedModel("the operator is not supported")
            if any(name and self.values[name] is None for name in proto.input):
                return None
            node = Node(proto, origin.name, self.opsets.get(domain, 1), self.dimensions, self.requirements)
            inputs = [self.values[name] if name else None for name in proto.input]
            result = OPERATORS[op](node, *inputs, **{a.name: self._attribute(a) for a in proto.attribute})
        except (UnsupportedModel, NotConstant) as error:
            self.needs_fixed_shapes |= isinstance(error, NotConstant)
            self.refusals.setdefault((op, str(error)), []).append(origin.name)
            return None
        except InvalidModel as error:
            raise InvalidModel(f"node {origin.name!r} ({op}): {error}") from None
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            raise InvalidModel(f"node {origin.name!r} ({op}) has malformed inputs or attributes: {error}") from error
        return [result] if isinstance(result, Tensor) else result

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return self.file.array(value)
        if attribute.type == attribute.STRINGS:
            return [text(item) for item in value]
        return text(value) if isinstance(value, bytes) else value

    def _refusal(self) -> str:
        lines = []
        for (op, reason), names in self.refusals.items():
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            lines.append(f"{op} (node {names[0]!r}{others}): {reason}")
        advice = "; name the shapes to serve with the option hot" if self.needs_fixed_shapes else ""
        return f"the model cannot be planned: {'; '.join(lines)}{advice}"


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else text(name)


def _dependency_order(nodes: Sequence[onnx.NodeProto], defined: Iterable[str]) -> list[tuple[int, onnx.NodeProto]]:
    """The nodes with their positions: in the file's order if that is valid, as it nearly always is."""
    producers = {name: position for position, node in enumerate(nodes) for name in node.output if name}
    known = {"", *defined}
    needs: dict[int, list[int]] = {}
    for position, node in enumerate(nodes):
        if missing := [name for name in node.input if name not in known and name not in producers]:
            raise InvalidModel(f"node {node.name!r} ({node.op_type}) reads {missing[0]!r}, which nothing produces")
        needs[position] = [producers[name] for name in node.input if name not in known]
    if all(earlier < position for position, sources in needs.items() for earlier in sources):
        return list(enumerate(nodes))
    try:
        return [(position, nodes[position]) for position in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        names = [nodes[position].name or nodes[position].op_type for position in error.args[1][:6]]
        raise InvalidModel(f"the graph has a cycle through the nodes {names}") from None


def _fixed(value: onnx.ValueInfoProto, numbers: tuple[int | float, ...]) -> Tensor:
    kind = value.type.tensor_type
    dtype = element_type(kind.elem_type)
    shape = [dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else -1 for dim in kind.shape.dim]
    low, high = dtype.limits
    if not dtype.is_float and not all(low <= number <= high and number == int(number) for number in numbers):
        raise InvalidOptions(f"fix gives {value.name} the values {list(numbers)}, but its type is {dtype.value}")
    array = np.array(numbers).astype(dtype.numpy)
    try:
        filled = len(numbers) == 1 and -1 not in shape
        return constant(np.broadcast_to(array[0], shape) if filled else array.reshape(shape))
    except ValueError:
        raise InvalidOptions(
            f"fix gives {value.name} {len(numbers)} values, which do not fill its shape {shape}"
        ) from None
