"""A frontend's state, and how it finds a version and runs a request on it, whichever transport asks."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

from gpu_runtime import Client, DamagedPlan, SequenceStep, UnknownModel, UnknownSequence, WorkerStatus
from gpu_runtime.client.tickets import Form, Ticket
from gpu_runtime.drivers.base import Bytes
from gpu_runtime.ipc.control import ControlChannel
from gpu_runtime.tensors.dtypes import dtype_of
from planner import InvalidInput, ModelPlan
from planner.plan import Port
from planner.plan.strings import StringCodes
from service.catalog import Catalog, Entry
from service.errors import BadRequest, NotFound, TimedOut, quote
from service.frontend.access import Access
from service.frontend.held_bytes import HeldBytes
from service.frontend.helpers import MANY_VALUES, HelperPool
from service.frontend.tasks.runner import TaskRunner
from service.frontend.telemetry import stats
from service.frontend.telemetry.record import Recorder, RequestRecord
from service.protocol import metadata
from service.protocol.classification import classify
from service.protocol.request import InferRequest
from service.protocol.tensors import DATATYPES, STRINGS, Array
from service.settings import Settings

_LOADING_SECONDS = 60
"""How long a request waits for its version to load, before it gets a 503."""


class Operations:
    def __init__(self, settings: Settings, supervisor: ControlChannel, pool_address: str, scratch_root: Path) -> None:
        self.settings = settings
        self.supervisor = supervisor
        self.scratch = scratch_root
        self.access = Access(settings)
        self.catalog = Catalog()
        self.helpers = HelperPool()
        self.unsent = HeldBytes.of_answers(settings.max_unsent_bytes)
        self.stats = stats.Stats()
        self.recorder = Recorder()
        self.recorder.observers.append(self.stats.observe)
        self.phase = "starting"
        """Then `serving`, then `draining`."""
        self._client = Client(pool_address)
        self.tasks = TaskRunner(self._client, settings.frontends)

    def not_ready(self) -> str | None:
        """Why the server should get no traffic, or None if it is ready."""
        if self.phase != "serving":
            return f"the server is {self.phase}"
        if self.settings.strict_readiness and self.catalog.has_failures():
            return "a model could not be loaded; GET /api/models says which, and why"
        return self.no_worker()

    def no_worker(self) -> str | None:
        """The reason to give while no worker can take requests, or else None."""
        return None if self._client.ready else "no worker is ready; GET /api/workers has their states"

    async def find(self, name: str, version: str, seconds: float = _LOADING_SECONDS) -> Entry:
        """A version that is ready, after waiting for one that is loading, on standby, or new in the store."""
        if entry := self.catalog.serving(name, version):
            return entry
        try:
            async with asyncio.timeout(seconds):
                await self.supervisor.call("wake", name, version)
        except TimeoutError:
            pass
        if entry := self.catalog.serving(name, version):
            return entry
        raise self.catalog.refusal(name, version)

    def input_buffer(self, size: int) -> Bytes:
        """Memory to receive tensors in. Large ones then reach the device without a copy on the host."""
        return self._client.input_buffer(size)

    def form_of(self, record: RequestRecord, request: InferRequest, sent: int) -> Form | None:
        """Of a request that has just been answered, if others like it can be repeats. It `sent` so many raw bytes."""
        entry = self.catalog.serving(record.model, record.version)
        if entry is None or entry.key != record.key:  # The version has been replaced since.
            return None
        if entry.plan is None or entry.plan.vocabulary or not request.is_plain:
            return None
        form = self._client.form_of(entry.key, entry.plan, request.inputs, list(request.outputs), request.priority)
        return form if form and form.size == sent else None

    def repeat(self, entry: Entry, form: Form, values: memoryview) -> Ticket | None:
        """Send a request of a form to a version. With None it needs `infer`, as when the form is another version's."""
        return self._client.repeat(form, values) if entry.key == form.signature.key else None

    def label(self, record: RequestRecord, name: str, version: str) -> None:
        """Name the call's model before its body is read, so that a bad body counts against that model."""
        entry = self.catalog.serving(name, version) or next(reversed(self.catalog.candidates(name, version)), None)
        if entry:
            record.model, record.version = entry.name, entry.version

    def note_step(self, record: RequestRecord, name: str, version: str, step: SequenceStep | None) -> None:
        """A start that fails must end the sequence that had its id, or the steps behind it would continue that one.

        A transport calls this as soon as it has read the step, and `lose_answer` after any failure.
        """
        if step and step.start:
            versions = (entry for entry in self.catalog.stateful(name) if version in ("", entry.version))
            record.at_stake = [(entry.key, step.id) for entry in versions]

    async def infer(self, record: RequestRecord, name: str, version: str, request: InferRequest) -> dict[str, Array]:
        """Run a request, and note in `record` how it ran. The outputs are in the order that was asked for."""
        record.request_id, record.decoded_ns = request.id, record.decoded_ns or time.perf_counter_ns()
        step = request.sequence
        if step and not version and (versions := self.catalog.stateful(name)):
            if not step.start:
                return await self._continue_sequence(record, versions, request)
            step = replace(step, replaces=tuple(entry.key for entry in versions))
        deadline = request.timeout and time.monotonic() + request.timeout
        for last_try in (False, True):
            entry = self.catalog.serving(name, version) or await self._find_by(deadline, name, version)
            record.model, record.version = entry.name, entry.version
            plan = entry.plan
            assert plan
            _check_datatypes(plan, request)
            codes = StringCodes.of(plan) if plan.vocabulary else None
            inputs = await _mapped(codes.encode, request.inputs, plan.inputs) if codes else request.inputs
            begun = record.begun[1] if record.begun and record.begun[0] == entry.key and not last_try else None
            record.submitted_ns = time.perf_counter_ns()
            try:
                record.answer = await self._client.infer(
                    entry.key,
                    plan,
                    inputs,
                    outputs=list(request.outputs) or None,
                    priority=request.priority,
                    sequence=step,
                    seed=request.seed if plan.is_random else None,
                    timeout=deadline and max(deadline - time.monotonic(), 1e-6),
                    begun=begun,
                )
                record.answered_ns, record.key = time.perf_counter_ns(), entry.key
                if step and not step.end:
                    record.at_stake = [(entry.key, step.id)]  # It has run, so a retry would run it twice.
                break
            except DamagedPlan:
                if last_try:
                    raise
                await self._replan_by(deadline, entry)
            except UnknownModel:
                # The version was deleted or replaced while the request was on its way to a worker.
                if last_try:
                    raise self.catalog.refusal(name, version) from None
        assert record.answer and plan
        results = await _mapped(codes.decode, record.answer.outputs, plan.outputs) if codes else record.answer.outputs
        if not request.outputs:
            return results
        outputs = {}
        for output, wanted in request.outputs.items():
            tensor: Array = results[output]
            if wanted.classes:
                batched = metadata.has_batch_axis(plan, entry.max_batch_size, output, tensor.ndim)
                labels = entry.labels.get(output) or _own_labels(plan, output)
                tensor = await asyncio.to_thread(classify, output, tensor, wanted.classes, batched, labels)
            outputs[output] = tensor
        return outputs

    async def _continue_sequence(
        self, record: RequestRecord, versions: Sequence[Entry], request: InferRequest
    ) -> dict[str, Array]:
        """A sequence stays on the version that it started on, which may no longer be the default.

        Only workers know where it is, so each version is asked in turn. A step that one refuses has changed nothing.
        """
        absent, invalid = [], []
        for entry in versions:
            try:
                return await self.infer(record, entry.name, entry.version, request)
            except (UnknownSequence, NotFound) as refusal:
                absent.append((entry.version, str(refusal)))
            except (InvalidInput, BadRequest) as refusal:
                if record.answer:
                    raise
                invalid.append((entry.version, str(refusal)))
        record.version, message = (invalid or absent)[0]
        if invalid and absent:  # Tensors are checked first, so that version may never have had the sequence.
            message += f" (so says version {record.version}; if the sequence began on another, it is gone)"
        raise BadRequest(message)

    async def lose_answer(self, record: RequestRecord) -> None:
        """For a request that fails, or whose answer will not be sent."""
        for key, sequence_id in record.at_stake:
            await self._client.end_sequence(key, sequence_id)

    async def _find_by(self, deadline: float | None, name: str, version: str) -> Entry:
        async with _until(deadline, name):
            return await self.find(name, version)

    async def _replan_by(self, deadline: float | None, entry: Entry) -> None:
        async with _until(deadline, entry.name):
            await self.supervisor.call("replan", entry.key)

    async def workers(self) -> list[WorkerStatus]:
        workers: list[WorkerStatus] = await self.supervisor.call("workers")
        return workers


