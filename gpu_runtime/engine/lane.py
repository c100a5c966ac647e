"""A lane: a queue, a workspace that all models share, and pinned memory to reach it through."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from gpu_runtime.drivers.base import Bytes, Device, Mark
from gpu_runtime.engine.binding import Binding
from gpu_runtime.engine.dispatch import Dims, Dispatch
from gpu_runtime.engine.feeding import feeds_itself
from gpu_runtime.engine.memory import DeviceMemory
from gpu_runtime.engine.model import Model
from gpu_runtime.engine.recordings import Recordings
from gpu_runtime.engine.run import Run
from gpu_runtime.engine.stepping import Stepper
from gpu_runtime.engine.user_memory import Copy, UserMemory
from gpu_runtime.errors import DeviceError, OverBudget
from planner import InvalidInput
from planner.plan.formula import TOKENS, evaluate
from planner.plan.samples import sample_dims, sample_inputs
from planner.plan.steps import with_typical_sizes

KEPT_RUNS = 1024
"""Shapes that a lane remembers, over all its models."""
FREQUENT = 16
"""A shape that has run so often gets a recording of its own, which has no spare work-groups.

Packed plans make none: their traffic has too many shapes, and recording them would slow the requests beside it.
"""
_SAMPLE_PAST = 512
_RECORDER = ThreadPoolExecutor(1, "recorder")
"""Makes those, so that no request waits for one."""

DirectCopies = Mapping[str, Sequence[Copy]]
"""For some inputs or outputs, copies that take the place of their host tensors."""


class Lane:
    """Runs one batch at a time, for one thread at a time: fill `run(...).inputs`, `execute`, read the outputs."""

    def __init__(self, device: Device, buffer_bytes: int | None = None) -> None:
        self.device = device
        self.queue = device.queue()
        self._buffer_bytes = buffer_bytes or device.target.max_buffer_bytes
        self.workspace = DeviceMemory(device, self.queue, 0, self._buffer_bytes)
        self._staging: Bytes = np.empty(0, np.uint8)
        self._bindings: dict[Model, Binding] = {}
        self._recordings: dict[Model, list[Recordings | Stepper]] = {}
        self._memories: dict[Model, list[UserMemory]] = {}
        self._spares: dict[Model, UserMemory] = {}
        self._runs: OrderedDict[tuple[Model, int, tuple[int, ...], bool], Run] = OrderedDict()

    def resize(self, workspace_bytes: int, staging_bytes: int) -> bool:
        """Returns whether memory moved, in which case the lane has forgotten every model.

        If the device refuses, the lane goes back to its old size before `OverBudget` is raised.
        """
        before = self.workspace.size, self._staging.size
        try:
            return self._resize(workspace_bytes, staging_bytes)
        except OverBudget:
            try:
                self._resize(*before)
            except OverBudget as error:
                raise DeviceError("a lane lost its workspace to another program") from error
            raise

    def _resize(self, workspace_bytes: int, staging_bytes: int) -> bool:
        moved = workspace_bytes != self.workspace.size
        if moved:
            self._forget_all()
            self.workspace.free()
            self.workspace = DeviceMemory(self.device, self.queue, workspace_bytes, self._buffer_bytes)
        if all(buffer.host is not None for buffer in self.workspace.buffers):
            staging_bytes = 0
        if staging_bytes != self._staging.size:
            moved = True
            self._forget_all()
            self._staging = np.empty(0, np.uint8)
            if staging_bytes:
                self._staging = self.device.pinned(staging_bytes)
                self._staging.fill(0)
        return moved

    def _forget_all(self) -> None:
        self._bindings.clear()
        self._recordings.clear()
        self._memories.clear()
        self._spares.clear()
        self._runs.clear()

    def forget(self, model: Model) -> None:
        self._bindings.pop(model, None)
        self._recordings.pop(model, None)
        self._memories.pop(model, None)
        self._spares.pop(model, None)
        for key in [key for key in self._runs if key[0] is model]:
            del self._runs[key]

    def attach(self, model: Model) -> None:
        """Do now what would slow the model's first requests: set arguments, and record launches for all shapes."""
        for index, dispatcher in enumerate(model.dispatchers):
            self._recordings_of(model)[index].record_ladder()
            if all(symbol.name in dispatcher.plan.bound for symbol in model.plan.symbols):
                self.run_for(model, index, dispatcher.plan.bound)
        if self._staging.size and model not in self._spares and feeds_itself(model.plan):
            plan = model.plan.plans[0]
            self._spares[model] = UserMemory(plan, self.workspace, self.device.pinned(plan.memory.user))

    def has_spare(self, model: Model) -> bool:
        """Whether the model has a second staging memory, in which a step is prepared while the one before it runs."""
        return model in self._spares

    def warm(self, model: Model) -> None:
        """Launch every chosen variant once, on the smallest shape. Drivers put off work until a first launch."""
        self.queue.run(self.binding(model).empty_chains())
        launched: set[str] = set()
        for index, dispatcher in enumerate(model.dispatchers):
            if (dims := sample_dims(model.plan, dispatcher.plan, 1)) is None:
                continue
            self.send_samples(model, index, dims)
            for choice in range(max(map(len, dispatcher.winners.values()), default=0)):
                dispatches = dispatcher.dispatches(dims, choice, both_forms=True)
                programs = {dispatch.program for dispatch in dispatches}
                if not programs <= launched:
                    launched |= programs
                    self.launch(model, index, dispatches)

    def run_for(self, model: Model, index: int, dims: Dims, spare: bool = False) -> Run:
        """The run of the plan at `index` for a shape. Its host tensors overlap those of every other run."""
        key = model, index, model.plan.sizes_of(dims), spare
        if (run := self._runs.get(key)) is not None:
            self._runs.move_to_end(key)
            return run
        plan, lengths = model.dispatchers[index].plan, []
        dims = with_typical_sizes(plan.measured, dims)
        shapes = [[evaluate(size, dims) for size in port.shape] for port in (*plan.inputs, *plan.outputs)]
        if plan.steps:
            shapes[len(plan.inputs) :] = [[0]] * len(plan.outputs)
        if packing := plan.packing:
            lengths = [dims[packing.length]] * dims[packing.rows]
            dims = {**dims, TOKENS: sum(lengths)}
        run = self._runs[key] = self._run(model, index, dims, shapes, lengths, spare)
        if len(self._runs) > KEPT_RUNS:
            self._runs.popitem(last=False)
        return run

    def packed_run(self, model: Model, lengths: Sequence[int], spare: bool = False) -> Run:
        """The general plan's run for rows of these lengths, which lie end to end in its host tensors."""
        plan = model.dispatchers[0].plan
        assert plan.packing is not None
        dims = plan.packing.sizes(lengths)
        shapes = [plan.packing.shape_of(port, dims) for port in (*plan.inputs, *plan.outputs)]
        return self._run(model, 0, dims, shapes, lengths, spare)

    def run_in_slots(
        self, model: Model, lengths: Sequence[int], slots: Sequence[int], pasts: Sequence[int], spare: bool = False
    ) -> Run:
        """Of a model with caches, with its rows placed. The lane remembers those in which each row has one token."""
        if sum(lengths) == len(lengths) and (packing := model.plan.packing):
            run = self.run_for(model, 0, {packing.rows: len(lengths), packing.length: 1}, spare)
        else:
            run = self.packed_run(model, lengths, spare)
        run.place_rows(slots, pasts)
        return run

    def _run(
        self, model: Model, index: int, dims: Dims, shapes: Iterable[Sequence[int]], lengths: Sequence[int], spare: bool
    ) -> Run:
        """`shapes` are those of the inputs, and then of the outputs."""
        plan, shape = model.dispatchers[index].plan, iter(shapes)
        if (memory := self._memories.get(model)) is None:
            memory = self._memories[model] = [UserMemory(p, self.workspace, self._staging) for p in model.plan.plans]
        user = self._spares[model] if spare else memory[index]
        inputs = {port.name: user.tensor(port.tensor, port.dtype, next(shape)) for port in plan.inputs}
        outputs = {port.name: user.tensor(port.tensor, port.dtype, next(shape)) for port in plan.outputs}
        status, sizes = user.words(plan.status, 1), user.words(plan.sizes, len(plan.symbols))
        starts = owners = slots = pasts = None
        if packing := plan.packing:
            starts, owners = user.words(packing.starts, len(lengths) + 1), user.words(packing.owners, dims[TOKENS])
            slots, pasts = user.words(packing.slots, len(lengths)), user.words(packing.pasts, len(lengths))
        input_copies = user.joined((sizes, status, starts, owners, slots, pasts, *inputs.values()), outputs.values())
        recordings = self._recordings_of(model)[index]
        tensors = inputs, outputs, status, sizes, starts, owners, slots, pasts
        recording = recordings.covering(dims) if isinstance(recordings, Recordings) else None
        return Run(plan, user, *tensors, lengths, input_copies, dict(dims), recordings, recording)

    def send(self, run: Run, writes: DirectCopies | None = None) -> None:
        """Queue the copies of the inputs, the sizes, the rows' ranges and a cleared status word."""
        run.describe()
        copies: Sequence[Copy] = run.input_copies
        if writes:
            staged = [run.sizes, run.status, run.starts, run.owners, run.slots, run.pasts]
            staged += [tensor for name, tensor in run.inputs.items() if name not in writes]
            copies = [tensor.copy for tensor in staged if tensor and tensor.copy]
        for copy in copies:
            self.queue.write(*copy)
        if writes:
            self.queue.write_all([copy for direct in writes.values() for copy in direct])

    def send_samples(
        self, model: Model, index: int, dims: Dims, lengths: Sequence[int] | None = None, first_slot: int = 0
    ) -> None:
        """With `lengths`, `dims` are the sizes of that packed batch.

        With caches, the rows will write in the slots from `first_slot` on, which no sequence may hold.
        """
        run = self.run_for(model, index, dims) if lengths is None else self.packed_run(model, lengths)
        if (state := model.plan.state) and state.caches:
            past = min(_SAMPLE_PAST, state.most_positions // 2, state.most_positions - max(run.lengths))
            run.place_rows([(first_slot + row) % state.slots for row in range(len(run.lengths))], [past])
        for name, values in sample_inputs(run.plan, dims).items():
            run.inputs[name].array[...] = values
        self.send(run)
        self.queue.finish()

    def execute(self, run: Run, outputs: Iterable[str], writes: DirectCopies | None = None) -> None:
        """Run on what the input host tensors hold, and bring back the outputs named. Raises `InvalidInput`."""
        self.send(run, writes)
        self.play(run)
        self.fetch(run, outputs)
        self.finish(run)

    def fetch(self, run: Run, outputs: Iterable[str], reads: DirectCopies | None = None) -> None:
        """Queue the copies of the outputs named, and of the status word. `finish` must follow."""
        queue = self.queue
        for name in outputs:
            if reads and name in reads:
                for direct in reads[name]:
                    queue.read(*direct)
            elif copy := run.outputs[name].copy:
                queue.read(*copy)
        if run.status is not None and run.status.copy:
            queue.read(*run.status.copy)

    def finish(self, run: Run, mark: Mark | None = None) -> None:
        """With the mark at the run's end, it does not wait for what was queued later."""
        if mark is None:
            self.queue.finish()
        else:
            self.queue.wait(mark)
        run.executions += 1
        if run.executions == FREQUENT and run.plan.packing is None:
            _RECORDER.submit(run.record_exactly)
        if run.status is not None and (fault := int(run.status.array.item())):
            raise InvalidInput(run.plan.faults[fault - 1])

    def play(self, run: Run) -> None:
        """Queue the kernels of a run that has been sent. Raises `InvalidInput`."""
        if isinstance(run.recordings, Stepper):
            dims = run.recordings.run(run.dims)
            for port in run.plan.outputs:
                shape = [evaluate(size, dims) for size in port.shape]
                run.outputs[port.name] = run.memory.tensor(port.tensor, port.dtype, shape)
        else:
            self.queue.play(run.recording)

    def launch(self, model: Model, index: int, dispatches: Sequence[Dispatch]) -> None:
        """Run some dispatches once, each by itself, and wait."""
        self.queue.run([self.binding(model).launch(index, dispatch) for dispatch in dispatches])

    def binding(self, model: Model) -> Binding:
        if model not in self._bindings:
            self._bindings[model] = Binding(model, self.queue, self.workspace)
        return self._bindings[model]

    def _recordings_of(self, model: Model) -> list[Recordings | Stepper]:
        if model not in self._recordings:
            binding, queue = self.binding(model), self.queue
            self._recordings[model] = [
                Stepper(model, index, binding, queue, self._staging)
                if plan.steps
                else Recordings(model, index, binding, queue)
                for index, plan in enumerate(model.plan.plans)
            ]
        return self._recordings[model]
