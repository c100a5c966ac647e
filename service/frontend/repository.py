"""The protocol's calls that describe, load and unload models, whichever transport asks."""

import asyncio
from collections.abc import Mapping
from typing import Any

from planner import Options
from service.catalog import is_isolated
from service.errors import Unavailable, quote
from service.frontend.operations import Operations
from service.frontend.telemetry import stats
from service.model_files import scratch, triton_layout
from service.model_files.files import check_model_name
from service.protocol import metadata

_PROBE_SECONDS = 0.5
_TRITON_STATES = {"ready": "READY", "standby": "READY", "loading": "LOADING"}


class Repository:
    def __init__(self, operations: Operations) -> None:
        self._operations = operations
        self._catalog = operations.catalog
        self._supervisor = operations.supervisor

    async def check_model_ready(self, name: str, version: str) -> None:
        """Raise the error that a sound request would get now, if any."""
        entry = await self._operations.find(name, version, _PROBE_SECONDS)
        if reason := self._operations.no_worker():
            raise Unavailable(reason)
        if is_isolated(entry, await self._operations.workers()):
            raise Unavailable(f"model {quote(name)} keeps stopping workers and is isolated; load lifts that")

    async def model_metadata(self, name: str, version: str) -> dict[str, Any]:
        entry = await self._operations.find(name, version)
        assert entry.plan
        versions = [other.version for other in self._catalog.versions(name, version) if other.state in _TRITON_STATES]
        return metadata.model_metadata(name, versions, entry.plan)

    async def model_config(self, name: str, version: str) -> dict[str, Any]:
        entry = await self._operations.find(name, version)
        assert entry.plan
        sequences = Options.parse(entry.options).asks_for_sequences
        batching = self._operations.settings.batching
        return metadata.model_config(name, entry.plan, batching, entry.max_batch_size, sequences)

    async def statistics(self, name: str, version: str) -> dict[str, Any]:
        """Of one version, all versions of a model, or with no name all models."""
        if name:
            await self._operations.find(name, version)
        frontends = await self._supervisor.call("ask_frontends", "statistics")
        entries = self._catalog.versions(name, version) if name else self._catalog
        keys = [(entry.name, entry.version) for entry in entries if entry.state == "ready"]
        return {"model_stats": [stats.report(*key, (part[key] for part in frontends if key in part)) for key in keys]}

    async def index(self, only_ready: bool) -> list[dict[str, str]]:
        workers = await self._operations.workers()
        rows = []
        for entry in self._catalog:
            state, reason = _TRITON_STATES.get(entry.state, "UNAVAILABLE"), entry.reason or entry.state
            if is_isolated(entry, workers):
                state, reason = "UNAVAILABLE", "isolated"
            row = {"name": entry.name, "version": entry.version, "state": state}
            rows.append(row | ({"reason": reason} if state == "UNAVAILABLE" else {}))
        return [row for row in rows if row["state"] == "READY" or not only_ready]

    async def load(self, name: str, parameters: Mapping[str, object]) -> None:
        """Triton's `load`. With files, whose values are bytes, it is an upload."""
        async with scratch.staging(self._operations.scratch) as folder:
            files, options = await asyncio.to_thread(triton_layout.read_load, parameters, folder)
            if files:
                check_model_name(name)
                await self._supervisor.call("upload", name, folder, files, options or Options(), True)
            else:
                await self._supervisor.call("load", name, options)

    async def unload(self, name: str) -> None:
        await self._supervisor.call("unload", name)
