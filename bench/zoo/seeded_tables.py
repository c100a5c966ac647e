"""The graphs that `export_tables.py` gives, with random trees in the place of fitted ones. They need only onnx."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

FEATURES = 20
ISLANDS = ["Biscoe", "Dream", "Torgersen", "Île Petermann"]
SIZES = ["large", "medium", "small"]
SPECIES = ["adélie", "chinstrap", "gentoo"]

Attributes = dict[str, Any]


def trees(count: int, depth: int, leaves: int, features: int = FEATURES, mode: str = "LEQ") -> Attributes:
    """The `nodes_` attributes. A node splits until it has the share `1 / leaves` of standard normal rows."""
    random = np.random.default_rng([count, depth, leaves])
    tree, node, share, sizes = np.arange(count), np.zeros(count, int), np.ones(count), np.ones(count, int)
    levels = []
    for level in range(depth + 1):
        splits, cut = (share > 1.5 / leaves) & (level < depth), random.uniform(0.1, 0.9, len(tree))
        owners = tree[splits]
        child = np.zeros_like(node)
        child[splits] = sizes[owners] + 2 * (np.arange(len(owners)) - np.searchsorted(owners, owners))
        levels.append((tree, node, child, np.log(cut / (1 - cut)) / 1.7))
        sizes += 2 * np.bincount(owners, minlength=count)
        tree, node = owners.repeat(2), (child[splits, None] + [0, 1]).ravel()
        share = (share[:, None] * np.c_[cut, 1 - cut])[splits].ravel()
    columns = [np.concatenate(column) for column in zip(*levels, strict=True)]
    tree, node, child, threshold = (column[np.lexsort((columns[1], columns[0]))] for column in columns)
    return {
        "nodes_treeids": tree.tolist(),
        "nodes_nodeids": node.tolist(),
        "nodes_truenodeids": child.tolist(),
        "nodes_falsenodeids": (child + (child > 0)).tolist(),
        "nodes_featureids": random.integers(0, features, len(node)).tolist(),
        "nodes_values": threshold.tolist(),
        "nodes_modes": np.where(child > 0, f"BRANCH_{mode}", "LEAF").tolist(),
        "nodes_missing_value_tracks_true": random.integers(0, 2, len(node)).tolist(),
    }


def votes(nodes: Attributes, voter: str, weights: Callable[[int], Any]) -> Attributes:
    """The attributes that begin with `voter`. `weights` gives a row for each of a number of leaves."""
    leaves = np.flatnonzero(np.array(nodes["nodes_modes"]) == "LEAF")
    table = weights(len(leaves))
    each = leaves.repeat(table.shape[1])
    return {
        f"{voter}_treeids": np.take(nodes["nodes_treeids"], each).tolist(),
        f"{voter}_nodeids": np.take(nodes["nodes_nodeids"], each).tolist(),
        f"{voter}_ids": list(range(table.shape[1])) * len(leaves),
        f"{voter}_weights": table.ravel().tolist(),
    }


def model_of(text: str, opset: int = 21, ml_opset: int = 3, **attributes: Attributes) -> onnx.ModelProto:
    """A graph in ONNX's text form, from its inputs on. `attributes` go to the nodes of those operator types."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "ai.onnx.ml": {ml_opset}]>'
    model = onnx.parser.parse_model(f"{header} graph {text}")
    for node in model.graph.node:
        node.domain = "" if onnx.defs.has(node.op_type) else "ai.onnx.ml"
        node.attribute.extend(helper.make_attribute(*item) for item in attributes.get(node.op_type, {}).items())
    return model


def _forest(count: int, depth: int, leaves: int, features: int, labels: Attributes) -> dict[str, Attributes]:
    nodes, random = trees(count, depth, leaves, features), np.random.default_rng(0)
    shares = votes(nodes, "class", lambda size: random.dirichlet([0.3] * 3, size) / count)
    return {"TreeEnsembleClassifier": nodes | shares | labels, "ZipMap": labels}


def _boosted(nodes: Attributes) -> dict[str, Attributes]:
    random, labels = np.random.default_rng(0), {"classlabels_int64s": [0, 1]}
    margins = votes(nodes, "class", lambda size: random.normal(0, 0.05, (size, 1)))
    return {"TreeEnsembleClassifier": nodes | margins | labels | {"post_transform": "LOGISTIC"}, "ZipMap": labels}


