"""The pool starts, watches and replaces workers, and tells them which models to hold."""

import asyncio
import dataclasses
import logging
import shutil
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from gpu_runtime.errors import Unavailable
from gpu_runtime.ipc.assignments import Assignment, WorkerConfig, stamp_of
from gpu_runtime.ipc.status_table import Activity, StatusTable, tag_of
from gpu_runtime.pool.monitor import WorkerDown, WorkerMonitor
from gpu_runtime.records import PoolSettings, WorkerStatus
from planner import Target

log = logging.getLogger(__name__)

_STRIKES = 5
"""Deaths, within the isolation time, that isolate a model. One deadly request makes two."""
_LONGEST_SOCKET_FOLDER = 60


class Pool:
    """Lives in the supervising process, on one event loop. Requests do not pass through it: see `Client`."""

    def __init__(self, settings: PoolSettings) -> None:
        if settings.lanes < 1:
            raise ValueError("a worker needs at least one lane")
        self.settings = settings
        self._folder: Path | None = None
        self._workers: list[WorkerMonitor] = []
        self._strikes: dict[str, list[float]] = {}

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def start(self) -> None:
        """Start a worker for each device and wait until all are ready. Raises `NoDevice`."""
        parent = None if len(tempfile.gettempdir()) <= _LONGEST_SOCKET_FOLDER else "/tmp"
        self._folder = folder = Path(tempfile.mkdtemp(prefix="fuseline-", dir=parent))  # Only this user can enter it.
        specs = self.settings.devices or (None,)
        table = StatusTable.create(folder, len(specs), self.settings)
        level = logging.getLogger("gpu_runtime").getEffectiveLevel()
        self._workers = [
            WorkerMonitor(WorkerConfig(folder, number, spec, self.settings, level), table.entries[number], self._blame)
            for number, spec in enumerate(specs)
        ]
        try:
            for result in await asyncio.gather(*(worker.start() for worker in self._workers), return_exceptions=True):
                if result is not None:
                    raise result
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        """Let the workers finish what they hold, then stop them."""
        await asyncio.gather(*(worker.stop() for worker in self._workers))
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)

    @property
    def address(self) -> str:
        """What a `Client` in any process needs. It stays the same when workers are replaced."""
        assert self._folder is not None, "the pool has not started"
        return str(self._folder)

    @property
    def targets(self) -> tuple[Target, ...]:
        """The distinct targets of the devices. A model is planned once for each."""
        return tuple(dict.fromkeys(worker.identity.target for worker in self._workers))

    @property
    def gpus(self) -> int:
        """How many of the devices are GPUs."""
        return sum(worker.identity.target.kind == "gpu" for worker in self._workers)

    async def load(self, key: str, folders: Mapping[Target, Path]) -> None:
        """Put a model on every device, tuned and warm, from the folders that `Compiled.save` wrote.

        The folders are read again after an eviction or a worker's death; if they have changed by then, requests fail
        with `DamagedPlan`. Loading a key again lifts its isolation. Raises `OverBudget`, `BuildFailed`, `DamagedPlan`
        or `Unavailable`, and then leaves nothing of a new key behind.
        """
        known = any(key in worker.assignments for worker in self._workers)
        self._strikes.pop(key, None)
        assignments = []
        for worker in self._workers:
            folder = folders[worker.identity.target].absolute()
            before = worker.assignments.get(key, Assignment(key, folder, ()))
            assignments.append(dataclasses.replace(before, folder=folder, stamp=stamp_of(folder), isolated_until=0.0))
        up = [worker for worker in self._workers if worker.up]
        try:
            loads = [
                worker.load(assignment, wait=worker in up or not up)
                for worker, assignment in zip(self._workers, assignments, strict=True)
            ]
            results = await asyncio.gather(*loads, return_exceptions=True)
            for result in results:
                if result is not None and not (isinstance(result, WorkerDown) and None in results):
                    raise result
        except BaseException as error:
            if not known:
                undoing = [worker.unload(key) for worker in self._workers]
                if isinstance(error, Exception):
                    await asyncio.gather(*undoing)
            raise
        for worker, assignment, result in zip(self._workers, assignments, results, strict=True):
            if result is not None:
                worker.assign(assignment)  # It loads the model when it is back.

    async def unload(self, key: str) -> None:
        """Answer the model's waiting requests, then end its sequences and give its bytes back.

        Generations get a few seconds to finish. An unknown key is ignored.
        """
        self._strikes.pop(key, None)
        await asyncio.gather(*(worker.unload(key) for worker in self._workers))

    async def status(self) -> list[WorkerStatus]:
        """One record for each device. A worker that does not answer within a second gives its last known figures."""
        return list(await asyncio.gather(*(worker.status() for worker in self._workers)))

    async def profile(self, key: str) -> tuple[dict[str, int], dict[str, float]]:
        """A typical shape, and the seconds of each kernel of the model's first plan there, by name.

        It occupies one lane of the first worker that is up. Raises `UnknownModel`, `Unavailable` or `DamagedPlan`.
        """
        for worker in self._workers:
            if worker.up:
                return await worker.profile(key)
        raise Unavailable("no worker is running; try again shortly")

    def _blame(self, activity: Activity, strikes: int) -> None:
        """A worker died while it was doing this, and nothing for any other model."""
        keys = {key for worker in self._workers for key in worker.assignments if tag_of(key) == activity.tag}
        now, period = time.monotonic(), self.settings.isolation_seconds
        for key in keys:
            recent = [strike for strike in self._strikes.get(key, []) if strike > now - period]
            self._strikes[key] = recent + [now] * strikes
            if len(self._strikes[key]) >= _STRIKES:
                log.error("model %s keeps killing workers, and is isolated for %.0f s", key, period)
                for worker in self._workers:
                    if key in worker.assignments:
                        worker.assign(dataclasses.replace(worker.assignments[key], isolated_until=now + period))
