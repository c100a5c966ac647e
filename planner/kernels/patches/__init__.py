"""Kernels of several products on tensor cores, whose intermediate results stay in shared memory.

See `planner.fusion.patches`.
"""

from planner.kernels.patches.choices import candidates
from planner.kernels.patches.joining import kernels_of_patches

__all__ = ["candidates", "kernels_of_patches"]
