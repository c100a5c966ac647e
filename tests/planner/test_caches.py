"""When a cache grows in place, within what bounds, and what the checker makes of a plan that misuses one."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from planner import InvalidOptions, Target
from planner.errors import UnsafePlan
from planner.explain import plan_html, plan_json, plan_text
from planner.plan import Argument, Placement
from planner.plan.check import check_plan
from planner.plan.formula import evaluate
from tests.kernels.nvidia import AMPERE
from tests.planner.decoders import (
    DECODERS,
    END,
    POSITIONS,
    WORDS,
    Decoder,
    for_sequences,
    gpt2,
    in_halves,
    llama,
    operator,
)
from tests.planner.graphs import CPU, Graph, compiled, planned, run_kernels, stored

KEYS, VALUES = "present.0.key", "present.0.value"


def users(plan, name):
    return [(k.skeleton, a.writes) for k in run_kernels(plan) for a in k.arguments if a.tensor == name]


@pytest.fixture(scope="module")
def model():
    return for_sequences(gpt2(), sequences=3).plan


def test_the_product_stores_into_the_cache_and_attention_reads_it(model):
    plan = model.general
    assert [port.name for port in (*model.inputs, *model.outputs)] == ["ids", "hidden", "logits"]
    assert (model.plans, model.state.carried, plan.requirements) == ((plan,), (), ())
    assert [cache.tensor for cache in model.state.caches] == [KEYS, VALUES, "present.1.key", "present.1.value"]
    for cache in model.state.caches:
        assert users(plan, cache.tensor) == [("contraction", True), ("attention", False)]
        assert plan.placements[cache.tensor].shape == (3, 2, POSITIONS, 16)
    assert model.state.bytes == plan.memory.state == 4 * 3 * 2 * POSITIONS * 16 * 4


def test_a_model_that_also_takes_plain_requests_keeps_its_ports():
    model = compiled(gpt2(), max={"length": 8, "past": 8}).plan
    assert (len(model.state.carried), model.state.caches, model.general.memory.state) == (4, (), 0)


@pytest.mark.parametrize(("name", "positions"), [("llama", 2048), ("gpt2", POSITIONS), ("other_readers", POSITIONS)])
def test_the_longest_sequence_is_what_the_graph_allows(name, positions):
    model = for_sequences(DECODERS[name]()).plan
    assert (model.state.most_positions, model.state.slots, model.packing.most_rows) == (positions, 64, 64)
    assert model.packing.most_tokens == 2 * model.bounds["length"] == 2 * min(positions, 256)
    assert ("limited by the graph" in model.notes[-1]) == (positions == POSITIONS)


def test_the_workspace_does_not_grow_with_the_longest_sequence():
    short, long = (for_sequences(llama(), max={"past": n}, sequences=2).plan for n in (512, 32768))
    assert long.state.bytes == 64 * short.state.bytes
    assert long.workspace_bytes == short.workspace_bytes


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", "float16"), ("tf32", "tfloat32"), ("fp32", "float32")])
@pytest.mark.usefixtures("default_variants")
def test_a_cache_has_the_precisions_type(precision, dtype):
    plan = for_sequences(operator(), AMPERE, precision=precision, sequences=2).plan.general
    assert {tensor.dtype for tensor in stored(plan, "state")} == {dtype}


@pytest.mark.usefixtures("default_variants")
def test_a_cache_in_the_files_own_narrow_type_keeps_it():
    plan = for_sequences(in_halves(), AMPERE, sequences=2).plan.general
    assert {tensor.dtype for tensor in stored(plan, "state")} == {"float16"}
    assert users(plan, KEYS) == [("contraction", True), ("attention", False)]


def test_rotations_take_one_kernel_in_a_layer():
    """That of the keys, which also appends them."""
    two, three = (run_kernels(for_sequences(llama(pasts=["past"] * n)).plan.general) for n in (2, 3))
    added = Counter(kernel.skeleton for kernel in three) - Counter(kernel.skeleton for kernel in two)
    assert added == {"contraction": 2, "loop": 1, "attention": 1}


def test_slots_and_positions_give_way_to_the_devices_buffers():
    one = 2 * 2048 * 8 * 4
    target = Target(max_buffer_bytes=5 * one + 1024)
    model = for_sequences(llama(), target).plan
    assert (model.state.slots, model.state.most_positions) == (5, 2048)
    assert [model.general.address(cache.tensor)[1] for cache in model.state.caches] == [
        n * target.max_buffer_bytes for n in range(4)
    ]
    assert for_sequences(llama(), target, sequences=10).plan.state.most_positions == 1024
    with pytest.raises(InvalidOptions, match="use sequences=5 or fewer, or a lower max on past_key_values"):
        for_sequences(llama(), target, sequences=6, max={"past": 2048})


def test_a_memory_budget_lowers_the_defaults():
    model = for_sequences(llama(), Target(workspace_limit=300_000)).plan
    assert model.state.caches and model.state.bytes + model.workspace_bytes <= 300_000


def test_the_longest_sequence_has_a_limit():
    with pytest.raises(InvalidOptions, match=r"use max=past_key_values.0.key.2:1048576 or less"):
        for_sequences(gpt2(), max={"past": 2**20 + 1})
    assert for_sequences(gpt2(), max={"past_key_values.0.key.2": 2**20}).plan.state.most_positions == POSITIONS


def spoiled(kind):
    d = Decoder(pasts=("past",))
    g, ((keys, values),) = d.g, d.pasts
    query, key, value = d.projected(d.words)
    if kind == "prepended":
        d.presents.append(key := g.Concat(key, keys, axis=2, name=KEYS))
    elif kind == "decayed":
        d.presents.append(key := g.Concat(g.Mul(keys, 0.5), key, axis=2, name=KEYS))
    elif kind == "reversed":
        past = g.Gather(g.Shape(keys), 2)
        backwards = g.Gather(keys, g.Sub(g.Sub(past, 1), g.Range(0, past, 1)), axis=2)
        d.presents.append(key := g.Concat(backwards, key, axis=2, name=KEYS))
    elif kind == "windowed":
        d.presents.append(g.Slice(key := g.Concat(keys, key, axis=2), [-8], [END], [2], name=KEYS))
    else:
        key = d.append(keys, key)
    value = d.append(values, value)
    if kind == "read apart":
        query = g.Add(query, g.ReduceSum(keys, [1, 2], name="apart"))
    elif kind == "in pairs":
        query = g.Add(query, g.ReduceMax(g.Reshape(g.Cast(d.ones(), to=1), [0, -1, 2], name="pairs"), keepdims=0))
    elif kind == "scanned":
        value = g.CumSum(value, 2, name="scan")
    mask = g.Unsqueeze(g.input("mask", "batch", "past + length"), [1, 2]) if kind == "masked" else 0.0
    return d.model(d.mixed(d.words, d.attend(query, key, value, lambda scores: g.Add(scores, mask))))


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        *((kind, f"node '{KEYS}' (Concat) does not give") for kind in ("prepended", "decayed", "reversed")),
        ("windowed", f"node '{KEYS}' (Slice) does not give"),
        ("read apart", "node 'apart' (ReduceSum) reads 'past_key_values.0.key' itself"),
        ("scanned", "node 'scan' (CumSum) has a result of"),
        ("in pairs", "at node 'pairs'"),
        ("masked", "input 'mask' is not one value for each token"),
    ],
)
def test_what_is_no_plain_append_is_carried_by_copies(kind, reason):
    model = for_sequences(spoiled(kind), max={"batch": 2, "length": 8, "past": 16}).plan
    assert (len(model.state.carried), model.state.caches, model.extra) == (2, (), ())
    assert any("do not grow in place" in note and reason in note for note in model.notes), model.notes


def test_the_same_graph_unspoiled_grows_in_place():
    assert for_sequences(spoiled(None), max={"batch": 2, "length": 8, "past": 16}).plan.state.caches


def test_the_logits_are_computed_only_at_each_rows_last_position(model):
    sizes = model.packing.sizes([30, 1, 9])
    assert evaluate(run_kernels(model.general)[-1].flops, sizes) == 2 * 3 * 32 * WORDS


@pytest.mark.parametrize(("others", "positions"), [((), 1), ((-2,), 50), ((0,), 50)])
def test_a_product_that_is_read_elsewhere_is_computed_everywhere(others, positions):
    g = Graph()
    logits = g.Tanh(g.linear(g.input("x", 2, "length", 32), 32, 64))
    plan = planned(g.model(*(g.Gather(logits, np.int64(at), axis=1) for at in (-1, *others))))
    (product,) = [kernel for kernel in run_kernels(plan) if kernel.skeleton == "contraction"]
    assert evaluate(product.flops, {"length": 50}) == 2 * 2 * positions * 32 * 64


def test_the_plan_shows_the_caches(model):
    data, size = plan_json(model), 2 * POSITIONS * 16 * 4
    assert data["memory"]["state"] == 12 * size
    assert (data["state"]["slots"], data["state"]["positions"]) == (3, POSITIONS)
    assert data["state"]["tensors"][0] == {
        "input": "past_key_values.0.key",
        "output": KEYS,
        "in_place": True,
        "bytes": size,
    }
    assert [tensor["name"] for tensor in data["tensors"] if tensor["memory"] == "state"][:2] == [KEYS, VALUES]
    for shown in (plan_text(model), plan_html(model)):
        assert f"3 slots of {POSITIONS} positions" in shown and f"grows in place into {KEYS}" in shown


def placed(plan, name, **changes):
    return replace(plan, tensors=tuple(replace(t, **changes) if t.name == name else t for t in plan.tensors))


def with_arguments(plan, skeleton, change):
    """Those of the first such kernel."""
    chosen = next(kernel for kernel in run_kernels(plan) if kernel.skeleton == skeleton)
    arguments = tuple(change(chosen.arguments))
    return replace(plan, kernels=tuple(replace(k, arguments=arguments) if k is chosen else k for k in plan.kernels))


def without(name):
    return lambda arguments: (argument for argument in arguments if argument.tensor != name)


def also(*added):
    return lambda arguments: (*arguments, *added)


def appended_twice(arguments):
    return (*without(KEYS)(arguments), Argument(KEYS, True))


CORRUPTIONS = {
    "reads 'present.1.key' before": lambda p: with_arguments(p, "attention", also(Argument("present.1.key"))),
    "2 kernels append": lambda p: with_arguments(p, "attention", appended_twice),
    "0 kernels append": lambda p: with_arguments(p, "contraction", without(KEYS)),
    "k1 uses the cache": lambda p: with_arguments(p, "contraction", without("#pasts")),
    "k2 uses the cache": lambda p: with_arguments(p, "attention", without("#slots")),
    "overlap in the state region": lambda p: placed(p, "present.1.value", offset=0),
    "ends outside state memory": lambda p: placed(p, KEYS, offset=p.memory.state),
    "writes the weight": lambda p: placed(p, KEYS, memory="persistent", offset=0, bytes=64),
    "no slot for each row": lambda p: replace(p, packing=replace(p.packing, most_rows=4)),
    "with tables of slots and pasts": lambda p: replace(p, packing=replace(p.packing, pasts=None)),
    "alias of a cache": lambda p: replace(p, tensors=(*p.tensors, Placement("view", "alias", bytes=4, alias_of=KEYS))),
    "which is in state memory": lambda p: replace(p, outputs=(replace(p.outputs[0], tensor=KEYS),)),
}


@pytest.mark.parametrize("fault", CORRUPTIONS)
def test_the_checker_refuses_a_plan_that_misuses_a_cache(model, fault):
    check_plan(model.general, CPU)
    with pytest.raises(UnsafePlan, match=fault):
        check_plan(CORRUPTIONS[fault](model.general), CPU)
