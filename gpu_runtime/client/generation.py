"""A generation as its client sees it: what it may ask for, and the tokens that have come."""

import asyncio
from collections.abc import Sequence

import numpy as np

from gpu_runtime.records import Answer
from gpu_runtime.tensors.dtypes import dtype_of
from gpu_runtime.tensors.inputs import Inputs, check_step_inputs
from planner import InvalidInput, ModelPlan
from planner.plan.state import NEXT_TOKEN, TOKEN_IDS

GATHERING_SECONDS = 0.01
"""Tokens that come faster than this reach their reader together. A wake costs it far more than a token does."""


def room_after(plan: ModelPlan, prompt: Sequence[int], settings: Inputs) -> int:
    """How many tokens can follow the prompt. Raises `InvalidInput` unless the model can generate from it."""
    ids = next((port for port in plan.inputs if port.name == TOKEN_IDS and len(port.shape) == 2), None)
    if plan.state is None or ids is None or all(port.name != NEXT_TOKEN for port in plan.outputs):
        raise InvalidInput(f"to generate, a model needs state, the input {TOKEN_IDS!r} and the output {NEXT_TOKEN!r}")
    kept = {TOKEN_IDS, *(carried.input for carried in plan.state.carried)}
    expected = {port.name: (1,) for port in plan.inputs if port.name not in kept}
    if (shapes := {name: array.shape for name, array in settings.items()}) != expected:
        raise InvalidInput(f"the model takes settings of the shapes {expected}, not {shapes}")
    check_step_inputs(plan, {TOKEN_IDS: np.empty((1, 1), dtype_of(ids.dtype)), **settings})
    most = plan.state.most_positions
    if not 0 < len(prompt) < most:
        raise InvalidInput(f"the prompt has {len(prompt)} tokens; send 1 to {most - 1}")
    if min(prompt) < 0 or max(prompt) > np.iinfo(np.int32).max:
        raise InvalidInput("the prompt holds a number that is no token's id")
    return most - len(prompt)


class TokenStream:
    """A slow reader holds up nothing. Its tokens wait here, and there are never more than a slot's positions."""

    def __init__(self, totals: Answer | None, since: int, gathers: bool) -> None:
        self.open = True
        """Whether the worker may send more."""
        self._gathers = gathers
        self._is_patient = False
        """Whether a token may wait for the next ones. The first never does."""
        self._tokens: list[int] = []
        self._error: Exception | None = None
        self._reader: asyncio.Future[None] | None = None
        self._totals, self._since = totals, since

    def add(self, token: int | None, is_last: bool, leader: bool, figures: Sequence[int]) -> None:
        """After a step. One that has only read a part of the prompt gives no token."""
        if (totals := self._totals) is not None:
            start, input_ns, compute_ns, output_ns, rows = figures
            totals.queue_ns = totals.queue_ns or start - self._since
            totals.input_ns += input_ns
            totals.compute_ns += compute_ns
            totals.output_ns += output_ns
            totals.batch_rows = max(totals.batch_rows, rows)
            totals.executions += leader
        if token is not None:
            self._tokens.append(token)
            self.open = not is_last
            if is_last or not self._is_patient:
                self._is_patient = self._gathers
                self._wake()

    def release(self) -> bool:
        """Let the reader have the tokens that have gathered. Returns whether there are any."""
        if self._tokens:
            self._wake()
        return bool(self._tokens)

    def fail(self, error: Exception) -> None:
        self.open, self._error = False, error
        self._wake()

    async def read(self) -> list[int]:
        """All that have come, which is none only at the end. An error is raised after the tokens before it."""
        if self.open and not self._tokens:
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        if self._error is not None and not self._tokens:
            raise self._error
        tokens, self._tokens = self._tokens, []
        return tokens

    def _wake(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)
