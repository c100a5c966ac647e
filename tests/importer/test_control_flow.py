"""Functions disappear at planning time, as do the branches and loops that are settled then."""

import numpy as np
import pytest

from planner import InvalidModel, Options, UnsupportedModel
from planner.importer import walk
from planner.importer.lowering import NeedsFixedShapes
from tests.operators.support import Example, imported, interpret_general, model_of, saved

LOCAL = '<domain: "local", opset_import: ["": 21, "local": 1]>'
X = np.array([[-1.0, 2.0, -3.0]], np.float32)


def test_functions_nest_and_pass_attributes_and_optional_inputs(tmp_path):
    example = Example(
        f"""(float[n,3] x) => (y, z) {{ y = local.Twice<slope = 0.5>(x) z = local.Leak(y, top) }}
        {LOCAL} Leak <alpha: float = 0.25> (x, limit) => (y) {{
            t = LeakyRelu<alpha: float = @alpha>(x)
            y = Clip(t, "", limit)
        }}
        {LOCAL} Twice <slope> (x) => (y) {{
            t = local.Leak<alpha: float = @slope>(x)
            y = local.Leak<alpha: float = @slope>(t)
        }}""",
        [],
        weights={"top": np.float32(1)},
    )
    path = saved(example.model, tmp_path)
    (result,) = interpret_general(path, [{"x": X}])
    assert result["y"].tolist() == [[-0.25, 2, -0.75]]
    assert result["z"].tolist() == [[-0.0625, 1, -0.1875]]
    names = [tensor.name for tensor in imported(path)[0].tensors()]
    assert len(set(names)) == len(names)


def test_recursion_is_refused(tmp_path):
    text = f"""(float[3] x) => (y) {{ y = local.Ping(x) }}
        {LOCAL} Ping (x) => (y) {{ y = local.Pong(x) }}
        {LOCAL} Pong (x) => (y) {{ y = local.Ping(x) }}"""
    with pytest.raises(InvalidModel, match=r"'local\.Ping' calls itself"):
        imported(saved(model_of(text), tmp_path))


def test_functions_cannot_expand_without_end(tmp_path, monkeypatch):
    monkeypatch.setattr(walk, "MOST_NODES", 500)
    doubling = [f"{LOCAL} F{n} (x) => (y) {{ t = local.F{n + 1}(x) y = local.F{n + 1}(t) }}" for n in range(30)]
    text = f"(float[3] x) => (y) {{ y = local.F0(x) }} {' '.join(doubling)} {LOCAL} F30 (x) => (y) {{ y = Relu(x) }}"
    with pytest.raises(UnsupportedModel, match="over 500 nodes"):
        imported(saved(model_of(text), tmp_path))


BRANCH = """(float[n,3] x, bool flag) => (y) {
    y = If(flag) <
        then_branch = yes () => (a) { a = Add(x, later) },
        else_branch = no () => (b) { [open] b = local.Mystery(x) }
    >
    later = Neg(x)
}"""


def test_fix_decides_a_branch_that_reads_outer_names(tmp_path):
    path = saved(model_of(BRANCH), tmp_path)
    assert not interpret_general(path, [{"x": X}], Options(fix={"flag": (1,)}))[0]["y"].any()
    with pytest.raises(UnsupportedModel, match="/open'"):
        imported(path, Options(fix={"flag": (0,)}))


SQUEEZE_IF_ONE = """(float[n,4,m] x) => (y) {
    last = Shape<start = 2>(x)
    one = Constant<value_ints = [1]>()
    is_one = Equal(last, one)
    rows = If(is_one) <
        then_branch = yes () => (a) { axis = Constant<value_ints = [2]>() a = Squeeze(x, axis) },
        else_branch = no () => (b) { b = Identity(x) }
    >
    y = %s
}"""


def test_a_branch_on_shapes_with_one_valid_side_limits_the_shapes(tmp_path):
    graph, dimensions = imported(saved(model_of(SQUEEZE_IF_ONE % "Gemm<transB = 1>(rows, rows)"), tmp_path))
    assert (dimensions.bounds["m"].low, dimensions.bounds["m"].high) == (1, 1)
    assert graph.outputs["y"].rank == 2


def test_a_branch_on_shapes_with_two_valid_sides_needs_hot(tmp_path):
    with pytest.raises(NeedsFixedShapes, match="If"):
        imported(saved(model_of(SQUEEZE_IF_ONE % "Relu(rows)"), tmp_path))


LOOP = """(float[n,3] x) => (y, all) {
    y, all = Loop(trips, go, x) <body = step (int64 i, bool going, float[n,3] v) => (more, next, seen) {
        f = Cast<to = 1>(i)
        next = Add(v, f)
        seen = Mul(next, x)
        %s
    }>
}"""


def test_a_counted_loop_is_unrolled(tmp_path):
    weights = {"trips": np.array(30), "go": np.array(True), "last": np.array(19)}
    Example(LOOP % "more = Less(i, last)", [(1,), (4,)], weights=weights).check(tmp_path)


def test_a_long_loop_is_not(tmp_path):
    model = model_of(LOOP % "more = Identity(going)", trips=np.array(10**9), go=np.array(True))
    assert not imported(saved(model, tmp_path))[0].flow.is_straight


@pytest.mark.parametrize("trips", [5, 300])
@pytest.mark.parametrize("more", ["Less(i, two)", "Less(top, limit)"])
def test_the_body_ends_a_loop_that_has_no_condition(more, trips, tmp_path):
    body = f"next = Add(v, v) size = Abs(next) top = ReduceMax<keepdims = 0>(size) more = {more}"
    loop = f'Loop(trips, "", x) <body = step (int64 i, bool c, float[n] v) => (more, next, top) {{ {body} }}>'
    weights = {"trips": trips, "two": 2, "limit": np.float32(2)}
    Example(f"(float[n] x) => (y, tops) {{ y, tops = {loop} }}", [(1,), (7,)], weights=weights).check(tmp_path)