@asynccontextmanager
async def _until(deadline: float | None, name: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(deadline and deadline - time.monotonic()):
            yield
    except TimeoutError:
        raise TimedOut(f"the request's timeout passed while model {quote(name)} was loading") from None


async def _mapped(
    convert: Callable[[Mapping[str, Array], Iterable[Port]], dict[str, Array]],
    tensors: Mapping[str, Array],
    ports: Iterable[Port],
) -> dict[str, Array]:
    """Strings to codes, or back. Many are left to a thread, so that other requests get their turns."""
    if sum(tensors[port.name].size for port in ports if port.strings and port.name in tensors) > MANY_VALUES:
        return await asyncio.to_thread(convert, tensors, ports)
    return convert(tensors, ports)


def _own_labels(plan: ModelPlan, output: str) -> tuple[str, ...]:
    return tuple(str(label) for port in plan.outputs if port.name == output for label in port.labels)


def _check_datatypes(plan: ModelPlan, request: InferRequest) -> None:
    """The runtime checks these too, but cannot say so in the protocol's names."""
    for port in plan.inputs:
        tensor = request.inputs.get(port.name)
        if tensor is not None and tensor.dtype != (STRINGS if port.strings else dtype_of(port.dtype)):
            raise BadRequest(
                f"input {quote(port.name)} is {DATATYPES[tensor.dtype]}, "
                f"but the model takes {metadata.datatype_of(port)}"
            )
