"""One pass over the file's nodes. It calls each operator's function, and inlines functions and subgraphs."""

import math
from collections import ChainMap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import onnx

import planner.operators  # noqa: F401  (fills the table of operators)
from planner.errors import InvalidInput, InvalidModel, UnsupportedModel
from planner.importer.dimensions import Dimensions
from planner.importer.draws import Draws
from planner.importer.flow import FlowWriter
from planner.importer.inputs import fixed_tensor
from planner.importer.masks import cancel_masks
from planner.importer.model_file import ModelFile, element_type, text
from planner.importer.node import OPERATORS, REFUSED, Node
from planner.importer.ordering import needed_in_order
from planner.importer.refusals import AlreadyRefused, DependsOnInputs, Refusals
from planner.importer.schemas import NEWEST_OPSET, check_opset, schema_of
from planner.importer.strings import check_strings
from planner.ir.expr import Expr, NotConstant
from planner.ir.graph import Graph, in_order
from planner.ir.inlining import absorb_formulas
from planner.ir.primitives import Input, Items
from planner.ir.shaping import reshape
from planner.ir.tensor import Origin, Tensor

MOST_NODES = 200_000
"""After functions and loops are expanded."""
DEEPEST_NESTING = 32
LARGEST_RANK = 16
_MOST_ELEMENTS = 1 << 48

_FunctionKey = tuple[str, str, str]
_Attributes = Mapping[str, onnx.AttributeProto]


@dataclass(frozen=True)
class _Scope:
    opsets: Mapping[str, int]
    values: ChainMap[str, Tensor | None] = field(default_factory=ChainMap)
    """None stands for something refused."""
    prefix: str = ""
    """In front of the names of an inlined body."""
    depth: int = 0
    calls: tuple[_FunctionKey, ...] = ()
    attributes: _Attributes = field(default_factory=dict)
    """Of the innermost call."""
    omitted: frozenset[str] = frozenset()
    """The optional inputs that the innermost call leaves out."""
    origin: Origin | None = None
    """The node to which everything is credited, within the body of one of ONNX's own operators."""


