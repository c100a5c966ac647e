"""Integer products are exact under every body, and stay integers from one kernel to the next."""

import os

import pytest

from tests.kernels.integers import PRODUCTS, check
from tests.kernels.nvidia import AMPERE
from tests.planner.graphs import compiled, run_kernels, stored

ALL = bool(os.environ.get("FUSELINE_TEST_ALL_KERNELS"))


def products_of(plan):
    return [kernel for kernel in run_kernels(plan.general) if "contraction" in body_of(plan, kernel)]


def body_of(plan, kernel):
    return plan.programs[kernel.variants[0].program].entry


@pytest.mark.parametrize("name", PRODUCTS if ALL else ["padded_convolution", "qdq_block"])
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


@pytest.mark.parametrize("name", PRODUCTS if ALL else ["odd_product"])
def test_in_local_memory(cpu, name):
    plan = check(cpu, "gpu", name)
    product = products_of(plan)[0]
    assert "mad24" in plan.programs[product.variants[0].program].source


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_activations_stay_bytes(precision):
    plan = compiled(PRODUCTS["qdq_block"]().model, precision=precision).plan
    assert {tensor.dtype for tensor in stored(plan.general, "aux")} == {"uint8", "int8"}


def test_tensor_cores_are_never_handed_integers():
    plan = compiled(PRODUCTS["qdq_block"]().model, AMPERE).plan
    assert "tfloat32" in {tensor.dtype for tensor in stored(plan.general, "aux")}
