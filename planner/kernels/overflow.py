"""Fails a request in which `precision=fp16` would round a finite value to infinity.

Values that are infinite already, and tensors that the file itself makes float16, are as the graph defines them.
"""

from dataclasses import replace
from functools import cache

import numpy as np

from planner.ir.dtypes import DType
from planner.ir.expr import ONE
from planner.ir.primitives import Constant, TensorCoreRecurrence
from planner.ir.tensor import Tensor
from planner.kernels.lowering import Faults, Lowered
from planner.kernels.spec import OverflowReport, Parameter
from planner.layout.half_range import LARGEST_HALF
from planner.layout.packing import uses_tensor_cores
from planner.target import Target


def with_overflow_check(kernel: Lowered, target: Target, faults: Faults) -> Lowered:
    """The same kernel, which also reports an overflow in the results or the operands that it rounds to half."""
    spec, tensors = kernel.spec, list(kernel.tensors)
    results = [t for t in kernel.writes if t.stored_as is DType.F16 and t.dtype is DType.F32]
    in_halves = spec.operand_type is DType.F16 and uses_tensor_cores(target, spec.operand_type)
    in_halves &= spec.kind != "attention" or target.tensor_cores
    rounds_state = isinstance(spec.root, TensorCoreRecurrence)
    rounds_operands = in_halves and (rounds_state or any(map(spec.may_exceed_half, spec.operands[:3])))
    if not results and not rounds_operands:
        return kernel

    parameters = list(spec.parameters)
    if faults.status not in tensors:
        tensors.append(faults.status)
        parameters.append(Parameter(DType.I32, writes=True))
    at_fault = [kernel.group.components[0].tensor] * rounds_operands + results
    tensors.append(_code(faults.code(_message(at_fault))))
    parameters.append(Parameter(DType.I32, constant=True))
    report = OverflowReport(tuple(map(tensors.index, results)), tensors.index(faults.status), len(tensors) - 1)
    return Lowered(kernel.group, replace(spec, parameters=tuple(parameters), overflow=report), tensors)


@cache
def _code(number: int) -> Tensor:
    """A fault's number as a weight. As text or as a scalar, it would keep repeated layers from being tuned as one."""
    return Tensor((ONE,), DType.I32, Constant(np.array([number], np.int32)), f"#fault{number}")


def _message(tensors: list[Tensor]) -> str:
    return (
        f"{' or '.join(dict.fromkeys(map(_place, tensors)))} has a value over {LARGEST_HALF:,}, the most that "
        "precision=fp16 can store; send smaller values, or upload the model with precision=auto or precision=fp32"
    )


def _place(tensor: Tensor) -> str:
    """The node that gives the tensor. A copy that the planner made is credited to its source."""
    while not tensor.origins and tensor.sources:
        tensor = tensor.sources[0]
    return f"node {tensor.origins[-1].name!r}" if tensor.origins else f"tensor {tensor.name!r}"
