"""Sends the rows of one request to the pool, and gathers their answers."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_runtime import Answer, Client
from service.catalog import ServedTask
from service.frontend.tasks.tokenizing import Rows

_PARTS_IN_FLIGHT = 4
"""Enough to keep the lanes busy, and few enough to leave the queue to other requests."""
_PADDING_SHARE = 0.1
_FREE_PADDING = 16


async def run_rows(client: Client, served: ServedTask, rows: Rows, prompt_length: int, output: str) -> Answer:
    """One row of `output` for each of `rows`. The first `prompt_length` tokens of each are left out of pooling."""
    plan, form = served.plan, served.task.text
    assert form
    starts = np.cumsum(rows.lengths) - rows.lengths
    fixed = next(port.shape[1] for port in plan.inputs)
    result = np.empty((len(rows.lengths), served.task.width), np.float32)
    answers = []

    async def run(group: NDArray[np.intp]) -> None:
        lengths = rows.lengths[group, None]
        positions = np.arange(fixed if isinstance(fixed, int) else lengths.max())
        mask = positions < lengths
        at = starts[group, None] + positions * mask
        values = {
            "ids": np.where(mask, rows.ids[at], form.pad_id),
            "types": rows.types[at] * mask,
            "mask": mask,
            "positions": positions * mask,
            "pooled": mask & (positions >= prompt_length),
        }
        inputs = {port.name: values[form.feeds[port.name]].astype(port.dtype) for port in plan.inputs}
        answers.append(await client.infer(served.key, plan, inputs, outputs=[output]))
        result[group] = answers[-1].outputs[output]

    most = next(s.high for s in plan.symbols if s.name == plan.batching.symbol) if plan.batching else 1
    await a_few_at_a_time(run, _similar_lengths(rows.lengths, most, "mask" in form.feeds.values()), _PARTS_IN_FLIGHT)
    return together(answers, {output: result})


def _similar_lengths(lengths: NDArray[np.int32], most: int, may_pad: bool) -> Iterator[NDArray[np.intp]]:
    """The rows' positions, in groups that little padding makes equally long."""
    order = np.argsort(-lengths, kind="stable")
    first = real = 0
    ordered = lengths[order].tolist()
    for position, length in enumerate(ordered):
        padding = (position - first + 1) * ordered[first] - real - length
        if position - first == most or padding > may_pad * (_PADDING_SHARE * real + _FREE_PADDING):
            yield order[first:position]
            first, real = position, 0
        real += length
    yield order[first:]


async def a_few_at_a_time(work: Callable[[Any], Awaitable[None]], parts: Iterable[Any], at_once: int) -> None:
    """The first failure stops the rest."""
    parts = list(parts)
    if len(parts) == 1:
        return await work(parts[0])
    remaining = iter(parts)

    async def drain() -> None:
        for part in remaining:
            await work(part)

    tasks = [asyncio.create_task(drain()) for _ in range(min(at_once, len(parts)))]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def together(answers: list[Answer], outputs: dict[str, Any]) -> Answer:
    def total(figure: str) -> int:
        return sum(getattr(answer, figure) for answer in answers)

    times = total("input_ns"), total("compute_ns"), total("output_ns")
    batch_rows = max(answer.batch_rows for answer in answers)
    return Answer(outputs, answers[0].queue_ns, *times, total("rows"), batch_rows, total("executions"))
