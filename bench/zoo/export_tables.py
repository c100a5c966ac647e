"""Fits the zoo's models of tables to seeded data, and exports them with their converters' defaults.

It imports nothing from Fuseline. It needs scikit-learn, skl2onnx, pandas, onnxmltools, xgboost and lightgbm. Usage:
`python export_tables.py FOLDER table_NAME...`.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
import onnxmltools
import pandas as pd
import skl2onnx
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn import compose, ensemble, impute, linear_model, neural_network, pipeline, preprocessing, svm

FEATURES = 20
SPECIES = np.array(["adélie", "chinstrap", "gentoo"])


def table(classes: int = 0, rows: int = 2000, missing: bool = False) -> tuple[Any, Any]:
    """Normal features, and a noisy function of them: as it is, or cut into classes of equal size."""
    random = np.random.default_rng(0)
    x = random.standard_normal((rows, FEATURES), np.float32)
    y = x[:, :8] @ random.standard_normal(8) + 2 * x[:, 8] * x[:, 9] + random.standard_normal(rows)
    if missing:
        x[random.random(x.shape) < 0.05] = np.nan
    return x, (y.argsort().argsort() * classes // rows if classes else y)


def scikit(model: Any, classes: int = 0, rows: int = 2000, named: bool = False) -> Any:
    x, y = table(classes, rows)
    return skl2onnx.to_onnx(model.fit(x, SPECIES[y] if named else y), x[:1])


def boosted(model: Any, classes: int = 0) -> Any:
    x, y = table(classes, missing=True)
    if isinstance(model, xgboost.XGBModel):
        return onnxmltools.convert_xgboost(model.fit(x, y), initial_types=[("X", FloatTensorType([None, FEATURES]))])
    # The last column holds categories, so that some nodes test for membership.
    x[:, -1] = np.floor(3 * abs(y + np.nan_to_num(x[:, -1]))) * 5 % 13
    model.fit(x, y, categorical_feature=[FEATURES - 1])
    return onnxmltools.convert_lightgbm(model, initial_types=[("X", FloatTensorType([None, FEATURES]))])


def with_categories() -> Any:
    """A data frame with gaps in its numbers, two columns of strings, and strings as labels."""
    x, y = table(3, missing=True)
    frame = pd.DataFrame({"mass": x[:, 0], "length": x[:, 1], "year": (2007 + np.arange(len(y)) % 3)})
    frame["island"] = np.array(["Biscoe", "Dream", "Torgersen", "Île Petermann"])[y + (x[:, 2] > 0)]
    frame["size"] = np.array(["small", "medium", "large"])[(y + (x[:, 3] > 1)) % 3]
    columns = compose.make_column_transformer(
        (pipeline.make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler()), ["mass", "length"]),
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), ["island", "year"]),
        (preprocessing.OrdinalEncoder(), ["size"]),
    )
    model = pipeline.make_pipeline(columns, ensemble.RandomForestClassifier(50, max_depth=8, random_state=0))
    return skl2onnx.to_onnx(model.fit(frame, SPECIES[y]), frame[:1])


def scaled(model: Any) -> Any:
    return pipeline.make_pipeline(preprocessing.StandardScaler(), model)


EXPORTS: dict[str, Callable[[], Any]] = {
    "random_forest": partial(scikit, ensemble.RandomForestClassifier(500, random_state=0), 3),
    # An even number of trees could tie, and onnxruntime leaves a tie between two classes to its rounding errors.
    "random_forest_binary": partial(scikit, ensemble.RandomForestClassifier(101, random_state=0), 2, named=True),
    "random_forest_regressor": partial(scikit, ensemble.RandomForestRegressor(30, random_state=0)),
    "gradient_boosting": partial(scikit, ensemble.GradientBoostingClassifier(random_state=0), 2, 500),
    "logistic_regression": partial(scikit, scaled(linear_model.LogisticRegression()), 3, named=True),
    "svc": partial(scikit, scaled(svm.SVC(probability=True, random_state=0)), 3, 500),
    "svr": partial(scikit, svm.SVR(), 0, 500),
    "perceptron": partial(scikit, neural_network.MLPClassifier(max_iter=20, random_state=0), 3, named=True),
    "xgboost": partial(boosted, xgboost.XGBClassifier(n_estimators=500, n_jobs=1), 2),
    "xgboost_multiclass": partial(boosted, xgboost.XGBClassifier(n_jobs=1), 5),
    "lightgbm": partial(boosted, lightgbm.LGBMClassifier(n_estimators=500, n_jobs=1, verbose=-1), 2),
    "lightgbm_regressor": partial(boosted, lightgbm.LGBMRegressor(n_jobs=1, verbose=-1)),
    "string_categories": with_categories,
}

if __name__ == "__main__":
    for name in sys.argv[2:]:
        part = Path(sys.argv[1], f"{name}.part")
        part.write_bytes(EXPORTS[name.removeprefix("table_")]().SerializeToString())
        part.replace(part.with_suffix(".onnx"))
