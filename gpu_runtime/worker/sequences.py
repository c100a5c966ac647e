"""A resident model's live sequences and free slots. The scheduler's lock guards everything here.

Only the first of an id's steps is ever runnable. The others wait here, since their shapes may depend on it.
"""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from gpu_runtime.engine.carrying import Row
from gpu_runtime.engine.slots import Shape, Slot, StepShapes, bind_step
from gpu_runtime.errors import Overloaded, UnknownSequence, unknown_sequence
from gpu_runtime.ipc.request_layout import RequestLayout, layout_of
from gpu_runtime.worker.requests import Request, Sender
from planner import InvalidInput, ModelPlan
from planner.plan.seeds import SEEDS

_KEPT_LAYOUTS = 256


@dataclass(eq=False, slots=True)
class _Sequence:
    """From one start of an id to its end, or to its next start."""

    slot: Slot
    over: bool = False
    first_requests: dict[Sender, int] = field(default_factory=dict)
    """The id of each client's first step."""


@dataclass(eq=False, slots=True, kw_only=True)
class StepRequest(Request):
    """It arrives with `places` for just the inputs that it sends. `row` and `layout` come when it is runnable."""

    shapes: tuple[tuple[str, Shape], ...]
    """Of the inputs that it sends."""
    rooms: tuple[tuple[int, int], ...]
    """For each output, its offset in the block and the most bytes that it may take."""
    sequence_id: int | str
    start: bool
    end: bool
    sequence: _Sequence = field(init=False)
    row: Row = field(init=False)
    layout: RequestLayout = field(init=False)
    committed: bool = False


@dataclass(eq=False, slots=True)
class _Holder:
    """An id that holds a slot."""

    latest: _Sequence
    sender: Sender
    """Of its latest step."""
    current: StepRequest | None = None
    """It is runnable or running."""
    waiting: deque[StepRequest] = field(default_factory=deque)
    idle_since: float = 0.0


