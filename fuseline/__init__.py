"""Run an ONNX model in this process. `InferenceSession` stands in for onnxruntime's."""

from fuseline.description import ModelMetadata, NodeArg
from fuseline.session import InferenceSession, InvalidArgument
from gpu_runtime import NoDevice, RuntimeFailure
from planner import InvalidModel, InvalidOptions, PlannerError, UnsupportedModel
from service.version import VERSION as __version__

__all__ = [
    "InferenceSession",
    "InvalidArgument",
    "InvalidModel",
    "InvalidOptions",
    "ModelMetadata",
    "NoDevice",
    "NodeArg",
    "PlannerError",
    "RuntimeFailure",
    "UnsupportedModel",
    "__version__",
]
