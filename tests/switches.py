"""What the tests read from the environment."""

import os

ALL_KERNELS = bool(os.environ.get("FUSELINE_TEST_ALL_KERNELS"))
"""Writing and building kernels is slow, so without this a sweep keeps only a few cases of each path."""
