"""A refusal names every blocker, and doing just what it says makes the model, or the request, work."""

import re
from dataclasses import replace

import numpy as np
import pytest

from planner import InvalidInput, InvalidModel, Options, PlannerError, UnsupportedModel
from tests.operators.support import model_of, normal
from tests.planner import layers
from tests.planner.extra_models import CROSS, decoder, detector, ranker
from tests.planner.graphs import CPU, chosen, compiled

AXES = """(float[n,3,4] x, int64[1] first, int64[2] then) => (y) {
    [sum] s = ReduceSum(x, first) [mean] y = ReduceMean(s, then)
}"""
SPLIT = "(float[n,m,k] x) => (y) { s = Shape(x) f = Slice(s, zero, one) a = Mod(f, two) %s }"
"""The axis `a` depends on the size n."""
NUMBERS = {"zero": [0], "one": [1], "two": [2], "three": [3]}


def refusal(call, *arguments, kind=PlannerError, **options):
    with pytest.raises(kind) as caught:
        call(*arguments, **options)
    return str(caught.value)


def oddly_named(model):
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "Min(512, length)"
    return model


def advised(message, options=None, **values):
    """The options in a message, on top of those given. `values` fill in its placeholders."""
    pairs = [
        (option, re.sub(r"([^,:]+):(VALUE|SIZE)", lambda item: f"{item[1]}:{values[item[1]]}", text))
        for option, text in re.findall(r"\b(max|hot|fix)=([^\s;]+)", message)
    ]
    return vars(Options(**options or {}).changed(pairs, {})) if pairs else None


@pytest.mark.parametrize(
    ("model", "values", "named"),
    [
        (oddly_named(model_of(SPLIT % "y = ReduceSum(x, a)", **NUMBERS)), {"x.0": 3}, ["'Min(512, length)'"]),
        (model_of(AXES), {"first": "1", "then": "0,2"}, ["'sum'", "'mean'", "input 'then'"]),
        (model_of(SPLIT % "[sum] y = ReduceSum(x, a)", **NUMBERS), {"n": 3}, ["'sum'", "variable size 'n'"]),
        (
            model_of(
                SPLIT % "t = ReduceSum(x, a) g = Slice(s, two, three) b = Mod(g, two) y = ReduceMax(t, b)", **NUMBERS
            ),
            {"n": 3, "k": 4},
            ["ReduceSum", "ReduceMax", "variable size 'k'"],
        ),
        (
            model_of(SPLIT.replace("x)", "x, int64[1] b)", 1) % "t = ReduceSum(x, a) y = ReduceMax(t, b)", **NUMBERS),
            {"n": 3, "b": 2},
            ["variable size 'n'", "input 'b'"],
        ),
    ],
)
def test_the_options_that_a_refusal_names_are_all_that_is_needed(model, values, named):
    message = refusal(compiled, model)
    assert all(part in message for part in named), message
    options = advised(message, **values)
    assert {*options["fix"], *(name for sizes in options["hot"] for name in sizes)} == values.keys()
    assert compiled(model, **options)


@pytest.mark.parametrize(
    "text",
    [
        "(int64[1] x) => (y) { y = ReduceSum(w, x) }",
        "(int64[1] x, int64[1] z) => (y) { s = ReduceSum(w, x) y = ReduceSum(s, z) }",
        "(float[n,3] x, float[n] z) => (y, u) { f = Flatten<axis=0>(x) m = ArgMax<axis=1, keepdims=0>(f)"
        " y = ReduceSum(w, m) u = Relu(z) }",
    ],
)
def test_fix_is_not_advised_for_a_models_data(text):
    message = refusal(compiled, model_of(text, w=normal(2, 2)))
    assert "depends on the values of input 'x'" in message and not advised(message)


