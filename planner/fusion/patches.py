"""Groups with several products on tensor cores: a product, a depthwise window and a product, or any two of those.

A block takes a *patch* of the result's pixels. A window needs only the pixels around that patch, and keeps channels
apart. A product that takes one pixel at a time can sum over its channels in any portions. So the *hidden* channels
between the groups pass through shared memory, a chunk at a time. This module proves that structure.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from planner.fusion.group import Group, Refused
from planner.ir import index
from planner.ir.expr import TRUE, ZERO, Expr
from planner.ir.primitives import Contract
from planner.ir.scalar import conjuncts
from planner.ir.tensor import Tensor, extents

MOST_STAGES = 3
_MOST_TAPS = 7
_MOST_STRIDE = 2
_CHANNEL_UNIT = 8


class Slide(NamedTuple):
    """Along one axis of the image, result i reads the inputs at `stride * i + dilation * tap - padding`."""

    inputs: int
    results: int
    taps: int
    stride: int
    dilation: int
    padding: int

    def span(self, results: int) -> int:
        """From the first input that so many results in a row read, to the last."""
        return self.stride * (results - 1) + self.dilation * (self.taps - 1) + 1

    def most_inputs(self, results: int) -> int:
        """The most inputs, not counting padding, that one patch spans if each has so many results."""
        spans = ((first, min(results, self.results - first)) for first in range(0, self.results, results))
        edges = ((self.stride * first - self.padding, self.span(count)) for first, count in spans)
        return max(1, *(min(start + length, self.inputs) - max(start, 0) for start, length in edges))


class Window(NamedTuple):
    images: Expr
    down: Slide
    across: Slide


def is_depthwise(group: Group) -> bool:
    """Whether it starts with a sum of products over a window of an image."""
    first = group.components[0]
    sums_products = first.reduction == "add" and first.value is not None and first.value.op == "mul"
    return group.kind == "window" and sums_products and len(group.over) in (1, 2) and len(first.at) == 4


def window_of(groups: Sequence[Group]) -> Window | None:
    """The window of groups that can run in patches, if they have one.

    Each is a product or `is_depthwise`, has one result, and reads that of the one before.
    Raises `Refused`, with a message that completes "the two do not run in patches, because".
    """
    windows = [place for place, group in enumerate(groups) if is_depthwise(group)]
    if len(windows) > 1 or (len(groups) == MOST_STAGES and windows != [1]):
        raise Refused("a kernel takes at most a product, a window and a product")
    for producer, reader in pairwise(groups):
        result, channels = _passed_on(producer, reader), _channels(producer)
        if not channels.constant or int(channels) % _CHANNEL_UNIT:
            raise Refused(f"the channels between them are not a fixed multiple of {_CHANNEL_UNIT}")
        if is_depthwise(reader) and (_pixels_read(reader).value is not result or _channels(reader) is not channels):
            raise Refused("the window does not slide over the product's columns")
        if not is_depthwise(reader) and not _reads_as_matrix(reader, result, channels):
            raise Refused("the second does not take the first's result one row at a time")
    return _window(groups[windows[0]]) if windows else None


def _pixels_read(group: Group) -> Expr:
    """The factor of a window's terms that moves with the pixel."""
    value, pixel = group.components[0].value, set(group.axes[:-1])
    assert value is not None
    moving = [factor for factor in value.args if not pixel.isdisjoint(factor.variables)]
    if len(moving) != 1 or moving[0].op != "load" or len(moving[0].loads) > 1:
        raise Refused("the window's terms are not pixels times weights")
    return moving[0]


def _window(group: Group) -> Window:
    pixels = _pixels_read(group)
    tensor, at = pixels.value, pixels.args[1:]
    order = range(tensor.rank) if tensor.order is None else tensor.order
    places, sizes = [at[axis] for axis in order], [tensor.shape[axis] for axis in order]
    axes = [group.components[0].at[axis] for axis in order] if tensor.rank == 4 else []
    in_order = axes and [axis for axis in axes if axis is not ZERO] == [axis for axis in group.axes if axis is not ZERO]
    if not in_order or places[::3] != axes[::3] or tuple(sizes[::3]) != extents(axes[::3]) or axes[3] is ZERO:
        raise Refused("the window does not read whole images with their channels last")
    if not all(size.constant for size in (*sizes[1:], *extents(axes[1:]), *extents(group.over))):
        raise Refused("that takes images of a fixed size")
    if conjuncts(tensor.padded(at).args[0]) != conjuncts(pixels.args[0]):
        raise Refused("the window is not a rectangle over an image that is padded with zeros")
    # An axis of a single tap is not among the group's.
    taps = (*group.over, ZERO)[:2] if group.over[0] in places[1].variables else (ZERO, *group.over)[-2:]
    return Window(sizes[0], *map(_slide, places[1:3], sizes[1:3], axes[1:3], taps))


def _slide(place: Expr, size: Expr, result: Expr, tap: Expr) -> Slide:
    stride, dilation = _step(place, result), _step(place, tap)
    padding = (stride * result + dilation * tap - place).constant
    if padding is None or min(stride, dilation) < 1:
        raise Refused("the window does not slide evenly")
    if stride > _MOST_STRIDE or int(tap.extent) > _MOST_TAPS:
        raise Refused(f"that takes windows of at most {_MOST_TAPS} taps a side, at strides of at most {_MOST_STRIDE}")
    return Slide(int(size), int(result.extent), int(tap.extent), stride, dilation, int(padding))


def _step(place: Expr, axis: Expr) -> int:
    """How far the place moves with the axis, if that is a number, and otherwise 1."""
    step = index.stride_along(place, axis) if axis.op == "variable" else None
    return int(step) if step is not None and step.constant else 1


def _channels(group: Group) -> Expr:
    return index.product(extents(group.root.columns if isinstance(group.root, Contract) else group.axes[-1:]))


def _passed_on(producer: Group, reader: Group) -> Tensor:
    """The producer's result, which it stores as it computes it, and which the reader reads in one place."""
    (output,) = producer.outputs
    result, axes = output.destination, producer.axes
    in_order = result.address(output.at) is index.flatten(axes, extents(axes))
    if not in_order or output.source.when is not TRUE or result.size is not index.product(extents(axes)):
        raise Refused("the result is stored in another order than it is computed in")
    if sum(load.op == "load" and load.value is result for e in reader.expressions for load in e.loads) > 1:
        raise Refused("the result is read twice")
    return result


def _reads_as_matrix(product: Group, result: Tensor, depth: Expr) -> bool:
    root = product.root
    if not isinstance(root, Contract) or root.left.op != "load" or root.left.value is not result:
        return False
    axes = (*(axis for axis in product.axes if axis in root.rows), *root.over)
    whole = index.product(extents(axes)) is result.size and index.product(extents(root.over)) is depth
    in_order = result.address(root.left.args[1:]) is index.flatten(axes, extents(axes))
    return whole and in_order and root.left.args[0] is TRUE
