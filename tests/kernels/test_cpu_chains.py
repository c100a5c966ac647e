"""Chains on a CPU: which kernels share a launch, and that the answers keep their bits however the cores take turns."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gpu_runtime import Session
from gpu_runtime.engine import chaining
from planner import InvalidInput, Target
from planner.kernels.chain import build_chain
from tests.kernels.cases import Case, integers
from tests.kernels.compare import assert_close
from tests.kernels.launches import launches
from tests.planner.graphs import Graph, compiled

CHAINED = Target(slow_launches=True)


def layers(g, x, count, width):
    for _ in range(count):
        x = g.Relu(g.linear(x, width, width))
    return x


def lengths(model, **dims):
    """The steps in each launch, or 0 for a kernel that is launched by itself."""
    return [len(steps) if chain else 0 for chain, steps in launches(model, dims)]


def test_a_launch_is_short_enough_for_other_lanes_to_get_their_turn():
    g = Graph()
    model = compiled(g.model(layers(g, g.input("x", "rows", 512), 12, 512)), CHAINED, max={"rows": 4096}).plan
    assert [lengths(model, rows=rows) for rows in (1, 200, 4096)] == [[12], [4, 4, 4], [1] * 12]


def test_a_small_model_is_not_compiled_twice():
    g = Graph()
    assert lengths(compiled(g.model(layers(g, g.input("x", 8, 64), 4, 64)), CHAINED).plan) == [0] * 4


def test_a_long_kernel_for_one_core_leaves_the_other_cores_to_other_lanes():
    g = Graph()
    flat = g.Reshape(g.Softmax(layers(g, g.Softmax(g.input("x", 128, 512)), 1, 512)), np.array([-1]))
    summed = g.Reshape(g.CumSum(flat, np.array(0)), np.array([128, 512]))
    assert lengths(compiled(g.model(g.Softmax(layers(g, g.Softmax(summed), 1, 512))), CHAINED).plan) == [3, 0, 3]


def test_kernels_of_bands_keep_their_own_stages_in_a_chain():
    g = Graph()
    x = g.input("x", 1024, 16)
    for width in (96, 112):
        x = g.Add(x, g.linear(g.Relu(g.linear(x, 16, width)), width, 16))
    model = compiled(g.model(x), CHAINED).plan
    programs = {key: program for key, program in model.programs.items() if program.entry == "fuseline_bands"}
    heads = [line for line in build_chain(programs, CHAINED).program.source.splitlines() if "void stage" in line]
    assert len(heads) == len(set(heads)) == 4


@pytest.fixture(scope="module")
def case():
    g = Graph()
    table = np.random.default_rng(0).standard_normal((50, 256), np.float32)
    x = layers(g, g.Gather(table, g.input("ids", "rows", dtype=np.int64)), 32, 256)
    return Case(g.model(g.Softmax(x)), [{"rows": rows} for rows in (700, 77, 1, 0)], {"ids": integers(0, 50)})


@pytest.mark.parametrize("cores", [2, 7])
def test_lanes_side_by_side_get_the_bits_of_separate_launches(cpu, case, cores, monkeypatch):
    """No core waits for one that has not started, and a failed request leaves no count behind."""
    built, examples = compiled(case.model, cpu.target, **case.options), case.examples()
    target = dataclasses.replace(cpu.target, compute_units=cores)
    built = dataclasses.replace(built, plan=dataclasses.replace(built.plan, target=target))
    with monkeypatch.context() as patch:
        patch.setattr(chaining, "_LEAST_CPU_RUN_BYTES", 1 << 60)
        with Session(built, cpu) as session:
            alone = [session.run(inputs) for inputs, _ in examples]
    for outputs, (_, expected) in zip(alone, examples, strict=True):
        assert_close(outputs, expected, 1e-4)

    def work(session):
        assert session._model.chains
        for first in (0, *[1] * 5):
            with pytest.raises(InvalidInput):
                session.run({"ids": np.arange(60)})
            session.poison()
            np.testing.assert_equal([session.run(inputs) for inputs, _ in examples[first:]], alone[first:])

    with Session(built, cpu) as a, Session(built, cpu) as b, ThreadPoolExecutor(2) as threads:
        list(threads.map(work, (a, b)))
