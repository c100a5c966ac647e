"""Inputs that the option `fix` has made constant. A client that was written for the file may still send them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from planner.errors import InvalidInput

Arrays = Mapping[str, NDArray[np.generic]]


@dataclass(frozen=True)
class FixedInput:
    name: str
    dtype: str
    size: int
    values: tuple[str, ...]
    """One for each element, or one for all. They are text, because JSON has no infinity."""

    def check(self, array: NDArray[np.generic]) -> None:
        """Any shape of the right size will do, because Triton's clients send a scalar as `[1]`."""
        if array.dtype.name != self.dtype:
            raise InvalidInput(f"input {self.name!r} is {array.dtype}, but the model takes {self.dtype}")
        numbers = [int(value) if array.dtype.kind in "biu" else float(value) for value in self.values]
        with np.errstate(over="ignore"):
            sent, wanted = array.reshape(-1), np.array(numbers, array.dtype)
        if sent.size != self.size or not ((sent == wanted) | ((sent != sent) & (wanted != wanted))).all():
            raise InvalidInput(
                f"input {self.name!r} is fixed at {', '.join(self.values[:16]) or '[]'}; send that or leave it out, "
                "or upload the model with the other value for the option fix"
            )


def without_fixed(fixed: Sequence[FixedInput], inputs: Arrays) -> Arrays:
    """Raises `InvalidInput` if a request gives a fixed input another value."""
    for constant in fixed:
        if constant.name in inputs:
            constant.check(inputs[constant.name])
            inputs = {name: array for name, array in inputs.items() if name != constant.name}
    return inputs
