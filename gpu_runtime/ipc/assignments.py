"""What a pool and its workers tell each other over the control channel: how to start, and which models to serve."""

from dataclasses import dataclass
from pathlib import Path

from gpu_runtime.errors import DamagedPlan
from gpu_runtime.records import PoolSettings
from planner import Target
from planner.plan.model_plan import PLAN_FILE, WEIGHTS_FILE


@dataclass(frozen=True)
class WorkerConfig:
    """What a worker is started with."""

    folder: Path
    number: int
    spec: str | None
    settings: PoolSettings
    log_level: int


@dataclass(frozen=True)
class Identity:
    """The device that a worker found."""

    spec: str
    name: str
    driver: str
    target: Target


@dataclass(frozen=True)
class Assignment:
    """A model that a worker is to serve."""

    key: str
    folder: Path
    stamp: tuple[int, ...]
    """Of the folder when the model was first loaded. Files that have changed since are never read."""
    persistent_bytes: int = 0
    workspace_bytes: int = 0
    state_bytes: int = 0
    slots: int = 0
    isolated_until: float = 0.0
    """On the monotonic clock, which all processes share."""


def stamp_of(folder: Path) -> tuple[int, ...]:
    try:
        files = [(folder / name).stat() for name in (PLAN_FILE, WEIGHTS_FILE)]
    except OSError:
        raise DamagedPlan("the model's cached plan is gone") from None
    return tuple(number for file in files for number in (file.st_ino, file.st_size, file.st_mtime_ns))
