"""A request's strings, mapped to codes on their way to the device, and back on their way out."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from planner.errors import InvalidInput
from planner.plan.model_plan import ModelPlan
from planner.plan.records import Port

Tensors = Mapping[str, NDArray[Any]]


class StringCodes:
    """For one request. `vocabulary` has the model's own strings in the order of their codes, and `known` the reverse.

    Any other string gets a negative code that holds for this request alone. It then matches nothing in the model,
    equals itself, and comes back as it was sent.
    """

    def __init__(self, vocabulary: Sequence[str], known: Mapping[str, int]) -> None:
        self._vocabulary, self._known = vocabulary, known
        self._others: dict[str, int] = {}

    @staticmethod
    def of(model: ModelPlan) -> "StringCodes":
        return StringCodes(model.vocabulary, model.codes)

    def encode(self, tensors: Tensors, ports: Iterable[Port]) -> dict[str, NDArray[Any]]:
        """The tensors, with codes for those whose ports hold strings."""
        names = {port.name for port in ports if port.strings}
        return {name: self._encode(name, tensor) if name in names else tensor for name, tensor in tensors.items()}

    def decode(self, tensors: Tensors, ports: Iterable[Port]) -> dict[str, NDArray[Any]]:
        """The tensors, with `str` objects for those whose ports hold strings."""
        names = {port.name for port in ports if port.strings}
        return {name: self._decode(tensor) if name in names else tensor for name, tensor in tensors.items()}

    def _encode(self, name: str, tensor: NDArray[Any]) -> NDArray[np.int32]:
        if tensor.dtype.kind not in "OSTU":
            raise InvalidInput(f"input {name!r} is {tensor.dtype}, but the model takes strings")
        codes = [self._code(name, item) for item in tensor.ravel().tolist()]
        return np.array(codes, np.int32).reshape(tensor.shape)

    def _code(self, name: str, item: object) -> int:
        """An object that is no string, such as a data frame's NaN, counts as its text, as it does in onnxruntime."""
        try:
            string = item.decode() if isinstance(item, bytes) else str(item)
        except UnicodeDecodeError:
            raise InvalidInput(f"input {name!r} holds {item!r:.60}, which is not UTF-8") from None
        code = self._known.get(string)
        return self._others.setdefault(string, -1 - len(self._others)) if code is None else code

    def _decode(self, codes: NDArray[np.int32]) -> NDArray[np.object_]:
        others = list(self._others)
        strings = [self._vocabulary[code] if code >= 0 else others[-1 - code] for code in codes.ravel().tolist()]
        return np.array(strings, object).reshape(codes.shape)
