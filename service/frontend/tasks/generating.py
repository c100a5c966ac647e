"""One answer of a decoder: the worker makes its tokens, and this turns them into text and counts them."""

import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from gpu_runtime import Answer, Client
from service.catalog import ServedTask
from service.frontend.tasks.detokenizing import TextStream
from service.frontend.telemetry.record import RequestRecord


class Controls(NamedTuple):
    """What a request says of its answer."""

    sampling: dict[str, Any]
    """Those fields of `Sampling` that it sets."""
    seed: int | None
    most_tokens: int | None
    stops: Sequence[str]
    ignore_stop_tokens: bool


class Piece(NamedTuple):
    text: str
    finish: Literal["stop", "length"] | None = None
    """Why the answer ends, in its last piece."""


Pieces = AsyncGenerator[Piece]


async def generate(
    client: Client, record: RequestRecord, served: ServedTask, prompt: list[int], controls: Controls, text: TextStream
) -> Pieces:
    """A piece whenever tokens arrive, even if they settle no text. Closing this frees the sequence's slot."""
    form, generation = served.task.text, served.task.generation
    assert form and generation
    settings = replace(generation.sampling, **controls.sampling).inputs()
    most = min(controls.most_tokens or form.longest, form.longest - len(prompt))
    stop_tokens = () if controls.ignore_stop_tokens else generation.stop_tokens
    record.submitted_ns, record.answer = time.perf_counter_ns(), Answer({}, 0, 0, 0, 0, 1, 0, 0)
    steps = client.generate(
        served.key,
        served.plan,
        prompt,
        settings,
        most_tokens=most,
        stop_tokens=stop_tokens,
        seed=controls.seed,
        totals=record.answer,
        gather=not controls.stops,  # Any token may complete a stop string, and the end must not wait.
    )
    pieces: list[str] = []
    stopped = False
    async with aclosing(steps):
        async for tokens in steps:
            if not record.first_token_ns:
                record.first_token_ns, record.prompt_tokens = time.perf_counter_ns(), len(prompt)
            for token in tokens:
                record.generated_tokens += 1
                if token not in stop_tokens:
                    pieces.append(text.add(token))
                if stopped := token in stop_tokens or text.stopped:
                    break
            if stopped:
                break
            if record.generated_tokens < most:
                yield Piece("".join(pieces))
                pieces.clear()
    record.answered_ns = time.perf_counter_ns()
    pieces.append(text.finish())
    yield Piece("".join(pieces), "stop" if stopped or text.stopped else "length")
