"""Takes one version from its files to the devices: plan it or find its plan, load it, and check its answers."""

import asyncio
import logging
import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from pathlib import Path
from weakref import WeakValueDictionary

from gpu_runtime import BuildFailed, Client, DamagedPlan, OverBudget, Pool
from planner import InvalidInput, ModelPlan, Options, Target
from planner.plan.samples import SAMPLE_SEED
from service.catalog import Report, ServedTask, UploadStage, activity_of
from service.errors import Unavailable, Unsupported
from service.model_files import scratch
from service.model_files.files import Files
from service.settings import Settings
from service.supervisor.models.continuation import Continuation
from service.supervisor.models.plan_cache import PlanCache, Stamp
from service.supervisor.models.planning import Planning
from service.supervisor.models.sample import Sample, compare
from service.task import TASK_FOLDER, Sampling, Task
from service.telemetry.series import PLANNING_SECONDS, Histogram

log = logging.getLogger("service.models.loader")

Fetch = Callable[[Path], Awaitable[Files]]
"""Gives a version's files, using the empty folder if it must copy them. It is called only if the plan is not cached."""

_POLL_SECONDS = 0.25
_LOG_SECONDS = 5


@dataclass(frozen=True)
class Loaded:
    key: str
    """The pool's name for it."""
    plan: ModelPlan
    """For the first device."""
    folders: dict[Target, Path]
    stamp: Stamp
    task: ServedTask | None
    check_error: float | None = None
    """The largest relative error that the upload check measured."""

    @property
    def models(self) -> list[tuple[str, ModelPlan, dict[Target, Path]]]:
        """What the pool holds for it: the file's own plan and the task's, each with its key and folders."""
        models = [(self.key, self.plan, self.folders)]
        if self.task:
            folders = {target: folder / TASK_FOLDER for target, folder in self.folders.items()}
            models.append((self.task.key, self.task.plan, folders))
        return models


