"""The body of a kernel of patches: `mma.sync` for the products, and for the window between them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from planner.fusion.patches import Slide
from planner.ir import index
from planner.ir.expr import const
from planner.kernels.common.candidate import Candidate
from planner.kernels.common.partition import name_bounds
from planner.kernels.contraction.tensor_epilogue import Epilogue
from planner.kernels.patches import operands
from planner.kernels.patches.estimates import Estimates
from planner.kernels.patches.hidden import HiddenEpilogue, Planes, hidden_epilogue
from planner.kernels.patches.places import ImagePlaces, Places, RowPlaces, count_patches
from planner.kernels.patches.results import last_epilogue
from planner.kernels.patches.tilings import PatchTiling, Sizes, tilings
from planner.kernels.spec import Spec
from planner.kernels.writer.holes import BodyHoles
from planner.kernels.writer.lanes import Lanes
from planner.kernels.writer.source import Source, WrittenVariant
from planner.target import Target


def candidates(spec: Spec, target: Target) -> Iterator[Candidate]:
    estimates = Estimates(spec, target)
    for tiling in tilings(Sizes.of(spec), target):
        yield Candidate(partial(write, t=tiling), partial(estimates.cost, tiling))


@dataclass(frozen=True, kw_only=True)
class _Holes(BodyHoles):
    name = "patches"

    t: PatchTiling
    places: Places
    count_patches: Lanes
    load_inputs: Lanes
    load_expanding: Lanes | str
    load_projecting: Lanes | str
    load_taps: Lanes | str
    """These four are from `operands`. A stage that is missing has none."""
    uses_of_lines: dict[int, list[tuple[int, int]]]
    """For each line of hidden pixels in a strip: the lines of results that it adds to, and by which line of taps."""
    expanded: HiddenEpilogue | None
    filtered: HiddenEpilogue | None
    epilogue: Epilogue | None


def write(source: Source, t: PatchTiling) -> WrittenVariant:
    spec, layout = source.spec, t.layout
    stages = [replace(stage, spec=replace(stage.spec, operand_type=spec.operand_type)) for stage in spec.stages]
    expand, project = stages.pop(0) if t.sizes.depth else None, stages.pop() if t.sizes.columns else None
    window = stages.pop() if stages else None
    places = ImagePlaces(source, t, spec.window) if spec.window else RowPlaces(source, t)
    after_window = Planes(layout.summed.buffer("step"), "SUMMED_PLANE") if project else None
    after_expanding = Planes(layout.hidden.buffer(0), "HIDDEN_PLANE") if window else after_window
    patches, counting = count_patches(spec.row.extent, t), Lanes(source)
    name_bounds(counting, patches=patches)
    first = source.of_stage(expand or window or spec.stages[0])
    epilogue = last_epilogue(source.of_stage(project), t, places) if project else None
    holes = _Holes(
        threads=t.threads,
        shared_bytes=t.shared_bytes,
        resident=t.resident(source.target),
        cluster=t.cluster,
        registers=t.registers + (epilogue.registers if epilogue else 0),
        t=t,
        places=places,
        count_patches=counting,
        load_inputs=(operands.inputs if expand else operands.pixels)(first, t, places),
        load_expanding=operands.expanding(first, t) if expand else "",
        load_projecting=operands.projecting(source.of_stage(project), t) if project else "",
        load_taps=operands.taps(source.of_stage(window), t) if window else "",
        uses_of_lines=_uses_of_lines(spec.window.down, t.lines) if spec.window else {},
        expanded=hidden_epilogue(source, expand, t, places.expanded_pixel, after_expanding) if expand else None,
        filtered=hidden_epilogue(source, window, t, places.result_pixel, after_window) if window else None,
        epilogue=epilogue,
    )
    at_once = const(max(source.target.compute_units * holes.resident // t.parts, 1))
    return source.finish(t.label, (index.minimum(patches, at_once) if t.stays else patches) * t.parts, holes)


def _uses_of_lines(down: Slide, lines: int) -> dict[int, list[tuple[int, int]]]:
    uses = defaultdict(list)
    for line in range(lines):
        for tap in range(down.taps):
            uses[line * down.stride + tap * down.dilation].append((line, tap))
    return dict(sorted(uses.items()))
