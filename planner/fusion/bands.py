"""Groups with several products: a run of groups, each the only reader of the one before, computed band by band.

Results are seen as images made of *lines*, such as rows of pixels. A work-item takes a *band* of the last group's lines
and walks down it, a few lines in each *pass*. Every earlier group computes only the lines that the next one now needs,
into a buffer that stays in the core's cache. Lines at a band's edge are computed by both bands, and none other twice.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import ceil, lcm
from typing import NamedTuple

from planner.fusion.group import Group, Refused
from planner.ir import index
from planner.ir.dtypes import DType
from planner.ir.expr import TRUE, Expr
from planner.ir.primitives import Contract, Winograd
from planner.ir.tensor import extents
from planner.target import Target

MOST_STAGES = 4
_CACHE_BYTES = 256 * 1024
"""For the buffers, and as much again for the weights. The second-level cache of a core holds that."""
_SMALL_SHARE = 1 / 8
"""A result that takes less of it is left alone, so that the layers of a small model go on sharing their programs."""
_BANDS_PER_CORE = (4, 2, 1)
_NEGLIGIBLE = 1.01
_ABOUT_AS_QUICK = 1.05
"""The estimates are no better than this. Such a kernel is made only where it lowers the arena's peak."""
_SLOWER = "that would be slower: bands would be too few, or repeat too many lines or weights"
# Costs are in the time of one floating-point operation of a product.
_WINDOW_OPERATION, _WINOGRAD_OPERATION, _BYTE, _LAUNCH = 2.5, 0.4, 2.0, 4e6


class Reach(NamedTuple):
    """Line y reads lines `stride * y + first` to `stride * y + last` of the result before, where they exist."""

    stride: int
    first: int
    last: int


@dataclass(frozen=True)
class Lines:
    """How one group's result divides."""

    count: int
    """In an image."""
    elements: int
    """In a line."""
    reach: Reach | None
    """None in the first group, which reads from memory."""
    unit: int = 1
    """It computes so many lines together, from a multiple of this. Winograd's squares are four high."""


@dataclass(frozen=True)
class Banding:
    images: Expr
    lines: tuple[Lines, ...]
    """For each group."""
    held: tuple[int, ...]
    """The most lines of each that one pass needs."""
    bands: int
    """In an image, if it is the only one."""
    saving: float
    """The estimated time that the groups would take apart, less this. It may be a little below zero."""


def banded(groups: Sequence[Group], target: Target) -> Banding:
    """The best way to run these as one kernel. No other may read the results before the last.

    Raises `Refused`, with a message that completes "they do not run in bands, because".
    """
    divisions, bandings, refusal = [], [], Refused("their results cannot be divided into the same lines")
    for depth in range(min(map(_outer_axes, groups))):
        try:
            divisions.append((index.product(extents(groups[0].axes[:depth])), _lines(groups, depth)))
        except Refused as error:
            refusal = error
    for images, lines in divisions:
        try:
            bandings.append(_banding(groups, images, lines, target))
        except Refused as error:
            refusal = error
    if not bandings:
        raise refusal
    return max(bandings, key=lambda banding: banding.saving)


def _outer_axes(group: Group) -> int:
    """How many of its first axes could count the lines. A window's body keeps its last two for itself."""
    if not isinstance(root := group.root, Contract):
        return len(group.axes) - 2
    return len(root.rows) if set(group.axes[: len(root.rows)]) == set(root.rows) and not root.batch else 0


def _lines(groups: Sequence[Group], depth: int) -> tuple[Lines, ...]:
    """The groups' axes before `depth` choose the image, and the one at `depth` the line."""
    shapes = [extents(group.axes[depth:]) for group in groups]
    if not all(size.constant for shape in shapes for size in shape):
        raise Refused("that takes images of a fixed size")
    reaches = [None, *(_reach(producer, reader, depth) for producer, reader in pairwise(groups))]
    return tuple(
        Lines(int(count), int(index.product(inner)), reach, _unit(group, depth))
        for group, (count, *inner), reach in zip(groups, shapes, reaches, strict=True)
    )


def _unit(group: Group, depth: int) -> int:
    if not isinstance(group.root, Winograd):
        return 1
    if depth != len(group.root.rows) - 2:
        raise Refused("their results cannot be divided into the same lines")
    return Winograd.TILE


def common_unit(lines: Iterable[Lines]) -> int:
    """Bands and passes begin at a multiple of so many lines of the last group."""
    return lcm(*(own.unit for own in lines))


