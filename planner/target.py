"""What the planner knows about a device. Drivers fill this in; the planner never touches the device itself."""

from dataclasses import dataclass, field
from typing import Literal

ByteProducts = Literal["", "avx512_vnni", "avx_vnni", "asimddp"]
BYTE_PRODUCTS: dict[int, ByteProducts] = {16: "avx512_vnni", 8: "avx_vnni", 4: "asimddp"}
"""The one that suits each vector width."""

REGISTER_FILE = 1 << 16
"""The registers that the threads on one of a GPU's multiprocessors share."""


@dataclass(frozen=True)
class Target:
    """A device's shape and limits. The defaults describe a small AVX2 processor."""

    kind: Literal["cpu", "gpu"] = "cpu"
    dialect: Literal["opencl", "cuda"] = "opencl"
    compute_units: int = 2
    """Cores, or multiprocessors."""
    vector_width: int = 8
    """Floats in one vector register of a CPU: 4, 8 or 16."""
    vector_registers: int = 16
    """16 with SSE and AVX2, 32 with AVX-512 and NEON."""
    byte_products: ByteProducts = ""
    """The feature, by Linux's name, that sums four products of bytes in each lane of a CPU's widest vectors."""
    max_group_size: int = 256
    local_bytes: int = 32 * 1024
    """Local memory that one work-group can really use, which on NVIDIA is more than OpenCL reports."""
    max_argument_bytes: int = 1024
    max_buffer_bytes: int = 1 << 31
    """The largest single allocation, a multiple of 1024. No tensor crosses a multiple of it within its region."""
    fp64: bool = True
    capability: int = 0
    """NVIDIA's compute capability, such as 90. At 0, kernels hold no vendor assembly."""
    slow_launches: bool = False
    """Whether a launch takes the host longer than a short kernel takes the device, or leaves a CPU's cores idle."""
    tensor_maps: bool = False
    """Whether, at capability 90, the compiler has the instructions that write a tensor map."""
    group_limit_varies: bool = False
    """Whether a kernel that needs many registers may be allowed fewer work-items than `max_group_size`."""
    emulates_fp8: bool = False
    """Whether `precision=fp8` keeps its roundings without fp8 instructions. That is slow, but shows their effect."""
    workspace_limit: int | None = field(default=None, compare=False)
    """The bytes that a memory budget leaves for one model's workspace, if they are too few for its usual plans.

    It is still the same device, so targets that differ in this alone are equal.
    """

    @property
    def tensor_cores(self) -> bool:
        """Whether the device has the `mma.sync` shapes and `cp.async` that all tensor-core kernels can use.

        A T4 lacks them. Only its products of halves or integers run on tensor cores: see `uses_tensor_cores`.
        """
        return self.capability >= 80

    @property
    def fp8(self) -> bool:
        """Whether the tensor cores multiply e4m3, as Ada's and Hopper's do."""
        return self.capability >= 89

    @property
    def multiplies_bytes(self) -> bool:
        return self.kind == "cpu" and self.byte_products == BYTE_PRODUCTS.get(self.vector_width)

    @property
    def clusters(self) -> bool:
        """Whether blocks can be started together, and write each other's shared memory. A chain's steps cannot."""
        return self.capability == 90 and self.dialect == "cuda" and not self.chains

    @property
    def chains(self) -> bool:
        """Whether short kernels share launches. Their blocks wait for each other, by a known memory model."""
        return self.slow_launches and (self.kind == "cpu" or self.capability >= 70)
