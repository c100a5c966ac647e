"""The planner's result: plain data that says what to compile, where everything lives and what to launch.

There are four regions. The *workspace* belongs to a lane and holds `aux` tensors, then `user` tensors. The
*persistent* region belongs to a model and is shared by all its plans. The *prepare* region exists only while it loads.
The *state* region belongs to a model too, and outlasts a run: see `planner.plan.state`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from planner.plan.formula import TOKENS, Formula, evaluate
from planner.plan.steps import Measured, Requirement, Step

MemoryClass = Literal["user", "aux", "persistent", "prepare", "state", "no_alloc", "alias"]
Region = Literal["workspace", "persistent", "prepare", "state"]

COUNTER_BYTES = 256
"""The two counters that any chain's blocks count in. They are zero before and after every launch."""
TENSOR_MAP_BYTES = 256


@dataclass(frozen=True)
class Symbol:
    """A dimension that requests choose, from `low` to `high` inclusive."""

    name: str
    low: int
    high: int


@dataclass(frozen=True)
class Port:
    """An input or output of the model. Its bytes lie dense and row-major at the start of `tensor`."""

    name: str
    dtype: str
    """NumPy's name for the type; those that it lacks, such as `bfloat16` and `int4`, are from ml_dtypes."""
    shape: tuple[Formula, ...]
    tensor: str
    strings: bool = False
    """Whether callers send or get strings, of which the tensor holds the codes. See `planner.plan.strings`."""
    labels: tuple[int | str, ...] = ()
    """If the file gives this output as maps, their keys, which name the tensor's columns."""
    examples: tuple[tuple[int | None, int], ...] = ()
    """Each column of an input that must hold a known category, and one of those. None stands for all columns."""


@dataclass(frozen=True)
class Placement:
    """One tensor in the memory map, sized at the plan's bounds."""

    name: str
    memory: MemoryClass
    dtype: str = ""
    """The type as stored: NumPy's name, or `tfloat32` for float32 that has been rounded for tensor cores."""
    shape: tuple[Formula, ...] = ()
    offset: int = 0
    """From the start of its class's memory. For an alias, from the start of `alias_of`."""
    bytes: int = 0
    first: int = 0
    last: int = 0
    """`first` and `last` are the positions, inclusive, in `Plan.kernels` between which the tensor holds its bytes.

    Where kernels touch only a `part` of it, each part is held from its own first use to its own last.
    """
    alias_of: str | None = None
    """The tensor that owns the memory; never itself an alias."""
    overwrites: str | None = None
    """A tensor of the same offset and size that dies in kernel `first`, which reads each element before writing it."""


@dataclass(frozen=True)
class Pointer:
    type: str
    name: str
    base: Literal["weights", "workspace", "state", "maps"]


@dataclass(frozen=True)
class Parts:
    """A program in pieces, from which `planner.kernels.chain` can make it one step of a longer launch."""

    helpers: tuple[str, ...]
    pointers: tuple[Pointer, ...]
    scalars: tuple[str, ...]
    body: str
    shared_bytes: int
    registers: int
    """About how many a thread needs."""


@dataclass(frozen=True)
class TensorMap:
    """How Hopper's copy engine sees an argument from byte `start` on. The first axis, the innermost, is bytes."""

    argument: int
    start: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    """What one copy moves."""


@dataclass(frozen=True)
class Program:
    """Source text with one entry point.

    Its parameters are the kernel's `arguments`, then the variant's `scalars` as 32-bit integers. In OpenCL an argument
    is a buffer and a 64-bit byte offset; in CUDA it is one pointer.
    """

    entry: str
    source: str
    group: tuple[int, int, int]
    """The work-group size, which never changes."""
    shared_bytes: int = 0
    """Dynamic shared memory to launch with. Always 0 in OpenCL, where local arrays are static."""
    hopper: bool = False
    """Needs the `sm_90a` target. OpenCL sources hide those instructions in PTX comments that start with `//sm_90a `."""
    buffers: tuple[int, ...] = ()
    """If given, argument i lies in the buffer of argument `buffers[i]`, and has no buffer parameter unless that is i.

    NVIDIA's OpenCL spends host time on every buffer parameter of every launch.
    """
    parts: Parts | None = None
    """Given for run kernels, on targets with `chains`."""
    maps: tuple[TensorMap, ...] = ()
    """If there are any, one more argument points to them, as `planner.kernels.tensor_maps` writes them."""


