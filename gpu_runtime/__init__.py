"""The runtime turns plans into answers: in this process through `Session`, or in workers through `Pool`."""

from gpu_runtime.client.client import Client
from gpu_runtime.drivers.base import Device
from gpu_runtime.drivers.discovery import list_devices, open_device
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
from gpu_runtime.local.bench import benchmark
from gpu_runtime.local.session import Session
from gpu_runtime.pool.pool import Pool
from gpu_runtime.records import Answer, DeviceReport, ModelStatus, PoolSettings, SequenceStep, WorkerStatus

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
