"""What NVIDIA's management library, NVML, says of this machine's cards. It needs no CUDA extra, and opens no device."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import pynvml  # type: ignore[import-untyped]


class _Extra(NamedTuple):
    name: str
    cuda_version: int
    """The least that the driver must report: 13000 from driver 580 on, and 12000 from 525 on."""
    capability: int


_EXTRAS = (_Extra("cuda", 13000, 75), _Extra("cuda12", 12000, 60))


class Readings(NamedTuple):
    """One card's state. What it cannot measure is None."""

    uuid: str
    utilization: float | None
    """From 0 to 1."""
    memory_total_bytes: float | None
    memory_used_bytes: float | None
    watts: float | None
    watts_limit: float | None
    joules: float | None
    """Since the driver was loaded."""


@functools.cache
def _start_nvml() -> None:
    """It then stays open, because starting it can take a second on a machine with many cards."""
    pynvml.nvmlInit()


def cuda_extra() -> str | None:
    """The newest of this package's CUDA extras that suits the driver and all the cards, if there is one."""
    try:
        _start_nvml()
        cuda_version = pynvml.nvmlSystemGetCudaDriverVersion()
        cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        major, minor = min(map(pynvml.nvmlDeviceGetCudaComputeCapability, cards), default=(0, 0))
    except pynvml.NVMLError:
        return None
    suitable = (e.name for e in _EXTRAS if cuda_version >= e.cuda_version and 10 * major + minor >= e.capability)
    return next(suitable, None)


def cuda_remedy() -> str:
    if extra := cuda_extra():
        return f"install the extra fuseline[{extra}], which suits this machine's NVIDIA driver and cards"
    return (
        "CUDA needs an NVIDIA card from Pascal on, driver 525 or later, and in a container --gpus all; "
        "other cards work through OpenCL"
    )


def read_cards(pci_addresses: Iterable[str]) -> list[Readings]:
    """Addresses that hold no NVIDIA card are passed over."""
    return [readings for address in sorted(pci_addresses) if (readings := _read_card(address))]


def _read_card(pci_address: str) -> Readings | None:
    def measure(call: Callable[[Any], Any], field: str = "", unit: float = 1) -> float | None:
        try:
            value = call(card)
        except pynvml.NVMLError:
            return None
        return float(getattr(value, field) if field else value) / unit

    try:
        _start_nvml()
        card = pynvml.nvmlDeviceGetHandleByPciBusId(pci_address)
        return Readings(
            pynvml.nvmlDeviceGetUUID(card),
            measure(pynvml.nvmlDeviceGetUtilizationRates, "gpu", 100),
            measure(pynvml.nvmlDeviceGetMemoryInfo, "total"),
            measure(pynvml.nvmlDeviceGetMemoryInfo, "used"),
            measure(pynvml.nvmlDeviceGetPowerUsage, unit=1000),
            measure(pynvml.nvmlDeviceGetEnforcedPowerLimit, unit=1000),
            measure(pynvml.nvmlDeviceGetTotalEnergyConsumption, unit=1000),
        )
    except pynvml.NVMLError:
        return None
