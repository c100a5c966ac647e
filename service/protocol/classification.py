"""Triton's classification extension: the highest scores of an output, as `score:index[:label]` strings."""

import math

import numpy as np

from service.errors import BadRequest, quote
from service.protocol.tensors import Array

MAX_CLASSES = 1 << 17
"""Strings in one output. Each is formatted in Python, while other requests wait."""


def classify(name: str, scores: Array, classes: int, batched: bool, labels: tuple[str, ...]) -> Array:
    """Rank each row of a batched output, or the whole of any other."""
    if scores.dtype.kind == "O":
        raise BadRequest(f"output {quote(name)} holds strings, not scores; ask for it without classification")
    rows = scores.shape[:1] if batched else ()
    table = scores.reshape(math.prod(rows), math.prod(scores.shape[len(rows) :]))
    classes = min(classes, table.shape[1])
    if len(table) * classes > MAX_CLASSES:
        raise BadRequest(
            f"output {quote(name)} would hold over {MAX_CLASSES} classes; ask for fewer, or for the tensor"
        )
    whole = table.dtype.kind in "iu"
    table = table if whole else table.astype(np.float64)
    # `~` reverses the order of integers, and unlike negation never overflows.
    order = np.argsort(~table if whole else -table, axis=1, kind="stable")[:, :classes]
    best = np.take_along_axis(table, order, axis=1)
    pattern = "{}:{}" if whole else "{:f}:{}"
    texts = [
        pattern.format(score, index) + (f":{labels[index]}" if index < len(labels) else "")
        for score, index in zip(best.ravel().tolist(), order.ravel().tolist(), strict=True)
    ]
    return np.array(texts, object).reshape(*rows, classes)
