"""Integer products are exact under every body, and stay integers from one kernel to the next."""

from dataclasses import replace

import pytest

from planner.ir.expr import walk
from planner.kernels import variants
from tests.kernels.compare import assert_close
from tests.kernels.integers import PRODUCTS, check, check_variant, planned
from tests.kernels.nvidia import AMPERE, HOPPER, TURING, choosers, every_program, open_card
from tests.planner.emulator import Emulator
from tests.planner.graphs import compiled, run_kernels, stored
from tests.switches import ALL_KERNELS


def products_of(plan):
    return [kernel for kernel in run_kernels(plan.general) if "contraction" in body_of(plan, kernel)]


def body_of(plan, kernel):
    return plan.programs[kernel.variants[0].program].entry


@pytest.mark.parametrize("name", PRODUCTS if ALL_KERNELS else ["padded_convolution", "qdq_block"])
def test_on_the_cpu(cpu, name):
    check(cpu, "native", name)


@pytest.mark.parametrize("name", PRODUCTS)
def test_each_is_one_integer_product(name):
    plan = compiled(PRODUCTS[name]().model).plan
    bodies = [body_of(plan, kernel) for kernel in products_of(plan)]
    assert bodies == ["fuseline_contraction_integer"] * (2 if name == "qdq_block" else 1)


@pytest.mark.parametrize(
    ("target", "name", "helper"), [("sse", "odd_product", "add_pairs"), ("avx2", "after_a_relu", "add_small_fours")]
)
def test_without_dot_products(cpu, target, name, helper):
    plan = check(cpu, target, name)
    (product,) = products_of(plan)
    assert helper in plan.programs[product.variants[0].program].source


@pytest.mark.parametrize(("target", "name"), [("avx512", "padded_convolution"), ("neon", "odd_product")])
def test_as_dot_products_of_bytes(cpu, target, name):
    plan = check(cpu, target, name, in_bytes=True)
    (product,) = products_of(plan)
    assert "add_fours" in plan.programs[product.variants[0].program].source


@pytest.mark.parametrize("name", PRODUCTS if ALL_KERNELS else ["odd_product"])
def test_in_local_memory(cpu, name):
    plan = check(cpu, "gpu", name)
    product = products_of(plan)[0]
    assert "mad24" in plan.programs[product.variants[0].program].source


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_activations_stay_bytes(precision):
    plan = compiled(PRODUCTS["qdq_block"]().model, precision=precision).plan
    assert {tensor.dtype for tensor in stored(plan.general, "aux")} == {"uint8", "int8"}


@pytest.mark.parametrize("name", PRODUCTS)
def test_the_layout_for_tensor_cores(name):
    """In tf32 the scales are folded together. They are powers of two, so nothing may change, not even a tie."""
    model, inputs, expected = PRODUCTS[name]()
    emulator = Emulator(model, HOPPER, precision="tf32", max={"n": len(inputs["x"])})
    assert_close(emulator.run(inputs), expected, 0)
    specs = [kernel.spec for kernel in emulator.stage.kernels]
    assert {spec.operand_type.size for spec in specs if spec.kind == "contraction"} == {1}
    if name.startswith("qdq") or name.endswith("stem"):
        assert {tensor.stored_as.size for kernel in emulator.stage.kernels for tensor in kernel.writes} == {1}
        assert all(e.op != "div" for spec in specs[1:] for e in walk(spec.expressions))


@pytest.mark.parametrize(("target", "shape"), [(AMPERE, "m16n8k32"), (TURING, "m8n8k16")])
def test_bytes_compile_for_earlier_cards(target, shape):
    nvrtc = pytest.importorskip("gpu_runtime.drivers.nvrtc")
    plan = compiled(PRODUCTS["qdq_block"]().model, target).plan
    for product in products_of(plan):
        source = plan.programs[product.variants[0].program].source
        assert f"mma.sync.aligned.{shape}" in source and "cvt.pack.sat" in source
        nvrtc.compile_cuda(source, nvrtc.architecture_of(target.capability))


@pytest.mark.gpu
@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("card", ["cuda native", "cuda ampere", "cuda turing", "opencl native"])
def test_on_tensor_cores(card, name, monkeypatch):
    """The large ones in every tiling, planned for few multiprocessors, so that a block has many tiles."""
    (device, target), product = open_card(*card.split()), PRODUCTS[name]()
    if "whole_lines" in name:
        monkeypatch.setattr(variants, "SHORT_LIST", 1000)
        target = replace(target, compute_units=2)
    built = planned(product, target)
    device.programs.build(every_program(built.plan))
    for choose in choosers(built.plan):
        check_variant(device, built, product, choose)
