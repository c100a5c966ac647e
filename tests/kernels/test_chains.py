"""Short kernels that share a launch. Without an NVIDIA card, chains are formed and compiled; with one, they run."""

import asyncio
import dataclasses
import json
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from gpu_runtime import Session
from gpu_runtime.drivers.cache import DiskCache
from gpu_runtime.engine import chaining
from gpu_runtime.engine.chaining import chains_for
from gpu_runtime.engine.dispatch import Dispatcher
from gpu_runtime.engine.model import Model
from gpu_runtime.tuning.tuner import Tuner
from planner import InvalidInput
from planner.kernels import variants
from planner.kernels.chain import ChainStep, build_chain, fit_one_chain
from tests.kernels import each_skeleton
from tests.kernels.cases import CASES, SEQUENCES, Case, integers
from tests.kernels.compare import assert_close, check
from tests.kernels.launches import launches
from tests.kernels.nvidia import HOPPER, check_every_variant, open_card
from tests.kernels.patches import joined_whatever_it_costs
from tests.planner import layers
from tests.planner.graphs import Graph, compiled, run_kernels
from tests.runtime.rig import Rig

CHAINED = dataclasses.replace(HOPPER, slow_launches=True)


def deep_encoder(count=14):
    """More kernels than one table holds."""
    return Case(layers.encoder(count, positions=77), SEQUENCES, {"ids": integers(-50, 50), "mask": integers(0, 2)})


@pytest.mark.usefixtures("default_variants")
def test_a_small_model_takes_as_few_launches_as_its_tables_allow():
    case = deep_encoder()
    model = compiled(case.model, CHAINED, **case.options).plan
    for dims in case.shapes:
        (chain, first), (_, rest) = launches(model, dims)
        assert (len(first), len(rest)) == (chain.capacity, 1 + 7 * 14 - chain.capacity)


def test_long_kernels_keep_their_own_launches():
    g = Graph()
    x = g.input("x", "batch", 64)
    for depth, width in (*[(64, 64)] * 3, (64, 16384), (16384, 64), *[(64, 64)] * 3):
        x = g.Relu(g.linear(x, depth, width))
    with joined_whatever_it_costs(-1):
        model = compiled(g.model(x), CHAINED, precision="fp16", max={"batch": 4096}).plan
    assert [len(steps) for _, steps in launches(model, {"batch": 1})] == [8]
    assert [(bool(chain), len(steps)) for chain, steps in launches(model, {"batch": 4096})] == [
        (True, 3),
        (False, 1),
        (False, 1),
        (True, 3),
    ]


@pytest.mark.parametrize(("limit", "value"), [("_MOST_MEMBERS", 4), ("_MOST_CHARACTERS", 20_000)])
@pytest.mark.usefixtures("default_variants")
def test_a_stretch_of_much_code_is_cut_into_several_chains(limit, value, monkeypatch):
    g = Graph()
    x = g.input("x", 8, 16)
    for width in range(16, 16 * 11, 16):
        x = g.Relu(g.linear(x, width, width + 16))
    model = compiled(g.model(x), CHAINED, precision="fp16").plan
    assert len(launches(model, {})) == 1
    monkeypatch.setattr(chaining, limit, value)
    assert 1 < sum(chain is not None for chain, _ in launches(model, {})) < 5


@pytest.mark.parametrize("change", [{"slow_launches": False}, {"capability": 0}, {"capability": 61}])
@pytest.mark.usefixtures("default_variants")
def test_other_targets_have_no_chains(change):
    case = CASES["encoder"]()
    model = compiled(case.model, dataclasses.replace(CHAINED, **change), **case.options).plan
    assert not any(chain for chain, _ in launches(model, case.shapes[0]))


@pytest.mark.parametrize(("lead", "stays_in_chain"), [(2e-6, True), (6e-6, False)])
def test_the_tuner_breaks_a_chain_only_for_a_gain_that_pays_for_the_launches(lead, stays_in_chain, tmp_path):
    g = Graph()
    x = g.Relu(g.linear(g.input("x", 4096, 384), 384, 384))
    x = g.linear(g.Gelu(g.linear(x, 384, 1536)), 1536, 384)
    plan = compiled(g.model(x), CHAINED, precision="fp16").plan
    device = SimpleNamespace(target=CHAINED, timing_noise=0.0, measurements=DiskCache(tmp_path / "devices/d/timings"))
    model = Model(device, plan)
    (contest,) = (c for c in Tuner(model, None)._contests if "Gelu" in c.kernel.ops)
    fits = [fit_one_chain([plan.programs[way.program]], CHAINED) for way in contest.kernel.variants]
    assert set(fits) == {True, False}
    device.measurements.write(contest.key, json.dumps([15e-6 - lead * (not fit) for fit in fits]).encode())
    Tuner(model, None)
    (winner,) = model.dispatchers[0].winners[contest.positions[0]]
    assert fits[winner] == stays_in_chain


