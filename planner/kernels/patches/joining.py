"""Chooses the runs of kernels that become one kernel of patches."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from planner.fusion.group import Refused
from planner.fusion.patches import MOST_STAGES, is_depthwise, window_of
from planner.ir.dtypes import DType
from planner.ir.expr import ONE, walk
from planner.ir.moments import ROW_MOMENTS
from planner.ir.tensor import Tensor
from planner.kernels.contraction.moments import strip_statements
from planner.kernels.contraction.tensor_operands import right_is_weights, unpacks_weights
from planner.kernels.joining import Joined, best_runs, one_kernel
from planner.kernels.lowering import Lowered
from planner.kernels.patches.choices import judged
from planner.target import Target

_STORED = {DType.F16: {DType.F16}, DType.TF32: {DType.TF32, DType.F32}}
"""By the type of the products' operands, the stored types of what may be rounded to it on its way through."""


def kernels_of_patches(
    kernels: Sequence[Lowered], target: Target, is_aux: Callable[[Tensor], bool], most_arguments: int
) -> Joined:
    """Each is expected to be quicker than its stages at some shape."""
    uses = Counter(tensor for kernel in kernels for tensor in kernel.tensors)

    def has_other_readers(tensor: Tensor) -> bool:
        return uses[tensor] > 2 or not is_aux(tensor)

    def join(run: Sequence[Lowered]) -> tuple[Lowered, float]:
        kernel = _joined(run, has_other_readers)
        saving, alone = judged(kernel.spec, target)
        return replace(kernel, spec=replace(kernel.spec, keeps_stages=not alone)), saving

    return best_runs(_in_series(kernels) if target.tensor_cores else [], "patches", MOST_STAGES, most_arguments, join)


def _in_series(kernels: Sequence[Lowered]) -> list[list[Lowered]]:
    """In each list, a kernel has one result, and the next is the first to read it, in its sums.

    A joined kernel runs where its last stage did, which is then still before any other reader.
    """
    found: list[list[Lowered]] = []
    ending_in: dict[Tensor, list[Lowered]] = {}
    for kernel in kernels:
        before = {tensor: ending_in.pop(tensor) for tensor in kernel.reads if tensor in ending_in}
        if not _can_be_stage(kernel):
            continue
        terms = kernel.spec.operands[0] if kernel.spec.operands else kernel.spec.statements[0].value
        assert terms is not None
        summed = (kernel.tensors[read.value] for read in terms.loads if read.op == "read")
        series = next((before[tensor] for tensor in summed if tensor in before), None)
        if series is None:
            found.append(series := [])
        series.append(kernel)
        if len(kernel.group.outputs) == 1:
            ending_in[kernel.group.writes[0]] = series
    return found


def _can_be_stage(kernel: Lowered) -> bool:
    """A window or a plain product, whose weights can be read before the previous kernel has ended."""
    spec = kernel.spec
    if is_depthwise(kernel.group):
        return sum(bool(s.reduction) for s in spec.statements) == 1
    if spec.kind != "contraction" or spec.operand_type not in _STORED or spec.batch.extent is not ONE:
        return False
    fixed = spec.column.extent.constant and spec.over[0].extent.constant
    of_norms = strip_statements(spec) or any(e.op in ROW_MOMENTS for e in walk(spec.expressions))
    plain = spec.row_factor is None and not of_norms and not kernel.group.partner_distance
    return bool(fixed and plain and right_is_weights(spec) and not unpacks_weights(spec))


def _joined(run: Sequence[Lowered], has_other_readers: Callable[[Tensor], bool]) -> Lowered:
    window = window_of([kernel.group for kernel in run])
    passed = [kernel.group.writes[0] for kernel in run[:-1]]
    if window and any(map(has_other_readers, passed)):
        raise Refused("the result is also needed elsewhere")
    operand, *others = {kernel.spec.operand_type for kernel in run if kernel.spec.operands}
    rounded = list(passed)
    for kernel in (kernel for kernel in run if not kernel.spec.operands):
        terms, spec = kernel.spec.statements[0].value, kernel.spec
        assert terms is not None
        varying = [kernel.tensors[read.value] for read in terms.loads if not spec.parameters[read.value].constant]
        moving = [kernel.tensors[read.value] for read in terms.loads if spec.row in read.variables]
        if varying != moving:
            raise Refused("the window's weights are not constant")
        if kernel.group.components[0].tensor.full_range:
            raise Refused("the window's weights are outside the range of halves")
        rounded += moving
    if others or any(tensor.stored_as not in _STORED[operand] for tensor in rounded):
        raise Refused("their values are of different types")
    joined = one_kernel(run, "patches", has_other_readers)
    return replace(joined, spec=replace(joined.spec, window=window, operand_type=operand))
