"""A CPU's 3 x 3 convolution by Winograd's algorithm, with the transforms and the epilogue in the same kernel.

Results come in squares of 4 x 4 pixels. Each is one row of the products.
"""

from dataclasses import dataclass
from math import ceil, gcd

from planner.ir import index, scalar
from planner.ir.expr import ZERO, Expr, const
from planner.ir.primitives import Winograd
from planner.kernels.common.operands import finish_elements, operand_at
from planner.kernels.common.partition import even_part, name_bounds, place_group, run_of
from planner.kernels.contraction.register_tile import SHORT_TILE
from planner.kernels.spec import Spec
from planner.kernels.writer.elements import Elements
from planner.kernels.writer.holes import BodyHoles
from planner.kernels.writer.lanes import Lanes, lane_of
from planner.kernels.writer.source import Source, WrittenVariant
from planner.layout.packing import panel_width, tile_rows
from planner.target import Target

_POINTS = (Winograd.TILE + 2) ** 2
_PATCH_BYTES = 640 * 1024
"""A work-item's transformed patches. Every work-item transforms all its weights, so more squares spread that cost."""
_FEWEST_SQUARES, _MOST_SQUARES = 8, 28
_SLAB_BYTES = 2048
"""Of a panel, for one point. Six points and the nine taps that they come from share L1."""
_PATCH_COST, _FILTER_COST = 32, 3
"""Transforming a patch takes as long as multiplying it by so many columns, and a filter as by so many squares."""


@dataclass(frozen=True, kw_only=True)
class _Holes(BodyHoles):
    name = "contraction_winograd"

    setup: Lanes
    height: str
    width: str
    lanes: int
    panel: int
    channels: int
    slab: int
    """The channels whose weights are transformed at a time."""
    tile: int
    short: int = SHORT_TILE
    unit: int
    """Register tiles of `tile` and `short` rows can cover any multiple of this."""
    most_squares: int
    locate: Lanes
    """Declares where square `s` lies."""
    locate_clamped: Lanes
    """The same, with the work-item's last square for any `s` past it."""
    find_pixel: Lanes
    """Points `pixels[p]` at a pixel of the square's patch, or at zeros."""
    epilogue: Lanes
    outlier_ratio: int = 64
    """A value this many times a window's own largest would cost that window's result six bits."""
    largest_input: float = 1e27
    """The transforms could make a larger one overflow."""


