"""A work-item walks down one band, and runs the usual bodies of its stages on a few lines at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from planner.fusion.bands import common_unit
from planner.ir import index, scalar
from planner.ir.expr import Expr, const, variable
from planner.kernels.common.candidate import Candidate
from planner.kernels.common.partition import name_bounds, place_group
from planner.kernels.contraction import direct, winograd
from planner.kernels.contraction.register_tile import GROUPS_PER_CORE
from planner.kernels.loop import flat
from planner.kernels.spec import Spec, Stage
from planner.kernels.writer.holes import BodyHoles
from planner.kernels.writer.lanes import Lanes
from planner.kernels.writer.source import Source, WrittenVariant
from planner.target import Target

StageBody = Callable[[Source, Expr, Expr], str]
"""Writes the statements that compute a spec's rows from a first one up to a stop."""


def stage_body(spec: Spec) -> StageBody | None:
    if spec.overflow:
        return None
    if spec.kind in ("window", "loop") and len(spec.row_shape) > 1 and not flat.has_many_sources(spec):
        return flat.on_rows
    if spec.winograd:
        return winograd.on_rows
    if spec.kind == "contraction" and (runs := direct.runs_of_depth(spec)):
        return partial(direct.on_rows, runs)
    return None


def candidates(spec: Spec, target: Target) -> list[Candidate]:
    return [Candidate(write)]


@dataclass(frozen=True, kw_only=True)
class _Holes(BodyHoles):
    name = "bands"

    setup: Lanes
    image: str
    stages: tuple[Stage, ...]
    calls: list[str]


def write(source: Source) -> WrittenVariant:
    spec, target = source.spec, source.target
    images, lines = spec.batch.extent, spec.row.extent
    # More images need fewer bands to occupy the cores, and so repeat fewer lines.
    bands = scalar.minimum(
        index.ceil_div(const(GROUPS_PER_CORE * target.compute_units), scalar.maximum(images, 1)), spec.bands
    )
    setup = Lanes(source)
    groups, (image, band) = place_group(setup, ("image", "band"), (images, bands))
    unit = common_unit(stage.lines for stage in spec.stages)
    first, stop = (edge * index.ceil_div(lines, unit) // bands * unit for edge in (band, band + 1))
    name_bounds(setup, band_first=first, band_stop=scalar.minimum(stop, lines))

    calls = []
    for number, stage in enumerate(spec.stages):
        pointers = [
            f"lines{number - (not parameter.writes)}" if argument is None else source.pointer(argument)
            for argument, parameter in zip(stage.arguments, stage.spec.parameters, strict=True)
        ]
        indices = {"image": setup.value(image), "first_line": f"first{number}", "stop_line": f"stop{number}"}
        calls.append(source.call(stage.spec, partial(_on_lines, stage, images), pointers, indices))
    label = f"{spec.bands} bands by {spec.stages[-1].held} lines"
    return source.finish(label, groups, _Holes(setup=setup, image=setup.value(image), stages=spec.stages, calls=calls))


def _on_lines(stage: Stage, images: Expr, source: Source) -> str:
    count, body = stage.lines.count, stage_body(stage.spec)
    assert body
    lines = (variable("image", images) * count + variable(edge, count + 1) for edge in ("first_line", "stop_line"))
    first, stop = (line * (stage.lines.elements // int(stage.spec.column.extent)) for line in lines)
    return body(source, first, stop)
