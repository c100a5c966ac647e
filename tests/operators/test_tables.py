"""The operators of `ai.onnx.ml` other than trees, and strings."""

import numpy as np
import pytest

import planner
from bench.zoo.seeded_tables import model_of
from planner import InvalidInput, InvalidOptions, Options, Target, UnsupportedModel
from planner.plan.strings import StringCodes
from service.supervisor.planning_child.sampling import make_sample
from tests.operators.support import assert_same, gpu_like, normal, reference, run_kernels, saved

X = normal(40, 3, scale=1)
GAPS = np.where(X > 0.8, np.nan, X)
WHOLE = (3 * X).astype(np.int64)
WORDS = np.array(["a", "", "é", "unknown", "b\0", "b", "other"] * 3, object).reshape(7, 3)
TYPES = {"f": "float", "i": "int64", "O": "string"}


def listed(*shape):
    return normal(*shape, scale=1).ravel().tolist()


def svm(classes, kernel="RBF", calibrated=False):
    pairs = classes * (classes - 1) // 2
    return {
        "classlabels_strings": list("abcd"[:classes]),
        "vectors_per_class": [2, 3, 1, 4][:classes],
        "support_vectors": listed(vectors := sum([2, 3, 1, 4][:classes]), 3),
        "coefficients": listed(classes - 1, vectors),
        "rho": listed(pairs),
        "kernel_type": kernel,
        "kernel_params": [0.4, 0.5, 3.0],
    } | ({"prob_a": [-2.0] * pairs, "prob_b": listed(pairs, 1)} if calibrated else {})


def linear(rows, classes, transform):
    weights = {"coefficients": listed(rows, 3), "intercepts": listed(rows)}
    return weights | {"classlabels_ints": list(range(5, 5 + classes)), "post_transform": transform}


SVR = {"coefficients": listed(4), "support_vectors": listed(4, 3), "n_supports": 4, "rho": [0.1]}
CASES = {
    "scaler": ("Scaler", X, {"offset": listed(3), "scale": listed(3, 1)}),
    "scaler_of_integers": ("Scaler", WHOLE, {"offset": [0.5], "scale": [2.0]}),
    **{f"normalizer_{n}": ("Normalizer", X * (X[:, :1] > -1), {"norm": n}) for n in ("MAX", "L1", "L2")},
    "binarizer": ("Binarizer", X, {"threshold": 0.3}),
    "imputer": ("Imputer", GAPS, {"imputed_value_floats": listed(3), "replaced_value_float": np.nan}),
    "imputer_of_integers": ("Imputer", WHOLE, {"imputed_value_int64s": [9], "replaced_value_int64": -1}),
    "vectorizer": ("FeatureVectorizer", WHOLE, {"inputdimensions": [3]}),
    "one_hot_strings": ("OneHotEncoder", WORDS, {"cats_strings": ["é", "b", "a"]}),
    "one_hot_floats": ("OneHotEncoder", 3 * X, {"cats_int64s": [2, -1, 0]}),
    "strings_to_floats": ("LabelEncoder", WORDS, {"keys_strings": ["b", ""], "values_floats": [0.5, 2.0]}),
    "strings_to_strings": ("LabelEncoder", WORDS, {"keys_strings": ["b", "a"], "values_strings": ["a", "z"]}),
    "integers_to_strings": ("LabelEncoder", WHOLE, {"keys_int64s": [1, -2, 0], "values_strings": list("xyz")}),
    "nan_as_a_key": ("LabelEncoder", GAPS.round(), {"keys_floats": [np.nan, 0.0, -1.0], "values_int64s": [7, 8, 9]}),
    "mapper": ("CategoryMapper", WORDS, {"cats_strings": ["a", "b"], "cats_int64s": [4, 2], "default_int64": 3}),
    "linear_regressor": ("LinearRegressor", X, {"coefficients": listed(2, 3), "intercepts": listed(2), "targets": 2}),
    "linear_softmax": ("LinearClassifier", X, linear(3, 3, "SOFTMAX")),
    "linear_of_two_scores": ("LinearClassifier", X, linear(2, 2, "LOGISTIC")),
    "linear_of_one_score": ("LinearClassifier", X, linear(1, 2, "NONE")),
    **{f"svm_{kernel}": ("SVMClassifier", X, svm(3, kernel)) for kernel in ("LINEAR", "POLY", "RBF", "SIGMOID")},
    "svm_of_two": ("SVMClassifier", X, svm(2)),
    "svm_calibrated": ("SVMClassifier", X, svm(4, calibrated=True)),
    "svm_of_two_calibrated": ("SVMClassifier", X, svm(2, calibrated=True)),
    "svr": ("SVMRegressor", X, SVR | {"kernel_type": "RBF", "kernel_params": [0.4, 0.0, 0.0]}),
    "one_class": ("SVMRegressor", X, SVR | {"kernel_type": "RBF", "kernel_params": [0.4, 0.0, 0.0], "one_class": 1}),
}


def interpreted(path, feeds):
    return [planner.interpret(path, Options(), feed) for feed in feeds]


def case(name):
    op, x, attributes = CASES[name]
    outputs = "label, y" if "Classifier" in op else "y"
    model = model_of(
        f"({TYPES[x.dtype.kind]}[n,3] x) => ({outputs}) {{ {outputs} = {op}(x) }}", ml_opset=4, **{op: attributes}
    )
    return model, [{"x": x}, {"x": x[:1]}]


