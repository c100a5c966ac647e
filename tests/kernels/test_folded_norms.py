"""An RMS norm moves into its product only where halves can still hold the operands."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from planner.simplify import simplify
from tests.kernels.compare import check, reference, target_like
from tests.kernels.nvidia import HOPPER
from tests.planner.decoders import Decoder, for_sequences, llama, rms_norm
from tests.planner.graphs import Graph, run_kernels

OPTIONS = {"max": {"past": 40, "length": 20}, "sequences": 2}


@pytest.mark.parametrize(("usual", "largest"), [(1, 3), (0.05, 3000), (200, 5000), (0, 0)])
def test_gains_of_any_range_survive_halves(cpu, monkeypatch, usual, largest):
    """The largest gain is that of an unused feature, and another feature dominates the first row."""
    g, random = Graph(23), np.random.default_rng(0)
    gain, x = np.full(256, usual, np.float32), random.normal(size=(3, 256)).astype(np.float32)
    weights = (random.normal(size=(256, 16)) / 100).astype(np.float32)
    gain[3], weights[3], x[0, 7] = largest, 0, 100
    normed = g.RMSNormalization(g.input("x", 3, 256), gain)
    model = g.model(g.Mul(g.Relu(g.MatMul(normed, weights)), 100.0))
    monkeypatch.setattr("planner.compiler.stages.simplify", lambda graph, _: simplify(graph, True))
    check(cpu, target_like(cpu, "gpu"), model, [({"x": x}, reference(model)({"x": x}))], precision="fp16")


@pytest.mark.usefixtures("default_variants")
def test_float32_rows_are_normalised_before_they_meet_float16_weights():
    def kernels(weights):
        d = Decoder(pasts=("past",))
        g, ((keys, values),) = d.g, d.pasts
        query, key, value = d.projected(d.words)
        mask = g.Where(g.Greater(d.ahead(), 0), -np.inf, 0.0)
        x = d.mixed(d.words, d.attend(query, d.append(keys, key), d.append(values, value), lambda s: g.Add(s, mask)))
        x = g.Cast(rms_norm(g, x, d.width), to=helper.np_dtype_to_tensor_dtype(np.dtype(weights)))
        x = g.Cast(g.MatMul(x, g.random.normal(size=(d.width, d.width)).astype(weights)), to=TensorProto.FLOAT)
        return len(run_kernels(for_sequences(d.model(x), HOPPER, **OPTIONS).plan.general))

    assert kernels(np.float16) == kernels(np.float32) + 1


@pytest.mark.usefixtures("default_variants")
def test_a_decoders_products_after_norms_run_in_fp8():
    model = llama(inner=128, heads=2, shared=2, depth=64, pasts=("past",))
    notes = for_sequences(model, HOPPER, **OPTIONS, precision="fp8").plan.notes
    assert any(note.startswith("3 of the 5 products run in fp8") for note in notes), notes
