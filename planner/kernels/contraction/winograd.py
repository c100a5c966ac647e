"""A CPU's 3 x 3 convolution by Winograd's algorithm, with the transforms and the epilogue in the same kernel."""

from collections.abc import Iterator
from math import ceil, isqrt

from planner.ir import index, scalar
from planner.ir.expr import ZERO, Expr, const
from planner.ir.polynomial import content
from planner.kernels.skeletons.schedule import (
    Schedule,
    even_part,
    finish_elements,
    name_bounds,
    operand_at,
    place_group,
    run_of,
)
from planner.kernels.spec import Spec
from planner.kernels.writer.lanes import Lanes, lane_of
from planner.kernels.writer.source import Candidate, Source
from planner.kernels.writer.steps import Elements
from planner.layout.packing import panel_width, tile_rows
from planner.target import Target

_PATCH_BYTES = 640 * 1024
"""A work-item's transformed patches. Every work-item reads all its weights, so more squares spread that cost."""
_MOST_SQUARES = 56


def schedules(spec: Spec, target: Target) -> Iterator[Schedule]:
    yield Schedule(write)


def write(source: Source) -> Candidate:
    spec, target = source.spec, source.target
    (depth, point), (height, width), channels = spec.over, spec.winograd, int(spec.runs[-1])
    square, panel, units = isqrt(int(point.extent)) - 2, panel_width(target), target.compute_units
    images = index.exact_quotient(spec.row.extent, height * width)
    assert images is not None
    grid = (images, index.ceil_div(height, square), index.ceil_div(width, square))
    squares = index.product(grid)

    # Register tiles are dealt out evenly to a number of work-items that the cores divide.
    least = max(content(squares), 1) if content(squares) > 8 else 1 << 20
    tile = min(range(tile_rows(target), 4, -1), key=lambda rows: ceil(ceil(least / rows) / units) * (rows + 0.3))
    per_item = max(min(_PATCH_BYTES // (4 * int(point.extent) * channels), _MOST_SQUARES) // tile, 1)
    column_blocks = min(max(units * 2 // ceil(least / tile), 1), ceil(spec.column.extent.high / panel))
    block_columns = even_part(spec.column.extent, ceil(spec.column.extent.high / column_blocks), panel)
    tiles, share = index.ceil_div(squares, tile), ceil(units / column_blocks)
    items = scalar.minimum(index.ceil_div(tiles, per_item * share) * share, tiles)

    setup = Lanes(source)
    counts = (items, index.ceil_div(spec.column.extent, block_columns))
    groups, (item, column_block) = place_group(setup, ("item", "column_block"), counts)
    bounds = {
        "first_square": item * tiles // items * tile,
        "stop_square": scalar.minimum((item + 1) * tiles // items * tile, squares),
        "first_column": column_block * block_columns,
        "stop_column": scalar.minimum((column_block + 1) * block_columns, spec.column.extent),
    }
    name_bounds(setup, **bounds)
    setup.add(f"GLOBAL const float *const weights = {source.pointer(spec.operands[1].value)};")
    sizes = {"height": setup.value(height), "width": setup.value(width)}

    def located(number: str) -> tuple[Lanes, Expr]:
        """Declares the square's `top` and `side`, and gives its image."""
        block = setup.inner()
        image, down, across = index.unflatten(block.declare("square", number, squares), grid)
        block.add(f"const int top = {block.value(down * square)}, side = {block.value(across * square)};")
        return block, block.declare("image", block.value(image), images)

    def row_at(block: Lanes, image: Expr, y: str, x: str) -> Expr:
        return index.flatten(
            (image, block.declare("y", y, height), block.declare("x", x, width)), (images, height, width)
        )

    # A pixel of a patch is some tap of some output: the first tap, except past the last output.
    locate_clamped, image = located("min(first_square + s, stop_square - 1)")
    find_pixel = locate_clamped.inner()
    find_pixel.add(f"const int y = top + p / SIDE, last_y = min(y, {sizes['height']} - 1);")
    find_pixel.add(f"const int x = side + p % SIDE, last_x = min(x, {sizes['width']} - 1);")
    taps = [find_pixel.declare("tap", f"{axis} - last_{axis}", 3) for axis in "yx"]
    k = index.flatten((*taps, const(0)), spec.runs)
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

    return source.finish(
        "contraction_winograd",
        f"winograd {square}x{square}, {per_item * tile} squares",
        groups,
        setup=setup,
        square=square,
        lanes=target.vector_width,
        panel=panel,
        channels=channels,
        tile=tile,
        most_squares=per_item * tile,
        locate_clamped=locate_clamped,
        find_pixel=find_pixel,
        locate=locate,
        epilogue=epilogue,
        **sizes,
    )
