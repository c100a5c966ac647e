"""What the protocol says about the server and about a model, in the JSON form that both transports start from."""

import json
from typing import Any

import numpy as np

from planner import ModelPlan
from planner.plan import Port
from planner.plan.state import State
from service.errors import Unsupported, quote
from service.protocol.tensors import DATATYPES
from service.version import VERSION

PLATFORM = "onnx_onnxv1"
SERVER = {
    "name": "fuseline",
    "version": VERSION,
    "extensions": [
        "binary_tensor_data",
        "classification",
        "model_configuration",
        "model_repository",
        "schedule_policy",
        "sequence",
        "sequence(string_id)",
        "statistics",
    ],
}
LEFT_OUT = "client shared memory, trace settings and log settings are not supported; send tensors in the request"


def check_datatypes(plan: ModelPlan) -> None:
    """Raise `Unsupported` if a request or an answer would hold a type that the protocol has no name for."""
    inputs = {port.name: port for one in plan.plans for port in one.inputs}.values()
    sides = (("input", inputs, "that a Cast reads"), ("output", plan.outputs, "that a Cast gives"))
    problems = [
        f"{side} {quote(port.name)} is {port.dtype}, so replace it with {_carrier(port)} {side} {advice}"
        for side, ports, advice in sides
        for port in ports
        if np.dtype(port.dtype) not in DATATYPES
    ]
    if problems:
        raise Unsupported(
            "the protocol has no datatypes for 8-bit floats or types narrower than a byte, which work only inside a "
            f"model: {'; '.join(problems[:8])}"
        )


def _carrier(port: Port) -> str:
    return "a float32" if "float" in port.dtype else "an int8"


def datatype_of(port: Port) -> str:
    return "BYTES" if port.strings else DATATYPES[np.dtype(port.dtype)]


def tensor_metadata(port: Port) -> dict[str, Any]:
    labels = {"labels": list(port.labels)} if port.labels else {}
    return {"name": port.name, "datatype": datatype_of(port), "shape": _sizes(port)} | labels


def label_properties(plan: ModelPlan) -> dict[str, str]:
    """The outputs' labels as JSON lists, for where the protocol has room for nothing but named strings."""
    return {f"{port.name}.labels": json.dumps(port.labels) for port in plan.outputs if port.labels}


def model_metadata(name: str, versions: list[str], plan: ModelPlan) -> dict[str, Any]:
    return {
        "name": name,
        "versions": versions,
        "platform": PLATFORM,
        "inputs": [tensor_metadata(port) for port in plan.inputs],
        "outputs": [tensor_metadata(port) for port in plan.outputs],
    }


def max_batch_size(plan: ModelPlan, configured: int | None) -> int:
    """Triton's notion: 0 unless rows are independent along the first axis of every tensor.

    It is also 0 if that is an input's only axis, because perf_analyzer cannot use empty `dims`. What a
    `config.pbtxt` has `configured` takes the place of the batch bound.
    """
    batching = plan.batching
    if batching is None or any(batching.input_axes.values()) or any(batching.output_axes.values()):
        return 0
    if any(len(port.shape) == 1 for port in plan.inputs):
        return 0
    if configured is not None:
        return configured
    return next(symbol.high for symbol in plan.symbols if symbol.name == batching.symbol)


def has_batch_axis(plan: ModelPlan, configured: int | None, output: str, rank: int) -> bool:
    """Whether the first axis of an output holds the request's rows, which `classification` then ranks one by one."""
    if configured is not None:
        return configured > 0 and rank > 0
    if plan.batching is None or plan.batching.output_axes[output]:
        return False
    return rank > 1 or any(len(port.shape) > 1 for port in plan.inputs)  # Otherwise the model maps a list to a list.


def model_config(
    name: str, plan: ModelPlan, batching: bool, configured: int | None, sequences: bool = False
) -> dict[str, Any]:
    """Keys that do not apply are absent, because perf_analyzer changes its mode even on a null.

    For the same reason, a model's state shows only if `sequences` says that its options ask for them.
    """
    largest = max_batch_size(plan, configured)

    def describe(port: Port) -> dict[str, Any]:
        datatype = "STRING" if port.strings else datatype_of(port)
        return {"name": port.name, "data_type": f"TYPE_{datatype}", "dims": _sizes(port)[1 if largest else 0 :]}

    scheduling: dict[str, Any] = {"dynamic_batching": {}} if largest and batching else {}
    if sequences and plan.state:
        scheduling = {"sequence_batching": _sequence_batching(plan.state)}
    parameters = {key: {"string_value": value} for key, value in label_properties(plan).items()}
    return {
        "name": name,
        "platform": PLATFORM,
        **({"parameters": parameters} if parameters else {}),
        "backend": "fuseline",
        "max_batch_size": largest,
        "input": [describe(port) for port in plan.inputs],
        "output": [describe(port) for port in plan.outputs],
    } | scheduling


def _sequence_batching(state: State) -> dict[str, Any]:
    return {
        "max_sequence_idle_microseconds": round(1e6 * state.idle_seconds),
        "state": [{"input_name": kept.input, "output_name": kept.output or ""} for kept in state.carried],
    }


def _sizes(port: Port) -> list[int]:
    return [size if isinstance(size, int) else -1 for size in port.shape]
