"""The planner turns an ONNX model, options and a target description into a plan. It touches no device."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from planner.errors import InvalidInput, InvalidModel, InvalidOptions, PlannerError, UnsupportedModel
from planner.options import Options
from planner.plan import Plan
from planner.plan.model_plan import Compiled, ModelPlan
from planner.target import Target

if TYPE_CHECKING:
    from planner.compiler.pipeline import compile_model, compile_together, external_files, interpret
    from planner.memory.packing import pack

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
    "compile_together",
    "external_files",
    "interpret",
    "pack",
]


def __getattr__(name: str) -> Any:
    """Workers and HTTP processes only read plans, so the pipeline and onnx are imported on first use."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("planner.memory.packing" if name == "pack" else "planner.compiler.pipeline"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
