"""The tuning space of a kernel of patches, and where each point keeps things in shared memory."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import product
from math import ceil, gcd
from typing import NamedTuple

from planner.fusion.patches import Window
from planner.kernels.spec import Spec
from planner.layout.packing import VECTOR_BYTES
from planner.target import REGISTER_FILE, Target

FRAGMENT = 16
"""The rows of one `mma`."""
GROUP = 8
"""Its columns."""
_LOOP_REGISTERS = 48
_MOST_REGISTERS = 232
_EXPANDED_SUMS = 32
"""For each thread. Before a window, the first product takes as many fragments at a time as give so many sums."""
_WIDTHS, _LINES, _GROUPS, _WARPS = (4, 8, 16), (1, 2, 4, 7, 8), (2, 4), (1, 2, 3, 4, 5, 6, 8, 9, 10, 12, 16)
_LARGEST_CLUSTER, _MOST_RESIDENT = 8, 8


class Sizes(NamedTuple):
    """Of the stages. A product that is missing has no `depth`, or no `columns`."""

    depth: int
    """Of the first product, which *expands*."""
    hidden: int
    window: Window | None
    columns: int
    """Of the last product, which *projects*."""
    element: int
    """The bytes of an operand's element."""

    @classmethod
    def of(cls, spec: Spec) -> "Sizes":
        first, last = spec.stages[0].spec, spec.stages[-1].spec
        depth = int(first.over[0].extent) if first.kind == "contraction" else 0
        columns = int(last.column.extent) if last.kind == "contraction" else 0
        return cls(depth, int(first.column.extent), spec.window, columns, spec.operand_type.size)

    @property
    def taps(self) -> int:
        return self.window.down.taps * self.window.across.taps if self.window else 0


class Region(NamedTuple):
    """A part of shared memory, which holds one or two buffers."""

    start: int
    size: int
    buffers: int

    @property
    def end(self) -> int:
        return self.start + self.size * self.buffers

    def buffer(self, number: str | int) -> str:
        """The address of one, in C."""
        return f"origin + {self.start}" + f" + (({number}) & 1) * {self.size}" * (self.buffers > 1)


class Layout(NamedTuple):
    """A cluster's inbox lies over the first two regions, which are free by the time that it is needed."""

    inputs: Region
    expanding: Region
    """With `projecting`, the weights of one chunk."""
    hidden: Region
    """What the window reads."""
    projecting: Region
    summed: Region
    """What the last product reads."""
    hidden_plane: int
    summed_plane: int
    size: int


