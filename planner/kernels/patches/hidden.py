"""The epilogues of the stages that give hidden channels: the first product's and the window's.

They run on several times as many values as the kernel stores, so each instruction counts. A bias becomes the sums'
first value, and a final clip works on pairs of halves.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from planner.ir.dtypes import DType
from planner.ir.expr import TRUE, Expr, node, walk
from planner.ir.rewrite import substitute, under
from planner.kernels.common.operands import finish_elements
from planner.kernels.patches.places import Position, channel
from planner.kernels.patches.tilings import GROUP, PatchTiling
from planner.kernels.spec import Spec, Stage, Statement
from planner.kernels.writer.elements import Elements
from planner.kernels.writer.lanes import Lanes, lane_of
from planner.kernels.writer.source import Source
from planner.layout.half_range import LARGEST_HALF

_SUMS = node("result", DType.F32, (), 0)


class Planes(NamedTuple):
    """Where a chunk's channels are kept: a plane of 16 bytes for each pixel, then the plane of the next channels."""

    start: str
    pitch: str


class HiddenEpilogue(NamedTuple):
    weights: Lanes
    """Loads those of a step."""
    inputs: Lanes
    """Loads what it reads for each row, if that is done ahead."""
    start: Lanes
    initial: str
    """The first value of `results[n][j][l]`, once `start` has run."""
    finish: Lanes
    """Finishes `results[n]`, which is fragment `i`. With no window, it finishes all fragments."""


class Split(NamedTuple):
    """A stage's epilogue in three parts."""

    bias: Expr | None
    stage: Stage
    """With the statements that are left."""
    limits: tuple[float, float] | None
    """Of a final clip."""
    kept: Statement | None
    """The one whose result goes on to the next stage."""
    is_checked: bool
    """Whether that result is stored nowhere else, and may be too large for a half."""


def split(stage: Stage, passes_on: bool) -> Split:
    spec, bias = stage.spec, _bias(stage.spec)
    statements = [replace(statement, reduction=None, per_row=False) for statement in spec.statements]
    statements[0] = replace(statements[0], value=None)
    if bias is not None:
        statements[1] = replace(statements[1], value=_SUMS)
    kept, limits, is_checked = next(s for s in statements if s.stores) if passes_on else None, None, False
    if kept is not None and stage.arguments[parameter := kept.stores[0].parameter] is None:
        clipped = _clipped(kept.value) if kept is statements[-1] and spec.operand_type is DType.F16 else None
        value, limits = clipped or (kept.value, None)
        statements = [replace(s, value=value, stores=()) if s is kept else s for s in statements]
        is_checked = not limits and spec.overflow is not None and parameter in spec.overflow.results
    return Split(bias, replace(stage, spec=replace(spec, statements=tuple(statements))), limits, kept, is_checked)


def _bias(spec: Spec) -> Expr | None:
    """What is added to the sums before anything else sees them, if it is the same for all rows."""
    first, *others = spec.statements
    users = [statement.value for statement in others if statement.value is not None and _SUMS in statement.value.loads]
    if first.stores or len(users) != 1 or users[0] is not others[0].value or others[0].when is not TRUE:
        return None
    terms = [term for term in users[0].args if term is not _SUMS]
    return terms[0] if users[0].op == "add" and len(terms) == 1 and _is_weight_of_column(spec, terms[0]) else None


def _is_weight_of_column(spec: Spec, read: Expr) -> bool:
    direct = read.op == "read" and len(read.loads) == 1 and all(e.op != "checked" for e in walk([read]))
    return direct and spec.parameters[read.value].constant and spec.row not in read.variables


def _clipped(value: Expr | None) -> tuple[Expr, tuple[float, float]] | None:
    """What a clip takes, and its limits. Rounding keeps the order of values, so it can come first."""
    if value is None or value.op != "min" or value.args[0].op != "max":
        return None
    (inner, least), most = value.args[0].args, value.args[1]
    within_halves = all(e.op == "const" and abs(e.value) <= LARGEST_HALF for e in (least, most))
    return (inner, (least.value, most.value)) if within_halves else None


