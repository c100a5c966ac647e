"""The plain records that cross the pool's interface: settings in, answers and status out."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Tensors = dict[str, NDArray[np.generic]]


@dataclass(frozen=True)
class PoolSettings:
    devices: tuple[str, ...] = ()
    """One worker for each, named as for `open_device`. Empty means the best device that works."""
    lanes: int = 2
    """Batches that one device runs at once."""
    memory_budget: int | None = None
    """Bytes on each device. None means 90% of a GPU's memory, or half of a CPU's."""
    cache: Path | None = None
    """Where binaries and tuning results are kept. None means `FUSELINE_CACHE`, or else the user's cache folder."""
    batching: bool = True
    """Whether waiting requests merge. A request over the batch bound is split either way."""
    tune: bool | None = None
    """None tunes on GPUs and not on CPUs."""
    queue_requests: int = 1024
    """Requests that may wait for one model on one worker."""
    queue_bytes: int = 1 << 30
    """Bytes of inputs and outputs that may wait for one model on one worker. An empty queue takes any request."""
    hang_seconds: float = 120.0
    """A worker is replaced when one batch has run, or the process has been silent, for this long."""
    isolation_seconds: float = 300.0
    """How long a model or request that keeps killing workers is refused."""
    busy_poll: bool | None = None
    """Whether workers and clients stay awake between close requests. None does so on a GPU with 8 cores or more."""
    lane_cores: frozenset[int] = frozenset()
    """The cores that the threads of a GPU's lanes stay on. Empty means any."""

    def cores_of(self, worker: int, thread: int) -> list[int]:
        """One thread's share of those. Free to choose, the system often puts two on one core, where one spins."""
        threads = self.lanes * max(len(self.devices), 1)
        return sorted(self.lane_cores)[worker * self.lanes + thread :: threads]


@dataclass(frozen=True)
class SequenceStep:
    """Makes a request a step of a sequence. The id `"1"` is not `1`."""

    id: int | str
    start: bool = False
    end: bool = False
    replaces: tuple[str, ...] = ()
    """The keys of other models, such as older versions, in which a start ends the sequence of this id."""


@dataclass(slots=True)
class Answer:
    """A request's outputs, which the caller owns, and how it ran. The times are those of the whole batch."""

    outputs: Tensors
    queue_ns: int
    """From the call to the start of the batch."""
    input_ns: int
    compute_ns: int
    output_ns: int
    rows: int
    """The request's own size along the batch symbol; 1 if the model has none."""
    batch_rows: int
    """The rows of the batch that it ran in."""
    executions: int
    """Batches that this request led. Each batch has one leader, so the sum over requests counts batches."""


@dataclass(frozen=True)
class ModelStatus:
    state: Literal["resident", "loading", "evicted", "isolated"]
    """An `evicted` model still serves: its next request brings it back."""
    persistent_bytes: int
    workspace_bytes: int
    queued: int = 0
    state_bytes: int = 0
    sequences: int = 0
    """Those that are live, generations included. Each holds one of the `slots`."""
    slots: int = 0
    progress: str | None = None
    """How far its first load has come, such as `compiling 12 of 40 kernels`."""


@dataclass(frozen=True)
class WorkerStatus:
    pid: int | None
    device: str
    """The device's name."""
    driver: str
    """`opencl` or `cuda`."""
    state: Literal["starting", "ready", "restarting", "stopped"]
    spec: str = ""
    """What `--device` would call it, such as `opencl:0`."""
    allocated_bytes: int = 0
    allocations: int = 0
    compilations: int = 0
    peak_bytes: int = 0
    """The most that `allocated_bytes` has been."""
    budget_bytes: int = 0
    persistent_bytes: int = 0
    workspace_bytes: int = 0
    """Of all lanes together."""
    lanes: int = 0
    queued: int = 0
    evictions: int = 0
    restarts: int = 0
    models: dict[str, ModelStatus] = field(default_factory=dict)
    pci_address: str | None = None
    state_bytes: int = 0


@dataclass(frozen=True)
class DeviceReport:
    """One line of `fuseline devices`."""

    spec: str
    """Such as `opencl:0`. For a driver that offers no device at all, the driver's name alone."""
    name: str
    driver: str
    kind: str
    """`gpu`, `cpu`, or empty where there is no device."""
    memory_bytes: int = 0
    problem: str | None = None
    """None if it passed the test kernel."""
    remedy: str | None = None
    same_as: str | None = None
    """The spec of the preferred way to reach the same hardware."""
    default: bool = False
