"""The generation loop: a model is fed its own tokens, and all its streams share one scheduler job for each step.

A model's steps run on one lane at a time. Two batches on two lanes would each read all the weights. Where it can, the
next step is queued behind the one under way, as if that will succeed and end no stream at a stop token.
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpu_runtime.engine.slots import Slot
from gpu_runtime.ipc.messages import MADE, Message, failure
from gpu_runtime.worker.requests import Request, Sender
from gpu_runtime.worker.sequences import Sequences
from planner import InvalidInput, ModelPlan
from planner.plan.state import TOKEN_IDS

_PROMPT_TOKENS = {"cpu": 64, "gpu": 512}
"""The most that a step reads of prompts while another stream waits for its next token."""
_HOLD_NS = 4_000_000
"""Steps that follow each other within this time share a write to each client, which costs more than their messages."""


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
    """The tokens that the model has been given, in steps that have succeeded."""
    has_begun: bool = False
    """Whether it has had a token. Its first and its last are never held back."""


class Part(NamedTuple):
    """What one stream gives the model in one step."""

    stream: Generation
    past: int
    tokens: list[int]
    source: int | None = None
    """The row of the step before that makes its one token. `tokens` then only holds the place."""


class Outcome(NamedTuple):
    """Of the streams that ran together."""

    parts: Sequence[Part]
    result: list[int] | InvalidInput
    """The token that follows each one's."""
    figures: tuple[int, ...] = ()


class Round(NamedTuple):
    """The streams of one step."""

    parts: list[Part]
    leaving: list[Slot]
    """The slots of streams that have left, in which no later step than this one writes."""