def hidden_epilogue(
    source: Source, stage: Stage, t: PatchTiling, pixel: Callable[[Lanes, str, str], Position], planes: Planes | None
) -> HiddenEpilogue:
    """`pixel` places a row of a fragment. The results go to `planes` if a stage follows."""
    parts = split(stage, planes is not None)
    weights, spec, lanes = Lanes(source.of_stage(parts.stage)), parts.stage.spec, t.hidden_lanes
    lane, offsets = lane_of(lanes), range(0, t.groups * GROUP, 4 * lanes)
    columns = [channel(weights, t, "step", f"warp * GROUPS * 8 + lane % 4 * {lanes} + {n}", lane) for n in offsets]
    biases = [under(live, substitute(parts.bias, {spec.column: c})) for c, live in columns if parts.bias is not None]
    for bias in biases:
        weights.fetch(bias, lane)
    for column, live in columns:
        in_any_row = Elements({spec.column: column}, lane, live)
        for read in (read for s in spec.statements if s.value is not None for read in in_any_row.placed(s).loads):
            if _is_weight_of_column(spec, read):
                weights.fetch(read, lane)

    def vectors(block: Lanes, fragment: str) -> list[list[Elements]]:
        rows = [pixel(block, fragment, f"lane / 4 + {first}") for first in (0, 8)]
        return [
            [Elements({spec.row: row, spec.column: column}, lane, live, row_live=row_live) for column, live in columns]
            for row, row_live in rows
        ]

    inputs = weights.inner()
    known = [] if t.sizes.window else [vectors(inputs, str(i)) for i in range(t.lines)]
    for elements in (elements for fragment in known for row in fragment for elements in row):
        elements.fetch(inputs, spec.statements, "inputs")
    start, name = inputs.inner(), source.fresh("bias")
    if biases:
        start.add(f"float {name}[GROUPS * 2];")
    for number, bias in enumerate(biases):
        start.each_lane(lane, f"{name}[{number * lanes} + l] = {{0}};", bias)
    finish = start.inner()
    for i, fragment in enumerate(known):
        _finish(finish, parts, t, fragment, f"results[{i}]", str(i), planes)
    if not known:
        _finish(finish, parts, t, vectors(finish, "i"), "results[n]", "i", planes)
    return HiddenEpilogue(weights, inputs, start, f"{name}[2 * j + l % 2]" if biases else "0.0f", finish)


def _finish(
    block: Lanes,
    parts: Split,
    t: PatchTiling,
    rows: list[list[Elements]],
    sums: str,
    fragment: str,
    planes: Planes | None,
) -> None:
    """For a thread's two rows. A window takes channels in the order of the fragments, and a product in their own."""
    source, lanes, element = block.source, t.hidden_lanes, t.sizes.element
    words, in_vector = source.fresh("words"), lanes * element // 4
    together = element // 2 if t.sizes.window else in_vector
    runs = len(rows[0]) * in_vector // together
    if planes:
        block.add(f"uint {words}[{runs}][2][{together}];")
    with block.range_checks():
        for lower, row in enumerate(rows):
            for number, elements in enumerate(row):
                finish_elements(block, elements, f"{sums}[{number * lanes // 2} + l / 2][{2 * lower} + l % 2]")
                if planes:
                    word = rounded_word(block, parts, elements)
                    place = f"[{number * in_vector // together} + w / {together}][{lower}][w % {together}]"
                    block.add(f"EACH(w, {in_vector}) {words}{place} = {word};")
    if not planes:
        return
    own = f"{planes.start} + warp * {t.planes // t.warps} * {planes.pitch} + {fragment} * 256"
    if together == 1 and source.target.capability >= 90 and source.target.dialect == "cuda":
        to = f"{own} + (2 * j + lane / 16) * {planes.pitch} + lane % 16 * 16"
        four = ", ".join(f"{words}[2 * j + {run}][{lower}][0]" for run in range(2) for lower in range(2))
        block.add(f"EACH(j, GROUPS / 2) {source.helper('store_matrices')}({to}, {four});")
    else:
        store = source.helper("stash_words") if together == 4 else source.helper("stash_few_words", together)
        byte = f"lane % 4 * {4 * together}"
        to = f"{own} + (j * {together} + {byte} / 16) * {planes.pitch} + (lane / 4 + 8 * lower) * 16 + {byte} % 16"
        block.add(f"EACH(j, {runs}) EACH(lower, 2) {store}({to}, {words}[j][lower]);")


def rounded_word(block: Lanes, parts: Split, elements: Elements) -> str:
    """Word `w` of the kept result. Channels past the last become zeros, since zero weights would not silence a NaN."""
    assert parts.kept is not None
    source, result = block.source, elements.result(parts.kept)
    tile = result.value[0]
    if parts.is_checked:
        block.check_range(result, elements.live & elements.row_live, elements.lane)
    if source.spec.operand_type is DType.TF32:
        word = f"AS_UINT({block.rounded(f'{tile}[w]', DType.TF32)})"
    elif parts.limits:
        limits = ", ".join(f"{int(np.float16(limit).view(np.uint16)) * 0x10001:#x}u" for limit in parts.limits)
        clip = source.helper("clipped_pair", "any" if parts.limits[0] else "zero")
        word = f"{clip}({tile}[2 * w], {tile}[2 * w + 1], {limits})"
    else:
        word = f"{source.helper('half_pair')}({tile}[2 * w], {tile}[2 * w + 1])"
    return word if elements.live is TRUE else f"{block.value(elements.live)} ? {word} : 0"
