"""Runs a model on a device and compares its answers with onnxruntime's."""

import dataclasses

import numpy as np
import onnxruntime

from bench.models import TOLERANCES
from gpu_runtime import Session
from tests.planner.graphs import compiled

TARGETS = {
    "native": {},
    "sse": {"kind": "cpu", "vector_width": 4, "vector_registers": 16},
    "neon": {"kind": "cpu", "vector_width": 4, "vector_registers": 32},
    "avx2": {"kind": "cpu", "vector_width": 8, "vector_registers": 16, "byte_products": ""},
    "avx512": {"kind": "cpu", "vector_width": 16, "vector_registers": 32},
    "gpu": {"kind": "gpu", "max_group_size": 256, "local_bytes": 32 * 1024, "capability": 0},
    "small_gpu": {
        "kind": "gpu",
        "max_group_size": 256,
        "local_bytes": 16 * 1024,
        "capability": 0,
        "fp64": False,
        "max_buffer_bytes": 256 * 1024,
    },
}
"""Any OpenCL device can run the kernels that are written for any of these."""
NVIDIA_TARGETS = {
    "ampere": {"capability": 80},
    "turing": {"capability": 75, "local_bytes": 64 * 1024},
    "portable": {"capability": 0},
    "two_units": {"compute_units": 2},
    "chained": {"slow_launches": True},
    "unchained": {"slow_launches": False},
}
"""An NVIDIA card runs earlier cards' kernels, and either driver runs chains. With two units, a block has many tiles."""


def target_like(device, name):
    return dataclasses.replace(device.target, **(TARGETS | NVIDIA_TARGETS)[name])


def reference(model):
    """A function from inputs to outputs, which runs the graph as it is written."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    names = [output.name for output in model.graph.output]
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))


def assert_close(outputs, expected, tolerance):
    """Every element counts, so that one wrong corner cannot hide in a norm. NaN must stand where it is expected."""
    assert list(outputs) == list(expected)
    for name, wanted in expected.items():
        assert (outputs[name].shape, outputs[name].dtype) == (wanted.shape, wanted.dtype), name
        if wanted.dtype.kind != "f":
            np.testing.assert_array_equal(outputs[name], wanted, name)
            continue
        finite = wanted[np.isfinite(wanted)].astype(np.float64)
        scale = max(np.sqrt(np.mean(finite**2)) if finite.size else 0, 0.1)
        np.testing.assert_allclose(outputs[name], wanted, tolerance, tolerance * scale, err_msg=name)


def check(device, target, model, examples, tolerance=0.0, variant=None, fused=True, **options):
    built = compiled(model, target, fused, **options)
    pick = None if variant is None else lambda kernel: variant % len(kernel.variants)
    check_compiled(device, built, examples, pick, tolerance)
    return built.plan


def check_compiled(device, built, examples, pick, tolerance=0.0):
    """`examples` are pairs of inputs and expected outputs. Each runs on a poisoned workspace."""
    with Session(built, device, variant=pick) as session:
        for inputs, expected in examples:
            session.poison()
            assert_close(session.run(inputs), expected, max(tolerance, TOLERANCES[built.plan.precision]))
