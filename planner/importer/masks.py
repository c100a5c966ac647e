"""Finds masked reads and writes whose size cancels, such as `y[mask] = f(x[mask])` and `x[mask].mean()`.

Exporters spell them with NonZero, so that their size depends on values. Here the nodes between the NonZero and the
ScatterND or reduction, the *site*, are copied to run as if the mask were all true, and the site applies the mask.
That is right if each row is computed from its own position alone. The operators' types show most of that. The rest
depends on shapes, so the copies are in a domain of their own, whose functions (`operators/masked.py`) check it.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from onnx import NodeProto, helper

DOMAIN = "fuseline.masked"
_ELEMENTWISE = """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil Celu
    Clip Cos Cosh Div Elu Equal Erf Exp Expm1 Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf
    IsNaN LeakyRelu Less LessOrEqual Log Log1p Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round
    Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor
"""
ELEMENTWISE = _ELEMENTWISE.split()
MOVES = ("Reshape", "Slice", "Squeeze", "Unsqueeze", "Expand")
REDUCTIONS = ("ReduceSum", "ReduceMean", "ReduceProd", "ReduceMin", "ReduceMax")
_ON_SHAPES = ("Gather", "Slice", "Squeeze", "Unsqueeze", "Reshape", "Concat")


class _Kind(Enum):
    COLUMNS = auto()
    """NonZero's result."""
    POSITIONS = auto()
    """Its transpose, with a row for each chosen element."""
    ROWS = auto()
    """Values with a row for each chosen element."""
    COUNT = auto()
    """A shape that holds the number of rows."""


@dataclass(frozen=True)
class _Value:
    kind: _Kind
    mask: str
    node: NodeProto
    """How it is computed if the mask is all true."""
    copied: tuple[str, ...]
    """The node's inputs that are such values too."""


def cancel_masks(nodes: Sequence[NodeProto], declined: Container[str]) -> Sequence[NodeProto]:
    """The nodes, with each site rewritten that needs no value in `declined`. The NonZero stays for other readers."""
    if not any(node.op_type == "NonZero" for node in nodes):
        return nodes
    producers = {name: node for node in nodes for name in node.output}
    values: dict[str, _Value] = {}
    rewritten = []
    for position, node in enumerate(nodes):
        node.name = node.name or f"{node.op_type}_{position}"  # Messages name nodes by their place in the file.
        if node.domain in ("", "ai.onnx") and node.input and len(node.output) == 1 and node.output[0] not in declined:
            if site := _site(node, values):
                rewritten += _copies(site, values)
                continue
            if value := _count(node, producers) or _value(node, values):
                values[node.output[0]] = value
        rewritten.append(node)
    return rewritten


def _site(node: NodeProto, values: dict[str, _Value]) -> _Value | None:
    kinds = [values[name].kind if name in values else None for name in node.input]
    replaces = node.op_type == "ScatterND" and all(attribute.s == b"none" for attribute in node.attribute)
    if replaces and kinds == [None, _Kind.POSITIONS, _Kind.ROWS]:
        mask = values[node.input[1]].mask
        return _Value(_Kind.ROWS, mask, _checked(node, [mask, *node.input]), tuple(node.input[1:]))
    if node.op_type in REDUCTIONS and kinds[0] is _Kind.ROWS and not any(kinds[1:]):
        return _Value(_Kind.ROWS, values[node.input[0]].mask, _checked(node, node.input), (node.input[0],))
    return None


def _count(node: NodeProto, producers: dict[str, NodeProto]) -> _Value | None:
    """The sum of a flattened mask."""
    if node.op_type != "ReduceSum" or any(node.input[1:]) or any(a.name != "keepdims" and a.i for a in node.attribute):
        return None
    cast = producers.get(node.input[0])
    flat = producers.get(cast.input[0]) if cast and cast.op_type == "Cast" and cast.input else None
    if flat is None or flat.op_type != "Reshape" or not flat.input:
        return None
    counted = _checked(node, [flat.input[0], node.input[0]])
    counted.op_type = "Count"
    return _Value(_Kind.COUNT, flat.input[0], counted, ())


def _value(node: NodeProto, values: dict[str, _Value]) -> _Value | None:
    op, inputs = node.op_type, node.input
    first, *others = kinds = [values[name].kind if name in values else None for name in inputs]

    def result(kind: _Kind, copy: NodeProto, *copied: _Kind) -> _Value:
        names = tuple(name for name, own in zip(inputs, kinds, strict=True) if own in copied)
        return _Value(kind, values[names[0]].mask, copy, names)

    if op == "NonZero" and first is None:
        return _Value(_Kind.COLUMNS, inputs[0], _checked(node, inputs), ())
    if op == "Transpose" and first is _Kind.COLUMNS and all(list(a.ints) == [1, 0] for a in node.attribute):
        return result(_Kind.POSITIONS, node, first)
    if op in ("GatherND", "Gather") and kinds == [None, _Kind.POSITIONS] and not any(a.i for a in node.attribute):
        return result(_Kind.ROWS, _checked(node, [values[inputs[1]].mask, *inputs]), _Kind.POSITIONS)
    if op == "Shape" and first in (_Kind.POSITIONS, _Kind.ROWS):
        return result(_Kind.COUNT, _checked(node, inputs), _Kind.POSITIONS, _Kind.ROWS)
    if op in _ON_SHAPES and first is _Kind.COUNT and not any(others):
        return result(_Kind.COUNT, node, first)
    if op in ("Max", "Identity") and kinds == [_Kind.POSITIONS]:
        return result(_Kind.POSITIONS, node, _Kind.POSITIONS)
    if op == "Expand" and kinds == [None, _Kind.COUNT]:
        return result(_Kind.ROWS, _checked(node, inputs, [False]), _Kind.COUNT)
    sized = others == [_Kind.COUNT] if op == "Expand" else {*others} <= {None, _Kind.COUNT}
    if op in MOVES and (first is _Kind.POSITIONS or first is _Kind.ROWS) and sized:
        return result(first, _checked(node, inputs, [True]), first, _Kind.COUNT)
    if op in ELEMENTWISE and _Kind.ROWS in kinds:
        return result(_Kind.ROWS, _checked(node, inputs, [kind is _Kind.ROWS for kind in kinds]), _Kind.ROWS)
    return None


def _checked(node: NodeProto, inputs: Sequence[str], rows: Sequence[bool] = ()) -> NodeProto:
    """The node in the masked domain. `rows` says which of its inputs have a row for each chosen element."""
    copy = helper.make_node(node.op_type, inputs, node.output, node.name, domain=DOMAIN)
    copy.attribute.extend(node.attribute)
    if rows:
        copy.attribute.append(helper.make_attribute("rows", list(map(int, rows))))
    return copy


def _copies(site: _Value, values: dict[str, _Value]) -> list[NodeProto]:
    """The site after the values that it needs, under new names. Checked nodes take the site's mask as a first input."""
    output, needed, pending = site.node.output[0], set(), list(site.copied)
    while pending:
        if (name := pending.pop()) not in needed:
            needed.add(name)
            pending += values[name].copied
    copies = []
    for value in [*(value for name, value in values.items() if name in needed), site]:
        copy = NodeProto()
        copy.CopyFrom(value.node)
        copy.input[:] = [f"{name} for {output}" if name in value.copied else name for name in value.node.input]
        copy.output[0] = output if value is site else f"{copy.output[0]} for {output}"
        if copy.domain == DOMAIN:
            copy.input.insert(0, site.mask)
            copy.attribute.append(helper.make_attribute("names", [value.node.output[0], output]))
        copies.append(copy)
    return copies
