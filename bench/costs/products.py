"""The matrix products that are timed, alone or joined: layers in which every term of a cost shows."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal
from unittest import mock

import numpy as np
from onnx import helper

from bench import tiny_models
from planner import Compiled, Options, Target, compile_model
from planner.compiler.stages import Shared, plan_run
from planner.importer.lowering import Dimensions, ModelFile, import_graph, request_inputs
from planner.kernels import variants
from planner.kernels.patches import joining
from planner.kernels.patches.choices import Verdict
from planner.kernels.spec import Spec
from planner.options import Precision


@dataclass(frozen=True)
class Layer(ABC):
    """One kernel with a variable batch. It is timed at each of the planner's typical batch sizes."""

    skeleton: ClassVar[str]
    listed: ClassVar[int]
    """About how many of its tilings are timed."""

    precision: Precision

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def _model(self) -> bytes:
        """Its inputs and outputs have the types and the order of axes that a layer has inside a model."""

    def compile(self, target: Target) -> Compiled:
        """A plan with more variants than the few that the present constants favour."""
        with self._file() as path, mock.patch.object(variants, "SHORT_LIST", self.listed):
            return compile_model(path, self._options, target)

    def spec(self, target: Target) -> Spec:
        with self._file() as path:
            file = ModelFile(path)
            graph = import_graph(
                file, self._options, Dimensions.declared(request_inputs(file, self._options), self._options)
            )
            run = plan_run(graph, target, self.precision, Shared(), fused=True)
        (spec,) = (kernel.spec for kernel in run.kernels if kernel.spec.kind == self.skeleton)
        return spec

    @property
    def _options(self) -> Options:
        return Options(max={"batch": 32}, precision=self.precision)

    @contextmanager
    def _file(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "product.onnx")
            path.write_bytes(self._model())
            # As many stages as possible are joined, whatever the present constants think of that.
            with mock.patch.object(joining, "judged", lambda spec, _: Verdict(len(spec.stages) ** 2, True)):
                yield path


@dataclass(frozen=True)
class Product(Layer):
    skeleton, listed = "contraction", 1 << 20

    rows: int
    """For each item of the batch: tokens, or the side of a convolution's image."""
    depth: int
    """Features or channels that come in."""
    columns: int
    epilogue: Literal["bias", "gelu", "residual"] = "bias"
    convolution: bool = False
    """3x3, so that the left operand comes by `cp.async`."""

    @property
    def name(self) -> str:
        rows = f"conv {self.rows}x{self.rows}" if self.convolution else f"matmul {self.rows}"
        return f"{self.precision} {rows} {self.depth}->{self.columns} {self.epilogue}"

    def _model(self) -> bytes:
        node, dtype = helper.make_node, np.float16 if self.precision == "fp16" else np.float32
        if self.convolution:
            outer, weight_shape = ["batch", self.rows, self.rows], (self.columns, self.depth, 3, 3)
            nodes = [
                node("Transpose", ["x"], ["image"], perm=[0, 3, 1, 2]),
                node("Conv", ["image", "w"], ["planes"], pads=[1, 1, 1, 1]),
                node("Transpose", ["planes"], ["sums"], perm=[0, 2, 3, 1]),
            ]
        else:
            outer, weight_shape = ["batch", self.rows], (self.depth, self.columns)
            nodes = [node("MatMul", ["x", "w"], ["sums"])]
        random = np.random.default_rng(0)
        weights = {
            "w": random.standard_normal(weight_shape) / self.depth**0.5,
            "b": random.standard_normal(self.columns),
        }
        inputs, result = {"x": (dtype, [*outer, self.depth])}, (dtype, [*outer, self.columns])
        nodes.append(node("Add", ["sums", "b"], ["y" if self.epilogue == "bias" else "biased"]))
        if self.epilogue == "residual":
            inputs["skip"] = result
            nodes.append(node("Add", ["biased", "skip"], ["y"]))
        elif self.epilogue == "gelu":
            weights |= {"root": np.array(0.5**0.5), "half": np.array(0.5)}
            nodes += [
                node("Mul", ["biased", "root"], ["scaled"]),
                node("Erf", ["scaled"], ["erf"]),
                node("Mul", ["erf", "half"], ["centred"]),
                node("Add", ["centred", "half"], ["gate"]),
                node("Mul", ["biased", "gate"], ["y"]),
            ]
        return tiny_models.build(nodes, inputs, {"y": result}, {name: w.astype(dtype) for name, w in weights.items()})


@dataclass(frozen=True)
class Block(Layer):
    """Two products of 1x1 with a depthwise window between them, as in an inverted residual, or with none."""

    skeleton, listed = "patches", 60

    side: int
    channels: tuple[int, int, int]
    """That come in, that are hidden, and that go out."""
    taps: int = 3
    stride: int = 1

    @property
    def name(self) -> str:
        window = f" window {self.taps}/{self.stride}" if self.taps else ""
        return f"{self.precision} block {self.side}x{self.side} {'->'.join(map(str, self.channels))}{window}"

    def _model(self) -> bytes:
        node, dtype = helper.make_node, np.float16 if self.precision == "fp16" else np.float32
        (depth, hidden, columns), random = self.channels, np.random.default_rng(0)
        window = {"group": hidden, "strides": [self.stride] * 2, "pads": [self.taps // 2] * 4}
        layers = [
            ((hidden, depth, 1, 1), {}),
            ((hidden, 1, self.taps, self.taps), window),
            ((columns, hidden, 1, 1), {}),
        ]
        nodes, weights = (
            [node("Transpose", ["x"], ["in0"], perm=[0, 3, 1, 2])],
            {"low": np.array(0), "high": np.array(6)},
        )
        for n, (shape, attributes) in enumerate(layers if self.taps else layers[::2]):
            weights[f"w{n}"] = random.standard_normal(shape) / np.prod(shape[1:]) ** 0.5
            weights[f"b{n}"] = random.standard_normal(shape[0])
            nodes.append(node("Conv", [f"in{n}", f"w{n}", f"b{n}"], [f"sums{n}"], **attributes))
            nodes.append(node("Clip", [f"sums{n}", "low", "high"], [f"in{n + 1}"]))
        nodes[-1] = node("Transpose", nodes[-2].output, ["y"], perm=[0, 2, 3, 1])
        side = -(-self.side // self.stride)
        inputs, result = {"x": (dtype, ["batch", self.side, self.side, depth])}, (dtype, ["batch", side, side, columns])
        return tiny_models.build(nodes, inputs, {"y": result}, {name: w.astype(dtype) for name, w in weights.items()})


PRODUCTS = {
    product.name: product
    for product in (
        Product("fp16", 128, 768, 3072, "gelu"),
        Product("fp16", 128, 3072, 768, "residual"),
        Product("fp16", 128, 384, 1152),
        Product("fp16", 197, 768, 2304),
        Product("fp16", 3136, 64, 256, "residual"),
        Product("fp16", 28, 128, 128, convolution=True),
        Product("fp16", 7, 512, 512, convolution=True),
        Product("tf32", 197, 768, 768, "residual"),
        Product("tf32", 128, 384, 1536, "gelu"),
        Product("tf32", 14, 256, 256, convolution=True),
        Block("fp16", 112, (16, 96, 24), stride=2),
        Block("fp16", 56, (24, 144, 24)),
        Block("fp16", 28, (40, 240, 40), taps=5),
        Block("fp16", 14, (96, 576, 96)),
        Block("fp16", 7, (160, 960, 160)),
        Block("fp16", 56, (64, 256, 64), taps=0),
        Block("tf32", 28, (32, 192, 32)),
    )
}
