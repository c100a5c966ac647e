"""Drivers compile, allocate, copy, launch and time. `base.py` says what one must do."""

import os

# Binaries have a cache of their own here, and pyopencl's needs a home folder that it can write to.
os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
