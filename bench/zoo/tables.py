"""Requests for the zoo's models of tables, and onnxruntime's answers in the form that Fuseline gives them."""

from typing import Any

import numpy as np

from bench.zoo.seeded_tables import FEATURES, ISLANDS, SIZES

Feed = dict[str, np.ndarray[Any, Any]]


def numbers(random: np.random.Generator, rows: int) -> Feed:
    return {"X": random.standard_normal((rows, FEATURES), np.float32)}


def numbers_with_gaps(random: np.random.Generator, rows: int) -> Feed:
    """The last column is a category."""
    x = numbers(random, rows)["X"]
    x[:, -1] = random.integers(0, 14, rows)
    x[random.random(x.shape) < 0.05] = np.nan
    return {"X": x}


def data_frame(random: np.random.Generator, rows: int) -> Feed:
    """One input for each column. Some islands and years are not among the model's categories."""
    x = numbers_with_gaps(random, rows)["X"]
    return {
        "mass": x[:, :1].copy(),
        "length": x[:, 1:2].copy(),
        "year": random.integers(2006, 2010, (rows, 1)),
        "island": random.choice([*ISLANDS, "Anvers", ""], (rows, 1)).astype(object),
        "size": random.choice(SIZES, (rows, 1)).astype(object),
    }


def as_tensor(output: Any) -> Any:
    """A ZipMap's list of maps becomes `[rows, classes]`, in the order of their sorted keys, as converters list them."""
    if isinstance(output, list) and output and isinstance(output[0], dict):
        return np.array([[row[key] for key in sorted(row)] for row in output], np.float32)
    return output
