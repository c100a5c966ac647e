"""A released import path of `planner.plan.check`."""

from planner.plan.check import check_plan

__all__ = ["check_plan"]
