"""An inference request, whichever transport carried it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gpu_runtime import SequenceStep
from planner.plan.seeds import LARGEST_SEED
from service.errors import BadRequest, quote
from service.protocol.tensors import Array, check_strings, whole_number

MAX_ID_LENGTH = 1024
_LONGEST_SEQUENCE_ID = 256
_LARGEST_SEQUENCE_ID = 2**64 - 1
_LONGEST_TIMEOUT_US = 24 * 3600 * 10**6
_LEAST_URGENT = 2**31 - 1


@dataclass(slots=True)
class Wanted:
    """How the client wants one output."""

    binary: bool = False
    classes: int = 0
    """If not 0, answer with this many of the highest scores instead of the tensor."""


@dataclass(slots=True)
class InferRequest:
    inputs: dict[str, Array] = field(default_factory=dict)
    outputs: dict[str, Wanted] = field(default_factory=dict)
    """Empty for all of the model's outputs."""
    id: str = ""
    binary: bool = False
    """The form of outputs that do not name their own."""
    timeout: float | None = None
    """In seconds."""
    priority: int = 0
    """1 is the most urgent, and 0 is the default."""
    given_seed: object = None
    """As it was sent. Only a model with random operators looks at it."""
    sequence: SequenceStep | None = None
    _strings: int = field(default=0, init=False)

    @classmethod
    def begin(cls, request_id: str, parameters: Mapping[str, object], step: SequenceStep | None) -> "InferRequest":
        """`step` is read first, by `sequence_step`, since a refusal of anything else may have to end its sequence."""
        if len(request_id) > MAX_ID_LENGTH:
            raise BadRequest(f"the request's id has {len(request_id)} characters, over the limit of {MAX_ID_LENGTH}")
        if not parameters:
            return cls(id=request_id)
        timeout = min(count(parameters, "timeout", "the request"), _LONGEST_TIMEOUT_US)
        return cls(
            id=request_id,
            binary=_flag(parameters, "binary_data_output", "the request", default=False),
            timeout=timeout / 1e6 or None,
            priority=min(count(parameters, "priority", "the request"), _LEAST_URGENT),
            given_seed=parameters.get("seed"),
            sequence=step,
        )

    @property
    def seed(self) -> int | None:
        if self.given_seed is None:
            return None
        if (seed := whole_number(self.given_seed)) is None:
            raise BadRequest(f"the seed is {quote(self.given_seed)}; use a whole number from 0 to {LARGEST_SEED}")
        return seed

    @property
    def is_plain(self) -> bool:
        """Whether it is one run with no deadline, whose tensors cross as they are. Booleans and strings do not."""
        return (
            not (self.timeout or self.sequence)
            and all(tensor.dtype.kind not in "bO" for tensor in self.inputs.values())
            and not any(wanted.classes for wanted in self.outputs.values())
        )

    def add_input(self, name: str, tensor: Array) -> None:
        if name in self.inputs:
            raise BadRequest(f"input {quote(name)} is given twice")
        self.inputs[name] = tensor
        if tensor.dtype.kind == "O":
            self._strings += tensor.size
            check_strings(name, self._strings)

    def add_output(self, name: str, parameters: Mapping[str, object]) -> None:
        if name in self.outputs:
            raise BadRequest(f"output {quote(name)} is asked for twice")
        refuse_shared_memory(name, parameters)
        owner = f"output {quote(name)}"
        binary = _flag(parameters, "binary_data", owner, default=self.binary)
        self.outputs[name] = Wanted(binary, count(parameters, "classification", owner))


def sequence_step(parameters: Mapping[str, object]) -> SequenceStep | None:
    """As in Triton, the ids 0 and "" mean no sequence, and a string is never the same id as a number."""
    if not (given := parameters.get("sequence_id")):
        return None
    if isinstance(given, str) and len(given) <= _LONGEST_SEQUENCE_ID:
        name: int | str = given
    elif not isinstance(given, str) and 0 < (number := whole_number(given) or 0) <= _LARGEST_SEQUENCE_ID:
        name = number
    else:
        raise BadRequest(
            f"the request has sequence_id {quote(given)}; use a whole number from 1 to {_LARGEST_SEQUENCE_ID}, "
            f"or a string of up to {_LONGEST_SEQUENCE_ID} characters"
        )
    start, end = (_flag(parameters, key, "the request", default=False) for key in ("sequence_start", "sequence_end"))
    return SequenceStep(name, start, end)


def refuse_shared_memory(name: str, parameters: Mapping[str, object]) -> None:
    if "shared_memory_region" in parameters:
        raise BadRequest(f"tensor {quote(name)} uses client shared memory, which is not supported; use binary tensors")


def count(parameters: Mapping[str, object], key: str, owner: str) -> int:
    """A parameter that is a whole number from 0 up, and 0 if absent."""
    value = parameters.get(key)
    number = 0 if value is None else whole_number(value)
    if number is None or number < 0:
        raise BadRequest(f"{owner} has {key} {quote(value)}; use a whole number from 0 up")
    return number


def _flag(parameters: Mapping[str, object], key: str, owner: str, default: bool) -> bool:
    value = parameters.get(key)
    if value is None:
        return default
    if not isinstance(value, bool):
        raise BadRequest(f"{owner} has {key} {quote(value)}; use true or false")
    return value