def test_what_hides_behind_a_refused_node_is_named_too():
    text = """(float[n,4] x) => (y, z) {
        [first] c = local.Mystery(x)
        y = If(c) <
            then_branch = a () => (p) { [second] p = local.Enigma(x) },
            else_branch = b () => (q) { [third] q = Cast<to = 14>(c) }
        >
        [fourth] z = Relu<slope = 2.0>(c)
    }"""
    message = refusal(compiled, model_of(text))
    assert all(name in message for name in ("first", "second", "third", "complex64", "fourth", "slope")), message


def test_hot_is_not_advised_if_it_would_only_uncover_another_blocker():
    model = model_of(SPLIT % 't = ReduceSum(x, a) [last] y = Gelu<approximate = "fast">(t)', **NUMBERS)
    message = refusal(compiled, model)
    assert "variable size 'n'" in message and "'last'" in message and "hot" not in message


def test_a_malformed_node_does_not_hide_those_refused_before_it():
    message = refusal(
        compiled, model_of("(float[2,3] x) => (y, z) { y = local.Mystery(x) z = MatMul(x, x) }"), kind=InvalidModel
    )
    assert "Mystery" in message and "must be equal" in message


@pytest.mark.parametrize(
    ("model", "options", "shapes"),
    [
        (layers.encoder(positions=512), {"max": {"length": 16}}, {"ids": (40, 300), "mask": (40, 300)}),
        (detector(channels=512), {}, {"x": (1, 3, 3000, 1000)}),
        (decoder(), {"max": {"past": 64}}, {"x": (1, 1, 4), "cache": (1, 99, 4), "mask": (1, 100, 1)}),
        (oddly_named(model_of("(float[n] x) => (y) { y = Softmax(x) }")), {"max": {"x.0": 4}}, {"x": (9,)}),
        (ranker(), {}, {"x": (1, 4), "d": (9000, 4)}),
        (model_of(CROSS), {"max": {"time": 16}}, {"x": (1, 20, 4), "m": (1, 30, 4)}),
        (model_of("(float[batch,4] x) => (y) { y = Softmax<axis = 0>(x) }"), {}, {"x": (33, 4)}),
        (model_of(SPLIT % "y = ReduceSum(x, a)", **NUMBERS), {"hot": ({"n": 3},)}, {"x": (4, 2, 2)}),
        (model_of(SPLIT % "y = ReduceSum(x, a)", **NUMBERS), {"hot": ({"n": 3},), "max": {"n": 8}}, {"x": (40, 2, 2)}),
    ],
)
def test_the_options_that_a_refused_request_is_given_let_it_run(model, options, shapes):
    message = refusal(chosen, compiled(model, **options).plan, kind=InvalidInput, **shapes)
    plan = compiled(model, **advised(message, options)).plan
    dims = plan.bind(shapes)
    if rows := plan.most_rows(dims):
        dims[plan.batching.symbol] = min(dims[plan.batching.symbol], rows)
    plan.select(dims)


def test_max_is_not_advised_beyond_what_the_graph_allows():
    for options in ({}, {"max": {"length": 16}}):
        plan = compiled(layers.encoder(positions=512), **options).plan
        message = refusal(chosen, plan, ids=(1, 513), mask=(1, 513))
        assert "at most 512" in message and not advised(message)
    text = """(float[1,n] x, float[1,m] z) => (y) {
        c = Concat<axis = 1>(x, z) s = Shape<start = 1>(c) p = Slice(t, zero, s) y = Add(c, p)
    }"""
    plan = compiled(model_of(text, t=normal(100), zero=np.array([0])), max={"n": 8, "m": 8}).plan
    assert advised(refusal(chosen, plan, x=(1, 50), z=(1, 50)))
    assert not advised(refusal(chosen, plan, x=(1, 50), z=(1, 51)))


def test_defaults_give_way_to_the_largest_buffer_and_then_bounds_that_fit_are_named():
    small = replace(CPU, max_buffer_bytes=16 << 20)
    assert compiled(detector(), small, max={"height": 800, "width": 800}).plan.bounds["batch"] == 1
    options = {"max": {"height": 4000, "width": 4000}}
    message = refusal(compiled, detector(), small, kind=UnsupportedModel, **options)
    assert compiled(detector(), small, **advised(message, options))
