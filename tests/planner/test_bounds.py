"""Default bounds: sensible, within the graph's own limits, and reported."""

import pytest

from planner import InvalidInput, InvalidOptions, Options
from tests.operators.support import model_of
from tests.planner import layers
from tests.planner.graphs import Graph, compiled


def highs(plan):
    return {symbol.name: symbol.high for symbol in plan.symbols}


def test_a_position_table_limits_the_length():
    plan = compiled(layers.encoder(positions=77)).plan
    assert highs(plan) == {"batch": 32, "length": 77}
    assert any("length" in note and "limited by the graph" in note for note in plan.notes)
    with pytest.raises(InvalidInput, match="over its bound of 77"):
        plan.select({"batch": 1, "length": 78})
    with pytest.raises(InvalidOptions, match="at most 77"):
        compiled(layers.encoder(positions=77), max={"length": 78})


def wide_image():
    g = Graph()
    return g.model(g.conv(g.Relu(g.conv(g.input("x", "batch", 3, "height", "width"), 3, 256, 3, 3)), 256, 1, 1, 1))


def test_defaults_shrink_until_the_workspace_is_modest():
    plan = compiled(wide_image()).plan
    assert plan.workspace_bytes <= 1 << 30
    assert min(highs(plan)["height"], highs(plan)["width"]) >= 256
    assert any("lowered" in note for note in plan.notes)


def test_bounds_that_were_asked_for_never_shrink():
    plan = compiled(wide_image(), max={"height": 640}, hot=({"batch": 6, "height": 64, "width": 320},)).plan
    assert highs(plan)["height"] == 640
    assert plan.select({"batch": 6, "height": 64, "width": 320}) == 1


def test_matrices_of_unknown_sizes_keep_their_batch():
    g = Graph()
    plan = compiled(g.model(g.MatMul(g.input("a", "n", "k"), g.input("b", "k", "m")))).plan
    assert highs(plan) == {"n": 32, "k": 1024, "m": 1024}


@pytest.mark.parametrize("bounds", [{}, {"length": 64, "past": 64, "total": 64}, {"length": 4, "past": 4, "total": 4}])
def test_a_decoder_is_tuned_at_shapes_that_are_not_empty(bounds):
    g = Graph()
    present = g.Concat(g.input("cache", "batch", "past", 4), g.input("x", "batch", "length", 4), axis=1)
    plan = compiled(g.model(g.Mul(present, g.input("mask", "batch", "total", 1))), max=bounds).plan
    shapes = [choice.dims for kernel in plan.general.kernels for choice in kernel.choices]
    assert shapes and all(min(dims.values()) > 0 and dims["total"] == dims["past"] + dims["length"] for dims in shapes)


@pytest.mark.parametrize(("change", "bound"), [("x.0:4", 4), ("a:16", 16), ("z.0:2", 2)])
def test_a_changed_bound_replaces_those_under_the_dimensions_other_names(change, bound):
    model = model_of("(float[a,m] x, float[b,m] z) => (y) { y = Concat<axis = 1>(x, z) }")
    options = Options(max={"a": 8, "b": 8, "m": 5})
    changed = options.changed([("max", change)], compiled(model, max=options.max).plan.synonyms)
    assert highs(compiled(model, max=changed.max).plan) == {"a": bound, "m": 5}
