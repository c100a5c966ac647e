"""Real kernels against onnxruntime. The CPU runs its own bodies, those for other vector widths, and a GPU's."""

from dataclasses import replace

import numpy as np
import pytest

from gpu_runtime import Session
from planner import InvalidInput
from planner.kernels.bands import joining
from tests.kernels.cases import CASES
from tests.kernels.compare import assert_close, check, target_like
from tests.kernels.nvidia_cases import NVIDIA_CASES
from tests.planner.graphs import compiled

ONE_OF_EACH_BODY = ["product_of_odd_sizes", "attention_across_two_sequences", "layer_norm_of_odd_rows"]


def run(device, target, name, **options):
    case = CASES[name]()
    return check(device, target_like(device, target), case.model, case.examples(), **case.options, **options)


@pytest.mark.parametrize("name", CASES)
def test_cpu_bodies(cpu, name):
    run(cpu, "native", name)


@pytest.mark.parametrize("name", [*ONE_OF_EACH_BODY, "convolution_3x3", "product_of_two_inputs"])
@pytest.mark.parametrize("target", ["neon", "avx2", "avx512"])
def test_other_vector_widths(cpu, target, name):
    run(cpu, target, name)


@pytest.mark.parametrize("name", ONE_OF_EACH_BODY)
@pytest.mark.parametrize("variant", [0, 2, -1])
def test_local_memory_bodies(cpu, name, variant):
    run(cpu, "gpu", name, variant=variant)


@pytest.mark.parametrize(("name", "label"), [("large_windows", "rolled"), ("squeeze_and_excite", "across")])
def test_windows_and_long_columns_on_a_gpu(cpu, name, label):
    case = NVIDIA_CASES[name]()
    target = replace(target_like(cpu, "gpu"), compute_units=2)
    plan = check(cpu, target, case.model, case.examples(), **case.options).general
    assert sum(label in kernel.variants[kernel.choices[-1].variant].label for kernel in plan.kernels) == 2


@pytest.mark.parametrize(
    ("target", "name"), [("native", "encoder"), ("native", "stem_and_pool"), ("gpu", "stem_and_pool")]
)
def test_fp16(cpu, target, name):
    plan = run(cpu, target, name, precision="fp16")
    assert any(tensor.dtype == "float16" and tensor.memory == "aux" for tensor in plan.general.tensors)


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("convolution_3x3", "winograd"),
        ("small_convolution_3x3", "winograd"),
        ("unpadded_and_dilated_3x3", "winograd"),
        ("deep_convolution_3x3", "direct"),
        ("product_of_two_inputs", "cpu"),
    ],
)
def test_the_cases_reach_each_contraction_body(name, body, monkeypatch):
    monkeypatch.setattr(joining, "MOST_STAGES", 1)  # As a stage of bands, a body has no entry of its own.
    case = CASES[name]()
    entries = {program.entry for program in compiled(case.model, **case.options).plan.programs.values()}
    assert {entry for entry in entries if "contraction" in entry} == {f"fuseline_contraction_{body}"}


@pytest.mark.parametrize("name", ["attention_of_one_query", "attention_of_three_queries"])
@pytest.mark.parametrize(("target", "body"), [("neon", "cpu"), ("avx512", "cpu"), ("gpu", "gpu")])
def test_few_queries_take_a_body_of_their_own(cpu, name, target, body):
    plan = run(cpu, target, name)
    defaults = [kernel.variants[kernel.choices[0].variant] for kernel in plan.general.kernels]
    assert f"fuseline_attention_decode_{body}" in {plan.programs[variant.program].entry for variant in defaults}


@pytest.mark.parametrize("target", ["native", "avx512"])
def test_a_row_gets_the_same_bits_among_few_rows_and_many(cpu, target):
    case = CASES["products_of_few_rows"]()
    x = case.examples()[0][0]["x"]
    with Session(compiled(case.model, target_like(cpu, target), **case.options), cpu) as session:
        (whole,) = session.run({"x": x}).values()
        for count in (1, 2, 3):
            session.poison()
            np.testing.assert_array_equal(*session.run({"x": x[:count]}).values(), whole[:count])


def test_a_hot_plan_runs_beside_the_general_one(cpu):
    plan = run(cpu, "native", "siblings_with_their_own_epilogues", hot=({"rows": 8},))
    assert [plan.select({"rows": rows}) for rows in (8, 1)] == [1, 0]


@pytest.mark.parametrize("bad", [50, -51, 2**40, -(2**63)])
def test_an_id_outside_the_table_fails_only_its_own_request(cpu, bad):
    case = CASES["encoder"]()
    inputs, expected = case.examples()[1]
    with Session(compiled(case.model, cpu.target, **case.options), cpu) as session:
        with pytest.raises(InvalidInput, match="50"):
            session.run(inputs | {"ids": np.where(np.arange(17) == 16, bad, inputs["ids"])})
        assert_close(session.run(inputs), expected, 1e-4)


def test_every_number_of_rows_is_covered_by_a_launch_with_spare_work_groups(cpu):
    case = replace(CASES["product_of_odd_sizes"](), shapes=[{"rows": n} for n in (*range(0, 620, 7), 204, 205, 1100)])
    check(cpu, cpu.target, case.model, case.examples(), **case.options)
