"""Takes one version through its states: starts it, stops it, and tells the frontends of each change."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from planner import Options
from service.catalog import Catalog, Entry, State
from service.errors import NoRoom, Unavailable, as_api_error, quote
from service.model_files import triton_layout
from service.model_files.files import Files, check_model_name
from service.store import Damaged, Record, Store, digest_files
from service.supervisor.models.folders import Folders
from service.supervisor.models.loader import Fetch, Loaded, Loader

log = logging.getLogger("service.models.registry")

Publish = Callable[[str, str, Entry | None], Awaitable[None]]
_RETRY_SECONDS = 30


@dataclass(eq=False)
class Version:
    name: str
    number: int
    state: State = "standby"
    reason: str = ""
    retry_at: float | None = None
    """When to try again after a failure that was not the model's fault."""
    options: Options = field(default_factory=Options)
    labels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    max_batch_size: int | None = None
    default: bool = True
    created: float = 0
    loaded: Loaded | None = None
    starting: asyncio.Task[None] | None = None


class Lifecycle:
    def __init__(self, store: Store, folders: Folders, loader: Loader, publish: Publish) -> None:
        self.catalog = Catalog()
        self._store = store
        self._folders = folders
        self._loader = loader
        self._publish = publish
        self._tasks: set[asyncio.Task[None]] = set()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def begin(self, version: Version) -> asyncio.Task[None]:
        """The version's load, which starts unless one is under way."""
        if version.starting is None:
            version.starting = asyncio.create_task(self._start(version))
            self._tasks.add(version.starting)
            version.starting.add_done_callback(self._tasks.discard)
        return version.starting

    async def _start(self, version: Version) -> None:
        """Load a version. If it is loaded already, that copy serves until the new one replaces it."""
        attempt = asyncio.current_task()
        version.retry_at = None
        if version.starting is attempt and not version.loaded:
            await self.set_state(version, "loading", version.reason)
        try:
            loaded = await self._load(version)
        except Exception as error:
            refusal = as_api_error(error)
            log.error("version %d of %s could not be loaded: %s", version.number, version.name, quote(refusal.message))
            if version.starting is attempt:
                version.starting = None
                if version.loaded or (isinstance(refusal, Unavailable | NoRoom) and not isinstance(error, Damaged)):
                    version.retry_at = time.monotonic() + _RETRY_SECONDS
                if not version.loaded:
                    await self.set_state(version, "failed", refusal.message)
            return
        spare: Loaded | None = loaded
        if version.starting is attempt:
            spare, version.loaded = version.loaded, loaded
            await self.set_state(version, "ready")
            if version.starting is attempt:
                version.starting = None
        if spare:
            await self._loader.unload(spare)

    async def _load(self, version: Version) -> Loaded:
        if folder := self._folders.paths.get(version.name):
            check_model_name(version.name)
            found = triton_layout.read_version(folder, triton_layout.find_versions(folder).get(version.number, folder))
            version.options, version.labels, version.max_batch_size = found.options, found.labels, found.max_batch_size
            files = await self._loader.planning.local_files(found.model) | found.companions
            digest, fetch = await asyncio.to_thread(digest_files, files), at_hand(files)
        else:
            record = await self.record(version.name, version.number)
            version.options, version.created = Options.parse(record.options), record.created
            digest, fetch = record.digest, self.fetch(record)
        return await self._loader.load(version.name, digest, version.options, fetch)

    async def stop(self, version: Version, state: State | None) -> None:
        """Take traffic off a version, then give its bytes back. With no state, it is forgotten."""
        loaded = version.loaded
        version.loaded = version.starting = version.retry_at = None
        if state:
            await self.set_state(version, state)
        else:
            await self._tell(version, None)
            log.info("version %d of %s is deleted", version.number, version.name)
        if loaded:
            await self._loader.unload(loaded)

    async def set_state(self, version: Version, state: State, reason: str = "") -> Entry:
        version.state, version.reason = state, reason
        entry = Entry(version.name, str(version.number), state, reason, options=tuple(version.options.pairs()))
        entry = replace(entry, max_batch_size=version.max_batch_size, default=version.default, created=version.created)
        if version.loaded:
            plan = replace(version.loaded.plan, programs={})
            entry = replace(entry, key=version.loaded.key, plan=plan, labels=version.labels)
            entry = replace(entry, check_error=version.loaded.check_error)
            if task := version.loaded.task:
                entry = replace(entry, task=replace(task, plan=replace(task.plan, programs={})))
            log.info("version %d of %s is ready", version.number, version.name)
        await self._tell(version, entry)
        return entry

    async def _tell(self, version: Version, entry: Entry | None) -> None:
        self.catalog.update(version.name, str(version.number), entry)
        await self._publish(version.name, str(version.number), entry)

    async def record(self, name: str, number: int) -> Record:
        return await asyncio.to_thread(self._store.record, name, number)

    def fetch(self, record: Record) -> Fetch:
        async def fetch(folder: Path) -> Files:
            await asyncio.to_thread(self._store.fetch, record, folder)
            return {file.name: folder / file.name for file in record.files}

        return fetch


def at_hand(files: Files) -> Fetch:
    async def fetch(_: Path) -> Files:
        return files

    return fetch
