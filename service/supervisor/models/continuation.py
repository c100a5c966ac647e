"""A short prompt and the interpreter's greedy tokens after it, which a version that generates must reproduce."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from service.errors import Unsupported
from service.supervisor.models.sample import remedy

_FILE = "continuation.json"


@dataclass(frozen=True)
class Continuation:
    prompt: list[int]
    choices: list[list[int]]
    """For each step, the interpreter's token and then those that rounding could put in its place."""

    def save(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(vars(self)))

    @staticmethod
    def read(folder: Path) -> "Continuation":
        return Continuation(**json.loads((folder / _FILE).read_bytes()))

    def compare(self, tokens: Sequence[int], precision: str) -> None:
        """Raise `Unsupported` unless these are the device's tokens, as far as the first near tie that it tips."""
        for token, choices in zip(tokens, self.choices, strict=True):
            if token not in choices:
                raise Unsupported(
                    f"after a trial prompt in {precision}, the device chose token {token} and the NumPy interpreter "
                    f"{choices[0]}, with no near tie; {remedy(precision)}"
                )
            if token != choices[0]:
                return