class Loader:
    def __init__(self, settings: Settings, pool: Pool, client: Client, scratch_root: Path) -> None:
        self.planning = Planning(settings, scratch_root)
        self.planning_seconds = Histogram(PLANNING_SECONDS)
        self._settings = settings
        self._pool = pool
        self._client = client
        self._scratch = scratch_root
        self._cache = PlanCache(settings.cache, settings.cache_size)
        self._planning_now: WeakValueDictionary[tuple[Path, ...], asyncio.Lock] = WeakValueDictionary()
        self._in_use: WeakValueDictionary[str, Loaded] = WeakValueDictionary()
        """By key, all that is loaded or loading. A start or a build can outlast the marks that `intact` leaves."""

    async def load(
        self,
        name: str,
        digest: str,
        options: Options,
        fetch: Fetch,
        report: Report = lambda *_: None,
    ) -> Loaded:
        """After an error, nothing is left on the devices."""
        report = _also_logged(name, report)
        for _ in range(2):
            try:
                return await self._load_what_works(name, digest, options, fetch, report)
            except (DamagedPlan, FileNotFoundError):
                continue
        raise Unavailable("the model's plan keeps vanishing from the server's cache; try again")

    async def unload(self, loaded: Loaded) -> None:
        self._in_use.pop(loaded.key, None)
        await asyncio.gather(*(self._pool.unload(key) for key, _, _ in loaded.models))

    async def lift_isolation(self, loaded: Loaded) -> None:
        for key, _, folders in loaded.models:
            await self._pool.load(key, folders)

    def intact(self, loaded: Loaded) -> bool:
        """Whether a worker could still load it again, as it must after an eviction or a fault."""
        return self._cache.stamp(loaded.folders.values()) == loaded.stamp

    async def _load_what_works(self, name: str, digest: str, options: Options, fetch: Fetch, report: Report) -> Loaded:
        """Generation that no option asks for never costs a decoder its place: it then takes only tensors."""
        try:
            return await self._load_within_budget(name, digest, options, fetch, report)
        except (OverBudget, BuildFailed, Unsupported) as error:
            folder = self._cache.folder(digest, options, self._pool.targets[0], self._settings.check)
            task = await asyncio.to_thread(_read_task, name, folder / TASK_FOLDER)
            if options.task != "auto" or options.sequences or not (task and task.task.generation):
                raise
            note = f"generation is left out, as with sequences=0, because {error}"
        without = replace(options, sequences=0, sequence_idle=None)
        return await self._load_within_budget(name, digest, without, fetch, report, note)

    async def _load_within_budget(
        self, name: str, digest: str, options: Options, fetch: Fetch, report: Report, *notes: str
    ) -> Loaded:
        """A model that is over a device's memory budget is planned again, for the workspace that would fit."""
        limit = None
        while True:
            try:
                return await self._load(name, digest, options, fetch, report, limit, notes)
            except OverBudget as error:
                if not error.room or (limit and limit <= error.room):
                    raise
                limit = error.room

    async def _load(
        self,
        name: str,
        digest: str,
        options: Options,
        fetch: Fetch,
        report: Report,
        workspace_limit: int | None,
        notes: tuple[str, ...],
    ) -> Loaded:
        report("planning", None)
        check = self._settings.check
        targets = [replace(target, workspace_limit=workspace_limit) for target in self._pool.targets]
        folders = {target: self._cache.folder(digest, options, target, check) for target in targets}
        async with self._planning_now.setdefault(tuple(folders.values()), asyncio.Lock()):
            plan = await self._plan(folders, options, fetch, check)
        key, stamp = f"{name}@{uuid.uuid4().hex[:12]}", self._cache.stamp(folders.values())
        task = await asyncio.to_thread(_read_task, key, folders[plan.target] / TASK_FOLDER)
        loaded = Loaded(key, replace(plan, notes=(*plan.notes, *notes)), folders, stamp, task)
        self._in_use[loaded.key] = loaded
        report("loading", None)
        errors: list[float | None] = []
        held = []  # A load that fails or is cancelled undoes itself.
        try:
            for key, _, own_folders in loaded.models:
                watching = asyncio.create_task(self._report_loading(key, report))
                try:
                    await self._pool.load(key, own_folders)
                finally:
                    watching.cancel()
                held.append(key)
            if check:
                report("checking", None)
                for key, plan, own_folders in loaded.models:
                    if task and task.task.generation and key == task.key:
                        await self._check_tokens(key, plan, own_folders[plan.target])
                    else:
                        errors.append(await self._check(key, plan, own_folders[plan.target]))
        except BaseException:
            del self._in_use[loaded.key]
            await asyncio.gather(*map(self._pool.unload, held))
            raise
        loaded = replace(loaded, check_error=max((error for error in errors if error is not None), default=None))
        self._in_use[loaded.key] = loaded
        return loaded

    async def _report_loading(self, key: str, report: Report) -> None:
        """Until it is cancelled, pass on what the first device that is still at work says."""
        watching = asyncio.current_task()
        assert watching
        while not watching.cancelling():  # In Python 3.11, a call that ends just as it is cancelled returns.
            await asyncio.sleep(_POLL_SECONDS)
            models = [worker.models[key] for worker in await self._pool.status() if key in worker.models]
            if (progress := [model.progress for model in models if model.progress]) and not watching.cancelling():
                report("loading", progress[0])

    async def _plan(self, folders: dict[Target, Path], options: Options, fetch: Fetch, check: bool) -> ModelPlan:
        plans = {target: await asyncio.to_thread(self._cache.read, folder) for target, folder in folders.items()}
        drafts = {target: self._cache.draft(folders[target]) for target, plan in plans.items() if plan is None}
        if drafts:
            try:
                in_use = [folder for loaded in self._in_use.values() for folder in loaded.folders.values()]
                await asyncio.to_thread(self._cache.prune, in_use)
                async with scratch.staging(self._scratch) as copies:
                    files, started = await fetch(copies), time.monotonic()
                    await self.planning.plan(files, options, drafts, check)
                    self.planning_seconds.observe(time.monotonic() - started)
                for target, draft in drafts.items():
                    plans[target] = await asyncio.to_thread(self._cache.commit, draft, folders[target])
            finally:
                for draft in drafts.values():
                    await asyncio.to_thread(scratch.remove, draft)
        return next(plan for plan in plans.values() if plan)

    async def _check(self, key: str, plan: ModelPlan, folder: Path) -> float | None:
        sample = await asyncio.to_thread(Sample.read, folder, plan)
        if not sample.outputs:
            return None
        try:
            answer = await self._client.infer(key, plan, sample.inputs, seed=SAMPLE_SEED)
        except InvalidInput as error:
            raise Unsupported(f"the device refused a trial input that the interpreter takes: {error}") from None
        return await asyncio.to_thread(compare, answer.outputs, sample, plan.precision)

    async def _check_tokens(self, key: str, plan: ModelPlan, folder: Path) -> None:
        trial = await asyncio.to_thread(Continuation.read, folder)
        greedy, count = Sampling(temperature=0).inputs(), len(trial.choices)
        if not count:
            return
        try:
            steps = self._client.generate(key, plan, trial.prompt, greedy, most_tokens=count, stop_tokens=(), seed=0)
            trial.compare([token async for tokens in steps for token in tokens], plan.precision)
        except InvalidInput as error:
            raise Unsupported(f"the device refused a trial prompt that the interpreter takes: {error}") from None


def _also_logged(name: str, report: Report) -> Report:
    """The log gets each new activity, and a count that goes on only every few seconds."""
    last_activity, logged_at = "", 0.0

    def both(stage: UploadStage, detail: str | None) -> None:
        nonlocal last_activity, logged_at
        report(stage, detail)
        activity = activity_of(detail or stage)
        if activity != last_activity or time.monotonic() >= logged_at + _LOG_SECONDS:
            last_activity, logged_at = activity, time.monotonic()
            log.info("%s: %s", name, detail or stage)

    return both


def _read_task(key: str, folder: Path) -> ServedTask | None:
    return ServedTask(Task.read(folder), f"{key}+task", ModelPlan.read(folder), folder) if folder.exists() else None