@dataclass(frozen=True)
class Variant:
    """One way to run a kernel. All variants of a kernel compute the same values, up to rounding."""

    label: str
    program: str
    """A key of `ModelPlan.programs`. It is a digest of the program, so equal kernels share it across models."""
    grid: tuple[Formula, Formula, Formula]
    """Work-groups along each axis. If any is 0, the launch is skipped."""
    scalars: tuple[Formula, ...] = ()
    """In a plan that has `sizes`, those of run kernels are numbers: the places there of the symbols that they read."""
    apart: bool = False
    """Whether it leaves the work to the kernel's stages: see `Plan.stages_of`. Its own grid is empty."""


@dataclass(frozen=True)
class Argument:
    tensor: str
    writes: bool = False
    part: tuple[int, int] | None = None
    """If the kernel touches only some of the tensor's bytes, those from the first number up to the second."""


@dataclass(frozen=True)
class Choice:
    """Use `variant` while the kernel's size is at most `up_to`. `dims` is a typical shape in that range, for tuning."""

    up_to: int
    variant: int
    dims: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Kernel:
    """One fused group. It is one launch, or one step of a chain."""

    name: str
    stage: Literal["prepare", "run"]
    skeleton: str
    ops: tuple[str, ...]
    nodes: tuple[str, ...]
    tiles: int
    ends_because: str
    arguments: tuple[Argument, ...]
    internal: tuple[str, ...]
    """The `no_alloc` values that link its components."""
    variants: tuple[Variant, ...]
    size: Formula = 0
    choices: tuple[Choice, ...] = (Choice(0, 0),)
    """The untuned defaults, by rising `up_to`. The last also serves every larger size."""
    flops: Formula = 0
    traffic: Formula = 0
    """The fewest bytes that the kernel must read and write."""
    stages: tuple[tuple[str, ...], ...] = ()
    """In a kernel of several products, the operators of each product or window, in the order in which they run."""


@dataclass(frozen=True)
class Upload:
    """Before the kernel at position `before`, copy `bytes` from the weights file at `source` to the start of `tensor`.

    A position past the last prepare kernel means the end of the stage.
    """

    tensor: str
    source: int
    bytes: int
    before: int


@dataclass(frozen=True)
class MemoryUse:
    aux: int
    aux_lower_bound: int
    """The most aux bytes live at one step."""
    aux_unshared: int
    """What the aux tensors would take if none shared an address."""
    user: int
    persistent: int
    prepare: int
    state: int = 0
    """The caches that kernels append to."""

    @property
    def workspace(self) -> int:
        return self.aux + self.user


