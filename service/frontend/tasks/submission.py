"""Sends the rows of one request to the pool, and gathers their answers."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_runtime import Answer, Client
from gpu_runtime.client.concurrency import a_few_at_a_time
from planner.plan.records import Packing
from service.catalog import ServedTask
from service.frontend.tasks.tokenizing import Rows

Numbers = NDArray[np.integer[Any]]

_BATCHES_IN_FLIGHT = 2
"""For each part of a request. It keeps the lanes busy, and leaves the queue to other requests."""


async def run_rows(client: Client, served: ServedTask, rows: Rows, prompt_length: int, output: str) -> Answer:
    """One row of `output` for each of `rows`. The first `prompt_length` tokens of each are left out of pooling."""
    plan, form, lengths = served.plan, served.task.text, rows.lengths
    assert form
    ends = np.cumsum(lengths)
    starts = ends - lengths
    positions = np.arange(ends[-1]) - np.repeat(starts, lengths)
    feeds: dict[str, NDArray[Any]] = {
        "ids": rows.ids,
        "types": rows.types,
        "mask": np.ones_like(rows.ids),
        "positions": positions + form.first_position,
        "pooled": positions >= prompt_length,
    }
    tokens = {port.name: feeds[form.feeds[port.name]].astype(port.dtype) for port in plan.inputs}
    result = np.empty((len(lengths), served.task.width), np.float32)
    answers = []
    fixed = plan.inputs[0].shape[1]
    widths = np.full_like(lengths, fixed) if isinstance(fixed, int) else lengths

    async def run_packed(group: slice) -> None:
        inputs = {name: values[starts[group.start] : ends[group.stop - 1]] for name, values in tokens.items()}
        answers.append(await client.infer_packed(served.key, plan, inputs, lengths[group].tolist(), outputs=[output]))
        result[group] = answers[-1].outputs[output]

    async def run_rectangle(group: Numbers) -> None:
        """Rows are padded only where the model takes one fixed length."""
        steps = np.arange(widths[group[0]])
        real = steps < lengths[group, None]
        at = starts[group, None] + steps * real
        inputs = {name: values[at] for name, values in tokens.items()}
        for name, values in inputs.items():
            values[~real] = form.pad_id if form.feeds[name] == "ids" else 0
        answers.append(await client.infer(served.key, plan, inputs, outputs=[output]))
        result[group] = answers[-1].outputs[output]

    if plan.packing:
        await a_few_at_a_time(run_packed, list(_batches(ends, plan.packing)), _BATCHES_IN_FLIGHT)
    else:
        # What keeps a model from packing, such as a convolution, would also let padding change its answers.
        most = next((s.high for s in plan.symbols if plan.batching and s.name == plan.batching.symbol), 1)
        most = 1 if plan.whole_requests else most  # Texts that were sent together would share a quantiser's range.
        await a_few_at_a_time(run_rectangle, list(_equal_lengths(widths, most)), _BATCHES_IN_FLIGHT)
    return together(answers, {output: result})


def _batches(ends: Numbers, packing: Packing) -> Iterator[slice]:
    """Runs of rows that each fit a batch. `ends` has the number of tokens up to each row's end."""
    first = 0
    while first < len(ends):
        fitting = int(np.searchsorted(ends, (ends[first - 1] if first else 0) + packing.most_tokens, "right"))
        stop = min(fitting, first + packing.most_rows)
        yield slice(first, stop)
        first = stop


def _equal_lengths(lengths: Numbers, most: int) -> Iterator[Numbers]:
    """The rows' positions, in groups of at most `most`."""
    for length in np.unique(lengths):
        rows = np.flatnonzero(lengths == length)
        yield from np.split(rows, range(most, len(rows), most))


def together(answers: list[Answer], outputs: dict[str, Any]) -> Answer:
    def total(figure: str) -> int:
        return sum(getattr(answer, figure) for answer in answers)

    times = total("input_ns"), total("compute_ns"), total("output_ns")
    batch_rows = max(answer.batch_rows for answer in answers)
    return Answer(outputs, answers[0].queue_ns, *times, total("rows"), batch_rows, total("executions"))
