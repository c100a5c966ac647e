"""The planner turns an ONNX model, options and a target description into a plan. It touches no device."""

from planner.errors import InvalidInput, InvalidModel, InvalidOptions, PlannerError, UnsupportedModel
from planner.memory.packing import pack
from planner.model_plan import Compiled, ModelPlan
from planner.options import Options
from planner.pipeline import compile_model, external_files, interpret
from planner.plan import Plan
from planner.target import Target

__all__ = [
    "Compiled",
    "InvalidInput",
    "InvalidModel",
    "InvalidOptions",
    "ModelPlan",
    "Options",
    "Plan",
    "PlannerError",
    "Target",
    "UnsupportedModel",
    "compile_model",
    "external_files",
    "interpret",
    "pack",
]