class Generations:
    """A resident model's streams. The scheduler's lock guards everything here."""

    def __init__(self, plan: ModelPlan, sequences: Sequences) -> None:
        self.streams: dict[tuple[Sender, int], Generation] = {}
        """By client and request. The one that ran longest ago is first."""
        self._plan, self._sequences = plan, sequences
        self._rounds: list[Round] = []
        """The one under way, and perhaps one behind it."""
        self._unsent: defaultdict[Sender, list[Message]] = defaultdict(list)
        self._send_at: dict[Sender, int] = {}
        """On the monotonic clock, in nanoseconds."""
        length = next((port.shape[-1] for port in plan.inputs if port.name == TOKEN_IDS and port.shape), 1)
        self._longest = next((symbol.high for symbol in plan.symbols if symbol.name == length), 1)
        self._packing = plan.packing if plan.state and plan.state.caches else None
        rows = plan.batching.symbol if plan.batching else None
        most_rows = next((symbol.high for symbol in plan.symbols if symbol.name == rows), 1)
        self._most_rows = self._packing.most_rows if self._packing else most_rows

    @property
    def ready(self) -> bool:
        return not self._rounds and bool(self.streams)

    def add(self, stream: Generation) -> None:
        """Raises `Overloaded`. A stream first runs after the queued steps, so it can have a slot that is leaving."""
        leaving = next((queued.leaving for queued in self._rounds if queued.leaving), None)
        stream.slot = Slot(leaving.pop().number) if leaving else self._sequences.take_slot()
        self.streams[stream.sender, stream.id] = stream

    def remove(self, stream: Generation, has_run_out: bool = False) -> None:
        """One that `has_run_out` of tokens is in no queued step."""
        del self.streams[stream.sender, stream.id]
        stream.tokens_left = 0
        if self._rounds and not has_run_out:
            self._rounds[-1].leaving.append(stream.slot)
        else:
            self._sequences.free_slot(stream.slot)

    def next_round(self, batching: bool) -> Round | None:
        """The step after the one under way, if there is one. None if no stream can have anything left by then."""
        if not (parts := self._unread()):
            return None
        self._rounds.append(Round(self._fitting(parts, self._most_rows if batching else 1), []))
        return self._rounds[-1]

    def _unread(self) -> list[Part]:
        """All that each stream has for the model, once the step under way has succeeded."""
        running = self._rounds[0].parts if self._rounds else []
        rows = {part.stream: row for row, part in enumerate(running)}
        parts = []
        for stream in self.streams.values():
            row, unread = rows.get(stream), stream.unread
            given = 0 if row is None else len(running[row].tokens)
            if given < len(unread):
                parts.append(Part(stream, stream.positions + given, unread[given:] if given else unread))
            elif stream.tokens_left > 1:
                parts.append(Part(stream, stream.positions + given, [0], row))
        return parts

    def _fitting(self, parts: list[Part], most_rows: int) -> list[Part]:
        """As many streams as fit. Where some do not, or get no share of the prompts' tokens, they go first next time.

        Without caches in place, only streams with the same past and length fit together.
        """
        packing, lengths = self._packing, [len(part.tokens) for part in parts]
        room = packing.most_tokens if packing else most_rows * self._longest
        if packing and sum(lengths) == len(parts) <= min(most_rows, room):
            return parts
        decoding = lengths.count(1)
        prompt_room = _PROMPT_TOKENS[self._plan.target.kind] if decoding else room
        prompt_room = min(prompt_room, max(room - decoding, room // 2, 1))
        taken: list[Part] = []
        for part, unread in zip(parts, lengths, strict=True):
            length = min(unread, self._longest, room, prompt_room if unread > 1 else 1)
            first = (taken[0].past, len(taken[0].tokens)) if taken and not packing else None
            if length and len(taken) < most_rows and first in (None, (part.past, length)):
                taken.append(part if length == unread else part._replace(tokens=part.tokens[:length]))
                room -= length
                prompt_room -= length if unread > 1 else 0
                key = part.stream.sender, part.stream.id
                self.streams[key] = self.streams.pop(key)
        return taken

    def finish(self, outcomes: Sequence[Outcome], goes_on: bool) -> list[tuple[Sender, list[Message]]]:
        """Count the step that has run. Returns the messages that are due: one a step for all of a client's streams.

        Unless it `goes_on`, the device has nothing left to do, and a step that was queued behind it does not count.
        """
        for _ in range(1 if goes_on else len(self._rounds)):
            for slot in self._rounds.pop(0).leaving:
                self._sequences.free_slot(slot)
        now, send_at = time.monotonic_ns(), self._send_at
        for parts, result, figures in outcomes:
            if not isinstance(result, InvalidInput):
                for number, (sender, own) in enumerate(self._advance(parts, result).items()):
                    self._unsent[sender].append((MADE, own, number == 0, *figures))
                    # After a step as long as the hold, the next is likely as long, and this one must not wait for it.
                    send_at.setdefault(sender, figures[0] + _HOLD_NS)
            elif (stream := parts[0].stream).tokens_left:
                self.remove(stream)
                self._unsent[stream.sender].append(failure(stream.id, result))
                send_at[stream.sender] = 0
        due = [sender for sender, at in send_at.items() if at <= now or not goes_on]
        for sender in due:
            del send_at[sender]
        return [(sender, self._unsent.pop(sender)) for sender in due]

    def _advance(
        self, parts: Sequence[Part], tokens: Sequence[int]
    ) -> dict[Sender, list[tuple[int, int | None, bool]]]:
        made: defaultdict[Sender, list[tuple[int, int | None, bool]]] = defaultdict(list)
        for (stream, _, given, _), token in zip(parts, tokens, strict=True):
            if not stream.tokens_left:
                continue
            stream.positions += len(given)
            if len(given) < len(stream.unread):
                stream.unread = stream.unread[len(given) :]
                made[stream.sender].append((stream.id, None, False))
                continue
            stream.unread = [token]
            stream.tokens_left -= 1
            if is_last := not stream.tokens_left or token in stream.stop_tokens:
                self.remove(stream, has_run_out=not stream.tokens_left)
            if is_last or not stream.has_begun:
                stream.has_begun, self._send_at[stream.sender] = True, 0
            made[stream.sender].append((stream.id, token, is_last))
        return made