class Walk:
    def __init__(
        self, file: ModelFile, dimensions: Dimensions, assumed: Mapping[str, bool], bounds: Mapping[str, int]
    ) -> None:
        self.file, self.dimensions, self.assumed = file, dimensions, assumed
        self.flow = FlowWriter(dimensions.synonyms, bounds)
        self.undecided: list[str] = []
        """The nodes that branch on a symbol, and have no entry in `assumed`."""
        self._functions = {(_domain(f.domain), text(f.name), text(f.overload)): f for f in file.proto.functions}
        self._requirements: dict[Expr, str] = {}
        self._refusals = Refusals(dimensions)
        self._draws = Draws()
        self._named: list[Tensor] = []
        self._visited = 0
        self._surveyed: set[str] = set()
        graph = file.proto.graph
        self._taken = {text(value.name) for value in graph.input} | {text(w.name) for w in graph.initializer}
        self._taken.update(text(name) for node in graph.node for name in node.output)

    def model(self, inputs: Sequence[onnx.ValueInfoProto], fix: Mapping[str, tuple[int | float, ...]]) -> Graph:
        graph, scope = self.file.proto.graph, _Scope(_opsets(self.file.proto.opset_import))
        for value in [*inputs, *(value for value in graph.input if value.name in fix)]:
            try:
                made = fixed_tensor(value, fix[value.name]) if value.name in fix else self._input(value)
                self._define(scope, value.name, _within_limits(made))
            except UnsupportedModel as error:
                self._refusals.add("input", text(value.name), error)
                scope.values[value.name] = None
        given = [tensor for value in inputs if (tensor := scope.values[value.name])]
        self._draws = Draws(given[0].shape if given else ())
        with self._refusals.reported(inputs):
            results = self._graph(graph, scope)
            for value, result in zip(graph.output, results, strict=True):
                if result and isinstance(result.op, Items):
                    problem = "it is a sequence; join it with ConcatFromSequence, or give each tensor an output"
                    self._refusals.add("output", text(value.name), UnsupportedModel(problem))
        outputs = {text(value.name): tensor for value, tensor in zip(graph.output, results, strict=True) if tensor}
        given += [self._draws.seeds] if self._draws.seeds else []
        self.flow.flow.prune(outputs.values())
        return Graph(given, outputs, self._requirements, self._named, self.flow.flow)

    def _input(self, value: onnx.ValueInfoProto) -> Tensor:
        kind = value.type.tensor_type
        if not value.type.HasField("tensor_type"):
            raise UnsupportedModel("it is not a tensor; sequences, maps and optionals are not supported")
        if not kind.HasField("shape"):
            raise UnsupportedModel("it declares no rank; export the model with input shapes")
        shape = tuple(self.dimensions.size(text(value.name), axis) for axis in range(len(kind.shape.dim)))
        return Tensor(shape, element_type(kind.elem_type), Input())

    def _graph(self, graph: onnx.GraphProto, scope: _Scope) -> list[Tensor | None]:
        weights = [weight for weight in graph.initializer if scope.depth or not scope.values.get(weight.name)]
        for weight in weights:  # Those that are left out are overridden by inputs.
            self._define(scope, weight.name, None)
        for sparse in graph.sparse_initializer:
            self._refusals.add("weight", text(sparse.values.name), UnsupportedModel("sparse weights are not supported"))
            scope.values[sparse.values.name] = None
        return self._body(graph.node, [value.name for value in graph.output], scope, weights)

    def _body(
        self,
        nodes: Sequence[onnx.NodeProto],
        outputs: list[str],
        scope: _Scope,
        weights: Sequence[onnx.TensorProto] = (),
    ) -> list[Tensor | None]:
        if scope.depth > DEEPEST_NESTING:
            raise InvalidModel(f"functions and subgraphs are nested more than {DEEPEST_NESTING} deep")
        nodes = cancel_masks(nodes, self.dimensions.declined_masks)
        order, read = needed_in_order(nodes, outputs, scope.values)
        for weight in weights:
            try:
                if weight.name in read:
                    tensor = _within_limits(self.file.vocabulary.constant(self.file.array(weight)))
                    scope.values[weight.name] = self._name(scope, weight.name, tensor)
            except UnsupportedModel as error:
                self._refusals.add("weight", text(weight.name), error)
        for position in order:
            self._node(nodes[position], position, scope, read)
        if missing := [name for name in outputs if name not in scope.values]:
            raise InvalidModel(f"no node produces the output {missing[0]!r}")
        return [scope.values[name] for name in outputs]

    def _define(self, scope: _Scope, name: str, tensor: Tensor | None) -> None:
        if name in scope.values.maps[0]:
            raise InvalidModel(f"the name {name!r} is defined twice")
        scope.values[name] = tensor and self._name(scope, name, tensor)

    def _name(self, scope: _Scope, name: str, tensor: Tensor) -> Tensor:
        tensor.name = self._unique(scope.prefix + text(name)) if scope.depth else text(name)
        return tensor

    def _unique(self, name: str) -> str:
        unique, number = name, len(self._taken)
        while unique in self._taken:
            unique, number = f"{name}~{number}", number + 1
        self._taken.add(unique)
        return unique

    def _adopt(self, result: Tensor, name: str, origin: Origin) -> Tensor:
        """Give a name and an origin to the tensors that an operator has just made."""
        fresh = [tensor for tensor in in_order([result], lambda t: not t.name) if not tensor.name]
        for number, tensor in enumerate(fresh):
            tensor.name, tensor.origins = self._unique(f"{name}#{number}"), (origin,)
            absorb_formulas(tensor)
            self.flow.place(tensor)
        return result

    def _node(self, proto: onnx.NodeProto, position: int, scope: _Scope, read: set[str]) -> None:
        self._visited += 1
        if self._visited > MOST_NODES:
            raise _TooLarge(f"the model has over {MOST_NODES} nodes once its functions and loops are expanded")
        op = text(proto.op_type)
        origin = scope.origin or Origin(self._visited, op, scope.prefix + (text(proto.name) or f"{op}_{position}"))
        results: Sequence[Tensor | None] | None = None
        try:
            results = [result and _within_limits(result) for result in self._lower(proto, origin, scope)]
        except AlreadyRefused:
            self._survey(proto, origin, scope)
        except _TooLarge:
            raise
        except (UnsupportedModel, NotConstant) as error:
            self._refusals.add(
                "node", origin.name, self._explained(error), origin.op if scope.origin else _qualified(proto)
            )
        except (InvalidModel, InvalidInput) as error:
            where = "" if str(error).startswith("node ") else f"node {origin.name!r} ({origin.op}): "
            raise InvalidModel(f"{where}{error}") from None
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            problem = f"node {origin.name!r} ({origin.op}) has malformed inputs or attributes: {error}"
            raise InvalidModel(problem) from error
        for number, name in enumerate(proto.output):
            if not name or name not in read:
                continue
            result = results[number] if results is not None and number < len(results) else None
            if result is not None:
                result = _renamed(result) if result.name else result
                self._adopt(result, scope.prefix + text(name), origin)
                self._named += [result] if scope.origin is None else []
            elif results is not None:
                raise InvalidModel(f"node {origin.name!r} ({origin.op}) has no output to call {name!r}")
            self._define(scope, name, result)

    def _survey(self, proto: onnx.NodeProto, origin: Origin, scope: _Scope) -> None:
        """Look for more to refuse in the subgraphs of a node that cannot be lowered."""
        if origin.name not in self._surveyed:
            self._surveyed.add(origin.name)
            for graph in [attribute.g for attribute in proto.attribute if attribute.HasField("g")]:
                values = scope.values.new_child(dict.fromkeys(value.name for value in graph.input))
                with suppress(InvalidModel):
                    self._graph(graph, replace(scope, values=values, prefix=f"{origin.name}/", depth=scope.depth + 1))

    def _explained(self, error: UnsupportedModel | NotConstant) -> UnsupportedModel | NotConstant:
        """Hot shapes cannot make a measured size constant, but fixing an input can."""
        if isinstance(error, NotConstant) and (inputs := self.flow.inputs_behind(error.expr)):
            return DependsOnInputs("a size", inputs)
        return error

    def _lower(self, proto: onnx.NodeProto, origin: Origin, scope: _Scope) -> Sequence[Tensor | None]:
        domain, op = _domain(proto.domain), _qualified(proto)
        inputs = [scope.values[name] if name else None for name in proto.input]
        given = [bool(name) and name not in scope.omitted for name in proto.input]
        attributes = _resolved(proto, scope)
        key = (domain, text(proto.op_type), text(proto.overload))
        if key in self._functions and op not in OPERATORS:
            if key in scope.calls:
                raise InvalidModel(f"the function {op!r} calls itself; recursive functions are not valid")
            inner = replace(scope, calls=(*scope.calls, key))
            return self._call(self._functions[key], inputs, given, attributes, origin, inner)

        opset = scope.opsets.get(domain, 1)
        schema = schema_of(domain, key[1], opset)
        if op in REFUSED:
            raise UnsupportedModel(REFUSED[op])
        if not domain:
            check_opset(op, opset)
        if op not in OPERATORS and not (schema and schema.has_body):
            raise UnsupportedModel("the operator is not supported")
        if any(present and tensor is None for tensor, present in zip(inputs, given, strict=True)):
            if schema is not None:
                schema.check_attributes(attributes)
            raise AlreadyRefused
        while len(inputs) > (schema.fewest_inputs if schema else 0) and inputs[-1] is None:
            del inputs[-1], given[-1]
        if schema is not None:
            schema.check(inputs, attributes)
        elif later := schema_of(domain, key[1], NEWEST_OPSET):
            later.check_types(inputs)
        if schema is not None and op not in OPERATORS:
            names = [name if present else "" for name, present in zip(proto.input, given, strict=False)]
            call = onnx.NodeProto(op_type=key[1], input=names, output=proto.output, attribute=attributes.values())
            function = schema.body(call, inputs, opset)
            return self._call(function, inputs, given, attributes, origin, replace(scope, origin=origin))

        if schema is None and any(tensor and isinstance(tensor.op, Items) for tensor in inputs):
            raise InvalidModel("it takes no sequences")
        node = Node(
            proto,
            origin.name,
            opset,
            self._draws,
            self.dimensions,
            self._requirements,
            self.assumed,
            self.undecided,
            self.file.vocabulary,
            flow=self.flow,
            adopt=partial(self._adopt, name=origin.name, origin=origin),
        )
        values = {name: self._value(attribute, origin, scope) for name, attribute in attributes.items()}
        check_strings(op, inputs)
        try:
            result = OPERATORS[op](node, *inputs, **values)
        except TypeError as error:
            # An operator's function may pass its attributes on, so only the call can tell which it lacks.
            if unknown := [name for name in values if f"unexpected keyword argument {name!r}" in str(error)]:
                raise UnsupportedModel(f"the attribute {unknown[0]!r} is not supported") from None
            raise
        results = [result] if isinstance(result, Tensor) else result
        check_strings(op, results)
        return results

    def _call(
        self,
        function: onnx.FunctionProto,
        inputs: Sequence[Tensor | None],
        given: Sequence[bool],
        attributes: _Attributes,
        origin: Origin,
        caller: _Scope,
    ) -> Sequence[Tensor | None]:
        if len(inputs) > len(function.input):
            raise InvalidModel(f"it has {len(inputs)} inputs, but its function takes {len(function.input)}")
        passed = {name: tensor for name, tensor, present in zip(function.input, inputs, given, strict=False) if present}
        scope = _Scope(
            {**caller.opsets, **_opsets(function.opset_import)},
            ChainMap(dict.fromkeys(function.input) | passed),
            f"{origin.name}/",
            caller.depth + 1,
            caller.calls,
            {**{text(default.name): default for default in function.attribute_proto}, **attributes},
            frozenset(function.input).difference(passed),
            caller.origin,
        )
        # ONNX's own bodies declare optional outputs that they do not always produce.
        produced = {*function.input, *(name for node in function.node for name in node.output)}
        outputs = [name for name in function.output if name in produced]
        results = dict(zip(outputs, self._body(function.node, outputs, scope), strict=True))
        if None in results.values():
            raise AlreadyRefused
        return [results.get(name) for name in function.output]

    def _subgraph(self, graph: onnx.GraphProto, origin: Origin, outer: _Scope, *inputs: Tensor) -> list[Tensor]:
        for tensor in inputs:
            self._adopt(tensor, origin.name, origin)
        given: dict[str, Tensor | None] = dict(zip((value.name for value in graph.input), inputs, strict=True))
        self._visited += 1
        scope = replace(outer, values=outer.values.new_child(given), prefix=f"{origin.name}/", depth=outer.depth + 1)
        results = self._graph(graph, scope)
        if None in results:
            raise AlreadyRefused
        return [result for result in results if result]

    def _value(self, attribute: onnx.AttributeProto, origin: Origin, scope: _Scope) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return self.file.array(value)
        if isinstance(value, onnx.GraphProto):
            return partial(self._subgraph, value, origin, scope)
        if attribute.type == attribute.STRINGS:
            return [text(item) for item in value]
        return text(value) if isinstance(value, bytes) else value


