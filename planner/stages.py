"""A released import path of `planner.compiler.stages`."""

from planner.compiler.stages import RunStage, Shared, log, plan_prepare, plan_run

__all__ = ["RunStage", "Shared", "log", "plan_prepare", "plan_run"]
