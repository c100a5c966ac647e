"""The geometry of a sliding window, which convolutions and pools share."""

from collections.abc import Sequence
from dataclasses import dataclass

from planner.errors import InvalidModel
from planner.importer.node import Node
from planner.ir import index
from planner.ir.expr import Expr, as_expr
from planner.ir.scalar import less, maximum, minimum
from planner.ir.tensor import Indices

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "")


@dataclass(frozen=True)
class Window:
    """Where a window lies for each output position."""

    shape: tuple[Expr, ...]
    """The spatial shape of the output."""
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Sequence[Expr]
    after: Sequence[Expr]
    reach: Sequence[int]
    """Taps from here on lie past the input's end in every window. A global pool is often written as a huge window."""

    def at(self, outputs: Indices, taps: Indices) -> Indices:
        steps = zip(outputs, taps, self.strides, self.dilations, self.before, strict=True)
        return tuple(output * stride + tap * dilation - pad for output, tap, stride, dilation, pad in steps)


def window(
    node: Node,
    sizes: Sequence[Expr],
    kernel: Sequence[Expr | int],
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Window:
    node.only("auto_pad", auto_pad, *AUTO_PADS)
    node.only("ceil_mode", ceil_mode, 0, 1)
    rank = len(sizes)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads if pads and auto_pad in ("NOTSET", "") else [0] * 2 * rank
    node.positive("each stride, dilation and kernel size", *strides, *dilations, *(as_expr(k).high for k in kernel))
    if len(pads) != 2 * rank:
        raise InvalidModel(f"pads has {len(pads)} numbers for {rank} axes")
    shape, before, after, reach = [], [], [], []
    for axis, (size, taps, stride, dilation) in enumerate(zip(sizes, kernel, strides, dilations, strict=True)):
        span = (as_expr(taps) - 1) * dilation + 1
        low, high = as_expr(pads[axis]), as_expr(pads[rank + axis])
        if auto_pad.startswith("SAME"):
            count = index.ceil_div(size, stride)
            total = maximum((count - 1) * stride + span - size, 0)
            low = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            high = total - low
        elif ceil_mode:
            # The last window may hang over the end, but must not start in the padding there.
            count = index.ceil_div(size + low + minimum(high - span + stride, 0), stride)
        else:
            count = (size + low + high - span) // stride + 1
        node.require(less(0, count), f"a window of {span} must fit in the size {size} and its padding")
        shape.append(count)
        before.append(low)
        after.append(high)
        reach.append(max(min(as_expr(taps).high, index.ceil_div(size + low, dilation).high), 1))
    return Window(tuple(shape), strides, dilations, before, after, reach)
