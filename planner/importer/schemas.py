"""What ONNX's operator schemas say: which nodes are well formed, and the function bodies that define some operators."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
import onnx
from onnx import helper

from planner.errors import InvalidModel, UnsupportedModel
from planner.importer.model_file import element_type
from planner.ir.dtypes import DType
from planner.ir.primitives import Items
from planner.ir.tensor import Tensor

OLDEST_OPSET, NEWEST_OPSET = 7, 29

_OPTION = onnx.defs.OpSchema.FormalParameterOption


@dataclass(frozen=True)
class _Parameter:
    name: str
    required: bool
    variable: str | None
    """Inputs with the same type variable must have the same type."""
    types: frozenset[str]

    def check(self, tensor: Tensor) -> None:
        kind = tensor.dtype.value
        # Exporters use bfloat16 wherever float16 goes, whatever the opset.
        spellings = {_onnx_name(tensor.dtype), kind.removeprefix("bfloat16") or "float16"}
        form = "seq(tensor({}))" if isinstance(tensor.op, Items) else "tensor({})"
        if not any(form.format(spelling) in self.types for spelling in spellings):
            shown = f"sequence of {kind}" if isinstance(tensor.op, Items) else kind
            raise InvalidModel(f"its input {self.name} cannot be of type {shown}")


class Schema:
    """One version of one operator."""

    def __init__(self, schema: onnx.defs.OpSchema) -> None:
        self._schema = schema
        allowed = {kind.type_param_str: kind.allowed_type_strs for kind in schema.type_constraints}
        self._inputs = [
            _Parameter(
                formal.name,
                formal.option != _OPTION.Optional,
                formal.type_str if formal.is_homogeneous else None,
                frozenset(allowed.get(formal.type_str, [formal.type_str])),
            )
            for formal in schema.inputs
        ]
        self._attributes = {
            name: str(attribute.type).rpartition(".")[2] for name, attribute in schema.attributes.items()
        }
        self._required = [name for name, attribute in schema.attributes.items() if attribute.required]
        self.fewest_inputs: int = schema.min_input
        self.since: int = schema.since_version
        self.has_body: bool = schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]

    def check(self, inputs: Sequence[Tensor | None], attributes: Mapping[str, onnx.AttributeProto]) -> None:
        if not self._schema.min_input <= len(inputs) <= self._schema.max_input:
            raise InvalidModel(f"it has {len(inputs)} inputs, but takes {[formal.name for formal in self._inputs]}")
        bound: dict[str, DType] = {}
        for position, tensor in enumerate(inputs):
            formal = self._inputs[min(position, len(self._inputs) - 1)]
            if tensor is None:
                if formal.required:
                    raise InvalidModel(f"its input {formal.name} is missing")
                continue
            formal.check(tensor)
            if formal.variable and (other := bound.setdefault(formal.variable, tensor.dtype)) is not tensor.dtype:
                raise InvalidModel(
                    f"its input {formal.name} is of type {tensor.dtype.value}, but must be {other.value} as others are"
                )
        self.check_attributes(attributes)

    def check_types(self, inputs: Sequence[Tensor | None]) -> None:
        """Each input's by itself, which is all that can be asked of a node from before the operator was defined."""
        for formal, tensor in zip(self._inputs, inputs, strict=False):
            if tensor is not None:
                formal.check(tensor)

    def check_attributes(self, attributes: Mapping[str, onnx.AttributeProto]) -> None:
        for name, attribute in attributes.items():
            if name not in self._attributes:
                raise UnsupportedModel(f"the attribute {name!r} is not known")
            if onnx.AttributeProto.AttributeType.Name(attribute.type) != self._attributes[name]:
                raise InvalidModel(f"its attribute {name} must be of type {self._attributes[name].lower()}")
            if name in ("to", "dtype") and attribute.i:
                element_type(attribute.i)
        if missing := [name for name in self._required if name not in attributes]:
            raise InvalidModel(f"its attribute {missing[0]} is missing")

    def body(self, node: onnx.NodeProto, inputs: Sequence[Tensor | None], opset: int) -> onnx.FunctionProto:
        """The function that defines the operator for this node, with the attributes' defaults."""
        schema = self._schema
        plain = schema.function_opset_versions  # type: ignore[attr-defined]
        versions = plain or schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
        version = max((version for version in versions if version <= opset), default=min(versions))
        if plain:
            data = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
        else:
            types = [_type_proto(tensor).SerializeToString() for tensor in inputs]
            build = schema.get_context_dependent_function_with_opset_version  # type: ignore[attr-defined]
            data = build(version, node.SerializeToString(), types)
        function = onnx.FunctionProto.FromString(data)
        if not function.node:
            raise UnsupportedModel("the operator is not supported with these inputs and attributes")
        function.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.type)
        return function


@lru_cache(maxsize=4096)
def schema_of(domain: str, op: str, opset: int) -> Schema | None:
    """None for an operator that ONNX does not define, or defines only in later opsets."""
    if (domain, op) not in _defined() or not 0 < opset < 1 << 30:
        return None
    try:
        return Schema(onnx.defs.get_schema(op, opset, domain))
    except onnx.defs.SchemaError:
        return None


def check_opset(op: str, opset: int) -> None:
    """An older opset is fine for an operator that was then as it is in the oldest one supported."""
    if opset > (newest := min(NEWEST_OPSET, onnx.defs.onnx_opset_version())):
        raise UnsupportedModel(f"opset {opset} is too new; export the model for opset {newest} or earlier")
    oldest = 8 if op == "Scan" else OLDEST_OPSET
    if opset < oldest and ((schema := schema_of("", op, oldest)) is None or schema.since > opset):
        raise UnsupportedModel(f"opset {opset} is too old; convert the model to {oldest} or later")


@cache
def _defined() -> frozenset[tuple[str, str]]:
    return frozenset((schema.domain, schema.name) for schema in onnx.defs.get_all_schemas())


def _type_proto(tensor: Tensor | None) -> onnx.TypeProto:
    if tensor is None:
        return onnx.TypeProto()
    return helper.make_tensor_type_proto(_onnx_code(tensor.dtype), [size.constant for size in tensor.shape])


def _onnx_code(dtype: DType) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(object) if dtype is DType.STRING else dtype.numpy)


@cache
def _onnx_name(dtype: DType) -> str:
    return str(onnx.TensorProto.DataType.Name(_onnx_code(dtype))).lower()