def test_the_tuner_keeps_to_variants_that_fit_one_chain_together(tmp_path):
    g = Graph()
    x = g.input("x", 1, 197, 768)
    plan = compiled(g.model(g.linear(layers.attention(g, x, None, 12, 64), 768, 768)), CHAINED, precision="fp16").plan
    device = SimpleNamespace(target=CHAINED, timing_noise=0.0, measurements=DiskCache(tmp_path / "devices/d/timings"))
    model = Model(device, plan)
    (dispatcher,) = model.dispatchers

    def chosen():
        return [plan.programs[dispatch.program] for dispatch in dispatcher.dispatches({})]

    assert all(fit_one_chain([program], CHAINED) for program in chosen()) and not fit_one_chain(chosen(), CHAINED)
    for contest in Tuner(model, None)._contests:
        device.measurements.write(contest.key, json.dumps([10e-6] * len(contest.dispatches)).encode())
    Tuner(model, None)
    assert fit_one_chain(chosen(), CHAINED)


@pytest.mark.usefixtures("default_variants")
def test_a_table_deals_each_group_into_one_ticket():
    case = CASES["encoder"]()
    model = compiled(case.model, CHAINED, **case.options).plan
    chain = chains_for(model, [Dispatcher(model.general)])[0]
    last, counts = list(chain.members)[-1], (1, 132, 133, 1000)
    words = np.frombuffer(chain.table([ChainStep(last, count, (0, 1 << 34), (-1,)) for count in counts]), np.int32)
    assert words.nbytes <= 4096 - 4 * 16
    assert words[0] == 1 + 132 + 67 + 125
    assert words[1:].reshape(chain.capacity, -1)[:4, :7].tolist() == [
        [end, len(chain.members) - 1, count, share, 0, 1 << 27, -1]
        for end, count, share in zip((1, 133, 200, 325), counts, (1, 1, 2, 8), strict=True)
    ]


@pytest.mark.parametrize("name", ["encoder", "inverted_residual", "scan_sort_and_scatter", "recurrent_layer"])
@pytest.mark.parametrize(("capability", "precision"), [(90, "fp16"), (80, "tf32"), (75, "fp32")])
@pytest.mark.usefixtures("default_variants")
def test_chains_compile_with_nvrtc(capability, precision, name):
    nvrtc = pytest.importorskip("gpu_runtime.drivers.nvrtc")
    case, target = CASES[name](), dataclasses.replace(CHAINED, capability=capability)
    model = compiled(case.model, target, precision=precision, **case.options).plan
    keys = [
        model.general.kernels[p].variants[chosen[0]].program for p, chosen in Dispatcher(model.general).winners.items()
    ]
    chain = build_chain({key: model.programs[key] for key in keys}, target)
    log = nvrtc.compile_cuda(chain.program.source, nvrtc.architecture_of(capability)).log
    assert "Potential Performance Loss" not in log


def test_each_skeleton_that_fits_a_chain_compiles_in_one():
    nvrtc = pytest.importorskip("gpu_runtime.drivers.nvrtc")
    found = {}
    for run in each_skeleton.RUNS:
        if re.search("split|parts", run.label):  # These forms need clusters, which chains lack.
            continue
        built, choose, _ = each_skeleton.prepare(run, CHAINED)
        for kernel in run_kernels(built.plan.general):
            program = built.plan.programs[kernel.variants[choose(kernel)].program]
            if fit_one_chain([program], CHAINED):
                found.setdefault(program.entry, program)
    assert "fuseline_contraction_narrow" in found
    for entry, program in found.items():
        nvrtc.compile_cuda(build_chain({entry: program}, CHAINED).program.source, "sm_90a")


