"""Requests for which the graph itself differs: a Squeeze drops an axis, or a weight is an input."""

import pytest

import planner
from planner import InvalidInput, InvalidOptions, Options
from tests.operators.support import Example, assert_same, model_of, normal, reference, run_kernels, saved
from tests.planner.extra_models import overridable
from tests.planner.graphs import chosen


def plan_of(model, folder, **options):
    return planner.compile_model(saved(model, folder), Options.parse(options.items()), planner.Target()).plan


def ranks(plan, *shapes):
    return [len(chosen(plan, x=shape).outputs[0].shape) for shape in shapes]


def test_a_squeeze_with_no_axes_drops_whichever_sizes_are_one(tmp_path):
    text = "(float[batch,time,4] x) => (y) { u = Unsqueeze(x, one) s = Squeeze(u) y = Add(x, s) }"
    case = Example(text, [(2, 7), (1, 9), (3, 1), (1, 1), (0, 2)], weights={"one": [1]})
    case.check(tmp_path, run_kernels, options=Options(max={"batch": 4, "time": 16}))


def test_a_squeezed_size_may_be_computed(tmp_path):
    model = model_of("(float[1,2,n] x) => (y) { p = MaxPool<kernel_shape = [2], strides = [2]>(x) y = Squeeze(p) }")
    assert ranks(plan_of(model, tmp_path), (1, 2, 2), (1, 2, 3), (1, 2, 4), (1, 2, 1400)) == [1, 1, 2, 2]
    with pytest.raises(InvalidInput, match="needs at least 2"):
        chosen(plan_of(model, tmp_path), x=(1, 2, 1))


def test_a_linear_layer_takes_a_squeezed_row_as_onnxruntime_does(tmp_path):
    model = model_of("(float[batch,4,1,1] x) => (y) { s = Squeeze(x) y = Gemm(s, w) }", w=normal(4, 2))
    assert ranks(plan_of(model, tmp_path), (1, 4, 1, 1), (3, 4, 1, 1)) == [2, 2]
    feeds = [{"x": normal(1, 4, 1, 1)}]
    assert_same([planner.interpret(tmp_path / "model.onnx", Options(), feeds[0])], reference(model, feeds))


def test_a_hot_shape_keeps_its_plan_at_a_squeezed_size(tmp_path):
    model = model_of("(float[1,2,n] x) => (y) { p = MaxPool<kernel_shape = [1]>(x) y = Squeeze(p) }")
    plan = plan_of(model, tmp_path, hot="n:1")
    assert chosen(plan, x=(1, 2, 1)).bound == {"n": 1}


@pytest.mark.parametrize(
    ("sizes", "hot", "shape"), [("batch,n", "batch:3,n:1", (3, 1)), ("a,b,c,d", "a:3,b:1,c:1,d:1", (3, 1, 1, 1))]
)
def test_hot_shapes_overrule_the_guess_of_what_is_squeezed(tmp_path, sizes, hot, shape):
    model = model_of(f"(float[{sizes},4] x) => (y) {{ s = Squeeze(x) y = Gemm(s, w) }}", w=normal(4, 2))
    assert chosen(plan_of(model, tmp_path, hot=hot), x=(*shape, 4)).outputs[0].shape == (3, 2)


def test_a_graph_that_needs_its_batch_squeezed_takes_one_row(tmp_path):
    text = "(float[batch,3,n] x) => (y) { s = Squeeze(x) y = Gemm<transA = 1>(s, w) }"
    case = Example(text, [(1, 5)], weights={"w": normal(3, 2)})
    case.check(tmp_path)
    assert plan_of(case.model, tmp_path).inputs[0].shape == (1, 3, "n")


def test_a_set_of_squeezed_sizes_that_has_no_plan_is_refused_with_the_remedy(tmp_path):
    plan = plan_of(model_of("(float[a,b,c,d] x) => (y) { y = Squeeze(x) }"), tmp_path, max="a:4,b:4,c:4,d:4")
    assert ranks(plan, (2, 2, 2, 1), (1, 1, 2, 2)) == [3, 2]
    with pytest.raises(InvalidInput, match="must not be 1, unless the model is exported with axes"):
        chosen(plan, x=(1, 1, 1, 1))


def test_a_request_may_send_any_of_the_weights_that_override_names(tmp_path):
    model, x, w, b = overridable("b"), normal(5, 4), normal(4, 3) + 1, normal(3) - 1
    feeds = [{"x": x, "b": b}, {"x": x}, {"x": x, "w": w}, {"w": w, "b": b, "x": x}, {"x": x}]
    path, options, expected = saved(model, tmp_path), Options(override=("w", "b")), reference(model, feeds)
    assert_same(run_kernels(path, feeds, options), expected)
    assert_same([planner.interpret(path, options, feed) for feed in feeds], expected)


def test_other_requests_keep_the_packed_weights_and_merge(tmp_path):
    plain, open_to_b = plan_of(overridable("b"), tmp_path), plan_of(overridable("b"), tmp_path, override="b")
    assert (open_to_b.inputs, open_to_b.batching) == (plain.inputs, plain.batching)
    assert open_to_b.general.kernels[-1].variants == plain.general.kernels[-1].variants
    assert open_to_b.most_rows(open_to_b.bind({"x": (2, 4)})) == 32
    assert open_to_b.most_rows(open_to_b.bind({"x": (2, 4), "b": (3,)})) == 0


def test_refusals_name_the_option(tmp_path):
    with pytest.raises(InvalidInput, match=r"'b' is a weight, .* upload the model with override=b$"):
        plan_of(overridable("b"), tmp_path).bind({"x": (2, 4), "b": (3,)})
    plan = plan_of(overridable(*"abcd"), tmp_path, override="a,b,c,d")
    with pytest.raises(InvalidInput, match=r"send all \['a', 'b', 'c', 'd'\] or none"):
        plan.bind({"x": (2, 4), "b": (3,)})
    with pytest.raises(InvalidInput, match=r"input 'd' has shape \[2\], but the model takes \[3\]"):
        plan.bind({"x": (2, 4), **dict.fromkeys("abc", (3,)), "d": (2,)})
    with pytest.raises(InvalidOptions, match=r"override names 'x', which is no weight .* those are \['w', 'b'\]"):
        plan_of(overridable("b"), tmp_path, override="x")
