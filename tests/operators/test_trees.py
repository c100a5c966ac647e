"""Tree ensembles, in their old and new forms."""

import numpy as np
import pytest
from onnx import numpy_helper

import planner
from bench.zoo import seeded_tables, tables
from bench.zoo.seeded_tables import model_of, trees, votes
from planner import InvalidModel, Options, Target, UnsupportedModel
from tests.operators.support import assert_same, gpu_like, interpret_general, reference, run_kernels, saved

EDGES = np.array([-np.inf, -1, -1e-45, -0.0, 0, 1e-45, 0.1, 1, np.nextafter(np.float32(1), 2), np.inf, np.nan], "f")
MODES = ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"]


def normal(size, columns=1):
    return np.random.default_rng(size).standard_normal((size, columns), np.float32)


def regressor(nodes, targets=1, dtype="float", **more):
    attributes = nodes | votes(nodes, "target", lambda size: normal(size, targets)) | {"n_targets": targets} | more
    attributes = {name: value for name, value in attributes.items() if value is not None}
    text = f"({dtype}[n,3] x) => (float[n,{targets}] y) {{ y = TreeEnsembleRegressor(x) }}"
    return model_of(text, TreeEnsembleRegressor=attributes)


def classifier(nodes, weights, classes, **more):
    attributes = nodes | votes(nodes, "class", weights) | {"classlabels_int64s": list(range(classes))} | more
    text = f"(float[n,3] x) => (int64[n] label, float[n,{classes}] y) {{ label, y = TreeEnsembleClassifier(x) }}"
    return model_of(text, TreeEnsembleClassifier=attributes)


def check(model, folder, feeds=None, run=interpret_general, **how):
    feeds = feeds or [{"x": normal(rows, 3)} for rows in (1, 70)]
    assert_same(run(saved(model, folder), feeds, Options(max={"n": 400}), **how), reference(model, feeds))


def edge_cases():
    """Every mode, with thresholds and features that are equal, neighbours, signed zeros, tiny, infinite or missing."""
    nodes, random = trees(70, 5, 12, 3), np.random.default_rng(0)
    nodes["nodes_modes"] = [m if m == "LEAF" else f"BRANCH_{random.choice(MODES)}" for m in nodes["nodes_modes"]]
    nodes["nodes_values"] = random.choice(EDGES, len(nodes["nodes_modes"])).tolist()
    return regressor(nodes, 2), [{"x": random.choice(EDGES, (rows, 3))} for rows in (203, 1)]


def test_every_mode_at_its_edges(tmp_path):
    model, feeds = edge_cases()
    check(model, tmp_path, feeds)


@pytest.mark.parametrize(("kind", "rank"), [("cpu", 0), ("gpu", 0), ("gpu", 1), ("gpu", 2)])
def test_each_variant_of_the_kernel(kind, rank, tmp_path):
    def variant(kernel):
        return min(rank, len(kernel.variants) - 1) if kernel.skeleton == "unfusable" else 0

    model, feeds = edge_cases()
    check(model, tmp_path, feeds, run_kernels, target=gpu_like() if kind == "gpu" else None, variant=variant)


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_aggregates(aggregate, tmp_path):
    check(regressor(trees(9, 4, 8, 3), 3, aggregate_function=aggregate, base_values=[1.0, -2.0, 0.5]), tmp_path)


@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"])
def test_three_classes(transform, tmp_path):
    check(classifier(trees(9, 4, 8, 3), lambda size: normal(size, 3), 3, post_transform=transform), tmp_path)


@pytest.mark.parametrize(
    ("weights", "more"),
    [
        (lambda size: abs(np.sin(normal(size))) / 9, {}),
        (normal, {"post_transform": "LOGISTIC"}),
        (normal, {"post_transform": "LOGISTIC", "base_values": [0.4]}),
    ],
)
def test_two_classes_with_one_score(weights, more, tmp_path):
    check(classifier(trees(9, 4, 8, 3), weights, 2, **more), tmp_path)


@pytest.mark.parametrize("weights", [lambda size: abs(np.sin(normal(size))) / 5, normal])
def test_two_classes_with_votes_for_the_second_alone(weights, tmp_path):
    nodes = trees(5, 3, 6, 3)
    check(classifier(nodes, weights, 2, class_ids=[1] * nodes["nodes_modes"].count("LEAF")), tmp_path)


def test_a_label_follows_its_probability_though_no_margin_is_negative(tmp_path):
    """As in XGBoost and LightGBM. onnxruntime compares such a margin with 0.5."""
    model = classifier(trees(1, 0, 1, 3), lambda size: np.full((size, 1), 0.1), 2, post_transform="LOGISTIC")
    result = planner.interpret(saved(model, tmp_path), Options(), {"x": normal(1, 3)})
    assert result["label"].tolist() == [1] and result["y"][0, 1] == pytest.approx(1 / (1 + np.exp(-0.1)))


def test_boosted_trees_that_each_vote_on_one_class(tmp_path):
    nodes = trees(11, 4, 8, 3)
    own = [tree % 3 for tree in votes(nodes, "class", normal)["class_treeids"]]
    check(classifier(nodes, normal, 3, class_ids=own, post_transform="SOFTMAX"), tmp_path, run=run_kernels)


