"""Elementwise work and sliding windows."""

from planner.kernels.loop.flat import candidates

__all__ = ["candidates"]
