"""Builds small ONNX models in a line or two, and plans them."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import planner
from planner import Options, Target

CPU = Target()
GPU = Target(kind="gpu", vector_width=4, local_bytes=48 * 1024)


class Graph:
    """Any operator is a method: `g.Relu(g.MatMul(x, g.weight(8, 4)), name="y")`.

    Values are their names. An operand that is no name becomes a constant: float32, int64, or an array's own type.
    """

    def __init__(self, opset=20, seed=0):
        self.opset, self.random = opset, np.random.default_rng(seed)
        self.nodes, self.inputs, self.constants = [], [], []

    def input(self, name, *shape, dtype=np.float32):
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
        return name

    def constant(self, value, name=None):
        array = np.asarray(value)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic):
            array = array.astype(np.float32)
        self.constants.append(numpy_helper.from_array(array, name or f"c{len(self.constants)}"))
        return self.constants[-1].name

    def weight(self, *shape, fan_in=1, name=None):
        return self.constant((self.random.standard_normal(shape) / np.sqrt(fan_in)).astype(np.float32), name)

    def __getattr__(self, op):
        if not op[0].isupper():
            raise AttributeError(op)

        def add(*operands, name=None, outputs=1, **attributes):
            name = name or f"{op.lower()}{len(self.nodes)}"
            results = [name] if outputs == 1 else [f"{name}.{i}" for i in range(outputs)]
            operands = [value if isinstance(value, str) else self.constant(value) for value in operands]
            self.nodes.append(helper.make_node(op, operands, results, name, **attributes))
            return name if outputs == 1 else results

        return add

    def linear(self, x, depth, width, name=None):
        return self.Add(self.MatMul(x, self.weight(depth, width, fan_in=depth)), self.weight(width), name=name)

    def conv(self, x, channels, filters, *kernel, group=1, **attributes):
        """With a bias, and by default the padding that keeps an odd kernel's size."""
        weights = self.weight(filters, channels // group, *kernel, fan_in=channels // group * np.prod(kernel))
        if "auto_pad" not in attributes:
            attributes.setdefault("pads", [size // 2 for size in kernel] * 2)
        return self.Conv(x, weights, self.weight(filters), group=group, **attributes)

    def batch_norm(self, x, channels, name=None):
        variance = self.random.uniform(0.5, 2, channels).astype(np.float32)
        return self.BatchNormalization(x, *(self.weight(channels) for _ in range(3)), variance, name=name)

    def model(self, *outputs):
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, results, self.constants)
        domains = {node.domain for node in self.nodes} - {""}
        opsets = [helper.make_opsetid("", self.opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


@contextmanager
def saved(model):
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder) / "model.onnx")
        yield path


def compiled(model, target=CPU, fused=True, **options):
    with saved(model) as path:
        return planner.compile_model(path, Options(**options), target, fused=fused)


def planned(model, target=CPU, fused=True, **options):
    """The general plan."""
    return compiled(model, target, fused, **options).plan.plans[0]


def run_kernels(plan):
    return [kernel for kernel in plan.kernels if kernel.stage == "run"]


def stored(plan, memory):
    return [tensor for tensor in plan.tensors if tensor.memory == memory]


def chosen(plan, **shapes):
    return plan.plans[plan.select(plan.bind(shapes))]


def kernel_of(plan, node):
    return next(kernel for kernel in run_kernels(plan) if any(name.startswith(node) for name in kernel.nodes))
