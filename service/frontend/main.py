"""A frontend's entry point, and what the supervisor can ask of it."""

import asyncio
import gc
import os
import socket
from pathlib import Path

import uvloop

from service import children
from service.catalog import Entry
from service.frontend.operations import Operations
from service.frontend.rest.server import HttpServer
from service.frontend.rpc.server import GrpcServer
from service.frontend.telemetry.observers import Observers
from service.frontend.telemetry.stats import Counts
from service.model_files import scratch
from service.settings import Settings
from service.telemetry import logs
from service.telemetry.series import Key, Series


class Frontend:
    """The methods are what the supervisor can ask of this process, starting with `configure`."""

    operations: Operations

    def __init__(self) -> None:
        self._servers: list[HttpServer | GrpcServer] = []

    async def run(self) -> None:
        methods = (
            self.configure,
            self.update,
            self.listen,
            self.set_phase,
            self.statistics,
            self.take_series,
            self.drain,
        )
        self._supervisor = await children.join_parent({method.__name__: method for method in methods})
        await self._supervisor.closed.wait()
        if hasattr(self, "operations"):
            scratch.remove(self.operations.scratch)
        os._exit(0)

    async def configure(self, settings: Settings, pool_address: str, scratch_root: Path) -> None:
        logs.configure(settings)
        self.operations = Operations(settings, self._supervisor, pool_address, scratch_root)
        self._observers = Observers(settings, self.operations.recorder)

    async def update(self, changes: list[tuple[str, str, Entry | None]]) -> None:
        for name, version, entry in changes:
            self.operations.catalog.update(name, version, entry)
            if entry is None:
                self.operations.stats.counts.pop((name, version), None)
                self._observers.counters.forget((name, version))
            elif entry.task:
                self.operations.tasks.prepare(entry.task)

    async def listen(self, descriptors: list[int], grpc_address: str | None) -> None:
        listeners = [socket.socket(fileno=descriptor) for descriptor in descriptors]
        for listener in listeners:
            listener.set_inheritable(False)
        if grpc_address:
            self._servers.append(await GrpcServer.start(self.operations, grpc_address))
        self._servers.append(await HttpServer.start(self.operations, listeners))
        # What exists now lives for ever, and a full collection that walked it would stall requests for tens of ms.
        gc.freeze()

    async def set_phase(self, phase: str) -> None:
        self.operations.phase = phase

    async def statistics(self) -> dict[tuple[str, str], Counts]:
        return dict(self.operations.stats.counts)

    async def take_series(self) -> dict[Key, Series]:
        return self._observers.counters.take()

    async def drain(self, seconds: float) -> None:
        """Stop taking connections, and answer the requests that have begun."""
        self.operations.phase = "draining"
        await asyncio.gather(*(server.stop(seconds) for server in self._servers))
        await self._observers.close()


if __name__ == "__main__":
    uvloop.run(Frontend().run())
