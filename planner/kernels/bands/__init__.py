"""Kernels of several products, whose intermediate results stay in a processor's cache. See `planner.fusion.bands`."""

from planner.kernels.bands.cpu import candidates
from planner.kernels.bands.joining import kernels_of_bands

__all__ = ["candidates", "kernels_of_bands"]
