"""Requests as a service gets them, one row each, with the right answer to every one."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from bench import models
from bench.load.generator import Load
from bench.models import Model, Tensors

_MEDIAN, _SIGMA, _SHORTEST, _LONGEST = 70, 0.9, 4, 512
_DISTINCT = 256


@dataclass(frozen=True)
class Workload:
    inputs: list[Tensors]
    answers: list[Tensors]

    def worst_error(self, load: Load) -> float:
        """The largest ‖output - reference‖ / ‖reference‖ of any answer. Infinite if one has a wrong shape."""
        errors = [
            np.linalg.norm(outputs[name] - reference) / np.linalg.norm(reference)
            if name in outputs and outputs[name].shape == reference.shape
            else np.inf
            for position, outputs in load.outputs()
            for name, reference in self.answers[position].items()
        ]
        return float(np.max(errors)) if errors else np.inf

    def tokens_per_second(self, load: Load) -> float:
        lengths = np.array([inputs["input_ids"].size for inputs in self.inputs])
        return float(lengths[load.timed].sum()) / load.seconds


def samples(model: Model) -> Workload:
    """The model's own samples, which all have one shape, with PyTorch's answers."""
    with np.load(model.export().with_name("samples.npz")) as file:
        tensors = dict(file)

    def rows(names: tuple[str, ...]) -> list[Tensors]:
        return [{name: tensors[name][row : row + 1] for name in names} for row in range(models.ROWS)]

    return Workload(rows(model.input_names), rows(model.output_names))


def mixed_lengths() -> list[int]:
    """Evenly spaced quantiles of a clipped lognormal distribution, shuffled."""
    quantiles = [NormalDist(np.log(_MEDIAN), _SIGMA).inv_cdf((i + 0.5) / _DISTINCT) for i in range(_DISTINCT)]
    lengths = np.exp(quantiles).round().clip(_SHORTEST, _LONGEST).astype(int)
    return [int(length) for length in np.random.default_rng(0).permutation(lengths)]


def mixed(model: Model) -> Workload:
    """Texts of mixed lengths, with onnxruntime's answer to each alone. The answers are kept beside the model."""
    random = np.random.default_rng(1)
    inputs: list[Tensors] = [
        {
            "input_ids": random.integers(1000, 30000, (1, length)),
            "attention_mask": np.ones((1, length), np.int64),
            "token_type_ids": (np.arange(length)[None] >= length // 2).astype(np.int64),
        }
        for length in mixed_lengths()
    ]
    (output,) = model.output_names
    kept = model.export().with_name(f"mixed-{sum(int(each['input_ids'].sum()) for each in inputs)}.npy")
    if not kept.exists():
        import onnxruntime

        session = onnxruntime.InferenceSession(model.path)
        np.save(kept, [session.run([output], each)[0] for each in inputs])
    return Workload(inputs, [{output: answer} for answer in np.load(kept)])
