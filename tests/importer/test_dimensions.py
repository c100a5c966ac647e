"""What the graph reveals about its symbols."""

import numpy as np
import pytest

from planner import InvalidInput, InvalidModel, Options
from planner.importer import known_values
from planner.importer.lowering import NeedsFixedShapes
from planner.ir.expr import walk
from tests.operators.support import Example, between, imported, model_of, normal, run_kernels, saved


def bounds_of(folder, text, options=None, **weights):
    _, dimensions = imported(saved(model_of(text, **weights), folder), options)
    return {name: (bounds.low, bounds.high) for name, bounds in dimensions.bounds.items()}


def test_a_position_table_limits_the_length_and_a_window_sets_its_least(tmp_path):
    text = """(float[batch,4,length] x) => (y, z) {
        size = Shape<start = 2>(x) stop = Squeeze(size) positions = Range(zero, stop, one)
        y = Gather(table, positions)
        z = MaxPool<kernel_shape = [5]>(x)
    }"""
    weights = {"zero": np.array(0), "one": np.array(1), "table": normal(77, 4)}
    assert bounds_of(tmp_path, text, **weights) == {"batch": (0, 32), "length": (5, 77)}


def test_a_default_bound_grows_to_what_the_graph_needs_but_a_given_one_does_not(tmp_path):
    text = "(float[batch,features,frames] x) => (y) { c = Conv<strides = [2]>(x, w) y = Add(c, positions) }"
    weights = {"w": normal(2, 80, 2), "positions": normal(1500)}
    assert bounds_of(tmp_path, text, **weights) == {"batch": (0, 32), "features": (80, 80), "frames": (3000, 3001)}
    with pytest.raises(InvalidModel, match="must be equal"):
        bounds_of(tmp_path, text, Options(max={"frames": 100}), **weights)


def test_two_names_for_one_axis_become_one_symbol(tmp_path):
    assert bounds_of(tmp_path, "(float[a,3] x, float[b,3] z) => (y) { y = Add(x, z) }") == {"a": (0, 32)}


def test_float_sizes_are_not_taken_as_exact_where_rounding_shows(tmp_path):
    """In float32, n / 49 * 49 falls just short of n for some n. Only sizes of one symbol can be corrected."""
    text = """(float[1,m,n] x) => (y) {
        s = Shape(x) p = ReduceSum(s) f = Cast<to = 1>(p) d = Div(f, k) e = Mul(d, k) t = Cast<to = 7>(e)
        y = ConstantOfShape(t)
    }"""
    sizes = np.arange(1025, dtype=np.float32)
    assert ((sizes / np.float32(49) * np.float32(49)).astype(int) != sizes).any()
    with pytest.raises(NeedsFixedShapes):
        bounds_of(tmp_path, text, k=np.float32(49))
    assert bounds_of(tmp_path, text, k=np.float32(64)) == {"m": (0, 1024), "n": (0, 1024)}


@pytest.mark.parametrize(
    "layer",
    ["Slice({}, one, far, two)", "Slice({}, zero, back, two)", "MaxPool<kernel_shape = [2], ceil_mode = 1>({})"],
)
def test_sizes_stay_small_through_many_layers(layer, tmp_path):
    nodes = " ".join(f"x{n + 1} = {layer.format(f'x{n}')}" for n in range(12))
    weights = {"zero": [0], "one": [1], "two": [2], "back": [-1], "far": [2**63 - 1]}
    graph, _ = imported(saved(model_of(f"(float[1,1,n] x0) => (x12) {{ {nodes} }}", **weights), tmp_path))
    size = graph.outputs["x12"].shape[2]
    assert len(str(size)) < 20 * len(list(walk([size])))


def test_work_is_linear_in_the_depth_of_the_graph(tmp_path, monkeypatch):
    visits, in_order = [], known_values.in_order

    def counted(*arguments):
        visits.extend(ordered := in_order(*arguments))
        return ordered

    monkeypatch.setattr(known_values, "in_order", counted)
    nodes = " ".join(f"x{n + 1} = Gather(table, x{n})" for n in range(300))
    imported(saved(model_of(f"(int64[n] x0) => (x300) {{ {nodes} }}", table=np.array([2, 0, 1])), tmp_path))
    assert 300 <= len(visits) < 3000


@pytest.mark.parametrize(("start", "end"), [("one", "far"), ("zero", "back"), ("one", "length")])
def test_a_low_bound_does_not_rule_out_an_empty_slice(start, end, tmp_path):
    text = f"(float[n,3] x) => (y) {{ length = Shape<end = 1>(x) y = Slice(x, {start}, {end}) }}"
    weights = {"zero": [0], "one": [1], "back": [-1], "far": [2**63 - 1]}
    Example(text, [(1,), (2,)], weights=weights).check(tmp_path, run_kernels, options=Options(max={"n": 2}))


@pytest.mark.parametrize(("start", "end", "step"), [(-3, 1, 1), (-1, 2, 1), (0, -3, -1)])
def test_a_slice_may_take_one_position_of_a_short_axis_and_none_of_a_long_one(start, end, step, tmp_path):
    weights = {"start": [start], "end": [end], "axes": [0], "step": [step]}
    example = Example("(float[n,3] x) => (y) { y = Slice(x, start, end, axes, step) }", [(1,), (9,)], weights=weights)
    example.check(tmp_path, run_kernels, options=Options(max={"n": 9}))


@pytest.mark.parametrize(("step", "end"), [(2**63 - 1, 2**63 - 1), (1 - 2**63, -(2**63))])
@pytest.mark.parametrize("inputs", ["float[n,3] x", "float[n,3] x, int64[1] start"])
def test_a_slice_with_the_longest_step_takes_its_first_position(inputs, step, end, tmp_path):
    weights = {"end": [end], "axes": [0], "step": [step]} | ({} if "start" in inputs else {"start": [1]})
    text = f"({inputs}) => (y) {{ y = Slice(x, start, end, axes, step) }}"
    Example(text, [(2,), (9,)], weights=weights, values={"start": between(1, 2)}).check(tmp_path, run_kernels)


def test_an_input_that_is_fixed_as_empty_may_still_be_sent(tmp_path):
    path = saved(model_of("(float[n] x, int64[k] axes) => (y) { y = ReduceSum(x, axes) }"), tmp_path)
    options, x = Options.parse([("fix", "axes:[]")]), np.ones(3, np.float32)
    assert run_kernels(path, [{"x": x, "axes": np.zeros(0, np.int64)}], options)[0]["y"] == 3
    with pytest.raises(InvalidInput, match=r"is fixed at \[\]"):
        run_kernels(path, [{"x": x, "axes": np.zeros(1, np.int64)}], options)
