"""The machine that this process runs on: its real limits, and how to start another Python process."""

import contextlib
import math
import os
import sys
from collections.abc import Iterable
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def cores() -> int:
    """The cores that this process may use, under its affinity and its container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _numbers("cpu.max")
    return min(count, math.ceil(quota[0] / quota[1])) if len(quota) == 2 else count


def own_cores() -> list[int]:
    """Their numbers. None under a smaller quota, where other containers use the same cores."""
    allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return allowed if len(allowed) == cores() else []


def keep_to(thread: int, numbers: Iterable[int]) -> None:
    """Run a thread on these cores only, if the system agrees. A process's id stands for its main thread."""
    with contextlib.suppress(OSError):
        os.sched_setaffinity(thread, numbers)


def memory_bytes() -> int:
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_numbers("memory.max")])


def processor_features() -> set[str]:
    """As Linux lists them for the first core. None where it does not."""
    try:
        with Path("/proc/cpuinfo").open() as lines:
            return next((set(line.split()[2:]) for line in lines if line.startswith(("flags", "Features"))), set())
    except OSError:
        return set()


def _numbers(name: str) -> list[int]:
    """The fields of a cgroup limit; none if there is no such limit."""
    try:
        return [int(field) for field in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):
        return []


def python_command(module: str, *arguments: object) -> tuple[list[str], dict[str, str]]:
    """The command line and environment that run a module with this process's import path.

    A forked child hangs in OpenCL, and `multiprocessing` would import the caller's main script again.
    """
    path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    environment = {**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"}
    return [sys.executable, "-P", "-m", module, *map(str, arguments)], environment
