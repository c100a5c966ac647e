"""A measured size has a bound that is reported and can be set, and a request that outgrows it is told what to do."""

import re

import numpy as np
import pytest

import planner
from planner import InvalidInput, InvalidOptions, Options, Target, UnsupportedModel
from planner.explain.text import plan_text
from planner.plan import steps
from tests.control.cases import CASES, ONE, ZERO, longs
from tests.operators.support import interpret_general, model_of, saved

COUNTING = model_of("(int64 n) => (y) { [count] y = Range(zero, n, one) }", zero=ZERO, one=ONE)
ENDLESS = model_of(
    """(float x, float stop) => (y) {
        [walk] y = Loop("", yes, x) <body = step (int64 i, bool c, float v) => (more, next) {
            next = Add(v, x) more = Less(next, stop)
        }>
    }""",
    yes=np.array(True),
)
COUNTED = model_of(
    """(int64 n) => (y) {
        [walk] y = Loop(n, "", zero) <body = step (int64 i, bool c, int64 v) => (c2, next) {
            c2 = Identity(c) next = Add(v, one)
        }>
    }""",
    zero=ZERO,
    one=ONE,
)
GROWING = model_of(
    """(int64 n, int64[2] x) => (y) {
        [walk] all = Loop(n, "", x) <body = step (int64 i, bool c, int64[?] v) => (c2, next) {
            c2 = Identity(c) next = Concat<axis = 0>(v, x, x)
        }>
        y = ReduceSum<keepdims = 0>(all)
    }"""
)


def advice_in(refusal):
    return Options.parse([re.search(r"(max)=(\S+)$", str(refusal.value)).groups()])


def planned(model, folder, **options):
    return planner.compile_model(saved(model, folder), Options(**options), Target()).plan


def test_bounds_are_derived_or_defaulted_and_reported(tmp_path):
    plan = planned(COUNTING, tmp_path)
    assert plan.bounds == {"count": 4096}
    assert plan.notes == ("count, the length of the range at node 'count', can be 0 to 4096 (a default)",)
    masked = model_of(
        "(bool[n,7] m) => (y) { i = Cast<to = 7>(m) k = ReduceSum<keepdims = 0>(i) [count] y = Range(zero, k, one) }",
        zero=ZERO,
        one=ONE,
    )
    assert planned(masked, tmp_path, max={"n": 10}).bounds == {"n": 10, "count": 70}
    assert planned(masked, tmp_path, max={"n": 10, "count": 9}).bounds == {"n": 10, "count": 9}
    with pytest.raises(InvalidOptions, match=r"'cuont'.*it measures \['count'\]"):
        planned(masked, tmp_path, max={"cuont": 9})


@pytest.mark.parametrize(
    ("model", "feed", "bound", "answer"),
    [
        (COUNTING, {"n": np.array(11)}, "count", list(range(11))),
        (ENDLESS, {"x": np.float32(1), "stop": np.float32(12)}, "walk.trips", 12),
        (COUNTED, {"n": np.array(40)}, "walk.trips", 40),
        (GROWING, {"n": np.array(3), "x": longs(1, 1)}, "walk.size", 14),
    ],
)
def test_the_advice_for_an_outgrown_bound_works(model, feed, bound, answer, tmp_path):
    path = saved(model, tmp_path)
    with pytest.raises(InvalidInput, match=f"over the bound of 8 on {bound}") as refusal:
        planner.interpret(path, Options(max={bound: 8}), feed)
    assert planner.interpret(path, advice_in(refusal), feed)["y"].tolist() == answer


def test_the_caps_of_nested_loops_do_not_multiply(tmp_path, monkeypatch):
    model = model_of(
        """(int64 n) => (y) {
            [outer] y = Loop(n, "", zero) <body = a (int64 i, bool c, int64 v) => (c2, sum) {
                c2 = Identity(c)
                [inner] sum = Loop(n, "", v) <body = b (int64 j, bool d, int64 w) => (d2, next) {
                    d2 = Identity(d) next = Add(w, one)
                }>
            }>
        }""",
        zero=ZERO,
        one=ONE,
    )
    monkeypatch.setattr(steps, "_MOST_NESTED_TRIPS", 20)
    path, feed = saved(model, tmp_path), {"n": np.array(5)}
    with pytest.raises(InvalidInput, match="passes 20 over all trips") as refusal:
        planner.interpret(path, Options(max={"outer/inner.trips": 8}), feed)
    assert planner.interpret(path, advice_in(refusal), feed)["y"] == 25


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("at = NonZero(x) k = Shape<start = 1>(at) y = Expand(x, k)", "must be equal"),
        ("r = Range(zero, n, one) k = Unsqueeze(n, zeros) e = Expand(n, k) y = Add(r, e)", "not be negative"),
        (
            """y = If(c) <
                then_branch = a () => (p) { first = Slice(none, zeros, ones) p = Size(first) },
                else_branch = b () => (q) { q = Identity(zero) }
            >""",
            "must be equal",
        ),
    ],
)
def test_what_the_import_took_for_granted_is_checked(nodes, message, tmp_path):
    """Also where no output reads the tensor in question."""
    text = f"(float[3] x, int64 n, bool c, float[m] none) => (y) {{ {nodes} }}"
    model = model_of(text, zero=ZERO, one=ONE, zeros=longs(0), ones=longs(1))
    feed = {"x": np.float32([1, 0, 1]), "n": np.array(-1), "c": np.array(True), "none": np.float32([])}
    with pytest.raises(InvalidInput, match=message):
        interpret_general(saved(model, tmp_path), [feed])


