"""Reductions along a row: softmax, the norms, sums and extremes."""

from planner.kernels.rows.reduce import candidates

__all__ = ["candidates"]