@pytest.mark.parametrize("classes", [2, 3])
def test_of_classes_with_equal_votes_the_first_wins(classes, tmp_path):
    """As in scikit-learn. Trees that are only a leaf vote for the first two classes in turn."""
    columns = slice(1, 2) if classes == 2 else slice(3)
    model = classifier(trees(100, 0, 1, 3), lambda size: np.eye(3)[np.arange(size) % 2, columns] / 100, classes)
    (result,) = run_kernels(saved(model, tmp_path), [{"x": normal(2, 3)}])
    assert result["label"].tolist() == [0, 0] and (result["y"][:, :2] == 0.5).all()


def test_double_features_and_thresholds_are_not_rounded(tmp_path):
    nodes, random = trees(9, 4, 8, 3), np.random.default_rng(0)
    fine = numpy_helper.from_array(1 + 1e-12 * np.array(nodes["nodes_values"]))
    model = regressor(nodes, dtype="double", nodes_values=None, nodes_values_as_tensor=fine)
    check(model, tmp_path, [{"x": 1 + 1e-12 * random.standard_normal((50, 3))}], run_kernels)


def test_the_new_form_with_sets(tmp_path):
    members = np.array([*range(0, 40, 3), np.nan, -1, 7.5, np.nan], np.float32)
    attributes = {
        "tree_roots": [0, 2],
        "nodes_modes": numpy_helper.from_array(np.array([6, 3, 6], np.uint8)),
        "nodes_featureids": [0, 1, 1],
        "nodes_splits": numpy_helper.from_array(np.array([0, 5, 0], np.float32)),
        "nodes_missing_value_tracks_true": [1, 0, 0],
        "nodes_truenodeids": [1, 0, 3],
        "nodes_trueleafs": [0, 1, 1],
        "nodes_falsenodeids": [2, 1, 4],
        "nodes_falseleafs": [1, 1, 1],
        "membership_values": numpy_helper.from_array(members),
        "leaf_targetids": [0, 1, 0, 1, 1],
        "leaf_weights": numpy_helper.from_array(np.array([1, 2, 4, 8, 16], np.float32)),
        "n_targets": 2,
    }
    model = model_of("(float[n,2] x) => (float[n,2] y) { y = TreeEnsemble(x) }", ml_opset=5, TreeEnsemble=attributes)
    a, b = x = np.random.default_rng(0).choice([*range(-2, 41), 7.5, np.nan], (2, 400)).astype(np.float32)
    first = np.where(np.isin(a, range(0, 40, 3)) | np.isnan(a), np.where(b > 5, 1, 2), 4)
    second = np.where(np.isin(b, [-1, 7.5]), 8, 16)
    y = planner.interpret(saved(model, tmp_path), Options(), {"x": x.T})["y"]
    assert y.T.tolist() == [(first * (first != 2)).tolist(), (first * (first == 2) + second).tolist()]


@pytest.mark.parametrize(
    ("name", "value", "error", "words"),
    [
        ("nodes_truenodeids", 0, InvalidModel, "has a cycle"),
        ("nodes_truenodeids", 999, InvalidModel, "names node 999, which tree 0 lacks"),
        ("nodes_featureids", 3, InvalidModel, "read feature 3"),
        ("nodes_featureids", -1, InvalidModel, "numbered from 0"),
        ("nodes_modes", "BRANCH_SOMETIMES", InvalidModel, "BRANCH_SOMETIMES"),
        ("nodes_nodeids", 1, InvalidModel, "the same number"),
        ("target_ids", 1, InvalidModel, "target_ids holds 1"),
        ("target_weights", np.inf, UnsupportedModel, "NaN or infinite"),
    ],
)
def test_a_damaged_forest_is_refused(name, value, error, words, tmp_path):
    nodes = trees(2, 3, 8, 3)
    whole = nodes | votes(nodes, "target", normal)
    model = regressor(nodes, **{name: [value, *whole[name][1:]]})
    with pytest.raises(error, match=words):
        planner.compile_model(saved(model, tmp_path), Options(), Target())


def test_a_table_is_planned_in_fp32_for_many_rows_that_can_share_a_batch(tmp_path):
    target = Target("gpu", "cuda", compute_units=132, max_group_size=1024, capability=90)
    plan = planner.compile_model(saved(seeded_tables.string_categories(), tmp_path), Options(), target).plan
    assert plan.precision == "fp32"
    assert [(symbol.name, symbol.high) for symbol in plan.symbols] == [(plan.batching.symbol, 4096)]
    assert [port.labels for port in plan.outputs] == [(), tuple(seeded_tables.SPECIES)]


def test_a_pipeline_with_string_categories(tmp_path):
    model = seeded_tables.string_categories()
    feeds = [tables.data_frame(np.random.default_rng(0), rows) for rows in (1, 100)]
    expected = [{name: tables.as_tensor(value) for name, value in own.items()} for own in reference(model, feeds)]
    assert_same(run_kernels(saved(model, tmp_path), feeds), expected)
