"""What a kernel of patches costs in each tiling, and what its stages cost apart, in nanoseconds."""

from math import ceil, hypot

from planner.ir import index
from planner.ir.expr import ZERO, Expr, walk
from planner.ir.index import value_at
from planner.kernels import contraction
from planner.kernels.patches.costs import PATCH_COSTS, PatchFeatures
from planner.kernels.patches.hidden import split
from planner.kernels.patches.tilings import FRAGMENT, GROUP, PatchTiling, Sizes
from planner.kernels.spec import Dims, Spec, Stage
from planner.target import Target

_WARP_BYTES = 512
"""What one instruction of a warp copies."""
_OPERATIONS = dict.fromkeys(("add", "sub", "mul", "min", "max", "select", "abs"), 1)
_OPERATIONS |= dict.fromkeys(("exp", "div", "erf", "tanh", "sqrt", "log", "pow", "logistic"), 4)
_OPERATIONS["normal_cdf"] = 10
# Measured on an H200, beside the costs that rank each kernel's own variants.
LAUNCH, _PRODUCT_LAUNCH, _PRODUCT_FACTOR = 1000, 500, 1.1
_WINDOW_BYTE, _WINDOW_RESULT, _WINDOW_TAP = 0.031, 0.046, 0.008
"""For one multiprocessor."""


class Estimates:
    def __init__(self, spec: Spec, target: Target) -> None:
        self._spec, self._target = spec, target
        first, *_, last = spec.stages
        window = next((stage for stage in spec.stages if stage.spec.kind == "window"), None)
        self.expand_operations = 0 if first is window else _operations(first, True)
        self._window_operations = _operations(window, window is not last) if window else 0
        in_memory = (_bytes(stage, spec)[p] for stage in spec.stages for p in _in_memory(stage, spec, stage is first))
        self._sizes = spec.window.images if spec.window else spec.row.extent, sum(in_memory, ZERO)
        self._at: dict[tuple[tuple[str, int], ...], list[int]] = {}

    def cost(self, t: PatchTiling, dims: Dims) -> float:
        return PATCH_COSTS.nanoseconds(self.features(t, dims))

    def apart(self, dims: Dims) -> float:
        """Like any cost, it leaves out one launch."""
        return sum(_alone(stage, self._spec, self._target, dims) for stage in self._spec.stages) - LAUNCH

    def sizes_at(self, dims: Dims) -> list[int]:
        """The images, or with no window the rows, and then the bytes that are read and written, weights aside."""
        if (key := tuple(dims.items())) not in self._at:
            self._at[key] = [value_at(size, dims) for size in self._sizes]
        return self._at[key]

    def features(self, t: PatchTiling, dims: Dims) -> PatchFeatures:
        (images_or_rows, streamed), layout, words = self.sizes_at(dims), t.layout, t.sizes.element / 2
        expanded, (down, wide) = t.fragments * bool(t.slices), t.share
        mmas = t.groups * expanded * t.slices + down * wide * t.planes / 2
        matrices = (expanded + t.groups / 2) * t.slices + t.groups * expanded * words / 2
        matrices += (down + wide / 2) * t.planes / 2
        patches = ceil(images_or_rows / (FRAGMENT * t.lines))
        if window := t.sizes.window:
            patches = images_or_rows * t.patches[0] * t.patches[1]
            conflicts = 1.5 if t.across < GROUP else 1  # Two strips then share a load's banks.
            mmas += t.groups * t.lines * window.down.taps * ceil(window.across.taps * words / 2)
            matrices += t.groups * (window.down.span(t.lines) * window.across.taps * conflicts + t.lines) * words / 2
        inputs = layout.inputs.size or layout.hidden.size * t.steps
        return PatchFeatures(
            blocks=patches * t.parts,
            units=self._target.compute_units,
            resident=t.resident(self._target),
            warps=t.warps,
            steps=t.steps,
            cluster=t.cluster,
            stays=t.stays,
            mmas=mmas,
            matrices=matrices,
            slices=t.slices * ceil(t.fragments / t.batch) + t.planes // 2 * bool(down),
            operations=4 * t.groups * (expanded * self.expand_operations + t.lines * self._window_operations),
            taps=t.groups * t.sizes.taps,
            weight_copies=(layout.expanding.size + layout.projecting.size) / _WARP_BYTES / t.warps,
            gathers=inputs / _WARP_BYTES / t.warps * (len(self._spec.stages[0].spec.depth_shape) != 1),
            results=4 * down * wide,
            streamed_bytes=streamed,
        )


def _alone(stage: Stage, whole: Spec, target: Target, dims: Dims) -> float:
    spec = stage.spec
    if spec.kind == "contraction":
        best = min(candidate.cost(dims) for candidate in contraction.candidates(spec, target))
        return _PRODUCT_LAUNCH + _PRODUCT_FACTOR * best
    results, moved = value_at(spec.row.extent * spec.column.extent, dims), sum(_bytes(stage, whole).values(), ZERO)
    arithmetic = results * (_WINDOW_RESULT + _WINDOW_TAP * Sizes.of(whole).taps)
    return LAUNCH + hypot(value_at(moved, dims) * _WINDOW_BYTE, arithmetic) / target.compute_units


def _operations(stage: Stage, passes_on: bool) -> int:
    """For each value of a hidden epilogue, with its rounding and the check of that."""
    parts = split(stage, passes_on)
    values = walk(statement.value for statement in parts.stage.spec.statements if statement.value is not None)
    return sum(_OPERATIONS.get(e.op, 0) for e in values if e.dtype.is_float) + (1 if parts.limits else 2)


def _bytes(stage: Stage, whole: Spec) -> dict[int, Expr]:
    """About how much a stage reads or writes of each of its parameters that have rows."""
    spec = stage.spec
    reads = (read for e in spec.expressions for read in e.loads if read.op == "read" and spec.row in read.variables)
    stores = (store.parameter for statement in spec.statements for store in statement.stores)
    elements = dict.fromkeys((*(read.value for read in reads), *stores), spec.row.extent * spec.column.extent)
    if spec.operands:
        terms, count = spec.operands[0], spec.row.extent * index.product(spec.depth_shape[-1:])
    else:
        assert whole.window and spec.statements[0].value is not None
        images, down, across = whole.window
        terms, count = spec.statements[0].value, images * down.inputs * across.inputs * spec.column.extent
    elements |= {read.value: count for read in terms.loads if read.value in elements}
    return {parameter: count * spec.parameters[parameter].dtype.size for parameter, count in elements.items()}


def _in_memory(stage: Stage, whole: Spec, is_first: bool) -> list[int]:
    """Those of such parameters that the joined kernel still reads or writes for the stage."""
    passed = () if is_first or not stage.spec.operands else [read.value for read in stage.spec.operands[0].loads]
    return [p for p in _bytes(stage, whole) if stage.arguments[p] is not None and p not in passed]