def test_the_copy_engine_reads_only_after_its_fences(monkeypatch):
    nvrtc = pytest.importorskip("gpu_runtime.drivers.nvrtc")
    case = CASES["products_of_whole_lines"]()
    monkeypatch.setattr(variants, "SHORT_LIST", 20)
    programs = compiled(case.model, CHAINED, precision="fp16", **case.options).plan.programs
    key = next(key for key, p in programs.items() if len(p.maps) == 2 and fit_one_chain([p], CHAINED))
    source = build_chain({key: programs[key]}, CHAINED).program.source
    nvrtc.compile_cuda(source, "sm_90a")
    assert re.search(r'#define ORDER_BULK_READS\(\) asm volatile\("fence\.proxy\.async\.global;', source)
    order = (
        r"fence\.proxy\.tensormap::generic\.acquire",
        r"cp\.async\.bulk\.commit_group; cp\.async\.bulk\.wait_group\.read 0",
        r"copy_box_5\(",
        r"AWAIT_INPUTS\(\);",
        r"ORDER_BULK_READS\(\);",
        r"copy_box_2\(",
    )
    assert re.search(".*?".join(order), programs[key].parts.body, re.DOTALL)


def test_kernels_run_one_by_one_where_their_chain_does_not_build(cpu, caplog):
    g = Graph()
    pooled = g.MaxPool(g.input("x", 1, 4, 9, 9), kernel_shape=[3, 3])
    case = Case(g.model(g.MaxPool(g.AveragePool(pooled, kernel_shape=[2, 2]), kernel_shape=[2, 2])))
    target = dataclasses.replace(cpu.target, kind="gpu", capability=75, slow_launches=True)
    check(cpu, target, case.model, case.examples())
    assert "dropped a chain of kernels" in caplog.text


def run_with(device, target, case):
    with Session(compiled(case.model, target, precision="fp16", **case.options), device) as session:
        outputs = []
        for inputs, expected in case.examples():
            session.poison()
            outputs.append(session.run(inputs))
            assert_close(outputs[-1], expected, 2e-2)
        return outputs, len(session._model.chains)


@pytest.mark.gpu
@pytest.mark.parametrize("driver", ["cuda", "opencl"])
@pytest.mark.parametrize("blocks", [3, 132, 5000])
def test_a_chain_gives_the_same_bits_with_any_number_of_blocks(driver, blocks, monkeypatch):
    """No card holds 5,000 of its blocks at once."""
    (device, target), case = open_card(driver, "chained"), deep_encoder()
    target = dataclasses.replace(target, compute_units=blocks)
    chained, count = run_with(device, target, case)
    monkeypatch.setattr("gpu_runtime.engine.model.chains_for", lambda *_: [])
    alone, none = run_with(device, target, case)
    assert count > none == 0
    np.testing.assert_equal(chained, alone)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["encoder", "stem_and_pool", "attention_across_two_sequences"])
@pytest.mark.parametrize(("target", "precision"), [("ampere", "fp16"), ("turing", "fp32")])
def test_chains_of_earlier_cards(target, precision, name):
    check_every_variant(open_card("opencl", target), name, precision)


@pytest.mark.gpu
def test_lanes_run_chains_side_by_side_and_go_on_after_a_bad_index():
    (device, target), case = open_card("opencl"), deep_encoder()
    built, examples = compiled(case.model, target, precision="fp16", **case.options), case.examples()

    def work(session):
        firsts = [session.run(inputs) for inputs, _ in examples]
        for _ in range(200):
            with pytest.raises(InvalidInput):
                session.run(examples[0][0] | {"ids": examples[0][0]["ids"] + 1000})
            np.testing.assert_equal([session.run(inputs) for inputs, _ in examples], firsts)
        assert_close(firsts[0], examples[0][1], 2e-2)

    with Session(built, device) as a, Session(built, device) as b, Session(built, device) as c:
        list(ThreadPoolExecutor(3).map(work, (a, b, c)))


@pytest.mark.gpu
def test_a_worker_serves_new_shapes_from_chains_without_compiling(tmp_path):
    (device, _), case = open_card("opencl"), deep_encoder(2)
    case.shapes = [{"batch": 1 + length % 3, "length": length} for length in range(77, 27, -1)]

    async def serve():
        async with Rig(tmp_path, tmp_path / "cache", devices=(device.spec,)) as rig:
            plan = await rig.load_compiled("m", compiled(case.model, rig.target, **case.options))
            assert rig.target.chains
            before, examples = await rig.status(), case.examples()
            answers = await asyncio.gather(*(rig.client.infer("m", plan, inputs) for inputs, _ in examples))
            for answer, (_, expected) in zip(answers, examples, strict=True):
                assert_close(answer.outputs, expected, 3e-3)
            after = await rig.status()
            assert (after.compilations, after.allocations) == (before.compilations, before.allocations)

    asyncio.run(serve())
