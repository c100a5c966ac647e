"""What the tests read from the environment."""

import os

ALL_KERNELS = bool(os.environ.get("FUSELINE_TEST_ALL_KERNELS"))
"""Without this, a slow sweep keeps only some of its cases, and at least one of each path."""
