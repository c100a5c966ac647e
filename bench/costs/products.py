"""The matrix products that are timed: layers of the benchmark models, chosen so that every term of a cost shows."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from unittest import mock

import numpy as np
from onnx import helper

from bench import tiny_models
from planner import Compiled, Options, Target, compile_model
from planner.compiler.stages import Shared, plan_run
from planner.importer.lowering import Dimensions, ModelFile, import_graph, request_inputs
from planner.kernels import variants
from planner.kernels.spec import Spec
from planner.options import Precision


@dataclass(frozen=True)
class Product:
    """One layer with a variable batch. It is timed at each of the planner's typical batch sizes."""

    precision: Precision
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

    def compile(self, target: Target) -> Compiled:
        """A plan in which every tiling is a variant, and not only those that the present constants favour."""
        with self._file() as path, mock.patch.object(variants, "SHORT_LIST", 1 << 20):
            return compile_model(path, self._options, target)

    def spec(self, target: Target) -> Spec:
        with self._file() as path:
            file = ModelFile(path)
            graph = import_graph(
                file, self._options, Dimensions.declared(request_inputs(file, self._options), self._options)
            )
            run = plan_run(graph, target, self.precision, Shared(), fused=True)
        (spec,) = (kernel.spec for kernel in run.kernels if kernel.spec.kind == "contraction")
        return spec

    @property
    def _options(self) -> Options:
        return Options(max={"batch": 32}, precision=self.precision)

    @contextmanager
    def _file(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "product.onnx")
            path.write_bytes(self._model())
            yield path

    def _model(self) -> bytes:
        """Its inputs and outputs have the types and the order of axes that a layer has inside a model."""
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
    )
}