@pytest.mark.parametrize(
    ("name", "wrong", "message"),
    [
        ("top_k", {"k": longs(21)}, "k at node .* is 21, but can be at most 20"),
        ("top_k", {"k": longs(-1)}, "must not be negative"),
        ("reshape", {"shape": longs(2, 2, 2)}, "must reshape to"),
        ("reshape", {"shape": longs(2**40, 2**40, 1)}, "can be at most"),
        ("expand", {"shape": longs(1, 2, 1)}, "must broadcast to the shape"),
        ("range", {"step": np.array(0)}, "the step must not be 0"),
        ("range", {"stop": np.float32("inf")}, "can be at most"),
        ("slice", {"a": longs(9)}, "lies outside its axis"),
    ],
)
def test_bad_sizes_are_refused(name, wrong, message, tmp_path):
    case = CASES[name]
    with pytest.raises(InvalidInput, match=message):
        planner.interpret(saved(case.model, tmp_path), Options(), case.feeds[0] | wrong)


def test_sizes_of_one_shape_are_bounded_as_a_product(tmp_path):
    model = model_of("(float[64,64] x, int64[3] shape) => (y) { r = Reshape(x, shape) y = Softmax(r) }")
    assert planned(model, tmp_path).workspace_bytes < 4 * 64 * 64 * 4


def test_default_bounds_are_lowered_to_fit_the_workspace(tmp_path):
    model = model_of(
        "(int64 n, float[100000] x) => (y) { [count] r = Range(zero, n, one) f = Cast<to = 1>(r) "
        "c = Unsqueeze(f, axis) y = Mul(c, x) }",
        zero=ZERO,
        one=ONE,
        axis=longs(1),
    )
    assert planned(model, tmp_path).bounds == {"count": 2048}


def test_requests_merge_only_if_no_answer_needs_a_measurement(tmp_path):
    text = "(float[n,3] x) => (%s) { y = Relu(x) at = NonZero(x) }"
    assert planned(model_of(text % "y"), tmp_path).batching is not None
    assert planned(model_of(text % "y, at"), tmp_path).batching is None


@pytest.mark.parametrize(("last", "has_steps"), [("MatMul(r, w)", False), ("Neg(r)", True)])
def test_a_branch_that_the_rest_of_the_graph_rules_out_costs_no_steps(last, has_steps, tmp_path):
    text = f"""(float[n,4] x) => (y) {{
        size = Size(x) some = Greater(size, zero)
        r = If(some) <then_branch = a () => (p) {{ p = Relu(x) }}, else_branch = b () => (q) {{
            q = Concat<axis = 1>(x, x)
        }}>
        y = {last}
    }}"""
    plan = planned(model_of(text, zero=ZERO, w=np.eye(4, dtype=np.float32)), tmp_path)
    assert (plan.batching is None) == has_steps


def test_independent_sizes_are_measured_at_one_wait(tmp_path):
    model = model_of("(bool[4] a, bool[4] b) => (y) { p = NonZero(a) q = NonZero(b) y = Concat<axis = 1>(p, q) }")
    assert plan_text(planned(model, tmp_path)).count("and measure") == 1


def test_what_needs_a_constant_names_the_input_to_fix(tmp_path):
    model = model_of(
        """(bool[4] m, float x) => (y, z) {
            at = NonZero(m) parts = SplitToSequence<axis = 1>(at) y = SequenceLength(parts) z = Neg(x)
        }"""
    )
    with pytest.raises(UnsupportedModel, match="fix=m:"):
        planned(model, tmp_path)
    planned(model, tmp_path, fix={"m": (1, 0, 1, 1)})


def test_a_sequence_cannot_be_an_output(tmp_path):
    with pytest.raises(UnsupportedModel, match="output 'y': it is a sequence"):
        planned(model_of("(float[2] x) => (y) { y = SequenceConstruct(x, x) }"), tmp_path)


def test_a_merged_decoder_takes_any_cache_at_first_and_keeps_to_its_position_table(tmp_path):
    positions = "r{0} = Range(zero, {1}, one) p{0} = Gather(table, r{0}) t{0} = ReduceSum(p{0}) y{0} = Add({2}, t{0})"
    model = model_of(
        f"""(float[n,length] x, float[n,length] cache, bool use_cache) => (y) {{
            y = If(use_cache) <
                then_branch = a () => (y1) {{
                    s1 = Shape(x) l1 = Gather(s1, one) s = Shape(cache) l = Gather(s, one) total = Add(l, l1)
                    {positions.format(1, "total", "cache")}
                }},
                else_branch = b () => (y2) {{ s2 = Shape(x) l2 = Gather(s2, one) {positions.format(2, "l2", "x")} }}
            >
        }}""",
        zero=ZERO,
        one=ONE,
        table=np.arange(40, dtype=np.float32) / 2,
    )
    plan = planned(model, tmp_path)
    assert plan.bounds["length"] == 40
    dims = plan.bind({"x": (1, 9), "cache": (1, 0), "use_cache": ()})
    assert (dims["length"], dims["past_length"], plan.select(dims)) == (9, 0, 0)


def test_a_size_keeps_its_shared_bound_wherever_else_it_is_used(tmp_path):
    """AffineGrid's function fills a shape from `size`, counts up to each of its sizes, and reshapes to them."""
    model = model_of("(float[2,3,4] theta, int64[5] size) => (y) { y = AffineGrid(theta, size) }", 20)
    assert planned(model, tmp_path).workspace_bytes < 1 << 30


def test_defaults_are_lowered_for_a_tensor_that_has_only_the_last_of_the_sizes_under_one_bound(tmp_path):
    plan = planner.compile_model(saved(CASES["expand"].model, tmp_path), Options(), planner.Target()).plan
    assert plan.workspace_bytes <= 1 << 30
