"""The one authority on which versions exist and what state each is in. It follows the store and tells frontends."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from planner import ModelPlan, Options
from service.catalog import Catalog, Entry, State, UploadStage
from service.errors import BadRequest, NoRoom, Unavailable, as_api_error, quote
from service.model_files import scratch, triton_layout
from service.model_files.files import Files, check_model_name
from service.model_files.hub_layout import LocalModel
from service.model_files.triton_config import FolderConfig
from service.store import Damaged, Record, Store, StoreError, digest_files
from service.supervisor.models.loader import Fetch, Loaded, Loader
from service.supervisor.models.storing import Storing

log = logging.getLogger("service.models.registry")

Publish = Callable[[str, str, Entry | None], Awaitable[None]]
_LISTING_GAP = 0.05
"""Seconds between listings of the store, however many requests name models that are not there."""
_RETRY_SECONDS = 30
_REPLAN_SECONDS = 1


@dataclass(eq=False)
class _Version:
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


class Registry:
    def __init__(self, store: Store, loader: Loader, publish: Publish, scratch_root: Path) -> None:
        self.catalog = Catalog()
        self._store = store
        self._loader = loader
        self._publish = publish
        self._scratch = scratch_root
        self._models: dict[str, dict[int, _Version]] = {}
        self._roots: dict[Path, str | None] = {}
        self._folders: dict[str, Path] = {}
        """The models that are served from folders in Triton's layout. They hide stored ones of the same name."""
        self._remarks: set[str] = set()
        """What has been logged about the folders' configurations."""
        self._changing: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._listing = asyncio.Lock()
        self._listed_at = 0.0
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self, paths: Iterable[tuple[Path, str | None]]) -> None:
        """Load the newest version of each model in the store and in these folders, each with a name or none."""
        self._roots = dict(paths)
        for root, name in self._roots.items():
            if not triton_layout.find_models(root, name):
                raise BadRequest(f"{root} holds no models; lay them out as NAME/VERSION/model.onnx")
        await self._scan_folders()
        await self.sync()
        for name in list(self._models):
            await self.wake(name, "")

    async def watch(self, sync_interval: float) -> None:
        """Follow other replicas' changes, and rebuild what the cache loses."""
        trouble = ""
        while True:
            await asyncio.sleep(min(sync_interval, _REPLAN_SECONDS))
            for version in [version for versions in self._models.values() for version in versions.values()]:
                lost = version.loaded and not self._loader.intact(version.loaded)
                if time.monotonic() >= version.retry_at if version.retry_at else lost:
                    self._begin(version)
            if time.monotonic() - self._listed_at >= sync_interval:
                try:
                    await self.sync()
                    trouble = ""
                except StoreError as error:
                    if trouble != str(error):
                        log.warning("the store cannot be listed, so the models stay as they are: %s", error)
                    trouble = str(error)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def add(
        self, name: str, files: Files, options: Options, report: Callable[[UploadStage], None] = lambda _: None
    ) -> Entry:
        """Plan, load and check a new version while the old one serves. Only then commit it and move traffic."""
        check_model_name(name)
        self._refuse_folder_model(name)
        digest = await asyncio.to_thread(digest_files, files)
        storing = Storing(self._store, name, files, options)

        def advance(stage: UploadStage) -> None:
            report(stage)
            if stage == "loading":
                storing.begin()

        try:
            loaded = await self._loader.load(name, digest, options, _at_hand(files), advance)
            report("storing")
            return await self._commit(name, options, loaded, storing)
        finally:
            await storing.close()

    async def _commit(self, name: str, options: Options, loaded: Loaded, storing: Storing) -> Entry:
        async with self._lock(name):
            try:
                record = await storing.commit()
            except BaseException:
                await self._loader.unload(loaded)
                raise
            for older in list(self._models.get(name, {}).values()):
                if older.state == "unloaded":
                    await self._set(older, "standby")
            version = _Version(name, record.version, options=options, created=record.created, loaded=loaded)
            self._models.setdefault(name, {})[record.version] = version
            return await self._set(version, "ready")

    async def check_change(self, name: str, pairs: Sequence[tuple[str, str]]) -> tuple[Record, Options]:
        """The model's newest stored version, and its options with these changes."""
        self._refuse_folder_model(name)
        await self.sync()
        newest = self._known(name)[-1]
        record = await self._record(name, newest.number)
        synonyms = newest.loaded.plan.synonyms if newest.loaded else {}
        return record, Options.parse(record.options).changed(pairs, synonyms)

    async def change(self, name: str, pairs: Sequence[tuple[str, str]], report: Callable[[UploadStage], None]) -> Entry:
        """Add a version with the stored files and changed options. Changes take turns, so that none undoes another."""
        async with self._lock(f"{name}/options"), scratch.staging(self._scratch) as folder:
            record, options = await self.check_change(name, pairs)
            return await self.add(name, await self._fetch(record)(folder), options, report)

    async def add_local(self, model: LocalModel, options: Options) -> None:
        """Add files on this machine, unless they are what the model's newest version already holds."""
        name, files = model.name, await self._loader.planning.local_files(model.path) | model.companions
        if serving := self.catalog.serving(name, ""):
            record = await self._record(name, int(serving.version))
            digest = await asyncio.to_thread(digest_files, files)
            if (record.digest, record.options) == (digest, tuple(options.pairs())):
                return
        await self.add(name, files, options)

    async def load(self, name: str, options: Options | None) -> None:
        """Bring a model back after `unload`, a failure or isolation. Other options make a new version of its files."""
        await self._scan_folders()
        await self.sync()
        versions = self._known(name)
        if not (defaults := [version for version in versions if version.default]):
            raise self.catalog.refusal(name, "")
        newest = defaults[-1]
        if options is not None and name not in self._folders:
            record = await self._record(name, newest.number)
            if options not in (Options(), Options.parse(record.options)):
                async with scratch.staging(self._scratch) as folder:
                    await self.add(name, await self._fetch(record)(folder), options)
                return
        for version in versions:
            if version.state in ("unloaded", "failed"):
                await self._set(version, "standby", version.reason)
        if newest.loaded and name not in self._folders and self._loader.intact(newest.loaded):
            await self._loader.lift_isolation(newest.loaded)
        else:
            await asyncio.shield(self._begin(newest))
        if newest.state != "ready":
            raise self.catalog.refusal(name, str(newest.number))

    async def unload(self, name: str) -> None:
        async with self._lock(name):
            versions = self._known(name)
            # Oldest first, so that traffic never moves to an older version on the way.
            for version in versions:
                await self._stop(version, "unloaded")

    async def delete(self, name: str, number: str) -> list[str]:
        """Remove one version, or all if `number` is empty."""
        self._refuse_folder_model(name)
        await self.sync()
        async with self._lock(name):
            named = self._known(name, number)
            deleted = await asyncio.to_thread(self._store.delete, name, named[0].number if number else None)
            await self._follow(name, set(self._models[name]) - set(deleted))
        return [str(version) for version in deleted]

    async def wake(self, name: str, number: str) -> None:
        """Do what can be done to make a version serve; for an empty `number`, the newest one that can."""
        if not self.catalog.versions(name, number):
            try:
                await self.sync()
            except StoreError:
                return
        for entry in reversed(self.catalog.candidates(name, number)):
            version = self._models.get(name, {}).get(int(entry.version))
            if version and version.state in ("standby", "loading"):
                await asyncio.shield(self._begin(version))
            if version and version.state == "ready":
                return

    async def replan(self, key: str) -> None:
        """Load a version afresh, after a worker found its plan damaged."""
        for version in [version for versions in self._models.values() for version in versions.values()]:
            if version.loaded and version.loaded.key == key:
                await asyncio.shield(self._begin(version))

    async def plan(self, name: str, number: str, of_task: bool) -> tuple[str, ModelPlan]:
        """The file's own plan or the task's, after the pool's key for it."""
        await self.wake(name, number)
        entry = self.catalog.serving(name, number)
        loaded = entry and self._known(name, entry.version)[0].loaded
        if not loaded:
            raise self.catalog.refusal(name, number)
        if of_task and not loaded.task:
            raise BadRequest(f"model {quote(name)} takes only tensors, so it has no task's plan; leave task out")
        return loaded.models[of_task][:2]

    async def sync(self) -> None:
        """Match a listing of the store that was taken after this call began."""
        asked = time.monotonic()
        async with self._listing:
            if self._listed_at > asked:
                return
            await asyncio.sleep(self._listed_at + _LISTING_GAP - time.monotonic())
            self._listed_at = time.monotonic()
            stored = await asyncio.to_thread(self._store.versions)
            for name in (stored.keys() | self._models.keys()) - self._folders.keys():
                lock = self._lock(name)
                if set(stored.get(name, ())) != set(self._models.get(name, ())) and not lock.locked():
                    async with lock:
                        # The first listing may predate a change that this server has just made.
                        again = await asyncio.to_thread(self._store.versions)
                        await self._follow(name, set(again.get(name, ())))

    async def _scan_folders(self) -> None:
        found = {
            name: folder
            for root, only_name in self._roots.items()
            for name, folder in triton_layout.find_models(root, only_name).items()
        }
        self._folders |= found
        for name in list(self._folders):
            async with self._lock(name):
                numbers = set(triton_layout.find_versions(found[name])) if name in found else set()
                await self._follow(name, numbers, self._read_policy(name, numbers))

    def _read_policy(self, name: str, numbers: set[int]) -> set[int]:
        """The versions of a folder model that may answer by default. What its configuration asks in vain is logged."""
        try:
            config = FolderConfig.read(self._folders[name])
        except BadRequest:  # A load will give the reason. Until then, no version gains traffic.
            known = self._models.get(name, {})
            return {number for number in numbers if number not in known or known[number].default}
        defaults = config.default_versions(numbers)
        remarks = [f"config.pbtxt of {name} sets {field}, which is ignored" for field in config.ignored]
        if numbers and not defaults:
            remarks.append(f"the version_policy of {name} names none of its versions")
        for remark in remarks:
            if remark not in self._remarks:
                self._remarks.add(remark)
                log.warning("%s", remark)
        return defaults

    async def _follow(self, name: str, numbers: set[int], defaults: set[int] | None = None) -> None:
        """Make these the model's versions, with the newest default on its way to serving before any other goes."""
        defaults = numbers if defaults is None else defaults
        versions = self._models.setdefault(name, {})
        fresh, gone = numbers - versions.keys(), versions.keys() - numbers
        unloaded = bool(versions) and all(version.state == "unloaded" for version in versions.values())
        for number in sorted(fresh):
            versions[number] = _Version(name, number, default=number in defaults)
            await self._set(versions[number], "unloaded" if unloaded else "standby")
        changed = [versions[number] for number in numbers if versions[number].default != (number in defaults)]
        for version in sorted(changed, key=lambda version: version.default):  # So that there is always a default.
            version.default = not version.default
            await self._set(version, version.state, version.reason)
        if defaults and (newest := versions[max(defaults)]).state == "standby":
            self._begin(newest)
        for number in sorted(gone):
            await self._stop(versions.pop(number), None)
        if not versions:
            del self._models[name]

    def _begin(self, version: _Version) -> asyncio.Task[None]:
        if version.starting is None:
            version.starting = self._spawn(self._start(version))
        return version.starting

    async def _start(self, version: _Version) -> None:
        """Load a version. If it is loaded already, that copy serves until the new one replaces it."""
        attempt = asyncio.current_task()
        version.retry_at = None
        if version.starting is attempt and not version.loaded:
            await self._set(version, "loading", version.reason)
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
                    await self._set(version, "failed", refusal.message)
            return
        spare: Loaded | None = loaded
        if version.starting is attempt:
            spare, version.loaded = version.loaded, loaded
            await self._set(version, "ready")
            if version.starting is attempt:
                version.starting = None
        if spare:
            await self._loader.unload(spare)

    async def _load(self, version: _Version) -> Loaded:
        if folder := self._folders.get(version.name):
            check_model_name(version.name)
            found = triton_layout.read_version(folder, triton_layout.find_versions(folder).get(version.number, folder))
            version.options, version.labels, version.max_batch_size = found.options, found.labels, found.max_batch_size
            files = await self._loader.planning.local_files(found.model) | found.companions
            digest, fetch = await asyncio.to_thread(digest_files, files), _at_hand(files)
        else:
            record = await self._record(version.name, version.number)
            version.options, version.created = Options.parse(record.options), record.created
            digest, fetch = record.digest, self._fetch(record)
        return await self._loader.load(version.name, digest, version.options, fetch)

    async def _stop(self, version: _Version, state: State | None) -> None:
        """Take traffic off a version, then give its bytes back. With no state, it is forgotten."""
        loaded = version.loaded
        version.loaded = version.starting = version.retry_at = None
        if state:
            await self._set(version, state)
        else:
            await self._tell(version, None)
            log.info("version %d of %s is deleted", version.number, version.name)
        if loaded:
            await self._loader.unload(loaded)

    async def _set(self, version: _Version, state: State, reason: str = "") -> Entry:
        version.state, version.reason = state, reason
        entry = Entry(version.name, str(version.number), state, reason, options=tuple(version.options.pairs()))
        entry = replace(entry, max_batch_size=version.max_batch_size, default=version.default, created=version.created)
        if version.loaded:
            plan = replace(version.loaded.plan, programs={})
            entry = replace(entry, key=version.loaded.key, plan=plan, labels=version.labels)
            if task := version.loaded.task:
                entry = replace(entry, task=replace(task, plan=replace(task.plan, programs={})))
            log.info("version %d of %s is ready", version.number, version.name)
        await self._tell(version, entry)
        return entry

    async def _tell(self, version: _Version, entry: Entry | None) -> None:
        self.catalog.update(version.name, str(version.number), entry)
        await self._publish(version.name, str(version.number), entry)

    def _known(self, name: str, number: str = "") -> list[_Version]:
        """From oldest to newest: all versions, or the one named."""
        versions = [v for _, v in sorted(self._models.get(name, {}).items()) if number in ("", str(v.number))]
        if not versions:
            raise self.catalog.refusal(name, number)
        return versions

    def _refuse_folder_model(self, name: str) -> None:
        if name in self._folders:
            raise BadRequest(f"model {quote(name)} is served from a folder; change it there and call load")

    async def _record(self, name: str, number: int) -> Record:
        return await asyncio.to_thread(self._store.record, name, number)

    def _fetch(self, record: Record) -> Fetch:
        async def fetch(folder: Path) -> Files:
            await asyncio.to_thread(self._store.fetch, record, folder)
            return {file.name: folder / file.name for file in record.files}

        return fetch

    def _lock(self, name: str) -> asyncio.Lock:
        return self._changing.setdefault(name, asyncio.Lock())

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _at_hand(files: Files) -> Fetch:
    async def fetch(_: Path) -> Files:
        return files

    return fetch
