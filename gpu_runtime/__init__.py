"""The runtime turns plans into answers: in this process through `Session`, or in workers through `Pool`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpu_runtime.errors import (
    BuildFailed,
    DamagedPlan,
    DeviceError,
    NoDevice,
    OverBudget,
    Overloaded,
    RuntimeFailure,
    TimedOut,
    Unavailable,
    UnknownModel,
    UnknownSequence,
)
from gpu_runtime.records import Answer, DeviceReport, ModelStatus, PoolSettings, SequenceStep, WorkerStatus

if TYPE_CHECKING:
    from gpu_runtime.client.client import Client
    from gpu_runtime.drivers.base import Device
    from gpu_runtime.drivers.discovery import list_devices, open_device
    from gpu_runtime.local.bench import benchmark
    from gpu_runtime.local.session import Session
    from gpu_runtime.pool.pool import Pool

__all__ = [
    "Answer",
    "BuildFailed",
    "Client",
    "DamagedPlan",
    "Device",
    "DeviceError",
    "DeviceReport",
    "ModelStatus",
    "NoDevice",
    "OverBudget",
    "Overloaded",
    "Pool",
    "PoolSettings",
    "RuntimeFailure",
    "SequenceStep",
    "Session",
    "TimedOut",
    "Unavailable",
    "UnknownModel",
    "UnknownSequence",
    "WorkerStatus",
    "benchmark",
    "list_devices",
    "open_device",
]

_MODULES = {
    "Client": "client.client",
    "Device": "drivers.base",
    "Pool": "pool.pool",
    "Session": "local.session",
    "benchmark": "local.bench",
    "list_devices": "drivers.discovery",
    "open_device": "drivers.discovery",
}


def __getattr__(name: str) -> Any:
    """Each kind of process needs only a part of the runtime, so the parts are imported on first use."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