def random_forest(count: int = 500, leaves: int = 400) -> onnx.ModelProto:
    text = f"""(float[?,{FEATURES}] X) => (int64[?] output_label, seq(map(int64, float)) output_probability) {{
        label, probabilities = TreeEnsembleClassifier(X)
        output_label = Cast<to=7>(label)
        output_probability = ZipMap(probabilities)
    }}"""
    return _exported(text, 9, 1, _forest(count, 28, leaves, FEATURES, {"classlabels_int64s": [0, 1, 2]}))


def xgboost() -> onnx.ModelProto:
    text = f"""(float[?,{FEATURES}] X) => (int64[?] label, float[?,2] probabilities) {{
        label, probabilities = TreeEnsembleClassifier(X)
    }}"""
    return _exported(text, 9, 1, _boosted(trees(500, 6, 64, mode="LT")))


def lightgbm() -> onnx.ModelProto:
    """The last feature is a category."""
    text = f"""(float[?,{FEATURES}] X) => (int64[1] label, seq(map(int64, float)) probabilities) {{
        label_tensor, probability_tensor = TreeEnsembleClassifier(X)
        lgbmlabel = Identity(label_tensor)
        lgbmprobabilities = Identity(probability_tensor)
        label = Cast<to=7>(lgbmlabel)
        probabilities = ZipMap(lgbmprobabilities)
    }}"""
    nodes = trees(500, 14, 31)
    for at, feature in enumerate(nodes["nodes_featureids"]):
        if feature == FEATURES - 1 and nodes["nodes_modes"][at] != "LEAF":
            nodes["nodes_modes"][at], nodes["nodes_values"][at] = "BRANCH_EQ", float(at % 13)
    return _exported(text, 9, 1, _boosted(nodes))


def string_categories() -> onnx.ModelProto:
    text = """(float[?,1] mass, float[?,1] length, int64[?,1] year, string[?,1] island, string[?,1] size)
        => (string[?] output_label, seq(map(string, float)) output_probability)
        <int64[2] seven_wide = {-1, 7}, int64[2] one_wide = {-1, 1}> {
        numbers = Concat<axis=1>(mass, length)
        filled = Imputer<imputed_value_floats=[0.1, -0.2]>(numbers)
        scaled = Scaler<offset=[0.1, -0.2], scale=[1.1, 0.9]>(filled)
        whole_year = Cast<to=7>(year)
        years = OneHotEncoder<cats_int64s=[2007, 2008, 2009], zeros=1>(whole_year)
        islands = OneHotEncoder<cats_strings=ISLANDS, zeros=1>(island)
        marks = Concat<axis=-1>(islands, years)
        flat_marks = Reshape(marks, seven_wide)
        rank = LabelEncoder<keys_strings=SIZES, values_int64s=[0, 1, 2]>(size)
        flat_rank = Reshape(rank, one_wide)
        ranks = Concat<axis=1>(flat_rank)
        float_ranks = Cast<to=1>(ranks)
        features = Concat<axis=1>(scaled, flat_marks, float_ranks)
        label, probabilities = TreeEnsembleClassifier(features)
        output_label = Identity(label)
        output_probability = ZipMap(probabilities)
    }""".replace("ISLANDS", _listed(ISLANDS)).replace("SIZES", _listed(SIZES))
    attributes = _forest(50, 8, 60, 10, {"classlabels_strings": SPECIES})
    return _exported(text, 21, 2, attributes | {"Imputer": {"replaced_value_float": np.nan}})


def _listed(strings: Sequence[str]) -> str:
    return '["' + '", "'.join(strings) + '"]'


def _exported(text: str, opset: int, ml_opset: int, attributes: dict[str, Attributes]) -> onnx.ModelProto:
    """The values of a ZipMap's maps are declared without a shape, which the text form cannot say."""
    model = model_of(text, opset, ml_opset, **attributes)
    model.producer_name = "skl2onnx" if "output_label" in text else "OnnxMLTools"
    for output in model.graph.output:
        if output.type.HasField("sequence_type"):
            output.type.sequence_type.elem_type.map_type.value_type.tensor_type.ClearField("shape")
    return model


SEEDED: dict[str, Callable[[], onnx.ModelProto]] = {
    make.__name__: make for make in (random_forest, xgboost, lightgbm, string_categories)
}
