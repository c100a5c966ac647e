"""The generation loop: a model is fed its own tokens, and all its streams share one scheduler job for each step.

A model has one step under way at a time. Two batches on two lanes would each read all the weights.
"""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpu_runtime.engine.carrying import Row
from gpu_runtime.engine.lane import Lane, Run
from gpu_runtime.engine.model import Model
from gpu_runtime.engine.slots import Slot, bind_step
from gpu_runtime.ipc.messages import MADE, Message, failure
from gpu_runtime.worker.requests import Request, Sender
from gpu_runtime.worker.sequences import Sequences
from planner import InvalidInput, ModelPlan
from planner.plan.seeds import ROW, SEED, SEEDS
from planner.plan.state import NEXT_TOKEN, TOKEN_IDS

_PROMPT_TOKENS = {"cpu": 64, "gpu": 512}
"""The most that a step reads of prompts while another stream waits for its next token."""


@dataclass(eq=False, slots=True, kw_only=True)
class Generation(Request):
    """It uses no shared memory."""

    unread: list[int]
    """The tokens that the model is yet to be given: what is left of the prompt, or else the one that it made last."""
    settings: dict[str, bytes]
    """The model's other inputs, of one row."""
    tokens_left: int
    stop_tokens: frozenset[int]
    seed: int
    slot: Slot = field(init=False)
    positions: int = 0
    """The tokens that the model has been given."""


class Outcome(NamedTuple):
    """Of the streams that ran together."""

    streams: Sequence[Generation]
    lengths: Sequence[int]
    result: list[int] | InvalidInput
    """The token that follows each one's."""
    figures: tuple[int, ...] = ()


class Round(NamedTuple):
    """The streams of one step, and how many tokens each gives the model."""

    streams: list[Generation]
    lengths: list[int]


