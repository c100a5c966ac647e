"""One device's worker, as the pool sees it: started, watched, and replaced with its models when it dies."""

import asyncio
import contextlib
import dataclasses
import logging
import signal
import time
from collections.abc import Callable
from typing import Literal

from gpu_runtime.errors import NoDevice, RuntimeFailure, Unavailable
from gpu_runtime.ipc.assignments import Assignment, Identity, WorkerConfig
from gpu_runtime.ipc.status_table import Activity, WorkerEntry
from gpu_runtime.pool.process import WorkerDied, WorkerProcess
from gpu_runtime.records import WorkerStatus

log = logging.getLogger("gpu_runtime.pool.supervisor")

_START_SECONDS = 180.0
_PATIENCE_SECONDS = 60.0
"""How long a load waits for a replacement."""
_LOAD_ALLOWANCE = 5
"""A step of loading may take this many times `hang_seconds`."""
_LOAD_STRIKES = 3
_DRAIN_SECONDS = 30.0
_LONGEST_BACKOFF = 30.0


class WorkerDown(Unavailable):
    """There was no worker to load a model."""


class WorkerMonitor:
    def __init__(self, config: WorkerConfig, entry: WorkerEntry, blame: Callable[[Activity, int], None]) -> None:
        self.assignments: dict[str, Assignment] = {}
        self.identity: Identity
        self._config = config
        self._entry = entry
        self._blame = blame
        self._process: WorkerProcess
        self._state: Literal["starting", "ready", "restarting", "stopped"] = "starting"
        self._has_models = False
        self._restarts = 0
        self._last_status = WorkerStatus(None, "", "", "starting")
        self._hung: list[Activity] | None = None
        self._replacer: asyncio.Task[None] | None = None

    @property
    def up(self) -> bool:
        return self._has_models and not self._process.gone.is_set()

    async def start(self) -> None:
        """Raises `NoDevice`."""
        try:
            self.identity = await self._spawn()
            await self._assign_models(set())
        except (WorkerDied, TimeoutError):
            raise NoDevice("the worker died or hung as it opened its device; run `fuseline devices`") from None
        self._config = dataclasses.replace(self._config, spec=self.identity.spec)
        await self.status()
        self._replacer = asyncio.create_task(self._replace_forever())

    async def stop(self) -> None:
        was_up, self._state = self.up, "stopped"
        self._has_models = False
        if self._replacer is not None:
            self._replacer.cancel()
            await asyncio.wait([self._replacer])
        if hasattr(self, "_process"):
            if was_up:
                with contextlib.suppress(WorkerDied, TimeoutError):
                    await asyncio.wait_for(self._process.call("drain"), _DRAIN_SECONDS)
            await self._process.kill()
        self._entry.clear()

    async def load(self, assignment: Assignment, wait: bool) -> None:
        """A load that the worker does not survive is tried once more. `wait` is whether to wait if it is down now."""
        for attempt in range(2):
            deadline = time.monotonic() + (_PATIENCE_SECONDS if wait or attempt else 0)
            while not self.up:
                if time.monotonic() >= deadline or self._state == "stopped":
                    raise WorkerDown("no worker is running; try again shortly")
                await asyncio.sleep(0.02)
            with contextlib.suppress(WorkerDied):
                self.assignments[assignment.key] = await self._process.call("load", assignment)
                await self.status()
                return
        raise Unavailable("the worker died twice while it loaded the model; the server's log says why")

    async def profile(self, key: str) -> tuple[dict[str, int], dict[str, float]]:
        try:
            times: tuple[dict[str, int], dict[str, float]] = await self._process.call("profile", key)
        except WorkerDied:
            raise Unavailable("the worker died while it timed the model") from None
        return times

    def unload(self, key: str) -> asyncio.Future[None]:
        """The worker is told at once, whether or not the result is awaited."""
        self.assignments.pop(key, None)
        return self._tell("unload", key)

    def assign(self, assignment: Assignment) -> None:
        self.assignments[assignment.key] = assignment
        self._tell("assign", assignment)

    def _tell(self, method: str, argument: object) -> asyncio.Future[None]:
        """A worker that is not up learns everything from `assignments` before it is."""
        told: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        def settle(_: object) -> None:
            if not told.done():
                told.set_result(None)

        if self.up:
            self._process.call(method, argument).add_done_callback(settle)
        else:
            settle(None)
        return told

    async def status(self) -> WorkerStatus:
        if self.up:
            with contextlib.suppress(WorkerDied, TimeoutError):
                await asyncio.wait_for(self._ask_status(), 1.0)
        status = dataclasses.replace(self._last_status, restarts=self._restarts)
        if self.up:
            return status
        state = "restarting" if self._state == "ready" else self._state
        status = dataclasses.replace(status, allocated_bytes=0, persistent_bytes=0, workspace_bytes=0, state_bytes=0)
        return dataclasses.replace(status, pid=None, state=state, queued=0, models={})

    def _ask_status(self) -> asyncio.Future[WorkerStatus]:
        def keep(call: asyncio.Future[WorkerStatus]) -> None:
            if self._has_models and not call.cancelled() and call.exception() is None:
                self._last_status = call.result()

        call = self._process.call("status")
        call.add_done_callback(keep)
        return call

    async def _spawn(self) -> Identity:
        self._process, self._hung = WorkerProcess(), None
        await self._process.connect()
        identity: Identity = await asyncio.wait_for(self._process.call("start", self._config), _START_SECONDS)
        return identity

    async def _assign_models(self, resident: set[str]) -> None:
        """Give a new worker its models. It takes requests only afterwards, so that a crash here has one suspect."""
        process = self._process
        given: dict[str, Assignment] = {}
        while given != self.assignments:
            for key in given.keys() - self.assignments.keys():
                del given[key]
                await process.call("unload", key)
            for key, assignment in list(self.assignments.items()):
                if given.get(key) != assignment:
                    given[key] = assignment
                    await process.call("assign", assignment)
                    if key in resident and assignment.isolated_until < time.monotonic():
                        await self._reload(assignment)
        serving = process.call("serve")
        self._has_models = True
        await serving
        self._state = "ready"

    async def _reload(self, assignment: Assignment) -> None:
        try:
            await self._process.call("load", assignment)
        except RuntimeFailure as refusal:
            log.warning("cannot load model %s again: %s", assignment.key, refusal)

    async def _replace_forever(self) -> None:
        failures = 0
        await self._watch()
        while True:
            self._state = "restarting"
            self._has_models = False
            await self._handle_death()
            resident = {key for key, model in self._last_status.models.items() if model.state != "evicted"}
            await asyncio.sleep(min(_LONGEST_BACKOFF, 0.1 * (2**failures - 1)))
            self._restarts += 1
            failures = min(failures + 1, 10)
            try:
                if await self._spawn() != self.identity:
                    raise NoDevice("the device is no longer the one that the models were planned for")
            except (WorkerDied, TimeoutError, NoDevice, OSError) as error:
                log.error("cannot replace the worker on %s: %r", self.identity.spec, error)
                continue
            watching = asyncio.create_task(self._watch())
            try:
                with contextlib.suppress(WorkerDied):
                    await self._assign_models(resident)
                    failures = 0
                await watching
            finally:
                watching.cancel()

    async def _watch(self) -> None:
        """Returns when the worker has died, or has been killed for hanging."""
        process, limit = self._process, self._config.settings.hang_seconds
        ping, asked = self._ask_status(), time.monotonic()
        while not process.gone.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.gone.wait(), min(1.0, limit / 4))
            if ping.done() and ping.exception() is None:
                ping, asked = self._ask_status(), time.monotonic()
            stuck = [a for a in self._entry.activities() if a.seconds > limit * (_LOAD_ALLOWANCE if a.loading else 1)]
            if stuck or time.monotonic() - asked > limit:
                self._hung, self._entry.ready = stuck, False
                await process.kill()

    async def _handle_death(self) -> None:
        self._entry.ready = False
        code = await self._process.kill()
        suspects = self._entry.activities() if self._hung is None else self._hung
        self._entry.clear()
        cause = "hung" if self._hung is not None else f"ended with status {code}"
        log.error("the worker on %s %s, and is being replaced", self.identity.spec, cause)
        loads = [activity for activity in suspects if activity.loading]
        # Only a load can bring a kill from outside on itself, by running out of memory, and even that is unsure.
        from_outside = self._hung is None and code == -signal.SIGKILL
        suspects = loads if loads or from_outside else suspects
        if len({activity.tag for activity in suspects}) == 1:
            self._blame(suspects[0], _LOAD_STRIKES if loads and not from_outside else 1)