class _TooLarge(UnsupportedModel):
    """It ends the walk at once, where other refusals are gathered."""


def _renamed(tensor: Tensor) -> Tensor:
    """The same value, as a tensor that can take another name."""
    return replace(tensor, name="") if isinstance(tensor.op, Items) else reshape(tensor, tensor.shape)


def _within_limits(tensor: Tensor) -> Tensor:
    if tensor.rank > LARGEST_RANK:
        raise UnsupportedModel(f"a tensor has rank {tensor.rank}; the most is {LARGEST_RANK}")
    if math.prod(max(size.low, 1) for size in tensor.shape) > _MOST_ELEMENTS:
        raise UnsupportedModel(f"a tensor of shape {list(tensor.shape)} is too large for any device")
    return tensor


def _resolved(proto: onnx.NodeProto, scope: _Scope) -> _Attributes:
    """The node's attributes, with those that refer to a function's own replaced by their values."""
    attributes = {}
    for attribute in proto.attribute:
        if not attribute.ref_attr_name:
            attributes[text(attribute.name)] = attribute
        elif (value := scope.attributes.get(attribute.ref_attr_name)) is not None:
            renamed = attributes[text(attribute.name)] = onnx.AttributeProto()
            renamed.CopyFrom(value)
            renamed.name = text(attribute.name)
    return attributes


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else text(name)


def _qualified(proto: onnx.NodeProto) -> str:
    return ".".join(filter(None, (_domain(proto.domain), text(proto.op_type))))


def _opsets(entries: Sequence[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in entries}
