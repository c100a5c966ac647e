"""The comparison with the interpreter that each upload must pass: it allows what rounding explains, and no more."""

import numpy as np
import pytest

import planner
from service.errors import Unsupported
from service.supervisor.models.sample import Sample, compare
from service.supervisor.planning_child.sampling import make_sample
from tests.operators.support import model_of, normal, saved


def sample_of(text, folder, precision, **weights):
    path, options = saved(model_of(text, **weights), folder), planner.Options(precision=precision)
    plan = planner.compile_model(path, options, planner.Target()).plan
    make_sample(path, options, plan).save(folder, plan)
    return Sample.read(folder, plan)


def test_rounding_is_told_from_a_wrong_answer():
    right = np.array([1, -2, 3, np.inf], np.float32)
    compare({"y": right * np.float32(1.01)}, Sample({}, {"y": right}), "fp16")
    for wrong in (right * np.float32(1.01), right[::-1], right[:3], np.full(4, np.nan, np.float32)):
        with pytest.raises(Unsupported, match="output 'y'"):
            compare({"y": wrong}, Sample({}, {"y": right}), "fp32")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_wrong_labels_are_refused_in_any_precision(tmp_path, precision):
    text = "(float[n,16] x) => (y) { h = MatMul(x, w) y = ArgMax<axis = 1>(h) }"
    sample = sample_of(text, tmp_path, precision, w=normal(16, 5))
    compare(sample.outputs, sample, precision)
    with pytest.raises(Unsupported, match="differs in 2 of 2"):
        compare({"y": (sample.outputs["y"] + 1) % 5}, sample, precision)


def test_labels_may_differ_where_rounding_can_tip_them(tmp_path):
    twins = normal(16, 1) * np.float32([1, 1.00001])
    sample = sample_of("(float[n,16] x) => (y) { h = MatMul(x, w) y = ArgMax<axis = 1>(h) }", tmp_path, "fp16", w=twins)
    compare({"y": 1 - sample.outputs["y"]}, sample, "fp16")


def test_a_quantised_model_may_differ_only_by_what_flipped_levels_explain(tmp_path):
    text = """(float[n,256] x) => (y, q) {
        h = MatMul(x, w) q = QuantizeLinear(h, s) d = DequantizeLinear(q, s) y = MatMul(d, w)
    }"""
    weights, step = normal(256, 256, scale=1 / 16), np.float32(0.02)
    sample = sample_of(text, tmp_path, "fp16", w=weights, s=np.array(step))
    in_half = sample.inputs["x"].astype(np.float16) @ weights.astype(np.float16)
    levels = np.clip(np.round(in_half.astype(np.float32) / step), 0, 255).astype(np.uint8)
    right = {"y": levels * step @ weights, "q": levels}
    assert (levels != sample.outputs["q"]).any()
    compare(right, sample, "fp16")
    for name, wrong in (("y", right["y"] * np.float32(1.1)), ("q", levels + 5)):
        with pytest.raises(Unsupported, match=f"'{name}' has a relative error"):
            compare(right | {name: wrong}, sample, "fp16")


@pytest.mark.parametrize("small", ["float8_e5m2", "int4"])
@pytest.mark.parametrize(
    "rounding",
    [
        "q = CastLike(h, like) d = CastLike(q, h)",
        """first = Greater(top, zero) d = If(first) <
            then_branch = yes() => (a) { q = CastLike(h, like) a = CastLike(q, h) },
            else_branch = no() => (b) { b = Neg(h) }
        >""",
    ],
    ids=["plain", "in a branch"],
)
def test_a_cast_to_a_small_type_may_flip_levels_too(small, rounding, tmp_path):
    text = f"(float[n,256] x) => (y) {{ h = MatMul(x, w) top = ReduceMax(h) {rounding} y = MatMul(d, w) }}"
    weights = {"w": normal(256, 256, scale=1 / 16), "like": np.zeros((), small), "zero": np.float32(0)}
    assert sample_of(text, tmp_path, "fp16", **weights).drift["y"] > 0.02
