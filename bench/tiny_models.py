"""Small ONNX models with their right answers in NumPy, for the service's benchmarks and tests.

Models that differ only in their seed share their kernels, so only the first costs a build.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, helper, numpy_helper

Tensors = dict[str, NDArray[Any]]
Ports = Mapping[str, tuple[Any, Sequence[int | str]]]
VOCABULARY = 50


@dataclass(frozen=True)
class Tiny:
    onnx: bytes
    answer: Callable[[Tensors], Tensors]
    inputs: Callable[..., Tensors]
    """Takes a seed, a number of rows and, where the model has one, a length."""

    def is_right(self, inputs: Tensors, outputs: Mapping[str, NDArray[Any]]) -> bool:
        expected = self.answer(inputs)
        return bool(outputs) and all(
            output.shape == expected[name].shape and np.allclose(output, expected[name], rtol=1e-4, atol=1e-4)
            for name, output in outputs.items()
        )


def build(nodes: Sequence[NodeProto], inputs: Ports, outputs: Ports, weights: Tensors | None = None) -> bytes:
    """Each port is a NumPy type and a shape."""

    def declare(ports: Ports) -> list[Any]:
        return [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
            for name, (dtype, shape) in ports.items()
        ]

    initializers = [numpy_helper.from_array(value, name) for name, value in (weights or {}).items()]
    graph = helper.make_graph(nodes, "tiny", declare(inputs), declare(outputs), initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    return bytes(model.SerializeToString())


def linear(seed: int = 0, width: int = 4, height: int = 3) -> Tiny:
    """y = x w + b."""
    random = np.random.default_rng(seed)
    w = random.standard_normal((width, height), np.float32) / np.float32(width**0.5)
    b = random.standard_normal(height, np.float32)
    nodes = [helper.make_node("MatMul", ["x", "w"], ["xw"], "fc"), helper.make_node("Add", ["xw", "b"], ["y"], "bias")]
    return Tiny(
        build(nodes, {"x": (np.float32, ["batch", width])}, {"y": (np.float32, ["batch", height])}, {"w": w, "b": b}),
        lambda inputs: {"y": inputs["x"] @ w + b},
        lambda seed=0, rows=2, length=0: {"x": np.random.default_rng(seed).standard_normal((rows, width), np.float32)},
    )


def embedding(seed: int = 0) -> Tiny:
    """Looks tokens up, and sums those that the mask keeps, so padding changes nothing."""
    table = np.random.default_rng(seed).standard_normal((VOCABULARY, 8), np.float32)
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["hidden"], "lookup"),
        helper.make_node("Cast", ["mask"], ["weight"], to=1),
        helper.make_node("Unsqueeze", ["weight", "last"], ["column"]),
        helper.make_node("Mul", ["hidden", "column"], ["kept"]),
        helper.make_node("ReduceSum", ["kept", "tokens"], ["pooled"], keepdims=0),
    ]

    def answer(inputs: Tensors) -> Tensors:
        hidden = table[inputs["ids"]]
        return {"hidden": hidden, "pooled": (hidden * inputs["mask"][..., None]).sum(1)}

    def make_inputs(seed: int = 0, rows: int = 2, length: int = 5) -> Tensors:
        random = np.random.default_rng(seed)
        return {"ids": random.integers(0, VOCABULARY, (rows, length)), "mask": random.integers(0, 2, (rows, length))}

    onnx = build(
        nodes,
        {"ids": (np.int64, ["batch", "length"]), "mask": (np.int64, ["batch", "length"])},
        {"hidden": (np.float32, ["batch", "length", 8]), "pooled": (np.float32, ["batch", 8])},
        {"table": table, "last": np.array([2]), "tokens": np.array([1])},
    )
    return Tiny(onnx, answer, make_inputs)


def attending(longest: int = 512) -> Tiny:
    """Each token attends to those of its row, and knows its position, so a neighbour in a batch would show."""
    random = np.random.default_rng(0)
    words, places = (random.standard_normal((count, 16), np.float32) / 2 for count in (VOCABULARY, longest))
    nodes = [
        helper.make_node("Shape", ["ids"], ["lengths"], start=1),
        helper.make_node("Slice", ["places", "start", "lengths"], ["positions"]),
        helper.make_node("Gather", ["words", "ids"], ["looked_up"]),
        helper.make_node("Add", ["looked_up", "positions"], ["x"]),
        helper.make_node("Transpose", ["x"], ["keys"], perm=[0, 2, 1]),
        helper.make_node("MatMul", ["x", "keys"], ["scores"]),
        helper.make_node("Softmax", ["scores"], ["shares"]),
        helper.make_node("MatMul", ["shares", "x"], ["hidden"]),
        helper.make_node("ReduceMean", ["hidden", "tokens"], ["pooled"], keepdims=0),
    ]

    def answer(inputs: Tensors) -> Tensors:
        x = words[inputs["ids"]] + places[: inputs["ids"].shape[1]]
        shares = np.exp(x @ x.transpose(0, 2, 1))
        hidden = shares / shares.sum(-1, keepdims=True) @ x
        return {"hidden": hidden, "pooled": hidden.mean(1)}

    def make_inputs(seed: int = 0, rows: int = 2, length: int = 5) -> Tensors:
        return {"ids": np.random.default_rng(seed).integers(0, VOCABULARY, (rows, length))}

    onnx = build(
        nodes,
        {"ids": (np.int64, ["batch", "length"])},
        {"hidden": (np.float32, ["batch", "length", 16]), "pooled": (np.float32, ["batch", 16])},
        {"words": words, "places": places, "start": np.array([0]), "tokens": np.array([1])},
    )
    return Tiny(onnx, answer, make_inputs)


def remembering(seed: int = 0) -> Tiny:
    """y = next = x w + h / 2. With `state=h:next`, a step that is lost, repeated or out of order shows in all later."""
    plain = linear(seed, 4, 4)
    w = np.random.default_rng(seed).standard_normal((4, 4), np.float32)
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["new"]),
        helper.make_node("Mul", ["h", "half"], ["old"]),
        helper.make_node("Add", ["new", "old"], ["y"]),
        helper.make_node("Identity", ["y"], ["next"]),
    ]
    port = (np.float32, ["batch", 4])
    onnx = build(nodes, {"x": port, "h": port}, {"y": port, "next": port}, {"w": w, "half": np.array(0.5, np.float32)})
    return Tiny(onnx, lambda inputs: dict.fromkeys(("y", "next"), inputs["x"] @ w + inputs["h"] / 2), plain.inputs)


def negated(width: int) -> Tiny:
    """y = -x, for tensors that are large both ways."""
    port = (np.float32, ["batch", width])
    onnx = build([helper.make_node("Neg", ["x"], ["y"])], {"x": port}, {"y": port})
    return Tiny(onnx, lambda inputs: {"y": -inputs["x"]}, linear(0, width, 1).inputs)


def centred() -> Tiny:
    """Subtracts the mean over the batch, so rows depend on each other."""
    nodes = [helper.make_node("ReduceMean", ["x", "rows"], ["mean"]), helper.make_node("Sub", ["x", "mean"], ["y"])]
    port = (np.float32, ["batch", 4])
    onnx = build(nodes, {"x": port}, {"y": port}, {"rows": np.array([0])})
    return Tiny(onnx, lambda inputs: {"y": inputs["x"] - inputs["x"].mean(0)}, linear().inputs)
