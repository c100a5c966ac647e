"""One step of a model's streams on a lane. It is queued first, and its tokens are collected later."""

import itertools
import time
from collections.abc import Callable, Sequence

from gpu_runtime.engine.carrying import Row
from gpu_runtime.engine.feeding import feed
from gpu_runtime.engine.lane import Lane
from gpu_runtime.engine.model import Model
from gpu_runtime.engine.run import Run
from gpu_runtime.engine.slots import bind_step
from gpu_runtime.worker.generation import Outcome, Part
from planner import InvalidInput
from planner.plan.seeds import ROW, SEED, SEEDS
from planner.plan.state import NEXT_TOKEN, TOKEN_IDS


class GenerationStep:
    """Raises only what the device does. `launched` is called when only the device has work left on it."""

    def __init__(
        self,
        lane: Lane,
        model: Model,
        parts: Sequence[Part],
        launched: Callable[[], None],
        before: "GenerationStep | None" = None,
    ) -> None:
        """`before` is the step under way, which must allow that: `can_be_followed`."""
        self._lane, self._model, self._parts, self._launched = lane, model, parts, launched
        self._spare: bool = before is not None and not before._spare
        self._rows: list[Row] = []
        self._mark = None
        self._error: InvalidInput | None = None
        self.behind: GenerationStep | None = None
        """The step that is queued after this one. It is dropped if this one fails."""
        self._start = time.monotonic_ns()
        try:
            self._queue(before)
        except InvalidInput as error:
            self._error = InvalidInput(str(error))
        if before is not None:
            before.behind = self

    @property
    def can_be_followed(self) -> bool:
        return self._mark is not None

    def collect(self) -> list[Outcome]:
        """Wait for the tokens. As with requests, halving finds the stream that holds a bad token."""
        if self._error is None:
            try:
                return [self._outcome()]
            except InvalidInput as error:
                self._error = InvalidInput(str(error))
        if self.behind is not None and self.behind._mark is not None:
            self._lane.queue.wait(self.behind._mark)
        self.behind = None
        if len(self._parts) == 1:
            return [Outcome(self._parts, self._error)]
        # By now the host knows every token. The slot of a stream that has left may have a new owner.
        live = [part for part in self._parts if part.stream.tokens_left]
        parts = [Part(stream, past, stream.unread[: len(tokens)]) for stream, past, tokens, _ in live]
        outcomes = []
        for half in filter(None, (parts[: len(parts) // 2], parts[len(parts) // 2 :])):
            outcomes += GenerationStep(self._lane, self._model, half, self._launched).collect()
        return outcomes

    def _queue(self, before: "GenerationStep | None") -> None:
        lane, model, parts, carrier = self._lane, self._model, self._parts, self._model.carrier
        lengths = [len(part.tokens) for part in parts]
        if carrier is None:
            slots, pasts = [part.stream.slot.number for part in parts], [part.past for part in parts]
            run = lane.run_in_slots(model, lengths, slots, pasts, self._spare)
        else:
            run, self._rows = _carried_run(lane, model, parts)
        _place_inputs(run, parts)
        self._run, self._staged = run, time.monotonic_ns()
        self._computing = self._staged
        lane.send(run, carrier.stage(run.inputs, self._rows) if carrier else None)
        if carrier:
            carrier.load(lane.queue, run.inputs, self._rows)
        if before is not None:
            places = zip(parts, itertools.accumulate(lengths), strict=True)
            moves = [(part.source, end - 1) for part, end in places if part.source is not None]
            feed(lane.queue, run.inputs[TOKEN_IDS], before._run.outputs[NEXT_TOKEN], moves)
        if run.plan.steps:
            self._launched()
        lane.play(run)
        lane.fetch(run, (NEXT_TOKEN,))
        if lane.has_spare(model):
            self._mark = lane.queue.mark()
        self._launched()

    def _outcome(self) -> Outcome:
        run, count = self._run, len(self._parts)
        self._lane.finish(run, self._mark)
        computed = time.monotonic_ns()
        if self.behind is not None:
            self.behind._computing = computed
        tokens: list[int] = run.outputs[NEXT_TOKEN].array.reshape(-1).tolist()
        if len(tokens) != count:
            raise InvalidInput(f"the model's output {NEXT_TOKEN!r} must hold one token for each row")
        if min(tokens) < 0:
            raise InvalidInput("the model's logits hold NaN or infinity, so no token can follow; check the export")
        if carrier := self._model.carrier:
            carrier.commit(self._lane.queue, run.outputs, self._rows)
        # The host's work on a step that waited behind another cost its streams no time.
        input_ns = self._staged - self._start if self._computing == self._staged else 0
        times = input_ns, computed - self._computing, time.monotonic_ns() - computed
        return Outcome(self._parts, tokens, (self._computing - input_ns, *times, count))


def _carried_run(lane: Lane, model: Model, parts: Sequence[Part]) -> tuple[Run, list[Row]]:
    plan, first = model.plan, parts[0].stream
    sent = {TOKEN_IDS: (1, len(parts[0].tokens)), **dict.fromkeys(first.settings, (1,))}
    shapes = bind_step(plan, sent, first.slot)
    if any(part.stream.slot.shapes != first.slot.shapes for part in parts):
        raise InvalidInput("the streams' states differ in shape")  # Halving parts them.
    dims = {**shapes.dims, plan.batching.symbol: len(parts)} if plan.batching else shapes.dims
    return lane.run_for(model, plan.select(dims), dims), [Row(part.stream.slot, shapes, {}) for part in parts]


def _place_inputs(run: Run, parts: Sequence[Part]) -> None:
    """A token is drawn with its own position as the row number, so neither chunks nor batch mates change it."""
    run.inputs[TOKEN_IDS].array.reshape(-1)[:] = [token for part in parts for token in part.tokens]
    for name in parts[0].stream.settings:
        run.inputs[name].bytes.data[:] = b"".join([part.stream.settings[name] for part in parts])
    if (seeds := run.inputs.get(SEEDS)) is not None:
        seeds.array[:, SEED] = [part.stream.seed for part in parts]
        seeds.array[:, ROW] = [part.past + len(part.tokens) for part in parts]