class Generations:
    """A resident model's streams. The scheduler's lock guards everything here."""

    def __init__(self, plan: ModelPlan, sequences: Sequences) -> None:
        self.streams: dict[tuple[Sender, int], Generation] = {}
        """By client and request. The one that ran longest ago is first."""
        self._plan, self._sequences = plan, sequences
        self._running: Round | None = None
        self._leaving: list[Slot] = []
        """The slots of streams that have left, in which the step under way may still write."""
        length = next((port.shape[-1] for port in plan.inputs if port.name == TOKEN_IDS and port.shape), 1)
        self._longest = next((symbol.high for symbol in plan.symbols if symbol.name == length), 1)
        self._packing = plan.packing if plan.state and plan.state.caches else None
        rows = plan.batching.symbol if plan.batching else None
        most_rows = next((symbol.high for symbol in plan.symbols if symbol.name == rows), 1)
        self._most_rows = self._packing.most_rows if self._packing else most_rows

    @property
    def ready(self) -> bool:
        return self._running is None and bool(self.streams)

    def add(self, stream: Generation) -> None:
        """Raises `Overloaded`. A stream first runs after the step under way, so it can have a slot that is leaving."""
        stream.slot = Slot(self._leaving.pop().number) if self._leaving else self._sequences.take_slot()
        self.streams[stream.sender, stream.id] = stream

    def remove(self, stream: Generation) -> None:
        del self.streams[stream.sender, stream.id]
        stream.tokens_left = 0
        if self._running is None:
            self._sequences.free_slot(stream.slot)
        else:
            self._leaving.append(stream.slot)

    def next_round(self, batching: bool) -> Round:
        """As many streams as fit. Where some do not, or get no share of the prompts' tokens, they go first next time.

        Without caches in place, only streams with the same past and length fit together.
        """
        packing, streams = self._packing, list(self.streams.values())
        most_rows = self._most_rows if batching else 1
        room = packing.most_tokens if packing else most_rows * self._longest
        lengths = [len(stream.unread) for stream in streams]
        if packing and sum(lengths) == len(streams) <= min(most_rows, room):
            self._running = Round(streams, lengths)
            return self._running
        decoding = lengths.count(1)
        prompt_room = _PROMPT_TOKENS[self._plan.target.kind] if decoding else room
        prompt_room = min(prompt_room, max(room - decoding, room // 2, 1))
        self._running = taken = Round([], [])
        for stream, unread in zip(streams, lengths, strict=True):
            length = min(unread, self._longest, room, prompt_room if unread > 1 else 1)
            first = (taken.streams[0].positions, taken.lengths[0]) if taken.streams and not packing else None
            if length and len(taken.streams) < most_rows and first in (None, (stream.positions, length)):
                taken.streams.append(stream)
                taken.lengths.append(length)
                room -= length
                prompt_room -= length if unread > 1 else 0
                self.streams[stream.sender, stream.id] = self.streams.pop((stream.sender, stream.id))
        return taken

    def finish(self, outcomes: Sequence[Outcome]) -> list[tuple[Sender, Message]]:
        """Count the step that has run. Returns a message for each client, for all its streams."""
        self._running = None
        while self._leaving:
            self._sequences.free_slot(self._leaving.pop())
        replies = []
        for streams, lengths, result, figures in outcomes:
            if not isinstance(result, InvalidInput):
                made = self._advance(streams, lengths, result)
                replies += [(sender, (MADE, own, i == 0, *figures)) for i, (sender, own) in enumerate(made.items())]
            elif (stream := streams[0]).tokens_left:
                self.remove(stream)
                replies.append((stream.sender, failure(stream.id, result)))
        return replies

    def _advance(
        self, streams: Sequence[Generation], lengths: Sequence[int], tokens: Sequence[int]
    ) -> dict[Sender, list[tuple[int, int | None, bool]]]:
        made: dict[Sender, list[tuple[int, int | None, bool]]] = {}
        for stream, length, token in zip(streams, lengths, tokens, strict=True):
            if not stream.tokens_left:
                continue
            stream.positions += length
            if length < len(stream.unread):
                del stream.unread[:length]
                made.setdefault(stream.sender, []).append((stream.id, None, False))
                continue
            stream.unread = [token]
            stream.tokens_left -= 1
            if is_last := not stream.tokens_left or token in stream.stop_tokens:
                self.remove(stream)
            made.setdefault(stream.sender, []).append((stream.id, token, is_last))
        return made


def run(
    lane: Lane, model: Model, streams: Sequence[Generation], lengths: Sequence[int], launched: Callable[[], None]
) -> list[Outcome]:
    """One step. As with requests, halving finds the stream that holds a bad token. Raises only what the device does."""
    try:
        return [_run_together(lane, model, streams, lengths, launched)]
    except InvalidInput as error:
        if len(streams) == 1:
            return [Outcome(streams, lengths, InvalidInput(str(error)))]
    halves = slice(len(streams) // 2), slice(len(streams) // 2, None)
    return [outcome for half in halves for outcome in run(lane, model, streams[half], lengths[half], launched)]


def _run_together(
    lane: Lane, model: Model, streams: Sequence[Generation], lengths: Sequence[int], launched: Callable[[], None]
) -> Outcome:
    start, carrier = time.monotonic_ns(), model.carrier
    rows: list[Row] = []
    if carrier is None:
        slots, pasts = [stream.slot.number for stream in streams], [stream.positions for stream in streams]
        shaped = lane.run_in_slots(model, lengths, slots, pasts)
    else:
        shaped, rows = _carried_run(lane, model, streams, lengths[0])
    _place_inputs(shaped, streams, lengths)
    staged = time.monotonic_ns()
    lane.send(shaped, carrier.stage(shaped.inputs, rows) if carrier else None)
    if carrier:
        carrier.load(lane.queue, shaped.inputs, rows)
    if shaped.plan.steps:
        launched()
    lane.play(shaped)
    lane.fetch(shaped, (NEXT_TOKEN,))
    launched()
    lane.finish(shaped)
    computed = time.monotonic_ns()
    tokens: list[int] = shaped.outputs[NEXT_TOKEN].array.reshape(-1).tolist()
    if len(tokens) != len(streams):
        raise InvalidInput(f"the model's output {NEXT_TOKEN!r} must hold one token for each row")
    if min(tokens) < 0:
        raise InvalidInput("the model's logits hold NaN or infinity, so no token can follow; check the export")
    if carrier:
        carrier.commit(lane.queue, shaped.outputs, rows)
    figures = start, staged - start, computed - staged, time.monotonic_ns() - computed, len(streams)
    return Outcome(streams, lengths, tokens, figures)


def _carried_run(lane: Lane, model: Model, streams: Sequence[Generation], length: int) -> tuple[Run, list[Row]]:
    plan = model.plan
    sent = {TOKEN_IDS: (1, length), **dict.fromkeys(streams[0].settings, (1,))}
    shapes = bind_step(plan, sent, streams[0].slot)
    if any(stream.slot.shapes != streams[0].slot.shapes for stream in streams):
        raise InvalidInput("the streams' states differ in shape")  # Halving parts them.
    dims = {**shapes.dims, plan.batching.symbol: len(streams)} if plan.batching else shapes.dims
    return lane.run_for(model, plan.select(dims), dims), [Row(stream.slot, shapes, {}) for stream in streams]


def _place_inputs(shaped: Run, streams: Sequence[Generation], lengths: Sequence[int]) -> None:
    """A token is drawn with its own position as the row number, so neither chunks nor batch mates change it."""
    parts = [stream.unread[:length] for stream, length in zip(streams, lengths, strict=True)]
    shaped.inputs[TOKEN_IDS].array.reshape(-1)[:] = list(itertools.chain.from_iterable(parts))
    for name in streams[0].settings:
        shaped.inputs[name].bytes.data[:] = b"".join([stream.settings[name] for stream in streams])
    if (seeds := shaped.inputs.get(SEEDS)) is not None:
        seeds.array[:, SEED] = [stream.seed for stream in streams]
        seeds.array[:, ROW] = [stream.positions + length for stream, length in zip(streams, lengths, strict=True)]