@dataclass(frozen=True)
class PatchTiling:
    """A patch is `lines` fragments. In an image, the 16 rows of each are `across` pixels of each of a few *strips*."""

    sizes: Sizes
    across: int
    lines: int
    warps: int
    groups: int
    """Of hidden channels, that one warp takes through the first product and the window."""
    parts: int
    """Blocks that divide the hidden channels. If a product sums over those, they are a cluster."""
    stays: bool
    """Whether a block goes on to other patches. It then has a single chunk, whose weights it keeps."""

    @property
    def label(self) -> str:
        patch = f"{self.height}x{self.width} of {self.across}" if self.sizes.window else f"{FRAGMENT * self.lines} rows"
        parts = f" in {self.parts} parts" * (self.parts > 1)
        return f"{patch} by {self.chunk}/{self.threads}{parts}{' staying' * self.stays}"

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def chunk(self) -> int:
        """Hidden channels in one step."""
        return self.warps * self.groups * GROUP

    @property
    def planes(self) -> int:
        """The 16-byte pieces of a pixel's chunk."""
        return self.chunk * self.sizes.element // VECTOR_BYTES

    @property
    def steps(self) -> int:
        return ceil(self.sizes.hidden / self.chunk / self.parts)

    @property
    def buffers(self) -> int:
        return min(self.steps, 2)

    @property
    def cluster(self) -> int:
        return self.parts if self.sizes.columns else 1

    @cached_property
    def patches(self) -> tuple[int, int]:
        """Down an image, and across it."""
        assert self.sizes.window
        _, down, across = self.sizes.window
        return ceil(down.results / (FRAGMENT // self.across * self.lines)), ceil(across.results / self.across)

    @property
    def height(self) -> int:
        assert self.sizes.window
        return ceil(self.sizes.window.down.results / self.patches[0])

    @property
    def width(self) -> int:
        assert self.sizes.window
        return ceil(self.sizes.window.across.results / self.patches[1])

    @cached_property
    def seen(self) -> tuple[int, int]:
        """The height and the width of the hidden pixels that a block holds. All lie within the image."""
        if (window := self.sizes.window) is None:
            return FRAGMENT * self.lines, 1
        return window.down.most_inputs(self.height), window.across.most_inputs(self.width)

    @property
    def fragments(self) -> int:
        """Of hidden pixels."""
        return ceil(self.seen[0] * self.seen[1] / FRAGMENT)

    @property
    def batch(self) -> int:
        """Fragments that are expanded together."""
        batches = ceil(self.fragments * self.groups * 4 / _EXPANDED_SUMS) if self.sizes.window else 1
        return ceil(self.fragments / batches)

    @property
    def slices(self) -> int:
        """Matrix instructions along the first product's depth."""
        return ceil(self.sizes.depth * self.sizes.element / (2 * VECTOR_BYTES))

    @cached_property
    def share(self) -> tuple[int, int]:
        """Of the last product, the lines and the groups of columns that one warp takes."""
        groups = ceil(self.sizes.columns / GROUP)
        ways = range(1, min(self.warps, self.lines) + 1)
        shares = [(ceil(self.lines / down), ceil(groups / (self.warps // down))) for down in ways]
        return min(shares, key=lambda share: share[0] * share[1] + 2 * share[0] + share[1]) if groups else (0, 0)

    @cached_property
    def teams(self) -> tuple[int, int]:
        """The warps that have such a share, down and across."""
        down, wide = self.share
        return (ceil(self.lines / down), ceil(self.sizes.columns / GROUP / wide)) if down else (0, 0)

    @property
    def padded_columns(self) -> int:
        return self.teams[1] * self.share[1] * GROUP

    @property
    def lanes(self) -> int:
        """The neighbouring columns of the last product that a thread ends with."""
        return gcd(2 * self.share[1], VECTOR_BYTES // self.sizes.element)

    @property
    def hidden_lanes(self) -> int:
        """Likewise for hidden channels. They are only worth permuting where they may meet memory."""
        between_products = self.sizes.window and self.sizes.columns
        return 2 if between_products else gcd(2 * self.groups, VECTOR_BYTES // self.sizes.element)

    @property
    def lots(self) -> int:
        """A cluster deals out the last product's results in lots: a line by `4 * lanes` columns."""
        return self.lines * self.padded_columns // (4 * self.lanes)

    @property
    def inbox(self) -> int:
        """The bytes of the lots that one block of a cluster may send to another."""
        return ceil(self.lots / self.cluster) * FRAGMENT * 4 * self.lanes * 4 * (self.cluster > 1)

    @cached_property
    def layout(self) -> Layout:
        """Rows and planes are padded, so that the pieces which are accessed together lie in different banks.

        Where nothing else is on its way to `hidden`, the window's results take the place of its pixels.
        """
        pitch = (2 * self.slices + 1) * VECTOR_BYTES * bool(self.slices)
        hidden_plane = (max(self.fragments, self.lines) * FRAGMENT + 1) * VECTOR_BYTES * bool(self.sizes.window)
        fetched = 2 if self.stays else 1 if pitch else self.buffers
        inputs = Region(0, self.fragments * FRAGMENT * pitch, fetched)
        expanding = Region(inputs.end, self.chunk * pitch, self.buffers)
        free = max(expanding.end, self.cluster * self.inbox)
        hidden = Region(free, self.planes * hidden_plane, 1 if pitch else fetched)
        projecting = Region(hidden.end, self.padded_columns * (self.planes + 1) * VECTOR_BYTES, self.buffers)
        if not self.sizes.columns or (hidden_plane and self.steps == hidden.buffers == 1):
            return Layout(inputs, expanding, hidden, projecting, hidden, hidden_plane, hidden_plane, projecting.end)
        plane = (self.lines * FRAGMENT + 32 // (self.hidden_lanes * self.sizes.element) % 8) * VECTOR_BYTES
        summed = Region(projecting.end, self.planes * plane, self.buffers)
        return Layout(inputs, expanding, hidden, projecting, summed, hidden_plane, plane, summed.end)

    @property
    def shared_bytes(self) -> int:
        """The last piece is a cluster's barrier."""
        return self.layout.size + VECTOR_BYTES

    @cached_property
    def registers(self) -> int:
        """About how many a thread needs. Without a window, a residual may wait beside the first product's sums."""
        reused = 2 * self.slices * self.groups * (self.batch < self.fragments)
        expanding = 4 * self.groups * self.batch * bool(self.slices) + reused
        in_lines = 4 * self.groups * self.lines
        working = max(expanding, in_lines) if self.sizes.window else expanding + in_lines * self.sizes.element // 4
        sums, weights = 4 * self.share[0] * self.share[1], self.groups * (self.sizes.taps * self.sizes.element // 2 + 4)
        held = weights + (working + sums if self.steps > 1 else max(working, sums))
        return held + _LOOP_REGISTERS + 16 * self.stays

    def resident(self, target: Target) -> int:
        """Blocks that fit on a multiprocessor, each of whose quarters has its own registers."""
        warps = 4 * (REGISTER_FILE // 4 // (256 * ceil(self.registers / 8)))
        return min((target.local_bytes + 1024) // (self.shared_bytes + 1024), warps // self.warps, _MOST_RESIDENT)


@lru_cache(maxsize=256)
def tilings(sizes: Sizes, target: Target) -> tuple[PatchTiling, ...]:
    """Those that fit, and in which neither a warp nor half of the patch is idle throughout."""
    return tuple(t for t in _space(sizes, target) if t.registers <= _MOST_REGISTERS and t.resident(target))


def _space(sizes: Sizes, target: Target) -> Iterator[PatchTiling]:
    for groups, warps in product(_GROUPS, (count for count in _WARPS if 32 * count <= target.max_group_size)):
        chunks = ceil(sizes.hidden / (warps * groups * GROUP))
        if chunks * (warps - 1) * groups * GROUP >= sizes.hidden or (warps < 3 and chunks > 1):
            continue
        most = chunks if not sizes.columns else _LARGEST_CLUSTER if target.clusters else 1
        divisions = sorted({parts for steps in range(1, chunks + 1) if (parts := ceil(chunks / steps)) <= most})
        for across, lines, parts in product(_WIDTHS if sizes.window else (FRAGMENT,), _LINES, divisions):
            t = PatchTiling(sizes, across, lines, warps, groups, parts, stays=False)
            if not sizes.window or _is_filled(t):
                yield t
                if t.steps == t.cluster == 1:
                    yield replace(t, stays=True)


def _is_filled(t: PatchTiling) -> bool:
    tall = 2 * t.height > FRAGMENT // t.across * t.lines or t.lines == _LINES[0]
    return tall and (2 * t.width > t.across or t.across == _WIDTHS[0])