def _banding(groups: Sequence[Group], images: Expr, lines: tuple[Lines, ...], target: Target) -> Banding:
    if any(4 * own.count * own.elements < _CACHE_BYTES * _SMALL_SHARE for own in lines[:-1]):
        raise Refused("the result is small enough to stay in the cache as it is")
    costs = _Costs(groups, lines, max(images.low, 1), target.compute_units)
    choices = [min(ceil(share * target.compute_units / costs.images), costs.units) for share in _BANDS_PER_CORE]
    least = min(map(costs.together, choices))
    bands = next(bands for bands in choices if costs.together(bands) <= _NEGLIGIBLE * least)
    if costs.together(bands) > _ABOUT_AS_QUICK * costs.apart():
        raise Refused(_SLOWER)
    saving = costs.apart() - costs.together(bands)
    return Banding(images, lines, tuple(_needed(lines, costs.step(bands))), bands, saving)


def _reach(producer: Group, reader: Group, depth: int) -> Reach:
    """The proof that a line of the reader needs only a few of the producer's, all of the same image."""
    (output,) = producer.outputs
    result, axes = output.destination, producer.axes
    plain = result.address(output.at) is index.flatten(axes, extents(axes)) and set(axes) <= set(output.at)
    if not plain or output.source.when is not TRUE or result is not output.source.tensor:
        raise Refused("the result is stored in another order than it is computed in")
    if result.stored_as is not DType.F32:
        raise Refused("the result is not float32")
    *image, line = (output.at.index(axis) for axis in axes[: depth + 1])
    strides, offsets = set(), []
    for at in (load.args[1:] for load in _loads(reader) if load.value is result):
        stride = index.stride_along(at[line], reader.axes[depth])
        same_image = all(
            at[p] is axis and axis.extent is result.shape[p] for p, axis in zip(image, reader.axes, strict=False)
        )
        if not same_image or stride is None or (stride.constant or 0) < 1:
            raise Refused("the result is not read line by line")
        strides.add(int(stride))
        offsets.append(at[line] - stride * reader.axes[depth])
    if len(strides) != 1:
        raise Refused("the result is not read line by line")
    return Reach(strides.pop(), min(offset.low for offset in offsets), max(offset.high for offset in offsets))


def _loads(group: Group) -> Iterator[Expr]:
    return (load for expression in group.expressions for load in expression.loads if load.op == "load")


def _needed(lines: Sequence[Lines], last: int) -> list[int]:
    """The most lines of each group that so many of the last group's need, from a multiple of the common unit."""
    first, stop, counts = 0, last, [last]
    for producer, reader in reversed(list(pairwise(lines))):
        assert reader.reach
        reach, unit = reader.reach, producer.unit
        first = (reach.stride * first + reach.first) // unit * unit
        stop = ceil((reach.stride * (stop - 1) + reach.last + 1) / unit) * unit
        counts.append(min(stop - first, producer.count))
    return counts[::-1]


class _Costs:
    def __init__(self, groups: Sequence[Group], lines: Sequence[Lines], images: int, cores: int) -> None:
        self.images, self._lines, self._cores = images, lines, cores
        self._unit = common_unit(lines)
        self.units = ceil(lines[-1].count / self._unit)
        self._work, self._weights = [], 0
        for group, own in zip(groups, lines, strict=True):
            root = group.root
            terms = index.product(extents(root.over if isinstance(root, Contract) else group.over)).high
            operation = _WINOGRAD_OPERATION if isinstance(root, Winograd) else 1 if root else _WINDOW_OPERATION
            self._work.append(2 * terms * own.elements * operation)
            if isinstance(root, Contract):
                self._weights += 4 * terms * index.product(extents(root.columns)).high

    def apart(self) -> float:
        work = sum(work * own.count for work, own in zip(self._work, self._lines, strict=True))
        moved = 2 * self._bytes([own.count for own in self._lines])
        return (self.images * (work + _BYTE * moved) + _BYTE * self._weights) / self._cores + _LAUNCH * len(self._lines)

    def together(self, bands: int) -> float:
        height = ceil(self.units / bands) * self._unit
        work = sum(work * count for work, count in zip(self._work, _needed(self._lines, height), strict=True))
        rounds = ceil(self.images * bands / self._cores)
        fetches = rounds * ceil(height / self.step(bands)) if self._weights > _CACHE_BYTES else 1
        return rounds * work + _BYTE * self._weights * fetches + _LAUNCH

    def step(self, bands: int) -> int:
        """The last group's lines in a pass: as many as the cache has room for, and the same number in each pass."""
        height = most = ceil(self.units / bands)
        while most and self._bytes(_needed(self._lines, most * self._unit)) > _CACHE_BYTES:
            most = min(most - 1, _CACHE_BYTES // self._bytes([1] * len(self._lines)))
        if not most:
            raise Refused("the lines that are read together would not stay in a core's cache")
        return ceil(height / ceil(height / most)) * self._unit

    def _bytes(self, counts: Sequence[int]) -> int:
        """Of so many lines of each result but the last."""
        return sum(4 * own.elements * count for own, count in zip(self._lines[:-1], counts, strict=False))
