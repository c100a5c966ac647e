"""Real kernels give each row of a packed batch what onnxruntime gives it alone."""

import numpy as np
import pytest

from gpu_runtime import Session
from planner import InvalidInput
from planner.plan.formula import TOKENS
from tests.kernels.compare import TOLERANCES, reference, target_like
from tests.kernels.nvidia import HOPPER, choosers, every_program, open_card
from tests.planner.graphs import Graph, compiled, run_kernels
from tests.planner.packed_graphs import BOUNDS, ENCODERS, assert_each_as_alone, rows_of, run_packed

MIXES = ([5, 1, 160, 64, 0, 65, 128, 33, 0], [1] * 32, [129])


def check_packed(device, target, name, every_variant=False, **options):
    model = ENCODERS[name]()
    built, alone = compiled(model, target, max=BOUNDS, **options), reference(model)
    plan = built.plan
    if every_variant:
        device.programs.build(every_program(plan))
    for pick in choosers(plan) if every_variant else [None]:
        with Session(built, device, variant=pick) as session:
            for mix in MIXES:
                lengths = [max(length, plan.symbols[1].low) for length in mix]
                rows = rows_of(model, lengths)
                expected = [alone(row) for row, length in zip(rows, lengths, strict=True) if length]
                session.poison()
                outputs = run_packed(session, plan, rows, lengths)
                for (
                    port
                ) in plan.outputs:  # onnxruntime cannot reshape an empty row; the interpreter's tests have those.
                    if "length" not in port.shape:
                        outputs[port.name] = outputs[port.name][np.flatnonzero(lengths)]
                assert_each_as_alone(outputs, expected, TOLERANCES[plan.precision])


@pytest.mark.parametrize(
    ("name", "target"),
    [("bert", "native"), ("running_sum", "gpu"), ("relative_bias", "native"), ("pooled_by_attention", "gpu")],
)
def test_each_row_gets_its_own_answer(cpu, name, target):
    check_packed(cpu, target_like(cpu, target), name)


def test_lengths_are_checked_as_shapes_are(cpu):
    model = ENCODERS["channels_first"]()
    check_packed(cpu, cpu.target, "channels_first")
    with Session(built := compiled(model, cpu.target, max=BOUNDS), cpu) as session:
        for lengths, message in (([3, 161], "over its bound of 160"), ([160] * 33, "send it in parts")):
            with pytest.raises(InvalidInput, match=message):
                run_packed(session, built.plan, rows_of(model, lengths), lengths)
        with pytest.raises(InvalidInput, match=r"takes the shapes \{'x': \(5, 3\)\}"):
            session.run({"x": np.zeros((6, 3), np.float32)}, [2, 3])


def test_kernels_are_tuned_on_rows_of_mixed_lengths(cpu):
    g = Graph()
    x = g.input("x", "batch", "length", 8)
    model = g.model(g.Sub(x, g.ReduceSum(x, [1])))
    with Session(compiled(model, target_like(cpu, "gpu"), max={"length": 512}), cpu, tune=True) as session:
        assert not [trial for trial in session.trials if trial.failure]
        full = max((trial.dims for trial in session.trials), key=lambda dims: dims["batch"])
    assert full["batch"] == 32 and full["length"] == 512 and 3800 < full[TOKENS] <= 4096


def test_attention_over_packed_rows_compiles_for_tensor_cores():
    nvrtc = pytest.importorskip("gpu_runtime.drivers.nvrtc")
    plan = compiled(ENCODERS["relative_bias"](), HOPPER, max=BOUNDS, precision="fp16").plan
    (attention,) = [kernel for kernel in run_kernels(plan.general) if kernel.skeleton == "attention"]
    sources = {"wgmma" in variant.label: plan.programs[variant.program].source for variant in attention.variants}
    for source in sources.values():
        assert "row_length" in source
        assert "Potential Performance Loss" not in nvrtc.compile_cuda(source, "sm_90a").log


@pytest.mark.gpu
@pytest.mark.parametrize("name", ENCODERS)
@pytest.mark.parametrize(("driver", "precision"), [("cuda", "fp16"), ("cuda", "tf32"), ("opencl", "fp16")])
def test_every_variant_on_a_card(driver, precision, name):
    check_packed(*open_card(driver), name, every_variant=True, precision=precision)
