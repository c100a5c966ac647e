"""What an OpenCL device says of itself, as the planner's `Target` and as a hardware identity."""

import contextlib
import ctypes
import platform

import numpy as np
import pyopencl as cl

from gpu_runtime import host
from gpu_runtime.drivers.base import pci_address
from planner import Target
from planner.target import BYTE_PRODUCTS

_NVIDIA_LOCAL_KIB = {70: 96, 72: 96, 75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}
"""What one block can opt in to, by capability. The others from 8.6 on have 99 KiB."""

_FIRST_DRIVER_WITH_MAPS = 580
"""The earliest on which kernels have been seen to write tensor maps correctly."""

_PCI_BUS_INFO_KHR = 0x410F
_GET_DEVICE_INFO = ctypes.CDLL(cl._cl.__file__).clGetDeviceInfo
"""pyopencl passes on only the queries that it knows."""

_LOCAL_TEST = """
__kernel __attribute__((reqd_work_group_size(64, 1, 1))) void mirror(__global int *out) {
    __local int cells[COUNT];
    for (int i = get_local_id(0); i < COUNT; i += 64) cells[i] = i;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int i = get_local_id(0); i < COUNT; i += 64) out[i] = cells[COUNT - 1 - i];
}
"""


def kind_of(device: cl.Device) -> str:
    return "cpu" if device.type & cl.device_type.CPU else "gpu"


def is_pocl_cpu(device: cl.Device) -> bool:
    return kind_of(device) == "cpu" and device.platform.name == "Portable Computing Language"


def describe(device: cl.Device) -> Target:
    is_cpu = kind_of(device) == "cpu"
    width = min(16, max(4, _power_of_two(device.native_vector_width_float))) if is_cpu else 4
    capability = 0
    if "cl_nv_device_attribute_query" in device.extensions:
        capability = 10 * device.compute_capability_major_nv + device.compute_capability_minor_nv
    return Target(
        kind="cpu" if is_cpu else "gpu",
        dialect="opencl",
        compute_units=device.max_compute_units,
        vector_width=width,
        vector_registers=32 if is_cpu and (width == 16 or platform.machine() in ("aarch64", "arm64")) else 16,
        byte_products=BYTE_PRODUCTS[width] if is_cpu and BYTE_PRODUCTS[width] in host.processor_features() else "",
        max_group_size=device.max_work_group_size,
        # NVIDIA's compiler takes a few bytes of what the device reports for itself.
        local_bytes=device.local_mem_size - (1024 if capability else 0),
        max_argument_bytes=device.max_parameter_size,
        # Rounded, because some drivers derive it from the memory that is free, and plans are cached by target.
        max_buffer_bytes=_power_of_two(device.max_mem_alloc_size),
        fp64="cl_khr_fp64" in device.extensions,
        capability=capability,
        tensor_maps=capability == 90 and int(device.driver_version.partition(".")[0]) >= _FIRST_DRIVER_WITH_MAPS,
        slow_launches=capability > 0 or is_pocl_cpu(device),
        group_limit_varies=not is_cpu and not capability,
    )


def real_local_bytes(device: cl.Device, target: Target) -> int:
    """NVIDIA reports 48 KiB, but gives a static array all that CUDA can opt in to. Find out by trying."""
    limit = 1024 * _NVIDIA_LOCAL_KIB.get(target.capability, 99 if target.capability >= 86 else 48)
    for size in (limit, limit - 1024):
        if size > target.local_bytes and local_array_works(device, size):
            return size
    return target.local_bytes


def local_array_works(device: cl.Device, size: int) -> bool:
    count = size // 4
    result = np.zeros(count, np.int32)
    try:
        context = cl.Context([device])  # A failed launch can spoil its context, so this one is thrown away.
        queue = cl.CommandQueue(context)
        kernel = cl.Kernel(cl.Program(context, f"#define COUNT {count}\n{_LOCAL_TEST}").build(), "mirror")
        out = cl.Buffer(context, cl.mem_flags.WRITE_ONLY, size)
        kernel(queue, (64, 1, 1), (64, 1, 1), out)
        cl.enqueue_copy(queue, result, out)
    except cl.Error:
        return False
    return bool(np.array_equal(result, np.arange(count)[::-1]))


def hardware_of(device: cl.Device) -> str | None:
    """The PCI address: by the standard query, or else by a vendor's older one."""
    if "cl_khr_pci_bus_info" in device.extensions:
        parts = (ctypes.c_uint32 * 4)()
        handle, size = ctypes.c_void_p(device.int_ptr), ctypes.c_size_t(ctypes.sizeof(parts))
        if _GET_DEVICE_INFO(handle, _PCI_BUS_INFO_KHR, size, parts, None) == cl.status_code.SUCCESS:
            return pci_address(*parts)
    with contextlib.suppress(cl.Error):
        if "cl_nv_device_attribute_query" in device.extensions:
            return pci_address(device.pci_domain_id_nv, device.pci_bus_id_nv, device.pci_slot_id_nv)
        if "cl_amd_device_attribute_query" in device.extensions and kind_of(device) == "gpu":
            topology = device.topology_amd  # Its bytes are signed.
            return pci_address(0, topology.bus & 0xFF, topology.device & 0xFF, topology.function)
    return None


def _power_of_two(number: int) -> int:
    return 1 << (max(number, 1).bit_length() - 1)
