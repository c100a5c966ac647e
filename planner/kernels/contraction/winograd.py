"""A CPU's 3 x 3 convolution by Winograd's algorithm, with the transforms and the epilogue in the same kernel.

Results come in output tiles of 2 x 2 or 4 x 4 pixels. Each is one row of the products.
"""

from dataclasses import dataclass
from math import ceil, isqrt

from planner.ir import index, scalar
from planner.ir.expr import ZERO, Expr, const
from planner.ir.polynomial import content
from planner.kernels.common.operands import finish_elements, operand_at
from planner.kernels.common.partition import even_part, name_bounds, place_group, run_of
from planner.kernels.writer.elements import Elements
from planner.kernels.writer.holes import BodyHoles
from planner.kernels.writer.lanes import Lanes, lane_of
from planner.kernels.writer.source import Source, WrittenVariant
from planner.layout.packing import panel_width, tile_rows

_PATCH_BYTES = 640 * 1024
"""A work-item's transformed patches. Every work-item reads all its weights, so more tiles spread that cost."""
_MOST_TILES = 56


@dataclass(frozen=True, kw_only=True)
class _Holes(BodyHoles):
    name = "contraction_winograd"

    setup: Lanes
    height: str
    width: str
    tile_size: int
    """The side of an output tile."""
    lanes: int
    panel: int
    channels: int
    register_rows: int
    most_tiles: int
    """Output tiles for one work-item."""
    locate: Lanes
    """Declares where output tile `s` lies."""
    locate_clamped: Lanes
    """The same, with the work-item's last tile for any `s` past it."""
    find_pixel: Lanes
    """Points `pixels[p]` at a pixel of the tile's patch, or at zeros."""
    epilogue: Lanes
    outlier_ratio: int = 64
    """A value this many times a window's own largest would cost that window's result six bits."""
    largest_input: float = 1e30
    """The transforms could make a larger one overflow."""


def write(source: Source) -> WrittenVariant:
    spec, target = source.spec, source.target
    (depth, point), (height, width), channels = spec.over, spec.winograd, int(spec.depth_shape[-1])
    tile_size, panel, units = isqrt(int(point.extent)) - 2, panel_width(target), target.compute_units
    images = index.exact_quotient(spec.row.extent, height * width)
    assert images is not None
    grid = (images, index.ceil_div(height, tile_size), index.ceil_div(width, tile_size))
    tiles = index.product(grid)

    # Register tiles are dealt out evenly to a number of work-items that the cores divide.
    least = max(content(tiles), 1) if content(tiles) > 8 else 1 << 20
    register_rows = min(
        range(tile_rows(target), 4, -1), key=lambda rows: ceil(ceil(least / rows) / units) * (rows + 0.3)
    )
    per_item = max(min(_PATCH_BYTES // (4 * int(point.extent) * channels), _MOST_TILES) // register_rows, 1)
    column_blocks = min(max(units * 2 // ceil(least / register_rows), 1), ceil(spec.column.extent.high / panel))
    block_columns = even_part(spec.column.extent, ceil(spec.column.extent.high / column_blocks), panel)
    register_tiles, share = index.ceil_div(tiles, register_rows), ceil(units / column_blocks)
    items = scalar.minimum(index.ceil_div(register_tiles, per_item * share) * share, register_tiles)

    setup = Lanes(source)
    counts = (items, index.ceil_div(spec.column.extent, block_columns))
    groups, (item, column_block) = place_group(setup, ("item", "column_block"), counts)
    bounds = {
        "first_square": item * register_tiles // items * register_rows,
        "stop_square": scalar.minimum((item + 1) * register_tiles // items * register_rows, tiles),
        "first_column": column_block * block_columns,
        "stop_column": scalar.minimum((column_block + 1) * block_columns, spec.column.extent),
    }
    name_bounds(setup, **bounds)
    setup.add(f"GLOBAL const float *const weights = {source.pointer(spec.operands[1].value)};")
    height_text, width_text = setup.value(height), setup.value(width)

    def located(number: str) -> tuple[Lanes, Expr]:
        """Declares the output tile's `top` and `side`, and gives its image."""
        block = setup.inner()
        image, down, across = index.unflatten(block.declare("square", number, tiles), grid)
        block.add(f"const int top = {block.value(down * tile_size)}, side = {block.value(across * tile_size)};")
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

    holes = _Holes(
        setup=setup,
        tile_size=tile_size,
        lanes=target.vector_width,
        panel=panel,
        channels=channels,
        register_rows=register_rows,
        most_tiles=per_item * register_rows,
        locate_clamped=locate_clamped,
        find_pixel=find_pixel,
        locate=locate,
        epilogue=epilogue,
        height=height_text,
        width=width_text,
    )
    return source.finish(f"winograd {tile_size}x{tile_size}, {per_item * register_rows} squares", groups, holes)
