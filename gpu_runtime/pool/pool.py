"""The pool starts, watches and replaces workers, and tells them which models to hold."""

from collections.abc import Mapping
from pathlib import Path
from typing import Self

from gpu_runtime.records import PoolSettings, WorkerStatus
from planner import Target


class Pool:
    """Lives in the supervising process, on one event loop. Requests do not pass through it: see `Client`."""

    def __init__(self, settings: PoolSettings) -> None:
        self.settings = settings

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def start(self) -> None:
        """Start a worker for each device and wait until all are ready. Raises `NoDevice`."""
        raise NotImplementedError

    async def close(self) -> None:
        """Let the workers finish what they hold, then stop them."""
        raise NotImplementedError

    @property
    def address(self) -> str:
        """What a `Client` in any process needs. It stays the same when workers are replaced."""
        raise NotImplementedError

    @property
    def targets(self) -> tuple[Target, ...]:
        """The distinct targets of the devices. A model is planned once for each."""
        raise NotImplementedError

    async def load(self, key: str, folders: Mapping[Target, Path]) -> None:
        """Put a model on every device, tuned and warm, from the folders that `Compiled.save` wrote.

        The folders must stay until `unload`. Loading a key again lifts its isolation.
        Raises `OverBudget`, `BuildFailed`, `DamagedPlan` or `Unavailable`, and then leaves nothing behind.
        """
        raise NotImplementedError

    async def unload(self, key: str) -> None:
        """Answer the model's waiting requests, then give its bytes back. An unknown key is ignored."""
        raise NotImplementedError

    async def status(self) -> list[WorkerStatus]:
        """One record for each device. A worker that does not answer within a second gives its last known figures."""
        raise NotImplementedError