def write(source: Source) -> WrittenVariant:
    spec, target = source.spec, source.target
    squares, columns, most = index.product(_grid(spec)), spec.column.extent, _most_squares(spec, target)
    block_columns, unit = _block_columns(spec, target), _unit(target)
    column_blocks = index.ceil_div(columns, block_columns)
    # Squares are dealt out evenly to a number of work-items that the cores divide.
    units, share = index.ceil_div(squares, unit), ceil(target.compute_units / column_blocks.high)
    items = scalar.minimum(index.ceil_div(squares, most * share) * share, index.ceil_div(squares, SHORT_TILE))

    setup = Lanes(source)
    groups, (item, column_block) = place_group(setup, ("item", "column_block"), (items, column_blocks))
    name_bounds(
        setup,
        first_square=item * units // items * unit,
        stop_square=scalar.minimum((item + 1) * units // items * unit, squares),
        first_column=column_block * block_columns,
        stop_column=scalar.minimum((column_block + 1) * block_columns, columns),
    )
    return source.finish(f"winograd, {most} squares x {block_columns}", groups, _holes(setup))


def on_rows(source: Source, first: Expr, stop: Expr) -> str:
    """As one stage of a kernel of bands: all columns of some lines of one image, from the top of a row of squares."""
    spec, target = source.spec, source.target
    (height, width), (_, down, across), unit = spec.winograd, _grid(spec), _unit(target)
    image, line = first // width // height, first // width % height
    outer = Lanes(source)
    start = (image * down + line // Winograd.TILE) * across
    name_bounds(outer, start=start, squares=index.ceil_div((stop - first) // width, Winograd.TILE) * across)
    most = _most_squares(spec, target)
    outer.add(f"const int parts = (squares + {most - 1}) / {most}, units = (squares + {unit - 1}) / {unit};")
    setup = outer.inner()
    setup.add(f"const int first_square = start + part * units / parts * {unit};")
    setup.add(f"const int stop_square = start + min((part + 1) * units / parts * {unit}, squares);")
    name_bounds(setup, first_column=ZERO, stop_column=spec.column.extent)
    body = _holes(setup).render(source=source, target=target)
    return f"{outer}\n#pragma nounroll\nfor (int part = 0; part < parts; ++part) {{\n{body}\n}}"


def _grid(spec: Spec) -> tuple[Expr, Expr, Expr]:
    """The images, and the squares down and across each."""
    height, width = spec.winograd
    images = index.exact_quotient(spec.row.extent, height * width)
    assert images is not None
    return images, index.ceil_div(height, Winograd.TILE), index.ceil_div(width, Winograd.TILE)


def _unit(target: Target) -> int:
    return gcd(tile_rows(target), SHORT_TILE)


def _most_squares(spec: Spec, target: Target) -> int:
    """For one work-item."""
    fitting, unit = max(_PATCH_BYTES // (4 * _POINTS * int(spec.depth_shape[-1])), _FEWEST_SQUARES), _unit(target)
    return max(min(fitting, _MOST_SQUARES, index.product(_grid(spec)).high + unit - 1) // unit * unit, SHORT_TILE)


def _block_columns(spec: Spec, target: Target) -> int:
    """Work-items that divide the columns transform the same patches, and those that divide the squares, filters."""
    images, down, across = _grid(spec)
    squares = max(images.low, 1) * (down * across).high
    columns, panel, cores = spec.column.extent, panel_width(target), target.compute_units

    def time(block_columns: int) -> int:
        blocks = ceil(columns.high / block_columns)
        share = ceil(cores / blocks)
        items = min(ceil(squares / (_most_squares(spec, target) * share)) * share, ceil(squares / SHORT_TILE))
        return ceil(items * blocks / cores) * (
            ceil(squares / items) * (block_columns + _PATCH_COST) + _FILTER_COST * block_columns
        )

    return min((even_part(columns, ceil(columns.high / blocks), panel) for blocks in range(1, cores + 1)), key=time)


def _holes(setup: Lanes) -> _Holes:
    """`setup` has named the first and the stop of the squares and of the columns."""
    source, spec, target = setup.source, setup.source.spec, setup.source.target
    (depth,), (height, width), grid, channels = spec.over, spec.winograd, _grid(spec), spec.depth_shape[-1]
    images, panel = grid[0], panel_width(target)
    setup.add(f"GLOBAL const float *const weights = {source.pointer(spec.operands[1].value)};")
    height_text, width_text = setup.value(height), setup.value(width)

    def located(number: str) -> tuple[Lanes, Expr]:
        """Declares the square's `top` and `side`, and gives its image."""
        block = setup.inner()
        image, down, across = index.unflatten(block.declare("square", number, index.product(grid)), grid)
        name_bounds(block, top=down * Winograd.TILE, side=across * Winograd.TILE)
        return block, block.declare("image", block.value(image), images)

    def row_at(block: Lanes, image: Expr, y: str, x: str) -> Expr:
        return index.flatten(
            (image, block.declare("y", y, height), block.declare("x", x, width)), (images, height, width)
        )

    # A pixel of a patch is some tap of some output: the first tap, except past the last output.
    locate_clamped, image = located("min(first_square + s, stop_square - 1)")
    find_pixel = locate_clamped.inner()
    find_pixel.add(f"const int y = top + p / SIDE, last_y = min(y, {height_text} - 1);")
    find_pixel.add(f"const int x = side + p % SIDE, last_x = min(x, {width_text} - 1);")
    taps = [find_pixel.declare("tap", f"{axis} - last_{axis}", 3) for axis in "yx"]
    k = index.flatten((*taps, const(0)), spec.depth_shape)
    pixel = operand_at(spec.operands[0], (spec.row, depth), (row_at(find_pixel, image, "last_y", "last_x"), k))
    guard, address = map(find_pixel.value, pixel.args)
    inside = f"{taps[0]} < 3 && {taps[1]} < 3 && {guard}"
    find_pixel.add(f"pixels[p] = {inside} ? {source.pointer(pixel.value)} + {address} : padding;")

    locate, image = located("first_square + s")
    epilogue, lane = locate.inner(), lane_of(target.vector_width)
    row = row_at(epilogue, image, "top + y", "side + x")
    column, _ = run_of(epilogue, "run", "c + j", spec.column.extent, lane, whole=True)
    elements = Elements({spec.batch: ZERO, spec.row: row, spec.column: column}, lane)
    finish_elements(epilogue, elements, "results[y][x][l]")

    return _Holes(
        setup=setup,
        lanes=target.vector_width,
        panel=panel,
        channels=int(channels),
        slab=even_part(channels, _SLAB_BYTES // (4 * panel), target.vector_width),
        tile=tile_rows(target),
        unit=_unit(target),
        most_squares=_most_squares(spec, target),
        locate_clamped=locate_clamped,
        find_pixel=find_pixel,
        locate=locate,
        epilogue=epilogue,
        height=height_text,
        width=width_text,
    )