@dataclass(frozen=True)
class Packing:
    """The planner's proof that a batch's rows can differ in the symbol `length`, each giving what it would alone.

    In every input and output the rows lie end to end, with no padding. Kernels take `length` for the longest row's.
    """

    rows: str
    length: str
    most_rows: int
    most_tokens: int
    """With `most_rows`, what one batch can hold. A token is one step along `length`."""
    starts: str | None
    """A `user` tensor of int32 that must hold each row's first token, and then the number of tokens."""
    owners: str | None
    """A `user` tensor of int32 that must hold each token's row. Either is None if no kernel reads it."""
    slots: str | None = None
    """In a plan with caches, a `user` tensor of int32 that must hold each row's slot. No two rows may share one."""
    pasts: str | None = None
    """Likewise, how many positions each slot holds already. With its row's, at most `State.most_positions`."""

    @property
    def note(self) -> str:
        room = f"{self.most_tokens} positions in {self.most_rows} rows"
        return f"requests that differ in {self.length} share a batch with no padding, up to {room}"

    @property
    def tables(self) -> list[str]:
        return [table for table in (self.starts, self.owners, self.slots, self.pasts) if table is not None]

    def sizes(self, lengths: Sequence[int]) -> dict[str, int]:
        """Of a batch whose rows have these lengths."""
        return {self.rows: len(lengths), self.length: max(lengths, default=0), TOKENS: sum(lengths)}

    def shape_of(self, port: Port, sizes: Mapping[str, int]) -> tuple[int, ...]:
        """In such a batch, a port that has the length starts with one axis of tokens in place of rows and length."""
        if self.length not in port.shape:
            return tuple([evaluate(size, sizes) for size in port.shape])
        return sizes[TOKENS], *[evaluate(size, sizes) for size in port.shape[1:] if size != self.length]


@dataclass(frozen=True)
class Plan:
    """The model for every shape within its bounds, or, in a hot plan, for those that agree with `bound`.

    `kernels` lists the prepare stage, then the run stage. The prepare kernels, the uploads and the places of
    `persistent` and `prepare` tensors are the same in all plans of a model, so the stage runs once.
    """

    bound: dict[str, int]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    requirements: tuple[Requirement, ...]
    kernels: tuple[Kernel, ...]
    tensors: tuple[Placement, ...]
    uploads: tuple[Upload, ...]
    memory: MemoryUse
    status: str | None = None
    """A `user` tensor of one int32, to be zeroed before a run. A kernel that meets a bad index stores n > 0 there."""
    faults: tuple[str, ...] = ()
    """The message for status n is `faults[n - 1]`. The outputs of such a run mean nothing."""
    sizes: str | None = None
    """A `user` tensor that must hold the value of each of `symbols` as an int32.

    Run kernels work out their own grids from it. So a launch may have more work-groups, and those leave at once.
    """
    symbols: tuple[str, ...] = ()
    limits: tuple[Symbol, ...] = ()
    """In an extra plan, the symbols and ranges that take the place of the model's."""
    batched: bool = True
    """False for an extra plan that the model's proof of batching does not cover."""
    packing: Packing | None = None
    steps: tuple[Step, ...] = ()
    """The order of a run, if it is not simply all run kernels from first to last."""
    measured: tuple[Measured, ...] = ()
    """The symbols to which the steps give values."""
    readings: str | None = None
    """A `user` tensor of int64, in which a segment leaves the sizes that it measures."""

    @cached_property
    def placements(self) -> dict[str, Placement]:
        return {tensor.name: tensor for tensor in self.tensors}

    @cached_property
    def typical_shapes(self) -> tuple[dict[str, int], ...]:
        """The distinct shapes at which run kernels are chosen and tuned."""
        choices = (choice for kernel in self.kernels if kernel.stage == "run" for choice in kernel.choices)
        return tuple({tuple(choice.dims.items()): choice.dims for choice in choices}.values())

    def stages_of(self, position: int) -> range:
        """Where a fusion is in doubt, the plan has both forms: a kernel for each stage, and then the joined one.

        These are the positions of the former, which run only if the joined kernel's variant is `apart`.
        """
        kernel = self.kernels[position]
        return range(position - len(kernel.stages) * any(variant.apart for variant in kernel.variants), position)

    def address(self, name: str) -> tuple[Region, int]:
        """The region and byte offset of a tensor, through any alias."""
        tensor, shift = self.placements[name], 0
        if tensor.alias_of is not None:
            tensor, shift = self.placements[tensor.alias_of], tensor.offset
        if tensor.memory == "persistent" or tensor.memory == "prepare" or tensor.memory == "state":
            return tensor.memory, tensor.offset + shift
        return "workspace", tensor.offset + shift + (self.memory.aux if tensor.memory == "user" else 0)