class Sequences:
    def __init__(
        self, plan: ModelPlan, release: Callable[[StepRequest], None], refuse: Callable[[Request, Exception], None]
    ) -> None:
        """`release` makes a waiting step runnable, and `refuse` answers one that has not begun to run."""
        assert plan.state is not None
        self._plan, self._state = plan, plan.state
        self._release, self._refuse = release, refuse
        self._holders: dict[int | str, _Holder] = {}
        self._free = list(reversed(range(plan.state.slots)))
        self._layouts: dict[object, tuple[StepShapes, RequestLayout]] = {}

    def count(self) -> int:
        """The slots that are taken, once idle sequences have given theirs up."""
        for sequence_id in list(self._holders):
            self._holder(sequence_id)
        return self._state.slots - len(self._free)

    def take_slot(self) -> Slot:
        """Raises `Overloaded`."""
        if not self._free and self.count() == self._state.slots:
            raise Overloaded(
                f"all {self._state.slots} of the model's slots hold live sequences; try again when one has ended, "
                "or upload the model with a higher value for the option sequences"
            )
        return Slot(self._free.pop())

    def free_slot(self, slot: Slot) -> None:
        self._free.append(slot.number)

    def add(self, step: StepRequest) -> Sender | None:
        """Returns the client of the step before, if it is another. Raises `UnknownSequence` or `Overloaded`."""
        if (holder := self._holder(step.sequence_id)) is None:
            if not step.start:
                raise unknown_sequence(step.sequence_id)
            holder = self._holders[step.sequence_id] = _Holder(_Sequence(self.take_slot()), step.sender)
        elif step.start:
            holder.latest = _Sequence(Slot(holder.latest.slot.number))
        step.sequence = holder.latest
        step.sequence.first_requests.setdefault(step.sender, step.id)
        before, holder.sender = holder.sender, step.sender
        holder.waiting.append(step)
        self._advance(step.sequence_id, holder)
        return None if before is step.sender else before

    def finish(self, step: StepRequest) -> None:
        """The step has run, has failed or has been dropped, and the next may go."""
        holder = self._holders[step.sequence_id]
        if holder.current is step:
            holder.current = None
        else:
            holder.waiting.remove(step)
        step.sequence.over |= step.end if step.committed else step.start
        self._advance(step.sequence_id, holder)

    def end(self, sequence_id: int | str, at_once: bool = False) -> None:
        """After the steps that it has now, or `at_once`, which refuses those that wait."""
        if (holder := self._holders.get(sequence_id)) is None:
            return
        if at_once:
            self._break_off(sequence_id, holder, holder.latest)
        else:
            holder.latest = _Sequence(holder.latest.slot, over=True)
            self._advance(sequence_id, holder)

    def lose_answer(self, sequence_id: int | str, sender: Sender, request: int) -> None:
        """A step may have run, but its caller will not learn that. So its sequence cannot go on."""
        if (holder := self._holders.get(sequence_id)) is None:
            return
        steps = [holder.current, *holder.waiting] if holder.current else []
        for sequence in (holder.latest, *(step.sequence for step in reversed(steps))):
            if sequence.first_requests.get(sender, request + 1) <= request:
                self._break_off(sequence_id, holder, sequence)
                return

    def abandon(self, sender: Sender) -> None:
        """A client has gone, perhaps with the latest answers that it got."""
        for sequence_id, holder in list(self._holders.items()):
            if holder.sender is sender or (holder.current and holder.current.sender is sender):
                self._break_off(sequence_id, holder, holder.latest)

    def _break_off(self, sequence_id: int | str, holder: _Holder, sequence: _Sequence) -> None:
        sequence.over = True
        if (step := holder.current) and step.sequence is sequence and step.id in step.sender.waiting:
            holder.current = None
            self._refuse(step, unknown_sequence(sequence_id))
        self._advance(sequence_id, holder)

    def _holder(self, sequence_id: int | str) -> _Holder | None:
        holder = self._holders.get(sequence_id)
        if holder and holder.current is None and time.monotonic() - holder.idle_since > self._state.idle_seconds:
            self.end(sequence_id)
            return None
        return holder

    def _advance(self, sequence_id: int | str, holder: _Holder) -> None:
        while holder.current is None and holder.waiting:
            step = holder.waiting.popleft()
            try:
                self._bind(step)
            except (InvalidInput, UnknownSequence) as error:
                step.sequence.over |= step.start
                self._refuse(step, error)
            else:
                holder.current = step
                self._release(step)
        if holder.current is None:
            holder.idle_since = time.monotonic()
            if holder.latest.over:
                self.free_slot(self._holders.pop(sequence_id).latest.slot)

    def _bind(self, step: StepRequest) -> None:
        if step.sequence.over:
            raise unknown_sequence(step.sequence_id)
        slot = step.sequence.slot
        key = step.shapes, step.outputs, step.rooms, *slot.shapes.items()
        if (found := self._layouts.get(key)) is None:
            if len(self._layouts) >= _KEPT_LAYOUTS:
                self._layouts.clear()
            found = self._layouts[key] = self._lay_out(step, slot)
        shapes, step.layout = found
        if self._state.caches and (total := slot.positions + step.layout.tokens) > self._state.most_positions:
            raise InvalidInput(
                f"the sequence would have {total} positions, but its slot holds {self._state.most_positions}; "
                "start again, or upload the model with a higher max bound on its past"
            )
        places = {name: place for (name, _), place in zip(step.shapes, step.places, strict=True)}
        step.places = [places.get(shared.name, -1) for shared in step.layout.inputs]
        sent = {}
        if not places.keys().isdisjoint(carried.input for carried in self._state.carried):
            for shared, place in zip(step.layout.inputs, step.places, strict=True):
                if place >= 0:
                    sent[shared.name] = np.frombuffer(step.sender.memory, np.uint8, shared.bytes, place)
        step.row = Row(slot, shapes, sent)

    def _lay_out(self, step: StepRequest, slot: Slot) -> tuple[StepShapes, RequestLayout]:
        sent = dict(step.shapes)
        seeds = sent.pop(SEEDS, None)
        shapes = bind_step(self._plan, sent, slot)
        layout = layout_of(self._plan, shapes.dims, step.outputs)
        if any(shared.name == SEEDS and shared.shape != seeds for shared in layout.inputs):
            first = self._plan.inputs[0].name
            raise InvalidInput(f"the model draws random numbers for each row of {first!r}; send that with every step")
        outputs = []
        for shared, (offset, room) in zip(layout.outputs, step.rooms, strict=True):
            if shapes.outputs and shared.bytes > room:
                raise InvalidInput(f"output {shared.name!r} would be over its bounds; start again, or raise max")
            outputs.append(shared._replace(offset=offset, bytes=min(shared.bytes, room)))
        return shapes, replace(layout, outputs=tuple(outputs))
