"""The kernels for NVIDIA's cards. Without one they are compiled; `pytest -m gpu` runs every variant."""

import dataclasses
from itertools import product

import pytest

from planner.kernels import variants
from planner.kernels.tensor_maps import map_writer
from planner.kernels.writer.holes import BodyHoles
from tests.kernels import each_skeleton
from tests.kernels.compare import TOLERANCES
from tests.kernels.nvidia import AMPERE, HOPPER, TURING, check_every_variant, open_card
from tests.kernels.nvidia_cases import ALL_CASES
from tests.operators.support import model_of
from tests.planner.graphs import compiled, run_kernels

ONE_OF_EACH_SKELETON = ["wide_and_deep_product", "stem_and_pool", "encoder", "weights_stored_as_bytes"]


@pytest.mark.parametrize("name", ONE_OF_EACH_SKELETON)
@pytest.mark.parametrize(
    ("target", "precision", "instruction"),
    [
        (HOPPER, "fp16", "wgmma.mma_async"),
        (HOPPER, "tf32", "wgmma.mma_async"),
        (AMPERE, "fp16", "mma.sync"),
        (TURING, "fp16", "mma.sync.aligned.m16n8k8"),
        (AMPERE, "tf32", "mma.sync"),
        (AMPERE, "fp32", "sums[i][j] += a[i] * b[j]"),
    ],
)
def test_default_kernels_compile_with_nvrtc(target, precision, instruction, name):
    nvrtc = pytest.importorskip("gpu_runtime.drivers.nvrtc")
    case = ALL_CASES[name]()
    model = compiled(case.model, target, precision=precision, **case.options).plan
    chosen = {kernel.variants[kernel.choices[0].variant].program for kernel in run_kernels(model.general)}
    sources = [model.programs[key].source for key in sorted(chosen)]
    assert any(instruction in source for source in sources)
    for source in sources:
        log = nvrtc.compile_cuda(source, nvrtc.architecture_of(target.capability)).log
        assert "Potential Performance Loss" not in log


@pytest.mark.parametrize(("bound", "offered"), [(64, True), (4096, False)])
def test_the_body_for_few_rows_never_gets_many(bound, offered):
    model = compiled(ALL_CASES["wide_and_deep_product"]().model, HOPPER, precision="fp16", max={"rows": bound}).plan
    assert any(way.label.startswith("few rows") for way in run_kernels(model.general)[-1].variants) == offered


def test_the_sanitizers_runs_reach_every_gpu_skeleton_and_compile():
    nvrtc = pytest.importorskip("gpu_runtime.drivers.nvrtc")
    reached, sources = set(), {map_writer(HOPPER).source}
    for run in each_skeleton.RUNS:
        built, choose, entries = each_skeleton.prepare(run, HOPPER)
        reached |= entries
        keys = [kernel.variants[choose(kernel)].program for kernel in run_kernels(built.plan.general)]
        sources |= {built.plan.programs[key].source for key in keys if built.plan.programs[key].hopper}
    bodies = {holes.name for holes in BodyHoles.__subclasses__()}
    for_cpus = {"bands", "contraction_direct", "contraction_integer", "contraction_winograd"}
    for_cpus |= {name for name in bodies if name.endswith("_cpu")}
    assert reached == bodies - for_cpus | {"chain"}
    for source in sources:
        log = nvrtc.compile_cuda(source, "sm_90a").log
        assert "Potential Performance Loss" not in log and "setmaxnreg" not in log


def test_wide_heads_spill_no_registers_on_a_t4():
    nvrtc = pytest.importorskip("gpu_runtime.drivers.nvrtc")
    case = ALL_CASES["attention_of_wide_heads"]()
    model = compiled(case.model, TURING, precision="fp16", **case.options).plan
    (attention,) = (kernel for kernel in run_kernels(model.general) if kernel.skeleton == "attention")
    source = model.programs[attention.variants[attention.choices[0].variant].program].source
    assert " 0 bytes spill stores" in nvrtc.compile_cuda(source, "sm_75").log


def test_a_card_without_tf32_gets_the_portable_body():
    case = ALL_CASES["encoder"]()
    model = compiled(case.model, TURING, **case.options).plan
    assert model.precision == "fp32"
    assert not any("mma" in program.source for program in model.programs.values())


@pytest.mark.parametrize(("precision", "approximate"), [("fp32", False), ("fp16", True)])
def test_fp32_takes_no_approximate_instruction_even_for_results_of_half_precision(precision, approximate):
    model = model_of("(float[n,4] x) => (float16[n,4] y) { g = Erf(x) y = Cast<to = 10>(g) }")
    programs = compiled(model, HOPPER, precision=precision).plan.programs.values()
    assert any("ex2.approx" in program.source for program in programs) == approximate


@pytest.fixture(scope="module", params=["cuda native", "cuda ampere", "opencl native", "opencl unchained"])
def card(request):
    return open_card(*request.param.split())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ALL_CASES)
@pytest.mark.parametrize("precision", ["fp16", "tf32"])
def test_listed_variants(card, precision, name):
    check_every_variant(card, name, precision)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ALL_CASES)
def test_a_t4s_variants(name):
    check_every_variant(open_card("cuda", "turing"), name, "fp16")


WHOLE_SPACES = [
    *product(["wide_and_deep_product", "causal_attention_of_197"], TOLERANCES),
    *product(["long_attention", "long_causal_attention"], ["fp16"]),
    *product(["products_of_whole_lines", "convolution_of_whole_lines", "narrow_products"], ["fp16", "tf32"]),
]


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "precision"), WHOLE_SPACES)
def test_whole_tuning_spaces(card, precision, name, monkeypatch):
    """Planned for few multiprocessors, so that a block that stays on the device has many tiles."""
    monkeypatch.setattr(variants, "SHORT_LIST", 1000)
    check_every_variant((card[0], dataclasses.replace(card[1], compute_units=2)), name, precision)
