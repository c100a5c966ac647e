"""Categories and labels, looked up in tables. A string is its code, and so is looked up like any integer."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from planner.errors import InvalidModel
from planner.importer.known_values import inputs_behind
from planner.importer.node import Node, operator
from planner.ir.dtypes import DType
from planner.ir.expr import ZERO, Expr, const
from planner.ir.inlining import in_terms_of_stored
from planner.ir.primitives import Input
from planner.ir.scalar import Array, cast, checked, clamped, equal, less_equal, select
from planner.ir.tensor import Indices, Tensor, axes_for, compute, constant
from planner.operators.ml.keys import key_of, keys_of

_LISTS = {"strings": object, "int64s": np.int64, "floats": np.float32}
"""The types of LabelEncoder's attributes, by the ends of their names."""
_NO_STRING = "_Unused"
_CATEGORIES_SHOWN = 8
_MOST_COLUMNS = 1024


def _positions(node: Node, x: Tensor, keys: Array) -> Tensor:
    """Where each element is among `keys`, or else their number. Of equal keys the last counts. NaN finds NaN."""
    if (keys.dtype == object) != (x.dtype is DType.STRING) or (keys.dtype.kind == "f") != x.dtype.is_float:
        raise InvalidModel(f"its keys are not of its input's type, which is {x.dtype.value}")
    if not keys.size:
        raise InvalidModel("it has no keys to look up")
    numbers = keys_of(node.vocabulary.codes(keys) if x.dtype is DType.STRING else keys.astype(x.dtype.numpy))
    ordered, from_end = np.unique(numbers[::-1], return_index=True)
    table, places = constant(ordered), constant((keys.size - 1 - from_end).astype(np.int32))

    def search(i: Indices) -> Expr:
        """A binary search, unrolled. The last key that is not greater is one of the `span` from `found` on."""
        key, found, span = key_of(x[i]), ZERO, len(ordered)
        while span > 1:
            half = span // 2
            found, span = select(less_equal(table[found + half], key), found + half, found), span - half
        return select(equal(table[found], key), places[found], keys.size)

    return compute(x.shape, search)


def _looked_up(node: Node, x: Tensor, keys: Array, values: Array, default: Any) -> Tensor:
    if keys.shape != (values.size,):
        raise InvalidModel(f"it has {keys.size} keys, but {values.size} values")
    positions = _positions(node, x, keys)
    table = node.vocabulary.constant(np.append(values, np.array([default], values.dtype)))
    return compute(x.shape, lambda i: table[clamped(positions[i], 0, values.size)], table.dtype)


@operator("ai.onnx.ml.LabelEncoder")
def label_encoder(
    node: Node,
    x: Tensor,
    *,
    classes_strings: Sequence[str] = (),
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = _NO_STRING,
    default_tensor: Array | None = None,
    **tables: Any,
) -> Tensor:
    if node.opset == 1:
        numbers = range(len(classes_strings))
        defaults: dict[str, Any] = {"default_int64": default_int64, "default_string": default_string}
        return category_mapper(node, x, cats_int64s=numbers, cats_strings=classes_strings, **defaults)

    def table(role: str) -> Array:
        given = [name for name in tables if name.startswith(role)]
        if len(given) != 1:
            raise InvalidModel(f"it must have one attribute with its {role}, not {len(given)}")
        return np.asarray(tables[given[0]], _LISTS.get(given[0].rpartition("_")[2])).reshape(-1)

    values = table("values")
    default = {"O": default_string, "f": default_float}.get(values.dtype.kind, default_int64)
    return _looked_up(node, x, table("keys"), values, default if default_tensor is None else default_tensor.item())


@operator("ai.onnx.ml.CategoryMapper")
def category_mapper(
    node: Node,
    x: Tensor,
    *,
    cats_int64s: Sequence[int] = (),
    cats_strings: Sequence[str] = (),
    default_int64: int = -1,
    default_string: str = _NO_STRING,
) -> Tensor:
    numbers, strings = np.array(cats_int64s, np.int64), np.array(cats_strings, object)
    if x.dtype is DType.STRING:
        return _looked_up(node, x, strings, numbers, default_int64)
    return _looked_up(node, x, numbers, strings, default_string)


@operator("ai.onnx.ml.OneHotEncoder")
def one_hot_encoder(
    node: Node, x: Tensor, *, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), zeros: int = 1
) -> Tensor:
    """An unknown category gives a row of zeros, or without `zeros` fails the request."""
    categories = np.array(cats_strings, object) if cats_strings else np.array(cats_int64s, np.int64)
    whole = x if x.dtype is DType.STRING else compute(x.shape, lambda i: cast(x[i], DType.I64))
    positions = _positions(node, whole, categories)
    refusal = _unknown_category(node, x, categories)
    if not zeros:
        _note_example(x, int((node.vocabulary.codes(categories) if cats_strings else categories)[0]))

    def element(i: Indices) -> Expr:
        position = positions[i[:-1]]
        return equal(
            clamped(position, 0, categories.size) if zeros else checked(position, i[-1].extent, refusal), i[-1]
        )

    return compute((*x.shape, categories.size), element, DType.F32)


def _note_example(x: Tensor, category: int) -> None:
    """Tell the input columns that `x` comes from what they can hold, or trial inputs would be refused."""
    axes = axes_for(x.shape)
    width = x.shape[-1].constant if x.rank > 1 else None
    for at in [(*axes[:-1], const(column)) for column in range(min(width, _MOST_COLUMNS))] if width else [axes]:
        loads = {load for load in in_terms_of_stored(x[at]).loads if isinstance(load.value.op, Input)}
        if len(loads) == 1:
            (load,) = loads
            load.value.op.examples[load.args[-1].constant if load.value.rank else None] = category


def _unknown_category(node: Node, x: Tensor, categories: Array) -> str:
    inputs = inputs_behind(x)
    source = f"input {inputs[0]!r}" if len(inputs) == 1 else "an input"
    shown = ", ".join(f"{category!r:.40}" for category in categories[:_CATEGORIES_SHOWN].tolist())
    more = f" and {categories.size - _CATEGORIES_SHOWN} more" if categories.size > _CATEGORIES_SHOWN else ""
    return (
        f"{source} holds a category that node {node.label!r} does not know, which takes {shown}{more}; "
        "send one of those, or fit the encoder with handle_unknown='ignore'"
    )
