"""The client sends requests from any process straight to the workers, with tensors in shared memory."""

import asyncio
import contextlib
import time
import zlib
from collections.abc import AsyncGenerator, Collection, Sequence
from pathlib import Path

import numpy as np

from gpu_runtime.client import splitting
from gpu_runtime.client.blocklist import Blocklist
from gpu_runtime.client.connection import WorkerConnection, WorkerLost
from gpu_runtime.client.generation import TokenStream, room_after
from gpu_runtime.client.signatures import Signature, check_runs_alone, lookup_of, output_names, step_signature
from gpu_runtime.client.tickets import Form, Ticket
from gpu_runtime.drivers.base import Bytes
from gpu_runtime.errors import Overloaded, TimedOut, Unavailable, unknown_sequence
from gpu_runtime.ipc.messages import socket_path
from gpu_runtime.ipc.request_layout import LARGE_BYTES, RequestLayout, layout_of, packed_layout
from gpu_runtime.ipc.status_table import StatusTable
from gpu_runtime.records import Answer, SequenceStep
from gpu_runtime.tensors.inputs import Inputs, bind_inputs, bind_packed_inputs, with_seeds
from planner import ModelPlan
from planner.plan.fixed import without_fixed
from planner.plan.seeds import SEED, seeds_for

_KEPT_SIGNATURES = 4096
_PATIENCE_SECONDS = 60.0
"""How long a request whose worker died waits, in all, for another."""
_RETRY_SECONDS = 0.02
_NO_WORKER = "no worker is running at the moment; try again shortly"


