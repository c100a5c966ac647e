"""The installed onnx package's node tests, and what counts as passing one."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

from bench.conformance.backend import FuselineBackend
from planner import UnsupportedModel
from planner.importer.refusals import Refused
from planner.ir.dtypes import DType

_PLAIN_TYPES = "FLOAT DOUBLE FLOAT16 BFLOAT16 BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64"
_RANDOM = "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike"


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    inputs: list[Any]
    outputs: list[Any]
    rtol: float
    atol: float
    operator: str
    """The operator under test. A case that spells out its function body counts toward it."""

    @property
    def eligible(self) -> bool:
        """Whether it is arithmetic on plain numeric tensors, and leaves nothing to chance."""
        graph = self.model.graph
        types = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
        plain = {onnx.TensorProto.DataType.Value(name) for name in _PLAIN_TYPES.split()}
        return types <= plain and not self.is_random and self.operator != "ImageDecoder"

    @property
    def is_random(self) -> bool:
        """Whether its expected values come from NumPy's generator, which no other has to match."""
        draws = any(node.op_type in _RANDOM.split() for node in self.model.graph.node)
        return draws or (self.name.startswith("test_training_dropout") and "zero_ratio" not in self.name)


@dataclass(frozen=True)
class Outcome:
    name: str
    status: Literal["passed", "random", "refused", "failed"]
    """`random` is for a case of which only the types and shapes can be checked."""
    detail: str = ""


def load_cases() -> list[Case]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tests = sorted(load_model_tests(kind="node"), key=lambda test: test.name)
    models = {test.name: test.model or onnx.load(f"{test.model_dir}/model.onnx") for test in tests}
    cases = []
    for test in tests:
        model = models[test.name]
        inputs, outputs = test.data_sets[0] if test.data_sets else _stored(test.model_dir, model)
        subject = models.get(test.name.partition("_expanded")[0], model).graph.node[-1]
        operator = ".".join(filter(None, (subject.domain, subject.op_type)))
        cases.append(Case(test.name, model, _arrays(inputs), _arrays(outputs), test.rtol, test.atol, operator))
    return cases


def _stored(folder: str | None, model: onnx.ModelProto) -> Iterator[list[Any]]:
    """Older onnx packages keep the cases in files. What is not a tensor is refused before its value matters."""
    for kind, values in (("input", model.graph.input), ("output", model.graph.output)):
        yield [
            onnx.load_tensor(f"{folder}/test_data_set_0/{kind}_{n}.pb") if value.type.HasField("tensor_type") else None
            for n, value in enumerate(values)
        ]


def _arrays(values: Any) -> list[Any]:
    arrays = [onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else v for v in values]
    return [np.asarray(value) if isinstance(value, np.generic) else value for value in arrays]


def run_case(case: Case, device: str) -> Outcome:
    prepared = FuselineBackend.prepare(case.model, device)
    try:
        for actual, expected in zip(prepared.run(case.inputs), case.outputs, strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (
                f"{actual.dtype}{list(actual.shape)} is not {expected.dtype}{list(expected.shape)}"
            )
            if not case.is_random:
                _compare(actual, expected, case.rtol, max(case.atol, _noise(case, expected)))
    except UnsupportedModel as refusal:
        return Outcome(case.name, "refused", refusal.reasons if isinstance(refusal, Refused) else str(refusal))
    except Exception as error:
        return Outcome(case.name, "failed", f"{type(error).__name__}: {' '.join(str(error).split())[:600]}")
    if case.is_random:
        return Outcome(case.name, "random")
    return Outcome(case.name, "passed", f"fix={','.join(prepared.fixed)}" if prepared.fixed else "")


def _noise(case: Case, expected: Any) -> float:
    """The expected results of Fourier transforms hold a float32 FFT's rounding errors where the exact value is 0."""
    return 2**-22 * float(np.abs(expected).max()) if case.operator in ("DFT", "STFT") else 0


def _compare(actual: Any, expected: Any, rtol: float, atol: float) -> None:
    """The rule of onnx's own runner, but stricter for integers and the small floats, which must be equal."""
    if expected.dtype == ml_dtypes.bfloat16:
        actual, expected, rtol = actual.astype(np.float32), expected.astype(np.float32), max(rtol, 2**-6)
    if DType.of(expected.dtype).is_small:
        np.testing.assert_array_equal(actual.astype(np.float32), expected.astype(np.float32))
    elif expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)
    else:
        np.testing.assert_array_equal(actual, expected)
