"""The kernels for NVIDIA's cards. Without one they are compiled; `pytest -m gpu` runs every variant."""

import dataclasses
from contextlib import suppress

import pytest

from gpu_runtime import NoDevice, Session, open_device
from planner import Target
from planner.kernels import variants
from tests.kernels.cases import CASES
from tests.kernels.compare import TOLERANCES, assert_close
from tests.planner.graphs import compiled, run_kernels

HOPPER = Target("gpu", "cuda", 132, max_group_size=1024, local_bytes=227 * 1024, capability=90)
AMPERE = dataclasses.replace(HOPPER, local_bytes=163 * 1024, capability=80)
ONE_OF_EACH_SKELETON = ["wide_and_deep_product", "stem_and_pool", "encoder", "weights_stored_as_bytes"]


@pytest.mark.parametrize("name", ONE_OF_EACH_SKELETON)
@pytest.mark.parametrize(
    ("target", "precision", "instruction"),
    [
        (HOPPER, "fp16", "wgmma.mma_async"),
        (HOPPER, "tf32", "wgmma.mma_async"),
        (AMPERE, "fp16", "mma.sync"),
        (AMPERE, "tf32", "mma.sync"),
        (AMPERE, "fp32", "sums[i][j] += a[i] * b[j]"),
    ],
)
def test_default_kernels_compile_with_nvrtc(target, precision, instruction, name):
    nvrtc = pytest.importorskip("gpu_runtime.drivers.nvrtc")
    case = CASES[name]()
    model = compiled(case.model, target, precision=precision, **case.options).plan
    chosen = {kernel.variants[kernel.choices[0].variant].program for kernel in run_kernels(model.general)}
    sources = [model.programs[key].source for key in sorted(chosen)]
    assert any(instruction in source for source in sources)
    for source in sources:
        log = nvrtc.compile_cuda(source, nvrtc.architecture_of(target.capability)).log
        assert "Potential Performance Loss" not in log


def test_a_card_without_tensor_cores_gets_the_portable_body():
    case, turing = CASES["encoder"](), dataclasses.replace(AMPERE, local_bytes=48 * 1024, capability=75)
    model = compiled(case.model, turing, **case.options).plan
    assert model.precision == "fp32"
    assert not any("mma" in program.source for program in model.programs.values())


@pytest.fixture(scope="module", params=["cuda", "cuda as Ampere", "opencl"])
def card(request):
    """A device, and the target to plan for. Ampere's kernels run on every later card."""
    device = None
    with suppress(NoDevice):
        device = open_device(request.param.split()[0])
    if device is None or not device.target.tensor_cores:
        pytest.skip("needs an NVIDIA card with tensor cores")
    return device, dataclasses.replace(device.target, capability=80) if "Ampere" in request.param else device.target


def check_every_variant(card, name, precision):
    (device, target), case = card, CASES[name]()
    built, examples = compiled(case.model, target, precision=precision, **case.options), case.examples()
    device.programs.build(built.plan.programs.values())
    for variant in range(max((len(kernel.variants) for kernel in run_kernels(built.plan.general)), default=1)):
        with Session(built, device, variant=lambda kernel, v=variant: v % len(kernel.variants)) as session:
            for inputs, expected in examples:
                session.poison()
                assert_close(session.run(inputs), expected, TOLERANCES[precision])


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("precision", ["fp16", "tf32"])
def test_listed_variants(card, precision, name):
    check_every_variant(card, name, precision)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["wide_and_deep_product", "causal_attention_of_197"])
@pytest.mark.parametrize("precision", TOLERANCES)
def test_whole_tuning_spaces(card, precision, name, monkeypatch):
    monkeypatch.setattr(variants, "SHORT_LIST", 1000)
    check_every_variant(card, name, precision)
