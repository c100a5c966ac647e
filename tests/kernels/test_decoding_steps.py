"""A decoder's layer on tensor cores: five kernels, with norms, rotations and the gate inside its products."""

from unittest import mock

import pytest

from planner.compiler import stages
from planner.fusion.fuser import fuse
from planner.simplify.siblings import merge_siblings
from tests.kernels.compare import target_like
from tests.kernels.decoding import MODELS, OPTIONS, check_steps, examples
from tests.kernels.nvidia import HOPPER, choosers, every_program, open_card
from tests.planner.decoders import for_sequences, llama
from tests.planner.graphs import run_kernels


@pytest.mark.parametrize("precision", ["fp16", "tf32"])
@pytest.mark.usefixtures("default_variants")
def test_a_layer_takes_five_kernels(precision):
    nvrtc = pytest.importorskip("gpu_runtime.drivers.nvrtc")
    sizes = {"inner": 128, "heads": 2, "shared": 2, "depth": 64}
    one, two = (
        for_sequences(llama(**sizes, pasts=("past",) * layers), HOPPER, **OPTIONS, precision=precision).plan
        for layers in (1, 2)
    )
    assert len(run_kernels(two.general)) - len(run_kernels(one.general)) == 5
    for kernel in run_kernels(one.general):
        if kernel.skeleton in ("contraction", "attention") and precision == "fp16":
            nvrtc.compile_cuda(one.programs[kernel.variants[kernel.choices[0].variant].program].source, "sm_90a")


def test_partners_give_the_same_answers(cpu):
    """The portable body can run such epilogues too, though its weights would not be read in whole vectors."""
    model, target = examples("narrow")[0], target_like(cpu, "gpu")
    apart = for_sequences(model, target, **OPTIONS)
    with (
        mock.patch.object(stages, "fuse", lambda *args: fuse(*args[:4], *[True] * (len(args) > 4))),
        mock.patch("planner.simplify.merge_siblings", lambda *args: merge_siblings(*args[:-1], True)),
    ):
        built = for_sequences(model, target, **OPTIONS)
    assert len(run_kernels(built.plan.general)) == len(run_kernels(apart.plan.general)) - 2
    check_steps(cpu, built, "narrow")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp16", "tf32"])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("driver", "target"), [("cuda", "native"), ("cuda", "ampere"), ("opencl", "native")])
def test_every_variant_on_a_card(driver, target, name, precision):
    device, target = open_card(driver, target)
    built = for_sequences(examples(name)[0], target, **OPTIONS, precision=precision)
    device.programs.build(every_program(built.plan))
    for choose in choosers(built.plan):
        check_steps(device, built, name, choose)
