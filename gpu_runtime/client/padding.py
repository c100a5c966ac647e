"""The check behind the `pad` option: a request must get the same answer in a batch with a longer one."""

from collections.abc import Awaitable, Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from gpu_runtime.records import Answer, Tensors
from gpu_runtime.tensors.comparison import relative_error, tolerances
from gpu_runtime.tensors.inputs import bind_inputs
from planner import InvalidInput, InvalidOptions, ModelPlan
from planner.plan.formula import evaluate


async def check(
    plan: ModelPlan, inputs: Mapping[str, NDArray[np.generic]], infer: Callable[[Tensors], Awaitable[Answer]]
) -> None:
    dims = bind_inputs(plan, inputs)
    for symbol in plan.pad:
        pair = _two_lengths(plan, dims, symbol)
        if pair is None:
            raise InvalidOptions(f"pad names {symbol}, but the model does not run at two sizes of it; leave pad out")
        short = _resized(plan, inputs, {**dims, symbol: pair[0]})
        plain = (await infer(short)).outputs
        padded = (await infer(_resized(plan, short, {**dims, symbol: pair[1]}))).outputs
        for name, expected in plain.items():
            trimmed = padded[name][tuple(map(slice, expected.shape))]
            tolerance = tolerances(plan.precision, expected.dtype.itemsize == 2).model
            if trimmed.shape != expected.shape or not relative_error(trimmed, expected) <= tolerance:
                raise InvalidOptions(
                    f"padding {symbol} from {pair[0]} to {pair[1]} with zeros changes output {name!r}, so requests "
                    f"of different sizes cannot share a batch; upload the model without pad={symbol}"
                )


def _two_lengths(plan: ModelPlan, dims: dict[str, int], symbol: str) -> tuple[int, int] | None:
    """A size no larger than the sample's and a larger one, about double, at both of which the model runs."""

    def runs(size: int) -> bool:
        try:
            plan.select({**dims, symbol: size})
        except InvalidInput:
            return False
        return True

    given, high = dims[symbol], next(one.high for one in plan.symbols if one.name == symbol)
    double = min(high, 2 * given + 1)
    longer = next(filter(runs, [*range(double, given, -1), *range(double + 1, min(high, double + 1024) + 1), high]), 0)
    if longer > given:
        return given, longer
    shorter = next(filter(runs, [*range(given // 2, 0, -1), *range(given // 2 + 1, given)]), None)
    return None if shorter is None else (shorter, given)


def _resized(plan: ModelPlan, inputs: Mapping[str, NDArray[np.generic]], dims: dict[str, int]) -> Tensors:
    """Each input, cut or padded with zeros to these dimensions."""
    resized = {}
    for port in plan.inputs:
        source = inputs[port.name]
        shape = [evaluate(size, dims) for size in port.shape]
        common = tuple(slice(min(pair)) for pair in zip(shape, source.shape, strict=True))
        resized[port.name] = np.zeros(shape, source.dtype)
        resized[port.name][common] = source[common]
    return resized