class Client:
    """One for each process, used from one event loop. It connects on first use, and again after a worker dies."""

    def __init__(self, address: str) -> None:
        self._folder = Path(address)
        self._table = StatusTable(self._folder)
        self._blocklist = Blocklist(self._folder, self._table)
        self._connections: list[WorkerConnection | None] = [None] * len(self._table.entries)
        self._connecting = asyncio.Lock()
        self._signatures: dict[object, Signature] = {}
        self._closed = False

    @property
    def ready(self) -> bool:
        """Whether some worker can take requests now. It costs a read of shared memory."""
        return any(entry.ready for entry in self._table.entries)

    def input_buffer(self, size: int) -> Bytes:
        """Memory to receive inputs in. A large one is shared with a worker, and `infer` does not copy views of it.

        It holds whatever was there before, and must not change while a request uses it, even one that was cancelled.
        It is freed once all its views are dropped. Half of the shared memory is kept from it, since a slow sender
        holds its buffer for long: past that, or before the first request to a worker, it is ordinary memory.
        """
        number = self._least_loaded() if size >= LARGE_BYTES else None
        connection = None if number is None else self._connections[number]
        if connection is not None and connection.open and connection.segment.has_room_to_spare(size):
            with contextlib.suppress(Overloaded):
                return connection.segment.as_array(connection.segment.allocate(size))[:size]
        return np.empty(size, np.uint8)

    def form_of(self, key: str, plan: ModelPlan, inputs: Inputs, outputs: Sequence[str], priority: int) -> Form | None:
        """Of a request that `infer` has just run. None if it takes more than one plain run, or has large outputs."""
        signature = self._signatures.get(lookup_of(key, tuple(outputs), inputs))
        if signature is None or signature.layout.outputs_end >= LARGE_BYTES or any(one.steps for one in plan.plans):
            return None
        if {shared.name for shared in signature.layout.inputs} != inputs.keys():
            return None  # It takes seeds.
        return Form.of(signature, max(0, int(priority)), list(inputs))

    def repeat(self, form: Form, values: memoryview) -> Ticket | None:
        """Send a request of a form, whose `values` are its inputs end to end. Large ones must be in an `input_buffer`.

        None where it takes `infer`: to connect, to look for isolated inputs, to copy much, or to refuse the request.
        """
        if len(values) != form.size or self._table.refusing:
            return None
        if form.size < LARGE_BYTES:
            number = self._least_loaded()
            connection = None if number is None else self._connections[number]
            return connection.repeat(form, values) if connection else None
        for connection, entry in zip(self._connections, self._table.entries, strict=True):
            if connection and entry.ready and (place := connection.segment.offset_of_bytes(values)) is not None:
                return connection.repeat(form, values, place)
        return None

    async def infer(
        self,
        key: str,
        plan: ModelPlan,
        inputs: Inputs,
        *,
        outputs: Sequence[str] | None = None,
        priority: int = 0,
        timeout: float | None = None,
        seed: int | None = None,
        first_row: int = 0,
        sequence: SequenceStep | None = None,
        begun: Ticket | None = None,
    ) -> Answer:
        """Run the model that the pool holds under `key`. Cancelling the call drops the work.

        `plan` is that model's, for any target. `inputs` must have the ports' types. `outputs` defaults to all.
        `priority` 1 is the most urgent, and 0 comes after all others. `timeout` is in seconds.
        The same `seed` makes random operators draw the same numbers again. `first_row` is for the parts of a request
        that is split, which draw the numbers of their rows in the whole.
        In a `sequence`, steps run in the order of the calls. State need not be sent, and comes back only if `outputs`
        names it. A step that raises has not advanced the state, or else has ended the sequence.
        `begun` is from `repeat`, and counts as this request's first try.
        Raises `InvalidInput`, `UnknownModel`, `UnknownSequence`, `Unavailable`, `TimedOut` or `DamagedPlan`.
        """
        if timeout is not None:
            try:
                async with asyncio.timeout(timeout):
                    return await self.infer(
                        key,
                        plan,
                        inputs,
                        outputs=outputs,
                        priority=priority,
                        seed=seed,
                        first_row=first_row,
                        sequence=sequence,
                        begun=begun,
                    )
            except TimeoutError:
                raise TimedOut(f"the request was not answered within its timeout of {timeout:g} s") from None
        since = time.monotonic_ns()
        inputs, wanted = without_fixed(plan.fixed, inputs), tuple(outputs or ())
        lookup = lookup_of(key, wanted, inputs)
        if sequence is not None:
            if (signature := self._signatures.get((SequenceStep, lookup))) is None:
                signature = self._remember((SequenceStep, lookup), step_signature(key, plan, inputs, wanted))
            inputs = with_seeds(plan, inputs, seed, first_row)
            return await self._deliver_step(signature, inputs, max(0, int(priority)), since, sequence)
        if (signature := self._signatures.get(lookup)) is None:
            check_runs_alone(plan)
            dims, names = bind_inputs(plan, inputs), output_names(plan, wanted)
            if splitting.is_needed(plan, dims, inputs):
                return await splitting.run(
                    plan,
                    dims,
                    inputs,
                    names,
                    lambda part, start: self.infer(
                        key, plan, part, outputs=names, priority=priority, seed=seed, first_row=first_row + start
                    ),
                )
            sizes = plan.sizes_of(dims)
            signature = self._remember(lookup, Signature(str(key), sizes, names, layout_of(plan, dims, names)))
        if begun is None and self._table.refusing:
            self._blocklist.check(key, inputs)
        inputs = with_seeds(plan, inputs, seed, first_row)
        return await self._deliver(signature, inputs, max(0, int(priority)), since, begun)

    async def infer_packed(
        self,
        key: str,
        plan: ModelPlan,
        inputs: Inputs,
        lengths: Sequence[int],
        *,
        outputs: Sequence[str] | None = None,
        priority: int = 0,
    ) -> Answer:
        """Like `infer`, for rows of different lengths that fit one batch of a model with `plan.packing`.

        In each input and output that has the length, the rows lie end to end along a first axis of tokens.
        """
        since, names = time.monotonic_ns(), output_names(plan, outputs or ())
        check_runs_alone(plan)
        lengths = tuple(map(int, lengths))
        sizes = plan.sizes_of(bind_packed_inputs(plan, inputs, lengths))
        signature = Signature(str(key), sizes, names, packed_layout(plan, lengths, names), lengths)
        if self._table.refusing:
            self._blocklist.check(key, inputs)
        return await self._deliver(signature, with_seeds(plan, inputs, None, 0, lengths), max(0, int(priority)), since)

    async def generate(
        self,
        key: str,
        plan: ModelPlan,
        prompt: Sequence[int],
        settings: Inputs,
        *,
        most_tokens: int,
        stop_tokens: Collection[int] = (),
        seed: int | None = None,
        totals: Answer | None = None,
        gather: bool = False,
    ) -> AsyncGenerator[list[int]]:
        """The tokens that follow a prompt, in lists of those that have come. Closing the iterator frees the slot.

        `settings` are the model's other inputs, each of the shape [1]. It ends with a stop token, after `most_tokens`,
        or when the sequence has `plan.state.most_positions`. Each step's times are added to `totals`.
        With `gather`, a token other than the first and the last may wait a few milliseconds for the next ones.
        Raises as `infer` does, also after some tokens.
        """
        since, count = time.monotonic_ns(), min(most_tokens, room_after(plan, prompt, settings))
        seed = int(seeds_for((), seed)[0, SEED])
        if count < 1:
            return
        values = {str(name): array.tobytes() for name, array in settings.items()}
        order = list(map(int, prompt)), values, int(count), frozenset(map(int, stop_tokens)), seed
        refusal: Exception = Unavailable(_NO_WORKER)
        full: list[int] = []
        while not self._closed and (number := self._least_loaded(full)) is not None:
            try:
                connection = await self._connect(number)
                async with contextlib.aclosing(
                    connection.generate(str(key), order, TokenStream(totals, since, gather))
                ) as made:
                    async for tokens in made:
                        yield tokens
                return
            except Overloaded as error:  # It comes before any token, and another worker may have a slot.
                refusal = error
                full.append(number)
            except WorkerLost:
                raise Unavailable("the worker died while it generated; start again") from None
        raise refusal

    async def end_sequence(self, key: str, sequence_id: int | str) -> None:
        """For a caller that could not pass a step's answer on. It returns once the sequence is gone, if it was live."""
        sequence_id = _plain(sequence_id)
        with contextlib.suppress(WorkerLost):
            await (await self._connect_for(sequence_id)).end_sequence(str(key), sequence_id)

    async def check_padding(self, key: str, plan: ModelPlan, inputs: Inputs) -> None:
        """Kept for callers of earlier releases. It never raises, since no batch is padded."""

    async def close(self) -> None:
        self._closed = True
        for connection in self._connections:
            if connection is not None:
                connection.close()
        await asyncio.sleep(0)

    async def _deliver(
        self, signature: Signature, inputs: Inputs, priority: int, since: int, begun: Ticket | None = None
    ) -> Answer:
        """A request that was running when its worker died is run once more, alone. One that only waited is resent."""
        alone, deadline = False, None
        if begun is not None:
            try:
                return await begun
            except WorkerLost as loss:
                alone, deadline = loss.started, time.monotonic() + _PATIENCE_SECONDS
            await asyncio.sleep(_RETRY_SECONDS)
        while not self._closed:
            number = self._choose(signature.layout, inputs)
            if number is not None:
                try:
                    connection = self._connections[number]
                    if connection is None or not connection.open:
                        connection = await self._connect(number)
                    return await connection.run(signature, inputs, priority, alone, since)
                except WorkerLost as loss:
                    if loss.started and alone:
                        raise self._blocklist.add(signature.key, inputs) from None
                    alone = alone or loss.started
                    deadline = deadline or time.monotonic() + _PATIENCE_SECONDS
            if deadline is None or time.monotonic() > deadline or not self._folder.exists():
                break
            await asyncio.sleep(_RETRY_SECONDS)
        raise Unavailable(_NO_WORKER)

    async def _deliver_step(
        self, signature: Signature, inputs: Inputs, priority: int, since: int, step: SequenceStep
    ) -> Answer:
        """No step is resent, since its sequence dies with the worker."""
        step = SequenceStep(_plain(step.id), bool(step.start), bool(step.end), tuple(map(str, step.replaces)))
        with contextlib.suppress(WorkerLost):
            return await (await self._connect_for(step.id)).run(signature, inputs, priority, False, since, step)
        if step.start:
            raise Unavailable("the sequence's worker has died; start again shortly")
        raise unknown_sequence(step.id)

    async def _connect_for(self, sequence_id: int | str) -> WorkerConnection:
        """Every client picks the same worker for an id. Callers go on in the order in which they came."""
        number = zlib.crc32(repr(sequence_id).encode()) % len(self._connections)
        if self._closed or not self._table.entries[number].ready:
            raise WorkerLost(started=False)
        return await self._connect(number)

    def _remember(self, lookup: object, signature: Signature) -> Signature:
        if len(self._signatures) >= _KEPT_SIGNATURES:
            self._signatures.clear()
        self._signatures[lookup] = signature
        return signature

    def _choose(self, layout: RequestLayout, inputs: Inputs) -> int | None:
        """The worker whose shared memory has the inputs already, or else the least loaded."""
        if len(self._connections) > 1 and layout.size - layout.outputs_end >= LARGE_BYTES:
            for number, connection in enumerate(self._connections):
                if connection and connection.open and self._table.entries[number].ready and connection.holds(inputs):
                    return number
        return self._least_loaded()

    def _least_loaded(self, excluded: Collection[int] = ()) -> int | None:
        """A worker's own count lags behind what has been sent to it, so this client's is added."""
        best, least = None, 0
        for number, entry in enumerate(self._table.entries):
            if entry.ready and number not in excluded:
                connection = self._connections[number]
                load = entry.load + (len(connection.pending) + len(connection.streams) if connection else 0)
                if best is None or load < least:
                    best, least = number, load
        return best

    async def _connect(self, number: int) -> WorkerConnection:
        async with self._connecting:
            connection = self._connections[number]
            if connection is None or not connection.open:
                limit = max(4 * self._table.queue_bytes, 1 << 30)
                connection = self._connections[number] = await WorkerConnection.connect(
                    socket_path(self._folder, number), limit, self._table.entries[number]
                )
            return connection


def _plain(sequence_id: int | str) -> int | str:
    """Messages cannot hold subclasses, or NumPy's integers."""
    return str(sequence_id) if isinstance(sequence_id, str) else int(sequence_id)
