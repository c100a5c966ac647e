"""Where a block of a kernel of patches is, and which pixels and channels the rows and columns of its fragments are."""

from planner.fusion.patches import Window
from planner.ir import index
from planner.ir.expr import TRUE, ZERO, Expr, const
from planner.ir.polynomial import content
from planner.kernels.common.partition import name_bounds, place_group, run_of
from planner.kernels.patches.tilings import FRAGMENT, PatchTiling
from planner.kernels.writer.block import flag
from planner.kernels.writer.lanes import Lanes
from planner.kernels.writer.source import Source

Position = tuple[Expr, Expr]
"""An index, and whether it exists."""


def condition(block: Lanes, *tests: str) -> Expr:
    """Whether all of these C expressions hold."""
    if not tests:
        return TRUE
    name = block.source.fresh("live")
    block.add(f"const bool {name} = {' && '.join(tests)};")
    return flag(name)


def channel(block: Lanes, t: PatchTiling, step: str, offset: str, lane: Expr = ZERO) -> Position:
    """The hidden channels from an offset in a step's chunk."""
    start, whole = f"(part * STEPS + {step}) * {t.chunk} + {offset}", t.parts * t.steps * t.chunk == t.sizes.hidden
    return run_of(block, "channel", start, const(t.sizes.hidden), lane, whole)


def count_patches(rows: Expr, t: PatchTiling) -> Expr:
    """`rows` are the last stage's."""
    if t.sizes.window:
        return t.sizes.window.images * t.patches[0] * t.patches[1]
    return index.ceil_div(rows, FRAGMENT * t.lines)


class RowPlaces:
    """With no window, a patch is a run of rows. They count as an image that is one pixel wide."""

    def __init__(self, source: Source, t: PatchTiling) -> None:
        self._rows, self._count = source.spec.row.extent, FRAGMENT * t.lines
        self.of_patch = Lanes(source)
        self.of_patch.add(f"const int first_row = patch * {self._count};")

    def slot(self, y: str, x: str) -> str:
        return y

    def hidden_pixel(self, block: Lanes, y: str, x: str) -> Position:
        return run_of(block, "row", f"first_row + {y}", self._rows, ZERO, content(self._rows) % self._count == 0)

    def result_pixel(self, block: Lanes, line: str, row: str) -> Position:
        return self.hidden_pixel(block, f"({line}) * {FRAGMENT} + {row}", "0")

    expanded_pixel = result_pixel


class ImagePlaces:
    """A pixel is given as a row of its stage: its number among those of all images."""

    def __init__(self, source: Source, t: PatchTiling, window: Window) -> None:
        self._t, (images, self._down, self._across) = t, window
        self.of_patch = block = Lanes(source)
        """Declares where `patch` starts: its results at `first_y` and `first_x`, its inputs at `top` and `left`."""
        _, (self._image, y, x) = place_group(block, ("image", "patch_y", "patch_x"), (images, *t.patches), "patch")
        name_bounds(block, first_y=y * t.height, first_x=x * t.width)
        for name, first, slide, seen in zip(("top", "left"), ("first_y", "first_x"), window[1:], t.seen, strict=True):
            wanted = f"{first} * {slide.stride} - {slide.padding}"
            block.add(f"const int {name} = min(max({wanted}, 0), {slide.inputs - seen});")

    def slot(self, y: str, x: str) -> str:
        """Where a hidden pixel is kept. At a stride of 2 a line's even pixels come first, as a tap skips the rest."""
        width = self._t.seen[1]
        place = x if self._across.stride == 1 else f"({x} >> 1) + ({x} & 1) * {(width + 1) // 2}"
        return f"({y} * {width} + {place})"

    def hidden_pixel(self, block: Lanes, y: str, x: str) -> Position:
        """Among those that the block holds."""
        line = self._image * self._down.inputs + block.declare("y", f"top + {y}", self._down.inputs)
        return line * self._across.inputs + block.declare("x", f"left + {x}", self._across.inputs), TRUE

    def expanded_pixel(self, block: Lanes, fragment: str, row: str) -> Position:
        """For a row of one of the first product's fragments, which is a slot."""
        (height, width), slot = self._t.seen, f"({fragment} * {FRAGMENT} + {row})"
        x, evens = f"{slot} % {width}", (width + 1) // 2
        x = x if self._across.stride == 1 else f"2 * ({x}) - ({x} < {evens} ? 0 : {2 * evens - 1})"
        live = condition(block, *[f"{slot} < {height * width}"] * bool(height * width % FRAGMENT))
        return self.hidden_pixel(block, f"{slot} / {width}", x)[0], live

    def result_pixel(self, block: Lanes, line: str, row: str) -> Position:
        """For a row of one of the later stages' fragments."""
        t, height, width = self._t, self._down.results, self._across.results
        y, x = f"({row}) / {t.across} * LINES + {line}", f"({row}) % {t.across}"
        at = block.declare("y", f"first_y + {y}", height), block.declare("x", f"first_x + {x}", width)
        tests = [
            *[f"{y} < {t.height}"] * (t.height < FRAGMENT // t.across * t.lines),
            *[f"{x} < {t.width}"] * (t.width < t.across),
            *[f"first_y + {y} < {height}"] * bool(height % t.height),
            *[f"first_x + {x} < {width}"] * bool(width % t.width),
        ]
        return (self._image * height + at[0]) * width + at[1], condition(block, *tests)


Places = RowPlaces | ImagePlaces
