"""How a GPU's threads divide an image: each takes a patch of a line, whose windows overlap and share their loads."""

from dataclasses import dataclass

from planner.ir import index
from planner.ir.expr import ONE, TRUE, Expr, const, variable
from planner.ir.polynomial import content
from planner.ir.rewrite import binding, substitute
from planner.ir.scalar import less_equal
from planner.kernels.spec import Spec
from planner.kernels.writer.block import Block

USUAL_THREADS = 128


@dataclass(frozen=True)
class Patch:
    lanes: int
    """Neighbouring columns, which in an image are channels."""
    rows: int = 1
    """Neighbouring pixels of a line."""
    band: int = 0
    """If set, neighbouring threads take only so many runs of lanes, and then go down the image. A work-group then
    finds most lines of its windows in the first-level cache, and `rows` need not divide a line."""
    rolled: bool = False
    """Whether the lines of a window are a loop."""
    threads: int = USUAL_THREADS
    """In a work-group."""

    @property
    def label(self) -> str:
        threads = f"/{self.threads}" * (self.threads != USUAL_THREADS)
        return f"{self.rows}x{self.lanes}{threads}" + ", downwards" * bool(self.band) + ", rolled" * self.rolled

    def _counts(self, spec: Spec) -> tuple[Expr, ...]:
        """The axes along which the threads lie, outermost first."""
        runs = index.ceil_div(spec.column.extent, self.lanes)
        if not self.band:
            return spec.row.extent // self.rows, runs
        images, height, width = image_of(spec)
        return images, runs // self.band, index.ceil_div(width, self.rows), height, const(self.band)

    def items(self, spec: Spec) -> Expr:
        return index.product(self._counts(spec))

    def place(self, block: Block) -> tuple[list[tuple[Expr, Expr]], Expr]:
        """For the thread whose number is `item`: its values of `row`, each with whether it stores there, and its run.

        A patch that would stick out of its line is moved back, and does not store what the one before it has.
        """
        spec = block.source.spec
        at = index.unflatten(variable("item", self.items(spec)), self._counts(spec))
        if not self.band:
            return [(at[0] * self.rows + r, TRUE) for r in range(self.rows)], at[1]
        (image, band, patch, line, run), (_, height, width) = at, image_of(spec)
        start = (image * height + block.declare("line", block.value(line), height)) * width
        if content(width) % self.rows == 0:
            first, repeated = block.declare("patch", block.value(patch), width // self.rows) * self.rows, 0
        else:
            last, repeated = width - self.rows, -int(width) % self.rows
            first = block.declare("pixel", block.value(index.minimum(patch * self.rows, last)), last + 1)
        in_place = less_equal(patch * self.rows, first)
        rows = [(start + first + r, TRUE if r >= repeated else in_place) for r in range(self.rows)]
        return rows, band * self.band + run


def image_of(spec: Spec) -> tuple[Expr, Expr, Expr]:
    """The spec's rows as images, lines and the pixels of a line."""
    *outer, height, width = (ONE, ONE, *spec.row_shape)
    return index.product(outer), height, width


def fits_line(spec: Spec, rows: int) -> bool:
    width = image_of(spec)[2]
    return content(width) % rows == 0 or (not width.symbols and width.high > rows)


def windows_overlap(spec: Spec) -> bool:
    """Whether the windows have lines, and two neighbouring pixels read some element of such a line twice."""
    value, width = spec.statements[0].value, image_of(spec)[2]
    if value is None or len(spec.over) != 2 or len(spec.row_shape) < 2 or width.high < 3:
        return False
    pixel, taps = variable("pixel", width - 1), spec.over[1]

    def addresses(row: Expr) -> set[Expr]:
        terms = (substitute(value, binding((spec.row, taps), (row, const(tap)))) for tap in range(taps.high + 1))
        return {read.args[1] for term in terms for read in term.loads if pixel in read.args[1].variables}

    return not addresses(pixel).isdisjoint(addresses(pixel + 1))
