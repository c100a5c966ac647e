"""The one authority on which versions exist. It adds and deletes them, and follows the store and the folders."""

import asyncio
import logging
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from weakref import WeakValueDictionary

from planner import ModelPlan, Options
from service.catalog import Entry, Report, UploadStage
from service.errors import BadRequest, quote
from service.model_files import scratch
from service.model_files.files import Files, check_model_name
from service.model_files.hub_layout import LocalModel
from service.store import Record, Store, StoreError, digest_files
from service.supervisor.models.folders import Folders
from service.supervisor.models.lifecycle import Lifecycle, Publish, Version, at_hand
from service.supervisor.models.loader import Loaded, Loader
from service.supervisor.models.storing import Storing

log = logging.getLogger("service.models.registry")

_LISTING_GAP = 0.05
"""Seconds between listings of the store, however many requests name models that are not there."""
_REPLAN_SECONDS = 1


class Registry:
    def __init__(self, store: Store, loader: Loader, publish: Publish, scratch_root: Path) -> None:
        self._store = store
        self._loader = loader
        self._scratch = scratch_root
        self._models: dict[str, dict[int, Version]] = {}
        self._folders = Folders()
        self._lifecycle = Lifecycle(store, self._folders, loader, publish)
        self.catalog = self._lifecycle.catalog
        self._changing: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._listing = asyncio.Lock()
        self._listed_at = 0.0

    async def start(self, paths: Iterable[tuple[Path, str | None]]) -> None:
        """Load the newest version of each model in the store and in these folders, each with a name or none."""
        self._folders.add_roots(paths)
        await self._scan_folders()
        await self.sync()
        for name in list(self._models):
            await self.wake(name, "")

    async def watch(self, sync_interval: float) -> None:
        """Follow other replicas' changes, and rebuild what the cache loses."""
        trouble = ""
        while True:
            await asyncio.sleep(min(sync_interval, _REPLAN_SECONDS))
            for version in self._all_versions():
                lost = version.loaded and not self._loader.intact(version.loaded)
                if time.monotonic() >= version.retry_at if version.retry_at else lost:
                    self._lifecycle.begin(version)
            if time.monotonic() - self._listed_at >= sync_interval:
                try:
                    await self.sync()
                    trouble = ""
                except StoreError as error:
                    if trouble != str(error):
                        log.warning("the store cannot be listed, so the models stay as they are: %s", error)
                    trouble = str(error)

    async def close(self) -> None:
        await self._lifecycle.close()

    async def add(self, name: str, files: Files, options: Options, report: Report = lambda *_: None) -> Entry:
        """Plan, load and check a new version while the old one serves. Only then commit it and move traffic."""
        check_model_name(name)
        self._refuse_folder_model(name)
        digest = await asyncio.to_thread(digest_files, files)
        storing = Storing(self._store, name, files, options)

        def advance(stage: UploadStage, detail: str | None) -> None:
            report(stage, detail)
            if stage == "loading":
                storing.begin()

        try:
            loaded = await self._loader.load(name, digest, options, at_hand(files), advance)
            report("storing", None)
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
                    await self._lifecycle.set_state(older, "standby")
            version = Version(name, record.version, options=options, created=record.created, loaded=loaded)
            self._models.setdefault(name, {})[record.version] = version
            return await self._lifecycle.set_state(version, "ready")

    async def check_change(self, name: str, pairs: Sequence[tuple[str, str]]) -> tuple[Record, Options]:
        """The model's newest stored version, and its options with these changes."""
        self._refuse_folder_model(name)
        await self.sync()
        newest = self._known(name)[-1]
        record = await self._lifecycle.record(name, newest.number)
        synonyms = newest.loaded.plan.synonyms if newest.loaded else {}
        return record, Options.parse(record.options).changed(pairs, synonyms)

    async def change(self, name: str, pairs: Sequence[tuple[str, str]], report: Report) -> Entry:
        """Add a version with the stored files and changed options. Changes take turns, so that none undoes another."""
        async with self._lock(f"{name}/options"), scratch.staging(self._scratch) as folder:
            record, options = await self.check_change(name, pairs)
            return await self.add(name, await self._lifecycle.fetch(record)(folder), options, report)

    async def add_local(self, model: LocalModel, options: Options) -> None:
        """Add files on this machine, unless they are what the model's newest version already holds."""
        name, files = model.name, await self._loader.planning.local_files(model.path) | model.companions
        if serving := self.catalog.serving(name, ""):
            record = await self._lifecycle.record(name, int(serving.version))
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
        if options is not None and name not in self._folders.paths:
            record = await self._lifecycle.record(name, newest.number)
            if options not in (Options(), Options.parse(record.options)):
                async with scratch.staging(self._scratch) as folder:
                    await self.add(name, await self._lifecycle.fetch(record)(folder), options)
                return
        for version in versions:
            if version.state in ("unloaded", "failed"):
                await self._lifecycle.set_state(version, "standby", version.reason)
        if newest.loaded and name not in self._folders.paths and self._loader.intact(newest.loaded):
            await self._loader.lift_isolation(newest.loaded)
        else:
            await asyncio.shield(self._lifecycle.begin(newest))
        if newest.state != "ready":
            raise self.catalog.refusal(name, str(newest.number))

    async def unload(self, name: str) -> None:
        async with self._lock(name):
            versions = self._known(name)
            # Oldest first, so that traffic never moves to an older version on the way.
            for version in versions:
                await self._lifecycle.stop(version, "unloaded")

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
                await asyncio.shield(self._lifecycle.begin(version))
            if version and version.state == "ready":
                return

    async def replan(self, key: str) -> None:
        """Load a version afresh, after a worker found its plan damaged."""
        for version in self._all_versions():
            if version.loaded and version.loaded.key == key:
                await asyncio.shield(self._lifecycle.begin(version))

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
            for name in (stored.keys() | self._models.keys()) - self._folders.paths.keys():
                lock = self._lock(name)
                if set(stored.get(name, ())) != set(self._models.get(name, ())) and not lock.locked():
                    async with lock:
                        # The first listing may predate a change that this server has just made.
                        again = await asyncio.to_thread(self._store.versions)
                        await self._follow(name, set(again.get(name, ())))

    async def _scan_folders(self) -> None:
        present = self._folders.scan()
        for name in list(self._folders.paths):
            async with self._lock(name):
                numbers = self._folders.versions(name) if name in present else set()
                defaults = self._folders.default_versions(name, numbers)
                if defaults is None:  # A load will say what is wrong. Until then, no version gains traffic.
                    known = self._models.get(name, {})
                    defaults = {number for number in numbers if number not in known or known[number].default}
                await self._follow(name, numbers, defaults)

    async def _follow(self, name: str, numbers: set[int], defaults: set[int] | None = None) -> None:
        """Make these the model's versions, with the newest default on its way to serving before any other goes."""
        defaults = numbers if defaults is None else defaults
        versions = self._models.setdefault(name, {})
        fresh, gone = numbers - versions.keys(), versions.keys() - numbers
        unloaded = bool(versions) and all(version.state == "unloaded" for version in versions.values())
        for number in sorted(fresh):
            versions[number] = Version(name, number, default=number in defaults)
            await self._lifecycle.set_state(versions[number], "unloaded" if unloaded else "standby")
        changed = [versions[number] for number in numbers if versions[number].default != (number in defaults)]
        for version in sorted(changed, key=lambda version: version.default):  # So that there is always a default.
            version.default = not version.default
            await self._lifecycle.set_state(version, version.state, version.reason)
        if defaults and (newest := versions[max(defaults)]).state == "standby":
            self._lifecycle.begin(newest)
        for number in sorted(gone):
            await self._lifecycle.stop(versions.pop(number), None)
        if not versions:
            del self._models[name]

    def _all_versions(self) -> list[Version]:
        return [version for versions in self._models.values() for version in versions.values()]

    def _known(self, name: str, number: str = "") -> list[Version]:
        """From oldest to newest: all versions, or the one named."""
        versions = [v for _, v in sorted(self._models.get(name, {}).items()) if number in ("", str(v.number))]
        if not versions:
            raise self.catalog.refusal(name, number)
        return versions

    def _refuse_folder_model(self, name: str) -> None:
        if name in self._folders.paths:
            raise BadRequest(f"model {quote(name)} is served from a folder; change it there and call load")

    def _lock(self, name: str) -> asyncio.Lock:
        return self._changing.setdefault(name, asyncio.Lock())