@pytest.mark.parametrize("name", CASES)
def test_against_onnxruntime(name, tmp_path):
    model, feeds = case(name)
    assert_same(interpreted(saved(model, tmp_path), feeds), reference(model, feeds))


def test_calibrated_probabilities_on_a_gpus_kernels(tmp_path):
    model, feeds = case("svm_calibrated")
    results = run_kernels(saved(model, tmp_path), feeds, target=gpu_like())
    assert_same(results, reference(model, feeds))


def test_strings_that_the_model_lacks_are_compared_and_returned_as_sent(tmp_path):
    text = """(string[n,3] x) => (same, filled, picked) <string[1] gap = {""}, int64[2] columns = {2, 0}> {
        word = Constant<value_string="missing">()
        is_gap = Equal(x, gap)
        filled = Where(is_gap, word, x)
        picked = ArrayFeatureExtractor(x, columns)
        a, b = Split<axis=1, num_outputs=2>(picked)
        same = Equal(a, b)
    }"""
    x = np.array([["p", "", "p"], ["p", "missing", "q"], ["", "r", "日本"]], object)
    for sent in (x, x.astype(str), np.char.encode(x.astype(str))):
        (result,) = run_kernels(saved(model_of(text), tmp_path), [{"x": sent}])
        assert result["same"].tolist() == [[True], [False], [False]]
        assert result["filled"].tolist() == np.where(x == "", "missing", x).tolist()
        assert result["picked"].tolist() == x[:, [2, 0]].tolist()


def test_an_unknown_category_fails_the_request_where_the_encoder_says_so(tmp_path):
    text = '(string[n] x) => (y) { [colour] y = OneHotEncoder<cats_strings=["red", "blue"], zeros=0>(x) }'
    path = saved(model_of(text), tmp_path)
    assert run_kernels(path, [{"x": np.array(["blue"])}])[0]["y"].tolist() == [[0, 1]]
    with pytest.raises(InvalidInput, match=r"input 'x' holds a category that node 'colour' .* 'red', 'blue'"):
        run_kernels(path, [{"x": np.array(["blue", "Red"])}])
    with pytest.raises(InvalidInput, match="takes strings"):
        run_kernels(path, [{"x": np.array([1], np.int32)}])


def test_trial_inputs_hold_categories_that_the_model_knows(tmp_path):
    text = """(string[n,3] x, int64[n] year) => (a, b, c) <int64[2] both = {2, 0}, int64 zero = {0}, int64 one = {1}> {
        picked = ArrayFeatureExtractor(x, both)
        last = Gather<axis=1>(picked, zero)
        first = Gather<axis=1>(picked, one)
        a = OneHotEncoder<cats_strings=["red", "blue"], zeros=0>(last)
        b = OneHotEncoder<cats_strings=["tall"], zeros=0>(first)
        c = OneHotEncoder<cats_int64s=[2007, 2008], zeros=0>(year)
    }"""
    path = saved(model_of(text), tmp_path)
    plan = planner.compile_model(path, Options(), Target()).plan
    inputs = StringCodes.of(plan).decode(make_sample(path, Options(), plan).inputs, plan.inputs)
    assert (inputs["x"].tolist(), inputs["year"].tolist()) == ([["tall", "", "red"]] * 2, [2007] * 2)


def test_a_converters_model_is_a_table_with_one_count_of_rows(tmp_path):
    """Also with none of the operators, and with a column that the pipeline drops."""
    model = model_of("(float[?,1] age, string[?,1] dropped) => (y) { y = Exp(age) }")
    model.producer_name = "skl2onnx"
    plan = planner.compile_model(saved(model, tmp_path), Options(), Target()).plan
    assert [(symbol.name, symbol.high) for symbol in plan.symbols] == [(plan.batching.symbol, 4096)]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("(string[n] x) => (y) { y = Cast<to=1>(x) }", "cast to or from strings"),
        ("(int32[n] x) => (y) { y = Cast<to=8>(x) }", "cast to or from strings"),
        ("(string[n,2] x) => (y) { y = Trilu(x) }", "strings can only be"),
        ("(float[n,2] x) => (y) { y = EyeLike<dtype=8>(x) }", "strings can only be"),
    ],
)
def test_a_code_never_passes_for_a_number(text, words, tmp_path):
    with pytest.raises(UnsupportedModel, match=words):
        planner.compile_model(saved(model_of(text), tmp_path), Options(), Target())


def test_override_does_not_take_strings(tmp_path):
    text = '(int64[n] x, string[2] w) => (y) <string[2] w = {"a", "b"}> { y = Gather(w, x) }'
    with pytest.raises(InvalidOptions, match="holds strings"):
        planner.compile_model(saved(model_of(text), tmp_path), Options(override=("w",)), Target())


def test_fix_does_not_take_strings(tmp_path):
    path = saved(model_of("(string[1] x, string[n] z) => (y) { y = Equal(x, z) }"), tmp_path)
    with pytest.raises(InvalidOptions, match="holds strings"):
        planner.compile_model(path, Options(fix={"x": (1,)}), Target())
